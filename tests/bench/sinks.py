"""The receivers at the far end, and counting what has reached them."""

import os
import sys
import tempfile
import time
from pathlib import Path

from harness.ports import HOST, free_port, is_listening
from harness.process import Process
from harness.tls import Certificate

STALL_SECONDS = 60


class Sink(Process):
    """A receiver that prints a record of its counters after each mail. Subclasses give `command` and `counter`."""

    certificate = None
    login = None  # (name, password)

    def __init__(self):
        self.port = free_port()
        self.expected = 0
        self.folder = tempfile.TemporaryDirectory(prefix="sink-")
        super().__init__(Path(self.folder.name, "counters"))

    def start(self):
        self.spawn(self.command())
        self.wait_until_started(lambda: is_listening(self.port))
        return self

    def close(self):
        super().close()
        self.folder.cleanup()

    def last_record(self):
        with self.log_path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 400))
            complete = file.read().decode().split("\r")[:-1]
        return dict(field.split("=") for field in complete[-1].split()) if complete else {}

    def received(self, counter=None):
        return int(self.last_record().get(counter or self.counter, 0))

    def reaches(self, total, seconds, counter=None):
        """Wait that long at most for a counter to reach `total`, and say whether it did."""
        deadline = time.monotonic() + seconds
        while self.received(counter) < total:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def receive(self, recipients):
        """Wait until that many more recipients have arrived."""
        self.expected += recipients
        seen, deadline = None, None
        while (received := self.received()) < self.expected:
            if received != seen:
                seen, deadline = received, time.monotonic() + STALL_SECONDS
            if time.monotonic() > deadline or not self.running:
                raise RuntimeError(f"delivery stalled at {received} of {self.expected} recipients")
            time.sleep(0.002)

    def verify(self):
        """Give stragglers a moment, then insist on exactly the number awaited since the start."""
        time.sleep(0.1)
        if self.received() != self.expected:
            raise RuntimeError(f"{self.received()} recipients arrived, where {self.expected} were sent")


class SmtpSink(Sink):
    """Postfix's smtp-sink. It counts mails only, so it suits mail with one recipient."""

    counter = "mesg"

    def command(self):
        user = ["-u", "nobody"] if os.geteuid() == 0 else []
        return ["smtp-sink", "-c", *user, f"{HOST}:{self.port}", "256"]


class LightSink(Sink):
    """Runs receiver.py."""

    counter = "rcpt"

    def __init__(self, round_trip=0, certificate=None, refusal=None):
        super().__init__()
        self.round_trip, self.certificate, self.refusal = round_trip, certificate, refusal

    def command(self):
        script = Path(__file__).with_name("receiver.py")
        tls = ["--tls", self.certificate.cert_file, self.certificate.key_file] if self.certificate else []
        login = ["--login", *self.login] if self.login else []
        refusal = ["--refusal", self.refusal] if self.refusal else []
        return [sys.executable, script, str(self.port), "--round-trip", str(self.round_trip), *tls, *login, *refusal]

    def last_arrival(self):
        """When the latest mail was answered, by time.monotonic()."""
        return float(self.last_record()["at"])


class ProviderSink(LightSink):
    """Takes mail only after STARTTLS and a login."""

    login = ("bench", "relay-password")

    def __init__(self, round_trip):
        super().__init__(round_trip)
        self.certificate = Certificate(self.folder.name)
