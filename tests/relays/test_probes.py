"""While a sender is stopped, real mail is offered now and then, and the first that is taken ends the stop."""

import pytest
from harness.clock import DAY, HOUR, MINUTE
from scenes import UNHEARD_OF, addresses, held_back, insert_many, linger, relay_status, to


@pytest.fixture
def start(make_daemon, relay, clock):
    return lambda: make_daemon(relay.settings(name="first", connections=1), program=clock.program)


def probes(daemon):
    return daemon.events("relay_refusing")


def refuse_probes(daemon, clock, count):
    """Pass the time until so many probes have been refused."""
    for number in range(1, count):
        wait = float(daemon.wait_for_event("relay_refusing", count=number)["seconds"])
        if len(probes(daemon)) == number:
            clock.advance(wait)
    daemon.wait_for_event("relay_refusing", count=count)


@pytest.fixture
def stopped(start, relay, clock):
    """A daemon with 20 mails that the relay refuses, and whose next probe is 15 minutes off."""
    relay.fault("rcpt", UNHEARD_OF, when=to("bad"))
    daemon = start()
    insert_many(daemon, addresses(20, "bad"), age=2 * MINUTE)  # Too old to bring a probe forward.
    refuse_probes(daemon, clock, 11)
    return daemon


def test_the_wait_doubles_from_a_second_to_15_minutes(stopped, relay, clock):
    refuse_probes(stopped, clock, 12)
    assert [float(event["seconds"]) for event in probes(stopped)] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 900, 900]
    clock.advance(14 * MINUTE)
    linger()
    assert sum(command.startswith("MAIL") for command in relay.commands) == 3 + 12


def test_new_mail_is_the_probe_within_30_seconds_and_the_rest_is_then_judged_alone(stopped, relay, clock):
    good = stopped.send(to="good@example.org")
    linger()
    clock.advance(30)
    stopped.wait_for_event("sent", id=good)
    stopped.wait_for_event("relay_resumed")
    stopped.wait_for_event("failed", count=3)
    assert relay.recipients == ["good@example.org"]


@pytest.mark.parametrize(("subject", "most"), [("Flow {}", 10), ("Hello", 7)], ids=["new flows", "the refused flow"])
def test_new_mail_brings_only_so_many_refused_probes_forward_in_an_hour(stopped, clock, subject, most):
    before = len(probes(stopped))
    for number, recipient in enumerate(addresses(12, "bad-new"), 1):
        clock.advance(30)
        stopped.send(to=recipient, subject=subject.format(number))
        stopped.wait_for_event("relay_refusing", count=before + min(number, most))
    clock.advance(MINUTE)
    linger()
    assert len(probes(stopped)) == before + most


def test_retry_brings_a_probe_at_once(stopped, relay):
    relay.clear_faults()
    stopped.run("retry", "--all")
    stopped.wait_until_empty()
    assert sorted(relay.recipients) == addresses(20, "bad")


@pytest.mark.parametrize(
    "unlike", [{"to": "good@example.net"}, {"to": "good@example.org", "subject": "Other"}], ids=["domain", "flow"]
)
def test_the_probe_is_the_mail_least_like_the_refused(start, relay, unlike):
    offered = []
    relay.fault("rcpt", lambda session: offered.append(session.recipient) or UNHEARD_OF, when=to("bad"))
    relay.fault("rcpt", lambda session: offered.append(session.recipient))
    with held_back(relay):
        daemon = start()
        insert_many(daemon, addresses(15, "bad"), priority="high")
        daemon.wait_for_event("accepted", count=15)
        daemon.send(**unlike)
    daemon.wait_for_event("sent")
    assert offered[3] == unlike["to"]


def test_when_a_probe_is_taken_each_stranded_mail_gets_its_own_verdict(start, relay, clock):
    everything = relay.fault("rcpt", UNHEARD_OF)
    relay.fault("rcpt", "550 5.1.1 No such user", when=to("user001"))
    relay.fault("rcpt", "450 4.2.2 Over quota", when=to("user002"))
    daemon = start()
    insert_many(daemon, addresses(8))
    daemon.wait_for_event("relay_refusing")
    everything.clear()
    daemon.wait_for_event("sent", count=6)
    daemon.wait_for(lambda: daemon.states() == {"user001@example.org": "failed", "user002@example.org": "deferred"})
    assert daemon.rows(state="deferred")[0]["retry_count"] == 1


def test_mail_that_is_refused_as_a_probe_gives_up_after_five_days_and_the_stop_lapses(start, relay, clock):
    relay.fault("rcpt", UNHEARD_OF)
    daemon = start()
    insert_many(daemon, addresses(3))
    refuse_probes(daemon, clock, 7)
    clock.advance(5 * DAY - HOUR)
    daemon.wait_for_event("relay_refusing", count=8)
    linger()
    assert daemon.rows(state="failed") == []
    for count in (1, 2, 3):
        clock.advance(HOUR)
        daemon.wait_for(lambda count=count: len(daemon.rows(state="failed")) >= count)
    daemon.wait_for_event("relay_resumed")
    assert all(UNHEARD_OF in row["error"] for row in daemon.rows())


def test_a_stop_with_no_mail_waiting_lapses_and_no_envelope_is_rehearsed(stopped, relay, clock):
    stopped.sql("delete from email_queue")
    envelopes = sum(command.startswith("MAIL") for command in relay.commands)
    clock.advance(HOUR)
    stopped.wait_for_event("relay_resumed")
    stopped.wait_for(lambda: relay_status(stopped)["state"] == "up")
    assert stopped.metric("relay_refusing", relay="first") == 0
    assert sum(command.startswith("MAIL") for command in relay.commands) == envelopes
