"""The store's states against a plain model, under any order of daemon, operator, SQL and crash."""

import collections
import dataclasses
import tempfile
from pathlib import Path

import apsw
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import mailqueued
from mailqueued import ANY_SENDER, Outcome, Selection, State, Step, Verdict

TRIES, DELAY, KEEP = 3, 5 * 3600, 7 * 86400
GIVE_UP_AFTER, LONGEST_BACKOFF, RECENT_FAILURE = 5 * 86400, 900, 60
LANE = str(mailqueued.Lane(rank=1, skipped=0, route=ANY_SENDER))
CALENDAR = apsw.Connection(":memory:")
MUST_BE_NAMED = ("uncertain", "scheduled")
REFUSALS = [Verdict.TEMPORARY, Verdict.PERMANENT, Verdict.SLOW_DOWN, Verdict.STRANDED]
BEFORE_THE_DOT = [Verdict.UNTRIED, Verdict.OUTAGE, *REFUSALS]
AFTER_THE_DOT = [Verdict.SENT, Verdict.UNCERTAIN, *REFUSALS]


@dataclasses.dataclass
class ModelRow:
    state: str = "queued"
    tries: int = 0
    tried_at: float | None = None
    outage: bool = False
    attempts: int = 0
    was_refused: bool = False  # Since it was last reset.
    backs_off: bool = False
    send_after: float = 0
    since: float = 0  # When its age began.

    def reset(self, now):
        self.state, self.tries, self.tried_at = "queued", 0, None
        self.outage = self.was_refused = self.backs_off = False
        self.since = max(now, self.send_after)


@dataclasses.dataclass
class Flight:
    job: mailqueued.Job
    fenced: bool = False

    @property
    def ids(self):
        return list(self.job.rows)


