"""The content of sent mail leaves the file, and once the queue is idle the file shrinks."""

import contextlib
import time

import pytest
from harness.daemon import patched
from traffic import Traffic, audit, audit_history

SECRET = "a-line-that-must-not-linger"
BODY = f"{SECRET}\n" * 20_000


def stored(daemon):
    """This process must have no connection open: closing a file would drop its locks."""
    return b"".join(
        path.read_bytes() for path in daemon.database.parent.glob("queue.db*") if "reserve" not in path.name
    )


def is_tidy(daemon, size):
    data = stored(daemon)
    return len(data) < size + 100_000 and SECRET.encode() not in data


def test_sent_and_deleted_mail_is_erased_and_its_space_returned(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"keep_history": 0}})  # The history would keep the subjects.
    empty = len(stored(daemon))
    relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "waiting@example.org")
    daemon.send(to="waiting@example.org")
    daemon.wait_for_row(state="deferred")
    daemon.run("pause")
    for body in [BODY, SECRET] * 5:
        daemon.send(subject=SECRET, body=body)
        daemon.insert(subject=SECRET, message=body)
    daemon.sql("delete from email_queue where id = ?", daemon.send(body=BODY))
    assert not is_tidy(daemon, empty)
    daemon.run("resume")
    daemon.wait_until_recorded(count=20)
    daemon.wait_for(lambda: is_tidy(daemon, empty), timeout=60)
    assert daemon.states() == {"waiting@example.org": "deferred"}


def test_an_outside_reader_puts_off_the_tidying_but_not_the_mail(daemon, relay):
    empty = len(stored(daemon))
    with contextlib.closing(daemon.connect()) as reader:
        reader.execute("begin; select count(*) from email_queue").fetchall()
        for _ in range(3):
            daemon.wait_for_event("sent", id=daemon.send(body=BODY))
    daemon.wait_for(lambda: is_tidy(daemon, empty), timeout=60)
    assert len(relay.mails) == 3


@pytest.mark.parametrize("trickle", ["Hello.", "A line of a large mail.\n" * 15_000], ids=["small mail", "large mail"])
def test_sent_content_leaves_under_a_trickle_that_never_lets_the_queue_idle(make_daemon, relay, trickle):
    daemon = make_daemon(relay, program=patched("mailqueued.TIDY_WITHIN = 1"))
    relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "waiting@example.org")
    daemon.run("pause")
    for number in range(60):  # Waiting mail keeps pages in use that the secrets have shared.
        daemon.send(to="waiting@example.org", body="Waiting.\n" * number)
        body = BODY if number % 20 == 0 else f"{SECRET}\n" * number
        daemon.send(body=body)
        daemon.insert(message=body)
    daemon.run("resume")
    daemon.wait_for_event("sent", count=120)

    def send_and_look():
        daemon.send(body=trickle)
        time.sleep(0.3)
        return SECRET.encode() not in stored(daemon)

    daemon.wait_for(send_and_look)
    assert len(daemon.rows(to_address="waiting@example.org")) == 60


def test_a_kill_does_not_leave_sent_content_for_good(make_daemon, relay):
    daemon = make_daemon(relay, program=patched("mailqueued.TIDY_AFTER = 1"))
    daemon.send(body=BODY)
    daemon.wait_until_empty()
    daemon.kill()
    daemon.start().wait_for(lambda: SECRET.encode() not in stored(daemon))


def test_a_stop_leaves_no_sent_content_behind(daemon):
    for body in (SECRET, BODY):
        daemon.send(body=body)
    daemon.wait_until_empty()
    daemon.stop()
    assert SECRET.encode() not in stored(daemon)


def test_tidying_under_load_changes_no_row_and_fires_no_trigger(make_daemon, relay):
    daemon = make_daemon(relay, program=patched("mailqueued.TIDY_WITHIN = 0"))
    daemon.sql("""
        alter table email_queue add column "their value";
        alter table email_queue add column doubled as (id * 2);
        create table child (id references email_queue on delete cascade);
        create table gone (id);
        create trigger theirs after delete on email_queue begin insert into gone values (old.id); end""")
    for value in ("007", 7.0, b"\xff", None):
        daemon.sql("insert into child values (?)", daemon.insert(state="held", **{'"their value"': value}))
    held = repr(daemon.rows())
    with Traffic(daemon.port) as traffic:
        for _ in range(2):
            daemon.wait_for_event("sent", id=daemon.send(to=f"secret{len(relay.mails)}@example.org", body=SECRET))
            daemon.wait_for(lambda: SECRET.encode() not in stored(daemon))
    daemon.wait_for(lambda: len(daemon.rows()) == 4)
    assert repr(daemon.rows()) == held
    assert (len(daemon.sql("select * from child")), len(daemon.sql("select * from gone"))) == (4, len(relay.recipients))
    audit(daemon, relay, traffic.acknowledged)
    audit_history(daemon, relay)


def test_tidying_that_an_outside_reader_puts_off_does_not_lengthen_the_wal(make_daemon, relay):
    """Tidying writes the waiting mail anew, and the WAL would keep each such copy until the reader has gone."""
    daemon = make_daemon(relay, program=patched("mailqueued.TIDY_AFTER = 0"))
    waiting, wal = "Waiting.\n" * 20_000, daemon.database.with_name("queue.db-wal")
    daemon.insert(state="held", message=waiting)
    with contextlib.closing(daemon.connect()) as reader:
        reader.execute("begin; select count(*) from email_queue").fetchall()
        daemon.wait_for_event("sent", id=daemon.send(body=SECRET))
        daemon.wait_for(lambda: len(daemon.rows()) == 1)
        size = wal.stat().st_size
        time.sleep(4)  # Tidying is tried every 2 s. A slow machine makes this lenient, not flaky.
        assert wal.stat().st_size - size < len(waiting)
    daemon.wait_for(lambda: SECRET.encode() not in stored(daemon))
