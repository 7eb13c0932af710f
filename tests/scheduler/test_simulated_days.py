"""What the scheduler promises, over days of random mail, relay behaviour and wording.

To try more seeds than the suite has time for:  SIMULATION_SEEDS=500 pytest tests/scheduler/test_simulated_days.py
"""

import dataclasses
import itertools
import os
import random

import pytest
from simulation import (
    DAY,
    HOUR,
    MINUTE,
    QUOTA_AT_LOGIN,
    SILENCE_AFTER_THE_DOT,
    UNKNOWN_USER,
    UNREACHABLE,
    WAITING,
    WRONG_PASSWORD,
    Provider,
    Refusal,
    Simulation,
    any_refusal,
    most_within,
)

from mailqueued import PRIORITIES, Step

pytestmark = pytest.mark.parametrize("seed", range(int(os.environ.get("SIMULATION_SEEDS", 5))))

SENDERS = ["app", "shop", "cron"]
DOMAINS = ["example.org", "example.net", "mail.example"]
LONGEST_PAUSE = 15 * MINUTE
EARLY_PROBES_AN_HOUR = 10
KEPT_FOR_NEW_FLOWS = 3  # Of those.
RECOVERY = 2 * HOUR  # Enough for the longest pause, an hourly offer, and a backlog at the slowest rate.


def any_provider(rng, name="main", rate=None):
    return Provider(name, connections=rng.choice([1, 2, 10]), rate=rate)


def any_mail(rng, senders=SENDERS):
    subject = rng.choice(["News", "Receipt", f"Order {rng.randrange(1000)}"])
    return {"sender": rng.choice(senders), "subject": subject, "domain": rng.choice(DOMAINS)}


def any_trouble(rng):
    throttling = dataclasses.replace(any_refusal(rng, codes=[421, 451, 454]), chance=rng.uniform(0.2, 0.9))
    refusals = [any_refusal(rng), any_refusal(rng), throttling, SILENCE_AFTER_THE_DOT]
    return rng.choice([*refusals, UNREACHABLE, UNREACHABLE, WRONG_PASSWORD, QUOTA_AT_LOGIN])


def plan_bad_mail(sim, rng, moment, count, kinds):
    """A burst that is refused alike, of one flow or many. At RCPT, a mail may have good recipients as well."""
    refusal, flow, spacing = rng.choice(kinds), rng.choice([any_mail(rng), None]), rng.choice([0, 0, 3, 100])
    for n in range(count):
        others = [None] * rng.choice([0, 0, 0, 2]) * (refusal.step is Step.RCPT)
        sim.after(moment + n * spacing, sim.submit, **flow or any_mail(rng), refusals=[refusal, *others])


def undelivered(copies):
    return [copy for copy in copies if not (copy.refusal or copy.deliveries)]


def test_bad_mail_does_not_hold_up_new_good_mail(tmp_path, seed):
    rng, good = random.Random(seed), []
    relay = any_provider(rng)
    with Simulation(tmp_path, rng, [relay]) as sim:
        kinds = [any_refusal(rng) for _ in range(rng.randint(1, 3))]
        for _ in range(5):
            moment = rng.uniform(0, 6 * HOUR)
            plan_bad_mail(sim, rng, moment, rng.choice([1, 3, 4, 6, 9, 30]), kinds)
            for wait in [0, rng.random(), *rng.sample([10, 20, 40, 2 * MINUTE, 20 * MINUTE, 3 * HOUR], 4)]:
                sim.after(moment + wait, lambda: good.extend(sim.submit(**any_mail(rng))))
        sim.run(10 * HOUR)

    def is_beyond_the_cap(copy):
        firsts = {each.mail: each.offers[0].time for each in sim.copies.values() if each.refusal and each.offers}
        refused = {(each.sender, each.subject) for each in sim.copies.values() if each.refusal and each.id < copy.id}
        cap = EARLY_PROBES_AN_HOUR - KEPT_FOR_NEW_FLOWS * ((copy.sender, copy.subject) in refused)
        return sum(-HOUR < time - copy.accepted < 30 for time in firsts.values()) >= cap

    assert undelivered(good) == []
    waits = {copy.id: copy.offers[0].time - copy.accepted for copy in good if not is_beyond_the_cap(copy)}
    assert waits
    assert {id: wait for id, wait in waits.items() if wait > 30} == {}


