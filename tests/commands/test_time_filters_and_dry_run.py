"""--since, --before, --message-id and --dry-run."""

import time

import pytest
from harness.programs import need
from views import changed, deliver, ids


def with_id(message_id):
    return f"Message-ID: <{message_id}>\r\nSubject: Hello\r\n\r\nHello.\r\n".encode()


@pytest.mark.parametrize("command", ["list", "history"])
def test_since_and_before_take_an_age_or_a_date(stopped, command):
    hours_ago = [time.strftime("%F %T", time.gmtime(time.time() - hours * 3600)) for hours in (72, 3, 0)]
    times = ["2020-03-01 23:59:59", "2020-03-02 00:00:00", *hours_ago]
    first, second, days, hours, now = (stopped.insert(created=each) for each in times)
    if command == "history":
        stopped.sql("delete from email_queue")
        for row_id, each in enumerate(times, first):
            stopped.sql("update email_history set time = ? where id = ?", each, row_id)
    expected = {
        ("--since", "2d"): [hours, now],
        ("--since", "90m"): [now],
        ("--before", "2d"): [first, second, days],
        ("--since", "4d", "--before", "1h"): [days, hours],
        ("--before", "2020-03-02"): [first],
        ("--since", "2020-03-02", "--before", "2020-03-03"): [second],
        ("--before", "2020-03-02T02:00:00+02:00"): [first],
    }
    stopped.env = {"TZ": "UTC"}
    assert {filters: sorted(ids(stopped, command, *filters)) for filters in expected} == expected


@pytest.mark.parametrize("value", ["", "last tuesday", "2020-13-01", "-2d", "2020"])
def test_a_time_that_cannot_be_read_deletes_nothing_and_says_what_is_wanted(stopped, value):
    stopped.insert(created="2019-01-01 00:00:00")
    done = stopped.run("delete", f"--before={value}", check=False)
    assert done.returncode == 2
    assert "2d" in done.stderr.splitlines()[-1]
    assert len(stopped.rows()) == 1


def test_an_age_is_enough_to_select_rows_but_not_uncertain_ones(mixed):
    mixed.sql("update email_queue set created = datetime('now', '-3 days') where state in ('failed', 'uncertain')")
    assert changed(mixed, "delete", "--before", "2d") == 1
    assert sorted(mixed.states().values()) == ["deferred", "held", "queued", "uncertain"]


def test_a_message_id_is_found_with_or_without_its_brackets(daemon):
    sent = deliver(daemon, with_id("7@example.com"))
    deliver(daemon, with_id("17@example.com"))
    daemon.run("pause")
    waiting = daemon.send(with_id("8@example.com"))
    daemon.send(with_id("18@example.com"))
    for form in ("<{}@example.com>", "{}@example.com"):
        assert ids(daemon, "history", "--message-id", form.format(7)) == [sent]
        assert ids(daemon, "list", "--message-id", form.format(8)) == [waiting]
    assert changed(daemon, "hold", "--message-id", "8@example.com") == 1
    assert [row["id"] for row in daemon.rows(state="held")] == [waiting]


@pytest.mark.parametrize(("command", "count"), [("retry", 3), ("hold", 3), ("release", 1), ("delete", 4)])
def test_a_dry_run_counts_what_the_real_one_changes_and_writes_nothing(mixed, command, count):
    need("sqlite3")
    mixed.stop()
    before = mixed.shell(".dump")
    said = mixed.run(command, "--all", "--dry-run").stdout
    assert mixed.shell(".dump") == before
    assert f"{count} row" in said
    assert "would" in said
    assert changed(mixed, command, "--all") == count


def test_a_dry_run_explains_an_id_that_could_not_be_changed(stopped):
    done = stopped.run("retry", stopped.insert(state="held"), "--dry-run", check=False)
    assert done.returncode == 1
    assert "release" in done.stderr
