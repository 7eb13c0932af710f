"""Which files the daemon takes as its database, and how it makes one."""

import contextlib
import stat
from pathlib import Path

import apsw
import pytest
from harness.relay import STALL


def write_text_file(daemon):
    daemon.database.write_text("Not a database, and long enough to fill a header.\n" * 20)


def write_foreign_database(daemon):
    with contextlib.closing(apsw.Connection(str(daemon.database))) as connection:
        connection.execute("create table invoice (total); insert into invoice values (12)")


def write_foreign_mail_table(daemon):
    with contextlib.closing(apsw.Connection(str(daemon.database))) as connection:
        connection.execute("create table email_queue (id integer primary key, to_address); pragma user_version = 1")


def write_newer_database(daemon):
    daemon.start().stop()
    daemon.sql("pragma user_version = 1000")


def contents(folder):
    """Less the lock, which `serve` takes before it opens the file, as it may have to migrate it."""
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.endswith("-lock")}


@pytest.mark.parametrize(
    "write", [write_text_file, write_foreign_database, write_foreign_mail_table, write_newer_database]
)
def test_a_file_that_is_not_ours_is_refused_untouched(make_daemon, relay, write):
    daemon = make_daemon(relay, start=False)
    daemon.database.parent.mkdir()
    write(daemon)
    before = contents(daemon.database.parent)
    for command in (["serve"], ["status"], ["delete", "--all"]):
        done = daemon.run(*command, check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode != 0
        assert str(daemon.database) in line
        assert ("newer" in line) == (write is write_newer_database)
        assert contents(daemon.database.parent) == before


def test_a_second_daemon_is_refused_and_disturbs_nothing(daemon, make_daemon, relay):
    stall = relay.fault("dot", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    link = daemon.folder / "link.db"
    link.symlink_to(daemon.database)
    for path in (daemon.database, link):
        done = make_daemon(relay, {"queue": {"path": path}}, start=False).run("serve", check=False)
        (line,) = done.stderr.splitlines()
        assert done.returncode != 0
        assert str(daemon.database) in line
    assert [row["state"] for row in daemon.rows()] == ["sending"]
    stall.clear()
    daemon.wait_until_empty()
    assert len(relay.mails) == 1


def test_a_new_database_is_private_versioned_and_in_wal_mode(daemon):
    assert stat.S_IMODE(daemon.database.stat().st_mode) == 0o600
    assert stat.S_IMODE(daemon.database.parent.stat().st_mode) == 0o700
    assert daemon.sql("pragma journal_mode") == [{"journal_mode": "wal"}]
    assert daemon.sql("pragma user_version")[0]["user_version"] == 2


def test_the_database_defaults_to_the_xdg_state_folder(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"path": None}})
    assert (daemon.folder / "state/mailqueued/queue.db").stat().st_size


@pytest.mark.parametrize("command", ["status", "list", "show 1", "retry --all", "pause"])
def test_operator_commands_create_no_database(make_daemon, relay, command):
    daemon = make_daemon(relay, start=False)
    done = daemon.run(*command.split(), check=False)
    assert str(daemon.database) in done.stdout + done.stderr
    assert not daemon.database.parent.exists()


def test_an_id_is_never_used_again(daemon):
    ids = []
    for submit in (daemon.send, daemon.insert, daemon.send):
        ids.append(submit())
        daemon.wait_until_empty()
    daemon.restart()
    ids += [daemon.send(), daemon.insert()]
    assert ids == sorted(set(ids))


def test_the_wal_is_used_again_and_does_not_grow_with_the_mail_that_passes(daemon):
    wal, sizes = Path(f"{daemon.database}-wal"), []
    for _ in range(200):  # Each is written twice, as text and as zeros: 80 MB.
        daemon.send(body=("x" * 900 + "\n") * 220)
        sizes.append(wal.stat().st_size)
    assert 0 < max(sizes) < 50 * 10**6