def test_good_mail_that_came_just_before_a_stop_gets_an_early_probe(tmp_path, seed):
    """It is last in a burst, and nothing tells it from the bad mail, so the usual probes would reach it last."""
    rng = random.Random(seed)
    with Simulation(tmp_path, rng, [Provider("main", connections=1)]) as sim:
        refusal = any_refusal(rng)
        for n in range(EARLY_PROBES_AN_HOUR - 1):
            sim.submit(subject=f"Order {n}", refusals=[refusal])
        good = sim.submit(subject="Order 9")
        sim.run(30)
    assert undelivered(good) == []


def test_a_refused_newsletter_that_keeps_coming_leaves_early_probes_for_other_mail(tmp_path, seed):
    rng = random.Random(seed)
    with Simulation(tmp_path, rng, [any_provider(rng)]) as sim:
        refusal, spacing = any_refusal(rng), rng.choice([5, 20, MINUTE])
        for moment in range(0, 21 * MINUTE, spacing):
            sim.after(moment, sim.submit, "shop", "News", [refusal], domain=rng.choice(DOMAINS))
        sim.run(20 * MINUTE)
        good = sim.submit("shop", "Receipt")
        sim.run(30)
    assert undelivered(good) == []


def refuse_everything(sim, rng, relay, refusal, seconds):
    """The refusals begin with a backlog or in its midst, and more mail comes while they last. Return the offers."""
    senders = SENDERS[: rng.randint(1, 3)]
    for moment in [0] * 200 + [rng.uniform(0, seconds) for _ in range(50)]:
        sim.after(moment, sim.submit, **any_mail(rng, senders), priority=rng.choice(PRIORITIES))
    sim.run(rng.choice([0, 0.5, 1]))
    relay.trouble, before = refusal, len(relay.offers)
    sim.run(seconds)
    return relay.offers[before:]


def assert_few_offers(offers, relay):
    """A run and what was in flight, the probes until their wait is at its longest, and those that new mail brings."""
    times = [offer.time for offer in offers]
    hourly = HOUR // LONGEST_PAUSE + EARLY_PROBES_AN_HOUR
    assert 3 <= most_within(times, HOUR) <= 3 + relay.connections + 11 + hourly
    assert most_within([time for time in times if time > times[0] + HOUR], HOUR) <= hourly


def test_a_relay_that_refuses_everything_is_offered_little_and_then_gets_it_all(tmp_path, seed):
    rng = random.Random(seed)
    relay = any_provider(rng)
    with Simulation(tmp_path, rng, [relay]) as sim:
        offers = refuse_everything(sim, rng, relay, any_refusal(rng), rng.choice([MINUTE, 2 * HOUR, 8 * HOUR, 4 * DAY]))
        relay.trouble = None
        sim.run(LONGEST_PAUSE + 2 * MINUTE)
    assert_few_offers(offers, relay)
    assert undelivered(sim.copies.values()) == []


def test_a_spare_carries_what_the_first_relay_refuses_until_that_recovers(tmp_path, seed):
    rng = random.Random(seed)
    main, spare = any_provider(rng), any_provider(rng, "spare")
    with Simulation(tmp_path, rng, [main, spare]) as sim:
        offers = refuse_everything(sim, rng, main, any_refusal(rng), rng.choice([MINUTE, 2 * HOUR, DAY]))
        sim.run(MINUTE)
        assert undelivered(sim.copies.values()) == []
        main.trouble = None
        for _ in range(2):
            sim.run(LONGEST_PAUSE)
            latest = [copy for sender in SENDERS for copy in sim.submit(sender)]
        sim.run(MINUTE)
    assert_few_offers(offers, main)
    assert {offer.copy for offer in main.offers} >= set(latest)


def test_no_priority_sender_or_flow_starves(tmp_path, seed):
    """High mail comes faster than the relay may take it, and each other backlog still moves."""
    rng = random.Random(seed)
    limit, seconds = rng.choice([(1, 1), (14, 1), (5, 10), (30, 60)])
    pace = seconds / limit
    with Simulation(tmp_path, rng, [relay := Provider("main", rng.choice([5, 10]), (limit, seconds))]) as sim:
        flows = [(rng.choice(SENDERS), f"Flow {n}", priority) for n, priority in enumerate(PRIORITIES * 2)]
        flows = {flow: [sim.submit(*flow[:2], priority=flow[2])[0] for _ in range(40)] for flow in flows}
        for n in range(600):
            sim.after(n * pace / 2, sim.submit, "app", "Code", priority="high")
        sim.run(300 * pace)
    order = [offer.copy for offer in relay.offers]
    assert len(order) > 150
    for flow, copies in flows.items():
        places = [-1] + [order.index(copy) for copy in copies if copy.offers]
        places = sorted(places) + [len(order)] * bool(undelivered(copies))
        assert max(later - earlier for earlier, later in itertools.pairwise(places)) <= 40, flow
    assert sum(copy.priority == "high" for copy in order) > 0.7 * len(order)


