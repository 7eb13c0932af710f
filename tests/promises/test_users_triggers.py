"""Triggers that an app has put on email_queue run inside the daemon's own statements."""

import smtplib
import time

import pytest
from traffic import COUNTING, assert_no_busy_loop, audit

ORDINARY = {
    "audit trail": """
        create table trail (id, state);
        create trigger theirs after update on email_queue begin insert into trail values (new.id, new.state); end""",
    "time stamp": """
        alter table email_queue add column updated;
        create trigger theirs after update on email_queue
        begin update email_queue set updated = datetime('now') where id = new.id; end""",
    "note of each insert": """
        create table trail (id integer primary key, recipient);
        insert into trail values (1000, null);
        create trigger theirs after insert on email_queue
        begin insert into trail (recipient) values (new.to_address); end""",
    "archive": """
        create table archive as select * from email_queue;
        create trigger theirs before delete on email_queue
        begin insert into archive select * from email_queue where id = old.id; end""",
    "priority by subject": """
        create trigger theirs after insert on email_queue when new.subject = 'Hello'
        begin update email_queue set priority = 'high' where id = new.id; end""",
    "note of the history": """
        create table trail (id, outcome);
        create trigger theirs after insert on email_history
        begin insert into trail values (new.id, new.outcome); end""",
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_an_ordinary_trigger_changes_nothing_about_delivery(daemon, relay, kind):
    daemon.sql(ORDINARY[kind])
    refusal = relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "b@example.org")
    assert daemon.send(to=["a@example.org", "b@example.org"]) == 1
    daemon.insert(to_address="c@example.org, d@example.org")
    daemon.wait_for(lambda: daemon.states() == {"b@example.org": "deferred"})
    refusal.clear()
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == [f"{name}@example.org" for name in "abcd"]
    assert [row["outcome"] for row in daemon.sql("select outcome from email_history")] == ["sent"] * 4
    assert relay.aborted == []


def test_a_trigger_can_queue_mail_of_its_own(daemon, relay):
    daemon.sql("""
        create trigger theirs after update of state on email_queue when new.state = 'failed' begin
            insert into email_queue (from_address, to_address, subject, message)
            values ('app@example.com', 'admin@example.com', 'Failed', new.to_address);
        end""")
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    daemon.send(to="bad@example.org")
    daemon.wait_for_event("sent")
    daemon.wait_for(lambda: daemon.states() == {"bad@example.org": "failed"})
    assert [mail.message.get_content().strip() for mail in relay.mails] == ["bad@example.org"]


def test_a_trigger_that_drops_one_recipient_neither_loses_nor_misdirects_the_others(daemon, relay):
    daemon.sql("""
        create trigger theirs before insert on email_queue when new.to_address = 'blocked@example.org'
        begin select raise(ignore); end""")
    daemon.run("pause")
    daemon.send(to=["a@example.org", "b@example.org"], subject="First")
    wanted = {"a@example.org": "First", "b@example.org": "First"}
    for recipients in (["blocked@example.org", "c@example.org"], ["d@example.org", "blocked@example.org"]):
        try:
            daemon.send(to=recipients, subject="Second")
            wanted |= {to: "Second" for to in recipients if to != "blocked@example.org"}
        except smtplib.SMTPDataError as refusal:
            assert refusal.smtp_code == 451
    daemon.run("resume")
    daemon.wait_until_empty()
    assert {to: mail.message["Subject"] for mail in relay.mails for to in mail.recipients} == wanted


OBSTRUCTIVE = {
    "aborts each update": "before update on email_queue begin select raise(abort, 'their trigger objects'); end",
    "skips each update": "before update on email_queue begin select raise(ignore); end",
    "aborts updates in flight": """before update on email_queue when old.state = 'sending'
        begin select raise(abort, 'their trigger objects'); end""",
    "skips updates in flight": """before update on email_queue when old.state = 'sending'
        begin select raise(ignore); end""",
    "aborts each delete": "before delete on email_queue begin select raise(rollback, 'their trigger objects'); end",
    "skips each delete": "before delete on email_queue begin select raise(ignore); end",
}


@pytest.mark.parametrize("kind", OBSTRUCTIVE)
def test_a_trigger_that_obstructs_the_daemon_is_logged_and_spares_the_relay(daemon, relay, kind):
    daemon.sql(f"create trigger theirs {OBSTRUCTIVE[kind]}")
    daemon.send()
    daemon.wait_for(lambda: any("trigger" in event.get("error", "") for event in daemon.events()))
    time.sleep(1)
    assert len(relay.connections) < 5
    assert len(daemon.events()) < 20
    daemon.sql("drop trigger theirs")
    daemon.wait_until_empty()
    audit(daemon, relay, ["user@example.org"])


