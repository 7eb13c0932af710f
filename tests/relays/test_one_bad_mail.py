"""A refusal is first about the narrowest thing that it can concern: that recipient at RCPT, otherwise that mail."""

import pytest
from harness.clock import DAY, MINUTE
from harness.relay import CLOSE, EXTENSIONS
from scenes import (
    ONE_TRY,
    addresses,
    delivered,
    linger,
    pass_to_next_try,
    refused,
    relay_status,
    to,
    wait_announced,
)

BAD = "bad@example.org"
NOT_NOW = "421 4.7.0 Not now"


def blame_on_relay(daemon):
    return [event for name in ("relay_down", "relay_paused", "relay_stopped") for event in daemon.events(name)]


def back_off(daemon, clock, times):
    """Let the one bad mail be refused so many times. Return the log's line for each."""
    for count in range(1, times):
        pass_to_next_try(clock, daemon.wait_for_event("throttled", count=count))
    daemon.wait_for_event("throttled", count=times)
    return daemon.events("throttled")[:times]


@pytest.mark.parametrize("extensions", [EXTENSIONS, ()], ids=["pipelined", "step by step"])
@pytest.mark.parametrize("action", [NOT_NOW, CLOSE], ids=["421", "hang-up"])
def test_one_recipient_that_ends_the_connection_costs_the_others_nothing(
    make_daemon, make_relay, clock, extensions, action
):
    relay = make_relay(extensions=extensions)
    relay.fault("rcpt", action, when=to(BAD))
    daemon = make_daemon(relay, ONE_TRY, program=clock.program)
    good = addresses(119)
    daemon.send(to=[*good[:70], BAD, *good[70:]])
    daemon.wait_for_event("sent", count=119)
    assert blame_on_relay(daemon) == []
    daemon.wait_for(lambda: not daemon.rows(state="sending"))
    clock.advance(5 * DAY + MINUTE)
    daemon.wait_for(lambda: daemon.states() == {BAD: "failed"})
    assert sorted(relay.recipients) == good


@pytest.mark.parametrize(
    ("stage", "reply"),
    [
        ("dot", NOT_NOW),
        ("data", "550 5.7.0 Mail relay denied [192.0.2.1]."),
        ("rcpt", "530 5.7.0 Authentication required"),
        ("dot", "554 Access denied: User `smtp' is not authorized to perform `ses:SendRawEmail' on this identity"),
    ],
    ids=["421", "Mail relay denied", "530", "ses:SendRawEmail"],
)
def test_a_mail_that_is_always_refused_delays_no_other(make_daemon, relay, clock, stage, reply):
    relay.fault(stage, reply, when=to(BAD))
    daemon = make_daemon(relay, ONE_TRY, program=clock.program)
    daemon.send(to=BAD)
    back_off(daemon, clock, 8)  # Its next try is now further off than this test would wait.
    delivered(daemon, to="good@example.org")
    assert daemon.states() == {BAD: "queued"}
    assert blame_on_relay(daemon) == daemon.events("deferred") == daemon.events("failed") == []


def test_retrying_a_mail_that_draws_530_leaves_the_relay_up(daemon, relay):
    relay.fault("rcpt", "530 5.7.0 Authentication required", when=to(BAD))
    bad = refused(daemon, to=BAD)
    before = len(daemon.events("throttled"))
    daemon.run("retry", "--all")
    daemon.wait_for_event("throttled", count=before + 1)
    delivered(daemon)
    assert relay_status(daemon)["state"] == "up"
    assert {event["id"] for event in daemon.events() if "530" in event.get("reply", "")} == {str(bad)}


def test_its_own_back_off_doubles_from_a_second_to_15_minutes(make_daemon, relay, clock):
    relay.fault("data", NOT_NOW)
    daemon = make_daemon(relay, ONE_TRY, program=clock.program)
    daemon.send()
    waits = [wait_announced(event) for event in back_off(daemon, clock, 12)]
    assert waits == pytest.approx([1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900], abs=5)
    assert waits[0] <= 1
    clock.advance(14 * MINUTE)
    linger()
    assert [(row["state"], row["retry_count"], row["attempts"]) for row in daemon.rows()] == [("queued", 0, 12)]


def test_retry_ends_a_back_off(make_daemon, relay, clock):
    fault = relay.fault("data", NOT_NOW)
    daemon = make_daemon(relay, program=clock.program)
    row_id = daemon.send()
    back_off(daemon, clock, 8)
    fault.clear()
    daemon.run("retry", row_id)
    daemon.wait_for_event("sent", id=row_id)


def test_a_passing_421_does_not_put_a_mail_behind_the_backlog(make_daemon, relay, clock):
    relay.fault("rcpt", NOT_NOW, when=to("unlucky"), times=1)
    daemon = make_daemon(relay.settings(rate="5/m", connections=1), program=clock.program)
    daemon.send(to="unlucky@example.org")
    daemon.send(to=addresses(1))
    for recipient in addresses(30, "later"):
        daemon.send(to=recipient)
    daemon.wait_for_event("sent", count=4)
    clock.advance(MINUTE + 1)
    daemon.wait_for_event("sent", count=9)
    assert "unlucky@example.org" in relay.recipients


def test_a_slow_down_makes_only_that_recipient_fail_over(make_daemon, make_relay):
    first, spare = make_relay(), make_relay()
    first.fault("rcpt", NOT_NOW, when=to(BAD))
    daemon = make_daemon([first, spare], ONE_TRY)
    daemon.send(to=["a@example.org", BAD, "b@example.org"])
    daemon.wait_for_event("sent", count=3)
    delivered(daemon, to="c@example.org")
    assert sorted(first.recipients) == ["a@example.org", "b@example.org", "c@example.org"]
    assert spare.recipients == [BAD]


def test_a_mail_that_every_relay_slows_down_backs_off(make_daemon, make_relay, clock):
    relays = make_relay(), make_relay()
    faults = [relay.fault("data", NOT_NOW) for relay in relays]
    daemon = make_daemon(relays, ONE_TRY, program=clock.program)
    daemon.send()
    back_off(daemon, clock, 9)
    linger()
    assert all(fault.hits for fault in faults)
    assert sum(fault.hits for fault in faults) <= 10
    faults[0].clear()
    for _ in range(2):
        clock.advance(15 * MINUTE)
        linger()
    daemon.wait_for_event("sent")


def test_a_pooled_connection_that_answers_4xx_and_closes_was_only_stale(make_daemon, relay):
    """SES does this to a connection that has idled for ten seconds."""

    def time_out(session):
        session.say_last("451 4.4.2 Timeout waiting for data from client.")

    stale = relay.fault("mail", time_out, when=lambda session: session.delivered)
    daemon = make_daemon(relay.settings(connections=1), ONE_TRY)
    for recipient in addresses(5):
        delivered(daemon, to=recipient)
    assert stale.hits == 4
    assert relay.recipients == addresses(5)
    assert blame_on_relay(daemon) == daemon.events("throttled") == []


def test_a_farewell_on_an_idle_connection_is_not_taken_for_the_next_mails_reply(make_daemon, relay):
    relay.fault("dot", "250 Ok\n451 4.4.2 Timeout waiting for data from client.", times=1)
    daemon = make_daemon(relay.settings(connections=1), ONE_TRY)
    for recipient in addresses(2):
        delivered(daemon, to=recipient)
    assert [mail.connection for mail in relay.mails] == [1, 2]
