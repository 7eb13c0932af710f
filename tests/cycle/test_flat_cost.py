"""What one mail costs does not depend on the backlog. The measure is SQLite's instruction count, not a time."""

import ast
import contextlib
import functools
import inspect
import itertools
import re
import time
import types

import apsw
import pytest

import mailqueued
from mailqueued import News, Outcome, Reply, Step, Verdict

SMALL, LARGE = 2_500, 100_000  # Both fill every batch that the store reads.
RELAYS = """
[[relay]]
name = "main"
host = "127.0.0.1"
rate = "100000/s"
[[relay]]
name = "elsewhere"
host = "127.0.0.1"
senders = ["@elsewhere.example"]
"""

MAIL = {
    **dict.fromkeys(["accepted", "size", "eight_bit", "is_report"], "0"),
    **dict.fromkeys(["message_id", "head", "body"], "cast('x' as blob)"),
    "recipients": "2",
}
NEWSLETTER = {
    "daemon_writes": "-1",
    "mail_id": "n",
    "from_address": "'news@example.com'",
    "sender": "'news@example.com'",
    "to_address": "'user' || n || '@example.org'",
    "subject": "'News'",
    "lane": "'1 0 *'",
    "turn": "n",
}
ELSEWHERE = {"lane": "'1 0 @elsewhere.example'"}
TRIED = {"retry_count": "1", "last_try_time": "datetime('now')", "due": "unixepoch() + 600", "attempts": "1"}
UNPLACED = dict.fromkeys(["lane", "sender", "turn"], "null")
OWN_SENDERS = dict.fromkeys(["from_address", "sender"], "'bounce-' || n || '@example.com'")
BACKLOGS = {
    "one flow": {},
    "one mail": {"mail_id": "1"},
    "many flows": {"subject": "'Order ' || n"},
    "many senders": OWN_SENDERS,
    "low priority": {"lane": "'2 0 *'"},
    "for another relay": ELSEWHERE,
    "backing off": TRIED | {"lane": "''"},
    "deferred": TRIED | {"state": "'deferred'"},
    "deferred and due": TRIED | {"state": "'deferred'", "due": "0"},
    "failed": TRIED | {"state": "'failed'"},
    "failed and unreported": TRIED | {"state": "'failed'", "report_due": "0"},
    "struck by an outage": TRIED | {"state": "'deferred'", "outage": "1"},
    "struck by another relay's outage": TRIED | ELSEWHERE | {"state": "'failed'", "outage": "1"},
    "held": {"state": "'held'"},
    "scheduled": {"state": "'scheduled'", "due": "unixepoch() + 600", "send_after": "datetime('now', '+1 day')"},
    "not yet placed": UNPLACED,
    "not yet made into mail": UNPLACED | {"mail_id": "null", "message": "'Hi'"},
    "not yet made into mail, in many flows": UNPLACED | {"mail_id": "null", "subject": "'Order ' || n"},
}
RECORDS = {
    "email_history": {"id": "-n", "time": "datetime('now')", "outcome": "'sent'"},
    "email_seen": {"id": "-n", "time": "unixepoch()", "digest": "randomblob(16)", "recipient": "x'00'"},
    "email_repeat": {"time": "unixepoch()", "digest": "randomblob(12)"},
    "email_offer": {"time": "unixepoch() + 600", "relay": "'elsewhere'", "recipients": "1"},
    "email_kept": {"id": "-n", "time": "unixepoch() + 600"},
}


class Queue:
    """A store and its scheduler, with the steps that the daemon repeats for each mail or at each look."""

    def __init__(self, folder):
        folder.mkdir()
        (folder / "mailqueued.toml").write_text(f'[queue]\npath = "queue.db"\nrepeat_limit = "9/h"\n{RELAYS}')
        router = mailqueued.Router(mailqueued.load_settings(folder / "mailqueued.toml", {}))
        apsw.connection_hooks.append(hook := functools.partial(setattr, self, "sqlite"))
        try:
            self.store = mailqueued.Store(router, has_lock=True)
        finally:
            apsw.connection_hooks.remove(hook)
        self.store.execute("pragma synchronous = off; pragma cache_size = -100000")
        self.store.begin()
        stopped_clock = types.SimpleNamespace(time=functools.cache(time.time), monotonic=lambda: 1000)
        self.scheduler = mailqueued.Scheduler(self.store, stopped_clock, lambda events: None)
        self.scheduler.configure(router, self.store)
        self.scheduler.is_paused = False
        self.relay, elsewhere = self.scheduler.relays
        self.relay.learn(News.CONNECTED)
        elsewhere.learn(News.NEEDS_A_PAUSE)

    def close(self):
        self.store.close()

    def fill(self, table, columns, rows):
        self.store.execute(
            f"with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < {rows}) "
            f"insert into {table} ({', '.join(columns)}) select {', '.join(columns.values())} from numbers"
        )

    def accept(self, sender, subject):
        raw = f"Message-ID: <{time.time_ns()}@example.com>\r\nDate: today\r\nSubject: {subject}\r\n\r\nHi\r\n".encode()
        recipients = [f"{name}-{subject}@example.org" for name in "ab"]
        self.store.accept(mailqueued.prepare(raw, sender, recipients, trace="", host="", now=time.time()), "test")

    def offer(self, outcome):
        [job] = self.scheduler.claim(self.relay, 1)
        job.rcpt_to = {id: row.mailbox for id, row in job.rows.items()}
        job.outcomes = dict.fromkeys(job.rows, outcome)
        assert self.store.fence(list(job.rows))
        self.scheduler.finish(self.relay, job)()

    def look(self):
        self.store.notes()
        self.scheduler.look(self.store)
        self.scheduler.has_work(self.store, self.relay)
        self.store.has_unplaced()

    def do_chores(self):
        self.store.unreported(time.time())
        for chore in self.scheduler.chores(self.store, shortfall=10**12):
            chore.act(chore.find(self.store))

    def steps(self):
        refused = mailqueued.judge(Reply(554, ("No",)), Step.MAIL)
        return {
            "recovery": lambda: self.store.recover(time.time()),
            "accepting": lambda: [
                self.accept(f"{to}@example.com", n) for to in ("app", "news") for n in ("News", *"123")
            ],
            "looking": self.look,
            "the intake": lambda: self.scheduler.claim_unplaced(40, has_room=True),
            "sending": lambda: self.offer(Outcome(Verdict.SENT, "250 OK", Step.DOT, 250)),
            "a run and its probe": lambda: [self.offer(refused) for _ in range(4)],
            "chores": self.do_chores,
            "looking during a stop": self.look,
        }

    def cost(self, step):
        tens = []
        self.sqlite.set_progress_handler(lambda: bool(tens.append(1)), 10)
        step()
        return 10 * len(tens)


