"""Commands as devices and scripts send them."""

import contextlib
import re
import socket
import struct

import pytest
from harness.ports import HOST
from senders.dialogue import Upload, b64, plain
from senders.ways import RECEIVED, delivered


def test_the_extensions_are_offered(client):
    offered = {line.split()[0] for line in client.hello()}
    assert offered >= {"PIPELINING", "SIZE", "8BITMIME", "SMTPUTF8", "ENHANCEDSTATUSCODES", "AUTH"}
    assert "STARTTLS" not in offered


@pytest.mark.parametrize(
    "path",
    [
        "{}",
        " {}",
        " <{}>",
        "<{}> ",
        "< {} >",
        "<{}",
        "<<{}>>",
        "RAID Monitor <{}>",
        '"RAID, Monitor" <{}>',
        "<RAID Monitor <{}>>",
        "<@a.example,@b.example:{}>",
        "<{}.>",
    ],
)
def test_a_sloppy_path_is_relayed_in_standard_form(route, client, path):
    recipient = route.new_recipient()
    reply = client.transact("MAIL FROM:" + path.format("raid@example.com"), "RCPT TO:" + path.format(recipient))
    assert reply.startswith("250 ")
    assert route.mail_for(recipient).sender == "raid@example.com"


@pytest.mark.parametrize(
    "address",
    [
        "First.Last+tag@example.org",
        "o'hara@example.org",
        '"two words"@example.org',
        '"a>b"@example.org',
        "bounce=user=example.net@example.org",
        "user@[192.0.2.1]",
        "=?utf-8?q?a=0D=0Ab?=@example.com",
    ],
)
def test_an_unusual_address_is_relayed_unchanged(route, client, address):
    assert client.transact(f"MAIL FROM:<{address}>", f"RCPT TO:<{address}>").startswith("250 ")
    assert route.mail_for(address).sender == address


@pytest.mark.parametrize(
    "path",
    [
        b"",
        b"<",
        b"<>",
        b"<a@>",
        b"<@example.org>",
        b"<a@[192.0.2.1>",
        b"<a@example.org,b@example.org>",
        b"<a@example.org> <b@example.org>",
        b"<a\0b@example.org>",
        b'<"a\rb"@example.org>',
        b"<a\x1b@example.org>",
        b"<a@exam\x7fple.org>",
        b"<\xff@example.org>",
        pytest.param(f"<a@{'ö' * 64}.example>".encode(), id="long international label"),
    ],
)
def test_a_recipient_that_is_not_one_address_is_refused_and_the_session_goes_on(client, path):
    assert client.say("MAIL FROM:<app@example.com>").startswith("250 ")
    assert re.match(r"5\d\d 5\.\d\.\d+ ", client.say(b"RCPT TO:" + path))
    assert client.say("RCPT TO:<user@example.org>").startswith("250 ")


def test_the_null_sender_is_kept(route, client):
    recipient = route.new_recipient()
    client.transact("MAIL FROM:<>", f"RCPT TO:<{recipient}>")
    assert route.mail_for(recipient).sender == ""


@pytest.mark.parametrize("case", [str, str.lower])
@pytest.mark.parametrize(
    ("mail", "rcpt"),
    [
        ("SIZE=100 AUTH=<>", ""),
        ("RET=HDRS ENVID=QQ314159", " NOTIFY=SUCCESS,FAILURE ORCPT=rfc822;user@example.org"),
        ("BODY=8BITMIME SMTPUTF8 AUTH=<app@example.com>", " NOTIFY=NEVER"),
    ],
)
def test_common_parameters_are_accepted_in_any_letter_case(route, client, case, mail, rcpt):
    recipient = route.new_recipient()
    reply = client.transact(case(f"MAIL From:<a@example.com> {mail}"), case(f"RCPT To:<{recipient}>{rcpt}"))
    assert reply.startswith("250 ")
    assert route.mail_for(recipient).sender == "a@example.com"


def test_parameters_may_follow_a_path_without_brackets(route, client):
    recipient = route.new_recipient()
    client.transact("MAIL FROM: a@example.com SIZE=100 AUTH=<>", f"RCPT TO: {recipient} NOTIFY=NEVER")
    assert route.mail_for(recipient).sender == "a@example.com"


