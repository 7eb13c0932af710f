"""Senders take turns, and so do a sender's flows. Higher priorities go first, and none starves."""

import smtplib

import apsw
import pytest
from harness.clock import HOUR, MINUTE
from scenes import addresses, held_back, insert_many, linger, message


@pytest.fixture
def start(make_daemon, relay, clock):
    """One connection, so that the order of arrival is the order of offers."""
    return lambda **settings: make_daemon(relay.settings(connections=1, **settings), program=clock.program)


def names(relay):
    return [recipient.partition("@")[0].rstrip("0123456789") for recipient in relay.recipients]


def pile_up(daemon, name, count, **columns):
    before = len(daemon.events("accepted"))
    insert_many(daemon, addresses(count, name), **columns)
    daemon.wait_for_event("accepted", count=before + count)


def test_a_flow_goes_in_its_order_by_whichever_way_it_came(start, relay):
    recipients = addresses(30)[::-1]
    with held_back(relay):
        daemon = start()
        for number, recipient in enumerate(recipients):
            row_id = daemon.send(to=recipient) if number % 10 else daemon.insert(to_address=recipient)
            daemon.wait_for_event("accepted", id=row_id)
    daemon.wait_until_empty()
    assert relay.recipients == recipients


def test_senders_take_turns_and_so_do_a_senders_flows(start, relay):
    with held_back(relay):
        daemon = start()
        pile_up(daemon, "news", 20, subject="News")
        pile_up(daemon, "offer", 20, subject="Offer")
        pile_up(daemon, "other", 20, sender="other@example.com")
    daemon.wait_until_empty()
    first = names(relay)[:20]
    assert first.count("other") == 10
    assert 4 <= first.count("offer") <= 6
    for name in ("news", "offer", "other"):
        assert [each for each in relay.recipients if each.startswith(name)] == addresses(20, name)


@pytest.mark.parametrize("way", ["SMTP", "SQL"])
def test_a_password_reset_passes_a_newsletter_of_5000_at_14_a_second(make_daemon, relay, way):
    daemon = make_daemon(relay.settings(rate="14/s"))
    insert_many(daemon, addresses(5000), subject="News")
    daemon.wait_for_event("sent", count=14)
    if way == "SMTP":
        row_id = daemon.send(to="reset@example.org", subject="Your password")
    else:
        row_id = daemon.insert(to_address="reset@example.org", subject="Your password")
    gone = len(relay.recipients)
    daemon.wait_for_event("sent", id=row_id)
    assert relay.recipients.index("reset@example.org") <= gone + 2 * 14


def test_a_lone_mail_passes_one_mail_to_many(start, relay):
    with held_back(relay):
        daemon = start()
        daemon.send(to=addresses(400), subject="News")
        daemon.send(to="reset@example.org", subject="Your password")
    daemon.wait_until_empty()
    assert [mail.recipients for mail in relay.mails].index(["reset@example.org"]) <= 2


def test_the_priority_column_puts_higher_first(start, relay):
    with held_back(relay):
        daemon = start()
        for name, priority in [("low", "low"), ("normal", None), ("high", "high")]:
            pile_up(daemon, name, 3, priority=priority)
    daemon.wait_until_empty()
    assert names(relay) == ["high"] * 3 + ["normal"] * 3 + ["low"] * 3


def test_headers_set_the_priority_and_ours_is_removed(start, relay):
    unsubscribe = "List-Unsubscribe: <mailto:leave@example.com>"
    mails = [
        ("low", ["X-Mailqueued-Priority: low"]),
        ("low", [unsubscribe]),
        *(("low", [f"Precedence: {value}"]) for value in ("bulk", "List", "junk")),
        ("normal", ["Precedence: first-class"]),
        ("normal", [unsubscribe, "X-Mailqueued-Priority: normal"]),
        ("high", ["x-mailqueued-priority:  HIGH "]),
        ("high", ["Precedence: bulk", "X-Mailqueued-Priority: high"]),
    ]
    with held_back(relay):
        daemon = start()
        for number, (name, fields) in enumerate(mails):
            daemon.send(message(*fields), to=f"{name}{number}@example.org")
    daemon.wait_until_empty()
    assert names(relay) == ["high"] * 2 + ["normal"] * 2 + ["low"] * 5
    assert [mail for mail in relay.mails if b"x-mailqueued" in mail.data.lower()] == []
    assert sum("List-Unsubscribe" in mail.message for mail in relay.mails) == 2


def test_raising_the_priority_of_a_waiting_row_moves_it_up(start, relay):
    with held_back(relay):
        daemon = start()
        pile_up(daemon, "user", 200)
        daemon.sql("update email_queue set priority = 'high' where to_address = 'user199@example.org'")
        linger()
    daemon.wait_until_empty()
    assert relay.recipients.index("user199@example.org") < 100


def test_no_priority_starves(start, relay):
    with held_back(relay):
        daemon = start()
        for priority in ("high", "normal", "low"):
            pile_up(daemon, priority, 100, priority=priority)
    daemon.wait_until_empty()
    first = names(relay)[:100]
    assert first.count("high") > 60
    assert min(first.count("normal"), first.count("low")) >= 3


def test_a_priority_that_cannot_be_read_refuses_the_mail(daemon):
    with pytest.raises(smtplib.SMTPDataError, match=r"^\(5.*X-Mailqueued-Priority.*urgent"):
        daemon.send(message("X-Mailqueued-Priority: urgent"))
    with pytest.raises(apsw.ConstraintError, match="mailqueued: priority"):
        daemon.insert(priority="urgent")
    assert daemon.rows() == []


def test_low_mail_leaves_the_last_tenth_of_a_long_rate_to_other_mail(start, relay, clock):
    daemon = start(rate="20/h")
    insert_many(daemon, addresses(30, "low"), priority="low")
    daemon.wait_for_event("sent", count=18)
    linger()
    for recipient in addresses(3, "normal"):
        daemon.send(to=recipient)
    daemon.wait_for_event("sent", count=20)
    linger()
    assert names(relay) == ["low"] * 18 + ["normal"] * 2
    clock.advance(HOUR)
    daemon.wait_until_empty()


def test_low_mail_has_all_of_a_rate_of_a_minute(start, relay):
    daemon = start(rate="20/m")
    insert_many(daemon, addresses(30), priority="low")
    daemon.wait_for_event("sent", count=20)
    assert len(relay.mails) == 20


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_the_count_of_a_rate_outlasts_a_restart(start, relay, clock, ending):
    daemon = start(rate="5/h")
    daemon.send(to=addresses(3, "early"))
    daemon.wait_until_empty()
    getattr(daemon, ending)()
    clock.advance(30 * MINUTE)
    daemon.start()
    daemon.send(to=addresses(10, "late"))
    daemon.wait_for_event("sent", count=5)
    linger()
    assert len(relay.recipients) == 5
    clock.advance(31 * MINUTE)
    daemon.wait_for_event("sent", count=8)
    linger()
    assert len(relay.recipients) == 8
