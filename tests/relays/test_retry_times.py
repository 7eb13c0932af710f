"""A time that the user sets is obeyed to the letter. Left unset, it has a safety net."""

import json

import pytest
from harness.clock import DAY, HOUR, MINUTE
from harness.relay import STALL
from scenes import delivered, linger, pass_to_next_try, refused, relay_status, seconds, wait_announced

GREYLISTED = "450 4.2.0 Greylisted, please come back"
YEAR = 365 * DAY


@pytest.fixture
def start(make_daemon, relay, clock):
    def start(**queue):
        return make_daemon(relay, {"queue": {"poll_interval": "100ms"} | queue}, program=clock.program)

    return start


def defer(daemon, clock, times):
    """Let the one mail be deferred so many times. Return the log's line for each."""
    for count in range(1, times):
        pass_to_next_try(clock, daemon.wait_for_event("deferred", count=count))
    daemon.wait_for_event("deferred", count=times)
    return daemon.events("deferred")


def fail_by_outage(daemon, clock):
    row_id = daemon.send()
    pass_to_next_try(clock, defer(daemon, clock, 2)[-1])
    daemon.wait_for_event("failed", id=row_id)
    return row_id


# Between tries


def test_greylisted_mail_goes_after_a_minute(make_daemon, relay, clock):
    relay.fault("rcpt", GREYLISTED, times=1)
    daemon = make_daemon(relay, program=clock.program)
    row_id = refused(daemon)
    clock.advance(30)
    linger()
    assert relay.mails == []
    clock.advance(MINUTE)
    daemon.wait_for_event("sent", id=row_id)


def test_extra_offers_come_between_the_three_default_tries_and_do_not_count(start, relay, clock):
    fault = relay.fault("rcpt", GREYLISTED)
    daemon = start()
    daemon.send()
    events = defer(daemon, clock, 13)
    minutes = [round(wait_announced(event) / MINUTE) for event in events]
    assert minutes == [1, 5, 15, 60, 60, 60, 60, 39, 60, 60, 60, 60, 60]
    assert [int(event["tries"]) for event in events] == [1] * 8 + [2] * 5
    pass_to_next_try(clock, events[-1])
    row = daemon.wait_for_row(state="failed")
    assert (row["retry_count"], row["attempts"], fault.hits) == (3, 14, 14)


@pytest.mark.parametrize(
    ("queue", "wait"),
    [({"retry_delay": "5h"}, 5 * HOUR), ({"max_tries": 3}, 5 * HOUR), ({"retry_delay": "2h"}, 2 * HOUR)],
    ids=["the default delay", "the default tries", "another delay"],
)
def test_with_a_time_set_there_is_no_extra_offer(start, relay, clock, queue, wait):
    fault = relay.fault("rcpt", GREYLISTED)
    daemon = start(**queue)
    refused(daemon)
    clock.advance(wait - 2 * MINUTE)
    linger()
    assert fault.hits == 1
    clock.advance(2 * MINUTE)
    pass_to_next_try(clock, daemon.wait_for_event("deferred", count=2))
    daemon.wait_for_event("failed")
    assert fault.hits == 3


# Purging


def test_mail_that_a_relay_has_failed_is_purged_after_seven_days(start, relay, clock):
    relay.fault("rcpt", "550 5.1.1 No such user")
    daemon = start()
    row_id = refused(daemon)
    clock.advance(7 * DAY - HOUR)
    linger()
    assert len(daemon.rows()) == 1
    clock.advance(HOUR + 1)
    daemon.wait_for_event("expired", id=row_id)


def test_mail_that_an_outage_failed_is_kept_and_counts_as_waiting_until_a_relay_is_back(start, relay, clock):
    relay.stop()
    daemon = start()
    row_id = fail_by_outage(daemon, clock)
    clock.advance(30 * DAY)
    linger()
    assert [row["state"] for row in daemon.rows()] == ["failed"]
    daemon.wait_for(lambda: daemon.metric("trouble", condition="waiting"))
    relay.start()
    clock.advance(MINUTE)
    daemon.wait_for_event("sent", id=row_id)


def test_a_keep_failed_that_is_set_purges_mail_that_an_outage_failed(start, relay, clock):
    relay.stop()
    daemon = start(keep_failed="7d")
    row_id = fail_by_outage(daemon, clock)
    clock.advance(7 * DAY + 1)
    daemon.wait_for_event("expired", id=row_id)


@pytest.mark.parametrize("queue", [{}, {"keep_failed": "7d"}], ids=["unset", "set"])
def test_a_start_ten_days_later_tries_the_relay_before_it_purges(start, relay, clock, queue):
    relay.stop()
    daemon = start(**queue)
    row_id = fail_by_outage(daemon, clock)
    daemon.stop()
    clock.advance(10 * DAY)
    slow_greeting = relay.fault("greeting", STALL)
    relay.start()
    daemon.start()
    linger()
    slow_greeting.clear()
    daemon.wait_for_event("sent", id=row_id)


