"""A relay that is down, or refuses the login, and then comes back."""

import itertools
import time
from pathlib import Path

import pytest
from harness.daemon import patched

import mailqueued

ONE_TRY = {"queue": {"max_tries": 1, "poll_interval": "1h"}}
UNAVAILABLE = "421 4.3.2 Service not available"


def test_mail_flows_again_by_itself(make_daemon, relay):
    daemon = make_daemon(relay.settings(name="provider"), {"queue": {"poll_interval": "1h"}})
    daemon.wait_for(lambda: daemon.metric("relay_up", relay="provider") == 1)
    relay.stop()
    daemon.send(to="smtp@example.org")
    daemon.insert(to_address="sql@example.org")
    daemon.wait_for(lambda: len(daemon.rows(state="deferred", retry_count=1)) == 2)
    assert all(row["error"] and row["last_try_time"] for row in daemon.rows())
    assert daemon.metric("relay_up", relay="provider") == 0
    assert daemon.get("/healthz")[0] == 200
    assert "refused" in daemon.run("status").stdout
    relay.start()
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == ["smtp@example.org", "sql@example.org"]
    assert daemon.metric("relay_up", relay="provider") == 1


def test_probes_back_off_and_waiting_mail_opens_no_connections(make_daemon, relay):
    relay.fault("greeting", UNAVAILABLE, times=3)
    daemon = make_daemon(relay.settings(connections=5))
    daemon.wait_for_event("relay_down")
    for _ in range(30):
        daemon.send()
    daemon.wait_until_empty()
    gaps = [after.opened - before.opened for before, after in itertools.pairwise(relay.connections[:4])]
    assert all(gap >= least for gap, least in zip(gaps, (0.5, 1.5, 3.5), strict=True)), gaps
    assert len(relay.mails) == 30


@pytest.mark.parametrize("restart", [False, True], ids=["running", "restarted"])
def test_the_end_of_an_outage_revives_the_mail_that_it_failed_and_no_other(make_daemon, relay, restart):
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    daemon = make_daemon(relay, ONE_TRY)
    daemon.send(to="refused@example.org")
    daemon.wait_for_row(state="failed")
    relay.stop()
    daemon.wait_for_row(id=daemon.send(to="revived@example.org"), state="failed")
    if restart:
        daemon.kill()
    relay.start()
    if restart:
        daemon.start()
    daemon.wait_for(lambda: daemon.states() == {"refused@example.org": "failed"})
    assert relay.recipients == ["revived@example.org"]


@pytest.mark.parametrize("way", ["sql", "retry"])
def test_a_wrong_password_is_tried_rarely_until_an_operator_asks(make_daemon, make_relay, way):
    relay = make_relay(tls="starttls", users={"app": "right"})
    long_wait = patched("mailqueued.LOGIN_BACKOFF = mailqueued.Backoff(900, 900)")
    daemon = make_daemon(relay.settings(password="wrong"), ONE_TRY, program=long_wait)
    daemon.wait_for_event("relay_down")
    for _ in range(20):
        daemon.send()
    daemon.wait_for(lambda: len(daemon.rows(state="failed")) == 20)
    assert all("535" in row["error"] for row in daemon.rows())
    assert len(relay.logins) == 1
    relay.users["app"] = "wrong"  # Mended at the provider, so the daemon has no other way to know.
    if way == "sql":
        daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    else:
        daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert len(relay.mails) == 20


def test_a_wrong_password_corrected_in_the_config_loses_nothing(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users={"app": "right"})
    daemon = make_daemon(relay.settings(password="wrong"), ONE_TRY)
    began = time.monotonic()
    for _ in range(20):
        daemon.send()
    daemon.wait_for(lambda: len(daemon.rows(state="failed")) == 20)
    time.sleep(3.5)  # Any other outage would be probed twice more in this time.
    assert len(relay.logins) <= 1 + (time.monotonic() - began) // 10
    daemon.configure(relay=relay)
    daemon.restart().wait_until_empty()
    assert len(relay.mails) == 20


def test_a_relay_that_demands_a_login_costs_no_try_and_fails_nothing(make_daemon, make_relay):
    relay = make_relay(users={"app": "right"})
    daemon = make_daemon(relay.settings(username=None, password=None))
    daemon.send()
    daemon.wait_for_event("throttled")
    assert "530" in daemon.wait_for_row(state="queued", retry_count=0)["error"]
    daemon.configure(relay=relay)
    daemon.restart().wait_until_empty()
    assert len(relay.mails) == 1


@pytest.mark.parametrize("key", ["password_file", "ca_file"])
def test_a_missing_file_is_an_outage_that_names_it(make_daemon, make_relay, tmp_path, key):
    relay = make_relay(tls="starttls", users={"app": "right"})
    file = tmp_path / "late.txt"
    daemon = make_daemon(relay.settings(**{key: file, "password": "right" if key == "ca_file" else None}))
    daemon.send()
    assert str(file) in daemon.wait_for_row(state="deferred")["error"]
    file.write_text(Path(relay.certificate.ca_file).read_text() if key == "ca_file" else "right")
    daemon.wait_until_empty()
    assert len(relay.mails) == 1


def test_probes_are_never_more_than_30_s_apart():
    assert [mailqueued.OUTAGE_BACKOFF.delay(n) for n in (1, 2, 3, 4, 5, 6, 7, 10**6)] == [1, 2, 4, 8, 16, 30, 30, 30]
