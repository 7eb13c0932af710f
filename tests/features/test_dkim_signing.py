"""Mail is signed by its From domain, as it leaves, and both verifiers accept it."""

import concurrent.futures
import random
import time
from pathlib import Path

import dkim
import pytest
from features.signatures import INVALID, VALID, pem_of, sign_with, signatures_of
from harness.daemon import patched
from senders.ways import HEAD, RECEIVED, WAYS, Route

SEVEN_BIT = ("PIPELINING", "SIZE")
PLAIN = HEAD + b"Subject: Hello\r\n\r\nHello.\r\n"
REPAIRED = {
    "bare line ends": PLAIN.replace(b"\r\n", b"\n") + b"one\rtwo\n",
    "no From, Date or Message-ID": b"Subject: Hello\r\n\r\nHello.\r\n",
    "no header": b"Just some text.\r\n",
    "no body": HEAD,
    "Bcc": b"Bcc: hidden@example.org\r\nX-Mailqueued-Priority: high\r\n" + PLAIN,
    "long line": PLAIN + b"x" * 5000 + b"\r\n",
    "long subject": HEAD + b"Subject: " + b"word " * 400 + b"\r\n\r\nHello.\r\n",
    "Latin-1": HEAD + b"Subject: Gr\xfc\xdfe\r\n\r\nGr\xfc\xdfe\r\n",
    "UTF-8": HEAD + "Subject: Grüße\r\n\r\nGrüße\r\n".encode(),
    "NUL": PLAIN + b"a\0b\r\n",
}


def test_a_signature_is_rsa_sha256_relaxed_and_the_only_change(signing, keys):
    mail = signing.carry(PLAIN)
    keys.assert_signed(mail)
    (tags,) = signatures_of(mail.data)
    assert (tags["v"], tags["a"], tags["c"], tags["s"]) == ("1", "rsa-sha256", "relaxed/relaxed", "mail")
    assert "l" not in tags
    assert mail.data[RECEIVED.search(mail.data).end() :] == PLAIN


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"From: app@", b"From: boss@"),
        (b"To: user@", b"To: other@"),
        (b"Subject: Hello", b"Subject: Goodbye"),
        (b"4 Jan 2027 10:00", b"5 Jan 2027 10:00"),
        (b"<1@example.com>", b"<2@example.com>"),
        (b"Hello.\r\n", b"Hello.\r\nMore.\r\n"),
    ],
    ids=["From", "To", "Subject", "Date", "Message-ID", "body"],
)
def test_a_later_change_breaks_the_signature(signing, keys, old, new):
    assert keys.verdicts(signing.carry(PLAIN).data.replace(old, new)) == INVALID


def test_from_is_oversigned(signing, keys):
    data = signing.carry(PLAIN).data
    assert signatures_of(data)[0]["h"].lower().split(":").count("from") == 2
    assert keys.verdicts(b"From: boss@example.com\r\n" + data) == INVALID


def test_what_relays_do_on_the_way_does_not_break_it(signing, keys):
    data = signing.carry(PLAIN).data.replace(b"Subject: Hello", b"SUBJECT:\r\n\tHello ")
    assert keys.verdicts(b"Received: by the next relay\r\n" + data + b"\r\n") == VALID


def test_the_fields_of_one_click_unsubscription_are_covered(signing):
    """RFC 8058 4 demands it."""
    fields = b"List-Unsubscribe: <https://example.com/u>\r\nList-Unsubscribe-Post: List-Unsubscribe=One-Click\r\n"
    covered = signatures_of(signing.carry(fields + PLAIN).data)[0]["h"].lower().split(":")
    assert {"list-unsubscribe", "list-unsubscribe-post"} <= set(covered)


@pytest.mark.parametrize("way", WAYS)
def test_mail_from_every_way_in_is_signed(signing, keys, way):
    keys.assert_signed(signing.carry(PLAIN, way))


