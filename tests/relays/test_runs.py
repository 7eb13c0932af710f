"""Three different mails that a relay refuses alike are a run, which stops that sender or the whole relay."""

import itertools

import pytest
from harness.clock import HOUR, MINUTE
from harness.daemon import SENDER
from harness.relay import CLOSE
from scenes import (
    ONE_TRY,
    UNHEARD_OF,
    addresses,
    by,
    delivered,
    held_back,
    insert_many,
    linger,
    refused,
    relay_status,
    reports_at,
    to,
)

OTHER = "other@example.com"
LATER = "450 4.7.1 Not today"
SENDING_PAUSED = "554 Message rejected: Sending paused for this account."
ACCOUNT_WIDE = pytest.mark.parametrize(
    ("stage", "action"),
    [("dot", SENDING_PAUSED), ("mail", CLOSE), ("rcpt", UNHEARD_OF), ("data", LATER)],
    ids=["a known wording", "a hang-up", "an unknown 5xx", "an unknown 4xx"],
)


@pytest.fixture
def start(make_daemon, relay, clock):
    def start(*spares, **queue):
        relays = [relay.settings(name="first", connections=1), *(each.settings(name="spare") for each in spares)]
        return make_daemon(relays, {"queue": queue}, program=clock.program)

    return start


def refuse_each(daemon, recipients, **mail):
    return [refused(daemon, to=recipient, **mail) for recipient in recipients]


def assert_no_run(daemon, states):
    linger()
    assert daemon.events("relay_stopped") == []
    assert [row["state"] for row in daemon.rows()] == states


# A relay that refuses everything


@ACCOUNT_WIDE
def test_a_backlog_waits_for_a_refusing_relay_and_goes_when_it_recovers(make_daemon, relay, clock, stage, action):
    fault = relay.fault(stage, action)
    config = {"queue": {"bounce_to": "sender"}}
    daemon = make_daemon(relay.settings(name="first", connections=3), config, program=clock.program)
    insert_many(daemon, addresses(60))
    daemon.wait_for(lambda: daemon.metric("relay_refusing", relay="first") == 2)
    daemon.wait_for(lambda: daemon.metric("trouble", condition="relay_refusing") == 2)
    daemon.wait_for(lambda: {(row["state"], row["retry_count"]) for row in daemon.rows()} == {("queued", 0)})
    assert len(daemon.rows(attempts=0)) >= 45
    clock.advance(2 * MINUTE)  # Any report would now be due.
    linger()
    fault.clear()
    clock.advance(15 * MINUTE)
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == addresses(60)
    daemon.wait_for(lambda: daemon.metric("trouble", condition="relay_refusing") == 0)


@ACCOUNT_WIDE
def test_a_spare_takes_the_backlog_of_a_refusing_relay(make_daemon, make_relay, relay, stage, action):
    spare = make_relay()
    relay.fault(stage, action)
    daemon = make_daemon([relay, spare], {"queue": {"bounce_to": "sender"}})
    insert_many(daemon, addresses(60))
    daemon.wait_until_empty()
    assert sorted(spare.recipients) == addresses(60)


def test_status_shows_a_refusing_relay_with_its_reply(start, relay):
    relay.fault("dot", SENDING_PAUSED)
    daemon = start()
    insert_many(daemon, addresses(5))
    daemon.wait_for(lambda: relay_status(daemon)["state"] == "refusing")
    assert SENDING_PAUSED in daemon.run("status", check=False).stdout
    assert daemon.run("status", "--check", check=False).returncode == 2


# What is a run


def test_the_third_mail_makes_a_run_whatever_the_words_after_the_codes(start, relay):
    numbers = itertools.count()
    relay.fault("rcpt", lambda _: f"554 5.7.1 Incident {next(numbers)}")
    daemon = start()
    refuse_each(daemon, addresses(2))
    assert_no_run(daemon, ["failed"] * 2)
    refused(daemon, to="third@example.org")
    assert daemon.wait_for_event("relay_stopped")["sender"] == SENDER
    daemon.wait_for(lambda: [(row["state"], row["retry_count"]) for row in daemon.rows()] == [("queued", 0)] * 3)
    assert all("Incident" in row["error"] for row in daemon.rows())


