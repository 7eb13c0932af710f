"""A private Postfix instance that takes mail on one loopback port and relays it to another. Needs root.

    with Postfix(relay_port=sink_port, settings={"in_flow_delay": 0}) as postfix:
        smtplib.SMTP("127.0.0.1", postfix.port)

It shares only the programs with the system's Postfix. The benchmark uses this module, so it must not import pytest.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from harness.ports import HOST, free_port, is_listening
from harness.process import Process

HOSTNAME = "postfix.test"
IMPORTED = "MAIL_CONFIG MAIL_DEBUG MAIL_LOGTAG TZ LANG=C POSTLOG_SERVICE POSTLOG_HOSTNAME"

SERVICES = """\
pickup   unix       n - n 60    1 pickup
cleanup  unix       n - n -     0 cleanup
qmgr     unix       n - n 300   1 qmgr
tlsmgr   unix       - - n 1000? 1 tlsmgr
rewrite  unix       - - n -     - trivial-rewrite
bounce   unix       - - n -     0 bounce
defer    unix       - - n -     0 bounce
trace    unix       - - n -     0 bounce
flush    unix       n - n 1000? 0 flush
proxymap unix       - - n -     - proxymap
smtp     unix       - - n -     - smtp
relay    unix       - - n -     - smtp
showq    unix       n - n -     - showq
error    unix       - - n -     - error
retry    unix       - - n -     - error
discard  unix       - - n -     - discard
anvil    unix       - - n -     1 anvil
scache   unix       - - n -     1 scache
tlsproxy unix       - - n -     0 tlsproxy
postlog  unix-dgram n - n -     1 postlogd
"""


class Postfix(Process):
    """start(), stop() and restart() keep the port and the queue. close() also removes the folder.

    relay_port   where all mail goes, on 127.0.0.1
    settings     main.cf settings, which override those made here
    certificate  a harness.tls.Certificate: demand STARTTLS
    users        {name: password}: demand AUTH PLAIN or LOGIN (needs saslpasswd2)
    parent       where to make the folder; the postfix user must be able to reach it, which rules out tmp_path
    env          more environment variables for its daemons, such as a SlowDisk's
    """

    def __init__(self, relay_port, settings=None, *, certificate=None, users=None, parent=None, env=None):
        self.port = free_port()
        self.certificate = certificate
        self.users = users or {}
        self.env = env or {}
        self.folder = Path(tempfile.mkdtemp(prefix="postfix-", dir=parent))
        self.config_folder = self.folder / "etc"
        super().__init__(self.folder / "mail.log")
        try:
            self._install(relay_port, settings or {})
        except BaseException:
            self.close()
            raise

    def start(self):
        master = Path(self.run("postconf", "-h", "daemon_directory").strip(), "master")
        self.spawn([master, "-c", self.config_folder], env=os.environ | self.env)
        self.wait_until_started(lambda: is_listening(self.port))
        return self

    def close(self):
        super().close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, program, *arguments):
        """Run a Postfix command on this instance, as in run("postqueue", "-f"), and return its output."""
        done = subprocess.run([program, "-c", self.config_folder, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, f"{program} failed: {done.stderr}\n{self.log_tail()}"
        return done.stdout

    def queue(self):
        """The mail that Postfix still holds, as `postqueue -j` gives it."""
        return [json.loads(line) for line in self.run("postqueue", "-j").splitlines()]

    def settings(self, **overrides):
        """The [[relay]] table that makes mailqueued send here."""
        table = {"host": HOST, "port": self.port, "tls": "none"}
        if self.certificate:
            table |= {"tls": "starttls", "ca_file": self.certificate.ca_file}
        if self.users:
            table["username"], table["password"] = next(iter(self.users.items()))
        return table | overrides

    def _install(self, relay_port, overrides):
        for folder in (self.folder, self.config_folder, self.folder / "queue"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        main = self._base_settings(relay_port)
        if self.certificate:
            main |= {
                "smtpd_tls_security_level": "encrypt",
                "smtpd_tls_cert_file": self.certificate.cert_file,
                "smtpd_tls_key_file": self.certificate.key_file,
                "smtpd_tls_loglevel": 1,
            }
        if self.users:
            main |= self._install_users()
        if self.env:
            # Each Postfix program drops the variables that are not named here.
            main["import_environment"] = " ".join([IMPORTED, *self.env])
        main |= overrides
        (self.config_folder / "main.cf").write_text("".join(f"{key} = {value}\n" for key, value in main.items()))
        (self.config_folder / "master.cf").write_text(f"{HOST}:{self.port} inet n - n - - smtpd\n{SERVICES}")
        # Postfix waits for a main.cf that is only seconds old to settle.
        os.utime(self.config_folder / "main.cf", (0, 0))
        self.run("postfix", "check")  # makes the queue and data folders

    def _base_settings(self, relay_port):
        return {
            "compatibility_level": "3.6",
            "queue_directory": self.folder / "queue",
            "data_directory": self.folder / "data",
            "maillog_file": self.log_path,
            "maillog_file_prefixes": self.folder,
            "myhostname": HOSTNAME,
            "inet_interfaces": HOST,
            "inet_protocols": "ipv4",
            "mynetworks": "127.0.0.0/8",
            "mydestination": "",
            "alias_maps": "",
            "alias_database": "",
            "local_recipient_maps": "",
            "relayhost": f"[{HOST}]:{relay_port}",
            "smtp_dns_support_level": "disabled",
            "smtpd_peername_lookup": "no",
            "smtpd_relay_restrictions": "permit_mynetworks, reject",
        }

    def _install_users(self):
        """Make a Cyrus password database, and return the settings that demand a login from it."""
        folder = self.config_folder / "sasl"
        folder.mkdir()
        folder.chmod(0o755)
        database = folder / "sasldb2"
        for name, password in self.users.items():
            realm = [] if "@" in name else ["-u", HOSTNAME]
            subprocess.run(
                ["saslpasswd2", "-c", "-p", "-f", database, *realm, name], input=password.encode(), check=True
            )
        config = folder / "smtpd.conf"
        config.write_text(
            f"pwcheck_method: auxprop\nauxprop_plugin: sasldb\nmech_list: PLAIN LOGIN\nsasldb_path: {database}\n"
        )
        for path in (database, config):
            path.chmod(0o640)
            shutil.chown(path, group="postfix")
        return {
            "cyrus_sasl_config_path": folder,
            "smtpd_sasl_auth_enable": "yes",
            "smtpd_sasl_local_domain": HOSTNAME,
            "smtpd_relay_restrictions": "permit_sasl_authenticated, reject",
        }
