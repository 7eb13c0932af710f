"""A kill cannot show an fsync, so these tests read the daemon's system calls."""

import concurrent.futures
import re

import pytest
from harness.daemon import patched
from harness.programs import need
from harness.slow_disk import SlowDisk

WAL_WRITE = r"pwrite64\(\d+<[^>]*-wal>"
WAL_SYNC = r"f(data)?sync\(\d+<[^>]*-wal>"
SOCKET_WRITE = r"(write|writev|sendto|sendmsg)\(\d+<socket:"
TEXT = "text-to-follow"


def strace(trace):
    """A wrapper that writes a line a call, in order of return."""
    need("strace")
    calls = "trace=pwrite64,fsync,fdatasync,write,writev,sendto,sendmsg"
    return ["strace", "-f", "-y", "-z", "-qq", "-s", "70000", "-o", trace, "--seccomp-bpf", "-e", calls]


def traced_calls(make_daemon, relay, trace, quick_commit):
    """The last mail's id, and the calls. Syncs are slowed, so that not waiting for one shows."""
    prefix = [*strace(trace), "-e", "inject=fsync,fdatasync:delay_enter=100ms"]
    daemon = make_daemon(relay, prefix=prefix, program=patched(f"mailqueued.QUICK_COMMIT = {quick_commit}"))
    for _ in range(8):  # Commits enough for their average to settle.
        daemon.send()
        daemon.wait_until_empty()
    row_id = daemon.send(body=TEXT)
    daemon.wait_for_event("sent", id=row_id)
    daemon.stop()
    return row_id, trace.read_text().splitlines()


def first(calls, pattern, start=0):
    found = [index for index, call in enumerate(calls) if index >= start and re.search(pattern, call)]
    assert found, f"no call matches {pattern}"
    return found[0]


def thread_of(call):
    return call.split()[0]


@pytest.mark.parametrize("on_the_loop", [False, True], ids=["commit in a thread", "commit on the loop"])
def test_the_mail_is_synced_before_the_250_and_the_fence_before_the_dot(make_daemon, relay, tmp_path, on_the_loop):
    row_id, calls = traced_calls(make_daemon, relay, tmp_path / "trace", quick_commit=1 if on_the_loop else 0)

    stored = first(calls, f"{WAL_WRITE}.*{TEXT}")
    mail_synced = first(calls, WAL_SYNC, stored)
    assert mail_synced < first(calls, f"{SOCKET_WRITE}.*250 2.0.0 Ok: queued as {row_id}")

    body = first(calls, f"{SOCKET_WRITE}.*{TEXT}")
    fence_synced = first(calls, WAL_SYNC, first(calls, WAL_WRITE, body))
    assert fence_synced < first(calls, SOCKET_WRITE + r'.*("|\\n)\.\\r\\n', body)

    for sync in (mail_synced, fence_synced):
        assert (thread_of(calls[sync]) == thread_of(calls[body])) == on_the_loop


@pytest.mark.parametrize("sync_ms", [5, 20])
def test_on_a_slow_disk_the_order_holds_for_every_mail_of_a_shared_commit(
    make_daemon, relay, cleanup, tmp_path, sync_ms
):
    need("gcc")
    disk = cleanup.enter_context(SlowDisk(sync_ms))
    daemon = make_daemon(relay, prefix=strace(tmp_path / "trace"), env=disk.environment)

    def submit(client_number):
        ids = {}
        with daemon.smtp() as client:
            for text in (f"{TEXT}-{client_number}-{number}-end" for number in range(10)):
                client.mail("app@example.com")
                client.rcpt("user@example.org")
                ids[text] = int(re.search(rb"queued as (\d+)", client.data(f"Subject: Hello\r\n\r\n{text}\r\n")[1])[1])
        return ids.items()

    with concurrent.futures.ThreadPoolExecutor(4) as clients:
        mails = [mail for some in clients.map(submit, range(4)) for mail in some]
    daemon.wait_until_empty()
    daemon.stop()
    assert disk.syncs()

    calls = (tmp_path / "trace").read_text().splitlines()
    for text, row_id in mails:
        synced = first(calls, WAL_SYNC, first(calls, f"{WAL_WRITE}.*{text}"))
        assert synced < first(calls, rf"{SOCKET_WRITE}.*250 2.0.0 Ok: queued as {row_id}\b")
        body = first(calls, f"{SOCKET_WRITE}.*{text}")
        connection = re.escape(re.search(r"<socket:\[\d+\]>", calls[body])[0])
        fence_synced = first(calls, WAL_SYNC, first(calls, WAL_WRITE, body))
        assert fence_synced < first(calls, connection + r'.*("|\\n)\.\\r\\n', body)
