"""`bounce_to`: one RFC 3464 report for each mail that finally fails."""

import pytest
from harness.clock import DAY, MINUTE
from harness.daemon import SENDER
from scenes import linger, refused, reports_at, to

NO_SUCH_USER = "550 5.1.1 No such user"
BAD = "bad@example.org"
OPERATOR = "ops@example.net"


@pytest.fixture
def relay(make_relay):
    """Refuses each recipient that begins with "bad"."""
    relay = make_relay()
    relay.fault("rcpt", NO_SUCH_USER, when=lambda session: session.recipient.startswith("bad"))
    return relay


@pytest.fixture
def start(make_daemon, relay, clock):
    def start(relays=relay, **queue):
        return make_daemon(relays, {"queue": {"bounce_to": "sender"} | queue}, program=clock.program)

    return start


def reports(daemon, relay, count=1):
    """The reports that the relay has, once it has `count` and nothing is left to send."""
    daemon.wait_for(lambda: len(reports_at(relay)) >= count)
    daemon.wait_for(lambda: all(row["state"] == "failed" for row in daemon.rows()))
    linger()
    return reports_at(relay)


def recipient_fields(report):
    _, *recipients = report.message.get_payload(1).get_payload()
    return [dict(fields) for fields in recipients]


def reported_addresses(report):
    return [fields["Final-Recipient"].partition(";")[2].strip() for fields in recipient_fields(report)]


def test_the_report_has_the_standard_form_and_only_the_headers_of_the_mail(start, relay):
    daemon = start()
    daemon.send(to=BAD, subject="Your invoice", body="The confidential body.")
    (report,) = reports(daemon, relay)
    message = report.message
    assert report.recipients == [SENDER]
    assert message.get_param("report-type") == "delivery-status"
    assert all(message[name] for name in ("From", "To", "Date", "Subject", "Message-ID", "MIME-Version"))
    assert message["Auto-Submitted"].startswith("auto-")
    assert [part.defects for part in message.walk() if part.defects] == []
    words, status, headers = message.get_payload()
    assert BAD in words.get_content()
    assert NO_SUCH_USER in words.get_content()
    assert status.get_content_type() == "message/delivery-status"
    assert status.get_payload(0)["Reporting-MTA"].startswith("dns;")
    (fields,) = recipient_fields(report)
    assert reported_addresses(report) == [BAD]
    assert (fields["Action"], fields["Status"]) == ("failed", "5.1.1")
    assert fields["Diagnostic-Code"] == f"smtp; {NO_SUCH_USER}"
    assert fields["Remote-MTA"] == "dns; 127.0.0.1"
    assert headers.get_content_type() == "text/rfc822-headers"
    assert "Subject: Your invoice" in headers.get_content()
    assert b"confidential" not in report.data


def test_no_report_is_sent_by_default(daemon, relay):
    daemon.send(to=BAD)
    assert reports(daemon, relay, 0) == []


def test_an_address_gets_the_reports_instead_of_the_sender(start, relay):
    daemon = start(bounce_to=OPERATOR)
    daemon.insert(to_address=BAD, message="The confidential body.")
    (report,) = reports(daemon, relay)
    assert report.recipients == [OPERATOR]
    assert b"confidential" not in report.data


def test_one_report_names_all_the_recipients_that_failed_together(start, relay):
    daemon = start()
    daemon.send(to=["bad1@example.org", "good@example.org", "bad2@example.org"])
    (report,) = reports(daemon, relay)
    assert reported_addresses(report) == ["bad1@example.org", "bad2@example.org"]


def test_only_the_last_try_is_reported(start, relay):
    fault = relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "busy@example.org")
    daemon = start(retry_delay="100ms", poll_interval="100ms")
    daemon.send(to="busy@example.org")
    (report,) = reports(daemon, relay)
    assert fault.hits == 3
    assert recipient_fields(report)[0]["Action"] == "failed"


def test_the_purge_does_not_report_a_failure_again(start, relay):
    daemon = start(keep_failed="1s", poll_interval="100ms")
    daemon.wait_for_event("expired", id=daemon.send(to=BAD))
    assert len(reports(daemon, relay)) == 1


def test_a_mail_that_is_retried_and_fails_anew_is_reported_anew(start, relay):
    daemon = start()
    row_id = daemon.send(to=BAD)
    assert len(reports(daemon, relay)) == 1
    daemon.run("retry", row_id)
    daemon.wait_for_event("failed", count=2)
    assert len(reports(daemon, relay, 2)) == 2


