"""The sendmail command, as cron, PHP and other callers run it."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness.daemon import ROOT, Daemon, clean_environment, patched
from harness.programs import need_root
from senders.ways import HEAD, below_received, delivered, text_of

CRON = {"queue": {"default_from": "host@example.com"}, "aliases": {"root": "ops@example.org"}}
NOBODY = 65534
# The user changes after the imports, as Python itself may be installed where only root can read it.
AS_NOBODY = patched(f"import encodings.utf_8_sig, os; os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})")


@pytest.mark.parametrize(
    "arguments", ["-FCronDaemon -i -B8BITMIME -oem root", "-FCronDaemon -i -odi -oem -oi -t -f root"]
)
def test_cron_mail_to_root_is_delivered(make_daemon, relay, arguments):
    daemon = make_daemon(relay, CRON)
    done = daemon.sendmail(*arguments.split(), input="From: root (Cron Daemon)\nTo: root\nSubject: Cron\n\nOutput\n")
    (mail,) = delivered(daemon, relay)
    assert (done.stdout, done.stderr) == ("", "")
    assert (mail.sender, mail.recipients) == ("host@example.com", ["ops@example.org"])
    assert mail.message["From"].addresses[0].addr_spec == "host@example.com"
    assert "Cron Daemon" in mail.message["From"]
    assert mail.message["To"] == "ops@example.org"


@pytest.mark.parametrize(
    "flags",
    [
        "-oi -oem -odb -om -oee",
        "-B 8BITMIME -F Name",
        "-N never -R hdrs -V envelope-id",
        "-Nsuccess,failure -Rfull -Vid",
        "-bm -v -U -G -m -n",
        "-Am -L tag -h 5",
        "-O DeliveryMode=b -ODeliveryMode=b",
        "-o i",
        "-iv",
        "--",
    ],
)
def test_harmless_flags_swallow_no_recipient_and_add_none(route, flags):
    recipient = route.new_recipient()
    route.daemon.sendmail(*flags.split(), recipient, input="Subject: x\n\nHi\n")
    assert route.mail_for(recipient).recipients == [recipient]


@pytest.mark.parametrize(
    ("flags", "header", "sender"),
    [
        (["-f", "flag@example.com"], "From: header@example.com\n", "flag@example.com"),
        (["-fflag@example.com"], "", "flag@example.com"),
        (["-if", "flag@example.com"], "", "flag@example.com"),
        (["-r", "flag@example.com"], "", "flag@example.com"),
        (["-f", "Name <flag@example.com>"], "", "flag@example.com"),
        (["-f", "<>"], "From: header@example.com\n", ""),
        ([], "From: Name <header@example.com>\n", "header@example.com"),
        ([], "", "default@example.com"),
        (["-f", "www-data"], "", "default@example.com"),
        ([], "From: www-data@localhost\n", "default@example.com"),
    ],
)
def test_the_sender_is_the_flag_else_from_else_the_caller(route, flags, header, sender):
    recipient = route.new_recipient()
    route.daemon.sendmail(*flags, recipient, input=f"{header}Subject: x\n\nHi\n")
    assert route.mail_for(recipient).sender == sender


def test_a_flag_may_follow_the_recipient(route):
    recipient = route.new_recipient()
    route.daemon.sendmail(recipient, "-f", "flag@example.com", input="Subject: x\n\nHi\n")
    mail = route.mail_for(recipient)
    assert (mail.sender, mail.recipients) == ("flag@example.com", [recipient])


@pytest.mark.parametrize("name", ["Backup Job", "Job, nightly", "Größe"])
def test_the_full_name_goes_into_an_added_from(route_7bit, name):
    recipient = route_7bit.new_recipient()
    route_7bit.daemon.sendmail("-F", name, "-f", "job@example.com", recipient, input="Subject: x\n\nHi\n")
    (author,) = route_7bit.mail_for(recipient).message["From"].addresses
    assert (author.display_name, author.addr_spec) == (name, "job@example.com")


def test_a_line_break_in_the_full_name_adds_no_header(route):
    recipient = route.new_recipient()
    route.daemon.sendmail("-F", "Job\nX-Added: yes", recipient, input="Subject: x\n\nHi\n")
    assert b"\nX-Added" not in route.mail_for(recipient).data


@pytest.mark.parametrize(
    ("headers", "arguments", "names"),
    [
        ("To: a@example.org\nCc: b@example.org\nBcc: c@example.org,\n d@example.org\n", [], "abcd"),
        ("To: a@example.org\ncc: A <a@example.org>\n", ["a@example.org", "b@example.org"], "ab"),
        ('To: "Last, First" <a@example.org>, b@example.org (Comment, here)\nTo: c@example.org\n', [], "abc"),
        ("To: Team: a@example.org, b@example.org;\n", [], "ab"),
        ("To: undisclosed-recipients:;\nCc:\nBcc: a@example.org\n", [], "a"),
        ("To: Jörg <a@example.org>, =?utf-8?q?x=2C_y?= <b@example.org>,\n", [], "ab"),
        ("To: a@example.org; b@example.org\n", [], "ab"),
        ("To: a@example.org\n\nCc: b@example.org\n", [], "a"),
    ],
)
def test_t_sends_one_copy_to_each_of_to_cc_bcc_and_the_arguments(daemon, relay, headers, arguments, names):
    daemon.sendmail("-t", *arguments, input=f"From: app@example.com\n{headers}\nHi\n")
    (mail,) = delivered(daemon, relay)
    assert sorted(mail.recipients) == [f"{name}@example.org" for name in names]
    assert "Bcc" not in mail.message


def test_without_t_only_the_arguments_get_the_mail(route):
    first, second = route.new_recipient(), route.new_recipient()
    route.daemon.sendmail(f"{first}, Name <{second}>", input=HEAD + b"\r\nHi\r\n")
    assert route.mail_for(first).recipients == [first, second]


@pytest.mark.parametrize(
    ("flags", "body", "expected"),
    [
        (["-i"], "a\n.\nb\n.\n", "a\n.\nb\n.\n"),
        (["-oi"], "a\n.\n", "a\n.\n"),
        ([], "a\n.\nb\n", "a\n.\nb\n"),
        ([], "a\n.\nb\n.\n", "a\n.\nb\n"),
        ([], "a\r\n.\r\n", "a\n"),
        ([], "a\n.", "a\n"),
        ([], "a.\n..\n", "a.\n..\n"),
    ],
)
def test_a_lone_dot_is_dropped_only_at_the_end_and_without_i(route, flags, body, expected):
    recipient = route.new_recipient()
    route.daemon.sendmail(*flags, recipient, input=f"Subject: x\n\n{body}".encode())
    assert text_of(route.mail_for(recipient).message) == expected


@pytest.mark.parametrize(
    "start", [b"From app@example.com Mon Jan  4 10:00:00 2027\n", b"\xef\xbb\xbf"], ids=["mbox line", "byte-order mark"]
)
def test_the_start_of_a_saved_file_does_not_hide_the_headers(route, start):
    recipient = route.new_recipient()
    message = HEAD.replace(b"user@example.org", recipient.encode()) + b"\r\nHi\r\n"
    route.daemon.sendmail("-t", input=start + message)
    assert route.mail_for(recipient).data.endswith(b"\r\n" + message)


@pytest.mark.parametrize("arguments", [[], ["-t"], ["-f"], ["a@"], ["-f", "a@b@", "user@example.org"]])
def test_a_call_that_cannot_work_fails_for_good_and_says_why(route, arguments):
    done = route.daemon.sendmail(*arguments, input="Subject: x\n\nHi\n", check=False)
    assert done.returncode in (64, 65, 67)
    assert done.stderr.strip()
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("recipient", ["-quinn@example.com", "-q30m@example.com"])
def test_a_recipient_after_two_dashes_is_not_taken_for_a_flag(route, recipient):
    route.daemon.sendmail("-i", "--", recipient, input="Subject: x\n\nHi\n")
    assert route.mail_for(recipient).recipients == [recipient]


@pytest.mark.parametrize("mode", ["-q", "-bi", "-bp"])
@pytest.mark.parametrize("argument", ["user@example.org", "-t"])
def test_a_mode_that_sends_nothing_refuses_to_be_given_mail(route, mode, argument):
    done = route.daemon.sendmail(mode, argument, input=HEAD + b"\r\nHi\r\n", check=False)
    assert (done.returncode, b"recipients" in done.stderr) == (64, True)


@pytest.mark.parametrize("flag", ["-q", "-q30m"])
def test_a_queue_run_succeeds_silently(route, flag):
    done = route.daemon.sendmail(flag, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_bs_speaks_smtp_on_standard_input_and_output(route):
    recipient = route.new_recipient()
    commands = f"EHLO app\r\nMAIL FROM:<a@example.com>\r\nRCPT TO:<{recipient}>\r\nDATA\r\nHi\r\n.\r\nQUIT\r\n"
    replies = route.daemon.sendmail("-bs", input=commands.encode()).stdout.splitlines()
    assert [line[:3] for line in replies if line[3:4] == b" "] == b"220 250 250 250 354 250 221".split()
    assert route.mail_for(recipient).sender == "a@example.com"


def test_bs_answers_each_command_as_it_comes_and_ends_after_quit(route, sendmail_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sendmail_path, "-bs"], env=route.daemon.environment(), **pipes) as process:
        assert process.stdout.readline().startswith(b"220 ")
        process.stdin.write(b"QUIT\r\n")
        assert process.stdout.readline().startswith(b"221 ")
        assert process.wait(30) == 0


def called_as(name, daemon):
    link = daemon.folder / name
    link.symlink_to(ROOT / "mailqueued.py")
    daemon.program = (sys.executable, link)


@pytest.mark.parametrize("name", ["sendmail", "sendmail.py"])
def test_the_program_is_sendmail_when_called_by_that_name(daemon, relay, name):
    called_as(name, daemon)
    daemon.run("-t", input=HEAD + b"\r\nHi\r\n")
    assert delivered(daemon, relay)[0].recipients == ["user@example.org"]


def test_bp_and_mailq_list_the_queue(daemon):
    daemon.run("pause")
    daemon.send(to="waiting@example.org")
    assert "waiting@example.org" in daemon.sendmail("-bp").stdout
    called_as("mailq", daemon)
    assert "waiting@example.org" in daemon.run().stdout


def test_with_the_daemon_down_mail_is_stored_in_its_database(make_daemon, relay):
    daemon = make_daemon(relay, fixed_ports=True)
    daemon.stop()
    daemon.sendmail("-t", input=HEAD + b"Bcc: hidden@example.org\n\nHi\n")
    assert len(daemon.rows(state="queued")) == 2
    (mail,) = delivered(daemon.start(), relay)
    assert mail.recipients == ["user@example.org", "hidden@example.org"]
    assert below_received(mail) == HEAD + b"\r\nHi\r\n"


def test_with_no_database_sendmail_waits_for_the_daemon(make_daemon, relay):
    daemon = make_daemon(relay, fixed_ports=True, start=False)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(daemon.sendmail, "-t", input=HEAD + b"\r\nHi\r\n")
        with pytest.raises(TimeoutError):
            call.result(timeout=2)
        assert not daemon.database.exists()
        daemon.start()
        call.result()
    assert delivered(daemon, relay)[0].recipients == ["user@example.org"]


@pytest.mark.parametrize("argument", ["user@example.org", "-bs"])
def test_with_no_daemon_and_no_database_sendmail_exits_75(make_daemon, relay, argument):
    daemon = make_daemon(relay, fixed_ports=True, start=False, program=patched("mailqueued.SENDMAIL_PATIENCE = 0.5"))
    done = daemon.sendmail(argument, input="Subject: x\n\nHi\n", check=False)
    assert done.returncode == 75
    assert daemon.config["ingress"]["listen"][0] in done.stderr
    assert not daemon.database.exists()


def test_a_caller_with_no_config_uses_the_service_socket(make_daemon, relay, open_folder):
    path, absent = open_folder / "smtp.sock", open_folder / "absent.toml"
    daemon = make_daemon(relay, {"ingress": {"listen": [f"unix:{path}"]}})
    daemon.program = patched(
        f"mailqueued.SERVICE_SOCKET = '{path}'; mailqueued.SYSTEM_CONFIG = mailqueued.Path('{absent}')"
    )
    daemon.sendmail("-t", input=HEAD + b"\r\nHi\r\n", env={"MAILQUEUED_CONFIG": ""})
    delivered(daemon, relay)
    assert daemon.wait_for_event("accepted")["client"] == f"uid:{os.getuid()}"


def test_two_calls_that_only_look_the_same_are_two_mails(daemon, relay):
    for _ in range(2):
        daemon.sendmail("-f", "app@example.com", "user@example.org", input="Message-ID: <1@example.com>\n\nHi\n")
    delivered(daemon, relay, 2)
    assert relay.recipients == ["user@example.org"] * 2


@pytest.fixture
def open_folder():
    """Unlike tmp_path, a folder that other users can enter."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


