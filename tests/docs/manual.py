"""Cut pages into their examples, and follow those as a reader would, on a daemon and relays of the test's own."""

import os
import re
import shlex
import subprocess
import tomllib

from harness.ports import HOST


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def sections(text):
    """The text under each second-level heading."""
    return dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", text, re.MULTILINE))


class Reader:
    """Works in the daemon's folder, which also stands for /etc and /etc/mailqueued.

    A line of a script that is a key of `stand_ins` is not run: its function is called in its place.
    """

    def __init__(self, daemon):
        self.daemon = daemon
        self.folder = daemon.folder
        self.stand_ins = {
            "mailqueued serve &": daemon.start,
            "systemctl enable --now mailqueued": daemon.start,
            "systemctl start mailqueued": daemon.start,
            "systemctl stop mailqueued.socket mailqueued.service": daemon.stop,
        }
        (self.folder / "bin").mkdir()
        for name, words in (("mailqueued", ()), ("sendmail", ("sendmail",))):
            command = self.folder / "bin" / name
            command.write_text(f'#!/bin/sh\nexec {shlex.join([*daemon.program, *words])} "$@"\n')
            command.chmod(0o755)

    def configure(self, block, *relays, after=()):
        """Merge a TOML block into the config. Its relays become these, and follow the tables in `after`."""
        config = tomllib.loads(re.sub(r"/etc/(mailqueued/)?", f"{self.folder}/", block))
        tables = config.pop("relay", [])
        for table, relay in zip(tables, relays, strict=True):
            table |= relay.settings(username=table.get("username"), password=None)
            if "password_file" in table:
                relay.users = {table["username"]: "secret"}
                (self.folder / table["password_file"]).write_text("secret\n")
        self.daemon.configure(**config, **({"relay": [*after, *tables]} if tables else {}))

    def run(self, script, **variables):
        """Run a shell block, every command of which must succeed, and return what it prints."""
        output, lines = "", []
        for line in script.splitlines():
            if stand_in := self.stand_ins.get(line.partition(" #")[0].strip()):
                output += self._bash(lines, variables)
                lines = []
                stand_in()
            else:
                lines.append(line)
        return output + self._bash(lines, variables)

    def _bash(self, lines, variables):
        script = "\n".join(lines).replace("//127.0.0.1:2525", f"//{self.daemon.config['ingress']['listen'][0]}")
        assert not re.search(r"systemctl|sudo|/etc/|/var/|--config", script), "it must keep to the test's own daemon"
        path = os.pathsep.join([str(self.folder / "bin"), *os.get_exec_path()])
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.daemon.environment() | {"PATH": path, "PWD": str(self.folder), "no_proxy": HOST} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
        return done.stdout
