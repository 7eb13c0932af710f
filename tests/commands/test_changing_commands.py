"""retry, hold, release and delete."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.relay import STALL
from views import changed

AT_FIRST = {state: state for state in ("failed", "deferred", "uncertain", "held", "queued")}
BULK = 30_000


def states(daemon):
    """Each row's state, by the local part of its recipient."""
    return {row["to_address"].partition("@")[0]: row["state"] for row in daemon.rows()}


def id_of(daemon, name):
    return daemon.rows(to_address=f"{name}@example.org")[0]["id"]


def test_retry_all_leaves_held_and_uncertain_mail_alone(mixed, relay):
    assert changed(mixed, "retry", "--all") == 3
    assert states(mixed) == AT_FIRST | {"failed": "queued", "deferred": "queued"}
    assert {(row["retry_count"], row["last_try_time"]) for row in mixed.rows(state="queued")} == {(0, None)}
    mixed.run("resume")
    mixed.wait_for_event("sent", count=3)
    assert sorted(relay.recipients) == ["deferred@example.org", "failed@example.org", "queued@example.org"]


def test_a_release_during_a_pause_says_why_nothing_leaves(mixed):
    assert "`mailqueued resume`" in mixed.run("release", "--state", "held").stderr
    mixed.run("resume")
    assert mixed.run("release", "--state", "uncertain").stderr == ""


def test_held_mail_stays_until_it_is_released(mixed, relay):
    assert changed(mixed, "hold", id_of(mixed, "queued"), id_of(mixed, "deferred")) == 2
    assert all("operator" in row["error"] for row in mixed.rows(state="held"))
    mixed.run("resume")
    mixed.wait_for_event("sent", id=mixed.send(to="new@example.org"))
    assert relay.recipients == ["new@example.org"]
    assert changed(mixed, "release", "--all") == 3
    mixed.wait_until_recorded(count=4)
    assert states(mixed) == {"failed": "failed", "uncertain": "uncertain"}


def test_uncertain_mail_is_untouched_by_all_and_by_other_filters(mixed):
    before = mixed.rows(state="uncertain")
    for command in ("retry", "hold", "release", "delete"):
        assert changed(mixed, command, "--to", "uncertain@example.org") == 0
        mixed.run(command, "--all")
    assert mixed.rows() == before


@pytest.mark.parametrize("by_id", [True, False], ids=["by id", "by state"])
def test_uncertain_mail_is_sent_again_when_it_is_named(mixed, relay, by_id):
    selection = [id_of(mixed, "uncertain")] if by_id else ["--state", "uncertain"]
    assert changed(mixed, "retry", *selection) == 0
    assert changed(mixed, "release", *selection) == 1
    mixed.run("resume")
    mixed.wait_for_event("sent", to="uncertain@example.org")
    assert relay.recipients.count("uncertain@example.org") == 1


def test_delete_takes_each_filter_with_the_daemon_down(mixed):
    mixed.stop()
    for option, value, name in [
        ("--error", "no such user", "failed"),
        ("--to", "deferred@", "deferred"),
        ("--subject", "About held", "held"),
        ("--from", "shop@example.net", "queued"),
        ("--state", "uncertain", "uncertain"),
    ]:
        expected = states(mixed).keys() - {name}
        assert changed(mixed, "delete", option, value) == 1
        assert states(mixed).keys() == expected


def test_a_command_that_selects_nothing_says_how_to_select(stopped):
    stopped.insert()
    before = stopped.rows()
    for command in ("retry", "hold", "release", "delete"):
        done = stopped.run(command, check=False)
        assert done.returncode != 0
        assert "--all" in done.stderr
    assert stopped.rows() == before


def test_an_id_that_a_command_cannot_change_is_explained(mixed):
    done = mixed.run("retry", id_of(mixed, "failed"), id_of(mixed, "held"), 999, check=False)
    assert (done.returncode, done.stdout) == (1, "1 row reset\n")
    _paused, held, missing = done.stderr.splitlines()
    assert "release" in held
    assert "999" in missing


def test_an_empty_filter_does_not_delete_everything(stopped):
    """As from a script whose variable is not set."""
    stopped.insert()
    stopped.run("delete", "--to", "", check=False)
    assert len(stopped.rows()) == 1


def test_deleting_one_recipient_leaves_the_message_to_the_others(daemon, relay):
    daemon.run("pause")
    daemon.run("delete", daemon.send(to=["a@example.org", "b@example.org"], body="Still here."))
    daemon.run("resume")
    daemon.wait_for_event("sent")
    assert relay.recipients == ["b@example.org"]
    assert b"Still here." in relay.mails[0].data


@pytest.mark.parametrize("command", ["hold", "delete"])
def test_mail_in_flight_is_stopped_before_its_dot(daemon, relay, command):
    stall = relay.fault("data", STALL)
    row_id = daemon.send()
    daemon.wait_for(lambda: stall.hits)
    assert changed(daemon, command, row_id) == 1
    stall.clear()
    daemon.wait_for(lambda: relay.aborted)
    assert relay.mails == []


@pytest.mark.parametrize("stage", ["data", "dot"])
def test_mail_in_flight_is_not_sent_twice_by_any_command(daemon, relay, stage):
    stall = relay.fault(stage, STALL)
    row_id = daemon.send()
    daemon.wait_for(lambda: stall.hits)
    for command in ("retry", "hold", "release"):
        daemon.run(command, row_id, check=False)
    stall.clear()
    daemon.wait_for(lambda: daemon.rows() == [])
    daemon.wait_for_event("sent", id=daemon.send(to="later@example.org"))
    assert relay.recipients == ["user@example.org", "later@example.org"]


def test_a_bulk_command_lets_the_daemon_work_between_its_steps(daemon, cleanup):
    daemon.sql(
        f"with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < {BULK})"
        " insert into email_queue (from_address, to_address, subject, message, state)"
        " select 'bulk@example.com', n || '@example.org', 'Bulk', 'Hello.', 'held' from numbers"
    )
    daemon.sql(
        "create table backlog_at_acceptance (remaining);"
        "create trigger note after insert on email_queue begin"
        " insert into backlog_at_acceptance select count(*) from email_queue where state = 'held'; end"
    )
    deleting = cleanup.enter_context(ThreadPoolExecutor()).submit(changed, daemon, "delete", "--state", "held")
    for number in itertools.takewhile(lambda _: not deleting.done(), itertools.count()):
        daemon.send(subject=f"Mail {number}")
    assert deleting.result() == BULK
    assert daemon.sql("select * from backlog_at_acceptance where remaining between 1 and ?", BULK - 1)


@pytest.mark.parametrize("empty", ["", " ", ","])
def test_an_empty_state_is_refused_and_widens_nothing(mixed, empty):
    """As from an unset variable in a script."""
    done = mixed.run("delete", "--state", empty, "--subject", "About", check=False)
    assert states(mixed) == AT_FIRST
    assert done.returncode == 2
    assert "--state" in done.stderr.splitlines()[-1]
