"""The rows of the comparison."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .clients import LightClient, SendmailCaller, SmtpSource
from .sinks import LightSink, ProviderSink, SmtpSink

TARGET_SYNC_MS = 5  # the delay for which the slow-disk rows' targets are set


@dataclass(frozen=True)
class Workload:
    title: str
    target: float  # times Postfix's rate
    client: SmtpSource | LightClient | SendmailCaller
    sink: Callable = SmtpSink
    connections: int = 20  # to the relay
    slow_disk: bool = False


WORKLOADS = {
    "reuse": Workload("20 clients, connections reused, 4 KB", 4, SmtpSource()),
    "connect": Workload("20 clients, a new connection per mail", 2, SmtpSource(reuse=False)),
    "one-reuse": Workload("1 client, connection reused", 2, SmtpSource(sessions=1)),
    "one-connect": Workload("1 client, a new connection per mail", 1.5, SmtpSource(sessions=1, reuse=False)),
    "recipients": Workload("50 recipients per mail", 3, SmtpSource(recipients=50), LightSink),
    "100k": Workload("100 KB", 2, LightClient(size=100_000), LightSink),
    "700k": Workload("700 KB", 1.5, LightClient(size=700_000), LightSink),
    "5m": Workload("5 MB", 1.3, LightClient(size=5_000_000), LightSink),
    # Four connections at one round trip a mail cannot pass 200 mails a second, whatever the harness ceiling.
    "distant": Workload(
        "Relay 20 ms away, 4 connections", 2.5, LightClient(), partial(LightSink, round_trip=0.02), connections=4
    ),
    "sendmail": Workload("`sendmail`, one call after another", 0.33, SendmailCaller()),
    "slow-1": Workload("1 client, connection reused", 1, SmtpSource(sessions=1), slow_disk=True),
    "slow-1-connect": Workload(
        "1 client, a new connection per mail", 1, SmtpSource(sessions=1, reuse=False), slow_disk=True
    ),
    "slow-4": Workload("4 clients", 1.1, SmtpSource(sessions=4), slow_disk=True),
    "slow-20": Workload("20 clients", 2.5, SmtpSource(), slow_disk=True),
    "slow-distant": Workload(
        "relay 20 ms away, 4 connections, STARTTLS and a login",
        2.3,
        LightClient(),
        partial(ProviderSink, round_trip=0.02),
        connections=4,
        slow_disk=True,
    ),
}
