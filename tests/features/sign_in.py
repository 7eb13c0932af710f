"""The `authorize` command as a user meets it, and the user's browser."""

import contextlib
import http.client
import re
import subprocess
import tempfile
import urllib.parse
from pathlib import Path

from harness.ports import HOST
from harness.process import TIMEOUT, wait_for

MAILBOX = "app@example.com"


def visit(url):
    """GET a loopback address, and return the status, where it redirects to, and the text."""
    parts = urllib.parse.urlsplit(url)
    assert parts.hostname in (HOST, "localhost"), url
    with contextlib.closing(http.client.HTTPConnection(HOST, parts.port, timeout=TIMEOUT)) as connection:
        connection.request("GET", f"{parts.path or '/'}?{parts.query}")
        response = connection.getresponse()
        return response.status, response.getheader("Location"), response.read().decode()


class Authorize:
    """Runs inside a `with`, by which time it has printed its `url`."""

    def __init__(self, daemon, *arguments, program=None, stdin=subprocess.PIPE):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*(program or daemon.program), "authorize", *map(str, arguments)]
        streams = {"stdin": stdin, "stdout": self._file, "stderr": self._file}
        command = ["env", "--default-signal=INT", *command]  # A test run in the background inherits it as ignored.
        self.process = subprocess.Popen(command, env=daemon.environment(), text=True, **streams)

    def __enter__(self):
        try:
            self.url = self.wait_for_output(r"http\S+/authorize\?\S+(?=\s)")[0]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self._file, contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()

    @property
    def output(self):
        return Path(self._file.name).read_text()

    def wait_for_output(self, pattern):
        wait_for(
            lambda: re.search(pattern, self.output) or self.process.poll() is not None, explain=lambda: self.output
        )
        match = re.search(pattern, self.output)
        assert match, self.output
        return match

    def sign_in(self):
        """Open the URL, and return the address that the provider sends the browser on to."""
        status, address, text = visit(self.url)
        assert status == 302, text
        return address

    def paste(self, text):
        print(text, file=self.process.stdin, flush=True)

    def answer(self, way, address):
        (visit if way == "loopback" else self.paste)(address)

    def wait_exit(self):
        wait_for(lambda: self.process.poll() is not None, explain=lambda: self.output)
        assert "Traceback" not in self.output
        return self.process.returncode

    def complete(self, way="loopback"):
        self.answer(way, self.sign_in())
        assert self.wait_exit() == 0, self.output
        return self


def deliver(daemon):
    daemon.wait_for_event("sent", id=daemon.send())


def deliver_with_new_token(daemon, mailbox):
    """End the access token and its connection, so that the mail needs the refresh token."""
    mailbox.tokens.clear()
    mailbox.drop_connections()
    deliver(daemon)


def token_dir(daemon):
    """The default."""
    return Path(f"{daemon.database.parent}-private")


def files_with(secrets, folder):
    """The files under a folder that hold any of the secrets."""
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(secret.encode() in path.read_bytes() for secret in secrets)]
