"""The real scheduler, policy and store, with a fake clock and made-up providers in place of the daemon's tasks.

`Simulation` does what the cycle, the intake and the workers do, in the same order, and leaps from one thing that
happens to the next. So days pass in a second, and a seed always gives the same days.
"""

import dataclasses
import heapq
import itertools
import json
import math

import apsw

import mailqueued
from mailqueued import SETUP_STEPS, UNTRIED, News, Reply, Step, Verdict, judge, without_reply

MINUTE, HOUR, DAY = 60, 3600, 86400
IDLE_CONNECTION = 10
WAITING = ("queued", "sending", "deferred")

WORDS = ["account", "blocked", "content", "denied", "later", "message", "policy", "rejected", "sorry", "try", "zzz"]
STATUSES = ["", "", "0.0", "3.0", "4.2", "4.5", "6.0", "7.0", "7.1", "7.26", "7.57"]
ACCOUNT_PHRASES = ["Sending paused for this account", "Mail relay denied", "Authentication required"]


@dataclasses.dataclass(frozen=True)
class Refusal:
    """One way to say no. The step and the codes stay the same, while the words change with every reply."""

    step: Step
    code: int = 0  # 0 hangs up.
    phrase: str = ""  # How the reply begins.
    seconds: float = 0  # That it takes to come.
    chance: float = 1

    def outcome(self, rng):
        if not self.code:
            return without_reply(self.step, "the relay hung up")
        lines = [f"{self.phrase} {' '.join(rng.choices(WORDS, k=3))}".strip() for _ in range(rng.randint(1, 2))]
        return judge(Reply(self.code, tuple(lines)), self.step)


def any_refusal(rng, codes=(0, 421, 450, 451, 454, 530, 550, 553, 554)):
    """A refusal inside a transaction, which does not name the recipient's mailbox."""
    code = rng.choice(codes)
    step = rng.choice([Step.MAIL, Step.RCPT, Step.DATA] + [Step.DOT] * bool(code))
    status = rng.choice(STATUSES)
    phrase = f"{code // 100}.{status} " * bool(status) + rng.choice(ACCOUNT_PHRASES) * (rng.random() < 0.2)
    return Refusal(step, code, phrase.strip())


UNKNOWN_USER = Refusal(Step.RCPT, 550, "5.1.1 No such user")
UNREACHABLE = Refusal(Step.CONNECT)
WRONG_PASSWORD = Refusal(Step.LOGIN, 535, "5.7.8")
QUOTA_AT_LOGIN = Refusal(Step.LOGIN, 550, "5.4.5 Daily user sending limit exceeded")
SILENCE_AFTER_THE_DOT = Refusal(Step.DOT)


@dataclasses.dataclass(eq=False)
class Copy:
    """One recipient's copy of a mail, and what the providers have seen of it."""

    id: int
    mail: int
    sender: str
    subject: str
    priority: str
    accepted: float
    refusal: Refusal | None  # What every provider says to it. Good mail has none.
    offers: list = dataclasses.field(default_factory=list, repr=False)
    deliveries: list = dataclasses.field(default_factory=list)  # Their times.


@dataclasses.dataclass(eq=False)
class Offer:
    time: float
    copy: Copy
    refusal: Refusal | None
    is_cut_short: bool = True  # The daemon was killed before it heard the reply.


@dataclasses.dataclass(eq=False)
class Provider:
    name: str
    connections: int = 10
    rate: tuple | None = None  # Recipients, and seconds.
    trouble: Refusal | None = None  # What it says to all mail just now.
    offers: list = dataclasses.field(default_factory=list, repr=False)
    logins: list = dataclasses.field(default_factory=list, repr=False)  # The times of attempts that it refused.
    connected_until: float = -math.inf
    is_connecting: bool = False

    @property
    def is_reachable(self):
        return not (self.trouble and self.trouble.step in SETUP_STEPS)

    def table(self):
        rate = f'rate = "{self.rate[0]}/{self.rate[1]}s"\n' if self.rate else ""
        return f'[[relay]]\nname = "{self.name}"\nhost = "127.0.0.1"\nconnections = {self.connections}\n{rate}'


