"""Format 1 becomes format 2. Every database here was written by release 0.1.0, which git supplies."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys

import apsw
import pytest
from harness.daemon import PROGRAM, ROOT, Daemon, patched
from harness.ports import HOST, free_port
from harness.programs import need
from harness.relay import CLOSE, STALL, Relay

RELEASE = "39a10e4"
# With retry_delay set, the deferred row stays put however long ago it was written.
SETTINGS = {"queue": {"retry_delay": "5h", "poll_interval": "100ms"}}
SENT_MAIL = b"Message-ID: <sent@example.com>\r\nDate: Sat, 02 Jan 2027 10:00:00 +0000\r\n\r\nHello.\r\n"
LONG_TEXT = "".join(f"Line {number} of a long text.\n" for number in range(30_000))
USERS_COLUMNS = "id, state, from_address, to_address, subject, message, retry_count, last_try_time, created, error"

GOES_BY_ITSELF = ["outage", "before-fence", "first", "second", "long-smtp", "sql1", "sql2", "unread", "long-unread"]
STAYS = {"failed": "failed", "deferred": "deferred", "uncertain": "uncertain", "held": "held", "fenced": "uncertain"}


def address(name):
    return f"{name}@example.org"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    need("git")
    file = tmp_path_factory.mktemp("released") / "mailqueued.py"
    file.write_bytes(subprocess.check_output(["git", "-C", ROOT, "show", f"{RELEASE}:mailqueued.py"]))
    return (sys.executable, str(file))


@pytest.fixture(scope="module")
def old_folder(released, tmp_path_factory):
    """A paused queue with a row in every state, as a kill left it."""
    with Relay() as relay:
        down = {"host": HOST, "port": free_port(), "tls": "none", "senders": ["outage@example.com"]}
        with Daemon(tmp_path_factory.mktemp("old"), [down, relay], SETTINGS, program=released) as old:
            old.wait_for_event("sent", id=old.send(SENT_MAIL, to=address("sent")))
            for name, stage, action in [
                ("failed", "rcpt", "550 5.1.1 No such user"),
                ("deferred", "rcpt", "450 4.2.0 Later"),
                ("uncertain", "dot", CLOSE),
            ]:
                relay.fault(stage, action, times=1)
                old.wait_for_row(id=old.send(to=address(name)), state=name)
            old.wait_for_row(id=old.send(sender="outage@example.com", to=address("outage")), state="deferred")
            for name, stage in [("fenced", "dot"), ("before-fence", "data")]:
                stall = relay.fault(stage, STALL, times=1)
                old.send(to=address(name))
                old.wait_for(lambda stall=stall: stall.hits)
            old.run("pause")
            old.run("hold", old.send(to=address("held")))
            old.send(to=[address("first"), address("second")], body="For two.")
            old.send(to=address("long-smtp"), body=LONG_TEXT)
            old.insert(to_address=f"{address('sql1')}, {address('sql2')}", message="Total: 12 €")
            old.wait_for_row(to_address=address("sql2"))
            old.kill()
    return old.database.parent


@pytest.fixture
def daemon(make_daemon, relay, old_folder):
    """Not started, on a copy of that queue, with two more rows that no daemon has seen."""
    daemon = make_daemon(relay, SETTINGS, start=False)
    shutil.copytree(old_folder, daemon.database.parent)
    daemon.insert(to_address=address("unread"))
    daemon.insert(to_address=address("long-unread"), message=LONG_TEXT)
    assert format_of(daemon) == 1
    return daemon


def format_of(daemon):
    return daemon.sql("pragma user_version")[0]["user_version"]


def schema(daemon):
    return {row["name"]: row for row in daemon.sql("select type, name, tbl_name, sql from sqlite_master")}


def columns(daemon, table="email_queue"):
    return {row["name"] for row in daemon.sql("select name from pragma_table_xinfo(?)", table)}


def assert_the_queue_is_served(daemon, relay):
    daemon.run("resume")
    daemon.send(to=address("new"))
    daemon.wait_for(lambda: daemon.states() == {address(name): state for name, state in STAYS.items()})
    sent = sorted(map(address, [*GOES_BY_ITSELF, "new"]))
    assert sorted(relay.recipients) == sent
    assert sorted(row["to_address"] for row in daemon.sql("select * from email_history where outcome = 'sent'")) == sent
    assert daemon.sql("pragma integrity_check") == [{"integrity_check": "ok"}]
    assert not daemon.events("error")


# The rows


def test_each_row_goes_on_from_where_it_was(daemon, relay):
    assert set(daemon.states().values()) == {"queued", "sending", "deferred", "failed", "uncertain", "held"}
    at_rest = f"select {USERS_COLUMNS} from email_queue where id in (select value from json_each(?))"
    ids = json.dumps([daemon.rows(to_address=address(name))[0]["id"] for name in STAYS if name != "fenced"])
    before = daemon.sql(at_rest, ids)
    daemon.start().wait_for_event("relay_up")
    assert format_of(daemon) == 2
    assert "paused" in daemon.run("status").stdout
    assert relay.mails == []

    assert_the_queue_is_served(daemon, relay)
    assert daemon.sql(at_rest, ids) == before
    texts = {to: mail.message.get_content().replace("\r\n", "\n") for mail in relay.mails for to in mail.recipients}
    assert texts[address("long-smtp")].strip() == texts[address("long-unread")].strip() == LONG_TEXT.strip()
    assert texts[address("sql2")].strip() == "Total: 12 €"
    assert texts[address("second")].strip() == "For two."

    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.run("release", *(row["id"] for row in daemon.rows() if row["state"] in ("held", "uncertain")))
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == sorted(map(address, [*GOES_BY_ITSELF, *STAYS, "new"]))


def test_ids_counters_and_the_duplicate_guard_carry_over(daemon):
    last = daemon.insert()
    daemon.sql("delete from email_queue where id = ?", last)
    daemon.start()
    assert daemon.send() == last + 1
    daemon.wait_for(lambda: (daemon.metric("failed_total"), daemon.metric("uncertain_total")) == (1, 2))
    daemon.send(SENT_MAIL, to=address("sent"))
    daemon.wait_for_event("duplicate", to=address("sent"))


def test_old_rows_are_retried_and_purged_on_time_and_not_reported_again(daemon, relay):
    age = "update email_queue set last_try_time = datetime('now', ?) where to_address = ?"
    daemon.sql(age, "-6 hours", address("deferred"))
    daemon.sql(age, "-8 days", address("failed"))
    daemon.configure(queue={"bounce_to": "postmaster@example.com"})
    daemon.start().run("resume")
    daemon.wait_for_event("expired", to=address("failed"))
    daemon.wait_for(lambda: set(daemon.states().values()) == {"held", "uncertain"})
    assert sorted(relay.recipients) == sorted(map(address, [*GOES_BY_ITSELF, "deferred"]))


def test_rows_that_the_release_let_in_and_never_dealt_with_are_dealt_with(daemon, relay):
    odd = {
        "zero": {"id": 0},
        "negative": {"id": -5},
        "sending": {"state": "sending"},
        "timeless": {"state": "deferred", "retry_count": 1},
        "wordy": {"retry_count": 1, "last_try_time": "Jan 1 2020"},
        "future": {"retry_count": 1, "last_try_time": "2999-01-01 00:00:00"},
        "created": {"created": "yesterday"},
    }
    for name, values in odd.items():
        daemon.insert(to_address=address(name), **values)
    daemon.start().run("resume")
    daemon.wait_for(lambda: len(daemon.rows()) == len(STAYS))
    daemon.restart().wait_for_event("sent", id=daemon.send(to=address("new")))
    assert sorted(relay.recipients) == sorted(map(address, [*GOES_BY_ITSELF, *odd, "new"]))


def test_a_migrated_file_can_do_what_a_new_one_can(daemon, make_daemon, relay):
    daemon.start()
    new = make_daemon(relay)
    assert schema(daemon).keys() == schema(new).keys()
    for name, entry in schema(new).items():
        if entry["type"] == "table":
            assert columns(daemon, name) == columns(new, name)
        else:
            assert schema(daemon)[name] == entry
    later = daemon.insert(send_after=daemon.sql("select datetime('now', '+1 day') as time")[0]["time"])
    daemon.wait_for_row(id=later, state="scheduled")


def test_a_connection_that_was_open_throughout_sees_the_new_format(daemon):
    with contextlib.closing(daemon.connect()) as app:
        app.execute("select * from email_queue").fetchall()
        daemon.start()
        app.execute("update email_queue set send_after = datetime('now', '+1 day') where to_address like 'deferred@%'")
    assert daemon.states()[address("deferred")] == "scheduled"


# What users have added


def test_users_columns_indexes_triggers_and_views_survive(daemon, relay):
    daemon.sql("""
        alter table email_queue add column customer integer not null default 7 check (customer > 0);
        alter table email_queue add column domain as (substr(to_address, instr(to_address, '@') + 1));
        update email_queue set customer = 8 where state = 'held';
        create index by_customer on email_queue (customer) where state = 'held';
        create table gone (recipient, customer);
        create table touched (id);
        create trigger note_gone after delete on email_queue
            begin insert into gone values (old.to_address, old.customer); end;
        create trigger note_touched after update on email_queue begin insert into touched values (new.id); end;
        create view stuck as select to_address, customer, domain from email_queue where state = 'held';
        create view broken as select * from a_table_that_was_dropped""")
    theirs = ["by_customer", "gone", "note_gone", "note_touched", "stuck", "broken"]
    before = [schema(daemon)[name] for name in theirs]
    daemon.run("status")
    assert format_of(daemon) == 2
    assert daemon.sql("select * from touched") == []
    assert [schema(daemon)[name] for name in theirs] == before

    assert_the_queue_is_served(daemon.start(), relay)
    assert daemon.sql("select * from stuck") == [
        {"to_address": address("held"), "customer": 8, "domain": "example.org"}
    ]
    assert sorted(row["recipient"] for row in daemon.sql("select * from gone")) == sorted(relay.recipients)
    with pytest.raises(apsw.ConstraintError, match="customer"):
        daemon.insert(customer=0)


def test_a_users_column_with_one_of_our_new_names_is_renamed_with_all_that_uses_it(daemon, make_daemon, relay):
    names = sorted(columns(make_daemon(relay)) - columns(daemon))
    assert {"priority", "send_after", "attempts"} <= set(names)
    for name in names:
        daemon.sql(f"alter table email_queue add column {name.upper()} default 'their {name}'")
    daemon.sql("""
        create index by_priority on email_queue (priority);
        create view urgency as select priority as value from email_queue where state = 'held';
        create table gone (value);
        create trigger note_gone after delete on email_queue begin insert into gone values (old.attempts); end""")
    assert_the_queue_is_served(daemon.start(), relay)
    (held,) = daemon.rows(state="held")
    assert [held[f"own_{name}"] for name in names] == [f"their {name}" for name in names]
    assert daemon.events("renamed", column="priority", to="own_priority")
    assert daemon.sql("select * from urgency") == [{"value": "their priority"}]
    assert daemon.sql("select name from pragma_index_info('by_priority')") == [{"name": "own_priority"}]
    assert daemon.sql("select distinct value from gone") == [{"value": "their attempts"}]


def test_a_rename_finds_a_free_name(daemon, relay):
    daemon.sql("""
        alter table email_queue add column priority default 'first';
        alter table email_queue add column own_priority default 'second';
        create table email_history as select 'first' as value;
        create table own_email_history as select 'second' as value""")
    assert_the_queue_is_served(daemon.start(), relay)
    renamed = {event.get("column") or event["table"]: event["to"] for event in daemon.events("renamed")}
    (held,) = daemon.rows(state="held")
    assert (held[renamed["priority"]], held["own_priority"]) == ("first", "second")
    assert daemon.sql(f"select * from {renamed['email_history']}") == [{"value": "first"}]


def test_a_users_own_history_table_goes_on_filling_under_its_new_name(daemon, relay):
    daemon.sql("""
        create table email_history (recipient, time default current_timestamp);
        insert into email_history (recipient) values ('earlier@example.org');
        create index email_history_time on email_history (time);
        create view recent as select recipient from email_history;
        create trigger keep_history after delete on email_queue
            begin insert into email_history (recipient) values (old.to_address); end""")
    assert_the_queue_is_served(daemon.start(), relay)
    assert daemon.events("renamed", table="email_history", to="own_email_history")
    for name in ("own_email_history", "recent"):
        found = [row["recipient"] for row in daemon.sql(f"select * from {name}")]
        assert sorted(found) == sorted(["earlier@example.org", *relay.recipients])


THEIRS = {
    "table": "create table {} (their_mark)",
    "view": "create view {} as select 1 as their_mark",
    "index": "create index {} on email_queue (subject) where subject = 'their_mark'",
    "trigger": "create trigger {} after delete on email_queue begin select 'their_mark'; end",
}


@pytest.mark.parametrize("kind", THEIRS)
def test_whatever_has_one_of_our_new_names_survives_and_does_not_stand_in_for_ours(daemon, make_daemon, relay, kind):
    ours = schema(make_daemon(relay))
    # In SQLite, triggers have one set of names, and all else shares another.
    names = [name for name in ours.keys() - schema(daemon) if (ours[name]["type"] == "trigger") == (kind == "trigger")]
    assert names
    for name in names:
        daemon.sql(THEIRS[kind].format(name))
    assert_the_queue_is_served(daemon.start(), relay)
    found = schema(daemon)
    assert sum("their_mark" in (entry["sql"] or "") for entry in found.values()) == len(names)
    assert [found[name] for name in names] == [ours[name] for name in names]


# A kill midway

DIE_AT_STATEMENT = """
import apsw, os, signal

