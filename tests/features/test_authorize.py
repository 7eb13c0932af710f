"""`authorize` gets the first refresh token, by a loopback port or by a pasted address."""

import re
import signal
import socket
import subprocess
import urllib.parse

import pytest
from features.sign_in import MAILBOX, deliver, deliver_with_new_token, files_with, token_dir, visit
from harness.ports import HOST, free_port, is_listening
from harness.tokens import Provider

WAYS = ["loopback", "paste"]


@pytest.fixture
def daemon(make_daemon, account):
    """Has no token yet, and has never run."""
    return make_daemon(account(), start=False)


def with_another_state(address):
    return re.sub(r"state=[^&]+", "state=of-another-sign-in", address)


@pytest.mark.parametrize("way", WAYS)
def test_one_sign_in_lets_mail_flow(daemon, authorize, provider, mailbox, way):
    authorize(daemon).complete(way)
    deliver(daemon.start())
    assert mailbox.mails[0].user == MAILBOX
    assert provider.refusals == []
    assert provider.sign_ins[0]["scope"] == "https://mail.test/ smtp"


def test_a_public_client_needs_no_secret(daemon, account, authorize, provider):
    provider.client_secret = None
    daemon.configure(relay=account())
    authorize(daemon).complete()
    deliver(daemon.start())


def test_mail_waits_for_the_sign_in_and_then_goes_without_a_restart(daemon, authorize):
    row_id = daemon.start().send()
    assert "authorize" in daemon.wait_for_row(state="deferred")["error"]
    check = daemon.run("check", check=False)
    assert check.returncode != 0
    assert "authorize" in check.stdout + check.stderr
    authorize(daemon).complete()
    daemon.wait_for_event("sent", id=row_id, timeout=10)


def test_a_revoked_token_is_an_outage_that_a_new_sign_in_ends(daemon, authorize, provider, mailbox):
    authorize(daemon).complete()
    deliver(daemon.start())
    provider.revoke()
    mailbox.drop_connections()
    row_id = daemon.send()
    error = daemon.wait_for_row(state="deferred")["error"]
    assert "expired or revoked" in error
    assert "authorize" in error
    authorize(daemon).complete("paste")
    daemon.wait_for_event("sent", id=row_id, timeout=10)
    deliver_with_new_token(daemon, mailbox)


def test_each_sign_in_has_its_own_state_and_verifier(daemon, authorize, provider):
    outputs = [authorize(daemon).complete().output for _ in range(2)]
    first, second = provider.sign_ins
    assert first["state"] != second["state"]
    assert first["code_challenge"] != second["code_challenge"]
    for request, output in zip(provider.requests, outputs, strict=True):
        assert request.form["code_verifier"] not in output


def test_a_query_in_auth_url_is_kept(daemon, account, authorize, provider):
    daemon.configure(relay=account(auth_url=f"{provider.auth_url}?p=policy"))
    authorize(daemon).complete()
    assert provider.sign_ins[0]["p"] == "policy"


def test_the_port_can_be_chosen_and_is_on_loopback_only(daemon, authorize):
    port = free_port()
    command = authorize(daemon, "--port", port)
    assert urllib.parse.urlsplit(command.sign_in()).port == port
    socket.create_server(("127.0.0.2", port)).close()  # Fails if the command listens on every address.
    command.complete()
    assert not is_listening(port)


def test_a_port_that_is_taken_is_named(daemon, provider):
    done = daemon.run("authorize", "--port", provider.port, check=False)
    assert done.returncode != 0
    assert str(provider.port) in done.stderr
    assert "Traceback" not in done.stderr


def test_the_loopback_answer_works_with_no_standard_input(daemon, authorize):
    authorize(daemon, stdin=subprocess.DEVNULL).complete()


def test_a_browsers_other_connections_do_not_spoil_the_answer(daemon, authorize):
    command = authorize(daemon)
    address = command.sign_in()
    port = urllib.parse.urlsplit(address).port
    with socket.create_connection((HOST, port)):  # Browsers open spare connections, and leave them silent.
        visit(f"http://{HOST}:{port}/favicon.ico")
        assert visit(address)[0] == 200
        assert command.wait_exit() == 0


def test_a_pasted_address_may_follow_blank_lines_and_have_spaces_around_it(daemon, authorize):
    command = authorize(daemon)
    command.paste(f"\n  {command.sign_in()} \r")
    assert command.wait_exit() == 0


