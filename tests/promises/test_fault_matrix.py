"""Every stage against every fault. Each fault has its own relay, chosen by sender, so one daemon meets them all."""

import pytest
from harness.daemon import patched
from harness.relay import CLOSE, EXTENSIONS, GARBAGE, RESET, STALL

FAULTS = {
    "4xx": "451 4.3.0 Scripted",
    "5xx": "554 5.3.0 Scripted",
    "421": "421 4.3.2 Scripted",
    "garbage": GARBAGE,
    "close": CLOSE,
    "reset": RESET,
    "stall": STALL,
}
STEP_OF_STAGE = {
    "greeting": "GREETING",
    "ehlo": "EHLO",
    "starttls": "TLS",
    "tls": "TLS",
    "auth": "LOGIN",
    "mail": "MAIL",
    "rcpt": "RCPT",
    "data": "DATA",
    "body": "BODY",
    "dot": "DOT",
}
SET_UP = ["greeting", "ehlo", "starttls", "tls", "auth"]
RECIPIENTS = ["first@example.org", "second@example.org"]
MORE_THAN_THE_SOCKETS_HOLD = ("x" * 900 + "\n") * 9000

# A row's state and retry_count.
SENT, WAITING, DEFERRED, FAILED, UNCERTAIN = None, ("queued", 0), ("deferred", 1), ("failed", 3), ("uncertain", 0)


def expected(stage, fault):
    """The outcome for each of RECIPIENTS. At RCPT, only the second draws the fault."""
    if stage in SET_UP:
        return [DEFERRED, DEFERRED]
    outcome = {"4xx": DEFERRED, "5xx": FAILED, "421": WAITING}.get(fault, UNCERTAIN if stage == "dot" else DEFERRED)
    return [SENT if stage == "rcpt" else outcome, outcome]


def outcomes(daemon):
    rows = {(row["from_address"], row["to_address"]): (row["state"], row["retry_count"]) for row in daemon.rows()}
    return {fault: [rows.get((f"{fault}@example.com", to)) for to in RECIPIENTS] for fault in FAULTS}


@pytest.mark.parametrize("pipelining", [True, False], ids=["pipelining", "lockstep"])
@pytest.mark.parametrize("stage", STEP_OF_STAGE)
def test_each_fault_gives_each_recipient_the_right_outcome(make_daemon, make_relay, stage, pipelining):
    extensions = [name for name in EXTENSIONS if pipelining or name != "PIPELINING"]
    relays = {fault: make_relay(extensions=extensions, tls="starttls", users={"app": "secret"}) for fault in FAULTS}
    when = (lambda session: session.recipient == RECIPIENTS[1]) if stage == "rcpt" else None
    scripts = {fault: relay.fault(stage, FAULTS[fault], when=when) for fault, relay in relays.items()}
    daemon = make_daemon(
        [relay.settings(senders=[f"{fault}@example.com"]) for fault, relay in relays.items()],
        program=patched(f"mailqueued.TIMEOUTS[mailqueued.Step.{STEP_OF_STAGE[stage]}] = 2"),
    )
    for fault in FAULTS:
        body = MORE_THAN_THE_SOCKETS_HOLD if stage == "body" else "Hello."
        daemon.send(sender=f"{fault}@example.com", to=RECIPIENTS, body=body)

    def settled():
        rows = daemon.rows()
        return all(row["error"] and row["state"] != "sending" for row in rows) and outcomes(daemon)

    wanted = {fault: expected(stage, fault) for fault in FAULTS}
    assert daemon.wait_for(settled) == wanted
    for fault, relay in relays.items():
        assert relay.recipients == [to for to, outcome in zip(RECIPIENTS, wanted[fault], strict=True) if not outcome]
        if isinstance(FAULTS[fault], str) and stage != "tls":
            assert all(FAULTS[fault] in row["error"] for row in daemon.rows(from_address=f"{fault}@example.com"))
    if stage not in SET_UP:
        assert scripts["4xx"].hits == scripts["5xx"].hits == 1
        assert scripts["close"].hits == scripts["reset"].hits == (1 if stage == "dot" else 2)

    for relay in relays.values():
        relay.drop_connections()
        relay.clear_faults()
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    in_doubt = [fault for fault in FAULTS if UNCERTAIN in wanted[fault]]
    daemon.wait_for(lambda: len(daemon.rows()) == len(in_doubt) * len(RECIPIENTS))
    for fault, relay in relays.items():
        assert sorted(relay.recipients) == ([] if fault in in_doubt else RECIPIENTS), fault


@pytest.mark.parametrize("fault", ["5xx", "garbage", "reset", "stall"])
def test_a_mail_stays_sent_whatever_becomes_of_quit(daemon, relay, fault):
    script = relay.fault("quit", FAULTS[fault])
    daemon.send()
    daemon.wait_for(lambda: relay.mails)
    assert daemon.stop() == 0
    assert script.hits
    assert daemon.rows() == []
    assert len(relay.mails) == 1


def test_a_relay_that_asks_for_data_after_refusing_everyone_gets_a_lone_dot(daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    relay.fault("data", "354 Go ahead", times=1)
    daemon.send(to="refused@example.org")
    assert "550 5.1.1" in daemon.wait_for_row(state="failed")["error"]
    daemon.wait_for_event("sent", id=daemon.send(to="next@example.org"))
    assert relay.recipients == ["next@example.org"]
