"""install.sh --sql-user: the daemon and an app share the database as two Unix users."""

import re
import subprocess

import pytest
from harness.daemon import ROOT
from harness.programs import need
from shipped import run

(DOCUMENTED_INSERT,) = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)


@pytest.fixture
def service(request, host, make_daemon, make_relay):
    """The daemon and its relay, after an install with --sql-user, or with the options that the test gives."""
    need("sqlite3")
    host.install(*getattr(request, "param", ["--sql-user", "app"]))
    daemon, relay = host.service(make_daemon, make_relay)
    daemon.env["MAILQUEUED_INGRESS_LISTEN"] = "127.0.0.1:0"
    return daemon, relay


def insert_as(host, user):
    return run(*host.as_user(user), "sqlite3", "-bail", host.database, input=DOCUMENTED_INSERT, check=False)


def owner_of_log(host):
    return host.database.with_name("queue.db-wal").stat().st_uid


def test_the_documented_insert_waits_for_locks_and_makes_no_checkpoints():
    assert re.search(
        r"pragma busy_timeout = \d+;\npragma wal_autocheckpoint = 0;\n"
        r"pragma synchronous = full;\npragma secure_delete = on;\ninsert",
        DOCUMENTED_INSERT,
    )


def test_the_daemon_opens_the_database_first(host, service):
    daemon, relay = service
    daemon.start()
    assert owner_of_log(host) == host.uid("mailqueued")

    assert insert_as(host, "app").stderr == ""
    daemon.wait_for_event("sent")
    assert relay.recipients == ["user@example.org"]

    assert insert_as(host, "stranger").returncode != 0
    assert not host.can_read("stranger", host.database)
    assert not host.can_read("app", host.password)
    assert not host.can_read("app", host.private)


@pytest.mark.parametrize("service", [[]], ids=["granted later"], indirect=True)
def test_the_app_opens_the_database_first(host, service, cleanup):
    daemon, relay = service
    daemon.start().stop()
    assert insert_as(host, "app").returncode != 0
    host.install("--sql-user", "app")

    command = [*host.as_user("app"), "sqlite3", "-bail", host.database]
    app = cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def insert():
        print(DOCUMENTED_INSERT, "select 'inserted';", file=app.stdin, flush=True)
        assert "inserted\n" in iter(app.stdout.readline, "")

    insert()
    assert owner_of_log(host) == host.uid("app")
    daemon.start().wait_for_event("sent")
    insert()
    daemon.wait_for_event("sent", count=2)
    assert relay.recipients == ["user@example.org"] * 2


def test_roots_commands_leave_nothing_that_locks_the_others_out(host, service):
    daemon, relay = service
    daemon.run("status", check=False)
    daemon.start().stop()
    daemon.run("status", check=False)
    daemon.run("retry", "--all")

    assert insert_as(host, "app").stderr == ""
    daemon.start().wait_for_event("sent")
    assert relay.recipients == ["user@example.org"]
