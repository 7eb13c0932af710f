"""The daemon never limps on without one of its parts."""

import contextlib

import pytest
from harness.daemon import patched
from harness.relay import STALL

DIE_ON_REQUEST = """
import asyncio, os

async def doomed(*arguments, _original=mailqueued.{0}):
    async def die():
        while not os.path.exists(os.environ["DIE_WHEN"]):
            await asyncio.sleep(0.02)
        raise RuntimeError("scripted death")

    async with asyncio.TaskGroup() as both:  # So the real task ends too, as it would if the fault were its own.
        both.create_task(_original(*arguments))
        both.create_task(die())

mailqueued.{0} = doomed
"""


# The tasks that the module's docstring lists.
@pytest.mark.parametrize("task", ["Writer.run", "Cycle.run", "Intake.run", "Worker.run"])
def test_a_dead_task_ends_the_process_and_loses_no_mail(make_daemon, relay, tmp_path, task):
    stall = relay.fault("data", STALL)
    daemon = make_daemon(relay, start=False, env={"DIE_WHEN": str(tmp_path / "die")})
    healthy, daemon.program = daemon.program, patched(DIE_ON_REQUEST.format(task))
    daemon.start().send()
    daemon.wait_for(lambda: stall.hits)
    with contextlib.closing(daemon.smtp()):
        (tmp_path / "die").touch()
        assert daemon.wait_exit() > 0
    assert any("scripted death" in event["error"] for event in daemon.events("error"))
    stall.clear()
    daemon.program = healthy
    daemon.start().wait_until_empty()
    assert len(relay.mails) == 1
