"""`send_after`, as a column or a header, keeps mail `scheduled` until its time."""

import smtplib
from datetime import UTC, datetime, timedelta, timezone
from email.utils import format_datetime

import apsw
import pytest
from harness.clock import DAY, HOUR, MINUTE
from scenes import delivered, linger, message, seconds

TOKYO, DENVER = timezone(timedelta(hours=9)), timezone(timedelta(hours=-7))


@pytest.fixture
def daemon(make_daemon, relay, clock):
    return make_daemon(relay, program=clock.program)


def ahead(span):
    return datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=span)


def with_header(value):
    return message(f"X-Mailqueued-Send-After: {value}")


def schedule(daemon, span=DAY, **mail):
    row_id = daemon.send(with_header(ahead(span).isoformat()), **mail)
    daemon.wait_for_row(id=row_id, state="scheduled")
    return row_id


def test_mail_waits_for_its_time_in_each_form_and_then_goes_without_the_header(daemon, relay, clock):
    when = ahead(2 * HOUR)
    for value in (
        f"{when:%Y-%m-%dT%H:%M:%SZ}",
        when.astimezone(TOKYO).isoformat(),
        format_datetime(when.astimezone(DENVER)),
    ):
        daemon.send(with_header(value))
    for value in (f"{when:%Y-%m-%d %H:%M:%S}", f"{when:%Y-%m-%dT%H:%M:%SZ}", when.astimezone(DENVER).isoformat()):
        daemon.insert(send_after=value)
    daemon.insert(content_type="message/rfc822", message=with_header(when.isoformat()).decode())
    daemon.wait_for(lambda: [row["state"] for row in daemon.rows()] == ["scheduled"] * 7)
    assert {seconds(row["send_after"]) for row in daemon.rows()} == {when.timestamp()}
    daemon.restart()
    clock.advance(2 * HOUR - 2 * MINUTE)
    linger()
    assert relay.mails == []
    clock.advance(2 * MINUTE)
    daemon.wait_for_event("sent", count=7)
    assert [mail for mail in relay.mails if b"x-mailqueued" in mail.data.lower()] == []


def test_scheduled_mail_goes_in_the_order_of_its_times_and_holds_up_no_other(daemon, relay, clock):
    late, early = schedule(daemon, 2 * HOUR, to="late@example.org"), schedule(daemon, HOUR, to="early@example.org")
    delivered(daemon, to="now@example.org")
    for row_id in (early, late):
        clock.advance(HOUR)
        daemon.wait_for_event("sent", id=row_id)
    assert relay.recipients == ["now@example.org", "early@example.org", "late@example.org"]


def test_a_time_that_has_passed_means_now(daemon):
    delivered(daemon, message=with_header("2020-01-01T00:00:00Z"))
    daemon.wait_for_event("sent", id=daemon.insert(send_after="2020-01-01 00:00:00"))


def test_it_raises_no_alert_and_its_age_counts_from_its_time(daemon, relay, clock):
    row_id = schedule(daemon, 10 * DAY)
    clock.advance(9 * DAY)
    linger()
    assert daemon.metric("queue_messages", state="scheduled") == 1
    assert daemon.metric("trouble", condition="waiting") == 0
    fault = relay.fault("data", "421 4.7.0 Not now")
    clock.advance(DAY)
    daemon.wait_for_event("throttled", count=2)  # Mail of ten days' age would have given up.
    assert daemon.metric("trouble", condition="waiting") == 0
    fault.clear()
    daemon.wait_for_event("sent", id=row_id)
    assert daemon.metric("delivery_seconds_sum") < HOUR


def test_the_sql_reset_and_all_leave_it_alone(daemon, relay):
    schedule(daemon)
    daemon.insert(send_after=ahead(DAY).isoformat())
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    for command in ("retry", "release"):
        daemon.run(command, "--all", check=False)
    linger()
    assert ([row["state"] for row in daemon.rows()], relay.mails) == (["scheduled"] * 2, [])


def test_all_leaves_it_alone_even_beside_a_filter(daemon):
    schedule(daemon)
    assert daemon.run("delete", "--all", "--to", "@example.org").stdout == "0 rows deleted\n"
    assert daemon.run("delete", "--to", "@example.org").stdout == "1 row deleted\n"


def test_release_by_id_or_state_sends_it_now(daemon):
    first, *_ = schedule(daemon), schedule(daemon), daemon.insert(send_after=ahead(DAY).isoformat())
    daemon.run("release", first)
    daemon.wait_for_event("sent", id=first)
    assert len(daemon.rows(state="scheduled")) == 2
    daemon.run("release", "--state", "scheduled")
    daemon.wait_for_event("sent", count=3)


def test_changing_the_column_moves_the_time(daemon, relay, clock):
    sooner, later = schedule(daemon, DAY), schedule(daemon, HOUR)
    daemon.sql("update email_queue set send_after = datetime('now', '+2 days') where id = ?", later)
    daemon.sql("update email_queue set send_after = null where id = ?", sooner)
    daemon.wait_for_event("sent", id=sooner)
    clock.advance(DAY)
    linger()
    assert [(row["id"], row["state"]) for row in daemon.rows()] == [(later, "scheduled")]


def test_a_time_that_cannot_be_read_or_is_over_a_year_ahead_refuses_the_mail(daemon):
    far = ahead(370 * DAY).isoformat()
    zoneless = ahead(DAY).replace(tzinfo=None)
    for value, cause in [
        ("tomorrow", "not a time"),
        (zoneless.isoformat(), "zone"),
        (f"{zoneless:%d %b %Y %H:%M}", "zone"),
        (far, "year"),
    ]:
        with pytest.raises(smtplib.SMTPDataError, match=rf"^\(5.*X-Mailqueued-Send-After.*{cause}"):
            daemon.send(with_header(value))
    for value in ("tomorrow", 1900000000, far):
        with pytest.raises(apsw.ConstraintError, match="mailqueued: send_after"):
            daemon.insert(send_after=value)
    assert daemon.rows() == []
