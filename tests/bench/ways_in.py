"""The cost of SQL, sendmail, TLS and repair, beside plain SMTP."""

import math
import tempfile

from harness.tls import Certificate

from . import mail, report, rows
from .clients import LightClient, SendmailCaller, SmtpSource
from .flow import Flow, seconds_taken
from .report import number, spread
from .sinks import LightSink, SmtpSink
from .subject import daemon_for


def sql(scale):
    count = round(100_000 * scale)
    with SmtpSink() as sink, daemon_for(sink) as daemon:
        by_smtp = rate(SmtpSource(), daemon, sink, scale)
        inserting = seconds_taken(rows.insert, daemon, count, rows.DUE, 4096)
        draining = seconds_taken(sink.receive, count)
        sink.verify()
    compare(
        "SQL, 4 KB (target: 100% or more)",
        {
            "By SMTP, 20 clients": by_smtp,
            f"{count:,} rows, from their commit": count / draining,
            f"{count:,} rows, the INSERT included": count / (inserting + draining),
        },
    )


def sendmail(scale):
    with SmtpSink() as sink, daemon_for(sink) as daemon:
        command = daemon.linked_sendmail()
        times = [1000 * seconds_taken(SendmailCaller().submit, command, 1) for _ in range(math.ceil(30 * scale))]
        daemon.stop()
        alone = [1000 * seconds_taken(SendmailCaller().submit, command, 1) for _ in times]
        daemon.start()
        sink.receive(len(times) + len(alone))
        sink.verify()
    report.table(
        ["sendmail, as the installer links it", "One call, ms"],
        [["With the daemon running", spread(times)], ["With the daemon down", spread(alone)]],
    )


def tls(scale):
    with tempfile.TemporaryDirectory() as folder:
        certificate = Certificate(folder)
        ways = {
            "No TLS": (None, None),
            "STARTTLS in": (certificate, None),
            "STARTTLS out": (None, certificate),
            "STARTTLS in and out": (certificate, certificate),
        }
        loads = {"4 KB": {}, "4 KB, a new connection per mail": {"reuse": False}, "1 MB": {"size": 1_000_000}}
        for title, load in loads.items():
            compare(f"TLS, {title}", {way: tls_rate(load, *ends, scale) for way, ends in ways.items()})


def tls_rate(load, inbound, outbound, scale):
    client = LightClient(**load, tls=inbound and inbound.client_context)
    ingress = {"tls_cert": inbound.cert_file, "tls_key": inbound.key_file} if inbound else {}
    with LightSink(certificate=outbound) as sink, daemon_for(sink, ingress=ingress) as daemon:
        return rate(client, daemon, sink, scale)


def repair(scale):
    kinds = {"Well formed": mail.well_formed} | mail.FAULTY
    with LightSink() as sink, daemon_for(sink) as daemon:
        for title, size in {"4 KB": 4096, "1 MB": 1_000_000}.items():
            clients = {kind: LightClient(size, compose=compose) for kind, compose in kinds.items()}
            compare(f"Repair, {title}", {kind: rate(client, daemon, sink, scale) for kind, client in clients.items()})


def rate(client, daemon, sink, scale):
    return Flow(client, daemon.port, sink, scale).warm_up().median()


def compare(title, rates):
    first = next(iter(rates.values()))
    report.table(
        [title, "Mails/s", "Of the first"], [[way, number(rate), f"{rate / first:.0%}"] for way, rate in rates.items()]
    )
