"""keep_history and keep_sent bound what stays, and the history gives way when the disk is short."""

import os
import smtplib
import subprocess
import sys
import time

import pytest
from harness.daemon import patched
from harness.programs import need
from views import deliver, ids, objects

QUICK_TIDYING = "mailqueued.TIDY_AFTER = 0.3"
SECRET = "the-reset-code-is-4711"
REPEATED = b"Message-ID: <once@example.com>\r\nDate: 1 Mar 2020 09:00 +0000\r\nSubject: Once\r\n\r\nHello.\r\n"
RUN_SQL = "import apsw, sys; apsw.Connection(sys.argv[1]).execute(sys.argv[2])"


def old_history(count, age):
    return (
        f"with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < {count})"
        " insert into email_history (id, time, outcome, to_address, subject)"
        f" select 1000000 + n, datetime('now', '-{age}', n || ' seconds'), 'sent', n || '@example.org',"
        " hex(randomblob(100)) from numbers"
    )


def is_on_disk(daemon, text):
    """grep reads the files, as closing one in this process would drop the locks of its SQLite connections."""
    return subprocess.run(["grep", "-rqF", text, daemon.database.parent]).returncode == 0


@pytest.mark.parametrize(("keep", "young", "old"), [(None, "29 days", "31 days"), ("2h", "110 minutes", "130 minutes")])
def test_rows_older_than_keep_history_go(make_daemon, relay, keep, young, old):
    daemon = make_daemon(relay, {"queue": {"keep_history": keep, "poll_interval": "100ms"}})
    kept, gone = deliver(daemon), deliver(daemon)
    for row_id, age in {kept: young, gone: old}.items():
        daemon.sql("update email_history set time = datetime('now', ?) where id = ?", f"-{age}", row_id)
    daemon.wait_for(lambda: ids(daemon, "history") == [kept])


def test_keep_history_0_clears_the_history_and_adds_none_and_says_so(daemon):
    deliver(daemon)
    daemon.configure(queue={"keep_history": 0})
    daemon.restart().wait_for(lambda: not daemon.sql("select 1 from email_history"))
    deliver(daemon)
    daemon.stop()
    daemon.insert()
    daemon.sql("delete from email_queue")
    assert daemon.sql("select * from email_history") == []
    assert "keep_history" in daemon.run("history").stdout


