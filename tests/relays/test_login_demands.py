"""A demand to log in spends no try, and is about the mail that drew it until a run shows otherwise."""

import pytest
from scenes import ONE_TRY, addresses, delivered, insert_many, refused, to

BAD, GOOD = "bad@example.org", "good@example.org"
DEMANDS = ["550 5.7.1 authentication required", "530 5.7.0 Authentication required"]
GMAIL_BLOCK = "550-5.7.26 This mail has been blocked.\n550 5.7.26 All senders must authenticate with SPF or DKIM."


@pytest.mark.parametrize("reply", DEMANDS)
@pytest.mark.parametrize("users", [None, {"app": "password"}], ids=["no login", "after a login"])
def test_a_demand_holds_back_only_its_recipient(make_daemon, make_relay, users, reply):
    relay = make_relay(tls="starttls", users=users)
    fault = relay.fault("rcpt", reply, when=to(BAD))
    daemon = make_daemon(relay, ONE_TRY)
    bad = refused(daemon, to=[BAD, GOOD])
    delivered(daemon, to="next@example.org")
    daemon.wait_for(lambda: daemon.states() == {BAD: "queued"})
    assert reply in daemon.rows()[0]["error"]
    fault.clear()
    daemon.wait_for_event("sent", id=bad)
    assert sorted(relay.recipients) == [BAD, GOOD, "next@example.org"]
    assert daemon.events("relay_down") == []


def test_a_demand_for_spf_or_dkim_is_no_demand_to_log_in(daemon, relay):
    relay.fault("dot", GMAIL_BLOCK, when=to(BAD))
    refused(daemon, to=BAD)
    assert daemon.states() == {BAD: "failed"}


def test_a_relay_that_demands_a_login_for_all_mail_gets_it_once_one_is_set(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users={"app": "password"})
    daemon = make_daemon(relay.settings(username=None, password=None), ONE_TRY)
    insert_many(daemon, addresses(20))
    assert "530" in daemon.wait_for_event("relay_refusing")["error"]
    daemon.configure(relay=relay)
    daemon.restart()
    daemon.wait_until_empty()
    assert sorted(relay.recipients) == addresses(20)
    assert daemon.events("failed") == []
