"""What a process uses, read from /proc."""

import os
import re
import time
from pathlib import Path


def cpu_seconds(pid):
    """User and system time, of all threads."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid, peak=False):
    name = "VmHWM" if peak else "VmRSS"
    kibibytes = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return int(kibibytes) * 1024 / 1e6


def bytes_written(pid):
    """By write calls of any kind, so the log counts too."""
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_percent(pid, seconds):
    """Watch for that long, and return the share of one core that was used."""
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (cpu_seconds(pid) - before) / seconds


def wait_until_quiet(pid):
    """As after a bulk insert of deferred rows, whose times the daemon works out once."""
    while cpu_percent(pid, 1) > 10:
        pass
