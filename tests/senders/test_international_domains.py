"""IDNA 2008 (RFC 5891), with the mapping of UTS 46 that lets people type a name as they like."""

import pytest
from senders.ways import HEAD, delivered, submit

DOMAINS = {
    "straße.example": "xn--strae-oqa.example",  # IDNA 2003 made this strasse.example, which is someone else.
    "βόλος.example": "xn--nxasmm1c.example",
    "BÜCHER.example": "xn--bcher-kva.example",
    "bu\N{COMBINING DIAERESIS}cher.example": "xn--bcher-kva.example",
    "例え\N{IDEOGRAPHIC FULL STOP}example": "xn--r8jz45g.example",
    "\N{FULLWIDTH LATIN SMALL LETTER A}b.example": "ab.example",
    "ශ්\N{ZERO WIDTH JOINER}රී.example": "xn--10cl1a0b660p.example",
}
FORBIDDEN = {
    "symbol": "\N{SNOWMAN}.example",
    "stray joiner": "a\N{ZERO WIDTH JOINER}b.example",
    "leading mark": "\N{COMBINING DIAERESIS}a.example",
    "leading hyphen": "-ü.example",
    "mixed directions": "a\N{HEBREW LETTER ALEF}.example",
    "empty label": "ü..example",
    "maps to @": "ü\N{FULLWIDTH COMMERCIAL AT}b.example",
}


@pytest.mark.parametrize(
    ("way", "domain"),
    [*(("smtp", each) for each in DOMAINS), ("sendmail", "straße.example"), ("sql", "straße.example")],
)
def test_a_domain_goes_out_as_idna_2008_has_it(route_7bit, way, domain):
    local = route_7bit.new_recipient().partition("@")[0]
    written, expected = f"{local}@{domain}", f"{local}@{DOMAINS[domain]}"
    submit(route_7bit.daemon, way, f"To: {written}\r\n\r\nHi\r\n".encode(), sender=written, to=written)
    mail = route_7bit.mail_for(expected)
    assert (mail.sender, mail.message["To"]) == (expected, expected)


@pytest.mark.parametrize("name", FORBIDDEN)
def test_a_domain_that_idna_2008_forbids_is_refused(client, name):
    assert client.codes("MAIL FROM:<a@example.com> SMTPUTF8", f"RCPT TO:<a@{FORBIDDEN[name]}>") == ["250", "553"]


def test_both_forms_of_a_domain_are_one_recipient(daemon, relay):
    daemon.sendmail("-t", "a@straße.example", "a@xn--strae-oqa.example", input=HEAD + b"\r\nHi\r\n")
    assert delivered(daemon, relay)[0].recipients == ["user@example.org", "a@xn--strae-oqa.example"]


def test_the_settings_may_name_a_domain_in_either_form(make_daemon, relay):
    aliases = {"@straße.example": "ops@bücher.example", "info@xn--bcher-kva.example": "desk@example.org"}
    daemon = make_daemon(relay, {"aliases": aliases})
    daemon.insert(to_address="a@xn--strae-oqa.example, info@bücher.example")
    assert sorted(delivered(daemon, relay)[0].recipients) == ["desk@example.org", "ops@xn--bcher-kva.example"]
