"""Every recipient that leaves the queue is in the history, where `history` and `show` find it."""

import datetime
import json

import pytest
from harness.programs import need
from harness.relay import CLOSE, STALL
from harness.slow_disk import SlowDisk
from views import deliver, ids, objects, table

INVOICE = (
    b"Message-ID: <invoice-7@example.com>\r\nTo: ann@example.org\r\n"
    b"Subject: =?utf-8?q?Rechnung_f=C3=BCr_Mai?=\r\n\r\nHello.\r\n"
)


def outcomes(daemon):
    return {row["to_address"]: row["outcome"] for row in daemon.sql("select * from email_history")}


def test_a_sent_mail_leaves_every_documented_column(make_daemon, relay):
    relay.fault("dot", "250 2.0.0 Ok: queued as ABC123")
    daemon = make_daemon(relay.settings(name="main"), env={"TZ": "EST5"})
    row_id = deliver(daemon, INVOICE, to="ann@example.org")
    (row,) = objects(daemon, "history")
    assert row.items() <= daemon.sql("select * from email_history")[0].items()
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(row.pop("time") + "Z")
    assert abs(age) < datetime.timedelta(minutes=10)
    assert row == {
        "id": row_id,
        "outcome": "sent",
        "from_address": "app@example.com",
        "to_address": "ann@example.org",
        "delivered_to": "ann@example.org",
        "subject": "Rechnung für Mai",
        "message_id": "<invoice-7@example.com>",
        "relay": "main",
        "reply": "250 2.0.0 Ok: queued as ABC123",
        "attempts": 1,
    }


def test_only_the_recipients_that_the_relay_took_are_sent(daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == "bad@example.org")
    relay.fault("dot", CLOSE, when=lambda session: session.recipient == "doubt@example.org")
    daemon.send(to=["a@example.org", "bad@example.org", "b@example.org"])
    daemon.send(to="doubt@example.org")
    daemon.wait_for(lambda: daemon.states() == {"bad@example.org": "failed", "doubt@example.org": "uncertain"})
    assert outcomes(daemon) == {"a@example.org": "sent", "b@example.org": "sent"}


def test_a_row_is_never_in_both_tables_or_in_neither(daemon):
    daemon.run("pause")
    for number in range(300):
        daemon.insert(subject=f"Mail {number}")
    daemon.run("resume")
    count = "select (select count(*) from email_queue) as waiting, (select count(*) from email_history) as finished"
    while True:
        (seen,) = daemon.sql(count)
        assert seen["waiting"] + seen["finished"] == 300
        if not seen["waiting"]:
            break


def test_the_history_costs_no_sync(make_daemon, relay):
    need("gcc")
    mails, syncs = 40, {}
    for keep in ("30d", 0):
        with SlowDisk(0) as disk:
            daemon = make_daemon(relay, {"queue": {"keep_history": keep}}, env=disk.environment)
            for _ in range(mails):
                deliver(daemon)
            syncs[keep] = disk.syncs()
    assert mails <= syncs["30d"] < syncs[0] + mails / 2


def test_attempts_counts_every_offer_across_resets(daemon, relay):
    relay.fault("rcpt", "450 4.2.0 Greylisted", times=2)
    row_id = daemon.send()
    for count in (1, 2):
        daemon.wait_for_event("deferred", count=count)
        daemon.run("retry", row_id)
    daemon.wait_until_recorded()
    assert objects(daemon, "history")[0]["attempts"] == 3


