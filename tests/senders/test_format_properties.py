"""Properties of the parsers and of message repair, over generated input."""

import contextlib
import email
import email.policy
import itertools
import re
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from senders.ways import HEAD, RECEIVED, below_received, stuffed

import mailqueued


def made_of(*pieces, other=None, most=30):
    piece = st.sampled_from(pieces) | other if other is not None else st.sampled_from(pieces)
    return st.lists(piece, max_size=most).map(pieces[0][:0].join)


ANY_MESSAGE = made_of(
    *(b"\r\n", b"\n", b"\r", b"\r\n\r\n", b".", b"\r\n.\r\n", b"\0", b"\xe4", "ö".encode(), b"x" * 600, b" " * 600),
    *(b" ", b"\t", b'"', b"<", b">", b",", b";", b"=?utf-8?q?a=0D=0Ab?=", b"root", b"a@example.com"),
    *(b"\nFrom: ", b"\nTo: ", b"Subject: ", b"DKIM-Signature: ", b"Content-Type: text/plain; name="),
    *(b"Content-Type: multipart/mixed; boundary=b\n\n--b\n", b"\n--b\n", b"\n--b--\n"),
    *(b"Content-Type: message/rfc822\n\n", b"Content-Transfer-Encoding: base64\n"),
    other=st.binary(max_size=4),
)
TEXT = made_of("\r\n", ".", " ", "=", "=41", "ö", "€", "\0", "-", "word", "x" * 600, most=12)
LINE = made_of(b".", b" ", b"\t", b"word", b"From ", b":", b"x" * 99, most=10)
WELL_FORMED = st.builds(
    lambda values, lines: HEAD + b"".join(b"X-Any:%s\r\n" % v for v in values) + b"\r\n".join([b"", *lines, b""]),
    st.lists(LINE, max_size=3),
    st.lists(LINE, max_size=8),
)
CUTS = st.lists(st.integers(0, 100))
ROUTER = mailqueued.Router(mailqueued.Settings(queue=mailqueued.QueueSettings(), aliases={"*": ("ops@example.org",)}))


def prepared(raw, smtputf8=False):
    mail = mailqueued.prepare(
        raw, "app@example.com", ["user@example.org"], trace="by test", host="test", now=0, smtputf8=smtputf8
    )
    return mail.head, bytes(mail.body)


def downgraded(head, body):
    head, pieces = mailqueued.seven_bit_message(mailqueued.ascii_head(head), body)
    return head + b"".join(pieces)


def rewritten(head):
    job = SimpleNamespace(head=head, rows={1: mailqueued.Recipient("root", "ops@example.org")}, inbox="in@example.com")
    return ROUTER.rewrite_head(job, "noreply@example.com")


def assert_legal(message):
    assert re.fullmatch(rb"(?:[^\r\n\0]{0,998}\r\n)*", message)


def cut(data, cuts):
    edges = sorted({0, len(data), *(at for at in cuts if at < len(data))})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


@settings(max_examples=500)
@given(ANY_MESSAGE, st.booleans())
def test_any_bytes_are_refused_or_made_legal(raw, smtputf8):
    with contextlib.suppress(mailqueued.BadMail):
        head, body = prepared(raw, smtputf8)
        assert_legal(head + body)
        head = rewritten(head)
        assert_legal(head + body)
        assert_legal(downgraded(head, body))
        assert downgraded(head, body).isascii()


@settings(max_examples=40)
@given(ANY_MESSAGE)
def test_any_bytes_reach_the_relay_as_one_legal_mail(route_7bit, raw):
    mail = route_7bit.carry(HEAD + b"\r\n" + raw + b"\r\nthe end\r\n")
    assert_legal(mail.data)
    assert mail.message.get_payload(decode=True).endswith(b"\r\nthe end\r\n")


@settings(max_examples=40)
@given(WELL_FORMED)
def test_generated_well_formed_mail_is_unchanged(route, message):
    assert below_received(route.carry(message)) == message


