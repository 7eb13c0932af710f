"""Rows put in the queue by plain SQL, as another program would."""

import json

from harness.daemon import SENDER

from . import mail

NUMBERS = "with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < ?)"

# These use only the documented columns.
DUE = {}
DEFERRED = {"state": "'deferred'", "retry_count": "1", "last_try_time": "datetime('now')", "error": "'450 Try later'"}
EXPIRED = {
    "state": "'failed'",
    "retry_count": "3",
    "last_try_time": "datetime('now', '-30 days')",
    "error": "'550 No such user'",
}


def insert(daemon, count, kind, size=400):
    """Add `count` different mails in one statement, and return the last id. `kind` maps more columns to SQL."""
    values = {
        "from_address": f"'{SENDER}'",
        "to_address": "'user' || n || '@example.org'",
        "subject": "'Notice ' || n",
        "message": "?",
    } | kind
    [last] = daemon.sql(
        f"{NUMBERS} insert into email_queue ({', '.join(values)}) select {', '.join(values.values())} from numbers; "
        "select last_insert_rowid() as id",
        count,
        text(size),
    )
    return last["id"]


def insert_list(daemon, addresses):
    """Add one newsletter, in that order."""
    daemon.sql(
        "insert into email_queue (from_address, to_address, subject, message) "
        "select ?, value, 'Our newsletter', ? from json_each(?)",
        SENDER,
        text(400),
        json.dumps(addresses),
    )


def insert_history(daemon, count):
    """Add sent mail with the ids 1 to `count`, spread over the last 29 days, with values of a usual length."""
    values = {
        "id": "n",
        "time": f"datetime('now', '-29 days', (n * {29 * 86400 / count}) || ' seconds')",
        "outcome": "'sent'",
        "from_address": f"'{SENDER}'",
        "to_address": "'user' || n || '@example.org'",
        "delivered_to": "'user' || n || '@example.org'",
        "subject": "'Notice ' || n || ' about your order'",
        "message_id": "'<' || lower(hex(randomblob(16))) || '@example.com>'",
        "relay": "'smtp.example.net:587'",
        "reply": "'250 2.0.0 Ok: queued as ' || hex(randomblob(6))",
        "attempts": "1",
    }
    daemon.sql(
        f"{NUMBERS} insert into email_history ({', '.join(values)}) select {', '.join(values.values())} from numbers",
        count,
    )


def text(size):
    return mail.text(size).decode().replace("\r\n", "\n")


def any_up_to(daemon, last_id):
    return bool(daemon.sql("select 1 from email_queue where id <= ? limit 1", last_id))
