"""`backup` makes a consistent copy under load, and `restore` puts one back without sending anything twice."""

import contextlib
import shutil
import stat

import apsw
import pytest
from harness.relay import STALL
from traffic import Traffic, audit, wait_until_settled


def query(file, statement):
    with contextlib.closing(apsw.Connection(str(file))) as connection:
        return connection.execute(statement).fetchall()


def states(daemon):
    """Each row's state, by the local part of its recipient."""
    return {address.partition("@")[0]: state for address, state in daemon.states().items()}


def send(daemon, name):
    return daemon.send(to=f"{name}@example.org", body=f"For {name}.")


def assert_sends_only(daemon, relay, *names):
    """Start and resume the daemon, and see who gets mail."""
    before = len(relay.recipients)
    daemon.start().run("resume")
    daemon.wait_for_event("sent", id=send(daemon, "last"), this_run=True)
    wait_until_settled(daemon)
    assert sorted(relay.recipients[before:]) == sorted(f"{name}@example.org" for name in (*names, "last"))


def lose(daemon):
    shutil.rmtree(daemon.database.parent)


def damage(daemon):
    daemon.database.write_bytes(b"Not a database any more. " * 400)
    daemon.database.with_name("queue.db-wal").unlink(missing_ok=True)


def truncate(daemon):
    daemon.sql("pragma wal_checkpoint(truncate)")
    daemon.database.write_bytes(daemon.database.read_bytes()[:8192])


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup.db"


@pytest.fixture
def moved_on(daemon, relay, backup):
    """A killed daemon. Each recipient's name says what became of it after `backup` was made."""
    daemon.wait_for_event("sent", id=send(daemon, "earlier"))
    daemon.run("pause")
    ids = {name: send(daemon, name) for name in ("sent", "deleted", "newly-held", "deferred", "always-held", "freed")}
    daemon.run("hold", ids["always-held"], ids["freed"])
    daemon.run("backup", backup)
    daemon.run("delete", ids["deleted"])
    daemon.run("hold", ids["newly-held"])
    daemon.run("release", ids["freed"])
    relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "deferred@example.org", times=1)
    daemon.run("resume")
    daemon.wait_for_event("sent", count=3)
    daemon.wait_for_event("deferred")
    daemon.run("pause")
    daemon.last_id = send(daemon, "newer")
    daemon.kill()
    return daemon


def test_backups_under_load_are_whole_and_disturb_no_mail(daemon, relay, tmp_path):
    with Traffic(daemon.port) as traffic:
        for number in range(3):
            daemon.wait_for(lambda number=number: len(traffic.acknowledged) > 100 * (number + 1))
            acknowledged, file = set(traffic.acknowledged), tmp_path / f"backup{number}.db"
            daemon.run("backup", file)
            assert [path.name for path in tmp_path.glob(f"*{file.name}*")] == [file.name]
            assert stat.S_IMODE(file.stat().st_mode) == 0o600
            assert query(file, "pragma integrity_check") == [("ok",)]
            found = query(file, "select to_address from email_queue union all select to_address from email_history")
            assert len(found) == len(set(found))
            assert acknowledged <= {address for (address,) in found}
    wait_until_settled(daemon)
    assert traffic.refusals == []
    audit(daemon, relay, traffic.acknowledged)


def test_a_backup_works_while_another_program_holds_the_write_lock(daemon, backup, cleanup):
    daemon.insert(state="held")
    connection = daemon.connect()
    cleanup.callback(connection.close)
    connection.execute("begin immediate; delete from email_queue")
    daemon.run("backup", backup, timeout=20)
    assert query(backup, "select state from email_queue") == [("held",)]


def test_a_backup_that_cannot_be_written_is_one_line_and_harms_nothing(daemon, tmp_path):
    (tmp_path / "link.db").symlink_to(daemon.database)
    wal = f"{daemon.database}-wal"
    for target in (tmp_path / "missing/backup.db", tmp_path, daemon.database, tmp_path / "link.db", wal):
        done = daemon.run("backup", target, check=False)
        assert done.returncode != 0, target
        assert len(done.stderr.splitlines()) == 1
    daemon.wait_for_event("sent", id=daemon.send())


def test_a_restore_is_refused_while_a_daemon_runs(daemon, backup):
    daemon.run("backup", backup)
    daemon.insert(state="held")
    files = sorted(daemon.database.parent.glob("*.db*"))
    done = daemon.run("restore", backup, check=False)
    assert done.returncode != 0
    assert "stop" in done.stderr
    assert set(daemon.database.parent.glob("*.db*")) - set(files) <= {daemon.database.with_name("queue.db-reserve")}
    assert states(daemon) == {"user": "held"}


