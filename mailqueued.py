#!/usr/bin/env python3
# /// script
# requires-python = ">=3.15"
# dependencies = [
#     "aiosmtpd==1.4.6",
#     "apsw>=3.55",
#     "bottle>=0.13.5",
#     "cryptography>=51.0.1",
#     "idna>=3.22",
#     "peewee>=4.5.6,<5",
#     "prometheus-client>=0.27",
#     "tomli>=2.5",
#     "uvloop>=0.24",
#     "waitress>=3.1",
# ]
# ///
"""mailqueued: an outbound mail queue for small hosts.

The promises:

1. Never lost. A 250 follows the fsync. From then on a recipient is delivered, or has a row that says why not.
2. Never twice. A fence is committed before the final dot. Fenced mail with no recorded reply becomes `uncertain`, and
   goes again only if an operator or `on_uncertain` says so.
3. One bad mail stops only itself, even if it kills the process.
4. An outage heals by itself.

The life of a mail:

1. A `Session` reads it from an SMTP client or from `sendmail`, `prepare` makes it a legal `Mail`, and `Store.accept`
   stores it once, in email_mail, and gives each recipient a row in email_queue. With no daemon, `sendmail` does that
   itself. For a row that a program inserts by SQL, the `Intake` does.
2. The store places each row: in a `Lane`, by its route and priority, and at a turn that is fair to other mail.
3. The `Scheduler` claims rows as a `Job`, and the `Dispatcher` hands that to a `Worker`. If no mail waits and a worker
   is free, `Dispatcher.accept` does all this in the transaction of step 1.
4. The worker renders the job for its `Connection`, transmits it, awaits `Store.fence` and writes the dot.
5. `judge` turns each reply into an `Outcome`, and `Scheduler.finish` weighs that as evidence about the relay.
6. Sent rows are deleted, and a trigger copies them to the history: see `Store.record_sent`. `Store.settle` changes the
   others as `after_attempt` says. When such a row's time comes, `after_wait` returns it to step 2, or gives it up.

After a crash, `Store.recover` makes the fenced rows `uncertain`, and queues the other rows in flight again.

Some words:

    flow        the mail of one sender and subject, which is first offered in its order
    mailbox     the address that a recipient's mail goes to, after aliases
    claim       to take rows in flight, for a worker to send or for the intake to make into mail. Either way they are
                `sending`, with flight = 1, and a crash counts against them
    fence       fenced = 1, committed on a row in flight: its dot may have been written. Settling clears both marks
    follower    a job that is claimed at another's fence, so that its envelope can go with the dot
    offer       to name a recipient to a relay. `attempts` counts these
    try         one of max_tries, as retry_count counts them. An offer may spend none, and an outage spends one
    run         refusals in a row that are alike, and so point at the relay. A run begins a `Stop`
    stranded    refused through the relay's fault, and so queued again with no try spent
    probe       a mail let through a stop, or a connection made with no mail, to see whether the relay works
    revive      to give back the tries that an outage has spent
    pause       an operator's pause halts all sending. A relay's pause is a slow-down that ends by itself

The daemon's tasks, on one event loop, and its threads:

    Writer.run      the engine's writes, in shared commits  owns the writing connection
    Cycle.run       outside writes, deadlines and chores    owns the reading connection, and lends it on the loop
    Intake.run      rows that need composing or placing
    Worker.run      one for each connection to a relay
    Session         one for each client
    "commit"        slow commits and tidying                borrows the writing connection
    "large"         repairs of large mail                   opens a connection to read a large SQL row
    HTTP, notices   the metrics, web page and notifier      each owns an `Admin` connection, under a lock

The sections, in layers. Each uses only those above it, so the engine knows nothing of the features.

    basics:    sendmail shortcut, vocabulary, log, addresses, settings
    mail:      messages, routing
    engine:    policy, schema, store, writer, scheduler, relay client, delivery, ingress
    features:  administration, monitoring, reports, dkim, oauth, web page
    program:   sendmail, daemon, commands

Where a new thing goes:

    A setting       is a field of a class such as `QueueSettings`; see also NEED_A_RESTART. If it changes what becomes
                    of waiting rows, its effect belongs in the policy, and `Store.apply_settings` must notice a change.
                    A limit on what a relay is given belongs in `Relay.room`; see also `Scheduler.configure`.
    A reply hint    goes in ACCOUNT_HINTS or MAILBOX_HINTS.
    A command       is a function like `list_rows`, and a line in `argument_parser`. One that changes rows as `hold`
                    does is instead an entry in MOVES, _CHANGES and CHANGE_COMMANDS, and in STAKES for a web button.
                    Its SQL is an outside write, so _UPDATE_RULES refuses it most changes to a row in flight.
"""

# ======================================================================================================================
# SENDMAIL SHORTCUT: hand a call of `sendmail` to the daemon, before the imports that would take 100 ms.
# ======================================================================================================================

# ruff: noqa: E402
# deploy/make_launcher.py copies from here
import _socket
import posix
import pwd
import sys
import time

SERVICE_SOCKET = "/run/mailqueued/smtp.sock"
SHORTCUT_LIMIT = 256 * 1024  # Bytes of input. For more, the imports matter little.


class SendmailCall:
    """The time, zone, random id and user of a call are fixed once, so that each attempt makes the same mail."""

    def __init__(self) -> None:
        try:
            user = pwd.getpwuid(posix.getuid()).pw_name
        except KeyError:
            user = f"uid{posix.getuid()}"
        now = int(time.time())
        self.identity = [str(now), str(time.localtime(now).tm_gmtoff), posix.urandom(10).hex(), user]
        self.input = b""  # What has been read of standard input.
        self.was_sent = False  # A daemon may have the mail.

    def hand_over(self, arguments: list[str]) -> bool:
        """True if the mail is on disk. Anything else is left to the SENDMAIL section, which knows what to say."""
        ours = any(name.startswith(b"MAILQUEUED_") and value for name, value in posix.environ.items())
        named = posix.environ.get(b"MAILQUEUED_INGRESS_LISTEN", b"").partition(b",")[0]
        if posix.isatty(0) or (ours and not named.startswith(b"unix:/")):
            return False
        daemon = _socket.socket(_socket.AF_UNIX)
        try:
            daemon.settimeout(10)
            daemon.connect(named[5:] if ours else SERVICE_SOCKET)
            words = "\0".join([*self.identity, *arguments]).encode(errors="surrogateescape")
            if not self._ask(daemon, b"XSENDMAIL " + words.hex().encode() + b"\r\n", 2).startswith(b"354"):
                return False
            self.input = sys.stdin.buffer.read(SHORTCUT_LIMIT + 1)
            if len(self.input) > SHORTCUT_LIMIT:
                return False
            daemon.settimeout(120)
            self.was_sent = True
            return self._ask(daemon, b"%d\n%s" % (len(self.input), self.input), 1).startswith(b"250")
        except OSError:
            return False
        finally:
            daemon.close()

    @staticmethod
    def _ask(daemon: _socket.socket, data: bytes, lines: int) -> bytes:
        """The last of so many lines of reply."""
        daemon.sendall(data)
        heard = b""
        while heard.count(b"\n") < lines and (more := daemon.recv(1024)):
            heard += more
        return heard.rstrip().rpartition(b"\n")[2]


PROGRAM = sys.argv[0].rpartition("/")[2].removesuffix(".py")  # The name that we were called by.
_called_as = sys.argv[1:] if PROGRAM == "mailqueued" else [PROGRAM, *sys.argv[1:]]
EARLY_CALL: SendmailCall | None = getattr(sys.modules["__main__"], "EARLY_CALL", None)  # That the launcher has tried.
if not EARLY_CALL and _called_as[:1] == ["sendmail"] and (EARLY_CALL := SendmailCall()).hand_over(_called_as[1:]):
    posix._exit(0)
# up to here.

import argparse
import array
import asyncio
import base64
import binascii
import bisect
import codecs
import contextlib
import dataclasses
import difflib
import email.errors
import email.header
import email.utils
import enum
import fcntl
import functools
import gc
import getopt
import hashlib
import hmac
import http.client
import importlib
import io
import ipaddress
import itertools
import json
import logging
import math
import operator
import os
import platform
import re
import select
import shutil
import signal
import smtplib
import socket
import ssl
import struct
import tempfile
import threading
import traceback
import unicodedata
import urllib.error
import urllib.parse
import urllib.request
import weakref
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, NamedTuple, NoReturn, Protocol, cast

import aiosmtpd.smtp
import apsw
import peewee
import tomli
from peewee import SQL, fn
from playhouse.apsw_ext import APSWDatabase  # type: ignore[import-untyped]

# isort: split
# Only some commands and settings need these, and each takes time or memory.
lazy import ctypes

lazy import bottle  # type: ignore[import-untyped]
lazy import idna
lazy import prometheus_client
lazy import uvloop
lazy import waitress.server
lazy from cryptography.hazmat.primitives import hashes, serialization
lazy from cryptography.hazmat.primitives.asymmetric import padding, rsa
lazy from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)

__version__ = "0.2.0"

# ======================================================================================================================
# VOCABULARY: the records and errors that the other sections share.
# ======================================================================================================================

type Bytes = bytes | memoryview
type Flow = tuple[str, str]  # A sender and a subject.
type Submitted = tuple[bytes, str, list[str]]  # A message as it was given to us, its sender and its recipients.

CRLF = b"\r\n"
NULL_SENDER = "<>"  # A sender of "" is merely missing.
PIECE = 256 * 1024  # Mail is stored and sent in pieces of this size. Larger mail is prepared off the event loop.
PRIORITIES = ("high", "normal", "low")
HOUR, DAY = 3600, 86400


class State(enum.StrEnum):
    """Of a row. `MOVES` says what can change it."""

    QUEUED = "queued"
    SENDING = "sending"
    DEFERRED = "deferred"
    FAILED = "failed"
    UNCERTAIN = "uncertain"
    HELD = "held"
    SCHEDULED = "scheduled"


class Step(enum.StrEnum):
    """A stage of the dialogue with a relay."""

    DNS = "DNS"
    CONNECT = "connect"
    GREETING = "greeting"
    EHLO = "EHLO"
    TLS = "TLS"
    TOKEN = "token"
    LOGIN = "login"
    MAIL = "MAIL"
    RCPT = "RCPT"
    DATA = "DATA"
    BODY = "body"
    DOT = "end of data"
    RESET = "RSET"
    QUIT = "QUIT"


class Verdict(enum.StrEnum):
    """What an attempt means for a recipient."""

    SENT = enum.auto()
    UNCERTAIN = enum.auto()  # The dot was written and no valid reply came.
    UNTRIED = enum.auto()  # Nothing was decided: back to the queue, at no cost.
    DISCONNECTED = enum.auto()  # Before the dot. The worker tries once more, on a new connection.
    OUTAGE = enum.auto()  # The set-up failed, somewhere from DNS to login.
    SLOW_DOWN = enum.auto()  # It may be about the account, so it spends no try.
    TEMPORARY = enum.auto()
    PERMANENT = enum.auto()
    STRANDED = enum.auto()  # Refused, but the evidence blames the relay. The row waits for the stop to end.
    UNSAFE = enum.auto()  # The mail is damaged or deadly, and is held.


class Rejection(enum.StrEnum):
    """Why we did not accept a mail: the `reason` label of rejected_total."""

    ACCESS = "access"
    ADDRESS = "address"
    CONNECTIONS = "connections"
    CONTENT = "content"
    DISK = "disk"
    INTERNAL = "internal"
    LOGIN = "login"
    RECIPIENTS = "recipients"
    SIZE = "size"


class Reply(NamedTuple):
    code: int  # 0 for what is not SMTP.
    lines: tuple[str, ...]

    def __str__(self) -> str:
        text = " ".join(self.lines)
        return f"{self.code} {text}".rstrip() if self.code else f"not an SMTP reply: {text}"


class Outcome(NamedTuple):
    verdict: Verdict
    text: str = ""  # The relay's full reply, or our own reason.
    step: Step | None = None  # None if the relay has not heard of the recipient.
    code: int = 0  # The reply's code, if `text` is a reply.
    symptom: str = ""  # The same for refusals that are alike. Empty unless it could be the relay's fault.

    def __str__(self) -> str:
        return f"{self.step}: {self.text}" if self.step else self.text


UNTRIED = Outcome(Verdict.UNTRIED)


class Mail(NamedTuple):
    """A mail on its way in: a message that is legal in SMTP, with its envelope, ready to be stored."""

    sender: str
    recipients: Sequence[str]
    head: bytes
    body: Bytes  # Begins with the empty line, if the message has one.
    subject: str
    message_id: str
    eight_bit: bool
    accepted: float
    digest: bytes | None  # Of the bytes as submitted. Only mail with its own Message-ID and Date has one.
    priority: str | None = None
    send_after: float | None = None
    broke_signature: bool = False  # Its repair has broken the DKIM signature that it came with.
    is_report: bool = False

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body)


class Recipient(NamedTuple):
    name: str  # As the sender wrote it.
    mailbox: str  # After aliases.
    symptoms: str = ""  # How relays have refused it so far. See `symptom_mark`.


@dataclass(slots=True, eq=False)
class Job:
    """A mail on its way out: the claimed rows of one stored mail, for one transaction."""

    rows: dict[int, Recipient]
    sender: str
    subject: str
    mail_id: int
    message_id: str
    accepted: float
    size: int
    eight_bit: bool
    uses_null_sender: bool  # A report does, until a relay refuses that.
    head: bytes
    body: bytes  # The first piece.
    # From the claim:
    lane: str = ""
    crashes: int = 0
    serial: int = 0  # Jobs are numbered as they are claimed.
    claimed: float = 0.0
    inbox: str | None = None  # Where a redirect sends it instead.
    # From `Renderer.render`, for one connection:
    mail_from: str = ""
    rcpt_to: dict[int, str] = dataclasses.field(default_factory=dict)  # The address of each row to be offered.
    options: str = ""  # The parameters of MAIL.
    content: Iterable[bytes] = ()
    # From the worker:
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)
    was_attempted: bool = False

    @classmethod
    def of(cls, mail: Mail, mail_id: int, ids: Iterable[int], lane: str = "") -> Job:
        rows = {id: Recipient(to, to) for id, to in zip(ids, mail.recipients, strict=True)}
        facts = (mail.message_id, mail.accepted, mail.size, mail.eight_bit, mail.is_report)
        return cls(rows, mail.sender, mail.subject, mail_id, *facts, mail.head, bytes(mail.body[:PIECE]), lane)

    @property
    def cost(self) -> int:
        """The recipients that a relay counts against its rate."""
        return 1 if self.inbox else len(self.rows)


class Event(NamedTuple):
    """Something to log and count."""

    name: str
    fields: Mapping[str, object]
    recipients: int = 1
    seconds: float = 0  # That a sent mail has taken.
    rows: Sequence[tuple[int, str, str]] = ()  # Ids, recipients and mailboxes. Each gets a line with these fields.


type Publish = Callable[[Sequence[Event]], None]


def printable(text: str) -> str:
    """Escape whatever could end a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class UserError(Exception):
    """A mistake that the user can mend. It is shown as one line."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class BadMail(Exception):
    """Mail that cannot be taken or sent as it stands."""

    def __init__(self, message: str, reason: Rejection = Rejection.CONTENT, status: str = "554 5.6.0") -> None:
        super().__init__(message)
        self.reason, self.reply = reason, f"{status} {printable(message)[:400]}"


class StoreError(Exception):
    """The database cannot be used just now."""


class DiskFull(StoreError):
    pass


class Vetoed(StoreError):
    """A trigger or constraint that a user has added refuses one write. Others may work."""


class Damaged(UserError):
    """Part of the database cannot be read."""


class Abandoned(Exception):
    """Ends an attempt to reach a relay, or to send it a mail."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(str(outcome))
        self.outcome = outcome


# ======================================================================================================================
# LOG: how an event is written down. No text can make a second line of it, and no reader can make it wait.
# ======================================================================================================================

LOG_BUFFER = 4 * 2**20

_LEVELS = {
    **dict.fromkeys(["deferred", "held", "rejected", "expired", "throttled", "stranded", "log_dropped"], "warning"),
    **dict.fromkeys(["relay_paused", "relay_stopped", "store_waiting", "signature_broken", "notice_failed"], "warning"),
    **dict.fromkeys(["failed", "uncertain", "relay_down", "relay_refusing", "reload_refused", "error"], "error"),
}
_is_bare_word = re.compile(r"[!#-\[\]-~]+").fullmatch


def describe(error: BaseException) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__


@functools.lru_cache(maxsize=16)
def sql_time(second: int) -> str:
    """UTC, in the form of SQLite's datetime()."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(max(second, 0)))


def parse_sql_time(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text or "").replace(tzinfo=UTC).timestamp()
    return None


def log_time(moment: float) -> str:
    return f"{sql_time(int(moment)).replace(' ', 'T')}.{int(moment % 1 * 1000):03}Z"


@functools.lru_cache(maxsize=128)  # Senders, relays and replies come up again and again.
def _quoted(text: str) -> str:
    return text if _is_bare_word(text) else json.dumps(text, ensure_ascii=not text.isprintable())


class Log:
    """Writes logfmt to standard error. What nobody reads is kept up to a limit, then counted and dropped."""

    def __init__(self) -> None:
        self.dropped = self._reported = 0
        self._events: deque[Event] = deque()
        self._unwritten, self._lock, self._poll = bytearray(), threading.Lock(), select.poll()
        self._poll.register(2, select.POLLOUT)

    def add(self, events: Iterable[Event]) -> None:
        """They are given their time and written at the next `flush`, which follows each commit and each tick."""
        self._events.extend(events)

    def _take_lines(self) -> list[str]:
        now, lines = log_time(time.time()), []
        while self._events:
            name, fields, _, _, rows = self._events.popleft()
            start, rest = f"time={now} level={_LEVELS.get(name, 'info')} event={name}", ""
            for key, value in fields.items():
                rest += f" {key}={value if type(value) is int else _quoted(str(value))}"
            for id, to, mailbox in rows:
                real = f" delivered_to={_quoted(mailbox)}" if mailbox != to else ""
                lines.append(f"{start} id={id} to={_quoted(to)}{rest}{real}\n")
            if not rows:
                lines.append(f"{start}{rest}\n")
        return lines

    def flush(self, patience: float = 0) -> None:
        with self._lock:
            lines = self._take_lines()
            if len(self._unwritten) > LOG_BUFFER:
                self.dropped += len(lines)
            else:
                self._unwritten += "".join(lines).encode()
            while self._unwritten and self._poll.poll(patience * 1000):
                try:  # A pipe that is writable takes PIPE_BUF bytes without blocking.
                    del self._unwritten[: os.write(2, self._unwritten[: select.PIPE_BUF])]
                except OSError:  # A closed log, or a full disk.
                    self.dropped += self._unwritten.count(b"\n")
                    self._unwritten.clear()
                    return
            if self.dropped > self._reported and not self._unwritten:
                self.add([Event("log_dropped", {"lines": self.dropped - self._reported})])
                self._reported = self.dropped


LOG = Log()


def log(name: str, **fields: object) -> None:
    LOG.add([Event(name, fields)])
    LOG.flush()


def log_error(doing: str, error: BaseException) -> None:
    """Log a fault of ours, with the place where it arose."""
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    where = ",".join(f"{frame.name}:{frame.lineno}" for frame in frames)
    log("error", doing=doing, error=f"{type(error).__name__}: {describe(error)}", where=where)


def log_fields(id: int, sender: str, recipient: str, message_id: str, mailbox: str = "") -> dict[str, object]:
    """How every line about a mail begins."""
    fields: dict[str, object] = {"id": id, "to": recipient, "from": sender, "message_id": message_id}
    return fields | {"delivered_to": mailbox} if mailbox and mailbox != recipient else fields


# ======================================================================================================================
# ADDRESSES: read mail addresses and lists of them. Nothing here decodes an encoded word.
# ======================================================================================================================

_ATOM = r'[^\x00-\x20"(),.:;<>@\[\\\]\x7f]'  # RFC 6532 3.2
_DOMAIN = r"[A-Za-z0-9_-]{1,63}+(?:\.[A-Za-z0-9_-]{1,63}+)*+|\[[A-Za-z0-9:.]+\]"
_is_standard = re.compile(rf'(?:{_ATOM}++(?:\.{_ATOM}++)*+|"(?:[^"\\]|\\.)++")(?:@(?:{_DOMAIN}))?').fullmatch
_has_stray_dots = re.compile(rf"\.*+{_ATOM}(?:{_ATOM}|\.)*+").fullmatch
_LIST_TOKEN = re.compile(
    r"""  "(?:\\.|[^"\\])*+"?                     # a quoted string
        | \((?:\\.|[^()\\]|\([^()]*+\))*+\)?      # a comment
        | <(?:"(?:\\.|[^"\\])*+"|[^<>"])*+>?      # an address in angle brackets
        | \[[^\[\],]*+\]? | [^"(<\[,;:]++ | .""",
    re.VERBOSE | re.DOTALL,
)
MAX_ADDRESS = 254  # RFC 5321 4.5.3.1.3


class NamedAddress(NamedTuple):
    name: str
    address: str  # As written. `parse_address` judges it.


@functools.lru_cache(maxsize=2048)  # Each address is judged on its way in, and again on its way out.
def parse_address(text: str) -> str:
    """Return the standard form of one address, or of a local name such as `root`."""
    address = text.strip(" \t")
    if len(address) <= MAX_ADDRESS:
        if address.isascii() and address.isprintable() and _is_standard(address):
            return address
        local, at, domain = address.rpartition("@") if "@" in address else (address, "", "")
        if _has_stray_dots(local) and not _is_standard(local):
            local = f'"{local}"'
        address = local + at + ascii_domain(domain).removesuffix(".")
        is_whole = "\ufffd" not in text and len(address.encode(errors="replace")) <= MAX_ADDRESS
        if is_whole and address.isprintable() and _is_standard(address):
            return address
    raise BadMail(f"not a mail address: {text[:100]!r}", Rejection.ADDRESS, "553 5.1.3")


def ascii_domain(domain: str) -> str:
    """IDNA 2008. Python's own codec is the 2003 version, which would send mail for straße.de to strasse.de.

    A name that IDNA forbids is returned as it is, and so fails the caller's check.
    """
    if not domain.isascii():
        with contextlib.suppress(UnicodeError):
            return idna.encode(domain, uts46=True).decode()
    return domain


def split_address_list(text: str) -> Iterator[tuple[NamedAddress | None, str]]:
    """Cut an address list into its items: each mailbox, or None for punctuation, with the text that it spans.

    `email.utils.getaddresses` drops what it cannot read, and what that is varies with the Python release.
    Here anything odd comes out as an address that `parse_address` refuses, so no recipient vanishes.
    """
    item: list[str] = []
    for token in [*_LIST_TOKEN.findall(text), ""]:
        if token not in (",", ";", ":", ""):
            item.append(token)
            continue
        span = "".join(item)
        is_group_name = token == ":" and not any("@" in part and part[0] not in '"(' for part in item)
        yield (None if is_group_name else _named_address(item)), span
        yield None, token
        item = []


def _named_address(tokens: list[str]) -> NamedAddress | None:
    comments = [token[1:].removesuffix(")") for token in tokens if token[0] == "("]
    words = [token for token in tokens if token[0] != "("]
    text = "".join(words).strip()
    angles = [word for word in words if word[0] == "<"]
    if len(angles) == 1 and text.endswith(angles[0]):
        name = "".join(email.utils.unquote(word) for word in words if word[0] != "<").strip()
        return NamedAddress(name or " ".join(comments), angles[0][1:].removesuffix(">").strip())
    return NamedAddress(" ".join(comments), text) if text else None


def _is_surname(word: str) -> bool:
    """The Doe of `Doe, Jo <jo@example.com>`. Local names, such as root, are written in lower case."""
    return "@" not in word and word != word.lower()


def parse_address_list(text: str) -> list[NamedAddress]:
    """The mailboxes in a list. Bare addresses may be separated by spaces alone."""
    if _is_standard(text) and text.isascii():
        return [NamedAddress("", text)]
    found: list[NamedAddress] = []
    for item in filter(None, (item for item, _ in split_address_list(text))):
        words = item.address.split()
        is_list = len(words) > 1 and all("@" in word.strip("@") and '"' not in word for word in words)
        if item.name and found and _is_surname(found[-1].address):
            item = NamedAddress(f"{found.pop().address}, {item.name}", item.address)
        found += [NamedAddress("", word) for word in words] if is_list else [item]
    return found


def parse_recipients(texts: Iterable[str]) -> list[str]:
    """The addresses in some address lists, once each."""
    return unique(parse_address(item.address) for text in texts for item in parse_address_list(text))


def address_key(address: str) -> str:
    """Domains are compared without case. Local parts are not (RFC 5321 2.4)."""
    local, at, domain = address.rpartition("@")
    return local + at + domain.lower()


def unique(addresses: Iterable[str]) -> list[str]:
    first: dict[str, str] = {}
    for address in addresses:
        first.setdefault(address_key(address), address)
    return list(first.values())


def domain_of(address: str) -> str:
    """With its @, as the settings write a domain."""
    return "@" + address.rpartition("@")[2].lower()


@functools.cache
def host_name() -> str:
    """This host's fullest name. The first call may ask the DNS."""
    name = socket.gethostname()
    full = name if "." in name else socket.getfqdn(name)
    return clean_host_name(full if full.startswith(f"{name}.") else name)


def address_literal(ip: str) -> str:
    """RFC 5321 4.1.3"""
    return f"[IPv6:{ip}]" if ":" in ip else f"[{ip}]"


def clean_host_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.:\[\]_-]", "_", name[:253]) or "unknown"


@functools.cache
def _local_domains() -> frozenset[str]:
    return frozenset({"localhost", "localhost.localdomain", host_name().lower().partition(".")[0]})


def local_name(address: str) -> str | None:
    """`root` for root, root@localhost and root@ this host's name. None for an address that belongs elsewhere."""
    local, at, domain = address.lower().rpartition("@")
    if not at:
        return domain
    if domain == host_name().lower() and "." in domain:  # A host may be named after a domain with real mailboxes.
        with contextlib.suppress(KeyError, ValueError):
            return pwd.getpwnam(local).pw_name
    return local if domain in _local_domains() else None


# ======================================================================================================================
# SETTINGS: each key, declared once with its parser and default, and read from a TOML file and the environment.
# ======================================================================================================================

# Values

LARGEST_MAX_SIZE = 10**9  # SQLite's limit on one value.
ANY_SENDER = "*"
DISCARD = "/dev/null"

_SECONDS = {
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
    **dict.fromkeys(["w", "week", "weeks"], 604800.0),
}
_BYTES = {
    **{"": 1, "b": 1, "k": 10**3, "kb": 10**3, "m": 10**6, "mb": 10**6, "g": 10**9, "gb": 10**9},
    **{"kib": 2**10, "mib": 2**20, "gib": 2**30},
}


class Rate(NamedTuple):
    limit: int
    seconds: float


class Endpoint(NamedTuple):
    kind: str  # "smtp", "tls" or "unix"
    host: str  # For "unix", the path.
    port: int = 0

    def __str__(self) -> str:
        if self.kind == "unix":
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def as_secret(value: object) -> str:
    """Any text, exactly as it is written."""
    if not isinstance(value, str):
        raise ValueError("must be text in quotes")
    return value


def as_text(value: object) -> str:
    text = as_secret(value).strip()
    if not text or not text.isprintable():
        raise ValueError(f"must be one line of visible text, not {text[:100]!r}")
    return text


def as_path(value: object) -> Path:
    return Path(os.path.expanduser(as_text(value)))


def as_count(value: object, most: int = 10**9) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= most:
        raise ValueError(f"{value!r} is not a whole number from 1 to {most}")
    return int(text)


def as_port(value: object) -> int:
    return as_count(value, 65535)


def as_id(value: object) -> int:
    return as_count(value, 2**63 - 1)


def _quantity(value: object, units: Mapping[str, float], example: str) -> float:
    text = str(value).strip().lower()
    term = r"(\d{1,12}+(?:\.\d+)?)\s*+([a-z]++|$)\s*+"
    terms = re.findall(term, text)
    if not re.fullmatch(f"(?:{term})+", text) or any(unit not in units for _, unit in terms):
        raise ValueError(f"{value!r} is not {example}")
    if len(terms) > 1 and not terms[-1][1]:
        raise ValueError(f"{value!r} needs a unit after its last number")
    return sum(float(number) * units[unit] for number, unit in terms)


def as_duration(value: object) -> float:
    return _quantity(value, _SECONDS, 'a time such as "20s", "5m", "5h" or "7d"')


def as_interval(value: object) -> float:
    if not (seconds := as_duration(value)):
        raise ValueError("must be longer than zero")
    return seconds


def as_size(value: object) -> int:
    size = int(_quantity(value, _BYTES, 'a size such as "500KB" or "40MB"'))
    if not 1 <= size <= LARGEST_MAX_SIZE:
        raise ValueError(f"{value!r} is not between 1 byte and 1GB")
    return size


def as_rate(value: object) -> Rate:
    match = re.fullmatch(r"(\d+)\s*(?:/|per)\s*([\d.]*)\s*([a-z]+)", str(value).strip().lower())
    if not match:
        raise ValueError(f'{value!r} is not a rate such as "30/m" or "2000/d"')
    return Rate(as_count(match[1]), as_interval((match[2] or "1") + match[3]))


def as_address(value: object) -> str:
    with contextlib.suppress(BadMail):
        if "@" in (address := parse_address(as_text(value))):
            return address
    raise ValueError(f'{value!r} is not one plain address such as "app@example.com"')


def as_address_pattern(value: object) -> str:
    text = as_text(value).lower()
    with contextlib.suppress(ValueError):
        if "*" not in text:
            return as_address("x" + text)[1:] if text.startswith("@") else as_address(text)
    raise ValueError(f'{value!r} is neither an address nor a domain such as "@example.com"')


def as_alias_name(value: object) -> str:
    with contextlib.suppress(BadMail, ValueError):
        if (text := as_text(value).lower()) == "*" or "*" not in text:
            return as_address_pattern(text) if "@" in text else parse_address(text)
    raise ValueError('can match no recipient; use a local name, "*" for all of those, an address or an "@domain"')


def as_alias_targets(value: object) -> tuple[str, ...]:
    """A target that cannot take mail is kept, so that it fails only its own name's mail. See `Router.mailboxes`."""
    items = value if isinstance(value, list) else re.findall(r'(?:"[^"]*+"|\([^()]*+\)|[^,])++', as_text(value))
    targets: list[str] = []
    for item in filter(None, (as_secret(item).strip() for item in items)):
        item = item[1:-1] if re.fullmatch(r'"[^"]+"', item) else item.removeprefix("\\")
        words = item.split() if re.fullmatch(r"[a-z0-9@._+ -]+", item) else [item]  # Postfix allows spaces for commas.
        try:
            targets += [item] if item.startswith(("/", "|", ":include:")) else parse_recipients(words)
        except BadMail as error:
            raise ValueError(str(error)) from None
    if not targets:
        raise ValueError(f'needs an address, another alias or "{DISCARD}"')
    return tuple(targets)


def as_domain(value: object) -> str:
    if not re.fullmatch(r"[\w-]+(\.[\w-]+)*", domain := as_host(value).lower().removesuffix(".")):
        raise ValueError(f"{value!r} is not a domain name")
    return domain


def as_host(value: object) -> str:
    host = ascii_domain(as_text(value)).strip("[]")
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    if not re.fullmatch(_DOMAIN, host.removesuffix(".")):
        raise ValueError(f"{value!r} is not a bare host name or IP address")
    return host


def as_host_and_port(value: object) -> Endpoint:
    match = re.fullmatch(r"(\[.+\]|[^:]+):(\d{1,5})", str(value).strip())
    if not match or int(match[2]) > 65535:
        raise ValueError(f'{value!r} is not HOST:PORT, such as "127.0.0.1:2525" or "[::1]:2525"')
    return Endpoint("smtp", as_host(match[1]), int(match[2]))


def as_listener(value: object) -> Endpoint:
    kind, _, rest = str(value).strip().partition(":")
    if kind == "unix":
        return Endpoint("unix", str(as_path(rest)))
    return as_host_and_port(rest)._replace(kind="tls") if kind == "tls" else as_host_and_port(value)


def as_network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    return ipaddress.ip_network(as_text(value), strict=False)


def as_token_url(value: object) -> str:
    url = urllib.parse.urlsplit(as_text(value))
    if not url.hostname or not (url.scheme == "https" or (url.scheme == "http" and is_loopback(url.hostname))):
        raise ValueError("must begin with https:// (http:// is only for a loopback host)")
    return url.geturl()


def as_secret_url(value: object) -> str:
    """The message does not repeat it."""
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(text := as_secret(value).strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and re.fullmatch("[!-~]+", text):
            return text
    raise ValueError("must be a URL that begins with https:// or http://, in ASCII and with no spaces")


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (text := str(value).strip().lower()) not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(map(json.dumps, choices))}")
        return text

    return parse


def list_of[T](parse: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    def parse_list(value: object) -> tuple[T, ...]:
        items = value if isinstance(value, list) else [item for item in str(value).split(",") if item.strip()]
        return tuple(map(parse, items))

    return parse_list


# Keys. Secret files are only named here, and read when they are used.


def setting(parse: Callable[[object], object], default: object = None, *, required: bool = False) -> Any:
    """Declare a key, with its default as a user would write it."""
    value = dataclasses.MISSING if required else None if default is None else parse(default)
    return dataclasses.field(default=value, metadata={"parse": parse}, repr=parse not in (as_secret, as_secret_url))


def subtable(kind: type, *, many: bool = False) -> Any:
    return dataclasses.field(default=() if many else None, metadata={"table": kind, "many": many})


def read_secret(value: str | None, file: Path | None) -> str:
    return file.read_text("utf-8-sig").rstrip("\r\n") if file else value or ""


def _check_secret(settings: object, key: str, *, required: bool) -> bool:
    given = [name for name in (key, f"{key}_file") if getattr(settings, name) is not None]
    if len(given) > 1 or (required and not given):
        raise ValueError(f"needs either {key} or {key}_file" + (", not both" if given else ""))
    return bool(given)


@dataclass(frozen=True, kw_only=True)
class QueueSettings:
    path: Path | None = setting(as_path)
    poll_interval: float = setting(as_interval, "20s")
    max_tries: int | None = setting(as_count)
    retry_delay: tuple[float, ...] | None = setting(list_of(as_duration))
    keep_failed: float | None = setting(as_duration)
    keep_history: float = setting(as_duration, "30d")
    keep_sent: float = setting(as_duration, 0)
    on_uncertain: str = setting(one_of("hold", "resend"), "hold")  # "hold" leaves it `uncertain`, not `held`.
    duplicate_window: float = setting(as_duration, "1h")
    max_size: int = setting(as_size, "40MB")
    repeat_limit: Rate | None = setting(as_rate)
    default_from: str | None = setting(as_address)
    bounce_to: str | None = setting(lambda value: "sender" if value == "sender" else as_address(value))
    hostname: str | None = setting(as_domain)
    aliases_file: Path | None = setting(as_path)
    redirect_to: str | None = setting(as_address)
    redirect_except: tuple[str, ...] = setting(list_of(as_address_pattern), "")

    def __post_init__(self) -> None:
        if self.retry_delay == ():
            raise ValueError("retry_delay needs at least one time")
        if self.keep_sent > self.keep_history:
            raise ValueError("keep_sent is longer than keep_history, and sent mail is found only through the history")

    @property
    def tries(self) -> int:
        delays = len(self.retry_delay or ())
        return self.max_tries or (delays + 1 if delays > 1 else 3)

    @functools.cached_property
    def database(self) -> Path:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return (self.path or Path(state, "mailqueued", "queue.db")).resolve()


@dataclass(frozen=True, kw_only=True)
class UserSettings:
    name: str = setting(as_text, required=True)
    password: str | None = setting(as_secret)
    password_file: Path | None = setting(as_path)

    def __post_init__(self) -> None:
        _check_secret(self, "password", required=True)


@dataclass(frozen=True, kw_only=True)
class IngressSettings:
    listen: tuple[Endpoint, ...] = setting(list_of(as_listener), "127.0.0.1:2525")
    allow_networks: tuple[ipaddress.IPv4Network | ipaddress.IPv6Network, ...] = setting(
        list_of(as_network), "127.0.0.0/8, ::1/128"
    )
    max_recipients: int = setting(as_count, 50_000)
    max_connections: int = setting(as_count, 200)
    tls_cert: Path | None = setting(as_path)
    tls_key: Path | None = setting(as_path)
    user: tuple[UserSettings, ...] = subtable(UserSettings, many=True)

    def __post_init__(self) -> None:
        if not self.tls_cert and (self.tls_key or any(endpoint.kind == "tls" for endpoint in self.listen)):
            raise ValueError("needs tls_cert for TLS")


@dataclass(frozen=True, kw_only=True)
class MetricsSettings:
    listen: Endpoint | None = setting(lambda value: as_host_and_port(value) if value else None, "127.0.0.1:9625")


@dataclass(frozen=True, kw_only=True)
class WebSettings:
    listen: Endpoint | None = setting(lambda value: as_host_and_port(value) if value else None)
    password: str | None = setting(as_secret)
    password_file: Path | None = setting(as_path)

    def __post_init__(self) -> None:
        _check_secret(self, "password", required=bool(self.listen))


@dataclass(frozen=True, kw_only=True)
class NotifySettings:
    url: str | None = setting(as_secret_url)
    url_file: Path | None = setting(as_path)
    heartbeat_url: str | None = setting(as_secret_url)
    heartbeat_url_file: Path | None = setting(as_path)

    def __post_init__(self) -> None:
        for key in ("url", "heartbeat_url"):
            _check_secret(self, key, required=False)


@dataclass(frozen=True, kw_only=True)
class DkimSettings:
    domain: str = setting(as_domain, required=True)
    selector: str = setting(as_domain, required=True)
    key_file: Path = setting(as_path, required=True)


@dataclass(frozen=True, kw_only=True)
class OAuthSettings:
    token_url: str = setting(as_token_url, required=True)
    auth_url: str | None = setting(as_token_url)
    token_dir: Path | None = setting(as_path)
    client_id: str = setting(as_text, required=True)
    client_secret: str | None = setting(as_secret)
    client_secret_file: Path | None = setting(as_path)
    scope: str | None = setting(as_text)
    refresh_token: str | None = setting(as_secret)
    refresh_token_file: Path | None = setting(as_path)

    def __post_init__(self) -> None:
        has_grant = _check_secret(self, "refresh_token", required=False) or self.auth_url
        _check_secret(self, "client_secret", required=not has_grant)


@dataclass(frozen=True, kw_only=True)
class RelaySettings:
    host: str = setting(as_host, required=True)
    port: int = setting(as_port, 587)
    tls: str | None = setting(one_of("starttls", "implicit", "none"))
    connections: int = setting(lambda value: as_count(value, 500), 10)
    name: str | None = setting(as_text)
    username: str | None = setting(as_text)
    password: str | None = setting(as_secret)
    password_file: Path | None = setting(as_path)
    ca_file: Path | None = setting(as_path)
    tls_cert: Path | None = setting(as_path)
    tls_key: Path | None = setting(as_path)
    tls_name: str | None = setting(as_host)
    rate: Rate | None = setting(as_rate)
    senders: tuple[str, ...] = setting(list_of(as_address_pattern), "")
    rewrite_from: str | None = setting(as_address)
    oauth: OAuthSettings | None = subtable(OAuthSettings)

    def __post_init__(self) -> None:
        has_password = _check_secret(self, "password", required=bool(self.username and not self.oauth))
        if has_password and self.oauth:
            raise ValueError("needs either a password or [relay.oauth], not both")
        if (has_password or self.oauth) and not self.username:
            raise ValueError("needs a username to log in")
        if self.username and self.security == "none" and not is_loopback(self.host):
            raise ValueError(f'tls = "none" would send the login to {self.host} unencrypted; use "starttls"')
        if self.tls_key and not self.tls_cert:
            raise ValueError("needs tls_cert to go with tls_key")
        if self.tls == "none" and (self.tls_cert or self.tls_name):
            raise ValueError('tls_cert and tls_name have no effect with tls = "none"; use "starttls"')

    @property
    def security(self) -> str:
        if self.tls:
            return self.tls
        if self.port == 465:
            return "implicit"
        return "none" if is_loopback(self.host) and not (self.ca_file or self.tls_cert or self.tls_name) else "starttls"

    @functools.cached_property
    def label(self) -> str:
        return self.name or str(Endpoint("smtp", self.host, self.port))


@dataclass(frozen=True, kw_only=True)
class Settings:
    queue: QueueSettings = subtable(QueueSettings)
    ingress: IngressSettings = subtable(IngressSettings)
    metrics: MetricsSettings = subtable(MetricsSettings)
    relay: tuple[RelaySettings, ...] = subtable(RelaySettings, many=True)
    web: WebSettings = subtable(WebSettings)
    notify: NotifySettings = subtable(NotifySettings)
    dkim: tuple[DkimSettings, ...] = subtable(DkimSettings, many=True)
    aliases: Mapping[str, tuple[str, ...]] = frozendict()

    def __post_init__(self) -> None:
        for label, count in Counter(relay.label for relay in self.relay).items():
            if count > 1:
                raise ValueError(f"two relays are called {label}; merge their tables, or give each its own `name`")

    @functools.cached_property
    def routes(self) -> dict[str, list[RelaySettings]]:
        """The relays of each route, in order. A route is an entry of `senders`, or ANY_SENDER."""
        routes = defaultdict(list)
        for relay in self.relay:
            for route in dict.fromkeys(relay.senders or [ANY_SENDER]):
                routes[route].append(relay)
        return dict(routes)

    def ehlo_name(self, relay: RelaySettings | None) -> str | None:
        """A full name for this host, as relays demand (RFC 5321 2.3.5), or None if there is none to be had."""
        has_own = "." in host_name() and not re.search(r"^localhost\.|\.(localdomain|local)$", host_name())
        addresses = (self.queue.default_from, relay.username if relay else None)
        domains = (ascii_domain(domain_of(each)[1:]) for each in addresses if each and "@" in each)
        return self.queue.hostname or (host_name() if has_own else next(map(clean_host_name, domains), None))

    @functools.cached_property
    def hostname(self) -> str:
        """For Received, Message-ID and reports."""
        return self.ehlo_name(self.relay[0] if self.relay else None) or host_name()


# Loading: the result is Settings, or one line that names the mistake.

SYSTEM_CONFIG = Path("/etc/mailqueued.toml")
ENV_PREFIX = "MAILQUEUED_"


def find_config(named: str | None, environment: Mapping[str, str]) -> Path | None:
    named = named or environment.get(f"{ENV_PREFIX}CONFIG")
    return Path(named).absolute() if named else SYSTEM_CONFIG if os.path.exists(SYSTEM_CONFIG) else None


def load_settings(file: Path | None, environment: Mapping[str, str], relay: Endpoint | None = None) -> Settings:
    try:
        document = tomli.loads(file.read_text("utf-8-sig")) if file else {}
    except OSError as error:
        raise UserError(f"cannot read {file}: {describe(error)}", os.EX_CONFIG) from error
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8", os.EX_CONFIG) from None
    except tomli.TOMLDecodeError as error:
        hint = '; text needs straight quotes, as in "20s"' if re.match("Invalid value|Expected new", error.msg) else ""
        if not (found := error.doc[error.pos : error.pos + 1]).isascii() and not found.isprintable():
            hint = f"; there is an invisible {unicodedata.name(found, 'character')} there"
        raise UserError(f"{file} is not valid TOML: {error}{hint}", os.EX_CONFIG) from None
    document = {"queue": {}, "ingress": {}, "metrics": {}, "web": {}, "notify": {}} | document
    for keys, value in _overrides(environment):
        _override(document, keys, value)
    if relay:
        _override(document, ("relay", "host"), relay.host)
        _override(document, ("relay", "port"), relay.port)
    try:
        return _build(Settings, document, "", file.parent if file else Path.cwd())
    except ValueError as error:
        raise UserError(f"{file or 'settings'}: {error}", os.EX_CONFIG) from None


def fingerprint(file: Path | None) -> str:
    """Changes with the file's text. It is too short to confirm a guess at a password in there."""
    with contextlib.suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()[:4] if file else ""
    return ""


def setting_keys(kind: type = Settings) -> Iterator[tuple[str, ...]]:
    for field in dataclasses.fields(kind):
        if "table" in field.metadata:
            yield from ((field.name, *keys) for keys in setting_keys(field.metadata["table"]))
        elif "parse" in field.metadata:
            yield (field.name,)


def _overrides(environment: Mapping[str, str]) -> Iterator[tuple[tuple[str, ...], str]]:
    known = {ENV_PREFIX + "_".join(keys).upper(): keys for keys in setting_keys()}
    sections = tuple({f"{ENV_PREFIX}{keys[0].upper()}_" for keys in known.values()})
    for name, value in environment.items():
        # Compose passes a variable that is not filled in as empty. Only a listener is turned off by that.
        if not value.strip() and known.get(name) not in (("ingress", "listen"), ("metrics", "listen")):
            continue
        if name in known:
            yield known[name], value
        elif name.startswith(f"{ENV_PREFIX}ALIASES_"):
            yield ("aliases", name.split("_", 2)[2].lower()), value
        elif name.startswith(ENV_PREFIX):
            # Container platforms set variables such as MAILQUEUED_PORT, which are not mistakes.
            cutoff = 0 if name.startswith(sections) else 0.88
            for nearest in difflib.get_close_matches(name, known, 1, cutoff):
                raise UserError(f"unknown variable {name}; did you mean {nearest}?", os.EX_CONFIG)


def _override(table: Any, keys: Sequence[str], value: object) -> None:
    if isinstance(table, list):
        table[:] = table or [{}]
        table = table[0]
    if not isinstance(table, dict):
        return  # _build names the mistake.
    if len(keys) > 1:
        _override(table.setdefault(keys[0], {}), keys[1:], value)
        return
    secret = keys[0].removesuffix("_file")  # A secret overrides its file, and the reverse.
    table.pop(f"{secret}_file" if keys[0] == secret else secret, None)
    table[keys[0]] = value


def _build[T](kind: type[T], table: object, prefix: str, folder: Path) -> T:
    where = prefix.removesuffix(".")
    if not isinstance(table, dict):
        raise ValueError(f"{where} must be a table, written [{where}]")
    fields = {field.name: field for field in dataclasses.fields(cast(Any, kind))}
    values = {}
    for key, value in table.items():
        if key not in fields:
            raise ValueError(f"unknown key {prefix}{key}; did you mean {_nearest_key(key, prefix, fields)}?")
        values[key] = _value(fields[key].metadata, value, prefix + key, folder)
    for name, field in fields.items():
        if name not in values and field.default is dataclasses.MISSING:
            raise ValueError(f"{prefix}{name} is missing")
    try:
        return kind(**values)
    except ValueError as error:
        raise ValueError(f"{where}: {error}" if where else str(error)) from None


def _nearest_key(key: str, prefix: str, siblings: Iterable[str]) -> str:
    elsewhere = [".".join(keys) for keys in setting_keys() if keys[-1] == key]
    return elsewhere[0] if elsewhere else prefix + difflib.get_close_matches(key.lower(), list(siblings), 1, 0)[0]


def _value(declared: Mapping[str, Any], value: object, key: str, folder: Path) -> object:
    if declared.get("many"):
        tables = value if isinstance(value, list) else [value]
        names = [f"{key}[{n}]." if len(tables) > 1 else f"{key}." for n in range(1, len(tables) + 1)]
        return tuple(_build(declared["table"], table, name, folder) for table, name in zip(tables, names, strict=True))
    if "table" in declared:
        return _build(declared["table"], value, f"{key}.", folder)
    if "parse" not in declared:
        return _aliases(value)
    try:
        return _anchored(declared["parse"](value), folder)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _aliases(table: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(table, dict):
        raise ValueError("aliases must be a table, written [aliases]")
    aliases: dict[str, tuple[str, ...]] = {}
    for written, targets in table.items():
        try:
            if (name := as_alias_name(written)) in aliases:
                raise ValueError(f"{name} is there twice; names are compared without case")
            aliases[name] = as_alias_targets(targets)
        except ValueError as error:
            raise ValueError(f"aliases.{written}: {error}") from None
    return aliases


def _anchored(value: object, folder: Path) -> object:
    """Relative paths start at the config's folder, so that every command finds the same files."""
    if isinstance(value, Endpoint) and value.kind == "unix":
        return value._replace(host=str(folder / value.host))
    if type(value) is tuple:
        return tuple(_anchored(item, folder) for item in value)
    return folder / value if isinstance(value, Path) else value


# ======================================================================================================================
# MESSAGES: make what was submitted legal in SMTP. What needs no repair keeps its bytes.
# ======================================================================================================================

# Taking a message apart, and repairing it

MAX_LINE = 998  # RFC 5322 2.1.1
MAX_HEAD = 256_000
MAX_NESTING = 50
MAX_PARTS, MAX_REPAIRED_PARTS = 100_000, 10_000  # In a message that needs repair.
MAX_REPAIRED_HEADS = 2_000_000  # Bytes, in all the parts together.
USUAL_CHARSET = "windows-1252"  # For header bytes that are not UTF-8, in a mail that names no other charset.

_FIELD_PATTERN = rb"([!-9;-~]++)[ \t]*+:.*+\n(?:[ \t].*+\n)*+"
_FIELD = re.compile(b"(%s)" % _FIELD_PATTERN)
_HEAD = re.compile(b"(?:%s)*+" % _FIELD_PATTERN.replace(b"([", b"(?:[", 1))
_is_address_field = re.compile(rb"(resent-)?(from|sender|to|cc|reply-to)|disposition-notification-to").fullmatch
_PARAMETER = re.compile(r';\s*+([\w-]++)\s*+=\s*+("(?:\\.|[^"\\])*+"|[^;]*+)')
_BOUNDARY = re.compile(r'(?i);\s*+boundary(?:\*\d++)?\s*+=\s*+("(?:\\.|[^"\\])*+"|[^;]*+)')
_CHARSET = re.compile(
    rb"""(?im)(?:^content-type:|<meta )(?:.|\n[ \t]){0,300}?charset[ \t]*+=[ \t]*+["']?([\w-]{1,30})"""
)
# Senders name these, and write the larger set.
_SUPERSETS = {"gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949", "shift_jis": "cp932", "iso8859-1": "cp1252"}

type Field = tuple[bytes, bytes]  # The name in lower case, and the whole field as written.


# A pattern that starts with one literal byte outruns `bytes.find` and `count`.
_has_bare_cr = re.compile(rb"\r(?!\n)").search
_DOT_LINE = re.compile(rb"\n\.")
_EMPTY_LINE = re.compile(rb"\n(\r?\n)")
_BINARY = re.compile(rb"(?im)^content-transfer-encoding:[ \t]*+(binary)[ \t\r]*+$")
_has_binary_type = re.compile(rb"(?im)^content-type:\s*+(?!text/|multipart/|message/)").search


def _has_only_crlf(data: bytes) -> bool:
    """Replacing within blocks that fit the processor's cache takes half the time of a search."""
    end = 0
    while (start := end) < len(data):
        end += 2**15 + data.startswith(b"\n", end + 2**15)
        if (block := data[start:end]) != block.replace(b"\r", b"").replace(b"\n", CRLF):
            return False
    return True


def _with_binary_encoded(data: bytes) -> Iterator[Bytes]:
    """In a part that is `binary` and not text, CR and LF are not line ends. As base64, they are out of harm's way."""
    done = searched = 0
    while label := _BINARY.search(data, searched):
        opening = data.rfind(b"\n--", max(searched - 1, 0), label.start()) + 1
        if not (gap := _EMPTY_LINE.search(data, label.start())):
            break
        head, is_top, searched = data[opening : gap.end()], not (opening or searched), gap.end()
        if len(_EMPTY_LINE.findall(head)) == 1 and (opening or is_top) and _has_binary_type(head):
            closing = data.find(gap[1] + head.partition(b"\n")[0].rstrip(), gap.end() - len(gap[1])) if opening else -1
            yield from (data[done : label.start(1)], b"base64", data[label.end(1) : gap.end()])
            done = searched = max(closing, gap.end()) if closing >= 0 else len(data)
            yield base64.encodebytes(data[gap.end() : done]).rstrip()
    yield memoryview(data)[done:]


def with_crlf(data: bytes) -> bytes:
    """End every line, the last included, with one CRLF."""
    if not _has_only_crlf(data):
        if b"inary" in data or b"INARY" in data:
            data = b"".join(_with_binary_encoded(data))
        if _has_bare_cr(data):
            data = data.replace(b"\r\r\n", b"\n").replace(CRLF, b"\n").replace(b"\r", b"\n")
        data = data.replace(b"\r", b"").replace(b"\n", CRLF)
    return data if data.endswith(CRLF) or not data else data + CRLF


def first_dot_line(data: bytes) -> int:
    """The offset of the first dot that follows a line feed, or 0. Base64 has no dots, and is passed over quickly."""
    found = _DOT_LINE.search(data, 0, data.rfind(b".") + 1)
    return found.start() + 1 if found else 0


def split_head(data: bytes, start: int = 0, end: int = sys.maxsize) -> tuple[list[Field], int]:
    """The header fields, and the offset of the first line that is not one."""
    end = data.find(b"\n", start + MAX_HEAD, end) + 1 or end  # Far enough to know that it is too large.
    stop = cast("re.Match[bytes]", _HEAD.match(data, start, end)).end()
    if stop - start > MAX_HEAD:
        raise BadMail(f"the header is larger than {MAX_HEAD} bytes", Rejection.SIZE, "552 5.3.4")
    return fields_of(data[start:stop]), stop


def fields_of(head: bytes) -> list[Field]:
    return [(name.lower(), whole) for whole, name in _FIELD.findall(head)]


def join_head(fields: Iterable[Field]) -> bytes:
    return b"".join([whole for _, whole in fields])


def is_utf8(data: Bytes) -> bool:
    try:
        pieces = (bytes(data[at : at + PIECE]) for at in range(0, len(data), PIECE))
        deque(codecs.iterdecode(pieces, "utf-8"), maxlen=0)
    except UnicodeDecodeError:
        return False
    return True


def named_charset(data: bytes) -> str:
    """The first charset that the start of a message names, of those that a raw 8-bit header could be written in."""
    for name in _CHARSET.findall(data, 0, PIECE)[:10]:
        with contextlib.suppress(LookupError, ValueError):
            codec = codecs.lookup(re.sub(r"^x-|-i$", "", name.decode().lower()).replace("windows-874", "cp874")).name
            if not re.search("utf|ascii|escape|idna|2022", codec) and b"To: <a@b>".decode(codec) == "To: <a@b>":
                return _SUPERSETS.get(codec, codec)
    return USUAL_CHARSET


def decoded(data: bytes | None, charset: str = USUAL_CHARSET) -> str:
    """`charset` is for bytes that are not UTF-8."""
    try:
        return data.decode() if data else ""
    except UnicodeDecodeError as error:
        return error.object.decode(charset, "replace")


def value_of(whole: bytes, charset: str = USUAL_CHARSET) -> str:
    return decoded(whole.partition(b":")[2].replace(CRLF, b"").strip(), charset)


def first_value(fields: Iterable[Field], name: bytes, charset: str = USUAL_CHARSET) -> str:
    return next((value_of(whole, charset) for found, whole in fields if found == name), "")


def readable(value: str) -> str:
    """A field's value with its encoded words decoded, for people to read."""
    if "=?" in value:
        with contextlib.suppress(ValueError, LookupError, email.errors.MessageError):
            return str(email.header.make_header(email.header.decode_header(value)))
    return value


def make_field(name: str, value: str) -> Field:
    """Fold at spaces. A word that no line can hold is cut, which only a structured field's reader can undo."""
    lines, text = [f"{name}:".encode()], b" " + value.strip(" \t").encode()
    for word in re.findall(rb"[ \t]++[^ \t]*+", text) if len(name) + len(text) > 75 else [text]:
        if len(lines[-1]) + len(word) > 76 and not lines[-1].endswith(b":"):
            lines.append(b"")
        lines[-1] += word
    return name.lower().encode(), b"".join(cut_long_lines(CRLF.join(lines) + CRLF))


def set_field(fields: list[Field], name: str, value: str) -> list[Field]:
    new = make_field(name, value)
    kept = [new if field[0] == new[0] else field for field in fields]
    return kept if new in kept else [*kept, new]


def encoded_words(text: str) -> str:
    """RFC 2047, never splitting a character. `email.header.Header` takes seconds over a long value."""
    runs = re.findall(rb".{1,39}(?![\x80-\xbf])", text.encode(), re.DOTALL)
    return " ".join(f"=?utf-8?b?{base64.b64encode(run).decode()}?=" for run in runs)


def _is_plain(text: str) -> bool:
    return text.isascii() and len(text) < 900 and text.replace("\t", " ").isprintable()


def format_address(item: NamedAddress, *, ascii_only: bool = False) -> str:
    name, address = item
    with contextlib.suppress(BadMail):
        address = parse_address(address)
    if ascii_only and not address.isascii():  # An empty group keeps it legible (RFC 6857 3.1.8).
        return f"{encoded_words(f'{name} {address}'.strip())} :;"
    if not name:
        return address
    if not _is_plain(name):
        name = encoded_words(name)
    elif re.search(r'[][\\()<>@,:;".]', name):
        name = f'"{email.utils.quote(name)}"'
    return f"{name} <{address}>"


def edit_address_list(value: str, edit: Callable[[NamedAddress], str | None]) -> str:
    """Replace the mailboxes for which `edit` returns text, and leave the rest of an address list alone."""
    spans = []
    for item, span in split_address_list(value):
        new = edit(item) if item else None
        spans.append(f" {new}" if new else span)
    return "".join(spans).strip()


def edit_fields(fields: Iterable[Field], names: Sequence[bytes], edit: Callable[[str], str]) -> list[Field]:
    """Change the values of the fields with these names. A field whose value stays the same keeps its bytes."""
    edited = []
    for name, whole in fields:
        is_changed = name in names and (value := edit(value_of(whole))) != value_of(whole)
        edited.append(make_field(whole[: len(name)].decode(), value) if is_changed else (name, whole))
    return edited


def _encode_text(value: str) -> str:
    """Encode the words of unstructured text that need it. Space between encoded words is lost, so it goes inside."""
    words = re.findall(r"[^ ]++ *+", value.strip(" "))
    runs = [(plain, "".join(run)) for plain, run in itertools.groupby(words, _is_plain)]
    texts: list[str] = []
    for (plain, text), (_, following) in itertools.pairwise([*runs, (True, "")]):
        if not plain:
            before = texts[-1] if texts else ""
            lead = before[len(before.rstrip()) :] if before.rstrip().endswith("?=") else ""
            text = encoded_words(lead + (text if following.startswith("=?") else text.removesuffix(" "))) + " "
        texts.append(text)
    return "".join(texts).rstrip(" ")


def _encode_parameter(match: re.Match[str]) -> str:
    """RFC 2231, in sections short enough for a line."""
    name, text = match[1], email.utils.unquote(match[2].strip())
    if _is_plain(text):
        return f"; {name}={match[2]}"
    sections = [urllib.parse.quote(text[at : at + 60], safe="") for at in range(0, len(text), 60)]
    if len(sections) == 1:
        return f"; {name}*=utf-8''{sections[0]}"
    sections[0] = "utf-8''" + sections[0]
    return "".join(f"; {name}*{n}*={section}" for n, section in enumerate(sections))


def repair_field(field: Field, charset: str, *, keep_utf8: bool = False, ascii_only: bool = False) -> Field:
    """Fold and encode a field as far as it needs. Only `ascii_only` gives up a non-ASCII address."""
    name, whole = field
    if is_fit(whole, 0, len(whole), seven_bit=not (keep_utf8 and is_utf8(whole))):
        return field
    value = value_of(whole, charset)
    if _is_address_field(name):
        value = edit_address_list(value.replace("\0", ""), functools.partial(format_address, ascii_only=ascii_only))
    elif name in (b"content-type", b"content-disposition"):
        value = _PARAMETER.sub(_encode_parameter, value)
    elif name in (b"references", b"in-reply-to"):
        value = _encode_text(value.replace("><", "> <"))
    elif not name.endswith(b"-signature"):  # DKIM and ARC ignore space within a signature.
        value = _encode_text(value)
    if "\0" in value or not (value.isascii() or (_is_address_field(name) and not ascii_only)):
        value = _encode_text(value)
    if len(name) > 900:
        raise BadMail("a header field's name is longer than 900 bytes")
    return make_field(whole[: len(name)].decode(), value)


def find_long_line(data: bytes, start: int, end: int, longest: int = MAX_LINE) -> int:
    """The offset of the first line that is too long, or -1."""
    while end - start > longest + 2:
        if not (following := data.rfind(b"\n", start, start + longest + 2) + 1):
            return start
        start = following
    return -1


def cut_long_lines(lines: bytes) -> Iterator[bytes]:
    """Continue each overlong line on a new one that begins with a space. The cuts fall between characters."""
    done, longest = 0, MAX_LINE
    while (start := find_long_line(lines, done, len(lines), longest)) >= 0:
        cut = next((at for at in range(start + 900, start + 904) if lines[at] & 0xC0 != 0x80), start + 900)
        yield lines[done:cut] + b"\r\n "
        done, longest = cut, MAX_LINE - 1
    yield lines[done:]


def is_ascii(data: bytes, start: int, end: int) -> bool:
    return all(data[at : min(at + PIECE, end)].isascii() for at in range(start, end, PIECE))


def is_fit(data: bytes, start: int, end: int, *, seven_bit: bool) -> bool:
    """Whether SMTP can carry these lines as they are."""
    if data.find(b"\0", start, end) >= 0 or find_long_line(data, start, end) >= 0:
        return False
    return not seven_bit or is_ascii(data, start, end)


def label_charset(fields: list[Field], body: Bytes) -> list[Field]:
    """Label 8-bit text that has no charset, if it is UTF-8. Any other label would be a guess that binds the reader."""
    content_type = first_value(fields, b"content-type") or "text/plain"
    if not content_type.lower().startswith("text/") or "charset" in content_type.lower() or not is_utf8(body):
        return fields
    fields = set_field(fields, "Content-Type", f"{content_type.rstrip('; ')}; charset=utf-8")
    if not first_value(fields, b"content-transfer-encoding"):
        fields = set_field(fields, "Content-Transfer-Encoding", "8bit")
    return with_mime_version(fields)


def content_of(fields: list[Field], default_type: str = "text/plain") -> tuple[str, bytes, str]:
    """A part's type, the delimiter of its own parts, and its encoding. `email` takes quadratic time over parameters."""
    value = first_value(fields, b"content-type", "latin-1")
    kind = value.partition(";")[0].strip().lower() or default_type
    sections = _BOUNDARY.findall(value) if kind.startswith("multipart/") else []
    boundary = "".join(email.utils.unquote(each.strip()) for each in dict.fromkeys(sections)).rstrip()
    delimiter = b"\n--" + boundary.encode("latin-1", "replace") if boundary else b""
    return kind, delimiter, first_value(fields, b"content-transfer-encoding").lower()


def delimiter_lines(data: bytes, delimiter: bytes, start: int, end: int) -> Iterator[tuple[int, int, bool]]:
    """Where each line between MIME parts starts and ends, and whether it is the last."""
    at, is_last = start - 1, False
    while not is_last and (found := data.find(delimiter, max(at, 0), end)) >= 0:
        if (at := data.find(b"\n", found + 1, end)) < 0:
            return
        if (rest := data[found + len(delimiter) : at].rstrip(b" \t\r")) in (b"", b"--"):
            is_last = bool(rest)
            yield found + 1, at + 1, is_last


def with_mime_version(fields: list[Field]) -> list[Field]:
    return fields if first_value(fields, b"mime-version") else set_field(fields, "MIME-Version", "1.0")


_WITHOUT_NUL = b"?" + bytes(range(1, 256))
_WITHOUT_8BIT = _WITHOUT_NUL[:128] + b"?" * 128
_NOT_BASE64 = re.sub(rb"[A-Za-z0-9+/=]", b"", bytes(range(256)))  # Readers ignore these (RFC 2045 6.8).


class Recoder:
    """Walks the MIME parts by their offsets in the one message.

    `email`'s parser needs many times a message's size in memory, and its generator rewrites parts that were fine.
    """

    def __init__(self, data: bytes, *, seven_bit: bool) -> None:
        self.data, self.view, self.seven_bit = data, memoryview(data), seven_bit
        self._charset, self._repaired_parts, self._repaired_heads = named_charset(data), 0, 0
        self._part_numbers = itertools.count(1)

    def message(self, fields: list[Field], start: int) -> tuple[list[Field], Iterable[Bytes]]:
        """The fields, and the pieces of the body, of a message whose unfit body begins at `start`."""
        return self._body(fields, start, len(self.data), depth=0, framed=False)

    def _entity(self, start: int, end: int, depth: int, framed: bool, default_type: str) -> Iterator[Bytes]:
        if next(self._part_numbers) > MAX_PARTS:
            raise BadMail(f"the message needs repair, and has more than {MAX_PARTS} MIME parts")
        if is_fit(self.data, start, end, seven_bit=self.seven_bit):
            yield self.view[start:end]
            return
        if depth > MAX_NESTING:
            raise BadMail(f"the message needs repair, and its MIME parts are nested more than {MAX_NESTING} deep")
        fields, start = split_head(self.data, start, end)
        self._repaired_parts += 1
        self._repaired_heads += sum(len(whole) for _, whole in fields)
        if self._repaired_parts > MAX_REPAIRED_PARTS:
            raise BadMail(f"more than {MAX_REPAIRED_PARTS} of the message's MIME parts need repair")
        if self._repaired_heads > MAX_REPAIRED_HEADS:
            raise BadMail(f"the MIME parts that need repair have more than {MAX_REPAIRED_HEADS} bytes of headers")
        fields = [repair_field(field, self._charset, ascii_only=self.seven_bit) for field in fields]
        pieces: Iterable[Bytes] = [self.view[start:end]]
        if not is_fit(self.data, start, end, seven_bit=self.seven_bit):
            fields, pieces = self._body(fields, start, end, depth, framed, default_type)
        yield join_head(fields)
        yield from pieces

    def _body(
        self, fields: list[Field], start: int, end: int, depth: int, framed: bool, default_type: str = "text/plain"
    ) -> tuple[list[Field], Iterable[Bytes]]:
        """`framed` says that the last CRLF belongs to the boundary that follows (RFC 2046 5.1.1)."""
        if self.data.startswith(CRLF, start):
            start += 2
        kind, delimiter, encoding = content_of(fields, default_type)
        if delimiter and self.data.find(delimiter, max(start - 1, 0), end) >= 0:
            inner_type = "message/rfc822" if kind == "multipart/digest" else "text/plain"
            pieces, new_encoding = self._parts(start, end, depth + 1, delimiter, inner_type), "7bit"
        elif kind == "message/rfc822" and encoding not in ("base64", "quoted-printable"):
            pieces, new_encoding = self._entity(start, end, depth + 1, framed, "text/plain"), "7bit"
        else:
            content = self.view[start : end - len(CRLF) if framed else end]
            if not is_ascii(self.data, start, end):
                fields = label_charset(fields, content)
            pieces, new_encoding = _as_base64(content, encoding), "base64"
        if new_encoding == "base64" or (self.seven_bit and encoding):
            fields = with_mime_version(set_field(fields, "Content-Transfer-Encoding", new_encoding))
        return fields, itertools.chain([CRLF], pieces)

    def _parts(self, start: int, end: int, depth: int, delimiter: bytes, default_type: str) -> Iterator[Bytes]:
        def between(start: int, end: int, *, framed: bool) -> Iterator[Bytes]:
            if in_part:
                return self._entity(start, end, depth, framed, default_type)
            return self._made_fit(self.data[start:end])

        in_part = False
        for stop, after, is_last in delimiter_lines(self.data, delimiter, start, end):
            yield from between(start, stop, framed=True)
            yield from self._made_fit(self.data[stop:after].rstrip() + CRLF)
            start, in_part = after, not is_last
        yield from between(start, end, framed=False)

    def _made_fit(self, lines: bytes) -> Iterator[Bytes]:
        """For the lines around MIME parts, which readers do not show and which no encoding can cover."""
        return cut_long_lines(lines.translate(_WITHOUT_8BIT if self.seven_bit else _WITHOUT_NUL))


def _as_base64(content: Bytes, encoding: str) -> Iterator[Bytes]:
    if encoding == "base64":  # It only gets new line breaks, as readers differ on what may follow its padding.
        text, block = bytes(content).translate(None, _NOT_BASE64), 76 * 1024
        for at in range(0, len(text), block):
            yield CRLF.join(re.findall(rb".{1,76}", text[at : at + block])) + CRLF
        return
    content, block = binascii.a2b_qp(content) if encoding == "quoted-printable" else content, 57 * 1024  # Whole lines.
    for at in range(0, len(content), block):
        yield base64.encodebytes(content[at : at + block]).replace(b"\n", CRLF)


# Preparing: what is done to mail once, at acceptance, by whichever way it came.

MAX_HOPS = 100  # RFC 5321 6.3
_MBOX_LINES = re.compile(rb"(?:>?From[ \t](?![ \t]*+:).*+\n){1,10}+")
_is_mail_field = re.compile(rb"(resent-)?(from|to|b?cc|date|message-id)|subject|received|content-type").fullmatch
_REMOVED_FIELDS = {b"bcc", b"resent-bcc", b"x-mailqueued-priority", b"x-mailqueued-send-after"}


@functools.lru_cache(maxsize=4)
def mail_time(second: int, utc_offset: int | None = None) -> str:
    zone = None if utc_offset is None else timezone(timedelta(seconds=utc_offset))
    return email.utils.format_datetime(datetime.fromtimestamp(second, UTC).astimezone(zone))


def too_large(max_size: int) -> BadMail:
    return BadMail(f"the message is larger than queue.max_size ({max_size} bytes)", Rejection.SIZE, "552 5.3.4")


def check_recipient_count(recipients: Sequence[str], ingress: IngressSettings) -> None:
    if len(recipients) > ingress.max_recipients:
        raise BadMail(f"the mail has more than ingress.max_recipients ({ingress.max_recipients}) recipients")


def read_message(raw: bytes) -> tuple[bytes, list[Field], int]:
    """The message with CRLF line ends, its fields, and the offset of its body's empty line."""
    data = with_crlf(raw.removeprefix(b"\xef\xbb\xbf"))
    # Plain text can begin with "From " too, so it counts as an mbox line only above a header.
    if (mbox := _MBOX_LINES.match(data)) and any(map(_is_mail_field, dict(split_head(data, mbox.end())[0]))):
        data = b"".join([*(b"X-Mailbox-Line: " + line for line in mbox[0].splitlines(True)), data[mbox.end() :]])
    fields, start = split_head(data)
    if start < len(data) and not data.startswith(CRLF, start):
        data = b"".join([data[:start], CRLF, memoryview(data)[start:]])
    return data, fields, start


def signed_names(fields: Iterable[Field]) -> set[bytes]:
    """The names of the fields that a message's DKIM signatures cover, present or not."""
    signatures = (b"".join(whole.lower().split()) for name, whole in fields if name == b"dkim-signature")
    return {*names.split(b":") for each in signatures for names in re.findall(rb"[:;]h=([^;]*)", each)}


def breaks_signature(before: list[Field], after: list[Field], body_changed: bool) -> bool:
    names = signed_names(before)
    differs = [each for each in before if each[0] in names] != [each for each in after if each[0] in names]
    return bool(names) and (body_changed or differs)


def missing_fields(fields: list[Field], author: NamedAddress, date: str, message_id: str) -> list[Field]:
    """The From, Date and Message-ID that a message lacks (RFC 6409 8), unless their absence is signed."""
    names = {name for name, _ in fields} | signed_names(fields)
    added = []
    if b"from" not in names:
        address = "MAILER-DAEMON" if author.address in ("", NULL_SENDER) else author.address
        added.append(make_field("From", format_address(NamedAddress(author.name, address))))
    if b"date" not in names:
        added.append((b"date", f"Date: {date}\r\n".encode()))
    if b"message-id" not in names:
        added.append((b"message-id", f"Message-ID: <{message_id}>\r\n".encode()))
    return added


def _priority(first: Mapping[bytes, bytes]) -> str | None:
    if whole := first.get(b"x-mailqueued-priority"):
        if (priority := value_of(whole).lower()) not in PRIORITIES:
            raise BadMail(f"X-Mailqueued-Priority {priority[:50]!r} is not high, normal or low")
        return priority
    is_bulk = b"precedence" in first and value_of(first[b"precedence"]).lower() in ("bulk", "list", "junk")
    return "low" if is_bulk or b"list-unsubscribe" in first else None


def _send_after(first: Mapping[bytes, bytes], now: float) -> float | None:
    if not (whole := first.get(b"x-mailqueued-send-after")):
        return None
    text = value_of(whole)[:100]
    for parse in (datetime.fromisoformat, email.utils.parsedate_to_datetime):
        with contextlib.suppress(ValueError, OverflowError, IndexError):
            if (moment := parse(text.upper().replace("-0000", "+0000"))).tzinfo:  # RFC 5322 3.3: -0000 is UTC too.
                if moment.timestamp() > now + 366 * DAY:
                    raise BadMail(f"X-Mailqueued-Send-After {text!r} is more than a year ahead")
                return max(moment.timestamp(), now)
    raise BadMail(f"X-Mailqueued-Send-After {text!r} is not a time with a zone, such as 2030-01-31T09:00:00+01:00")


def _repaired(data: bytes, fields: list[Field], start: int, smtputf8: bool) -> tuple[list[Field], Bytes | None]:
    """The fields as SMTP can carry them, and the body if that has had to change."""
    is_signed, charset = bool(signed_names(fields)), named_charset(data)
    fields = [repair_field(field, charset, keep_utf8=smtputf8 or is_signed) for field in fields]
    if not is_signed and not is_ascii(data, start, len(data)):
        fields = label_charset(fields, memoryview(data)[start:])
    if is_fit(data, start, len(data), seven_bit=False):
        return fields, None
    fields, pieces = Recoder(data, seven_bit=False).message(fields, start)
    return fields, functools.reduce(operator.iadd, pieces, bytearray()).take_bytes()  # `join` holds them twice.


def prepare(
    raw: bytes, sender: str, recipients: Sequence[str], *, trace: str, host: str, now: float, smtputf8: bool = False
) -> Mail:
    """The one way from submitted bytes to Mail. A well-formed message gains a Received field and nothing else.

    `trace` is that field up to its date. `smtputf8` says that the client declared its header to be UTF-8.
    """
    data, original, start = read_message(raw)
    fields, first = original, dict(reversed(original))
    if len(fields) >= MAX_HOPS and sum(name == b"received" for name, _ in fields) >= MAX_HOPS:
        raise BadMail(f"mail loop: {MAX_HOPS} or more Received fields", status="554 5.4.6")
    priority, send_after, digest = _priority(first), _send_after(first, now), None
    if b"message-id" in first and b"date" in first:
        checksum = hashlib.sha256(sender.encode() + b"\0")
        checksum.update(raw)
        digest = checksum.digest()[:16]
    if not _REMOVED_FIELDS.isdisjoint(first):
        fields = [field for field in fields if field[0] not in _REMOVED_FIELDS]
    if not digest or b"from" not in first:
        new_id = f"{int(now)}.{os.urandom(10).hex()}@{host}"
        added = missing_fields(fields, NamedAddress("", sender), mail_time(int(send_after or now)), new_id)
        fields = fields + added
        first.update(added)
    recoded, eight_bit, charset = None, False, USUAL_CHARSET
    if not (data.isascii() and is_fit(data, 0, len(data), seven_bit=False)):
        fields, recoded = _repaired(data, fields, start, smtputf8)
        eight_bit, charset = not is_ascii(data, start, len(data)), named_charset(data)
    head = f"Received: {trace};\r\n\t{mail_time(int(now))}\r\n".encode() + join_head(fields)
    body = recoded or memoryview(data)[start:]
    subject = readable(value_of(first.get(b"subject", b""), charset)[:MAX_LINE]).encode(errors="replace").decode()
    message_id = value_of(first.get(b"message-id", b""))[:MAX_LINE]
    broke = b"dkim-signature" in first and breaks_signature(original, fields, bool(recoded))
    to = unique(recipients)
    return Mail(sender, to, head, body, subject, message_id, eight_bit, now, digest, priority, send_after, broke)


def compose(author: str, to: str, subject: str, text: bytes, content_type: str) -> Submitted:
    """The message, sender and recipients that the columns of an SQL row stand for."""
    author, to = author.strip(), to.strip()
    for column, value in (("from_address", author), ("to_address", to)):
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value):
            raise BadMail(f"{column} holds a line break or another control character")
    recipients = parse_recipients([to])
    if not recipients:
        raise BadMail("to_address is empty")
    kind = content_type.partition(";")[0].strip().lower() or "text/plain"
    if kind == "message/rfc822":
        return text, parse_author(author or first_value(read_message(text)[1], b"from")).address, recipients
    if kind not in ("text/plain", "text/html"):
        raise BadMail(f"content_type {content_type[:100]!r} is not text/plain, text/html or message/rfc822")
    name, sender = parse_author(author)
    subject = re.sub(r"[\r\n]+", " ", subject).strip()
    fields = [make_field("From", format_address(NamedAddress(name, sender)))] if sender not in ("", NULL_SENDER) else []
    fields += [
        make_field("To", ", ".join(map(format_address, parse_address_list(to)))),
        make_field("Subject", subject if _is_plain(subject) and "=?" not in subject else encoded_words(subject)),
    ]
    given = _CHARSET.match(f"content-type: {content_type}".encode())
    label = "; charset=utf-8" if is_utf8(text) else f"; charset={given[1].decode()}" if given else ""
    encoding = "7bit" if text.isascii() else "8bit"
    mime = f"MIME-Version: 1.0\r\nContent-Type: {kind}{label}\r\nContent-Transfer-Encoding: {encoding}\r\n\r\n"
    return join_head(fields) + mime.encode() + text, sender, recipients


class Columns(NamedTuple):
    """What a program has put in a row."""

    from_address: str
    to_address: str
    subject: str
    content_type: str
    message: bytes

    def composed(self) -> Submitted:
        if any(len(column) > MAX_HEAD for column in self[:4]):
            raise BadMail(f"the addresses or the subject are longer than {MAX_HEAD} bytes")
        return compose(self.from_address, self.to_address, self.subject, self.message, self.content_type)


def parse_author(text: str) -> NamedAddress:
    """The one sender that a From field, a from_address or `sendmail -f` names."""
    found = parse_address_list(text) or [NamedAddress("", "")]
    index = next((index for index, item in enumerate(found) if "@" in item.address), 0)
    name, address = found[index]
    name = ", ".join([*(item.address for item in found[:index]), name])  # As in: Doe, Jo <jo@example.com>
    return NamedAddress(name, parse_address(address) if address else NULL_SENDER if "<" in text else "")


@functools.lru_cache(maxsize=4)  # A mail to many recipients takes many transactions.
def ascii_head(head: bytes) -> bytes:
    """For a relay without SMTPUTF8 (RFC 6531 3.2)."""
    return join_head(repair_field(field, USUAL_CHARSET, ascii_only=True) for field in fields_of(head))


def seven_bit_message(head: bytes, body: bytes) -> tuple[bytes, Iterable[Bytes]]:
    """The head, and the pieces of the body, for a relay without 8BITMIME (RFC 6152 3)."""
    if is_fit(body, 0, len(body), seven_bit=True):  # Its repair at acceptance has encoded the 8-bit parts.
        return head, [body]
    fields, pieces = Recoder(body, seven_bit=True).message(fields_of(head), 0)
    return join_head(fields), pieces


# ======================================================================================================================
# ROUTING: whose relays a mail uses, which mailboxes it goes to, and the header to match, by the settings in force.
# ======================================================================================================================

MAX_ALIAS_DEPTH = 50
IS_LOCAL = "is a local name"
MAX_NAMED_ORIGINALS = 500  # In X-Original-To. Providers refuse a huge header.


def file_stamp(*files: Path | None) -> object:
    """Differs once any of the files has been changed, replaced or removed."""
    with contextlib.suppress(OSError):
        return tuple((each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, filter(None, files)))
    return None


def read_aliases(file: Path) -> tuple[dict[str, tuple[str, ...]], dict[str, int], list[str]]:
    """The aliases in an aliases(5) file, the line of each, and the mistakes. A missing file is empty."""
    entries: dict[int, str] = {}
    with contextlib.suppress(FileNotFoundError):
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").split("\n"), 1):
            line = re.sub(r"(^|\s)#.*", "", line)
            if entries and line[:1].isspace() and not re.match(r"\s+[^\s:,\"|/]+\s*:", line):
                entries[next(reversed(entries))] += f",{line}"
            elif line.strip():
                entries[number] = line
    aliases: dict[str, tuple[str, ...]] = {}
    lines: dict[str, int] = {}
    mistakes = []
    for number, entry in entries.items():
        written, colon, targets = entry.replace("\t", " ").partition(":")
        try:
            if not colon:
                raise ValueError("has no colon after the name")
            if (name := as_alias_name(written.strip().strip('"'))) in aliases:
                raise ValueError(f"is on line {lines[name]} already")
            # If its targets cannot be read, the name's mail must fail, and not fall to "*".
            aliases[name], lines[name] = (f":{targets}".strip(),), number
            aliases[name] = as_alias_targets(targets)
        except ValueError as error:
            mistakes.append(f"{file} line {number}: {written.strip()[:100]!r} {error}")
    return aliases, lines, mistakes


class Router:
    def __init__(self, settings: Settings, previous: Router | None = None) -> None:
        self.settings, self._queue = settings, settings.queue
        self.route = functools.lru_cache(256)(self._route)
        self._stamp: object = ()
        self._unreadable = ""
        is_same_file = previous and previous._queue.aliases_file == self._queue.aliases_file
        self.take_file_aliases(previous._file_aliases if previous and is_same_file else {})

    def take_file_aliases(self, found: dict[str, tuple[str, ...]]) -> None:
        self._file_aliases: dict[str, tuple[str, ...]] = found
        self.aliases = found | dict(self.settings.aliases)
        # These answers depend on the aliases. A mail to many recipients asks for its head again and again.
        self.mailboxes = functools.lru_cache(256)(self._mailboxes)
        self.is_plain = functools.lru_cache(2048)(self._is_plain)
        self._rewritten = functools.lru_cache(4)(self._rewrite)

    def refresh(self) -> None:
        """Read aliases_file if it has changed. While it cannot be read, its last aliases stand."""
        if (file := self._queue.aliases_file) and (stamp := file_stamp(file)) != self._stamp:
            try:
                found, _, mistakes = read_aliases(file)
                self._stamp, self._unreadable = stamp, ""
                self.take_file_aliases(found)
            except OSError as error:
                mistakes = [] if describe(error) == self._unreadable else [f"cannot read {file}: {describe(error)}"]
                self._unreadable = describe(error)
            for mistake in mistakes[:10]:
                log("error", doing="reading queue.aliases_file", error=mistake)

    # Senders

    def public_sender(self, sender: str) -> str:
        if sender != NULL_SENDER and self._queue.default_from and local_name(sender) is not None:
            return self._queue.default_from
        return sender

    def _route(self, sender: str) -> str | None:
        """The most specific route that names the sender, or None if no relay serves it."""
        address = self.public_sender(sender).lower()
        return next((each for each in (address, domain_of(address), ANY_SENDER) if each in self.settings.routes), None)

    def required_route(self, sender: str) -> str:
        if not (route := self.route(sender)):
            raise BadMail(f"no relay serves the sender {sender or '(none)'}; add it to a relay's `senders`, then retry")
        return route

    def envelope_sender(self, sender: str, rewrite_from: str | None) -> str:
        sender = rewrite_from or self.public_sender(sender)
        if sender != NULL_SENDER and "@" not in sender:
            problem = f"the sender {sender} has no domain" if sender else "the mail has no sender"
            raise BadMail(f"{problem}; set queue.default_from, then retry")
        return "" if sender == NULL_SENDER else parse_address(sender)

    # Recipients

    def _is_plain(self, recipient: str) -> bool:
        """Whether mail for this address simply goes there."""
        return local_name(recipient) is None and not (self.aliases and self._alias_name(recipient, wildcard=False))

    def is_stale(self, recipient: str, mailbox: str) -> bool:
        """Whether a row must be given its mailbox anew, as it names several recipients or its aliases have changed."""
        try:
            if (names := parse_recipients([recipient])) != [recipient]:
                return bool(names)
        except BadMail:
            return False
        found = self.mailboxes(recipient)
        return (mailbox or recipient) not in found or (not mailbox and len(found) > 1)

    def problem_with(self, recipient: str, mailbox: str) -> str:
        """Why the mail of a row that is not stale cannot go, if so."""
        try:
            if not parse_recipients([recipient]):
                return "to_address is empty"
        except BadMail as error:
            return str(error)
        return self.mailboxes(recipient).get(mailbox or recipient, "")

    def can_go(self, recipient: str, mailbox: str) -> bool:
        if not mailbox and self.is_plain(recipient):
            return True
        return not (self.is_stale(recipient, mailbox) or self.problem_with(recipient, mailbox))

    def _alias_name(self, address: str, *, wildcard: bool) -> str | None:
        name = local_name(address)
        names = (address.lower(), name, "@" in address and domain_of(address), name and wildcard and "*")
        return next((each for each in names if isinstance(each, str) and each in self.aliases), None)

    def _mailboxes(self, recipient: str) -> dict[str, str]:
        """Where a recipient's mail goes, once each, with the reason for any that cannot take it."""
        found = dict(self._expand(recipient, (), set()))
        return {mailbox: found[mailbox] for mailbox in unique(found)}

    def _expand(self, address: str, path: tuple[str, ...], done: set[str]) -> Iterator[tuple[str, str]]:
        if path and address != DISCARD and (address.startswith(("/", "|", ":")) or not _is_standard(address)):
            yield address, f"the alias {path[-1]} leads to {address!r}, and only addresses can take mail"
            return
        is_final = bool(path) and ("@" in address or address == DISCARD)  # Unless an alias names it outright.
        name = self._alias_name(address, wildcard=not is_final and "*" not in path)
        if name is None or (is_final and name in path and (name == path[-1] or name.startswith("@"))):
            is_known = is_final or local_name(address) is None or self._queue.redirect_to
            advice = f'give "{local_name(address)}" or "*" an address under [aliases], then retry'
            yield address, "" if is_known else f"{address} {IS_LOCAL}; {advice}"
        elif name in path or len(path) > MAX_ALIAS_DEPTH:
            # `root: root, ops@example.com` asks for a local copy as well, and there are no local mailboxes.
            if name != path[-1] or len(set(self.aliases[name])) == 1:
                yield address, f"the aliases form a loop: {' -> '.join([*path, name])}"
        elif name not in done:
            done.add(name)
            for target in self.aliases[name]:
                yield from self._expand(target, (*path, name), done)

    def inbox_for(self, mailbox: str) -> str | None:
        """Where the redirect sends this mailbox's mail, if it does."""
        inbox = self._queue.redirect_to
        if inbox and address_key(mailbox) != address_key(inbox) and is_among(mailbox, self._queue.redirect_except):
            return None
        return inbox

    # The header

    def rewrite_head(self, job: Job, rewrite_from: str | None) -> bytes:
        """Apply default_from, rewrite_from, the aliases and the redirect to the fields that they concern."""
        if not (rewrite_from or self._queue.default_from or self.aliases or job.inbox):
            return job.head
        head = self._rewritten(job.head, rewrite_from, frozenset(local_name(row.name) for row in job.rows.values()))
        if not job.inbox:
            return head
        fields, real = fields_of(head), [row.mailbox for row in job.rows.values()]
        more = f" (and {len(real) - MAX_NAMED_ORIGINALS} more)" if len(real) > MAX_NAMED_ORIGINALS else ""
        fields.insert(1, make_field("X-Original-To", ", ".join(real[:MAX_NAMED_ORIGINALS]) + more))
        return join_head(fields)

    def _rewrite(self, head: bytes, rewrite_from: str | None, local_names: frozenset[str | None]) -> bytes:
        fields = fields_of(head)
        _, reply_to = self._with_new_author(first_value(fields, b"from"), rewrite_from)
        fields = edit_fields(fields, (b"from", b"sender"), lambda value: self._with_new_author(value, rewrite_from)[0])
        if self.aliases:
            aliased = functools.partial(self._aliased, local_names)
            fields = edit_fields(fields, (b"to", b"cc"), lambda value: edit_address_list(value, aliased))
        if reply_to and not first_value(fields, b"reply-to"):
            fields = set_field(fields, "Reply-To", reply_to)
        return join_head(fields)

    def _aliased(self, recipients: frozenset[str | None], item: NamedAddress) -> str | None:
        # "*" is not for every stray word in To, such as the Doe of: Doe, Jo <jo@example.com>
        if not self._alias_name(item.address, wildcard=local_name(item.address) in recipients):
            return None
        found = [each for each, problem in self.mailboxes(item.address).items() if "@" in each and not problem]
        if item.address in found:
            return None
        name = item.name if len(found) == 1 else ""
        return ", ".join(format_address(NamedAddress(name, each)) for each in found)

    def _with_new_author(self, value: str, rewrite_from: str | None) -> tuple[str, str]:
        """A From or Sender value as it should leave, and where replies should go if it has lost an outside address."""
        found = parse_address_list(value)
        with contextlib.suppress(BadMail):
            found = [parse_author(value)] if sum("@" in item.address for item in found) == 1 else found
        name, address = found[0] if found else ("", "")
        new = rewrite_from or self.public_sender(address)
        if new.lower() == address.lower():
            return value, ""
        reachable = [format_address(item) for item in found if local_name(item.address) is None]
        return format_address(NamedAddress(name, new)), ", ".join(reachable)


def is_among(address: str, patterns: Sequence[str]) -> bool:
    return address.lower() in patterns or domain_of(address) in patterns


# ======================================================================================================================
# POLICY: what a reply means, and how an attempt or the passing of time changes a row. No I/O, and no clock.
# ======================================================================================================================

DEFAULT_RETRY_DELAY, DEFAULT_KEEP_FAILED = 5 * HOUR, 7 * DAY
EXTRA_OFFER_DELAYS = (60, 300, 900, HOUR)  # Between the default tries.
GIVE_UP_AFTER = 5 * DAY  # For mail whose refusals spend no try (RFC 5321 4.5.4.1).
RECENT_FAILURE = 60  # Seconds in which a run can still undo a failure. Later, someone may have acted on it.
NEVER = 1e18
NO_LANE = ""  # The lane of a row that waits on a back-off of its own. No relay picks it.
UNKNOWN_DUE = 0  # A `due` that has passed, so that `after_wait` works out the true one. The triggers set it too.
SETUP_STEPS = (Step.DNS, Step.CONNECT, Step.GREETING, Step.EHLO, Step.TLS, Step.TOKEN, Step.LOGIN)

# What can move a row, and from which states. The comments give the states that it can lead to.
MOVES = {
    "placing": (State.QUEUED,),  # queued, scheduled, failed, held; and a claim makes it `sending`
    "attempt": (State.QUEUED, State.SENDING, State.HELD),  # gone, queued, deferred, failed, uncertain, held
    "time": (State.QUEUED, State.SCHEDULED, State.DEFERRED, State.FAILED),  # queued, failed, gone
    "evidence": (State.QUEUED, State.DEFERRED, State.FAILED),  # queued: a run, or the end of an outage
    "retry": (State.QUEUED, State.DEFERRED, State.FAILED),  # queued
    "hold": (State.QUEUED, State.SENDING, State.DEFERRED, State.FAILED, State.SCHEDULED),  # held
    "release": (State.HELD, State.UNCERTAIN, State.SCHEDULED),  # queued, sending, scheduled
    "delete": tuple(State),  # gone
}

# Hints are matched against a reply's code and text, without regard to case, and without the words that hold an @.
#
# These say that a reply is about the account, whatever its code, and so spends no try. In a transaction, one such reply
# delays only its own rows, and a run of them begins a `Stop`. During the set-up, a quota pauses the relay, where any
# other refusal marks it down.
QUOTA_HINTS = (
    r"^\d+ 5\.4\.5\b",  # Gmail: the user's daily quota
    r"SMTP relay (sending )?limit",  # Google Workspace: the customer's quota
    r"SubmissionQuotaExceeded",  # Microsoft 365: recipients a day
    r"^\d+ 5\.7\.23[236]\b",  # Microsoft 365: the tenant's caps
    r"^550 5\.2\.25[1-5]\b",  # Microsoft 365: throttled for repeated errors. 554 5.2.252 is one refused sender.
    r"^\d+ 5\.2\.2\b.*STOREDRV",  # Microsoft 365: the sender's own mailbox is full
    r"Maximum credits",  # SendGrid
    r"on probation",  # Mailgun
)
ACCOUNT_HINTS = (
    *QUOTA_HINTS,
    r"^(421|432|530)\b|^5(?!.*(SPF|DKIM|DMARC)).*\b(authentication (is )?required|must authenticate)",
    r"^\d+ 5\.7\.(30|57)\b|OutboundSpamException",  # Microsoft 365: password login is off; not logged in; blocked
    r"^\d+ 5\.1\.8\b(?!.*(Sender address rejected|domain))",  # Microsoft 365: blocked. Elsewhere, one bad sender.
    r"credentials for relay|Mail relay denied",  # Google Workspace: it does not know this host or sender
    r"Unauthenticated Senders",  # SendGrid
    r"ses:SendRawEmail|Sending paused",  # Amazon SES: the IAM policy; the account
)
# These say that a reply is about one mailbox or one mail's size, and so says nothing of the relay.
MAILBOX_HINTS = (
    r"^\d+ (\d\.1\.(1|2|3|6|10)|5\.2\.1|\d\.2\.2(?!.*STOREDRV)|5\.2\.3|5\.3\.4)\b",
    r"gr[ae]y-?list|user unknown|unknown (user|recipient)|no such (user|recipient|mailbox)|mailbox (is )?full",
)
_is_about_quota, _is_about_account, _is_about_mailbox = (
    re.compile("|".join(hints), re.IGNORECASE).search for hints in (QUOTA_HINTS, ACCOUNT_HINTS, MAILBOX_HINTS)
)
_too_many_recipients = re.compile(r"^\d+ \d\.5\.3\b|too many recipients|^[45]52\b(?! \d\.[23]\.)", re.IGNORECASE).search
_STATUS = re.compile(r"\d{3} ([45]\.\d{1,3}\.\d{1,3})\b")


class Backoff(NamedTuple):
    first: float
    longest: float

    def delay(self, failures: int) -> float:
        """The wait after so many failures in a row."""
        return min(self.first * 2.0 ** min(failures - 1, 30), self.longest)


OUTAGE_BACKOFF = Backoff(1, 30)
LOGIN_BACKOFF = Backoff(15, 900)  # Providers lock an account that keeps failing to log in.
REFUSAL_BACKOFF = Backoff(1, 900)


def without_reply(step: Step, why: str) -> Outcome:
    if step in SETUP_STEPS or step is Step.DOT:
        return Outcome(Verdict.UNCERTAIN if step is Step.DOT else Verdict.OUTAGE, why, step)
    return Outcome(Verdict.DISCONNECTED, why, step, symptom="hang-up")


def judge(reply: Reply, step: Step, *, some_accepted: bool = False) -> Outcome:
    """What a reply means for the recipient or mail that drew it, if it is not the one that the step hoped for."""
    # An address that the relay echoes must not pass for its wording, nor a status code on each line interrupt it.
    lines = [reply.lines[0], *(re.sub(r"^\d\.\d+\.\d+ ", "", line) for line in reply.lines[1:])]
    text = " ".join(word for word in " ".join([str(reply.code), *lines]).split() if "@" not in word)
    if step in SETUP_STEPS:
        return Outcome(Verdict.SLOW_DOWN if _is_about_quota(text) else Verdict.OUTAGE, str(reply), step, reply.code)
    if reply.code < 400 and step is Step.DOT:
        return Outcome(Verdict.UNCERTAIN, str(reply), step, reply.code)
    if _is_about_account(text) or (reply.code == 454 and step is not Step.RCPT):
        verdict = Verdict.SLOW_DOWN
    elif some_accepted and _too_many_recipients(text):
        return UNTRIED
    else:
        verdict = Verdict.TEMPORARY if reply.code < 500 else Verdict.PERMANENT
    is_evidence = verdict is Verdict.SLOW_DOWN or not _is_about_mailbox(text)
    symptom = f"{step} {reply.code} {status_of(text)}" if is_evidence else ""
    return Outcome(verdict, str(reply), step, reply.code, symptom)


def status_of(reply: str) -> str:
    """The enhanced status code, if the reply has one."""
    return match[1] if (match := _STATUS.match(reply)) else ""


def is_crowded(outcome: Outcome) -> bool:
    """Whether the relay says that we have too many connections, which shows that it is up."""
    return outcome.code == 432 or bool(outcome.code and re.search("(?i)too many|concurrent", outcome.text))


def is_connection_spent(outcome: Outcome) -> bool:
    """Whether a reply to MAIL on a used connection may only mean that it is time for a new one."""
    return bool(re.search(r"(?i)^(421|530)\b|too many (messages|mails)|per (connection|session)", outcome.text))


def symptom_mark(relay: str, symptom: str) -> str:
    """How a row remembers that this relay has refused it in this way."""
    return f"{zlib.crc32(f'{relay} {symptom}'.encode()):08x} " if symptom else ""


class Entry(NamedTuple):
    """A row, as the policy sees it. It may change the fields from `state` to `report_due`. See `Row`."""

    id: int
    state: str
    retry_count: int
    last_try_time: float | None
    error: str
    lane: str | None
    due: float | None
    backoffs: int
    attempts: int
    outage: bool
    resent: bool
    crashes: int
    symptoms: str
    relay: str
    report_due: float | None
    since: float  # When it was accepted, fell due as scheduled, or was last reset.
    send_after: float
    report_id: int | None
    mail_id: int | None
    priority: str
    from_address: str  # It may have a name too, until the row is placed.
    recipient: str
    mailbox: str
    subject: str
    message_id: str

    def fields(self) -> dict[str, object]:
        return log_fields(self.id, self.from_address, self.recipient[:MAX_LINE], self.message_id, self.mailbox)

    def requeued(self) -> Entry:
        return self._replace(state=State.QUEUED, lane=None, due=None, outage=False, report_due=None)


def mail_key(id: int, mail_id: int | None) -> int:
    """The same for the rows of one mail. A row that is not mail yet has one of its own."""
    return mail_id or -id


def _has_extra_offers(queue: QueueSettings) -> bool:
    return queue.retry_delay is None and queue.max_tries is None


def _nth(delays: Sequence[float], number: int) -> float:
    """Counting from 1. The last one repeats."""
    return delays[max(min(number, len(delays)), 1) - 1]


def _next_try(row: Entry, queue: QueueSettings) -> float:
    return (row.last_try_time or 0) + _nth(queue.retry_delay or (DEFAULT_RETRY_DELAY,), row.retry_count)


def _deferred(row: Entry, offered: float, queue: QueueSettings) -> Entry:
    due = _next_try(row, queue)
    if _has_extra_offers(queue) and not row.outage:  # The end of an outage brings its mail back by itself.
        due = min(due, offered + _nth(EXTRA_OFFER_DELAYS, row.backoffs))
    return row._replace(state=State.DEFERRED, due=due)


def _purge_time(row: Entry, queue: QueueSettings) -> float:
    if queue.keep_failed is None:
        return NEVER if row.outage else (row.last_try_time or 0) + DEFAULT_KEEP_FAILED
    return (row.last_try_time or 0) + queue.keep_failed


def _failed(row: Entry, now: float, queue: QueueSettings, report_delay: float = 0) -> Entry:
    """Mail that an outage failed may yet be revived, so its report waits for the purge."""
    row = row._replace(state=State.FAILED, retry_count=queue.tries, last_try_time=now)
    report_due = now + report_delay if queue.bounce_to and not row.outage else None
    return row._replace(due=_purge_time(row, queue), report_due=report_due)


def after_attempt(row: Entry, outcome: Outcome, relay: str, failover: str, now: float, queue: QueueSettings) -> Entry:
    """A row that was not sent. `failover` is the lane of the next relay that could take it, or NO_LANE."""
    verdict, is_held = outcome.verdict, row.state == State.HELD
    if verdict is Verdict.UNTRIED or (is_held and verdict is not Verdict.UNCERTAIN):
        return row._replace(state=State.HELD if is_held else State.QUEUED)
    is_overdue = row.backoffs > 0 and now - row.since > GIVE_UP_AFTER
    mark = symptom_mark(relay, outcome.symptom)
    could_begin_run = mark not in row.symptoms
    failback_due = row.due  # When a row that has failed over returns to the first relay.
    row = row._replace(error=str(outcome), relay=relay, outage=verdict is Verdict.OUTAGE, crashes=0, due=None)
    if verdict is not Verdict.OUTAGE:
        symptoms = (row.symptoms.replace(mark, "") + mark)[-90:]  # The last ten marks.
        row = row._replace(attempts=row.attempts + bool(outcome.step), backoffs=row.backoffs + 1, symptoms=symptoms)
    # On a deferred row, last_try_time says when its next counted try is, so only such a try changes it.
    stamped = row._replace(last_try_time=now)
    uncounted = row if row.retry_count else stamped
    match verdict:
        case Verdict.UNSAFE:
            return row._replace(state=State.HELD)
        case Verdict.UNCERTAIN if queue.on_uncertain == "resend" and not (row.resent or is_held):
            return stamped._replace(resent=True).requeued()
        case Verdict.UNCERTAIN:
            return stamped._replace(state=State.UNCERTAIN, resent=True)
        case Verdict.STRANDED if not is_overdue:
            return uncounted._replace(state=State.QUEUED, due=failback_due)
        case Verdict.SLOW_DOWN if not is_overdue:
            due = now + REFUSAL_BACKOFF.delay(row.backoffs)
            return uncounted._replace(state=State.QUEUED, lane=failover, due=due)
        case Verdict.TEMPORARY | Verdict.OUTAGE:
            if _has_extra_offers(queue) and row.retry_count and now < _next_try(row, queue):
                return _deferred(row, now, queue)
            if row.retry_count + 1 < queue.tries:
                return _deferred(stamped._replace(retry_count=row.retry_count + 1), now, queue)
    # It is PERMANENT; or no tries are left; or it has been stranded or slowed down for longer than GIVE_UP_AFTER.
    return _failed(row, now, queue, RECENT_FAILURE if could_begin_run else 0)


def after_wait(row: Entry, now: float, queue: QueueSettings) -> Entry | None:
    """A row whose `due` has come, or is UNKNOWN_DUE. None purges it."""
    tried = row.last_try_time
    if row.state == State.FAILED:
        row = row._replace(last_try_time=min(tried or now, now))
        if (due := _purge_time(row, queue)) > now:
            return row._replace(due=due)
        is_unreported = row.report_due is not None or (row.outage and queue.bounce_to and row.report_id is None)
        return row._replace(report_due=now, due=now + 1) if is_unreported else None
    if row.state == State.SCHEDULED and row.send_after > now:
        return row._replace(due=row.send_after)
    if row.state == State.DEFERRED:
        if row.due == UNKNOWN_DUE and tried and tried <= now:
            later = _deferred(row, tried, queue)
            if later.due and later.due > now:
                return later
        if row.retry_count >= queue.tries:  # max_tries has been lowered, or the row came from elsewhere.
            return _failed(row._replace(error=row.error or "no tries left"), now, queue)
    return row._replace(last_try_time=tried and min(tried, now)).requeued()


def after_run(row: Entry, mark: str, now: float) -> Entry | None:
    """A row whose refusal has turned out to be the relay's fault, or None if it has moved on since."""
    is_old_failure = row.state == State.FAILED and now - (row.last_try_time or 0) > RECENT_FAILURE
    if mark not in row.symptoms or row.outage or is_old_failure:
        return None
    return row._replace(retry_count=max(row.retry_count - 1, 0) if row.state == State.DEFERRED else 0).requeued()


# ======================================================================================================================
# SCHEMA: the tables, the triggers that make outside SQL safe, and the file: its lock, format, errors and upkeep.
# ======================================================================================================================

APPLICATION_ID = 0x6D716464  # "mqdd"
FORMAT = 2
PAGE_SIZE = 4096
USUAL_WAL = 10_000 * PAGE_SIZE
LONGEST_WAL = 4 * USUAL_WAL
SCRUBBED_TABLE = 4 * 2**20  # Bytes. See `Database.scrub`.

_DIALECT = APSWDatabase(None)  # Never opened. The models make the tables, and the queries of operators' filters.


def _column(kind: Any, default: str, *checks: str) -> Any:
    """A column whose default also replaces an explicit NULL, as some ORMs send."""
    clauses = [SQL(f"NOT NULL ON CONFLICT REPLACE DEFAULT ({default})"), *map(peewee.Check, checks)]
    return kind(null=True, constraints=clauses)


class _Model(peewee.Model):
    class Meta:
        database = _DIALECT

        @staticmethod
        def table_function(model: type) -> str:
            return f"email_{model.__name__.lower()}"


class Row(_Model):
    """One recipient of one mail. Users insert, update and delete these themselves."""

    id = peewee.AutoField(constraints=[SQL("AUTOINCREMENT")])
    state = _column(peewee.TextField, "'queued'", " OR ".join(f"state = '{state}'" for state in State))
    from_address = peewee.TextField(null=True)
    to_address = peewee.TextField(null=True)
    subject = peewee.TextField(null=True)
    content_type = peewee.TextField(null=True)
    retry_count = _column(peewee.IntegerField, "0", "typeof(retry_count) = 'integer'")
    last_try_time = peewee.TextField(null=True)
    created = _column(peewee.TextField, "datetime('now')")
    error = peewee.TextField(null=True)
    priority = peewee.TextField(null=True)
    send_after = peewee.TextField(null=True)
    attempts = _column(peewee.IntegerField, "0")  # Offers to a relay, whether or not they spent a try.
    # The daemon's own:
    mail_id = peewee.IntegerField(null=True)  # NULL until the intake has made the row into mail.
    mailbox = peewee.TextField(null=True)  # Where an alias leads.
    lane = peewee.TextField(null=True)  # A `Lane`. NULL until the row is placed, and NO_LANE in its own back-off.
    sender = peewee.TextField(null=True)  # from_address, as a bare address.
    turn = peewee.IntegerField(null=True)  # Its place among the sender's mail in that lane.
    due = peewee.FloatField(null=True)  # When `after_wait` is next asked about it.
    backoffs = _column(peewee.IntegerField, "0")  # Refusals since it was last reset.
    symptoms = peewee.TextField(null=True)  # See `symptom_mark`.
    relay = peewee.TextField(null=True)  # That gave the last error.
    report_due = peewee.FloatField(null=True)  # When the report on its failure is to be made,
    report_id = peewee.IntegerField(null=True)  # and then that report's mail_id, or 0 if there was to be none.
    inserted = _column(peewee.FloatField, "(julianday('now') - 2440587.5) * 86400")  # `created`, but exact.
    reset_time = peewee.TextField(null=True)
    # Triggers tell our writes from a user's by this: we insert -1, and raise it when we change a column they watch.
    daemon_writes = _column(peewee.IntegerField, "0")
    flight = _column(peewee.IntegerField, "0")  # In the daemon's hands. An operator may hold it meanwhile.
    # Its mail is out of our hands: the dot may have been written, or an alias is about to discard it.
    fenced = _column(peewee.IntegerField, "0")  # In no index, so that a fence writes only its row.
    crashes = _column(peewee.IntegerField, "0")  # While it was in flight. See SUSPECT_CRASHES.
    outage = _column(peewee.IntegerField, "0")  # The last try was spent on an outage.
    resent = _column(peewee.IntegerField, "0")  # It has been uncertain, so on_uncertain will not resend it again.
    message = peewee.TextField(null=True)  # Last, so that reading the other columns does not pass over it.

    class Meta:
        table_name = "email_queue"


class History(_Model):
    """A row that has left the queue."""

    id = peewee.IntegerField(primary_key=True)
    time = peewee.TextField(index=True)
    outcome = peewee.TextField()
    from_address = peewee.TextField(null=True)
    to_address = peewee.TextField(null=True)
    delivered_to = peewee.TextField(null=True)
    subject = peewee.TextField(null=True)
    message_id = peewee.TextField(null=True)
    relay = peewee.TextField(null=True)
    reply = peewee.TextField(null=True)
    attempts = peewee.IntegerField(null=True)
    mail_id = peewee.IntegerField(null=True)


class LongText(_Model):
    """A long `message`, moved out of its row: SQLite loads and rewrites a whole row to update one column."""

    id = peewee.IntegerField(primary_key=True)
    message = peewee.TextField()

    class Meta:
        table_name = "email_text"


class StoredMail(_Model):
    """A prepared message, stored once for all its rows."""

    id = peewee.AutoField(constraints=[SQL("AUTOINCREMENT")])
    message_id = peewee.TextField()
    accepted = peewee.FloatField()
    size = peewee.IntegerField()
    eight_bit = peewee.IntegerField()
    is_report = peewee.IntegerField()
    recipients = peewee.IntegerField()
    head = peewee.BlobField()
    body = peewee.BlobField()  # The first piece.
    mailboxes = peewee.TextField(null=True)  # Those that have had a row, in JSON, so that no alias gives one a second.

    class Meta:
        table_name = "email_mail"


class Piece(_Model):
    mail_id = peewee.IntegerField()
    start = peewee.IntegerField()  # Its offset in the body.
    data = peewee.BlobField()

    class Meta:
        indexes = ((("mail_id", "start"), True),)


class Kept(_Model):
    """A stored mail that outlives its rows: for keep_sent, to lend its pages to the next, or as it is damaged."""

    id = peewee.IntegerField(primary_key=True)
    time = peewee.FloatField(index=True)


class Seen(_Model):
    """The duplicate guard's memory of a row. It outlives the row only if the mail was sent."""

    id = peewee.IntegerField(primary_key=True)
    time = peewee.FloatField()
    digest = peewee.BlobField(index=True)
    recipient = peewee.BlobField()  # A digest too.


class Repeat(_Model):
    """A mail that repeat_limit let through."""

    id = peewee.AutoField()
    time = peewee.FloatField()
    digest = peewee.BlobField()

    class Meta:
        indexes = ((("digest", "time"), False),)


class Offer(_Model):
    """Recipients that count against a relay's rate."""

    id = peewee.AutoField()
    time = peewee.FloatField()
    relay = peewee.TextField()
    recipients = peewee.IntegerField()


class Note(_Model):
    """What the daemon and the commands tell each other, and what must outlast a restart."""

    name = peewee.TextField(primary_key=True)
    value = peewee.BareField()

    class Meta:
        table_name = "queue_note"
        without_rowid = True


_INDEXES = {
    "order": ("state flight lane sender turn created send_after", None),
    "flow": ("lane from_address subject attempts turn", "state = 'queued' AND flight = 0"),
    "unplaced": ("state flight lane", "state = 'queued' AND flight = 0 AND lane IS NULL"),
    "mail": ("mail_id", "mail_id IS NOT NULL"),
    "due": ("state due last_try_time", "due IS NOT NULL"),
    "outage": ("lane state created", "outage = 1"),
    "report": ("report_due", "report_due IS NOT NULL"),
}
for _name, (_columns, _where) in _INDEXES.items():
    Row.add_index(
        *(getattr(Row, each) for each in _columns.split()), name=f"email_queue_{_name}", where=_where and SQL(_where)
    )
_MODELS = [Row, History, LongText, StoredMail, Piece, Kept, Seen, Repeat, Offer, Note]


def _refusals(rules: Mapping[str, str]) -> str:
    cases = " ".join(f"WHEN {condition} THEN RAISE(ABORT, 'mailqueued: {why}')" for why, condition in rules.items())
    return f"SELECT CASE {cases} END;"


def _value_rules(is_new: str) -> dict[str, str]:
    """`is_new` is the condition that a statement has given the column {0} a value."""
    is_time = "new.{0} GLOB '[12][0-9][0-9][0-9]-*' AND datetime(new.{0}) NOTNULL"
    is_wrong = f"{is_new} AND nullif(new.{{0}}, '') IS NOT NULL AND NOT ({is_time})"
    times = {name: is_wrong.format(name) for name in ("last_try_time", "created", "send_after")}
    return {
        "only the daemon makes a row sending": "new.state = 'sending' AND NOT new.flight",
        "attempts must be a whole number": "typeof(new.attempts) != 'integer' OR new.attempts NOT BETWEEN 0 AND 1e9",
        "priority must be high, normal or low": "lower(trim(new.priority)) NOT IN ('', 'high', 'normal', 'low')",
        **{f"{name} must be like 2030-01-31 09:00:00, in UTC or with an offset": rule for name, rule in times.items()},
        "send_after is more than a year ahead": "datetime(new.send_after) > datetime('now', '+366 days')",
    }


# The triggers run in whichever program writes, daemon or no daemon, so they keep to what old SQLite versions know.
_INSERT_RULES = {
    "id must be left out, or be from 1 to 2^53": f"new.id < 1 OR new.id > {2**53}",
    "mail_id, lane, flight and fenced belong to the daemon": "new.flight OR new.fenced OR new.lane NOTNULL "
    "OR new.mail_id NOTNULL",
    **_value_rules("1"),
}
_BUSY = "this row is being sent just now; try again in a moment"
_UPDATE_RULES = {
    "id cannot be changed": "new.id != old.id",
    _BUSY: "old.flight AND (new.state NOT IN ('sending', 'held') OR new.priority IS NOT old.priority "
    "OR new.send_after IS NOT old.send_after)",
    **_value_rules("new.{0} IS NOT old.{0}"),
}
_EDIT_RULES = {
    _BUSY: "old.flight",
    "the text of this mail is stored apart from its row; set message too, or insert a new row": """
        old.mail_id NOTNULL AND new.message ISNULL AND (
            old.message NOTNULL OR new.subject IS NOT old.subject OR new.content_type IS NOT old.content_type
            OR (new.from_address IS NOT old.from_address AND lower(old.content_type) LIKE 'text/%'))""",
}
_CONTENT_COLUMNS = ("from_address", "to_address", "subject", "message", "content_type")
_OURS = "daemon_writes = daemon_writes + 1"  # So that one trigger does not set off another.
_IS_OUTSIDE = "new.daemon_writes <= old.daemon_writes"
_IS_RESET = """new.state = old.state AND new.state IN ('queued', 'deferred', 'failed')
    AND (new.retry_count = 0 OR new.last_try_time ISNULL)"""
_IS_EARLY = "datetime(send_after) > datetime('now')"
_RETIME = f"""
    UPDATE email_queue SET {_OURS}, lane = NULL, created = coalesce(datetime(created), datetime('now')),
        last_try_time = datetime(last_try_time), send_after = datetime(send_after),
        due = CASE WHEN state != 'queued' OR {_IS_EARLY} THEN 0 END,
        state = CASE WHEN state IN ('queued', 'deferred', 'scheduled') AND {_IS_EARLY} THEN 'scheduled'
                     WHEN state = 'scheduled' THEN 'queued' ELSE state END
    WHERE id = new.id"""
_DROP_UNUSED_MAIL = """
    DELETE FROM email_mail WHERE id = {0} AND NOT EXISTS (SELECT 1 FROM email_queue WHERE mail_id = {0})
        AND NOT EXISTS (SELECT 1 FROM email_kept WHERE id = {0});""".format
_TRIGGERS = {
    "id_given": """
        BEFORE INSERT ON email_queue WHEN new.id > 0
        BEGIN
            SELECT RAISE(ABORT, 'mailqueued: id is that of a mail that has been taken in; leave it out')
            WHERE EXISTS (SELECT 1 FROM email_history WHERE id = new.id)
                OR EXISTS (SELECT 1 FROM email_queue WHERE id = new.id AND (flight OR mail_id NOTNULL));
        END""",
    "inserted": f"""
        AFTER INSERT ON email_queue WHEN new.daemon_writes >= 0
        BEGIN
            {_refusals(_INSERT_RULES)}
            INSERT INTO email_text (id, message) SELECT new.id, new.message
                WHERE length(CAST(new.message AS BLOB)) > {PIECE};
            UPDATE email_queue SET message = NULL, {_OURS}
                WHERE id = new.id AND length(CAST(new.message AS BLOB)) > {PIECE};
            UPDATE email_queue SET state = 'deferred', {_OURS}
                WHERE id = new.id AND new.state = 'queued' AND new.retry_count > 0 AND new.last_try_time != '';
            {_RETIME} AND (state != 'queued' OR coalesce(last_try_time, send_after) NOTNULL
                           OR created IS NOT datetime(created));
        END""",
    "updated": f"""
        AFTER UPDATE OF id, state, retry_count, attempts, last_try_time, created, priority, send_after ON email_queue
        WHEN {_IS_OUTSIDE}
        BEGIN
            {_refusals(_UPDATE_RULES)}
            {_RETIME} AND (new.state != old.state OR new.created != old.created OR new.priority IS NOT old.priority
                OR new.send_after IS NOT old.send_after OR new.last_try_time IS NOT old.last_try_time
                OR new.retry_count != old.retry_count) AND NOT ({_IS_RESET} AND new.created = old.created
                AND new.priority IS old.priority AND new.send_after IS old.send_after);
        END""",
    "reset": f"""
        AFTER UPDATE OF retry_count, last_try_time ON email_queue WHEN {_IS_OUTSIDE} AND {_IS_RESET}
        BEGIN
            UPDATE email_queue SET {_OURS}, state = 'queued', lane = CASE WHEN due ISNULL THEN lane END,
                due = NULL, outage = 0, backoffs = 0, symptoms = NULL, reset_time = datetime('now')
                WHERE id = new.id AND state != 'scheduled';
            UPDATE queue_note SET value = value + 1 WHERE name = 'resets';
        END""",
    "edited": f"""
        AFTER UPDATE OF {", ".join(_CONTENT_COLUMNS)} ON email_queue
        WHEN {_IS_OUTSIDE} AND ({" OR ".join(f"new.{name} IS NOT old.{name}" for name in _CONTENT_COLUMNS)})
        BEGIN
            {_refusals(_EDIT_RULES)}
            UPDATE email_queue SET {_OURS}, lane = NULL, mail_id = CASE WHEN message ISNULL THEN mail_id END,
                mailbox = CASE WHEN new.to_address IS old.to_address THEN mailbox END WHERE id = new.id;
            DELETE FROM email_seen WHERE id = old.id; {_DROP_UNUSED_MAIL("old.mail_id")}
        END""",
    # When a failed row is queued again, for any reason, its report is withdrawn if that has not left. The other
    # failures that it named are reported anew.
    "revived": """
        AFTER UPDATE OF state ON email_queue
        WHEN new.state = 'queued' AND coalesce(new.report_id, new.report_due) NOTNULL
        BEGIN
            UPDATE email_queue SET report_id = NULL, report_due = 0
                WHERE mail_id = (SELECT new.mail_id FROM email_queue WHERE mail_id = new.report_id AND NOT fenced)
                AND report_id = new.report_id AND +state = 'failed';
            DELETE FROM email_queue WHERE mail_id = new.report_id AND NOT fenced;
            UPDATE email_queue SET report_id = NULL, report_due = NULL WHERE id = new.id;
        END""",
    # The daemon corrects the outcome if the row was sent or has expired.
    "deleted": f"""
        AFTER DELETE ON email_queue
        BEGIN
            INSERT OR REPLACE INTO email_history
                (id, time, outcome, from_address, to_address, delivered_to, subject, message_id, relay, reply,
                 attempts, mail_id)
                SELECT old.id, datetime('now'), 'deleted', old.from_address, old.to_address,
                    coalesce(old.mailbox, old.to_address), old.subject,
                    (SELECT message_id FROM email_mail WHERE id = old.mail_id), old.relay,
                    CASE WHEN old.state = 'uncertain' THEN 'was uncertain: ' || old.error ELSE old.error END,
                    old.attempts, old.mail_id
                FROM queue_note WHERE name = 'keeps history' AND value;
            DELETE FROM email_text WHERE old.mail_id ISNULL AND id = old.id;
            DELETE FROM email_seen WHERE NOT old.fenced AND id = old.id; {_DROP_UNUSED_MAIL("old.mail_id")}
        END""",
    "mail_released": f"AFTER DELETE ON email_kept BEGIN {_DROP_UNUSED_MAIL('old.id')} END",
    "mail_deleted": f"""
        AFTER DELETE ON email_mail WHEN old.size > {PIECE}
        BEGIN DELETE FROM email_piece WHERE mail_id = old.id; END""",
}
_FOR_OUTSIDE_WRITES = ("id_given", "inserted", "updated", "reset", "edited")  # Ours never set these off.

_PRAGMAS = {
    "synchronous": 2,  # FULL. With less, a power cut could undo a 250 or a fence.
    "secure_delete": 1,
    "temp_store": 2,  # In memory: the temporary folder is no place for mail.
    "journal_size_limit": LONGEST_WAL + USUAL_WAL,
    "journal_mode": "wal",
}
_REPAIR_ADVICE = "stop the daemon, then run `mailqueued restore BACKUP`, or salvage it with sqlite3's .recover"


_IDS = "id BETWEEN :first AND :last"  # The condition that `Database._by_id` and `_change` bind.


def _sql(query: Any) -> str:
    text, _ = _DIALECT.get_sql_context().sql(peewee.ValueLiterals(query)).query()
    return cast(str, text)


def _stretches(ids: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each stretch of consecutive ids."""
    found: list[tuple[int, int]] = []
    for id in ids:
        if found and found[-1][1] + 1 == id:
            found[-1] = found[-1][0], id
        else:
            found.append((id, id))
    return found


def _raw(column: str) -> str:
    """Outside programs can store text that is not UTF-8, so their columns are read as bytes, up to PIECE."""
    return f"coalesce(substr(CAST({column} AS BLOB), 1, {PIECE}), '')"


def _decoded_row(row: Iterable[Any]) -> list[Any]:
    return [decoded(each) if type(each) is bytes else each for each in row]


def lock_file(database: Path) -> Path:
    """It holds the daemon's process id, and its time says when the cycle last made progress."""
    return Path(f"{database}-lock")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(file: Path, owner_like: Path | None = None) -> Iterator[IO[bytes]]:
    """An empty private file to fill. It takes the place of `file` whole, or not at all."""
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}-", delete=False) as new:
        try:
            yield new
            new.flush()
            if owner_like:
                give_away(new.fileno(), owner_like)
            os.fsync(new.fileno())
            os.replace(new.name, file)
            sync(file.parent)
        finally:
            Path(new.name).unlink(missing_ok=True)


def give_away(descriptor: int, model: Path) -> None:
    """A file that root makes for the service must belong to the service."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.fchown(descriptor, model.stat().st_uid, model.stat().st_gid)


@contextlib.contextmanager
def daemon_lock(database: Path, if_taken: UserError) -> Iterator[int]:
    try:
        mode = database.stat().st_mode & 0o666 if database.exists() else 0o600
        is_new = not lock_file(database).exists()
        lock = os.open(lock_file(database), os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL if is_new else 0), mode)
    except OSError as error:
        raise UserError(f"cannot open {lock_file(database)}: {describe(error)}") from None
    try:
        if is_new:
            give_away(lock, database if database.exists() else database.parent)
        for _ in range(10):  # `status` holds the lock for a moment.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.05)
        else:
            raise if_taken
        yield lock
    finally:
        os.close(lock)


def running_daemon(database: Path) -> tuple[bool, int | None]:
    """Whether a daemon serves this database, and its process id."""
    with contextlib.suppress(FileNotFoundError), lock_file(database).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True, int(lock.read().strip() or 0) or None
    return False, None


class Database:
    """One connection to a queue's file, for one thread at a time. Only the holder of the lock may create it."""

    def __init__(self, path: Path, *, has_lock: bool = False, patience: float = 30) -> None:
        self.path = path
        self._files = [f"{path}{suffix}" for suffix in ("", "-wal", "-shm", "-lock") if has_lock or suffix != "-lock"]
        self._triggers_chosen_at: int | None = None  # A schema_version. None: they must be chosen again.
        self._may_have_users_triggers = True  # Until `_choose_triggers` has looked.
        self._peewee = APSWDatabase(str(path), thread_safe=False, timeout=30, flags=apsw.SQLITE_OPEN_READWRITE)
        try:
            if has_lock:
                with contextlib.suppress(FileExistsError):
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
            path.stat()
            # Even a reader makes side files, and those of a user who may not write would lock the daemon out.
            if not (os.access(path, os.R_OK | os.W_OK) and os.access(path.parent, os.W_OK)):
                raise PermissionError("this user may not write it or its folder")
            self._sqlite: apsw.Connection = self._peewee.connection()
            # Or SQLite plans a query again each time that its LIMIT is bound.
            self._sqlite.config(apsw.SQLITE_DBCONFIG_ENABLE_QPSG, 1)
            self._set_up(has_lock)
            self._all("PRAGMA user_version")  # The first read in WAL mode opens the side files.
        except FileNotFoundError:
            hint = "`mailqueued serve` creates it, --config names another, and a change of queue.path needs a restart"
            raise UserError(f"there is no database at {path}; {hint}") from None
        except (OSError, apsw.Error, peewee.PeeweeException, StoreError, UserError) as error:
            self.close()
            code = error.exit_code if isinstance(error, UserError) else 1
            raise UserError(f"cannot use the database {path}: {describe(error)}", code) from error
        self._sqlite.set_busy_timeout(int(patience * 1000))
        self._inodes = self._identify()

    def _set_up(self, has_lock: bool) -> None:
        is_new = not (self._value("SELECT count(*) FROM sqlite_master") or self._value("PRAGMA application_id"))
        if not (is_new and has_lock) and self._value("PRAGMA application_id") != APPLICATION_ID:
            raise UserError("it is not a mailqueued database; set queue.path to another file")
        if (version := self._value("PRAGMA user_version")) > FORMAT:
            raise UserError(f"a newer mailqueued wrote it (format {version}, not {FORMAT}); upgrade this one")
        if is_new:
            self._all("PRAGMA auto_vacuum = INCREMENTAL")  # Takes effect only if it comes before WAL.
        for name, value in _PRAGMAS.items():
            self._all(f"PRAGMA {name} = {value}")
            if self._value(f"PRAGMA {name}") != value:
                raise UserError(f"SQLite would not set {name} = {value}; is this a local file system?")
        if has_lock:
            self._all("PRAGMA cache_size = -16000")  # KiB. A transaction that outgrows it writes some pages twice.
        if version < FORMAT:
            older = UserError("an older mailqueued is serving it; restart the daemon to upgrade", os.EX_TEMPFAIL)
            lock = contextlib.nullcontext() if has_lock else daemon_lock(self.path, older)
            with lock, self._all_or_nothing():
                self._bring_up_to_date()

    def _bring_up_to_date(self) -> None:
        if (version := self._value("PRAGMA user_version")) == 1:
            self._migrate_from_format_1()
        with self._peewee.bind_ctx(_MODELS):
            self._peewee.create_tables(_MODELS)
            # `origin` tells `restore` whether a backup's ids are this database's. Format 1 had none.
            first_notes = {"resets": 0, "keeps history": 1, "origin": "" if version else os.urandom(8).hex()}
            Note.insert_many(list(first_notes.items()), [Note.name, Note.value]).on_conflict_ignore().execute()
        for name, trigger in _TRIGGERS.items():
            self._all(f"CREATE TRIGGER IF NOT EXISTS email_queue_{name} {trigger}")
        self._all(f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT}")

    def _migrate_from_format_1(self) -> None:
        """In place, so that what users have added survives. What has a name that we now need becomes own_NAME."""
        for name in ("reset", "already_tried", "long_text", "edited", "deleted", "mail_deleted"):
            self._all(f"DROP TRIGGER IF EXISTS email_queue_{name}")
        for name in ("order", "tried", "mail", "outage"):
            self._all(f"DROP INDEX IF EXISTS email_queue_{name}")
        self._all("PRAGMA writable_schema = ON")  # Also lets ALTER pass over a user's view that no longer works.
        ours = "id state retry_count last_try_time created error mail_id reset_time flight fenced crashes outage resent"
        new = [field for field in Row._meta.sorted_fields if field.name not in (*ours.split(), *_CONTENT_COLUMNS)]
        self._make_way_for({field.name for field in new} - {"turn"})
        self._all("ALTER TABLE email_queue RENAME route TO lane; ALTER TABLE email_queue RENAME turn TO inserted")
        for field in (StoredMail.mailboxes, *(field for field in new if field.name not in ("lane", "inserted"))):
            definition = _sql(field.ddl(_DIALECT.get_sql_context()))
            self._all(f"ALTER TABLE {field.model._meta.table_name} ADD COLUMN {definition}")
        with self._without_triggers():
            self._all("""
                UPDATE email_queue SET lane = NULL, inserted = min(inserted, unixepoch()),
                    state = iif(state = 'sending' AND NOT flight, 'queued', state),
                    attempts = iif(last_try_time ISNULL OR outage, 0, iif(state = 'deferred', retry_count, 1))""")
        self._all(f"""
            DELETE FROM queue_note WHERE name IN ('relays', 'suspects') OR name LIKE 'relay %' OR name LIKE 'error %';
            UPDATE sqlite_master SET sql = replace(sql, '''uncertain'' OR state = ''held'')',
                '''uncertain'' OR state = ''held'' OR state = ''scheduled'')') WHERE name = 'email_queue';
            PRAGMA schema_version = {self._value("PRAGMA schema_version") + 1};
            PRAGMA writable_schema = RESET""")

    def _make_way_for(self, new_columns: set[str]) -> None:
        columns = self._values("SELECT lower(name) FROM pragma_table_xinfo('email_queue')")
        others = self._all("SELECT lower(name), type FROM sqlite_master")
        taken = {*columns, *(name for name, _ in others)}
        needed = {"email_history", "email_kept", "email_offer", "history_time", "kept_time"}
        needed |= {f"email_queue_{name}" for name in (*_TRIGGERS, *_INDEXES)}
        clashes = [(name, "column") for name in columns if name in new_columns]
        for name, kind in clashes + [each for each in others if each[0] in needed]:
            free = next(each for n in itertools.count(1) if (each := "own_" * n + name) not in taken)
            if kind == "column":
                self._all(f"ALTER TABLE email_queue RENAME COLUMN {name} TO {free}")
            elif kind == "table":
                self._all(f"ALTER TABLE {name} RENAME TO {free}")
            else:
                sql = self._value(f"SELECT sql FROM sqlite_master WHERE lower(name) = '{name}' AND type = '{kind}'")
                self._all(f"DROP {kind} {name}; {re.sub(name, free, sql, count=1, flags=re.IGNORECASE)}")
            log("renamed", **{kind: name}, to=free)

    def close(self) -> None:
        self._peewee.close()

    # Statements

    def execute(self, sql: str) -> None:
        """Run a statement as an outside program would."""
        self._all(sql)

    def rollback(self) -> None:
        if self._sqlite.in_transaction:  # On a full disk, SQLite may have rolled back already.
            self._all("ROLLBACK")

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        self._all("BEGIN IMMEDIATE")
        try:
            yield
            self._all("COMMIT")
        finally:
            self.rollback()

    def _use_triggers(self, *, stored: bool, copies: Iterable[str] = ()) -> None:
        """SQLite can switch off only all of the file's triggers at once. Temporary copies of some go on working."""
        self._triggers_chosen_at = None
        for name in _TRIGGERS:
            self._all(f"DROP TRIGGER IF EXISTS temp.copy_of_{name}")
        for name in copies:
            self._all(f"CREATE TEMP TRIGGER copy_of_{name} {_TRIGGERS[name]}")
        self._sqlite.config(apsw.SQLITE_DBCONFIG_ENABLE_TRIGGER, int(stored))

    @contextlib.contextmanager
    def _without_triggers(self) -> Iterator[None]:
        """Afterwards all the file's triggers run, until `_choose_triggers` is next called."""
        self._use_triggers(stored=False)
        try:
            yield
        finally:
            self._use_triggers(stored=True)

    def _choose_triggers(self) -> None:
        """Skip those for outside writes, which slow a burst by 2 to 7%. If users have added or changed any, run all."""
        version = self._value("PRAGMA schema_version")
        stored = self._values("SELECT sql FROM sqlite_master WHERE type = 'trigger'")
        ours = {f"CREATE TRIGGER email_queue_{name} {trigger}" for name, trigger in _TRIGGERS.items()}
        self._may_have_users_triggers = set(stored) != ours
        if self._may_have_users_triggers:
            self._use_triggers(stored=True)
        else:
            self._use_triggers(stored=False, copies=[name for name in _TRIGGERS if name not in _FOR_OUTSIDE_WRITES])
        self._triggers_chosen_at = version

    def _all(self, sql: str, **values: Any) -> list[Any]:
        try:
            return self._sqlite.execute(sql, values).fetchall()
        except apsw.Error as error:
            raise self._translated(error) from error

    def _each(self, sql: str, values: Iterable[Any]) -> None:
        """The values of each execution come by name, or in the order in which the statement names them."""
        try:
            self._sqlite.executemany(sql, values)
        except apsw.Error as error:
            raise self._translated(error) from error

    def _by_id(self, sql: str, ids: Iterable[int], **values: Any) -> list[Any]:
        """Run a query for each stretch of consecutive ids."""
        return [*self._all(sql, first=first, last=last, **values) for first, last in _stretches(ids)]

    def _change(self, sql: str, ids: Iterable[int], **values: Any) -> int:
        """The same for an update or a deletion. Return how many rows it has changed, apart from those of triggers."""
        changed = 0
        for first, last in _stretches(ids):
            values["first"], values["last"] = first, last
            # SQLite changes one row in a single pass, and a range in two. It takes a third off a fence.
            self._each(sql if first < last else sql.replace(_IDS, "id = :first"), (values,))
            changed += self._sqlite.changes()
        return changed

    def _value(self, sql: str, **values: object) -> Any:
        rows = self._all(sql, **values)
        return rows[0][0] if rows else None

    def _values(self, sql: str, **values: object) -> list[Any]:
        return [row[0] for row in self._all(sql, **values)]

    @staticmethod
    def _translated(error: apsw.Error) -> Exception:
        if isinstance(error, apsw.FullError) or getattr(error, "extendedresult", 0) == apsw.SQLITE_IOERR_SHMSIZE:
            return DiskFull("the disk is full")
        if isinstance(error, apsw.CorruptError | apsw.NotADBError):
            return Damaged(f"the database is damaged ({error}); {_REPAIR_ADVICE}")
        return (Vetoed if isinstance(error, apsw.ConstraintError | apsw.SQLError) else StoreError)(str(error))

    # The file

    @staticmethod
    def _stat(file: str) -> os.stat_result | None:
        try:
            return os.stat(file)
        except FileNotFoundError:
            return None

    def _identify(self) -> list[int | None]:
        return [file and file.st_ino for file in map(self._stat, self._files)]

    def is_in_place(self) -> bool:
        return self._identify() == self._inodes

    def check_file(self) -> None:
        """Stop if the file or a side file has been removed or replaced, and save what only this connection can see."""
        if self.is_in_place():
            return
        rescue = Path(f"{self.path}-rescued-{int(time.time())}")
        with contextlib.suppress(StoreError, Damaged, OSError):
            self.rollback()
            self._sqlite.set_busy_timeout(5000)
            if self._identify()[0] == self._inodes[0] and self.empty_wal():
                raise UserError(f"a side file of {self.path} was removed; the queue is whole, and needs a restart")
            self.copy_to(rescue)
        saved = f"; `mailqueued restore {rescue}` brings its mail back" if rescue.exists() else ""
        raise UserError(f"{self.path} was removed or replaced while in use{saved}")

    def copy_to(self, file: Path) -> None:
        """A consistent private copy."""
        with replacing(file) as new:
            self._all("VACUUM INTO :file", file=new.name)

    def file_size(self) -> int:
        return sum(file.st_size for file in map(self._stat, self._files[:2]) if file)

    def free_bytes(self) -> int:
        return int(self._value("PRAGMA freelist_count")) * PAGE_SIZE

    def last_write(self) -> float | None:
        """When the WAL last changed, or None if it is empty."""
        wal = self._stat(f"{self.path}-wal")
        return wal.st_mtime if wal and wal.st_size else None

    def fit_wal(self, spare: int, mail_size: int) -> None:
        """Checkpoint once many mails have come and gone, as their pages need no copying, if the spare disk allows."""
        length = min(max(32 * mail_size, USUAL_WAL), LONGEST_WAL, spare // 8)
        self._sqlite.wal_autocheckpoint(max(length // PAGE_SIZE, 1))

    def empty_wal(self) -> bool:
        """The WAL holds old text until it is emptied. False if a reader is in the way."""
        return not self._value("PRAGMA wal_checkpoint(TRUNCATE)")

    def shrink(self) -> bool:
        """Give some free pages back to the file system. True if there may be more."""
        if has_any := bool(self.free_bytes() and self._value("PRAGMA auto_vacuum")):
            self._all("PRAGMA incremental_vacuum(1000)")
        return has_any

    def scrub(self) -> None:
        """SQLite leaves scraps of a row in a page that it has moved the row from. Writing a table anew clears them.

        That is done for each small table that holds text. VACUUM would also write the whole history each time.
        """
        texts = {"email_queue": "message", "email_text": "message", "email_mail": "body", "email_piece": "data"}
        with self._without_triggers(), self._all_or_nothing():
            for table, text in texts.items():
                sizes = f"SELECT coalesce(octet_length({text}), 0) + 1000 AS size FROM {table} LIMIT 5000"
                if self._value(f"SELECT total(size) FROM ({sizes})") < SCRUBBED_TABLE:
                    columns = ", ".join(self._column_names(table).values())
                    self._all(f"""
                        CREATE TEMP TABLE copy AS SELECT {columns} FROM {table}; DELETE FROM {table};
                        INSERT INTO {table} ({columns}) SELECT * FROM temp.copy; DROP TABLE temp.copy""")

    def _column_names(self, table: str, schema: str = "main") -> dict[str, str]:
        """Users' own included, each with its quoted form."""
        names = self._values("SELECT name FROM pragma_table_info(:table, :schema)", table=table, schema=schema)
        return {name: '"' + name.replace('"', '""') + '"' for name in names}


# ======================================================================================================================
# STORE: the queue's operations. Each runs inside its caller's transaction, and none waits for the network.
# ======================================================================================================================

# `Store` is one object, built up by a chain of classes that each add one concern:
#
#     Database > Transactions > Entries (settle) > Departures (claim, fence) > Placing > Accepting > Store (upkeep)
#
# In the SQL, a + before a column keeps the planner from choosing an index for that column's sake. In a join, the other
# table's columns are named in full, as users may add columns of any name to email_queue.

DAMAGED = Outcome(Verdict.UNSAFE, "the stored message is damaged; delete this row, and have the mail sent anew")
BATCH = 500  # Rows to a transaction in bulk work, so that nobody waits long for the lock.
LASTING_EVENTS = ("failed", "expired", "uncertain")  # Counted in the database, so that a restart hides none.
SUSPECT_CRASHES = 2  # Mail in flight in this many crashes is tried alone,
GUILTY_CRASHES = 5  # and held at this many. From SUSPECT_CRASHES on, a crash counts only if it went alone.


class Lane(NamedTuple):
    """Waiting rows that are alike in how urgent they are and in which relays may take them."""

    rank: int  # In PRIORITIES.
    skipped: int  # How many of the route's relays have told these rows to slow down.
    route: str

    def __str__(self) -> str:
        return f"{self.rank} {self.skipped} {self.route}"

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(text: str) -> Lane:
        rank, skipped, route = text.split(" ", 2)
        return Lane(int(rank), int(skipped), route)


@functools.lru_cache(maxsize=256)
def first_lane(priority: str | None, route: str) -> str:
    return str(Lane(PRIORITIES.index(priority or "normal"), 0, route))


class Unplaced(NamedTuple):
    id: int
    mail_id: int | None
    crashes: int
    size: int  # Of `message`.
    accepted: float
    priority: str | None
    send_after: float | None


def _digest(*texts: str) -> bytes:
    return hashlib.sha256("\0".join(texts).encode()).digest()[:12]


def _require_effect(had_effect: bool) -> None:
    if not had_effect:
        raise Vetoed("a trigger on email_queue has skipped one of the daemon's writes")


def is_damaged(data: object) -> bool:
    """Stored mail has no NUL, and a page that has been overwritten almost surely does."""
    return not isinstance(data, bytes) or b"\0" in data


_AS_DAEMON = "daemon_writes = abs(daemon_writes) + 1"
_AT_REST = "state = 'queued' AND flight = 0"
_WAITING = f"{_AT_REST} AND lane = :lane"
_UNPLACED = f"{_AT_REST} AND lane IS NULL"
_IN_ORDER = "ORDER BY sender, turn, created, send_after"
_IN_ANY_STATE = f"state IN {tuple(state.value for state in State)}"  # It opens the indexes that begin with `state`.
_IS_PAUSED = "EXISTS (SELECT 1 FROM queue_note WHERE name = 'paused' AND value = 1)"
_PRIORITY = "nullif(lower(trim(priority)), '')"
_LONG_TEXT = "FROM email_text WHERE id = email_queue.id"


class Transactions(Database):
    """A connection, with the notes and the events of its transaction."""

    def __init__(self, router: Router, *, has_lock: bool = False, patience: float = 30) -> None:
        super().__init__(router.settings.queue.database, has_lock=has_lock, patience=patience)
        self.configure(router)
        self.lanes: set[str] = set()  # That this connection has put rows in, and has not since found empty.
        self.newly_placed: deque[tuple[int, Flow]] = deque(maxlen=BATCH)  # Rows that await their first offer.
        self.last_mail_size = 0
        self._last_turn = 0
        self._damaged: set[int] = set()  # Rows whose mail cannot be read.
        self._start_afresh()

    def configure(self, router: Router) -> None:
        self.router, self.queue = router, router.settings.queue

    def _start_afresh(self) -> None:
        """What holds for one transaction only."""
        self._events: list[Event] = []
        self._next_turns: dict[tuple[object, ...], int] = {}  # By lane and flow.
        self._sent: list[tuple[str, str, str | None, int, int]] = []  # See `record_sent`.
        self._changes_before, self._lanes_before = self._sqlite.total_changes(), set(self.lanes)

    def begin(self) -> None:
        self._all("BEGIN IMMEDIATE")
        self._start_afresh()

    def begin_as_daemon(self) -> None:
        """Write nothing once a file has gone: without the lock file, another daemon may own the rows in flight."""
        self.begin()
        try:
            while self._value("PRAGMA schema_version") != self._triggers_chosen_at:
                self.rollback()  # The change of triggers must not be undone with a transaction that fails.
                self._choose_triggers()
                self.begin()
            self.check_file()  # Under the write lock, so a successor's recovery comes after our commit.
        except Exception:
            self.rollback()
            raise

    def has_writes(self) -> bool:
        """Whether the transaction's commit will have anything to sync."""
        return self._sqlite.total_changes() > self._changes_before

    def commit(self) -> list[Event]:
        """Make the transaction durable, and return what happened in it."""
        self._all("COMMIT")
        return self._events

    def abandon(self) -> None:
        """End a transaction that has failed. The rows that it claimed are waiting again."""
        self.rollback()
        self.lanes |= self._lanes_before

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Let several reads share one lock."""
        self._all("BEGIN")
        try:
            yield
        finally:
            self.rollback()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """For all but the daemon's writer. What happens in it is left in a note, for the daemon to log."""
        self.begin()
        try:
            yield
            if self._events:
                self.set_notes({f"events {time.time_ns()}": json.dumps(self._events)})
            self.commit()
            self.check_file()
        finally:
            self.rollback()

    def take_left_events(self) -> None:
        for left in self._values("DELETE FROM queue_note WHERE name BETWEEN 'events 0' AND 'events :' RETURNING value"):
            self._events += [Event(*event[:3]) for event in json.loads(left)]

    def _record(self, name: str, fields: dict[str, object], recipients: int = 1) -> None:
        self._events.append(Event(name, fields, recipients))
        if name in LASTING_EVENTS:
            tally = "INSERT INTO queue_note VALUES (:name, :count) ON CONFLICT DO UPDATE SET value = value + :count"
            self._all(tally, name=f"count {name}", count=recipients)

    def notes(self) -> dict[str, Any]:
        return dict(self._all("SELECT name, value FROM queue_note"))

    def set_notes(self, notes: Mapping[str, object]) -> None:
        self._each("INSERT OR REPLACE INTO queue_note VALUES (?, ?)", notes.items())


class Entries(Transactions):
    """Reads rows for the policy, writes back what it decides, and removes what is finished."""

    _ENTRIES = f"""
        SELECT id, state, retry_count, unixepoch(last_try_time), {_raw("error")}, lane, due, backoffs, attempts, outage,
            resent, crashes, coalesce(symptoms, ''), coalesce(relay, ''), report_due,
            max(ifnull(unixepoch(created), 0), ifnull(unixepoch(send_after), 0), ifnull(unixepoch(reset_time), 0)),
            coalesce(unixepoch(send_after), 0), report_id, mail_id, coalesce({_PRIORITY}, 'normal'),
            {_raw("from_address")}, {_raw("to_address")}, coalesce(mailbox, ''), {_raw("subject")},
            coalesce((SELECT message_id FROM email_mail WHERE id = mail_id), '')
        FROM email_queue WHERE {_IDS}"""
    _SAVE = f"""
        UPDATE email_queue SET state = :state, retry_count = :retry_count, error = nullif(:error, ''),
            last_try_time = datetime(:last_try_time, 'unixepoch'), lane = :lane, due = :due, backoffs = :backoffs,
            attempts = :attempts, outage = :outage, resent = :resent, crashes = :crashes, symptoms = :symptoms,
            relay = :relay, report_due = :report_due, flight = 0, fenced = 0, {_AS_DAEMON}
        WHERE id = :id"""

    def entries(self, ids: Iterable[int], move: str | None = None) -> list[Entry]:
        """Those of the rows that still exist, and are in a state that the `move` can start from."""
        rows = (Entry._make(_decoded_row(row)) for row in self._by_id(self._ENTRIES, ids))
        return [row for row in rows if not move or row.state in MOVES[move]]

    def _save(self, rows: Sequence[Entry]) -> None:
        """This also takes the rows out of flight, and lifts their fences."""
        self._each(self._SAVE, (row._asdict() for row in rows))
        self.lanes.update(row.lane for row in rows if row.lane and row.state == State.QUEUED)

    def _update(self, ids: Iterable[int], assignments: str, **values: object) -> int:
        return self._change(f"UPDATE email_queue SET {assignments}, {_AS_DAEMON} WHERE {_IDS}", ids, **values)

    def _keep(self, mail_id: int | None, since: float) -> None:
        self._all("INSERT OR REPLACE INTO email_kept VALUES (:id, :since)", id=mail_id, since=since)

    def settle(self, outcomes: Mapping[int, Outcome], now: float, relay: str = "", failover: str = NO_LANE) -> None:
        """Record why each of these rows was not sent."""
        rows = self.entries(outcomes, "attempt")
        self.forget("email_seen", list(outcomes.keys() - {row.id for row in rows}))  # Deleted in flight.
        changed = [after_attempt(row, outcomes[row.id], relay, failover, now, self.queue) for row in rows]
        self._save(changed)
        for before, row in zip(rows, changed, strict=True):
            outcome = outcomes[row.id]
            if outcome is DAMAGED and row.mail_id:  # Or deleting the row would stumble on the damage too.
                self._keep(row.mail_id, NEVER)
            if outcome.verdict is Verdict.UNSAFE:
                self._record("held", {**row.fields(), "error": row.error})
            elif row._replace(state=before.state) != before:
                self._record_attempt(row, outcome)

    def _record_attempt(self, row: Entry, outcome: Outcome) -> None:
        name = str(row.state)
        if row.state == State.QUEUED:
            name = {Verdict.UNCERTAIN: "uncertain", Verdict.STRANDED: "stranded"}.get(outcome.verdict, "throttled")
        fields = {**row.fields(), "relay": row.relay, "step": outcome.step or "", "reply": outcome.text}
        fields |= {"tries": row.retry_count, "attempts": row.attempts}
        if row.due and row.state != State.FAILED:
            fields["next_try"] = log_time(row.due)
        self._record(name, fields)

    def undo_refusals(self, ids: Iterable[int], mark: str, now: float) -> None:
        """For refusals that have turned out to be part of a run. Their rows are now stranded."""
        rows = [each for row in self.entries(ids, "evidence") if (each := after_run(row, mark, now))]
        self._save(rows)
        for row in rows:
            self._record("stranded", {**row.fields(), "relay": row.relay, "reply": row.error})

    def _hold(self, rows: Sequence[Entry], why: str) -> None:
        self._update([row.id for row in rows], "state = 'held', error = :why, outage = 0, due = NULL", why=why)
        for row in rows:
            self._record("held", {**row.fields(), "error": why})

    def remove(self, ids: Sequence[int], outcome: str, reply: str | None = None) -> None:
        for row in self.entries(ids):
            if row.id in self._damaged:
                self._keep(row.mail_id, NEVER)
            with self._touching_mail_of(row.id):
                _require_effect(self._change(f"DELETE FROM email_queue WHERE {_IDS}", [row.id]) == 1)
        conclude = f"UPDATE email_history SET outcome = :outcome, reply = coalesce(:reply, reply) WHERE {_IDS}"
        self._change(conclude, ids, outcome=outcome, reply=reply)

    def replace_failed(self, id: int, why: str) -> None:
        self._save([row.requeued() for row in self.entries([id])])  # Which withdraws its report.
        self.remove([id], "deleted", why)

    @contextlib.contextmanager
    def _touching_mail_of(self, id: int) -> Iterator[None]:
        """SQLite writes no more in a transaction that has met damage, so the row is dealt with in the next."""
        try:
            yield
        except Damaged as error:
            if id in self._damaged:  # This row's mail is set aside already, so the damage is elsewhere.
                raise
            self._damaged.add(id)
            raise StoreError("a stored mail is damaged") from error

    def old_ids(self, table: str, before: float) -> list[int]:
        """The first ids from before a time, in a table whose ids, or whose index, follow its times."""
        has_index, moment = table in ("email_history", "email_kept"), sql_time(int(before))
        oldest = table if has_index else f"(SELECT id, time FROM {table} ORDER BY id LIMIT {4 * BATCH})"
        old = f"SELECT id FROM {oldest} WHERE time < :time ORDER BY time LIMIT {4 * BATCH}"
        return self._values(old, time=moment if table == "email_history" else before)

    def forget(self, table: str, ids: list[int]) -> None:
        """A statement keeps a copy in memory of each page that it frees, so kept mails go one by one."""
        for some in ([id] for id in ids) if table == "email_kept" else [sorted(ids)]:
            self._change(f"DELETE FROM {table} WHERE {_IDS}", some)

    def release_kept(self, most: int | None = None) -> None:
        self.forget("email_kept", self.old_ids("email_kept", time.time() - self.queue.keep_sent)[:most])


class Departures(Entries):
    """Mail on its way out: what waits, its claim, its fence, and the record that it was sent."""

    _SENDERS = f"""
        SELECT (SELECT min(sender) FROM email_queue WHERE {_WAITING} AND sender > :after),
            (SELECT min(sender) FROM email_queue WHERE {_WAITING})
        WHERE NOT {_IS_PAUSED}"""

    def senders(self, lane: str, after: str | None) -> Iterator[tuple[str, bool]]:
        """Each sender with mail in a lane, going once round from the one after this, and whether it is the only one."""
        seen: set[str | None] = {None}
        while found := self._all(self._SENDERS, lane=lane, after=after):
            following, first = found[0]
            if (sender := first if following is None else following) in seen:
                return
            yield sender, following is None and first == after
            seen.add(after := sender)

    def waiting(self, lane: str) -> list[int]:
        return self._values(f"SELECT id FROM email_queue WHERE {_WAITING} {_IN_ORDER} LIMIT {BATCH}", lane=lane)

    _NEXT_ROWS = f"FROM email_queue WHERE {_WAITING} AND sender = :sender {_IN_ORDER} LIMIT :limit"

    def waiting_from(self, lane: str, sender: str, limit: int) -> list[int]:
        return self._values(f"SELECT id {self._NEXT_ROWS}", lane=lane, sender=sender, limit=limit)

    def next_mails(self, lane: str, sender: str, limit: int) -> Iterable[int]:
        """Of the rows that `waiting_from` gives, the first of each mail, so that their jobs share no row."""
        first: dict[int, int] = {}
        for id, mail_id in self._all(f"SELECT id, mail_id {self._NEXT_ROWS}", lane=lane, sender=sender, limit=limit):
            first.setdefault(mail_id, id)
        return first.values()

    def never_offered(self, limit: int) -> list[Entry]:
        """The waiting rows, among so many of the newest, that no relay has heard of."""
        newest = self._values("SELECT id FROM email_queue ORDER BY id DESC LIMIT :limit", limit=limit)
        return [row for row in self.entries(newest, "placing") if row.lane and not row.attempts]

    def lanes_where(self, condition: str = _AT_REST) -> Iterator[str]:
        lane = ""
        while lane := self._value(f"SELECT min(lane) FROM email_queue WHERE {condition} AND lane > :lane", lane=lane):
            yield lane

    _RECIPIENT = "email_queue.id, to_address, coalesce(mailbox, ''), coalesce(symptoms, '')"
    _JOB = f"""
        SELECT mail.recipients, {_RECIPIENT}, sender, {_raw("subject")}, mail_id, mail.message_id, mail.accepted,
            mail.size, mail.eight_bit, mail.is_report, mail.head, mail.body, lane, crashes
        FROM email_queue LEFT JOIN email_mail AS mail ON mail.id = mail_id
        WHERE email_queue.id = :id AND +flight = 0 AND +lane NOTNULL"""
    _OF_MAIL = f"SELECT {_RECIPIENT} FROM email_queue WHERE mail_id = :mail_id AND +flight = 0 AND sender = :sender"
    _SIBLINGS = f"{_OF_MAIL} AND id >= :id AND +state = 'queued' AND +lane = :lane LIMIT :room"
    _ALL_SIBLINGS = f"{_OF_MAIL} AND +state IN ('queued', 'deferred')"

    def read_job(self, id: int, room: int) -> Job | None:
        """For a waiting row and up to so many of its mail's. Rows that cannot go as they are get moved instead."""
        if id in self._damaged:
            self.settle({id: DAMAGED}, time.time())
            return None
        with self._touching_mail_of(id):
            if not (found := self._all(self._JOB, id=id)):  # It was dealt with along with an earlier row.
                return None
        recipient_count, _, name, mailbox, symptoms, sender, subject, *facts = found[0]
        job, rows = Job({}, sender, decoded(subject), *facts), [(id, name, mailbox, symptoms)]
        if is_damaged(job.head) or is_damaged(job.body):
            self.settle({id: DAMAGED}, time.time())
            return None
        self.router.refresh()
        job.inbox = self.router.inbox_for(mailbox or name)
        if recipient_count > 1:  # The inbox of a redirect gets one copy, so all the rows that lead there go together.
            siblings = self._ALL_SIBLINGS if job.inbox else self._SIBLINGS
            rows = self._all(siblings, id=id, mail_id=job.mail_id, sender=sender, lane=job.lane, room=room)
        for id, name, mailbox, symptoms in rows:
            if not self.router.can_go(name, mailbox):
                self._update([id], "lane = NULL")  # The aliases have changed.
            elif not self.queue.redirect_to or self.router.inbox_for(mailbox or name) == job.inbox:
                job.rows[id] = Recipient(name, mailbox or name, symptoms)
        return job if job.rows else None

    def claim(self, ids: Sequence[int]) -> None:
        """Take rows in flight, so that recovery knows which rows a crash interrupted."""
        _require_effect(self._update(ids, "state = 'sending', flight = 1") == len(ids))

    def piece(self, mail_id: int, start: int) -> bytes | None:
        data = self._value("SELECT data FROM email_piece WHERE mail_id = :id AND start = :at", id=mail_id, at=start)
        if data and is_damaged(data):
            raise Damaged(DAMAGED.text)
        return cast("bytes | None", data)

    def fence(self, ids: Sequence[int]) -> bool:
        """Record that the dot is about to be written. False after a `hold`, `delete` or `pause` in flight."""
        may_go = f"{_IDS} AND +state = 'sending' AND NOT {_IS_PAUSED}"
        if not (is_fenced := self._change(f"UPDATE email_queue SET fenced = 1 WHERE {may_go}", ids) == len(ids)):
            _require_effect(not self._by_id(f"SELECT id FROM email_queue WHERE {may_go} AND NOT fenced", ids))
        return is_fenced

    def record_sent(self, job: Job, ids: Sequence[int], relay: str, now: float) -> None:
        """Note rows as sent. `delete_sent` deletes all such rows of a transaction together, which is a third quicker.

        The trigger `deleted` copies them to the history, and `_WAS_SENT` corrects their outcome there.
        """
        if self.queue.keep_sent or job.size > PIECE:
            self._keep(job.mail_id, now)
        reply = job.outcomes[ids[0]].text  # One dot has one reply.
        for first, last in _stretches(ids):
            self._sent.append((relay, reply, job.inbox, first, last))

    _WAS_SENT = """
        UPDATE email_history SET outcome = 'sent', attempts = attempts + 1, relay = ?, reply = ?,
            delivered_to = coalesce(?, delivered_to) WHERE id BETWEEN ? AND ?"""

    def delete_sent(self) -> None:
        if sent := self._sent:
            ids, self._sent = sorted([*range(first, last + 1) for _, _, _, first, last in sent]), []
            if self._change(f"DELETE FROM email_queue WHERE {_IDS} AND +flight = 1", ids) < len(ids):
                _require_effect(all(row.state != State.SENDING for row in self.entries(ids)))  # Or deleted in flight.
            self._each(self._WAS_SENT, sent)

    def commit(self) -> list[Event]:
        self.delete_sent()
        return super().commit()

    def record_offer(self, relay: str, recipients: int, now: float) -> None:
        self._each("INSERT INTO email_offer (time, relay, recipients) VALUES (?, ?, ?)", [(now, relay, recipients)])

    def offers(self, relay: str) -> list[tuple[float, int]]:
        return self._all("SELECT time, recipients FROM email_offer WHERE relay = :relay ORDER BY time", relay=relay)


class Placing(Departures):
    """Gives a queued row its mailbox, its lane and its turn."""

    _IDS_UNPLACED = f"SELECT id FROM email_queue WHERE {_UNPLACED}"
    _THAT_SENDER = "(SELECT from_address FROM email_queue WHERE id = :id)"
    _THAT_SUBJECT = "(SELECT subject FROM email_queue WHERE id = :id)"
    _OF_THAT_SENDER = f"{_IDS_UNPLACED} AND from_address IS {_THAT_SENDER}"
    _FIRST_IN_FLOW = f"{_OF_THAT_SENDER} AND subject IS {_THAT_SUBJECT} ORDER BY attempts, turn LIMIT 1"
    # The newest row, one of the next flow, and one of the next sender. SQLite would answer one comparison of pairs by
    # passing over the whole flow.
    _IN_OTHER_FLOWS = f"""
        SELECT ({_IDS_UNPLACED} ORDER BY id DESC), ({_OF_THAT_SENDER} AND subject > {_THAT_SUBJECT} ORDER BY subject),
            ({_IDS_UNPLACED} AND from_address > {_THAT_SENDER} ORDER BY from_address)"""
    _ABOUT_UNPLACED = f"""
        SELECT id, mail_id, crashes, coalesce(octet_length(message), (SELECT octet_length(message) {_LONG_TEXT}), 0),
            inserted, {_PRIORITY}, unixepoch(send_after)
        FROM email_queue WHERE {_IDS}"""

    def has_unplaced(self) -> bool:
        return bool(self._all(f"{self._IDS_UNPLACED} ORDER BY id LIMIT 1"))

    def unplaced(self, limit: int) -> list[Unplaced]:
        """The oldest. Behind a backlog, also the first of the newest flow and of some others, so that those pass it."""
        ids = self._values(f"{self._IDS_UNPLACED} ORDER BY id LIMIT :limit", limit=limit)
        if len(ids) == limit > 1:
            for other in filter(None, self._all(self._IN_OTHER_FLOWS, id=ids[0])[0]):
                ids += self._values(self._FIRST_IN_FLOW, id=other)
        return [Unplaced(*row) for row in self._by_id(self._ABOUT_UNPLACED, dict.fromkeys(ids))]

    _TURNS = f"""
        SELECT (SELECT min(turn) FROM email_queue WHERE {_WAITING} AND sender = :sender),
            (SELECT max(turn) FROM email_queue WHERE {_WAITING}
                AND from_address IS nullif(:sender, '') AND subject IS :subject AND attempts = :attempts)"""

    def _take_turns(self, lane: str, sender: str, subject: str, attempts: int, count: int) -> int:
        """Fair queueing: a row goes after its flow's last, and a new flow begins just after the sender's next row.

        Rows that have been offered before are a flow apart, so that they do not wait behind all the rest again.
        """
        flow, turn = (lane, sender, subject, attempts), self._last_turn + 1
        if flow in self._next_turns:
            turn = self._next_turns[flow]
        elif lane in self.lanes:
            ((first, last),) = self._all(self._TURNS, lane=lane, sender=sender, subject=subject, attempts=attempts)
            turn = (last or first or self._last_turn) + 1
        self._next_turns[flow] = turn + count
        self._last_turn = max(self._last_turn, turn + count)
        return turn

    def place(self, ids: Sequence[int], now: float) -> None:
        """For rows that are mail already."""
        self.router.refresh()
        rows, unfit = self.entries(ids, "placing"), {}
        stale = [row for row in rows if self.router.is_stale(row.recipient, row.mailbox)]
        for mail_id, group in itertools.groupby(stale, operator.attrgetter("mail_id")):
            ids = [*ids, *self._follow_aliases(mail_id, list(group))]
        for row in self.entries(ids, "placing") if stale else rows:
            try:
                self._place(row, now)
            except BadMail as error:
                unfit[row.id] = Outcome(Verdict.PERMANENT, str(error))
        self.settle(unfit, now)

    _PLACE = "lane = :lane, sender = :sender, from_address = nullif(:sender, ''), turn = :turn, due = NULL"

    def _place(self, row: Entry, now: float) -> None:
        sender = parse_author(row.from_address).address
        lane = first_lane(row.priority, self.router.required_route(sender))
        if problem := self.router.problem_with(row.recipient, row.mailbox):
            raise BadMail(problem)
        if row.send_after > now:
            self._save([row._replace(state=State.SCHEDULED, due=row.send_after)])
            return
        turn = self._take_turns(lane, sender, row.subject, row.attempts, 1)
        self._update([row.id], f"{self._PLACE}, outage = 0", lane=lane, sender=sender, turn=turn)
        self.lanes.add(lane)
        if not row.attempts:
            self.newly_placed.append((row.id, (sender, row.subject)))

    def _follow_aliases(self, mail_id: int | None, rows: Sequence[Entry]) -> list[int]:
        """Give each mailbox that these rows lead to one row, if it has never had one. Return the new rows' ids."""
        past = json.loads(self._value("SELECT mailboxes FROM email_mail WHERE id = :id", id=mail_id) or "[]")
        live = f"SELECT {_raw('coalesce(mailbox, to_address)')} FROM email_queue WHERE mail_id = :id"
        served, added = set(map(address_key, [*past, *map(decoded, self._values(live, id=mail_id))])), []
        served.difference_update(address_key(row.mailbox or row.recipient) for row in rows)
        for row in rows:
            found = {box: name for name in parse_recipients([row.recipient]) for box in self.router.mailboxes(name)}
            pairs = [(name, box) for box, name in found.items() if box != DISCARD and address_key(box) not in served]
            served.update(address_key(box) for _, box in pairs)
            name, box = pairs[0] if pairs else (row.recipient, next(iter(found), ""))
            # The duplicate guard remembers a deleted row only if it was fenced, so one about to go gets a fence.
            self._update([row.id], "to_address = :to, mailbox = :box, fenced = :goes", to=name, box=box, goes=not pairs)
            added += self._add_siblings(row.id, pairs[1:])
            if not pairs:
                why = "discarded by an alias" if box == DISCARD else "its mailbox has this mail under another name"
                self.remove([row.id], "deleted", why)
                self._record("discarded", {**row._replace(mailbox=box).fields(), "reason": why})
        remember = "UPDATE email_mail SET mailboxes = :served, recipients = :count WHERE id = :id"
        self._all(remember, id=mail_id, served=json.dumps(list(served)), count=len(served))
        return added

    # A content_type on a row without `message` shows that SQL made it.
    _SHARED = "state, flight, subject, from_address, mail_id, lane, sender, priority, send_after, created"
    _ADD_SIBLINGS = f"""
        INSERT INTO email_queue ({_SHARED}, to_address, mailbox, turn, daemon_writes, content_type)
        SELECT {_SHARED}, pair.value ->> 0, pair.value ->> 1, turn + pair.key + 1, -1,
            iif(message ISNULL, content_type, coalesce(content_type, 'text/plain'))
        FROM email_queue, json_each(:pairs) AS pair WHERE email_queue.id = :id RETURNING id"""

    def _add_siblings(self, id: int, pairs: Sequence[tuple[str, str | None]]) -> list[int]:
        """More rows like this one, for these recipients and mailboxes."""
        ids = [id]
        for some in itertools.batched(pairs, BATCH, strict=False):  # SQLite holds a statement's rows in memory.
            ids += sorted(self._values(self._ADD_SIBLINGS, id=ids[-1], pairs=json.dumps(some)))
        _require_effect(len(ids) == len(pairs) + 1)
        return ids[1:]


class Accepting(Placing):
    """Mail on its way in: it is stored once, and gets a row for each recipient that does not have it already."""

    def lane_for(self, mail: Mail) -> str | None:
        """The lane of a mail whose rows need none of the work of `place`."""
        self.router.refresh()
        route, is_due = self.router.route(mail.sender), (mail.send_after or 0) <= mail.accepted
        if route and is_due and all(map(self.router.is_plain, mail.recipients)):
            return first_lane(mail.priority, route)
        return None

    def accept(self, mail: Mail, client: str, *, place: bool = True, adopting: int | None = None) -> int:
        """Store a mail, and return its first row's id.

        Only the daemon may `place` rows. `adopting` is the SQL row that it was made from, which becomes the first.
        """
        if earlier := self._earlier_rows(mail):
            mail, earlier_id = self._without_duplicates(mail, client, earlier)
            if not mail.recipients:
                self.remove([] if adopting is None else [adopting], "deleted", f"a duplicate of {earlier_id}")
                return earlier_id
        lane = self.lane_for(mail) if place else None
        ids = self._add_rows(mail, self._add_mail(mail), client, lane, State.QUEUED, adopting)
        if self.queue.repeat_limit and not mail.is_report:
            self._hold_repeats(mail, ids, self.queue.repeat_limit)
        if lane:
            self.lanes.add(lane)
            self.newly_placed.append((ids[0], (mail.sender, mail.subject)))
        elif place:
            self.place(ids, mail.accepted)
        return ids[0]

    def accept_claimed(self, mail: Mail, client: str, lane: str) -> Job | None:
        """As `accept` and `claim`, but each row is written once. None, with nothing done, if a rule may apply to it."""
        has_rules = self.queue.repeat_limit or self.queue.redirect_to or self._may_have_users_triggers
        if has_rules or self._value(f"SELECT {_IS_PAUSED}") or self._earlier_rows(mail):
            return None
        mail_id = self._add_mail(mail)
        return Job.of(mail, mail_id, self._add_rows(mail, mail_id, client, lane, State.SENDING), lane)

    _COLUMNS = f"""
        SELECT {_raw("from_address")}, {_raw("to_address")}, {_raw("subject")}, {_raw("content_type")},
            CAST(coalesce(message, (SELECT message {_LONG_TEXT}), '') AS BLOB)
        FROM email_queue WHERE id = :id"""

    def columns(self, id: int) -> Columns:
        author, to, subject, content_type, text = (self._all(self._COLUMNS, id=id) or [(b"",) * 5])[0]
        return Columns(decoded(author), decoded(to), decoded(subject), decoded(content_type), text)

    def state_of(self, id: int) -> str | None:
        return cast("str | None", self._value("SELECT state FROM email_queue WHERE id = :id", id=id))

    def adopt(self, id: int, mail: Mail) -> None:
        """Store the mail that the intake has made of a row's `columns`."""
        if self.state_of(id) == State.SENDING:
            self.accept(mail, "sql", adopting=id)
        else:  # Held or deleted since it was claimed.
            self._save(self.entries([id]))

    _ADD_MAIL = """
        INSERT INTO email_mail (message_id, accepted, size, eight_bit, is_report, recipients, head, body, mailboxes)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"""

    def _add_mail(self, mail: Mail) -> int:
        size, count, body = mail.size, len(mail.recipients), memoryview(mail.body)
        self.last_mail_size = size
        self.delete_sent()  # First, so that this mail can have their pages.
        if size > PIECE:  # secure_delete zeroes freed pages, unless the same transaction fills them again.
            self.release_kept(most=1)
        facts = (mail.message_id, max(mail.accepted, mail.send_after or 0), size, mail.eight_bit, mail.is_report, count)
        mailboxes = json.dumps(mail.recipients) if count > 1 else None
        mail_id = self._insert(self._ADD_MAIL, (*facts, mail.head, body[:PIECE], mailboxes))
        for at in range(PIECE, len(body), PIECE):
            self._insert("INSERT INTO email_piece VALUES (NULL, ?, ?, ?)", (mail_id, at, body[at : at + PIECE]))
        return mail_id

    _ADD_ROW = """
        INSERT INTO email_queue (state, flight, from_address, sender, to_address, subject, mail_id, lane, turn,
            priority, send_after, created, inserted, daemon_writes)
        VALUES (:state, :state = 'sending', nullif(:sender, ''), :sender, :to, :subject, :mail_id, :lane, :turn,
            :priority, :send_after, :created, :inserted, -1)"""
    _ADOPT = f"""
        {Placing._PLACE}, state = :state, flight = 0, to_address = :to, mail_id = :mail_id, priority = :priority,
        send_after = :send_after, crashes = 0,
        content_type = iif(message ISNULL, coalesce(content_type, 'text/plain'), content_type)"""

    def _add_rows(
        self, mail: Mail, mail_id: int, client: str, lane: str | None, state: State, adopting: int | None = None
    ) -> list[int]:
        sender, recipients = mail.sender, mail.recipients
        values = {
            "state": state,
            "to": recipients[0],
            "sender": sender,
            "mail_id": mail_id,
            "lane": lane,
            "turn": lane and self._take_turns(lane, sender, mail.subject, 0, len(recipients)),
            "priority": mail.priority,
            "send_after": mail.send_after and sql_time(int(mail.send_after) if lane else math.ceil(mail.send_after)),
            "subject": mail.subject,
            "created": sql_time(int(mail.accepted)),
            "inserted": mail.accepted,
        }
        if adopting is None:
            ids = [self._insert(self._ADD_ROW, values)]
        else:
            self._update(ids := [adopting], self._ADOPT, **values)
            self._damaged.discard(adopting)  # It has been given new text.
            self.forget("email_text", ids)
            self.forget("email_seen", ids)  # A program may give the id of a mail that has left no history.
        if len(recipients) > 1:
            ids += self._add_siblings(ids[0], [(to, None) for to in recipients[1:]])
        if mail.digest and self.queue.duplicate_window:
            seen = ((id, mail.accepted, mail.digest, _digest(to)) for id, to in zip(ids, recipients, strict=True))
            self._each("INSERT OR IGNORE INTO email_seen (id, time, digest, recipient) VALUES (?, ?, ?, ?)", seen)
        for at in range(0, len(ids), BATCH):
            some = recipients[at : at + BATCH]
            fields = log_fields(ids[at], sender, ",".join(some), mail.message_id)
            self._record("accepted", {**fields, "size": mail.size, "client": client}, len(some))
        if mail.broke_signature:
            self._record("signature_broken", {"id": ids[0], "message_id": mail.message_id, "by": "repair"})
        return ids

    def _insert(self, sql: str, values: Any) -> int:
        self._each(sql, [values])
        _require_effect(self._sqlite.changes() == 1)
        return self._sqlite.last_insert_rowid()

    _EARLIER = """
        SELECT seen.recipient, seen.id, state = 'failed' AND mailbox ISNULL
        FROM email_seen AS seen LEFT JOIN email_queue USING (id) WHERE seen.digest = :digest AND seen.time > :since"""

    def _earlier_rows(self, mail: Mail) -> list[Any]:
        """What the duplicate guard remembers of this very mail."""
        if not (mail.digest and self.queue.duplicate_window):
            return []
        return self._all(self._EARLIER, digest=mail.digest, since=mail.accepted - self.queue.duplicate_window)

    def _without_duplicates(self, mail: Mail, client: str, earlier_rows: list[Any]) -> tuple[Mail, int]:
        """The mail for those recipients that do not have it already, and the id of an earlier copy."""
        earlier = {recipient: (id, has_failed) for recipient, id, has_failed in earlier_rows}
        fresh, earlier_id = [], 0
        for recipient in mail.recipients:
            id, has_failed = earlier.get(_digest(recipient), (0, False))
            fields = {**log_fields(id, mail.sender, recipient, mail.message_id), "client": client}
            if has_failed:
                self.replace_failed(id, "replaced by the same mail, submitted again")
                self._record("replaced", fields)
            elif id:
                self._record("duplicate", fields)
                earlier_id = earlier_id or id
                continue
            fresh.append(recipient)
        return mail._replace(recipients=fresh), earlier_id

    def _hold_repeats(self, mail: Mail, ids: Sequence[int], rate: Rate) -> None:
        error = f"repeat_limit: more than {rate.limit} in {rate.seconds:g}s with this sender, recipient and subject"
        repeats = "SELECT count(*) FROM email_repeat WHERE digest = :digest AND time > :since"
        for row in self.entries(ids):
            digest = _digest(mail.sender, row.recipient, mail.subject)
            if self._value(repeats, digest=digest, since=mail.accepted - rate.seconds) < rate.limit:
                self._insert("INSERT INTO email_repeat (time, digest) VALUES (?, ?)", (mail.accepted, digest))
            else:
                self._hold([row], error)


class Store(Accepting):
    """The whole store. It adds the upkeep: what a start, new settings and the passing of time do to rows."""

    def recover(self, now: float) -> None:
        """Deal with the rows that the previous process left in flight."""
        self._last_turn = int(now * 10**6)  # After those of every earlier process.
        self.lanes.update(self.lanes_where())
        is_fenced = dict(self._all(f"SELECT id, fenced FROM email_queue WHERE {_IN_ANY_STATE} AND flight = 1"))
        stopped = Outcome(Verdict.UNCERTAIN, "the process stopped before it had recorded the relay's reply", Step.DOT)
        alone = self.notes().get("alone")
        for row in self.entries(is_fenced):
            is_blamed = row.crashes < SUSPECT_CRASHES or alone == mail_key(row.id, row.mail_id)
            crashes = row.crashes + 1 if is_blamed else row.crashes
            if is_fenced[row.id]:
                self.settle({row.id: stopped}, now)
                for relay in self.router.settings.routes.get(self.router.route(row.from_address) or "", ()):
                    self.record_offer(relay.label, 1, now)
                continue
            self._save([after_attempt(row._replace(crashes=crashes), UNTRIED, "", NO_LANE, now, self.queue)])
            if crashes >= GUILTY_CRASHES:
                self._hold([row], f"the process crashed {GUILTY_CRASHES} times while handling this mail")

    def apply_settings(self) -> None:
        """Bring the rows into line with settings that differ from those last in force."""
        queue, notes, routes = self.queue, self.notes(), self.router.settings.routes
        relays = {route: len(relays) for route, relays in sorted(routes.items())}
        routing = json.dumps([relays, [] if list(routes) == [ANY_SENDER] else [queue.default_from, host_name()]])
        timing = json.dumps([queue.retry_delay, queue.max_tries, queue.keep_failed])
        if notes.get("routing") != routing:
            self._all("UPDATE email_queue SET lane = NULL WHERE lane NOTNULL")
        if notes.get("timing") != timing:
            self._all(f"UPDATE email_queue SET due = {UNKNOWN_DUE} WHERE state IN ('deferred', 'failed')")
        redirect = self._follow_redirect(*json.loads(notes.get("redirect", "[null, 0, []]")))
        new = {"routing": routing, "timing": timing, "redirect": redirect, "keeps history": int(queue.keep_history > 0)}
        self.set_notes({name: value for name, value in new.items() if notes.get(name) != value})

    def _follow_redirect(self, inbox: str | None, last_id: int, exceptions: Sequence[str]) -> str:
        """Given the redirect that was in force, the last id from before it and its exceptions, return the new ones."""
        if not inbox:
            last_id = self._value("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'email_queue'")
        elif not self.queue.redirect_to:
            why = f"it was accepted while mail was redirected to {inbox}; `release` sends it to its real recipient"
            later = f"SELECT id FROM email_queue WHERE id > :id ORDER BY id LIMIT {BATCH}"
            while ids := self._values(later, id=last_id):
                rows, last_id = self.entries(ids, "hold"), ids[-1]
                self._hold([row for row in rows if not is_among(row.mailbox or row.recipient, exceptions)], why)
        return json.dumps(
            [self.queue.redirect_to, last_id if self.queue.redirect_to else 0, self.queue.redirect_except]
        )

    _CORRECT_TIMES = f"""
        UPDATE email_queue SET due = {UNKNOWN_DUE}
            WHERE due NOTNULL AND state IN ('queued', 'scheduled', 'deferred', 'failed') AND last_try_time > :text;
        UPDATE email_queue SET due = {UNKNOWN_DUE} WHERE state = 'queued' AND due > :now + {REFUSAL_BACKOFF.longest};
        UPDATE email_queue SET report_due = 0 WHERE report_due > :now + {RECENT_FAILURE};
        UPDATE email_queue SET created = :text, reset_time = NULL, {_AS_DAEMON}
            WHERE {_IN_ANY_STATE} AND created > :text;
        UPDATE email_history SET time = :text WHERE time > :text;
        UPDATE email_kept SET time = :now WHERE time > :now AND time < {NEVER};
        UPDATE email_seen SET time = :now WHERE time > :now;
        UPDATE email_repeat SET time = :now WHERE time > :now;
        UPDATE email_offer SET time = :now WHERE time > :now"""

    def correct_times(self, now: float) -> None:
        """What was written while the clock was fast must not wait for that time to come again."""
        self._all(self._CORRECT_TIMES, now=now + 1, text=sql_time(int(now + 1)))

    # Chores: each is a cheap search for a batch of ids, and an action on it

    def _batch(self, condition: str, **values: object) -> list[int]:
        return sorted(self._values(f"SELECT id FROM email_queue WHERE {condition} LIMIT {BATCH}", **values))

    def due(self, state: State, now: float) -> list[int]:
        return self._batch("state = :state AND due <= :now", state=state, now=now)

    def wake(self, ids: list[int], now: float) -> None:
        rows = {row: after_wait(row, now, self.queue) for row in self.entries(ids, "time")}
        self._save([row for row in rows.values() if row])
        for before, row in rows.items():
            if row and row.state == State.FAILED and before.state != State.FAILED:
                self._record_attempt(row, Outcome(Verdict.TEMPORARY, row.error))
        if expired := [before for before, row in rows.items() if not row]:
            self.remove([row.id for row in expired], "expired")
            LOG.add(Event("expired", {**row.fields(), "error": row.error}) for row in expired)
            LOG.flush()  # Before the commit, as there may be no history.
            self._record("expired", {}, len(expired))
            self.set_notes({"last expired": now})

    def spent_on_outage(self, routes: Sequence[str]) -> list[int]:
        """Rows of these routes, or of none, whose last try was spent on an outage."""
        lanes = [lane for lane in self.lanes_where("outage = 1") if Lane.of(lane).route in routes]
        in_lane = "outage = 1 AND +state IN ('deferred', 'failed') AND lane IS :lane"
        return sorted([*self._batch(in_lane, lane=lane) for lane in (None, *lanes)])

    def revive(self, ids: list[int], now: float) -> None:
        """Unlike an operator's reset, this keeps `backoffs` and `symptoms`: what relays have said of a row stands."""
        anew = "state = 'queued', retry_count = 0, last_try_time = NULL, outage = 0, lane = NULL, due = NULL"
        self._update(ids, f"{anew}, reset_time = :time", time=sql_time(int(now)))
        self._record("revived", {"rows": len(ids)})

    def unreported(self, now: float) -> list[int]:
        return self._batch("report_due <= :now", now=now)

    def head(self, row: Entry) -> bytes | None:
        if row.id in self._damaged:
            return None
        with self._touching_mail_of(row.id):
            return cast("bytes | None", self._value("SELECT head FROM email_mail WHERE id = :id", id=row.mail_id))

    def record_report(self, ids: Sequence[int], report: Mail | None) -> None:
        queued = self.entries([self.accept(report, f"report:{ids[0]}")]) if report else []
        self._update(ids, "report_due = NULL, report_id = :report", report=queued[0].mail_id if queued else 0)

    def history_to_spare(self) -> list[int]:
        """The newest thousand stay, as they take too little room to matter."""
        latest = self._value("SELECT unixepoch(time) FROM email_history ORDER BY time DESC LIMIT 1 OFFSET 1000")
        return self.old_ids("email_history", latest + 1) if latest else []


# ======================================================================================================================
# WRITER: one transaction and one fsync for all the operations that wait, and the disk space that they need.
# ======================================================================================================================

ACCEPT_PATIENCE = 90  # A client should hear from us within two minutes (RFC 6409 5.3).
QUICK_COMMIT = 0.001  # Seconds.
SMALL_MAIL = 16_000  # Bytes that add little to a commit's time.
SMALL_BATCH = 5  # Operations: about what one client and its mail's worker ask for.
LINGER = 0.002  # The shortest wait that the event loop's timers can be trusted with.


class Disk:
    """Room on the queue's file system. Sending needs some too: a fence is a write."""

    def __init__(self, database: Path) -> None:
        self.folder, self._reserve = database.parent, Path(f"{database}-reserve")
        self._handle = os.open(self.folder, os.O_RDONLY)  # It still answers if the folder is removed.
        weakref.finalize(self, os.close, self._handle)
        self._size = self._spare = 0
        self._measured = 0.0

    def spare(self) -> int:
        """The free bytes beyond the margin that sending needs."""
        if (now := time.monotonic()) - self._measured > 0.005:  # Little can be written in that time.
            disk = os.statvfs(self._handle)
            self._size, self._measured = disk.f_blocks * disk.f_frsize, now
            self._spare = disk.f_bavail * disk.f_frsize - min(64 * 2**20, self._size // 3)
        return self._spare

    def has_room(self, size: int = 0) -> bool:
        """A mail is on disk up to three times: in the spool, the WAL and the database."""
        return self.spare() >= 3 * size

    def shortfall(self, max_size: int) -> int:
        """The bytes to be freed so that no mail need be refused soon."""
        spare = self.spare()
        return max(min(3 * max_size, self._size // 10) - spare, 0)

    def keep_reserve(self) -> None:
        """Set some space aside, to go on sending with if something else fills the disk."""
        spare, size = self.spare(), min(4 * 2**20, self._size // 16)
        if not self._reserve.exists() and spare >= 3 * size:
            with contextlib.suppress(OSError), self._reserve.open("wb") as file:
                # Zeros take no room on a file system that compresses. One buffer would stay in the process's memory.
                file.writelines(os.urandom(size // 32) for _ in range(32))

    def spend_reserve(self) -> None:
        with contextlib.suppress(OSError):
            self._reserve.unlink()


@dataclass(slots=True)
class Operation:
    call: Callable[[], Any]
    future: asyncio.Future[Any]
    submitted: float
    is_essential: bool = False
    has_client: bool = False  # Who waits for its reply, and is then likely to send more.
    goes_alone: bool = False  # Its batch has failed, and it may be the cause.
    result: object = None

    def succeed(self) -> None:
        if not self.future.done():
            self.future.set_result(self.result)

    def fail(self, error: Exception) -> None:
        if not self.future.done():
            self.future.set_exception(error)


class Rider(Protocol):
    """Work that rides along in every transaction, after the operations."""

    def before_commit(self) -> None: ...
    def after_commit(self, succeeded: bool) -> None: ...


class Writer:
    """Runs the daemon's writes: its own in the order given, and then new mail, which can reuse sent mail's pages.

    Statements run on the event loop, where they are quick, and the COMMIT in a thread. Whatever is submitted during
    one COMMIT shares the next, so the batches grow with the load. Under a light load on a quick disk, the thread
    would cost more than the COMMIT, and is left out.
    """

    def __init__(self, store: Store, disk: Disk, publish: Publish) -> None:
        self._store, self._disk, self._publish = store, disk, publish
        self._loop = asyncio.get_running_loop()
        self._thread, self._lock = ThreadPoolExecutor(1, "commit"), asyncio.Lock()
        self._waiting: deque[Operation] = deque()
        self._wanted = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._commit_time = 2 * QUICK_COMMIT  # A moving average. The disk counts as slow until it shows otherwise.
        self._sync_time = 0.0  # What any commit costs: the least that a small one has lately taken.
        self._answered = self._last_client = 0.0  # When a commit last answered clients, and when one last came.
        self._clients = self._awaited = 0  # How many wait now, and how many have been answered and not come back.
        self._clients_are_prompt = False
        self._busy_since: float | None = None
        self._blocked_since: float | None = None
        self._complaints: dict[str, float] = {}  # When each cause was last logged.

    @property
    def is_blocked(self) -> bool:
        return self._blocked_since is not None

    @property
    def is_hung(self) -> bool:
        return time.monotonic() - (self._busy_since or math.inf) > 1

    def must[T](self, call: Callable[[], T]) -> asyncio.Future[T]:
        """Run an operation that is never dropped, however long the store stays locked or full."""
        return self._submit(Operation(call, self._loop.create_future(), 0, is_essential=True))

    def may[T](self, call: Callable[[], T], *, has_client: bool = False) -> asyncio.Future[T]:
        """Run an operation that may fail, and that is dropped if its caller leaves before its turn."""
        now = time.monotonic()
        if has_client:
            self._clients, self._awaited = self._clients + 1, self._awaited - 1
            self._clients_are_prompt = now - max(self._answered, self._last_client) < max(self._commit_time, 2 * LINGER)
            self._last_client = now
        return self._submit(Operation(call, self._loop.create_future(), now, has_client=has_client))

    def request_transaction(self) -> None:
        """So that the rider can do its work, even if no operation waits."""
        if not self._waiting:
            self.must(lambda: None)

    def _submit(self, operation: Operation) -> asyncio.Future[Any]:
        self._waiting.append(operation)
        if (operation.has_client or len(self._waiting) == 1) and not self._wanted.is_set():
            self._schedule()
        return operation.future

    def _schedule(self) -> None:
        """Wait a little for the clients that were just answered, or each would wait out a commit that it just missed.

        Without this, the slow-disk benchmarks run at half the speed.
        """
        if self._timer:
            self._timer.cancel()
        patience = self._sync_time / 2 if self._clients else max(self._sync_time, LINGER)
        left = max(self._answered, self._last_client) + patience - time.monotonic()
        if self._clients_are_prompt and self._awaited > 0 and left > LINGER / 4:
            self._timer = self._loop.call_later(left, self._wanted.set)
        else:
            self._wanted.set()

    async def run(self, rider: Rider) -> None:
        try:
            while await self._wanted.wait():
                try:
                    async with self._lock:
                        await self._commit_batch(rider)
                except StoreError as error:
                    await self._wait_out(error)
                self._wanted.clear()
                if self._waiting:
                    self._schedule()
                else:
                    self._blocked_since = None
        finally:
            self._thread.shutdown()

    async def _commit_batch(self, rider: Rider) -> None:
        if not self._waiting:
            return
        self._store.fit_wal(self._disk.spare(), self._store.last_mail_size)
        self._store.begin_as_daemon()
        batch = [self._waiting.popleft()]
        while self._waiting and not (batch[0].goes_alone or self._waiting[0].goes_alone):
            batch.append(self._waiting.popleft())
        clients, self._clients = self._clients, 0
        try:
            for operation in sorted(batch, key=operator.attrgetter("has_client")):
                if operation.is_essential or not operation.future.cancelled():
                    operation.result = operation.call()
            if not batch[0].goes_alone:
                rider.before_commit()
            self._store.delete_sent()  # Here, as in the thread each of its statements would wait for the GIL.
            is_few = len(batch) <= SMALL_BATCH
            commit = functools.partial(self._commit, is_few and self._store.last_mail_size < SMALL_MAIL)
            events = commit() if is_few and self._commit_time < QUICK_COMMIT else await self._in_thread(commit)
        except Exception as error:
            self._store.abandon()
            rider.after_commit(False)
            self._fail(batch, error)
            return
        self._store.check_file()  # Before anyone is told that anything is safe.
        self._blocked_since = None
        if clients:
            self._answered, self._awaited = time.monotonic(), clients
        self._publish(events)
        LOG.flush()
        for operation in batch:  # The clients first, as the next commit waits for them.
            if operation.has_client:
                operation.succeed()
        rider.after_commit(True)
        for operation in batch:
            operation.succeed()

    def _commit(self, is_small: bool) -> list[Event]:
        began, has_writes = time.monotonic(), self._store.has_writes()
        events = self._store.commit()
        took = time.monotonic() - began
        self._commit_time += (took - self._commit_time) / 16
        if is_small and has_writes:
            self._sync_time = min(took, 1.1 * self._sync_time or took)
        return events

    async def _in_thread[T](self, call: Callable[[], T]) -> T:
        self._busy_since = time.monotonic()
        try:
            return await self._loop.run_in_executor(self._thread, call)
        finally:
            self._busy_since = None

    def _fail(self, batch: list[Operation], error: Exception) -> None:
        """Find the operation at fault, so that it fails alone. A savepoint would not contain a full disk."""
        operation = batch[0]
        if not operation.goes_alone:
            self._waiting.extendleft(reversed(batch))
            for each in batch:
                each.goes_alone = True
        elif not operation.is_essential:
            operation.fail(error)
        elif isinstance(error, Vetoed):  # It waits aside, so that it stops only its own mail.
            self._loop.call_later(1, self._submit, operation)
            self.complain(error)
        else:
            self._waiting.appendleft(operation)
            raise error
        if isinstance(error, DiskFull):
            self._make_room()

    def complain(self, error: StoreError) -> None:
        """A cause that lasts is logged once a minute."""
        now = time.monotonic()
        self._complaints = {cause: when for cause, when in self._complaints.items() if now - when < 60}
        if str(error) not in self._complaints:
            self._complaints[str(error)] = now
            log("store_waiting", error=error)

    def _make_room(self) -> None:
        self._disk.spend_reserve()
        with contextlib.suppress(StoreError):
            self._store.empty_wal()

    async def _wait_out(self, error: StoreError) -> None:
        now = time.monotonic()
        self._blocked_since = self._blocked_since or now
        if now - self._blocked_since > 1:
            self.complain(error)
        if is_full := isinstance(error, DiskFull):
            async with self._lock:
                self._make_room()
        for operation in list(self._waiting):
            if not operation.is_essential and (is_full or now - operation.submitted > ACCEPT_PATIENCE):
                self._waiting.remove(operation)
                operation.fail(error)
        await asyncio.sleep(min(max((now - self._blocked_since) / 20, 0.001), 0.25))

    async def tidy(self, *, shrink: bool) -> bool:
        """Leave no old text in the WAL, and give free pages back, between transactions. False if kept from it."""

        async def locked[T](call: Callable[[], T]) -> T:
            async with self._lock:
                return await self._in_thread(call)

        def step[T](call: Callable[[], T]) -> Awaitable[T]:
            return asyncio.shield(locked(call))  # A thread cannot be cancelled, so neither can its hold on the lock.

        with contextlib.suppress(StoreError, Damaged):
            while shrink and await step(self._store.empty_wal) and await step(self._store.shrink):
                await asyncio.sleep(0.02)
        with contextlib.suppress(StoreError, Damaged):
            if self._disk.has_room() and await step(self._store.empty_wal):  # Or each try would lengthen the WAL.
                await step(self._store.scrub)
        with contextlib.suppress(StoreError):
            return await step(self._store.empty_wal)
        return False


# ======================================================================================================================
# SCHEDULER: which mail goes next, to which relay, and which chores are due. It does no network I/O.
# ======================================================================================================================

# Each relay: when it is used, probed or left alone, and who is at fault when it refuses mail.

MAX_TRANSACTION_RECIPIENTS = 50  # Amazon SES takes no more, and says so only after the dot. See also `Wire`.
RUN_LENGTH, LONGEST_RUN = 3, 20
UNCERTAIN_RUN_LIMIT = 3
EARLY_PROBES = Rate(10, HOUR)  # Refused probes that new mail may bring forward.
RESERVED_PROBES = 3  # Of EARLY_PROBES, kept for mail that comes after the stop began, in a flow not yet refused.
EARLY_PROBE_GAP, EARLY_PROBE_WITHIN = 10, 20  # Seconds since the last refusal, or else since the mail came.
PROBE_CANDIDATES = 20  # Rows of each sender, and one more for each refused probe.
MOST_NEW_ROWS = 100  # That a stop remembers as possible probes.
IDLE_PROBE_INTERVAL = 900
FEWER_CONNECTIONS_FOR = 60
SILENCE = 10  # Seconds without a reply after which a connection no longer counts as working.
PASSED_OVER_LIMIT = 9  # A lane goes next once it has waited for this many jobs, whatever its priority.


class Clock(Protocol):
    """The `time` module. Rows hold its `time`, and relays its `monotonic`."""

    def time(self) -> float: ...
    def monotonic(self) -> float: ...


class Health(enum.StrEnum):
    """A relay's state. Whatever it is, a `Stop` can hold some or all mail back as well."""

    UNKNOWN = enum.auto()
    UP = enum.auto()
    DOWN = enum.auto()
    PAUSED = enum.auto()  # It gets one mail after each pause, until it takes one.


class News(enum.Enum):
    CONNECTED = enum.auto()
    UNREACHABLE = enum.auto()
    NEEDS_A_PAUSE = enum.auto()  # It names a quota during the set-up, or leaves mail uncertain again and again.
    TOOK_MAIL = enum.auto()


TRANSITIONS = {  # A state that is not listed stays as it is.
    News.CONNECTED: {Health.UNKNOWN: Health.UP, Health.DOWN: Health.UP},
    News.UNREACHABLE: dict.fromkeys(Health, Health.DOWN),
    News.NEEDS_A_PAUSE: dict.fromkeys(Health, Health.PAUSED),
    News.TOOK_MAIL: {Health.PAUSED: Health.UP},
}


class Refused(NamedTuple):
    """A job's part in a run."""

    serial: int
    mail_id: int
    flow: Flow
    envelope_sender: str
    rows: dict[int, str]  # With their mailboxes.
    outcome: Outcome
    is_new: bool  # It has not been refused in this way before.
    heard: float


def run_length(run: Iterable[Refused]) -> int:
    """Different mails, to different recipients."""
    mails: set[int] = set()
    mailboxes: set[str] = set()
    for each in run:
        if each.is_new and each.mail_id not in mails and not mailboxes.issuperset(each.rows.values()):
            mails.add(each.mail_id)
            mailboxes.update(each.rows.values())
    return len(mails)


@dataclass(eq=False)
class Stop:
    """A run has shown that a relay refuses one envelope sender, or all, and so only probes go there.

    It ends when a probe is taken, or when no mail needs it any more.
    """

    symptom: str
    fails_over: bool  # Its mail may use the next relay.
    is_slow_down: bool
    refusals: int = 0  # Of the probes that fell due by themselves.
    serial: int = 0  # Of the run's first job. Only a later job that is taken proves anything.
    probe: Job | None = None
    probe_is_early: bool = False
    probe_at: float = 0.0
    last_refusal: float = -math.inf
    needed_until: float = 0.0  # 0 until the scheduler's first look at it.
    flows: set[Flow] = dataclasses.field(default_factory=set)  # Those refused,
    domains: set[str] = dataclasses.field(default_factory=set)  # and the domains that they were for.
    new_rows: dict[int, float] = dataclasses.field(default_factory=dict)  # The latest, and when they came.
    early_refusals: deque[float] = dataclasses.field(default_factory=lambda: deque(maxlen=EARLY_PROBES.limit))

    @classmethod
    def after(cls, run: Sequence[Refused]) -> Stop:
        outcome = run[-1].outcome
        # One flow's 5xx at the end of data may be about its content, which must not endanger the spare's account.
        may_be_content = outcome.verdict is Verdict.PERMANENT and outcome.step is Step.DOT
        fails_over = not may_be_content or len({each.flow for each in run}) > 1
        stop = cls(outcome.symptom, fails_over, outcome.verdict is Verdict.SLOW_DOWN)
        stop.serial = min(each.serial for each in run)
        for each in run:
            stop.note(each)
        return stop

    def next_usual_probe(self) -> float:
        if self.probe:  # If the probe in flight gets no reply, another follows.
            return max(self.probe_at, self.probe.claimed + max(SILENCE, REFUSAL_BACKOFF.delay(self.refusals + 1)))
        return self.probe_at

    def next_probe(self) -> float:
        if not self.new_rows:
            return self.next_usual_probe()
        early = min(self.last_refusal + EARLY_PROBE_GAP, min(self.new_rows.values()) + EARLY_PROBE_WITHIN)
        if self.probe:
            early = max(early, self.probe.claimed + SILENCE)
        if len(self.early_refusals) == EARLY_PROBES.limit:
            early = max(early, self.early_refusals[0] + EARLY_PROBES.seconds)
        return min(early, self.next_usual_probe())

    def note_new_row(self, id: int, now: float, *, is_promising: bool) -> None:
        """Let a new row bring a probe forward. More of a refused newsletter must not use up all such probes."""
        spent = sum(now - when < EARLY_PROBES.seconds for when in self.early_refusals)
        if is_promising or spent + len(self.new_rows) < EARLY_PROBES.limit - RESERVED_PROBES:
            self.new_rows.setdefault(id, now)
        if len(self.new_rows) > MOST_NEW_ROWS:
            del self.new_rows[next(iter(self.new_rows))]

    def note(self, refused: Refused) -> None:
        self.flows.add(refused.flow)
        self.domains.update(map(domain_of, refused.rows.values()))

    def begin_probe(self, job: Job, id: int) -> None:
        is_early = job.claimed < self.next_usual_probe()
        if self.probe:  # Its silence counts as a refusal, so that the delay grows.
            self.refuse_probe(self.probe.claimed)
        self.probe, self.probe_is_early = job, is_early
        if self.new_rows.pop(id, None) is None and is_early:
            self.new_rows.clear()  # None of the new rows is waiting any more.

    def refuse_probe(self, now: float) -> None:
        self.last_refusal = now
        if self.probe_is_early:
            self.early_refusals.append(now)
        else:
            self.refusals += 1
            self.probe_at = now + REFUSAL_BACKOFF.delay(self.refusals)


class Relay:
    """What is known of one relay. Its times are monotonic."""

    def __init__(self, settings: RelaySettings, clock: Clock, publish: Publish) -> None:
        self.settings, self._clock, self._publish = settings, clock, publish
        self.state = Health.UNKNOWN
        self.why_down = UNTRIED
        self.last_error, self.last_error_time = "", 0.0
        self.was_tried = False  # Since the start, a jump of the clock, or an operator's `retry` while it was down.
        self.probe_at = self.resume_at = 0.0  # When to connect, with or without mail; when a pause ends.
        self.crowded_at = -math.inf  # When it last refused one connection more.
        self.jobs: set[Job] = set()
        self._last_taken = 0  # The serial of the latest job that it took.
        self._uncertain_run = 0
        self.stops: dict[str, Stop] = {}  # By envelope sender, or ANY_SENDER.
        self._runs: dict[str, list[Refused]] = {}  # By envelope sender too.
        self._unexplained: deque[Refused] = deque(maxlen=200)  # Refusals after which no job has been taken.
        self._disproofs: dict[str, tuple[int, float]] = {}  # By symptom: how often a taken mail has followed, and when.
        self.passed_over: Counter[str] = Counter()  # By lane.
        self.last_sender: dict[str, str] = {}  # By lane.
        self._failures: Counter[Backoff] = Counter()
        self._up_since, self._ceiling = 0.0, 0
        self._offers: deque[tuple[float, int]] = deque()  # When recipients in the rate's window were finished.
        self._offered = 0

    def log(self, event: str, **fields: object) -> None:
        self._publish([Event(event, {"relay": self.settings.label, **fields})])

    def note_error(self, outcome: Outcome) -> None:
        self.last_error, self.last_error_time = str(outcome), self._clock.time()

    def learn(self, news: News, outcome: Outcome = UNTRIED, began: float | None = None) -> None:
        """A delay runs from when the attempt `began`, so that a stalled one does not put off the next."""
        now, before = self._clock.monotonic(), self.state
        if before is Health.PAUSED and now < self.resume_at and news is not News.UNREACHABLE:
            return  # From a connection that was at work before the pause.
        self.state, self.was_tried = TRANSITIONS[news].get(before, before), True
        if news is News.UNREACHABLE:
            if before is Health.UP and now - self._up_since > OUTAGE_BACKOFF.longest:
                self._failures.clear()
            backoff = LOGIN_BACKOFF if outcome.step is Step.LOGIN and outcome.code >= 400 else OUTAGE_BACKOFF
            self.probe_at, self.crowded_at = (began or now) + self._next_delay(backoff, outcome), -math.inf
            if before is not Health.DOWN or outcome != self.why_down:
                self.log("relay_down", error=outcome)
            self.why_down = outcome
        elif news is News.NEEDS_A_PAUSE:
            self.resume_at = self.probe_at = now + (delay := self._next_delay(REFUSAL_BACKOFF, outcome))
            self.log("relay_paused", seconds=delay, error=outcome)
        elif news is News.TOOK_MAIL:
            self._failures.clear()
            self._uncertain_run = 0
        if self.answers and news in (News.CONNECTED, News.TOOK_MAIL):
            self.probe_at = now + IDLE_PROBE_INTERVAL
        if self.state is Health.UP and before is not Health.UP:
            self._up_since = now
            self.log("relay_up")

    def _next_delay(self, backoff: Backoff, outcome: Outcome) -> float:
        self.note_error(outcome)
        self._failures[backoff] += 1
        return backoff.delay(self._failures[backoff])

    def try_now(self) -> None:
        self.resume_at = 0
        if self.state is Health.DOWN:
            self.probe_at, self.was_tried = 0, False
        for stop in self.stops.values():
            stop.probe_at = 0

    @property
    def answers(self) -> bool:
        return self.state in (Health.UP, Health.PAUSED)

    def is_open(self, now: float) -> bool:
        return self.state is not Health.DOWN and now >= self.resume_at

    def connections(self, now: float) -> int:
        return self._ceiling if now < self.crowded_at + FEWER_CONNECTIONS_FOR else self.settings.connections

    def use_fewer(self, connections: int) -> None:
        self._ceiling, self.crowded_at = connections, self._clock.monotonic()

    def count_offer(self, when: float, recipients: int) -> None:
        self._offers.append((when, recipients))
        self._offered += recipients

    def recount_offers(self, offers: Iterable[tuple[float, int]]) -> None:
        self._offers = deque(offers)
        self._offered = sum(recipients for _, recipients in self._offers)

    def room(self, lane: str, now: float) -> int:
        """How many recipients from this lane the next transaction may have."""
        is_wary = self._uncertain_run >= UNCERTAIN_RUN_LIMIT
        if self.state is Health.PAUSED and any(is_wary or now - job.claimed < SILENCE for job in self.jobs):
            return 0
        if not (rate := self.settings.rate):
            return MAX_TRANSACTION_RECIPIENTS
        while self._offers and self._offers[0][0] <= now - rate.seconds:
            self._offered -= self._offers.popleft()[1]
        # Low mail leaves the last tenth to other mail, but does not starve if that keeps using it up.
        is_starving = self.passed_over[lane] > max(rate.limit // 10, PASSED_OVER_LIMIT)
        yields = rate.seconds > 60 and PRIORITIES[Lane.of(lane).rank] == "low" and not is_starving
        limit = rate.limit - rate.limit // 10 if yields else rate.limit
        return min(MAX_TRANSACTION_RECIPIENTS, limit - self._offered - sum(job.cost for job in self.jobs))

    # Who is at fault

    def stop_for(self, envelope_sender: str) -> Stop | None:
        return self.stops.get(ANY_SENDER) or self.stops.get(envelope_sender)

    def end_stop(self, key: str) -> None:
        del self.stops[key]
        self.log("relay_resumed", sender=key)

    def took(self, job: Job, envelope_sender: str) -> None:
        """This ends the runs and stops that began before the job did."""
        self.learn(News.TOOK_MAIL)
        self._last_taken = max(self._last_taken, job.serial)
        while self._unexplained and self._unexplained[0].heard < job.claimed:
            self._unexplained.popleft()
        for key in (envelope_sender, ANY_SENDER) if self._runs or self.stops else ():
            run = self._runs.pop(key, [])
            if later := [each for each in run if each.serial > job.serial]:
                self._runs[key] = later
            if len(later) < len(run) and key == envelope_sender and run[0].outcome.step is Step.RCPT:
                symptom = run[0].outcome.symptom
                self._disproofs[symptom] = (self._times_disproved(symptom) + 1, self._clock.monotonic())
            if key in self.stops and job.serial > self.stops[key].serial:
                self.end_stop(key)
                if key == ANY_SENDER:
                    self.try_now()

    def _times_disproved(self, symptom: str) -> int:
        count, when = self._disproofs.get(symptom, (0, 0.0))
        return count if self._clock.monotonic() - when < 600 else 0

    def left_uncertain(self, outcome: Outcome) -> None:
        self._uncertain_run += 1
        if self._uncertain_run >= UNCERTAIN_RUN_LIMIT:
            self.learn(News.NEEDS_A_PAUSE, outcome)

    def refused(self, job: Job, envelope_sender: str, outcome: Outcome, probed: Stop | None) -> list[Refused]:
        """Weigh a refusal. Return those that are now blamed on the relay, this one last, or none."""
        rows = {id: job.rows[id].mailbox for id, each in job.outcomes.items() if each.symptom == outcome.symptom}
        is_new = any(symptom_mark(self.settings.label, outcome.symptom) not in job.rows[id].symptoms for id in rows)
        stop, now = probed or self.stop_for(envelope_sender), self._clock.monotonic()
        flow = job.sender, job.subject
        refused = Refused(job.serial, job.mail_id, flow, envelope_sender, rows, outcome, is_new, now)
        if stop and (probed or stop.symptom == outcome.symptom):
            stop.note(refused)
            if probed:
                stop.refuse_probe(now)
                self.note_error(outcome)
                self.log("relay_refusing", error=outcome, seconds=round(stop.probe_at - now))
            return [refused]
        blamed = {each.serial: each for key in (envelope_sender, ANY_SENDER) for each in self._extend_run(key, refused)}
        if blamed:
            self._unexplained.clear()
        elif is_new:
            self._unexplained.append(refused)
        return sorted(blamed.values(), key=lambda each: each is refused)

    def _extend_run(self, key: str, refused: Refused) -> list[Refused]:
        """Return the refusals to be undone, if the run is now long enough to begin a stop."""
        symptom, run = refused.outcome.symptom, self._runs.get(key, [])
        if run and run[0].outcome.symptom != symptom:
            if not refused.is_new:
                return []
            run = []
        run = self._runs[key] = [*run[-200:], refused]
        if len(self._runs) > 1000:  # Some lists give each mail a sender of its own.
            del self._runs[next(each for each in self._runs if each != ANY_SENDER)]
        # On a list with many unknown recipients, three in a row is chance. Each two broken runs make a run one longer.
        needed = min(RUN_LENGTH + self._times_disproved(symptom) // 2, LONGEST_RUN)
        is_too_narrow = key == ANY_SENDER and len({each.envelope_sender for each in run}) == 1
        if key in self.stops or is_too_narrow or run_length(run) < needed:
            return []
        self.stops[key] = Stop.after(run)
        self.note_error(refused.outcome)
        self.log("relay_stopped", sender=key, error=refused.outcome)
        # Mail in flight may be taken after the relay began to refuse. That broke the run, but does not clear the relay.
        overtaken = (each for each in self._unexplained if key in (each.envelope_sender, ANY_SENDER))
        return [*(each for each in overtaken if each.outcome.symptom == symptom), *run]

    # For others

    def deadlines(self) -> Iterator[float]:
        yield from (self.probe_at, self.resume_at, *(stop.next_probe() for stop in self.stops.values()))
        if self._offers and self.settings.rate:
            yield self._offers[0][0] + self.settings.rate.seconds

    def summary(self) -> dict[str, Any]:
        """For operators, and for the next start."""
        refusing = [stop for stop in self.stops.values() if stop.refusals or stop.early_refusals]
        severities = [1 if self._last_taken > stop.serial else 2 for stop in refusing]  # 2: nothing was taken since.
        is_paused = self.state is Health.PAUSED and (self.jobs or self._clock.monotonic() < self.resume_at + 5)
        state = Health.UP if self.state is Health.PAUSED and not is_paused else self.state
        return {
            "name": self.settings.label,
            "state": "refusing" if refusing and state is Health.UP else state.value,
            "last_error": self.last_error or None,
            "last_error_time": sql_time(int(self.last_error_time)) if self.last_error else None,
            "refusing": max(severities, default=0),
            "slowed": bool(is_paused) or any(stop.is_slow_down for stop in refusing),
            "stops": {key: [each.symptom, each.fails_over, each.is_slow_down] for key, each in self.stops.items()},
        }


# All the relays, and the mail that waits for them

ALONE_FOR = 2  # Seconds that other mail waits for a crash suspect, and a suspect for other mail.
SENDERS_A_LOOK = 50  # Bounds the work of one search for mail. The next goes on where it stopped.


class Solo(NamedTuple):
    """Until `until`, only the `waiter` may start work, and nobody if the `suspect` is in flight."""

    until: float = 0
    waiter: object = None
    suspect: int | None = None  # Its `mail_key`.


class Pick(NamedTuple):
    """Whose mail goes next."""

    lane: str
    sender: str
    is_unrivalled: bool = False  # No other sender or lane waits, so it may have several turns at once.
    id: int | None = None  # The row to be a probe,
    stop: Stop | None = None  # for this stop.


class Chore(NamedTuple):
    """`find` is tried on the reading connection, and only if it finds ids again under the write lock, with `act`."""

    find: Callable[[Store], list[int]]
    act: Callable[[list[int]], None]


class Scheduler:
    """Its methods that write to the store run as the writer's operations. Those that only look are handed a reader."""

    def __init__(self, store: Store, clock: Clock, publish: Publish) -> None:
        self.relays: list[Relay] = []
        self.is_paused = True  # Until the cycle has read the notes.
        self._store, self._clock, self._publish = store, clock, publish
        self._routes: dict[str, list[Relay]] = {}
        self._serials = itertools.count(1)
        self._skew = clock.time() - clock.monotonic()
        self._next_poll = 0.0
        self._intake_began = -math.inf
        self._solo = Solo()

    def configure(self, router: Router, reader: Store) -> None:
        """Take these settings. What is known of a relay that keeps its name stays known."""
        self._router, known = router, {relay.settings.label: relay for relay in self.relays}
        saved = {each["name"]: each for each in json.loads(reader.notes().get("relays", "[]"))}
        self.relays = []
        for settings in router.settings.relay:
            if not (relay := known.get(settings.label)):
                relay = Relay(settings, self._clock, self._publish)
                if last := saved.get(settings.label):
                    relay.stops = {key: Stop(*stop) for key, stop in last["stops"].items()}
                    relay.last_error = last["last_error"] or ""
                    relay.last_error_time = parse_sql_time(last["last_error_time"]) or 0
            elif dataclasses.replace(relay.settings, rate=settings.rate, connections=settings.connections) != settings:
                relay.try_now()
            if relay.settings.rate != settings.rate or settings.label not in known:
                now, offers = self._clock.monotonic(), reader.offers(settings.label)
                relay.recount_offers((min(when - self._skew, now), recipients) for when, recipients in offers)
            relay.settings = settings
            self.relays.append(relay)
        routes = router.settings.routes
        self._routes = {route: [each for each in self.relays if each.settings in routes[route]] for route in routes}

    @property
    def may_have_mail(self) -> bool:
        return bool(self._store.lanes)

    def next_deadline(self) -> float:
        now = self._clock.monotonic()
        return min((when for relay in self.relays for when in relay.deadlines() if when > now), default=math.inf)

    # What goes next

    def _envelope_sender(self, relay: Relay, sender: str) -> str:
        return (relay.settings.rewrite_from or self._router.public_sender(sender)).lower()

    def _stop_for(self, relay: Relay, sender: str) -> Stop | None:
        return relay.stop_for(self._envelope_sender(relay, sender)) if relay.stops else None

    def _relays_of(self, lane: str) -> list[Relay]:
        _, skipped, route = Lane.of(lane)
        return self._routes.get(route, [])[skipped:]

    def _carrier(self, lane: str, sender: str, now: float) -> Relay | None:
        """The relay that this sender's mail in this lane is for, just now."""
        for relay in self._relays_of(lane):
            if relay.is_open(now):
                stop = self._stop_for(relay, sender)
                if not stop or (stop.next_probe() <= now and relay.room(lane, now) > 0):
                    return relay
                if not stop.fails_over:
                    break
        return None

    def _is_first_choice(self, relay: Relay, lane: str, now: float) -> bool:
        """Whether it serves the lane, and no relay before it is open and free of stops."""
        relays = self._relays_of(lane)
        earlier = itertools.takewhile(lambda each: each is not relay, relays)
        return relay in relays and not any(each.is_open(now) and not each.stops for each in earlier)

    def _pick(self, store: Store, relay: Relay) -> Pick | None:
        """Higher priorities go first, lanes of one priority take turns, and so do a lane's senders."""
        now, waited = self._clock.monotonic(), relay.passed_over
        if self.is_paused or not (self._store.lanes and relay.is_open(now)):
            return None
        self._note_new_rows(now)
        for stop in relay.stops.values():
            if stop.next_probe() <= now and (probe := self._pick_probe(store, relay, stop, now)):
                return probe
        lanes = [] if ANY_SENDER in relay.stops else sorted(self._store.lanes)
        lanes.sort(key=lambda lane: (Lane.of(lane).rank if waited[lane] < PASSED_OVER_LIMIT else -1, -waited[lane]))
        for lane in lanes:
            if not self._is_first_choice(relay, lane, now) or relay.room(lane, now) <= 0:
                continue
            is_empty = True
            for sender, is_only in itertools.islice(store.senders(lane, relay.last_sender.get(lane)), SENDERS_A_LOOK):
                if self._carrier(lane, sender, now) is relay and not self._stop_for(relay, sender):
                    return Pick(lane, sender, is_only and len(lanes) == 1)
                relay.last_sender[lane], is_empty = sender, False
            if is_empty and store is self._store:  # A reader does not see the rows of a commit that is under way.
                store.lanes.discard(lane)
        return None

    def _stopped_senders(self, store: Store, relay: Relay, stop: Stop) -> Iterator[tuple[str, str]]:
        """Lanes and senders in which the stop may be holding mail back."""
        for lane in sorted(lane for lane in self._store.lanes if relay in self._relays_of(lane)):
            waiting = (sender for sender, _ in itertools.islice(store.senders(lane, None), SENDERS_A_LOOK))
            for sender in dict.fromkeys([*waiting, *(sender for sender, _ in stop.flows)]):
                if stop in (relay.stops.get(ANY_SENDER), relay.stops.get(self._envelope_sender(relay, sender))):
                    yield lane, sender

    def _pick_probe(self, store: Store, relay: Relay, stop: Stop, now: float) -> Pick | None:
        """The waiting mail least like what has been refused. A probe that new mail brought forward is new mail."""
        ids, is_early = list(stop.new_rows), now < stop.next_usual_probe()
        for lane, sender in itertools.islice(self._stopped_senders(store, relay, stop), SENDERS_A_LOOK):
            ids += store.waiting_from(lane, sender, PROBE_CANDIDATES + min(stop.refusals, BATCH))
        candidates: list[tuple[tuple[object, ...], Pick]] = []
        for row in store.entries(dict.fromkeys(ids), "placing"):
            lane, is_new = row.lane or "", row.id in stop.new_rows
            is_for_here = lane and self._carrier(lane, row.from_address, now) is relay
            if is_for_here and self._stop_for(relay, row.from_address) is stop and relay.room(lane, now) > 0:
                likeness = int((row.from_address, row.subject) in stop.flows)
                likeness += domain_of(row.mailbox or row.recipient) in stop.domains
                # The least wins: new if the probe is early, never offered, unlike the refused, new, seldom offered.
                rank = (is_early and not is_new, row.attempts > 0, likeness, not is_new, row.attempts)
                candidates.append((rank, Pick(lane, row.from_address, id=row.id, stop=stop)))
        return min(candidates, key=operator.itemgetter(0))[1] if candidates else None

    def _note_new_rows(self, now: float) -> None:
        if not any(relay.stops for relay in self.relays):
            self._store.newly_placed.clear()
        while self._store.newly_placed:
            id, flow = self._store.newly_placed.popleft()
            for relay in self._routes.get(self._router.route(flow[0]) or "", []):
                if stop := self._stop_for(relay, flow[0]):
                    stop.note_new_row(id, now, is_promising=flow not in stop.flows)

    def _note_overtaken(self, reader: Store, relay: Relay, stop: Stop) -> None:
        """Mail of the minute before a stop began is new mail too. It may be the rest of the burst that caused it."""
        rows = [row for row in reader.never_offered(MOST_NEW_ROWS) if self._clock.time() - row.since < 60]
        for row in sorted(rows, key=lambda row: (row.from_address, row.subject) in stop.flows):
            if self._stop_for(relay, row.from_address) is stop and relay in self._relays_of(row.lane or ""):
                stop.note_new_row(row.id, self._clock.monotonic(), is_promising=False)

    def has_work(self, store: Store, relay: Relay) -> bool:
        return self._pick(store, relay) is not None

    def claim(self, relay: Relay, count: int) -> list[Job]:
        """Take up to so many jobs in flight. Each must come back to `finish`, or to `unclaim` if the commit fails."""
        jobs: list[Job] = []
        try:
            for _ in range(count + BATCH):  # Some rows turn out to be damaged, or to need placing anew.
                if len(jobs) == count or not (pick := self._pick(self._store, relay)):
                    break
                earlier, most = len(jobs), count - len(jobs) if pick.is_unrivalled else 1
                for id in [pick.id] if pick.id else self._store.next_mails(pick.lane, pick.sender, most):
                    room = relay.room(pick.lane, self._clock.monotonic())
                    if room > 0 and (job := self._store.read_job(id, room)):
                        if not self._may_start(relay, job.mail_id if job.crashes >= SUSPECT_CRASHES else None):
                            count = len(jobs)  # No more for now.
                            break
                        self.start(relay, job)
                        jobs.append(job)
                        if pick.stop:
                            pick.stop.begin_probe(job, id)
                self._store.claim([*job.rows for job in jobs[earlier:]])  # Together, which is 3% quicker on a burst.
        except Exception:
            for job in jobs:
                self.unclaim(relay, job)
            raise
        return jobs

    def free_relay(self, lane: str, recipients: int) -> Relay | None:
        """The relay that could take a new mail at once, as there is no other mail to weigh it against."""
        now, relay = self._clock.monotonic(), self._relays_of(lane)[0]
        is_clear = relay.state is Health.UP and not (relay.stops or self._store.lanes) and now >= self._solo.until
        return relay if is_clear and relay.is_open(now) and relay.room(lane, now) >= recipients else None

    def start(self, relay: Relay, job: Job) -> None:
        """Count a claimed job as in flight."""
        job.serial, job.claimed = next(self._serials), self._clock.monotonic()
        relay.jobs.add(job)
        relay.last_sender[job.lane] = job.sender
        for lane in self._store.lanes:
            relay.passed_over[lane] += 1
        relay.passed_over[job.lane] = 0
        for earlier in self._relays_of(job.lane):
            if earlier is relay:
                break
            if stop := self._stop_for(earlier, job.sender):
                stop.needed_until = job.claimed + HOUR  # Mail that fails over does not wait, but the stop is in use.

    def unclaim(self, relay: Relay, job: Job) -> Stop | None:
        """Forget that a job is in flight, and return the stop that it was a probe for."""
        relay.jobs.discard(job)
        if self._solo.suspect == job.mail_id:
            self._solo = Solo()
        for stop in relay.stops.values():
            if stop.probe is job:
                stop.probe = None
                return stop
        return None

    # Crash suspects

    def _may_start(self, who: object, suspect: int | None) -> bool:
        """A suspect goes alone, so that the next crash is telling. Nothing waits long for a silent connection."""
        now = self._clock.monotonic()
        if now < self._solo.until and self._solo.waiter is not who:
            return False
        if suspect is None:
            return True
        began = [self._intake_began, *(job.claimed for relay in self.relays for job in relay.jobs)]
        is_quiet = now - max(began) > ALONE_FOR
        self._solo = Solo(now + ALONE_FOR, suspect=suspect) if is_quiet else Solo(now + ALONE_FOR, waiter=who)
        if is_quiet:
            self._store.set_notes({"alone": suspect})
        return is_quiet

    def claim_unplaced(self, batch: int, *, has_room: bool) -> tuple[list[Unplaced], bool]:
        """Place rows that are mail already, and take others in flight for the intake. True if anything was done.

        Making mail copies a row's text. Without room on the disk, that is done only as fast as the mail leaves.
        """
        rows = self._store.unplaced(batch)
        self._store.place(placed := [row.id for row in rows if row.mail_id is not None], self._clock.time())
        rows = [row for row in rows if row.mail_id is None]
        if not has_room:
            is_ready = any(relay.state is Health.UP and not relay.jobs for relay in self.relays)
            rows = rows[:1] if is_ready and not (self.is_paused or self.may_have_mail) else []
        suspects = [row for row in rows if row.crashes >= SUSPECT_CRASHES][:1]
        if not (rows and self._may_start(self, mail_key(suspects[0].id, None) if suspects else None)):
            return [], bool(placed)
        self._intake_began = self._clock.monotonic()
        self._store.claim([row.id for row in suspects or rows])
        return suspects or rows, True

    def end_intake(self, rows: Sequence[Unplaced]) -> None:
        self._intake_began = -math.inf
        if rows and self._solo.suspect == mail_key(rows[0].id, None):
            self._solo = Solo()

    # What became of a job

    def finish(self, relay: Relay, job: Job) -> Callable[[], None]:
        """Learn from a job's outcomes. Return the operation that records them."""
        now, label, probed = self._clock.time(), relay.settings.label, self.unclaim(relay, job)
        sent, unsent = [], {}
        for id in sorted(job.rows):
            if (outcome := job.outcomes.get(id, UNTRIED)).verdict is Verdict.SENT:
                sent.append(id)
            else:
                unsent[id] = outcome
        if sent:
            self._log_sent(relay, job, sent, now)
            relay.took(job, self._envelope_sender(relay, job.sender))
        blamed = self._weigh_refusals(relay, job, unsent, probed) if unsent else []
        offered = relay.settings.rate and min(len(sent) + sum(bool(each.step) for each in unsent.values()), job.cost)
        if offered:
            relay.count_offer(self._clock.monotonic(), offered)
        failover = self._failover(relay, job.lane) if unsent else NO_LANE

        def record() -> None:
            if sent:
                self._store.record_sent(job, sent, label, now)
            if unsent:
                self._store.settle(unsent, now, label, failover)
            for each in blamed:
                self._store.undo_refusals(each.rows, symptom_mark(label, each.outcome.symptom), now)
            if offered:
                self._store.record_offer(label, offered, now)

        return record

    def _weigh_refusals(self, relay: Relay, job: Job, unsent: dict[int, Outcome], probed: Stop | None) -> list[Refused]:
        """Correct these outcomes by the evidence. Return the refusals of earlier jobs that are now to be undone."""
        if len(unsent) < len(job.rows):  # A relay that took the mail for one recipient is not refusing everything.
            unsent |= {id: outcome._replace(symptom="") for id, outcome in unsent.items()}
        elif uncertain := [outcome for outcome in unsent.values() if outcome.verdict is Verdict.UNCERTAIN]:
            relay.left_uncertain(uncertain[0])
        elif evidence := [outcome for outcome in unsent.values() if outcome.symptom]:
            widest = min(evidence, key=lambda outcome: outcome.step is Step.RCPT)
            if blamed := relay.refused(job, self._envelope_sender(relay, job.sender), widest, probed):
                unsent |= {id: unsent[id]._replace(verdict=Verdict.STRANDED) for id in blamed[-1].rows}
                return blamed[:-1]
        return []

    def _failover(self, relay: Relay, lane: str) -> str:
        relays = self._routes.get(Lane.of(lane).route, [])
        return str(Lane.of(lane)._replace(skipped=relays.index(relay) + 1)) if relay in relays[:-1] else NO_LANE

    def _log_sent(self, relay: Relay, job: Job, ids: Sequence[int], now: float) -> None:
        reply = job.outcomes[ids[0]].text
        rows = [(id, job.rows[id].name, job.inbox or job.rows[id].mailbox) for id in ids]
        fields = {"from": job.sender, "message_id": job.message_id, "relay": relay.settings.label, "reply": reply}
        self._publish([Event("sent", fields, len(ids), max(now - job.accepted, 0), rows)])

    # What time brings

    def look(self, reader: Store) -> None:
        """Take in what other programs have done to the waiting rows, and end the stops that no mail needs."""
        now = self._clock.monotonic()
        self._store.lanes.update(reader.lanes_where())
        self._note_new_rows(now)
        for relay in self.relays:
            for key, stop in list(relay.stops.items()):
                if not stop.needed_until:  # This is the first look at it.
                    self._note_overtaken(reader, relay, stop)
                waiting = (reader.waiting_from(*each, 1) for each in self._stopped_senders(reader, relay, stop))
                if not stop.needed_until or self.is_paused or stop.probe or any(waiting):
                    stop.needed_until = max(stop.needed_until, now + 2)  # A stranded row is briefly in no lane.
                elif now > stop.needed_until:
                    relay.end_stop(key)

    def clock_has_jumped(self) -> bool:
        before, self._skew = self._skew, self._clock.time() - self._clock.monotonic()
        if has_jumped := abs(self._skew - before) > 5:
            self._next_poll = 0
            for relay in self.relays:
                relay.probe_at, relay.was_tried = relay.resume_at, False
        return has_jumped

    def chores(self, reader: Store, shortfall: int = 0) -> list[Chore]:
        """Those that have something to do. `shortfall` is the bytes that the disk lacks."""
        store, now = self._store, self._clock.time()
        chores = [self._waking(State.QUEUED), self._waking(State.SCHEDULED)]
        up = [route for route, relays in self._routes.items() if any(each.answers for each in relays)]
        revival = Chore(lambda each: each.spent_on_outage(up) if up else [], functools.partial(store.revive, now=now))
        for lane in () if self.is_paused else store.lanes:
            relays = self._routes.get(Lane.of(lane).route, [])
            if relays and all(relay.state is Health.DOWN and relay.was_tried for relay in relays):
                waiting = functools.partial(Store.waiting, lane=lane)
                chores.append(Chore(waiting, functools.partial(self._spend_try, relays[0])))
        is_short = shortfall and shortfall > reader.free_bytes()
        kept_for = 0 if is_short else max(store.queue.keep_sent, 5)
        most = 5 if shortfall else 50  # secure_delete zeroes each freed page, which takes room in the WAL.
        chores.append(self._forgetting("email_kept", kept_for, most))
        if is_short:
            chores.append(Chore(Store.history_to_spare, functools.partial(store.forget, "email_history")))
        found = [chore for chore in chores if chore.find(reader)]
        # Nothing is given up or purged before each relay has been tried, and what an outage failed has been revived.
        if is_reviving := bool(revival.find(reader)):
            found.append(revival)
        if self._clock.monotonic() >= self._next_poll and all(relay.was_tried for relay in self.relays):
            retries = [] if is_reviving else [self._waking(State.DEFERRED), self._waking(State.FAILED)]
            polled = [chore for chore in (*retries, *self._purges()) if chore.find(reader)]
            self._next_poll = 0 if polled or is_reviving else self._clock.monotonic() + store.queue.poll_interval
            found += polled
        return found

    def _purges(self) -> Iterator[Chore]:
        queue = self._store.queue
        yield self._forgetting("email_seen", queue.duplicate_window)
        yield self._forgetting("email_repeat", queue.repeat_limit.seconds if queue.repeat_limit else 0)
        yield self._forgetting("email_offer", max((each.settings.rate or Rate(0, 0)).seconds for each in self.relays))
        # In steps of up to an hour, so that an idle daemon does not write at every poll.
        step = min(max(queue.keep_history / 24, 1), HOUR)
        yield self._forgetting(
            "email_history", queue.keep_history + (self._clock.time() % step if queue.keep_history else -1)
        )

    def _waking(self, state: State) -> Chore:
        """One for each state, so that a purge which a user's trigger refuses holds up no retry."""
        now = self._clock.time()
        return Chore(lambda each: each.due(state, now), functools.partial(self._store.wake, now=now))

    def _forgetting(self, table: str, age: float, most: int | None = None) -> Chore:
        before = self._clock.time() - age
        return Chore(lambda each: each.old_ids(table, before)[:most], functools.partial(self._store.forget, table))

    def _spend_try(self, relay: Relay, ids: list[int]) -> None:
        """With all its relays down, due mail spends a try without a connection each."""
        self._store.settle(dict.fromkeys(ids, relay.why_down), self._clock.time(), relay.settings.label)


# ======================================================================================================================
# RELAY CLIENT: the SMTP dialogue with a relay, with a deadline on every wait. It never sees the store.
# ======================================================================================================================

# Seconds. Those of a transaction are RFC 5321 4.5.3.2's. The others are short, so that a relay's return is seen soon.
TIMEOUTS = {
    **dict.fromkeys([Step.DNS, Step.GREETING, Step.EHLO, Step.TLS, Step.LOGIN, Step.RESET], 30.0),
    Step.CONNECT: 10,
    Step.MAIL: 300,
    Step.RCPT: 300,
    Step.DATA: 120,
    Step.BODY: 180,  # For each piece.
    Step.DOT: 600,
    Step.QUIT: 2,
}
MAX_REPLY = 64 * 1024
CONNECTION_LIFETIME = 300  # Logins and tokens lapse, and load balancers retire their hosts.
_is_obsolete_tls = re.compile(
    r"HANDSHAKE_FAILURE|PROTOCOL_VERSION|UNSUPPORTED_PROTOCOL|CIPHER|TOO_SMALL|too weak"
).search
_REPLY_LINE = re.compile(r"([2-5]\d\d)(?:([ -])(.*))?", re.DOTALL | re.ASCII)


@functools.lru_cache(maxsize=32)  # Relays repeat themselves. It is 4% quicker for mail to 50 recipients.
def _reply_line(line: bytes) -> tuple[Reply, bool]:
    """The line as a reply of its own, and whether another line continues it."""
    text = line.rstrip(b"\r").decode(errors="replace")
    match = _REPLY_LINE.fullmatch(text)
    return (Reply(int(match[1]), (match[3] or "",)), match[2] == "-") if match else (Reply(0, (text,)), False)


class ReplyParser:
    """Cuts a stream into replies. Anything else becomes one reply with code 0, and ends the stream."""

    def __init__(self) -> None:
        self._rest, self._code, self._size = b"", 0, 0
        self._lines: list[str] = []
        self._broken = False

    @property
    def is_midway(self) -> bool:
        return bool(self._rest or self._lines)

    def feed(self, data: bytes) -> list[Reply]:
        if self._broken:
            return []
        *lines, self._rest = (self._rest + data).split(b"\n")
        replies: list[Reply] = []
        for line in lines:
            self._size += len(line) + 1
            if self._size > MAX_REPLY:
                return [*replies, self._garbage("too long")]
            reply, continued = _reply_line(line)
            if not reply.code or (self._lines and reply.code != self._code):
                return [*replies, self._garbage(line.rstrip(b"\r").decode(errors="replace")[:200])]
            if continued:
                self._code = reply.code
                self._lines += reply.lines
            else:
                replies.append(Reply(reply.code, (*self._lines, *reply.lines)) if self._lines else reply)
                self._lines, self._size = [], 0
        return [*replies, self._garbage("too long")] if self._size + len(self._rest) >= MAX_REPLY else replies

    def _garbage(self, text: str) -> Reply:
        self._broken = True
        return Reply(0, (text,))


class Wire(asyncio.Protocol):
    """Bytes to a relay and replies from it. It gives no reply a meaning."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.ended: str | None = None  # Why, once it has.
        self._parser = ReplyParser()
        self._replies: deque[Reply] = deque()
        self._writable = True
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._step: Step | None = None  # That is being waited for,
        self._since = 0.0  # and since when.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)  # So that the body has left before the fence is committed.
        self._watch()

    def data_received(self, data: bytes) -> None:
        self._replies += self._parser.feed(data)
        if len(self._replies) > 4 * MAX_TRANSACTION_RECIPIENTS:
            self.abort("the relay sent more replies than there were commands")
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        why = f"connection lost: {describe(error)}" if error else "the relay closed the connection"
        self.ended = self.ended or why
        self._wake()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self._wake()

    def abort(self, why: str = "connection closed") -> None:
        self.ended = self.ended or why
        self.transport.abort()
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    @property
    def is_quiet(self) -> bool:
        """Open, with nothing from the relay that we did not ask for."""
        return not (self.ended or self._replies or self._parser.is_midway or self.transport.is_closing())

    def write(self, data: Bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    async def _wait(self, step: Step, is_done: Callable[[], object]) -> None:
        self._step, self._since = step, time.monotonic()
        while not (is_done() or self.ended):
            self._waiter = self._loop.create_future()
            await self._waiter
        self._step = None

    def seconds_waited(self) -> float:
        return time.monotonic() - self._since if self._step else 0

    def _watch(self) -> None:
        """One look a second is cheaper than a timer for each wait."""
        if self._step and self.seconds_waited() > TIMEOUTS[self._step]:
            self.abort(f"timed out after {TIMEOUTS[self._step]:g}s")
        elif not self.ended:
            self._loop.call_later(1, self._watch)

    async def drain(self) -> None:
        if not self._writable:
            await self._wait(Step.BODY, lambda: self._writable or self._replies)

    async def reply(self, step: Step) -> Reply:
        if not self._replies:
            await self._wait(step, self._replies.__len__)
        if self._replies:
            return self._replies.popleft()
        raise Abandoned(without_reply(step, self.ended or ""))

    async def ask(self, step: Step, command: str) -> Reply:
        self.write(command.encode() + CRLF)
        return await self.reply(step)


def no_service(step: Step, text: str) -> Abandoned:
    """A failure of the set-up, which is an outage."""
    return Abandoned(Outcome(Verdict.OUTAGE, text, step))


def trusting(ca_file: Path | None) -> ssl.SSLContext:
    """Python's strict mode would refuse a CA made by a plain `openssl req -x509`."""
    context = ssl.create_default_context(cafile=ca_file)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


@functools.lru_cache(maxsize=16)
def _client_tls_context(ca_file: Path | None, cert: Path | None, key: Path | None, stamp: object) -> ssl.SSLContext:
    what = f"ca_file {ca_file}"
    try:
        context = trusting(ca_file)
        if cert:
            what = f"tls_cert {cert} with tls_key {key or '(not set)'}"
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise no_service(Step.TLS, f"cannot load {what}: {describe(error)}") from None
    return context


def redact(text: str, secrets: Iterable[str]) -> str:
    """Servers have been known to echo what they refuse."""
    known = set(secrets) - {""}
    for secret in sorted(known | set(map(urllib.parse.quote_plus, known)), key=len, reverse=True):
        whole_word = rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])"
        text = re.sub(whole_word if len(secret) < 8 else re.escape(secret), "[secret]", text)
    return text


def relay_secret(step: Step, value: str | None, file: Path | None) -> str:
    try:
        return read_secret(value, file)
    except OSError as error:
        raise no_service(step, f"cannot read {error.filename}: {describe(error)}") from None
    except UnicodeDecodeError:
        raise no_service(step, "a secret file is not UTF-8 text") from None


class TokenSource(Protocol):
    """Bearer tokens for XOAUTH2."""

    async def token(self) -> str: ...
    def refused(self, token: str) -> None: ...
    def secrets_changed(self) -> bool: ...


class Account:
    """What all the connections to one relay share. Its files are read again when they change."""

    def __init__(self, settings: RelaySettings, ehlo_name: str | None, tokens: TokenSource | None) -> None:
        self.settings, self.ehlo_name, self.tokens = settings, ehlo_name, tokens
        self.refuses_null_sender = False
        self.failed_addresses: dict[str, float] = {}  # With the time of the last failure.
        self._password_stamp = file_stamp(settings.password_file)

    def tls_context(self) -> ssl.SSLContext:
        files = (self.settings.ca_file, self.settings.tls_cert, self.settings.tls_key)
        return _client_tls_context(*files, file_stamp(*files))

    def password(self) -> str:
        self._password_stamp = file_stamp(self.settings.password_file)
        return relay_secret(Step.LOGIN, self.settings.password, self.settings.password_file)

    def secrets_changed(self) -> bool:
        before, self._password_stamp = self._password_stamp, file_stamp(self.settings.password_file)
        return self.tokens.secrets_changed() if self.tokens else before != self._password_stamp


# Awaited between the body and the dot, with the recipients that the relay accepted. It raises Abandoned to call the
# mail off. It may return the next job, whose envelope then follows the dot in the same write (RFC 2920 3.1).
type Fence = Callable[[set[str]], Awaitable[Job | None]]


def _expect(reply: Reply, step: Step) -> Reply:
    if reply.code // 100 != 2:
        raise Abandoned(judge(reply, step))
    return reply


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


class Connection:
    def __init__(self, account: Account, passed: Callable[[Step, str], None] = lambda step, detail: None) -> None:
        """`passed` hears of each step of `open` that succeeds."""
        self.account, self.relay, self._passed = account, account.settings, passed
        self.wire = Wire()
        self.extensions: dict[str, str] = {}
        self.awaits_verdict = False  # The dot is written, and its reply is not in.
        self.announced: Job | None = None  # Its envelope is written already.
        self.is_pooled = False  # It has carried mail, or waited for some.
        self._expires = time.monotonic() + CONNECTION_LIFETIME

    async def open(self) -> None:
        """Connect, secure and log in, at the first of the relay's addresses that works. Raises Abandoned."""
        loop, host, failed = asyncio.get_running_loop(), self.relay.host, self.account.failed_addresses
        try:
            async with asyncio.timeout(TIMEOUTS[Step.DNS]):
                found = await loop.getaddrinfo(host, self.relay.port, type=socket.SOCK_STREAM)
        except OSError as error:
            raise no_service(Step.DNS, f"cannot look up {host}: {describe(error)}") from None
        addresses = sorted(dict.fromkeys(str(each[0]) for *_, each in found), key=lambda each: failed.get(each, 0))
        self._passed(Step.DNS, ", ".join(addresses))
        failures: list[Outcome] = []
        for address in addresses:
            try:
                await self._set_up(Endpoint("smtp", address, self.relay.port))
            except Abandoned as ended:
                failures.append(ended.outcome)
                failed[address] = time.monotonic()
                # Many refused logins at once get an account locked, so the next address waits for the next attempt.
                if ended.outcome.step is Step.TOKEN or (ended.outcome.step is Step.LOGIN and ended.outcome.code):
                    break
            else:
                failed.pop(address, None)
                return
        if all(each.step is Step.CONNECT for each in failures):
            raise no_service(Step.CONNECT, "; ".join(sorted(each.text for each in failures)))
        raise Abandoned(max(failures, key=lambda each: SETUP_STEPS.index(each.step)))

    async def _set_up(self, where: Endpoint) -> None:
        self.wire = Wire()
        try:
            async with asyncio.timeout(TIMEOUTS[Step.CONNECT]):
                await asyncio.get_running_loop().create_connection(lambda: self.wire, where.host, where.port)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno else "timed out"
            raise no_service(Step.CONNECT, f"{where}: {why}") from None
        self._passed(Step.CONNECT, str(where))
        try:
            if self.relay.security == "implicit":
                await self._start_tls()
            self._passed(Step.GREETING, str(_expect(await self.wire.reply(Step.GREETING), Step.GREETING)))
            await self._greet()
            if self.relay.security == "starttls":
                if "STARTTLS" not in self.extensions:
                    raise no_service(Step.TLS, "the relay does not offer STARTTLS")
                _expect(await self.wire.ask(Step.TLS, "STARTTLS"), Step.TLS)
                await self._start_tls()
                await self._greet()
            if self.relay.username:
                await self._log_in(self.relay.username)
        except Abandoned:
            await self.close()
            raise
        except BaseException:
            self.wire.abort()
            raise

    async def _start_tls(self) -> None:
        if not self.wire.is_quiet:  # Whatever it sent would pass for a reply from within the tunnel.
            raise no_service(Step.TLS, self.wire.ended or "the relay sent plain text where TLS should begin")
        try:
            transport = await asyncio.get_running_loop().start_tls(
                self.wire.transport,
                self.wire,
                self.account.tls_context(),
                server_hostname=(self.relay.tls_name or self.relay.host).removesuffix("."),
                ssl_handshake_timeout=TIMEOUTS[Step.TLS],
            )
        except OSError as error:
            self.wire.abort()
            hint = "; the relay may offer only obsolete TLS versions, ciphers or keys, which are refused"
            is_likely = _is_obsolete_tls(str(error)) or not isinstance(error, ssl.SSLError | TimeoutError)
            raise no_service(Step.TLS, describe(error) + (hint if is_likely else "")) from None
        self.wire.transport = cast(asyncio.Transport, transport)
        self.wire.transport.set_write_buffer_limits(1, 0)  # A TLS transport would take 0 to mean always full.
        self.wire.resume_writing()
        self._passed(Step.TLS, f"{self.wire.transport.get_extra_info('ssl_object').version()}, certificate verified")

    async def _greet(self) -> None:
        own = (self.wire.transport.get_extra_info("sockname") or ["127.0.0.1"])[0].partition("%")[0]
        name = self.account.ehlo_name or address_literal(own)
        reply = await self.wire.ask(Step.EHLO, f"EHLO {name}")
        if reply.code in (500, 502) and self.relay.security != "starttls" and not self.relay.username:
            reply = await self.wire.ask(Step.EHLO, f"HELO {name}")
        self.extensions = {}
        for line in _expect(reply, Step.EHLO).lines[1:]:
            keyword, _, value = line.upper().replace("=", " ").partition(" ")
            self.extensions[keyword] = f"{self.extensions.get(keyword, '')} {value}".strip()
        self._passed(Step.EHLO, f"as {name}")

    async def _log_in(self, user: str) -> None:
        transport = self.wire.transport
        peer = transport.get_extra_info("peername") or [""]
        if not transport.get_extra_info("ssl_object") and not is_loopback(peer[0]):
            raise no_service(Step.LOGIN, "will not log in over an unencrypted link")
        offered = self.extensions.get("AUTH", "").split()
        wanted = ["XOAUTH2"] if self.account.tokens else ["PLAIN", "LOGIN"]
        mechanism = next((mechanism for mechanism in wanted if mechanism in offered), None)
        if not mechanism:
            only = f", only {' and '.join(offered)}, which mailqueued does not use" if offered else ""
            hint = '; try tls = "starttls"' if "STARTTLS" in self.extensions and self.relay.security == "none" else ""
            raise no_service(Step.LOGIN, f"the relay does not offer AUTH {' or '.join(wanted)}{only}{hint}")
        if self.account.tokens:
            reply = await self._present_token(user, self.account.tokens)
            if reply.code >= 500 and self.wire.is_quiet:  # It may have been revoked.
                reply = await self._present_token(user, self.account.tokens)
        else:
            password = self.account.password()
            answers = [f"\0{user}\0{password}"] if mechanism == "PLAIN" else [user, password]
            reply = await self._authenticate(mechanism, password, *answers)
        _expect(reply, Step.LOGIN)
        self._passed(Step.LOGIN, f"{user} with {mechanism}")

    async def _present_token(self, user: str, tokens: TokenSource) -> Reply:
        token = await tokens.token()
        self._passed(Step.TOKEN, "fetched")
        reply = await self._authenticate("XOAUTH2", token, f"user={user}\1auth=Bearer {token}\1\1")
        if reply.code >= 500:
            tokens.refused(token)
        return reply

    async def _authenticate(self, mechanism: str, secret: str, *answers: str) -> Reply:
        encoded = [_base64(answer) for answer in answers]
        inline = len(encoded) == 1 and len(encoded[0]) < 490  # RFC 4954 4: the line must fit in 512 bytes.
        reply = await self.wire.ask(Step.LOGIN, f"AUTH {mechanism} {encoded[0]}" if inline else f"AUTH {mechanism}")
        for answer in [*encoded[inline:], ""]:  # XOAUTH2 puts its error in a challenge, which wants an empty line.
            if reply.code == 334:
                reply = await self.wire.ask(Step.LOGIN, answer)
        return Reply(reply.code, tuple(redact(line, [secret, *encoded]) for line in reply.lines))

    @property
    def is_usable(self) -> bool:
        if self.announced:
            return not self.wire.ended
        return self.wire.is_quiet and time.monotonic() < self._expires

    @property
    def takes_followers(self) -> bool:
        return "PIPELINING" in self.extensions and time.monotonic() < self._expires

    @property
    def takes_null_sender(self) -> bool:
        return not self.account.refuses_null_sender

    @property
    def has_ended(self) -> bool:
        return bool(self.wire.ended)

    def seconds_waited(self) -> float:
        return self.wire.seconds_waited()

    def abort(self, why: str = "connection closed") -> None:
        self.wire.abort(why)

    @property
    def takes_utf8(self) -> bool:
        return "SMTPUTF8" in self.extensions and "8BITMIME" in self.extensions

    @property
    def max_size(self) -> int | None:
        stated = self.extensions.get("SIZE", "")
        return (int(stated) or None) if stated.isdecimal() and len(stated) < 20 else None

    async def close(self) -> None:
        """Say QUIT, unless the relay might take it for part of a mail."""
        try:
            if self.wire.is_quiet and not self.announced:
                with contextlib.suppress(Abandoned):
                    await self.wire.ask(Step.QUIT, "QUIT")
        finally:
            self.wire.abort()

    @staticmethod
    def _commands(job: Job, recipients: Iterable[str]) -> list[str]:
        return [f"MAIL FROM:<{job.mail_from}>{job.options}", *[f"RCPT TO:<{to}>" for to in recipients], "DATA"]

    def _envelope(self, job: Job) -> bytes:
        return "\r\n".join(self._commands(job, dict.fromkeys(job.rcpt_to.values()))).encode() + CRLF

    async def send(self, job: Job, fence: Fence) -> dict[str, Outcome]:
        """Run one transaction for a rendered job, and return an outcome for each address."""
        recipients = list(dict.fromkeys(job.rcpt_to.values()))
        refusals: dict[str, Outcome] = {}
        try:
            refusal = await self._send_envelope(job, recipients, refusals)
            rest = refusal or await self._send_content(job, refusals, fence)
        except Abandoned as ended:
            rest = ended.outcome
            self.wire.abort()
        finally:
            self.awaits_verdict = False
        was_pooled, self.is_pooled = self.is_pooled, True
        is_reused = was_pooled and rest.step is Step.MAIL
        if is_reused and (is_connection_spent(rest) or (rest.code < 500 and self.wire.ended)):
            rest = rest._replace(verdict=Verdict.DISCONNECTED)  # It was only stale.
        return {recipient: refusals.get(recipient, rest) for recipient in recipients}

    async def _send_envelope(self, job: Job, recipients: list[str], refusals: dict[str, Outcome]) -> Outcome | None:
        """None means that the relay now wants the content."""
        # A relay that hangs up may drop its earlier replies. Asking one thing at a time shows what it objects to.
        pipelining = bool(self.announced) or ("PIPELINING" in self.extensions and not job.was_attempted)
        if pipelining and not self.announced:
            self.wire.write(self._envelope(job))
        self.announced = None
        commands = iter(() if pipelining else self._commands(job, recipients))

        async def answer(step: Step) -> Reply:
            reply = await (self.wire.reply(step) if pipelining else self.wire.ask(step, next(commands)))
            if reply.code < 200 or reply.code == 421 or (reply.code == 354 and step is not Step.DATA):
                raise Abandoned(judge(reply, step))
            return reply

        if (reply := await answer(Step.MAIL)).code >= 300:
            await self._reset(len(recipients) + 1 if pipelining else 0)
            return judge(reply, Step.MAIL)
        for index, recipient in enumerate(recipients):
            try:
                reply = await answer(Step.RCPT)
            except Abandoned as ended:
                if ended.outcome.verdict is Verdict.DISCONNECTED and not job.was_attempted:
                    raise
                refusals[recipient] = ended.outcome
                raise Abandoned(UNTRIED) from None  # The others have done nothing wrong.
            if reply.code >= 300:
                refusals[recipient] = judge(reply, Step.RCPT, some_accepted=index > len(refusals))
        if len(refusals) == len(recipients):
            await self._reset(1 if pipelining else 0)
            return UNTRIED
        if (reply := await answer(Step.DATA)).code == 354:
            return None
        if reply.code < 400:
            raise Abandoned(judge(reply, Step.DATA))
        await self._reset(0)
        return judge(reply, Step.DATA)

    async def _reset(self, unanswered: int) -> None:
        """Leave a refused transaction. The connection stays usable if all goes well, which saves a login."""
        try:
            codes = [(await self.wire.reply(Step.RESET)).code for _ in range(unanswered)]
            if codes[-1:] == [354]:
                if any(code < 400 for code in codes[:-1]):  # A dot would deliver an empty mail.
                    raise Abandoned(UNTRIED)
                await self.wire.ask(Step.RESET, ".")  # RFC 2920 3.1
            _expect(await self.wire.ask(Step.RESET, "RSET"), Step.RESET)
        except Abandoned:
            self.wire.abort()

    async def _send_content(self, job: Job, refusals: Mapping[str, Outcome], fence: Fence) -> Outcome:
        at_line_start = True
        for data in job.content:
            if first_dot_line(data):
                data = data.replace(b"\n.", b"\n..")
            if at_line_start and data.startswith(b"."):
                data = b"." + data
            at_line_start = data.endswith(b"\n")
            self.wire.write(data)
            await self.wire.drain()
            await self._require_quiet()
        follower = await fence(set(job.rcpt_to.values()).difference(refusals))
        await self._require_quiet()
        self.awaits_verdict, self.announced = True, follower
        self.wire.write(b".\r\n" + self._envelope(follower) if follower else b".\r\n")
        reply = await self.wire.reply(Step.DOT)
        if reply.code // 100 == 2:
            return Outcome(Verdict.SENT, str(reply), Step.DOT, reply.code)
        if reply.code < 400 or reply.code == 421:
            raise Abandoned(judge(reply, Step.DOT))
        return judge(reply, Step.DOT)

    async def _require_quiet(self) -> None:
        """A relay that speaks or leaves before the dot has not taken the mail."""
        if not self.wire.is_quiet:
            raise Abandoned(judge(await self.wire.reply(Step.BODY), Step.BODY))


# ======================================================================================================================
# DELIVERY: the tasks that carry out what the scheduler decides: workers, the intake and the cycle.
# ======================================================================================================================

LARGE_MAIL_IN_MEMORY = 12 * 2**20
IDLE_CONNECTION = 10  # Seconds that an unused connection stays open.
FOLLOWER_PATIENCE = 2  # Seconds that the next mail waits behind a slow reply to the dot.
DRAIN_TIME = 30
INTAKE_BATCH = 40
TICK = 0.1  # Seconds between looks at what other programs have written, of which SQLite gives no notice.
TIDY_AFTER = 10  # Seconds without a write,
TIDY_WITHIN = 40  # or since the first, so that sent text is gone within a minute.


class LargeMail:
    """Keeps the work on whole messages from holding up the event loop or filling the memory."""

    def __init__(self) -> None:
        self._in_memory = 0
        self._line, self._freed = asyncio.Lock(), asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "large")  # One, as each thread's allocator keeps what it has freed.

    @contextlib.asynccontextmanager
    async def admit(self, size: int) -> AsyncIterator[None]:
        """First come, first served. A mail that is beyond the limit by itself goes alone."""
        async with self._line:
            while self._in_memory and self._in_memory + size > LARGE_MAIL_IN_MEMORY:
                self._freed.clear()
                await self._freed.wait()
            self._in_memory += size
        try:
            yield
        finally:
            self._in_memory -= size
            self._freed.set()

    def aside[T](self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def prepare[T](self, size: int, make: Callable[[], Mail], keep: Callable[[Mail], Awaitable[T]]) -> Awaitable[T]:
        """Make a mail and store it. Small mail passes the large."""

        async def in_turn() -> T:
            async with self.admit(size):
                return await keep(await self.aside(make))

        return keep(make()) if size <= PIECE else in_turn()


def as_future[T](call: Callable[..., Awaitable[T]], *arguments: object) -> asyncio.Future[T]:
    """The call's result, whether it fails at once or later. Small mail is thus spared a task."""
    try:
        return asyncio.ensure_future(call(*arguments))
    except Exception as error:
        failed: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        failed.set_exception(error)
        return failed


# Given a head and a way to read the body, it returns fields to put on top. It raises Abandoned if the mail must wait.
type Signer = Callable[[bytes, Callable[[], Iterator[bytes]]], Awaitable[bytes]]


@dataclass
class Renderer:
    """Fits a job to the settings in force, and to what one connection can carry. The stored mail stays as it is."""

    router: Router
    sign: Signer | None
    piece: Callable[[int, int], bytes | None]  # Reads a stored mail's piece, by the mail's id and an offset.
    large_mail: LargeMail

    async def render(self, job: Job, connection: Connection) -> None:
        """Rows that cannot go get their outcomes. For mail of one piece, this never waits."""
        try:
            self._address(job, connection)
            if job.rcpt_to:
                await self._fill(job, connection)
        except Exception as error:
            job.outcomes = dict.fromkeys(job.rows, outcome_of(error, "rendering a mail")) | job.outcomes
            job.rcpt_to = {}

    def _address(self, job: Job, connection: Connection) -> None:
        def carried(address: str) -> str:
            if not address.isascii() and not connection.takes_utf8:
                raise BadMail(f"{address} needs SMTPUTF8, which the relay does not offer")
            return address

        sender = NULL_SENDER if job.uses_null_sender and connection.takes_null_sender else job.sender
        job.mail_from, job.rcpt_to = carried(self.router.envelope_sender(sender, connection.relay.rewrite_from)), {}
        for id, row in job.rows.items():
            try:
                if id not in job.outcomes:
                    job.rcpt_to[id] = carried(parse_address(job.inbox or row.mailbox))
            except BadMail as error:
                job.outcomes[id] = Outcome(Verdict.PERMANENT, str(error))

    async def _fill(self, job: Job, connection: Connection) -> None:
        head = self.router.rewrite_head(job, connection.relay.rewrite_from)
        is_ascii = head.isascii() and "".join([job.mail_from, *job.rcpt_to.values()]).isascii()
        utf8 = not is_ascii and connection.takes_utf8
        head = head if utf8 or head.isascii() else ascii_head(head)
        body: Callable[[], Iterator[bytes]] = functools.partial(self._stored, job)
        size, eight_bit = job.size - len(job.head), job.eight_bit and "8BITMIME" in connection.extensions
        if is_recoded := job.eight_bit and not eight_bit:
            head, body, size = await self._seven_bit(head, job)
        if (is_recoded or head is not job.head) and breaks_signature(fields_of(job.head), fields_of(head), is_recoded):
            log("signature_broken", id=next(iter(job.rows)), message_id=job.message_id, by="rewriting for the relay")
        if self.sign:
            head = await self.sign(head, body) + head
        if (size := size + len(head)) > (connection.max_size or size):
            raise BadMail(f"the message has {size} bytes, and the relay's SIZE limit is {connection.max_size}")
        job.options = f" SIZE={size}" if "SIZE" in connection.extensions else ""
        if eight_bit or utf8:
            job.options += " BODY=8BITMIME SMTPUTF8" if utf8 else " BODY=8BITMIME"
        pieces = body()
        job.content = itertools.chain([head + next(pieces, b"")], pieces)

    def _stored(self, job: Job) -> Iterator[bytes]:
        yield job.body
        for start in range(PIECE, job.size - len(job.head), PIECE):
            try:
                data = self.piece(job.mail_id, start)
            except (StoreError, Damaged) as error:
                raise Abandoned(outcome_of(error, "reading a mail")) from None
            if data is None:  # If it has been deleted in flight, there is no row left to hold.
                raise Abandoned(DAMAGED)
            yield data

    async def _seven_bit(self, head: bytes, job: Job) -> tuple[bytes, Callable[[], Iterator[bytes]], int]:
        """The head, the body and its size. A large body waits on disk, as sending it may take minutes."""
        folder = str(self.router.settings.queue.database.parent)
        spool = tempfile.SpooledTemporaryFile(2 * PIECE, dir=folder)  # noqa: SIM115

        def write(body: bytes) -> bytes:
            new_head, pieces = seven_bit_message(head, body)
            for data in pieces:  # `writelines` would hold it all before it turned to the disk.
                spool.write(data)
            return new_head

        def read() -> Iterator[bytes]:
            spool.seek(0)
            return iter(lambda: spool.read(PIECE), b"")

        if job.size <= PIECE:
            return write(job.body), read, spool.tell()
        async with self.large_mail.admit(job.size):
            with io.BytesIO() as body:
                body.writelines(self._stored(job))
                return await self.large_mail.aside(lambda: write(body.getvalue())), read, spool.tell()


def outcome_of(error: BaseException, doing: str) -> Outcome:
    """What a failure on our own side means for the mail in hand."""
    match error:
        case Abandoned():
            return error.outcome
        case BadMail():
            return Outcome(Verdict.PERMANENT, str(error))
        case Damaged():
            return DAMAGED
        case StoreError() | OSError():
            return Outcome(Verdict.SLOW_DOWN, f"while {doing}: {describe(error)}")
    log_error(doing, error)
    return Outcome(Verdict.TEMPORARY, f"internal error while {doing}: {type(error).__name__}")


class Worker:
    """Connects, takes a job, sends it and returns its outcomes, while there are jobs. With none, it is a probe."""

    task: asyncio.Task[None]

    def __init__(self, relay: Relay, account: Account, renderer: Renderer, dispatcher: Dispatcher) -> None:
        self.relay, self._account, self._renderer, self._dispatcher = relay, account, renderer, dispatcher
        self.is_retired = False
        self.idle_since = 0.0
        self._connection: Connection | None = None  # Once it is open.
        self._job: Job | None = None
        self._follower: Job | None = None  # Claimed along with the job's fence.
        self._waiter: asyncio.Future[Job | None] | None = None

    @property
    def is_connected(self) -> bool:
        return bool(self._connection and not self._connection.has_ended)

    @property
    def is_silent(self) -> bool:
        """Such a connection says nothing of the relay's health, and must not hold up the rest."""
        return bool(self._connection and self._connection.seconds_waited() >= SILENCE)

    @property
    def is_idle(self) -> bool:
        return bool(self._waiter and not self._waiter.done())

    def take(self, job: Job | None) -> None:
        """The next job. None closes an idle worker's connection."""
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(job)
        else:
            self._follower = job

    def retire(self, *, even_past_the_dot: bool = False) -> None:
        """Call off what has not reached the dot, and take no more."""
        self.is_retired = True
        if self._waiter:
            self.take(None)
        elif not self._connection:
            self.task.cancel()
        elif even_past_the_dot or (self._job and not self._connection.awaits_verdict):
            self._connection.abort("the daemon was stopped")

    def check_patience(self) -> None:
        if self._follower and self._connection and self._connection.seconds_waited() > FOLLOWER_PATIENCE:
            self._return_follower()

    def _return_follower(self) -> None:
        if follower := self._follower:
            self._follower = None
            self._dispatcher.finish(self.relay, follower)

    async def run(self) -> None:
        try:
            while connection := await self._connect():
                self._connection = connection
                await self._carry(connection)
                self._return_follower()
                await connection.close()
                self._connection = None
                if not self._job or self.is_retired or not self.relay.is_open(time.monotonic()):
                    break
        finally:
            if self._job and not self._connection:  # With a connection, the process is failing, and recovery decides.
                self._dispatcher.finish(self.relay, self._job)

    async def _connect(self) -> Connection | None:
        connection, began = Connection(self._account), time.monotonic()
        try:
            await connection.open()
        except Abandoned as ended:
            self._dispatcher.could_not_connect(self.relay, ended.outcome, began)
            return None
        self.relay.learn(News.CONNECTED)
        return connection

    async def _carry(self, connection: Connection) -> None:
        """Returns when the connection should close. A job that is left over wants a new one."""
        while job := self._job or await self._wait_for_job(connection):
            self._job = job
            if self.is_retired or (connection.is_pooled and not connection.is_usable):
                return
            if not await self._deliver(connection, job):
                return
            self._dispatcher.finish(self.relay, job)
            self._job, self._follower = self._follower, None
            if connection.announced not in (None, self._job):  # The envelope of a follower that has been handed back.
                return
            if self.is_retired or not connection.is_usable or not self.relay.is_open(time.monotonic()):
                return

    async def _wait_for_job(self, connection: Connection) -> Job | None:
        self._waiter, self.idle_since = asyncio.get_running_loop().create_future(), time.monotonic()
        self._dispatcher.ask_for_job(self)
        job, self._waiter = await self._waiter, None
        connection.is_pooled |= time.monotonic() - self.idle_since > 1
        return job

    async def _deliver(self, connection: Connection, job: Job) -> bool:
        """True once every row has its outcome."""
        if connection.announced is not job:
            await self._renderer.render(job, connection)
        if job.rcpt_to:
            outcomes = await connection.send(job, functools.partial(self._fence, connection, job))
            for id, address in job.rcpt_to.items():
                if outcome := self._final_outcome(connection, job, outcomes[address]):
                    job.outcomes[id] = outcome
            job.was_attempted, job.content = True, ()
        return len(job.outcomes) == len(job.rows)

    def _final_outcome(self, connection: Connection, job: Job, outcome: Outcome) -> Outcome | None:
        """None asks for another go at once, on a new connection."""
        if outcome.verdict is Verdict.DISCONNECTED:
            return outcome._replace(verdict=Verdict.TEMPORARY) if job.was_attempted and not self.is_retired else None
        if outcome.code >= 500 and not job.mail_from and job.sender != NULL_SENDER:  # A report.
            self._account.refuses_null_sender |= outcome.step is not Step.RCPT  # There, the recipient may be at fault.
            job.uses_null_sender = False
            return None
        if outcome.code == 432:  # Too many connections.
            connection.abort()
            if self._dispatcher.use_fewer_connections(self.relay, outcome):
                self._return_follower()  # Or this worker would connect again for its sake.
                return UNTRIED
        return outcome

    async def _fence(self, connection: Connection, job: Job, accepted: set[str]) -> Job | None:
        ids = [id for id, address in job.rcpt_to.items() if address in accepted]
        if not await self._dispatcher.fence(ids, self if connection.takes_followers else None):
            raise Abandoned(UNTRIED)
        if not (follower := self._follower) or follower.size > PIECE:  # Nothing slow may come between fence and dot.
            return None
        await self._renderer.render(follower, connection)
        return follower if follower.rcpt_to else None


class Dispatcher:
    """Keeps as many workers as the mail needs, and claims their jobs in the writer's every transaction."""

    def __init__(self, scheduler: Scheduler, store: Store, writer: Writer, tasks: asyncio.TaskGroup) -> None:
        self._scheduler, self._store, self._writer, self._tasks = scheduler, store, writer, tasks
        self._accounts: dict[Relay, Account] = {}
        self._workers: dict[Relay, set[Worker]] = defaultdict(set)
        self._idle: dict[Relay, list[Worker]] = defaultdict(list)  # The longest idle first.
        # Of the transaction under way:
        self._at_fence: dict[Relay, list[Worker]] = defaultdict(list)
        self._claimed: list[tuple[Worker, Job]] = []
        self._short_handed: set[Relay] = set()

    def configure(self, accounts: Mapping[Relay, Account], renderer: Renderer) -> None:
        """Workers of the old settings leave once they have heard the replies that are due."""
        self._accounts, self._renderer = dict(accounts), renderer
        self._idle.clear()
        for worker in itertools.chain(*self._workers.values()):
            worker.retire()

    async def stop(self) -> None:
        self.configure({}, self._renderer)
        for patience in (DRAIN_TIME, 1):
            if workers := list(itertools.chain(*self._workers.values())):
                await asyncio.wait([worker.task for worker in workers], timeout=patience)
            for worker in itertools.chain(*self._workers.values()):
                worker.retire(even_past_the_dot=True)

    # What workers ask for

    def ask_for_job(self, worker: Worker) -> None:
        self._idle[worker.relay].append(worker)
        if self._scheduler.may_have_mail:
            self._writer.request_transaction()

    def fence(self, ids: Sequence[int], taker: Worker | None) -> Awaitable[bool]:
        """`taker` can take a job in the same transaction, and write its envelope along with the dot."""

        def fence() -> bool:
            if taker:
                self._at_fence[taker.relay].append(taker)
            return self._store.fence(ids)

        return self._writer.must(fence)

    def finish(self, relay: Relay, job: Job) -> None:
        self._writer.must(self._scheduler.finish(relay, job))

    def could_not_connect(self, relay: Relay, outcome: Outcome, began: float) -> None:
        if outcome.verdict is Verdict.SLOW_DOWN:
            relay.learn(News.NEEDS_A_PAUSE, outcome)
        elif not self.use_fewer_connections(relay, outcome):
            is_last = sum(not worker.is_silent for worker in self._workers[relay]) == 1
            if relay.state is not Health.DOWN or is_last:  # Of attempts that fail together, one counts.
                relay.learn(News.UNREACHABLE, outcome, began)

    def use_fewer_connections(self, relay: Relay, outcome: Outcome) -> bool:
        """A relay is not down while other connections to it work."""
        connected = [worker for worker in self._workers[relay] if worker.is_connected]
        if working := sum(is_crowded(outcome) or not worker.is_silent for worker in connected):
            relay.use_fewer(working)
        return bool(working)

    # Claims

    def accept(self, mail: Mail, client: str) -> int:
        """Store a client's mail. If no other waits and a worker is free, it is claimed as it is written.

        In the benchmark, that is a tenth quicker for one client, and a fifth for mail to 50 recipients.
        """
        lane = None if self._scheduler.may_have_mail else self._store.lane_for(mail)
        relay = self._scheduler.free_relay(lane, len(mail.recipients)) if lane else None
        takers = self._takers(relay) if relay else []
        if not (lane and relay and takers and (job := self._store.accept_claimed(mail, client, lane))):
            return self._store.accept(mail, client)
        self._scheduler.start(relay, job)
        self._assign(takers[0], job)
        return min(job.rows)

    def _may_add(self, relay: Relay) -> bool:
        return len(self._workers[relay]) < relay.connections(time.monotonic())

    def _takers(self, relay: Relay) -> list[Worker]:
        """Who could have a job, the best first. A follower waits behind another job, so a new worker is better."""
        return self._idle[relay][::-1] + ([] if self._may_add(relay) else self._at_fence[relay])

    def _assign(self, worker: Worker, job: Job) -> None:
        self._claimed.append((worker, job))
        (self._idle if worker.is_idle else self._at_fence)[worker.relay].remove(worker)

    def before_commit(self) -> None:
        for relay in self._accounts if self._scheduler.may_have_mail else ():
            jobs = self._scheduler.claim(relay, len(takers := self._takers(relay)))
            for worker, job in zip(takers, jobs, strict=False):
                self._assign(worker, job)
            if len(jobs) == len(takers) and self._may_add(relay) and self._scheduler.has_work(self._store, relay):
                self._short_handed.add(relay)

    def after_commit(self, succeeded: bool) -> None:
        for worker, job in self._claimed:
            if not succeeded:
                self._scheduler.unclaim(worker.relay, job)
                if worker.is_idle:
                    self._idle[worker.relay].append(worker)
            elif worker.is_retired:
                self.finish(worker.relay, job)
            else:
                worker.take(job)
        for relay in self._short_handed:
            if relay.is_open(time.monotonic()):
                self._add_worker(relay)
        self._at_fence, self._claimed, self._short_handed = defaultdict(list), [], set()

    def _add_worker(self, relay: Relay, *, only_as_probe: bool = False) -> None:
        """Until one connection works there is only one attempt, so that a wrong password is not tried ten times."""
        workers, now = self._workers[relay], time.monotonic()
        responsive = [worker for worker in workers if not worker.is_silent]
        may_double = len(responsive) < 2 * sum(worker.is_connected for worker in responsive)
        may_grow = relay.state is Health.UP and self._may_add(relay) and may_double and not only_as_probe
        has_place = len(workers) < relay.settings.connections and now > relay.crowded_at + SILENCE
        replaces_silent = has_place and not responsive
        if relay in self._accounts and (not workers or replaces_silent or may_grow):
            worker = Worker(relay, self._accounts[relay], self._renderer, self)
            workers.add(worker)
            worker.task = self._tasks.create_task(worker.run())
            worker.task.add_done_callback(lambda _: self._remove(worker))

    def _remove(self, worker: Worker) -> None:
        self._workers[worker.relay].discard(worker)
        if self._scheduler.may_have_mail and self._accounts:
            self._writer.request_transaction()

    def look(self, reader: Store) -> bool:
        """Let time act: probes fall due, and idle connections close. True if an idle worker could have a job."""
        now, has_claims = time.monotonic(), False
        for relay, account in self._accounts.items():
            idle = self._idle[relay]
            for worker in [each for each in idle if not each.is_connected or each.idle_since < now - IDLE_CONNECTION]:
                idle.remove(worker)
                worker.take(None)
            for worker in self._workers[relay]:
                worker.check_patience()
            is_locked_out = relay.state is Health.DOWN and relay.why_down.step in (Step.LOGIN, Step.TOKEN)
            if is_locked_out and account.secrets_changed():
                relay.try_now()
            if self._scheduler.has_work(reader, relay):
                has_claims |= bool(idle)
                if not (idle or self._claimed):
                    self._add_worker(relay)
            elif now >= relay.probe_at:
                if idle:  # Only a new connection shows that the relay can still be reached.
                    idle.pop().take(None)
                self._add_worker(relay, only_as_probe=True)
        return has_claims


class Intake:
    """Makes mail of the rows that programs insert, and has queued rows placed."""

    def __init__(
        self, scheduler: Scheduler, store: Store, reader: Store, writer: Writer, disk: Disk, large_mail: LargeMail
    ) -> None:
        self.wanted = asyncio.Event()
        self._scheduler, self._store, self._reader, self._writer = scheduler, store, reader, writer
        self._disk, self._large_mail = disk, large_mail
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True
        self.wanted.set()

    async def run(self) -> None:
        while await self.wanted.wait() and not self._is_stopping:
            self.wanted.clear()
            rows, may_go_on = await self._writer.must(self._claim)
            if rows:
                await self._take(rows)
            self._scheduler.end_intake(rows)
            if may_go_on:
                self.wanted.set()

    def _claim(self) -> tuple[list[Unplaced], bool]:
        rows, progressed = self._scheduler.claim_unplaced(INTAKE_BATCH, has_room=self._disk.has_room())
        return rows, progressed and self._store.has_unplaced()

    async def _take(self, rows: list[Unplaced]) -> None:
        with self._reader.snapshot():
            started = [as_future(self._start, row) for row in rows]
        errors = zip(rows, await asyncio.gather(*started, return_exceptions=True), strict=True)
        if outcomes := {row.id: outcome_of(error, "making mail of the row") for row, error in errors if error}:
            await self._writer.must(functools.partial(self._store.settle, outcomes, time.time()))

    def _start(self, row: Unplaced) -> Awaitable[None]:
        if row.size > self._store.queue.max_size:
            raise too_large(self._store.queue.max_size)

        def keep(mail: Mail) -> Awaitable[None]:
            return self._writer.may(functools.partial(self._store.adopt, row.id, mail))

        return self._large_mail.prepare(row.size, functools.partial(self._make, row, self._store.router), keep)

    def _make(self, row: Unplaced, router: Router) -> Mail:
        if row.size <= PIECE:
            raw, sender, recipients = self._reader.columns(row.id).composed()
        else:
            with contextlib.closing(Store(router)) as own:  # A thread needs a connection of its own.
                raw, sender, recipients = own.columns(row.id).composed()
        settings, host = router.settings, router.settings.hostname
        check_recipient_count(recipients, settings.ingress)
        # The sender is judged now, while the row can still be mended.
        router.envelope_sender(sender, next((each.rewrite_from for each in settings.relay if each.rewrite_from), None))
        router.required_route(sender)
        now = min(max(row.accepted, row.send_after or 0), time.time())
        trace = f"by {host} (mailqueued, from SQL) id {row.id}"
        mail = prepare(raw, sender, recipients, trace=trace, host=host, now=now)
        if row.priority or row.send_after:  # The columns outrank the header.
            mail = mail._replace(priority=row.priority or mail.priority, send_after=row.send_after or mail.send_after)
        return mail


@dataclass(eq=False)
class Cycle:
    """The one polling loop. It looks with the reading connection, and asks for the write lock only to write."""

    scheduler: Scheduler
    dispatcher: Dispatcher
    intake: Intake
    store: Store
    reader: Store
    writer: Writer
    disk: Disk
    more_chores: Sequence[Chore]
    exchange_notes: Callable[[Mapping[str, Any]], Mapping[str, object]]  # Sees the notes, and gives some to be saved.

    def __post_init__(self) -> None:
        self.came_round = time.monotonic()  # Waiting for a lock or for disk space counts: a restart would not help.
        self.progressed = time.time()
        self._notes: dict[str, Any] = {}
        self._writing: asyncio.Future[list[Any]] | None = None
        self._tidying: asyncio.Task[None] | None = None
        self._tidied = self._tidy_tried = time.time()
        self._is_failing = self._has_chores = False

    async def run(self, recovery: Awaitable[None]) -> None:
        await asyncio.shield(recovery)
        self.disk.keep_reserve()
        try:
            while True:
                try:
                    self._come_round()
                except StoreError as error:
                    self._complain(error)
                LOG.flush()
                if not self.writer.is_hung:
                    self.came_round = time.monotonic()
                    if not (self._is_failing or self.writer.is_blocked):
                        self.progressed = time.time()
                pause = min(TICK, self.scheduler.next_deadline() - time.monotonic() + 0.001)
                if self._has_chores and not self._is_failing and self._writing and not self._writing.done():
                    await asyncio.wait([self._writing], timeout=pause)  # Their next batch need not wait for a tick.
                else:
                    await asyncio.sleep(pause)
        finally:
            if self._tidying:
                self._tidying.cancel()

    def _complain(self, error: BaseException | None) -> None:
        if error and not isinstance(error, StoreError):
            raise error
        if isinstance(error, StoreError) and not self.writer.is_blocked:
            self.writer.complain(error)
        self._is_failing = bool(error)

    def _come_round(self) -> None:
        if not self.reader.is_in_place():
            self.writer.request_transaction()  # At which the writer rescues what it can, and stops the daemon.
            return
        if self.scheduler.clock_has_jumped():
            self.writer.must(lambda: self.store.correct_times(time.time()))
        self._read_notes()
        self.scheduler.look(self.reader)
        has_claims = self.dispatcher.look(self.reader)
        if self.reader.has_unplaced():
            self.intake.wanted.set()
        if self._writing and not self._writing.done():
            return
        self._complain(next(filter(None, self._writing.result()), None) if self._writing else None)
        shortfall = self.disk.shortfall(self.store.queue.max_size)
        chores = self.scheduler.chores(self.reader, shortfall)
        chores += [chore for chore in self.more_chores if chore.find(self.reader)]
        self._has_chores = bool(chores)
        writes: list[Callable[[], None]] = [functools.partial(self._do, chore) for chore in chores]
        if has_claims:
            writes.append(self.dispatcher.before_commit)  # As an operation of its own, its errors come here.
        if any(name.startswith("events ") for name in self._notes):
            writes.append(self.store.take_left_events)
        if changed := self.changed_notes():
            writes.append(functools.partial(self.store.set_notes, changed))
        self._writing = asyncio.gather(*map(self.writer.may, writes), return_exceptions=True) if writes else None
        self._tidy_if_due(bool(shortfall))

    def _do(self, chore: Chore) -> None:
        if ids := chore.find(self.store):  # Others may have written since the first look.
            chore.act(ids)

    def _read_notes(self) -> None:
        before, self._notes = self._notes, self.reader.notes()
        is_paused = bool(self._notes.get("paused"))
        if is_paused != bool(before.get("paused")):
            log("paused" if is_paused else "resumed")
        self.scheduler.is_paused = is_paused
        if before and before.get("resets") != self._notes.get("resets"):
            for relay in self.scheduler.relays:
                relay.try_now()

    def changed_notes(self) -> dict[str, object]:
        """What `status` and the next start need to know."""
        notes = self.exchange_notes(self._notes)
        return {name: value for name, value in notes.items() if self._notes.get(name) != value}

    def _tidy_if_due(self, is_short: bool) -> None:
        now, written = time.time(), self.reader.last_write()
        if not written:
            self._tidied = now
        elif not self._tidying or self._tidying.done():
            shrink = is_short or now - written > TIDY_AFTER
            pause = TICK if is_short and self.reader.free_bytes() else 2
            if abs(now - self._tidy_tried) > pause and (shrink or abs(now - self._tidied) > TIDY_WITHIN):
                self._tidying = asyncio.create_task(self._tidy(shrink))

    async def _tidy(self, shrink: bool) -> None:
        if await self.writer.tidy(shrink=shrink):
            self._tidied = time.time()
        self._tidy_tried = time.time()
        self.disk.keep_reserve()


# ======================================================================================================================
# INGRESS: the SMTP server that apps talk to. It says 250 only once the writer has committed the mail.
# ======================================================================================================================

IDLE_TIMEOUT = 300  # RFC 5321 4.5.3.2.7
MAX_COMMAND = 4096
LOGIN_FAILURES = Rate(10, 600)  # For each client address and user.
LOGIN_FAILURES_PER_CONNECTION = 3
_HTTP_WORDS = ("GET", "POST", "PUT", "OPTIONS", "CONNECT", "HOST:")
_has_status = re.compile(r"3\d\d |\d{3} \d\.\d").match
_PATH = re.compile(r'<((?:[^<>"]++|"(?:\\.|[^"\\])*+")*+)(?:>+|$)')
_is_bare_path = re.compile(r'(FROM|TO):<([^<>"@ ][^<>" ]*+)>').fullmatch  # The usual form: 4% quicker on a burst.
_ENVELOPE_PARAMETERS = {"FROM": {"SIZE", "BODY", "SMTPUTF8", "AUTH", "RET", "ENVID"}, "TO": {"NOTIFY", "ORCPT"}}


def parse_path(keyword: str, argument: str) -> tuple[str, dict[str, str]]:
    """The address and parameters of MAIL FROM or RCPT TO, however sloppy, so long as one address is clearly meant."""
    if (usual := _is_bare_path(argument)) and usual[1] == keyword:
        return parse_address(usual[2]), {}
    word, colon, rest = argument.partition(":")
    if not colon or word.strip().upper() != keyword:
        raise BadMail(f"expected {keyword}:<address>", Rejection.ADDRESS, "501 5.5.4")
    rest = rest.strip(" \t")
    match = _PATH.search(rest)
    if match and not (match.start() and re.search(r"@.*=|^[^\"]*@", rest[: match.start()])):
        path, rest = match[1].strip(" "), rest[match.end() :]
    else:
        path, _, rest = rest.partition(" ")
        path = path or " "
    if path.startswith("@"):  # A source route (RFC 5321 3.3).
        path = path.partition(":")[2] or path
    parameters = {}
    for word in rest.split():
        name, _, value = word.upper().partition("=")
        parameters[name] = value
        if name not in _ENVELOPE_PARAMETERS[keyword]:
            raise BadMail(f"unknown parameter {name[:50]!r}", Rejection.ADDRESS, "555 5.5.4")
    return (NULL_SENDER if keyword == "FROM" and not path else parse_address(path)), parameters


class DataReader:
    """Finds the end of DATA in a stream, and undoes dot-stuffing. Only CRLF.CRLF is the end (RFC 5321 4.1.1.4)."""

    def __init__(self) -> None:
        self._tail = CRLF  # What may be the start of the end. DATA's own CRLF comes first, and is not content.
        self._skip = len(CRLF)

    def feed(self, chunk: bytes | bytearray) -> tuple[bytes, bytes | None]:
        """The content so far, and once the end has come, the bytes that follow it."""
        data, rest = self._tail + chunk, None
        dot = first_dot_line(data)
        if dot and (end := data.find(b"\r\n.\r\n", max(dot - 2, 0))) >= 0:
            stop, rest = end + 2, data[end + 5 :]
        else:
            self._tail = next((start for start in (b"\r\n.\r", b"\r\n.", CRLF, b"\r") if data.endswith(start)), b"")
            stop = len(data) - len(self._tail)
        if 0 < dot < stop:
            data = data[:stop].replace(b"\r\n.", CRLF)
            stop = len(data)
        content = data[self._skip : stop]
        if stop:
            self._skip = 0
        return content, rest


def unstuff_bare_lines(data: bytes) -> bytes:
    """Some clients that end lines with a bare LF, such as Python's smtplib, double the dots there too.

    A single dot after a bare LF shows a client that does not, and then every dot is content.
    """
    if not first_dot_line(data) or b"\n.." not in data or re.search(rb"\n(?<!\r\n)\.(?!\.)", data):
        return data
    return data.replace(b"\r\n.", b"\r\n..").replace(b"\n.", b"\n")


class Upload:
    """One message on its way in. It is read to its end whatever happens, or the client would not hear a refusal."""

    def __init__(self, max_size: int, disk: Disk) -> None:
        self.size = 0
        self.problem: Exception | None = None
        self._max_size, self._disk, self._reader = max_size, disk, DataReader()
        self._unwritten: list[bytes] = []
        self._spool: io.FileIO | None = None  # Only for large mail.

    def feed(self, chunk: bytes | bytearray) -> bytes | None:
        """Once the end has come, the bytes that follow it."""
        content, rest = self._reader.feed(chunk)
        self.size += len(content)
        if self.size > self._max_size:
            self._discard(too_large(self._max_size))
        elif not self.problem:
            self._unwritten.append(content)
            if self.size > PIECE:
                self._write()
        return rest

    def _write(self) -> None:
        content, self._unwritten = b"".join(self._unwritten), []
        with contextlib.suppress(OSError):
            self._spool = self._spool or tempfile.TemporaryFile(buffering=0, dir=self._disk.folder)  # noqa: SIM115
            if self._disk.has_room(self.size) and self._spool.write(content) == len(content):
                return
        self._discard(DiskFull())

    def _discard(self, problem: Exception) -> None:
        self.problem, self._unwritten = problem, []
        if self._spool:
            self._spool.close()

    def take(self) -> bytes:
        if self.problem:
            raise self.problem
        if not self._spool:
            return unstuff_bare_lines(b"".join(self._unwritten))
        with self._spool:
            self._spool.seek(0)
            return unstuff_bare_lines(self._spool.read())


def server_tls_context(settings: IngressSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = f"ingress.tls_cert {settings.tls_cert} with tls_key {settings.tls_key or '(not set)'}"
        raise UserError(f"cannot load {files}: {describe(error)}", os.EX_CONFIG) from None
    return context


class FailedLogins:
    def __init__(self) -> None:
        self._times: dict[object, list[float]] = {}

    def check(self, who: object, expected: str, given: bytes) -> bool | None:
        """Whether the password is right, or None if `who` has failed too often to be told."""
        now = time.monotonic()
        since = now - LOGIN_FAILURES.seconds
        failures = [when for when in self._times.get(who, ()) if when > since]
        if len(failures) >= LOGIN_FAILURES.limit:
            return None
        if expected and hmac.compare_digest(expected.encode(), given):
            return True
        self._times.pop(who, None)
        self._times[who] = [*failures, now]  # Now the newest entry, so the stale ones are at the front.
        while self._times[oldest := next(iter(self._times))][-1] <= since:
            del self._times[oldest]
        return False


# Given an XSENDMAIL command's words and our name: how to make its input into mail. It raises UserError if the call is
# not a plain submission.
type Shortcut = Callable[[list[str], str], Callable[[bytes], Submitted]]
type Accept = Callable[[Mail, str], int]  # Stores the mail of a client, within a transaction, and returns its id.


class Ingress:
    """The listeners, and what their sessions share."""

    def __init__(
        self, accept: Accept, writer: Writer, disk: Disk, large_mail: LargeMail, publish: Publish, shortcut: Shortcut
    ) -> None:
        self._accept, self._writer, self._disk, self._large_mail = accept, writer, disk, large_mail
        self.publish, self.shortcut = publish, shortcut
        self.loop = asyncio.get_running_loop()
        self.sessions: set[Session] = set()
        self.is_stopping = False
        self._kept_context: ssl.SSLContext | None = None  # A tls: listener keeps the object that it began with.
        self._certificate_stamp: object = None
        self._failed_logins = FailedLogins()
        self._servers: list[asyncio.AbstractServer] = []
        logging.getLogger("mail.log").disabled = True  # aiosmtpd would log passwords and bodies.

    def configure(self, settings: Settings) -> None:
        self.settings, self.max_size, self.hostname = settings.ingress, settings.queue.max_size, settings.hostname
        self.is_allowed = functools.lru_cache(1024)(self._is_allowed)
        fresh = server_tls_context(settings.ingress)
        self._kept_context = self._kept_context or fresh
        self.tls_context = self._kept_context if fresh else None

    async def serve(self, listener: socket.socket, *, tls: bool) -> None:
        def new_session() -> Session:
            self._renew_certificate()
            return Session(self, encrypted=tls)

        loop, context = cast(Any, self.loop), self.tls_context if tls else None
        if listener.family == socket.AF_UNIX:
            server = await loop.create_unix_server(new_session, sock=listener, backlog=1024, cleanup_socket=False)
        else:
            server = await loop.create_server(new_session, sock=listener, ssl=context, backlog=1024)
        self._servers.append(server)

    def stop(self) -> None:
        self.is_stopping = True
        for server in self._servers:
            server.close()
        for session in list(self.sessions):
            session.leave_unless_storing()

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            raise too_large(self.max_size)
        if not self._disk.has_room(size):
            raise DiskFull

    def new_upload(self) -> Upload:
        return Upload(self.max_size, self._disk)

    def enqueue(self, size: int, make: Callable[[], Mail], client: str) -> Awaitable[int]:
        def keep(mail: Mail) -> Awaitable[int]:
            return self._writer.may(functools.partial(self._accept, mail, client), has_client=True)

        return self._large_mail.prepare(size, make, keep)

    def _renew_certificate(self) -> None:
        """Load the files if they have changed. A trial comes first, as a renewal may have replaced only one so far."""
        if self.tls_context and (certificate := self.settings.tls_cert):
            with contextlib.suppress(OSError, UserError):
                if (stamp := file_stamp(certificate, self.settings.tls_key)) != self._certificate_stamp:
                    self._certificate_stamp = stamp
                    server_tls_context(self.settings)
                    self.tls_context.load_cert_chain(certificate, self.settings.tls_key, password="")

    def _is_allowed(self, host: str) -> bool:
        return any(ipaddress.ip_address(host) in network for network in self.settings.allow_networks)

    def check_login(self, host: str, name: str, password: bytes) -> bool | None:
        """None if this client has failed too often as this user. One app's mistake does not lock out the others."""
        if not self.settings.user:  # An allowed client may insist on logging in.
            return True
        user = next((user for user in self.settings.user if user.name == name), None)
        expected = read_secret(user.password, user.password_file) if user else ""
        return self._failed_logins.check((host, user.name if user else ""), expected, password)


def _command(answer: Callable[[Session, str], str]) -> Any:
    """As aiosmtpd calls it."""

    async def command(session: Session, argument: str | None) -> None:
        await session.reply_in_group(session.answer_with(answer, argument or ""))

    return command


class Session(aiosmtpd.smtp.SMTP):
    """One client. aiosmtpd runs the dialogue, and these are the parts of it that are wrong for us, or unbounded.

    Its MAIL and RCPT decode addresses into line breaks and refuse what real senders send. Its DATA does not bound
    memory, and keeps an envelope after an error. Its timer cuts off active uploads, and its TLS keeps 256 KiB a client.
    """

    line_length_limit = 2 * MAX_COMMAND
    command_size_limit = MAX_COMMAND
    command_size_limits = defaultdict(lambda: MAX_COMMAND)  # noqa: RUF012
    AuthLoginUsernameChallenge = "Username:"
    AuthLoginPasswordChallenge = "Password:"

    def __init__(self, ingress: Ingress, *, encrypted: bool) -> None:
        self._ingress, self._encrypted, self.loop = ingress, encrypted, ingress.loop
        self._host = ""  # The client's address. Empty on a Unix socket.
        self._client = self._helo = self._user = ""
        self._trusted = False
        self._login_failures = 0
        self._refused: dict[Rejection, tuple[str, int]] = {}  # This transaction's first reply and count, by reason.
        self._upload: Upload | None = None  # From the 354 to the end of the data.
        self._storing: asyncio.Future[int] | None = None  # From there to the reply,
        self._early = bytearray()  # and what has arrived meanwhile.
        self._unsaid = ""  # See `reply_in_group`.
        self._heard = time.monotonic()
        self._end_transaction()
        self.session = self._handler_coroutine = None  # Until `_start_aiosmtpd`.

    def _start_aiosmtpd(self) -> None:
        super().__init__(
            None,
            hostname=self._ingress.hostname,
            enable_SMTPUTF8=True,
            auth_require_tls=False,
            authenticator=self._check_login,
            loop=self.loop,
        )
        self._smtp_methods.update(dict.fromkeys(_HTTP_WORDS, self._refuse_http))
        self._timeout_handle = self._watching
        super().connection_made(self._link)

    def __dir__(self) -> list[str]:
        """aiosmtpd inspects all of these for each client. Listing only what it needs saves 0.2 ms."""
        return _SESSION_METHODS

    # The connection

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._link = cast(asyncio.Transport, transport)
        self._watching = self.loop.call_later(IDLE_TIMEOUT, self._watch)
        ingress, peer = self._ingress, transport.get_extra_info("peername")
        if isinstance(peer, tuple):
            self._client = self._host = peer[0].removeprefix("::ffff:").partition("%")[0]
            self._trusted = ingress.is_allowed(self._host)
        elif (sock := transport.get_extra_info("socket")) and sock.family == socket.AF_UNIX:
            self._client, self._trusted = f"uid:{_peer_uid(sock)}", True
        ingress.sessions.add(self)
        if ingress.is_stopping:
            self.leave_unless_storing()
        elif len(ingress.sessions) > ingress.settings.max_connections:
            self._hang_up(self._reject(Rejection.CONNECTIONS, "421 4.3.2 Too many connections; try again later"))
        else:
            self._say(f"220 {ingress.hostname} ESMTP mailqueued")

    def connection_lost(self, error: Exception | None) -> None:
        self._hang_up("")
        self._end_transaction()
        self._watching.cancel()
        if self.session:
            super().connection_lost(None)

    def data_received(self, data: bytes) -> None:
        if self._storing:
            self._early += data
            if len(self._early) > PIECE:
                self._link.pause_reading()
        elif self._upload:
            self._receive(self._upload, data)
        elif self.session:
            super().data_received(data)
        elif not self._answer_lone_command(data):
            self._start_aiosmtpd()
            super().data_received(data)

    def _answer_lone_command(self, line: bytes) -> bool:
        """The one fast path: until a client pipelines, or says anything else, it does without aiosmtpd's loop.

        In the benchmark, that loop alone is 29% slower with a connection for each mail, and 24% with 50 recipients.
        """
        answer = _LONE_COMMANDS.get(line[:5].upper().rstrip())
        if not answer or line.find(b"\n", 0, MAX_COMMAND) != len(line) - 1 or self._link.get_write_buffer_size():
            return False
        self._heard = time.monotonic()
        self._say(self.answer_with(answer, line[5:].strip().decode(errors="surrogateescape")))
        return True

    def eof_received(self) -> bool | None:
        """A script may write its whole dialogue and shut its end. That is carried out, unless the store is slow."""
        if (self._storing or (self.session and self._unread)) and not self._encrypted:
            self.loop.call_later(1, self._hang_up, "")
            return True
        return False

    def pause_writing(self) -> None:
        if not self.session:  # It stops reading for as long as the client does not.
            self._start_aiosmtpd()
        super().pause_writing()

    @property
    def _unread(self) -> bytearray:
        return cast(bytearray, cast(Any, self._reader)._buffer)

    def _say(self, reply: str) -> None:
        if self._unsaid:
            reply, self._unsaid = (self._unsaid + reply).removesuffix("\r\n"), ""
        if reply and not self._link.is_closing():
            self._link.write(reply.encode("ascii", "backslashreplace") + CRLF)

    async def push(self, status: str | bytes) -> None:
        """Give aiosmtpd's own replies an enhanced status code, and keep a client's text in them harmless."""
        reply = printable(status if isinstance(status, str) else status.decode())[:400]
        if not reply.startswith("220"):  # Its greeting. The client has had ours.
            general = "5.5.0" if reply[0] == "5" else f"{reply[0]}.0.0"
            await self.reply(reply if _has_status(reply) else f"{reply[:4]}{general} {reply[4:]}")

    async def reply_in_group(self, reply: str) -> None:
        """While another command waits, this reply can share a write with that one's, which follows at once."""
        if reply and b"\n" in self._unread and len(self._unsaid) < MAX_COMMAND and not self._link.is_closing():
            self._unsaid += f"{reply}\r\n"
        else:
            await self.reply(reply)

    async def reply(self, reply: str) -> None:
        self._say(reply)
        if self._link.is_closing():  # What else it has sent is not carried out.
            raise asyncio.CancelledError
        if self._link.get_write_buffer_size():
            await self._drain_helper()  # type: ignore[attr-defined]

    def _hang_up(self, reply: str) -> None:
        self._ingress.sessions.discard(self)
        self._say(reply)
        if not self._link.is_closing():
            if self._link.get_write_buffer_size():  # A client that does not read would keep its socket for ever.
                self.loop.call_later(5, self._link.abort)
            self._link.close()
        self._upload = None
        if self._storing:
            self._storing.cancel()
        if self._handler_coroutine:
            self._handler_coroutine.cancel()

    def _end_dialogue(self, reply: str) -> NoReturn:
        """Hang up from within aiosmtpd's loop, which must not go on to what else the client has sent."""
        self._hang_up(reply)
        raise asyncio.CancelledError

    def leave_unless_storing(self) -> None:
        if not self._storing:
            self._hang_up("421 4.3.2 Shutting down; try again later")

    def _reset_timeout(self, duration: float | None = None) -> None:
        self._heard = time.monotonic()

    def _watch(self) -> None:
        left = IDLE_TIMEOUT if self._storing else self._heard + IDLE_TIMEOUT - time.monotonic()
        if left > 0:
            self._watching = self.loop.call_later(left, self._watch)
        else:
            self._hang_up("421 4.4.2 Idle for too long")

    # Rejections

    async def handle_exception(self, error: Exception) -> str:
        return self._reply_to(error)

    def answer_with(self, answer: Callable[[Session, str], str], argument: str) -> str:
        try:
            return answer(self, argument)
        except Exception as error:
            return self._reply_to(error)

    def _reply_to(self, error: BaseException) -> str:
        if isinstance(error, BadMail):
            return self._reject(error.reason, error.reply)
        if isinstance(error, DiskFull):
            return self._reject(Rejection.DISK, "452 4.3.1 Not enough disk space; try again later")
        if isinstance(error, StoreError):
            return self._reject(Rejection.INTERNAL, "451 4.3.0 The queue is busy or unavailable; try again later")
        log_error("serving a client", error)
        return self._reject(Rejection.INTERNAL, "451 4.3.0 Internal error; try again later")

    def _reject(self, reason: Rejection, reply: str, count: int = 1) -> str:
        fields = {"reason": reason, "client": self._client, "from": self._sender or "", "reply": reply[:400]}
        self._ingress.publish([Event("rejected", fields | ({"recipients": count} if count > 1 else {}), count)])
        LOG.flush()
        return reply

    def _end_transaction(self) -> None:
        """However many of its recipients were refused, that makes one line for each reason."""
        while self._refused:
            reason, (reply, count) = self._refused.popitem()
            self._reject(reason, reply, count)
        self._sender: str | None = None
        self._recipients: list[str] = []
        self._smtputf8 = False

    async def _refuse_http(self, _: str | None) -> None:
        """A web page can aim a request at this port, and put SMTP in its body."""
        self._end_dialogue(self._reject(Rejection.ACCESS, "421 4.7.0 This is an SMTP port"))

    # Greeting, TLS and login

    def helo(self, name: str) -> str:
        self._end_transaction()
        self._helo = clean_host_name(name)
        return f"250 {self._ingress.hostname}"

    def ehlo(self, name: str) -> str:
        self.helo(name)
        lines = [self._ingress.hostname, "PIPELINING", f"SIZE {self._ingress.max_size}", "8BITMIME", "SMTPUTF8"]
        if self._ingress.tls_context and not self._encrypted:
            lines.append("STARTTLS")
        if self._may_log_in:
            lines.append("AUTH PLAIN LOGIN")
        return "".join([f"250-{line}\r\n" for line in lines]) + "250 ENHANCEDSTATUSCODES"

    def quit(self, _: str) -> str:
        self._hang_up("221 2.0.0 Bye")
        return ""

    smtp_HELO, smtp_EHLO, smtp_QUIT = _command(helo), _command(ehlo), _command(quit)
    smtp_VRFY = _command(lambda *_: "252 2.0.0 Cannot verify; send the mail")
    smtp_HELP = _command(lambda *_: "214 2.0.0 See RFC 5321")

    async def smtp_STARTTLS(self, arg: str | None) -> None:
        if self._encrypted:
            return await self.reply("503 5.5.1 TLS is already active")
        if not (context := self._ingress.tls_context):
            return await self.reply("454 4.7.0 TLS is not set up")
        if arg:
            return await self.reply("501 5.5.4 STARTTLS takes no argument")
        await self.reply("220 2.0.0 Ready to start TLS")
        self._unread.clear()  # Or plain text would pass for commands from within the tunnel.
        secured = None
        with contextlib.suppress(OSError):
            secured = await self.loop.start_tls(self._link, self, context, server_side=True)
        if not secured or self._link.is_closing():  # The loop does not report the end of a connection in mid-handshake.
            return self.connection_lost(None)
        self._link = self.transport = cast(Any, self._reader)._transport = secured
        self._encrypted, self._helo, self._user, self.session = True, "", "", self._create_session()  # RFC 3207 4.2
        self._end_transaction()

    @property
    def _may_log_in(self) -> bool:
        if not self._ingress.settings.user:
            return self._trusted
        return self._encrypted or not self._host or is_loopback(self._host)

    async def smtp_AUTH(self, arg: str | None) -> None:
        if not self._may_log_in:
            needs_tls = self._ingress.settings.user
            reply = "538 5.7.11 Use STARTTLS before AUTH" if needs_tls else "554 5.7.1 Not in ingress.allow_networks"
            return await self.reply(self._reject(Rejection.ACCESS, reply))
        if self._sender is not None:
            return await self.reply("503 5.5.1 AUTH cannot come within a transaction")
        session = cast(aiosmtpd.smtp.Session, self.session)
        session.host_name, session.extended_smtp = self._helo, True  # Cameras log in after HELO.
        mechanism, _, response = (arg or "").partition(" ")
        await super().smtp_AUTH(f"{mechanism.upper()} {response}".strip())
        if self._login_failures >= LOGIN_FAILURES_PER_CONNECTION:
            self._end_dialogue("421 4.7.0 Too many failed logins")

    async def challenge_auth(
        self, challenge: str | bytes, encode_to_b64: bool = True, log_client_response: bool = False
    ) -> Any:
        try:
            return await super().challenge_auth(challenge, encode_to_b64)
        except ValueError:  # From an overlong line, whose rest would pass for a command.
            self._end_dialogue("501 5.5.2 The response is too long")

    def _check_login(self, _: object, __: object, ___: object, ____: str, login: Any) -> aiosmtpd.smtp.AuthResult:
        name = login.login.decode(errors="replace")
        verdict = self._ingress.check_login(self._host, name, login.password)
        if verdict:
            self._user = name[:100] or "anonymous"
            return aiosmtpd.smtp.AuthResult(success=True)
        self._login_failures += 1
        reply = "454 4.7.0 Too many failed logins; try again later" if verdict is None else "535 5.7.8 Login refused"
        return aiosmtpd.smtp.AuthResult(success=False, handled=False, message=self._reject(Rejection.LOGIN, reply))

    # A mail

    def mail(self, argument: str) -> str:
        if not (self._trusted or self._user):
            if self._ingress.settings.user:
                raise BadMail("Authentication required", Rejection.ACCESS, "530 5.7.0")
            raise BadMail("This client is not in ingress.allow_networks", Rejection.ACCESS, "554 5.7.1")
        if self._sender is not None:
            return "503 5.5.1 MAIL was already given"
        sender, parameters = parse_path("FROM", argument)
        self._ingress.check_size(int(stated) if (stated := parameters.get("SIZE", "")).isdecimal() else 0)
        self._sender, self._smtputf8 = sender, "SMTPUTF8" in parameters
        return "250 2.1.0 Ok"

    def rcpt(self, argument: str) -> str:
        if self._sender is None:
            return "503 5.5.1 MAIL comes first"
        try:
            if len(self._recipients) >= self._ingress.settings.max_recipients:
                raise BadMail("Too many recipients", Rejection.RECIPIENTS, "452 4.5.3")
            self._recipients.append(parse_path("TO", argument)[0])
        except BadMail as error:
            first, count = self._refused.get(error.reason, (error.reply, 0))
            self._refused[error.reason] = first, count + 1
            return error.reply
        return "250 2.1.5 Ok"

    def rset(self, argument: str) -> str:
        if argument:
            return "501 5.5.4 RSET takes no argument"
        self._end_transaction()
        return "250 2.0.0 Ok"

    def data(self, _: str) -> str:
        if not self._recipients:
            return "503 5.5.1 RCPT comes first"
        self._upload = self._ingress.new_upload()
        return "354 End data with <CR><LF>.<CR><LF>"

    smtp_MAIL, smtp_RCPT, smtp_RSET = _command(mail), _command(rcpt), _command(rset)

    async def smtp_DATA(self, arg: str | None) -> None:
        self._say(self.data(""))
        if self._upload and self._unread:
            self.data_received(await self._reader.read(len(self._unread)))
        await self.reply("")

    def _receive(self, upload: Upload, data: bytes) -> None:
        self._heard, envelope = time.monotonic(), (self._sender or "", self._recipients)
        if (rest := upload.feed(data)) is not None:
            self._upload, self._early[:] = None, rest
            size = 0 if upload.problem else upload.size
            self._storing = as_future(self._enqueue, size, lambda: (upload.take(), *envelope))
            self._storing.add_done_callback(self._acknowledge)

    def _acknowledge(self, stored: asyncio.Future[int]) -> None:
        self._storing, self._heard = None, time.monotonic()
        if stored.cancelled():
            return
        error = stored.exception()
        self._say(self._reply_to(error) if error else f"250 2.0.0 Ok: queued as {stored.result()}")
        self._end_transaction()
        if self._ingress.is_stopping:
            self.leave_unless_storing()
        elif self._early and not self._link.is_closing():
            self._link.resume_reading()
            self.data_received(self._early.take_bytes())

    async def smtp_XSENDMAIL(self, arg: str | None) -> None:
        """See `SendmailCall.hand_over`. After any refusal the caller submits by SMTP, and that refusal is logged."""
        try:
            if self._host or self._sender is not None:
                raise ValueError
            words = bytes.fromhex(arg or "").decode(errors="surrogateescape").split("\0")
            convert = self._ingress.shortcut(words, self._ingress.hostname)
            await self.reply("354 Send the size, a line feed and the input")
            if not 0 <= (size := int(await self._reader.readline())) <= SHORTCUT_LIMIT:
                raise ValueError
            message, sender, recipients = convert(await self._reader.readexactly(size))
            self._ingress.check_size(len(message))
            check_recipient_count(recipients, self._ingress.settings)
            self._smtputf8 = not "".join([sender, *recipients]).isascii()
            self._storing = as_future(self._enqueue, size, lambda: (message, sender, recipients))
            self._end_dialogue(f"250 2.0.0 Ok: queued as {await self._storing}")
        except ValueError, UserError, BadMail, StoreError:
            self._end_dialogue("554 5.5.0 Submit this by SMTP")

    def _enqueue(self, size: int, submission: Callable[[], Submitted]) -> Awaitable[int]:
        host, protocol = self._ingress.hostname, "ESMTPS" if self._encrypted else "ESMTP"
        if self._user:
            protocol += "A"  # RFC 3848
        origin = address_literal(self._host) if self._host else self._client
        trace = f"from {self._helo or 'unknown'} ({origin})\r\n\tby {host} (mailqueued) with {protocol}"

        def make() -> Mail:
            return prepare(*submission(), trace=trace, host=host, now=time.time(), smtputf8=self._smtputf8)

        return self._ingress.enqueue(size, make, f"{self._user}@{self._client}" if self._user else self._client)


_SESSION_METHODS = [name for name in dir(Session) if name.startswith(("smtp_", "auth_"))]
_LONE_COMMANDS: dict[bytes, Callable[[Session, str], str]] = {
    each.__name__.upper().encode(): each
    for each in (Session.helo, Session.ehlo, Session.mail, Session.rcpt, Session.data, Session.rset, Session.quit)
}


def _peer_uid(sock: socket.socket) -> str:
    if not hasattr(socket, "SO_PEERCRED"):
        return "unknown"
    return str(struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])


# ======================================================================================================================
# ADMINISTRATION: what operators see of the queue and the history, and the changes that they make, up to a restore.
# ======================================================================================================================

STALLED_AFTER = 60
WAITING_TOO_LONG = HOUR
ERROR_SAMPLE = 20_000  # `status` counts the errors of this many rows of each state.
OUTCOMES = ("sent", "expired", "deleted")

# What is wrong, and what to do about it. The alert rules, `status`, notices and the web page all go by this list.
CONDITIONS = {
    "daemon_down": ("The daemon is not running.", "Read the end of its log, and start it."),
    "stalled": ("The daemon is not working through the queue.", "Its log may name a full disk or a locked database."),
    "disk_full": ("The disk is too full to accept mail, or just was.", "Free some space on the database's disk."),
    "relay_down": ("Relay {} is down.", "`mailqueued check` shows which step fails. Mail waits, or uses a spare."),
    "relay_refusing": ("Relay {} is refusing mail.", "See its reply and the account. Mail waits, or uses a spare."),
    "paused": ("Sending is paused {}.", "`mailqueued resume` ends an operator's pause. A relay's ends by itself."),
    "waiting": ("Mail has waited for {}.", "`mailqueued list` shows why. Mend the cause, then `mailqueued retry`."),
    "failed": ("Mail has failed in the last hour ({}).", "See `mailqueued list --state failed`, then retry or resend."),
    "expired": ("Failed mail was purged in the last hour.", "See `mailqueued history --state expired`."),
    "uncertain": (
        "Mail is uncertain, and may or may not have been delivered ({}).",
        "See `mailqueued list --state uncertain` and the relay's log, then release or delete it.",
    ),
    "held": ("Mail is held ({}).", "See `mailqueued list --state held`, then release or delete it."),
}


class Listing(NamedTuple):
    """The queue or the history, as operators see it."""

    columns: Mapping[str, Any]  # By the names that they are shown under.
    state: Any
    error: Any
    time: Any
    order: Sequence[Any]


_HAS_NEXT_TRY = Row.state.in_([State.QUEUED, State.DEFERRED]) & (Row.due > 0)
_NEXT_TRY = fn.iif(_HAS_NEXT_TRY, fn.datetime(Row.due, "unixepoch"), None)
_ROW_COLUMNS = {
    **{name: getattr(Row, name) for name in ("id", "state", "from_address", "to_address")},
    "delivered_to": Row.mailbox,
    "subject": Row.subject,
    "message_id": StoredMail.select(StoredMail.message_id).where(StoredMail.id == Row.mail_id),
    **{name: getattr(Row, name) for name in ("priority", "retry_count", "attempts", "last_try_time")},
    "next_try": fn.iif(Row.state == State.SCHEDULED, Row.send_after, _NEXT_TRY),
    **{name: getattr(Row, name) for name in ("send_after", "created", "error", "content_type", "message")},
}
_HISTORY_COLUMNS = {name: field for name, field in cast(Any, History)._meta.fields.items() if name != "mail_id"}
QUEUE = Listing(_ROW_COLUMNS, Row.state, Row.error, Row.created, [Row.id])
HISTORY = Listing(_HISTORY_COLUMNS, History.outcome, History.reply, History.time, [History.time, History.id])


class Trouble(NamedTuple):
    condition: str
    severity: int  # 1 needs a look, and 2 means that mail is not flowing.
    text: str
    advice: str


class Survey(NamedTuple):
    """The queue at a glance."""

    counts: dict[str, int]
    oldest: float | None  # The age of the mail that has waited longest.
    relays: list[dict[str, Any]]  # See `Relay.summary`.
    troubles: list[Trouble]  # The worst first.
    paused: bool
    running: bool
    pid: int | None
    redirect_to: str | None

    @property
    def severity(self) -> int:
        return self.troubles[0].severity if self.troubles else 0

    @property
    def levels(self) -> dict[str, int]:
        """The severity of every condition, absent or not."""
        return dict.fromkeys(CONDITIONS, 0) | {each.condition: each.severity for each in self.troubles}


@dataclass(frozen=True)
class Selection:
    """Rows that meet all of these."""

    ids: Sequence[int] = ()
    states: Sequence[str] = ()
    recipient: str | None = None
    sender: str | None = None
    subject: str | None = None
    error: str | None = None
    message_id: str | None = None
    since: float | None = None
    before: float | None = None
    anywhere: str | None = None  # In an address, the subject or the Message-ID.
    all: bool = False  # As in --all. See `Admin.states_for`.


def age(seconds: float) -> str:
    """Such as 45s, 5m, 3h 20m or 2d 4h."""
    minutes, hours, days = (int(seconds // unit) for unit in (60, HOUR, DAY))
    if days:
        return f"{days}d {hours % 24}h"
    return f"{hours}h {minutes % 60}m" if hours else f"{minutes}m" if minutes else f"{max(int(seconds), 0)}s"


def count_of(number: int, noun: str = "row") -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def state_of(row: Mapping[str, Any]) -> str:
    """Of a row of the queue, or of the history."""
    return str(row.get("state") or row["outcome"])


def _as_bytes(column: Any) -> Any:
    """As `_raw`."""
    return fn.coalesce(fn.substr(peewee.Cast(column, "BLOB"), 1, PIECE), "")


def _contains(column: Any, text: str) -> Any:
    """Without regard to case. LIKE knows the case of ASCII only, so other text is spelled out for GLOB."""
    if "ss" in text.casefold() and getattr(column, "name", "") == "subject":
        column, text = fn.replace(column, "ß", "ss"), text.replace("ß", "ss")
    column = peewee.Cast(column, "TEXT")
    if text.isascii():
        return peewee.Function("like", ["%" + re.sub(r"[%_\\]", r"\\\g<0>", text) + "%", column, "\\"])
    forms = ({form for form in (c, c.lower(), c.upper()) if len(form) == 1} for c in text)
    pattern = "".join("^" if "^" in each else f"[{''.join(each)}]" for each in forms)  # To GLOB, [^ is a negation.
    is_not_ascii = fn.length(column) < fn.octet_length(column)  # Much quicker to tell.
    return is_not_ascii & fn.glob(f"*{pattern}*", column)


def _has_address(column: Any, text: str) -> Any:
    """A whole address or "@domain" matches only itself, so that bob@example.com does not select jimbob@example.com."""
    if "@" not in text.rstrip("@"):
        return _contains(column, text)
    is_domain = text.startswith("@")
    is_alone = fn.lower(fn.substr(column, -len(text)) if is_domain else column) == text.lower()  # The quick case.
    boundary = "" if is_domain else r"(?<![^\s<,;])"
    is_in_list = fn.search(boundary + re.escape(text) + r"(?![^\s>,;])", _as_bytes(column))
    return _contains(column, text) & (is_alone | is_in_list)


def _is_message_id(column: Any, text: str) -> Any:
    return fn.trim(column, "<>") == text.strip("<>")


def _condition(selection: Selection, listing: Listing) -> Any:
    columns, state, error, when, _ = listing
    recipients, sender = (columns["to_address"], columns["delivered_to"]), columns["from_address"]
    condition: Any = SQL("1")
    if selection.ids:
        condition &= columns["id"].in_(selection.ids)
    if selection.states:
        condition &= peewee.NodeList((SQL("+"), state)).in_(selection.states)  # The index would need a sort.
    if selection.since is not None:
        condition &= when >= sql_time(int(selection.since))
    if selection.before is not None:
        condition &= when < sql_time(int(selection.before))
    searches: list[tuple[Callable[[Any, str], Any], Sequence[Any], str | None]] = [
        (_has_address, recipients, selection.recipient),
        (_has_address, [sender], selection.sender),
        (_contains, [columns["subject"]], selection.subject),
        (_contains, [error], selection.error),
        (_is_message_id, [columns["message_id"]], selection.message_id),
        (_contains, [*recipients, sender, columns["subject"], columns["message_id"]], selection.anywhere),
    ]
    for match, places, text in searches:
        if text is not None:
            condition &= functools.reduce(operator.or_, [match(place, text) for place in places])
    return condition


def _search(pattern: str, text: bytes | None) -> bool:
    return bool(re.search(pattern, decoded(text), re.IGNORECASE))


class Views(Store):
    """The operators' queries."""

    def __init__(self, router: Router, *, has_lock: bool = False, patience: float = 30) -> None:
        super().__init__(router, has_lock=has_lock, patience=patience)
        self.lock = threading.Lock()  # For threads that share it.
        self.live_relays: list[dict[str, Any]] = []  # In the daemon, as a full disk can keep them out of the notes.
        self._peewee.register_function(_search, "search", 2)

    # At a glance

    _WAITING_SINCE = "SELECT count(*), unixepoch(min(max(created, coalesce(send_after, '')))) FROM email_queue"
    _FAILED_SINCE = "FROM email_queue WHERE state = 'failed' AND due >= 0 AND last_try_time >= :time"

    def survey(self) -> Survey:
        now, notes, (is_running, pid) = time.time(), self.notes(), running_daemon(self.path)
        found = {state.value: self._all(f"{self._WAITING_SINCE} WHERE state = '{state}'")[0] for state in State}
        counts = {state: count for state, (count, _) in found.items()}
        began = [found[state][1] for state in (State.QUEUED, State.SENDING, State.DEFERRED)]
        if self.queue.keep_failed is None:
            began.append(self._all(f"{self._WAITING_SINCE} WHERE outage = 1 AND +state = 'failed'")[0][1])
        oldest = max((max(now - each, 0) for each in began if each), default=None)
        relays = self.live_relays or json.loads(notes.get("relays", "[]"))
        if not is_running:
            relays = [relay | {"state": "unknown", "refusing": 0, "slowed": False} for relay in relays]
        redirect_to = json.loads(notes.get("redirect", "[null]"))[0] if is_running else self.queue.redirect_to
        survey = Survey(counts, oldest, relays, [], bool(notes.get("paused")), is_running, pid, redirect_to)
        troubles = [
            Trouble(name, severity, CONDITIONS[name][0].format(detail), CONDITIONS[name][1])
            for name, severity, detail in self._conditions(survey, notes, now)
        ]
        return survey._replace(troubles=sorted(troubles, key=lambda trouble: -trouble.severity))

    def _conditions(self, survey: Survey, notes: Mapping[str, Any], now: float) -> Iterator[tuple[str, int, str]]:
        """Those that hold, each with its severity and the detail for its text."""
        if not survey.running:
            yield "daemon_down", 2, ""
        elif now - lock_file(self.path).stat().st_mtime > STALLED_AFTER:
            yield "stalled", 2, ""
        if not Disk(self.path).has_room() or 0 <= now - notes.get("last disk refusal", 0) < 900:
            yield "disk_full", 2, ""
        if down := [each["name"] for each in survey.relays if each["state"] == "down"]:
            routes = self.router.settings.routes.values()
            is_cut_off = not routes or any(all(each.label in down for each in route) for route in routes)
            yield "relay_down", 2 if is_cut_off else 1, ", ".join(down)
        if refusing := {each["name"]: each["refusing"] for each in survey.relays if each["state"] == "refusing"}:
            yield "relay_refusing", max(refusing.values()), ", ".join(refusing)
        by_relays = [f"by relay {each['name']}" for each in survey.relays if each["state"] == "paused"]
        if pausers := ["by an operator", *by_relays] if survey.paused else by_relays:
            yield "paused", 1, " and ".join(pausers)
        if survey.oldest and survey.oldest > WAITING_TOO_LONG:
            yield "waiting", 1, age(survey.oldest)
        if failed := self._value(f"SELECT count(*) {self._FAILED_SINCE}", time=sql_time(int(now - HOUR))):
            yield "failed", 1, count_of(failed, "recipient")
        if 0 <= now - notes.get("last expired", 0) < HOUR:
            yield "expired", 1, ""
        for state in ("uncertain", "held"):
            if survey.counts[state]:
                yield state, 1, count_of(survey.counts[state], "recipient")

    def commonest_errors(self) -> list[tuple[str, int]]:
        sample = f"SELECT {_raw('error')} FROM email_queue WHERE state = :state LIMIT {ERROR_SAMPLE}"
        errors = Counter(error for state in State for error in self._values(sample, state=state) if error)
        return [(decoded(error), count) for error, count in errors.most_common(5)]

    def by_hour(self, hours: int) -> list[tuple[str, int, int]]:
        """The start of each of the last hours, the recipients sent in it, and the failed rows last tried in it."""
        starts = [sql_time(int(time.time() // HOUR - ago) * HOUR) for ago in range(hours - 1, -2, -1)]
        failures = f"SELECT substr(last_try_time, 1, 13), count(*) {self._FAILED_SINCE} GROUP BY 1"
        sent = "SELECT count(*) FROM email_history WHERE time >= :start AND time < :end AND outcome = 'sent'"
        failed, spans = dict(self._all(failures, time=starts[0])), itertools.pairwise(starts)
        return [(start, self._value(sent, start=start, end=end), failed.get(start[:13], 0)) for start, end in spans]

    # Rows. The ids are found first, so that no snapshot stays open while a reader takes its time.

    def ids(self, selection: Selection, listing: Listing = QUEUE, *, newest: int | None = None) -> Sequence[int]:
        """All of them, oldest first, or so many of the `newest`, newest first."""
        query = listing.state.model.select(listing.columns["id"]).where(_condition(selection, listing)).limit(newest)
        query = query.order_by(*(column.desc() if newest else column for column in listing.order))
        try:
            return array.array("q", (id for (id,) in self._sqlite.execute(*query.sql())))
        except apsw.Error as error:
            raise self._translated(error) from error

    def rows(
        self, ids: Sequence[int], listing: Listing = QUEUE, *, with_text: bool = False
    ) -> Iterator[dict[str, Any]]:
        columns = {name: column for name, column in listing.columns.items() if with_text or name != "message"}
        selected = [fn.iif(fn.typeof(each) == "text", _as_bytes(each), each) for each in columns.values()]
        query = _sql(listing.state.model.select(*selected).where(columns["id"] == SQL(":id")))
        return (dict(zip(columns, _decoded_row(row), strict=True)) for id in ids for row in self._all(query, id=id))

    def find(self, id: int) -> dict[str, Any]:
        """A row of the queue, which has a `state`, or else of the history, which has an `outcome`."""
        for row in itertools.chain(self.rows([id], with_text=True), self.rows([id], HISTORY)):
            return row
        raise UserError(f"no mail has the id {id}, in the queue or in `mailqueued history`")

    def raw_columns(self, id: int) -> Columns | None:
        """Those of an SQL row that has not been made into mail."""
        is_raw = self._all("SELECT 1 FROM email_queue WHERE id = :id AND mail_id ISNULL", id=id)
        return self.columns(id) if is_raw else None

    _CONTENT = """
        SELECT id, head, body FROM email_mail WHERE id = coalesce(
            (SELECT mail_id FROM email_queue WHERE id = :id),
            (SELECT kept.id FROM email_history AS past JOIN email_kept AS kept ON kept.id = past.mail_id
                WHERE past.id = :id AND outcome = 'sent' AND kept.time > :since))"""

    def content(self, id: int, most: int = sys.maxsize) -> bytes | None:
        """At least so much of a row's message, or of the one that its columns stand for. None if it is gone."""
        kept_since = time.time() - self.queue.keep_sent if self.queue.keep_sent else NEVER
        with self.snapshot():
            for mail_id, head, body in self._all(self._CONTENT, id=id, since=kept_since):
                rest = (self.piece(mail_id, at) or b"" for at in range(PIECE, most, PIECE))
                return b"".join([head, body, *itertools.takewhile(bool, rest)])
            return columns.composed()[0] if (columns := self.raw_columns(id)) else None


# What an operator's commands do, in the states that MOVES allows. The triggers do the rest.
_CHANGES = {
    "retry": "UPDATE email_queue SET retry_count = 0, last_try_time = NULL",
    "hold": """UPDATE email_queue SET state = 'held', outage = 0,
        error = 'held by an operator' || coalesce('; before: ' || error, '')""",
    "release": """UPDATE email_queue SET state = iif(flight, 'sending', 'queued'), retry_count = 0, crashes = 0,
        resent = 0, backoffs = 0, last_try_time = NULL, error = NULL, symptoms = NULL, reset_time = datetime('now'),
        send_after = iif(state = 'scheduled', datetime('now'), send_after)""",
    "delete": "DELETE FROM email_queue",
}


class Admin(Views):
    """It also makes the changes that operators ask for."""

    @staticmethod
    def states_for(command: str, selection: Selection) -> list[str]:
        """Uncertain mail must be named by id or state. So must scheduled mail, unless a filter holds or deletes it."""
        spared = {State.UNCERTAIN}
        if command == "release" or selection.all or selection == Selection():
            spared.add(State.SCHEDULED)
        named = selection.states or [state for state in State if selection.ids or state not in spared]
        return [state.value for state in MOVES[command] if state in named]

    def ids_for(self, command: str, selection: Selection) -> Sequence[int]:
        states = self.states_for(command, selection)
        return self.ids(dataclasses.replace(selection, states=states)) if states else []

    def change(self, command: str, ids: Sequence[int], states: Sequence[str]) -> int:
        """Apply a command to those rows that are still in these states, in short transactions. Return their number."""
        statement = f"{_CHANGES[command]} WHERE {_IDS} AND +state IN (SELECT value FROM json_each(:states))"
        changed = 0
        for some in itertools.batched(ids, BATCH, strict=False):
            with self.transaction():
                began = time.monotonic()
                for id in some:  # A statement keeps a copy in memory of each page that it changes.
                    changed += self._change(statement, [id], states=json.dumps(states))
            time.sleep(max((time.monotonic() - began) / 2, 0.003))  # The daemon's turn at the lock.
        return changed

    def set_paused(self, is_paused: bool) -> None:
        with self.transaction():
            self.set_notes({"paused": int(is_paused)})

    def resend(self, id: int, address: str | None, client: str, *, dry_run: bool = False) -> tuple[int, str]:
        """Queue a copy, which takes the place of a failed row. Return its id and its recipient."""
        row, host = self.find(id), self.router.settings.hostname
        if (state := state_of(row)) not in (State.FAILED, "sent"):
            advice = "; `release` sends it" if state in MOVES["release"] else ""
            raise UserError(f"mail {id} is {state}, and resend applies to failed and sent mail{advice}")
        try:
            raw, sender, recipients = self._original(row, address)
            raw = _as_copy(raw, row["to_address"] or "", address)
            mail = prepare(raw, sender, recipients, trace=f"by {host} (mailqueued resend)", host=host, now=time.time())
        except BadMail as error:
            raise UserError(f"mail {id} cannot be sent again: {error}") from None
        if dry_run:
            return 0, ", ".join(recipients)
        with self.transaction():
            if state == State.FAILED and self.state_of(id) != State.FAILED:
                raise UserError(f"mail {id} is no longer failed")
            new = self.accept(mail._replace(priority=row.get("priority") or mail.priority), client, place=False)
            if state == State.FAILED:
                self.replace_failed(id, f"resent as {new}")
        return new, ", ".join(recipients)

    def _original(self, row: Mapping[str, Any], address: str | None) -> Submitted:
        if columns := self.raw_columns(row["id"]):
            return columns._replace(to_address=address or columns.to_address).composed()
        if not (content := self.content(row["id"])):
            raise UserError(f"the content of mail {row['id']} is gone; queue.keep_sent keeps it for resend")
        recipients = parse_recipients([address or row["delivered_to"] or row["to_address"]])
        return content, parse_author(row["from_address"] or "").address, recipients


def _as_copy(message: bytes, recipient: str, corrected: str | None) -> bytes:
    """Without its Message-ID, as receivers drop what they have seen, or the signatures that this breaks."""

    def replaced(item: NamedAddress) -> str | None:
        is_it = corrected and item.address.lower() == recipient.lower()
        return format_address(NamedAddress(item.name, corrected or "")) if is_it else None

    data, fields, start = read_message(message)
    fields = [field for field in fields if field[0] not in (b"message-id", b"dkim-signature")]
    fields = edit_fields(fields, (b"to", b"cc"), lambda value: edit_address_list(value, replaced))
    return join_head(fields) + data[start:]


class Restoration(Store):
    """A file that no daemon serves, on its way to becoming the queue."""

    _SEQUENCES = "SELECT name, seq FROM {}.sqlite_sequence"
    _CLASH = """
        SELECT 1 FROM backup.email_queue AS old JOIN backup.email_mail AS mail ON mail.id = old.mail_id
        WHERE mail.message_id != coalesce((SELECT message_id FROM main.email_mail WHERE id = mail.id),
                                          (SELECT message_id FROM main.email_history WHERE id = old.id)) LIMIT 1"""
    _DOUBT = """
        UPDATE email_queue SET flight = 0, fenced = 0, outage = 0, daemon_writes = abs(daemon_writes) + 1,
            lane = NULL, due = NULL, report_due = NULL, report_id = NULL,
            state = iif(state = 'held', state, 'uncertain'),
            error = iif(state = 'held', error, 'restored from a backup, and may have been sent since'
                                               || coalesce('; before: ' || error, ''))"""

    def doubt_every_row(self) -> int:
        """For a copy of a backup. What became of its rows after it was made is not known. Return their number."""
        if (verdict := self._value("PRAGMA quick_check(1)")) != "ok":
            raise Damaged(f"it is damaged: {verdict}")
        with self.transaction():
            self._all(self._DOUBT)
        return int(self._value("SELECT count(*) FROM email_queue"))

    def skip_ids(self) -> None:
        """For a backup that stands alone. Nobody knows how many ids were given out after it was made."""
        with self.transaction():
            for name in ("email_queue", "email_mail"):  # By the clock too, in case one backup is restored twice.
                known = dict(self._all(self._SEQUENCES.format("main"))).get(name, 0)
                self._set_sequence(name, max(known + 10**9, int(time.time() * 1000)))

    def _set_sequence(self, name: str, last: int) -> None:
        self._all("DELETE FROM main.sqlite_sequence WHERE name = :name", name=name)
        self._all("INSERT INTO main.sqlite_sequence VALUES (:name, :last)", name=name, last=last)

    def take_missing(self, backup: Path) -> int:
        """Add the rows of a doubted backup that neither wait nor have finished here, and return their number."""
        self._all("ATTACH :file AS backup", file=str(backup))
        origin = self.notes()["origin"]
        theirs = self._value("SELECT value FROM backup.queue_note WHERE name = 'origin'")
        is_same = origin == theirs and (origin or not self._all(self._CLASH))  # Format 1 had no origin.
        here, there = (dict(self._all(self._SEQUENCES.format(each))) for each in ("main", "backup"))
        # The ids of another database mean other mail, so they are moved past ours.
        row_gap, mail_gap = (0 if is_same else here.get(name, 0) for name in ("email_queue", "email_mail"))
        unknown = f"id + {row_gap} NOT IN (SELECT id FROM main.email_queue UNION ALL SELECT id FROM main.email_history)"
        missing = "(SELECT mail_id FROM main.email_queue EXCEPT SELECT id FROM main.email_mail)"
        with self._without_triggers(), self.transaction():
            self._copy_from_backup("email_text", unknown, id=row_gap)
            added = self._copy_from_backup("email_queue", unknown, id=row_gap, mail_id=mail_gap)
            self._copy_from_backup("email_history", unknown, id=row_gap, mail_id=mail_gap)
            self._copy_from_backup("email_piece", f"mail_id + {mail_gap} IN {missing}", id=None, mail_id=mail_gap)
            self._copy_from_backup("email_mail", f"id + {mail_gap} IN {missing}", id=mail_gap)
            for name, gap in (("email_queue", row_gap), ("email_mail", mail_gap)):
                self._set_sequence(name, max(here.get(name, 0), there.get(name, 0) + gap))
        return added

    def _copy_from_backup(self, table: str, condition: str, **gaps: int | None) -> int:
        """The columns that both files have, users' own included. A gap is added to a column, and None renumbers it."""
        here, there = self._column_names(table), self._column_names(table, "backup")
        names = {name: here[name] for name in here if name in there and gaps.get(name, 0) is not None}
        values = ", ".join(f"{quoted} + {gaps[name]}" if name in gaps else quoted for name, quoted in names.items())
        target = f"main.{table} ({', '.join(names.values())})"
        self._all(f"INSERT INTO {target} SELECT {values} FROM backup.{table} WHERE {condition}")
        return self._sqlite.changes()


def _opened(file: Path, settings: Settings) -> contextlib.closing[Restoration]:
    elsewhere = dataclasses.replace(settings, queue=dataclasses.replace(settings.queue, path=file))
    return contextlib.closing(Restoration(Router(elsewhere), has_lock=True))


class Restored(NamedTuple):
    rows: int  # Taken from the backup.
    replaced: Path | None  # Where the former database is kept.
    damage: str  # Why only the backup was used, if so.


def restore(backup: Path, settings: Settings) -> Restored:
    database = settings.queue.database
    if backup.stat().st_size == 0 or backup.resolve() == database:
        raise UserError(f"{backup} is not a backup; `mailqueued backup` makes one")
    database.parent.mkdir(0o700, parents=True, exist_ok=True)
    if_served = UserError(f"a daemon is serving {database}; stop it, and any socket unit, first")
    with daemon_lock(database, if_served), contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=database.parent))
        doubted, merged, damage = Path(folder, "backup.db"), Path(folder, "merged.db"), "it is missing or empty"
        rows = _copy_in_doubt(backup, doubted, settings)
        try:
            if database.exists() and database.stat().st_size:
                # Hold the write lock until the file is replaced, so that no mail written meanwhile is left behind.
                stack.enter_context(_opened(database, settings)).begin()
                with _opened(database, settings) as present:
                    present.copy_to(merged)
                with _opened(merged, settings) as copy:
                    rows = copy.take_missing(doubted)
                return Restored(rows, _replace_database(database, merged), "")
        except (UserError, Vetoed) as error:
            if not _is_broken(error):  # Such as a newer format, or a user's constraint that the backup's rows break.
                raise UserError(f"nothing was restored: {error}") from None
            damage = str(error).removesuffix(f"; {_REPAIR_ADVICE}")
        with _opened(doubted, settings) as copy:
            copy.skip_ids()
        return Restored(rows, _replace_database(database, doubted), damage)


def _is_broken(error: BaseException | None) -> bool:
    is_it = isinstance(error, apsw.CorruptError | apsw.NotADBError | apsw.SQLError)
    return is_it or (error is not None and _is_broken(error.__cause__))


def _copy_in_doubt(backup: Path, file: Path, settings: Settings) -> int:
    """Copy a backup, with its mail made uncertain. Return the number of its rows."""
    shutil.copyfile(backup, file)
    with contextlib.suppress(FileNotFoundError):  # A copy of a live database has its newest commits there.
        shutil.copyfile(f"{backup}-wal", f"{file}-wal")
    try:
        with _opened(file, settings) as copy:
            return copy.doubt_every_row()
    except UserError as error:
        reason = str(error).replace(f"cannot use the database {file}: ", "").partition("; ")[0]
        raise UserError(f"{backup} cannot be restored: {reason}") from None


def _replace_database(database: Path, new: Path) -> Path | None:
    kept = Path(f"{database}-replaced-{time.time_ns()}") if database.exists() else None
    with new.open("rb") as file:
        give_away(file.fileno(), database if kept else database.parent)
        os.fchmod(file.fileno(), database.stat().st_mode & 0o666 if kept else 0o600)
    if kept:
        os.link(database, kept)
    for suffix in ("-wal", "-shm"):  # They belong to the old file, and would corrupt the new.
        with contextlib.suppress(FileNotFoundError):
            os.rename(f"{database}{suffix}", f"{kept or f'{database}-replaced-{time.time_ns()}'}{suffix}")
    os.replace(new, database)
    sync(database.parent)
    return kept


# ======================================================================================================================
# MONITORING: metrics for Prometheus, and notices for hosts without it. They run in threads that cannot slow the mail.
# ======================================================================================================================

COUNTERS = {  # By event.
    "accepted": ("accepted", "Recipients taken into the queue."),
    "sent": ("sent", "Recipients taken by a relay."),
    "deferred": ("deferred", "Tries that failed and will be repeated."),
    "failed": ("failed", "Recipients given up on."),
    "expired": ("expired", "Failed recipients purged after keep_failed."),
    "uncertain": ("uncertain", "Recipients whose mail may or may not have been delivered."),
    "duplicate": ("duplicates", "Recipients of mail that was submitted again, and not queued again."),
}
LATENCY_BUCKETS = (
    *(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 7.5, 10, 15, 20, 30, 45),
    *(60 * minutes for minutes in (1, 1.5, 2, 3, 4, 5, 6, 7.5, 10, 15, 20, 30, 45, 60, 120, 240, 360, 720, 1440)),
    math.inf,
)
UNHEALTHY_AFTER = 60  # For /healthz, whose clock stops while the store is locked or full: a restart would not help.
NOTICE_INTERVAL, HEARTBEAT_INTERVAL = 5, 60
HTTP_TIMEOUT = 20

type WsgiApp = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]


def serve_http(app: WsgiApp, listener: socket.socket) -> None:
    """With limits on connections, threads and sizes, so that no client can starve SMTP of them."""
    for name in ("waitress", "waitress.queue"):
        logging.getLogger(name).disabled = True
    server = waitress.server.create_server(
        app,
        sockets=[listener],
        threads=2,
        connection_limit=100,
        channel_timeout=5,
        cleanup_interval=1,
        max_request_header_size=32_000,
        max_request_body_size=32_000,
        asyncore_use_poll=True,  # select() fails on a descriptor above 1023.
        ident="mailqueued",
    )
    threading.Thread(target=server.run, name="http", daemon=True).start()


def call_url(request: urllib.request.Request, ca_file: Path | None = None) -> tuple[int, bytes]:
    """The status, and the start of the body. Raises OSError."""
    context = trusting(None)
    if ca_file:
        context.load_verify_locations(ca_file)
    opener = urllib.request.OpenerDirector()  # It follows no redirect, which could lead away from HTTPS.
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=context))
    opener.add_handler(urllib.request.UnknownHandler())
    if not is_loopback(urllib.parse.urlsplit(request.full_url).hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    request.add_header("User-Agent", f"mailqueued/{__version__}")
    try:
        with opener.open(request, timeout=HTTP_TIMEOUT) as response:
            return response.status, response.read(2**20)
    except (urllib.error.URLError, http.client.HTTPException, ValueError) as error:
        raise OSError(str(getattr(error, "reason", type(error).__name__))) from None


def _labelled(kind: Any, name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = kind(f"mailqueued_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return cast(Metric, family)


class Metrics:
    def __init__(self, views: Views) -> None:
        self._views, notes = views, views.notes()
        self.last_cycle = time.time()  # The daemon keeps this current.
        self.counts = Counter({event: notes.get(f"count {event}", 0) for event in LASTING_EVENTS})
        # What must outlast a restart, and the store cannot count: a refusal may be for a full disk.
        self.notes = {name: value for name, value in notes.items() if name.startswith("count rejected ")}
        self._latencies, self._latency_sum = [0] * len(LATENCY_BUCKETS), 0.0

    def publish(self, events: Sequence[Event]) -> None:
        """Count events, and log those that have anything to say."""
        for name, fields, recipients, seconds, _rows in events:
            self.counts[name] += recipients
            if name == "sent":
                self._latencies[bisect.bisect_left(LATENCY_BUCKETS, seconds)] += recipients
                self._latency_sum += seconds * recipients
            elif name == "rejected":
                note = f"count rejected {fields['reason']}"
                self.notes[note] = self.notes.get(note, 0) + recipients
                if fields["reason"] is Rejection.DISK:
                    self.notes["last disk refusal"] = int(time.time())
        LOG.add([event for event in events if event.fields])

    def collect(self) -> Iterator[Metric]:
        with self._views.lock:
            survey = self._views.survey()
        return itertools.chain(self.describe(), self._gauges(survey))

    def describe(self) -> Iterator[Metric]:
        """Those that need no query. The registry learns their names by this method."""
        for event, (name, meaning) in COUNTERS.items():
            yield CounterMetricFamily(f"mailqueued_{name}", meaning, self.counts[event])
        rejected = {reason.value: self.notes.get(f"count rejected {reason}", 0) for reason in Rejection}
        yield _labelled(CounterMetricFamily, "rejected", "Refusals given to clients.", "reason", rejected)
        yield CounterMetricFamily("mailqueued_log_dropped", "Log lines that nobody read in time.", LOG.dropped)
        bounds = [str(float(bound)).replace("inf", "+Inf") for bound in LATENCY_BUCKETS]
        buckets = list(zip(bounds, itertools.accumulate(self._latencies), strict=True))
        meaning = "Time from acceptance to the relay's 250, for each recipient."
        yield HistogramMetricFamily("mailqueued_delivery_seconds", meaning, buckets, self._latency_sum)
        versions = {"version": __version__, "python": platform.python_version(), "sqlite": apsw.sqlite_lib_version()}
        yield InfoMetricFamily("mailqueued_build", "Always 1.", versions)

    def _gauges(self, survey: Survey) -> Iterator[Metric]:
        relays = {each["name"]: each for each in survey.relays}
        up = {name: each["state"] not in (Health.DOWN, Health.UNKNOWN) for name, each in relays.items()}
        paused = {name: survey.paused or each["slowed"] for name, each in relays.items()}
        refusing = {name: each["refusing"] for name, each in relays.items()}
        levels = {name: level for name, level in survey.levels.items() if name != "daemon_down"}
        gauge = functools.partial(_labelled, GaugeMetricFamily)
        yield gauge("queue_messages", "Recipients in the queue.", "state", survey.counts)
        yield gauge("relay_up", "1 if the last attempt to reach the relay worked.", "relay", up)
        yield gauge("relay_paused", "1 during a slow-down or after `pause`.", "relay", paused)
        yield gauge(
            "relay_refusing", "1 while it refuses some mail, and 2 if it has taken none since.", "relay", refusing
        )
        yield gauge("trouble", "1 if the condition needs a look, and 2 if mail is not flowing.", "condition", levels)
        for name, meaning, value in (
            ("oldest_waiting_seconds", "Age of the oldest mail that is due and not yet sent.", survey.oldest or 0),
            ("database_bytes", "Size of the database and its WAL.", self._views.file_size()),
            ("last_cycle_timestamp_seconds", "When the cycle last made progress.", self.last_cycle),
        ):
            yield GaugeMetricFamily(f"mailqueued_{name}", meaning, value)

    def app(self, seconds_stalled: Callable[[], float]) -> WsgiApp:
        registry = prometheus_client.CollectorRegistry()
        registry.register(cast(Any, self))
        scrape: WsgiApp = prometheus_client.make_wsgi_app(registry)

        def answer(request: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
            status, body = "404 Not Found", b"try /metrics or /healthz\n"
            if request["PATH_INFO"] == "/metrics":
                try:
                    request["REQUEST_METHOD"] = request["REQUEST_METHOD"].replace("HEAD", "GET")
                    return scrape(request, start_response)
                except Exception as error:
                    log_error("serving metrics", error)
                    status, body = "500 Internal Server Error", b"see the log\n"
            elif request["PATH_INFO"] == "/healthz" and seconds_stalled() > UNHEALTHY_AFTER:
                status, body = "503 Service Unavailable", b"the cycle has stalled\n"
            elif request["PATH_INFO"] == "/healthz":
                status, body = "200 OK", b"ok\n"
            start_response(status, [("Content-Type", "text/plain; charset=utf-8")])
            return [body]

        return answer


class Notifier:
    """Tells notify.url when a condition begins and ends, and calls notify.heartbeat_url while there is none."""

    def __init__(self, views: Views) -> None:
        self._views = views
        self._told: dict[str, int] = json.loads(views.notes().get("told", "{}"))  # The severity of each condition.
        self._unsent: deque[dict[str, Any]] = deque(maxlen=100)
        self._is_well = False
        for name, loop in (("watch", self._watch), ("notices", self._send), ("heartbeat", self._beat)):
            threading.Thread(target=loop, name=name, daemon=True).start()

    @property
    def _settings(self) -> Settings:
        return self._views.router.settings

    def _watch(self) -> None:
        """A change counts once two looks in a row have seen it."""
        known, last = dict(self._told), dict(self._told)
        while True:
            try:
                with self._views.lock:
                    survey = self._views.survey()
            except StoreError, UserError, OSError:
                self._is_well = False  # So the heartbeat stops.
            else:
                notify, found = self._settings.notify, {each.condition: each for each in survey.troubles}
                for name, level in survey.levels.items() if notify.url or notify.url_file else ():
                    if level == last.get(name, 0) and level != known.get(name, 0):
                        known[name] = level
                        self._unsent.append(self._notice(name, found.get(name)))
                last = survey.levels
                self._is_well = not found and all(each["state"] != Health.UNKNOWN for each in survey.relays)
            time.sleep(NOTICE_INTERVAL)

    def _notice(self, condition: str, trouble: Trouble | None) -> dict[str, Any]:
        host = self._settings.hostname
        text = f"{trouble.text} {trouble.advice}" if trouble else f"Over: {condition.replace('_', ' ')}."
        text = re.sub(r"\S*@\S*", "[address]", f"mailqueued on {host}: {text}")  # A relay may be named after one.
        state, severity = ("begins", trouble.severity) if trouble else ("ends", 0)
        return {"text": text, "condition": condition, "state": state, "severity": severity, "host": host}

    def _send(self) -> None:
        while True:
            time.sleep(0.2)
            if self._unsent:
                notice, failures = self._unsent.popleft(), itertools.count(1)
                while not self._call("url", json.dumps(notice).encode()):
                    time.sleep(OUTAGE_BACKOFF.delay(next(failures)))
                self._told = self._told | {notice["condition"]: notice["severity"]}

    @property
    def notes(self) -> dict[str, str]:
        """So that a restart neither repeats a notice nor forgets to end it."""
        return {"told": json.dumps(self._told)}

    def _beat(self) -> None:
        while True:
            began = time.monotonic()
            has_beaten = self._is_well and self._call("heartbeat_url", None)
            interval = HEARTBEAT_INTERVAL if has_beaten else NOTICE_INTERVAL if self._is_well else 0.5
            time.sleep(max(began + interval - time.monotonic(), 0))

    def _call(self, key: str, body: bytes | None) -> bool:
        """True if it worked, or there is nothing to call."""
        value, file = getattr(self._settings.notify, key), getattr(self._settings.notify, f"{key}_file")
        if not (value or file):
            return True
        try:
            url = urllib.parse.urlsplit(as_secret_url(read_secret(value, file)))
            login, _, host = url.netloc.rpartition("@")
            headers = {"Authorization": f"Basic {_base64(urllib.parse.unquote(login))}"} if login else {}
            request = urllib.request.Request(url._replace(netloc=host).geturl(), body, headers)
            request.add_header("Content-Type", "application/json")
            if (status := call_url(request)[0]) // 100 == 2:
                return True
            problem = f"HTTP {status}"
        except (OSError, ValueError) as error:
            problem = describe(error)
        log("notice_failed", setting=f"notify.{key}", error=problem)
        return False


# ======================================================================================================================
# REPORTS: the mail that tells someone of a failure (RFC 3464).
# ======================================================================================================================

_ERROR = re.compile(rf"(?:({'|'.join(Step)}): )?(.*)", re.DOTALL)


def reporting(store: Store) -> Chore:
    """Queue one report for each mail among the rows that are owed one."""

    def report(ids: list[int]) -> None:
        by_mail = defaultdict(list)
        for row in store.entries(ids):
            by_mail[mail_key(row.id, row.mail_id)].append(row)
        for rows in by_mail.values():
            failed, mail = [row for row in rows if row.state == State.FAILED], None
            head = store.head(rows[0]) or make_field("Subject", printable(rows[0].subject[:MAX_LINE]))[1]
            with contextlib.suppress(BadMail):  # A header that cannot be quoted gets no report.
                mail = failure_report(failed, head, store.router, time.time()) if failed else None
            store.record_report([row.id for row in rows], mail)

    return Chore(lambda each: each.unreported(time.time()), report)


def _report_addresses(sender: str, router: Router) -> tuple[str, list[str]]:
    """Who sends and who gets the report on a mail from this sender."""
    try:
        sender = parse_author(sender).address
    except BadMail:
        sender = ""
    queue, public = router.settings.queue, router.public_sender(sender)
    named = [queue.bounce_to or ""]
    if queue.bounce_to == "sender":
        aliased = [box for box, problem in router.mailboxes(sender).items() if box != sender and not problem]
        named = aliased or [public]
    to = [address for address in named if "@" in address]
    # Providers take only senders that they know, and mail that is bound to an account stays with that account.
    is_bound = router.route(sender) not in (None, ANY_SENDER)
    known = [public] if is_bound else [queue.default_from or "", public]
    authors = [author for author in known if "@" in author and router.route(author)]
    return next(iter(authors + to), ""), to


def _delivery_status(row: Entry, settings: Settings) -> str:
    step, text = cast("re.Match[str]", _ERROR.match(row.error)).groups()
    code = text[:3] if step and re.match(r"\d{3}\b", text) else ""
    general = "5.0.0" if not row.outage and (code.startswith("5") or not step) else "4.4.7"
    recipient = (row.mailbox or row.recipient)[:MAX_ADDRESS]
    if recipient.isascii():
        recipient = f"rfc822; {printable(recipient)}"
    else:  # RFC 6533 3
        recipient = "utf-8; " + re.sub(r"[^!-*,-<>-\[\]-~]", lambda c: f"\\x{{{ord(c[0]):02X}}}", recipient)
    remote = "".join(f"Remote-MTA: dns; {each.host}\n" for each in settings.relay if code and each.label == row.relay)
    diagnosis = printable(text[:800]).encode("ascii", "backslashreplace").decode()[:800]
    return (
        f"\nFinal-Recipient: {recipient}\nAction: failed\nStatus: {status_of(text) or general}\n{remote}"
        f"Diagnostic-Code: {'smtp' if code else 'X-mailqueued'}; {diagnosis}\n"
    )


def failure_report(rows: Sequence[Entry], head: bytes, router: Router, now: float) -> Mail | None:
    """On one mail's failed rows. None where there must be no report."""
    author, to = _report_addresses(rows[0].from_address, router)
    if not to or rows[0].from_address == NULL_SENDER or re.search(rb"(?im)^content-type:\s*multipart/report", head):
        return None
    host, boundary = router.settings.hostname, os.urandom(16).hex()
    lines = [*(row.mailbox or row.recipient, f"    {row.error}") for row in rows]
    summary = "".join(f"{printable(line[:800])}\n" for line in lines)
    statuses = "".join(_delivery_status(row, router.settings) for row in rows)
    text = (
        f"From: Mail queue <{author}>\nTo: {', '.join(to)}\nSubject: Undelivered mail\nAuto-Submitted: auto-replied\n"
        f'MIME-Version: 1.0\nContent-Type: multipart/report; report-type=delivery-status;\n boundary="{boundary}"\n\n'
        f"--{boundary}\nContent-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: 8bit\n\n"
        f"mailqueued on {host} has given up on a message for:\n\n{summary}\n"
        f"--{boundary}\nContent-Type: message/delivery-status\n\nReporting-MTA: dns; {host}\n{statuses}\n"
        f"--{boundary}\nContent-Type: text/rfc822-headers\n\n"
    )
    raw = text.encode() + ascii_head(head) + f"\n--{boundary}--\n".encode()
    return prepare(raw, author, to, trace=f"by {host} (mailqueued)", host=host, now=now)._replace(is_report=True)


# ======================================================================================================================
# DKIM: sign mail as it leaves, by its From domain: RSA and SHA-256, relaxed/relaxed (RFC 6376).
# ======================================================================================================================

_SIGNED_FIELDS = re.compile(
    rb"from|sender|reply-to|to|cc|subject|date|message-id|in-reply-to|references|mime-version"
    rb"|content-type|content-transfer-encoding|list-[a-z-]{1,30}"
).fullmatch


def _relaxed_field(whole: bytes) -> bytes:
    name, _, value = whole.partition(b":")
    return name.rstrip().lower() + b":" + re.sub(rb"[ \t]+", b" ", value.replace(CRLF, b"")).strip(b" ") + CRLF


async def _body_hash(pieces: Iterator[bytes]) -> bytes:
    checksum, unfinished, line_ends, has_text = hashlib.sha256(), b"", 0, False
    for number, piece in enumerate(pieces):
        if number:
            await asyncio.sleep(0)  # Other mail's turn.
        data = unfinished + piece if number else piece.removeprefix(CRLF)
        lines, unfinished = data[: (end := data.rfind(b"\n") + 1)], data[end:]
        if b" " in lines or b"\t" in lines:
            lines = re.sub(rb"  +", b" ", lines.replace(b"\t", b" ")).replace(b" \r\n", CRLF)
        if text := lines.rstrip(CRLF):  # Empty lines count only once text follows them.
            checksum.update(CRLF * line_ends + text)
            line_ends, has_text = 0, True
        line_ends += (len(lines) - len(text)) // 2
    checksum.update(CRLF if has_text else b"")
    return checksum.digest()


def require_cryptography() -> None:
    """Load it now, so that a broken copy fails the start and not the mail. A daemon that does not sign never does."""
    try:
        importlib.import_module("cryptography.hazmat.primitives.serialization")
    except ImportError:
        advice = "install mailqueued with its `dkim` extra, as in: pip install '.[dkim]'"
        raise UserError(f"the settings for dkim need the cryptography package; {advice}", os.EX_CONFIG) from None


def read_dkim_key(file: Path) -> rsa.RSAPrivateKey:
    return _read_dkim_key(file, file_stamp(file))


@functools.lru_cache(maxsize=256)
def _read_dkim_key(file: Path, stamp: object) -> rsa.RSAPrivateKey:
    try:
        key = serialization.load_pem_private_key(file.read_bytes(), None)
    except OSError as error:
        raise UserError(f"cannot read the DKIM key {file}: {describe(error)}") from None
    except ValueError, TypeError:
        key = None
    if not isinstance(key, rsa.RSAPrivateKey):
        raise UserError(f"the DKIM key {file} is not an RSA private key in PEM form, without a password")
    return key


async def dkim_signatures(tables: Sequence[DkimSettings], head: bytes, body: Callable[[], Iterator[bytes]]) -> bytes:
    fields, domain = fields_of(head), ""
    with contextlib.suppress(BadMail):
        domain = domain_of(parse_author(first_value(fields, b"from")).address)[1:]
    try:
        keys = {each.selector: read_dkim_key(each.key_file) for each in tables if each.domain == domain}
    except UserError as error:
        raise Abandoned(Outcome(Verdict.SLOW_DOWN, str(error))) from None
    if not keys:
        return b""
    signed = [field for field in reversed(fields) if _SIGNED_FIELDS(field[0])]  # Verifiers read from the bottom.
    names = ": ".join([*(name.decode() for name, _ in signed), "from"])  # From twice, so that no second can be added.
    body_hash, signatures = base64.b64encode(await _body_hash(body())).decode(), b""
    for selector, key in keys.items():
        tags = f"v=1; a=rsa-sha256; c=relaxed/relaxed; d={domain}; s={selector}; t={int(time.time())}; h={names};"
        unsigned = make_field("DKIM-Signature", f"{tags} bh={body_hash}; b=")[1].removesuffix(CRLF)
        text = b"".join(_relaxed_field(whole) for _, whole in [*signed, (b"", unsigned)]).removesuffix(CRLF)
        signature = base64.encodebytes(key.sign(text, padding.PKCS1v15(), hashes.SHA256()))
        signatures += unsigned + signature.strip().replace(b"\n", b"\r\n ") + CRLF
    return signatures


def signer_for(settings: Settings) -> Signer | None:
    return functools.partial(dkim_signatures, settings.dkim) if settings.dkim else None


def make_dkim_key(file: Path, owner_like: Path) -> None:
    if not file.parent.exists():
        file.parent.mkdir()
        file.parent.chmod(0o755)  # Whatever the umask, the service must get through it.
    key = rsa.generate_private_key(65537, 2048)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    with replacing(file, owner_like) as new:
        new.write(key.private_bytes(*form))


def dns_record(settings: DkimSettings) -> str:
    key = read_dkim_key(settings.key_file).public_key()
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    strings = re.findall(".{1,255}", f"v=DKIM1; k=rsa; p={base64.b64encode(der).decode()}")  # RFC 1035 3.3
    return f"{settings.selector}._domainkey.{settings.domain}. IN TXT " + " ".join(map(json.dumps, strings))


# ======================================================================================================================
# OAUTH: access tokens for XOAUTH2, the refresh token that providers rotate, and the sign-in that gets the first.
# ======================================================================================================================

# What could not be written to each token file, and when. It must outlast a reload, which may make new `Tokens`.
_UNSTORED_TOKENS: dict[Path, tuple[float, dict[str, str]]] = {}


class Secrets(NamedTuple):
    client_secret: str
    refresh_token: str


class Tokens:
    """One fetch serves all the connections to a relay.

    A provider's new refresh token is stored where SQL users cannot reach, with a digest of the configured one that it
    replaces. If it cannot be stored, a command (`must_store`) fails, and the daemon keeps it in memory.
    """

    def __init__(self, relay: RelaySettings, database: Path, *, must_store: bool = False) -> None:
        self._relay, self._oauth, self._must_store = relay, cast(OAuthSettings, relay.oauth), must_store
        self._owner_like = database.parent
        self.folder = self._oauth.token_dir or Path(f"{database.parent}-private")
        account = _digest(self._oauth.token_url, self._oauth.client_id, relay.username or "")
        self._file = self.folder / f"{account.hex()}.json"
        self._token, self._renew_at = "", 0.0
        self._fetch: asyncio.Task[str] | None = None
        self._used: Secrets | None = None  # As last read or rotated.

    def _configured(self) -> str:
        oauth = self._oauth
        is_optional = oauth.auth_url and oauth.refresh_token_file and not os.path.lexists(oauth.refresh_token_file)
        return "" if is_optional else relay_secret(Step.TOKEN, oauth.refresh_token, oauth.refresh_token_file)

    def _check_folder(self) -> None:
        found, like = self.folder.lstat(), (self._owner_like if self._owner_like.exists() else Path("/")).stat()
        # Kubernetes makes a volume that belongs to root, and that the service's group may write.
        is_shared_volume = found.st_uid == like.st_uid == 0 and found.st_gid in (os.getegid(), like.st_gid)
        if found.st_uid not in (os.geteuid(), like.st_uid) or found.st_mode & (0o002 if is_shared_volume else 0o022):
            raise PermissionError("it must be a folder that only the service's user can write")

    def _secrets(self) -> Secrets:
        configured, stored, written = self._configured(), {}, 0.0
        with contextlib.suppress(OSError, ValueError):
            self._check_folder()
            with open(os.open(self._file, os.O_RDONLY | os.O_NOFOLLOW)) as file:
                stored, written = json.load(file), os.fstat(file.fileno()).st_mtime
        when, unstored = _UNSTORED_TOKENS.get(self._file, (0.0, {}))
        newest = unstored if when > written else stored  # `authorize` may have stored one since.
        client_secret = relay_secret(Step.TOKEN, self._oauth.client_secret, self._oauth.client_secret_file)
        return Secrets(client_secret, newest.get(_digest(configured).hex(), configured))

    @contextlib.contextmanager
    def _locked(self, *, must: bool) -> Iterator[None]:
        """Lock the folder, so that `check` and the daemon do not both use a refresh token that works once."""
        with contextlib.ExitStack() as stack:
            try:
                is_new = not os.path.lexists(self.folder)
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                stack.callback(os.close, lock := os.open(self.folder, os.O_RDONLY | os.O_NOFOLLOW))
                if is_new:
                    give_away(lock, self._owner_like)
                self._check_folder()
                tempfile.TemporaryFile(dir=self.folder).close()
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                if must:
                    raise no_service(Step.TOKEN, self._cannot_store(error)) from None
            yield

    def _cannot_store(self, error: OSError) -> str:
        advice = "run this as the service's user or root, or set relay.oauth.token_dir"
        return f"a new refresh token cannot be kept in {self.folder}: {describe(error)}; {advice}"

    def _save_refresh_token(self, refresh_token: str) -> None:
        entry = {_digest(self._configured()).hex(): refresh_token}
        try:
            self._check_folder()
            with replacing(self._file, self.folder) as new:
                new.write(json.dumps(entry).encode())
            _UNSTORED_TOKENS.pop(self._file, None)
        except OSError as error:
            _UNSTORED_TOKENS[self._file] = time.time(), entry
            if self._must_store:
                raise no_service(Step.TOKEN, self._cannot_store(error)) from None
            log("error", doing="storing a refresh token", error=self._cannot_store(error))

    def secrets_changed(self) -> bool:
        if self._fetch and not self._fetch.done():
            return False
        before = self._used
        with contextlib.suppress(Abandoned):
            self._used = self._secrets()
        if has_changed := before is not None and self._used != before:
            self._renew_at = 0
        return has_changed

    def refused(self, token: str) -> None:
        if token == self._token:
            self._renew_at = 0

    async def token(self) -> str:
        if time.monotonic() < self._renew_at:
            return self._token
        if not self._fetch or self._fetch.done():
            self._fetch = asyncio.create_task(asyncio.to_thread(self._fetch_token))
        return await asyncio.shield(self._fetch)

    def _fetch_token(self) -> str:
        began, self._used = time.monotonic(), self._secrets()
        if not self._used.refresh_token and self._oauth.auth_url:
            raise no_service(Step.TOKEN, "there is no refresh token yet; run `mailqueued authorize`")
        with self._locked(must=self._must_store) if self._used.refresh_token else contextlib.nullcontext():
            client_secret, refresh_token = self._used = self._secrets()
            grant = "refresh_token" if refresh_token else "client_credentials"
            answer = self._ask(grant_type=grant, refresh_token=refresh_token, scope=self._oauth.scope or "")
            if refresh_token and (successor := answer.get("refresh_token")) and successor != refresh_token:
                self._save_refresh_token(str(successor))
                self._used = Secrets(client_secret, str(successor))
        stated = str(answer.get("expires_in"))
        lifetime = float(stated) if re.fullmatch(r"\d+(\.\d+)?", stated) else 600
        self._token, self._renew_at = str(answer["access_token"]), began + max(lifetime - 300, lifetime / 2)
        return self._token

    def _ask(self, **grant: str) -> dict[str, Any]:
        """The token endpoint's answer, which has an access token."""
        own = self._secrets()
        secrets = [*own, self._token, grant.get("code", "")]
        grant |= {"client_id": self._oauth.client_id, "client_secret": own.client_secret}
        form = {name: value for name, value in grant.items() if value}
        try:
            request = urllib.request.Request(self._oauth.token_url, urllib.parse.urlencode(form).encode())
            status, body = call_url(request, self._relay.ca_file)
        except OSError as error:
            why = redact(describe(error), secrets)
            raise no_service(Step.TOKEN, f"cannot reach the token endpoint: {why}") from None
        answer = {}
        with contextlib.suppress(ValueError, RecursionError, TypeError):
            answer = {**json.loads(body)}
        token = answer.get("access_token")
        if status != 200 or not isinstance(token, str) or not re.fullmatch(r"[!-~]+", token):
            reason = ": ".join(str(answer[key]) for key in ("error", "error_description") if key in answer)
            reason = " ".join(redact(reason, secrets).split())[:500] or "no access token"
            advice = "; run `mailqueued authorize` again" if self._oauth.auth_url and "invalid_grant" in reason else ""
            raise no_service(Step.TOKEN, f"the token endpoint answered HTTP {status}: {reason}{advice}")
        return answer

    def authorize(self, port: int) -> None:
        """The authorization-code flow, with PKCE and a loopback redirect (RFC 7636, RFC 8252)."""
        with self._locked(must=True):  # Before the user goes to any trouble.
            self._secrets()
        verifier, state = os.urandom(32).hex(), os.urandom(16).hex()
        with socket.create_server(("127.0.0.1", port)) as listener:
            redirect = f"http://localhost:{listener.getsockname()[1]}/"
            query = {
                "response_type": "code",
                "client_id": self._oauth.client_id,
                "redirect_uri": redirect,
                **({"scope": self._oauth.scope} if self._oauth.scope else {}),
                "state": state,
                "code_challenge": base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest(), padded=False),
                "code_challenge_method": "S256",
                "login_hint": self._relay.username,
                "access_type": "offline",  # Without these two, Google may give no refresh token.
                "prompt": "consent",
            }
            base = self._oauth.auth_url or ""
            url = base + ("&" if "?" in base else "?") + urllib.parse.urlencode(query)
            print(f"Open this address in a browser, and sign in as {self._relay.username}:\n\n{url}\n")
            print("If the browser is on another machine, its last page will not load. Paste that page's address here.")
            reply = _await_redirect(listener, state)
        if not (code := reply.get("code")):
            reason = f"{reply.get('error', 'no code')} {reply.get('error_description', '')}"
            raise UserError(f"the provider refused: {reason}")
        with self._locked(must=True):
            grant = {"code": code, "redirect_uri": redirect, "code_verifier": verifier}
            answer = self._ask(grant_type="authorization_code", **grant)
            if not answer.get("refresh_token"):
                raise UserError("the provider gave no refresh token; Microsoft needs offline_access in `scope`")
            self._save_refresh_token(str(answer["refresh_token"]))


def _await_redirect(listener: socket.socket, state: str) -> dict[str, str]:
    """The parameters of the first address with our `state`, from the browser or from standard input."""
    addresses: SimpleQueue[str] = SimpleQueue()

    def parameters(address: str) -> dict[str, str]:
        return dict(urllib.parse.parse_qsl(address.strip().strip("'\"").partition("?")[2].partition("#")[0]))

    def page(request: dict[str, Any], start_response: Callable[..., Any]) -> Iterator[bytes]:
        is_ours = parameters(address := f"?{request['QUERY_STRING']}").get("state") == state
        start_response("200 OK" if is_ours else "400 Bad Request", [("Content-Type", "text/plain")])
        if is_ours:
            yield b"You can close this page, and go back to the terminal.\n"
            addresses.put(address)
        else:
            yield b"This is not the awaited answer.\n"

    def read_pasted() -> None:
        with open(0, "rb", buffering=0, closefd=False) as pasted:
            for line in pasted:
                addresses.put(line.decode(errors="replace"))

    serve_http(page, listener.dup())
    threading.Thread(target=read_pasted, daemon=True).start()
    while (found := parameters(address := addresses.get())).get("state") != state:
        if address.strip():
            print("That address is not the answer to this sign-in: its `state` differs. Paste the whole address.")
    return found


# ======================================================================================================================
# WEB PAGE: another face on the views, for people with no shell. It decides nothing itself, and shows mail only as text.
# ======================================================================================================================

PAGE_ROWS = 50
SHOWN_TEXT = 100_000  # Bytes of a message that are read for its page.

STAKES = {  # By action.
    "retry": "This mail will be tried again now.",
    "hold": "This mail will not be sent until it is released.",
    "release": "This mail will be sent now.",
    "delete": "Deleted mail is never sent, nobody is told, and it cannot be brought back.",
}
_STYLE = """
:root{color-scheme:light dark;--bg:#fff;--fg:#1b1f24;--dim:#59636e;--line:#d5dae0;--card:#f5f7f9;--link:#0b5cc4;
--s0:#1a7f37;--s1:#8a5a00;--s2:#c4232e}
@media(prefers-color-scheme:dark){:root{--bg:#12161b;--fg:#e4e9ef;--dim:#9aa5b1;--line:#333c46;--card:#1b2128;
--link:#74b3ff;--s0:#56c971;--s1:#e2b53e;--s2:#ff8078}}
*{box-sizing:border-box}body{font:16px/1.5 system-ui,sans-serif;background:var(--bg);color:var(--fg);max-width:62rem;
margin:0 auto;padding:1rem;overflow-wrap:anywhere}a{color:var(--link)}h1{font-size:1.5rem;margin:.4rem 0}
h2{font-size:1.1rem;margin:1.6rem 0 .5rem}p{margin:.4rem 0}small,dt,th,.dim{color:var(--dim)}
header,form,.row{display:flex;flex-wrap:wrap;gap:.5rem;align-items:center}header{margin-bottom:1.2rem}
header>a{font-weight:700;margin-right:.5rem}header form{flex:1 1 24rem;min-width:0}.row{margin:.8rem 0}
input,select,button{font:inherit;color:inherit;background:var(--bg);border:1px solid var(--dim);border-radius:6px;
padding:.45rem .7rem;min-width:0}input[name=q]{flex:1;width:6rem}button{background:var(--card);cursor:pointer;
white-space:nowrap;flex:none}:focus-visible{outline:3px solid var(--link);outline-offset:1px}
.card{background:var(--card);border-left:5px solid var(--tone,var(--line));border-radius:6px;padding:.6rem 1rem;
margin:.8rem 0}.s0,.sent,.up{--tone:var(--s0)}.s1,.held,.uncertain,.deferred,.paused{--tone:var(--s1)}
.s2,.failed,.expired,.down,.refusing{--tone:var(--s2)}.card h1,b{color:var(--tone,inherit)}
.counts{display:grid;grid-template-columns:repeat(auto-fit,minmax(6.5rem,1fr));gap:.5rem}
.counts a{background:var(--card);border-radius:6px;padding:.5rem .7rem}.counts b{display:inline-block;width:100%;
font-size:1.4rem;color:var(--fg)}table{width:100%;border-collapse:collapse}th{text-align:left;font-weight:400}
td,th{padding:.45rem .8rem .45rem 0;border-bottom:1px solid var(--line);vertical-align:top}
td:first-child,time{white-space:nowrap}dl{display:grid;grid-template-columns:max-content 1fr;gap:.2rem 1rem}dd{margin:0}
pre{background:var(--card);border-radius:6px;padding:.8rem;white-space:pre-wrap;font-size:.875rem}
svg{width:100%;height:7rem;border-bottom:1px solid var(--line);display:block}rect{fill:var(--tone)}
.axis{display:flex;justify-content:space-between}td:nth-child(2){width:30%}.counts a{overflow-wrap:normal}
.counts a b:not(.none){color:var(--tone,var(--fg))}.counts b.none{color:var(--dim)}input[name=address]{width:15rem}
@media(max-width:40rem){thead{display:none}tr{display:block;padding:.5rem 0;border-bottom:1px solid var(--line)}
td{display:block;border:0;padding:0}td:nth-child(2){width:auto}header form{flex-wrap:wrap}input[name=q]{flex-basis:100%}
select{flex:1}.row>span{width:100%}}
"""
_TEMPLATES = {
    "frame": """<!doctype html><html lang="en"><meta charset="utf-8"><title>{{title}} - mailqueued</title>
<meta name="viewport" content="width=device-width,initial-scale=1"><style>{{!style}}</style>
<header><a href="{{root}}">mailqueued</a><form action="{{root}}search" role="search">
<input name="q" type="search" value="{{q}}" placeholder="Address, subject or Message-ID" aria-label="Search for">
<select name="state" aria-label="State"><option value="">any state</option>
% for each in states:
<option{{!" selected" if each == state else ""}}>{{each}}</option>
% end
</select><button>Search</button></form></header><main>{{!body}}</main></html>""",
    "front": """<section class="card s{{survey.severity}}"><h1>{{title}}</h1>
% for trouble in survey.troubles:
% words, state = advice.get(trouble.condition, (trouble.advice.replace("`", "'"), ""))
<p class="s{{trouble.severity}}"><b>{{trouble.text}}</b> {{words}}
% if state:
<a href="search?state={{state}}">Show it</a>
% end
</p>
% end
% if survey.redirect_to:
<p class="s1"><b>Mail is redirected to {{survey.redirect_to}}.</b></p>
% end
</section><form method="post" action="{{'resume' if survey.paused else 'pause'}}">{{!token_field}}
<button>{{"Resume sending" if survey.paused else "Pause sending"}}</button></form>
<h2>In the queue</h2><nav class="counts">
% for each, count in survey.counts.items():
<a href="search?state={{each}}"><b class="{{each if count else 'none'}}">{{f"{count:,}"}}</b> {{each}}</a>
% end
</nav><h2>Relays</h2>
% for relay in survey.relays:
<p>{{relay["name"]}}: <b class="{{relay['state']}}">{{relay["state"]}}</b>
% if relay["last_error"]:
<br><small>Last error, {{relay["last_error_time"]}} UTC: {{clip(relay["last_error"], 500)}}</small>
% end
</p>
% end
<h2>The last 24 hours</h2>
% if not most:
<p class="dim">No mail on record was sent, and none failed.</p>
% else:
<p><b class="sent">{{f"{sum(h[1] for h in hours):,}"}} sent</b>,
<b class="failed">{{f"{sum(h[2] for h in hours):,}"}} failed</b> <small>(busiest hour: {{f"{most:,}"}})</small></p>
<svg viewBox="0 0 240 100" preserveAspectRatio="none" role="img" aria-label="Sent and failed mail by hour">
% for n, (start, sent, failed) in enumerate(hours):
% low, high = (max(96 * each / most, 2) if each else 0 for each in (failed, sent))
<g><title>{{start[:16]}} UTC: {{sent}} sent, {{failed}} failed</title>
<rect class="failed" x="{{n * 10 + 1}}" y="{{100 - low}}" width="8" height="{{low}}"/>
<rect class="sent" x="{{n * 10 + 1}}" y="{{100 - low - high}}" width="8" height="{{high}}"/></g>
% end
</svg><small class="axis"><span>{{hours[0][0][11:16]}} UTC</span>
<span>{{hours[12][0][11:16]}}</span><span>now</span></small>
% end""",
    "search": """<h1>{{title}}</h1>
% if actions:
<form class="row" method="post" action="ask">{{!token_field}}<input type="hidden" name="q" value="{{q}}">
<input type="hidden" name="state" value="{{state}}">
<span class="dim">For the matches that are still in the queue:</span>
% for action in actions:
<button name="action" value="{{action}}">{{action.capitalize()}}…</button>
% end
</form>
% end
% if rows:
<table><thead><tr><th>State<th>To<th>Subject<th>Time</thead>
% for row in rows:
<tr><td><b class="{{state_of(row)}}">{{state_of(row)}}</b><td>{{clip(row["to_address"], 80)}}
<td><a href="mail/{{row['id']}}">{{clip(row["subject"] or "(no subject)", 120)}}</a>
% if row.get("error"):
<br><small>{{clip(row["error"], 160)}}</small>
% end
<td><time class="dim">{{(row.get("created") or row["time"])[:16]}} UTC</time>
% end
</table>
% else:
<p>No mail matches, in the queue or the history.</p>
% end
<nav class="row">
% for label, link in pages:
<a href="{{link}}">{{label}}</a>
% end
</nav>""",
    "mail": """<h1>{{title}}</h1><section class="card {{state_of(row)}}"><p><b>{{state_of(row)}}</b>: {{meaning}}</p>
% if row.get("error") or row.get("reply"):
<p>{{clip(row.get("error") or row["reply"], 2000)}}</p>
% end
</section><div class="row">
% for action in actions:
<form method="post" action="../ask">{{!token_field}}<input type="hidden" name="id" value="{{row['id']}}">
<button name="action" value="{{action}}">{{action.capitalize()}}</button></form>
% end
% if state_of(row) == "failed" or (state_of(row) == "sent" and header):
<form method="post" action="../resend">{{!token_field}}<input type="hidden" name="id" value="{{row['id']}}">
<input name="address" placeholder="Corrected address, if any" aria-label="Corrected address">
<button>Resend</button></form>
% end
</div><dl>
% for name, label in facts.items():
% if row.get(name) is not None and (name != "delivered_to" or row[name] != row["to_address"]):
<dt>{{label}}<dd>{{clip(str(row[name]), 1000)}}{{" UTC" if name in times else ""}}
% end
% end
</dl>
% if header or text:
<h2>Text</h2><pre>{{text}}</pre><h2>Header</h2><pre>{{header}}</pre>
% else:
<p class="dim">The content is no longer kept.</p>
% end""",
    "ask": """<section class="card s1"><h1>{{title}}</h1><p>{{stakes}}</p></section>
% for row in rows:
<p><b class="{{row['state']}}">{{row["state"]}}</b> {{clip(row["to_address"], 80)}}: {{clip(row["subject"], 120)}}</p>
% end
% if more > 0:
<p class="dim">and {{f"{more:,}"}} more</p>
% end
<form class="row" method="post" action="apply">{{!token_field}}<button>{{title.rstrip("?")}}</button>
<a href="{{back}}">Cancel</a></form>""",
    "message": """<section class="card"><h1>{{title}}</h1><p>{{text}}</p></section>
<p><a href="{{root}}{{back}}">{{"Back" if back else "To the front page"}}</a></p>""",
}
_PAGE_ADVICE = {  # For those with no shell: what to do here, and the state whose mail to show.
    "relay_down": ("Its last error is below. Mail waits until it is back, or uses a spare.", ""),
    "paused": ("Mail is still accepted, and waits.", ""),
    "waiting": ("Its last reply says why.", "deferred"),
    "failed": ("Retry it, or resend it to a corrected address.", "failed"),
    "expired": ("It was never delivered.", "expired"),
    "uncertain": ("Look in the relay's log, then release or delete it.", "uncertain"),
    "held": ("Release or delete it.", "held"),
}
_MEANINGS = {
    "queued": "it is waiting its turn.",
    "sending": "it is on its way to the relay.",
    "deferred": "a try failed, and it will be tried again.",
    "failed": "it was not delivered, and waits for you to retry or resend it.",
    "uncertain": "it was handed to the relay, which never answered. It may or may not have been delivered.",
    "held": "it will not be sent until it is released.",
    "scheduled": "it is waiting for its time.",
    "sent": "the relay took it.",
    "expired": "it failed, and has been purged.",
    "deleted": "it was removed from the queue.",
}
_FACTS = {
    **{"id": "Id", "from_address": "From", "to_address": "To", "delivered_to": "Mailbox", "message_id": "Message-ID"},
    **{"priority": "Priority", "created": "Accepted", "attempts": "Attempts", "last_try_time": "Last try"},
    **{"next_try": "Next try", "time": "Finished", "relay": "Relay"},
}
_TIME_FACTS = ("created", "last_try_time", "next_try", "time")


def clip(text: str | None, most: int) -> str:
    return "-" if not text else printable(text if len(text) <= most else text[: most - 3] + "...")


def readable_text(message: bytes, depth: int = 0) -> str:
    """The text parts of the start of a message, decoded. HTML stays source text."""
    fields, start = split_head(message)
    kind, delimiter, encoding = content_of(fields)
    if delimiter and depth < 5:
        lines = list(itertools.islice(delimiter_lines(message, delimiter, start, len(message)), 20))
        lines.append((len(message), 0, True))
        parts = (message[begin:end] for (_, begin, is_last), (end, _, _) in itertools.pairwise(lines) if not is_last)
        return "\n".join(readable_text(part, depth + 1) for part in parts)
    if not kind.startswith("text/"):
        return f"[{kind}]"
    content = message[start:].removeprefix(CRLF)
    if encoding == "quoted-printable":
        content = binascii.a2b_qp(content)
    elif encoding == "base64":  # Some senders pad each line, and Python's decoder would read on out of step.
        with contextlib.suppress(binascii.Error):
            content = b"".join(binascii.a2b_base64(run, padded=False) for run in content.split(b"="))
    return decoded(content, named_charset(message[:start]))


class WebPage:
    def __init__(self, admin: Admin) -> None:
        self._admin, self._request, self._response = admin, bottle.request, bottle.response
        self._templates = {name: bottle.SimpleTemplate(text) for name, text in _TEMPLATES.items()}
        self._failed_logins = FailedLogins()
        # Each form has a token that no other site can know. It maps to None, or to the action that the form confirms.
        # Once used, it maps to the page that it led to.
        self._forms: dict[str, Callable[[], str] | str | None] = {}
        style = f"style-src 'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"
        policy = f"default-src 'none'; {style}; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
        self._headers = {
            "Content-Security-Policy": policy,
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
            "X-Frame-Options": "DENY",
        }
        self.app = bottle.Bottle()
        self.app.route("<path:path>", "ANY", self._serve)

    def _serve(self, path: str) -> str:
        self._response.headers.update(self._headers)
        with self._admin.lock:
            if refusal := self._refuse_stranger():
                return refusal
            try:
                return self._post(path) if self._request.method == "POST" else self._get(path)
            except (UserError, ValueError) as error:
                back = f"mail/{id}" if (id := self._field("id")).isdigit() else ""
                return self._message(400, "That cannot be done", str(error), back)
            except StoreError as error:
                return self._message(503, "The queue is busy", f"{error}. Try again.")
            except Exception as error:
                log_error("serving the web page", error)
                return self._message(500, "Something went wrong", "The daemon's log says what.")

    def _refuse_stranger(self) -> str:
        web, client = self._admin.router.settings.web, self._request.environ.get("REMOTE_ADDR")
        if login := self._request.auth:
            try:
                password = read_secret(web.password, web.password_file)
            except (OSError, ValueError) as error:
                log("error", doing="reading web.password_file", error=type(error).__name__)
                self._response.status = 500
                return "The password cannot be checked. The daemon's log says why."
            if is_right := self._failed_logins.check(client, password, login[1].encode()):
                return ""
            if is_right is None:
                self._response.status = 429
                return "Too many failed logins. Try again in ten minutes."
            log("web", action="login refused", client=client)
        self._response.status = 401
        self._response.set_header("WWW-Authenticate", 'Basic realm="mailqueued", charset="UTF-8"')
        return "Log in with any user name, and the password in web.password."

    def _render(self, template: str, title: str, *, then: Callable[[], str] | None = None, **values: object) -> str:
        """`then` is what the page's form confirms."""
        self._forms[token := os.urandom(16).hex()] = then
        unconfirmed = [each for each, form in self._forms.items() if callable(form)]  # Each holds its rows' ids.
        for old in list(self._forms)[:-1000] + unconfirmed[:-10]:
            self._forms.pop(old, None)
        values = {"title": title, "clip": clip, "state_of": state_of, "q": "", "state": ""} | values
        values["root"] = "../" * self._request.path.count("/", 1) or "./"  # Relative, for a proxy's sub-path.
        values["token_field"] = f'<input type="hidden" name="token" value="{token}">'
        body = self._templates[template].render(values)
        return str(self._templates["frame"].render(values, style=_STYLE, states=(*State, *OUTCOMES), body=body))

    def _message(self, status: int, title: str, text: str, back: str = "") -> str:
        self._response.status = status
        return self._render("message", title, text=printable(text[:1].upper() + text[1:]), back=back)

    def _field(self, name: str) -> str:
        return str(self._request.params.getunicode(name, "")).strip()[:500]

    def _selection(self) -> Selection:
        if id := self._field("id"):
            return Selection(ids=[as_id(id)])
        state = self._field("state")
        return Selection(states=[one_of(*State, *OUTCOMES)(state)] if state else (), anywhere=self._field("q") or None)

    # Looking

    def _get(self, path: str) -> str:
        if path == "/":
            survey, hours = self._admin.survey(), self._admin.by_hour(24)
            title = ("Mail is flowing", "Mail needs a look", "Mail is not flowing")[survey.severity]
            title = "Sending is paused" if survey.paused else title
            most = max(sent + failed for _, sent, failed in hours)
            return self._render("front", title, survey=survey, advice=_PAGE_ADVICE, hours=hours, most=most)
        if path == "/search":
            return self._search(self._selection(), as_count(self._field("page") or 1, 10**5))
        if match := re.fullmatch(r"/mail/(\d{1,18})", path):
            with contextlib.suppress(UserError):
                return self._mail(self._admin.find(int(match[1])))
        return self._message(404, "Not found", "There is no such page or mail.")

    def _search(self, selection: Selection, page: int) -> str:
        """The queue, newest first, and then the history."""
        views, start, end = self._admin, (page - 1) * PAGE_ROWS, page * PAGE_ROWS
        in_queue = [] if set(selection.states) & set(OUTCOMES) else views.ids(selection, newest=end + 1)
        skips_history = len(in_queue) > end or set(selection.states) & set(State)
        finished = [] if skips_history else views.ids(selection, HISTORY, newest=end + 1 - len(in_queue))
        ids, split = [*in_queue, *finished][start:end], max(len(in_queue) - start, 0)
        rows = [*views.rows(ids[:split]), *views.rows(ids[split:], HISTORY)]
        links = [("Newer", self._search_link(page=page - 1))] if page > 1 else []
        if len(in_queue) + len(finished) > end:
            links.append(("Older", self._search_link(page=page + 1)))
        actions = [action for action in STAKES if in_queue and views.states_for(action, selection)]
        text, state = self._field("q"), self._field("state")
        title = f"{state or 'all'} mail".capitalize() + (f" with “{printable(text)}”" if text else "")
        return self._render("search", title, rows=rows, pages=links, actions=actions, q=text, state=state)

    def _search_link(self, **more: int) -> str:
        return "search?" + urllib.parse.urlencode({"q": self._field("q"), "state": self._field("state"), **more})

    def _mail(self, row: dict[str, Any]) -> str:
        def shown(text: str) -> str:
            return "\n".join(map(printable, text[:SHOWN_TEXT].expandtabs().splitlines()))

        header, text = "", row.get("message") or ""
        with contextlib.suppress(BadMail, Damaged):
            if content := self._admin.content(row["id"], SHOWN_TEXT):
                header = decoded(content.partition(CRLF * 2)[0])
                text = readable_text(content[: content.rfind(b"\n", 0, len(header) + SHOWN_TEXT) + 1])
        title = clip(row["subject"] or "(no subject)", 200)
        actions = [action for action in STAKES if state_of(row) in MOVES[action]]
        words: dict[str, Any] = {"meaning": _MEANINGS[state_of(row)], "facts": _FACTS, "times": _TIME_FACTS}
        return self._render("mail", title, row=row, actions=actions, header=shown(header), text=shown(text), **words)

    # Changing

    def _post(self, path: str) -> str:
        token, site = self._request.forms.get("token", ""), self._request.get_header("Sec-Fetch-Site", "none")
        if token not in self._forms or site not in ("same-origin", "none"):
            return self._message(403, "Nothing was changed", "That form is out of date, or came from another site.")
        if isinstance(form := self._forms[token], str):  # It has been used.
            return self._go_to(form)
        if path == "/apply" and form:
            return self._go_to(form())
        if path == "/ask":
            return self._ask(one_of(*STAKES)(self._field("action")), self._selection())
        if path in ("/pause", "/resume"):
            self._admin.set_paused(path == "/pause")
            self._log(path[1:])
            return self._go_to("./")
        if path != "/resend":
            raise ValueError("there is no such action")
        id, address = as_id(self._field("id")), self._field("address")
        new, _ = self._admin.resend(id, as_address(address) if address else None, "web")
        self._log("resend", id=id, copy=new)
        return self._go_to(f"mail/{new}")

    def _go_to(self, place: str) -> str:
        """The form's work is done. If it is posted again, it only leads here."""
        self._forms[self._request.forms.get("token")] = place
        self._response.status = 303
        self._response.set_header("Location", place)
        return ""

    def _ask(self, action: str, selection: Selection) -> str:
        """Ask first, unless it is a harmless change to one mail. It is done to the rows counted here, and no others."""
        ids, states = self._admin.ids_for(action, selection), self._admin.states_for(action, selection)
        back = f"mail/{selection.ids[0]}" if selection.ids else self._search_link()
        if not ids:
            why = f"No such mail is in a state that {action} applies to."
            return self._message(200, "Nothing was changed", why, back)
        allowed, stakes = [each for each in states if each != State.UNCERTAIN], STAKES[action]
        if selection.ids:  # If its state changes before the answer, the answer does not apply.
            states = [row["state"] for row in self._admin.rows(ids)]
        if State.UNCERTAIN in states:
            risk = "If it was, the recipient gets a second copy." if action == "release" else stakes
            stakes = f"This mail may have been delivered already: the relay's log can tell. {risk}"
        elif selection.ids and action != "delete":
            return self._go_to(self._change(action, ids, allowed, back))
        apply = functools.partial(self._change, action, ids, states, back)
        title, rows = f"{action.capitalize()} {count_of(len(ids), 'mail')}?", self._admin.rows(ids[:5])
        return self._render("ask", title, then=apply, stakes=stakes, back=back, rows=rows, more=len(ids) - 5)

    def _change(self, action: str, ids: Sequence[int], states: Sequence[str], back: str) -> str:
        self._log(action, rows=self._admin.change(action, ids, states), first_id=ids[0])
        return back if action != "delete" or self._admin.queue.keep_history else "./"

    def _log(self, action: str, **fields: object) -> None:
        user, client = self._request.auth[0][:100], self._request.environ.get("REMOTE_ADDR")
        log("web", action=action, **fields, user=user, client=client)


# ======================================================================================================================
# SENDMAIL: the command that cron, PHP and mail(1) call. It exits 0 exactly when the mail is on disk.
# ======================================================================================================================

SENDMAIL_PATIENCE = 40  # Outlasts a restart, the drain included: cron and PHP do not try again.
_SENDMAIL_FLAGS = "A:B:b:C:e:F:f:Gh:IiL:mN:nO:o:p:R:r:tUV:vX:"
SENDMAIL_USAGE = "usage: sendmail [-t] [-i] [-f SENDER] [-F NAME] [RECIPIENT ...]"
SENDMAIL_HELP = f"""{SENDMAIL_USAGE}

Queue the mail on standard input.

  -t              also send to the addresses in To, Cc and Bcc, or in the newest Resent- fields
  -f, -r SENDER   the envelope sender; without it, From, else your user name
  -F NAME         the display name, if From has to be added
  -i, -oi         keep a last line that is a lone dot
  -bs             speak SMTP on standard input and output
  -bp             list the queue
  -bi, -I, -q     do nothing
  --config FILE   the settings

These are ignored: -A -B -C -e -h -L -N -O -o -p -R -V -X, each with a value, and -d -G -m -n -U -v."""


@dataclass
class SendmailOptions:
    mode: str = "m"  # As in -bm, -bs, -bp and -bi, or "h" for --help.
    config: str | None = None
    sender: str | None = None
    full_name: str = ""
    keep_dots: bool = False
    read_recipients: bool = False
    recipients: Sequence[str] = ()


def parse_sendmail_arguments(arguments: Sequence[str]) -> SendmailOptions:
    # -d and -q take a value only if it is attached, which getopt cannot express.
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words = [re.sub(r"^-d[\d.,-]*$", "-v", re.sub(r"^-q[\dsmhdw]*$", "-bi", word)) for word in arguments[:end]]
    try:
        flags, recipients = getopt.gnu_getopt([*words, *arguments[end:]], _SENDMAIL_FLAGS, ["config=", "help"])
    except getopt.GetoptError as error:
        raise UserError(f"{error}; {SENDMAIL_USAGE}", os.EX_USAGE) from None
    options = SendmailOptions(recipients=recipients)
    for flag, value in flags:
        match flag, value:
            case ("-b", "m" | "s" | "p" | "i"):
                options.mode = value
            case ("-b", _):
                raise UserError(f"-b{value} is not supported; -bm, -bs and -bp are", os.EX_USAGE)
            case ("-I", _):
                options.mode = "i"
            case ("-f" | "-r", _):
                options.sender = value or NULL_SENDER
            case ("-F", _):
                options.full_name = " ".join(os.fsencode(value).decode(errors="replace").split())
            case ("-i", _) | ("-o", "i"):
                options.keep_dots = True
            case ("-t", _):
                options.read_recipients = True
            case ("--config", _):
                options.config = value
            case ("--help", _):
                return SendmailOptions(mode="h")
    if options.mode in ("i", "p") and (recipients or options.read_recipients):
        raise UserError("-bi, -bp, -I and -q send no mail, so they take no recipients", os.EX_USAGE)
    return options


def _read_input(begun: bytes, keep_dots: bool, max_size: int) -> bytes:
    source = sys.stdin.buffer
    if source.isatty() and not keep_dots:
        return b"".join(iter(lambda: source.readline() or b".\n", b".\n"))
    data = b"".join([begun, *itertools.islice(iter(functools.partial(source.read, PIECE), b""), max_size // PIECE + 1)])
    if len(data) > max_size:
        raise too_large(max_size)
    return data


def _newest_resent_block(fields: list[Field]) -> list[Field]:
    """Without their "resent-". Each resending puts its fields above the older ones (RFC 5322 3.6.6)."""
    block: list[Field] = []
    seen: set[bytes] = set()
    for is_resent, group in itertools.groupby(fields, lambda field: field[0].startswith(b"resent-")):
        found = [(name.removeprefix(b"resent-"), whole) for name, whole in group]
        names = {name for name, _ in found}
        if block and (names & seen if is_resent else b"received" in names):
            break
        for name, whole in found if is_resent else ():
            # A name that comes again begins an older block, unless it continues a list of recipients.
            if name in seen and (name != block[-1][0] or name not in (b"to", b"cc", b"bcc")):
                return block
            block.append((name, whole))
            seen.add(name)
    return block


class Submission:
    """What a call of sendmail comes to. The same call gives the same bytes, so a repeat is known as a duplicate."""

    def __init__(self, raw: bytes, options: SendmailOptions, identity: Sequence[str]) -> None:
        data, (second, utc_offset, token, user) = with_crlf(raw), identity
        if not options.keep_dots and (data.endswith(b"\n.\r\n") or data == b".\r\n"):
            data = data[:-3]
        self._data, self._fields, self._start = read_message(data)
        self._time, self._date = int(second), mail_time(int(second), int(utc_offset))
        self._token, charset = bytes.fromhex(token).hex()[:40], named_charset(data)
        envelope = _newest_resent_block(self._fields) or self._fields
        listed = [value_of(whole, charset) for name, whole in envelope if name in (b"to", b"cc", b"bcc")]
        self.recipients = parse_recipients([*(listed if options.read_recipients else ()), *options.recipients])
        if not self.recipients:
            raise UserError("no recipients; name them as arguments, or in To, Cc or Bcc with -t", os.EX_USAGE)
        author, self._caller = parse_author(options.sender or ""), "nobody"
        with contextlib.suppress(BadMail):
            if not author.address:
                author = parse_author(first_value([*envelope, *self._fields], b"from", charset))
        with contextlib.suppress(BadMail):
            self._caller = parse_address(user)
        self.sender = author.address or self._caller
        self._author = NamedAddress(options.full_name or author.name, self.sender)

    def mail(self, host: str) -> Submitted:
        """The message, the sender and the recipients. `host` is the daemon's name."""
        fields = self._fields
        added = missing_fields(fields, self._author, self._date, f"{self._time}.{self._token}@{host}")
        if any(name != b"from" for name, _ in added):
            # With a Date and Message-ID, the duplicate guard covers our own second attempt. This id keeps it from
            # covering a second call that only looks the same.
            trace = f"by {host} (mailqueued sendmail, user {self._caller}) id {self._token}; {self._date}"
            fields = [make_field("Received", trace), *fields]
        message = b"".join([join_head([*fields, *added]), memoryview(self._data)[self._start :]])
        return message, self.sender, self.recipients


def take_shortcut(words: list[str], host: str) -> Callable[[bytes], Submitted]:
    """The daemon's side of `SendmailCall.hand_over`. It takes only submissions, and opens no file."""
    identity, options = words[:4], parse_sendmail_arguments(words[4:])
    has_identity = len(identity) == 4 and 0 < int(identity[0]) < 2**33 and abs(int(identity[1])) < DAY
    if options.mode != "m" or options.config or not has_identity:
        raise UserError("not a plain submission")
    return lambda raw: Submission(raw, options, identity).mail(host)


def _sendmail_settings(named: str | None) -> Settings | None:
    """None if there is no config that this caller can read."""
    file = find_config(named, os.environ)
    if not file and not any(_overrides(os.environ)):
        return None
    try:
        return load_settings(file, os.environ)
    except UserError as error:
        if isinstance(error.__cause__, PermissionError):
            return None
        if file != SYSTEM_CONFIG:
            raise
        # The daemon may be running well on the config as it was before this mistake.
        with contextlib.suppress(OSError):
            os.write(2, f"sendmail: {printable(str(error))}\n".encode())
        return None


def _local_listener(settings: Settings | None) -> Endpoint | None:
    for endpoint in settings.ingress.listen if settings else [Endpoint("unix", SERVICE_SOCKET)]:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(endpoint.host, endpoint.host)
        if endpoint.kind == "unix" or (endpoint.kind == "smtp" and is_loopback(host)):
            return endpoint._replace(host=host)
    return None


def _call_daemon(endpoint: Endpoint | None) -> socket.socket:
    if not endpoint:
        raise ConnectionError("ingress.listen has no Unix socket or loopback address")
    if endpoint.kind != "unix":
        return socket.create_connection((endpoint.host, endpoint.port), SENDMAIL_PATIENCE)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(SENDMAIL_PATIENCE)
    try:
        connection.connect(endpoint.host)
    except OSError:
        connection.close()
        raise
    return connection


def _submit(connection: socket.socket, submission: Submission) -> None:
    """Submit to all the recipients or to none."""

    def expect(reply: tuple[int, bytes]) -> None:
        code, text = reply[0], reply[1].decode(errors="replace")
        if code >= 500 or text.startswith("4.5.3"):
            status = os.EX_NOPERM if "5.7." in text else os.EX_DATAERR
            raise UserError(f"the daemon refused the mail: {code} {text}", status)
        if code // 100 != 2:
            raise ConnectionError(f"{code} {text}")

    with contextlib.closing(smtplib.SMTP(local_hostname=clean_host_name(socket.gethostname()))) as client:
        client.sock, client.command_encoding = connection, "utf-8"
        expect(greeting := client.getreply())
        message, sender, recipients = submission.mail(clean_host_name(decoded(greeting[1]).partition(" ")[0]))
        connection.settimeout(ACCEPT_PATIENCE + 30)
        expect(client.ehlo())
        utf8 = "" if "".join([sender, *recipients]).isascii() else " SMTPUTF8"
        expect(client.docmd(f"MAIL FROM:<{sender.removeprefix(NULL_SENDER)}> SIZE={len(message)}{utf8}"))
        for recipient in recipients:
            expect(client.docmd(f"RCPT TO:<{recipient}>"))
        expect(client.data(message))
        with contextlib.suppress(OSError):
            client.quit()


def _store_directly(settings: Settings, submission: Submission) -> bool:
    """False if this caller may not, or the database cannot take it now."""
    if not settings.queue.path:
        return False
    message, sender, recipients = submission.mail(host := settings.hostname)
    check_recipient_count(recipients, settings.ingress)
    trace = f"by {host} (mailqueued sendmail, uid {os.getuid()})"
    mail = prepare(message, sender, recipients, trace=trace, host=host, now=time.time())
    try:
        with contextlib.closing(Store(Router(settings), patience=1)) as store:
            if not Disk(store.path).has_room(len(message)):
                return False
            with store.transaction():
                store.accept(mail, f"uid:{os.getuid()}", place=False)
    except UserError, StoreError:
        return False
    return True


def _keep_trying(endpoint: Endpoint | None, talk: Callable[[socket.socket], None], instead: Callable[[], bool]) -> None:
    """`instead` is tried only until a connection is made: after that, a daemon may have the mail."""
    deadline, connected = time.monotonic() + SENDMAIL_PATIENCE, False
    while True:
        try:
            with _call_daemon(endpoint) as connection:
                connected = True
                return talk(connection)
        except OSError as error:
            if not connected and instead():
                return
            if time.monotonic() > deadline:
                where = f" at {endpoint}" if endpoint else ""
                raise UserError(f"the daemon{where} did not take the mail: {describe(error)}", os.EX_TEMPFAIL) from None
        time.sleep(0.25)


def _pipe(connection: socket.socket) -> None:
    def upload() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, PIECE):
                connection.sendall(data)
            connection.sendall(b"QUIT\r\n")  # Not a shutdown, which would leave a slow commit no time.
            time.sleep(SENDMAIL_PATIENCE)
            connection.shutdown(socket.SHUT_WR)

    connection.settimeout(None)
    threading.Thread(target=upload, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := connection.recv(PIECE):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def sendmail(options: SendmailOptions) -> int:
    settings, call = _sendmail_settings(options.config), EARLY_CALL or SendmailCall()
    endpoint = _local_listener(settings)
    if options.mode == "s":
        _keep_trying(endpoint, _pipe, lambda: False)
        return 0
    try:
        raw = _read_input(call.input, options.keep_dots, settings.queue.max_size if settings else LARGEST_MAX_SIZE)
        submission = Submission(raw, options, call.identity)
        _keep_trying(
            endpoint,
            lambda connection: _submit(connection, submission),
            lambda: settings is not None and not call.was_sent and _store_directly(settings, submission),
        )
    except BadMail as error:
        raise UserError(str(error), os.EX_DATAERR) from None
    return 0


# ======================================================================================================================
# DAEMON: take the lock and the sockets, put the parts together, give them new settings, and stop them in order.
# ======================================================================================================================

NEED_A_RESTART = ("queue.path", "ingress.listen", "metrics.listen", "web.listen")
PARTLY_TAKEN = "partly"  # In the note "config", in place of the fingerprint, once a reload has left one of those out.


def bound_to(listener: socket.socket, kind: str = "smtp") -> Endpoint:
    address = listener.getsockname()
    return Endpoint("unix", os.fsdecode(address)) if listener.family == socket.AF_UNIX else Endpoint(kind, *address[:2])


def inherited_sockets() -> dict[str, socket.socket]:
    """The listeners that a service manager holds for us, by address (sd_listen_fds)."""
    count = int(os.environ.get("LISTEN_FDS", 0)) if os.environ.get("LISTEN_PID") == str(os.getpid()) else 0
    listeners = [socket.socket(fileno=descriptor) for descriptor in range(3, 3 + count)]
    return {str(bound_to(listener)): listener for listener in listeners}


def listen(endpoint: Endpoint, key: str, inherited: dict[str, socket.socket]) -> socket.socket:
    if str(endpoint) in inherited:
        return inherited.pop(str(endpoint))
    try:
        if endpoint.kind != "unix":
            family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
            return socket.create_server((endpoint.host, endpoint.port), family=family, backlog=1024)
        with socket.socket(socket.AF_UNIX) as caller:
            if Path(endpoint.host).is_socket() and caller.connect_ex(endpoint.host):
                os.unlink(endpoint.host)  # Left by an earlier process.
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(endpoint.host)
        os.chmod(endpoint.host, 0o666)  # Any local user may send mail. The folder's mode can narrow that.
        listener.listen(1024)
        return listener
    except OSError as error:
        reason = describe(error).partition(" (while attempting")[0]
        raise UserError(f"cannot listen on {endpoint}: {reason}; free it, or change {key}") from None


def tell_service_manager(message: str) -> None:
    """If there is one (sd_notify)."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(message.encode(), socket.MSG_DONTWAIT, re.sub("^@", "\0", address))


def keep_huge_buffers_off_the_heap() -> None:
    """Left alone, glibc moves buffers of up to 32 MB to the heap, where their holes can double the peak memory."""
    with contextlib.suppress(ImportError, AttributeError):  # Other C libraries have no need of it.
        trim_threshold, mmap_threshold = -1, -3  # mallopt(3)
        ctypes.CDLL(None).mallopt(mmap_threshold, 8 * 2**20)
        ctypes.CDLL(None).mallopt(trim_threshold, 16 * 2**20)


def check_settings(settings: Settings) -> None:
    """What reading the config cannot show."""
    if not settings.relay:
        hint = f"add a [[relay]] with a host to {SYSTEM_CONFIG} or the file that --config names"
        raise UserError(f"no relay is set; pass --relay HOST:PORT, or {hint}", os.EX_CONFIG)
    server_tls_context(settings.ingress)
    if settings.web.listen:
        try:
            problem = "" if read_secret(settings.web.password, settings.web.password_file) else "it is empty"
        except (OSError, ValueError) as error:
            problem = describe(error)
        if problem:
            raise UserError(f"web.listen needs web.password or web.password_file: {problem}", os.EX_CONFIG)
    if settings.dkim:
        require_cryptography()


def account_for(relay: RelaySettings, settings: Settings, *, must_store_tokens: bool = False) -> Account:
    tokens = Tokens(relay, settings.queue.database, must_store=must_store_tokens) if relay.oauth else None
    return Account(relay, settings.ehlo_name(relay), tokens)


class Daemon:
    def __init__(
        self, file: Path | None, load: Callable[[], Settings], resources: contextlib.ExitStack, tasks: asyncio.TaskGroup
    ) -> None:
        self._file, self._load, self._tasks = file, load, tasks
        self._fingerprint, self.settings = fingerprint(file), load()
        check_settings(self.settings)
        self._first_settings, router = self.settings, Router(self.settings)
        self._lock, disk = self._take_lock(resources), Disk(self.settings.queue.database)
        if not disk.has_room():
            disk.spend_reserve()  # Even opening the database takes some space.
        store = self._store = resources.enter_context(contextlib.closing(Store(router, has_lock=True, patience=0)))
        reader = self._reader = resources.enter_context(contextlib.closing(Store(router, patience=0.05)))
        self._admins: list[Admin] = []
        self._live_relays: list[dict[str, Any]] = []
        self._resources = resources
        self.metrics, self._large_mail = Metrics(self._open_admin(router)), LargeMail()
        writer = self._writer = Writer(store, disk, self.metrics.publish)
        scheduler = self._scheduler = Scheduler(store, time, self.metrics.publish)
        dispatcher = self._dispatcher = Dispatcher(scheduler, store, writer, tasks)
        intake = self._intake = Intake(scheduler, store, reader, writer, disk, self._large_mail)
        chores = [reporting(store)]
        self._cycle = Cycle(scheduler, dispatcher, intake, store, reader, writer, disk, chores, self._exchange_notes)
        self._ingress = Ingress(dispatcher.accept, writer, disk, self._large_mail, self.metrics.publish, take_shortcut)
        self._accounts: dict[tuple[RelaySettings, str | None], Account] = {}
        self._notifier: Notifier | None = None
        self._reload_asked, self._reload_answer, self._touched = reader.notes().get("reload"), "", 0.0
        self._is_stopping = False
        self._configure(self.settings)
        self.listeners = self._listen(self.settings, resources)
        self.ready = asyncio.Event()

    def _take_lock(self, resources: contextlib.ExitStack) -> int:
        database = self.settings.queue.database
        try:
            database.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot use the database {database}: {describe(error)}") from None
        if_served = UserError(f"another mailqueued is already serving {database}")
        lock = resources.enter_context(daemon_lock(database, if_served))
        with contextlib.suppress(OSError):  # Not on a full disk.
            os.pwrite(lock, b"%-10d\n" % os.getpid(), 0)
        return lock

    def _open_admin(self, router: Router) -> Admin:
        """A connection for a thread. At the end its lock is taken for good, so that the thread cannot use it closed."""
        admin = self._resources.enter_context(contextlib.closing(Admin(router)))
        self._resources.callback(admin.lock.acquire, timeout=5)
        admin.live_relays = self._live_relays
        self._admins.append(admin)
        return admin

    @staticmethod
    def _listen(settings: Settings, resources: contextlib.ExitStack) -> list[tuple[str, socket.socket]]:
        inherited = inherited_sockets()
        listeners = [(each.kind, listen(each, "ingress.listen", inherited)) for each in settings.ingress.listen]
        for kind, endpoint in (("metrics", settings.metrics.listen), ("web", settings.web.listen)):
            if endpoint:
                listeners.append((kind, listen(endpoint, f"{kind}.listen", inherited)))
        listeners += [(bound_to(listener).kind, listener) for listener in inherited.values()]
        for _, listener in listeners:
            resources.enter_context(listener)
        return listeners

    # Settings

    def _configure(self, settings: Settings) -> None:
        router = Router(settings, self._store.router)
        router.refresh()
        self._ingress.configure(settings)
        self._scheduler.configure(router, self._reader)
        self.settings = settings
        for connection in (self._store, self._reader, *self._admins):
            connection.configure(router)
        keys = {relay: (relay.settings, settings.ehlo_name(relay.settings)) for relay in self._scheduler.relays}
        self._accounts = {key: self._accounts.get(key) or account_for(key[0], settings) for key in keys.values()}
        renderer = Renderer(router, signer_for(settings), self._reader.piece, self._large_mail)
        self._dispatcher.configure({relay: self._accounts[key] for relay, key in keys.items()}, renderer)
        self._share_relays()
        if not self._notifier and settings.notify != NotifySettings():
            self._notifier = Notifier(self._open_admin(router))

    def _share_relays(self) -> None:
        self._live_relays = [relay.summary() for relay in self._scheduler.relays]
        for admin in self._admins:
            admin.live_relays = self._live_relays

    def reload(self) -> None:
        """In place, so that no client notices, and what is known of the relays is kept."""
        if self._is_stopping:
            return
        asked, seen, first = self._reload_asked, fingerprint(self._file), self._first_settings
        try:
            new = self._load()
            stale = [key for key in NEED_A_RESTART if operator.attrgetter(key)(new) != operator.attrgetter(key)(first)]
            settings = dataclasses.replace(new, queue=dataclasses.replace(new.queue, path=first.queue.path))
            check_settings(settings)
            self._configure(settings)
        except (UserError, ValueError, StoreError) as error:
            log("reload_refused", error=error)
            self._reload_answer = json.dumps([asked, str(error), []])
            return

        def taken(_: object) -> None:
            self._reload_answer = json.dumps([asked, "", stale])
            self._fingerprint = PARTLY_TAKEN if stale else seen
            log("reloaded", **({"needs_restart": ",".join(stale)} if stale else {"config": self._file or ""}))

        self._writer.must(self._store.apply_settings).add_done_callback(taken)

    def _exchange_notes(self, notes: Mapping[str, Any]) -> Mapping[str, object]:
        """At each round of the cycle."""
        if notes.get("reload") != self._reload_asked:
            self._reload_asked = notes.get("reload")
            self.reload()
        self.metrics.last_cycle = self._cycle.progressed
        if abs(self._cycle.progressed - self._touched) > STALLED_AFTER / 6:
            self._touched = self._cycle.progressed
            with contextlib.suppress(OSError):
                os.utime(self._lock)
        self._share_relays()
        own = {"relays": json.dumps(self._live_relays), "config": self._fingerprint, "reloaded": self._reload_answer}
        return own | self.metrics.notes | (self._notifier.notes if self._notifier else {})

    # Running

    def _seconds_stalled(self) -> float:
        return time.monotonic() - self._cycle.came_round if not self._writer.is_blocked else 0

    def _recover(self) -> None:
        self._store.recover(time.time())
        self._store.correct_times(time.time())
        self._store.apply_settings()
        self._store.set_notes(self._exchange_notes({"reload": self._reload_asked}))

    async def run(self) -> None:
        """Serve until SIGTERM or SIGINT. If any task dies, the task group ends the others and raises."""
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        for number, handler in ((signal.SIGTERM, stop.set), (signal.SIGINT, stop.set), (signal.SIGHUP, self.reload)):
            loop.add_signal_handler(number, handler)
        recovery = self._writer.must(self._recover)
        intake = self._tasks.create_task(self._intake.run())
        helpers = [self._tasks.create_task(job) for job in (self._writer.run(self._dispatcher), self._feed_watchdog())]
        cycle = self._tasks.create_task(self._cycle.run(recovery))
        await asyncio.wait([recovery], timeout=1)  # Longer only if someone holds the lock. Mail then waits too.
        await self._open_listeners()
        await stop.wait()
        tell_service_manager("STOPPING=1")
        log("stopping")
        deadline, self._is_stopping = time.monotonic() + DRAIN_TIME, True
        self._ingress.stop()
        self._intake.stop()
        await self._dispatcher.stop()
        cycle.cancel()
        try:
            await asyncio.wait_for(self._drain(intake), max(deadline - time.monotonic(), 3))
        except TimeoutError, StoreError:
            log("error", doing="stopping", error="the database stayed locked or full; mail may become uncertain")
        for task in (*helpers, intake):
            task.cancel()
        log("stopped")

    async def _drain(self, intake: asyncio.Task[None]) -> None:
        await asyncio.wait([intake])
        while self._ingress.sessions:
            await asyncio.sleep(0.01)
        await self._writer.must(lambda: self._store.set_notes(self._cycle.changed_notes()))
        await self._writer.must(self._store.release_kept)
        await self._writer.tidy(shrink=False)

    async def _open_listeners(self) -> None:
        for kind, listener in self.listeners:
            log("listening", kind=kind, address=bound_to(listener))
            if kind == "metrics":
                serve_http(self.metrics.app(self._seconds_stalled), listener.dup())
            elif kind == "web":
                serve_http(WebPage(self._open_admin(self._store.router)).app, listener.dup())
            else:
                await self._ingress.serve(listener, tls=kind == "tls")
        log("ready", version=__version__, database=self._store.path, pid=os.getpid())
        tell_service_manager("READY=1")
        self.ready.set()

    async def _feed_watchdog(self) -> None:
        interval = min(int(os.environ.get("WATCHDOG_USEC", 0)) / 3e6, 1)
        while interval:
            await asyncio.sleep(interval)
            if self._seconds_stalled() < 2:
                tell_service_manager("WATCHDOG=1")


def run_daemon(
    file: Path | None,
    load: Callable[[], Settings],
    alongside: Callable[[Daemon], Coroutine[Any, Any, None]] | None = None,
) -> int:
    daemon = None

    async def life() -> None:
        nonlocal daemon
        asyncio.get_running_loop().set_exception_handler(_log_loop_error)
        with contextlib.ExitStack() as resources:
            async with asyncio.TaskGroup() as tasks:
                daemon = Daemon(file, load, resources, tasks)
                extra = alongside and tasks.create_task(alongside(daemon))
                await daemon.run()
                if extra:
                    extra.cancel()

    keep_huge_buffers_off_the_heap()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until there is a daemon to reload.
    try:
        uvloop.run(life())
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if not daemon:
            raise error from None
        log_error("running the daemon, which now exits", error)
        return os.EX_SOFTWARE
    finally:
        LOG.flush(patience=1)
    return 0


def _log_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """A client that vanishes is not news, and the default handler's tracebacks are not log lines."""
    error = context.get("exception")
    if error and not isinstance(error, ConnectionError | ssl.SSLError | Abandoned | StoreError):
        log_error(context["message"], error)


# ======================================================================================================================
# COMMANDS: arguments in; tables, JSON and an exit status out. Mail reaches a terminal only through `printable`.
# ======================================================================================================================

# Setting up: try mailqueued, try a config step by step, and get the keys and tokens that it needs.

DEMO_INSERT = (
    "insert into email_queue (from_address, to_address, subject, message)\n"
    "    values ('shop@example.com', 'bo@example.org', 'Your order has shipped', 'This came in by SQL.')"
)
DEMO_SAMPLES = """
    insert into email_queue (from_address, to_address, subject, message, state, send_after) values
        ('shop@example.com', 'later@example.org', 'Your invoice', 'Total: 12 €', 'queued', null),
        ('shop@example.com', 'silent@example.org', 'Your receipt', 'Thank you.', 'queued', null),
        ('shop@example.com', 'cy@example.org', 'A draft offer', 'Not yet approved.', 'held', null),
        ('shop@example.com', 'di@example.org', 'A reminder', 'See you soon.', 'queued', datetime('now', '+1 day'))"""


class DemoReceiver:
    """It refuses nobody@, defers later@, and hangs up once on mail for silent@."""

    def __init__(self) -> None:
        self._has_hung_up = False

    async def handle_RCPT(self, _: object, __: object, envelope: aiosmtpd.smtp.Envelope, to: str, ___: object) -> str:
        if refusal := {"nobody": "550 5.1.1 No such user", "later": "452 4.2.2 Mailbox full"}.get(to.partition("@")[0]):
            print(f"receiver: refused {printable(to)}")
            return refusal
        envelope.rcpt_tos.append(to)
        return "250 2.1.5 Ok"

    async def handle_DATA(self, server: Any, _: object, envelope: aiosmtpd.smtp.Envelope) -> str:
        if envelope.rcpt_tos[0].startswith("silent@") and not self._has_hung_up:
            self._has_hung_up = True
            server.transport.abort()
            return "421 4.3.0 Nobody hears this"
        subject = readable(first_value(fields_of(envelope.original_content or b""), b"subject"))
        print(printable(f'receiver: got "{subject}" from {envelope.mail_from} for {", ".join(envelope.rcpt_tos)}'))
        return "250 2.0.0 Ok"


def _send_samples(smtp: Endpoint) -> None:
    with smtplib.SMTP(smtp.host, smtp.port, local_hostname="demo") as client:
        for to, subject in (("ada@example.org", "Welcome"), ("nobody@example.org", "Password reset")):
            client.sendmail("shop@example.com", to, f"Subject: {subject}\r\nTo: {to}\r\n\r\nThis came in by SMTP.\r\n")


async def _narrate(daemon: Daemon, receiver: socket.socket, config: Path) -> None:
    async def insert(statement: str, *outcomes: tuple[str, int]) -> None:
        with contextlib.closing(Database(settings.queue.database)) as database:
            await asyncio.to_thread(database.execute, statement)
        while any(daemon.metrics.counts[name] < number for name, number in outcomes):
            await asyncio.sleep(0.05)

    factory = functools.partial(aiosmtpd.smtp.SMTP, DemoReceiver(), hostname="demo", enable_SMTPUTF8=True)
    await asyncio.get_running_loop().create_server(factory, sock=receiver)
    await daemon.ready.wait()
    settings, where = daemon.settings, {kind: bound_to(listener) for kind, listener in daemon.listeners}
    print("\nSending two mails by SMTP and one by SQL. The receiver will refuse one.\n")
    await asyncio.to_thread(_send_samples, where["smtp"])
    await insert(DEMO_INSERT, ("sent", 2), ("failed", 1))
    print(f"\nThe counters, from http://{where['metrics']}/metrics:")
    for name in ("accepted", "sent", "failed"):
        print(f"  mailqueued_{name}_total {daemon.metrics.counts[name]}")
    print("\nAdding a mail in each other state.\n")
    await insert(DEMO_SAMPLES, ("deferred", 1), ("uncertain", 1))
    print(
        f"\nThe web page is at http://{where['web']}/ (any user name; the password is {settings.web.password})\n"
        f"Point an app's SMTP at {where['smtp']} (no TLS, any login or none), or try:\n"
        f"  {sys.argv[0]} --config {config} list\n"
        f'  sqlite3 {settings.queue.database} "{DEMO_INSERT}"\n\n'
        "No mail leaves this machine. Press Ctrl-C to stop.\n"
    )


def _usual_or_free_port(port: int) -> int:
    try:
        probe = socket.create_server(("127.0.0.1", port))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return bound_to(probe).port


def serve(arguments: argparse.Namespace) -> int:
    return run_daemon(arguments.file, arguments.load)


def demo(_: argparse.Namespace) -> int:
    receiver = socket.create_server(("127.0.0.1", 0))
    with receiver, tempfile.TemporaryDirectory(prefix="mailqueued-") as folder:
        config = Path(folder, "demo.toml")
        config.write_text(
            '[queue]\npath = "queue.db"\ndefault_from = "demo@example.com"\nkeep_sent = "1h"\n'
            f'[ingress]\nlisten = ["127.0.0.1:{_usual_or_free_port(2525)}"]\n'
            f'[metrics]\nlisten = "127.0.0.1:{_usual_or_free_port(9625)}"\n'
            f'[web]\nlisten = "127.0.0.1:{_usual_or_free_port(9626)}"\npassword = "{os.urandom(6).hex()}"\n'
            f'[[relay]]\nname = "demo"\nhost = "127.0.0.1"\nport = {bound_to(receiver).port}\n'
        )
        return run_daemon(config, lambda: load_settings(config, {}), lambda daemon: _narrate(daemon, receiver, config))


STEP_ADVICE = {
    Step.DNS: "Check the spelling of `host`, and this machine's DNS.",
    Step.CONNECT: "Check `host` and `port`. Hosting companies often block 25, and some 587. Providers may offer 2525.",
    Step.GREETING: 'Check `port`. One that expects TLS at once, as 465 does, needs tls = "implicit".',
    Step.EHLO: "The relay refuses this host. If it objects to the name, set queue.hostname.",
    Step.TLS: 'Check that `tls` suits `port` ("starttls" on 587, "implicit" on 465), that `host` or `tls_name` is '
    "the name in the certificate, that `ca_file` names a private CA's, and whether it wants a `tls_cert` from us.",
    Step.TOKEN: "Check `token_url`, `client_id`, `scope` and the secrets under [relay.oauth].",
    Step.LOGIN: "Check `username` and the password or token, and that the account may use SMTP AUTH.",
    Step.MAIL: "The relay may want `username` and `password`, or a sender that it knows (--from).",
    Step.RCPT: "The relay may want `username` and `password`, or it refuses this sender or recipient.",
}


def _show_step(step: object, detail: str, result: str = "ok") -> None:
    print(f"  {result:<6} {step!s:<11} {printable(detail)}")


async def _check_relay(relay: RelaySettings, renderer: Renderer, test: Mail | None) -> bool:
    print(f"relay {relay.label}")
    connection = Connection(account_for(relay, renderer.router.settings, must_store_tokens=True), _show_step)
    try:
        await connection.open()
        try:
            if test:
                await _send_test(test, renderer, connection)
        finally:
            await connection.close()
    except Abandoned as ended:
        _show_step(ended.outcome.step or "send", ended.outcome.text, "FAILED")
        if ended.outcome.step in STEP_ADVICE:
            print(f"         {STEP_ADVICE[ended.outcome.step]}")
        return False
    return True


async def _send_test(mail: Mail, renderer: Renderer, connection: Connection) -> None:
    async def no_fence(accepted: set[str]) -> None:
        """The test mail is not queued, so nothing would send it again."""

    job = Job.of(mail, 0, [0])
    job.inbox = renderer.router.inbox_for(mail.recipients[0])
    await renderer.render(job, connection)
    (outcome,) = (job.outcomes or await connection.send(job, no_fence)).values()
    if outcome.verdict is not Verdict.SENT:
        raise Abandoned(outcome)
    _show_step("send", f"to {job.rcpt_to[0]}: {outcome.text}")


def _test_mail(router: Router, relay: RelaySettings, to: str, sender: str | None) -> Mail | None:
    """None if the sender's mail does not go through this relay."""
    settings, host = router.settings, router.settings.hostname
    own = [address for address in (*relay.senders, relay.rewrite_from, relay.username) if "@" in (address or "")[1:]]
    candidates = [sender] if sender else [settings.queue.default_from, *own, to]
    for candidate in filter(None, candidates):
        if relay in settings.routes.get(router.route(candidate) or "", []):
            text = f"This is a test mail from `mailqueued check` on {host}, through {relay.label}.\n".encode()
            mail = compose(candidate, to, "mailqueued test", text, "text/plain")
            return prepare(*mail, trace=f"by {host} (mailqueued check)", host=host, now=time.time())
    return None


def _check_aliases(router: Router) -> bool:
    lines: dict[str, int] = {}
    problems: list[str] = []
    if file := router.settings.queue.aliases_file:
        found, lines, problems = read_aliases(file)
        router.take_file_aliases(found)
        detail = f"{len(found)} in {file}" if file.exists() else f"{file} does not exist, and counts as empty"
        _show_step("aliases", detail)
    results = [("FAILED", problem) for problem in problems]
    for name in router.aliases:
        where = f"[aliases] {name}" if name in router.settings.aliases else f"{file} line {lines[name]}"
        recipient = re.sub(r"^\*$|^(?=@)", "anyone", name)  # One that "*" or "@domain" matches.
        for problem in filter(None, router.mailboxes(recipient).values()):
            # A stock aliases file leads many names to root, whose mail is of no concern until there is some.
            results.append(("-" if IS_LOCAL in problem else "FAILED", f"{where}: {problem}"))
    for result, problem in results:
        _show_step("aliases", problem, result)
    return all(result == "-" for result, _ in results)


def _check_keys(settings: Settings) -> bool:
    passed = True
    for each in settings.dkim:
        try:
            read_dkim_key(each.key_file)
            _show_step("DKIM", f"{each.domain} is signed with the selector {each.selector}")
        except UserError as error:
            _show_step("DKIM", f"{error}; `mailqueued dkim-key {each.domain}` makes one", "FAILED")
            passed = False
    return passed


def check(arguments: argparse.Namespace) -> int:
    settings, to, sender = arguments.load(), arguments.send_to, arguments.sender
    print(f"config {arguments.file or '(none: the defaults and the environment)'}")
    _show_step("settings", f"the database is {settings.queue.database}")
    check_settings(settings)
    router = Router(settings)
    _show_step("hostname", settings.ehlo_name(settings.relay[0]) or "none is known, so EHLO gives this host's address")
    if settings.queue.redirect_to:
        but = f", except for {', '.join(spared)}" if (spared := settings.queue.redirect_except) else ""
        _show_step("redirect", f"ALL MAIL IS REDIRECTED to {settings.queue.redirect_to}{but}")
    try:
        for user in settings.ingress.user:
            read_secret(user.password, user.password_file)
        for url_file in filter(None, (settings.notify.url_file, settings.notify.heartbeat_url_file)):
            as_secret_url(read_secret(None, url_file))
        passed = _check_aliases(router) & _check_keys(settings)
        tests = [_test_mail(router, relay, to, sender) if to else None for relay in settings.relay]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {describe(error)}", os.EX_CONFIG) from None
    except ValueError as error:
        raise UserError(f"a secret's file is wrong: {error}", os.EX_CONFIG) from None
    except BadMail as error:
        raise UserError(str(error), os.EX_USAGE) from None
    if to and not any(tests):
        raise UserError("no relay serves that sender; give --from an address that a relay's `senders` names")
    renderer = Renderer(router, signer_for(settings), lambda *_: None, LargeMail())
    for relay, test in zip(settings.relay, tests, strict=True):
        passed &= asyncio.run(_check_relay(relay, renderer, test))
        if to and not test:
            _show_step("send", "no test mail; give --from a sender that this relay serves", "-")
    return 0 if passed else 1


def authorize(arguments: argparse.Namespace) -> int:
    settings = arguments.load()
    if not (able := [relay for relay in settings.relay if relay.oauth and relay.oauth.auth_url]):
        raise UserError("no [relay.oauth] has an auth_url", os.EX_CONFIG)
    if len(chosen := [relay for relay in able if arguments.name in (None, relay.label, relay.host)]) != 1:
        raise UserError(f"name one of these relays: {', '.join(relay.label for relay in able)}", 2)
    tokens = Tokens(chosen[0], settings.queue.database, must_store=True)
    try:
        tokens.authorize(arguments.port)
    except Abandoned as ended:
        raise UserError(ended.outcome.text) from None
    print(f"The refresh token is stored in {tokens.folder}. `mailqueued check` tries it; the daemon needs no restart.")
    return 0


def dkim_key(arguments: argparse.Namespace) -> int:
    settings, domain = arguments.load(), arguments.domain
    if not (tables := [each for each in settings.dkim if each.domain == domain]):
        example = f'[[dkim]] with domain = "{domain}", selector = "mail" and key_file = "dkim/{domain}.pem"'
        raise UserError(f"the config has no key for {domain}; add {example}", os.EX_CONFIG)
    require_cryptography()
    for each in tables:
        if not os.path.lexists(each.key_file):
            make_dkim_key(each.key_file, settings.queue.database.parent)
            print(f"Made {each.key_file}. Publish this record, then run `mailqueued reload`:", file=sys.stderr)
        print(dns_record(each))
    return 0


# Looking after the queue

CHANGE_COMMANDS = {
    "retry": ("reset deferred and failed mail, and try it now", "reset"),
    "hold": ("keep mail from being sent", "held"),
    "release": ("send held mail, or send uncertain mail again", "released"),
    "delete": ("remove mail from the queue", "deleted"),
}


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Align on the first rows, so that a million rows start at once and take no memory."""
    cells = ([printable(str(cell)) for cell in row] for row in rows)
    first = list(itertools.islice(cells, 2000))
    widths = [max(map(_width, column)) for column in zip(*first, strict=True)]
    for row in itertools.chain(first, cells):
        padded = (cell + " " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True))
        print(indent + "  ".join(padded).rstrip())


def _complain(message: str) -> None:
    print(f"mailqueued: {printable(message)}", file=sys.stderr)


# The arguments also have the config's `file`, and a way to `load` it.
type Command = Callable[[argparse.Namespace], int]


def with_database(command: Callable[[Admin, argparse.Namespace], int]) -> Command:
    def run(arguments: argparse.Namespace) -> int:
        cast(Any, sys.stdout).reconfigure(line_buffering=False)  # There may be a million lines.
        with contextlib.closing(Admin(Router(arguments.load()))) as admin, contextlib.suppress(BrokenPipeError):
            return command(admin, arguments)
        return 0  # Whoever reads the output, such as `head`, has had enough.

    return run


def status(arguments: argparse.Namespace) -> int:
    if not arguments.check:
        return _full_status(arguments)
    try:
        with contextlib.closing(Views(Router(arguments.load()))) as views:
            survey = views.survey()
        severity, text = survey.severity, " ".join(each.text for each in survey.troubles) or "Mail is flowing."
    except (UserError, StoreError, OSError) as error:  # A monitor reads one line, and knows only three answers.
        severity, text = 2, str(error)
    with contextlib.suppress(BrokenPipeError):
        print(printable(f"{('OK', 'WARNING', 'CRITICAL')[severity]}: {text}"))
    return severity


@with_database
def _full_status(views: Views, arguments: argparse.Namespace) -> int:
    survey, errors = views.survey(), views.commonest_errors()
    in_force = views.notes().get("config")
    has_changed = survey.running and in_force != fingerprint(arguments.file)
    if not arguments.json:
        remedy = "a restart" if in_force == PARTLY_TAKEN else "`mailqueued reload`"
        _print_status(views.path, survey, errors, remedy if has_changed else "")
        return 0
    shown = ("name", "state", "last_error", "last_error_time")
    summary = {name: getattr(survey, name) for name in ("running", "pid", "paused", "counts", "redirect_to")} | {
        "relays": [{key: relay[key] for key in shown} for relay in survey.relays],
        "oldest_waiting_seconds": int(survey.oldest or 0),
        "errors": [{"error": error, "count": count} for error, count in errors],
        "trouble": [trouble._asdict() for trouble in survey.troubles],
    }
    print(json.dumps({"database": str(views.path), **summary, "config_changed": has_changed}))
    return 0


def _print_status(database: Path, survey: Survey, errors: Sequence[tuple[str, int]], config_remedy: str) -> None:
    lines = [("database", str(database)), ("daemon", f"running, pid {survey.pid}" if survey.running else "not running")]
    if config_remedy:
        lines.append(("config", f"the file differs from what is running; {config_remedy} takes it"))
    if survey.redirect_to:
        lines.append(("redirect", f"ALL MAIL IS REDIRECTED to {survey.redirect_to}, but for redirect_except"))
    if survey.paused:
        lines.append(("sending", "paused; `mailqueued resume` restarts it"))
    for relay in survey.relays:
        last = f"; last error: {relay['last_error']} (at {relay['last_error_time']} UTC)" if relay["last_error"] else ""
        lines.append(("relay", f"{relay['name']} {relay['state']}{last}"))
    oldest = "none" if survey.oldest is None else age(survey.oldest)
    print_table([*lines, *survey.counts.items(), ("oldest waiting", oldest)])
    if errors:
        print("\ncommonest errors")
        print_table([(count, clip(error, 300)) for error, count in errors], indent="  ")
    if survey.troubles:
        print("\ntrouble")
        print_table([[f"{trouble.text} {trouble.advice}"] for trouble in survey.troubles], indent="  ")


def _selection(arguments: argparse.Namespace) -> Selection:
    given = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(Selection)}
    return Selection(**{name: value for name, value in given.items() if value not in (None, [])})


def _text_cells(row: Mapping[str, Any], remark: str | None) -> tuple[str, ...]:
    to = clip(row["to_address"], 40)
    if row["delivered_to"] not in (None, row["to_address"]):
        to += f" -> {clip(row['delivered_to'], 40)}"
    return clip(row["from_address"], 40), to, clip(row["subject"], 40), clip(remark, 200)


def _print_queue(rows: Iterable[Mapping[str, Any]]) -> None:
    def cells(row: Mapping[str, Any]) -> tuple[object, ...]:
        created, next_try = parse_sql_time(row["created"]), parse_sql_time(row["next_try"])
        waited = "?" if created is None else age(time.time() - created)
        due = f"in {age(next_try - time.time())}" if next_try else "-"
        return row["id"], row["state"], waited, row["attempts"], due, *_text_cells(row, row["error"])

    titles = ("ID", "STATE", "AGE", "ATTEMPTS", "NEXT TRY", "FROM", "TO", "SUBJECT", "ERROR")
    print_table(itertools.chain([titles], map(cells, rows)))


@with_database
def list_rows(views: Views, arguments: argparse.Namespace) -> int:
    ids = views.ids(selection := _selection(arguments))
    if arguments.json:
        for row in views.rows(ids, with_text=True):
            print(json.dumps(row))
    elif ids:
        _print_queue(views.rows(ids))
    else:
        print("The queue is empty." if selection == Selection() else "No mail matches.")
        print("For mail that has left the queue, see `mailqueued history`.", file=sys.stderr)
    return 0


@with_database
def history(views: Views, arguments: argparse.Namespace) -> int:
    def cells(row: Mapping[str, Any]) -> tuple[object, ...]:
        return row["id"], row["time"], row["outcome"], row["attempts"], *_text_cells(row, row["reply"])

    rows = views.rows(ids := views.ids(_selection(arguments), HISTORY, newest=sys.maxsize), HISTORY)
    if arguments.json:
        for row in rows:
            print(json.dumps(row))
    elif ids:
        titles = ("ID", "TIME (UTC)", "OUTCOME", "ATTEMPTS", "FROM", "TO", "SUBJECT", "REPLY")
        print_table(itertools.chain([titles], map(cells, rows)))
    elif views.queue.keep_history:
        print("No finished mail matches.")
    else:
        print("No history is kept: queue.keep_history is 0.")
    return 0


@with_database
def show(views: Views, arguments: argparse.Namespace) -> int:
    row = views.find(arguments.id)
    try:
        content = views.content(arguments.id)
    except (BadMail, Damaged) as error:
        if arguments.raw:
            raise UserError(f"row {arguments.id} cannot be made into mail: {error}") from None
        content = (row.get("message") or "").encode()
    if arguments.raw and content is None:
        raise UserError(f"the content of mail {arguments.id} is gone; queue.keep_sent keeps that of sent mail")
    if arguments.raw and not sys.stdout.isatty():
        sys.stdout.buffer.write(content or b"")
        return 0
    text = None if content is None else content.decode(errors="backslashreplace")
    if arguments.json and not arguments.raw:
        print(json.dumps({**row, "raw": text}))
        return 0
    lines = (text or "[the content is not kept]").replace("\r\n", "\n").expandtabs().removesuffix("\n").split("\n")
    if not arguments.raw:
        print_table((name, "-" if value is None else value) for name, value in row.items() if name != "message")
        shown = lines.index("") + 40 if "" in lines else len(lines)
        if len(lines) > shown:
            lines[shown:] = [f"[{len(lines) - shown} more lines; --raw shows all]"]
        print()
    print("\n".join(map(printable, lines)))
    return 0


@with_database
def change(admin: Admin, arguments: argparse.Namespace) -> int:
    command, selection = arguments.command, _selection(arguments)
    if arguments.all and selection.ids:
        raise UserError(f"give {command} either ids or --all, not both", 2)
    if selection == Selection():
        raise UserError(f"say which mail to {command}: ids, a filter such as --state, or --all", 2)
    state_by_id = {row["id"]: row["state"] for row in admin.rows(selection.ids)}
    ids, done = admin.ids_for(command, selection), CHANGE_COMMANDS[command][1]
    if not arguments.dry_run:
        print(f"{count_of(admin.change(command, ids, admin.states_for(command, selection)))} {done}")
    else:
        if ids:
            _print_queue(admin.rows(ids))
        print(f"{count_of(len(ids))} would be {done}")
    if ids and command in ("retry", "release") and admin.notes().get("paused"):
        _complain("sending is paused, so this mail waits for `mailqueued resume`")
    inapplicable = [id for id in selection.ids if state_by_id.get(id) not in MOVES[command]]
    for id in inapplicable:
        if not (state := state_by_id.get(id)):
            _complain(f"no mail has the id {id} in the queue")
            continue
        hint = "; use release or delete" if command == "retry" and state in MOVES["release"] else ""
        _complain(f"row {id} is {state}, and {command} applies to {', '.join(MOVES[command])} mail{hint}")
    return 1 if inapplicable else 0


@with_database
def resend(admin: Admin, arguments: argparse.Namespace) -> int:
    new, to = admin.resend(arguments.id, arguments.address, f"uid:{os.getuid()}", dry_run=arguments.dry_run)
    print(printable(f"A copy would be queued for {to}" if arguments.dry_run else f"A copy for {to} is queued as {new}"))
    return 0


@with_database
def pause(admin: Admin, arguments: argparse.Namespace) -> int:
    admin.set_paused(is_paused := arguments.command == "pause")
    print("Sending is paused. Mail is still accepted." if is_paused else "Sending has resumed.")
    return 0


@with_database
def backup(views: Views, arguments: argparse.Namespace) -> int:
    file = arguments.backup.resolve()
    if file.is_dir() or re.fullmatch(rf"{re.escape(str(views.path))}(-wal|-shm|-lock)?", str(file)):
        raise UserError(f"{file} is a folder, or part of the queue itself; name another file")
    views.copy_to(file)
    print(printable(f"The queue and its history are copied to {file}"))
    return 0


def restore_backup(arguments: argparse.Namespace) -> int:
    rows, replaced, damage = restore(arguments.backup, arguments.load())
    if damage and replaced:
        print(printable(f"Only the backup was used, as the present database cannot be read: {damage}"))
    doubt = " Unless held, they are uncertain: see `mailqueued list`." if rows else ""
    print(f"{count_of(rows)} restored from the backup.{doubt}")
    if replaced:
        print(printable(f"The file that was replaced is kept as {replaced}"))
    return 0


@with_database
def reload(admin: Admin, arguments: argparse.Namespace) -> int:
    """By a note, which works wherever the other commands do."""
    asked, deadline = os.urandom(8).hex(), time.monotonic() + 60
    if running_daemon(admin.path)[0]:
        with admin.transaction():
            admin.set_notes({"reload": asked})
    while (answer := json.loads(admin.notes().get("reloaded") or "[null]"))[0] != asked:
        if not running_daemon(admin.path)[0]:
            raise UserError(f"no daemon is serving {admin.path}; a change of queue.path needs a restart")
        if time.monotonic() > deadline:
            raise UserError("the daemon has not answered; see its log", os.EX_TEMPFAIL)
        time.sleep(0.02)
    _, refusal, stale = answer
    if refusal:
        raise UserError(f"the daemon keeps its old config: {refusal}", os.EX_CONFIG)
    but = f", but a change of {' and '.join(stale)} needs a restart" if stale else ""
    print(f"The new config is in force{but}.")
    return 0


# Arguments


def as_moment(value: object) -> float:
    """A date or time, in UTC unless it has an offset, or an age."""
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(str(value).strip())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    with contextlib.suppress(ValueError):
        if str(value).strip()[-1:].isalpha():
            return time.time() - as_duration(value)
    date = "a date such as 2030-01-31 or '2030-01-31 09:00' (UTC)"
    raise ValueError(f"{value!r} is neither {date}, nor an age such as 2d")


def _argument[T](parse: Callable[[object], T]) -> Callable[[str], T]:
    def parse_argument(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


def _add_filters(command: argparse.ArgumentParser, states: Sequence[str]) -> None:
    text, moment, whom = _argument(as_text), _argument(as_moment), "an address, an @domain, or part of an address"
    some = _argument(lambda value: [one_of(*states)(each) for each in str(value).rstrip(", ").split(",")])
    known = ", ".join(states)
    command.add_argument("--state", type=some, action="extend", dest="states", metavar="STATE", help=f"any of {known}")
    command.add_argument("--to", type=text, metavar="ADDRESS", dest="recipient", help=whom)
    command.add_argument("--from", type=text, metavar="ADDRESS", dest="sender", help=whom)
    command.add_argument("--subject", type=text, metavar="TEXT", help="part of the subject")
    command.add_argument("--error", type=text, metavar="TEXT", help="part of the error or reply")
    command.add_argument("--message-id", type=text, metavar="ID", help="with or without its angle brackets")
    command.add_argument("--since", type=moment, metavar="WHEN", help="a date (UTC), or an age such as 2d")
    command.add_argument("--before", type=moment, metavar="WHEN", help="the same")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mailqueued", description="An outbound mail queue for small hosts.")
    parser.add_argument("--version", action="version", version=f"mailqueued {__version__}")
    where = f"the settings (default: ${ENV_PREFIX}CONFIG, else {SYSTEM_CONFIG})"
    parser.add_argument("--config", metavar="FILE", help=where)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    row_id, address = _argument(as_id), _argument(as_address)
    flags = {
        "--json": "print JSON, one object a line",
        "--check": "print one line, and exit 0 (well), 1 (needs a look) or 2 (mail is not flowing)",
        "--raw": "print only the message, whole",
        "--all": "every row that it applies to, except uncertain and scheduled ones",
        "--dry-run": "show what would change, and change nothing",
    }

    def add(name: str, summary: str, run: Command | None, *takes: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.add_argument("--config", metavar="FILE", default=argparse.SUPPRESS, help=where)
        command.set_defaults(run=run)
        for flag in takes:
            command.add_argument(flag, action="store_true", help=flags[flag])
        return command

    command = add("serve", "run the daemon in the foreground", serve)
    command.add_argument("--relay", type=_argument(as_host_and_port), metavar="HOST:PORT", help="the first relay")
    add("demo", "run the daemon against a local receiver that prints what arrives", demo)
    command = add("check", "check the config, then each relay's connection, TLS and login", check)
    command.add_argument("--send-to", type=address, metavar="ADDRESS", help="send a test mail through each relay")
    command.add_argument("--from", type=address, metavar="ADDRESS", dest="sender", help="the test mail's sender")
    add("status", "show the daemon, the relays and the queue at a glance", status, "--json", "--check")
    _add_filters(add("list", "list the mail in the queue", list_rows, "--json"), list(State))
    _add_filters(add("history", "list finished mail, newest first", history, "--json"), OUTCOMES)
    add("show", "show one mail", show, "--json", "--raw").add_argument("id", type=row_id, metavar="ID")
    for name, (summary, _) in CHANGE_COMMANDS.items():
        _add_filters(command := add(name, summary, change, "--all", "--dry-run"), list(State))
        command.add_argument("ids", type=row_id, nargs="*", metavar="ID", help="as `list` shows them")
    command = add("resend", "queue a copy of a failed mail, or of a sent one that is kept", resend, "--dry-run")
    command.add_argument("id", type=row_id, metavar="ID")
    command.add_argument("address", type=address, nargs="?", metavar="ADDRESS", help="a corrected recipient")
    add("pause", "stop sending, and go on accepting mail", pause)
    add("resume", "start sending again", pause)
    add("reload", "have the daemon take a changed config", reload)
    command = add("backup", "copy the database, even while it is in use", backup)
    command.add_argument("backup", type=Path, metavar="FILE")
    command = add("restore", "put a backup back, without sending anything twice", restore_backup)
    command.add_argument("backup", type=Path, metavar="FILE")
    command = add("authorize", "sign in to a relay's provider, and store the OAuth refresh token", authorize)
    command.add_argument("name", nargs="?", metavar="RELAY", help="its name, if several have an auth_url")
    command.add_argument("--port", type=_argument(as_port), default=0, help="for the answer")
    command = add("dkim-key", "make a domain's DKIM key if it is missing, and print its DNS record", dkim_key)
    command.add_argument("domain", type=_argument(as_domain), metavar="DOMAIN")
    add("sendmail", "queue the mail on standard input, with sendmail's usual flags", None)  # `_run` sees to it.
    return parser


def _run(program: str, words: list[str]) -> int:
    first = words[0] if words else ""
    at = 2 if first == "--config" else 1 if first.startswith("--config=") else 0  # Where the command stands.
    if program != "sendmail" and words[at : at + 1] == ["sendmail"]:
        program, words = "sendmail", words[:at] + words[at + 1 :]
    if program == "newaliases":  # The daemon reads aliases_file again by itself.
        return 0
    if program == "sendmail":
        options = parse_sendmail_arguments(words)
        if options.mode == "h":
            print(SENDMAIL_HELP)
        if options.mode != "p":
            return 0 if options.mode in ("h", "i") else sendmail(options)
        program, words = "mailq", ["--config", options.config] if options.config else []
    arguments = argument_parser().parse_args(["list", *words] if program == "mailq" else words or ["--help"])
    arguments.file = find_config(arguments.config, os.environ)
    arguments.load = functools.partial(load_settings, arguments.file, os.environ, getattr(arguments, "relay", None))
    return int(arguments.run(arguments))


def main() -> int:
    gc.freeze()  # What exists by now lasts. Looking through it costs the daemon time, and `sendmail` 20 ms at exit.
    for stream in ("stdin", "stdout", "stderr"):  # A caller may have closed them, and our files must not take over.
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    cast(Any, sys.stdout).reconfigure(errors="backslashreplace", line_buffering=True)
    code = 1
    try:
        code = _run(PROGRAM, sys.argv[1:])
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # So that Python's last flush does not complain.
        return code
    except UserError as error:
        _complain(str(error))
        return error.exit_code
    except StoreError as error:
        _complain(f"the database cannot be used just now ({error}); try again")
        return os.EX_TEMPFAIL
    except OSError as error:
        _complain(f"{error.filename}: {describe(error)}" if error.filename else describe(error))
        return os.EX_IOERR
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
