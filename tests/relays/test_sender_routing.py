"""`senders` chooses the relay, and with it the login."""

import pytest
from harness.relay import STALL


def route(daemon, sender):
    return daemon.wait_for_event("sent", id=daemon.send(sender=sender))["relay"]


def test_the_sender_chooses_the_relay(make_daemon, relay):
    daemon = make_daemon(
        [
            relay.settings(name="rest"),
            relay.settings(name="billing", senders=["Billing@example.org"]),
            relay.settings(name="shop", senders=["@shop.example", "@Store.example"]),
        ]
    )
    expected = {
        "billing@example.org": "billing",
        "BILLING@EXAMPLE.ORG": "billing",
        "rebilling@example.org": "rest",
        "orders@shop.example": "shop",
        "orders@store.EXAMPLE": "shop",
        "orders@eu.shop.example": "rest",
        "orders@workshop.example": "rest",
        "": "rest",
    }
    assert {sender: route(daemon, sender) for sender in expected} == expected


def test_a_row_with_a_display_name_is_routed_by_its_address(make_daemon, relay):
    daemon = make_daemon([relay.settings(name="rest"), relay.settings(name="shop", senders=["@shop.example"])])
    row_id = daemon.insert(from_address="The Shop <orders@shop.example>")
    assert daemon.wait_for_event("sent", id=row_id)["relay"] == "shop"


def test_a_local_sender_is_routed_as_default_from(make_daemon, relay):
    relays = [relay.settings(name="rest"), relay.settings(name="shop", senders=["@shop.example"])]
    daemon = make_daemon(relays, {"queue": {"default_from": "server@shop.example"}})
    assert route(daemon, "root@localhost") == "shop"
    assert daemon.wait_for_event("sent", id=daemon.insert(from_address=None))["relay"] == "shop"


def test_two_accounts_on_one_host_never_share_a_connection(make_daemon, make_relay):
    users = {"a@example.com": "password a", "b@example.com": "password b"}
    relay = make_relay(tls="starttls", users=users)
    daemon = make_daemon(
        [relay.settings(name=user[0], username=user, password=users[user], senders=[user]) for user in users]
    )
    for number in range(10):
        for user in users:
            daemon.send(sender=user, subject=f"Mail {number}")
    daemon.wait_for_event("sent", count=20)
    assert {(mail.sender, mail.user) for mail in relay.mails} == {(user, user) for user in users}


@pytest.mark.parametrize(
    ("stage", "action"),
    [("greeting", "554 5.3.2 No service"), ("greeting", STALL), ("data", "550 5.4.5 Daily limit exceeded")],
    ids=["down", "silent", "refusing"],
)
def test_named_mail_waits_for_its_own_relay_and_delays_no_other(make_daemon, make_relay, stage, action):
    own, rest = make_relay(), make_relay()
    fault = own.fault(stage, action)
    daemon = make_daemon([own.settings(senders=["@shop.example"]), rest.settings(name="rest")])
    daemon.sql(
        "with recursive numbers(n) as (select 1 union all select n + 1 from numbers where n < 300)"
        " insert into email_queue (from_address, to_address, subject, message)"
        " select 'orders@shop.example', n || '@example.org', 'Hello', 'Hello.' from numbers"
    )
    daemon.wait_for(lambda: fault.hits)
    daemon.wait_for_event("sent", id=daemon.send(), timeout=10)
    fault.clear()
    daemon.wait_for(lambda: len(own.mails) == 300)
    assert [mail.sender for mail in rest.mails] == ["app@example.com"]


def test_named_mail_fails_over_only_among_the_relays_that_name_it(make_daemon, make_relay, relay):
    down = make_relay()
    down.stop()
    senders = ["@shop.example"]
    daemon = make_daemon(
        [down.settings(senders=senders), relay.settings(name="rest"), relay.settings(name="spare", senders=senders)]
    )
    assert route(daemon, "orders@shop.example") == "spare"


def test_other_mail_does_not_fail_over_to_a_relay_with_senders(make_daemon, make_relay, relay):
    down = make_relay()
    down.stop()
    daemon = make_daemon([down, relay.settings(senders=["@shop.example"])])
    daemon.wait_for_event("deferred", id=daemon.send())
    assert relay.mails == []


def test_mail_that_no_relay_serves_fails_with_that_reason(make_daemon, relay):
    daemon = make_daemon(relay.settings(senders=["@shop.example"]))
    daemon.wait_for_event("failed", id=daemon.send(sender="stranger@example.net"))
    (row,) = daemon.rows()
    assert (row["state"], row["retry_count"]) == ("failed", 3)
    assert "no relay" in row["error"].lower()
    assert relay.mails == []


def test_waiting_mail_follows_a_changed_config(make_daemon, make_relay, relay):
    daemon = make_daemon(relay.settings(name="old"))
    daemon.run("pause")
    row_id = daemon.send(sender="orders@shop.example")
    daemon.configure(relay=[relay.settings(name="old"), relay.settings(name="new", senders=["@shop.example"])])
    daemon.restart()
    daemon.run("resume")
    assert daemon.wait_for_event("sent", id=row_id)["relay"] == "new"


def test_rewrite_from_applies_only_at_its_own_relay(make_daemon, make_relay):
    first, second = make_relay(), make_relay()
    first.fault("data", "421 4.3.2 Going down", when=lambda _: first.mails)
    daemon = make_daemon([first.settings(rewrite_from="noreply@example.net"), second])
    for subject in ("One", "Two"):
        daemon.wait_for_event("sent", id=daemon.send(subject=subject))
    (rewritten,), (plain,) = first.mails, second.mails
    assert rewritten.sender == rewritten.message["From"].addresses[0].addr_spec == "noreply@example.net"
    assert rewritten.message["Reply-To"] == "app@example.com"
    assert plain.sender == plain.message["From"] == "app@example.com"
