"""Text from mail cannot steer a terminal or add a line, and a closed pipe is no error."""

import contextlib
import os
import pty
import subprocess

import pytest

HOSTILE = "a\x1b[2Jb\x07c\rd\ne\x9bf\u202eg\u2028h\x7fi"


def unprintable(text):
    return {character for character in text if not character.isprintable()} - {"\n"}


def test_no_view_prints_a_control_character(stopped):
    stopped.insert(**dict.fromkeys(["from_address", "to_address", "subject", "message", "error"], HOSTILE))
    for command in (["list"], ["list", "--json"], ["status"], ["status", "--json"], ["show", 1], ["show", 1, "--json"]):
        text = stopped.run(*command, input=b"").stdout.decode()
        assert "[2Jb" in text
        assert unprintable(text) == set(), command
    assert len(stopped.run("list").stdout.splitlines()) == 2
    assert unprintable(stopped.run("delete", "--all", "--dry-run", input=b"").stdout.decode()) == set()
    stopped.run("delete", "--all")
    for command in (["history"], ["history", "--json"], ["show", 1], ["show", 1, "--json"]):
        text = stopped.run(*command, input=b"").stdout.decode()
        assert "[2Jb" in text
        assert unprintable(text) == set(), command
    assert len(stopped.run("history").stdout.splitlines()) == 2


def test_show_raw_escapes_control_characters_on_a_terminal(stopped, cleanup):
    stopped.insert(message=HOSTILE)
    screen, terminal = pty.openpty()
    cleanup.callback(os.close, screen)
    subprocess.run([*stopped.program, "show", "1", "--raw"], stdout=terminal, env=stopped.environment(), check=True)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):  # A terminal's end of file.
        while chunk := os.read(screen, 4096):
            shown += chunk
    assert b"[2Jb" in shown
    assert unprintable(shown.decode().replace("\r\n", "\n")) == set()


def test_neither_mail_nor_a_reply_can_add_a_line_to_the_log(daemon, relay):
    relay.fault("dot", "550-a\x1b[2Jb\x9bc\u202ed\n550 event=forged".encode().replace(b"\n", b"\r\n") + b"\r\n")
    daemon.send(b"Message-ID: <a\x1b[2Jb@example.com>\r\n event=forged\r\n\r\nHello.\r\n")
    daemon.insert(from_address=HOSTILE, to_address=f"{HOSTILE}\ntime=now event=forged")
    daemon.wait_for_event("failed", count=2)
    log = daemon.log_path.read_bytes().decode()
    assert unprintable(log) == set()
    assert all(line.startswith("time=2") for line in log.splitlines())
    assert daemon.events("forged") == []


def test_a_terminal_without_unicode_gets_escapes(stopped):
    stopped.insert(subject="Größe")
    assert r"Gr\xf6\xdfe" in stopped.run("list", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("lines", [1, 5000], ids=["short", "long"])
def test_a_closed_pipe_is_no_error(stopped, cleanup, lines):
    stopped.insert(message="A line.\n" * lines)
    reader, writer = os.pipe()
    os.close(reader)
    cleanup.callback(os.close, writer)
    for command in (["list", "--json"], ["show", "1", "--raw"], ["status"], ["--help"]):
        done = subprocess.run(
            [*stopped.program, *command], stdout=writer, stderr=subprocess.PIPE, env=stopped.environment()
        )
        assert (done.returncode, done.stderr) == (0, b""), command


@pytest.mark.parametrize("command", [["check"], ["status", "--check"]], ids=" ".join)
def test_a_closed_pipe_does_not_make_a_failed_check_pass(stopped, relay, cleanup, command):
    relay.stop()
    reader, writer = os.pipe()
    os.close(reader)
    cleanup.callback(os.close, writer)
    done = subprocess.run(
        [*stopped.program, *command], stdout=writer, stderr=subprocess.PIPE, env=stopped.environment()
    )
    assert done.returncode != 0
    assert b"Traceback" not in done.stderr
