"""A part labelled `binary` keeps its bytes, although the lines around it get CRLF."""

import pytest

CONTENT = b"%PDF\n\x01\x02\r\x03\n\nContent-Transfer-Encoding: binary\r\n\xff\n"
HEAD = "From: app@example.com\nTo: user@example.org\nMIME-Version: 1.0\n"
BINARY = "Content-Type: application/pdf\nContent-Transfer-Encoding: binary\n\n"
TEXT = "Content-Type: text/plain\nContent-Transfer-Encoding: binary\n\none\ntwo"


def lines(text, end):
    return text.replace("\n", end).encode()


@pytest.mark.parametrize("end", ["\r\n", "\n"])
def test_binary_attachments_arrive_unchanged_beside_text(daemon, relay, end):
    before = f"{HEAD}Content-Type: multipart/mixed; boundary=b\n\n--b\n{TEXT}\n--b\n{BINARY}"
    message = lines(before, end) + CONTENT + lines(f"\n--b\n{BINARY}", end) + CONTENT + lines("\n--b--\n", end)
    daemon.sendmail("-t", "-i", input=message)
    daemon.wait_until_empty()
    parts = [part.get_payload(decode=True) for part in relay.mails[0].message.iter_parts()]
    assert parts == [b"one\r\ntwo", CONTENT, CONTENT]


def test_a_binary_body_arrives_unchanged(daemon, relay):
    daemon.send(lines(HEAD + BINARY, "\r\n") + CONTENT + b"\r\n")
    daemon.wait_until_empty()
    assert relay.mails[0].message.get_payload(decode=True) == CONTENT + b"\r\n"


def test_text_that_only_quotes_such_a_header_is_left_alone(daemon, relay):
    daemon.sendmail("-t", input=f"{HEAD}\nThe part began:\n{BINARY}and so on\n")
    daemon.wait_until_empty()
    assert relay.mails[0].data.endswith(lines(f"{BINARY}and so on\n", "\r\n"))
