"""Timing mail end to end: from the first byte submitted to the last recipient received."""

import math
import statistics
import time

from .clients import SendmailCaller


class Flow:
    """Runs of mail from `client` to `entrance`, and on to `sink`, each of which lasts about `seconds`."""

    def __init__(self, client, entrance, sink, seconds=2):
        self.client, self.entrance, self.sink, self.seconds = client, entrance, sink, seconds
        self.count = client.sessions
        self.sent = 0  # since the warm-up

    def warm_up(self):
        """Send ever larger unrecorded runs, to start processes and connections and to learn the rate."""
        self.time(self.count)
        while (elapsed := self.time(self.count)) < self.seconds / 5:
            self.count *= 4
        self.resize(self.count / elapsed)
        return self

    def run(self):
        """Return mails a second."""
        rate = self.count / self.time(self.count)
        self.sent += self.count
        self.sink.verify()
        self.resize(rate)
        return rate

    def median(self, runs=3):
        return statistics.median(self.run() for _ in range(runs))

    def time(self, count):
        started = time.monotonic()
        self.client.submit(self.entrance, count)
        submitted = time.monotonic()
        self.sink.receive(count * self.client.recipients)
        # What counts for sendmail is how long its caller waits.
        return (submitted if isinstance(self.client, SendmailCaller) else time.monotonic()) - started

    def resize(self, rate):
        """Keep every session equally busy."""
        self.count = math.ceil(rate * self.seconds / self.client.sessions) * self.client.sessions


def alternate(flows, rounds):
    """Run each flow in turn, and return a list of rates for each."""
    return list(zip(*([flow.run() for flow in flows] for _ in range(rounds)), strict=True))


def ratios(ours, theirs, unit=1):
    """Of each pair of runs."""
    return [unit * our / their for our, their in zip(ours, theirs, strict=True)]


def seconds_taken(action, *arguments, **options):
    started = time.monotonic()
    action(*arguments, **options)
    return time.monotonic() - started
