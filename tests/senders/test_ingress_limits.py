"""Each limit: what is just within it passes, and what is beyond it gets a clear refusal."""

import time

import pytest
from harness.daemon import patched
from senders.dialogue import Upload
from senders.ways import HEAD, below_received, delivered, failure, stuffed, submit

SMALL = {"queue": {"max_size": "10KB"}}


def of_size(size):
    lines, rest = divmod(size - len(HEAD) - 4, 100)
    return HEAD + b"\r\n" + (b"x" * 98 + b"\r\n") * lines + b"x" * rest + b"\r\n"


def with_header_of(size):
    lines, rest = divmod(size - len(HEAD) - 5, 100)
    return HEAD + (b"X: " + b"x" * 95 + b"\r\n") * lines + b"X: " + b"x" * rest + b"\r\n\r\nHi\r\n"


def nested(depth, text):
    opening = b"".join(b"Content-Type: multipart/mixed; boundary=%d\r\n\r\n--%d\r\n" % (n, n) for n in range(depth))
    return HEAD + opening + b"\r\n" + text + b"".join(b"\r\n--%d--" % n for n in reversed(range(depth))) + b"\r\n"


def refusal(daemon, way, message):
    """What the sender is told."""
    if way == "smtp":
        with Upload(daemon) as upload:
            reply = upload.finish(stuffed(message))
            assert reply.startswith("55")
            assert upload.transact().startswith("250 ")
        return reply
    if way == "sendmail":
        done = daemon.sendmail("user@example.org", input=message, check=False)
        assert done.returncode == 65
        return done.stderr.decode()
    submit(daemon, way, message)
    return failure(daemon)


def test_max_size_holds_to_the_byte_by_every_way_in(make_daemon, relay, way):
    daemon = make_daemon(relay, SMALL)
    submit(daemon, way, of_size(10_000))
    assert below_received(delivered(daemon, relay)[0]) == of_size(10_000)
    assert "max_size" in refusal(daemon, way, of_size(10_001))


def test_max_size_is_announced_and_a_larger_size_is_refused_at_mail(make_daemon, relay, connect):
    daemon = make_daemon(relay, SMALL)
    client = connect(daemon.port)
    assert "SIZE 10000" in client.hello()
    assert client.say("MAIL FROM:<a@example.com> SIZE=10001").startswith("552 5.3.4 ")
    assert client.say("MAIL FROM:<a@example.com> SIZE=10000").startswith("250 ")
    assert daemon.metric("rejected_total", reason="size") == 1


def test_a_header_may_have_256_kb(daemon, relay, way):
    submit(daemon, way, with_header_of(256_000))
    assert below_received(delivered(daemon, relay)[0]) == with_header_of(256_000)
    assert "header is larger" in refusal(daemon, way, with_header_of(256_001))


def test_mail_that_needs_repair_may_be_nested_50_deep(daemon, relay, way):
    submit(daemon, way, nested(50, b"x" * 1200))
    assert list(delivered(daemon, relay)[0].message.walk())[-1].get_content() == "x" * 1200
    assert "nested" in refusal(daemon, way, nested(51, b"x" * 1200))


def test_mail_may_have_10000_parts_that_need_repair(daemon, relay):
    def with_bad_parts(count):
        return HEAD + b"Content-Type: multipart/mixed; boundary=b\r\n\r\n" + b"--b\r\n\r\n\0\r\n" * count + b"--b--\r\n"

    daemon.send(with_bad_parts(10_000))
    assert delivered(daemon, relay)[0].data.count(b"base64") == 10_000
    assert "parts need repair" in refusal(daemon, "smtp", with_bad_parts(10_001))


def test_mail_that_needs_no_repair_passes_however_deep(route, way):
    assert below_received(route.carry(nested(3000, b"Hi"), way)) == nested(3000, b"Hi")


def test_deep_8bit_mail_fails_at_a_7bit_relay(route_7bit):
    recipient = route_7bit.new_recipient()
    route_7bit.daemon.send(nested(51, "Größe".encode()), to=recipient)
    assert "nested" in route_7bit.outcome(recipient)


@pytest.fixture
def two_recipients(make_daemon, relay):
    return make_daemon(relay, {"ingress": {"max_recipients": 2}}, fixed_ports=True)


def test_a_recipient_too_many_gets_452_and_the_others_get_the_mail(two_recipients, relay):
    with two_recipients.smtp() as client:
        refused = client.sendmail("app@example.com", ["a@example.org", "b@example.org", "c@example.org"], HEAD)
    assert refused == {"c@example.org": (452, b"4.5.3 Too many recipients")}
    assert delivered(two_recipients, relay)[0].recipients == ["a@example.org", "b@example.org"]


@pytest.mark.parametrize("running", [True, False])
def test_sendmail_with_too_many_recipients_sends_to_none(two_recipients, relay, running):
    if not running:
        two_recipients.stop()
    done = two_recipients.sendmail("a@example.org", "b@example.org", "c@example.org", input=HEAD, check=False)
    assert (done.returncode, b"recipients" in done.stderr) == (65, True)
    assert (two_recipients.rows(), relay.mails) == ([], [])


def test_an_sql_row_with_too_many_recipients_fails(two_recipients):
    two_recipients.insert(to_address="a@example.org, b@example.org, c@example.org")
    assert "max_recipients" in failure(two_recipients)


def test_a_connection_too_many_gets_421_until_another_leaves(make_daemon, relay, connect):
    daemon = make_daemon(relay, {"ingress": {"max_connections": 2}})
    first, second, third = (connect(daemon.port) for _ in range(3))
    assert third.greeting.startswith("421 4.3.2 ")
    assert third.reply() == ""
    assert second.transact().startswith("250 ")
    first.close()
    daemon.wait_for(lambda: connect(daemon.port).greeting.startswith("220 "))


def test_an_overlong_command_is_refused_and_the_session_goes_on(client):
    assert client.say("NOOP " + "x" * 4091).startswith("250 ")
    assert client.say("NOOP " + "x" * 4092).startswith("500 ")
    assert client.say("NOOP " + "x" * 1_000_000).startswith("500 ")
    assert client.transact().startswith("250 ")


def test_an_address_may_have_254_bytes(client):
    client.say("MAIL FROM:<app@example.com>")
    assert client.codes(*(f"RCPT TO:<{'x' * length}@example.org>" for length in (242, 243))) == ["250", "553"]


@pytest.fixture
def impatient(make_daemon, relay):
    return make_daemon(relay, program=patched("mailqueued.IDLE_TIMEOUT = 2"))


def test_an_idle_client_gets_421_between_commands_and_within_data(impatient, connect):
    silent, after_noop = connect(impatient.port), connect(impatient.port)
    after_noop.say("NOOP")
    with Upload(impatient) as stalled:
        stalled.write(b"Subject: Half")
        for client in (silent, after_noop, stalled):
            assert client.reply().startswith("421 4.4.2 ")
            assert client.reply() == ""
    assert not impatient.events("accepted")


def test_a_slow_but_active_upload_is_not_timed_out(impatient):
    with Upload(impatient) as upload:
        for _ in range(40):
            upload.write(b"x")
            time.sleep(0.1)
        assert upload.finish().startswith("250 ")


def test_a_client_that_never_reads_loses_its_socket_when_it_times_out(make_daemon, relay, connect):
    daemon = make_daemon(relay, program=patched("mailqueued.IDLE_TIMEOUT = 1"))
    client = connect(daemon.port)
    client.socket.settimeout(60)
    with pytest.raises(ConnectionError):
        for _ in range(1000):
            client.write(b"EHLO x\r\n" * 100_000)
