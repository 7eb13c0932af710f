"""Twenty reloads under load lose, refuse and double nothing."""

import collections
import concurrent.futures
import itertools
import signal
import smtplib
import threading
import time

import pytest
from harness.daemon import SENDER
from harness.ports import HOST
from harness.process import TIMEOUT

RELOADS = 20
CLIENTS = 4
MESSAGE = "Subject: Load\r\n\r\n" + "Some text to fill a line of this mail.\r\n" * 100


def submit_until(stop, port, name, mails_a_connection, acknowledged):
    """Any refusal or broken connection raises: there is no second try."""
    numbers = itertools.count()
    while not stop.is_set():
        with smtplib.SMTP(HOST, port, "client.test", TIMEOUT) as client:
            for number in itertools.islice(numbers, mails_a_connection):
                recipients = [f"{name}.{number}.{each}@example.org" for each in range(1 + number % 3)]
                assert client.sendmail(SENDER, recipients, MESSAGE) == {}
                acknowledged.extend(recipients)
                if stop.wait(0.005):
                    break


@pytest.mark.parametrize("mails_a_connection", [1, None], ids=["new connections", "reused connections"])
def test_twenty_reloads_under_load_lose_refuse_and_double_nothing(make_daemon, make_relay, mails_a_connection):
    relays = [make_relay(tls="starttls", users={"app": "secret"}), make_relay()]
    for relay in relays:
        relay.fault("dot", lambda _: time.sleep(0.005))  # So that replies are due at each reload.
    daemon = make_daemon(relays[0])
    port, stop, acknowledged = daemon.port, threading.Event(), []

    def wait_for_more(mails):
        enough = len(mails) + 10
        daemon.wait_for(lambda: len(mails) >= enough or any(client.done() for client in clients))

    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(submit_until, stop, port, n, mails_a_connection, acknowledged) for n in range(CLIENTS)]
        try:
            for number in range(1, RELOADS + 1):
                relay = relays[number // 2 % 2]  # By turns another relay, and the same one with other settings.
                daemon.configure(relay=relay.settings(connections=2 + number % 5), queue={"max_tries": number})
                if number % 5:
                    daemon.send_signal(signal.SIGHUP)
                else:
                    daemon.run("reload")
                daemon.wait_for_event("reloaded", count=number)
                wait_for_more(acknowledged)
                wait_for_more(relay.mails)
        finally:
            stop.set()
        for client in clients:
            client.result()

    daemon.wait_until_empty()
    assert collections.Counter(relays[0].recipients + relays[1].recipients) == collections.Counter(acknowledged)
    troubles = {"uncertain", "deferred", "failed", "relay_down", "reload_refused", "error"}
    assert [event for event in daemon.events() if event["event"] in troubles] == []
    assert daemon.stop() == 0
