"""Light traffic beside a load, to find the longest that the daemon keeps a client waiting."""

import threading
from concurrent.futures import ThreadPoolExecutor

from . import mail
from .clients import Connection
from .flow import seconds_taken


class Probe:
    """Calls `action` again and again while it is entered. `waits` then has the seconds that each call took."""

    def __init__(self, action, pause):
        self.action, self.pause = action, pause
        self.waits = []
        self.done = threading.Event()
        self.pool = ThreadPoolExecutor(1)

    def __enter__(self):
        self.trickle = self.pool.submit(self.run)
        return self

    def __exit__(self, *_):
        self.done.set()
        with self.pool:
            self.trickle.result()

    def run(self):
        while not self.waits or not self.done.wait(self.pause):
            self.waits.append(seconds_taken(self.action))


def mail_probe(port):
    """A new mail every 50 ms."""

    def submit():
        with Connection(port) as connection:
            connection.send(*mail.well_formed(4096))

    return Probe(submit, 0.05)


def noop_probe(port):
    """A NOOP every 2 ms, which needs nothing but the event loop. Each has its own session, as idle talk is limited."""

    def noop():
        with Connection(port) as connection:
            connection.ask(b"NOOP\r\n", b"250")

    return Probe(noop, 0.002)
