"""Mail that its sender has signed with DKIM still verifies at the relay, or the log says why not."""

import base64

import dkim
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from senders.ways import HEAD, below_received, delivered, submit

SIGNED_FIELDS = "from to subject date message-id mime-version content-type content-transfer-encoding reply-to"


class Signer:
    def __init__(self):
        key = rsa.generate_private_key(65537, 2048)
        pem, der = serialization.Encoding.PEM, serialization.Encoding.DER
        self._key = key.private_bytes(pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
        public = key.public_key().public_bytes(der, serialization.PublicFormat.SubjectPublicKeyInfo)
        self._record = b"v=DKIM1; k=rsa; p=" + base64.b64encode(public)

    def sign(self, message, fields=SIGNED_FIELDS):
        """Fields that are absent are signed as absent, as careful signers do."""
        options = {"canonicalize": (b"simple", b"simple"), "include_headers": fields.encode().split()}
        return dkim.sign(message, b"app", b"example.com", self._key, **options) + message

    def verifies(self, mail):
        return dkim.verify(mail.data, dnsfunc=lambda *_, **__: self._record)


@pytest.fixture(scope="module")
def signer():
    return Signer()


def has_logged_a_break(route, mail):
    row = route.daemon.wait_for_event("sent", to=mail.recipients[0])
    return bool(route.daemon.events("signature_broken", id=row["id"]))


CARRIABLE = {
    "plain": HEAD + b"Subject:  two  spaces \r\n\r\nHi \r\n.\r\n\r\n",
    "UTF-8 with no MIME fields": HEAD + "\r\nGröße\r\n".encode(),
    "UTF-8 with no charset": HEAD + "Content-Type: text/html\r\n\r\nGröße\r\n".encode(),
    "Latin-1 with no charset": HEAD + "\r\nGröße\r\n".encode("latin-1"),
    "raw UTF-8 subject": HEAD + "Subject: Größe\r\n\r\nHi\r\n".encode(),
    "no Date or Message-ID": b"From: app@example.com\r\nTo: user@example.org\r\n\r\nHi\r\n",
    "no body": HEAD + b"\r\n",
}


@pytest.mark.parametrize("name", CARRIABLE)
def test_signed_mail_that_smtp_can_carry_is_unchanged_and_verifies(route, way, signer, name):
    message = signer.sign(CARRIABLE[name])
    mail = route.carry(message, way)
    assert mail.data.endswith(b"\r\n" + message)
    assert signer.verifies(mail)
    assert not has_logged_a_break(route, mail)


@pytest.mark.parametrize(
    "change",
    [
        lambda message: message.replace(b"\r\n", b"\n"),
        lambda message: b"Bcc: hidden@example.org\r\nX-Mailqueued-Priority: high\r\n" + message,
        lambda message: b"From app@example.com\r\n" + message,
        lambda message: b"X-Long: " + b"word " * 300 + b"\r\n" + message,
    ],
    ids=["LF line ends", "fields to remove", "mbox line", "long field"],
)
def test_a_repair_of_what_is_not_signed_leaves_the_signature_valid(route, way, signer, change):
    mail = route.carry(change(signer.sign(HEAD + b"\r\nHi\r\n")), way)
    assert signer.verifies(mail)
    assert not has_logged_a_break(route, mail)


def test_a_missing_date_is_added_if_its_absence_is_not_signed(route, way, signer):
    mail = route.carry(signer.sign(b"From: app@example.com\r\n\r\nHi\r\n", "from"), way)
    assert mail.message["Date"] and mail.message["Message-ID"]
    assert signer.verifies(mail)


def test_aliases_and_default_from_leave_other_signed_mail_alone(make_daemon, relay, signer):
    daemon = make_daemon(relay, {"queue": {"default_from": "host@example.com"}, "aliases": {"*": "ops@example.org"}})
    message = signer.sign(HEAD.replace(b"To: user", b"To:   a@example.org ,\r\n\tuser") + b"\r\nHi\r\n")
    daemon.send(message, sender="www-data", to="root")
    assert below_received(delivered(daemon, relay)[0]) == message


@pytest.mark.parametrize(
    "rest", [b"\r\n" + b"x" * 1200, b"Subject: Gr\xf6\xdfe\r\n\r\nHi"], ids=["long line", "Latin-1"]
)
def test_a_repair_that_breaks_the_signature_is_logged(route, way, signer, rest):
    mail = route.carry(signer.sign(HEAD + rest + b"\r\n"), way)
    assert not signer.verifies(mail)
    assert has_logged_a_break(route, mail)


@pytest.mark.parametrize("name", ["UTF-8 with no MIME fields", "raw UTF-8 subject"])
def test_encoding_for_a_7bit_relay_is_logged_as_a_break(route_7bit, signer, name):
    mail = route_7bit.carry(signer.sign(CARRIABLE[name]))
    assert mail.data.isascii()
    assert has_logged_a_break(route_7bit, mail)


def test_rewriting_a_signed_from_is_logged_as_a_break(make_daemon, relay, signer):
    daemon = make_daemon(relay.settings(rewrite_from="noreply@example.net"))
    submit(daemon, "smtp", signer.sign(HEAD + b"\r\nHi\r\n"))
    assert not signer.verifies(delivered(daemon, relay)[0])
    assert daemon.wait_for_event("signature_broken")["message_id"] == "<1@example.com>"


def test_repairing_unsigned_mail_logs_no_break(route):
    assert not has_logged_a_break(route, route.carry(HEAD + b"\r\n" + b"x" * 1200 + b"\r\n"))
