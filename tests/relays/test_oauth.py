"""XOAUTH2 with tokens that the daemon fetches and renews. tests/features has sign-in and rotated tokens."""

import time

import pytest
from harness.relay import STALL

MAILBOX = "app@example.com"


@pytest.fixture
def endpoint(make_token_endpoint):
    return make_token_endpoint()


@pytest.fixture
def relay(make_relay, endpoint):
    return make_relay(tls="starttls", tokens=endpoint.valid)


@pytest.fixture
def start(make_daemon, relay, endpoint):
    """Start a daemon that logs in to `relay`. Other keywords go into [relay.oauth]."""

    def start(connections=1, **oauth):
        return make_daemon(relay.settings(username=MAILBOX, connections=connections, oauth=endpoint.settings(**oauth)))

    return start


def deliver(daemon):
    daemon.wait_for_event("sent", id=daemon.send())


def error_of_new_mail(daemon):
    row_id = daemon.send()
    return daemon.wait_for(lambda: daemon.rows(id=row_id, state="deferred"))[0]["error"]


def test_the_client_credentials_grant_logs_in(start, relay, endpoint):
    deliver(start(scope="https://outlook.office365.com/.default"))
    assert endpoint.requests[0].headers["Content-Type"] == "application/x-www-form-urlencoded"
    assert endpoint.requests[0].form == {
        "grant_type": "client_credentials",
        "client_id": "the-client",
        "client_secret": "the-client-secret",
        "scope": "https://outlook.office365.com/.default",
    }
    assert {(login.mechanism, login.user, login.secret, login.encrypted) for login in relay.logins} == {
        ("XOAUTH2", MAILBOX, endpoint.issued[0], True)
    }


def test_the_client_credentials_grant_needs_no_folder_for_tokens(start, tmp_path):
    daemon = start(token_dir=tmp_path / "tokens")
    deliver(daemon)
    daemon.run("check")
    assert not (tmp_path / "tokens").exists()


def test_the_refresh_token_grant_logs_in(start, endpoint):
    deliver(start(refresh_token="1//a+b&c=d"))
    assert endpoint.requests[0].form == {
        "grant_type": "refresh_token",
        "client_id": "the-client",
        "client_secret": "the-client-secret",
        "refresh_token": "1//a+b&c=d",
    }


def test_a_public_client_sends_no_secret(start, endpoint):
    deliver(start(refresh_token="first", client_secret=None))
    assert set(endpoint.requests[0].form) == {"grant_type", "client_id", "refresh_token"}


def test_a_refresh_token_that_the_provider_replaces_is_used_from_then_on(start, relay, endpoint):
    endpoint.extra = {"refresh_token": "second"}
    daemon = start(refresh_token="first")
    deliver(daemon)
    endpoint.valid.clear()
    relay.drop_connections()
    deliver(daemon)
    deliver(daemon.restart())
    assert [request.form["refresh_token"] for request in endpoint.requests] == ["first", "second", "second"]


def test_secret_files_are_read_at_each_fetch(start, relay, endpoint, tmp_path):
    secret, refresh = tmp_path / "secret", tmp_path / "refresh"
    secret.write_text("old-secret\n")
    refresh.write_text("old-refresh\n")
    endpoint.extra = {"refresh_token": "from-the-provider"}
    daemon = start(client_secret=None, client_secret_file=secret, refresh_token_file=refresh)
    deliver(daemon)
    secret.write_text("new-secret\n")
    refresh.write_text("new-refresh\n")
    endpoint.valid.clear()
    relay.drop_connections()
    deliver(daemon)
    assert [(request.form["client_secret"], request.form["refresh_token"]) for request in endpoint.requests] == [
        ("old-secret", "old-refresh"),
        ("new-secret", "new-refresh"),
    ]


def test_one_fetch_serves_every_connection(start, relay, endpoint):
    daemon = start(connections=10)
    daemon.wait_for_event("relay_up")
    endpoint.valid.clear()
    relay.drop_connections()
    stall = relay.fault("data", STALL)
    daemon.sql(
        "insert into email_queue (from_address, to_address, subject, message)"
        " select ?, 'user' || value || '@example.org', 'Hello', 'Hello.' from json_each('[1, 2, 3, 4, 5, 6]')",
        MAILBOX,
    )
    daemon.wait_for(lambda: stall.hits >= 4)
    stall.clear()
    daemon.wait_for_event("sent", count=6)
    assert len(endpoint.requests) == 2


def test_a_stalled_fetch_holds_up_neither_acceptance_nor_other_relays(make_daemon, make_relay, relay, endpoint):
    endpoint.answering.clear()
    other = make_relay()
    stalled = relay.settings(username=MAILBOX, oauth=endpoint.settings(), senders=[MAILBOX])
    daemon = make_daemon([stalled, other])
    daemon.wait_for(lambda: endpoint.requests)
    waiting = daemon.send(sender=MAILBOX)
    daemon.wait_for_event("sent", id=daemon.send(sender="other@example.net"), timeout=10)
    assert daemon.get("/healthz")[0] == 200
    assert relay.mails == []
    endpoint.answering.set()
    daemon.wait_for_event("sent", id=waiting)
    assert len(endpoint.requests) == 1


