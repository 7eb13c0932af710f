"""Mailing lists: a lone mail behind one, and one that is full of unknown recipients."""

import math
import random
import statistics
import time

from harness.daemon import SENDER

from . import mail, report, rows
from .clients import Connection
from .flow import ratios
from .report import number, spread
from .sinks import LightSink
from .subject import daemon_for

URGENT = "urgent@example.org"  # the receiver counts it apart
LONE_PATIENCE = 10  # seconds
DRAIN_PATIENCE = 6
REFUSALS = {
    "With a status code": "550 5.1.1 User unknown",
    "Without one": "550 No such user here",
    "With meaningless wording": "550 Purple monkey dishwasher",
}


def lone(scale):
    """The lone mail has the list's sender, so only its subject sets it apart."""
    size = round(100_000 * scale)
    lines = []
    for way, submit in {"By SMTP": lone_by_smtp, "By SQL": lone_by_sql}.items():
        with LightSink() as sink, daemon_for(sink, relay={"rate": "14/s"}) as daemon:
            rows.insert_list(daemon, [address("user", n) for n in range(size)])
            waits = lone_waits(submit, daemon, sink, 1 + math.ceil(12 * scale))
        first, *later = waits
        shown = [seconds(first), seconds(statistics.median(later)) if later else "", seconds(max(waits))]
        lines.append([way, *shown, "2 or less"])
    title = f"A lone mail behind {size:,} at 14 a second"
    report.table([title, "Just after the list's commit, s", "Later, median, s", "Slowest, s", "Target"], lines)


def lone_by_smtp(daemon):
    with Connection(daemon.port) as connection:
        connection.send(*mail.well_formed(4096), to=URGENT)


def lone_by_sql(daemon):
    daemon.insert(from_address=SENDER, to_address=URGENT, subject="Your password")


def lone_waits(submit, daemon, sink, count):
    """From the start of each submission to its arrival. One that does not come ends the series."""
    pauses = random.Random(1)  # so as not to keep step with any polling
    waits = []
    for sent in range(1, count + 1):
        started = time.monotonic()
        submit(daemon)
        if not sink.reaches(sent, LONE_PATIENCE, "urgent"):
            return [*waits, math.inf]
        waits.append(time.monotonic() - started)
        time.sleep(pauses.uniform(0.5, 1.5))
    return waits


def seconds(wait):
    return number(wait) if math.isfinite(wait) else f"over {LONE_PATIENCE}"


def unknown(scale):
    """The unknown ones are placed at random, so that some come three and more in a row."""
    size = round(6000 * scale)
    bad = set(random.Random(1).sample(range(size), size // 3))
    normal, rates = [], {title: [] for title in REFUSALS}
    for _ in range(3):
        normal.append(drain_rate(size, set(), None))
        for title, refusal in REFUSALS.items():
            rates[title].append(drain_rate(size, bad, refusal))
    report.table(
        [f"A list of {size:,}, a third of it unknown", "Rows/s", "% of the normal rate", "Target"],
        [["None unknown", spread(normal), "", ""]]
        + [[title, spread(rate), spread(ratios(rate, normal, 100)), "80 or more"] for title, rate in rates.items()],
    )


def drain_rate(size, bad, refusal):
    """Rows a second from the first arrival, judged by how much of the good mail arrives in the time allowed."""
    good = size - len(bad)
    with LightSink(refusal=refusal) as sink, daemon_for(sink) as daemon:
        rows.insert_list(daemon, [address("unknown" if n in bad else "user", n) for n in range(size)])
        if not sink.reaches(1, DRAIN_PATIENCE):
            return 0
        started, early = time.monotonic(), sink.received()
        finished = sink.reaches(good, DRAIN_PATIENCE)
        rate = size * (sink.received() - early) / good / (time.monotonic() - started)
        if finished:
            sink.receive(good)
            sink.verify()
        else:
            report.progress(f"  only {sink.received()} of {good} arrived in {DRAIN_PATIENCE} s, with {refusal}")
        return rate


def address(name, n):
    return f"{name}{n}@host{n % 20}.example.org"
