"""The real mailqueued process, with a folder, config and database of its own.

daemon = make_daemon(relay, {"queue": {"retry_delay": "200ms"}})
daemon.send(to="b@example.org")
daemon.wait_for_event("sent", to="b@example.org")
assert daemon.rows() == []
"""

import ast
import compileall
import contextlib
import importlib
import json
import operator
import os
import re
import smtplib
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import apsw
from prometheus_client.parser import text_string_to_metric_families

from harness import web
from harness.ports import HOST, free_port
from harness.process import TIMEOUT, Process

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = (sys.executable, str(ROOT / "tests" / "harness" / "mailqueued"))
compileall.compile_file(ROOT / "mailqueued.py", quiet=2)  # Or each of thousands of starts would compile it.
SENDER = "app@example.com"
RECIPIENT = "user@example.org"

LOG_FIELD = re.compile(r'(\w+)=("(?:\\.|[^"\\])*"|\S*)')


def clean_environment():
    """This process's environment, less what would configure mailqueued."""
    ours = ("MAILQUEUED_", "LISTEN_", "WATCHDOG_", "NOTIFY_SOCKET")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def patched(source):
    """A `program` that runs `source` between importing mailqueued and calling its main().

    It may assign only to names that mailqueued has. A setting for a name that has gone would otherwise do nothing.
    """
    for node in ast.walk(ast.parse(textwrap.dedent(source))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            owner, _, name = ast.unparse(node).partition(".")
            if owner == "mailqueued":
                operator.attrgetter(name)(importlib.import_module(owner))
    lines = ["import sys", f"sys.path.insert(0, {str(ROOT)!r})", "import mailqueued", textwrap.dedent(source)]
    return (sys.executable, "-c", "\n".join([*lines, "sys.exit(mailqueued.main())"]))


def parse_log_line(line):
    return {key: json.loads(value) if value.startswith('"') else value for key, value in LOG_FIELD.findall(line)}


def to_toml(config):
    """Write {section: table, or list of tables}. A key whose value is None is left out."""

    def pairs(table):
        return [f"{json.dumps(key)} = {literal(value)}" for key, value in table.items() if value is not None]

    def literal(value):
        if isinstance(value, dict):
            return "{" + ", ".join(pairs(value)) + "}"
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(literal, value)) + "]"
        return json.dumps(value, ensure_ascii=False, default=str)

    lines = []
    for section, content in config.items():
        if isinstance(content, dict):
            lines += [f"[{section}]", *pairs(content)]
        else:
            for table in content:
                lines += [f"[[{section}]]", *pairs(table)]
    return "\n".join(lines) + "\n"


def make_launcher(script, module, *, with_libraries=True):
    """Write `sendmail` as the installer does, but for a module that lies apart from its libraries."""
    libraries = [sysconfig.get_path("purelib"), sysconfig.get_path("platlib")] if with_libraries else []
    subprocess.run([sys.executable, ROOT / "deploy/make_launcher.py", script, module, *libraries], check=True)


