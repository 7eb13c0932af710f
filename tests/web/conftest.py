import urllib.parse

import pytest
from harness.ports import HOST
from harness.relay import CLOSE
from visitor import PASSWORD, visit


@pytest.fixture
def daemon(make_daemon, relay):
    """With the page on. Its relay refuses failed@, defers deferred@, and hangs up once on mail for uncertain@."""
    relay.fault("rcpt", "550 5.1.1 No such user", when=lambda session: session.recipient.startswith("failed"))
    relay.fault("rcpt", "450 4.2.0 Greylisted", when=lambda session: session.recipient.startswith("deferred"))
    relay.fault("dot", CLOSE, when=lambda session: session.recipient.startswith("uncertain"), times=1)
    config = {"web": {"listen": f"{HOST}:0", "password": PASSWORD}, "queue": {"keep_sent": "1h"}}
    return make_daemon(relay.settings(name="main"), config)


@pytest.fixture
def ids(daemon):
    """The id of a mail in each state that lasts. It is for STATE@example.org, with the subject "About STATE"."""
    found = {}
    for state in ("sent", "failed", "deferred", "uncertain"):
        found[state] = daemon.send(to=f"{state}@example.org", subject=f"About {state}")
        daemon.wait_for_event(state, id=found[state])
    tomorrow = daemon.sql("select datetime('now', '+1 day') as time")[0]["time"]
    for state, columns in {"held": {"state": "held"}, "scheduled": {"send_after": tomorrow}}.items():
        found[state] = daemon.insert(to_address=f"{state}@example.org", subject=f"About {state}", **columns)
    return found


@pytest.fixture
def get(daemon):
    """get("/search", q="words") is that page, for someone who has logged in."""

    def get(path="/", **query):
        return visit(daemon.port_of("web"), f"{path}?{urllib.parse.urlencode(query)}".removesuffix("?"))

    return get
