"""The sides of the comparison, each started for one workload and checked before it is timed."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from harness.slow_disk import SlowDisk

from . import mail, usage
from .clients import Command, Connection, SendmailCaller
from .flow import seconds_taken
from .peer import sendmail_of, tuned_postfix
from .report import progress
from .subject import check_duplicate_guard, daemon_for


@dataclass(frozen=True)
class Side:
    name: str
    entrance: int | Command  # what the workload's client submits to
    disk: SlowDisk | None
    pid: int | None = None

    def usage(self):
        """Running totals, by the name that they have once divided by the number of mails."""
        totals = {}
        if self.pid:
            totals["CPU ms a mail"] = 1000 * usage.cpu_seconds(self.pid)
        if self.disk:
            totals["syncs a mail"] = self.disk.syncs()
        return totals


@contextmanager
def mailqueued(program, workload, sink, sync_ms):
    with (
        disk_with(sync_ms) as disk,
        daemon_for(sink, workload.connections, program=program, env=disk and disk.environment) as daemon,
    ):
        progress(f"  {program.name} has pid {daemon.process.pid}")
        check_duplicate_guard(daemon, sink)
        if disk:
            check_slow_disk(program.name, disk, daemon.port, sink)
        entrance = daemon.linked_sendmail() if isinstance(workload.client, SendmailCaller) else daemon.port
        yield Side(program.name, entrance, disk, daemon.process.pid)


@contextmanager
def postfix(workload, sink, sync_ms):
    with disk_with(sync_ms) as disk, tuned_postfix(sink, workload.connections, disk and disk.environment) as peer:
        if disk:
            check_slow_disk("Postfix", disk, peer.port, sink)
        yield Side("Postfix", sendmail_of(peer) if isinstance(workload.client, SendmailCaller) else peer.port, disk)


def disk_with(sync_ms):
    return nullcontext() if sync_ms is None else SlowDisk(sync_ms)


def check_slow_disk(name, disk, port, sink):
    """Make sure that the figures include the delay: each 250 must wait for a sync that the shim has seen."""
    with Connection(port) as connection:
        for _ in range(3):
            before = disk.syncs()
            elapsed = seconds_taken(connection.send, *mail.well_formed(4096))
            if disk.syncs() == before or 1000 * elapsed < disk.milliseconds:
                raise RuntimeError(f"{name} took a mail in {1000 * elapsed:.1f} ms, without a slow sync")
            sink.receive(1)
