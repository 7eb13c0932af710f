"""SIGKILL, at chosen moments and at random ones.

The long audit:  AUDIT_KILLS=200 pytest -s tests/promises/test_crashes.py -k random
On one disk only:  -k own_disk, or -k slow_disk
"""

import itertools
import os
import random
import time

import pytest
from harness.programs import need
from harness.relay import STALL
from harness.slow_disk import SlowDisk
from traffic import Traffic, audit, audit_history, wait_until_settled

KILLS = int(os.environ.get("AUDIT_KILLS", "10"))
SEED = int(os.environ.get("AUDIT_SEED", "1"))
CONNECTIONS = 4


def uncertain_messages(daemon):
    return {row["subject"] for row in daemon.rows(state="uncertain")}


@pytest.mark.timeout(120 + 10 * KILLS)
@pytest.mark.parametrize("sync_ms", [0, 5], ids=["own_disk", "slow_disk"])
def test_random_kills_under_load_lose_nothing_and_repeat_nothing(make_daemon, relay, cleanup, sync_ms):
    chance, disk = random.Random(SEED), None
    if sync_ms:
        need("gcc")
        disk = cleanup.enter_context(SlowDisk(sync_ms))
    daemon = make_daemon(relay.settings(connections=CONNECTIONS), fixed_ports=True, env=disk and disk.environment)
    in_doubt = [0]
    with Traffic(daemon.port) as traffic:
        for _ in range(KILLS):
            delivered = len(relay.mails)
            daemon.wait_for(lambda delivered=delivered: len(relay.mails) > delivered)
            time.sleep(chance.uniform(0, 0.4))
            daemon.kill()
            in_doubt.append(len(uncertain_messages(daemon.start())))
    wait_until_settled(daemon, timeout=120)

    audit(daemon, relay, traffic.acknowledged)
    audit_history(daemon, relay)
    assert not disk or disk.syncs() > KILLS
    worst = max(after - before for before, after in itertools.pairwise(in_doubt))
    assert worst <= CONNECTIONS
    rows = daemon.rows()
    assert {(row["state"], row["retry_count"]) for row in rows} <= {("uncertain", 0)}
    assert daemon.metric("uncertain_total") == len(rows)
    arrived = len(daemon.states().keys() & set(relay.recipients))
    print(
        f"{KILLS} kills: {len(traffic.acknowledged)} recipients acknowledged, {len(relay.recipients)} delivered, "
        f"{len(rows)} uncertain ({arrived} of them delivered) in {in_doubt[-1]} messages, at most {worst} a kill"
    )


@pytest.mark.parametrize("stage", ["mail", "rcpt", "data", "body"])
def test_mail_killed_before_the_fence_goes_out_after_the_restart(daemon, relay, stage):
    stall = relay.fault(stage, STALL, times=1)
    daemon.send(body=("x" * 900 + "\n") * (20_000 if stage == "body" else 1))
    daemon.wait_for(lambda: stall.hits)
    daemon.kill()
    relay.drop_connections()
    second = relay.fault("dot", STALL)
    daemon.start().wait_for(lambda: second.hits)
    assert [(row["retry_count"], row["error"]) for row in daemon.rows()] == [(0, None)]
    second.clear()
    daemon.wait_until_empty()
    assert len(relay.mails) == 1


def test_only_the_recipients_behind_the_fence_become_uncertain(daemon, relay):
    relay.fault("rcpt", "450 4.2.0 Later", when=lambda session: session.recipient == "later@example.org", times=1)
    stall = relay.fault("dot", STALL, take=True, times=1)
    row_id = daemon.send(to=["fenced@example.org", "later@example.org"])
    daemon.wait_for(lambda: stall.hits)
    daemon.kill()
    daemon.sql("update email_queue set retry_count = 0, last_try_time = null")
    daemon.start().wait_for(lambda: daemon.states() == {"fenced@example.org": "uncertain"})
    assert relay.recipients == ["fenced@example.org", "later@example.org"]
    assert daemon.events("uncertain", id=row_id)
