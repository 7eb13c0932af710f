"""What becomes of a message, well formed or not, by each way in."""

import base64
import email.policy
import email.utils

import pytest
from senders.dialogue import Upload
from senders.ways import HEAD, below_received, delivered, failure, header_text, stuffed, submit, text_of

UTF8 = b"MIME-Version: 1.0\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Transfer-Encoding: 8bit\r\n"


def multipart(*parts):
    body = b"".join(b"--edge\r\n" + part + b"\r\n" for part in parts)
    return (
        HEAD + b'MIME-Version: 1.0\r\nContent-Type: multipart/mixed; boundary="edge"\r\n\r\n' + body + b"--edge--\r\n"
    )


WELL_FORMED = {
    "signed": b"DKIM-Signature: v=1; a=rsa-sha256;\r\n\tb=AAAA\r\n  BBBB\r\n"
    + HEAD
    + b"subject:no  space \r\n\r\nHi \r\n\r\n",
    "dots": HEAD + b"\r\n.\r\n..\r\n.hidden\r\nFrom here on\r\n.\r\n",
    "longest line": HEAD + b"\r\n" + b"x" * 998 + b"\r\n." + b"y" * 997 + b"\r\n",
    "8-bit": HEAD + UTF8 + "\r\nGröße\r\n".encode(),
    "multipart": multipart(b"\r\nOne", b"Content-Type: message/rfc822\r\n\r\nBcc: quoted@example.org\r\n\r\nTwo"),
    "empty body": HEAD + b"\r\n",
    "headers in the body": HEAD + b"\r\nBcc: text@example.org\r\n" + b"Received: text\r\n" * 150,
}


@pytest.mark.parametrize("name", WELL_FORMED)
def test_well_formed_mail_arrives_byte_for_byte(route, way, name):
    assert below_received(route.carry(WELL_FORMED[name], way)) == WELL_FORMED[name]


@pytest.mark.parametrize(
    "message",
    [
        b"Subject: a\n\none\ntwo",
        b"Subject: a\r\r\n\r\r\none\r\r\ntwo",
        b"Subject: a\n\none\r\ntwo\r\n",
        b"Subject: a\r\rone\rtwo",
        b"Subject: a\r\n\none\ntwo",
    ],
)
def test_every_kind_of_line_end_becomes_one_crlf(route, way, message):
    mail = route.carry(message, way)
    assert mail.message["Subject"] == "a"
    assert mail.data.endswith(b"\r\n\r\none\r\ntwo\r\n")


def test_a_long_body_with_lf_line_ends_is_not_taken_for_one_line(route, way):
    assert below_received(route.carry(HEAD + b"\r\n" + b"line\n" * 2000 + b"end\r\n", way)) == (
        HEAD + b"\r\n" + b"line\r\n" * 2000 + b"end\r\n"
    )


@pytest.mark.parametrize("false_end", [b"\n.\n", b"\n.\r\n", b"\r\n.\n", b"\r.\r", b"\r.\r\n", b"\r\n.\r"])
def test_a_false_end_of_data_stays_content(route, way, false_end):
    mail = route.carry(HEAD + b"\r\nbefore" + false_end + b"MAIL FROM:<other@example.com>\r\n", way)
    assert mail.wire.endswith(b"\r\nbefore\r\n..\r\nMAIL FROM:<other@example.com>\r\n")


def test_dots_that_smtplib_doubles_after_a_bare_lf_are_single_again(route):
    recipient = route.new_recipient()
    route.daemon.send(b"Subject: x\n\n.\n.profile\n..\nend", to=recipient)
    assert text_of(route.mail_for(recipient).message) == ".\n.profile\n..\nend\n"


@pytest.mark.parametrize(
    "line", ["x" * 999, "word " * 240, "=" * 1200, "." * 1200, "ö" * 600], ids=lambda line: line[0]
)
def test_a_long_body_line_is_encoded_and_reads_the_same(any_route, way, line):
    mail = any_route.carry(HEAD + UTF8 + f"\r\nfirst\r\n{line}\r\nlast\r\n".encode(), way)
    assert text_of(mail.message) == f"first\n{line}\nlast\n"


