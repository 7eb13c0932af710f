"""A page of the file is overwritten while the daemon is stopped."""

import json
import random

import pytest
from harness.clock import MINUTE

PAGE = 4096
MARK = "THE-DAMAGE-GOES-HERE"
LINE = "x" * 70 + "\n"
RUBBISH = {"zeros": bytes(PAGE), "noise": random.Random(1).randbytes(PAGE)}


def overwrite(daemon, offset, rubbish):
    with daemon.database.open("r+b") as file:
        file.seek(offset - offset % PAGE)
        file.write(RUBBISH[rubbish])


def damage_marked_text(daemon, rubbish):
    """An SQL row's text can be in the file twice: in the row, and in the mail that was made of it."""
    data, offset = daemon.database.read_bytes(), -1
    assert MARK.encode() in data
    while (offset := data.find(MARK.encode(), offset + 1)) >= 0:
        overwrite(daemon, offset, rubbish)


def queue_around(daemon, submit, lines_before, lines_after):
    """Leave a stopped daemon with a marked mail between two others."""
    daemon.run("pause")
    daemon.send(to="before@example.org")
    text = LINE * lines_before + f"{MARK}\n" * 3 + LINE * lines_after
    if submit == "smtp":
        row_id = daemon.send(to="damaged@example.org", body=text)
    elif submit == "sql":
        row_id = daemon.insert(to_address="damaged@example.org", message=text)
        daemon.wait_for_event("accepted", id=row_id)
    daemon.stop()
    if submit == "sql while stopped":
        row_id = daemon.insert(to_address="damaged@example.org", message=text)
    daemon.insert(to_address="after@example.org")
    daemon.run("resume")
    return row_id


@pytest.mark.parametrize(
    ("submit", "lines_before", "lines_after", "rubbish"),
    [
        ("smtp", 300, 300, "zeros"),
        ("smtp", 300, 300, "noise"),
        pytest.param("smtp", 300, 0, "zeros", id="smtp-last page"),
        pytest.param("smtp", 9000, 3000, "noise", id="smtp-large"),
        pytest.param("sql", 9000, 3000, "noise", id="sql-large"),
        pytest.param("sql while stopped", 9000, 3000, "zeros", id="sql while stopped-large"),
    ],
)
def test_damage_in_one_mail_holds_that_mail_and_no_other(daemon, relay, submit, lines_before, lines_after, rubbish):
    row_id = queue_around(daemon, submit, lines_before, lines_after)
    damage_marked_text(daemon, rubbish)

    def waiting():
        return [(row["id"], row["state"]) for row in daemon.sql("select id, state from email_queue")]

    daemon.start().wait_for(lambda: waiting() == [(row_id, "held")])
    assert "damaged" in json.loads(daemon.run("list", "--json").stdout)["error"]
    assert "Traceback" not in daemon.run("show", row_id, check=False).stderr
    daemon.run("release", row_id)
    daemon.wait_for_event("held", count=2, id=row_id)
    daemon.run("delete", row_id)
    daemon.restart().wait_for_event("sent", id=daemon.send(to="new@example.org"))
    daemon.wait_for(lambda: waiting() == [])
    assert sorted(relay.recipients) == ["after@example.org", "before@example.org", "new@example.org"]


def test_a_damaged_mail_that_is_given_new_text_can_be_released(daemon, relay):
    row_id = queue_around(daemon, "smtp", 300, 300)
    damage_marked_text(daemon, "noise")
    daemon.start().wait_for_event("held", id=row_id)
    daemon.sql("update email_queue set message = 'Sound text' where id = ?", row_id)
    daemon.run("release", row_id)
    daemon.wait_for_event("sent", id=row_id)
    assert [b"Sound text" in mail.data for mail in relay.mails].count(True) == 1