def test_a_token_is_renewed_before_it_expires(start, relay, endpoint):
    endpoint.expires_in = 4
    daemon = start()
    deliver(daemon)
    daemon.wait_for(lambda: time.monotonic() > endpoint.requests[0].time + 2.5)
    relay.drop_connections()
    deliver(daemon)
    assert all(login.accepted for login in relay.logins)
    assert relay.logins[-1].secret != endpoint.issued[0]


def test_a_lifetime_given_as_a_string_is_understood(start, relay, endpoint):
    endpoint.expires_in = "3599"
    daemon = start()
    deliver(daemon)
    relay.drop_connections()
    deliver(daemon)
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize(
    "refusal", ["535 5.7.3 Authentication unsuccessful", "334 eyJzdGF0dXMiOiI0MDEifQ=="], ids=["microsoft", "gmail"]
)
def test_a_refused_token_is_renewed_and_no_try_is_spent(start, relay, endpoint, refusal):
    daemon = start()
    deliver(daemon)
    relay.fault("auth", refusal, times=1)
    relay.drop_connections()
    deliver(daemon)
    assert [login.secret for login in relay.logins[-2:]] == endpoint.issued
    assert daemon.events("deferred") == []


def test_a_relay_that_refuses_every_token_is_an_outage_and_not_a_loop(start, relay, endpoint):
    relay.fault("auth", "535 5.7.3 Authentication unsuccessful")
    daemon = start()
    assert "5.7.3" in error_of_new_mail(daemon)
    assert daemon.metric("relay_up", relay=f"127.0.0.1:{relay.port}") == 0
    assert len(endpoint.requests) <= 6


def test_an_endpoint_error_is_an_outage_that_gives_the_reason_and_heals(start, relay, endpoint):
    endpoint.respond(400, {"error": "invalid_client", "error_description": "AADSTS7000222: The keys are expired."})
    daemon = start()
    assert "AADSTS7000222: The keys are expired." in error_of_new_mail(daemon)
    assert "AADSTS7000222" in daemon.run("status", check=False).stdout
    assert daemon.metric("relay_up", relay=f"127.0.0.1:{relay.port}") == 0
    endpoint.recover()
    daemon.wait_for_event("sent")
    assert len(relay.mails) == 1


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (503, b"<html>Service unavailable</html>"),
        (200, b"\xff not JSON"),
        (200, ["a list"]),
        (200, {"token_type": "Bearer"}),
        (200, {"access_token": None, "expires_in": 3600}),
        (400, ["a list"]),
    ],
)
def test_a_reply_without_a_token_is_an_outage(start, relay, endpoint, status, body):
    endpoint.respond(status, body)
    daemon = start()
    assert "token" in error_of_new_mail(daemon).lower()
    assert relay.logins == []
    assert "Traceback" not in daemon.log()


def test_an_endpoint_that_is_down_is_an_outage(start, endpoint):
    endpoint.stop()
    daemon = start()
    assert "token" in error_of_new_mail(daemon).lower()
    endpoint.start()
    daemon.wait_for_event("sent")


def test_an_https_endpoint_is_trusted_by_ca_file(make_daemon, make_relay, make_token_endpoint, certificate):
    endpoint = make_token_endpoint(certificate)
    relay = make_relay(tls="implicit", tokens=endpoint.valid)
    deliver(make_daemon(relay.settings(username=MAILBOX, oauth=endpoint.settings())))
    assert relay.mails[0].user == MAILBOX


def test_an_untrusted_https_endpoint_gets_no_secret(make_daemon, make_relay, make_token_endpoint, certificate):
    endpoint = make_token_endpoint(certificate)
    relay = make_relay(tokens=endpoint.valid)
    daemon = make_daemon(relay.settings(username=MAILBOX, oauth=endpoint.settings()))
    assert "certificate" in error_of_new_mail(daemon).lower()
    assert endpoint.requests == []


@pytest.mark.parametrize("key", ["token_url", "auth_url"])
def test_plain_http_is_for_loopback_only(make_daemon, relay, endpoint, key):
    oauth = endpoint.settings(**{key: "http://login.invalid/oauth"})
    daemon = make_daemon(relay.settings(username=MAILBOX, oauth=oauth), start=False)
    done = daemon.run("status", check=False)  # loads the config, and connects to nothing
    assert done.returncode != 0
    assert key in done.stderr
    assert "https" in done.stderr.lower()


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(start, endpoint, make_token_endpoint, status):
    elsewhere = make_token_endpoint()
    endpoint.respond(status, b"", headers={"Location": elsewhere.url})
    assert str(status) in error_of_new_mail(start())
    assert elsewhere.requests == []
