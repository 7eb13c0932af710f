"""An edit by SQL is honoured in full, or refused with a message."""

import contextlib

import apsw
import pytest
from harness.relay import STALL

LONG_TEXT = "A line of the old text.\n" * 20_000


@pytest.fixture
def daemon(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"poll_interval": "1h"}})
    daemon.run("pause")
    return daemon


def queue(daemon, way, recipients=("x@example.org", "y@example.org")):
    """Queue the old mail, and wait until each recipient has a row."""
    if way == "smtp":
        daemon.send(to=list(recipients), subject="Old", body="Old text.")
    else:
        text = LONG_TEXT if way == "long sql" else "Old text."
        daemon.insert(to_address=", ".join(recipients), subject="Old", message=text)
    daemon.wait_for_event("accepted")


def delivered(daemon, relay):
    daemon.run("resume")
    daemon.wait_until_empty()
    assert len(relay.recipients) == len(set(relay.recipients))
    return {to: mail for mail in relay.mails for to in mail.recipients}


def text_of(mail):
    return mail.message.get_content().strip()


@contextlib.contextmanager
def refused(daemon, words):
    before = daemon.rows()
    with pytest.raises(apsw.ConstraintError, match=f"mailqueued: .*{words}"):
        yield
    assert daemon.rows() == before


@pytest.mark.parametrize("way", ["sql", "long sql", "smtp"])
def test_a_new_subject_and_text_reach_every_recipient(daemon, relay, way):
    queue(daemon, way)
    daemon.sql("update email_queue set subject = 'New', message = 'New text.'")
    mails = delivered(daemon, relay)
    assert {to: (mail.message["Subject"], text_of(mail)) for to, mail in mails.items()} == {
        "x@example.org": ("New", "New text."),
        "y@example.org": ("New", "New text."),
    }


@pytest.mark.parametrize("edited", ["x@example.org", "y@example.org"])
def test_an_edit_of_one_row_leaves_the_mail_of_the_other(daemon, relay, edited):
    queue(daemon, "sql")
    daemon.sql("update email_queue set message = 'New text.' where to_address = ?", edited)
    texts = {to: text_of(mail) for to, mail in delivered(daemon, relay).items()}
    assert texts == {"x@example.org": "Old text.", "y@example.org": "Old text."} | {edited: "New text."}


def test_a_row_that_holds_its_text_can_have_any_one_column_changed(daemon, relay):
    queue(daemon, "sql", ["x@example.org"])
    changes = {
        "subject": "New",
        "content_type": "text/html",
        "from_address": "new@example.com",
        "to_address": "z@a.org",
    }
    for column, value in changes.items():
        daemon.sql(f"update email_queue set {column} = ?", value)
        daemon.wait_for_event("accepted", count=list(changes).index(column) + 2)
    mail = delivered(daemon, relay)["z@a.org"]
    assert (mail.message["Subject"], mail.message.get_content_type(), text_of(mail)) == (
        "New",
        "text/html",
        "Old text.",
    )
    assert (mail.sender, mail.message["From"], mail.message["To"]) == ("new@example.com", "new@example.com", "z@a.org")


@pytest.mark.parametrize("way", ["sql", "long sql", "smtp"])
def test_a_subject_that_could_not_reach_every_recipient_is_refused(daemon, way):
    queue(daemon, way)
    for change in ("subject = 'New'", "content_type = 'text/html'"):
        with refused(daemon, "set message too"):
            daemon.sql(f"update email_queue set {change}")


def test_a_long_text_can_be_replaced_before_the_daemon_has_seen_it(daemon, relay):
    daemon.stop()
    daemon.insert(to_address="text@example.org", message=LONG_TEXT)
    daemon.insert(to_address="subject@example.org", message=LONG_TEXT)
    daemon.sql("update email_queue set message = 'New text.' where to_address = 'text@example.org'")
    daemon.sql("update email_queue set subject = 'New' where to_address = 'subject@example.org'")
    mails = delivered(daemon.start(), relay)
    assert text_of(mails["text@example.org"]) == "New text."
    assert mails["subject@example.org"].message["Subject"] == "New"
    assert text_of(mails["subject@example.org"]).count("old text") == 20_000


@pytest.mark.parametrize("way", ["sql", "smtp"])
def test_a_recipient_can_be_changed_to_another_or_to_several(daemon, relay, way):
    queue(daemon, way)
    daemon.sql("update email_queue set to_address = 'Ann <a@example.org>' where to_address = 'x@example.org'")
    daemon.sql("update email_queue set to_address = 'b@example.org, c@example.org' where to_address = 'y@example.org'")
    texts = {to: text_of(mail) for to, mail in delivered(daemon, relay).items()}
    assert texts == {f"{name}@example.org": "Old text." for name in "abc"}


@pytest.mark.parametrize("column", ["to_address", "from_address"])
@pytest.mark.parametrize("way", ["sql", "smtp"])
def test_an_edit_that_spoils_an_address_fails_the_row_with_a_reason(daemon, relay, way, column):
    queue(daemon, way, ["x@example.org"])
    daemon.sql(f"update email_queue set {column} = 'not an address'")
    daemon.run("resume")
    assert "address" in daemon.wait_for_row(state="failed")["error"]
    assert relay.mails == []


