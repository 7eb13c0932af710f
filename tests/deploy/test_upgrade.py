"""The installer, run over a host that 0.1.0 was installed on, with the system's Python, and whose queue it wrote."""

import os

import pytest
from harness.daemon import ROOT
from harness.programs import need
from installation import RELAY_LOGIN
from shipped import run

RELEASED = "39a10e4"


@pytest.fixture
def released_host(host, tmp_path):
    need("git", "tar", "/usr/bin/python3")
    if run("/usr/bin/python3", "-c", "import ensurepip", check=False).returncode:
        pytest.skip("needs python3-venv")
    run("git", "-C", ROOT, "archive", "--output", tmp_path / "released.tar", RELEASED)
    (tmp_path / "released").mkdir()
    run("tar", "-xf", tmp_path / "released.tar", "-C", tmp_path / "released")
    host.install("--sendmail", checkout=tmp_path / "released")
    assert "0.1.0" in run(host.program, "--version").stdout
    os.chown(host.socket.parent, host.uid("mailqueued"), -1)  # With no systemd, the daemon makes its own socket.
    return host


def test_old_and_new_mail_reach_postfix_after_an_upgrade(released_host, make_daemon, make_postfix, relay):
    host = released_host
    postfix = make_postfix(relay.port, users=RELAY_LOGIN)
    daemon = host.daemon(make_daemon, postfix.port)
    daemon.env["MAILQUEUED_INGRESS_LISTEN"] = f"unix:{host.socket},127.0.0.1:0"
    daemon.start(cwd="/")
    postfix.stop()
    daemon.send(to="deferred@example.org")
    daemon.wait_for_row(state="deferred")
    daemon.run("pause")
    daemon.send(to=["one@example.org", "two@example.org"], body="Written by 0.1.0.")
    host.sendmail("old-sendmail@example.org")
    daemon.insert(to_address="old-sql@example.org")
    held = daemon.send(to="held@example.org")
    daemon.run("hold", held)
    assert daemon.stop() == 0
    config = host.config.read_text()

    host.install()
    assert "0.1.0" not in run(host.program, "--version").stdout
    assert host.config.read_text() == config
    assert host.can_read("mailqueued", host.private)
    for link in "usr/sbin/sendmail", "usr/lib/sendmail", "usr/bin/mailq":
        assert (host.prefix / link).resolve() == host.launcher

    postfix.start()
    daemon.start(cwd="/")
    daemon.run("resume")
    daemon.send(to="new-smtp@example.org")
    host.sendmail("new-sendmail@example.org")
    daemon.insert(to_address="new-sql@example.org")

    names = ["deferred", "new-sendmail", "new-smtp", "new-sql", "old-sendmail", "old-sql", "one", "two"]
    daemon.wait_for(lambda: len(relay.recipients) >= len(names) and len(daemon.rows()) == 1)
    assert sorted(relay.recipients) == [f"{name}@example.org" for name in names]
    assert all(b"with ESMTPA" in mail.data for mail in relay.mails)  # RFC 3848: Postfix saw a login
    assert any(b"Written by 0.1.0." in mail.data for mail in relay.mails)
    assert [(row["id"], row["state"]) for row in daemon.rows()] == [(held, "held")]
    assert "one@example.org" in daemon.run("history").stdout
    assert daemon.stop() == 0