@pytest.mark.parametrize(
    ("encoding", "body", "text"),
    [(b"base64", base64.b64encode(b"x" * 1500), "x" * 1500), (b"quoted-printable", b"a=3Db" * 300, "a=b" * 300 + "\n")],
    ids=["base64", "quoted-printable"],
)
def test_a_long_line_that_is_already_encoded_is_not_encoded_twice(route, way, encoding, body, text):
    mail = route.carry(HEAD + b"Content-Transfer-Encoding: %s\r\n\r\n%s\r\n" % (encoding, body), way)
    assert text_of(mail.message) == text


@pytest.mark.parametrize(
    "body",
    [base64.b64encode(b"x" * 100) * 10, base64.b64encode(b"x" * 1000) + b"\r\nListFooter", b"eHh4" * 300 + b"e"],
    ids=["padded pieces", "a footer", "cut short"],
)
def test_irregular_base64_only_gets_new_line_breaks(route, way, body):
    mail = route.carry(HEAD + b"Content-Transfer-Encoding: base64\r\n\r\n%s\r\n" % body, way)
    lines = mail.data.partition(b"\r\n\r\n")[2].split()
    assert b"".join(lines) == b"".join(body.split())
    assert max(map(len, lines)) == 76


def test_only_the_part_with_a_long_line_is_changed(route, way):
    sound = b"Content-Type:  text/plain\r\n\r\nLeft = alone "
    mail = route.carry(multipart(sound, b"Content-Type: text/html\r\n\r\n" + b"<br>" * 400), way)
    assert sound in mail.data
    assert [text_of(part) for part in mail.message.iter_parts()] == ["Left = alone ", "<br>" * 400]


@pytest.mark.parametrize("subject", ["word " * 400 + "end", "x" * 2000, "Größe " * 300 + "end"], ids=lambda s: s[0])
def test_a_long_header_is_folded_and_reads_the_same(any_route, way, subject):
    mail = any_route.carry(HEAD + f"Subject: {subject}\r\n\r\nHi\r\n".encode(), way)
    assert header_text(mail, "Subject") == subject


@pytest.mark.parametrize("separator", [", ", ","])
def test_a_long_address_list_keeps_its_addresses(route, way, separator):
    addresses = [f"person{number}@example.org" for number in range(200)]
    mail = route.carry(HEAD + f"Cc: {separator.join(addresses)}\r\n\r\nHi\r\n".encode(), way)
    assert [address.addr_spec for address in mail.message["Cc"].addresses] == addresses


@pytest.mark.parametrize(
    "line", [b"--ed\0ge", b"--edge\xe4", b"x" * 900 + b"--edge" + b" " * 100], ids=["NUL", "8-bit", "long"]
)
def test_repairing_the_preamble_makes_no_new_boundary(route_7bit, line):
    message = multipart(b"\r\nOnly part").replace(b"\r\n\r\n", b"\r\n\r\n" + line + b"\r\n\r\nPreamble\r\n", 1)
    assert [text_of(part) for part in route_7bit.carry(message).message.iter_parts()] == ["Only part"]


def test_a_utf8_header_sent_with_smtputf8_is_unchanged(route):
    message, recipient = HEAD + "Subject: Größe\r\n\r\nHi\r\n".encode(), route.new_recipient()
    route.daemon.send(message, to=recipient, options=["SMTPUTF8"])
    assert below_received(route.mail_for(recipient)) == message


def test_a_raw_utf8_subject_arrives_readable(any_route, way):
    assert header_text(any_route.carry(HEAD + "Subject: Größe\r\n\r\nHi\r\n".encode(), way), "Subject") == "Größe"


def test_a_raw_utf8_display_name_arrives_readable_beside_its_address(any_route, way):
    mail = any_route.carry('From: "Müller, Jörg" <app@example.com>\r\n\r\nHi\r\n'.encode(), way)
    (author,) = email.message_from_string(mail.data.decode(), policy=email.policy.default)["From"].addresses
    assert (author.display_name, author.addr_spec) == ("Müller, Jörg", "app@example.com")


def test_a_raw_utf8_file_name_arrives_readable(any_route, way):
    part = 'Content-Type: text/plain\r\nContent-Disposition: attachment; filename="Größe.txt"\r\n\r\nHi'.encode()
    (attachment,) = any_route.carry(multipart(part), way).message.iter_parts()
    assert attachment.get_filename() == "Größe.txt"


