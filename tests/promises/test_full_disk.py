"""The queue on a small tmpfs, in a mount namespace that only the daemon and its commands enter."""

import errno
import shutil
import smtplib
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness.daemon import patched
from harness.process import wait_for
from harness.programs import need
from harness.relay import STALL

MEGABYTES = 16
UNHEALTHY_AFTER = 4
BODY = ("x" * 900 + "\n") * 200
EMPTY_THE_WAL = """
import apsw, sys
connection = apsw.Connection(sys.argv[1])
connection.set_busy_timeout(1000)
sys.exit(connection.execute("pragma wal_checkpoint(truncate)").fetchall()[0][0])
"""


class SmallDisk:
    def __init__(self, holder, folder):
        self.enter = ["nsenter", "--target", str(holder.pid), "--user", "--mount", "--preserve-credentials"]
        self._seen_from_outside = Path(f"/proc/{holder.pid}/root{folder}")
        self._filler = self._seen_from_outside / "filler"
        self._database = folder / "queue.db"
        self.reserve = self._seen_from_outside / "queue.db-reserve"

    def free_bytes(self):
        return shutil.disk_usage(self._seen_from_outside).free

    def fill(self):
        with self._filler.open("ab", buffering=0) as filler, pytest.raises(OSError) as error:
            while True:
                filler.write(bytes(1 << 16))
        assert error.value.errno == errno.ENOSPC

    def fill_after_emptying_the_wal(self):
        """Old space in the WAL would serve the daemon's writes, however full the disk."""
        command = [*self.enter, sys.executable, "-c", EMPTY_THE_WAL, self._database]
        wait_for(lambda: subprocess.run(command).returncode == 0)
        self.fill()

    def take_the_reserve(self):
        self.reserve.unlink()
        self.fill()

    def clear(self):
        self._filler.unlink()


@pytest.fixture
def disk(tmp_path, cleanup):
    need("unshare", "nsenter", "mount")
    folder = tmp_path / "disk"
    folder.mkdir()
    script = f'mount -t tmpfs -o size={MEGABYTES}m tmpfs "$0" && echo mounted && exec cat'
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    holder = cleanup.enter_context(subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, folder], **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"needs a mount namespace: {holder.stderr.read().decode()}")
    return SmallDisk(holder, folder)


@pytest.fixture
def daemon(disk, make_daemon, relay, tmp_path):
    daemon = make_daemon(relay, {"queue": {"path": tmp_path / "disk/queue.db"}}, start=False)
    daemon.program = [*disk.enter, *patched(f"mailqueued.UNHEALTHY_AFTER = {UNHEALTHY_AFTER}")]
    daemon.start().wait_for(disk.reserve.exists)
    return daemon


def offer(daemon, recipient):
    """The code with which the daemon answers a mail."""
    try:
        daemon.send(to=recipient, body=BODY)
    except smtplib.SMTPResponseException as refusal:
        return refusal.smtp_code
    return 250


def assert_each_is_sent_once(daemon, relay, recipients):
    daemon.wait_for(lambda: offer(daemon, "afterwards@example.org") == 250, timeout=60)
    daemon.wait_for_event("sent", count=len(recipients) + 1)
    assert daemon.stop() == 0
    assert sorted(relay.recipients) == sorted([*recipients, "afterwards@example.org"])
    assert daemon.run("list", "--json").stdout == ""
    assert not daemon.events("deferred")


def test_a_growing_queue_draws_452_early_and_still_drains(disk, daemon, relay):
    daemon.run("pause")
    accepted = []
    while (code := offer(daemon, recipient := f"user{len(accepted)}@example.org")) == 250:
        accepted.append(recipient)
    assert code == 452
    assert len(accepted) > 10
    assert disk.free_bytes() > MEGABYTES * 2**20 / 5
    assert daemon.metric("rejected_total", reason="disk") == 1
    daemon.run("resume")
    assert_each_is_sent_once(daemon, relay, accepted)


