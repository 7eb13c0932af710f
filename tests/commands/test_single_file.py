"""mailqueued.py works alone, by its inline script metadata."""

import re
import shutil
import sys
import tomllib

from harness.daemon import ROOT
from harness.programs import need

SOURCE = ROOT / "mailqueued.py"


def test_the_script_metadata_agrees_with_pyproject():
    block = re.search(r"^# /// script\n(.*?)^# ///$", SOURCE.read_text(), re.MULTILINE | re.DOTALL)[1]
    script = tomllib.loads(re.sub(r"^# ?", "", block, flags=re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    dependencies = sorted(project["dependencies"] + project["optional-dependencies"]["dkim"])
    assert script == {"requires-python": project["requires-python"], "dependencies": dependencies}


def test_a_copy_of_the_file_delivers_mail_under_uv_run(make_daemon, relay, tmp_path):
    need("uv")
    copy = shutil.copy(SOURCE, tmp_path)
    # The base interpreter, so that no package of the tests' environment can stand in for a missing dependency.
    program = ["uv", "run", "--no-python-downloads", "--python", sys._base_executable, copy]
    daemon = make_daemon(relay, program=program, start=False)
    assert daemon.run("--version", cwd=tmp_path, timeout=150).stdout.startswith("mailqueued ")
    daemon.start(cwd=tmp_path)
    daemon.wait_for_event("sent", id=daemon.send())
    assert len(relay.mails) == 1
