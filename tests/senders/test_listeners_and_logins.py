"""Where the daemon listens, and who may send through it."""

import contextlib
import smtplib
import socket

import pytest
from harness.daemon import PROGRAM, patched
from harness.ports import HOST
from senders.dialogue import b64, plain
from senders.ways import HEAD, delivered

INSIDE, OUTSIDE = "127.0.0.1", "127.0.0.2"
USERS = [{"name": "app", "password": "sécret word"}]
LOGIN = plain("app", "sécret word")


@pytest.fixture
def make_guarded(make_daemon, relay, certificate):
    """A daemon with a certificate, which trusts INSIDE alone."""
    ingress = {
        "listen": [f"{HOST}:0", f"tls:{HOST}:0"],
        "allow_networks": [f"{INSIDE}/32"],
        "tls_cert": certificate.cert_file,
        "tls_key": certificate.key_file,
    }
    return lambda program=PROGRAM, **more: make_daemon(relay, {"ingress": ingress | more}, program=program)


@pytest.fixture
def guarded(make_guarded):
    return make_guarded(user=USERS)


@pytest.fixture
def outsider(guarded, connect):
    client = connect(guarded.port, source=OUTSIDE)
    client.hello()
    return client


def test_mail_is_taken_over_ipv6(make_daemon, relay):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs the IPv6 loopback address")
    daemon = make_daemon(relay, {"ingress": {"listen": ["[::1]:0"]}})
    with smtplib.SMTP("::1", daemon.port, "client.test") as client:
        client.sendmail("app@example.com", "user@example.org", HEAD)
    assert b"[IPv6:::1]" in delivered(daemon, relay)[0].data


def test_the_unix_socket_takes_mail_whatever_the_networks_and_comes_back_after_a_crash(
    make_daemon, relay, tmp_path_factory
):
    path = str(tmp_path_factory.mktemp("unix") / "smtp.sock")
    daemon = make_daemon(relay, {"ingress": {"listen": [f"unix:{path}"], "allow_networks": []}})
    daemon.kill()
    daemon.start()
    with smtplib.LMTP(path, local_hostname="client.test") as client:  # smtplib's only Unix client
        client.ehlo_msg = "ehlo"
        client.sendmail("app@example.com", "user@example.org", HEAD)
    assert delivered(daemon, relay)[0].recipients == ["user@example.org"]


def test_with_no_listeners_sql_mail_still_goes(make_daemon, relay):
    daemon = make_daemon(relay, {"ingress": {"listen": []}})
    daemon.insert()
    delivered(daemon, relay)
    assert daemon.addresses() == []


def test_an_allowed_client_needs_no_login(guarded, connect):
    client = connect(guarded.port, source=INSIDE)
    client.hello()
    assert client.transact().startswith("250 ")


def test_an_outsider_is_refused_and_counted(guarded, outsider):
    assert outsider.transact().startswith("530 5.7.")
    assert [code[0] for code in outsider.codes("RCPT TO:<user@example.org>", "DATA")] == ["5", "5"]
    assert not guarded.events("accepted")
    guarded.wait_for(lambda: guarded.metric("rejected_total", reason="access"))


@pytest.mark.parametrize("kind", ["smtp", "tls"])
def test_with_no_users_an_outsider_cannot_log_in_or_send(make_guarded, connect, certificate, kind):
    daemon = make_guarded()
    tls = certificate.client_context if kind == "tls" else None
    client = connect(daemon.port_of(kind), source=OUTSIDE, tls=tls)
    if client.greeting.startswith("220"):
        client.hello()
        assert not client.say(plain("anyone", "anything")).startswith("2")
        assert not client.transact().startswith("2")
    assert not daemon.events("accepted")


@pytest.mark.parametrize("kind", ["smtp", "starttls", "tls"])
@pytest.mark.parametrize(
    "lines",
    [[LOGIN], ["auth plain", LOGIN.split()[2]], ["AUTH LOGIN", b64("app"), b64("sécret word")]],
    ids=["plain", "plain in two steps", "login"],
)
def test_an_outsider_may_send_after_a_login(guarded, connect, certificate, kind, lines):
    tls = certificate.client_context
    client = connect(guarded.port_of(kind.replace("starttls", "smtp")), source=OUTSIDE, tls=kind == "tls" and tls)
    if kind == "starttls":
        assert "STARTTLS" in client.hello()
        client.start_tls(tls)
    assert {"PLAIN", "LOGIN"} <= {word for line in client.hello() if line.startswith("AUTH") for word in line.split()}
    assert client.codes(*lines)[-1] == "235"
    assert client.transact().startswith("250 ")
    assert guarded.wait_for_event("accepted")["client"] == f"app@{OUTSIDE}"
    assert not any(secret in guarded.log() for secret in ("cret word", *lines[-1].split()[-1:]))


