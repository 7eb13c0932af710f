"""Benchmarks, outside the test run. They need Linux, and are run from the top of the checkout:

    python -m tests.bench           mail relayed per second, against a tuned Postfix (as root) or another version
    python -m tests.bench.measure   backlog, lists, history, the web page, idle, the other ways in, and the soak

Queues live in the temporary folder. Point TMPDIR at a real disk if that is a tmpfs, where an fsync costs nothing.
"""

import sys
from pathlib import Path

# The harness is a top-level package, as it is under pytest.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
