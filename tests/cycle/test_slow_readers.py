"""Whoever reads the log or the metrics cannot hold up the mail."""

import contextlib
import os
import resource
import socket
import subprocess
import threading
from pathlib import Path

import pytest
from harness.daemon import parse_log_line, patched
from harness.ports import HOST
from harness.process import wait_for
from harness.programs import need

MAILS, RECIPIENTS = 100, 40  # Lines enough to fill a pipe or a socket, and then the buffer.
SLOW_CLIENTS = 1100


@pytest.fixture(params=["pipe", "socket"])
def unread_log(request, make_daemon, relay, cleanup):
    """A daemon, and the far end of its log. The journal gives a service a socket, and Docker gives it a pipe."""
    ours, its = os.pipe() if request.param == "pipe" else [each.detach() for each in socket.socketpair()]
    reader = cleanup.enter_context(open(ours, "rb"))  # noqa: SIM115
    daemon = make_daemon(relay, start=False, program=patched("mailqueued.LOG_BUFFER = 50_000"))
    daemon.process = subprocess.Popen(
        [*daemon.program, "serve"], env=daemon.environment(), stdout=its, stderr=its, start_new_session=True
    )
    os.close(its)
    with daemon.log_path.open("ab", buffering=0) as log:  # The harness learns the ports from these lines.
        while not daemon.events("ready"):
            assert log.write(reader.readline())
    return daemon, reader


def send_many(daemon, relay):
    for number in range(MAILS):
        daemon.send(to=[f"user{number}.{n}@example.org" for n in range(RECIPIENTS)])
    daemon.wait_until_empty()
    assert len(relay.recipients) == MAILS * RECIPIENTS


def test_mail_goes_on_while_nobody_reads_the_log_and_the_gap_is_reported(unread_log, relay):
    daemon, reader = unread_log
    send_many(daemon, relay)
    assert daemon.get("/healthz")[0] == 200
    dropped = daemon.metric("log_dropped_total")
    assert dropped > 0

    lines = []
    reading = threading.Thread(target=lambda: lines.extend(line.decode() for line in reader))
    reading.start()
    try:
        wait_for(lambda: any("event=log_dropped" in line for line in lines))
    finally:
        daemon.stop()
        reading.join()
    assert all(line.count("time=") == 1 and line.endswith("\n") for line in lines)
    events = [parse_log_line(line) for line in lines]
    assert sum(int(event["lines"]) for event in events if event["event"] == "log_dropped") == dropped
    assert sum(event["event"] in ("accepted", "sent") for event in events) + dropped == MAILS * (1 + RECIPIENTS)


def test_a_stop_does_not_wait_for_ever_on_the_log(unread_log, relay):
    daemon, _ = unread_log
    send_many(daemon, relay)
    assert daemon.stop() == 0


def test_mail_goes_on_when_the_logs_reader_has_gone(unread_log, relay):
    daemon, reader = unread_log
    reader.close()
    daemon.send()
    daemon.wait_until_empty()
    assert len(relay.mails) == 1
    daemon.wait_for(lambda: daemon.metric("log_dropped_total") >= 2)
    assert daemon.stop() == 0


def test_slow_clients_of_the_metrics_port_take_neither_threads_nor_the_descriptors_that_mail_needs(
    make_daemon, relay, cleanup
):
    need("prlimit")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * SLOW_CLIENTS), limits[1]))
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    daemon = make_daemon(relay, prefix=["prlimit", "--nofile=1024"])
    process, address = Path(f"/proc/{daemon.process.pid}"), (HOST, daemon.metrics_port)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.socket()) for _ in range(SLOW_CLIENTS)]
        for client in clients:
            client.setblocking(False)
            client.connect_ex(address)
        for _ in range(5):
            for client in clients:
                with contextlib.suppress(OSError):  # Not accepted, or already turned away.
                    client.send(b"G")
            daemon.wait_for_event("sent", id=daemon.send())
        assert len(list(process.glob("task/*"))) < 20
        assert len(list(process.glob("fd/*"))) < 400
    daemon.wait_for(lambda: daemon.metric("sent_total") == 5)
    assert daemon.stop() == 0
