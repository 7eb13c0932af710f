"""Whatever is put in a row, it is sent, failed with a reason, or refused at once. None sits for ever."""

import apsw
import pytest

LONG_AGO, FAR_AHEAD = "2020-01-01 00:00:00", "2999-01-01 00:00:00"

REFUSED = [
    {"id": 0},
    {"id": -1},
    {"id": 2**63 - 1},  # No id would be left for the next mail.
    {"state": "sending"},
    {"state": "sent"},
    {"state": "QUEUED"},
    {"retry_count": "many"},
    {"retry_count": 1, "last_try_time": "Jan 1 2020"},
    {"last_try_time": 1577836800},
    {"last_try_time": "now"},
    {"created": "yesterday"},
    {"send_after": "12:00"},
    {"send_after": "2020-13-01"},
    {"send_after": FAR_AHEAD},
    {"priority": "urgent"},
    {"priority": 1},
]
SENT = [
    {"id": 1000},
    {"state": None, "retry_count": None, "created": None, "attempts": None},
    {"last_try_time": "", "created": "", "send_after": "", "priority": "", "error": ""},
    {"state": "deferred"},
    {"state": "deferred", "retry_count": 1},
    {"state": "deferred", "retry_count": -1, "last_try_time": LONG_AGO},
    {"state": "scheduled"},
    {"state": "scheduled", "send_after": LONG_AGO},
    {"retry_count": 1},
    {"retry_count": 99},
    {"retry_count": 1, "last_try_time": "2020-01-01T00:00:00.123+02:00"},
    {"retry_count": 1, "last_try_time": "2020-01-01"},
    {"retry_count": 1, "last_try_time": FAR_AHEAD},
    {"last_try_time": FAR_AHEAD},
    {"created": LONG_AGO},
    {"created": "1000-01-01 00:00:00"},
    {"created": FAR_AHEAD},
    {"priority": " High "},
    {"subject": None, "message": None},
    {"subject": 12, "message": 3.5},
    {"error": b"\xff"},
]
FAILED = [
    {"state": "deferred", "retry_count": 3, "last_try_time": LONG_AGO},
    {"retry_count": 2**63 - 1, "last_try_time": LONG_AGO},
]
# Any of the three ends will do for these.
WILD = [
    {"attempts": "many"},
    {"attempts": -1},
    {"attempts": 2**63 - 1},
    {"priority": b"high"},
    {"send_after": LONG_AGO.encode()},
    {"created": LONG_AGO.encode()},
    {"state": b"queued"},
]


@pytest.fixture
def daemon(make_daemon, relay):
    return make_daemon(relay, {"queue": {"poll_interval": "100ms"}})


def test_values_that_have_no_meaning_are_refused_by_name_in_an_insert_and_in_an_update(daemon):
    daemon.run("pause")
    daemon.wait_for_event("accepted", id=daemon.insert())
    before = daemon.rows()
    for values in REFUSED:
        column = list(values)[-1]
        named = f"{column}|sending"
        with pytest.raises(apsw.ConstraintError, match=named):
            daemon.insert(**values)
        with pytest.raises(apsw.ConstraintError, match=named):
            daemon.sql(f"update email_queue set {column} = ?", values[column])
    assert daemon.rows() == before


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_odd_rows_are_sent_once_or_failed_with_a_reason(daemon, relay, is_running):
    if not is_running:
        daemon.stop()
    for number, values in enumerate(SENT):
        daemon.insert(to_address=f"sent{number}@example.org", **values)
    failed = {daemon.insert(**values): "failed" for values in FAILED}
    if not is_running:
        daemon.start()
    daemon.wait_for(lambda: {row["id"]: row["state"] for row in daemon.rows()} == failed)
    assert all(row["error"] for row in daemon.rows())
    daemon.restart().wait_for_event("sent", id=daemon.send(to="new@example.org"))
    assert sorted(relay.recipients) == sorted(["new@example.org", *(f"sent{n}@example.org" for n in range(len(SENT)))])


def test_values_of_the_wrong_type_stop_neither_the_daemon_nor_its_commands(daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient.startswith("wild"))
    for number, values in enumerate(WILD):
        try:
            daemon.insert(to_address=f"wild{number}@example.org", **values)
        except apsw.ConstraintError as refusal:
            assert next(iter(values)) in str(refusal)
    daemon.wait_for(lambda: set(daemon.states().values()) <= {"failed"})
    daemon.wait_for_event("sent", id=daemon.send())
    for command in (["status"], ["list"], ["list", "--json"]):
        daemon.run(*command)
    assert not daemon.events("error")


def test_a_state_that_is_set_by_hand_takes_effect(daemon, relay):
    daemon.run("pause")
    states = ["queued", "deferred", "scheduled", "failed", "held", "uncertain"]
    for state in states:
        row_id = daemon.send(to=f"{state}@example.org")
        daemon.sql("update email_queue set state = 'held' where id = ?", row_id)
        daemon.sql("update email_queue set state = ? where id = ?", state, row_id)
    daemon.run("resume")
    daemon.wait_for(lambda: list(daemon.states().values()) == states[3:])
    assert sorted(relay.recipients) == sorted(f"{state}@example.org" for state in states[:3])


def test_a_failed_row_with_no_time_or_a_future_one_is_purged_in_the_end(make_daemon, relay):
    daemon = make_daemon(relay, {"queue": {"poll_interval": "100ms", "keep_failed": "1s"}})
    daemon.insert(state="failed")
    daemon.insert(state="failed", retry_count=3, last_try_time=FAR_AHEAD)
    daemon.wait_for_event("expired", count=2)
    assert relay.mails == []


def test_a_copy_of_a_whole_row_is_sent_or_refused(daemon, relay):
    daemon.run("pause")
    daemon.send()
    copy = {name: value for name, value in daemon.rows()[0].items() if name != "id"} | {
        "to_address": "copy@example.org"
    }
    expected = ["user@example.org"]
    try:
        daemon.insert(**copy)
        expected.insert(0, "copy@example.org")
    except apsw.ConstraintError as refusal:
        assert "mailqueued: " in str(refusal)
    daemon.run("resume")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == expected


def test_an_id_that_is_given_again_does_not_erase_the_history_of_its_first_mail(daemon):
    row_id = daemon.send(to="first@example.org")
    daemon.wait_until_empty()
    try:
        daemon.insert(id=row_id, to_address="second@example.org")
    except apsw.ConstraintError as refusal:
        assert "mailqueued: id" in str(refusal)
    daemon.wait_until_empty()
    assert daemon.sql("select outcome from email_history where to_address = 'first@example.org'") == [
        {"outcome": "sent"}
    ]