@pytest.mark.parametrize(
    "lines",
    [
        [plain("app", "wrong")],
        [plain("app", "")],
        [plain("other", "sécret word")],
        [plain("other", "")],
        ["AUTH PLAIN ="],
        ["AUTH PLAIN not-base64!"],
        ["AUTH PLAIN AP8A/w=="],
        ["AUTH LOGIN", "*"],
        ["AUTH LOGIN " + b64("app"), ""],
    ],
    ids=lambda lines: " ".join(lines)[:30],
)
def test_a_bad_login_opens_nothing(guarded, outsider, lines):
    assert outsider.codes(*lines)[-1].startswith("5")
    assert not outsider.transact().startswith("2")
    assert not guarded.events(level="error")


def test_an_overlong_password_ends_the_connection(guarded, outsider):
    assert outsider.codes("AUTH LOGIN " + b64("app"), "x" * 20_000)[-1].startswith("501")
    with contextlib.suppress(ConnectionError):
        assert outsider.socket.recv(1) == b""
    assert not guarded.events(level="error")


def test_a_client_that_keeps_failing_to_log_in_is_cut_off(guarded, outsider):
    assert outsider.codes(*[plain("app", "wrong")] * 2) == ["535", "535"]
    outsider.write(f"{plain('app', 'wrong')}\r\n".encode() * 20 + f"{LOGIN}\r\nQUIT\r\n".encode())
    assert not any(reply.startswith(("235", "221")) for reply in iter(outsider.reply, ""))
    guarded.wait_for(lambda: guarded.metric("rejected_total", reason="login"))


def test_reconnecting_gives_no_fresh_guesses_and_other_clients_still_log_in(guarded, connect):
    def attempt(source, command):
        client = connect(guarded.port, source=source)
        return client.greeting[:3] == "220" and client.hello() and client.say(command)[:3]

    for _ in range(30):
        attempt(OUTSIDE, plain("app", "wrong"))
    assert attempt(OUTSIDE, LOGIN) != "235"
    assert attempt("127.0.0.3", LOGIN) == "235"


def test_off_loopback_a_password_needs_tls(make_guarded, connect, certificate):
    daemon = make_guarded(patched(f"mailqueued.is_loopback = lambda host: host == {INSIDE!r}"), user=USERS)
    client = connect(daemon.port, source=OUTSIDE)
    assert not any(line.startswith("AUTH") for line in client.hello())
    assert client.say(LOGIN).startswith("538 5.7.11 ")
    client.start_tls(certificate.client_context)
    client.hello()
    assert client.say(LOGIN).startswith("235 ")


def test_starttls_forgets_the_login(outsider, certificate):
    assert outsider.say(LOGIN).startswith("235 ")
    outsider.start_tls(certificate.client_context)
    outsider.hello()
    assert outsider.transact().startswith("530 ")


def test_a_client_may_log_in_again_after_starttls_and_helo(outsider, certificate):
    assert outsider.say(LOGIN).startswith("235 ")
    outsider.start_tls(certificate.client_context)
    assert outsider.codes("HELO cam", LOGIN) == ["250", "235"]
    assert outsider.transact().startswith("250 ")


def test_starttls_forgets_a_mail_that_was_begun(guarded, connect, certificate):
    client = connect(guarded.port)
    assert client.codes("EHLO x", "MAIL FROM:<a@example.com>", "RCPT TO:<b@example.org>") == ["250"] * 3
    client.start_tls(certificate.client_context)
    assert client.say("DATA").startswith("503 ")


def test_starttls_with_an_argument_is_refused(outsider):
    assert outsider.codes("STARTTLS x", "NOOP") == ["501", "250"]


def test_plain_text_sent_behind_starttls_is_dropped(outsider, certificate):
    outsider.start_tls(certificate.client_context, b"STARTTLS\r\nQUIT")
    assert outsider.say("EHLO client.test").startswith("250")


def test_leaving_tls_with_commands_unanswered_is_not_an_error(guarded, outsider, certificate):
    outsider.start_tls(certificate.client_context)
    outsider.write(b"NOOP\r\n" * 8)
    outsider.socket.shutdown(socket.SHUT_WR)
    guarded.wait_for_event("sent", id=guarded.insert())
    assert not guarded.events(level="error")


@pytest.mark.parametrize("kind", ["smtp", "tls"])
def test_starttls_inside_tls_is_neither_offered_nor_taken(guarded, connect, certificate, kind):
    client = connect(guarded.port_of(kind), tls=kind == "tls" and certificate.client_context)
    if kind == "smtp":
        client.hello()
        client.start_tls(certificate.client_context)
    assert "STARTTLS" not in client.hello()
    assert client.say("STARTTLS").startswith("5")
    assert client.transact().startswith("250 ")


@pytest.mark.parametrize("handshake", ["good", "bad"])
def test_starttls_sessions_give_their_connection_slot_back(make_guarded, connect, certificate, handshake):
    daemon = make_guarded(max_connections=2)

    def greeted():
        client = connect(daemon.port)
        return client.greeting.startswith("220") and client

    for _ in range(5):
        client = daemon.wait_for(greeted)
        client.hello()
        if handshake == "good":
            client.start_tls(certificate.client_context)
        else:
            assert client.say("STARTTLS").startswith("220")
            client.write(b"this is not TLS\r\n")
        client.close()
    assert "Traceback" not in daemon.log()