def test_after_a_jump_of_the_clock_the_relay_is_tried_before_anything_is_purged(make_daemon, make_relay, clock):
    relay = make_relay(tls="starttls", users={"app": "password"})
    bad_login = relay.fault("auth", "535 5.7.8 No")  # Whose next probe is far off.
    config = {"queue": {"max_tries": 1, "keep_failed": "7d", "poll_interval": "100ms"}}
    daemon = make_daemon(relay, config, program=clock.program)
    row_id = daemon.send()
    daemon.wait_for_event("failed")
    bad_login.clear()
    clock.jump(10 * DAY)
    daemon.wait_for_event("sent", id=row_id)


# Giving up


def test_mail_never_gives_up_for_its_age_at_its_first_offer(start, relay):
    relay.fault("data", "421 4.7.0 Not now", times=1)
    daemon = start()
    daemon.wait_for_event("sent", id=daemon.insert(created="2020-01-01 00:00:00"))


# Times in the future


@pytest.mark.parametrize("restart", [False, True], ids=["running", "stopped"])
def test_mail_deferred_while_the_clock_was_a_year_fast_is_retried(start, relay, clock, restart):
    relay.fault("rcpt", GREYLISTED, times=1)
    clock.jump(YEAR)
    daemon = start()
    row_id = refused(daemon)
    if restart:
        daemon.stop()
    clock.jump(-YEAR)
    if restart:
        daemon.start()
    linger()
    clock.advance(2 * MINUTE)
    daemon.wait_for_event("sent", id=row_id)


def test_a_back_off_and_a_rate_from_a_fast_clock_do_not_park_mail(make_daemon, relay, clock):
    relay.fault("rcpt", "421 4.7.0 Not now", times=1)
    clock.jump(YEAR)
    daemon = make_daemon(relay.settings(rate="1/h"), program=clock.program)
    row_id = refused(daemon)
    daemon.stop()
    clock.jump(-YEAR)
    daemon.start()
    linger()
    clock.advance(HOUR + MINUTE)
    daemon.wait_for_event("sent", id=row_id)


def test_a_last_try_time_in_the_future_does_not_park_a_row(start, clock):
    daemon = start()
    row_id = daemon.insert(state="deferred", retry_count=1, last_try_time="2099-01-01 00:00:00")
    linger()
    clock.advance(2 * MINUTE)
    daemon.wait_for_event("sent", id=row_id)


# What operators are told


def test_list_show_and_the_log_give_the_next_try_and_the_true_attempts(start, relay, clock):
    fault = relay.fault("rcpt", GREYLISTED)
    daemon = start()
    row_id = daemon.send()
    event = defer(daemon, clock, 3)[-1]
    assert (event["attempts"], event["tries"]) == ("3", "1")
    listed = json.loads(daemon.run("list", "--json").stdout)
    shown = json.loads(daemon.run("show", row_id, "--json").stdout)
    for row in (listed, shown):
        assert (row["attempts"], row["retry_count"]) == (3, 1)
        assert seconds(row["next_try"]) == pytest.approx(seconds(event["next_try"]), abs=1)
    assert listed["next_try"][11:16] in daemon.run("show", row_id).stdout
    assert "in 14m" in daemon.run("list").stdout
    fault.clear()
    pass_to_next_try(clock, event)
    daemon.wait_until_empty()
    assert daemon.sql("select attempts from email_history") == [{"attempts": 4}]


def test_a_slow_down_is_an_attempt_and_a_failed_row_has_no_next_try(start, relay):
    relay.fault("rcpt", "421 4.7.0 Not now", times=1)
    relay.fault("rcpt", "550 5.1.1 No such user")
    daemon = start()
    event = daemon.wait_for_event("failed", id=daemon.send())
    listed = json.loads(daemon.run("list", "--json").stdout)
    assert (event["attempts"], event.get("next_try")) == ("2", None)
    assert (listed["attempts"], listed["next_try"]) == (2, None)


def test_status_gives_the_time_of_a_relays_last_error_even_after_a_restart(start, relay, clock):
    began = int(clock.time())
    relay.fault("greeting", "554 5.3.2 No service", times=1)
    daemon = start()
    delivered(daemon)
    ended = clock.time()
    daemon.stop()
    clock.advance(HOUR)
    daemon.start()
    status = relay_status(daemon)
    assert "No service" in status["last_error"]
    assert began <= seconds(status["last_error_time"]) <= ended
    assert status["last_error_time"][11:16] in daemon.run("status").stdout
