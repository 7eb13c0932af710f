"""The installed service across a restart, with the test holding the listeners as mailqueued.socket does."""

import fcntl
import shlex
import smtplib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness.ports import HOST
from harness.process import TIMEOUT
from installation import USERS
from shipped import run, unit_values


class ActivatedService:
    def __init__(self, host, daemon, relay, cleanup):
        self.host, self.daemon, self.relay = host, daemon, relay
        tcp = cleanup.enter_context(socket.create_server((HOST, 0)))
        unix = cleanup.enter_context(socket.create_server(str(host.socket), family=socket.AF_UNIX))
        host.socket.chmod(int(*unit_values(host.units / "mailqueued.socket", "SocketMode"), 8))
        self.address = tcp.getsockname()
        # Copies with high numbers, which the shell can move to 3 and 4 without one overwriting the other.
        self.descriptors = [fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 100) for listener in (tcp, unix)]
        for descriptor in self.descriptors:
            cleanup.enter_context(socket.socket(fileno=descriptor))
        activate = 'LISTEN_PID=$$ LISTEN_FDS=2 exec "$@" 3<&{}- 4<&{}-'.format(*self.descriptors)
        daemon.prefix = ["bash", "-c", activate, "bash", *daemon.prefix]

    def start(self):
        self.daemon.start(pass_fds=self.descriptors)


@pytest.fixture
def service(host, make_daemon, make_relay, cleanup):
    host.install("--sendmail")
    service = ActivatedService(host, *host.service(make_daemon, make_relay), cleanup)
    service.start()
    return service


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_callers_wait_while_the_daemon_is_away(service, end):
    service.host.sendmail("before@example.org")
    service.daemon.wait_for_event("sent")
    assert str(USERS["stranger"]) in str(service.daemon.events("accepted"))
    getattr(service.daemon, end)()
    assert service.host.socket.is_socket()

    def smtp():
        with smtplib.SMTP(*service.address, local_hostname="client.test", timeout=TIMEOUT) as client:
            client.sendmail("app@example.com", "smtp@example.org", "Subject: Hello\n\nHello.\n")

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(smtp), pool.submit(service.host.sendmail, "sendmail@example.org")]
        with pytest.raises(TimeoutError):
            callers[1].result(timeout=2)
        assert not callers[0].done()
        service.start()
    for caller in callers:
        caller.result()

    service.daemon.wait_for_event("sent", count=3)
    assert sorted(service.relay.recipients) == ["before@example.org", "sendmail@example.org", "smtp@example.org"]
    assert not service.host.can_read("stranger", service.host.database)


def test_no_sendmail_call_fails_across_restarts(service):
    finished = threading.Event()
    taken = []

    def keep_calling(name):
        while not finished.is_set():
            recipient = f"{name}{len(taken)}@example.org"
            service.host.sendmail(recipient)
            taken.append(recipient)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling, name) for name in "abc"]
        try:
            for _ in range(3):
                service.daemon.wait_for(lambda: service.daemon.events("accepted", this_run=True))
                assert service.daemon.stop() == 0
                service.start()
        finally:
            finished.set()
    for caller in callers:
        caller.result()

    service.daemon.wait_for(lambda: not service.daemon.rows())
    assert sorted(service.relay.recipients) == sorted(taken)


def test_the_units_reload_command_takes_a_good_config_and_fails_on_a_bad_one(service):
    host, daemon = service.host, service.daemon
    (command,) = unit_values(host.units / "mailqueued.service", "ExecReload")

    def reload():
        return run(*host.as_user("mailqueued"), *shlex.split(command), env=daemon.env, cwd="/", check=False)

    host.config.write_text(host.config.read_text() + 'root = "ops@example.org"\n')
    assert reload().returncode == 0
    host.config.write_text(host.config.read_text() + "[queue\n")
    assert reload().returncode == 78

    with smtplib.SMTP(*service.address, local_hostname="client.test", timeout=TIMEOUT) as client:
        client.sendmail("app@example.com", "root", "Subject: Hello\n\nHello.\n")
    daemon.wait_for_event("sent")
    assert service.relay.recipients == ["ops@example.org"]


def test_a_new_install_follows_the_systems_aliases(service):
    host = service.host
    (host.prefix / "etc/aliases").write_text("postmaster: root\nroot: one@example.org, two@example.org\n")
    run(host.prefix / "usr/bin/newaliases", env={"MAILQUEUED_CONFIG": str(host.config)})
    host.sendmail("postmaster")
    service.daemon.wait_for_event("sent", count=2)
    assert sorted(service.relay.recipients) == ["one@example.org", "two@example.org"]
    assert run(host.prefix / "usr/bin/mailq", env={"MAILQUEUED_CONFIG": str(host.config)}).stdout


def test_sendmail_reaches_a_running_daemon_without_loading_the_libraries(service):
    (library,) = service.host.prefix.glob("opt/mailqueued/lib/*/site-packages/peewee.py")
    library.write_text("raise SystemExit('peewee was imported')\n")
    service.host.sendmail("user@example.org")
    service.daemon.wait_for_event("sent")
