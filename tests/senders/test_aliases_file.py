"""queue.aliases_file: aliases(5) as Debian ships it, and as people edit it."""

import os

import pytest
from harness.daemon import Daemon, patched
from harness.relay import Relay
from senders.ways import delivered, failure

A, B = "a@example.org", "b@example.org"
DEBIAN = """\
# /etc/aliases
mailer-daemon: postmaster
postmaster: root
nobody: root
hostmaster: root
usenet: root
news: root
webmaster: root
www: root
ftp: root
abuse: root
noc: root
security: root
root: jo
"""


class Host:
    """A daemon, its relay and its aliases file."""

    def __init__(self, daemon, relay):
        self.daemon, self.relay = daemon, relay
        self.file = daemon.config["queue"]["aliases_file"]

    def write(self, content):
        self.file.write_bytes(content.encode() if isinstance(content, str) else content)

    def fate(self, name):
        """Who gets a mail for this name, and the errors of its rows that fail."""
        self.relay.mails.clear()
        self.daemon.send(to=name)
        self.daemon.wait_for(lambda: all(row["state"] == "failed" for row in self.daemon.rows()))
        errors = [row["error"] for row in self.daemon.sql("delete from email_queue returning error")]
        return sorted(self.relay.recipients), errors


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One for all the tests, so each of them also shows that the file is read again."""
    folder = tmp_path_factory.mktemp("host")
    config = {"queue": {"aliases_file": folder / "aliases"}, "aliases": {"fixed": "config@example.org"}}
    with Relay() as relay, Daemon(folder, relay, config) as daemon:
        yield Host(daemon, relay)


@pytest.fixture
def make_host(make_daemon, relay, tmp_path):
    def make(content, start=True, **config):
        (tmp_path / "aliases").write_text(content)
        config = {"queue": {"aliases_file": tmp_path / "aliases"}, **config}
        return Host(make_daemon(relay, config, start=start), relay)

    return make


def test_debians_file_works_once_its_last_name_has_an_address(host):
    host.write(f"{DEBIAN}jo: {A}\n")
    assert host.fate("MAILER-DAEMON") == host.fate("root@localhost") == ([A], [])


def test_debians_file_as_shipped_fails_mail_with_the_name_that_needs_an_address(host):
    host.write(DEBIAN)
    recipients, (error,) = host.fate("postmaster")
    assert (recipients, '"jo"' in error) == ([], True)


EDITS = {
    "no space": f"root:{A},{B}\n",
    "tabs": f"root\t:\t{A},\t{B}\t\n",
    "upper case": f"ROOT: {A}, {B}\n",
    "no last line end": f"root: {A}, {B}",
    "CRLF": f"# Aliases\r\n\r\nroot: {A},\r\n  {B}\r\n",
    "CR": f"# Aliases\rroot: {A}, {B}\r",
    "byte-order mark": f"\ufeffroot: {A}, {B}\n",
    "Latin-1 comment": f"# Büro\nroot: {A}, {B}\n".encode("latin-1"),
    "continued": f"root:\n\t{A},\n\t{B}\nother: c@example.org\n",
    "continued with no comma": f"root: {A}\n {B}\n",
    "continued past a comment": f"root: {A},\n#\tc@example.org,\n\n  # away\n\t{B}\n",
    "comment at the end": f"root: {A}, {B}  # was: c@example.org\n",
    "stray commas": f"root: ,{A},, {B},\n",
    "spaces for commas": f"root: {A} {B}\n",
    "spaces between names": f"root: ann bo\nann: {A}\nbo: {B}\n",
    "semicolons": f"root: {A}; {B}\n",
    "quotes": f'"root": "{A}", "{B}"\n',
    "display names": f'root: "Doe, Ann" <{A}>, {B} (Bo, on call)\n',
    "indented": f"other: c@example.org\n  root: {A}, {B}\n",
    "indented with no space": f"other: c@example.org\n  root:{A},{B}\n",
    "a local copy too": f"root: \\root, {A}, {B}\n",
    "/dev/null too": f"root: /dev/null, {A}, {B}\n",
    "a mistake elsewhere": f"no colon here\n: no name\nempty:\nroot: {A}, {B}\n",
}


@pytest.mark.parametrize("name", EDITS)
def test_a_file_as_people_write_it_is_understood(host, name):
    host.write("")
    assert host.fate("root")[0] == []
    host.write(EDITS[name])
    assert host.fate("root") == ([A, B], [])


def test_a_hash_within_an_address_begins_no_comment(host):
    host.write("root: a#1@example.org\n")
    assert host.fate("root") == (["a#1@example.org"], [])


def test_the_config_wins_over_the_file_and_each_can_lead_to_the_other(host):
    host.write(f"fixed: {A}\nroot: fixed\n")
    assert host.fate("root") == (["config@example.org"], [])


def test_a_change_is_seen_whether_the_file_is_edited_replaced_or_removed(host):
    host.write(f"root: {A}\n")
    assert host.fate("root")[0] == [A]
    before = host.file.stat()
    host.write(f"root: {B}\n")
    os.utime(host.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert host.fate("root")[0] == [B]
    (new := host.file.with_name("new")).write_text(f"root: {A}\n")
    new.replace(host.file)
    assert host.fate("root")[0] == [A]
    host.file.unlink()
    assert host.fate("root")[0] == []


BAD_TARGETS = {
    "pipe": '"|/usr/bin/procmail -a x,y"',
    "bare pipe": "|/usr/bin/procmail",
    "file": "/var/mail/archive",
    "include": ":include:/etc/mail/staff",
    "loop": "other\nother: bad",
    "not an address": "a@@example.org",
    "nothing": "",
}


@pytest.mark.parametrize("kind", BAD_TARGETS)
def test_a_bad_target_fails_only_its_name_and_does_not_fall_to_the_star(host, kind):
    host.write(f"*: rest@example.org\nbad: {BAD_TARGETS[kind]}\nroot: {A}\n")
    recipients, (error,) = host.fate("bad")
    assert (recipients, "bad" in error) == ([], True)
    assert host.fate("root") == ([A], [])


def test_the_addresses_beside_a_pipe_still_get_the_mail_and_the_pipe_is_not_run(host, tmp_path):
    host.write(f'root: {A}, "|touch {tmp_path}/ran", {tmp_path}/written\n')
    recipients, errors = host.fate("root")
    assert (recipients, len(errors), list(tmp_path.iterdir())) == ([A], 2, [])


@pytest.mark.parametrize(
    "line",
    [*(f"bad: {target}" for target in BAD_TARGETS.values()), f"bad {B}", f"*@*: {B}", f"root: {B}"],
    ids=[*BAD_TARGETS, "no colon", "impossible name", "twice"],
)
def test_check_names_the_line(make_host, line):
    host = make_host(f"# Aliases\nroot: {A},\n  {B}\n\n{line}\n", start=False)
    done = host.daemon.run("check", check=False)
    assert f"{host.file} line 5" in done.stdout
    assert (done.returncode, done.stderr) == (1, "")


def test_check_points_out_a_name_that_leads_to_no_address(make_host):
    host = make_host("root: jo\n", start=False, aliases={"backup": "ops"})
    lines = host.daemon.run("check", check=False).stdout.splitlines()
    assert any("line 1" in line and '"jo"' in line for line in lines)
    assert any("backup" in line and '"ops"' in line for line in lines)


def test_check_passes_a_good_file(make_host):
    make_host(f"{DEBIAN}jo: {A}\nspam: /dev/null\n", start=False).daemon.run("check")


def test_mending_the_file_and_retry_mend_the_queue_with_no_restart(make_host, relay):
    host = make_host(DEBIAN)
    host.daemon.send(to="root")
    failure(host.daemon)
    host.write(f"{DEBIAN}jo: {A}, {B}\n")
    host.daemon.run("retry", "--all")
    assert delivered(host.daemon, relay)[0].recipients == [A, B]


def test_mail_that_waits_follows_an_edit(make_host, relay):
    host = make_host(f"root: {A}\n")
    host.daemon.run("pause")
    host.daemon.send(to="root")
    host.write(f"root: {B}\n")
    host.daemon.run("resume")
    assert delivered(host.daemon, relay)[0].recipients == [B]


def test_a_file_that_cannot_be_read_is_logged_and_its_last_aliases_stand(make_host):
    host = make_host(f"root: {A}\n")
    assert host.fate("root") == ([A], [])
    host.file.unlink()
    host.file.mkdir()
    assert host.fate("root") == ([A], [])
    assert str(host.file) in host.daemon.wait_for_event("error")["error"]
    assert str(host.file) in host.daemon.run("check", check=False).stderr


def test_the_last_aliases_of_a_file_that_cannot_be_read_outlast_a_reload(make_host):
    host = make_host(f"root: {A}\n")
    assert host.fate("root") == ([A], [])
    host.file.unlink()
    host.file.mkdir()
    host.daemon.run("reload")
    assert host.fate("root") == ([A], [])


def test_a_file_that_could_not_be_read_for_a_while_is_read_again_although_it_has_not_changed(make_host, tmp_path):
    host, fault = make_host(f"root: {A}\n", start=False), tmp_path / "fault"
    host.daemon.program = patched(f"""
        import errno, os

        def refuse(event, details):
            if event == "open" and str(details[0]) == {str(host.file)!r} and os.path.exists({str(fault)!r}):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

        sys.addaudithook(refuse)
    """)
    host.daemon.start()
    fault.touch()
    host.write(f"# Changed\nroot: {B}\n")
    assert host.fate("root") == ([A], [])
    fault.unlink()
    assert host.fate("root") == ([B], [])
    assert len(host.daemon.events("error")) == 1
