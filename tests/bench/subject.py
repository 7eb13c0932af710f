"""mailqueued as it is measured: started as an installed copy would be, with the shipped settings."""

import argparse
import py_compile
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.daemon import ROOT, Daemon, make_launcher
from harness.ports import HOST

from . import mail
from .clients import Command, Connection

ENTRY_POINT = "import sys\nfrom mailqueued import main\nsys.exit(main())\n"


@dataclass(frozen=True)
class Program:
    """A version of mailqueued.py, read once, so that an edit does not reach a comparison that is under way."""

    name: str
    source: bytes

    @classmethod
    def checkout(cls):
        return cls("mailqueued", (ROOT / "mailqueued.py").read_bytes())

    @classmethod
    def find(cls, name):
        """The version in that file, or else in that commit."""
        if Path(name).is_file():
            return cls(name, Path(name).read_bytes())
        shown = subprocess.run(["git", "-C", ROOT, "show", f"{name}:mailqueued.py"], capture_output=True)
        if shown.returncode:
            raise argparse.ArgumentTypeError(f"{name} is not a file, and git says: {shown.stderr.decode().strip()}")
        return cls(name, shown.stdout)

    def install(self, folder):
        """Lay out what pip would, a compiled module and a script that imports it, and return the command."""
        module, script = folder / "mailqueued.py", folder / "entry_point.py"
        module.write_bytes(self.source)
        py_compile.compile(module, doraise=True)
        script.write_text(ENTRY_POINT)
        return sys.executable, str(script)


class MeasuredDaemon(Daemon):
    def port_of(self, kind):
        """From the config, because the log grows too long to parse."""
        address = self.config["ingress"]["listen"][0] if kind == "smtp" else self.config[kind]["listen"]
        return int(address.rpartition(":")[2])

    @property
    def socket_address(self):
        return f"unix:{self.folder / 'smtp.sock'}"

    def linked_sendmail(self):
        """Make the launcher and the link to it, as the installer does."""
        launcher, link = self.folder / "launcher", self.folder / "sendmail"
        make_launcher(launcher, self.folder / "mailqueued.py")
        link.symlink_to(launcher)
        return Command(link, self.environment() | {"MAILQUEUED_INGRESS_LISTEN": self.socket_address})


@contextmanager
def daemon_for(sink, connections=20, *, program=None, env=None, relay=None, **sections):
    """Yield a running daemon that relays to `sink`. `relay` and `sections` add to its config."""
    table = {"host": HOST, "port": sink.port, "tls": "none", "connections": connections} | (relay or {})
    if sink.certificate:
        table |= {"tls": "starttls", "ca_file": sink.certificate.ca_file}
    if sink.login:
        table["username"], table["password"] = sink.login
    with tempfile.TemporaryDirectory(prefix="mailqueued-") as name:
        folder = Path(name)
        command = (program or Program.checkout()).install(folder)
        daemon = MeasuredDaemon(folder, table, fixed_ports=True, program=command, env=env)
        daemon.config["ingress"]["listen"].append(daemon.socket_address)
        for section, content in sections.items():
            daemon.config[section] = daemon.config[section] | content if section in daemon.config else content
        daemon.configure()
        with daemon:
            yield daemon


def check_duplicate_guard(daemon, sink):
    """Make sure that the figures include the guard: a mail submitted twice must be counted, and sent once."""
    twice = mail.well_formed(4096)
    with Connection(daemon.port) as connection:
        connection.send(*twice)
        connection.send(*twice)
    sink.receive(1)
    sink.verify()
    if daemon.metric("duplicates_total") != 1:
        raise RuntimeError("the duplicate guard is not at work")
