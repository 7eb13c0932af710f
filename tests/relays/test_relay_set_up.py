"""From DNS to login: the name that we give, the relay's other addresses, and logins that it refuses."""

import pytest
from harness.daemon import patched
from harness.relay import CLOSE
from scenes import ONE_TRY, delivered, linger, reports_at, to

USERS = {"app@login.example": "password"}


def on_host(name, full_name=None):
    return patched(f"""
        import socket
        socket.gethostname = lambda: {name!r}
        socket.getfqdn = lambda name="": {full_name or name!r}
    """)


def resolving_to(*relays):
    return patched(f"""
        import socket, uvloop
        async def getaddrinfo(self, host, port, **options):
            hosts = {[relay.host for relay in relays]!r}
            return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in hosts]
        uvloop.Loop.getaddrinfo = getaddrinfo
    """)


# The name in EHLO


@pytest.mark.parametrize(
    ("host", "queue", "users", "expected"),
    [
        (["box.host.example"], {"hostname": "set.example"}, USERS, "set.example"),
        (["box", "box.host.example"], {"default_from": "app@from.example"}, USERS, "box.host.example"),
        (["3fa9c2d41b7e"], {"default_from": "app@from.example"}, USERS, "from.example"),
        (["3fa9c2d41b7e"], {}, USERS, "login.example"),
        (["3fa9c2d41b7e"], {}, {"apikey": "password"}, "[127.0.0.1]"),
        (["localhost.localdomain"], {}, None, "[127.0.0.1]"),
    ],
    ids=["hostname", "the host's full name", "default_from", "the login", "an address literal", "localdomain"],
)
def test_ehlo_gives_a_full_name_which_check_shows(make_daemon, make_relay, host, queue, users, expected):
    relay = make_relay(tls="starttls", users=users)
    daemon = make_daemon(relay, {"queue": queue}, program=on_host(*host))
    delivered(daemon)
    assert expected in daemon.run("check").stdout
    assert {command for command in relay.commands if command.startswith("EHLO")} == {f"EHLO {expected}"}


def test_hostname_is_also_in_message_ids_and_reports(make_daemon, relay):
    relay.fault("rcpt", "550 5.1.1 No such user", when=to("bad"))
    daemon = make_daemon(relay, {"queue": {"hostname": "set.example", "bounce_to": "sender"}})
    delivered(daemon)
    assert relay.mails[0].message["Message-ID"].endswith("@set.example>")
    daemon.send(to="bad@example.org")
    (report,) = daemon.wait_for(lambda: reports_at(relay))
    assert report.message.get_payload(1).get_payload(0)["Reporting-MTA"] == "dns; set.example"


# Other addresses


@pytest.fixture
def twins(make_relay):
    """Two addresses of one relay."""
    first = make_relay(tls="starttls", users=USERS)
    return first, make_relay(tls="starttls", users=USERS, host="127.0.0.2", port=first.port)


@pytest.mark.parametrize(
    ("stage", "action"),
    [
        ("connect", None),
        ("greeting", "554 5.3.2 No service"),
        ("ehlo", "421 4.7.0 Try again later"),
        ("starttls", "454 4.7.0 TLS is not available"),
        ("tls", CLOSE),
        ("auth", CLOSE),
    ],
)
def test_the_next_address_is_tried_after_any_failure_of_the_set_up(make_daemon, twins, stage, action):
    broken, working = twins
    broken.stop() if stage == "connect" else broken.fault(stage, action)
    daemon = make_daemon(broken.settings(host="localhost"), ONE_TRY, program=resolving_to(*twins))
    delivered(daemon)
    assert len(working.mails) == 1
    assert stage == "connect" or broken.connections
    assert daemon.events("relay_down") == []


def test_a_refused_login_moves_to_the_next_address_at_the_next_attempt(make_daemon, twins):
    broken, working = twins
    broken.fault("auth", "454 4.7.0 Cannot reach the directory")
    daemon = make_daemon(broken.settings(host="localhost"), program=resolving_to(*twins))
    daemon.wait_for_event("deferred", id=daemon.send())
    assert working.logins == []
    daemon.run("retry", "--all")
    daemon.wait_for_event("sent")
    assert (len(broken.logins), len(working.mails)) == (1, 1)


# Refused logins


@pytest.mark.parametrize("reply", ["454 4.7.0 Too many login attempts", "421 4.7.0 Later", "535 5.7.8 Wrong password"])
def test_a_refused_login_is_tried_ever_more_rarely(make_daemon, make_relay, clock, reply):
    relay = make_relay(tls="starttls", users=USERS)
    fault = relay.fault("auth", reply)
    daemon = make_daemon(relay, program=clock.program)
    daemon.wait_for_event("deferred", id=daemon.send())
    for count in range(2, 9):
        clock.advance(900)
        daemon.wait_for(lambda count=count: fault.hits >= count and not relay.open_connections)
    linger()
    hits = fault.hits
    clock.advance(600)
    daemon.wait_for_event("deferred", id=daemon.send())
    linger()
    assert fault.hits == hits
    fault.clear()
    clock.advance(300)
    daemon.wait_for_event("sent", count=2)


def test_check_says_that_a_relay_offers_only_cram_md5(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users=USERS, mechanisms=["CRAM-MD5"])
    done = make_daemon(relay, start=False).run("check", check=False)
    assert done.returncode == 1
    assert "only CRAM-MD5" in done.stdout.partition("FAILED")[2]
    assert [command for command in relay.commands if command.startswith("AUTH")] == []
