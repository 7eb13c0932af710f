"""`sendmail` hands its call to the daemon's Unix socket. That must differ from the usual path only in speed."""

import contextlib
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time

import pytest
from harness.daemon import ROOT, Daemon, clean_environment, make_launcher, patched
from harness.ports import HOST
from harness.programs import need
from harness.relay import Relay
from senders.dialogue import Dialogue
from senders.ways import HEAD, RECEIVED, Route, delivered, text_of

from mailqueued import SHORTCUT_LIMIT

CONFIG = {
    "queue": {"default_from": "host@example.com", "hostname": "box.example.com", "max_size": "1MB"},
    "aliases": {"root": "ops@example.org"},
}
STAMP = ["1799056800", "3600", "00112233445566778899", "caller"]
# Notes each file that the daemon opens.
WATCHED = patched("sys.addaudithook(lambda event, details: event == 'open' and print('open', details[0], flush=True))")


class Caller:
    """Runs sendmail as the installer links it, by the `shortcut` alone, by the `usual` path alone, or `installed`."""

    def __init__(self, folder):
        self.socket = folder / "smtp.sock"
        self._commands = {"usual": [*patched(""), "sendmail"]}
        for kind in ("shortcut", "installed"):
            launcher = folder / kind / "sendmail"
            launcher.parent.mkdir()
            make_launcher(launcher, ROOT / "mailqueued.py", with_libraries=kind == "installed")
            self._commands[kind] = [sys.executable, "-IS", launcher]

    def config(self, **ingress):
        return CONFIG | {"ingress": {"listen": [f"unix:{self.socket}", f"{HOST}:0"], **ingress}}

    def __call__(self, kind, daemon, *arguments, input=b"Subject: x\n\nHi\n", python=(), prefix=(), **env):
        found = {"MAILQUEUED_CONFIG": str(daemon.config_path), "MAILQUEUED_INGRESS_LISTEN": f"unix:{self.socket}"}
        interpreter, *rest = self._commands[kind]
        command = [*prefix, interpreter, *python, *rest, *arguments]
        return subprocess.run(
            command, input=input, capture_output=True, env=clean_environment() | found | env, timeout=90
        )


