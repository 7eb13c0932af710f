"""queue.redirect_to: on a staging host, no mail reaches a real customer."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from harness.relay import STALL
from senders.ways import HEAD, below_received, delivered, submit

INBOX = "inbox@example.com"
A, B, STAFF = "a@example.org", "b@example.org", "dev@example.com"
MESSAGE = HEAD + b"\r\nHi\r\n"


@pytest.fixture
def make_staging(make_daemon, relay):
    def make(aliases=None, relay_keys=None, start=True, **queue):
        config = {
            "queue": {"redirect_to": INBOX, "redirect_except": ["@example.com"], **queue},
            "aliases": aliases or {},
        }
        return make_daemon(relay.settings(**relay_keys or {}), config, fixed_ports=True, start=start)

    return make


def originals(mail):
    return [address.strip() for field in mail.message.get_all("X-Original-To", []) for address in field.split(",")]


def copies(daemon, relay):
    """Once all has gone: each recipient of a copy, with the real recipients that it names."""
    daemon.wait_until_empty()
    return sorted((recipient, sorted(originals(mail))) for mail in relay.mails for recipient in mail.recipients)


def send(daemon, way, *recipients):
    if way == "smtp":
        daemon.send(MESSAGE, to=list(recipients))
    else:
        submit(daemon, way, MESSAGE, to=", ".join(recipients))


def test_the_inbox_gets_one_copy_and_only_that_names_the_real_recipients(make_staging, relay, way):
    daemon = make_staging()
    send(daemon, way, A, STAFF, B)
    assert copies(daemon, relay) == [(STAFF, []), (INBOX, [A, B])]
    assert all(mail.data.endswith(MESSAGE) for mail in relay.mails)
    assert [below_received(mail) for mail in relay.mails if STAFF in mail.recipients] == [MESSAGE]
    history = daemon.sql("select to_address, delivered_to from email_history")
    assert {row["to_address"]: row["delivered_to"] for row in history} == {A: INBOX, B: INBOX, STAFF: STAFF}


def test_a_plain_sql_row_and_mail_stored_while_the_daemon_is_down_are_redirected(make_staging, relay):
    daemon = make_staging()
    daemon.stop()
    daemon.insert(to_address=A)
    daemon.sendmail("-t", input=f"From: app@example.com\nBcc: {B}\n\nHi\n")
    assert copies(daemon.start(), relay) == [(INBOX, [A]), (INBOX, [B])]


def test_an_exception_is_one_address_or_exactly_one_domain_in_any_letter_case(make_staging, relay):
    daemon = make_staging(redirect_except=["@Example.NET", "Tester@example.org"])
    passing = ["TESTER@example.org", "x@EXAMPLE.net"]
    caught = ['"x@example.net"@example.org', "tester2@example.org", "x@notexample.net", "x@sub.example.net"]
    daemon.send(to=passing + caught)
    assert copies(daemon, relay) == sorted([(INBOX, caught), *((each, []) for each in passing)])


def test_the_inbox_gets_one_copy_even_if_it_is_a_recipient_too(make_staging, relay):
    daemon = make_staging()
    daemon.send(to=[INBOX, A])
    assert copies(daemon, relay) == [(INBOX, [A, INBOX])]


def test_exceptions_match_after_aliases(make_staging, relay):
    daemon = make_staging({"root": [STAFF, A], "sales@example.com": B, "nobody": "/dev/null"})
    daemon.send(to=["root", "sales@example.com", "nobody"])
    assert copies(daemon, relay) == [(STAFF, []), (INBOX, [A, B])]


def test_a_local_name_with_no_alias_goes_to_the_inbox(make_staging, relay):
    daemon = make_staging()
    daemon.send(to="root")
    assert copies(daemon, relay) == [(INBOX, ["root"])]


@pytest.mark.parametrize("relay_keys", [{}, {"rate": "2/h"}], ids=["no rate", "rate"])
def test_a_long_list_is_still_one_copy(make_staging, relay, relay_keys):
    daemon = make_staging(relay_keys=relay_keys)
    people = [f"person{number:04}@example.org" for number in range(300)]
    daemon.send(to=people)
    assert copies(daemon, relay) == [(INBOX, people)]


@pytest.mark.parametrize("running", [True, False], ids=["accepted", "stored directly"])
def test_thousands_of_recipients_make_one_copy_with_a_header_that_relays_take(make_staging, relay, running):
    daemon = make_staging()
    if not running:
        daemon.stop()
    daemon.sendmail("-fapp@example.com", *(f"person{number}@example.org" for number in range(3000)), input=MESSAGE)
    (mail,) = delivered(daemon if running else daemon.start(), relay)
    assert (mail.recipients, len(mail.data) < 32_000) == ([INBOX], True)
    assert "more" in mail.message["X-Original-To"]


def test_a_non_ascii_recipient_is_named_even_through_a_7bit_relay(make_staging, relay):
    relay.extensions = ()
    daemon = make_staging()
    daemon.insert(to_address="jörg@example.org")
    assert copies(daemon, relay) == [(INBOX, ["jörg@example.org"])]


def test_a_copy_that_is_put_off_is_still_one_copy(make_staging, relay):
    relay.fault("dot", "451 4.3.0 Later", times=1)
    daemon = make_staging(retry_delay="200ms", poll_interval="100ms")
    daemon.send(to=[A, B])
    assert copies(daemon, relay) == [(INBOX, [A, B])]


def test_a_report_is_redirected(make_staging, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == STAFF)
    daemon = make_staging(bounce_to="sender", default_from="host@example.com")
    daemon.send(sender=A, to=STAFF)
    (report,) = daemon.wait_for(lambda: relay.mails)
    assert (report.recipients, originals(report)) == ([INBOX], [A])
    assert report.message.get_content_type() == "multipart/report"


def test_resend_and_a_test_mail_are_redirected(make_staging, relay):
    daemon = make_staging(keep_sent="1h", default_from="host@example.com")
    id = daemon.send(to=STAFF)
    daemon.wait_until_empty()
    daemon.run("resend", id, A)
    daemon.wait_until_empty()
    daemon.run("check", "--send-to", B)
    assert relay.recipients == [STAFF, INBOX, INBOX]


@pytest.mark.parametrize("take_effect", ["restart", "reload"])
def test_mail_that_is_already_queued_is_redirected(make_staging, relay, take_effect):
    relay.fault("rcpt", "450 4.2.0 Mailbox busy", times=1)
    daemon = make_staging(redirect_to=None, redirect_except=None)
    daemon.send(to=A)
    daemon.wait_for_row(state="deferred")
    daemon.run("pause")
    daemon.send(to=B)
    change(daemon, take_effect, redirect_to=INBOX)
    daemon.run("resume")
    daemon.run("retry", "--all")
    assert copies(daemon, relay) == [(INBOX, [A]), (INBOX, [B])]


def change(daemon, take_effect, **queue):
    daemon.configure(queue=queue)
    return daemon.restart() if take_effect == "restart" else daemon.run("reload")


@pytest.mark.parametrize(("way", "take_effect"), [("smtp", "restart"), ("sendmail", "reload"), ("sql", "reload")])
def test_mail_accepted_under_a_redirect_is_held_when_it_is_removed(make_staging, relay, way, take_effect):
    daemon = make_staging()
    daemon.run("pause")
    send(daemon, way, A)
    daemon.send(to=STAFF)
    change(daemon, take_effect, redirect_to=None, redirect_except=None)
    daemon.run("resume")
    daemon.send(to=B)
    daemon.wait_for(lambda: daemon.states() == {A: "held"})
    (held,) = daemon.rows()
    assert INBOX in held["error"]
    assert sorted(relay.recipients) == [B, STAFF]
    daemon.run("release", held["id"])
    assert copies(daemon, relay) == [(A, []), (B, []), (STAFF, [])]


@pytest.mark.parametrize("state", ["deferred", "failed", "scheduled"])
def test_such_mail_is_held_whatever_its_state_and_a_retry_does_not_free_it(make_staging, relay, state):
    actions = {"deferred": "451 4.2.0 Mailbox busy", "failed": "550 5.1.1 No such user"}
    relay.fault("dot", actions.get(state))
    daemon = make_staging()
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).strftime("%F %T")
    daemon.insert(to_address=A, send_after=tomorrow if state == "scheduled" else None)
    daemon.wait_for_row(state=state)
    relay.clear_faults()
    change(daemon, "restart", redirect_to=None, redirect_except=None)
    daemon.run("retry", "--all", check=False)
    daemon.wait_until_recorded(id=daemon.send(to=B))
    assert (daemon.states(), relay.recipients) == ({A: "held"}, [B])


def test_mail_in_flight_when_the_redirect_is_removed_does_not_reach_its_real_recipient(make_staging, relay):
    stall = relay.fault("mail", STALL, times=1)
    relay.fault("rcpt", "450 4.2.0 Mailbox busy", times=1)
    daemon = make_staging(retry_delay="100ms", poll_interval="100ms")
    daemon.send(to=A)
    daemon.wait_for(lambda: stall.hits)
    change(daemon, "reload", redirect_to=None, redirect_except=None)
    stall.clear()
    daemon.wait_for(lambda: relay.mails or daemon.states() == {A: "held"})
    assert A not in relay.recipients


def test_mail_from_before_the_redirect_is_not_held_when_it_is_removed(make_staging, relay):
    daemon = make_staging(redirect_to=None, redirect_except=None)
    daemon.run("pause")
    daemon.send(to=A)
    change(daemon, "reload", redirect_to=INBOX)
    change(daemon, "reload", redirect_to=None)
    daemon.run("resume")
    assert copies(daemon, relay) == [(A, [])]


def test_waiting_mail_follows_a_new_inbox(make_staging, relay):
    daemon = make_staging()
    daemon.run("pause")
    daemon.send(to=A)
    change(daemon, "reload", redirect_to="new@example.net")
    daemon.run("resume")
    assert copies(daemon, relay) == [("new@example.net", [A])]


def test_status_and_check_say_that_it_is_on(make_staging):
    daemon = make_staging()
    for command in ("status", "check"):
        assert any("redirect" in line.lower() and INBOX in line for line in daemon.run(command).stdout.splitlines())
    assert json.loads(daemon.run("status", "--json").stdout)["redirect_to"] == INBOX


def test_status_tells_of_the_redirect_that_is_running_and_not_the_one_in_the_file(make_staging):
    daemon = make_staging(redirect_to=None, redirect_except=None)
    daemon.configure(queue={"redirect_to": INBOX})
    assert json.loads(daemon.run("status", "--json").stdout)["redirect_to"] is None
