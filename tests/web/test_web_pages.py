"""What the front page, a search and a mail's page say."""

import email.message
import email.policy
import json
import re

import pytest


def test_an_empty_queue_is_well_on_every_page(daemon, get):
    daemon.wait_for(lambda: "main: up" in get().text)
    assert "Mail is flowing" in get().text
    assert "No mail" in get("/search").text
    assert get("/search").buttons == {}
    assert get("/mail/1").status == 404


def test_the_front_page_names_the_trouble_that_status_does(daemon, relay, ids, get):
    assert "Mail needs a look" in get().text
    relay.stop()
    daemon.send()
    daemon.wait_for(
        lambda: "Mail is not flowing" in get().text and "relay_down" in daemon.run("status", "--json").stdout
    )
    status, text = json.loads(daemon.run("status", "--json").stdout), get().text
    assert len(status["trouble"]) == 4
    assert [each["text"] for each in status["trouble"] if each["text"] not in text] == []
    assert re.search("main: down.*refused", text)


def test_each_count_leads_to_its_rows(ids, get):
    for state in ("failed", "deferred", "uncertain", "held", "scheduled"):
        assert get().follow(f"1 {state}").mail_ids == [ids[state]]
    assert get().follow("0 queued").mail_ids == []


def test_the_chart_counts_sent_and_failed_mail_in_its_hour(daemon, ids, get):
    daemon.wait_for_event("sent", id=(yesterday := daemon.send()))
    daemon.sql("update email_history set time = datetime('now', '-25 hours') where id = ?", yesterday)
    daemon.sql("update email_history set time = datetime('now', '-5 hours') where id = ?", ids["sent"])
    daemon.run("delete", ids["held"])
    sent = daemon.sql("select time from email_history where id = ?", ids["sent"])[0]["time"]
    failed = daemon.rows(state="failed")[0]["last_try_time"]
    bars = re.findall(r"(\S+ \d\d):00 UTC: (\d+) sent, (\d+) failed", get().text)
    assert len(bars) == 24
    assert [bar for bar in bars if bar[1:] != ("0", "0")] == [(sent[:13], "1", "0"), (failed[:13], "0", "1")]


def test_one_box_finds_waiting_and_finished_mail_by_address_subject_or_message_id(daemon, get):
    daemon.configure(aliases={"root": "boss@example.net"})
    daemon.restart()
    sent = daemon.send("Message-ID: <one@shop.example>\r\nSubject: Größe 100%\r\n\r\nHi\r\n".encode(), to="root")
    waiting = daemon.send(
        b"Message-ID: <two@shop.example>\r\nSubject: 1000 & more\r\n\r\nHi\r\n", to="failed+x@example.org"
    )
    daemon.wait_for_event("sent")
    daemon.wait_for_event("failed")
    expected = {
        "": [waiting, sent],
        "app@example.com": [waiting, sent],
        "BOSS@example.net": [sent],
        " failed+x@ ": [waiting],
        "GRÖßE": [sent],
        "100%": [sent],
        "& more": [waiting],
        "<one@shop.example>": [sent],
        "two@shop.example": [waiting],
        "' or 1 --": [],
        "ö[*]^\\": [],
    }
    assert {words: get("/search", q=words).mail_ids for words in expected} == expected
    assert get("/search", q="shop.example", state="sent").mail_ids == [sent]


def test_paging_shows_each_match_once_across_the_queue_and_the_history(daemon, get):
    daemon.sql(
        "with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < 260)"
        " insert into email_queue (from_address, to_address, subject, message, state)"
        " select 'app@example.com', n || '@example.org', iif(n % 2, 'Q&A', 'Other'), 'Hello.', 'held' from numbers;"
        "delete from email_queue where id <= 120"
    )
    pages = [get("/search", q="Q&A")]
    while any("Older" in label for label, _ in pages[-1].links):
        pages.append(pages[-1].follow("Older"))
    assert len(pages) == 3
    assert [row_id for page in pages for row_id in page.mail_ids] == list(range(259, 0, -2))
    assert pages[1].follow("Newer").mail_ids == pages[0].mail_ids


def test_a_mails_page_has_the_reply_the_next_try_its_header_and_its_text(daemon, ids, get):
    text = get(f"/mail/{ids['deferred']}").text
    next_try = json.loads(daemon.run("show", ids["deferred"], "--json").stdout)["next_try"]
    expected = ["450 4.2.0 Greylisted", f"Next try {next_try} UTC", "Subject: About deferred", "Hello."]
    assert [words for words in expected if words not in text] == []


def test_every_time_names_its_zone(ids, get):
    for path in ("/", "/search", *(f"/mail/{row_id}" for row_id in ids.values())):
        zones = re.findall(r"\d{4}-\d\d-\d\d \d\d:\d\d(?::\d\d)? ?(\w*)", get(path).text)
        assert set(zones) == {"UTC"}, path


def test_encoded_text_is_readable_and_an_attachment_is_only_named(daemon, get):
    message = email.message.EmailMessage(email.policy.SMTP)
    message["Subject"] = "Größe"
    message.set_content("Grüße aus Köln", charset="iso-8859-1", cte="base64")
    message.add_alternative("<p>Schöne Grüße</p>", subtype="html", cte="quoted-printable")
    message.add_attachment(b"attached " * 300_000, maintype="application", subtype="pdf")
    page = get(f"/mail/{daemon.send(message.as_bytes())}")
    expected = ["Größe", "Grüße aus Köln", "<p>Schöne Grüße</p>", "application/pdf"]
    assert [words for words in expected if words not in page.text] == []
    assert len(page.source) < 20_000


@pytest.mark.parametrize(
    ("body", "shown"), [(b"T25lIA==\r\nYW5kIHR3bw==", "One and two"), (b"T25l", "One"), (b"Plain", "Plain")]
)
def test_irregular_base64_is_readable(daemon, get, body, shown):
    message = b"Subject: Odd\r\nContent-Transfer-Encoding: base64\r\n\r\n%s\r\n" % body
    assert f"<pre>{shown}</pre>" in get(f"/mail/{daemon.send(message)}").source


def test_a_sent_mail_whose_content_is_gone_says_so_and_offers_no_copy(daemon, get):
    daemon.configure(queue={"keep_sent": 0})
    daemon.restart().wait_for_event("sent", id=(row_id := daemon.send()))
    page = get(f"/mail/{row_id}")
    assert "250 2.0.0 Ok: taken" in page.text
    assert "no longer kept" in page.text
    assert page.buttons == {}


@pytest.mark.parametrize("values", ["null, null, null, null", "42, x'00ff', cast(x'47f6' as text), x'00ff'"])
def test_rows_with_odd_values_have_their_pages(daemon, get, values):
    daemon.sql(f"insert into email_queue (from_address, to_address, subject, message) values ({values})")
    daemon.wait_for_event("failed")
    assert [get(path).status for path in ("/", "/search", "/mail/1")] == [200] * 3
    daemon.sql("delete from email_queue")
    assert [get(path).status for path in ("/", "/search", "/mail/1")] == [200] * 3


def test_pages_come_while_another_program_holds_the_write_lock(daemon, ids, get, cleanup):
    connection = daemon.connect()
    cleanup.callback(connection.close)
    connection.execute("begin immediate")
    assert [get(path).status for path in ("/", "/search", f"/mail/{ids['held']}")] == [200] * 3