def test_a_report_that_cannot_be_stored_yet_outlasts_a_kill(start, relay):
    daemon = start()
    daemon.sql(
        f"create trigger refuse before insert on email_queue when new.to_address = '{SENDER}'"
        " begin select raise(abort, 'no room for the report'); end"
    )
    daemon.send(to=BAD)
    daemon.wait_for(lambda: "no room for the report" in daemon.log())
    daemon.kill()
    daemon.sql("drop trigger refuse")
    daemon.start()
    assert len(reports(daemon, relay)) == 1


def stuck_report(daemon):
    return daemon.wait_for_row(to_address=SENDER, state="deferred")


@pytest.mark.parametrize("way", ["retry", "SQL"])
def test_a_report_that_is_still_queued_is_withdrawn_when_its_mail_is_retried(start, relay, way):
    relay.fault("rcpt", "450 4.2.2 Over quota", when=to(SENDER))
    daemon = start()
    row_id = daemon.send(to=BAD)
    stuck_report(daemon)
    relay.clear_faults()
    if way == "retry":
        daemon.run("retry", "--all")
    else:
        daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.wait_for_event("sent", id=row_id)
    daemon.wait_until_empty()
    assert relay.recipients == [BAD]


def test_a_withdrawn_report_is_made_anew_for_the_recipients_that_stay_failed(start, relay):
    relay.fault("rcpt", NO_SUCH_USER, when=to("new"), times=1)
    full = relay.fault("rcpt", "450 4.2.2 Over quota", when=to(SENDER))
    daemon = start()
    row_id = daemon.send(to=["new@example.org", BAD])
    stuck_report(daemon)
    full.clear()
    daemon.run("retry", row_id)
    assert [reported_addresses(report) for report in reports(daemon, relay)] == [[BAD]]


def test_a_retry_in_the_minute_before_the_report_leaves_none(start, relay, clock):
    relay.fault("dot", "554 5.7.1 No", times=1)
    daemon = start()
    daemon.run("retry", refused(daemon))
    daemon.wait_until_empty()
    clock.advance(2 * MINUTE)
    assert reports(daemon, relay, 0) == []


def test_a_report_is_withdrawn_when_a_run_revives_its_mail(start, relay):
    """The mail had used up its tries, so its report did not wait."""
    outage = relay.fault("rcpt", "450 4.7.1 Not today", when=to("user"))
    full = relay.fault("rcpt", "450 4.2.2 Over quota", when=to(SENDER))
    daemon = start(max_tries=2, retry_delay="100ms", poll_interval="100ms")
    daemon.send(to="user1@example.org")
    daemon.wait_for_event("failed", to="user1@example.org")
    daemon.wait_for_event("failed", to=SENDER)
    for recipient in ("user2@example.org", "user3@example.org"):
        daemon.send(to=recipient)
    daemon.wait_for_event("stranded", to="user1@example.org")
    outage.clear()
    full.clear()
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == [f"user{number}@example.org" for number in (1, 2, 3)]


def test_mail_that_an_outage_failed_is_not_reported_when_it_is_revived(start, relay):
    relay.stop()
    daemon = start(max_tries=1)
    row_id = daemon.send()
    daemon.wait_for_event("failed", id=row_id)
    assert len(daemon.rows()) == 1
    relay.start()
    daemon.wait_for_event("sent", id=row_id)
    assert reports(daemon, relay, 0) == []


def test_mail_that_an_outage_failed_is_reported_at_its_purge(start, relay, clock):
    relay.stop()
    daemon = start(max_tries=1, keep_failed="7d", poll_interval="100ms")
    daemon.send(to=["a@example.org", "b@example.org"])
    daemon.wait_for_event("failed", count=2)
    clock.advance(8 * DAY)
    daemon.wait_for_event("expired", count=2)
    relay.start()
    daemon.wait_for_event("sent")
    (report,) = reports(daemon, relay)
    assert reported_addresses(report) == ["a@example.org", "b@example.org"]


@pytest.mark.parametrize(
    ("queue", "relay_settings"),
    [
        ({}, {}),
        ({"bounce_to": OPERATOR}, {}),
        ({"default_from": "server@example.com"}, {}),
        ({"bounce_to": OPERATOR, "default_from": "server@example.com"}, {"rewrite_from": "noreply@example.com"}),
    ],
    ids=["to sender", "to an address", "default_from", "rewrite_from"],
)
def test_null_sender_mail_is_never_reported(start, relay, queue, relay_settings):
    daemon = start(relay.settings(**relay_settings), **queue)
    daemon.send(sender="", to=BAD)
    assert reports(daemon, relay, 0) == []
    assert len(daemon.rows()) == 1


@pytest.mark.parametrize("bounce_to", ["sender", "bad-ops@example.net"])
def test_a_report_that_fails_is_not_reported(start, relay, bounce_to):
    settings = relay.settings(rewrite_from="noreply@example.com")
    daemon = start(settings, bounce_to=bounce_to, default_from="server@example.com")
    daemon.send(sender="bad-sender@example.com", to=BAD)
    daemon.wait_for_event("failed", count=2)
    assert reports(daemon, relay, 0) == []
    assert len(daemon.rows()) == 2


