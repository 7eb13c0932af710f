"""The demo needs no config, shows what happened, has a web page, and takes more mail until Ctrl-C."""

import base64
import contextlib
import http.client
import re
import signal
import smtplib

from harness.daemon import PROGRAM, clean_environment
from harness.ports import HOST
from harness.process import TIMEOUT, Process


def web_page(story, path):
    port, password = re.search(rf"http://{HOST}:(\d+)/ .*the password is (\w+)", story).groups()
    login = base64.b64encode(f"anyone:{password}".encode()).decode()
    with contextlib.closing(http.client.HTTPConnection(HOST, int(port), timeout=TIMEOUT)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Basic {login}"})
        return connection.getresponse().read().decode()


def test_the_demo_tells_its_story_and_cleans_up(tmp_path, cleanup):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    demo = Process(tmp_path / "demo.log")
    cleanup.callback(demo.close)
    demo.spawn([*PROGRAM, "demo"], env=clean_environment() | {"TMPDIR": str(temporary)})
    demo.wait_for(lambda: "Ctrl-C" in demo.log())
    story = demo.log()
    assert story.count("receiver: got") == 2
    assert story.count("receiver: refused nobody@") == 1
    assert "client=sql" in story
    assert "mailqueued_sent_total 2" in story
    assert "mailqueued_failed_total 1" in story
    for state in ("sent", "deferred", "failed", "uncertain", "held", "scheduled"):
        assert "@example.org" in web_page(story, f"/search?state={state}"), state

    port = int(re.search(rf"Point an app's SMTP at {HOST}:(\d+)", story)[1])
    with smtplib.SMTP(HOST, port, "client.test") as client:
        client.sendmail("app@example.com", "user@example.org", "Subject: One more\r\n\r\nHello.\r\n")
    demo.wait_for(lambda: 'receiver: got "One more"' in demo.log())

    demo.send_signal(signal.SIGINT)
    assert demo.wait_exit() == 0
    assert "Traceback" not in demo.log()
    assert list(temporary.iterdir()) == []
