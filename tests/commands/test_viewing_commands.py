"""status, list, show and mailq."""

import json
import re
import sys

from harness.daemon import ROOT
from views import ids, objects, table


def test_status_sums_up_the_daemon_and_the_queue(mixed, relay):
    mixed.sql("update email_queue set created = datetime('now', '-200 minutes') where state = 'deferred'")
    mixed.sql("update email_queue set created = datetime('now', '-3 days') where state = 'failed'")
    counts = {"queued": 1, "sending": 0, "deferred": 1, "failed": 1, "uncertain": 1, "held": 1, "scheduled": 0}
    status = json.loads(mixed.run("status", "--json").stdout)
    assert 12000 <= status.pop("oldest_waiting_seconds") < 12200
    assert {"error": "RCPT: 550 5.1.1 No such user", "count": 1} in status.pop("errors")
    assert {each["condition"] for each in status.pop("trouble")} == {"paused", "waiting", "failed", "uncertain", "held"}
    assert status == {
        "database": str(mixed.database),
        "running": True,
        "pid": mixed.process.pid,
        "paused": True,
        "relays": [{"name": f"127.0.0.1:{relay.port}", "state": "up", "last_error": None, "last_error_time": None}],
        "redirect_to": None,
        "config_changed": False,
        "counts": counts,
    }
    lines = table(mixed.run("status").stdout)
    expected = [["database", str(mixed.database)], ["oldest waiting", "3h 20m"], ["1", "RCPT: 450 4.2.0 Greylisted"]]
    assert [line for line in expected + [[state, str(n)] for state, n in counts.items()] if line not in lines] == []


def test_status_keeps_a_relays_last_error_and_sees_that_a_killed_daemon_is_down(make_daemon, relay):
    relay.stop()
    daemon = make_daemon(relay.settings(name="main"))
    daemon.wait_for(lambda: re.search("main down.*refused", daemon.run("status").stdout))
    daemon.kill()
    assert re.search("not running\n.*main unknown.*refused", daemon.run("status").stdout)


def test_status_puts_the_commonest_error_first(stopped):
    for error in ("rare", "common", "common"):
        stopped.insert(state="failed", error=error)
    assert table(stopped.run("status").stdout.partition("commonest errors\n")[2])[:2] == [
        ["2", "common"],
        ["1", "rare"],
    ]


def test_list_json_is_an_object_a_line_keyed_by_column(mixed):
    mixed.stop()
    listed = objects(mixed, "list")
    columns = listed[0].keys() - {"next_try", "delivered_to", "message_id"}
    assert columns >= {"id", "state", "from_address", "to_address", "message", "retry_count", "attempts", "error"}
    assert [[row[name] for name in columns] for row in listed] == [
        [row[name] for name in columns] for row in mixed.rows()
    ]
    assert [row["state"] for row in listed if row["next_try"]] == ["deferred"]
    assert len({row["message_id"] for row in listed}) == len(listed)


def test_list_is_aligned_and_has_ages_that_people_can_read(stopped):
    for subject, age in [("Short", "-5 minutes"), ("A longer subject", "-200 minutes"), ("请确认订单", "-52 hours")]:
        created = stopped.sql("select datetime('now', ?) as time", age)[0]["time"]
        stopped.insert(subject=subject, created=created, error="The error")
    text = stopped.run("list", env={"TZ": "EST5"}).stdout
    assert [row[2] for row in table(text)] == ["AGE", "5m", "3h 20m", "2d 4h"]
    as_wide_as_shown = re.sub("[\u4e00-\u9fff]", "xx", text)
    assert (
        len({line.lower().index("the error" if "@" in line else "error") for line in as_wide_as_shown.splitlines()})
        == 1
    )


def test_filters_combine_and_an_address_matches_only_itself(stopped):
    bob = stopped.insert(to_address="Bob <bob@example.org>", subject="Größe 100%", state="held")
    jim = stopped.insert(to_address="jimbob@example.org", subject="Größe 1000", state="failed")
    other = stopped.insert(to_address="bob@example.org.example", from_address=None)
    expected = {
        ("--to", "BOB@example.org"): [bob],
        ("--to", "@example.org"): [bob, jim],
        ("--to", "bob"): [bob, jim, other],
        ("--from", "app@example.com"): [bob, jim],
        ("--subject", "GRÖSSE 100%"): [bob],
        ("--state", "held,queued"): [bob, other],
        ("--state", "failed", "--to", "bob@example.org"): [],
    }
    assert {filters: ids(stopped, "list", *filters) for filters in expected} == expected


def test_an_empty_queue_is_a_sentence_or_no_json_at_all(stopped):
    assert stopped.run("list").stdout == "The queue is empty.\n"
    assert objects(stopped, "list") == []


def test_rows_with_odd_values_can_be_listed_and_shown(stopped):
    stopped.sql(
        "insert into email_queue (from_address, to_address, subject, message, error)"
        " values (null, null, cast(x'47f6' as text), x'00ff', 42)"
    )
    assert table(stopped.run("list").stdout)[1][3:] == ["0", "-", "-", "-", "Gö", "42"]
    assert json.loads(stopped.run("show", 1, "--json").stdout)["subject"] == "Gö"
    assert ["error", "42"] in table(stopped.run("show", 1).stdout)
    assert ["queued", "1"] in table(stopped.run("status").stdout)


def test_show_gives_the_row_and_raw_gives_the_bytes_that_the_relay_gets(daemon, relay):
    daemon.run("pause")
    row_id = daemon.send(subject="A long one", body=".A line of the body.\n" * 30_000)
    text = daemon.run("show", row_id).stdout
    assert ["state", "queued"] in table(text)
    assert "\nSubject: A long one\n" in text
    assert "--raw" in text.splitlines()[-1]
    raw = daemon.run("show", row_id, "--raw", input=b"").stdout
    assert json.loads(daemon.run("show", row_id, "--json").stdout)["raw"] == raw.decode()
    daemon.run("resume")
    daemon.wait_for_event("sent")
    assert relay.mails[0].data == raw
    assert ["outcome", "sent"] in table(daemon.run("show", row_id).stdout)


def test_called_as_mailq_it_lists(stopped, tmp_path):
    stopped.insert(created="2020-01-01 00:00:00")
    listing = stopped.run("list").stdout
    assert stopped.sendmail("-bp").stdout == listing
    (tmp_path / "mailq").symlink_to(ROOT / "mailqueued.py")
    stopped.program = [sys.executable, tmp_path / "mailq"]
    assert stopped.run().stdout == listing
    assert listing.count("user@example.org") == 1
