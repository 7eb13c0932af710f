"""A backlog on busy connections, where one mail's envelope follows another's dot, under faults and resets at random."""

import random

import pytest
from harness.relay import CLOSE, GARBAGE, RESET
from traffic import Traffic, audit, audit_history

FAULTS = ["451 4.3.0 Later", "554 5.3.0 Never", "421 4.3.2 Slow down", CLOSE, RESET, GARBAGE]


@pytest.mark.parametrize("seed", [1, 2])
def test_everyone_gets_one_copy_of_their_own_mail_or_is_uncertain(make_daemon, relay, seed):
    chance = random.Random(seed)
    unanswered = []

    def misbehave(session):
        fault = chance.choice(FAULTS) if chance.random() < 0.03 else None
        if session.data is not None and not unanswered and len(relay.mails) > 100:
            fault = CLOSE  # Chance alone leaves one run in a hundred with no uncertain mail.
        if session.data is not None and fault in (CLOSE, RESET, GARBAGE):
            unanswered.extend(session.recipients)
        return fault

    for stage in ("mail", "rcpt", "data", "dot"):
        relay.fault(stage, misbehave)
    daemon = make_daemon(relay.settings(connections=2))
    daemon.run("pause")
    with Traffic(daemon.port) as traffic:
        daemon.wait_for(lambda: len(traffic.acknowledged) > 600)
    daemon.run("resume")

    def reset_and_look():
        daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
        return set(daemon.states().values()) <= {"uncertain"}

    daemon.wait_for(reset_and_look, timeout=120)
    audit(daemon, relay, traffic.acknowledged)
    audit_history(daemon, relay)
    assert unanswered
    assert sorted(daemon.states()) == sorted(unanswered)
    for mail in relay.mails:
        assert all(recipient.startswith(f"mail{mail.message['Subject']}.") for recipient in mail.recipients)
