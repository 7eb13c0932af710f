"""The web page: its speed with a million rows, what it costs the mail, and what it costs to have it on."""

import base64
import contextlib
import http.client
import itertools
import time

from harness.ports import HOST, free_port, is_listening

from . import report, rows, usage
from .backlog import STAY_DEFERRED
from .clients import SmtpSource
from .flow import Flow, ratios, seconds_taken
from .history import daemon_with_history
from .probe import Probe
from .report import number, spread
from .sinks import SmtpSink
from .subject import daemon_for

SIZE = 1_000_000
PASSWORD = "a password for the benchmark"
PAUSES = {"a page each second": 1, "pages without a pause": 0}


def web_settings():
    return {"listen": f"{HOST}:{free_port()}", "password": PASSWORD}


def fetch(daemon, path, expected=""):
    login = base64.b64encode(f"bench:{PASSWORD}".encode()).decode()
    with contextlib.closing(http.client.HTTPConnection(HOST, daemon.port_of("web"), timeout=120)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Basic {login}"})
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200 or expected not in text:
        raise RuntimeError(f"{path} gave {response.status}, where 200 and {expected!r} were due:\n{text[-500:]}")


def wait_for_page(daemon):
    daemon.wait_for(lambda: is_listening(daemon.port_of("web")))


def with_history(scale):
    size = round(SIZE * scale)
    with daemon_with_history(size, web=web_settings()) as (daemon, sink, _):
        measure_pages(f"The web page, with {size:,} rows of history", daemon, sink, size, scale)


def with_backlog(scale):
    size = round(SIZE * scale)
    with SmtpSink() as sink, daemon_for(sink, queue=STAY_DEFERRED, web=web_settings()) as daemon:
        daemon.stop()
        rows.insert(daemon, size, rows.DEFERRED)
        usage.wait_until_quiet(daemon.start().process.pid)
        measure_pages(f"The web page, with {size:,} deferred rows", daemon, sink, size, scale)


def measure_pages(title, daemon, sink, size, scale):
    """Row n, of the history or the queue, has the id n, goes to user{n}, and has the subject "Notice {n}"."""
    middle = size // 2
    pages = {
        "The front page": ("/", ""),
        "A search for one address": (f"/search?q=user{middle}%40example.org", f"Notice {middle}"),
        "A search that matches every row": ("/search?q=Notice", "@example.org"),
        "A search that matches none": ("/search?q=nowhere", ""),
        "One mail": (f"/mail/{middle}", f"user{middle}@example.org"),
    }
    wait_for_page(daemon)
    lines = [
        [f"{name}, slowest of 3, s", number(max(seconds_taken(fetch, daemon, *page) for _ in range(3))), "under 1"]
        for name, page in pages.items()
    ]
    paths = itertools.cycle(path for path, _ in pages.values())
    flow = Flow(SmtpSource(), daemon.port, sink, 1.5 * scale).warm_up()
    alone, beside = [], {name: [] for name in PAUSES}
    for _ in range(5):
        alone.append(flow.run())
        for name, pause in PAUSES.items():
            with Probe(lambda: fetch(daemon, next(paths)), pause):
                beside[name].append(flow.run())
    lines += [[f"Mail beside {name}, % of its rate", spread(ratios(beside[name], alone, 100)), ""] for name in PAUSES]
    report.table([title, "Measured", "Target"], lines)


def footprint(scale):
    lines = []
    for title, sections in {"Off": {}, "On": {"web": web_settings()}}.items():
        with SmtpSink() as sink, daemon_for(sink, **sections) as daemon:
            starts = [1000 * start_up(daemon) for _ in range(7)]
            time.sleep(3 * scale)
            idle, used = number(usage.resident_mb(daemon.process.pid)), ""
            if sections:
                wait_for_page(daemon)
                fetch(daemon, "/")
                used = number(usage.resident_mb(daemon.process.pid))
        lines.append([title, spread(starts), idle, used])
    report.table(["The web page", "Start-up, ms", "Idle memory, MB (target: under 45 if off)", "After a page"], lines)


def start_up(daemon):
    """Seconds until the `ready` event. It looks more often than the harness would."""
    daemon.stop()
    started = time.monotonic()
    daemon.start(wait=False)
    while not daemon.events("ready", this_run=True):
        if not daemon.running or time.monotonic() > started + 30:
            raise RuntimeError(daemon.log_tail())
        time.sleep(0.002)
    return time.monotonic() - started