@pytest.mark.parametrize("way", ["sql", "smtp"])
def test_a_new_sender_leaves_through_its_own_account(daemon, relay, make_relay, way):
    other = make_relay()
    daemon.configure(relay=[other.settings(senders=["other@example.com"]), relay])
    queue(daemon.restart(), way, ["x@example.org"])
    daemon.sql("update email_queue set from_address = 'other@example.com'")
    assert delivered(daemon, other)["x@example.org"].sender == "other@example.com"
    assert relay.mails == []


@pytest.mark.parametrize("stage", ["data", "dot"])
def test_an_edit_in_flight_is_refused_and_can_be_made_afterwards(daemon, relay, stage):
    queue(daemon, "sql", ["x@example.org"])
    stall = relay.fault(stage, lambda _: released.wait() and "451 4.3.0 Later", times=1)
    released = stall.cleared
    daemon.run("resume")
    daemon.wait_for(lambda: stall.hits)
    try:
        for change in (
            "message = 'New text.'",
            "from_address = 'other@example.com'",
            "to_address = 'z@example.org'",
            "state = 'queued'",
            "send_after = datetime('now', '+1 day')",
        ):
            with refused(daemon, "being sent"):
                daemon.sql(f"update email_queue set {change}")
    finally:
        stall.clear()
    daemon.wait_for_row(state="deferred")
    daemon.sql("update email_queue set message = 'New text.', retry_count = 0, last_try_time = null")
    assert text_of(delivered(daemon, relay)["x@example.org"]) == "New text."


def test_an_orm_that_writes_back_every_column_unchanged_changes_nothing(daemon, relay):
    queue(daemon, "sql")
    stall = relay.fault("dot", STALL)
    for is_in_flight in (False, True):
        for row in daemon.rows():
            assert (row["state"] == "sending") == is_in_flight
            assignments = ", ".join(f"{name} = ?" for name in row)
            daemon.sql(f"update email_queue set {assignments} where id = ?", *row.values(), row["id"])
        daemon.run("resume")
        daemon.wait_for(lambda: stall.hits)
    stall.clear()
    assert sorted(delivered(daemon, relay)) == ["x@example.org", "y@example.org"]


@pytest.mark.parametrize("text", ["New text.", "New text.\n" * 40_000], ids=["short", "long"])
def test_a_row_that_is_replaced_sends_the_new_mail_and_not_the_old(daemon, relay, text):
    daemon.stop()
    row_id = daemon.insert(message=LONG_TEXT)
    columns = "id, from_address, to_address, message"
    daemon.sql(f"replace into email_queue ({columns}) values (?, 'app@example.com', 'z@example.org', ?)", row_id, text)
    mails = delivered(daemon.start(), relay)
    assert {to: text_of(mail).split() for to, mail in mails.items()} == {"z@example.org": text.split()}


def test_a_row_that_is_replaced_in_flight_is_not_taken_for_sent(daemon, relay):
    queue(daemon, "sql", ["x@example.org"])
    stall = relay.fault("dot", STALL, times=1)
    daemon.run("resume")
    daemon.wait_for(lambda: stall.hits)
    expected = ["x@example.org"]
    with contextlib.suppress(apsw.ConstraintError):
        columns = "id, from_address, to_address, message"
        daemon.sql(f"replace into email_queue ({columns}) values (1, 'app@example.com', 'z@example.org', 'New text.')")
        expected.append("z@example.org")
        daemon.wait_for_event("accepted", count=2)
    stall.clear()
    assert sorted(delivered(daemon, relay)) == expected


def test_edits_work_on_a_connection_with_recursive_triggers(daemon, relay):
    queue(daemon, "sql", ["x@example.org"])
    daemon.sql("""
        pragma recursive_triggers = on;
        update email_queue set message = 'New text.', priority = 'high', send_after = '2020-01-01T00:00:00+02:00';
        update email_queue set retry_count = 0, last_try_time = null""")
    assert text_of(delivered(daemon, relay)["x@example.org"]) == "New text."


def test_a_row_that_has_been_taken_in_cannot_be_replaced_and_is_still_sent(daemon, relay):
    """With its own Message-ID and Date, the new row would count as a duplicate of the one that it had removed."""
    whole = "Message-ID: <1@example.com>\nDate: Tue, 01 Jan 2030 09:00:00 +0000\nSubject: Whole\n\nOld text.\n"
    row_id = daemon.insert(to_address="x@example.org", message=whole, content_type="message/rfc822")
    daemon.wait_for_event("accepted", id=row_id)
    columns = "id, from_address, to_address, message, content_type"
    with refused(daemon, "leave it out"):
        daemon.sql(f"insert or replace into email_queue ({columns}) select {columns} from email_queue")
    assert text_of(delivered(daemon, relay)["x@example.org"]) == "Old text."