def test_the_duplicate_guard_and_repeat_limit_need_no_history(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_history": 0, "repeat_limit": "2/h"}})
    deliver(daemon, REPEATED)
    deliver(daemon, subject="Alarm", body="First")
    deliver(daemon, subject="Alarm", body="Second")
    daemon.restart()
    daemon.send(REPEATED)
    daemon.wait_for_row(id=daemon.send(subject="Alarm", body="Third"), state="held")
    deliver(daemon, subject="Last")
    assert [mail.message["Subject"] for mail in relay.mails] == ["Once", "Alarm", "Alarm", "Last"]


def test_a_daily_rate_needs_no_history(make_daemon, relay):
    daemon = make_daemon(relay.settings(rate="2/d"), {"queue": {"keep_history": 0}})
    deliver(daemon)
    deliver(daemon)
    daemon.restart().send()
    time.sleep(1)
    assert len(relay.mails) == 2


def test_content_leaves_the_file_and_the_subject_stays(make_daemon, relay):
    daemon = make_daemon(relay, program=patched(QUICK_TIDYING))
    daemon.run("pause")
    daemon.send(subject="Your code", body=SECRET)
    daemon.insert(subject="Your code", message=SECRET)
    assert is_on_disk(daemon, SECRET)
    daemon.run("resume")
    daemon.wait_for(lambda: not is_on_disk(daemon, SECRET))
    assert [row["subject"] for row in objects(daemon, "history")] == ["Your code"] * 2


def test_with_keep_history_0_the_address_and_subject_leave_the_file_too(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_history": 0}}, program=patched(QUICK_TIDYING))
    deliver(daemon, to=f"{SECRET}@example.org", subject=SECRET)
    daemon.wait_for(lambda: not is_on_disk(daemon, SECRET))


def test_keep_sent_keeps_the_content_until_its_time_is_up(make_daemon, relay):
    config = {"queue": {"keep_sent": "1h", "poll_interval": "100ms"}}
    daemon = make_daemon(relay, config, program=patched(QUICK_TIDYING))
    row_id = deliver(daemon, body=SECRET)
    assert daemon.restart().run("show", row_id, "--raw", input=b"").stdout == relay.mails[0].data
    daemon.configure(queue={"keep_sent": "1s"})
    daemon.restart().wait_for(lambda: not is_on_disk(daemon, SECRET))
    assert ids(daemon, "history") == [row_id]


def test_keep_sent_does_not_keep_deleted_mail(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_sent": "1h"}}, program=patched(QUICK_TIDYING))
    daemon.run("pause")
    daemon.run("delete", daemon.send(body=SECRET))
    daemon.wait_for(lambda: not is_on_disk(daemon, SECRET))


def test_keep_sent_cannot_outlast_the_history(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_sent": "2d", "keep_history": "1d"}}, start=False)
    done = daemon.run("serve", check=False)
    assert done.returncode == 78
    assert "keep_history" in done.stderr


def test_an_idle_daemon_with_a_long_history_stops_writing(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms"}}, program=patched(QUICK_TIDYING))
    daemon.sql(old_history(20_000, "10 days"))

    def stays_unwritten():
        files = [daemon.database, f"{daemon.database}-wal"]
        before = [os.stat(file).st_mtime_ns for file in files]
        time.sleep(3)
        return [os.stat(file).st_mtime_ns for file in files] == before

    daemon.wait_for(stays_unwritten)


@pytest.fixture
def cramped(make_daemon, relay, tmp_path, cleanup):
    """A daemon on a 24 MB tmpfs, in a mount namespace that only it, its commands and `enter` see."""
    need("unshare", "nsenter", "mount")
    folder = tmp_path / "disk"
    folder.mkdir()
    script = 'mount -t tmpfs -o size=24m tmpfs "$0" && echo mounted && exec cat'
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    holder = cleanup.enter_context(subprocess.Popen(["unshare", "-Urm", "sh", "-c", script, folder], **pipes))
    if not holder.stdout.readline():
        pytest.skip(f"needs a mount namespace: {holder.stderr.read().decode()}")
    daemon = make_daemon(relay, {"queue": {"path": folder / "queue.db"}}, start=False)
    daemon.enter = ["nsenter", "--target", str(holder.pid), "--user", "--mount", "--preserve-credentials"]
    daemon.program = [*daemon.enter, *daemon.program]
    return daemon.start()


def fill_the_queue(daemon):
    """Offer mail until a refusal lasts, and return how many were taken. A burst can outrun the making of room."""
    daemon.run("pause")
    taken = refusals = 0
    while refusals < 30:
        try:
            daemon.send(body=("x" * 900 + "\n") * 200)
            taken, refusals = taken + 1, 0
        except smtplib.SMTPResponseException:
            refusals += 1
            time.sleep(0.1)
    return taken


def test_the_history_gives_way_to_new_mail_oldest_first(cramped):
    cramped.stop()
    subprocess.run([*cramped.enter, sys.executable, "-c", RUN_SQL, cramped.database, old_history(30_000, "1 day")])
    assert len(ids(cramped, "history")) == 30_000
    assert fill_the_queue(cramped.start()) > 50  # 9 MB, of 16 that may be used. The history took 8.
    left = ids(cramped, "history")
    assert len(left) < 3000
    assert left == list(range(1_030_000, 1_030_000 - len(left), -1))
    verdict = cramped.run("status", "--check", check=False)
    assert verdict.returncode == 2
    assert "disk" in verdict.stdout


def test_kept_content_gives_way_too(cramped):
    cramped.configure(queue={"keep_sent": "1d"})
    cramped.restart()
    for _ in range(130):  # As much as the whole disk.
        deliver(cramped, body=("x" * 900 + "\n") * 200)
    assert len(ids(cramped, "history")) == 130