@pytest.mark.parametrize("stage", ["data", "dot"])
def test_mail_in_flight_survives_a_disk_that_something_else_keeps_full(disk, daemon, relay, stage):
    stall = relay.fault(stage, STALL)
    recipients = [f"user{n}@example.org" for n in range(15)]
    assert {offer(daemon, recipient) for recipient in recipients} == {250}
    daemon.wait_for(lambda: stall.hits == 10)
    disk.fill_after_emptying_the_wal()
    disk.take_the_reserve()
    stall.clear()
    assert "full" in daemon.wait_for_event("store_waiting")["error"]
    assert len(relay.mails) == (10 if stage == "dot" else 0)
    assert offer(daemon, "refused@example.org") == 452
    assert daemon.get("/healthz")[0] == daemon.get("/metrics")[0] == 200
    disk.clear()
    assert_each_is_sent_once(daemon, relay, recipients)


def restart_on_a_full_disk(disk, daemon):
    daemon.stop()
    daemon.run("resume")
    disk.fill()
    daemon.start()


def test_a_daemon_started_on_a_full_disk_sends_its_backlog(disk, daemon, relay):
    daemon.run("pause")
    recipients = [f"user{n}@example.org" for n in range(15)]
    assert {offer(daemon, recipient) for recipient in recipients} == {250}
    restart_on_a_full_disk(disk, daemon)
    daemon.wait_for_event("sent", count=len(recipients))
    disk.clear()
    assert_each_is_sent_once(daemon, relay, recipients)


def test_a_backlog_drains_from_a_full_disk_even_if_the_file_must_grow_first(disk, daemon, relay):
    """If the WAL took all of the reserve's room, no checkpoint could add a page to the file, and so empty the WAL."""
    relay.fault("rcpt", "450 4.2.2 " + "Mailbox full. " * 30, when=lambda session: session.recipient.startswith("full"))
    daemon.run("pause")
    daemon.send(to=[f"full{n}@example.org" for n in range(100)])
    assert {offer(daemon, f"user{n}@example.org") for n in range(15)} == {250}
    restart_on_a_full_disk(disk, daemon)
    daemon.wait_for_event("sent", count=15)


def test_many_small_mails_drain_from_a_full_disk(disk, daemon, relay):
    daemon.run("pause")
    for number in range(10):
        daemon.send(to=[f"user{number}.{n}@example.org" for n in range(100)])
    for _ in range(300):
        daemon.send()
    restart_on_a_full_disk(disk, daemon)
    daemon.wait_for_event("sent", count=1300)


def test_a_mail_that_is_larger_than_the_reserve_does_not_stop_the_backlog_on_a_full_disk(disk, daemon, relay):
    daemon.run("pause")
    daemon.send(body=BODY * 10)
    assert {offer(daemon, f"user{n}@example.org") for n in range(15)} == {250}
    restart_on_a_full_disk(disk, daemon)
    daemon.wait_for_event("sent", count=16)


@pytest.fixture
def stranded(disk, daemon, relay):
    """A mail is deferred by an outage, and then the disk fills while the daemon has nothing to write."""
    daemon.wait_for_event("relay_up")
    relay.stop()
    daemon.wait_for_event("deferred", id=daemon.send())
    disk.fill_after_emptying_the_wal()


@pytest.mark.usefixtures("stranded")
def test_the_reserve_revives_deferred_mail_on_a_disk_that_filled_while_idle(disk, daemon, relay):
    assert disk.reserve.exists()
    relay.start()
    daemon.wait_for_event("sent")
    assert not disk.reserve.exists()
    assert len(relay.mails) == 1


@pytest.mark.usefixtures("stranded")
def test_a_cycle_that_has_no_room_to_write_does_not_count_as_stalled(disk, daemon, relay):
    disk.take_the_reserve()
    relay.start()
    daemon.wait_for(lambda: daemon.metric("relay_up", relay=f"127.0.0.1:{relay.port}"))
    time.sleep(UNHEALTHY_AFTER + 1)
    assert daemon.get("/healthz")[0] == 200
    assert relay.mails == []
    disk.clear()
    daemon.wait_for_event("sent")
