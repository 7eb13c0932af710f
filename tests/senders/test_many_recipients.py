"""One mail for thousands, under the default settings."""

import smtplib

import pytest
from harness.ports import HOST
from senders.ways import HEAD, MB, peak_memory, reset_peak_memory

MESSAGE = HEAD + b"\r\nHi\r\n"


def people(count):
    return [f"person{number}@example.org" for number in range(count)]


def offer(client, recipients):
    """Pipeline the RCPTs, and return the codes of the replies."""
    codes = []
    for at in range(0, len(recipients), 500):
        some = recipients[at : at + 500]
        client.write("".join(f"RCPT TO:<{each}>\r\n" for each in some).encode())
        codes += [client.reply()[:3] for _ in some]
    return codes


@pytest.mark.parametrize("way", ["smtplib", "sendmail", "sql"])
def test_each_of_5000_blind_copies_arrives_once(make_relay, make_daemon, way):
    relay = make_relay(max_recipients=100)
    daemon, recipients = make_daemon(relay), people(5000)
    if way == "smtplib":  # Django sends like this, and does not look at the result.
        with smtplib.SMTP(HOST, daemon.port, "client.test") as client:
            client.sendmail("app@example.com", recipients, MESSAGE)
    elif way == "sendmail":
        daemon.sendmail("-t", input="From: app@example.com\nBcc: " + ",\n ".join(recipients) + "\n\nHi\n")
    else:
        daemon.insert(to_address=", ".join(recipients), message=MESSAGE, content_type="message/rfc822")
    daemon.wait_until_empty(120)
    assert sorted(relay.recipients) == sorted(recipients)
    assert not any(b"person" in mail.data for mail in relay.mails)


def test_50000_recipients_are_served_in_little_memory_and_one_more_is_refused(daemon, relay, connect):
    daemon.wait_for_event("sent", id=daemon.send())
    before, recipients, client = reset_peak_memory(daemon), people(50_000), connect(daemon.port)
    client.codes("EHLO client.test", "MAIL FROM:<app@example.com>")
    assert offer(client, [*recipients, "late@example.org"]) == ["250"] * 50_000 + ["452"]
    assert client.codes("DATA", MESSAGE + b".") == ["354", "250"]
    daemon.wait_until_empty(150)
    assert sorted(relay.recipients[1:]) == sorted(recipients)
    assert peak_memory(daemon) - before < 40 * MB
    assert (daemon.metric("sent_total"), daemon.metric("log_dropped_total")) == (50_001, 0)


@pytest.mark.parametrize("ending", [["DATA", "Hi\r\n."], ["RSET"], ["EHLO again"], ["QUIT"], []], ids=str)
def test_the_refusals_of_one_transaction_make_one_log_line(make_daemon, relay, connect, ending):
    daemon = make_daemon(relay, {"ingress": {"max_recipients": 10}})
    client = connect(daemon.port)
    client.codes("EHLO client.test", "MAIL FROM:<app@example.com>")
    assert offer(client, people(4010)) == ["250"] * 10 + ["452"] * 4000
    client.codes(*ending)
    client.close()
    daemon.wait_for_event("rejected")
    daemon.stop()
    (line,) = daemon.events("rejected")
    assert (line["reason"], line["recipients"], line["from"]) == ("recipients", "4000", "app@example.com")


def test_refused_addresses_are_counted_and_not_kept(daemon, connect):
    before, client = reset_peak_memory(daemon), connect(daemon.port)
    client.codes("EHLO client.test", "MAIL FROM:<app@example.com>")
    assert set(offer(client, [f"{'x' * 1000}{number}@" for number in range(20_000)])) == {"553"}
    client.say("RSET")
    assert daemon.wait_for_event("rejected")["recipients"] == "20000"
    assert daemon.metric("rejected_total", reason="address") == 20_000
    assert peak_memory(daemon) - before < 10 * MB