class Daemon(Process):
    """Process gives it stop(), kill(), restart(), send_signal(), wait_exit(), wait_for(), log() and `running`.

    relay        a Relay or Postfix, a [[relay]] table, or a list of those
    config       {section: {key: value}}, laid over the defaults key by key
    fixed_ports  keep the default listeners' ports across restarts; otherwise they are port 0
    program      the command that runs mailqueued
    prefix       a wrapper for `serve` alone, such as ["strace", "-f", "-o", path]
    env          more environment variables, for `serve` and the other commands

    The last three are attributes, which may be changed between starts.
    """

    def __init__(self, folder, relay=(), config=None, *, fixed_ports=False, program=PROGRAM, prefix=(), env=None):
        folder.mkdir(parents=True, exist_ok=True)
        super().__init__(folder / "mailqueued.log")
        self.folder = folder
        self.config_path = folder / "mailqueued.toml"
        self.program = program
        self.prefix = prefix
        self.env = env or {}
        self._events = []
        self._parsed_bytes = 0
        self._first_event_of_run = 0
        smtp_port, metrics_port = (free_port(), free_port()) if fixed_ports else (0, 0)
        self.config = {
            "queue": {"path": folder / "queue" / "queue.db"},
            "ingress": {"listen": [f"{HOST}:{smtp_port}"]},
            "metrics": {"listen": f"{HOST}:{metrics_port}"},
        }
        self.configure(**{"relay": relay} | (config or {}))

    def configure(self, **sections):
        """Change the config file, as in configure(queue={"max_tries": 1}). `relay` is replaced whole."""
        for section, content in sections.items():
            if section == "relay":
                relays = content if isinstance(content, list | tuple) else [content]
                self.config["relay"] = [relay if isinstance(relay, dict) else relay.settings() for relay in relays]
            else:
                self.config[section] = self.config.get(section, {}) | content
        self.config_path.write_text(to_toml(self.config), encoding="utf-8")

    # Running it

    def start(self, *arguments, wait=True, **popen_options):
        """Run `serve` with these arguments, and wait for its `ready` event unless `wait` is false."""
        self._first_event_of_run = len(self.events())
        command = [*self.prefix, *self.program, "--config", self.config_path, "serve", *arguments]
        self.spawn(command, env=self._base_environment(), **popen_options)
        if wait:
            self.wait_until_started(lambda: self.events("ready", this_run=True))
        return self

    def environment(self):
        """The environment in which a command, or a program that calls sendmail, finds this daemon."""
        found = {"MAILQUEUED_CONFIG": str(self.config_path)}
        if self.running and self.config["ingress"]["listen"] == [f"{HOST}:0"] and self.addresses():
            found["MAILQUEUED_INGRESS_LISTEN"] = self.addresses()[0]
        return found | self._base_environment()

    def run(self, *arguments, input="", check=True, env=None, timeout=60, **run_options):
        """Run a command and return its CompletedProcess. Output is bytes if `input` is, else text."""
        done = subprocess.run(
            [*self.program, *map(str, arguments)],
            input=input,
            text=isinstance(input, str),
            capture_output=True,
            env=self.environment() | (env or {}),
            timeout=timeout,
            **run_options,
        )
        assert done.returncode == 0 or not check, f"{arguments} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
        return done

    def sendmail(self, *arguments, **options):
        return self.run("sendmail", *arguments, **options)

    def _base_environment(self):
        return clean_environment() | {"XDG_STATE_HOME": str(self.folder / "state")} | self.env

    # Its log

    def events(self, event=None, *, this_run=False, **fields):
        """The log's lines as dicts of strings: all, or those of one event, with these field values."""
        with self.log_path.open("rb") as log:
            log.seek(self._parsed_bytes)
            *lines, _unfinished = log.read().split(b"\n")
        self._parsed_bytes += sum(len(line) + 1 for line in lines)
        self._events += [parse_log_line(line.decode(errors="replace")) for line in lines if line.startswith(b"time=")]
        wanted = {key: str(value) for key, value in fields.items()} | ({"event": event} if event else {})
        candidates = self._events[self._first_event_of_run if this_run else 0 :]
        return [found for found in candidates if wanted.items() <= found.items()]

    def wait_for_event(self, event, count=1, timeout=TIMEOUT, **fields):
        """Wait until events(event, **fields) has `count` entries, and return the last of them."""
        __tracebackhide__ = True
        return self.wait_for(lambda: self.events(event, **fields)[count - 1 :], timeout)[0]

    def addresses(self, kind="smtp"):
        """Where the latest run listens, as logged. `kind` is smtp, tls, unix or metrics."""
        return [event["address"] for event in self.events("listening", this_run=True, kind=kind)]

    def port_of(self, kind):
        return int(self.wait_for(lambda: self.addresses(kind))[0].rpartition(":")[2])

    @property
    def port(self):
        return self.port_of("smtp")

    @property
    def metrics_port(self):
        return self.port_of("metrics")

    # Mail in

    def smtp(self):
        """An smtplib client that has said EHLO. Use it in a `with`."""
        client = smtplib.SMTP(HOST, self.port, local_hostname="client.test", timeout=TIMEOUT)
        client.ehlo()
        return client

    def send(self, message=None, *, sender=SENDER, to=RECIPIENT, subject="Hello", body="Hello.", options=()):
        """Submit `message` (bytes go as they are), or a plain one, to one address or a list. Return the queue id.

        Any refusal raises an smtplib exception. `options` are the parameters of MAIL.
        """
        recipients = [to] if isinstance(to, str) else to
        if message is None:
            text = f"From: {sender or SENDER}\nTo: {recipients[0]}\nSubject: {subject}\n\n{body}\n"
            message = re.sub(r"\r?\n", "\r\n", text).encode()
        with contextlib.closing(self.smtp()) as client:
            code, reply = client.mail(sender, options)
            if code != 250:
                raise smtplib.SMTPSenderRefused(code, reply, sender)
            for recipient in recipients:
                code, reply = client.rcpt(recipient)
                if code != 250:
                    raise smtplib.SMTPRecipientsRefused({recipient: (code, reply)})
            code, reply = client.data(message)
            if code != 250:
                raise smtplib.SMTPDataError(code, reply)
        return int(re.search(rb"queued as (\d+)", reply)[1])

    def insert(self, **columns):
        """Queue a mail by SQL, with plain values for Daisy's four columns unless given. Return its id."""
        row = {"from_address": SENDER, "to_address": RECIPIENT, "subject": "Hello", "message": "Hello."} | columns
        statement = f"insert into email_queue ({', '.join(row)}) values ({', '.join('?' * len(row))}) returning id"
        return self.sql(statement, *row.values())[0]["id"]

    # Its database

    @property
    def database(self):
        return Path(self.config["queue"]["path"])

    def connect(self):
        """An apsw connection of the caller's own, as for holding a lock. It never creates the database."""
        connection = apsw.Connection(str(self.database), flags=apsw.SQLITE_OPEN_READWRITE)
        connection.set_busy_timeout(TIMEOUT * 1000)
        return connection

    def sql(self, statement, *parameters):
        """Run SQL on a new connection, and return the rows as dicts."""
        with contextlib.closing(self.connect()) as connection:
            cursor = connection.execute(statement, parameters)
            return [dict(zip((name for name, _ in cursor.get_description()), row, strict=True)) for row in cursor]

    def rows(self, **columns):
        """The rows of email_queue in id order: all, or those with these values, as in rows(state="failed")."""
        where = " and ".join(f"{name} is ?" for name in columns) or "1"
        return self.sql(f"select * from email_queue where {where} order by id", *columns.values())

    def states(self):
        """The state of each row, by recipient."""
        return {row["to_address"]: row["state"] for row in self.rows()}

    def wait_for_row(self, timeout=TIMEOUT, **columns):
        """Wait for a row with these values, and return it."""
        __tracebackhide__ = True
        return self.wait_for(lambda: self.rows(**columns), timeout)[0]

    def wait_until_recorded(self, count=1, **fields):
        """Wait for `sent` lines, and then for their rows to go: such a line can come before its commit."""
        __tracebackhide__ = True
        last = self.wait_for_event("sent", count, **fields)
        self.wait_for(lambda: not any(self.rows(id=int(event["id"])) for event in self.events("sent", **fields)))
        return last

    def wait_until_empty(self, timeout=TIMEOUT):
        __tracebackhide__ = True
        self.wait_for(lambda: not self.sql("select 1 from email_queue limit 1"), timeout)

    def shell(self, *statements):
        """Run SQL or dot commands in the sqlite3 shell, and return its output. Call need("sqlite3") first."""
        command = ["sqlite3", "-init", os.devnull, "-bail", "-cmd", f".timeout {TIMEOUT * 1000}", self.database]
        done = subprocess.run([*command, *statements], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    # Its metrics

    def get(self, path):
        """The status and text of a GET on the metrics port."""
        return web.get(self.metrics_port, path)

    def metrics(self):
        """Every sample, keyed as in 'mailqueued_sent_total' or 'mailqueued_queue_messages{state="held"}'."""
        status, text = self.get("/metrics")
        assert status == 200, text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return {_series(sample.name, sample.labels): sample.value for sample in samples}

    def metric(self, name, **labels):
        """One value, as in metric("queue_messages", state="held")."""
        return self.metrics()[_series(f"mailqueued_{name}", labels)]


def _series(name, labels):
    pairs = ",".join(f'{key}="{value}"' for key, value in sorted(labels.items()))
    return f"{name}{{{pairs}}}" if pairs else name
