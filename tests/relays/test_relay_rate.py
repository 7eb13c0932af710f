"""`rate` limits a relay to so many recipients in any span of time."""

import time

from harness.relay import STALL

# The relay sees a mail a little after the limiter lets it go, and the delay varies.
SLACK = 0.5


def addresses(count):
    return [f"user{number:02}@example.org" for number in range(count)]


def shortest_span(relay, count):
    """The least time in which the relay got `count` recipients."""
    times = sorted(mail.time for mail in relay.mails for _ in mail.recipients)
    return min(last - first for first, last in zip(times, times[count - 1 :], strict=False))


def test_the_rate_holds_across_connections(make_daemon, relay):
    daemon = make_daemon(relay.settings(rate="4/s", connections=10))
    for address in addresses(13):
        daemon.insert(to_address=address)
    daemon.wait_for_event("sent", count=13)
    assert shortest_span(relay, 13) > 3 - SLACK
    assert daemon.events("deferred") == []


def test_a_mail_with_more_recipients_than_the_rate_goes_in_several_transactions(make_daemon, relay):
    daemon = make_daemon(relay.settings(rate="4/s"))
    daemon.send(to=addresses(9))
    daemon.wait_for_event("sent", count=9)
    assert sorted(relay.recipients) == addresses(9)
    assert max(len(mail.recipients) for mail in relay.mails) <= 4
    assert len({mail.data for mail in relay.mails}) == 1
    assert shortest_span(relay, 9) > 2 - SLACK


def test_mail_that_waits_for_the_rate_is_in_no_transaction_and_survives_a_kill(make_daemon, relay):
    daemon = make_daemon(relay.settings(rate="2/h"))
    daemon.send(to=addresses(5))
    daemon.wait_for_event("sent")
    time.sleep(1)
    sent = len(relay.recipients)
    assert sent <= 2
    assert sum(command.startswith("MAIL") for command in relay.commands) == len(relay.mails)
    assert [(row["state"], row["retry_count"]) for row in daemon.rows()] == [("queued", 0)] * (5 - sent)
    daemon.kill()
    daemon.configure(relay=relay)
    daemon.start()
    daemon.wait_for_event("sent", count=5)
    assert sorted(relay.recipients) == addresses(5)


def test_a_stop_does_not_wait_for_the_rate(make_daemon, relay):
    daemon = make_daemon(relay.settings(rate="1/h"))
    daemon.send(to=addresses(2))
    daemon.wait_until_recorded()
    assert daemon.stop(timeout=20) == 0
    assert [row["state"] for row in daemon.rows()] == ["queued"]


def test_each_relay_has_its_own_rate(make_daemon, make_relay):
    slow, fast = make_relay(), make_relay()
    daemon = make_daemon([slow.settings(rate="1/h", senders=["bulk@example.com"]), fast])
    for address in addresses(30):
        daemon.insert(from_address="bulk@example.com", to_address=address)
    daemon.wait_for_event("sent")
    daemon.send(to=addresses(5))
    daemon.wait_for_event("sent", count=6)
    assert (len(slow.recipients), len(fast.recipients)) == (1, 5)


def test_mail_that_waits_for_the_rate_does_not_spill_over(make_daemon, make_relay):
    first, second = make_relay(), make_relay()
    daemon = make_daemon([first.settings(rate="1/s"), second])
    daemon.send(to=addresses(2))
    daemon.wait_for_event("sent", count=2)
    assert (len(first.mails), len(second.mails)) == (2, 0)


def test_mail_in_flight_takes_only_its_own_share_of_the_rate(make_daemon, relay):
    stall = relay.fault("dot", STALL)
    daemon = make_daemon(relay.settings(rate="3/h"))
    for address in addresses(3):
        daemon.send(to=address)
    daemon.wait_for(lambda: stall.hits)
    stall.clear()
    daemon.wait_for_event("sent", count=3)
    assert sorted(relay.recipients) == addresses(3)
