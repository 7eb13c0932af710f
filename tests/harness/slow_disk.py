"""A slow disk: a preloaded library that adds a delay to each fsync and fdatasync. Needs gcc.

    with SlowDisk(5) as disk:
        daemon = make_daemon(relay, env=disk.environment)
        daemon.send()
        assert disk.syncs()

Postfix takes it as Postfix(relay_port, env=disk.environment). The loader ignores it in a setgid program, so Postfix's
postdrop, and with it Postfix's sendmail, is not slowed. The benchmark uses this module, so it must not import pytest.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")


class SlowDisk:
    """`environment` slows a process and its children. The library lasts until close()."""

    def __init__(self, milliseconds):
        self.milliseconds = milliseconds
        # Not under tmp_path, which a program that runs as another user cannot reach.
        self.folder = Path(tempfile.mkdtemp(prefix="slow-disk-"))
        self._counter = self.folder / "counter"
        library = self.folder / "slow_disk.so"
        self.environment = {"LD_PRELOAD": str(library)}
        try:
            self._build(library)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        shutil.rmtree(self.folder, ignore_errors=True)

    def syncs(self):
        """How many calls have been delayed so far, in all processes."""
        return int.from_bytes(self._counter.read_bytes(), sys.byteorder)

    def _build(self, library):
        self._counter.write_bytes(bytes(8))
        defines = [f"-DDELAY_NS={round(self.milliseconds * 1e6)}LL", f"-DCOUNTER_PATH={json.dumps(str(self._counter))}"]
        subprocess.run(["gcc", "-shared", "-fPIC", "-O2", "-Wall", *defines, "-o", library, SOURCE, "-ldl"], check=True)
        for path, mode in ((self.folder, 0o755), (library, 0o755), (self._counter, 0o666)):
            path.chmod(mode)