class Queue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        path = Path(self.folder.name, "queue.db")
        variables = {"MAILQUEUED_QUEUE_PATH": str(path), "MAILQUEUED_RELAY_HOST": "127.0.0.1"}
        # Times that are set are obeyed to the letter, with no offers between the tries.
        variables |= {"MAILQUEUED_QUEUE_RETRY_DELAY": f"{DELAY}s", "MAILQUEUED_QUEUE_KEEP_FAILED": f"{KEEP}s"}
        router = mailqueued.Router(mailqueued.load_settings(None, variables))
        self.now = 1_800_000_000
        apsw.connection_hooks.append(self.share_the_clock)
        self.store = mailqueued.Store(router, has_lock=True)
        self.operator = mailqueued.Admin(router)
        self.app = apsw.Connection(str(path))
        apsw.connection_hooks.remove(self.share_the_clock)
        for connection in (self.store, self.operator, self.app):
            connection.execute("pragma synchronous = off")
        self.rows = {}
        self.history = {}
        self.flights = []
        self.paused = False
        self.last_id = 0
        self.counts = collections.Counter()
        self.commit(self.store.recover, self.now)

    def share_the_clock(self, connection):
        """Triggers and commands ask SQLite for the time."""

        def datetime(moment, *modifiers):
            arguments = [self.now, "unixepoch", *modifiers] if moment == "now" else [moment, *modifiers]
            return CALENDAR.execute(f"select datetime({', '.join('?' * len(arguments))})", arguments).get

        connection.create_scalar_function("datetime", datetime)

    def teardown(self):
        for connection in (self.store, self.operator, self.app):
            connection.close()
        self.folder.cleanup()

    def commit(self, operation, *arguments):
        self.store.begin_as_daemon()
        result = operation(*arguments)
        self.store.commit()
        return result

    def in_flight(self):
        return {id for flight in self.flights for id in flight.ids}

    def in_state(self, *states):
        return {id: row for id, row in self.rows.items() if row.state in states}

    def sendable(self):
        return set() if self.paused else {id for id, row in self.in_state("queued").items() if not row.backs_off}

    def leave(self, id, outcome):
        self.history[id] = (outcome, self.rows.pop(id).attempts + (outcome == "sent"))

    # The daemon

    @initialize(held=st.booleans())
    def start_with_mail_in_flight(self, held):
        for recipients in (2, 1, 1):
            self.accept(recipients)
        self.claim(2)
        self.claim(1)
        self.raise_fences(self.flights[:1])
        if held:
            self.command("hold", [flight.ids[0] for flight in self.flights])

    @rule(recipients=st.integers(1, 3), wait=st.sampled_from([0, 0, 0, 3600]))
    def accept(self, recipients, wait=0):
        addresses = [f"user{n}@example.org" for n in range(recipients)]
        mail = mailqueued.prepare(b"\r\nHi\r\n", "app@example.com", addresses, trace="by x", host="x", now=self.now)
        send_after = self.now + wait if wait else None
        assert self.commit(self.store.accept, mail._replace(send_after=send_after), "test") == self.last_id + 1
        for _ in addresses:
            self.last_id += 1
            state = "scheduled" if wait else "queued"
            self.rows[self.last_id] = ModelRow(state, send_after=send_after or 0, since=self.now + wait)

    @rule(limit=st.integers(1, 3), count=st.integers(1, 3))
    def claim(self, limit, count=1):
        self.commit(self.store.place, [row.id for row in self.store.unplaced(1000)], self.now)
        senders = [sender for sender, _ in self.store.senders(LANE, None)]
        assert senders == ["app@example.com"] * bool(self.sendable())
        if not senders:
            return
        assert set(self.store.waiting(LANE)) == self.sendable()
        ids = self.store.waiting_from(LANE, senders[0], count)
        assert len(ids) == min(count, len(self.sendable()))
        for id in ids:
            job = self.commit(self.store.read_job, id, limit)
            assert bool(job) == (id in self.sendable())  # Or it has gone with an earlier row of its mail.
            if job:
                assert {id} <= job.rows.keys() <= self.sendable() - self.in_flight()
                assert len(job.rows) <= limit
                self.commit(self.store.claim, list(job.rows))
                self.flights.append(Flight(job))
                for claimed in job.rows:
                    self.rows[claimed].state = "sending"

    @precondition(lambda self: self.flights)
    @rule(data=st.data())
    def fence(self, data):
        self.raise_fences([flight for flight in self.flights if not flight.fenced and data.draw(st.booleans())])

    def raise_fences(self, flights):
        for flight in flights:
            flight.fenced = self.commit(self.store.fence, flight.ids)
            assert flight.fenced == (not self.paused and set(flight.ids) <= self.in_state("sending").keys())
            if not flight.fenced:
                self.land(flight, dict.fromkeys(flight.ids, Verdict.UNTRIED))

    @precondition(lambda self: self.flights)
    @rule(data=st.data(), then_claim=st.booleans())
    def settle(self, data, then_claim):
        flight = data.draw(st.sampled_from(self.flights))
        verdicts = st.sampled_from(AFTER_THE_DOT if flight.fenced else BEFORE_THE_DOT)
        self.land(flight, {id: data.draw(verdicts) for id in flight.ids})
        if then_claim:
            self.claim(3)

    def land(self, flight, verdicts):
        outcomes = flight.job.outcomes = {id: Outcome(each, "why", Step.DATA) for id, each in verdicts.items()}
        if sent := [id for id, each in verdicts.items() if each is Verdict.SENT]:
            self.commit(self.store.record_sent, flight.job, sent, "relay", self.now)
        self.commit(self.store.settle, {id: each for id, each in outcomes.items() if id not in sent}, self.now)
        self.flights.remove(flight)
        for id, verdict in verdicts.items():
            if id in self.rows:
                self.expect(id, verdict)
            elif verdict is Verdict.SENT:  # Deleted too late.
                self.history[id] = ("sent", self.history[id][1] + 1)

    def expect(self, id, verdict):
        row = self.rows[id]
        if verdict is Verdict.SENT:
            return self.leave(id, "sent")
        if row.state == "held" and verdict is not Verdict.UNCERTAIN:
            return
        if verdict is Verdict.UNTRIED:
            row.state = "queued"
            return
        is_overdue = row.was_refused and self.now - row.since > GIVE_UP_AFTER
        row.outage = verdict is Verdict.OUTAGE
        row.attempts, row.was_refused = row.attempts + (not row.outage), row.was_refused or not row.outage
        if verdict is Verdict.UNCERTAIN:
            row.state = "uncertain"
        elif verdict in (Verdict.SLOW_DOWN, Verdict.STRANDED) and not is_overdue:
            row.state, row.backs_off = "queued", verdict is Verdict.SLOW_DOWN
        else:
            row.tries = row.tries + 1 if verdict in (Verdict.TEMPORARY, Verdict.OUTAGE) else TRIES
            row.state, row.tried_at = "failed" if row.tries == TRIES else "deferred", self.now
        self.counts[row.state] += 1

    @rule()
    def crash(self):
        """A crash may hold a suspect, which test_deadly_mail.py shows. Here the blame is wiped, so it never does."""
        self.commit(self.store.recover, self.now)
        self.app.execute("update email_queue set crashes = 0")
        for flight in self.flights:
            for id in self.rows.keys() & flight.ids:
                self.expect(id, Verdict.UNCERTAIN if flight.fenced else Verdict.UNTRIED)
        self.flights = []

    @rule(seconds=st.sampled_from([LONGEST_BACKOFF + 1, DELAY + 2, KEEP + 2]))
    def let_time_pass(self, seconds):
        self.now += seconds
        timed = [State.QUEUED, State.SCHEDULED, State.DEFERRED, State.FAILED]
        while ids := [id for state in timed for id in self.store.due(state, self.now)]:
            self.commit(self.store.wake, ids, self.now)
        for id, row in list(self.rows.items()):
            row.backs_off = False
            if row.state == "scheduled" and row.send_after <= self.now:
                row.state = "queued"
            elif row.state == "deferred" and self.now - row.tried_at > DELAY:
                row.state, row.outage = "queued", False
            elif row.state == "failed" and self.now - row.tried_at > KEEP:
                self.leave(id, "expired")
                self.counts["expired"] += 1

    @rule()
    def end_an_outage(self):
        self.commit(self.store.revive, self.store.spent_on_outage([ANY_SENDER]), self.now)
        for row in self.in_state("deferred", "failed").values():
            if row.outage:
                row.state, row.tries, row.tried_at, row.outage, row.since = "queued", 0, None, False, self.now

    @rule()
    def blame_the_relay(self):
        """A run gives back the try that a refusal spent, unless someone may have acted on the failure."""
        self.commit(self.store.undo_refusals, list(self.rows), "", self.now)
        for row in self.in_state("queued", "deferred", "failed").values():
            if not row.outage and not (row.state == "failed" and self.now - row.tried_at > RECENT_FAILURE):
                row.tries = row.tries - 1 if row.state == "deferred" else 0
                row.state, row.backs_off = "queued", False

    # Operators and apps

    @precondition(lambda self: self.rows)
    @rule(data=st.data(), command=st.sampled_from(["retry", "hold", "release", "delete"]))
    def operate(self, data, command):
        self.command(command, data.draw(st.lists(st.sampled_from(sorted(self.rows)), max_size=2, unique=True)))

    def command(self, command, ids):
        """No ids means --all."""
        applies_to = {
            "retry": ["queued", "deferred", "failed"],
            "hold": ["queued", "sending", "deferred", "failed", "scheduled"],
            "release": ["held", "uncertain", "scheduled"],
            "delete": list(State),
        }[command]
        rows = self.in_state(*applies_to)
        rows = {id: row for id, row in rows.items() if (id in ids if ids else row.state not in MUST_BE_NAMED)}
        selection = Selection(ids) if ids else Selection()
        found, states = self.operator.ids_for(command, selection), self.operator.states_for(command, selection)
        assert self.operator.change(command, found, states) == len(rows)
        for id, row in rows.items():
            if command == "delete":
                self.leave(id, "deleted")
            elif command == "hold":
                row.state, row.outage, row.backs_off = "held", False, False
            else:
                row.send_after *= row.state != "scheduled"
                row.reset(self.now)
                if id in self.in_flight():
                    row.state = "sending"
                elif row.send_after > self.now:  # Held while it was scheduled.
                    row.state = "scheduled"

    @rule()
    def pause_or_resume(self):
        self.paused = not self.paused
        self.commit(self.store.set_notes, {"paused": int(self.paused)})

    @rule()
    def reset_by_sql(self):
        self.app.execute("update email_queue set retry_count = 0, last_try_time = null")
        for row in self.rows.values():
            row.tries = 0
        for row in self.in_state("queued", "deferred", "failed").values():
            row.reset(self.now)

    @precondition(lambda self: self.rows)
    @rule(data=st.data())
    def delete_by_sql(self, data):
        id = data.draw(st.sampled_from(sorted(self.rows)))
        self.app.execute("delete from email_queue where id = ?", [id])
        self.leave(id, "deleted")

    # What always holds

    @invariant()
    def rows_match_the_model(self):
        found = self.app.execute("select id, state, retry_count, attempts from email_queue").fetchall()
        assert sorted(found) == [(id, row.state, row.tries, row.attempts) for id, row in self.rows.items()]

    @invariant()
    def each_row_that_has_left_is_in_the_history(self):
        found = self.app.execute("select id, outcome, attempts from email_history")
        assert {id: (outcome, attempts) for id, outcome, attempts in found} == self.history

    @invariant()
    def each_row_that_waits_for_a_time_has_one(self):
        waits = "state in ('deferred', 'failed', 'scheduled') or (state = 'queued' and lane = '')"
        assert self.app.execute(f"select id from email_queue where due is null and ({waits})").fetchall() == []

    @invariant()
    def mail_that_is_stuck_says_why(self):
        stuck = "select id from email_queue where state not in ('queued', 'sending', 'scheduled') and error is null"
        assert self.app.execute(stuck).fetchall() == []

    @invariant()
    def a_message_is_stored_exactly_as_long_as_it_has_rows(self):
        used = self.app.execute("select distinct mail_id from email_queue order by 1").fetchall()
        assert self.app.execute("select id from email_mail order by 1").fetchall() == used

    @invariant()
    def lasting_counters_match_the_model(self):
        notes = self.store.notes()
        for name in ("failed", "expired", "uncertain"):
            assert notes.get(f"count {name}", 0) == self.counts[name]


TestQueue = Queue.TestCase
TestQueue.settings = settings(max_examples=100, stateful_step_count=50)
