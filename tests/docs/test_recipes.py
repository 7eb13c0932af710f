"""Each recipe in docs/recipes.md, taken from the page and run, reaches its goal."""

import json
import random
import re

import pytest
from commands.webhook import Webhook
from harness.daemon import ROOT, patched
from harness.programs import need
from manual import blocks, sections

RECIPES = sections((ROOT / "docs/recipes.md").read_text())
TESTED = []


def follows(title):
    """Hand the test all the recipe's blocks, in order, as `steps`. It unpacks them, so a new one cannot go unrun."""
    TESTED.append(title)
    return pytest.mark.parametrize("steps", [blocks(RECIPES[title], r"\w+")], ids=["as_written"])


def test_every_recipe_has_a_test():
    assert sorted(TESTED) == sorted(RECIPES)


@follows("First, send one real mail")
def test_a_first_mail_goes_out_with_tls_and_a_login(reader, make_relay, steps):
    config, script = steps
    relay = make_relay(tls="starttls")
    reader.configure(config, relay)
    assert "running" in reader.run(script)
    reader.daemon.wait_for_event("sent")
    assert [(mail.message["Subject"], mail.sender, mail.recipients, mail.user) for mail in relay.mails] == [
        (subject, "server@example.com", ["you@example.org"], "server@example.com")
        for subject in ("mailqueued test", "Hello")
    ]


@follows("Send a newsletter beside urgent mail")
def test_urgent_mail_passes_a_newsletter_and_finds_quota_left(reader, relay, steps):
    config, script = steps
    daemon = reader.daemon.start()
    reader.configure(config, relay)
    daemon.run("reload")
    earlier = [f"earlier{n}@example.org" for n in range(1798)]
    daemon.send(b"X-Mailqueued-Priority: low\r\n\r\nThe day's first newsletter.\r\n", to=earlier)
    daemon.wait_until_empty()
    (reader.folder / "subscribers.txt").write_text("\r\n".join(f"reader{n}@example.org" for n in range(4)))

    listed = reader.run(script)

    daemon.wait_for_event("sent", to="user@example.org")
    daemon.wait_for_event("sent", to="reader1@example.org")
    assert sorted(relay.recipients[len(earlier) :]) == [
        "reader0@example.org",
        "reader1@example.org",
        "user@example.org",
    ]
    assert daemon.states() == {"reader2@example.org": "queued", "reader3@example.org": "queued"}
    assert "reader3@example.org" in listed


@follows("Send tomorrow")
def test_mail_for_tomorrow_waits_and_can_be_sent_or_dropped_before(reader, relay, steps):
    by_header, by_column, change_of_mind = steps
    daemon = reader.daemon.start()
    assert "Your appointment" in reader.run(by_header)
    daemon.sql(by_column)
    daemon.wait_for(lambda: len(daemon.rows(state="scheduled")) == 2)
    assert relay.mails == []

    reader.run(change_of_mind)

    daemon.wait_until_empty()
    (mail,) = relay.mails
    assert mail.message["Subject"] == "Your appointment"
    assert b"X-Mailqueued" not in mail.data


@follows("Send HTML and an attachment with curl")
def test_curl_sends_text_html_and_an_attachment_intact(reader, relay, steps):
    need("curl")
    (script,) = steps
    html, pdf = "<p>Total: 12 €</p>", random.Random(1).randbytes(50_000)
    (reader.folder / "invoice.html").write_text(html, encoding="utf-8")
    (reader.folder / "invoice.pdf").write_bytes(pdf)
    daemon = reader.daemon.start()

    reader.run(script)

    daemon.wait_for_event("sent")
    message = relay.mails[0].message
    assert message["Subject"] == "Your invoice"
    assert message.get_body(["plain"]).get_content() == "Your invoice is attached."
    assert message.get_body(["html"]).get_content() == html
    assert [(part.get_filename(), part.get_content()) for part in message.iter_attachments()] == [("invoice.pdf", pdf)]


@follows("Find a mail and send it again")
def test_a_sent_and_a_failed_mail_are_found_and_sent_again(reader, relay, steps):
    mend, config, repeat = steps
    relay.fault("rcpt", "550 5.1.2 No such domain", when=lambda session: "exmaple" in session.recipient)
    daemon = reader.daemon.start()
    daemon.wait_for_event("sent", id=daemon.send(to="ann@example.org", subject="Invoice"))
    daemon.wait_for_event("failed", id=daemon.send(to="bo@exmaple.org", subject="Receipt"))

    output = reader.run(mend)
    daemon.wait_until_empty()
    reader.configure(config)
    daemon.run("reload")
    daemon.send(to="cy@example.org")
    daemon.wait_until_empty()
    reader.run(repeat)
    daemon.wait_until_empty()

    assert re.search(r"sent .*ann@example.org +Invoice +250", output)
    assert re.search(r"2 +failed .*bo@exmaple.org", output)
    expected = ["ann@example.org", "bo@example.org", "cy@example.org", "cy@example.org"]
    assert relay.recipients == [mail.message["To"] for mail in relay.mails] == expected
    assert len({mail.message["Message-ID"] for mail in relay.mails}) == 4


