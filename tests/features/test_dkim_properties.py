"""Both verifiers accept the signature of generated mail, whatever repair and rewriting it has been through."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from senders.ways import HEAD

EXAMPLES = 60


def made_of(*pieces, most=20):
    return st.lists(st.sampled_from(pieces), max_size=most).map(b"".join)


# What relaxed canonicalization (RFC 6376 3.4) must treat specially, and what it must not mistake for white space.
SPACES = (b" ", b"  ", b"\t", b" \t ")
NAMES = st.sampled_from([b"Subject", b"SUBJECT", b"cc", b"Reply-To", b"References", b"List-Id", b"X-Any"])
VALUES = made_of(*SPACES, b"\r\n x", b"\r\n\tx", b"word", b":", b";", b"a@example.org", b"x" * 70, most=10)
FIELDS = st.lists(st.builds(lambda name, value: b"%s:%s\r\n" % (name, value), NAMES, VALUES), max_size=5).map(b"".join)
BODIES = made_of(*SPACES, b"\r\n", b"\r\n\r\n", b"\r\n.", b"word", b"From ", b"\x0b", b"\x0c", b"\x1c", b"x" * 40)
WELL_FORMED = st.builds(lambda above, below, body: above + HEAD + below + b"\r\n" + body, FIELDS, FIELDS, BODIES)

DAMAGE = (b"\n", b"\r", b"\r\n", b"\0", b"\xe4", b"\xa0", b"\x85", "ö".encode(), b"x" * 600, b" " * 600, b"\t", b".")
STRUCTURE = (
    *(b"\nSubject: ", b"\nCc: ", b"\nBcc: ", b"\n\n", b"\nContent-Transfer-Encoding: 8bit\n"),
    *(b"\nContent-Type: multipart/mixed; boundary=b\n\n--b\n", b"\n--b\n", b"\n--b--\n"),
    b"\nContent-Type: message/rfc822\n\n",
)
DAMAGED = made_of(*DAMAGE, *STRUCTURE, b"word").map(lambda rest: b"From: App <app@example.com>\nSubject: x" + rest)

DISPLAY_NAMES = made_of(b"Jo", b" ", "Ö".encode(), b"=?utf-8?q?J=C3=B6?=", b"a@example.com", b",", most=4)
ADDRESSES = st.sampled_from([b"root", b"cron@localhost", b"app@example.com", b"jo@example.org", b"a@example.net"])
AUTHORS = st.builds(lambda name, address: b'From: "%s" <%s>\r\n' % (name, address), DISPLAY_NAMES, ADDRESSES)


@settings(max_examples=2 * EXAMPLES)
@given(WELL_FORMED)
@example(HEAD + b"\r\n")
@example(HEAD + b"\r\n \r\n\t\r\n\r\n")
@example(HEAD + b"Subject:\r\n\r\n\r\n\r\n x \r\n")
def test_well_formed_mail_verifies(signing, keys, message):
    keys.assert_signed(signing.carry(message))


@pytest.fixture(scope="module", params=["signing", "signing_7bit"])
def route(request):
    return request.getfixturevalue(request.param)


@settings(max_examples=EXAMPLES)
@given(DAMAGED)
def test_repaired_mail_verifies(route, keys, message):
    keys.assert_signed(route.carry(message))


@settings(max_examples=EXAMPLES)
@given(AUTHORS | st.just(b""), FIELDS, BODIES)
def test_mail_with_a_rewritten_from_verifies_for_the_new_domain(rewriting, keys, author, fields, body):
    mail = rewriting.carry(author + fields + b"To: user@example.org\r\n\r\n" + body)
    assert "noreply@example.net" in mail.message["From"]
    keys.assert_signed(mail, "example.net")