def test_mails_to_one_recipient_are_no_run(start, relay):
    relay.fault("rcpt", UNHEARD_OF)
    daemon = start()
    for number in range(4):
        refused(daemon, subject=f"Mail {number}")
    assert_no_run(daemon, ["failed"] * 4)


def test_one_mail_in_many_transactions_is_no_run(start, relay):
    relay.fault("dot", UNHEARD_OF)
    daemon = start()
    daemon.send(to=addresses(200))
    daemon.wait_for_event("failed", count=200)
    assert_no_run(daemon, ["failed"] * 200)


def test_a_mail_that_is_taken_breaks_a_run(start, relay):
    relay.fault("dot", UNHEARD_OF, when=to("bad"))
    daemon = start()
    refuse_each(daemon, addresses(2, "bad-early"))
    delivered(daemon)
    refuse_each(daemon, addresses(2, "bad-late"))
    assert_no_run(daemon, ["failed"] * 4)


def test_refusals_that_differ_in_step_or_code_are_no_run(start, relay):
    daemon = start()
    odd_ones = [("dot", UNHEARD_OF), ("rcpt", "550 5.7.1 No"), ("rcpt", "554 5.7.2 No")]
    refusals = [each for odd in odd_ones for each in (("rcpt", UNHEARD_OF), ("rcpt", UNHEARD_OF), odd)]
    for (stage, reply), recipient in zip(refusals, addresses(9), strict=True):
        relay.fault(stage, reply, times=1)
        refused(daemon, to=recipient)
    assert_no_run(daemon, ["failed"] * 9)


@pytest.mark.parametrize(
    ("reply", "state"),
    [("550 5.1.1 Who?", "failed"), ("550 User unknown", "failed"), ("450 4.2.0 Greylisted, come back", "deferred")],
)
def test_replies_that_name_the_mailbox_are_no_run(start, relay, reply, state):
    relay.fault("rcpt", reply)
    daemon = start()
    refuse_each(daemon, addresses(5))
    assert_no_run(daemon, [state] * 5)


def test_mail_that_is_refused_as_before_counts_only_after_a_reset(start, relay, clock):
    relay.fault("dot", LATER, when=to("bad"))
    daemon = start()
    for recipient in addresses(3, "bad"):
        refused(daemon, to=recipient)
        delivered(daemon)
    clock.advance(2 * MINUTE)
    daemon.wait_for_event("deferred", count=6)
    assert_no_run(daemon, ["deferred"] * 3)
    daemon.run("retry", "--all")
    daemon.wait_for_event("relay_stopped")


def test_uncertain_mail_is_no_run_but_pauses_the_relay(start, make_relay, relay):
    relay.fault("dot", CLOSE, take=True, times=3)
    spare = make_relay()
    daemon = start(spare)
    refuse_each(daemon, addresses(2))
    assert daemon.events("relay_paused") == []
    refused(daemon, to="third@example.org")
    daemon.wait_for_event("relay_paused")
    assert_no_run(daemon, ["uncertain"] * 3)
    assert (len(relay.mails), spare.mails) == (3, [])


def test_a_list_with_many_unknown_recipients_drains(start, relay):
    """The reply has no status code and no telling word, and three in a row happen by chance."""
    recipients = [f"{'bad' if number % 12 < 4 else 'good'}{number:03}@example.org" for number in range(120)]
    relay.fault("rcpt", "550 Rejected", when=to("bad"))
    daemon = start()
    insert_many(daemon, recipients)
    daemon.wait_for(lambda: len(relay.mails) == 80)
    daemon.wait_for(lambda: [row["state"] for row in daemon.rows()] == ["failed"] * 40)
    assert sorted(relay.recipients) == [each for each in recipients if each.startswith("good")]


# What a run does


