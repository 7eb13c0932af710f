"""Relays are tried in order, and mail returns to the first when it recovers."""

import itertools

import pytest
from harness.daemon import patched
from harness.ports import is_listening
from harness.relay import CLOSE, STALL

NUMBERS = itertools.count()


@pytest.fixture
def first(make_relay):
    return make_relay(tls="starttls", users={"app": "password"})


@pytest.fixture
def second(make_relay):
    return make_relay()


@pytest.fixture
def start(make_daemon, first, second):
    return lambda **queue: make_daemon([first.settings(name="first"), second.settings(name="second")], {"queue": queue})


def relay_of_new_mail(daemon):
    return daemon.wait_for_event("sent", id=daemon.send(subject=f"Mail {next(NUMBERS)}"))["relay"]


def test_the_second_relay_gets_nothing_while_the_first_works(start, first):
    daemon = start()
    stall = first.fault("data", STALL)
    for number in range(15):
        daemon.send(subject=f"Mail {number}")
    daemon.wait_for(lambda: stall.hits == 10)
    stall.clear()
    daemon.wait_for_event("sent", count=15)
    assert len(first.mails) == 15


def test_mail_fails_over_and_comes_back(start, first):
    daemon = start()
    assert relay_of_new_mail(daemon) == "first"
    first.stop()
    assert relay_of_new_mail(daemon) == "second"
    daemon.wait_for(lambda: [daemon.metric("relay_up", relay=name) for name in ("first", "second")] == [0, 1])
    first.start()
    daemon.wait_for(lambda: daemon.metric("relay_up", relay="first"))
    assert relay_of_new_mail(daemon) == "first"
    assert daemon.metric("deferred_total") == 0


@pytest.mark.parametrize(
    ("stage", "action"),
    [
        ("greeting", "554 5.3.2 No service"),
        ("starttls", "454 4.7.0 TLS is not available"),
        ("tls", CLOSE),
        ("auth", "535 5.7.8 Bad credentials"),
        ("mail", "530 5.7.0 Authentication required"),
    ],
)
def test_each_kind_of_outage_and_a_demand_to_log_in_fails_over_without_spending_a_try(start, first, stage, action):
    first.fault(stage, action)
    daemon = start(max_tries=1)
    assert relay_of_new_mail(daemon) == "second"
    assert daemon.events("failed") == []


def test_relays_are_tried_in_order(make_daemon, make_relay):
    relays = [make_relay() for _ in range(4)]
    relays[0].stop()
    relays[1].stop()
    daemon = make_daemon(relays)
    assert relay_of_new_mail(daemon) == f"127.0.0.1:{relays[2].port}"


def test_with_every_relay_down_the_first_to_return_takes_the_mail(start, first, second):
    first.stop()
    second.stop()
    daemon = start(max_tries=1)
    daemon.wait_for_event("failed", id=daemon.send())
    second.start()
    assert daemon.wait_for_event("sent")["relay"] == "second"


def test_a_spent_quota_does_not_delay_mail_that_the_next_can_take(start, first, second):
    first.fault("data", "550 5.4.5 Daily user sending limit exceeded.")
    daemon = start()
    assert [relay_of_new_mail(daemon) for _ in range(3)] == ["second"] * 3
    assert len(second.mails) == 3


def test_a_relay_whose_quota_is_back_stops_counting_as_paused_though_its_mail_went_elsewhere(start, first):
    first.fault("auth", "550 5.4.5 Daily user sending limit exceeded.")
    daemon = start()
    assert relay_of_new_mail(daemon) == "second"
    daemon.wait_for(lambda: daemon.metric("relay_paused", relay="first") == 1)
    first.clear_faults()
    daemon.wait_for(lambda: daemon.metric("relay_paused", relay="first") == 0)


def test_a_silent_connection_does_not_hide_an_outage(make_daemon, first, second):
    first.fault("greeting", CLOSE, when=lambda session: session.number > 1)
    stall = first.fault("rcpt", STALL)
    relays = [first.settings(name="first"), second.settings(name="second")]
    daemon = make_daemon(relays, program=patched("mailqueued.SILENCE = 1"))
    daemon.send(to="hung@example.org")
    daemon.wait_for(lambda: stall.hits)
    assert relay_of_new_mail(daemon) == "second"
    daemon.wait_for(lambda: daemon.metric("relay_up", relay="first") == 0)
    assert first.connections[0].is_open


def test_uncertain_mail_never_fails_over(start, first, second):
    first.fault("dot", CLOSE, take=True)
    daemon = start()
    doubtful = daemon.send(to="doubtful@example.org")
    daemon.wait_for_event("uncertain", id=doubtful)
    first.stop()
    assert relay_of_new_mail(daemon) == "second"
    assert "doubtful@example.org" not in second.recipients
    assert [row["state"] for row in daemon.rows()] == ["uncertain"]


@pytest.mark.parametrize(("reply", "event"), [("550 5.1.1 No such user", "failed"), ("450 4.2.0 Later", "deferred")])
def test_an_answer_about_one_mail_is_no_reason_to_fail_over(start, first, second, reply, event):
    first.fault("rcpt", reply, times=1)
    daemon = start()
    daemon.wait_for_event(event, id=daemon.send())
    assert relay_of_new_mail(daemon) == "first"
    assert second.mails == []


def test_mail_fails_over_between_two_real_postfix_instances(make_daemon, make_postfix, make_relay, certificate):
    sinks = make_relay(), make_relay()
    first = make_postfix(sinks[0].port, certificate=certificate, users={"app": "password"})
    second = make_postfix(sinks[1].port)
    daemon = make_daemon([first.settings(name="first"), second.settings(name="second")])

    def send_ten(prefix, sink):
        recipients = [f"{prefix}{number}@example.org" for number in range(10)]
        for recipient in recipients:
            daemon.send(to=recipient)
        daemon.wait_for(lambda: set(recipients) <= set(sink.recipients))
        daemon.wait_for(lambda: daemon.rows() == [])
        return recipients

    before = send_ten("before", sinks[0])
    daemon.wait_for(lambda: first.queue() == [])
    first.stop()
    first.wait_for(lambda: not is_listening(first.port))  # An smtpd may outlive its master, and keep the port.
    during = send_ten("during", sinks[1])
    first.start()
    first.wait_for(lambda: daemon.metric("relay_up", relay="first"))
    after = send_ten("after", sinks[0])
    assert sorted(sinks[0].recipients) == after + before
    assert sorted(sinks[1].recipients) == during
    assert daemon.metric("deferred_total") == 0