def test_dots_survive_wherever_a_stored_piece_ends(route):
    for shift in range(5):
        message = HEAD + b"\r\n" + b"x" * shift + b"\r\n" + b".\r\n" * (mailqueued.PIECE // 2)
        assert below_received(route.carry(message)) == message


@pytest.mark.parametrize(("ends", "lines"), [(b"\r\n", 1), (b"\n", 1), (b"\r", 1), (b"\r\r\n", 1), (b"\r\n\n", 2)])
def test_line_ends_are_mended_wherever_a_checked_block_ends(ends, lines):
    for length in range(2**15 - 4, 2**15 + 3):
        assert mailqueued.with_crlf(b"x" * length + ends + b"y\r\n") == b"x" * length + b"\r\n" * lines + b"y\r\n"


def text_part(text):
    return b"Content-Type: text/plain; charset=utf-8\r\n\r\n" + text.encode() + b"\r\n", [text + "\r\n"]


def container(parts):
    depth = max(data.count(b"multipart/") for data, _ in parts)
    body = b"".join(b"--b%d\r\n%s\r\n" % (depth, data) for data, _ in parts) + b"--b%d--\r\n" % depth
    head = b"Content-Type: multipart/mixed; boundary=b%d\r\n\r\n" % depth
    return head + body, [text for _, texts in parts for text in texts]


def enclosure(part):
    return b"Content-Type: message/rfc822\r\n\r\n" + part[0], part[1]


TREES = st.recursive(
    TEXT.map(text_part),
    lambda parts: st.lists(parts, min_size=1, max_size=3).map(container) | parts.map(enclosure),
    max_leaves=6,
)


@settings(max_examples=300)
@given(TREES)
def test_repair_and_downgrade_leave_the_decoded_text_unchanged(tree):
    head, body = prepared(HEAD + tree[0])
    for message in (head + body, downgraded(head, body)):
        leaves = [part for part in email.message_from_bytes(message).walk() if not part.is_multipart()]
        assert [leaf.get_payload(decode=True).decode() for leaf in leaves] == tree[1]


@settings(max_examples=300)
@given(made_of(" ", "  ", "\t", "ö", "word", "x" * 600, "_", "?", most=12).map(str.strip))
def test_a_repaired_subject_reads_the_same(subject):
    head, _ = prepared(f"Subject: x{subject}\r\n".encode())
    message = email.message_from_bytes(RECEIVED.sub(b"", head), policy=email.policy.default)
    assert message["Subject"] == f"x{subject}"


def read_data(chunks):
    reader, content = mailqueued.DataReader(), b""
    for index, chunk in enumerate(chunks):
        data, rest = reader.feed(chunk)
        content += data
        if rest is not None:
            return content, rest + b"".join(chunks[index + 1 :])
    return None


STREAMS = made_of(b"\r", b"\n", b"\r\n", b".", b"\r\n.", b"a")


@settings(max_examples=300)
@given(STREAMS, STREAMS, CUTS)
def test_the_data_reader_returns_what_was_sent_however_it_is_split(text, rest, cuts):
    message = text and text + b"\r\n"
    stream = stuffed(message) + rest
    for chunks in ([stream], cut(stream, cuts), cut(stream, range(len(stream)))):
        assert read_data(chunks) == (message, rest)


@settings(max_examples=300)
@given(STREAMS, CUTS)
def test_the_data_reader_reads_any_stream_the_same_however_it_is_split(stream, cuts):
    assert read_data(cut(stream, cuts)) == read_data([stream])
    assert (read_data([stream]) is not None) == (b"\r\n.\r\n" in b"\r\n" + stream)


@settings(max_examples=300)
@given(made_of(b"250 ok\r\n", b"250-more\r\n", b"451-", b"354", b" ", b"\r", b"\n", "ö".encode(), b"\xff"), CUTS)
@example(b"250-" + b"x" * mailqueued.MAX_REPLY + b"\r\n250 ok\r\n", [10, mailqueued.MAX_REPLY + 1])
def test_the_reply_parser_gives_the_same_replies_however_the_input_is_split(stream, cuts):
    parser = mailqueued.ReplyParser()
    replies = [reply for chunk in cut(stream, cuts) for reply in parser.feed(chunk)]
    assert replies == mailqueued.ReplyParser().feed(stream)


@pytest.mark.parametrize(
    "parse",
    [lambda text: mailqueued.parse_recipients([text]), lambda text: [mailqueued.parse_path("TO", f"TO:{text}")[0]]],
    ids=["list", "path"],
)
@settings(max_examples=300)
@given(made_of("a", "b.c", "a@b.c", "ö", *'@.<>"\\ ,:()[]\r\n\0', most=8))
def test_an_address_that_is_taken_is_one_line_in_standard_form(parse, text):
    try:
        addresses = parse(text)
    except mailqueued.BadMail:
        return
    for address in addresses:
        assert address.isprintable()
        assert mailqueued.parse_path("TO", f"TO:<{address}>") == (address, {})
