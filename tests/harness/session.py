"""One connection to the scripted relay: the server's side of SMTP, with a check of the client's side."""

import base64
import contextlib
import dataclasses
import email
import email.policy
import enum
import re
import select
import socket
import struct
import threading
import time

Action = enum.Enum("Action", "CLOSE RESET STALL")
CLOSE, RESET, STALL = Action
GARBAGE = b"\x00\xff this is not SMTP\r\n"

ENVELOPE = re.compile(r'(MAIL FROM|RCPT TO):<((?:"(?:\\.|[^"\\])*"|[^<>"\s])*)>((?: \S+)*)', re.IGNORECASE)
EXTENSION_OF_PARAMETER = {"SIZE": "SIZE", "BODY": "8BITMIME", "SMTPUTF8": "SMTPUTF8"}
MAY_BE_PIPELINED = ("MAIL", "RCPT", "RSET", "the final dot")


@dataclasses.dataclass
class Mail:
    sender: str  # "" for the null sender
    recipients: list
    parameters: dict  # of MAIL, as in {"SIZE": "120", "SMTPUTF8": ""}
    data: bytes = dataclasses.field(repr=False)  # the message
    wire: bytes = dataclasses.field(repr=False)  # as sent: dot-stuffed, up to but without the final dot's line
    connection: int  # Session.number
    user: str | None
    encrypted: bool
    time: float  # time.monotonic()

    @property
    def message(self):
        return email.message_from_bytes(self.data, policy=email.policy.default)


@dataclasses.dataclass
class Login:
    mechanism: str
    user: str
    secret: str
    encrypted: bool
    time: float  # time.monotonic()
    accepted: bool = False


