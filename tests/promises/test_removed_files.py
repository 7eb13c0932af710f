"""The database, or a file that belongs to it, is removed or replaced under a running daemon."""

import re
import shutil
import signal
import smtplib
from pathlib import Path

import pytest
from harness.daemon import patched
from harness.relay import STALL
from traffic import Traffic, audit, wait_until_settled


def remove(*suffixes):
    return lambda daemon: [Path(f"{daemon.database}{suffix}").unlink() for suffix in suffixes]


def replace(daemon):
    daemon.sql("vacuum into ?", str(daemon.folder / "copy.db"))
    (daemon.folder / "copy.db").rename(daemon.database)


MISHAPS = {
    "database removed": remove(""),
    "WAL removed": remove("-wal"),
    "shm removed": remove("-shm"),
    "side files removed": remove("-wal", "-shm"),
    "all three removed": remove("", "-wal", "-shm"),
    "database moved": lambda daemon: daemon.database.rename(daemon.folder / "moved.db"),
    "database replaced": replace,
}


def last_words(daemon):
    assert daemon.wait_exit() > 0
    assert "Traceback" not in daemon.log()
    lines = [line for line in daemon.log().splitlines() if str(daemon.database) in line and "removed" in line]
    assert lines, daemon.log_tail()
    return lines[-1]


def follow_the_advice(daemon):
    if advice := re.search("`mailqueued (restore .*?)`", last_words(daemon)):
        daemon.run(*advice[1].split())
    return daemon.start()


@pytest.mark.parametrize("mishap", MISHAPS)
def test_no_mail_is_acknowledged_afterwards_and_the_waiting_mail_is_saved(daemon, relay, mishap):
    daemon.run("pause")
    daemon.send(to="waiting@example.org", body="Saved text.")
    client = daemon.smtp()
    MISHAPS[mishap](daemon)
    with pytest.raises((smtplib.SMTPException, OSError)) as refusal:
        client.sendmail("app@example.com", "late@example.org", "Subject: Late\r\n\r\nLate.\r\n")
    client.close()
    assert getattr(refusal.value, "smtp_code", 421) in range(400, 500)
    follow_the_advice(daemon)
    (row,) = daemon.rows(to_address="waiting@example.org")
    assert not daemon.rows(to_address="late@example.org"), "its client will send it again"
    daemon.run("release", row["id"], check=False)
    daemon.run("resume")
    daemon.wait_for_event("sent", id=row["id"])
    assert [b"Saved text." in mail.data for mail in relay.mails if "waiting@example.org" in mail.recipients] == [True]


@pytest.mark.parametrize("mishap", ["database removed", "WAL removed", "all three removed"])
def test_under_load_nothing_is_lost_or_sent_twice(daemon, relay, mishap):
    with Traffic(daemon.port) as traffic:
        daemon.wait_for(lambda: len(relay.mails) > 50)
        MISHAPS[mishap](daemon)
        daemon.wait_exit()
    wait_until_settled(follow_the_advice(daemon))
    audit(daemon, relay, traffic.acknowledged)


def test_a_restart_that_ignores_the_advice_leaves_the_rescued_mail_alone(daemon):
    daemon.run("pause")
    daemon.send(to="waiting@example.org")
    daemon.database.unlink()
    advice = re.search("`mailqueued (restore .*?)`", last_words(daemon))
    daemon.start().wait_for_event("sent", id=daemon.send(to="new@example.org"))
    daemon.stop()
    daemon.run(*advice[1].split())
    assert list(daemon.states()) == ["waiting@example.org"]


def test_no_dot_follows_a_fence_that_went_into_a_removed_file(daemon, relay):
    stall = relay.fault("data", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    Path(f"{daemon.database}-wal").unlink()
    stall.clear()
    last_words(daemon)
    assert relay.mails == []
    wait_until_settled(daemon.start())
    audit(daemon, relay, ["user@example.org"])


def test_an_idle_daemon_whose_folder_is_removed_stops_and_starts_afresh(daemon):
    daemon.wait_for_event("relay_up")
    shutil.rmtree(daemon.database.parent)
    assert "restore" not in last_words(daemon)
    daemon.start().wait_for_event("sent", id=daemon.send())


def test_a_removed_lock_file_does_not_let_a_second_daemon_send_mail_twice(daemon, make_daemon, relay):
    stall = relay.fault("data", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    Path(f"{daemon.database}-lock").unlink()
    second = make_daemon(relay, {"queue": {"path": daemon.database}}, start=False).start(wait=False)
    last_words(daemon)
    second.wait_for(lambda: stall.hits > 1)
    stall.clear()
    second.wait_until_empty()
    assert relay.recipients == ["user@example.org"]
    audit(second, relay, ["user@example.org"])


# Stops dead with the record of its first job still to be written, as a stalled machine might.
FREEZING = patched("""
    import os, signal
    finish = mailqueued.Dispatcher.finish

    def finish_and_freeze(*arguments):
        mailqueued.Dispatcher.finish = finish
        finish(*arguments)
        os.write(1, b"freezing\\n")
        os.kill(os.getpid(), signal.SIGSTOP)

    mailqueued.Dispatcher.finish = finish_and_freeze
""")


def test_a_daemon_that_has_lost_its_lock_does_not_requeue_what_its_successor_sends(make_daemon, relay):
    relay.fault("data", "451 4.3.0 Later", times=1)
    reply = relay.fault("dot", STALL, take=True, times=1)
    first = make_daemon(relay, program=FREEZING)
    first.insert()
    first.wait_for(lambda: "freezing" in first.log())
    Path(f"{first.database}-lock").unlink()
    second = make_daemon(relay, {"queue": {"path": first.database}})
    second.wait_for(lambda: reply.hits)
    first.send_signal(signal.SIGCONT)
    last_words(first)
    reply.clear()
    wait_until_settled(second)
    assert second.rows() == []
    assert relay.recipients == ["user@example.org"]
