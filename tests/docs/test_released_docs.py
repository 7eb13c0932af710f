"""Every config, command and SQL statement in the docs of 0.1.0 still works. The pages come from git."""

import contextlib
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from harness.daemon import ROOT, to_toml
from harness.programs import need
from harness.relay import CLOSE
from manual import blocks, sections

import mailqueued

RELEASE = "39a10e4"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True)


@pytest.fixture(scope="module")
def pages():
    need("git")
    paths = git("ls-tree", "--name-only", RELEASE, "README.md", "docs/").split()
    return {path.removeprefix("docs/"): git("show", f"{RELEASE}:{path}") for path in paths}


def everywhere(pages, language):
    return [block for text in pages.values() for block in blocks(text, language)]


def test_every_config_loads(pages, tmp_path):
    configs = [*everywhere(pages, "toml"), git("show", f"{RELEASE}:deploy/mailqueued.toml")]
    assert len(configs) > 10
    for config in configs:
        (tmp_path / "old.toml").write_text(config)
        settings = mailqueued.load_settings(tmp_path / "old.toml", {})
        written = tomllib.loads(config)
        assert [relay.host for relay in settings.relay] == [table["host"] for table in written.get("relay", [])]
        assert settings.aliases == {name: (target,) for name, target in written.get("aliases", {}).items()}


def test_every_setting_and_variable_exists_and_takes_its_old_default(pages, tmp_path):
    keys = {".".join(keys) for keys in mailqueued.setting_keys()}
    rows = dict(re.findall(r"^\| `(\w+(?:\.\w+)+)` \| (.*?) \|", pages["settings.md"], re.MULTILINE))
    assert len(rows) > 30
    assert set(rows) <= keys
    variables = set(re.findall(r"MAILQUEUED_(?!ALIASES_|CONFIG\b)([A-Z_]+[A-Z])\b", "".join(pages.values())))
    assert variables <= {key.upper().replace(".", "_") for key in keys}
    config = {"relay": {"host": "smtp.example.com"}}
    for key, cell in rows.items():
        if literal := re.fullmatch(r"`([^`]+)`", cell):
            section, name = key.split(".")
            config.setdefault(section, {}).update(tomllib.loads(f"{name} = {literal[1]}"))
    (tmp_path / "old.toml").write_text(to_toml(config))
    queue = mailqueued.load_settings(tmp_path / "old.toml", {}).queue
    assert (queue.tries, queue.retry_delay, queue.keep_failed) == (3, (5 * 3600,), 7 * 86400)


def test_every_command_and_option_is_understood(pages):
    text = "".join(pages.values())
    code = "".join(blocks(text, "sh")).splitlines() + re.findall(r"^    (.+)", text, re.MULTILINE)
    code += re.findall(r"`([^`\n]+)`", text)
    call = r"(?:^|\| |/bin/|exec mailqueued )mailqueued ([a-z]+\b[^|#&]*)"
    calls = {found for each in code for found in re.findall(call, each)}
    assert len(calls) > 25
    filters = " ".join(re.findall(r"^\| `(--[a-z]+ [A-Z]+)`", pages["commands.md"], re.MULTILINE))
    samples = {"ID": "1", "STATE": "failed", "ADDRESS": "a@example.org", "HOST:PORT": "127.0.0.1:25"}
    for written in calls:
        words = [
            samples.get(word, word)
            for word in shlex.split(re.sub(r"[][]|\.\.\.", "", written).replace("FILTER", filters))
        ]
        if words[0] == "sendmail":
            mailqueued.parse_sendmail_arguments(words[1:])
        else:
            assert mailqueued.argument_parser().parse_args(words).command == words[0]


@pytest.fixture
def troubled(reader, relay):
    """A running daemon with a failed, a deferred and an uncertain mail, in that order."""
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == "failed@example.org")
    relay.fault("rcpt", "450 4.2.0 Greylisted", when=lambda session: session.recipient == "deferred@example.org")
    relay.fault("dot", CLOSE, when=lambda session: session.recipient == "uncertain@example.org")
    daemon = reader.daemon.start()
    for state in ("failed", "deferred", "uncertain"):
        daemon.wait_for_event(state, id=daemon.send(to=f"{state}@example.org"))
    relay.clear_faults()
    return daemon


