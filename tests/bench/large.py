"""Work that grows with a mail's size: DKIM signing, and how long a very large mail holds up the event loop."""

import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from harness.daemon import SENDER

from . import mail, report, usage
from .clients import Connection, LightClient
from .flow import Flow, alternate
from .probe import noop_probe
from .report import number, spread
from .sinks import LightSink
from .subject import daemon_for

SIGNED_LOADS = {"4 KB, 20 clients": LightClient(), "25 MB, 1 client": LightClient(size=25_000_000, sessions=1)}
LARGEST = 39_000_000


@contextmanager
def signing_daemon_for(sink):
    """All that reaches `sink` must be signed."""
    with tempfile.TemporaryDirectory(prefix="dkim-") as folder:
        key = Path(folder, "key.pem")
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        signer = {"domain": SENDER.partition("@")[2], "selector": "bench", "key_file": key}
        with daemon_for(sink, dkim=[signer]) as daemon:
            yield daemon
    if sink.received("signed") != sink.received("mesg"):
        raise RuntimeError(f"only {sink.received('signed')} of {sink.received('mesg')} mails were signed")


def dkim(scale):
    lines = []
    for title, client in SIGNED_LOADS.items():
        with LightSink() as one, LightSink() as other, daemon_for(one) as plain, signing_daemon_for(other) as signing:
            pids = [plain.process.pid, signing.process.pid]
            flows = [
                Flow(client, daemon.port, sink, 1.5 * scale).warm_up()
                for daemon, sink in ((plain, one), (signing, other))
            ]
            before = list(map(usage.cpu_seconds, pids))
            rates = alternate(flows, 5)
            cpu = [(usage.cpu_seconds(pid) - at) / flow.sent for pid, at, flow in zip(pids, before, flows, strict=True)]
        added = statistics.median(1 / signed - 1 / unsigned for unsigned, signed in zip(*rates, strict=True))
        lines.append([title, *map(spread, rates), number(1000 * added), number(1000 * (cpu[1] - cpu[0]))])
    report.table(["DKIM", "Unsigned, mails/s", "Signed, mails/s", "Added ms a mail", "Added CPU ms a mail"], lines)


def stall(scale):
    lines = []
    for title, start in {"Unsigned": daemon_for, "Signed": signing_daemon_for}.items():
        with LightSink() as sink, start(sink) as daemon:
            with noop_probe(daemon.port) as quiet:
                time.sleep(2 * scale)
            stalls = [1000 * longest_stall(daemon, sink, 3 * scale) for _ in range(5)]
            sink.verify()
        lines.append([title, spread(stalls), number(1000 * max(quiet.waits))])
    report.table(["A 39 MB mail passes", "Longest session with a NOOP, ms", "With no mail, ms"], lines)


def longest_stall(daemon, sink, aftermath):
    """`aftermath` is the seconds to go on watching, while the mail is deleted and overwritten."""
    message = mail.well_formed(LARGEST)
    with noop_probe(daemon.port) as probe:
        with Connection(daemon.port) as connection:
            connection.send(*message)
        sink.receive(1)
        time.sleep(aftermath)
    return max(probe.waits)