def test_a_trigger_that_keeps_one_row_from_leaving_stops_no_other_mail(daemon, relay):
    daemon.sql("""
        create trigger theirs before delete on email_queue when old.to_address = 'kept@example.org'
        begin select raise(abort, 'their trigger objects'); end""")
    daemon.send(to="kept@example.org")
    assert "their trigger objects" in daemon.wait_for_event("store_waiting")["error"]
    daemon.send(to="smtp@example.org")
    daemon.insert(to_address="sql@example.org")
    daemon.wait_for(lambda: list(daemon.states()) == ["kept@example.org"])
    time.sleep(1.5)  # The write is tried again meanwhile.
    assert len(daemon.events("store_waiting")) == 1
    daemon.sql("drop trigger theirs")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == ["kept@example.org", "smtp@example.org", "sql@example.org"]
    assert [row["outcome"] for row in daemon.sql("select outcome from email_history")] == ["sent"] * 3


QUICK_PURGE = {"queue": {"keep_failed": "200ms", "poll_interval": "100ms", "retry_delay": "200ms"}}


def test_a_trigger_that_vetoes_a_claim_causes_no_busy_loop(make_daemon, relay):
    daemon = make_daemon(relay, program=COUNTING)
    daemon.run("pause")
    daemon.send()
    daemon.sql(f"create trigger theirs {OBSTRUCTIVE['aborts each update']}")
    daemon.run("resume")
    daemon.wait_for_event("store_waiting")
    assert_no_busy_loop(daemon)
    daemon.sql("drop trigger theirs")
    daemon.wait_for_event("sent")


@pytest.fixture
def unable_to_purge(make_daemon, relay):
    """A daemon with a failed row that is due to go, and that a trigger keeps."""
    daemon = make_daemon(relay, QUICK_PURGE, program=COUNTING)
    daemon.sql("""
        create trigger theirs before delete on email_queue when old.to_address = 'kept@example.org'
        begin select raise(abort, 'their trigger objects'); end""")
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    daemon.send(to="kept@example.org")
    daemon.wait_for_event("store_waiting")
    return daemon


def test_a_trigger_that_vetoes_a_purge_causes_no_busy_loop(unable_to_purge):
    assert_no_busy_loop(unable_to_purge)
    unable_to_purge.sql("drop trigger theirs")
    unable_to_purge.wait_until_empty()


def test_a_trigger_that_vetoes_a_purge_holds_up_no_retry(unable_to_purge, relay):
    daemon = unable_to_purge
    relay.fault("rcpt", "450 4.2.0 Greylisted", times=1)
    row_id = daemon.send()
    daemon.wait_for_event("deferred", id=row_id)
    daemon.wait_for_event("sent", id=row_id)
    daemon.wait_for(lambda: daemon.states() == {"kept@example.org": "failed"})


def test_a_trigger_works_from_the_moment_that_it_is_made_until_it_is_dropped(daemon):
    """Between these the daemon's connection changes which triggers it runs, and the history must not notice."""
    daemon.sql("create table trail (id)")
    ids = [daemon.send()]
    daemon.wait_until_empty()
    daemon.sql("create trigger theirs after insert on email_queue begin insert into trail values (new.id); end")
    ids.append(daemon.send())
    daemon.wait_until_empty()
    daemon.sql("drop trigger theirs")
    ids.append(daemon.send())
    daemon.wait_until_empty()
    assert [row["id"] for row in daemon.sql("select id from trail")] == ids[1:2]
    assert [(row["id"], row["outcome"]) for row in daemon.sql("select * from email_history")] == [
        (id, "sent") for id in ids
    ]
    assert daemon.sql("select id from email_mail") == []


def test_one_of_our_triggers_runs_as_a_user_has_changed_it(daemon):
    ours = daemon.sql("select sql from sqlite_master where name = 'email_queue_deleted'")[0]["sql"]
    theirs = ours.replace("BEGIN", "BEGIN INSERT INTO trail VALUES (old.id);")
    daemon.sql(f"create table trail (id); drop trigger email_queue_deleted; {theirs}")
    row_id = daemon.send()
    daemon.wait_until_empty()
    assert [row["id"] for row in daemon.sql("select id from trail")] == [row_id]