def test_a_latin1_subject_arrives_readable(any_route, way):
    mail = any_route.carry(HEAD + "Subject: Größe\r\n\r\nHi\r\n".encode("latin-1"), way)
    assert header_text(mail, "Subject") == "Größe"


def test_a_utf8_body_without_mime_headers_arrives_readable(any_route, way):
    mail = any_route.carry(HEAD + "\r\nGröße\r\n".encode(), way)
    assert text_of(mail.message) == "Größe\n"
    assert mail.message["MIME-Version"] == "1.0"


def test_8bit_parts_are_encoded_for_a_7bit_relay(route_7bit, way):
    text = "Content-Type: text/plain; charset=iso-8859-15\r\nContent-Transfer-Encoding: 8bit\r\n\r\n5 €".encode(
        "latin9"
    )
    binary = b"Content-Type: application/octet-stream\r\nContent-Transfer-Encoding: 8bit\r\n\r\n\xff\xfe\x80"
    enclosed = b"Content-Type: message/rfc822\r\n\r\n" + UTF8 + "\r\nGröße".encode()
    first, second, third = route_7bit.carry(multipart(text, binary, enclosed), way).message.iter_parts()
    assert (text_of(first), second.get_content(), text_of(third.get_content())) == ("5 €", b"\xff\xfe\x80", "Größe")


def test_a_nul_byte_is_encoded(any_route, way):
    mail = any_route.carry(HEAD + b"\r\na\0b\r\n", way)
    assert b"\0" not in mail.data
    assert text_of(mail.message) == "a\0b\n"


def test_an_international_domain_goes_out_as_idna(make_relay, make_daemon, way):
    relay = make_relay(extensions=())
    daemon = make_daemon(relay)
    message = "From: shop@bücher.example\r\nTo: info@bücher.example\r\n\r\nHi\r\n".encode()
    submit(daemon, way, message, sender="shop@bücher.example", to="info@bücher.example")
    (mail,) = delivered(daemon, relay)
    assert (mail.sender, mail.recipients) == ("shop@xn--bcher-kva.example", ["info@xn--bcher-kva.example"])
    assert mail.message["To"].addresses[0].addr_spec == "info@xn--bcher-kva.example"


def test_a_non_ascii_local_part_goes_to_a_relay_with_smtputf8(route, way):
    submit(route.daemon, way, HEAD + b"\r\nHi\r\n", to=f"jörg.{way}@example.org")
    assert "SMTPUTF8" in route.mail_for(f"jörg.{way}@example.org").parameters


def test_a_non_ascii_local_part_fails_at_a_relay_without_smtputf8(route_7bit, way):
    submit(route_7bit.daemon, way, HEAD + b"\r\nHi\r\n", to=f"jörg.{way}@example.org")
    assert "SMTPUTF8" in route_7bit.outcome(f"jörg.{way}@example.org")


def test_a_non_ascii_recipient_does_not_stop_the_others(route_7bit):
    other = route_7bit.new_recipient()
    route_7bit.daemon.insert(to_address=f"jörg@example.org, {other}")
    assert route_7bit.mail_for(other).recipients == [other]


def test_missing_headers_are_added_once_and_are_the_same_on_every_try(relay, make_daemon, way):
    tries = []
    relay.fault("dot", lambda session: tries.append(session.data) or "451 4.3.0 Later", times=1)
    daemon = make_daemon(relay, {"queue": {"retry_delay": "1100ms", "poll_interval": "100ms"}})
    submit(daemon, way, b"Subject: Bare\r\n\r\nHi\r\n")
    (mail,) = delivered(daemon, relay)
    assert tries == [mail.data]
    assert [len(mail.message.get_all(name)) for name in ("Date", "Message-ID", "From")] == [1, 1, 1]
    assert mail.message["From"].addresses[0].addr_spec == "app@example.com"
    assert email.utils.parsedate_to_datetime(mail.message["Date"]).tzinfo


def test_headers_are_recognised_in_any_letter_case(route, way):
    message = HEAD.swapcase() + b"\r\nHi\r\n"
    assert below_received(route.carry(message, way)) == message


