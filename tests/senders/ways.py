"""The three ways in, and reading what comes out."""

import email.header
import itertools
import re
from pathlib import Path

from harness.daemon import RECIPIENT, SENDER
from senders.dialogue import Upload

MB = 1_000_000
WAYS = ("smtp", "sendmail", "sql")
HEAD = (
    b"From: app@example.com\r\nTo: user@example.org\r\n"
    b"Date: Mon, 4 Jan 2027 10:00:00 +0000\r\nMessage-ID: <1@example.com>\r\n"
)
RECEIVED = re.compile(rb"Received: .*\r\n(?:[ \t].*\r\n)*")


def submit(daemon, way, message, *, sender=SENDER, to=RECIPIENT):
    """Hand in the bytes of a whole message, for one recipient."""
    if way == "smtp":
        with Upload(daemon, sender, to) as upload:
            reply = upload.finish(stuffed(message))
        assert reply.startswith("250 "), reply
    elif way == "sendmail":
        daemon.sendmail("-i", "-f", sender, "--", to, input=message)
    else:
        daemon.insert(from_address=sender, to_address=to, subject=None, message=message, content_type="message/rfc822")


def stuffed(message):
    """What follows DATA, from a client that knows only CRLF as a line end."""
    ended = message if message.endswith(b"\r\n") or not message else message + b"\r\n"
    return (b"\r\n" + ended).replace(b"\r\n.", b"\r\n..")[2:] + b".\r\n"


def delivered(daemon, relay, count=1):
    """Wait until the queue is empty, and return the relay's mails, which must number `count`."""
    daemon.wait_for(lambda: daemon.rows(state="failed") or (len(relay.mails) >= count and not daemon.rows()))
    assert [row["error"] for row in daemon.rows()] == []
    assert len(relay.mails) == count
    return relay.mails


def failure(daemon):
    """Wait for a failed row, and return its error."""
    return daemon.wait_for(lambda: daemon.rows(state="failed"))[0]["error"]


def below_received(mail):
    return mail.data[RECEIVED.match(mail.data).end() :]


def text_of(part):
    """The decoded text of a message or part, with LF line ends."""
    return part.get_content().replace("\r\n", "\n")


def header_text(mail, name):
    """A header as a mail program shows it. Bytes of no known charset are read as Latin-1."""
    value = re.search(rb"(?im)^%s: ?(.*\r\n(?:[ \t].*\r\n)*)" % name.encode(), mail.data)[1]
    value = value.replace(b"\r\n", b"").decode().strip()
    if "=?" not in value:
        return value
    words = email.header.decode_header(value)
    return "".join(data.decode("latin-1" if charset in (None, "unknown-8bit") else charset) for data, charset in words)


def peak_in(status):
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


def peak_memory(daemon):
    return peak_in(Path(f"/proc/{daemon.process.pid}/status").read_text())


def reset_peak_memory(daemon):
    """Return the memory in use now. The peak of compiling the program would hide a rise of 25 MB."""
    Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")
    return peak_memory(daemon)


class Route:
    """A daemon and its relay, which many tests share. Each mail has a recipient of its own."""

    def __init__(self, daemon, relay):
        self.daemon = daemon
        self.relay = relay
        self._numbers = itertools.count(1)

    def new_recipient(self):
        return f"user{next(self._numbers)}@example.org"

    def outcome(self, recipient):
        """Wait for this recipient's mail, or for the error of its failed row."""

        def look():
            mails = [mail for mail in self.relay.mails if recipient in mail.recipients]
            return mails or [row["error"] for row in self.daemon.rows(to_address=recipient, state="failed")]

        found = self.daemon.wait_for(look)[0]
        violations, self.relay.violations = self.relay.violations, []
        assert not violations
        return found

    def mail_for(self, recipient):
        mail = self.outcome(recipient)
        assert not isinstance(mail, str), mail
        return mail

    def carry(self, message, way="smtp", **options):
        """Hand in a message, and return it as the relay took it."""
        recipient = self.new_recipient()
        submit(self.daemon, way, message, to=recipient, **options)
        return self.mail_for(recipient)