def trace(cursor, statement, values):
    if cursor.connection.in_transaction and {0!r} in statement.upper():
        cursor.connection.cache_flush()
        os.kill(os.getpid(), signal.SIGKILL)
    return True

apsw.connection_hooks.append(lambda connection: setattr(connection, "exec_trace", trace))
"""


def test_a_kill_midway_leaves_the_file_as_it_was(daemon, relay, released):
    before = schema(daemon), daemon.rows()
    for statement in ("ADD COLUMN", "UPDATE ", "CREATE TABLE", "CREATE TRIGGER", "COMMIT"):
        daemon.program = patched(DIE_AT_STATEMENT.format(statement))
        assert daemon.start(wait=False).wait_exit() == -signal.SIGKILL
        assert (format_of(daemon), schema(daemon), daemon.rows()) == (1, *before), statement
    daemon.program = released
    assert len(daemon.run("list", "--json").stdout.splitlines()) == len(daemon.rows())
    daemon.program = PROGRAM
    assert_the_queue_is_served(daemon.start(), relay)


# Two versions on one host


@pytest.fixture
def older(make_daemon, relay, released, tmp_path_factory):
    """The release is serving, and the commands are the new ones, as between an install and a restart."""
    listen = [f"unix:{tmp_path_factory.mktemp('run')}/smtp.sock", f"{HOST}:{free_port()}"]
    daemon = make_daemon(relay, {"ingress": {"listen": listen}}, program=released)
    daemon.program = PROGRAM
    return daemon


def test_commands_ask_for_a_restart_and_leave_the_older_daemon_its_file(older, relay):
    before = schema(older)
    backup = older.folder / "backup.db"
    for command in ("status", "list", "history", "show 1", "retry --all", "pause", "reload", f"backup {backup}"):
        done = older.run(*command.split(), check=False)
        assert (done.returncode, "restart" in done.stderr, len(done.stderr.splitlines())) == (75, True, 1), done
    assert older.run("status", "--check", check=False).returncode in (1, 2)
    assert older.run("serve", check=False).returncode != 0
    assert (format_of(older), schema(older)) == (1, before)
    older.wait_for_event("sent", id=older.send())
    older.restart().wait_for_event("sent", id=older.send())
    assert (format_of(older), len(relay.mails)) == (2, 2)


@pytest.mark.parametrize("way", ["config", "socket", "port"])
def test_sendmail_hands_its_mail_to_the_older_daemon(older, relay, way):
    socket, port = older.config["ingress"]["listen"]
    env = {"config": {}, "socket": {"MAILQUEUED_INGRESS_LISTEN": socket}, "port": {"MAILQUEUED_INGRESS_LISTEN": port}}
    done = older.sendmail("-f", "app@example.com", "user@example.org", input="Subject: Hi\n\nText.\n", env=env[way])
    older.wait_until_empty()
    assert (done.stderr, format_of(older)) == ("", 1)
    assert [mail.message.get_content().strip() for mail in relay.mails] == ["Text."]


def test_with_no_daemon_sendmail_migrates_the_file_and_queues_its_mail(daemon, relay):
    daemon.configure(ingress={"listen": [f"{HOST}:{free_port()}"]})
    daemon.sendmail("-f", "app@example.com", address("sendmail"), input="Text.\n")
    assert format_of(daemon) == 2
    daemon.start().run("resume")
    daemon.wait_for(lambda: len(daemon.rows()) == len(STAYS))
    assert sorted(relay.recipients) == sorted(map(address, [*GOES_BY_ITSELF, "sendmail"]))


def test_the_release_refuses_a_migrated_file(daemon, released):
    daemon.start().stop()
    before = daemon.rows()
    daemon.program = released
    done = daemon.run("serve", check=False)
    assert (done.returncode != 0, "newer" in done.stderr) == (True, True)
    assert daemon.rows() == before