def test_a_loopback_answer_with_another_state_is_not_used(daemon, authorize, provider):
    command = authorize(daemon)
    assert visit(with_another_state(command.sign_in()))[0] >= 400
    assert provider.requests == []
    command.complete()
    assert [request.form["code"] for request in provider.requests] == [provider.secrets[1]]


def test_a_pasted_answer_with_another_state_is_not_used(daemon, authorize, provider):
    command = authorize(daemon)
    before = command.output
    command.paste(with_another_state(command.sign_in()))
    command.paste(command.sign_in())
    assert command.wait_exit() == 0
    assert command.output != before
    assert [request.form["code"] for request in provider.requests] == [provider.secrets[1]]


@pytest.mark.parametrize("way", WAYS)
def test_a_user_who_declines_is_told_why_and_keeps_the_old_token(daemon, authorize, provider, way):
    authorize(daemon).complete()
    provider.consents = False
    command = authorize(daemon)
    command.answer(way, command.sign_in())
    assert command.wait_exit() != 0
    assert re.search("access_denied|The user said no", command.output)
    deliver(daemon.start())


def test_a_wrong_client_secret_gives_the_providers_reason(daemon, account, authorize):
    daemon.configure(relay=account(client_secret="mistyped-secret"))
    command = authorize(daemon)
    visit(command.sign_in())
    assert command.wait_exit() != 0
    assert "The client or its secret is wrong." in command.output
    assert "mistyped-secret" not in command.output


def test_an_answer_without_a_refresh_token_is_a_failure(daemon, authorize, provider):
    provider.respond(200, {"token_type": "Bearer", "access_token": "short-lived", "expires_in": 3600})
    command = authorize(daemon)
    visit(command.sign_in())
    assert command.wait_exit() != 0
    assert "refresh token" in command.output
    assert "short-lived" not in command.output


def test_an_interrupt_ends_it_quietly(daemon, authorize):
    command = authorize(daemon)
    command.process.send_signal(signal.SIGINT)
    assert command.wait_exit() != 0


def test_a_config_without_auth_url_is_told_to_set_it(daemon, account):
    daemon.configure(relay=account(auth_url=None))
    done = daemon.run("authorize", check=False)
    assert done.returncode != 0
    assert "auth_url" in done.stderr


def test_the_only_relay_with_oauth_need_not_be_named(daemon, account, authorize, relay):
    daemon.configure(relay=[relay, account()])
    authorize(daemon).complete()


def test_each_of_several_relays_is_named_and_has_its_own_token(daemon, account, authorize, make_relay, cleanup):
    second = cleanup.enter_context(Provider())
    shop = make_relay(tls="starttls", tokens=second.valid)
    table = shop.settings(name="shop", username=MAILBOX, senders=["@example.net"], oauth=second.settings())
    daemon.configure(relay=[account() | {"name": "office"}, table])
    for arguments in ([], ["neither"]):
        done = daemon.run("authorize", *arguments, check=False)
        assert done.returncode != 0
        assert "office" in done.stderr
        assert "shop" in done.stderr
    authorize(daemon, "office").complete()
    authorize(daemon, "shop").complete()
    deliver(daemon.start())
    daemon.wait_for_event("sent", id=daemon.send(sender="orders@example.net"))
    assert len(shop.mails) == 1
    assert second.refusals == []


def test_no_secret_is_shown_or_put_where_sql_users_can_read(daemon, authorize, provider, mailbox):
    shown = [authorize(daemon).complete(way).output for way in WAYS]
    deliver(daemon.start())
    deliver_with_new_token(daemon, mailbox)
    shown += [daemon.run(*command).stdout for command in (["check"], ["reload"])]
    assert files_with(provider.live, token_dir(daemon))
    provider.valid.clear()
    secrets = [*provider.secrets, "the-client-secret"]
    provider.respond(400, lambda form: {"error": "invalid_grant", "error_description": f"Cannot accept {form}"})
    mailbox.drop_connections()
    daemon.send()
    assert "Cannot accept" in daemon.wait_for_row(state="deferred")["error"]
    for command in (["status"], ["status", "--json"], ["check"], ["list"]):
        done = daemon.run(*command, check=False)
        shown += [done.stdout, done.stderr]
    text = urllib.parse.unquote("\n".join([*shown, daemon.log(), daemon.get("/metrics")[1]]))
    assert [secret for secret in secrets + provider.issued if secret in text] == []
    assert files_with(secrets + provider.issued, daemon.database.parent) == []