class Session:
    """What tests, and a fault's `when`, may look at:

    number      1 for the relay's first connection
    opened      time.monotonic()
    commands    the command lines so far
    pipelined   whether the client ever sent on without waiting for a reply
    encrypted, user, is_open
    delivered   how many mails this connection has delivered
    sender, parameters, recipients   the transaction so far; `sender` is set from the "mail" stage on
    recipient   the address of the latest RCPT
    data        the message, at the "dot" stage
    """

    def __init__(self, relay, connection, number, crowded):
        self.relay = relay
        self.number = number
        self.opened = time.monotonic()
        self.commands = []
        self.pipelined = False
        self.encrypted = False
        self.user = None
        self.delivered = 0
        self.thread = threading.Thread(target=self._run, daemon=True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = connection
        self._tcp = connection.dup()  # stays usable when TLS takes over _socket
        self._buffer = bytearray()
        self._crowded = crowded
        self._over = False
        self._offered = None
        self._reset()

    @property
    def is_open(self):
        """False from the moment that either side hangs up, even if this thread has yet to notice."""
        if self._over:
            return False
        poller = select.poll()
        with contextlib.suppress(ValueError):  # closed meanwhile
            poller.register(self._tcp, select.POLLRDHUP)
            return not poller.poll(0)
        return False

    def cut(self):
        self._over = True
        with contextlib.suppress(OSError):
            self._tcp.shutdown(socket.SHUT_RDWR)
        self.thread.join()

    def say_last(self, reply):
        """For a fault's function: send this reply, whatever its code, and hang up."""
        self._send(reply)
        raise EOFError

    # The connection

    def _run(self):
        with contextlib.suppress(OSError, EOFError):
            try:
                self._converse()
            except EOFError:
                self._hang_up()
            except ConnectionAbortedError:
                self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            finally:
                self._over = True
                self._socket.close()
                self._tcp.close()

    def _hang_up(self):
        """Closing with input unread would reset the connection, and could cost the client our last reply."""
        self._over = True
        self._tcp.shutdown(socket.SHUT_WR)
        while self._tcp.recv(1 << 20):
            pass

    def _fill(self):
        chunk = self._socket.recv(1 << 16)
        if not chunk or self._over:
            raise EOFError
        self._buffer += chunk

    def _read_through(self, ending):
        searched = 0
        while (found := self._buffer.find(ending, searched)) < 0:
            searched = max(0, len(self._buffer) - len(ending))
            self._fill()
        taken = bytes(self._buffer[: found + len(ending)])
        del self._buffer[: len(taken)]
        return taken

    def _read_line(self):
        line = self._read_through(b"\n")
        self._expect(line.endswith(b"\r\n") and line.count(b"\r") == 1, f"bare CR or LF in {line!r}")
        return line.rstrip(b"\r\n").decode(errors="surrogateescape")

    def _send(self, reply):
        self._socket.sendall(reply if isinstance(reply, bytes) else "\r\n".join([*reply.splitlines(), ""]).encode())
        if reply[:3] == "421":
            raise EOFError

    # Faults and violations

    def _decide(self, stage, usual, take=None):
        """Play the fault for this stage, if any, and return the reply to send."""
        fault = self.relay.claim_fault(stage, self)
        if fault is None:
            return usual
        if fault.take:
            take()
        action = fault.action(self) if callable(fault.action) else fault.action
        if action is CLOSE:
            raise EOFError
        if action is RESET:
            raise ConnectionAbortedError
        if action is STALL:
            while not fault.cleared.wait(0.05) and not self._over:
                pass
            if self._over:
                raise EOFError
            return usual
        return usual if action is None else action

    def _answer(self, stage, usual, success="2"):
        reply = self._decide(stage, usual)
        self._send(reply)
        return reply[:1] == success

    def _interrupt(self, stage):
        """Play a fault at a stage where no reply is due."""
        if reply := self._decide(stage, None):
            self._send(reply)
            raise EOFError

    def _expect(self, condition, violation):
        if not condition:
            self.relay.violations.append(f"connection {self.number}: {violation}")
        return condition

    def _refuse(self, reply):
        self._expect(False, f"{self.commands[-1]!r} drew {reply}")
        self._send(reply)

    def _offers(self, extension):
        return any(line.split()[0] == extension for line in self._offered or ())

    def _check_pipelining(self, step):
        if self._buffer:
            self.pipelined = True
            self._expect(self._offers("PIPELINING") and step in MAY_BE_PIPELINED, f"did not wait after {step}")

    # The conversation

    def _converse(self):
        if self.relay.tls == "implicit":
            self._handshake()
        self._answer("greeting", "421 4.7.0 Too many connections" if self._crowded else "220 relay.test ESMTP")
        while True:
            line = self._read_line()
            self.commands.append(line)
            verb, _, argument = line.partition(" ")
            self._check_pipelining(verb.upper())
            if handler := getattr(self, f"_on_{verb.lower()}", None):
                handler(argument)
            else:
                self._refuse("500 5.5.1 Unknown command")

    def _reset(self):
        self.sender = self.recipient = self.data = None
        self.parameters = {}
        self.recipients = []

    def _handshake(self):
        self._interrupt("tls")
        self._buffer.clear()
        self._socket = self.relay.certificate.server_context.wrap_socket(self._socket, server_side=True)
        self.encrypted = True
        self._offered = None

    def _mechanisms(self):
        relay = self.relay
        if relay.mechanisms is not None:
            return relay.mechanisms
        return ["PLAIN", "LOGIN"] * (relay.users is not None) + ["XOAUTH2"] * (relay.tokens is not None)

    def _awaits_starttls(self):
        return self.relay.tls == "starttls" and not self.encrypted

    def _on_ehlo(self, name):
        lines = [f"SIZE {self.relay.max_size}" if line == "SIZE" else line for line in self.relay.extensions]
        if self._awaits_starttls():
            lines.append("STARTTLS")
        elif self._mechanisms():
            lines.append(" ".join(["AUTH", *self._mechanisms()]))
        self._hello("ehlo", name, lines)

    def _on_helo(self, name):
        self._hello("helo", name, [])

    def _hello(self, stage, name, extensions):
        self._expect(re.fullmatch("[!-~]+", name), f"bad name in {self.commands[-1]!r}")
        self._reset()
        *lines, last = "relay.test", *extensions
        reply = self._decide(stage, "".join(f"250-{line}\n" for line in lines) + f"250 {last}")
        if reply[:1] == "2":
            self._offered = [line[4:].upper() for line in reply.splitlines()[1:] if line[4:].strip()]
        self._send(reply)

    def _on_starttls(self, _):
        if not self._offers("STARTTLS"):
            self._refuse("503 5.5.1 STARTTLS was not offered")
        elif self._answer("starttls", "220 2.0.0 Ready to start TLS"):
            self._handshake()

    def _on_auth(self, argument):
        mechanism, _, initial = argument.partition(" ")
        if not self._offers("AUTH") or self.user or mechanism not in self._mechanisms():
            return self._refuse("503 5.5.1 That AUTH is not on offer")
        try:
            user, secret = self._read_credentials(mechanism, initial)
        except ValueError:
            return self._refuse("501 5.5.2 Malformed credentials")
        login = Login(mechanism, user, secret, self.encrypted, time.monotonic())
        self.relay.logins.append(login)
        if mechanism == "XOAUTH2":
            valid = secret in (self.relay.tokens or ())
        else:
            valid = secret == (self.relay.users or {}).get(user)
        refusal = "535 5.7.8 Authentication credentials invalid"
        reply = self._decide("auth", "235 2.7.0 Authentication successful" if valid else refusal)
        if reply[:1] == "2":
            login.accepted, self.user = True, user
        self._send(reply)
        if reply[:3] == "334":
            self._read_line()
            self._send(refusal)

    def _read_credentials(self, mechanism, initial):
        def ask(prompt, answer=""):
            if not answer:
                self._send("334 " + base64.b64encode(prompt).decode())
                answer = self._read_line()
            return base64.b64decode(answer, validate=True).decode()

        if mechanism == "LOGIN":
            return ask(b"Username:", initial), ask(b"Password:")
        form = {"PLAIN": "[^\0]*\0([^\0]+)\0([^\0]*)", "XOAUTH2": "user=(.+)\1auth=Bearer (.+)\1\1"}.get(mechanism)
        if not (match := form and re.fullmatch(form, ask(b"", initial))):
            raise ValueError
        return match.groups()

    def _on_mail(self, _):
        relay = self.relay
        if not (match := ENVELOPE.fullmatch(self.commands[-1])):
            return self._refuse("501 5.5.4 Syntax: MAIL FROM:<address>")
        if self._offered is None or self.sender is not None:
            return self._refuse("503 5.5.1 MAIL is out of sequence")
        self.sender = match[2]
        self.parameters = {key.upper(): value for key, _, value in (p.partition("=") for p in match[3].split())}
        for key in self.parameters:
            self._expect(self._offers(EXTENSION_OF_PARAMETER.get(key)), f"{key} was not offered")
        self._check_address(self.sender)
        if self._awaits_starttls():
            usual = "530 5.7.0 Must issue a STARTTLS command first"
        elif self._mechanisms() and not self.user:
            usual = "530 5.7.0 Authentication required"
        elif self.delivered == relay.max_messages:
            usual = "421 4.7.0 Too many messages on this connection"
        elif int(self.parameters.get("SIZE", 0)) > relay.max_size:
            usual = "552 5.3.4 Message too big"
        else:
            usual = "250 2.1.0 Ok"
        if not self._answer("mail", usual):
            self._reset()

    def _on_rcpt(self, _):
        match = ENVELOPE.fullmatch(self.commands[-1])
        if not match or not match[2] or match[3]:
            return self._refuse("501 5.5.4 Syntax: RCPT TO:<address>")
        if self.sender is None:
            return self._echo_refusal("503 5.5.1 Need MAIL first")
        self.recipient = match[2]
        self._check_address(self.recipient)
        full = len(self.recipients) == self.relay.max_recipients
        if self._answer("rcpt", "452 4.5.3 Too many recipients" if full else "250 2.1.5 Ok"):
            self.recipients.append(self.recipient)

    def _on_data(self, _):
        if self.sender is None:
            return self._echo_refusal("503 5.5.1 Need MAIL first")
        self._expect(self.recipients or self._offers("PIPELINING"), "DATA without a recipient")
        if self._answer("data", "354 Go ahead" if self.recipients else "554 5.5.1 No valid recipients", success="3"):
            self._finish(self._read_body())
            self._reset()

    def _echo_refusal(self, reply):
        """Only a client that pipelines may send on after a refusal."""
        (self._send if self._offers("PIPELINING") else self._refuse)(reply)

    def _read_body(self):
        self._buffer[:0] = b"\r\n"  # so that an empty body ends like any other
        try:
            if len(self._buffer) == 2:
                self._fill()
            self._interrupt("body")
            return self._read_through(b"\r\n.\r\n")[2:-3]
        except OSError, EOFError:
            self.relay.aborted.append(bytes(self._buffer[2:]))
            raise

    def _finish(self, wire):
        self.data = wire.replace(b"\r\n.", b"\r\n").removeprefix(b".")
        self._check_pipelining("the final dot")
        self._check_message(wire)
        if not self.recipients:
            self._expect(not wire, "a body for no recipient")
            return self._send("554 5.5.1 No valid recipients")
        before = self.delivered

        def take():
            if self.delivered == before:
                self.delivered += 1
                envelope = (self.sender, self.recipients, self.parameters)
                origin = (self.number, self.user, self.encrypted, time.monotonic())
                self.relay.mails.append(Mail(*envelope, self.data, wire, *origin))

        too_big = len(self.data) > self.relay.max_size
        reply = self._decide("dot", "552 5.3.4 Message too big" if too_big else "250 2.0.0 Ok: taken", take)
        if reply[:1] == "2":
            take()
        self._send(reply)

    def _check_address(self, address):
        self._expect(address.isascii() or "SMTPUTF8" in self.parameters, f"{address!r} without SMTPUTF8")

    def _check_message(self, wire):
        lines = self.data.split(b"\r\n")
        self._expect(wire.count(b"\r") == wire.count(b"\n") == len(lines) - 1, "bare CR or LF in the message")
        self._expect(max(map(len, lines)) <= 998, "a line of over 998 bytes")
        self._expect(not re.search(rb"\n\.[^.]", b"\n" + wire), "a leading dot that was not doubled")
        if not wire.isascii():
            header, _, body = self.data.partition(b"\r\n\r\n")
            self._expect(header.isascii() or "SMTPUTF8" in self.parameters, "8-bit header without SMTPUTF8")
            self._expect(body.isascii() or self.parameters.get("BODY") == "8BITMIME", "8-bit body without 8BITMIME")

    def _on_rset(self, _):
        if self._answer("rset", "250 2.0.0 Ok"):
            self._reset()

    def _on_noop(self, _):
        self._answer("noop", "250 2.0.0 Ok")

    def _on_quit(self, _):
        self._answer("quit", "221 2.0.0 Bye")
        raise EOFError