def test_a_row_of_plain_columns_is_signed(signing, keys):
    signing.daemon.insert(to_address=(recipient := signing.new_recipient()), subject="Grüße", message="Grüße\n")
    keys.assert_signed(signing.mail_for(recipient))


@pytest.mark.parametrize("name", REPAIRED)
def test_repaired_mail_verifies_in_both_forms(signing, signing_7bit, keys, name):
    keys.assert_signed(signing.carry(REPAIRED[name]))
    keys.assert_signed(mail := signing_7bit.carry(REPAIRED[name]))
    assert mail.data.isascii()


@pytest.mark.parametrize(
    "fields",
    [
        b"".join(b"Cc: user%d@example.org\r\n" % number for number in range(200)),
        b"List-a;b=c: A legal name, which cannot stand in a tag\r\n",
        b"List-" + b"x" * 990 + b":\r\n",
        "Subject: à\u00a0\u2003Å \r\n".encode(),
    ],
    ids=["many fields", "semicolon in a name", "longest name", "UTF-8 with bytes that are Latin-1 spaces"],
)
def test_an_unusual_header_verifies(signing, keys, fields):
    signing.daemon.send(fields + PLAIN, to=(recipient := signing.new_recipient()), options=["SMTPUTF8"])
    keys.assert_signed(signing.mail_for(recipient))


@pytest.mark.parametrize(
    ("author", "domain"),
    [
        ("shop@example.net", "example.net"),
        ("Shop <shop@EXAMPLE.Net>", "example.net"),
        ('"app@example.com" <shop@example.net>', "example.net"),
        ("Shop\r\n <shop@example.net> (app@example.com)", "example.net"),
        ("shop@example.net, orders@example.net", "example.net"),
        ("root", "example.com"),
        ("shop@example.org", None),
        ("shop@news.example.com", None),
        ("shop@notexample.com", None),
    ],
)
def test_the_from_field_and_not_the_envelope_chooses_the_key(signing, keys, author, domain):
    mail = signing.carry(PLAIN.replace(b"app@example.com", author.encode()), sender="app@example.com")
    if domain:
        keys.assert_signed(mail, domain)
    else:
        assert signatures_of(mail.data) == []


def test_a_field_with_a_space_before_its_colon_is_kept_and_verifies(signing, keys):
    """dkimpy cannot parse this obsolete form (RFC 5322 4.5), so OpenDKIM alone judges."""
    data = signing.carry(PLAIN.replace(b"Subject:", b"Subject :")).data
    assert b"\r\nSubject : Hello\r\n" in data
    assert "succeeded" in keys.opendkim_says(data)


def test_a_signature_that_the_mail_came_with_stays_valid(signing, keys):
    theirs = dkim.sign(PLAIN, b"mail", b"example.net", pem_of(keys.private["example.net"]))
    data = signing.carry(theirs + PLAIN).data
    assert [tags["d"] for tags in signatures_of(data)] == ["example.com", "example.net"]
    assert keys.verdicts(data) == VALID
    assert keys.dkimpy_accepts(data, index=1)


def test_each_relay_signs_its_own_from_and_its_own_form(make_daemon, make_relay, keys):
    first, spare = make_relay(), make_relay(extensions=SEVEN_BIT)
    daemon = make_daemon([first, spare.settings(rewrite_from="noreply@example.net")], start=False)
    sign_with(daemon, keys.table(), keys.table("example.net")).start()
    first.fault("dot", "550 5.4.5 Daily user sending limit exceeded")
    mail = Route(daemon, spare).carry(REPAIRED["UTF-8"])
    assert (mail.message["From"], mail.data.isascii()) == ("noreply@example.net", True)
    assert len(signatures_of(mail.data)) == 1
    keys.assert_signed(mail, "example.net")