def test_a_repeated_recipient_gets_one_copy(daemon, relay):
    daemon.send(to=["user@example.org", "user@example.org", "user@EXAMPLE.org"])
    delivered(daemon, relay)
    assert relay.recipients == ["user@example.org"]


def test_auth_login_prompts_for_both_parts(client):
    assert client.say("AUTH LOGIN") == "334 " + b64("Username:")
    assert client.say(b64("anyone")) == "334 " + b64("Password:")
    assert client.say(b64("anything")).startswith("235 ")


def test_auth_login_with_a_name_goes_straight_to_the_password(client):
    assert client.say("AUTH login dXNlcg==") == "334 " + b64("Password:")
    assert client.say(b64("anything")).startswith("235 ")


@pytest.mark.parametrize("login", [["AUTH LOGIN", b64("cam"), b64("secret")], [plain("cam", "secret")]], ids=len)
def test_a_camera_may_log_in_after_helo(make_daemon, relay, connect, login):
    daemon = make_daemon(relay, {"ingress": {"allow_networks": [], "user": [{"name": "cam", "password": "secret"}]}})
    client = connect(daemon.port)
    assert client.codes("HELO cam", *login)[-1] == "235"
    assert client.transact().startswith("250 ")


def test_auth_within_a_transaction_is_refused_and_the_mail_goes_on(route, client):
    recipient = route.new_recipient()
    lines = ["MAIL FROM:<a@example.com>", "AUTH LOGIN", f"RCPT TO:<{recipient}>", plain("a", "b"), "DATA", "Hi\r\n."]
    assert client.codes(*lines, plain("a", "b")) == ["250", "503", "250", "503", "354", "250", "235"]
    assert route.mail_for(recipient).sender == "a@example.com"


def test_a_second_login_is_refused(client):
    assert client.codes(plain("a", "b"), plain("c", "d")) == ["235", "503"]


@pytest.mark.parametrize("password", ["anything", "", "x" * 600], ids=["short", "empty", "long"])
def test_with_no_users_an_allowed_client_may_log_in_as_anyone(client, password):
    assert client.say(plain("anyone", password)).startswith("235 ")
    assert client.transact().startswith("250 ")


@pytest.mark.parametrize(
    "hello",
    [
        b"EHLO PRINTER01",
        b"HELO PRINTER01",
        b"EHLO",
        b"EHLO [192.0.2.1]",
        b"EHLO Front desk (2nd floor; left",
        b"EHLO a\rX-Added: yes",
        b"EHLO B\xc3\xbcro",
        b"EHLO B\xfcro\0",
        b"EHLO " + b"x" * 500,
    ],
    ids=lambda hello: repr(hello[:20]),
)
def test_any_hello_name_is_accepted_and_cleaned_for_received(route, connect, hello):
    client, recipient = connect(route.daemon.port), route.new_recipient()
    assert client.say(hello).startswith("250")
    client.transact(rcpt=f"RCPT TO:<{recipient}>")
    mail = route.mail_for(recipient)
    received = RECEIVED.match(mail.data)[0]
    assert re.fullmatch(rb"[ -~\t\r\n]+", received)
    assert (received.count(b";"), received.count(b"(")) == (1, received.count(b")"))
    assert "X-Added" not in mail.message


@pytest.mark.parametrize("request_line", ["POST / HTTP/1.1", "GET /x HTTP/1.1", "OPTIONS / HTTP/1.1", "PUT / HTTP/1.1"])
def test_an_http_request_is_closed_before_its_body_is_read_as_commands(daemon, connect, request_line):
    client = connect(daemon.port)
    commands = "EHLO x\r\nMAIL FROM:<a@example.com>\r\nRCPT TO:<b@example.org>\r\nDATA\r\nHi\r\n.\r\nQUIT\r\n"
    client.write(f"{request_line}\r\nHost: localhost\r\n\r\n{commands}".encode())
    replies = list(iter(client.reply, ""))
    assert len(replies) <= 1
    assert not daemon.events("accepted")