def test_an_expired_mail_keeps_the_reply_that_failed_it(make_daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user")
    daemon = make_daemon(relay, {"queue": {"keep_failed": "200ms", "poll_interval": "100ms"}})
    daemon.send()
    daemon.wait_until_empty()
    (row,) = objects(daemon, "history")
    assert (row["outcome"], row["attempts"]) == ("expired", 1)
    assert "550 5.1.1 No such user" in row["reply"]


@pytest.mark.parametrize("running", [True, False], ids=["daemon up", "daemon down"])
def test_deletions_by_the_command_and_by_outside_sql_leave_a_trace(mixed, running):
    need("sqlite3")
    subjects = {row["id"]: row["subject"] for row in mixed.rows()}
    if not running:
        mixed.stop()
    mixed.run("delete", "--state", "failed")
    mixed.shell("delete from email_queue where state = 'held'", "delete from email_queue")
    history = objects(mixed, "history")
    assert {row["id"]: row["subject"] for row in history} == subjects
    assert {row["outcome"] for row in history} == {"deleted"}
    assert all(row["message_id"] for row in history)


def test_a_deletion_that_is_rolled_back_leaves_no_trace(stopped):
    stopped.insert()
    stopped.sql("begin; delete from email_queue; rollback")
    assert outcomes(stopped) == {}


def test_mail_deleted_after_its_dot_is_recorded_as_sent(daemon, relay):
    stall = relay.fault("dot", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    daemon.sql("delete from email_queue")
    stall.clear()
    daemon.wait_for(lambda: outcomes(daemon) == {"user@example.org": "sent"})


def test_mail_deleted_after_its_dot_has_no_content_to_show_or_resend(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_sent": "1h"}})
    stall = relay.fault("dot", STALL)
    row_id = daemon.send()
    daemon.wait_for(lambda: stall.hits)
    daemon.sql("delete from email_queue")
    stall.clear()
    daemon.wait_for(lambda: daemon.sql("select 1 from email_history where outcome = 'sent'"))
    assert "user@example.org" in daemon.run("show", row_id).stdout
    for command in (["show", row_id, "--raw"], ["resend", row_id]):
        done = daemon.run(*command, check=False)
        assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert len(relay.mails) == 1


def test_aliased_mail_is_found_by_its_name_and_by_its_real_address(make_daemon, relay):
    daemon = make_daemon(relay, {"aliases": {"root": ["ann@example.org", "bob@example.org"]}})
    daemon.send(to="root")
    daemon.wait_until_recorded(count=2)
    assert sorted(row["delivered_to"] for row in objects(daemon, "history", "--to", "root")) == sorted(relay.recipients)
    (row,) = objects(daemon, "history", "--to", "bob@example.org")
    assert (row["to_address"].partition("@")[0], row["delivered_to"]) == ("root", "bob@example.org")
    assert "bob@example.org" in daemon.run("history").stdout
    assert len([line for line in daemon.log().splitlines() if "event=sent" in line and "bob@example.org" in line]) == 1


def test_redirected_mail_says_where_it_went(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"redirect_to": "inbox@example.com"}})
    deliver(daemon)
    (row,) = objects(daemon, "history")
    assert (row["to_address"], row["delivered_to"]) == ("user@example.org", "inbox@example.com")


def test_history_is_newest_first_and_takes_each_filter(daemon, relay):
    daemon.run("pause")
    early = daemon.send(sender="shop@example.net", to="joann@example.org", subject="Queued first, finished last")
    daemon.run("hold", early)
    daemon.run("resume")
    relay.fault("dot", "250 Ok: queued as ABC123", times=1)
    invoice = deliver(daemon, INVOICE, to="ann@example.org")
    other = deliver(daemon, to="bob@example.com")
    daemon.sql("update email_history set time = datetime('now', (id - 10) || ' minutes')")
    daemon.run("delete", early)
    expected = {
        (): [early, other, invoice],
        ("--to", "ANN@example.org"): [invoice],
        ("--to", "@example.org"): [early, invoice],
        ("--from", "shop@example.net"): [early],
        ("--subject", "FÜR"): [invoice],
        ("--subject", "%"): [],
        ("--error", "abc123"): [invoice],
        ("--state", "sent"): [other, invoice],
        ("--state", "deleted,expired"): [early],
        ("--state", "sent", "--to", "ann"): [invoice],
    }
    assert {filters: ids(daemon, "history", *filters) for filters in expected} == expected


def test_the_table_and_show_give_a_finished_mail(daemon):
    row_id = deliver(daemon, INVOICE, to="ann@example.org")
    (line,) = [line for line in table(daemon.run("history").stdout) if line[0] == str(row_id)]
    assert {"sent", "ann@example.org", "Rechnung für Mai"} <= set(line)
    shown = table(daemon.run("show", row_id).stdout)
    assert ["outcome", "sent"] in shown
    assert ["reply", "250 2.0.0 Ok: taken"] in shown
    assert objects(daemon, "history")[0].items() <= json.loads(daemon.run("show", row_id, "--json").stdout).items()


def test_show_raw_of_a_mail_whose_content_is_gone_names_keep_sent(daemon):
    done = daemon.run("show", deliver(daemon), "--raw", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "keep_sent" in done.stderr


def test_list_and_show_point_to_the_history_when_they_find_nothing(daemon):
    deliver(daemon)
    assert "mailqueued history" in daemon.run("list", "--to", "user@example.org").stderr
    done = daemon.run("show", 999, check=False)
    assert done.returncode == 1
    assert "history" in done.stderr


def test_an_empty_history_is_a_sentence_or_no_json_at_all(stopped):
    assert len(stopped.run("history").stdout.splitlines()) == 1
    assert objects(stopped, "history") == []


def test_odd_values_can_be_deleted_and_then_searched(stopped):
    stopped.sql(
        "insert into email_queue (from_address, to_address, subject, error)"
        " values (null, null, cast(x'47f6' as text), x'00ff'); delete from email_queue"
    )
    assert [row["subject"] for row in objects(stopped, "history", "--subject", "g")] == ["Gö"]
    assert "Gö" in stopped.run("history").stdout
    assert "Gö" in stopped.run("show", 1).stdout
