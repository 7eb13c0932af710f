"""SMTP clients that keep submitting mail, and the audit of where it went."""

import collections
import contextlib
import itertools
import smtplib
import threading
import time

from harness.daemon import SENDER, patched
from harness.ports import HOST
from harness.process import TIMEOUT


class Traffic:
    """Runs inside a `with`. Each recipient is new, and none is submitted again. Clients reconnect after any trouble.

    acknowledged  the recipients whose mail drew a 250
    refusals      the code of each refusal
    """

    def __init__(self, port, clients=4, pause=0.005):
        self.acknowledged = []
        self.refusals = []
        self._port = port
        self._pause = pause
        self._numbers = itertools.count()
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run) for _ in range(clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self):
        while not self._stop.wait(0.02):
            try:
                with contextlib.closing(smtplib.SMTP(HOST, self._port, "client.test", TIMEOUT)) as client:
                    while not self._stop.wait(self._pause):
                        self._submit(client, next(self._numbers))
            except smtplib.SMTPResponseException as refusal:
                self.refusals.append(refusal.smtp_code)
            except smtplib.SMTPRecipientsRefused as refusal:
                self.refusals += [code for code, _ in refusal.recipients.values()]
            except OSError:
                pass

    def _submit(self, client, number):
        recipients = [f"mail{number}.{n}@example.org" for n in range(1 + number % 3)]
        message = f"Subject: {number}\r\n\r\n" + "Some text to fill a line of this mail.\r\n" * 100
        refused = client.sendmail(SENDER, recipients, message)
        self.acknowledged += [recipient for recipient in recipients if recipient not in refused]


def wait_until_settled(daemon, timeout=TIMEOUT):
    daemon.wait_for(lambda: not daemon.sql("select 1 from email_queue where state in ('queued', 'sending')"), timeout)


def audit_history(daemon, relay):
    """Everybody whom the relay took is `sent` in the history or is uncertain, and nobody else is `sent`."""
    sent = [row["to_address"] for row in daemon.sql("select to_address from email_history where outcome = 'sent'")]
    uncertain = {row["to_address"] for row in daemon.rows(state="uncertain")}
    assert sorted(sent) == sorted(set(relay.recipients) - uncertain)


def audit(daemon, relay, acknowledged):
    """Nobody has two copies, and everybody who was acknowledged has a copy or a row."""
    copies = collections.Counter(relay.recipients)
    assert [recipient for recipient, count in copies.items() if count > 1] == []
    assert set(acknowledged) - copies.keys() - daemon.states().keys() == set()
    assert daemon.sql("pragma integrity_check") == [{"integrity_check": "ok"}]


# Notes each write transaction in the log.
COUNTING = patched("""
    import apsw, os

    def trace(cursor, statement, values):
        if statement.upper().startswith("BEGIN IMMEDIATE"):
            os.write(1, b"transaction\\n")
        return True

    apsw.connection_hooks.append(lambda connection: connection.set_exec_trace(trace))
""")


def assert_no_busy_loop(daemon):
    """For a daemon that runs COUNTING. It may begin a few transactions at each of its ten looks a second."""
    began, before = time.monotonic(), daemon.log().count("transaction\n")
    time.sleep(1.5)
    count = daemon.log().count("transaction\n") - before
    assert before, "transactions are not being counted"
    assert count <= 20 + 60 * (time.monotonic() - began), f"{count} transactions"
