"""Fixtures for running the installer under a prefix."""

import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from harness.daemon import ROOT
from harness.programs import need, need_root
from installation import Installation
from shipped import run


@pytest.fixture(scope="session")
def wheels(tmp_path_factory):
    """The installer's downloads, fetched once."""
    need_root()
    need("systemd-sysusers", "setpriv")
    if Path(sys.executable).resolve().parts[1] in ("home", "root"):
        pytest.skip("needs a Python outside the home folders")
    folder = tmp_path_factory.mktemp("wheels")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["build-system"]["requires"], f"{ROOT}[dkim]"]
    download = run(sys.executable, "-m", "pip", "download", "--dest", folder, *wanted, check=False)
    if download.returncode:
        pytest.skip(f"needs a package index: {download.stderr}")
    return folder


@pytest.fixture
def host(wheels, cleanup):
    """An Installation with nothing installed yet. It is outside tmp_path, which other users cannot enter."""
    prefix = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mailqueued-"))).resolve()
    prefix.chmod(0o755)
    return Installation(prefix, wheels)
