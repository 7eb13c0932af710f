"""Send, retry, give up and purge, with short timers."""

import time

from harness.relay import CLOSE

SHORT = {"poll_interval": "200ms", "retry_delay": "2s", "keep_failed": "3s"}


def counters(daemon):
    return [daemon.metric(f"{name}_total") for name in ("sent", "failed", "expired")]


def test_a_mail_is_tried_three_times_kept_and_purged(make_daemon, relay):
    refusal = relay.fault("rcpt", "450 4.2.0 Mailbox busy")
    daemon = make_daemon(relay, {"queue": SHORT})
    row_id = daemon.send()
    rows = [daemon.wait_for_row(state="deferred", retry_count=n) for n in (1, 2)]
    assert counters(daemon) == [0, 0, 0]
    rows.append(daemon.wait_for_row(state="failed", retry_count=3))
    assert all("450 4.2.0 Mailbox busy" in row["error"] for row in rows)
    assert rows[0]["last_try_time"] < rows[1]["last_try_time"] < rows[2]["last_try_time"]
    daemon.wait_for(lambda: counters(daemon) == [0, 1, 0])
    daemon.wait_for_event("expired", id=row_id, to="user@example.org")
    daemon.wait_for(lambda: counters(daemon) == [0, 1, 1])
    assert daemon.rows() == []
    assert refusal.hits == 3
    assert daemon.metric("deferred_total") == 2
    daemon.restart()
    assert counters(daemon) == [0, 1, 1]


def test_the_reset_revives_a_mail_that_used_all_its_tries(make_daemon, relay):
    relay.fault("rcpt", "450 4.2.0 Mailbox busy", times=4)
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms", "retry_delay": "100ms"}})
    daemon.send()
    daemon.wait_for_row(state="failed")
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.wait_for(lambda: counters(daemon) == [1, 1, 0])
    assert len(relay.mails) == 1
    assert daemon.rows() == []


def test_a_list_of_delays_is_used_entry_by_entry(make_daemon, relay):
    tries = []
    relay.fault("rcpt", lambda _: tries.append(time.monotonic()) or "450 4.2.0 Later")
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms", "retry_delay": ["100ms", "100ms", "3s"]}})
    daemon.send()
    assert daemon.wait_for_row(state="failed")["retry_count"] == len(tries) == 4
    assert tries[3] - tries[2] >= 2  # last_try_time has whole seconds


def test_the_defaults_are_three_tries_five_hours_apart_and_seven_days(make_daemon, relay):
    """Mail is offered between those tries too, which spends none."""
    relay.fault("rcpt", "450 4.2.0 Later")
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms"}})
    early, due = daemon.send(), daemon.send()
    daemon.wait_for(lambda: len(daemon.rows(state="deferred")) == 2)

    def age(row_id, modifier):
        daemon.sql("update email_queue set last_try_time = datetime('now', ?) where id = ?", modifier, row_id)

    age(early, "-298 minutes")
    for tries, state in [(2, "deferred"), (3, "failed")]:
        age(due, "-301 minutes")
        daemon.wait_for_row(id=due, retry_count=tries, state=state)
    assert daemon.rows(id=early)[0]["retry_count"] == 1

    daemon.sql("update email_queue set retry_count = 2 where id = ?", early)
    age(early, "-301 minutes")
    daemon.wait_for_row(id=early, state="failed")
    age(early, "-167 hours")
    age(due, "-169 hours")
    daemon.wait_for(lambda: not daemon.rows(id=due))
    assert [row["id"] for row in daemon.rows()] == [early]


def test_each_recipient_has_its_own_outcome(daemon, relay):
    replies = {"later@example.org": "450 4.2.0 Later", "never@example.org": "550 5.1.1 No such user"}
    relay.fault("rcpt", lambda session: replies.get(session.recipient))
    daemon.send(to=["first@example.org", *replies, "last@example.org"])
    daemon.wait_for(lambda: daemon.states() == {"later@example.org": "deferred", "never@example.org": "failed"})
    for row, reply, tries in zip(daemon.rows(), replies.values(), (1, 3), strict=True):
        assert reply in row["error"]
        assert row["retry_count"] == tries
        assert row["last_try_time"]
    relay.clear_faults()
    daemon.run("retry", "--state", "deferred")
    daemon.wait_for(lambda: len(daemon.rows()) == 1)
    assert relay.recipients == ["first@example.org", "last@example.org", "later@example.org"]
    assert relay.mails[0].data == relay.mails[1].data


def test_uncertain_and_held_mail_is_never_purged(make_daemon, relay):
    relay.fault("dot", CLOSE, times=1)
    relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "held@example.org")
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == "failed@example.org")
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms"}})
    for name, state in [("uncertain", "uncertain"), ("failed", "failed"), ("held", "deferred")]:
        daemon.send(to=f"{name}@example.org")
        daemon.wait_for_row(state=state)
    daemon.run("hold", "--state", "deferred")
    daemon.sql("update email_queue set created = '2001-01-01 00:00:00', last_try_time = '2001-01-01 00:00:00'")
    daemon.wait_for(lambda: not daemon.rows(state="failed"))
    assert daemon.states() == {"uncertain@example.org": "uncertain", "held@example.org": "held"}
