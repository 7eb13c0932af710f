"""Move the daemon's time on, so that a test need not wait for minutes or days.

    daemon = make_daemon(relay, program=clock.program)
    clock.advance(HOUR)   # time passes
    clock.jump(-DAY)      # someone sets the wall clock

It shifts Python's `time.time` and `time.monotonic`, in the daemon and its commands. Both go on running. SQLite's
'now' stays true, so submit by SMTP once the clock has moved. Advance only while no reply is awaited, or that wait
times out.
"""

import struct
import time

from harness.daemon import patched

MINUTE, HOUR, DAY = 60, 3600, 86400


class Clock:
    def __init__(self, path):
        self._path = path
        self._passed = self._error = 0
        path.write_bytes(bytes(16))
        self.program = patched(f"""
            import mmap, time
            with open({str(path)!r}, "rb") as file:
                shifts = memoryview(mmap.mmap(file.fileno(), 16, access=mmap.ACCESS_READ)).cast("d")
            wall, monotonic = time.time, time.monotonic
            time.time = lambda: wall() + shifts[0] + shifts[1]
            time.monotonic = lambda: monotonic() + shifts[0]
        """)

    def time(self):
        return time.time() + self._passed + self._error

    def advance(self, seconds):
        self._passed += seconds
        self._publish()

    def jump(self, seconds):
        self._error += seconds
        self._publish()

    def _publish(self):
        with self._path.open("r+b") as file:
            file.write(struct.pack("dd", self._passed, self._error))