def test_an_unprivileged_caller_sends_but_reads_neither_queue_nor_password(make_relay, open_folder):
    need_root()
    relay = make_relay(tls="starttls", users={"app": "relay-secret"})
    secret = open_folder / "password"
    secret.touch(0o600)
    secret.write_text("relay-secret")
    config = CRON | {"ingress": {"listen": [f"unix:{open_folder}/smtp.sock"]}}
    nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}
    with Daemon(open_folder, relay.settings(password=None, password_file=secret), config) as daemon:
        daemon.program = AS_NOBODY
        daemon.config_path.chmod(0o644)
        subprocess.run(["test", "-r", daemon.config_path], check=True, **nobody)
        daemon.sendmail("root", input="Subject: x\n\nHi\n")
        assert delivered(daemon, relay)[0].recipients == ["ops@example.org"]
        relay.stop()
        daemon.sendmail("waiting@example.org", input="Subject: x\n\nHi\n")
        listing = daemon.sendmail("-bp", check=False)
        assert listing.returncode != 0
        assert "waiting@" not in listing.stdout
        assert "Traceback" not in listing.stderr
        assert subprocess.run(["test", "-r", daemon.database], **nobody).returncode == 1


def test_an_ascii_locale_does_not_garble_the_name_or_the_text(route):
    recipient = route.new_recipient()
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    route.daemon.sendmail("-F", "Jörg", recipient, input="Subject: Größe\n\nGrüße\n".encode(), env=locale)
    message = route.mail_for(recipient).message
    assert (message["From"].addresses[0].display_name, message["Subject"]) == ("Jörg", "Größe")
    assert text_of(message) == "Grüße\n"