@follows("Keep staging mail from customers")
def test_staging_mail_reaches_only_the_inbox_and_the_team(reader, relay, steps):
    config, script = steps
    daemon = reader.daemon.start()
    reader.configure(config)
    assert "ALL MAIL IS REDIRECTED" in reader.run(script)
    daemon.wait_until_empty()
    assert sorted((mail.recipients, mail.message["X-Original-To"]) for mail in relay.mails) == [
        (["dev@example.com"], None),
        (["inbox@example.com"], "customer@example.org"),
    ]


@follows("Move from Postfix or nullmailer")
def test_a_host_that_has_moved_keeps_its_name_and_aliases(reader, make_relay, steps):
    config, check, start = steps
    relay = make_relay(tls="starttls")
    (reader.folder / "aliases").write_text(
        "# See man 5 aliases for format\npostmaster:    root\nroot: ann@example.org\n"
    )
    reader.configure(config, relay)

    reader.run(check)
    reader.run(start)
    reader.daemon.send(to="www-data")

    reader.daemon.wait_until_empty()
    assert sorted(relay.recipients) == ["ann@example.org", "ops@example.com", "you@example.org"]
    assert {command for command in relay.commands if command.startswith("EHLO")} == {"EHLO box.example.com"}


@follows("When the provider refuses everything")
@pytest.mark.parametrize("cure", ["the provider relents", "a spare"])
def test_refused_mail_waits_and_then_all_goes(reader, relay, make_relay, steps, cure):
    look, config, reload = steps
    relay.fault("mail", "554 5.7.1 This account is suspended")
    daemon, recipients = reader.daemon.start(), [f"user{n}@example.org" for n in range(6)]
    daemon.run("pause")
    for recipient in recipients:
        daemon.send(to=recipient)
    daemon.run("resume")
    daemon.wait_for(lambda: json.loads(daemon.run("status", "--json").stdout)["relays"][0]["state"] == "refusing")
    assert re.search(r"refusing.*This account is suspended", reader.run(look))

    if cure == "a spare":
        relay = make_relay(tls="starttls")
        reader.configure(config, relay, after=daemon.config["relay"])
        assert "No mail matches" in reader.run(reload)
    else:
        relay.clear_faults()
        daemon.run("retry", "--all")

    daemon.wait_until_empty()
    assert sorted(relay.recipients) == recipients


@follows("Hear of trouble without Prometheus")
def test_trouble_reaches_the_chat_and_calm_the_heartbeat(reader, cleanup, steps):
    config, try_it, check = steps
    chat, heartbeat = cleanup.enter_context(Webhook()), cleanup.enter_context(Webhook())
    (reader.folder / "notify-url").write_text(f"{chat.url}\n")
    (reader.folder / "heartbeat-url").write_text(f"{heartbeat.url}\n")
    daemon = reader.daemon
    daemon.program = patched("mailqueued.NOTICE_INTERVAL = 0.1")
    daemon.start()
    reader.configure(config)
    reader.stand_ins["sleep 15"] = lambda: daemon.wait_for(lambda: chat.notices)

    reader.run(try_it)

    daemon.wait_for(lambda: len(chat.notices) == 2 and heartbeat.requests)
    for notice, promised in zip(chat.notices, re.findall(r'"(.*)"', try_it), strict=True):
        assert promised in notice["text"]
    assert reader.run(check).startswith("OK")


@follows("Back up and restore")
@pytest.mark.parametrize("is_lost", [True, False], ids=["the database is lost", "it is still there"])
def test_a_restored_backup_sends_nothing_unasked(reader, relay, steps, is_lost):
    back_up, restore, release = steps
    daemon = reader.daemon.start()
    daemon.run("pause")
    daemon.send(to="waiting@example.org")
    reader.run(back_up)
    if is_lost:
        daemon.stop()
        daemon.database.parent.rename(reader.folder / "lost")
        reader.stand_ins["systemctl stop mailqueued.socket mailqueued.service"] = lambda: None
    else:
        daemon.run("resume")
        daemon.wait_until_empty()

    listed = reader.run(restore)

    assert daemon.states() == ({"waiting@example.org": "uncertain"} if is_lost else {})
    assert ("waiting@example.org" in listed) == is_lost
    reader.run(release)
    daemon.run("resume")
    daemon.wait_until_empty()
    assert relay.recipients == ["waiting@example.org"]
