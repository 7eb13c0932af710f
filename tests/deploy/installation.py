"""What install.sh puts under a prefix, run by the users that it made there. This host gains no accounts or files."""

import os
import stat

from harness.daemon import ROOT, clean_environment
from harness.ports import HOST
from shipped import run

USERS = {"app": 61001, "stranger": 61002}
RELAY_LOGIN = {"server@example.com": "correct horse"}


class Installation:
    """Starts as an empty host with the accounts in USERS."""

    def __init__(self, prefix, wheels):
        self.prefix = prefix
        self.wheels = wheels
        self.program = prefix / "usr/local/bin/mailqueued"
        self.launcher = prefix / "opt/mailqueued/bin/sendmail"
        self.config = prefix / "etc/mailqueued.toml"
        self.password = prefix / "etc/mailqueued/relay-password"
        self.database = prefix / "var/lib/mailqueued/queue.db"
        self.private = prefix / "var/lib/mailqueued-private"
        self.socket = prefix / "run/mailqueued/smtp.sock"
        self.units = prefix / "usr/local/lib/systemd/system"
        self.socket.parent.mkdir(parents=True)
        (prefix / "etc").mkdir()
        (prefix / "etc/passwd").write_text("".join(f"{name}:x:{n}:{n}::/:/bin/sh\n" for name, n in USERS.items()))
        (prefix / "etc/group").write_text("".join(f"{name}:x:{n}:\n" for name, n in USERS.items()))

    def install(self, *options, checkout=ROOT, **run_options):
        """Another checkout fetches its own wheels, as it may use another Python."""
        offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.wheels)} if checkout == ROOT else {}
        env = clean_environment() | offline
        return run(checkout / "deploy/install.sh", "--prefix", self.prefix, *options, env=env, **run_options)

    def as_user(self, name):
        """The start of a command line that runs as this user, with the groups that a login would give."""
        ((uid, gid),) = [entry[2:4] for entry in self._accounts("passwd") if entry[0] == name]
        groups = [gid, *(entry[2] for entry in self._accounts("group") if name in entry[3].split(","))]
        return ["setpriv", "--reuid", uid, "--regid", gid, "--groups", ",".join(groups), "--no-new-privs"]

    def uid(self, name):
        return int(run(*self.as_user(name), "id", "-u").stdout)

    def sendmail(self, recipient):
        """Through the link, as a user who can reach neither the queue nor the secrets."""
        command = [*self.as_user("stranger"), self.prefix / "usr/sbin/sendmail", "-f", "cron@example.com", recipient]
        found = {"MAILQUEUED_CONFIG": str(self.config), "MAILQUEUED_INGRESS_LISTEN": f"unix:{self.socket}"}
        run(*command, input="Subject: Report\n\nAll is well.\n", env={"PATH": "/usr/bin:/bin"} | found, cwd="/")

    def can_read(self, user, path):
        assert path.exists()
        return run(*self.as_user(user), "test", "-r", path, check=False).returncode == 0

    def service(self, make_daemon, make_relay):
        """A daemon, not yet started, of the installed program, config and user; and the relay that it logs in to."""
        relay = make_relay(users=RELAY_LOGIN)
        return self.daemon(make_daemon, relay.port), relay

    def daemon(self, make_daemon, relay_port):
        self.password.write_text(*RELAY_LOGIN.values())
        overrides = {
            "MAILQUEUED_RELAY_HOST": HOST,
            "MAILQUEUED_RELAY_PORT": str(relay_port),
            "MAILQUEUED_RELAY_TLS": "none",
            "MAILQUEUED_METRICS_LISTEN": f"{HOST}:0",
        }
        daemon = make_daemon(start=False, program=[self.program], prefix=self.as_user("mailqueued"), env=overrides)
        daemon.config_path = self.config
        daemon.config["queue"]["path"] = self.database
        return daemon

    def snapshot(self):
        """The mode, owner and content of everything outside the virtual environment."""

        def describe(path):
            status = path.lstat()
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            return stat.filemode(status.st_mode), status.st_uid, status.st_gid, content

        paths = (path for path in self.prefix.rglob("*") if self.prefix / "opt/mailqueued" not in path.parents)
        return {str(path.relative_to(self.prefix)): describe(path) for path in paths}

    def _accounts(self, file):
        return [line.split(":") for line in (self.prefix / "etc" / file).read_text().splitlines()]
