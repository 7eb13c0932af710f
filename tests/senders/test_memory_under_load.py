"""The daemon's peak memory while clients send a great deal, and while large mail is deleted."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.daemon import patched
from harness.relay import STALL
from senders.dialogue import Upload
from senders.ways import HEAD, MB, peak_in, peak_memory, reset_peak_memory


def write_a_gigabyte(client):
    block = b"x" * MB
    for _ in range(1000):
        client.write(block)


def test_a_gigabyte_of_data_with_no_line_end_does_not_raise_memory(daemon):
    before = reset_peak_memory(daemon)
    with Upload(daemon) as upload:
        write_a_gigabyte(upload)
        assert upload.finish().startswith("552 5.3.4 ")
        assert upload.transact().startswith("250 ")
    assert peak_memory(daemon) - before < 10 * MB


@pytest.mark.parametrize("lines", [[], ["EHLO client.test", "AUTH LOGIN"]], ids=["command", "login"])
def test_a_gigabyte_with_no_line_end_outside_data_does_not_raise_memory(daemon, connect, lines):
    before = reset_peak_memory(daemon)
    client = connect(daemon.port)
    client.codes(*lines)
    with contextlib.suppress(ConnectionError):
        write_a_gigabyte(client)
    daemon.send()
    assert peak_memory(daemon) - before < 10 * MB


@pytest.mark.parametrize("command", [b"EHLO x", b"MAIL", b"NOOP"], ids=bytes.decode)
def test_a_flood_of_commands_from_a_client_that_never_reads_does_not_raise_memory(daemon, connect, command):
    before = reset_peak_memory(daemon)
    client = connect(daemon.port)
    client.socket.settimeout(3)
    block = (command + b"\r\n") * (MB // len(command))
    with pytest.raises(TimeoutError):  # The daemon has stopped reading.
        for _ in range(100):
            client.write(block)
    daemon.wait_for_event("sent", id=daemon.send())
    assert peak_memory(daemon) - before < 10 * MB


def test_clients_that_fail_starttls_leave_no_buffers_behind(make_daemon, relay, connect, certificate):
    daemon = make_daemon(relay, {"ingress": {"tls_cert": certificate.cert_file, "tls_key": certificate.key_file}})
    before, port = reset_peak_memory(daemon), daemon.port
    for _ in range(10):
        clients = [connect(port) for _ in range(80)]
        assert {client.say("STARTTLS")[:3] for client in clients} == {"220"}
        for client in clients:
            client.write(b"this is not TLS\r\n")
            client.close()
    assert peak_memory(daemon) - before < 40 * MB


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "line",
    [
        b"x" * 76 + b"\r\n",
        b"x" * 76 + b"\n",
        b"x" * 2000 + b"\r\n",
        b"x" * 2000 + b"\n",
        "Größe ".encode() * 9 + b"\r\n",
    ],
    ids=["well formed", "LF line ends", "long lines", "long lines that end in LF", "8-bit for a 7-bit relay"],
)
def test_twenty_25_mb_mails_at_once_stay_under_200_mb_and_small_mail_flows(make_relay, make_daemon, line):
    relay = make_relay(extensions=())
    daemon = make_daemon(relay)
    message = HEAD + b"\r\n" + line * (25 * MB // len(line))
    all_but_the_dot = threading.Barrier(21, timeout=300)
    small_mail_is_through = threading.Event()

    def send_large(number):
        with Upload(daemon, to=f"user{number}@example.org") as upload:
            upload.write(message)
            all_but_the_dot.wait()
            small_mail_is_through.wait(60)
            return upload.finish()[:3]

    def count_sent():
        relay.mails.clear()  # or this process would keep a gigabyte
        return len(daemon.events("sent"))

    with ThreadPoolExecutor(20) as pool:
        uploads = [pool.submit(send_large, number) for number in range(20)]
        all_but_the_dot.wait()
        daemon.wait_for_event("sent", id=daemon.send())
        small_mail_is_through.set()
        daemon.wait_for(lambda: count_sent() == 21, timeout=400)
    assert [upload.result() for upload in uploads] == ["250"] * 20
    assert peak_memory(daemon) < 200 * MB


@pytest.mark.parametrize(
    ("start", "line"),
    [(b"\r\n", b"..\n"), (b"", "Done \N{PARTY POPPER} ".encode() + b"x" * 60 + b"\n")],
    ids=["dots after bare LFs", "unlabelled emoji and no empty line"],
)
def test_repairing_one_25_mb_mail_stays_under_200_mb(daemon, start, line):
    daemon.run("pause")
    with Upload(daemon) as upload:
        upload.write(HEAD + start + line * (25 * MB // len(line)))
        assert upload.finish().startswith("250 ")
    assert peak_memory(daemon) < 200 * MB


@pytest.fixture
def holding_80_mb(daemon):
    """A stopped, paused daemon with eight large mails."""
    daemon.run("pause")
    for number in range(8):
        with Upload(daemon, to=f"user{number}@example.org") as upload:
            upload.write(HEAD + b"\r\n" + (b"x" * 998 + b"\r\n") * 10_000)
            assert upload.finish().startswith("250 ")
    daemon.stop()
    return daemon


def test_large_mails_that_are_sent_at_once_are_not_deleted_in_memory(holding_80_mb, relay):
    stall = relay.fault("dot", STALL)
    daemon = holding_80_mb.start()
    before = reset_peak_memory(daemon)
    daemon.run("resume")
    daemon.wait_for(lambda: stall.hits == 8)
    with contextlib.closing(daemon.connect()) as app:
        app.execute("begin immediate")  # So that one transaction deletes them all.
        stall.clear()
        daemon.wait_for_event("sent", count=8)
    daemon.wait_until_empty()
    assert peak_memory(daemon) - before < 50 * MB


def test_delete_all_does_not_hold_the_large_mails_in_memory(holding_80_mb):
    daemon = holding_80_mb
    daemon.program = patched("import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))")
    listing, deleting = (peak_in(daemon.run(*command).stdout) for command in (["list"], ["delete", "--all"]))
    assert daemon.rows() == []
    assert deleting - listing < 30 * MB
