"""resend queues a copy of a failed mail, or of a sent one whose content is kept."""

import pytest
from views import deliver, objects

LETTER = (
    b"From: Shop <shop@example.net>\r\nTo: Ann <ann@exmaple.org>, bob@example.org\r\nCc: cy@example.org\r\n"
    b"Message-ID: <first@example.net>\r\nSubject: Your invoice\r\n\r\n.Write to ann@exmaple.org.\r\n"
)


@pytest.fixture
def keeping(make_daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: "exmaple" in session.recipient)
    return make_daemon(relay, {"queue": {"keep_sent": "1d"}})


def body(mail):
    return mail.data.partition(b"\r\n\r\n")[2]


def test_a_failed_row_is_replaced_by_a_copy_to_the_corrected_address(keeping, relay):
    keeping.send(LETTER, sender="bounces@example.net", to=["ann@exmaple.org", "bob@example.org"])
    failed = keeping.wait_for_row(state="failed")["id"]
    said = keeping.run("resend", failed, "ann@example.org").stdout
    assert keeping.wait_until_recorded(to="ann@example.org")["id"] in said
    assert keeping.rows() == []
    first, copy = relay.mails
    assert (copy.sender, copy.recipients) == ("bounces@example.net", ["ann@example.org"])
    assert copy.message["To"] == "Ann <ann@example.org>, bob@example.org"
    assert [copy.message[name] for name in ("From", "Cc", "Subject")] == [
        first.message[name] for name in ("From", "Cc", "Subject")
    ]
    assert body(copy) == body(first)
    (new_id,) = copy.message.get_all("Message-ID")
    assert new_id != "<first@example.net>"
    history = {row["to_address"]: (row["outcome"], row["message_id"]) for row in objects(keeping, "history")}
    assert history["ann@exmaple.org"] == ("deleted", "<first@example.net>")
    assert history["ann@example.org"] == ("sent", new_id)


def test_a_failed_row_is_resent_once_however_often_it_is_asked_for(mixed):
    failed = mixed.rows(state="failed")[0]["id"]
    mixed.stop()
    assert [mixed.run("resend", failed, check=False).returncode for _ in range(2)] == [0, 1]
    assert [row["state"] for row in mixed.rows(to_address="failed@example.org")] == ["queued"]


@pytest.mark.parametrize("lines", [1, 40_000], ids=["small", "large"])
def test_each_copy_of_a_sent_mail_passes_the_duplicate_guard_with_its_own_message_id(keeping, relay, lines):
    row_id = deliver(keeping, LETTER + "Größe und Maße\r\n".encode() * lines, to="bob@example.org")
    for count in (2, 3):
        keeping.run("resend", row_id)
        keeping.wait_for_event("sent", count=count)
    assert relay.recipients == ["bob@example.org"] * 3
    assert len({mail.message["Message-ID"] for mail in relay.mails}) == 3
    assert len({(mail.message["To"], body(mail)) for mail in relay.mails}) == 1
    assert [row["outcome"] for row in objects(keeping, "history")] == ["sent"] * 3


def test_a_corrected_blind_copy_stays_blind(keeping, relay):
    row_id = keeping.send(LETTER, to="hidden@exmaple.org")
    keeping.wait_for_event("failed")
    keeping.run("resend", row_id, "hidden@example.org")
    keeping.wait_for_event("sent")
    assert relay.mails[0].message["To"] == "Ann <ann@exmaple.org>, bob@example.org"


@pytest.mark.parametrize("address", ["ann@exmaple.org", "not an address"], ids=["refused", "unreadable"])
def test_mail_that_came_by_sql_can_be_corrected(keeping, relay, address):
    row_id = keeping.insert(to_address=address, subject="Größe", message="The text.")
    keeping.wait_for_row(state="failed")
    keeping.run("resend", row_id, "ann@example.org")
    keeping.wait_until_empty()
    (mail,) = relay.mails
    assert (mail.recipients, mail.message["To"]) == (["ann@example.org"], "ann@example.org")
    assert (mail.message["Subject"], mail.message.get_content().strip()) == ("Größe", "The text.")


def test_a_whole_message_that_came_by_sql_and_never_became_mail_is_copied_like_any_other(keeping, relay):
    letter = LETTER.replace(b"<ann@exmaple.org>", b"<ann@>")
    row_id = keeping.insert(to_address="ann@", subject=None, message=letter, content_type="message/rfc822")
    keeping.wait_for_row(state="failed")
    assert keeping.events("accepted") == []
    keeping.run("resend", row_id, "ann@example.org")
    keeping.wait_until_empty()
    (mail,) = relay.mails
    assert (mail.recipients, mail.message["To"]) == (["ann@example.org"], "Ann <ann@example.org>, bob@example.org")
    (new_id,) = mail.message.get_all("Message-ID")
    assert new_id != "<first@example.net>"


def test_a_copy_of_aliased_mail_goes_only_to_that_rows_mailbox(keeping, relay):
    keeping.configure(aliases={"root": ["ann@example.org", "bob@example.org"]})
    keeping.restart().send(to="root")
    keeping.run("resend", keeping.wait_for_event("sent", delivered_to="bob@example.org")["id"])
    keeping.wait_until_empty()
    assert sorted(relay.recipients) == ["ann@example.org", "bob@example.org", "bob@example.org"]


def test_a_sent_mail_whose_content_is_gone_names_keep_sent(daemon):
    done = daemon.run("resend", deliver(daemon), check=False)
    assert done.returncode == 1
    assert "keep_sent" in done.stderr


def test_mail_that_may_still_arrive_is_not_copied(mixed):
    mixed.stop()
    before = mixed.rows()
    said = {}
    for row in before:
        if row["state"] != "failed":
            done = mixed.run("resend", row["id"], "other@example.org", check=False)
            assert done.returncode == 1
            said[row["state"]] = done.stderr
    assert "release" in said["uncertain"]
    assert mixed.rows() == before


def test_a_bad_address_an_unknown_id_or_a_dry_run_changes_nothing(mixed):
    mixed.stop()
    before, failed = mixed.rows(), mixed.rows(state="failed")[0]["id"]
    for address in ("", "two words", "a@example.org, b@example.org", "a@example.org\r\nBcc: b@example.org"):
        assert mixed.run("resend", failed, address, check=False).returncode == 2, address
    assert mixed.run("resend", 999, check=False).returncode == 1
    assert "right@example.org" in mixed.run("resend", failed, "right@example.org", "--dry-run").stdout
    assert mixed.rows() == before
