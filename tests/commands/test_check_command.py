"""`check` says which step fails, and what to change."""

import re

import pytest
from harness.daemon import PROGRAM
from harness.programs import need, need_root
from harness.tls import Certificate

USERS = {"app@example.com": "the-password"}


@pytest.fixture
def check(make_daemon):
    def check(relays, *arguments, config=None, **options):
        daemon = make_daemon(relays, config, start=False, **options)
        done = daemon.run("check", *arguments, check=False)
        assert not daemon.database.parent.exists()
        return done

    return check


@pytest.fixture
def secure(make_relay):
    return make_relay(tls="starttls", users=USERS)


def passed(done):
    return re.findall(r"^  ok +(\S+)", done.stdout, re.MULTILINE)


def assert_fails_at(done, step, *words):
    """The words must be in the failed step's line, or the advice below it."""
    assert (done.returncode, done.stderr) == (1, "")
    failure = done.stdout.partition("FAILED")[2]
    assert failure.split()[0] == step
    assert [word for word in words if word not in failure] == []


def test_a_good_relay_passes_each_step_and_gets_no_mail(check, secure):
    done = check(secure)
    assert done.returncode == 0
    assert passed(done) == ["settings", "hostname", "DNS", "connect", "greeting", "EHLO", "TLS", "EHLO", "login"]
    assert [command.split()[0] for command in secure.commands] == ["EHLO", "STARTTLS", "EHLO", "AUTH", "QUIT"]


def test_an_unknown_host_fails_at_dns(check):
    need_root()
    need("unshare")
    without_a_network = ["unshare", "--net", *PROGRAM]
    assert_fails_at(check({"host": "relay.invalid"}, program=without_a_network), "DNS", "relay.invalid", "`host`")


def test_a_closed_port_fails_at_connect_and_the_next_relay_is_still_checked(check, relay, secure):
    relay.stop()
    done = check([relay, secure])
    assert_fails_at(done, "connect", "refused", "`port`")
    assert passed(done)[-1] == "login"


def test_a_relay_without_starttls_fails_at_tls(check, relay):
    assert_fails_at(check(relay.settings(tls="starttls")), "TLS", "STARTTLS", "`tls`")


def test_implicit_tls_to_a_plain_port_fails_at_tls(check, make_relay):
    relay = make_relay(tls="implicit")
    relay.fault("tls", "220 A greeting in the clear")
    assert_fails_at(check(relay), "TLS", "`tls`")


def test_an_untrusted_certificate_fails_at_tls(check, secure):
    assert_fails_at(check(secure.settings(ca_file=None)), "TLS", "certificate verify failed", "`ca_file`")
    assert secure.logins == []


def test_a_certificate_for_another_name_fails_at_tls(check, make_relay, tmp_path):
    relay = make_relay(tls="implicit", certificate=Certificate(tmp_path, ["other.example"]))
    assert_fails_at(check(relay), "TLS", "mismatch", "`host`")


def test_a_wrong_password_fails_at_login(check, secure):
    assert_fails_at(check(secure.settings(password="wrong")), "login", "535 5.7.8", "`username`")
    assert len(secure.logins) == 1


def test_a_refused_client_fails_at_the_token(check, make_relay, make_token_endpoint):
    endpoint = make_token_endpoint()
    endpoint.respond(401, {"error": "invalid_client", "error_description": "Unknown application"})
    relay = make_relay(tokens=endpoint.valid)
    done = check(relay.settings(username="app@example.com", oauth=endpoint.settings()))
    assert_fails_at(done, "token", "Unknown application", "`client_id`")


def test_a_missing_login_shows_when_a_test_mail_is_sent(check, secure):
    done = check(secure.settings(username=None, password=None), "--send-to", "me@example.org")
    assert_fails_at(done, "MAIL", "530", "`username`")


def test_a_test_mail_goes_through_each_relay_that_serves_the_sender(check, make_relay):
    first, other, second = make_relay(), make_relay(), make_relay()
    relays = [first, other.settings(senders=["@shop.example"]), second]
    done = check(relays, "--send-to", "me@example.org", "--from", "app@example.com")
    assert done.returncode == 0
    assert [[(mail.sender, mail.recipients) for mail in relay.mails] for relay in (first, other, second)] == [
        [("app@example.com", ["me@example.org"])],
        [],
        [("app@example.com", ["me@example.org"])],
    ]


@pytest.mark.parametrize(
    ("default_from", "sender"), [("server@example.com", "server@example.com"), (None, "app@example.com")]
)
def test_the_test_mail_is_from_default_from_or_else_the_login(check, secure, default_from, sender):
    check(secure, "--send-to", "me@example.org", config={"queue": {"default_from": default_from}})
    assert [mail.sender for mail in secure.mails] == [sender]


def test_a_relay_that_gets_no_test_mail_says_how_to_send_one(check, relay):
    done = check([relay, relay.settings(name="shop", senders=["@shop.example"])], "--send-to", "me@example.org")
    assert "--from" in done.stdout.partition("relay shop")[2]


def test_a_refused_test_mail_gives_the_reply_without_its_control_characters(check, relay):
    relay.fault("dot", "554 \x1b[2JEmail address is not verified")
    done = check(relay, "--send-to", "me@example.org")
    assert done.returncode == 1
    assert r"554 \x1b[2JEmail address is not verified" in done.stdout


def test_a_config_without_a_relay_says_how_to_add_one(check):
    done = check([])
    assert done.returncode == 78
    assert "[[relay]]" in done.stderr
