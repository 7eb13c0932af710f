"""A scripted SMTP relay that records what it is sent, and misbehaves on request.

    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient == "bad@example.org")
    relay.fault("dot", CLOSE, take=True, times=1)   # take the mail, then hang up without a reply
    stall = relay.fault("data", STALL)              # ... stall.hits ... stall.clear()
    assert relay.recipients == ["good@example.org"]

harness.session holds the protocol. Each connection has a thread.
"""

import dataclasses
import socket
import threading

from harness.ports import HOST, free_port
from harness.session import CLOSE, GARBAGE, RESET, STALL, Session

__all__ = ["CLOSE", "EXTENSIONS", "GARBAGE", "RESET", "STAGES", "STALL", "Relay"]

EXTENSIONS = ("PIPELINING", "8BITMIME", "SMTPUTF8", "ENHANCEDSTATUSCODES", "SIZE")

STAGES = (
    "greeting",
    "ehlo",
    "helo",
    "starttls",  # the command
    "tls",  # the handshake; a reply goes out in the clear, and the connection is closed
    "auth",  # once the credentials are in; a 334 reply is an error challenge, and 535 follows the client's answer
    "mail",
    "rcpt",
    "data",
    "body",  # after its first bytes; a reply closes the connection. A small mail's dot may be on its way already
    "dot",
    "rset",
    "noop",
    "quit",
)


@dataclasses.dataclass(eq=False)
class Fault:
    stage: str
    action: object
    times: int | None
    when: object
    take: bool
    hits: int = 0
    cleared: threading.Event = dataclasses.field(default_factory=threading.Event)

    def clear(self):
        """End the fault. Connections that it stalled go on as if nothing had happened."""
        self.cleared.set()

    def applies(self, stage, session):
        spent = self.cleared.is_set() or self.hits == self.times
        return stage == self.stage and not spent and (self.when is None or self.when(session))


class Relay:
    """Settings, all of which are attributes that may be changed while it runs:

    extensions       what EHLO offers, apart from STARTTLS and AUTH
    tls              "none", "starttls" (then demanded) or "implicit"; the last two need `certificate`
    users            {name: password}: demand AUTH, and offer PLAIN and LOGIN
    tokens           the valid access tokens, such as TokenEndpoint.valid: demand AUTH, and offer XOAUTH2
    mechanisms       offer these instead
    max_size         bytes, announced by SIZE; 552 beyond it
    max_connections  421 for a greeting beyond it
    max_recipients   in a transaction; 452 beyond it
    max_messages     on a connection; 421 to the next MAIL
    host, port       another loopback address, or a port of the caller's choice; read by start()

    Records, which last across stop() and start():

    mails            each session.Mail that was taken
    connections      each session.Session, with its own `commands`
    logins           each session.Login, refused ones included
    aborted          what had come of each body whose final dot never did
    violations       the client's breaches of the protocol; the fixture fails a test that leaves any here
    peak_connections the most that were open at once
    """

    def __init__(
        self,
        *,
        extensions=EXTENSIONS,
        tls="none",
        certificate=None,
        users=None,
        tokens=None,
        mechanisms=None,
        max_size=100_000_000,
        max_connections=None,
        max_recipients=None,
        max_messages=None,
        host=HOST,
        port=None,
    ):
        self.extensions = extensions
        self.tls = tls
        self.certificate = certificate
        self.users = users
        self.tokens = tokens
        self.mechanisms = mechanisms
        self.max_size = max_size
        self.max_connections = max_connections
        self.max_recipients = max_recipients
        self.max_messages = max_messages
        self.host = host
        self.port = port or free_port()
        self.mails = []
        self.connections = []
        self.logins = []
        self.aborted = []
        self.violations = []
        self.peak_connections = 0
        self._faults = []
        self._lock = threading.Lock()
        self._listener = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._listener = socket.create_server((self.host, self.port), backlog=256)
        self._acceptor = threading.Thread(target=self._accept, args=[self._listener], daemon=True)
        self._acceptor.start()
        return self

    def stop(self):
        """Refuse connections and cut the open ones. start() comes back on the same port."""
        if self._listener:
            self._listener.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._listener.close()
            self._listener = None
        self.drop_connections()

    def drop_connections(self):
        """Even one mail may open a second connection, and a cut in its handshake is an outage. Set connections=1."""
        for session in list(self.connections):
            session.cut()

    def settings(self, **overrides):
        """The [[relay]] table that makes mailqueued send here, as the first of `users`."""
        table = {"host": self.host, "port": self.port, "tls": self.tls}
        if self.tls != "none":
            table["ca_file"] = self.certificate.ca_file
        if self.users:
            table["username"], table["password"] = next(iter(self.users.items()))
        return table | overrides

    def fault(self, stage, action, *, times=None, when=None, take=False):
        """Do `action` at `stage`, until the returned Fault is cleared. The oldest fault that applies wins.

        action  a reply ("451 4.3.0 Later"; newlines between lines), bytes to send as they are (GARBAGE), CLOSE,
                RESET, STALL, or a function of the session that returns one of these, or None for the usual reply.
                A reply of the class that the stage expects counts as success. A 421 closes the connection.
        times   only so many times
        when    only if when(session) is true; see Session for what it may look at
        take    at the dot: record the mail as delivered first, whatever the action
        """
        assert stage in STAGES, f"{stage!r} is not one of {STAGES}"
        assert stage == "dot" or not take, "mail can be taken only at the dot"
        fault = Fault(stage, action, times, when, take)
        self._faults.append(fault)
        return fault

    def clear_faults(self):
        for fault in self._faults:
            fault.clear()

    def claim_fault(self, stage, session):
        with self._lock:
            for fault in self._faults:
                if fault.applies(stage, session):
                    fault.hits += 1
                    return fault
        return None

    @property
    def recipients(self):
        """Who has had mail, once for each copy, in order."""
        return [recipient for mail in self.mails for recipient in mail.recipients]

    @property
    def commands(self):
        """Every command line, connection by connection."""
        return [command for session in self.connections for command in session.commands]

    @property
    def open_connections(self):
        return sum(session.is_open for session in self.connections)

    def _accept(self, listener):
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            count = self.open_connections + 1
            self.peak_connections = max(self.peak_connections, count)
            crowded = self.max_connections is not None and count > self.max_connections
            session = Session(self, connection, len(self.connections) + 1, crowded)
            session.thread.start()
            self.connections.append(session)