def test_a_list_with_many_unknown_recipients_drains_at_nearly_the_full_rate(tmp_path, seed):
    """The refusals do not say that they are about the mailbox, so three in a row look like a run."""
    rng, size, rate = random.Random(seed), 900, 14
    unknown = Refusal(Step.RCPT, 550)
    with Simulation(tmp_path, rng, [Provider("main", rate=(rate, 1))]) as sim:
        copies = [sim.submit("news", "News", [rng.choice([unknown, None, None])])[0] for _ in range(size)]
        normal_rate = rate / 1.16  # A recipient counts against the rate from its claim until a second after its reply.
        sim.run(size / normal_rate / 0.8)
    assert undelivered(copies) == []


def plan_an_incident(sim, rng, relays, kinds):
    """Mail, trouble, kills and jumps of the clock, close enough together to get in each other's way."""
    for _ in range(rng.choice([1, 5, 30])):
        sim.submit(**any_mail(rng), refusals=[None] * rng.choice([1, 1, 1, 4]), priority=rng.choice(PRIORITIES))
    plan_bad_mail(sim, rng, 0, rng.choice([0, 0, 0, 1, 4]), kinds)
    for relay in relays:
        for moment in (rng.choice([0, 0, 0.3]), rng.choice([0.5, 1, 5, 600, 600])):
            sim.after(moment, setattr, relay, "trouble", any_trouble(rng) if rng.random() < 0.8 else None)
    if rng.random() < 0.4:
        sim.after(rng.choice([0.2, 0.3, 0.5, 2, 300]), sim.kill_and_restart)
    if rng.random() < 0.3:
        sim.after(rng.uniform(0, 20 * MINUTE), sim.move_wall_clock, rng.choice([-10, 10]))


def is_parked(sim, copy, state):
    """Only mail that a relay has judged may have failed, and only what was refused lately may still wait."""
    if not copy.offers:
        return True
    return state in WAITING and sim.now - copy.offers[-1].time > HOUR + MINUTE


def test_the_promises_hold_whatever_happens(tmp_path, seed):
    """After each incident the first relay recovers, and must then get all the mail, whatever the spares do."""
    rng, parked = random.Random(seed), []
    rates = [None, None, (3, 1), (20, 60), (50, 10 * MINUTE)]
    relays = [any_provider(rng, name, rng.choice(rates)) for name in ["main", "spare", "third"][: rng.randint(1, 3)]]
    with Simulation(tmp_path, rng, relays) as sim:
        kinds = [UNKNOWN_USER, any_refusal(rng), dataclasses.replace(any_refusal(rng), seconds=rng.choice([0, 20]))]
        for _ in range(6):
            plan_an_incident(sim, rng, relays, kinds)
            sim.run(rng.choice([20 * MINUTE, 20 * MINUTE, HOUR, 11 * HOUR]))
            relays[0].trouble = None
            sim.run(RECOVERY)
            states = sim.states()
            parked += [copy for copy in undelivered(sim.copies.values()) if is_parked(sim, copy, states.get(copy.id))]
            for relay in relays:
                relay.trouble = None
            sim.run(rng.uniform(0, DAY))
        states = sim.states()

    copies = sim.copies.values()
    assert [copy for copy in copies if len(copy.deliveries) > 1] == [], "sent twice"
    assert [copy for copy in undelivered(copies) if copy.id not in states] == [], "lost"
    assert parked == [], "parked"
    assert max(most_within([offer.time for offer in copy.offers], HOUR) for copy in copies) <= 60, "offered in a loop"
    for relay in relays:
        assert most_within(relay.logins, MINUTE) <= 20, "connecting in a loop"
        if relay.rate:
            counted = [offer.time for offer in relay.offers if not (offer.is_cut_short and offer.refusal)]
            assert most_within(counted, relay.rate[1]) <= relay.rate[0], "over the rate"