def test_a_run_stops_only_its_sender(start, relay):
    relay.fault("mail", UNHEARD_OF, when=by(SENDER))
    daemon = start(max_tries=1)
    insert_many(daemon, addresses(30))
    daemon.wait_for(lambda: daemon.metric("relay_refusing", relay="first") == 2)
    for _ in range(3):
        delivered(daemon, sender=OTHER)
    daemon.wait_for(lambda: daemon.metric("relay_refusing", relay="first") == 1)
    assert daemon.events("relay_resumed") == daemon.rows(state="failed") == []
    assert len(daemon.rows(attempts=0)) >= 20


def test_mail_of_other_senders_does_not_hide_one_senders_run(start, relay):
    relay.fault("mail", UNHEARD_OF, when=by(SENDER))
    daemon = start()
    for recipient in addresses(3):
        delivered(daemon, sender=OTHER)
        refused(daemon, to=recipient)
    assert daemon.wait_for_event("relay_stopped")["sender"] == SENDER


def test_a_run_that_spans_senders_stops_the_relay(start, relay):
    relay.fault("mail", UNHEARD_OF)
    with held_back(relay):
        daemon = start(max_tries=1)
        for sender, recipient in zip(addresses(30, domain="example.com"), addresses(30), strict=True):
            daemon.send(sender=sender, to=recipient)
    daemon.wait_for_event("relay_refusing", count=2)
    assert daemon.rows(state="failed") == []
    assert len(daemon.rows(attempts=0)) >= 20


def test_a_failure_of_over_a_minute_ago_is_not_undone(start, relay, clock):
    relay.fault("rcpt", UNHEARD_OF)
    daemon = start()
    old = refused(daemon, to="old@example.org")
    clock.advance(MINUTE + 5)
    recent, _ = refuse_each(daemon, addresses(2))
    daemon.wait_for_event("stranded", id=recent)
    assert [row["id"] for row in daemon.rows(state="failed")] == [old]


def test_the_report_on_a_failure_that_could_begin_a_run_waits_a_minute(start, relay, clock):
    relay.fault("rcpt", UNHEARD_OF, when=to("bad"))
    daemon = start(bounce_to="sender")
    refused(daemon, to="bad@example.org")
    clock.advance(30)
    linger()
    assert relay.mails == []
    clock.advance(31)
    daemon.wait_for(lambda: reports_at(relay))


def test_a_stop_outlasts_a_restart(start, relay, clock):
    fault = relay.fault("rcpt", UNHEARD_OF)
    daemon = start()
    insert_many(daemon, addresses(30))
    daemon.wait_for_event("relay_refusing")
    daemon.restart()
    daemon.wait_for(lambda: daemon.events("relay_refusing", this_run=True))
    assert daemon.events("failed", this_run=True) == []
    fault.clear()
    clock.advance(MINUTE)
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == addresses(30)


# Failing over


def test_one_flows_5xx_at_the_end_of_data_is_kept_from_the_spare(make_daemon, make_relay, relay, clock):
    spare = make_relay()
    relay.fault("dot", UNHEARD_OF)
    daemon = make_daemon([relay, spare], ONE_TRY, program=clock.program)
    insert_many(daemon, addresses(20), subject="Cheap pills")
    daemon.wait_for_event("relay_refusing")
    linger()
    clock.advance(HOUR)
    daemon.wait_for_event("relay_refusing", count=2)
    linger()
    assert spare.mails == daemon.rows(state="failed") == []


def test_several_flows_5xx_at_the_end_of_data_fail_over(start, make_relay, relay):
    spare = make_relay()
    relay.fault("dot", UNHEARD_OF)
    daemon = start(spare)
    for recipient in addresses(6):
        daemon.send(to=recipient, subject=f"For {recipient}")
    daemon.wait_until_empty()
    assert sorted(spare.recipients) == addresses(6)


def test_only_the_stopped_sender_fails_over_and_it_comes_back(start, make_relay, relay, clock):
    fault = relay.fault("mail", UNHEARD_OF, when=by(SENDER))
    daemon = start(make_relay())
    insert_many(daemon, addresses(10))
    daemon.wait_until_empty()
    assert (delivered(daemon, sender=OTHER), delivered(daemon)) == ("first", "spare")
    fault.clear()
    clock.advance(15 * MINUTE)
    assert [delivered(daemon) for _ in range(3)] == ["first"] * 3
