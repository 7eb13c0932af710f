"""Measure mailqueued alone: with a backlog, lists, history and the web page, idle, by the other ways in, and more."""

import argparse

from . import backlog, history, idle, large, lists, pages, report, soak, ways_in

# Each takes the scale, and prints a table.
MEASUREMENTS = {
    "backlog": backlog.at_rest,
    "retry": backlog.retry,
    "drain": backlog.drain,
    "purge": backlog.purge,
    "lone": lists.lone,
    "unknown": lists.unknown,
    "history": history.history,
    "history-idle": history.idle_writes,
    "web": pages.with_history,
    "web-backlog": pages.with_backlog,
    "footprint": pages.footprint,
    "idle": idle.idle,
    "dkim": large.dkim,
    "stall": large.stall,
    "sql": ways_in.sql,
    "sendmail": ways_in.sendmail,
    "tls": ways_in.tls,
    "repair": ways_in.repair,
    "soak": soak.soak,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.measure", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=MEASUREMENTS, default=list(MEASUREMENTS), help="default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies sizes and durations; 0.05 is a quick trial")
    options = parser.parse_args()
    report.setting()
    for name in options.rows:
        report.progress(f"Measuring {name}")
        MEASUREMENTS[name](options.scale)


if __name__ == "__main__":
    main()
