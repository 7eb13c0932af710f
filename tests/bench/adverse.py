"""Time each repair on adverse input, at two sizes ten times apart.

    python -m tests.bench.adverse [--scale 0.1] [PART OF A NAME ...]

A growth near 10 is linear. The daemon repairs mail of up to PIECE bytes on its event loop, and larger mail on a thread,
which holds up the loop only while it keeps the GIL. Times are CPU time, so a busy machine changes them little.
"""

import argparse
import contextlib
import threading
import time
from types import SimpleNamespace

import mailqueued

from . import report
from .report import number

HEAD_SIZE, BODY_SIZE = 240_000, 20_000_000
MIXED = b"Content-Type: multipart/mixed; boundary=b\r\n\r\n"
UMLAUT = "ö".encode()


def repeat(before, unit, after=b""):
    return lambda size: before + unit * max(size // len(unit), 1) + after


def field(start, unit, end=UMLAUT):
    """The body needs repair too, so that its type is read."""
    return repeat(start, unit, end + b"\r\n\r\n\0" + UMLAUT + b"\r\n")


def nested(filling):
    opening = b"".join(b"Content-Type: multipart/mixed; boundary=%d\r\n\r\n--%d\r\n" % (n, n) for n in range(49))
    return repeat(opening + b"\r\n", filling, b"\0" + UMLAUT)


HEADS = {
    "fields": repeat(b"", b"a:\r\n", b"\r\n\0"),
    "8-bit fields": repeat(b"", b"a:\xe4\r\n"),
    "To fields": repeat(b"", b"To:root\r\n"),
    "From fields": repeat(b"", b"From:a@b.c\r\n"),
    "Content-Type fields": repeat(b"", b"Content-Type:text/x\r\n", b"\r\n\0" + UMLAUT),
    "Resent- fields": repeat(b"", b"Resent-To:a@b.c\r\n"),
    "different Resent- fields": lambda size: b"".join(b"Resent-%x:\r\n" % n for n in range(size // 14)),
    "charsets": repeat(b"", b"Content-Type:charset\r\n", b"a:\xe4\r\n"),
    "folded lines": field(b"Subject:", b"\r\n "),
    "subject of one word": field(b"Subject: ", b"x"),
    "subject of spaces": field(b"Subject: a", b" "),
    "subject of tabs": field(b"Subject: a", b"\t"),
    "subject of mixed words": field(b"Subject: ", b"a \xe4 "),
    "subject of encoded words": field(b"Subject: ", b"=?utf-8?q?a?= \xe4 "),
    "subject of open encoded words": field(b"Subject: ", b"=?a?q?"),
    "references": field(b"References: ", b"<a>"),
    "addresses": field(b"To: ", b"a@b.c,"),
    "local names": field(b"To: ", b"root,"),
    "surnames": field(b"To: ", b"Doe (x),"),
    "international domains": lambda size: b"To: " + "".join(f"a@ö{n}.example," for n in range(size // 20)).encode(),
    "long international domains": lambda size: (
        b"To: " + "".join(f"a@{'・' * 25}ア{n}.{'・' * 25}ア," for n in range(size // 170)).encode()
    ),
    **{f"To of {unit.decode()}": field(b"To: ", unit) for unit in (b",", b":", b'"', b"(", b"<", b"[", b"\\", b"@")},
    **{f"From of {unit.decode()}": field(b"From: ", unit) for unit in (b"a,", b'<"', b"(()", b'"\\', b"a@b ")},
    **{
        f"parameters of {unit.decode()}": field(b"Content-Type: multipart/mixed", unit)
        for unit in (b";", b"; ", b";a=b", b';a="', b";boundary=b", b";charset=x")
    },
    "file name": field(b"Content-Disposition: attachment; filename=", UMLAUT),
    "signed names": field(b"DKIM-Signature: h=", b"a:"),
    "signatures": repeat(b"", b"DKIM-Signature:h=a\r\n", b"\r\n\0"),
    "mbox lines": repeat(b"", b"From a\r\n", b"To: a@b.c\r\n"),
}
BODIES = {
    "well formed": repeat(b"\r\n", b"x" * 76 + b"\r\n"),
    "bare LFs": repeat(b"", b"\n"),
    "bare CRs": repeat(b"", b"\r"),
    "dot lines": repeat(b"\r\n", b"..\r\n"),
    "dots after bare LFs": repeat(b"\r\n", b"..\n"),
    "one line": repeat(b"\r\n", b"x"),
    "one line and no header": repeat(b"", b"x"),
    "one mbox line": repeat(b"From ", b" "),
    "NULs": repeat(b"\r\n", b"\0"),
    "unlabelled UTF-8": repeat(b"\r\n", UMLAUT * 30 + b"\r\n"),
    "quoted-printable": repeat(b"Content-Transfer-Encoding: quoted-printable\r\n\r\n", b"="),
    "base64": repeat(b"Content-Transfer-Encoding: base64\r\n\r\n", b"AAAA"),
    "preamble of 898-byte lines": repeat(MIXED, b"x" * 898 + b"\r\n", b"--b\r\n\r\n\0" + UMLAUT),
    "preamble of one line": repeat(MIXED, b"x", b"\r\n--b\r\n\r\n" + UMLAUT),
    "empty parts": repeat(MIXED, b"--b\r\n", b"\r\n\0" + UMLAUT),
    "false boundaries": repeat(MIXED, b"--bx\r\n", b"--b\r\n\r\n\0" + UMLAUT),
    "padded boundary": repeat(MIXED + b"--b", b" ", b"\r\n\r\n\0" + UMLAUT),
    "parts to repair": repeat(MIXED, b"--b\r\n\r\n\0" + UMLAUT + b"\r\n"),
    "parts with parameters": repeat(MIXED, b"--b\r\nContent-Type: text/x" + b";" * 7000 + b"\r\n\r\n\0\r\n"),
    "parts with 8-bit fields": repeat(MIXED, b"--b\r\n" + b"a:\xe4\r\n" * 1000),
    "parts with addresses": repeat(MIXED, b"--b\r\nTo:" + b"a," * 3000 + b"\r\n"),
    "enclosed mails": repeat(b"", b"Content-Type: message/rfc822\r\n\r\n", b"\0"),
    "nested text": nested(b"x" * 76 + b"\r\n"),
    "nested empty lines": nested(b"\r\n"),
    "nested false boundaries": nested(b"--1x\r\n--2x\r\n--3x\r\n--4x\r\n"),
}
ROUTER = mailqueued.Router(
    mailqueued.Settings(
        queue=mailqueued.QueueSettings(default_from="host@example.com"), aliases={"root": ("ops@example.org",)}
    )
)


def pass_through(raw):
    """All that is done to a mail by `sendmail -t`, and between the socket and a relay with no extensions."""
    reader, piece = mailqueued.DataReader(), mailqueued.PIECE
    raw = b"".join(reader.feed(raw[at : at + piece])[0] for at in range(0, len(raw), piece)) + b"\r\n"
    raw = mailqueued.unstuff_bare_lines(raw)
    with contextlib.suppress(mailqueued.BadMail):
        mailqueued.take_shortcut(["1", "0", "00", "root", "-t", "root"], "test")(raw)
    mail = mailqueued.prepare(raw, "app@example.com", ["root"], trace="by test", host="test", now=0)
    job = SimpleNamespace(head=mail.head, rows={1: mailqueued.Recipient("root", "ops@example.org")}, inbox=None)
    head = mailqueued.ascii_head(ROUTER.rewrite_head(job, "noreply@example.com"))
    if mail.eight_bit:
        for _ in mailqueued.seven_bit_message(head, bytes(mail.body))[1]:
            pass


def timed(raw):
    """The work's seconds, the most of them that passed while this thread could not run, and any refusal."""
    result, done, leave = SimpleNamespace(refusal=""), threading.Event(), threading.Event()

    def work():
        try:
            pass_through(raw)
        except Exception as error:
            result.refusal = str(error) if isinstance(error, mailqueued.BadMail) else f"CRASH: {error!r}"
        done.set()
        leave.wait()  # Its clock ends with it.

    mailqueued.parse_address.cache_clear()
    (thread := threading.Thread(target=work)).start()
    clock, spent, longest, is_done = time.pthread_getcpuclockid(thread.ident), 0, 0, False
    while not is_done:
        is_done = done.wait(0.001)
        before, spent = spent, time.clock_gettime(clock)
        longest = max(longest, spent - before)
    leave.set()
    return spent, longest, result.refusal


def measure(title, cases, size):
    lines = []
    for name, make in cases.items():
        report.progress(name)
        (small, _, _), (large, held, refusal) = timed(make(size // 10)), timed(make(size))
        on_loop = timed(make(HEAD_SIZE))[0] if size > HEAD_SIZE else large
        times = (small * 1000, large * 1000, large / small, held * 1000, on_loop * 1000)
        lines.append([name, *map(number, times), refusal[:60]])
    sizes = [f"{each // 1000:,} KB, ms" for each in (size // 10, size)]
    report.table([title, *sizes, "Growth", "GIL held, ms", "On the loop, ms", "Refused"], lines)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.adverse", description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=[""], help="parts of the names of the inputs; default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes")
    options = parser.parse_args()
    for title, cases, size in (("Header", HEADS, HEAD_SIZE), ("Body", BODIES, BODY_SIZE)):
        if chosen := {name: make for name, make in cases.items() if any(part in name for part in options.names)}:
            measure(title, chosen, int(size * options.scale))


if __name__ == "__main__":
    main()
