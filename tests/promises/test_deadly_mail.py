"""A mail that kills the process stops only itself. The daemon is patched to die of SIGKILL at a marked mail."""

import pytest
from harness.daemon import patched
from harness.relay import STALL
from traffic import COUNTING, assert_no_busy_loop, audit

DIE_IN = """
import os, signal

def deadly(*arguments, _original=mailqueued.{0}, **options):
    if "DEADLY" in repr(arguments):
        os.kill(os.getpid(), signal.SIGKILL)
    return _original(*arguments, **options)

mailqueued.{0} = deadly
"""
ON_THE_WAY_OUT = "Router.rewrite_head"
MOST_RESTARTS = 8


def supervise(daemon, is_done):
    """Start the daemon again whenever it dies, as an init system would."""
    for _ in range(MOST_RESTARTS):
        daemon.start(wait=False).wait_for(lambda: not daemon.running or is_done())
        if daemon.running:
            return
    pytest.fail(f"still crashing after {MOST_RESTARTS} starts")


@pytest.mark.parametrize(("way", "function"), [("smtp", ON_THE_WAY_OUT), ("sql", ON_THE_WAY_OUT), ("sql", "compose")])
def test_the_deadly_mail_is_held_and_stops_no_other(daemon, relay, way, function):
    subjects = {f"user{n}@example.org": "DEADLY" if n == 3 else "Hello" for n in range(20)}
    daemon.run("pause")
    for recipient, subject in subjects.items() if way == "smtp" else ():
        daemon.send(to=recipient, subject=subject)
    daemon.stop()
    for recipient, subject in subjects.items() if way == "sql" else ():
        daemon.insert(to_address=recipient, subject=subject)
    daemon.run("resume")

    healthy, daemon.program = daemon.program, patched(DIE_IN.format(function))
    supervise(daemon, lambda: daemon.events("held") and set(daemon.states().values()) <= {"held", "uncertain"})
    (held,) = daemon.rows(state="held")
    assert held["subject"] == "DEADLY"
    assert "crash" in held["error"]
    audit(daemon, relay, subjects)
    # As in any crash, mail behind a fence is left in doubt. That ends once the suspects go one at a time.
    assert not daemon.events("uncertain", this_run=True)

    daemon.program = healthy
    daemon.restart().run("release", held["id"])
    daemon.wait_for_event("sent", id=held["id"])


def test_a_mail_that_was_merely_present_at_crashes_is_not_held(make_daemon, relay):
    stall = relay.fault("data", STALL)
    daemon = make_daemon(relay)
    for _ in range(3):
        daemon.send()
    for hits in (3, 6, 7):
        daemon.wait_for(lambda hits=hits: stall.hits >= hits)
        daemon.kill()
        relay.drop_connections()
        daemon.start()
    stall.clear()
    daemon.wait_until_empty()
    assert len(relay.mails) == 3


def make_a_suspect(daemon, relay, stall):
    """Kill the daemon twice while the stalled mail is in flight, and let it stall a third time."""
    for hits in (1, 2):
        daemon.wait_for(lambda hits=hits: stall.hits == hits)
        daemon.kill()
        relay.drop_connections()
        daemon.start()
    daemon.wait_for(lambda: stall.hits == 3)


def test_after_two_kills_one_mail_on_a_silent_connection_stops_no_other(make_daemon, relay, make_relay):
    other = make_relay()
    stall = relay.fault("data", STALL, when=lambda session: session.recipient == "silent@example.org")
    daemon = make_daemon([other.settings(senders=["other@example.com"]), relay])
    daemon.send(to="silent@example.org")
    make_a_suspect(daemon, relay, stall)

    daemon.send(sender="other@example.com", to="other-relay@example.org")
    daemon.send(to="same-relay@example.org")
    daemon.insert(to_address="sql@example.org")
    daemon.wait_for(lambda: daemon.states() == {"silent@example.org": "sending"})
    assert other.recipients == ["other-relay@example.org"]
    assert sorted(relay.recipients) == ["same-relay@example.org", "sql@example.org"]
    stall.clear()
    daemon.wait_until_empty()
    assert relay.recipients.count("silent@example.org") == 1


def test_mail_that_waits_while_a_suspect_goes_alone_causes_no_busy_loop(make_daemon, relay, make_relay):
    other = make_relay()
    stall = relay.fault("data", STALL)
    daemon = make_daemon([other.settings(senders=["other@example.com"]), relay], program=COUNTING)
    daemon.send()
    make_a_suspect(daemon, relay, stall)
    row_id = daemon.send(sender="other@example.com")
    assert_no_busy_loop(daemon)
    daemon.wait_for_event("sent", id=row_id)
