"""What the log and the metrics say about mail, and what they leave out."""

import base64

from harness.daemon import LOG_FIELD, patched

STATES = ["queued", "sending", "deferred", "failed", "uncertain", "held", "scheduled"]


def test_each_outcome_has_a_line_that_identifies_the_mail(make_daemon, relay):
    replies = {"deferred@example.org": "450-4.2.0 Mailbox\n450 4.2.0 busy", "failed@example.org": '550 5.1.1 "Who?"'}
    relay.fault("rcpt", lambda session: replies.get(session.recipient))
    daemon = make_daemon(relay.settings(name="provider"))
    first = daemon.send(b"Message-ID: <one@example.com>\r\n\r\nHello.\r\n", to=["sent@example.org", *replies])
    common = {"from": "app@example.com", "message_id": "<one@example.com>"}
    expected = {"sent": "250 2.0.0 Ok: taken", "deferred": "4.2.0 busy", "failed": '550 5.1.1 "Who?"'}
    for offset, (name, reply) in enumerate(expected.items()):
        event = daemon.wait_for_event(name, id=first + offset, to=f"{name}@example.org", relay="provider", **common)
        assert reply in event["reply"]
    assert "127.0.0.1" in str(daemon.wait_for_event("accepted", id=first, **common))
    for line in daemon.log().splitlines():
        assert line.startswith("time=")
        assert not LOG_FIELD.sub("", line).strip()


def test_recipients_that_are_sent_together_have_a_line_and_a_count_each(daemon):
    recipients = ["a@example.org", '"b c"@example.org', "d@example.org"]
    first = daemon.send(b"Message-ID: <one@example.com>\r\n\r\nHello.\r\n", to=recipients)
    daemon.wait_for_event("sent", count=3)
    lines = [(int(event["id"]), event["to"], event["message_id"]) for event in daemon.events("sent")]
    assert lines == [(id, to, "<one@example.com>") for id, to in enumerate(recipients, first)]
    assert daemon.metric("sent_total") == 3


def test_no_body_or_secret_is_logged_and_no_address_is_exported(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users={"app": "correct horse"})
    relay.fault("auth", "454 4.7.0 Try again", times=1)
    relay.fault("dot", "554 5.7.1 Refused", times=1)
    daemon = make_daemon(relay, program=patched("mailqueued.LOGIN_BACKOFF = mailqueued.Backoff(1, 1)"))
    daemon.send(body="Confidential text.")
    daemon.insert(message="Confidential text.")
    daemon.wait_for_event("sent")
    daemon.wait_for_event("failed")
    assert "@" not in daemon.get("/metrics")[1]
    daemon.stop()
    for secret in ("Confidential", "correct horse", base64.b64encode(b"\0app\0correct horse").decode()):
        assert secret not in daemon.log()


def test_every_series_exists_before_any_mail(daemon, relay):
    before = daemon.metrics()
    for name in ("sent", "failed", "expired", "accepted", "deferred", "uncertain", "duplicates"):
        assert before[f"mailqueued_{name}_total"] == 0
    assert [daemon.metric("queue_messages", state=state) for state in STATES] == [0] * len(STATES)
    relay.fault("rcpt", "550 5.1.1 No such user", times=1)
    daemon.send(to=["a@example.org", "b@example.org", "c@example.org"])
    daemon.wait_for(lambda: daemon.metric("queue_messages", state="failed") == 1)
    daemon.wait_for(lambda: daemon.metric("sent_total") == daemon.metric("delivery_seconds_count") == 2)
    assert daemon.metric("accepted_total") == 3
    assert daemon.metrics().keys() == before.keys()
    assert daemon.get("/healthz")[0] == 200


def test_a_scrape_can_ask_for_one_counter(daemon):
    daemon.wait_for_event("sent", id=daemon.send())
    status, text = daemon.get("/metrics?name[]=mailqueued_sent_total")
    assert status == 200
    assert [line for line in text.splitlines() if not line.startswith("#")] == ["mailqueued_sent_total 1.0"]
