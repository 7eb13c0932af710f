"""Memory, descriptors and file size over 500,000 mails."""

from pathlib import Path

from . import report, usage
from .clients import SmtpSource
from .flow import Flow
from .report import number
from .sinks import SmtpSink
from .subject import daemon_for

MAILS = 500_000
SAMPLES = 10
# The guard's entries must expire during the soak, or their growth would hide any other.
DUPLICATE_WINDOW = "10s"


def soak(scale):
    count = round(MAILS * scale / SAMPLES)
    lines = []
    with SmtpSink() as sink, daemon_for(sink, queue={"duplicate_window": DUPLICATE_WINDOW}) as daemon:
        flow = Flow(SmtpSource(), daemon.port, sink)
        pid = daemon.process.pid
        for sample in range(1, SAMPLES + 1):
            rate = count / flow.time(count)
            sink.verify()
            sizes = [Path(f"{daemon.database}{suffix}").stat().st_size / 1e6 for suffix in ("", "-wal")]
            sent, descriptors = f"{sample * count:,}", str(usage.descriptors(pid))
            lines.append([sent, number(rate), number(usage.resident_mb(pid)), descriptors, *map(number, sizes)])
            report.progress("  " + "  ".join(lines[-1]))
    print(f"Soak, with a duplicate window of {DUPLICATE_WINDOW}:\n")
    report.table(["Mails", "Mails/s", "Memory, MB", "Descriptors", "Database, MB", "WAL, MB"], lines)