def test_the_readmes_first_mail_goes_out(pages, reader, make_relay):
    page, relay = sections(pages["README.md"])["Sending real mail"], make_relay(tls="starttls")
    reader.configure(*blocks(page, "toml"), relay)
    reader.stand_ins[". .venv/bin/activate"] = lambda: None
    reader.run(*blocks(page, "sh"))
    reader.daemon.wait_until_empty()
    assert relay.recipients == ["you@example.com"] * 2


def test_the_examples_of_sending_and_checking_send(pages, reader, relay):
    reader.configure(*blocks(sections(pages["sending.md"])["From cron and scripts"], "toml"))
    daemon = reader.daemon.start()
    reader.run("".join(blocks(pages["relays.md"] + pages["sending.md"], "sh")))
    subprocess.run(
        [sys.executable, "-c", blocks(pages["sending.md"], "python")[0].replace("2525", str(daemon.port))], check=True
    )
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == ["me@example.org", "ops@example.com", "user@example.org"]


def test_the_example_commands_do_what_they_did(pages, reader, troubled, relay):
    troubled.run("pause")
    troubled.send(sender="shop@example.net", to="flooded@example.org")
    reader.run(*blocks(pages["commands.md"], "sh"))
    troubled.wait_for(lambda: troubled.states() == {"deferred@example.org": "deferred"})
    assert sorted(relay.recipients) == ["failed@example.org", "uncertain@example.org"]


@pytest.mark.parametrize(("left_out", "copies"), [("release", 0), ("delete", 1)])
def test_uncertain_mail_is_deleted_or_released(pages, reader, troubled, relay, left_out, copies):
    (script,) = blocks(sections(pages["guarantees.md"])["Uncertain mail"], "sh")
    reader.run(re.sub(f"mailqueued {left_out}.*", "", script).replace(" 7 ", " 3 "))
    troubled.wait_for(lambda: not troubled.rows(id=3))
    assert relay.recipients == ["uncertain@example.org"] * copies


def test_the_backup_and_restore_by_hand_send_nothing_twice(pages, reader, relay):
    need("sqlite3")
    back_up, restore = blocks(sections(pages["guarantees.md"])["Backup and restore"], "sh")
    daemon = reader.daemon.start()
    daemon.run("pause")
    daemon.send(to="sent@example.org")
    daemon.run("hold", daemon.send(to="later@example.org"))
    reader.run(back_up, DB=str(daemon.database))
    daemon.run("resume")
    daemon.wait_for_event("sent")
    daemon.stop()

    reader.run(restore, DB=str(daemon.database))

    assert daemon.start().states() == {"later@example.org": "held"}
    reader.run("mailqueued release --state held\nmailqueued resume")
    daemon.wait_until_empty()
    assert relay.recipients == ["sent@example.org", "later@example.org"]


def test_every_sql_statement_does_what_it_did(pages, troubled, relay):
    insert, reset, delete, count, pragmas = blocks(pages["sql.md"], "sql")
    (installed,) = blocks(pages["deploy.md"], "sql")
    assert len(everywhere(pages, "sql")) == 6
    with contextlib.closing(troubled.connect()) as connection:
        connection.execute(pragmas).fetchall()
        assert [row[:2] for row in connection.execute(count)] == [("deferred", 1), ("failed", 1), ("uncertain", 1)]
        for statement in (insert, installed, reset):
            connection.execute(statement).fetchall()
        troubled.wait_for(lambda: troubled.states() == {"uncertain@example.org": "uncertain"})
        troubled.run("pause")
        troubled.send(to="user@example.org")
        connection.execute(delete)
    assert troubled.states() == {"uncertain@example.org": "uncertain"}
    assert sorted(relay.recipients) == ["deferred@example.org", "failed@example.org", *["user@example.org"] * 2]
