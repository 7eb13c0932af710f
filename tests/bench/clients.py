"""The sources of load. Each has `submit(entrance, count)`, which returns once all the mails are accepted."""

import socket
import ssl
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from harness.daemon import RECIPIENT, SENDER
from harness.ports import HOST

from . import mail


@dataclass(frozen=True)
class SmtpSource:
    """Postfix's smtp-source, which gives each mail a Date and a Message-Id of its own."""

    sessions: int = 20
    reuse: bool = True
    recipients: int = 1

    def submit(self, port, count):
        command = ["smtp-source", "-s", str(self.sessions), "-l", "4096", "-m", str(count)]
        command += ["-M", "client.example.com", "-f", SENDER, "-t", RECIPIENT]
        if self.reuse:
            command += ["-d"]
        if self.recipients > 1:
            command += ["-r", str(self.recipients)]
        subprocess.run([*command, f"{HOST}:{port}"], check=True)


@dataclass(frozen=True)
class LightClient:
    """A thread per session, which pipelines its commands and writes each body in one call."""

    size: int = 4096
    sessions: int = 20
    reuse: bool = True
    compose: Callable = mail.well_formed
    tls: ssl.SSLContext | None = None
    recipients = 1

    def submit(self, port, count):
        shares = [len(range(session, count, self.sessions)) for session in range(min(self.sessions, count))]
        with ThreadPoolExecutor(self.sessions) as pool:
            list(pool.map(lambda share: self.run_session(port, share), shares))

    def run_session(self, port, count):
        connections, mails_each = (1, count) if self.reuse else (count, 1)
        for _ in range(connections):
            with Connection(port, self.tls) as connection:
                for _ in range(mails_each):
                    connection.send(*self.compose(self.size))


@dataclass(frozen=True)
class Command:
    """A sendmail, and the environment in which it finds its queue."""

    path: Path
    environment: dict


class SendmailCaller:
    """Calls sendmail as PHP does, one call after another. Its entrance is a Command, where the others take a port."""

    sessions = recipients = 1

    def submit(self, command, count):
        for _ in range(count):
            text = b"".join(mail.well_formed(4096)).replace(b"\r\n", b"\n")
            subprocess.run([command.path, "-t", "-i", "-f", SENDER], input=text, env=command.environment, check=True)


class Connection:
    def __init__(self, port, tls=None):
        self.socket = socket.create_connection((HOST, port), timeout=120)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.replies = self.socket.makefile("rb")
        self.expect(b"220")
        self.ask(b"EHLO client.example.com\r\n", b"250")
        if tls:
            self.ask(b"STARTTLS\r\n", b"220")
            self.replies.close()
            self.socket = tls.wrap_socket(self.socket, server_hostname=HOST)
            self.replies = self.socket.makefile("rb")
            self.ask(b"EHLO client.example.com\r\n", b"250")

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        with self.socket, self.replies:
            if error is None:
                self.ask(b"QUIT\r\n", b"221")

    def send(self, head, body, to=RECIPIENT):
        self.ask(f"MAIL FROM:<{SENDER}>\r\nRCPT TO:<{to}>\r\nDATA\r\n".encode(), b"250", b"250", b"354")
        if len(body) < 65536:
            self.ask(head + body + b".\r\n", b"250")
        else:
            self.socket.sendall(head)
            self.socket.sendall(body)
            self.ask(b".\r\n", b"250")

    def ask(self, data, *codes):
        self.socket.sendall(data)
        for code in codes:
            self.expect(code)

    def expect(self, code):
        while (line := self.replies.readline())[3:4] == b"-":
            pass
        if not line.startswith(code):
            raise RuntimeError(f"expected {code.decode()}, got {line!r}")
