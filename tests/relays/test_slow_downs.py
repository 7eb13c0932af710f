"""Throttling, quota and account replies are hints: they spend no try and fail no mail."""

import pytest
from harness.clock import DAY, HOUR
from scenes import ONE_TRY, addresses, insert_many, pass_to_next_try

SUBMISSION = "STOREDRV.Submission.Exception:"
QUOTA = "550 5.4.5 Daily user sending limit exceeded."

SLOW_DOWNS = [
    # Microsoft 365
    ("dot", "432 4.3.2 Concurrent connections limit exceeded."),
    ("dot", f"554 5.2.0 {SUBMISSION}SubmissionQuotaExceededException; Failed to process message"),
    ("dot", f"554 5.2.2 mailbox full; {SUBMISSION}QuotaExceededException"),
    ("mail", "550 5.7.30 Basic authentication is not supported for Client Submission."),
    ("dot", "550 5.1.8 Access denied, bad outbound sender"),
    ("rcpt", "550 5.7.233 Your tenant exceeded its daily limit for external recipients"),
    ("rcpt", "550 5.7.236 Your tenant exceeded its daily limit for its onmicrosoft.com domains"),
    ("rcpt", "550 5.7.232 Your trial tenant has exceeded its daily limit for external recipients"),
    ("dot", f"554 5.2.0 {SUBMISSION}OutboundSpamException; Failed to process message"),
    *[("mail", f"550 5.2.{detail} Sender throttled due to continuous errors") for detail in range(251, 256)],
    # Gmail
    ("data", QUOTA),
    ("mail", "550-5.7.1 Daily SMTP relay\n550 5.7.1 limit exceeded for customer."),
    ("rcpt", "550 5.7.1 Daily SMTP relay limit exceeded for customer."),
    ("mail", "550 5.7.1 Daily SMTP relay sending limit exceeded for customer."),
    ("mail", "550-5.7.1 Invalid credentials for relay [192.0.2.1].\n550 5.7.1 Register the address."),
    ("mail", "550 5.7.0 Mail relay denied [192.0.2.1]."),
    ("rcpt", "421 4.4.5 Server busy, try again later."),
    # Amazon SES
    ("dot", "454 Throttling failure: Daily message quota exceeded."),
    ("dot", "554 Access denied: User `arn:aws:iam::1:user/smtp' is not authorized to perform `ses:SendRawEmail'"),
    ("dot", "554 Message rejected: Sending paused for this account."),
    # SendGrid
    ("mail", "451 Authentication failed: Maximum credits exceeded"),
    ("mail", "550 Unauthenticated Senders Not Allowed"),
    # Mailgun
    ("data", "421 Domain example.com is not allowed to send: recipient limit exceeded, try again later"),
    ("dot", "554 Domain example.com is not allowed to send: Your account is on probation"),
]

FINAL = [
    ("dot", "550 5.7.60 SMTP; Client does not have permissions to send as this sender"),
    ("dot", f"554 5.2.252 SendAsDenied; not allowed to send as x@example.com; {SUBMISSION}SendAsDeniedException"),
    ("dot", f"554 5.2.0 {SUBMISSION}SendAsDeniedException.MapiExceptionSendAsDenied"),
    ("dot", "554 Message rejected: Email address is not verified."),
    ("dot", "550 The from address does not match a verified Sender Identity."),
    ("rcpt", "552 5.2.2 The recipient's mailbox is full"),
    ("rcpt", "550 5.1.1 <5.4.5@example.org>: no such user"),
    ("rcpt", "550 5.1.80 Not the code of a blocked account"),
]

DEFERRALS = [
    ("rcpt", "454 4.7.1 Relay access denied"),
    ("rcpt", "450 4.2.1 The user you are trying to contact is receiving mail too quickly"),
]


@pytest.fixture
def daemon(make_daemon, relay, clock):
    """With a single try, so that a try that is spent fails the mail."""
    return make_daemon(relay.settings(name="provider"), ONE_TRY, program=clock.program)


