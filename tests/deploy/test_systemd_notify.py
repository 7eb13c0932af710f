"""Readiness and the watchdog, with the test in systemd's place."""

import contextlib
import secrets
import socket
import time

import pytest
from harness.daemon import patched
from harness.process import TIMEOUT
from harness.relay import STALL

WATCHDOG = {"WATCHDOG_USEC": "120000000"}
# Several times the interval between two keep-alives.
SILENCE = 4


class Manager:
    def __init__(self, address):
        self.address = address
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0"))

    def hears(self, state, within=TIMEOUT):
        """Whether `state` arrives in time. What comes before it is passed over."""
        deadline = time.monotonic() + within
        with contextlib.suppress(TimeoutError):
            while (left := deadline - time.monotonic()) > 0:
                self.socket.settimeout(left)
                if state in self.socket.recv(4096).decode().splitlines():
                    return True
        return False

    def keeps_hearing(self, state):
        """Whether `state` comes three more times, not counting those that have come already."""
        while self.hears(state, within=0.1):
            pass
        return all(self.hears(state) for _ in range(3))


@pytest.fixture
def manager(request, cleanup, tmp_path_factory):
    abstract = getattr(request, "param", "path") == "abstract"
    manager = Manager(f"@{secrets.token_hex()}" if abstract else str(tmp_path_factory.mktemp("notify") / "socket"))
    cleanup.enter_context(manager.socket)
    return manager


@pytest.fixture
def watched(manager, make_daemon, relay):
    """A daemon that has not been started."""
    return make_daemon(relay, start=False, fixed_ports=True, env={"NOTIFY_SOCKET": manager.address} | WATCHDOG)


@pytest.mark.parametrize("manager", ["path", "abstract"], indirect=True)
def test_ready_means_that_mail_is_accepted_and_stopping_is_announced(manager, watched):
    watched.start(wait=False)
    assert manager.hears("READY=1")
    assert watched.addresses()
    watched.send()

    assert watched.stop() == 0
    assert manager.hears("STOPPING=1")


def test_a_start_that_fails_is_never_ready(manager, watched):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        watched.configure(ingress={"listen": [f"127.0.0.1:{taken.getsockname()[1]}"]})
        assert watched.start(wait=False).wait_exit() != 0
    assert not manager.hears("READY=1", within=0.1)


def test_the_watchdog_is_fed_while_idle_whatever_the_poll_interval(manager, watched):
    watched.configure(queue={"poll_interval": "1h"})
    watched.start()
    assert manager.keeps_hearing("WATCHDOG=1")


def test_the_watchdog_is_fed_during_a_relay_outage(manager, watched, relay):
    relay.stop()
    watched.start().send()
    watched.wait_for_event("deferred")
    assert manager.keeps_hearing("WATCHDOG=1")


def test_the_watchdog_goes_hungry_while_the_cycle_is_stuck(manager, watched, tmp_path):
    obstacle = tmp_path / "obstacle"
    watched.program = patched(f"""
        import asyncio, os
        run = mailqueued.Cycle.run

        async def stuck(self, recovery):
            await recovery
            while os.path.exists({str(obstacle)!r}):
                await asyncio.sleep(0.05)
            await run(self, asyncio.sleep(0))

        mailqueued.Cycle.run = stuck
    """)
    obstacle.touch()
    watched.start()
    watched.wait_for(lambda: not manager.hears("WATCHDOG=1", within=SILENCE))
    assert watched.send()
    obstacle.unlink()
    assert manager.hears("WATCHDOG=1")


def wait_until_idle(daemon):
    """Until the cycle has made its own writes of the start, on which it would otherwise be caught."""
    daemon.wait_for_event("relay_up")
    settled = time.time() + 1
    daemon.wait_for(lambda: daemon.metric("last_cycle_timestamp_seconds") > settled)


def test_a_locked_database_shows_as_a_stall_but_draws_no_restart(manager, watched, relay):
    """A restart would not free the lock, and would forget the relay's answer, which is not yet on disk."""
    stall = relay.fault("dot", STALL)
    watched.start().send()
    watched.wait_for(lambda: stall.hits)
    wait_until_idle(watched)

    with contextlib.closing(watched.connect()) as outsider:
        outsider.execute("begin immediate")
        stall.clear()
        watched.wait_for(lambda: time.time() - watched.metric("last_cycle_timestamp_seconds") > SILENCE)
        assert manager.keeps_hearing("WATCHDOG=1")
    watched.wait_for_event("sent")


def test_a_locked_database_shows_as_a_stall_when_due_mail_cannot_be_begun(watched):
    watched.start()
    wait_until_idle(watched)
    with contextlib.closing(watched.connect()) as outsider:
        outsider.execute(
            "insert into email_queue (from_address, to_address, message) values ('a@example.com', 'b@example.org', '');"
            "begin immediate"
        )
        watched.wait_for(lambda: time.time() - watched.metric("last_cycle_timestamp_seconds") > SILENCE)
    watched.wait_for_event("sent")
