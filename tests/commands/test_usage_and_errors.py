"""--help, --version, which config a command reads, and errors that name the fix."""

import json
import re

import pytest

import mailqueued


@pytest.fixture
def unstarted(make_daemon, relay):
    return make_daemon(relay, start=False)


def database_of(daemon, *arguments, **environment):
    return json.loads(daemon.run(*arguments, "--json", env=environment).stdout)["database"]


def test_version_and_help_need_no_config(unstarted):
    unstarted.config_path.write_text("not TOML")
    assert unstarted.run("--version").stdout == f"mailqueued {mailqueued.__version__}\n"
    assert re.search(r"^ +release +\w", unstarted.run("--help").stdout, re.MULTILINE)
    assert unstarted.run().stdout == unstarted.run("--help").stdout
    assert re.search(r"--state STATE +any of queued", unstarted.run("delete", "--help").stdout)


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["flush"], "retry"),
        (["list", "--state", "faild"], '"failed"'),
        (["history", "--state", "failed"], "expired"),
        (["show", "seven"], "whole number"),
        (["delete", "1" + "0" * 30], "whole number"),
        (["check", "--send-to", "me"], "app@example.com"),
    ],
)
def test_a_bad_argument_says_what_is_wanted(unstarted, arguments, hint):
    done = unstarted.run(*arguments, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert hint in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["status", "pause", "delete --all", "history", "resend 1"])
def test_operator_commands_create_no_database_and_say_what_does(unstarted, command):
    done = unstarted.run(*command.split(), check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert str(unstarted.database) in line
    assert "mailqueued serve" in line
    assert not unstarted.database.parent.exists()


def test_a_mistake_in_the_config_names_the_nearest_key(unstarted):
    unstarted.configure(queue={"max_trys": 3})
    done = unstarted.run("status", check=False)
    assert done.returncode == 78
    assert done.stderr.endswith("unknown key queue.max_trys; did you mean queue.max_tries?\n")


def test_the_option_beats_the_variable_on_either_side_of_the_command(stopped, tmp_path):
    missing = {"MAILQUEUED_CONFIG": str(tmp_path / "missing.toml")}
    assert "missing.toml" in stopped.run("status", env=missing, check=False).stderr
    assert database_of(stopped, "--config", stopped.config_path, "status", **missing) == str(stopped.database)
    assert database_of(stopped, "status", "--config", stopped.config_path, **missing) == str(stopped.database)


def test_a_variable_beats_the_file_and_a_relative_path_starts_at_the_config(stopped):
    database = stopped.database
    stopped.configure(queue={"path": "elsewhere.db"})
    assert database_of(stopped, "status", MAILQUEUED_QUEUE_PATH="queue/queue.db") == str(database)


def test_operator_commands_need_no_secret_file(stopped, relay, tmp_path):
    stopped.configure(relay=relay.settings(username="app", password_file=tmp_path / "missing"))
    assert database_of(stopped, "status") == str(stopped.database)


def test_views_work_while_another_program_holds_the_write_lock(stopped, cleanup):
    stopped.insert()
    connection = stopped.connect()
    cleanup.callback(connection.close)
    connection.execute("begin immediate")
    assert "user@example.org" in stopped.run("list", timeout=20).stdout
