"""Turns of events that could leave mail waiting for nothing, or the daemon in a loop. Random days seldom meet them."""

import contextlib
import random

import pytest
from simulation import (
    DAY,
    HOUR,
    MINUTE,
    QUOTA_AT_LOGIN,
    UNREACHABLE,
    Provider,
    Refusal,
    Simulation,
    most_within,
)

from mailqueued import Step

SLOW_DOWN = Refusal(Step.MAIL, 421, "4.7.0")
SUSPENDED = Refusal(Step.MAIL, 554, "5.7.1")


@pytest.fixture
def simulate(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *relays, seed=1: stack.enter_context(Simulation(tmp_path, random.Random(seed), relays))


def submit_many(sim, count, **mail):
    return [sim.submit(subject=f"Order {n}", **mail)[0] for n in range(count)]


def deliveries(copies):
    return [len(copy.deliveries) for copy in copies]


def test_mail_that_the_spare_refused_too_returns_to_the_first_relay(simulate):
    sim = simulate(main := Provider("main", trouble=SLOW_DOWN), Provider("spare", trouble=SUSPENDED))
    copies = submit_many(sim, 10)
    sim.run(10 * MINUTE)
    main.trouble = None
    sim.run(20 * MINUTE)
    assert deliveries(copies) == [1] * 10


def test_mail_that_was_on_its_way_to_a_spare_that_went_down_returns_to_the_first_relay(simulate):
    sim = simulate(main := Provider("main", trouble=SLOW_DOWN), spare := Provider("spare"))
    copies = sim.submit()
    while not (main.offers and sim.states() == {1: "sending"} and not main.offers[0].is_cut_short):
        sim.run(0.001)
    main.trouble, spare.trouble = None, UNREACHABLE
    sim.run(MINUTE)
    assert deliveries(copies) == [1]


def test_mail_that_an_outage_failed_is_revived_when_the_outage_ends_in_a_pause(simulate):
    sim = simulate(relay := Provider("main", trouble=UNREACHABLE))
    copies = sim.submit()
    sim.run(11 * HOUR)
    assert sim.states() == {1: "failed"}
    relay.trouble = QUOTA_AT_LOGIN
    sim.run(MINUTE)
    relay.trouble = None
    sim.run(5 * MINUTE)
    assert deliveries(copies) == [1]


def test_a_jump_of_the_clock_during_a_pause_starts_no_loop_of_logins(simulate):
    sim = simulate(relay := Provider("main", trouble=QUOTA_AT_LOGIN))
    sim.run(20 * MINUTE)
    sim.move_wall_clock(10)
    sim.run(5 * MINUTE)
    assert most_within(relay.logins, MINUTE) <= 7


def test_a_probe_that_gets_no_reply_does_not_hold_up_new_mail(simulate):
    sim = simulate(relay := Provider("main"))
    submit_many(sim, 3, refusals=[Refusal(Step.RCPT, 0, seconds=300)])
    sim.run(6 * HOUR)
    offers = len(relay.offers)
    while len(relay.offers) == offers:
        sim.run(5)
    copies = sim.submit(subject="Password reset")
    sim.run(30)
    assert deliveries(copies) == [1]


def test_probes_thin_out_even_if_each_refusal_is_slow_to_come(simulate):
    sim = simulate(relay := Provider("main", trouble=Refusal(Step.RCPT, 550, "5.7.1", seconds=15)))
    submit_many(sim, 50)
    sim.run(HOUR)
    offers = len(relay.offers)
    sim.run(HOUR)
    assert len(relay.offers) - offers == 4


def test_stopped_mail_fails_over_though_the_rate_leaves_no_room_for_a_probe(simulate):
    sim = simulate(Provider("main", rate=(5, DAY), trouble=SUSPENDED), Provider("spare"))
    submit_many(sim, 5)
    sim.run(MINUTE)
    copies = []
    for _ in range(5):
        copies += sim.submit()
        sim.run(20 * MINUTE)
    assert deliveries(copies) == [1] * 5


def test_low_mail_leaves_the_last_tenth_of_a_long_rate_even_across_a_restart(simulate):
    sim = simulate(Provider("main", rate=(50, DAY)))
    low = submit_many(sim, 60, priority="low")
    sim.run(HOUR)
    sim.kill_and_restart()
    sim.run(HOUR)
    normal = submit_many(sim, 10)
    sim.run(HOUR)
    assert (sum(deliveries(low)), sum(deliveries(normal))) == (45, 5)
    sim.run(DAY)
    assert deliveries(low + normal) == [1] * 70


def test_low_mail_moves_while_other_mail_uses_up_a_long_rate(simulate):
    sim = simulate(Provider("main", rate=(20, HOUR)))
    for n in range(200):
        sim.after(n * 2 * MINUTE, sim.submit)
    sim.run(2 * HOUR)
    low = submit_many(sim, 5, priority="low")
    sim.run(5 * HOUR)
    assert deliveries(low) == [1] * 5


@pytest.mark.parametrize("seed", range(20))
def test_no_mail_fails_when_refusals_begin_among_jobs_that_overtake_each_other(simulate, seed):
    sim = simulate(relay := Provider("main"), seed=seed)
    copies = submit_many(sim, 50)
    sim.run(0.3 + seed / 100)
    relay.trouble = SUSPENDED
    sim.run(3)
    relay.trouble = None
    sim.run(20)
    assert deliveries(copies) == [1] * 50


def test_new_mail_does_not_pass_mail_whose_claim_a_failed_commit_has_undone(simulate):
    sim = simulate(provider := Provider("main", connections=2))
    sim.submit()
    sim.run(1)
    (unrivalled,) = sim.submit()
    assert sim.states() == {unrivalled.id: "sending"}  # With nothing waiting, mail is claimed as it is accepted.
    sim.run(1)
    (relay,), provider.connected_until = sim.scheduler.relays, 0
    first = sim.submit()
    sim.store.begin_as_daemon()
    (job,) = sim.scheduler.claim(relay, 2)
    sim.store.abandon()
    sim.scheduler.unclaim(relay, job)
    provider.connected_until = sim.now + 10
    second = sim.submit()
    assert [sim.states()[copy.id] for copy in first + second] == ["queued", "queued"]
