"""Mail that finds an empty queue and an idle connection is claimed as it is accepted. Every rule holds for it too."""

import contextlib
import smtplib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.daemon import patched
from relays.scenes import addresses, delivered, linger, message

BLOCKED = "blocked@example.org"
BLOCK = f"""
    create trigger theirs before insert on email_queue when new.to_address = '{BLOCKED}'
    begin select raise(abort, 'their trigger objects'); end"""


def rest(daemon):
    """Wait until no mail is on its way, and the connection is idle."""
    daemon.wait_for(lambda: not {"queued", "sending"} & set(daemon.states().values()))
    linger()


@pytest.fixture
def warm(make_daemon, relay):
    """Start a daemon whose one connection has carried a mail, and stays open. The relay forgets that mail."""

    def warm(queue=None, **relay_settings):
        program = patched("mailqueued.IDLE_CONNECTION = 600")
        daemon = make_daemon(relay.settings(connections=1, **relay_settings), {"queue": queue or {}}, program=program)
        delivered(daemon, to="warm@example.org", subject="Warm")
        rest(daemon)
        relay.mails.clear()
        return daemon

    return warm


def test_mail_that_comes_just_after_a_pause_waits(warm, relay):
    daemon = warm()
    commands = relay.commands
    daemon.run("pause")
    row_id = daemon.send()
    linger()
    assert (relay.commands, daemon.states()) == (commands, {"user@example.org": "queued"})
    daemon.run("resume")
    daemon.wait_for_event("sent", id=row_id)


def test_repeats_beyond_the_limit_are_held(warm, relay):
    daemon = warm({"repeat_limit": "2/h"})
    for _ in range(3):
        daemon.send()
        rest(daemon)
    assert (len(relay.mails), daemon.states()) == (2, {"user@example.org": "held"})


def test_mail_is_redirected(warm, relay):
    daemon = warm({"redirect_to": "inbox@example.net"})
    delivered(daemon)
    assert relay.recipients == ["inbox@example.net"]


def test_a_duplicate_goes_only_to_those_who_do_not_have_it(warm, relay):
    daemon, letter = warm(), message("Message-ID: <1@example.com>", "Date: Mon, 4 Jan 2027 10:00:00 +0000")
    first = daemon.send(letter, to="a@example.org")
    rest(daemon)
    assert daemon.send(letter, to="a@example.org") == first
    rest(daemon)
    daemon.send(letter, to=["a@example.org", "b@example.org"])
    rest(daemon)
    assert relay.recipients == ["a@example.org", "b@example.org"]


@pytest.mark.parametrize("sizes", [[1, 1, 1], [3]], ids=["one by one", "in one mail"])
def test_the_rate_holds(warm, relay, sizes):
    daemon = warm(rate="3/h")
    for number, size in enumerate(sizes):
        daemon.send(to=addresses(size, f"mail{number}-"))
        linger()
    daemon.wait_for(lambda: len(daemon.rows()) <= 1)
    linger()
    assert (len(relay.recipients), list(daemon.states().values())) == (2, ["queued"])


@pytest.mark.parametrize(("count", "sizes"), [(50, [50]), (51, [50, 1])])
def test_a_transaction_has_at_most_fifty_recipients(warm, relay, count, sizes):
    daemon = warm()
    daemon.send(to=addresses(count))
    daemon.wait_until_empty()
    assert [len(mail.recipients) for mail in relay.mails] == sizes
    assert relay.recipients == addresses(count)


def test_deferred_mail_is_retried_in_the_order_of_its_flow(warm, relay):
    daemon = warm()
    refusal = relay.fault("rcpt", "452 4.2.2 Mailbox full")
    recipients = [f"{name}@example.org" for name in "cadb"]
    for recipient in recipients:
        daemon.wait_for_event("deferred", id=daemon.send(to=recipient))
        rest(daemon)
    assert [row["retry_count"] for row in daemon.rows()] == [1] * 4
    refusal.clear()
    daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert relay.recipients == recipients


@pytest.mark.parametrize("recipients", [[BLOCKED], ["other@example.org", BLOCKED]], ids=["first row", "second row"])
def test_a_trigger_that_aborts_an_insert_leaves_the_connection_in_use(warm, relay, recipients):
    daemon = warm()
    daemon.sql(BLOCK)
    with pytest.raises(smtplib.SMTPDataError):
        daemon.send(to=recipients)
    delivered(daemon)
    assert (relay.recipients, len(relay.connections)) == (["user@example.org"], 1)


def test_mail_that_shares_a_transaction_with_an_aborted_insert_is_sent_once(warm, relay):
    daemon = warm()
    daemon.sql(BLOCK)
    with ThreadPoolExecutor() as pool, contextlib.closing(daemon.connect()) as app:
        app.execute("begin immediate")  # Both mails wait for the lock, and then share a transaction.
        good = pool.submit(daemon.send)
        time.sleep(0.2)
        bad = pool.submit(daemon.send, to=BLOCKED)
        daemon.wait_for_event("store_waiting")
        app.execute("rollback")
    assert isinstance(bad.exception(), smtplib.SMTPDataError)
    daemon.wait_for_event("sent", id=good.result())
    delivered(daemon, to="next@example.org")
    assert (relay.recipients, len(relay.connections)) == (["user@example.org", "next@example.org"], 1)
