"""However a client's bytes are cut into packets, the dialogue is the same."""

import contextlib
import itertools
import re
import socket

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from senders.dialogue import Dialogue, b64
from senders.ways import delivered, text_of

from mailqueued import MAX_COMMAND

SCRIPT = [
    ("EHLO client.test", "250"),
    ("NOOP", "250"),
    ("MAIL FROM:<app@example.com>", "250"),
    ("RCPT TO:<forgotten@example.org>", "250"),
    ("RSET", "250"),
    ("DATA", "503"),
    ("BOGUS", "500"),
    ("AUTH LOGIN", "334"),
    ("MAIL FROM:<app@example.com>", "501"),  # Not base64.
    ("AUTH LOGIN", "334"),
    (b64("app"), "334"),
    ("QUIT", "235"),  # A password in base64.
    ("NOOP ".ljust(MAX_COMMAND, "x"), "250"),
    ("NOOP ".ljust(MAX_COMMAND + 1, "x"), "500"),
    ("NOOP ".ljust(MAX_COMMAND + 2, "x") + "QUIT", "500"),
    ("MAIL FROM:<app@example.com>", "250"),
    ("NOOP", "250"),
    ("RCPT TO:<one@example.org>", "250"),
    ("DATA", "354"),
    ("Subject: One\r\n\r\n..\r\nQUIT\r\n..x\r\n.", "250"),
    ("", "500"),
    ("MAIL FROM:<app@example.com>", "250"),
    ("RCPT TO:<two@example.org>", "250"),
    ("DATA", "354"),
    ("Subject: Two\r\n\r\nHi\r\n.", "250"),
    ("NOOP", "250"),
    ("QUIT", "221"),
]
STREAM = "".join(f"{line}\r\n" for line, _ in SCRIPT).encode()
# Every offset but those deep within the padding.
OFFSETS = [at for at in range(1, len(STREAM)) if STREAM[max(at - 25, 0) : at + 25].strip(b"x")]


def replies_to_pieces(daemon, bystander, cuts):
    with Dialogue(daemon.port) as client:
        client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start, end in itertools.pairwise([0, *sorted(cuts), len(STREAM)]):
            client.write(STREAM[start:end])
            bystander.say("NOOP")  # A turn of the daemon's loop, so that it reads the piece alone.
        return [re.sub(r"queued as \d+", "queued", reply) for reply in iter(client.reply, "")]


def test_a_dialogue_draws_the_same_replies_and_queues_the_same_mail_however_it_is_split(daemon, relay, connect):
    bystander = connect(daemon.port)

    def outcome(cuts):
        relay.mails.clear()
        replies = replies_to_pieces(daemon, bystander, cuts)
        assert [reply[:3] for reply in replies] == [code for _, code in SCRIPT]
        return replies, sorted((mail.recipients, text_of(mail.message)) for mail in delivered(daemon, relay, 2))

    whole = outcome([])
    assert whole[1] == [(["one@example.org"], ".\nQUIT\n.x\n"), (["two@example.org"], "Hi\n")]

    @settings(max_examples=100)
    @example(set(OFFSETS))
    @example({line.end() for line in re.finditer(b"\n", STREAM[:-1])})
    @given(st.sets(st.sampled_from(OFFSETS), min_size=1, max_size=40))
    def check(cuts):
        assert outcome(cuts) == whole

    check()


@pytest.mark.parametrize("before", [[], ["AUTH LOGIN"]], ids=["command", "login"])
@pytest.mark.parametrize("tail", ["MAIL FROM:<app@example.com>", "RSET"])
def test_the_end_of_an_overlong_line_is_not_a_command(route, client, connect, before, tail):
    bystander = connect(route.daemon.port)
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.codes(*before)
    client.write(b"x" * 3 * MAX_COMMAND)
    bystander.codes("NOOP", "NOOP")
    with contextlib.suppress(ConnectionError):  # The daemon may hang up instead.
        client.write(f"{tail}\r\n".encode())
        bystander.codes("NOOP", "NOOP")
        client.write(b"QUIT\r\n")
    codes = [reply[:3] for reply in iter(client.reply, "")]
    assert codes[0] in ("500", "501")
    assert codes[1:] in (["221"], [])
