"""What the tests of relays arrange and look at, again and again."""

import contextlib
import json
import time
from datetime import UTC, datetime

from harness.daemon import RECIPIENT, SENDER
from harness.relay import STALL

ONE_TRY = {"queue": {"max_tries": 1}}  # A try that is spent then fails the mail.
UNHEARD_OF = "554 5.7.1 Computer says no"  # No table of wording knows it.


def addresses(count, name="user", domain="example.org"):
    return [f"{name}{number:03}@{domain}" for number in range(count)]


def to(prefix):
    """For a fault's `when`."""
    return lambda session: session.recipient.startswith(prefix)


def by(sender):
    return lambda session: session.sender == sender


def message(*fields, subject="Hello"):
    return "\r\n".join(
        [f"From: {SENDER}", f"To: {RECIPIENT}", f"Subject: {subject}", *fields, "", "Hello.", ""]
    ).encode()


def insert_many(daemon, recipients, sender=SENDER, subject="Hello", priority=None, age=0):
    """Queue a mail for each recipient, all in one statement."""
    daemon.sql(
        "insert into email_queue (from_address, to_address, subject, message, priority, created)"
        " select ?, value, ?, 'Hello.', ?, datetime('now', ?) from json_each(?)",
        *(sender, subject, priority, f"-{age} seconds", json.dumps(recipients)),
    )


@contextlib.contextmanager
def held_back(relay):
    """A daemon that is made in this block sends nothing until its end, so that mail piles up."""
    stall = relay.fault("greeting", STALL)
    yield
    stall.clear()


def refused(daemon, **mail):
    """Submit a mail, wait for its first refusal, and return its id."""
    row_id = daemon.send(**mail)
    daemon.wait_for(lambda: daemon.rows(id=row_id)[0]["error"])
    return row_id


def delivered(daemon, **mail):
    """Submit a mail, wait until it is sent, and return the name of the relay that took it."""
    return daemon.wait_for_event("sent", id=daemon.send(**mail))["relay"]


def linger():
    """Give the daemon a few cycles in which to do what it must not. A slow machine makes this lenient, not flaky."""
    time.sleep(0.35)


def reports_at(relay):
    return [mail for mail in relay.mails if mail.message.get_content_type() == "multipart/report"]


def relay_status(daemon):
    """What `status` says of the first relay."""
    return json.loads(daemon.run("status", "--json", check=False).stdout)["relays"][0]


def seconds(text):
    """A time from the log, the database or a command."""
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def wait_announced(event):
    return seconds(event["next_try"]) - seconds(event["time"])


def pass_to_next_try(clock, event):
    clock.advance(max(seconds(event["next_try"]) - clock.time(), 0))