class Simulation:
    def __init__(self, folder, rng, providers):
        self.rng, self.providers = rng, {provider.name: provider for provider in providers}
        self.now, self.wall_offset = 1000.0, 1_800_000_000
        self.copies = {}
        self._plans, self._work, self._order = [], [], itertools.count()  # A kill empties `_work`.
        self._active = self.now
        config = folder / "mailqueued.toml"
        config.write_text('[queue]\npath = "queue.db"\nkeep_history = 0\n' + "".join(map(Provider.table, providers)))
        self._router = mailqueued.Router(mailqueued.load_settings(config, {}))
        self._start()
        self._audit = apsw.Connection(str(folder / "queue.db"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._audit.close()
        self.store.close()

    # The clock

    def monotonic(self):
        return self.now

    def time(self):
        return self.now + self.wall_offset

    # What a test can do

    def after(self, seconds, action, *arguments, **keywords):
        heapq.heappush(self._plans, (self.now + seconds, next(self._order), lambda: action(*arguments, **keywords)))

    def submit(self, sender="app", subject="", refusals=(None,), priority="normal", domain="example.org"):
        """A mail with one new recipient for each refusal. Return their copies."""
        number, sender = len(self.copies), f"{sender}@example.com"
        recipients = [f"user{number + n}@{domain}" for n in range(len(refusals))]
        head, body = b"X: y\r\n", b"\r\nHi\r\n"
        mail = mailqueued.Mail(sender, recipients, head, body, subject, "", False, self.time(), None, priority)
        first = self._write(self._accept, mail)
        copies = [Copy(first + n, number, sender, subject, priority, self.now, each) for n, each in enumerate(refusals)]
        self.copies |= {copy.id: copy for copy in copies}
        return copies

    def kill_and_restart(self):
        relays = json.dumps([relay.summary() for relay in self.scheduler.relays])
        self._write(self.store.set_notes, {"relays": relays})
        self.store.close()
        self._work.clear()
        for provider in self.providers.values():
            provider.connected_until, provider.is_connecting = -math.inf, False
        self._start()

    def move_wall_clock(self, seconds):
        self.wall_offset += seconds

    def states(self):
        return dict(self._audit.execute("select id, state from email_queue"))

    def run(self, seconds):
        end = self.now + seconds
        while True:
            for agenda in (self._plans, self._work):
                while agenda and agenda[0][0] <= self.now:
                    heapq.heappop(agenda)[2]()
            self._come_round()
            if self.now >= end:
                return
            self.now = min(end, self._next_look(), *(agenda[0][0] for agenda in (self._plans, self._work) if agenda))

    # The cycle and the intake

    def _write(self, operation, *arguments, **keywords):
        self.store.begin_as_daemon()
        result = operation(*arguments, **keywords)
        self.store.commit()
        self._active = self.now
        return result

    def _start(self):
        self.store = mailqueued.Store(self._router, has_lock=True)
        self.store.execute("pragma synchronous = off")
        self._write(self.store.recover, self.time())
        self._write(self.store.correct_times, self.time())
        self._write(self.store.apply_settings)
        self.scheduler = mailqueued.Scheduler(self.store, self, lambda events: None)
        self.scheduler.configure(self._router, self.store)
        self.scheduler.is_paused = False

    def _next_look(self):
        """The daemon looks ten times a second. Here the looks thin out while nothing happens and no row is due."""
        looks = [self.now + max(9 * (self.now - self._active), 1), self.scheduler.next_deadline() + 0.001]
        for state in ("queued", "deferred", "failed"):
            due = self._audit.execute("select min(due) from email_queue where state = ? and due notnull", [state]).get
            if due is not None:
                looks.append(due - self.wall_offset + 0.001 if due > self.time() else self.now + 20)
        return min(looks)

    def _come_round(self):
        if self.scheduler.clock_has_jumped():
            self._write(self.store.correct_times, self.time())
        for _ in range(1000):
            self.scheduler.look(self.store)
            if not (chores := self.scheduler.chores(self.store)) and not self.store.has_unplaced():
                break
            for chore in chores:
                if ids := chore.find(self.store):
                    self._write(chore.act, ids)
            self._write(self.scheduler.claim_unplaced, 500, has_room=True)
        else:
            raise AssertionError("the chores never end")
        for relay in self.scheduler.relays:
            self._dispatch(relay, self.providers[relay.settings.label])

    # The dispatcher and its workers

    def _soon(self, action, *arguments, extra=0):
        """Each exchange takes its own time, so jobs overtake each other."""
        moment = self.now + self.rng.uniform(0.01, 0.15) + extra
        heapq.heappush(self._work, (moment, next(self._order), lambda: action(*arguments)))

    def _accept(self, mail):
        """If no mail waits and a connection is idle, the mail is claimed as it is stored."""
        lane = None if self.scheduler.may_have_mail else self.store.lane_for(mail)
        if lane and (relay := self.scheduler.free_relay(lane, len(mail.recipients))):
            provider = self.providers[relay.settings.label]
            is_idle = self.now < provider.connected_until and len(relay.jobs) < relay.connections(self.now)
            if is_idle and (job := self.store.accept_claimed(mail, "test", lane)):
                self.scheduler.start(relay, job)
                self._hand_over(relay, provider, job)
                return min(job.rows)
        return self.store.accept(mail, "test")

    def _hand_over(self, relay, provider, job):
        job.rcpt_to = {id: row.mailbox for id, row in job.rows.items()}
        provider.connected_until = self.now + IDLE_CONNECTION
        self._soon(self._transact, relay, provider, job)

    def _dispatch(self, relay, provider):
        is_connected = self.now < provider.connected_until
        if (idle := relay.connections(self.now) - len(relay.jobs)) and self.scheduler.has_work(self.store, relay):
            if not is_connected:
                return self._connect(relay, provider)
            for job in self._write(self.scheduler.claim, relay, idle):
                self._hand_over(relay, provider, job)
        elif self.now >= relay.probe_at and not relay.jobs:
            self._connect(relay, provider)

    def _connect(self, relay, provider):
        if not provider.is_connecting:
            provider.is_connecting = True
            self._soon(self._log_in, relay, provider, self.now)

    def _log_in(self, relay, provider, began):
        provider.is_connecting = False
        if provider.is_reachable:
            provider.connected_until = self.now + IDLE_CONNECTION
            return relay.learn(News.CONNECTED)
        provider.connected_until = -math.inf
        provider.logins.append(self.now)
        outcome = provider.trouble.outcome(self.rng)
        relay.learn(News.NEEDS_A_PAUSE if outcome.verdict is Verdict.SLOW_DOWN else News.UNREACHABLE, outcome, began)

    def _transact(self, relay, provider, job):
        if not provider.is_reachable:  # The connection has gone, and the worker will not get another.
            provider.connected_until = -math.inf
            self._connect(relay, provider)
            return self._soon(self._finish, relay, job, [], extra=0.15)
        trouble = provider.trouble if provider.trouble and self.rng.random() < provider.trouble.chance else None
        offers = [Offer(self.now, self.copies[id], trouble or self.copies[id].refusal) for id in job.rows]
        at_rcpt = [offer for offer in offers if offer.refusal and offer.refusal.step is Step.RCPT]
        if last_word := next((offer for offer in at_rcpt if offer.refusal.code in (0, 421)), None):
            offers = at_rcpt[: at_rcpt.index(last_word) + 1]  # The connection ends, and the others stay untried.
        job.outcomes = dict.fromkeys(job.rows, UNTRIED)
        passed = [offer for offer in offers if offer not in at_rcpt]
        if passed and (not passed[0].refusal or passed[0].refusal.step is Step.DOT):
            assert self._write(self.store.fence, [offer.copy.id for offer in passed])
        for offer in offers:
            provider.offers.append(offer)
            offer.copy.offers.append(offer)
            job.outcomes[offer.copy.id] = self._answer(offer)
        seconds = max(offer.refusal.seconds if offer.refusal else 0 for offer in offers)
        self._soon(self._finish, relay, job, offers, extra=seconds)

    def _answer(self, offer):
        if offer.refusal in (None, SILENCE_AFTER_THE_DOT):
            offer.copy.deliveries.append(self.now)
        if not offer.refusal:
            return mailqueued.Outcome(Verdict.SENT, "250 OK", Step.DOT, 250)
        outcome = offer.refusal.outcome(self.rng)  # A worker tries again after a hang-up, and hears the same.
        return outcome._replace(verdict=Verdict.TEMPORARY) if outcome.verdict is Verdict.DISCONNECTED else outcome

    def _finish(self, relay, job, offers):
        self._write(self.scheduler.finish(relay, job))
        for offer in offers:
            offer.is_cut_short = False


def most_within(times, seconds):
    """The largest number of these times, which are in order, that any window of that length holds."""
    most, first = 0, 0
    for last, time in enumerate(times):
        while times[first] <= time - seconds:
            first += 1
        most = max(most, last - first + 1)
    return most