@pytest.fixture
def call(tmp_path_factory):
    return Caller(tmp_path_factory.mktemp("call"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A route, and a caller of its daemon."""
    folder = tmp_path_factory.mktemp("shortcut")
    call = Caller(folder)
    with Relay() as relay, Daemon(folder, relay, call.config(max_recipients=5), program=WATCHED) as daemon:
        yield Route(daemon, relay), call


def arrival(shared, kind, arguments, message, **env):
    """The mail that a call makes, less what differs between any two calls."""
    route, call = shared
    route.relay.mails.clear()
    done = call(kind, route.daemon, *arguments, input=message, **env)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    (mail,) = delivered(route.daemon, route.relay)
    data = re.sub(rb"(?m)^(Date: ).*( [+-]\d{4})|^(Message-ID: )<.*@", rb"\1\2\3", RECEIVED.sub(b"", mail.data))
    return mail.sender, mail.recipients, mail.parameters.keys(), data


CALLS = {
    "cron": (["-FCronDaemon", "-i", "-B8BITMIME", "-oem", "root"], b"From: root (Cron Daemon)\nTo: root\n\nOutput\n"),
    "PHP": (["-t", "-i", "-fb@example.com"], b"To: a@example.org\r\nBcc: b@example.org\r\n\r\na\n.\r\n.\r\n"),
    "a final dot": (["a@example.org"], b"Subject: x\n\n..a\n.\n..\n.\n"),
    "no input": (["a@example.org"], b""),
    "no header": (["-F", "Jörg, Jo", "a@example.org"], "Größe\n".encode()),
    "a name that is not UTF-8": ([b"-FJ\xf6rg", "a@example.org"], b"Hi\n"),
    "an empty argument": (["-f", "", "-F", "", "a@example.org"], b"Hi\n"),
    "raw UTF-8": (["a@example.org"], "Subject: Größe\n\nGröße\n".encode()),
    "a non-ASCII recipient": (["jörg@bücher.example"], "Subject: Größe\n\nHi\n".encode()),
    "GBK": (["a@example.org"], "Subject: 扫描\nContent-Type: text/plain; charset=gbk\n\n文件\n".encode("gbk")),
    "repairs": (["-t"], b"From me\nTo: a@example.org\n" + b"x" * 1200 + b"\0\r"),
    "resent": (["-t"], b"Resent-From: me@example.com\nResent-To: new@example.org\nTo: old@example.org\n\nHi\n"),
    "two dashes": (["-i", "--", "-bs@example.org"], b"Hi\n"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_shortcut_makes_the_same_mail_as_the_usual_path(shared, name):
    assert arrival(shared, "shortcut", *CALLS[name]) == arrival(shared, "usual", *CALLS[name])


def test_an_added_date_is_in_the_zone_of_the_caller(shared):
    assert b"Date:  +0530\r\n" in arrival(shared, "shortcut", ["a@example.org"], b"Hi\n", TZ="IST-5:30")[-1]


def test_two_calls_that_only_look_the_same_are_two_mails(shared):
    assert arrival(shared, "shortcut", *CALLS["cron"]) == arrival(shared, "shortcut", *CALLS["cron"])


MISTAKES = {
    "no recipient": ([], b"Hi\n", 64),
    "none in the header": (["-t"], b"Subject: x\n\nHi\n", 64),
    "unknown flag": (["-Z", "a@example.org"], b"Hi\n", 64),
    "a mode that sends nothing": (["-bp", "a@example.org"], b"Hi\n", 64),
    "bad recipient": (["a@example.org", "b@"], b"Hi\n", 65),
    "bad sender": (["-f", "a@b@", "a@example.org"], b"Hi\n", 65),
    "too many recipients": ([f"{name}@example.org" for name in "abcdef"], b"Hi\n", 65),
    "loop": (["a@example.org"], b"Received: x\n" * 100 + b"\nHi\n", 65),
    "bad priority": (["a@example.org"], b"X-Mailqueued-Priority: soon\n\nHi\n", 65),
    "too large": (["a@example.org"], b"x\n" * 600_000, 65),
    "missing config": (["--config", "/nonexistent/mailqueued.toml", "a@example.org"], b"Hi\n", 78),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_gets_the_same_exit_code_and_message_by_either_path(shared, name):
    (route, call), (arguments, message, code) = shared, MISTAKES[name]
    accepted = route.daemon.metric("accepted_total")
    installed, usual = (call(kind, route.daemon, *arguments, input=message) for kind in ("installed", "usual"))
    assert (installed.returncode, installed.stdout, installed.stderr) == (code, b"", usual.stderr)
    assert usual.returncode == code
    assert route.daemon.metric("accepted_total") == accepted


def test_a_refused_mail_is_counted_once(shared):
    (route, call), (arguments, message, _) = shared, MISTAKES["loop"]
    before = route.daemon.metric("rejected_total", reason="content")
    call("installed", route.daemon, *arguments, input=message)
    assert route.daemon.metric("rejected_total", reason="content") == before + 1


def test_the_shortcut_imports_next_to_nothing(shared):
    route, call = shared
    python = ["-X", "importtime"]
    bare = subprocess.run([sys.executable, *python, "-IS", "-c", ""], capture_output=True).stderr
    done = call("installed", route.daemon, recipient := route.new_recipient(), python=python)
    route.mail_for(recipient)
    before, after = (set(re.findall(r"\| +(\S+)$", text.decode(), re.MULTILINE)) for text in (bare, done.stderr))
    assert "_socket" in after
    assert after - before <= {"_socket", "pwd"}


@pytest.mark.parametrize("size", [SHORTCUT_LIMIT, SHORTCUT_LIMIT + 1, SHORTCUT_LIMIT + 2, 900_000])
def test_large_input_arrives_whole(shared, size):
    route, call = shared
    text = "".join(f"{number:099}\n" for number in range(10_000))[: size - 2] + "\n"
    done = call("installed", route.daemon, recipient := route.new_recipient(), input=f"\n{text}".encode())
    assert done.returncode == 0
    assert text_of(route.mail_for(recipient).message) == text


def test_arguments_too_long_for_one_command_still_work(shared):
    route, call = shared
    done = call("installed", route.daemon, "-F", "Name " * 4000, recipient := route.new_recipient())
    assert done.returncode == 0
    assert text_of(route.mail_for(recipient).message) == "Hi\n"


def test_the_other_modes_still_get_their_input_and_print_their_output(shared):
    route, call = shared
    recipient = route.new_recipient()
    dialogue = f"HELO app\r\nMAIL FROM:<a@example.com>\r\nRCPT TO:<{recipient}>\r\nDATA\r\nHi\r\n.\r\nQUIT\r\n"
    assert b"queued as" in call("installed", route.daemon, "-bs", input=dialogue.encode()).stdout
    route.mail_for(recipient)
    route.daemon.wait_until_empty()
    assert call("installed", route.daemon, "-bp").stdout == call("usual", route.daemon, "-bp").stdout != b""


@pytest.mark.parametrize("kind", ["installed", "usual"])
def test_help_names_the_flags(shared, kind):
    route, call = shared
    done = call(kind, route.daemon, "--help")
    assert (done.returncode, done.stderr) == (0, b"")
    assert [flag for flag in ("-t", "-i", "-f", "-F", "-bs") if flag not in done.stdout.decode()] == []


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_with_the_daemon_down_the_mail_is_stored_directly(make_daemon, relay, call, how):
    daemon = make_daemon(relay, call.config())
    getattr(daemon, how)()
    assert call("installed", daemon, "root").returncode == 0
    assert len(daemon.rows(state="queued")) == 1
    (mail,) = delivered(daemon.start(), relay)
    assert (mail.recipients, text_of(mail.message)) == (["ops@example.org"], "Hi\n")


@contextlib.contextmanager
def losing_one_reply(path, target, marker):
    """Passes connections on to `target`, and cuts the first on which `marker` passes. Gives a list of the cuts."""
    cuts = []

    def carry(client):
        with client, socket.socket(socket.AF_UNIX) as server:
            server.connect(str(target))
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                if marker in data and not cuts:
                    cuts.append(data)
                    time.sleep(1.1)  # A Date made anew would differ.
                    return
                (server if source is client else client).sendall(data)

    def serve():
        with contextlib.suppress(OSError):
            while True:
                carry(listener.accept()[0])

    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield cuts
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("message", "marker", "knows_config"),
    [
        (b"Subject: x\n\nHi\n", b"queued as", True),
        (b"Subject: x\n\nHi\n", b"queued as", False),
        (HEAD + b"\r\nHi\r\n", b"queued as", True),
        (HEAD.partition(b"\n")[2] + b"\r\nHi\r\n", b"queued as", False),
        (b"Subject: x\n\nHi\n", b"Subject: x", True),
    ],
    ids=["bare", "bare, caller without the config", "complete", "no From", "input lost"],
)
def test_a_call_that_is_cut_off_is_repeated_and_queued_once(make_daemon, relay, call, message, marker, knows_config):
    daemon, front = make_daemon(relay, call.config()), call.socket.with_name("front.sock")
    env = {"MAILQUEUED_INGRESS_LISTEN": f"unix:{front}", "TZ": "IST-5:30"}
    env |= {} if knows_config else {"MAILQUEUED_CONFIG": os.devnull}
    with losing_one_reply(front, call.socket, marker) as cuts:
        done = call("installed", daemon, "a@example.org", input=message, **env)
    assert (done.returncode, done.stderr, len(cuts)) == (0, b"", 1)
    assert text_of(delivered(daemon, relay)[0].message) == "Hi\n"
    assert len(daemon.events("accepted")) == 1


def test_a_repeated_call_is_queued_once_although_the_daemon_sees_another_uid(make_daemon, relay, call):
    """So it is for a caller in a rootless container."""
    need("unshare")
    in_namespace = ["unshare", "--user", f"--map-user={os.getuid() + 1}"]
    if subprocess.run([*in_namespace, "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed here")
    daemon, front = make_daemon(relay, call.config()), call.socket.with_name("front.sock")
    with losing_one_reply(front, call.socket, b"queued as") as cuts:
        done = call("installed", daemon, "root", prefix=in_namespace, MAILQUEUED_INGRESS_LISTEN=f"unix:{front}")
    assert (done.returncode, done.stderr, len(cuts)) == (0, b"", 1)
    assert len(daemon.events("accepted")) == 1
    delivered(daemon, relay)


def hand_over(where, words, message=b"Subject: x\n\nHi\n", size=None):
    """Speak the shortcut's own command, as any local user can, and return the last reply."""
    with Dialogue(where) as client:
        reply = client.say("XSENDMAIL " + "\0".join(map(str, words)).encode().hex())
        if reply.startswith("354"):
            client.write(f"{len(message) if size is None else size}\n".encode() + message)
            reply = client.reply()
        return reply


def test_the_daemon_records_the_real_uid_whatever_name_is_claimed(shared):
    route, call = shared
    assert hand_over(call.socket, [*STAMP, recipient := route.new_recipient()]).startswith("250 ")
    assert f"(uid:{os.getuid()})" in route.mail_for(recipient).message["Received"]


def test_the_command_is_refused_over_tcp(shared):
    assert hand_over(shared[0].daemon.port, [*STAMP, "a@example.org"]).startswith("5")


@pytest.mark.parametrize("flags", ["-bs", "-bp", "-bi", "-bd", "-I", "-q", "--help", "--config=x a@example.org"])
def test_the_daemon_takes_only_submissions(shared, flags):
    route, call = shared
    assert hand_over(call.socket, [*STAMP, *flags.split()], HEAD + b"\r\nHi\r\n").startswith("554 ")
    assert route.daemon.events("error") == []


@pytest.mark.parametrize("flag", ["--config={}", "--conf={}", "-C{}", "-X{}", "-oQ{}", "-OQueueDirectory={}", "-oA{}"])
def test_the_daemon_opens_no_path_that_a_caller_names(shared, tmp_path, flag):
    route, call = shared
    named = tmp_path / "named"
    named.touch()
    hand_over(call.socket, [*STAMP, flag.format(named), route.new_recipient()])
    route.daemon.wait_until_empty()
    assert f"open {route.daemon.config_path}" in route.daemon.log()
    assert str(named) not in route.daemon.log()


@pytest.mark.parametrize(
    ("index", "word"),
    [(0, "soon"), (0, "9" * 18), (0, "9" * 30), (0, "-1"), (1, "9" * 30), (1, "86400"), (2, "x" * 1500)]
    + [(index, "1\r\nX-Added: yes") for index in range(4)],
    ids=lambda value: ascii(value)[:24],
)
def test_an_odd_stamp_is_no_internal_error_and_adds_no_header(shared, index, word):
    route, call = shared
    recipient = route.new_recipient()
    reply = hand_over(call.socket, [*STAMP[:index], word, *STAMP[index + 1 :], recipient])
    assert reply[:3] in ("250", "554")
    assert reply.startswith("554") or b"\nX-Added" not in route.mail_for(recipient).data


@pytest.mark.parametrize("size", [-1, "many", SHORTCUT_LIMIT + 1, "9" * 10_000], ids=lambda size: str(size)[:10])
def test_an_odd_size_is_refused(shared, size):
    assert hand_over(shared[1].socket, [*STAMP, "a@example.org"], size=size).startswith("554 ")


def test_input_that_breaks_off_is_not_queued(make_daemon, relay, call):
    daemon = make_daemon(relay, call.config())
    with Dialogue(call.socket) as client:
        assert client.say("XSENDMAIL " + "\0".join([*STAMP, "half@example.org"]).encode().hex()).startswith("354")
        client.write(b"100\nSubject: Half\n\nHi\n")
    assert call("shortcut", daemon, "whole@example.org").returncode == 0
    assert delivered(daemon, relay)[0].recipients == ["whole@example.org"]
    assert daemon.events("error") == []