def assert_flat(tmp_path, **tables):
    costs = []
    for rows in (SMALL, LARGE):
        with contextlib.closing(Queue(tmp_path / str(rows))) as queue:
            for table, columns in tables.items():
                queue.fill(table, columns, rows)
            costs.append({name: queue.cost(step) for name, step in queue.steps().items()})
            assert queue.relay.stops
    small, large = costs
    assert small["sending"] > 0
    assert {step: (small[step], cost) for step, cost in large.items() if cost > 1.2 * small[step] + 200} == {}


@pytest.mark.parametrize("columns", BACKLOGS.values(), ids=BACKLOGS)
def test_a_backlog_adds_no_work_to_any_step(tmp_path, columns):
    assert_flat(tmp_path, email_mail=MAIL, email_queue=NEWSLETTER | columns)


@pytest.mark.parametrize("table", RECORDS)
def test_records_of_past_mail_add_no_work_to_any_step(tmp_path, table):
    assert_flat(tmp_path, **{table: RECORDS[table]})


@pytest.mark.parametrize("report", [{"report_due": "1"}, {"report_id": "7"}], ids=["report due", "report sent"])
def test_a_retry_costs_no_more_for_each_row_if_one_mail_has_many(tmp_path, report):
    costs = []
    for rows in (100, 1000):
        with contextlib.closing(Queue(tmp_path / str(rows))) as queue:
            queue.fill("email_queue", NEWSLETTER | TRIED | report | {"state": "'failed'", "mail_id": "1"}, rows)
            retry = functools.partial(queue.store.execute, "update email_queue set retry_count = 0")
            costs.append(queue.cost(retry) / rows)
    assert 0 < costs[1] < 1.2 * costs[0]


# These run only at a start, with new settings or after a jump of the clock, or read few rows all the same.
MAY_SCAN = re.compile(
    r"FROM queue_note$|FROM email_offer WHERE relay|SET lane = NULL WHERE lane NOTNULL|SET time = :now|DESC LIMIT"
    r"|FROM sqlite_sequence"
)


def statements_of_the_store():
    """Each whole statement in its source, but for the few that are put together from a method's own variables."""
    for kind in itertools.takewhile(lambda kind: kind is not mailqueued.Database, mailqueued.Store.__mro__):
        names = {**vars(mailqueued), **vars(kind), "self": mailqueued.Store}
        tree = ast.parse(inspect.getsource(kind))
        parts = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant | ast.JoinedStr) and node not in parts:
                with contextlib.suppress(NameError):
                    text = str(eval(compile(ast.Expression(node), "", "eval"), names))
                    yield from filter(re.compile("SELECT|INSERT|UPDATE|DELETE").match, map(str.strip, text.split(";")))


def test_no_other_statement_of_the_store_reads_or_sorts_a_whole_table(tmp_path):
    """This covers those that the steps above do not reach."""
    statements = list(statements_of_the_store())
    assert len(statements) > 50
    with contextlib.closing(Queue(tmp_path / "empty")) as queue:
        scanning = {
            sql
            for sql in statements
            for values in [dict.fromkeys(re.findall(r":(\w+)", sql)) or [None] * sql.count("?")]
            for *_, step in queue.sqlite.execute(f"explain query plan {sql}", values)
            if re.match("SCAN (?!CONSTANT|.* VIRTUAL TABLE)|USE TEMP|.* AUTOMATIC", step)
        }
    assert scanning
    assert [sql for sql in scanning if not MAY_SCAN.search(sql)] == []
