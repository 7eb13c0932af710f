"""What a million waiting rows cost, beside 100,000."""

import functools
import statistics
import time
from contextlib import contextmanager

from . import report, rows, usage
from .clients import SmtpSource
from .flow import Flow, seconds_taken
from .probe import mail_probe
from .report import number
from .sinks import SmtpSink
from .subject import daemon_for

SIZES = (100_000, 1_000_000)
PATIENCE = 1800  # seconds
IDLE_SECONDS = 40  # two full cycles
STAY_DEFERRED = {"retry_delay": "5h"}  # left unset, deferred mail is offered again after a minute


def at_both_sizes(measure):
    """Make one table of what `measure(size, scale)` returns: a value for each (title, target)."""

    @functools.wraps(measure)
    def compare(scale):
        sizes = [round(size * scale) for size in SIZES]
        results = [measure(size, scale) for size in sizes]
        report.table(
            ["Backlog", *(f"{size:,} rows" for size in sizes), "Target"],
            [[title, *(number(result[title, target]) for result in results), target] for title, target in results[0]],
        )

    return compare


@contextmanager
def stopped_daemon_with(size, kind):
    """Yield the daemon, its sink and the id of the last row."""
    with SmtpSink() as sink, daemon_for(sink, queue=STAY_DEFERRED) as daemon:
        daemon.stop()
        yield daemon, sink, rows.insert(daemon, size, kind)
        sink.verify()


@at_both_sizes
def at_rest(size, scale):
    with stopped_daemon_with(size, rows.DEFERRED) as (daemon, sink, _):
        usage.wait_until_quiet(daemon.start().process.pid)
        daemon.stop()
        start_up = seconds_taken(daemon.start)
        scrape = max(seconds_taken(daemon.metrics) for _ in range(3))
        status = max(seconds_taken(daemon.run, "status") for _ in range(3))
        idle_cpu = usage.cpu_percent(daemon.process.pid, IDLE_SECONDS * scale)
        with daemon_for(sink) as empty:
            loaded, unloaded = (Flow(SmtpSource(), each.port, sink, 2 * scale).warm_up() for each in (daemon, empty))
            share = statistics.median(loaded.run() / unloaded.run() for _ in range(5))
        return {
            ("New mail, % of the empty-queue rate", "80 or more"): 100 * share,
            ("Start-up, s", "under 1"): start_up,
            ("Scrape, slowest of 3, s", "under 1"): scrape,
            ("`status`, slowest of 3, s", "under 1"): status,
            ("Idle CPU, % of a core", "under 1"): idle_cpu,
            ("Peak memory, MB", "under 80"): usage.resident_mb(daemon.process.pid, peak=True),
        }


@at_both_sizes
def retry(size, _scale):
    with stopped_daemon_with(size, rows.DEFERRED) as (daemon, _, _):
        daemon.run("pause")
        daemon.start()
        with mail_probe(daemon.port) as probe:
            elapsed = seconds_taken(daemon.run, "retry", "--all", timeout=PATIENCE)
            time.sleep(2)  # the daemon notices the change within a second
        if daemon.sql("select 1 from email_queue where state = 'deferred' limit 1"):
            raise RuntimeError("some rows are still deferred")
        return costs("`retry --all`", elapsed / size, probe, daemon)


@at_both_sizes
def drain(size, _scale):
    with stopped_daemon_with(size, rows.DEFERRED) as (daemon, sink, _):
        daemon.run("retry", "--all", timeout=PATIENCE)
        daemon.start()
        arrived_early = sink.received()
        with mail_probe(daemon.port) as probe:
            elapsed = seconds_taken(sink.receive, size)
        sink.receive(len(probe.waits))
        return costs("Drain", elapsed / (size - arrived_early), probe, daemon)


@at_both_sizes
def purge(size, _scale):
    with stopped_daemon_with(size, rows.EXPIRED) as (daemon, sink, last_id):
        daemon.start()
        with mail_probe(daemon.port) as probe:
            elapsed = seconds_taken(daemon.wait_for, lambda: not rows.any_up_to(daemon, last_id), PATIENCE)
        daemon.wait_for(lambda: daemon.metric("expired_total") == size)
        sink.receive(len(probe.waits))
        return costs("Purge", elapsed / size, probe, daemon)


def costs(action, seconds_per_row, probe, daemon):
    return {
        (f"{action}, µs a row", "the same"): seconds_per_row * 1e6,
        (f"{action}, longest ingress stall, s", "1 or less"): max(probe.waits),
        (f"{action}, the daemon's peak memory, MB", "under 80"): usage.resident_mb(daemon.process.pid, peak=True),
    }
