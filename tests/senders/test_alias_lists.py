"""Aliases that are lists, chains or /dev/null, and keys that are addresses or domains."""

import pytest
from harness.daemon import Daemon
from harness.relay import Relay
from senders.ways import HEAD, delivered, failure, submit

A, B, C = "a@example.org", "b@example.org", "c@example.org"
MESSAGE = b"Subject: x\r\n\r\nHi\r\n"

ALIASES = {
    "list": [A, B],
    "commas": f"{A}, Bo <{B}>",
    "chain": "Link",
    "link": ["list", C],
    "diamond": ["list", "commas", "a@EXAMPLE.org"],
    "partly": ["/dev/null", A],
    "self": ["self", A],
    "root": C,
    "root@nas.lan": A,
    "@nas.lan": B,
    "to-nas": "admin@nas.lan",
    "keep@example.com": ["keep@example.com", A],
    "@example.net": "all@example.net",
    "stray": "unknown",
    "*": "rest@example.org",
}


@pytest.fixture(scope="module")
def aliased(tmp_path_factory):
    with Relay() as relay, Daemon(tmp_path_factory.mktemp("aliased"), relay, {"aliases": ALIASES}) as daemon:
        yield daemon, relay


@pytest.mark.parametrize(
    ("names", "mailboxes"),
    [
        ("list", [A, B]),
        ("commas", [A, B]),
        ("chain", [A, B, C]),
        ("diamond", [A, B]),
        (f"list, chain, root, {A}", [A, B, C]),
        ("partly", [A]),
        ("self", [A]),
        ("ROOT@NAS.lan", [A]),
        ("other@nas.lan", [B]),
        ("to-nas", [B]),
        ("root@sub.nas.lan", ["root@sub.nas.lan"]),
        ("root@example.com", ["root@example.com"]),
        ("keep@example.com", [A, "keep@example.com"]),
        ("x@example.net, all@example.net", ["all@example.net"]),
        ("stray", ["rest@example.org"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("way", ["smtp", "sql"])
def test_each_mailbox_that_the_names_lead_to_gets_one_copy(aliased, way, names, mailboxes):
    daemon, relay = aliased
    relay.mails.clear()
    if way == "smtp":
        daemon.send(to=names.split(", "))
    else:
        submit(daemon, way, MESSAGE, to=names)
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == mailboxes


def test_to_names_the_mailboxes_of_a_list(aliased):
    daemon, relay = aliased
    relay.mails.clear()
    daemon.send(b"To: Admins <list>\r\nCc: root@nas.lan\r\n\r\nHi\r\n", to="list")
    message = delivered(daemon, relay)[0].message
    assert (message["To"], message["Cc"]) == (f"{A}, {B}", A)


def test_a_variable_may_hold_a_list(make_daemon, relay):
    daemon = make_daemon(relay, env={"MAILQUEUED_ALIASES_ROOT": f"{A},{B}"})
    daemon.send(to="root")
    assert delivered(daemon, relay)[0].recipients == [A, B]


def refuse(relay, address, reply):
    return relay.fault("rcpt", reply, when=lambda session: session.recipient == address)


def test_each_target_has_its_own_row_and_outcome(make_daemon, relay, way):
    refuse(relay, B, "550 5.1.1 No such user")
    refuse(relay, C, "450 4.2.0 Mailbox busy")
    daemon = make_daemon(relay, {"aliases": {"root": [A, B, C]}})
    submit(daemon, way, MESSAGE, to="root")
    for event, mailbox in {"sent": A, "failed": B, "deferred": C}.items():
        daemon.wait_for_event(event, to="root", delivered_to=mailbox)
    daemon.wait_for(lambda: sorted(row["state"] for row in daemon.rows()) == ["deferred", "failed"])
    relay.clear_faults()
    daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == [A, B, C]
    history = daemon.sql("select to_address, delivered_to, outcome from email_history order by delivered_to")
    assert [tuple(row.values()) for row in history] == [("root", mailbox, "sent") for mailbox in (A, B, C)]


def test_dev_null_discards_the_mail_and_leaves_a_record(make_daemon, relay, way):
    daemon = make_daemon(relay, {"aliases": {"nobody": "/dev/null", "*": A}})
    submit(daemon, way, MESSAGE, to="nobody")
    daemon.wait_for_event("discarded", to="nobody")
    daemon.wait_until_empty()
    assert daemon.sql("select to_address, outcome from email_history") == [
        {"to_address": "nobody", "outcome": "deleted"}
    ]
    assert relay.mails == []


@pytest.mark.parametrize(
    ("aliases", "words"),
    [
        ({"bad": "bad"}, ["loop", "bad"]),
        ({"bad": "worse", "worse": "bad"}, ["loop", "bad -> worse -> bad"]),
        ({"bad": "x@nas.lan", "x@nas.lan": "y@nas.lan", "y@nas.lan": "x@nas.lan"}, ["loop"]),
        ({"bad": "|/usr/bin/procmail"}, ["bad", "|/usr/bin/procmail"]),
        ({"bad": "/var/mail/archive"}, ["bad", "/var/mail/archive"]),
        ({"bad": "unknown"}, ["unknown", "aliases"]),
    ],
    ids=["to itself", "loop", "loop of addresses", "pipe", "file", "dead end"],
)
def test_a_bad_alias_fails_only_its_own_mail_until_it_is_mended(make_daemon, relay, aliases, words):
    daemon = make_daemon(relay, {"aliases": {"root": A, **aliases}}, fixed_ports=True)
    daemon.send(to=["bad", "root"])
    error = failure(daemon)
    assert [word for word in words if word not in error] == []
    daemon.wait_for_event("sent", to="root")
    daemon.configure(aliases={"bad": [A, B, C]})
    daemon.run("reload")
    daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == [A, B, C]


def test_mending_one_target_of_a_list_sends_nothing_more_to_the_others(make_daemon, relay, way):
    refuse(relay, "typo@example.org", "550 5.1.1 No such user")
    daemon = make_daemon(relay, {"aliases": {"root": [A, "typo@example.org"]}}, fixed_ports=True)
    submit(daemon, way, MESSAGE, to="root")
    failure(daemon)
    daemon.configure(aliases={"root": [A, B]})
    daemon.run("reload")
    daemon.run("retry", "--all")
    daemon.wait_until_empty()
    assert relay.recipients == [A, B]


def test_waiting_mail_follows_a_changed_list(make_daemon, relay):
    daemon = make_daemon(relay, {"aliases": {"root": [A, B]}})
    daemon.run("pause")
    daemon.send(to="root")
    daemon.configure(aliases={"root": [B, C]})
    daemon.restart().run("resume")
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == [B, C]


@pytest.mark.parametrize("way", ["smtp", "sql", "sendmail with the daemon down"])
def test_a_rate_does_not_split_two_names_into_two_copies(make_daemon, relay, way):
    config, names = {"aliases": {"root": [A, B], "admin": [B, A]}}, ["root", "admin", A]
    daemon = make_daemon(relay.settings(rate="1/200ms"), config, fixed_ports=True)
    if way == "smtp":
        daemon.send(to=names)
    elif way == "sql":
        daemon.insert(to_address=", ".join(names))
    else:
        daemon.stop()
        daemon.sendmail("-fapp@example.com", *names, input=MESSAGE)
        daemon.start()
    daemon.wait_until_empty()
    assert sorted(mail.recipients for mail in relay.mails) == [[A], [B]]


def test_a_repeated_submission_reaches_a_list_once(make_daemon, relay):
    daemon = make_daemon(relay, {"aliases": {"root": [A, B], "admin": A}})
    for _ in range(2):
        daemon.send(HEAD + b"\r\nHi\r\n", to=["root", "admin"])
        daemon.wait_until_empty()
    assert sorted(relay.recipients) == [A, B]


def test_a_repeated_submission_does_not_double_the_part_of_a_list_that_was_served(make_daemon, relay):
    fault = refuse(relay, A, "550 5.1.1 No such user")
    daemon = make_daemon(relay, {"aliases": {"root": [A, B]}})
    daemon.send(HEAD + b"\r\nHi\r\n", to="root")
    failure(daemon)
    fault.clear()
    daemon.send(HEAD + b"\r\nHi\r\n", to="root")
    daemon.wait_for(lambda: not daemon.rows(state="queued") and not daemon.rows(state="sending"))
    assert relay.recipients.count(B) == 1


def test_lists_of_lists_that_share_their_members_are_followed_once(make_daemon, relay):
    """There are 2**40 paths to the mailbox."""
    aliases = {f"{side}{depth}": [f"l{depth + 1}", f"r{depth + 1}"] for depth in range(40) for side in "lr"}
    daemon = make_daemon(relay, {"aliases": aliases | {"l40": A, "r40": A}})
    daemon.send(to="l0")
    assert delivered(daemon, relay)[0].recipients == [A]
