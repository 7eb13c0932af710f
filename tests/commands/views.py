"""What the viewing commands print, as data."""

import json
import re


def objects(daemon, command, *filters):
    return [json.loads(line) for line in daemon.run(command, "--json", *filters).stdout.splitlines()]


def ids(daemon, command, *filters):
    return [row["id"] for row in objects(daemon, command, *filters)]


def status(daemon):
    return json.loads(daemon.run("status", "--json").stdout)


def table(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def changed(daemon, *arguments):
    """Run a command, and return the number of rows that it says it changed."""
    return int(re.search(r"\d+", daemon.run(*arguments, check=False).stdout)[0])


def deliver(daemon, *arguments, **options):
    """Send a mail to one recipient, wait until the relay has it, and return its id."""
    row_id = daemon.send(*arguments, **options)
    daemon.wait_for_event("sent", id=row_id)
    return row_id