def test_two_mails_may_be_pipelined_in_one_write(daemon, relay, connect):
    client = connect(daemon.port)
    client.hello()
    mail = "MAIL FROM:<a@example.com>\r\nRCPT TO:<{0}@example.org>\r\nDATA\r\nSubject: {0}\r\n\r\nHi\r\n.\r\n"
    client.write((mail.format("one") + mail.format("two") + "QUIT\r\n").encode())
    assert [reply[:3] for reply in iter(client.reply, "")] == ["250", "250", "354", "250"] * 2 + ["221"]
    arrived = {mail.message["Subject"]: mail.recipients for mail in delivered(daemon, relay, 2)}
    assert arrived == {"one": ["one@example.org"], "two": ["two@example.org"]}


def test_one_connection_carries_many_mails(client):
    assert {client.transact()[:3] for _ in range(30)} == {"250"}


def test_commands_may_end_in_a_bare_lf(client):
    client.write(b"MAIL FROM:<a@example.com>\nRCPT TO:<b@example.org>\nRSET\n")
    assert [client.reply()[:3] for _ in range(3)] == ["250"] * 3


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        ("NOOP", ["250", "250"]),
        ("BOGUS", ["500", "250"]),
        ("STARTTLS", ["454", "250"]),
        ("RSET x", ["501", "250"]),
        ("RSET", ["250", "503"]),
    ],
)
def test_only_rset_ends_a_mail_midway(client, line, codes):
    assert client.codes("MAIL FROM:<a@example.com>", line, "RCPT TO:<b@example.org>") == ["250", *codes]


def test_a_refused_mail_leaves_no_recipient_behind(route, client):
    assert client.codes("MAIL FROM:<a@example.com>", "RCPT TO:<first@example.org>", "DATA") == ["250", "250", "354"]
    assert client.say("Received: x\r\n" * 100 + ".").startswith("5")
    recipient = route.new_recipient()
    client.transact(rcpt=f"RCPT TO:<{recipient}>")
    assert route.mail_for(recipient).recipients == [recipient]


def test_an_upload_that_breaks_off_is_not_queued(daemon, relay):
    with Upload(daemon, to="half@example.org") as upload:
        upload.write(b"Subject: Half\r\n\r\nHi\r\n")
    daemon.send(to="whole@example.org")
    delivered(daemon, relay)
    assert relay.recipients == ["whole@example.org"]


@pytest.mark.parametrize("lines", [1, 100_000], ids=["small", "large"])
@pytest.mark.parametrize("reset", [False, True], ids=["close", "reset"])
def test_mail_whose_client_leaves_while_the_store_is_locked_is_not_queued(make_daemon, relay, connect, lines, reset):
    def take_its_place():
        client = connect(daemon.port)
        return client.greeting.startswith("220 ") and client

    daemon = make_daemon(relay, {"ingress": {"max_connections": 1}})
    with contextlib.closing(daemon.connect()) as app:
        app.execute("begin immediate")
        with Upload(daemon, to="left@example.org") as upload:
            upload.write(b"Subject: Left\r\n\r\n" + b"Text.\r\n" * lines + b".\r\n")
            daemon.wait_for_event("store_waiting")
            upload.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))
        client = daemon.wait_for(take_its_place)
    client.hello()
    assert client.transact(rcpt="RCPT TO:<stayed@example.org>").startswith("250 ")
    assert delivered(daemon, relay)[0].recipients == ["stayed@example.org"]


@pytest.mark.parametrize(
    "line",
    ["NOOP", "RSET", "QUIT", "VRFY root", "DATA", "RCPT TO:<a@example.org>", "MAIL", "BOGUS", "STARTTLS", "AUTH X"],
)
def test_replies_carry_an_enhanced_status_code(client, line):
    assert re.match(r"(\d)\d\d \1\.\d+\.\d+ ", client.say(line))


def test_a_malformed_vrfy_is_not_an_internal_error(daemon, connect):
    assert "451" not in connect(daemon.port).codes("EHLO client.test", "VRFY <", "VRFY a@")
    assert daemon.events("error") == []


def test_a_script_may_write_its_whole_dialogue_and_shut_its_end(daemon, relay):
    with socket.create_connection((HOST, daemon.port)) as script:
        script.sendall(b"HELO x\r\nMAIL FROM:<a@example.com>\r\nRCPT TO:<b@example.org>\r\nDATA\r\nHi\r\n.\r\nQUIT\r\n")
        script.shutdown(socket.SHUT_WR)
        assert delivered(daemon, relay)[0].recipients == ["b@example.org"]
