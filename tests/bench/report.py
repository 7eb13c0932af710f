"""Markdown on standard output, and progress on standard error."""

import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import apsw


def progress(text):
    print(text, file=sys.stderr, flush=True)


def table(columns, rows):
    for row in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def table_by_column(lines):
    """Each line is {column: text}, and may lack some columns."""
    columns = list(dict.fromkeys(column for line in lines for column in line))
    table(columns, [[line.get(column, "") for column in columns] for line in lines])


def number(value):
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(values):
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def setting():
    """Print the hardware and the versions."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    filesystem = output("df", "--output=fstype", tempfile.gettempdir()).split()[-1]
    print(
        f"Hardware: {len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, queues on {filesystem}, Linux {platform.release()}."
    )
    versions = [f"Python {platform.python_version()}", f"SQLite {apsw.sqlite_lib_version()}"]
    versions += [f"{package} {version(package)}" for package in ("uvloop", "aiosmtpd", "peewee")]
    if shutil.which("postconf"):
        versions.append(f"Postfix {output('postconf', '-dh', 'mail_version')}")
    print(f"Versions: {', '.join(versions)}.\n", flush=True)


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
