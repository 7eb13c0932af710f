"""Fixtures around the harness package, the hypothesis profile, and the rule that CI skips nothing.

Each make_* fixture takes its class's arguments (less the folder), starts the server, and ends it after the test.
"""

import contextlib
import itertools
import os
import sys

import hypothesis
import pytest
from harness.clock import Clock
from harness.daemon import Daemon
from harness.postfix import Postfix
from harness.programs import need, need_root
from harness.prometheus import Prometheus
from harness.relay import Relay
from harness.tls import Certificate
from harness.tokens import TokenEndpoint

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    """Programs that pip installed are found even if the virtual environment has not been activated."""
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])


def fail_skip_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped when CI=true. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_skip_in_ci((yield))


@pytest.fixture
def cleanup():
    """An ExitStack that unwinds after the test."""
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """Valid for localhost, 127.0.0.1 and ::1."""
    return Certificate(tmp_path_factory.mktemp("certificate"))


@pytest.fixture
def make_relay(cleanup, certificate):
    """Fails the test if a relay is left with `violations`."""

    def check(relay):
        assert not relay.violations, "the client broke the protocol"

    def make(**options):
        relay = Relay(**{"certificate": certificate} | options)
        cleanup.callback(check, relay)
        return cleanup.enter_context(relay)

    return make


@pytest.fixture
def relay(make_relay):
    """A relay with no TLS and no login, which takes everything."""
    return make_relay()


@pytest.fixture
def make_daemon(cleanup, tmp_path):
    """Pass start=False for one that has only its config file. A failed test shows the end of each log."""
    numbers = itertools.count(1)

    def make(*arguments, start=True, **options):
        daemon = Daemon(tmp_path / f"daemon{next(numbers)}", *arguments, **options)
        cleanup.callback(daemon.close)
        cleanup.callback(lambda: print(daemon.log_tail()))
        return daemon.start() if start else daemon

    return make


@pytest.fixture
def daemon(make_daemon, relay):
    """A running daemon with default settings, which sends to `relay`."""
    return make_daemon(relay)


@pytest.fixture
def clock(tmp_path):
    """The time of each daemon that is made with program=clock.program."""
    return Clock(tmp_path / "clock")


@pytest.fixture
def make_token_endpoint(cleanup):
    return lambda *arguments, **options: cleanup.enter_context(TokenEndpoint(*arguments, **options))


@pytest.fixture
def make_postfix(cleanup):
    need_root()
    need("postfix")

    def make(*arguments, **options):
        if options.get("users"):
            need("saslpasswd2")
        return cleanup.enter_context(Postfix(*arguments, **options))

    return make


@pytest.fixture
def make_prometheus(cleanup, tmp_path):
    need("prometheus")
    numbers = itertools.count(1)

    def make(*arguments, **options):
        return cleanup.enter_context(Prometheus(tmp_path / f"prometheus{next(numbers)}", *arguments, **options))

    return make