def test_several_damaged_mails_in_a_row_stop_no_other(daemon, relay):
    daemon.run("pause")
    text = LINE * 300 + f"{MARK}\n" * 3 + LINE * 300
    bodies = {"a": text, "b": text, "c": LINE, "d": text, "e": LINE}
    ids = {name: daemon.send(to=f"{name}@example.org", body=body) for name, body in bodies.items()}
    daemon.stop()
    daemon.run("resume")
    damage_marked_text(daemon, "noise")
    daemon.start().wait_for_event("sent", count=2)
    daemon.wait_for(lambda: [row["id"] for row in daemon.rows(state="held")] == [ids[name] for name in "abd"])
    assert sorted(relay.recipients) == ["c@example.org", "e@example.org"]


def assert_it_exits_with_advice(daemon):
    assert daemon.start(wait=False).wait_exit() > 0
    assert "Traceback" not in daemon.log()
    assert all(words in daemon.log().splitlines()[-1] for words in ("damaged", "mailqueued restore"))


@pytest.mark.parametrize("submit", ["sql", "sql while stopped"])
def test_damage_in_a_text_that_is_part_of_its_row_counts_as_damage_to_the_table(daemon, relay, submit):
    """SQLite can neither update nor delete such a row, so it cannot be held."""
    queue_around(daemon, submit, 300, 300)
    damage_marked_text(daemon, "noise")
    assert_it_exits_with_advice(daemon)
    assert "damaged@example.org" not in relay.recipients


@pytest.mark.parametrize("table", ["sqlite_master", "email_queue", "email_history", "an index"])
def test_damage_elsewhere_gets_a_message_that_says_what_to_do(daemon, relay, table):
    daemon.run("pause")
    daemon.send()
    daemon.stop()
    daemon.run("resume")
    backup = daemon.folder / "backup.db"
    daemon.run("backup", backup)
    if table == "sqlite_master":
        offsets = [daemon.database.read_bytes().index(b"CREATE TRIGGER")]
    else:
        where = "type = 'index' and tbl_name = 'email_queue'" if table == "an index" else f"name = '{table}'"
        offsets = [(row["rootpage"] - 1) * PAGE for row in daemon.sql(f"select * from sqlite_master where {where}")]
    for offset in offsets:
        overwrite(daemon, offset, "noise")

    assert_it_exits_with_advice(daemon)
    for command in ("status", "list", "history"):
        done = daemon.run(command, check=False)
        assert done.returncode == 0 or "mailqueued restore" in done.stderr, done

    copies = len(relay.mails)
    daemon.run("restore", backup)
    daemon.start().wait_for_event("sent", id=daemon.send(to="new@example.org"))
    daemon.wait_for(lambda: set(daemon.states().values()) <= {"uncertain"})
    assert relay.recipients.count("user@example.org") <= 1
    assert copies or "user@example.org" in [*relay.recipients, *daemon.states()]


def test_a_failed_mail_whose_header_is_damaged_is_reported_and_stops_no_other(make_daemon, relay, clock):
    daemon = make_daemon(relay, {"queue": {"bounce_to": "ops@example.net"}}, program=clock.program)
    relay.fault("dot", "554 5.7.1 No", times=1)  # The report on such a refusal waits a minute.
    padding = f"X-Padding: {LINE}" * 300
    message = f"Subject: Your invoice\n{padding}X-Mark: {MARK}\n{padding}\nHello.\n"
    row_id = daemon.send(message.replace("\n", "\r\n").encode(), to="damaged@example.org")
    daemon.wait_for_event("failed", id=row_id)
    daemon.stop()
    damage_marked_text(daemon, "noise")
    clock.advance(2 * MINUTE)

    daemon.start().wait_for_event("sent", to="ops@example.net")
    daemon.wait_for_event("sent", id=daemon.send(to="new@example.org"))
    assert relay.recipients == ["ops@example.net", "new@example.org"]
    assert all(words in relay.mails[0].data for words in (b"damaged@example.org", b"Subject: Your invoice"))