@pytest.mark.parametrize(
    ("message", "body"),
    [
        (b"Subject: x\ndisk is full\n", "disk is full\n"),
        (b"Subject: x\ndisk is full: /var\nTo: text\n\nmore\n", "disk is full: /var\nTo: text\n\nmore\n"),
        (b"no headers at all\n", "no headers at all\n"),
        (b"  indented\nsecond\n", "  indented\nsecond\n"),
        (b"\nSubject: text\n", "Subject: text\n"),
        (b": no name\n", ": no name\n"),
        (b"Subject: x\n", ""),
        (b"Subject: x", ""),
        (b"", ""),
    ],
)
def test_the_body_starts_at_the_first_line_that_is_not_a_header(route, way, message, body):
    mail = route.carry(message.replace(b"\n", b"\r\n"), way)
    assert text_of(mail.message) == body
    assert mail.message.defects == []


@pytest.mark.parametrize(
    "header",
    [
        b"Bcc: secret@example.net\r\n",
        b"BCC:secret@example.net,\r\n\tsecret2@example.net\r\n",
        b"bcc:\r\n secret@example.net\r\nBcc: secret2@example.net\r\n",
        b"Bcc : secret@example.net\r\n",
        b"Resent-Bcc: secret@example.net\r\n",
    ],
)
def test_bcc_never_reaches_the_relay(route, way, header):
    assert below_received(route.carry(HEAD + header + b"Subject: x\r\n\r\nHi\r\n", way)) == (
        HEAD + b"Subject: x\r\n\r\nHi\r\n"
    )


def after_hops(count):
    return b"Received: from a by b; Mon, 4 Jan 2027 10:00:00 +0000\r\n" * count + HEAD + b"\r\nHi\r\n"


def test_99_received_headers_pass(route, way):
    assert below_received(route.carry(after_hops(99), way)) == after_hops(99)


def test_100_received_headers_are_refused_over_smtp(route):
    with Upload(route.daemon) as upload:
        reply = upload.finish(stuffed(after_hops(100)))
    assert reply.startswith("554 5.")
    assert "loop" in reply


def test_100_received_headers_are_refused_by_sendmail(route):
    done = route.daemon.sendmail("user@example.org", input=after_hops(100), check=False)
    assert done.returncode not in (0, 75)
    assert b"loop" in done.stderr


def test_100_received_headers_fail_an_sql_row(daemon):
    submit(daemon, "sql", after_hops(100))
    assert "loop" in failure(daemon)


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\r\n\r\n", "\u2028", "\x0b", "\x85"])
def test_a_line_break_in_an_sql_subject_stays_text(route, line_break):
    recipient = route.new_recipient()
    route.daemon.insert(to_address=recipient, subject=f"Hello{line_break}X-Added: yes")
    message = route.mail_for(recipient).message
    assert "X-Added" not in message
    assert "X-Added: yes" in message["Subject"]
    assert text_of(message) == "Hello.\n"


def test_an_encoded_line_break_in_an_sql_subject_adds_no_header(route):
    recipient = route.new_recipient()
    route.daemon.insert(to_address=recipient, subject="=?utf-8?q?a=0D=0AX-Added:_yes?=")
    assert b"\nX-Added" not in route.mail_for(recipient).data


@pytest.mark.parametrize("column", ["from_address", "to_address"])
@pytest.mark.parametrize(
    "address",
    [
        "a@example.org\r\nX-Added: yes",
        "a@example.org>\r\nRCPT TO:<added@example.org",
        '"Name\r\nX-Added: yes" <a@example.org>',
        "=?utf-8?q?a=0D=0AX-Added:_yes?= <a@example.org>",
    ],
)
def test_a_line_break_in_an_sql_address_adds_no_header_or_command(daemon, relay, column, address):
    daemon.insert(**{column: address})
    daemon.wait_for(lambda: relay.mails or daemon.rows(state="failed"))
    assert "RCPT TO:<added@example.org>" not in relay.commands
    assert not any(b"\nX-Added" in mail.data for mail in relay.mails)


@pytest.mark.parametrize("content_type", ["text/plain", "text/html"])
def test_sql_text_reads_the_same_whatever_it_holds(any_route, content_type):
    recipient = any_route.new_recipient()
    text = "Bcc: text\n.\nGröße " + "x" * 1200 + "\n"
    any_route.daemon.insert(to_address=recipient, subject="Größe", message=text, content_type=content_type)
    mail = any_route.mail_for(recipient)
    assert (header_text(mail, "Subject"), text_of(mail.message)) == ("Größe", text)
    assert mail.message.get_content_type() == content_type
