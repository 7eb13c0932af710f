"""An SMTP client that sends exactly what it is told to."""

import base64
import socket

from harness.daemon import RECIPIENT, SENDER
from harness.ports import HOST

PATIENCE = 120


def b64(text):
    return base64.b64encode(text.encode()).decode()


def plain(name, password):
    return "AUTH PLAIN " + b64(f"\0{name}\0{password}")


class Dialogue:
    """Connects to a port, from the loopback address `source`, or to a Unix socket's path, and reads the `greeting`.

    `tls` is a context for implicit TLS.
    """

    def __init__(self, where, *, source=HOST, tls=None):
        if isinstance(where, int):
            connection = socket.create_connection((HOST, where), PATIENCE, (source, 0))
        else:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(PATIENCE)
            connection.connect(str(where))
        self._use(connection, tls)
        self.greeting = self.reply()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._replies.close()
        self.socket.close()

    def _use(self, connection, tls):
        self.socket = tls.wrap_socket(connection, server_hostname="localhost") if tls else connection
        self._replies = self.socket.makefile("rb")

    def write(self, data):
        self.socket.sendall(data)

    def reply(self):
        """The next reply, with LF between its lines. Empty once the server has hung up."""
        lines = []
        try:
            while not lines or lines[-1][3:4] == "-":
                lines.append(self._replies.readline().decode().removesuffix("\r\n"))
        except ConnectionResetError:
            return ""
        return "\n".join(lines)

    def say(self, line):
        self.write((line.encode() if isinstance(line, str) else line) + b"\r\n")
        return self.reply()

    def codes(self, *lines):
        return [self.say(line)[:3] for line in lines]

    def hello(self):
        """Say EHLO, and return the extensions on offer."""
        return [line[4:] for line in self.say("EHLO client.test").splitlines()[1:]]

    def start_tls(self, context, command=b"STARTTLS"):
        assert self.say(command).startswith("220 ")
        self._replies.close()
        self._use(self.socket, context)

    def transact(self, mail=f"MAIL FROM:<{SENDER}>", rcpt=f"RCPT TO:<{RECIPIENT}>"):
        """Send a small mail, and return the reply to its dot, or the first refusal."""
        for line in (mail, rcpt, "DATA", "Subject: Hello\r\n\r\nHello.\r\n."):
            reply = self.say(line)
            if reply[:1] not in ("2", "3"):
                break
        return reply


class Upload(Dialogue):
    """A dialogue that has got as far as the 354."""

    def __init__(self, daemon, sender=SENDER, to=RECIPIENT):
        super().__init__(daemon.port)
        utf8 = "" if (sender + to).isascii() else " SMTPUTF8"
        codes = self.codes("EHLO client.test", f"MAIL FROM:<{sender}>{utf8}", f"RCPT TO:<{to}>", "DATA")
        assert codes == ["250", "250", "250", "354"]

    def finish(self, data=b"\r\n.\r\n"):
        self.write(data)
        return self.reply()