@pytest.mark.parametrize("closed", [">&-", "2>&-", ">&- 2>&-"])
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_a_caller_may_have_closed_its_output(make_daemon, relay, closed, is_running):
    daemon = make_daemon(relay, CRON)
    if not is_running:
        daemon.stop()
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", *daemon.program, "sendmail", "root"]
    assert subprocess.run(command, input=b"Subject: x\n\nHi\n", env=daemon.environment(), timeout=60).returncode == 0
    (mail,) = delivered(daemon if is_running else daemon.start(), relay)
    assert text_of(mail.message) == "Hi\n"


def test_a_warning_that_nobody_reads_does_not_cost_the_mail(make_daemon, relay, tmp_path_factory, cleanup):
    folder = tmp_path_factory.mktemp("warning")
    path, config = folder / "smtp.sock", folder / "mailqueued.toml"
    daemon = make_daemon(relay, CRON | {"ingress": {"listen": [f"unix:{path}"]}})
    config.write_text("[queue]\nmax_trys = 1\n")
    program = patched(f"mailqueued.SERVICE_SOCKET = '{path}'; mailqueued.SYSTEM_CONFIG = mailqueued.Path('{config}')")
    reader, writer = os.pipe()
    os.close(reader)
    cleanup.callback(os.close, writer)
    options = {"input": b"Hi\n", "stderr": writer, "env": clean_environment(), "cwd": daemon.database.parent}
    assert subprocess.run([*program, "sendmail", "root"], timeout=60, **options).returncode == 0
    assert len(daemon.events("accepted")) == 1
