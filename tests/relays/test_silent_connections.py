"""One connection waits a long time for a reply, while there is other mail to send."""

import time

import pytest
from harness.daemon import patched
from harness.relay import STALL


@pytest.fixture
def start(make_daemon, relay):
    """Start a daemon whose first mail gets no reply to its dot."""

    def start():
        stall = relay.fault("dot", STALL, times=1)
        daemon = make_daemon(relay, program=patched("mailqueued.SILENCE = 1"))
        daemon.wait_for_event("relay_up")  # Or the mail would open a second connection beside the probe's.
        daemon.send(to="slow@example.org")
        daemon.wait_for(lambda: stall.hits)
        return daemon

    return start


def test_a_slow_down_ends_although_a_connection_is_silent(start, relay):
    daemon = start()
    relay.fault("data", "421 4.3.2 Busy", times=1)
    daemon.wait_for_event("sent", id=daemon.send())
    assert daemon.events("throttled")
    assert daemon.states()["slow@example.org"] == "sending"


def test_a_slow_relay_at_its_connection_limit_is_neither_down_nor_hammered(start, relay):
    crowded = relay.fault("greeting", "421 4.7.0 Too many connections", when=lambda session: session.number > 1)
    began = time.monotonic()
    daemon = start()
    daemon.send()
    daemon.wait_for(lambda: crowded.hits >= 4 or daemon.events("relay_down"))
    assert daemon.events("relay_down") == daemon.events("deferred") == []
    assert crowded.hits <= 3 + time.monotonic() - began


def test_a_relay_that_is_down_is_still_probed_after_its_silent_connection_has_taken_mail(make_daemon, relay):
    stall = relay.fault("dot", STALL, times=1)
    daemon = make_daemon(relay, program=patched("mailqueued.SILENCE = 1"))
    daemon.wait_for_event("relay_up")  # Or the mail would open a second connection beside the probe's.
    slow = daemon.send(to="slow@example.org")
    daemon.wait_for(lambda: stall.hits)
    outage = relay.fault("greeting", "421 4.3.2 Service not available")
    waiting = daemon.send()
    daemon.wait_for_event("relay_down")
    daemon.wait_for_event("deferred", id=waiting)
    stall.clear()
    daemon.wait_for_event("sent", id=slow)
    outage.clear()
    daemon.wait_for_event("relay_up", count=2)
    daemon.wait_for_event("sent", id=waiting)