def test_the_queue_that_is_replaced_wins_where_it_can_be_read(moved_on, relay, backup):
    before, unchanged = moved_on.rows(), backup.read_bytes()
    moved_on.run("restore", backup)
    assert moved_on.rows() == before
    assert backup.read_bytes() == unchanged
    history = moved_on.sql("select to_address, outcome from email_history order by id")
    assert [row["outcome"] for row in history] == ["sent", "sent", "deleted", "sent"]
    assert_sends_only(moved_on, relay, "newer")
    assert b"For newer." in next(mail.data for mail in relay.mails if mail.recipients == ["newer@example.org"])


def test_the_file_that_is_replaced_is_kept_whole_and_named(moved_on, backup):
    kept = set()
    for _ in range(2):
        said = moved_on.run("restore", backup).stdout
        (file,) = [
            path
            for path in moved_on.database.parent.iterdir()
            if str(path) in said.split() and path != moved_on.database
        ]
        kept.add(file)
    assert len(kept) == 2
    for file in kept:
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert query(file, "select count(*) from email_queue where to_address = 'newer@example.org'") == [(1,)]


@pytest.mark.parametrize("disaster", [lose, damage, truncate])
def test_with_nothing_to_compare_rows_become_uncertain_unless_they_were_held(moved_on, relay, backup, disaster):
    disaster(moved_on)
    assert "uncertain" in moved_on.run("restore", backup).stdout
    doubtful = dict.fromkeys(["sent", "deleted", "newly-held", "deferred"], "uncertain")
    assert states(moved_on) == doubtful | {"always-held": "held", "freed": "held"}
    assert all("backup" in row["error"] for row in moved_on.rows(state="uncertain"))
    assert stat.S_IMODE(moved_on.database.stat().st_mode) == 0o600
    assert moved_on.sql("select to_address from email_history") == [{"to_address": "earlier@example.org"}]
    moved_on.configure(queue={"on_uncertain": "resend"})
    moved_on.run("release", moved_on.rows(to_address="deferred@example.org")[0]["id"])
    assert_sends_only(moved_on, relay, "deferred")
    assert b"For deferred." in next(mail.data for mail in relay.mails if mail.recipients == ["deferred@example.org"])


def test_a_damaged_file_is_kept_too(moved_on, backup):
    damage(moved_on)
    damaged = moved_on.database.read_bytes()
    moved_on.run("restore", backup)
    assert damaged in [path.read_bytes() for path in moved_on.database.parent.iterdir()]


def test_rows_that_left_no_history_become_uncertain(moved_on, relay, backup):
    moved_on.sql("delete from email_history")
    before = states(moved_on)
    moved_on.run("restore", backup)
    assert states(moved_on) == before | {"sent": "uncertain", "deleted": "uncertain", "freed": "held"}
    assert_sends_only(moved_on, relay, "newer")


def test_a_database_begun_after_the_loss_keeps_its_mail_and_hides_none_of_the_backups(moved_on, relay, backup):
    """Its ids are those of other mail."""
    lose(moved_on)
    moved_on.start()
    for name in ("fresh1", "fresh2"):
        moved_on.wait_for_event("sent", id=send(moved_on, name), this_run=True)
    moved_on.run("pause")
    send(moved_on, "fresh3")
    moved_on.stop()
    moved_on.run("restore", backup)
    doubtful = dict.fromkeys(["sent", "deleted", "newly-held", "deferred"], "uncertain")
    assert states(moved_on) == doubtful | {"always-held": "held", "freed": "held", "fresh3": "queued"}
    sent = moved_on.sql("select to_address from email_history")
    assert sorted(row["to_address"].partition("@")[0] for row in sent) == ["earlier", "fresh1", "fresh2"]
    moved_on.run("release", "--state", "uncertain", "--to", "deferred@example.org")
    assert_sends_only(moved_on, relay, "fresh3", "deferred")
    for mail in relay.mails:
        assert f"For {mail.recipients[0].partition('@')[0]}.".encode() in mail.data


@pytest.mark.parametrize("disaster", [None, lose])
def test_ids_are_not_used_again(moved_on, backup, disaster):
    moved_on.run("delete", moved_on.last_id)
    if disaster:
        disaster(moved_on)
    moved_on.run("restore", backup)
    assert (first := moved_on.insert()) > moved_on.last_id
    if disaster:
        disaster(moved_on)
    moved_on.run("restore", backup)
    assert moved_on.insert() > first


@pytest.mark.parametrize("disaster", [None, lose])
def test_mail_that_was_at_its_dot_during_the_backup_is_not_sent_again(daemon, relay, backup, disaster):
    stall = relay.fault("dot", STALL, take=True, times=1)
    send(daemon, "fenced")
    daemon.wait_for(lambda: stall.hits)
    daemon.run("backup", backup)
    daemon.kill()
    if disaster:
        disaster(daemon)
    daemon.run("restore", backup)
    assert_sends_only(daemon, relay)
    assert states(daemon) == {"fenced": "uncertain"}