def test_aliases_and_a_redirect_come_before_the_signature(make_daemon, relay, keys):
    config = {"aliases": {"root": "ops@example.org"}, "queue": {"redirect_to": "inbox@example.org"}}
    daemon = sign_with(make_daemon(relay, config, start=False), keys.table()).start()
    daemon.wait_for_event("sent", id=daemon.send(to="root"))
    assert (relay.recipients, relay.mails[0].message["To"]) == (["inbox@example.org"], "ops@example.org")
    keys.assert_signed(relay.mails[0])


def test_a_report_and_a_test_mail_are_signed(make_daemon, relay, keys):
    config = {"queue": {"bounce_to": "ops@example.org", "default_from": "host@example.com"}}
    daemon = sign_with(make_daemon(relay, config, start=False), keys.table()).start()
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == "gone@example.org")
    daemon.send(to="gone@example.org")
    daemon.wait_for(lambda: relay.mails)
    daemon.run("check", "--send-to", "you@example.org")
    assert relay.recipients == ["ops@example.org", "you@example.org"]
    for mail in relay.mails:
        keys.assert_signed(mail)


def test_an_international_domain_signs_under_its_ascii_name(make_daemon, relay, keys):
    daemon = sign_with(
        make_daemon(relay, start=False), keys.table("xn--bcher-kva.example") | {"domain": "bücher.example"}
    )
    route = Route(daemon.start(), relay)
    for domain in ("bücher.example", "xn--bcher-kva.example"):
        mail = route.carry(PLAIN.replace(b"app@example.com", f"app@{domain}".encode()))
        keys.assert_signed(mail, "xn--bcher-kva.example")


def test_large_8_bit_text_verifies_in_both_forms(signing, signing_7bit, keys):
    """Runs of spaces, empty lines and dots fall on every kind of boundary between the pieces that it is read in."""
    pieces = ["\r\n", "\r\n\r\n\r\n", " \r\n", "\r\n.", " " * 40, "\t", "ö", "word"]
    message = PLAIN + "".join(random.Random(1).choices(pieces, k=400_000)).encode() + b"end" + b" \r\n" * 200_000
    for route in (signing, signing_7bit):
        keys.assert_signed(route.carry(message))


def processor_ticks(stat_file):
    return sum(map(int, stat_file.read_text().rpartition(")")[2].split()[11:13]))


def test_a_25_mb_mail_verifies_and_does_not_block_the_loop(make_daemon, relay, keys):
    """The loop's thread may use only a part of the processor time between a command and its reply."""
    daemon = sign_with(make_daemon(relay, start=False), keys.table()).start()
    process = Path(f"/proc/{daemon.process.pid}")
    daemon.run("pause")
    daemon.send(PLAIN + ((b"x" * 37 + b" \t ") * 20 + b"\r\n") * 31_200)
    at_start, longest = processor_ticks(process / "stat"), 0
    loop = process / "task" / process.name / "stat"
    with daemon.smtp() as client, concurrent.futures.ThreadPoolExecutor() as pool:
        resumed = pool.submit(daemon.run, "resume")
        while not relay.mails and not daemon.events("deferred"):
            before = processor_ticks(loop)
            client.noop()
            longest = max(longest, processor_ticks(loop) - before)
            time.sleep(0.01)  # Or the commands themselves would make up most of the total.
        resumed.result()
    assert longest < (processor_ticks(process / "stat") - at_start) / 2
    keys.assert_signed(relay.mails[0])


@pytest.mark.parametrize("module", ["cryptography", "cryptography.hazmat.bindings._rust"], ids=["missing", "broken"])
def test_a_library_that_cannot_be_loaded_is_named_before_any_mail_needs_it(make_daemon, relay, module):
    table = {"domain": "example.com", "selector": "mail", "key_file": "key.pem"}
    daemon = make_daemon(relay, start=False, program=patched(f"sys.modules[{module!r}] = None"))
    done = sign_with(daemon, table).run("check", check=False)
    assert (done.returncode, "'.[dkim]'" in done.stderr) == (78, True)