@pytest.mark.parametrize("queue", [{}, {"default_from": "server@example.com"}], ids=["plain", "default_from"])
def test_a_report_gets_through_a_relay_that_refuses_the_null_sender(start, relay, queue):
    relay.fault("mail", "501 Invalid MAIL FROM address provided", when=lambda session: session.sender == "")
    daemon = start(**queue)
    daemon.send(to=BAD)
    (report,) = reports(daemon, relay)
    assert {report.sender, report.message["From"].addresses[0].addr_spec} <= {SENDER, "server@example.com"}


def test_a_report_leaves_when_every_relay_has_senders(start, relay):
    daemon = start(relay.settings(senders=[SENDER]))
    daemon.send(to=BAD)
    assert len(reports(daemon, relay)) == 1


def test_the_operator_hears_of_mail_that_no_relay_serves(start, relay):
    daemon = start(relay.settings(senders=["@example.net"]), bounce_to=OPERATOR)
    daemon.send(sender="stranger@example.com")
    assert [report.recipients for report in reports(daemon, relay)] == [[OPERATOR]]


def test_a_report_has_the_null_sender_even_after_one_had_a_bad_recipient(start, relay):
    daemon = start()
    daemon.send(sender="bad-sender@example.com", to=BAD)
    daemon.wait_for_event("failed", count=2)
    daemon.send(to=BAD)
    assert [report.sender for report in reports(daemon, relay)] == [""]


def test_a_row_that_cannot_be_made_into_mail_is_reported(start, relay):
    daemon = start()
    daemon.insert(to_address="not an address")
    (report,) = reports(daemon, relay)
    assert recipient_fields(report)[0]["Status"].startswith("5.")


def test_a_report_about_international_mail_needs_no_extension(start, relay):
    relay.extensions = ()
    daemon = start()
    daemon.send("Subject: Grüße\r\n\r\nHallo.\r\n".encode(), to=BAD)
    (report,) = reports(daemon, relay)
    assert report.data.isascii()


def test_a_reply_of_many_lines_cannot_break_the_report(start, relay, clock):
    lines = [f"550-5.7.1 {'word ' * 90}"] * 4 + ["550-", "550-Action: delivered", "550 5.7.1 Zurückgewiesen"]
    relay.fault("rcpt", "\n".join(lines), when=lambda session: session.recipient == "refused@example.org")
    daemon = start()
    refused(daemon, to="refused@example.org")
    clock.advance(MINUTE)
    (report,) = reports(daemon, relay)
    assert [(fields["Action"], fields["Status"]) for fields in recipient_fields(report)] == [("failed", "5.7.1")]


def test_a_report_names_a_non_ascii_recipient_as_rfc_6533_says(start, relay):
    relay.extensions = ()
    daemon = start()
    daemon.insert(to_address="bad+jürgen=用户@example.org")
    (report,) = reports(daemon, relay)
    kind, _, address = recipient_fields(report)[0]["Final-Recipient"].partition(";")
    assert (kind, address.strip()) == ("utf-8", r"bad\x{2B}j\x{FC}rgen\x{3D}\x{7528}\x{6237}@example.org")
    assert report.data.isascii()


@pytest.fixture
def report_to_alias(make_daemon, relay):
    """Fail a mail, with an alias of these mailboxes as `bounce_to`, and return the daemon."""

    def report_to_alias(*mailboxes):
        daemon = make_daemon(relay, {"queue": {"bounce_to": OPERATOR}, "aliases": {OPERATOR: mailboxes}})
        daemon.send(to=BAD)
        return daemon

    return report_to_alias


def test_a_report_to_an_alias_reaches_one_mailbox_though_the_other_is_refused(report_to_alias, relay):
    daemon = report_to_alias("ann@example.net", "bad-bo@example.net")
    daemon.wait_for_event("failed", count=2)
    assert [report.recipients for report in reports(daemon, relay)] == [["ann@example.net"]]
    assert [row["error"] for row in daemon.rows()] == [f"RCPT: {NO_SUCH_USER}"] * 2
    daemon.wait_for_event("sent", id=daemon.send())


def test_a_report_to_an_alias_reaches_each_mailbox_through_a_relay_that_refuses_the_null_sender(report_to_alias, relay):
    refusal = relay.fault("mail", "501 Invalid MAIL FROM address provided", when=lambda session: session.sender == "")
    daemon = report_to_alias("ann@example.net", "bo@example.net")
    reports(daemon, relay)
    assert refusal.hits
    assert sorted(relay.recipients) == ["ann@example.net", "bo@example.net"]
    assert daemon.states() == {BAD: "failed"}
