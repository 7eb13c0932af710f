"""SIGTERM tells clients 421, waits for the replies that are due, and leaves nothing in doubt."""

import contextlib
import signal
import time

import pytest
from harness.relay import STALL
from traffic import Traffic, audit, audit_history


def test_a_stop_under_load_leaves_nothing_uncertain(make_daemon, relay):
    relay.fault("dot", lambda _: time.sleep(0.02))
    daemon = make_daemon(relay, fixed_ports=True)
    with Traffic(daemon.port) as traffic:
        for _ in range(3):
            wanted = len(relay.mails) + 50
            daemon.wait_for(lambda wanted=wanted: len(relay.mails) >= wanted)
            assert daemon.stop() == 0
            assert set(daemon.states().values()) <= {"queued"}
            daemon.start()
    daemon.wait_until_empty()
    audit(daemon, relay, traffic.acknowledged)
    audit_history(daemon, relay)
    assert set(traffic.refusals) == {421}
    assert sorted(relay.recipients) == sorted(traffic.acknowledged)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_clients_get_421_while_the_relays_reply_is_awaited(daemon, relay, cleanup, number):
    stall = relay.fault("dot", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    idle, uploading = (cleanup.enter_context(contextlib.closing(daemon.smtp())) for _ in range(2))
    uploading.mail("app@example.com")
    uploading.rcpt("unfinished@example.org")
    assert uploading.docmd("DATA")[0] == 354
    uploading.send(b"Subject: Unfinished\r\n")
    daemon.send_signal(number)
    assert idle.getreply()[0] == uploading.getreply()[0] == 421
    time.sleep(1)
    assert daemon.running
    stall.clear()
    assert daemon.wait_exit() == 0
    assert daemon.rows() == []
    assert [event["event"] for event in daemon.events()[-2:]] == ["sent", "stopped"]


def test_a_reply_that_does_not_come_in_30_s_leaves_only_its_own_mail_uncertain(daemon, relay):
    stalls = [
        relay.fault("rcpt", STALL, when=lambda session: session.recipient == "early@example.org"),
        relay.fault("dot", STALL, take=True),
    ]
    daemon.send(to="early@example.org")
    daemon.send(to="fenced@example.org")
    daemon.wait_for(lambda: all(stall.hits for stall in stalls))
    began = time.monotonic()
    assert daemon.stop(timeout=60) == 0
    assert time.monotonic() - began >= 29
    relay.drop_connections()
    relay.clear_faults()
    daemon.start().wait_for(lambda: daemon.states() == {"fenced@example.org": "uncertain"})
    assert relay.recipients == ["fenced@example.org", "early@example.org"]
    assert not daemon.events("deferred")


def test_a_stop_waits_for_the_write_lock_to_record_a_reply(daemon, relay):
    stall = relay.fault("dot", STALL)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    with contextlib.closing(daemon.connect()) as app:
        app.execute("begin immediate")
        daemon.send_signal(signal.SIGTERM)
        stall.clear()
        daemon.wait_for_event("sent")
        time.sleep(8)
    assert daemon.wait_exit() == 0
    assert daemon.start().rows() == []
