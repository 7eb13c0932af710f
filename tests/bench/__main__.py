"""Mail relayed per second, end to end, by mailqueued and by a tuned Postfix in alternating runs."""

import argparse
import os
import statistics
from contextlib import ExitStack

from . import report, sides
from .clients import SendmailCaller
from .flow import Flow, alternate, ratios
from .report import number, progress, spread
from .subject import Program
from .workloads import TARGET_SYNC_MS, WORKLOADS

CEILING_SECONDS = 0.3


def run_workload(workload, sync_ms, options):
    """Return the workload's lines of the two tables, each by column."""
    title = workload.title if sync_ms is None else f"{sync_ms:g} ms sync, {workload.title}"
    progress(title)
    with ExitStack() as stack:
        sink = stack.enter_context(workload.sink())
        costs = {"Workload": title, "Harness ceiling, mails/s": ceiling(workload, sink)}
        starts = [sides.mailqueued(program, workload, sink, sync_ms) for program in [options.program, *options.also]]
        if options.postfix:
            starts.append(sides.postfix(workload, sink, sync_ms))
        running = [stack.enter_context(start) for start in starts]

        flows = [Flow(workload.client, side.entrance, sink, options.seconds).warm_up() for side in running]
        before = [side.usage() for side in running]
        rates = alternate(flows, options.pairs)
        for side, flow, earlier in zip(running, flows, before, strict=True):
            for name, total in side.usage().items():
                costs[f"{side.name}, {name}"] = number((total - earlier[name]) / flow.sent)

    speeds = {"Workload": title}
    speeds |= {f"{side.name}, mails/s": spread(rate) for side, rate in zip(running, rates, strict=True)}
    for side, rate in zip(running[1:], rates[1:], strict=True):
        speeds[f"Times {side.name}"] = spread(ratios(rates[0], rate))
    if options.postfix and sync_ms in (None, TARGET_SYNC_MS):
        met = statistics.median(ratios(rates[0], rates[-1])) >= workload.target
        speeds["Target"] = f"{workload.target}, {'met' if met else 'missed'}"
    progress("\n".join(f"  {column}: {value}" for column, value in list(speeds.items())[1:]))
    return speeds, costs


def ceiling(workload, sink):
    """The client's rate straight to the receiver, where it can talk to it."""
    if sink.login or isinstance(workload.client, SendmailCaller):
        return ""
    return number(Flow(workload.client, sink.port, sink, CEILING_SECONDS).warm_up().run())


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    version = {"type": Program.find, "metavar": "FILE_OR_COMMIT"}
    add("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), metavar="ROW", help="of: %(choices)s")
    add("--pairs", type=int, default=5, help="runs per side (default: %(default)s)")
    add("--seconds", type=float, default=1, help="length of a run (default: %(default)s)")
    add("--sync-ms", nargs="+", type=float, default=[TARGET_SYNC_MS], help="for the slow rows (default: %(default)s)")
    add("--program", **version, default=Program.checkout(), help="what to measure (default: the checkout)")
    add("--also", **version, action="append", default=[], help="another version, as a further side; repeatable")
    add("--no-postfix", dest="postfix", action="store_false", help="leave Postfix out")
    options = parser.parse_args()
    if options.postfix and os.geteuid() != 0:
        parser.error("Postfix needs root; `--no-postfix` does not")
    names = [program.name for program in [options.program, *options.also]]
    if len(set(names)) < len(names):
        parser.error("name each version once")
    return options


def main():
    options = parse_options()
    results = [
        run_workload(workload, sync_ms, options)
        for workload in map(WORKLOADS.get, options.rows)
        for sync_ms in (options.sync_ms if workload.slow_disk else [None])
    ]
    speeds, costs = zip(*results, strict=True)
    report.setting()
    print(f"Median (lowest to highest) of {options.pairs} runs a side. The target is in times Postfix.\n")
    report.table_by_column(speeds)
    print("The ceiling is client straight to receiver. CPU time is the daemon's.\n")
    report.table_by_column(costs)


if __name__ == "__main__":
    main()
