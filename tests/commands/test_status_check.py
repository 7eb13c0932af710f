"""`status --check` gives one line and an exit status, and agrees with `status` and the metrics."""

import re
import signal

import pytest
from harness.daemon import patched
from harness.relay import CLOSE
from views import deliver, status

WELL, NEEDS_A_LOOK, NOT_FLOWING = range(3)


def check(daemon):
    done = daemon.run("status", "--check", check=False)
    (line,) = (done.stdout + done.stderr).splitlines()
    return done.returncode, line


def trouble(daemon):
    return {each["condition"]: each["severity"] for each in status(daemon)["trouble"]}


def measured_trouble(daemon):
    series = {re.fullmatch(r'mailqueued_trouble\{condition="(.*)"\}', key): n for key, n in daemon.metrics().items()}
    return {match[1]: value for match, value in series.items() if match and value}


def assert_all_agree(daemon, expected):
    """`expected` is {condition: severity}. Returns the line that --check prints."""
    daemon.wait_for(lambda: measured_trouble(daemon) == expected)
    daemon.wait_for(lambda: trouble(daemon).keys() == expected.keys())
    code, line = check(daemon)
    assert code == max(expected.values(), default=WELL)
    text = daemon.run("status").stdout
    for each in status(daemon)["trouble"]:
        assert each["text"] in line
        assert each["advice"]
        assert each["advice"] in text
    return line


def test_all_is_well_with_sent_deferred_and_scheduled_mail(daemon, relay):
    deliver(daemon)
    relay.fault("rcpt", "450 4.2.0 Greylisted")
    daemon.wait_for_event("deferred", id=daemon.send())
    daemon.insert(created="2020-01-01 00:00:00", send_after=daemon.sql("select datetime('now', '1 day') t")[0]["t"])
    assert assert_all_agree(daemon, {}).startswith("OK")


def test_a_stopped_or_killed_daemon_is_critical(daemon):
    daemon.stop()
    code, line = check(daemon)
    assert code == NOT_FLOWING
    assert "not running" in line
    daemon.start().kill()
    assert check(daemon)[0] == NOT_FLOWING
    assert list(trouble(daemon)) == ["daemon_down"]


def test_a_frozen_daemon_is_critical(daemon):
    daemon.send_signal(signal.SIGSTOP)
    daemon.program = patched("mailqueued.STALLED_AFTER = 0.5")
    daemon.wait_for(lambda: check(daemon)[0] == NOT_FLOWING)
    assert list(trouble(daemon)) == ["stalled"]


@pytest.mark.parametrize("fault", ["no database", "bad config"])
def test_a_check_that_cannot_be_made_is_critical(make_daemon, relay, fault):
    daemon = make_daemon(relay, {"queue": {"max_trys": 1}} if fault == "bad config" else {}, start=False)
    assert check(daemon)[0] == NOT_FLOWING


def test_a_lock_file_that_cannot_be_read_is_critical(stopped):
    lock = stopped.database.with_name("queue.db-lock")
    lock.unlink(missing_ok=True)
    lock.mkdir()  # Permissions would not stop root.
    code, line = check(stopped)
    assert (code, line.partition(":")[0]) == (NOT_FLOWING, "CRITICAL")


def test_a_wrong_password_is_critical_before_any_mail_is_sent(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users={"app": "right"})
    daemon = make_daemon(relay.settings(name="main", password="wrong"))
    line = assert_all_agree(daemon, {"relay_down": NOT_FLOWING})
    assert "main" in line
    assert "535" in daemon.run("status").stdout


def test_a_relay_that_is_down_needs_only_a_look_while_its_spare_works(make_daemon, make_relay, relay):
    relay.stop()
    daemon = make_daemon([relay, make_relay()])
    deliver(daemon)
    assert_all_agree(daemon, {"relay_down": NEEDS_A_LOOK})
    relay.start()
    assert_all_agree(daemon, {})


def test_a_relay_that_refuses_everything_is_critical_until_it_takes_mail(daemon, relay):
    refusal = relay.fault("mail", "550 5.7.1 This account is closed")
    for number in range(5):
        daemon.send(to=f"user{number}@example.org", subject=f"Mail {number}")
    assert_all_agree(daemon, {"relay_refusing": NOT_FLOWING})
    refusal.clear()
    daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert_all_agree(daemon, {})


def test_a_pause_shows_until_it_is_lifted(daemon):
    daemon.run("pause")
    assert "pause" in assert_all_agree(daemon, {"paused": NEEDS_A_LOOK})
    daemon.run("resume")
    assert_all_agree(daemon, {})


def test_failed_uncertain_and_held_mail_need_a_look_until_they_are_dealt_with(mixed):
    mixed.run("resume")
    assert_all_agree(mixed, dict.fromkeys(["failed", "uncertain", "held"], NEEDS_A_LOOK))
    mixed.run("delete", "--state", "uncertain,held")
    mixed.sql("update email_queue set last_try_time = datetime('now', '-61 minutes') where state = 'failed'")
    assert_all_agree(mixed, {})


def test_mail_that_has_waited_an_hour_needs_a_look(daemon, relay):
    relay.fault("rcpt", "450 4.2.0 Greylisted")
    daemon.wait_for_event("deferred", id=daemon.send())
    daemon.sql("update email_queue set created = datetime('now', '-61 minutes')")
    assert_all_agree(daemon, {"waiting": NEEDS_A_LOOK})


def test_a_purge_needs_a_look_even_with_no_history(make_daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user")
    daemon = make_daemon(relay, {"queue": {"keep_failed": "200ms", "poll_interval": "100ms", "keep_history": 0}})
    daemon.send()
    daemon.wait_until_empty()
    assert_all_agree(daemon.restart(), {"expired": NEEDS_A_LOOK})


def test_the_worst_condition_sets_the_status_and_comes_first(daemon, relay):
    relay.fault("dot", CLOSE)
    daemon.wait_for_event("uncertain", id=daemon.send())
    daemon.stop()
    code, line = check(daemon)
    assert code == NOT_FLOWING
    assert line.index("not running") < line.index("uncertain")
