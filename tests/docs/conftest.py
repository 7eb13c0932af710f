import pytest
from harness.daemon import patched
from manual import Reader


@pytest.fixture
def reader(make_daemon, relay):
    """With a daemon that has not been started. The imported program starts sooner than the script."""
    return Reader(make_daemon(relay, start=False, fixed_ports=True, program=patched("")))
