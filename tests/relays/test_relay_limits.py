"""A relay's own limits: size, recipients in a transaction, messages on a connection, and connections."""

import pytest
from harness.relay import CLOSE, EXTENSIONS, STALL
from scenes import ONE_TRY, held_back, linger

RECIPIENTS = [f"user{number:02}@example.org" for number in range(12)]


def send_one_each(daemon):
    for recipient in RECIPIENTS:
        daemon.send(to=recipient)


def assert_each_delivered_once(daemon, relay):
    daemon.wait_for_event("sent", count=len(RECIPIENTS))
    assert sorted(relay.recipients) == RECIPIENTS
    assert daemon.events("failed") == []


def test_mail_over_the_announced_size_fails_without_being_uploaded(make_daemon, make_relay):
    relay = make_relay(max_size=2000)
    daemon = make_daemon(relay)
    daemon.wait_for_event("failed", id=daemon.send(body="A line of text.\n" * 200))
    assert "DATA" not in relay.commands
    assert "2000" in daemon.rows()[0]["error"].replace(",", "")
    daemon.wait_for_event("sent", id=daemon.send())
    assert int(relay.mails[0].parameters["SIZE"]) == len(relay.mails[0].data)


@pytest.mark.parametrize("announcement", ["SIZE", "SIZE 0"])
def test_size_without_a_limit_stops_nothing(make_daemon, relay, announcement):
    relay.fault("ehlo", f"250-relay.test\n250 {announcement}")
    daemon = make_daemon(relay)
    daemon.wait_for_event("sent", id=daemon.send())
    assert len(relay.mails) == 1


@pytest.mark.parametrize("extensions", [EXTENSIONS, ()], ids=["pipelined", "step by step"])
@pytest.mark.parametrize("reply", ["452 4.5.3 Too many recipients", "552 Too many recipients"])
def test_recipients_beyond_the_limit_go_in_the_next_transaction(make_daemon, make_relay, extensions, reply):
    relay = make_relay(extensions=extensions)
    relay.fault("rcpt", reply, when=lambda session: len(session.recipients) == 5)
    daemon = make_daemon(relay, ONE_TRY)
    daemon.send(to=RECIPIENTS)
    assert_each_delivered_once(daemon, relay)
    assert sorted(len(mail.recipients) for mail in relay.mails) == [2, 5, 5]


def test_too_many_recipients_with_none_accepted_spends_a_try(make_daemon, make_relay):
    relay = make_relay(max_recipients=0)
    daemon = make_daemon(relay, ONE_TRY)
    daemon.wait_for_event("failed", id=daemon.send())
    assert sum(command.startswith("RCPT") for command in relay.commands) == 1


def test_no_transaction_has_more_recipients_than_ses_allows(make_daemon, relay):
    """SES takes every RCPT, and refuses a message with more than 50 for good."""
    relay.fault("dot", "554 Transaction failed: Recipient count exceeds 50.", when=lambda s: len(s.recipients) > 50)
    daemon = make_daemon(relay)
    daemon.send(to=[f"user{number}@example.org" for number in range(120)])
    daemon.wait_for(lambda: len(daemon.events("sent") + daemon.events("failed")) == 120)
    assert len(set(relay.recipients)) == len(relay.recipients) == 120


@pytest.mark.parametrize("action", ["421 4.7.0 Too many messages on this connection", CLOSE], ids=["421", "hang-up"])
def test_a_limit_of_messages_on_a_connection_costs_no_try(make_daemon, relay, action):
    relay.fault("mail", action, when=lambda session: session.delivered == 5)
    daemon = make_daemon(relay.settings(connections=1), ONE_TRY)
    send_one_each(daemon)
    assert_each_delivered_once(daemon, relay)


def test_connections_is_the_most_that_are_open(make_daemon, relay):
    stall = relay.fault("data", STALL)
    daemon = make_daemon(relay.settings(connections=3))
    send_one_each(daemon)
    daemon.wait_for(lambda: stall.hits == 3)
    stall.clear()
    assert_each_delivered_once(daemon, relay)
    assert relay.peak_connections == 3


@pytest.mark.parametrize(
    ("stage", "action"),
    [
        ("greeting", "421 4.7.0 Too many connections"),
        ("greeting", CLOSE),
        ("mail", "432 4.3.2 Concurrent connections limit exceeded."),
        ("dot", "432 4.3.2 Concurrent connections limit exceeded."),
    ],
)
def test_a_relay_that_allows_fewer_connections_gets_fewer(make_daemon, relay, stage, action):
    daemon = make_daemon(relay.settings(name="provider"), ONE_TRY)
    daemon.wait_for_event("sent", id=daemon.send())
    allowed = relay.mails.pop().connection
    stall = relay.fault("data", STALL, when=lambda session: session.number == allowed)
    refusal = relay.fault(stage, action, when=lambda session: session.number != allowed)
    send_one_each(daemon)
    daemon.wait_for(lambda: stall.hits and refusal.hits)
    daemon.wait_for(lambda: daemon.metric("relay_up", relay="provider"))
    stall.clear()
    daemon.wait_for(lambda: len(relay.mails) == len(RECIPIENTS))
    assert_each_delivered_once(daemon, relay)
    assert refusal.hits <= 20
    assert daemon.events("relay_down") == daemon.events("relay_paused") == daemon.events("relay_stopped") == []


def test_an_idle_connection_is_closed_with_quit(daemon, relay):
    daemon.wait_for_event("sent", id=daemon.send())
    daemon.wait_for(lambda: relay.open_connections == 0, timeout=90)
    daemon.wait_for(lambda: all(session.commands[-1] == "QUIT" for session in relay.connections))


def test_a_stop_closes_connections_with_quit(daemon, relay):
    daemon.wait_for_event("sent", id=daemon.send())
    assert daemon.stop() == 0
    daemon.wait_for(lambda: all(session.commands[-1] == "QUIT" for session in relay.connections), timeout=5)


def test_a_connection_too_many_is_not_opened_again_for_each_waiting_mail(make_daemon, relay):
    with held_back(relay):
        daemon = make_daemon(relay.settings(connections=2), ONE_TRY)
        stall = relay.fault("data", STALL, when=lambda session: session.number == 1)
        crowded = "432 4.3.2 Concurrent connections limit exceeded."
        refusal = relay.fault("dot", crowded, when=lambda session: session.number > 1)
        send_one_each(daemon)
    daemon.wait_for(lambda: stall.hits and refusal.hits)
    linger()
    assert refusal.hits <= 3
    stall.clear()
    assert_each_delivered_once(daemon, relay)
