"""deploy/install.sh, run under a prefix."""

import tomllib
import zipfile

import pytest
from harness.programs import need
from shipped import DEPLOY, run, unit_values

MAILER_LINKS = ["usr/sbin/sendmail", "usr/lib/sendmail", "usr/bin/mailq", "usr/bin/newaliases"]


def test_shellcheck_finds_nothing():
    need("shellcheck")
    assert run("shellcheck", DEPLOY / "install.sh").stdout == ""


def test_a_plain_install_is_complete_and_keeps_its_secrets(host):
    host.install(umask=0o077)

    config = tomllib.loads(host.config.read_text())
    assert config["queue"]["path"] == str(host.database)
    assert config["relay"][0]["password_file"] == str(host.password)
    assert config["queue"]["aliases_file"] == str(host.prefix / "etc/aliases")
    assert "password" not in config["relay"][0]
    assert host.can_read("stranger", host.config)
    assert host.can_read("mailqueued", host.password)
    assert not host.can_read("stranger", host.password)
    assert not host.can_read("stranger", host.database.parent)
    assert (host.private.stat().st_uid, host.private.stat().st_mode & 0o7777) == (host.uid("mailqueued"), 0o700)
    run(*host.as_user("mailqueued"), host.launcher.with_name("python"), "-c", "import bottle, cryptography", cwd="/")
    (byte_code,) = host.prefix.glob("opt/mailqueued/lib/*/site-packages/__pycache__/mailqueued.*.pyc")
    assert host.can_read("stranger", byte_code)
    assert "sendmail" in run(*host.as_user("stranger"), host.program, "--help").stdout
    assert not [link for link in MAILER_LINKS if (host.prefix / link).is_symlink()]

    service, socket = host.units / "mailqueued.service", host.units / "mailqueued.socket"
    assert unit_values(service, "ExecStart") == [f"{host.program.resolve()} serve --config {host.config}"]
    assert unit_values(service, "ReadWritePaths") == [str(host.database.parent), str(host.private)]
    assert str(host.socket) in unit_values(socket, "ListenStream")
    assert config["ingress"]["listen"] == [f"unix:{host.socket}"]


def test_a_second_run_changes_nothing_and_keeps_what_the_operator_wrote(host):
    host.install("--sendmail", "--sql-user", "app")
    assert {(host.prefix / link).resolve() for link in MAILER_LINKS} == {host.launcher}
    host.config.write_text("# mine\n")
    host.password.write_text("secret")
    host.database.write_text("mail")
    before = host.snapshot()

    host.install("--sendmail", "--sql-user", "app")
    assert host.snapshot() == before
    host.install()
    assert host.snapshot() == before


def test_a_second_run_replaces_the_program_even_at_the_same_version(host):
    host.install()
    (module,) = host.prefix.glob("opt/mailqueued/lib/*/site-packages/mailqueued.py")
    module.write_text("raise SystemExit('an older copy')\n")

    host.install()
    assert "sendmail" in run(host.program, "--help").stdout


@pytest.mark.parametrize("cause", ["No matching distribution", "cannot load its libraries"])
def test_an_upgrade_that_fails_leaves_the_old_program_in_place(host, tmp_path, cause):
    host.install("--sendmail")
    before = host.snapshot()
    if "libraries" in cause:
        for wheel in host.wheels.glob("*.whl"):
            with zipfile.ZipFile(wheel) as whole, zipfile.ZipFile(tmp_path / wheel.name, "w") as copy:
                for name in whole.namelist():
                    copy.writestr(name, b"broken" if name.startswith("uvloop/loop.cpython") else whole.read(name))
    host.wheels = tmp_path

    done = host.install(check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert host.snapshot() == before
    assert "usage: sendmail" in run(host.prefix / "usr/sbin/sendmail", "--help").stdout
    assert "sendmail" in run(host.program, "--help").stdout


def test_a_folder_that_the_operator_has_moved_and_linked_stays_so(host):
    host.install("--sendmail")
    link, moved = host.prefix / "opt/mailqueued", host.prefix / "opt/mailqueued.old"
    link.rename(moved)
    link.symlink_to(moved)

    host.install()
    assert (link.readlink(), sorted(link.parent.iterdir())) == (moved, [link, moved])
    assert "usage: sendmail" in run(host.prefix / "usr/sbin/sendmail", "--help").stdout


def test_a_python_that_the_service_could_not_reach_is_refused_before_any_change(host, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho /root/python\n")
    python.chmod(0o755)
    before = host.snapshot()
    assert "/root/python in a home folder" in host.install("--python", python, check=False).stderr
    assert host.snapshot() == before


def test_without_the_option_another_mailers_links_are_left_alone(host):
    theirs = host.prefix / "usr/sbin/sendmail"
    theirs.parent.mkdir(parents=True)
    theirs.symlink_to("exim4")
    host.install()
    assert theirs.readlink().name == "exim4"


@pytest.mark.parametrize("name", MAILER_LINKS)
@pytest.mark.parametrize("kind", ["file", "dangling link"])
def test_another_mailers_file_stops_the_install_before_any_change(host, name, kind):
    theirs = host.prefix / name
    theirs.parent.mkdir(parents=True)
    if kind == "file":
        theirs.write_text("another mailer")
    else:
        theirs.symlink_to("exim4")
    before = host.snapshot()

    done = host.install("--sendmail", check=False)
    assert done.returncode == 1
    assert f"{theirs} belongs to another program" in done.stderr
    assert host.snapshot() == before


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--sql-user", "nobody-here"], "no user nobody-here"),
        (["--sql-user"], "needs a value"),
        (["--sql-user", "--sendmail"], "needs a value"),
        (["--python", "/bin/false"], "3.15 or newer"),
        (["--send-mail"], "see --help"),
    ],
)
def test_a_bad_option_is_explained_before_any_change(host, options, advice):
    before = host.snapshot()
    done = host.install(*options, check=False)
    assert done.returncode == 1
    assert advice in done.stderr
    assert host.snapshot() == before