def test_each_providers_reply_spends_no_try_and_the_mail_goes_later(make_daemon, make_relay):
    """One daemon has a relay for each reply, so that the waits overlap."""
    relays = {f"case{number}@example.com": make_relay() for number in range(len(SLOW_DOWNS))}
    faults = [relay.fault(*case) for relay, case in zip(relays.values(), SLOW_DOWNS, strict=True)]
    tables = [relay.settings(name=sender.partition("@")[0], senders=[sender]) for sender, relay in relays.items()]
    daemon = make_daemon(tables, ONE_TRY)
    for sender in relays:
        daemon.send(sender=sender)
    daemon.wait_for(lambda: all(row["error"] for row in daemon.rows()))
    rows = daemon.rows()
    assert [row["error"] for row in rows if row["retry_count"] or row["state"] == "failed"] == []
    for row, (_, reply) in zip(rows, SLOW_DOWNS, strict=True):
        assert reply.split()[-1] in row["error"]
    for fault in faults:
        fault.clear()
    daemon.wait_for_event("sent", count=len(relays))
    assert [len(relay.mails) for relay in relays.values()] == [1] * len(relays)
    assert daemon.metric("failed_total") == 0


def test_a_refused_sender_or_recipient_fails_at_once_and_pauses_nothing(make_daemon, relay):
    daemon = make_daemon(relay.settings(name="provider"))
    for stage, reply in FINAL:
        fault = relay.fault(stage, reply)
        row_id = daemon.send()
        (row,) = daemon.wait_for(lambda row_id=row_id: [row for row in daemon.rows(id=row_id) if row["error"]])
        assert (row["state"], fault.hits, daemon.events("relay_paused")) == ("failed", 1, []), reply
        fault.clear()


@pytest.mark.parametrize(("stage", "reply"), DEFERRALS)
def test_a_deferred_recipient_spends_a_try_and_pauses_nothing(daemon, relay, stage, reply):
    relay.fault(stage, reply)
    daemon.send()
    daemon.wait_for_event("failed")
    assert daemon.events("relay_paused") == []


@pytest.mark.parametrize(
    ("stage", "reply"),
    [
        ("mail", "530 5.7.57 Client not authenticated to send mail."),
        ("auth", "550 5.7.30 Basic authentication is not supported for Client Submission."),
        ("auth", "454 4.7.0 Too many login attempts, please try again later."),
        ("auth", "535 5.7.0 Your account is on probation"),
        ("ehlo", "421 4.7.0 Try again later, closing connection."),
    ],
)
def test_an_account_that_cannot_log_in_loses_no_mail(make_daemon, make_relay, stage, reply):
    relay = make_relay(tls="starttls", users={"app": "password"})
    fault = relay.fault(stage, reply)
    daemon = make_daemon(relay)
    daemon.send()
    daemon.wait_for(lambda: reply in daemon.run("status").stdout)
    assert daemon.rows()[0]["state"] != "failed"
    fault.clear()
    daemon.run("retry", "--all")  # The next probe after a refused login is far off.
    daemon.wait_for_event("sent")
    assert len(relay.mails) == 1


def test_a_spent_quota_is_tried_with_a_few_mails_and_not_the_whole_backlog(daemon, relay):
    fault = relay.fault("data", QUOTA)
    insert_many(daemon, addresses(100))
    daemon.wait_for_event("relay_refusing", count=2)
    daemon.wait_for(lambda: daemon.metric("relay_paused", relay="provider"))
    assert fault.hits <= 30
    fault.clear()
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == addresses(100)
    daemon.wait_for(lambda: daemon.metric("relay_paused", relay="provider") == 0)


def test_a_quota_reached_between_recipients_sends_each_once(daemon, relay):
    relay.fault("rcpt", QUOTA, times=1, when=lambda session: session.recipient == "b@example.org")
    recipients = ["a@example.org", "b@example.org", "c@example.org"]
    daemon.send(to=recipients)
    daemon.wait_for_event("sent", count=3)
    assert sorted(relay.recipients) == recipients


def test_mail_is_given_up_five_days_after_acceptance_and_a_reset_starts_anew(daemon, relay):
    fault = relay.fault("data", QUOTA)
    old = daemon.insert(created=daemon.sql("select datetime('now', '-5.01 days') as time")[0]["time"])
    daemon.wait_for_event("failed", id=old)
    assert "5.4.5" in daemon.rows(id=old)[0]["error"]
    hits = fault.hits
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.wait_for(lambda: fault.hits >= hits + 2)
    fault.clear()
    daemon.wait_for_event("sent", id=old)
    assert len(daemon.events("failed")) == 1


def test_a_quota_that_lifts_within_five_days_fails_no_mail(daemon, relay, clock):
    relay.fault("data", QUOTA, times=2)
    row_id = daemon.send()
    daemon.wait_for_event("throttled")
    clock.advance(5 * DAY - HOUR)
    pass_to_next_try(clock, daemon.wait_for_event("throttled", count=2))
    daemon.wait_for_event("sent", id=row_id)
