"""What a million rows of history cost."""

import time
from contextlib import contextmanager

from . import report, rows, usage
from .clients import SmtpSource
from .flow import Flow, alternate, ratios, seconds_taken
from .report import number, spread
from .sinks import SmtpSink
from .subject import daemon_for

SIZE = 1_000_000
IDLE_SECONDS = 60


@contextmanager
def daemon_with_history(size, **sections):
    """Yield the running daemon, its sink, and the bytes by which the history made the file grow."""
    with SmtpSink() as sink, daemon_for(sink, **sections) as daemon:
        daemon.stop()
        before = file_size(daemon)
        rows.insert_history(daemon, size)
        growth = file_size(daemon) - before
        # History has the queue's ids, so new mail must be numbered from here on.
        daemon.insert(id=size + 1)
        daemon.start()
        sink.receive(1)
        yield daemon, sink, growth
        sink.verify()
        if not daemon.sql("select 1 from email_history where id = 1"):
            raise RuntimeError("the daemon has dropped history that it should keep")


def file_size(daemon):
    [row] = daemon.sql("select page_count * page_size as size from pragma_page_count, pragma_page_size")
    return row["size"]


def history(scale):
    size = round(SIZE * scale)
    with daemon_with_history(size) as (daemon, sink, growth), daemon_for(sink) as empty:
        search = max(seconds_taken(find, daemon, f"user{n}@example.org") for n in (1, size // 2, size))
        flows = [Flow(SmtpSource(), each.port, sink, 2 * scale).warm_up() for each in (daemon, empty)]
        shares = ratios(*alternate(flows, 7), 100)
    report.table(
        [f"{size:,} rows of history", "Measured", "Target"],
        [
            ["`history --to ADDRESS`, slowest of 3, s", number(search), "under 1"],
            ["New mail, % of the rate with none", spread(shares), "95 or more"],
            ["Bytes a row", number(growth / size), ""],
        ],
    )


def find(daemon, address):
    if address not in daemon.run("history", "--to", address, "--json").stdout:
        raise RuntimeError(f"`history` did not find {address}")


def idle_writes(scale):
    """A mail has just been sent, so the time includes the overwriting of its content."""
    size, seconds = round(SIZE * scale), IDLE_SECONDS * scale
    with daemon_with_history(size) as (daemon, _, _):
        pid = daemon.process.pid
        written, cpu = usage.bytes_written(pid), usage.cpu_seconds(pid)
        time.sleep(seconds)
        report.table(
            [f"Idle for {seconds:g} s, with {size:,} rows of history", "Measured"],
            [
                ["Bytes written", f"{usage.bytes_written(pid) - written:,}"],
                ["Bytes in the file", f"{file_size(daemon):,}"],
                ["CPU, % of a core", number(100 * (usage.cpu_seconds(pid) - cpu) / seconds)],
            ],
        )