def test_large_and_not_yet_prepared_mail_comes_back_whole(daemon, relay, backup):
    text = "A line of a long mail.\n" * 30_000
    daemon.run("pause")
    daemon.send(to="smtp@example.org", body=text)
    daemon.stop()
    daemon.insert(to_address="sql@example.org", message=text)
    daemon.run("backup", backup)
    daemon.sql("delete from email_queue; delete from email_history")
    daemon.run("restore", backup)
    daemon.run("release", "--state", "uncertain")
    assert_sends_only(daemon, relay, "smtp", "sql")
    assert sorted(mail.data.count(b"A line of a long mail.") for mail in relay.mails) == [0, 30_000, 30_000]


def test_a_file_that_is_no_backup_replaces_nothing(moved_on, backup, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("Not a database. " * 100)
    (tmp_path / "short").write_bytes(backup.read_bytes()[:8192])
    query(tmp_path / "foreign", "create table invoice (total)")
    query(backup, "pragma user_version = 1000")
    before, files = moved_on.rows(), set(moved_on.database.parent.iterdir())
    for file in (*(tmp_path / name for name in ("missing", "empty", "text", "short", "foreign")), backup):
        done = moved_on.run("restore", file, check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode != 0
        assert str(file) in line
        assert moved_on.rows() == before
        assert set(moved_on.database.parent.iterdir()) <= files


def test_a_restore_under_load_loses_nothing_and_repeats_nothing(make_daemon, relay, backup):
    daemon = make_daemon(relay, fixed_ports=True)
    with Traffic(daemon.port) as traffic:
        daemon.wait_for(lambda: len(relay.mails) > 50)
        daemon.run("backup", backup)
        daemon.kill()
        daemon.run("restore", backup)
        delivered = len(relay.mails)
        daemon.start().wait_for(lambda: len(relay.mails) > delivered + 50)
    wait_until_settled(daemon)
    audit(daemon, relay, traffic.acknowledged)
    sent = {row["to_address"] for row in daemon.sql("select * from email_history where outcome = 'sent'")}
    assert sent <= set(relay.recipients) <= sent | {row["to_address"] for row in daemon.rows(state="uncertain")}


def test_releasing_a_restored_failure_that_was_owed_no_report_withdraws_no_other_mail(make_daemon, relay, backup):
    """Its mark for "no report" must not be moved, with its ids, onto a mail of the new database."""
    daemon = make_daemon(relay, {"queue": {"bounce_to": "ops@example.net"}})
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    row_id = daemon.send(sender="", to="failed@example.org")
    daemon.wait_for_row(id=row_id, state="failed", report_due=None)
    daemon.run("backup", backup)
    daemon.stop()
    lose(daemon)
    daemon.start().run("pause")
    send(daemon, "other")
    daemon.stop()
    daemon.run("restore", backup)
    daemon.run("release", "--state", "uncertain")
    assert states(daemon) == {"other": "queued", "failed": "queued"}
    assert_sends_only(daemon, relay, "other", "failed")


def test_a_copy_of_the_files_is_restored_with_the_commits_in_its_wal(daemon, relay, backup):
    daemon.run("pause")
    send(daemon, "older")
    daemon.stop()
    daemon.start()
    send(daemon, "newer")
    daemon.kill()
    for suffix in ("", "-wal"):
        shutil.copyfile(f"{daemon.database}{suffix}", f"{backup}{suffix}")
    assert b"For newer." not in backup.read_bytes()
    lose(daemon)
    daemon.run("restore", backup)
    assert states(daemon) == {"older": "uncertain", "newer": "uncertain"}
    daemon.run("release", "--state", "uncertain")
    assert_sends_only(daemon, relay, "older", "newer")


def test_a_backup_that_breaks_a_users_constraint_changes_nothing(daemon, relay, backup):
    daemon.run("pause")
    send(daemon, "twice")
    daemon.run("backup", backup)
    daemon.sql("delete from email_queue; delete from email_history")
    daemon.sql("create unique index theirs on email_queue (to_address)")
    send(daemon, "twice")
    send(daemon, "newer")
    daemon.stop()
    before = daemon.rows()
    done = daemon.run("restore", backup, check=False)
    assert daemon.rows() == before
    assert (done.returncode, "constraint" in done.stderr) == (1, True)
    assert list(daemon.database.parent.glob("*-replaced-*")) == []
    assert_sends_only(daemon, relay, "twice", "newer")


def test_a_queue_that_a_newer_version_wrote_is_not_taken_for_a_damaged_one(moved_on, backup):
    query(moved_on.database, "pragma user_version = 1000")
    before = moved_on.rows()
    done = moved_on.run("restore", backup, check=False)
    assert (done.returncode, "newer" in done.stderr) == (1, True)
    assert moved_on.rows() == before
