"""A light SMTP receiver that throws mail away, run as a process of its own.

After each mail it prints a record of counters, as `smtp-sink -c` does, with more counters and the time added.
Recipients whose names begin with `urgent` are counted apart, and those that begin with `unknown` can be refused.
"""

import argparse
import asyncio
import base64
import os
import socket
import ssl
import time

import uvloop

END = b"\r\n.\r\n"
HEAD = 4096  # bytes in which to look for a signature


class Tally:
    def __init__(self):
        self.mails = self.recipients = self.urgent = self.signed = 0

    def add(self, recipients, urgent, signed):
        self.mails += 1
        self.recipients += recipients
        self.urgent += urgent
        self.signed += signed
        counters = f"mesg={self.mails} rcpt={self.recipients} urgent={self.urgent} signed={self.signed}"
        os.write(1, f"{counters} at={time.monotonic():.6f}\r".encode())


class Session(asyncio.Protocol):
    """Answers everything that arrives together in one write, a round trip later."""

    def __init__(self, tally, tls, options):
        self.tally, self.tls = tally, tls
        self.round_trip, self.refusal = options.round_trip, options.refusal
        self.login_due = options.login
        self.loop = asyncio.get_running_loop()
        self.unread = b""
        self.in_body = False
        self.signed = None  # until the head has been read
        self.recipients = self.urgent = 0
        self.handshake = None

    def connection_made(self, transport):
        self.transport = transport
        # The TCP handshake costs a round trip too.
        self.after(2 * self.round_trip, self.write, b"220 receiver.example.net ESMTP\r\n")

    def data_received(self, data):
        self.unread += data
        if self.round_trip:
            # Postfix's tlsproxy waits for an ACK in mid-mail. Delaying it would cost Postfix 40 ms a mail.
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        if self.handshake is None:
            self.answer()

    def answer(self):
        replies = []
        while reply := self.read_body() if self.in_body else self.read_command():
            replies.append(reply)
        if replies:
            self.after(self.round_trip, self.write, b"".join(replies))

    def read_body(self):
        end = self.unread.find(END)
        if self.signed is None:
            if end < 0 and len(self.unread) < HEAD:
                return None
            self.signed = b"DKIM-Signature:" in self.unread[:HEAD]
        if end < 0:
            self.unread = self.unread[1 - len(END) :]
            return None
        self.unread = self.unread[end + len(END) :]
        self.in_body = False
        self.tally.add(self.recipients, self.urgent, self.signed)
        return b"250 2.0.0 Ok\r\n"

    def read_command(self):
        line, found, rest = self.unread.partition(b"\r\n")
        if not found:
            return None
        self.unread = rest
        match line[:4].upper():
            case b"EHLO":
                offer = b"250-STARTTLS\r\n" if self.tls else b"250-AUTH PLAIN\r\n" if self.login_due else b""
                return b"250-receiver.example.net\r\n250-PIPELINING\r\n" + offer + b"250 8BITMIME\r\n"
            case b"AUTH":
                return self.log_in(line)
            case b"MAIL" | b"RCPT" | b"DATA" if self.login_due:
                return b"530 5.7.0 Authentication required\r\n"
            case b"MAIL":
                self.recipients = self.urgent = 0
            case b"RCPT" if self.refusal and b"<unknown" in line:
                return f"{self.refusal}\r\n".encode()
            case b"RCPT":
                self.recipients += 1
                self.urgent += b"<urgent" in line
            case b"DATA" if not self.recipients:
                return b"554 5.5.1 No valid recipients\r\n"
            case b"DATA":
                self.in_body, self.signed = True, None
                return b"354 Go ahead\r\n"
            case b"STAR":
                self.transport.pause_reading()
                self.handshake = self.loop.create_task(self.start_tls())
                return None
            case b"QUIT":
                return b"221 2.0.0 Bye\r\n"
        return b"250 2.0.0 Ok\r\n"

    def log_in(self, line):
        """AUTH PLAIN with its initial response, and only after any STARTTLS."""
        if self.tls or base64.b64decode(line.split()[-1]).decode().split("\0")[1:] != self.login_due:
            return b"535 5.7.8 Authentication failed\r\n"
        self.login_due = None
        return b"235 2.7.0 Ok\r\n"

    async def start_tls(self):
        # One round trip for the command, and one for a TLS 1.3 handshake.
        await asyncio.sleep(2 * self.round_trip)
        self.write(b"220 2.0.0 Ready\r\n")
        self.transport = await self.loop.start_tls(self.transport, self, self.tls, server_side=True)
        self.tls = self.handshake = None
        self.answer()

    def write(self, replies):
        if not self.transport.is_closing():
            self.transport.write(replies)
            if replies.endswith(b"Bye\r\n"):
                self.transport.close()

    def after(self, delay, action, argument):
        if delay:
            self.loop.call_later(delay, action, argument)
        else:
            action(argument)


async def serve(options):
    tls = None
    if options.tls:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*options.tls)
    tally = Tally()
    server = await asyncio.get_running_loop().create_server(
        lambda: Session(tally, tls, options), "127.0.0.1", options.port, backlog=256
    )
    await server.serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--round-trip", type=float, default=0, metavar="SECONDS")
    parser.add_argument("--tls", nargs=2, metavar=("CERT", "KEY"), help="offer STARTTLS")
    parser.add_argument("--login", nargs=2, metavar=("NAME", "PASSWORD"), help="demand AUTH PLAIN")
    parser.add_argument("--refusal", metavar="REPLY", help="the reply to an unknown recipient")
    uvloop.run(serve(parser.parse_args()))
