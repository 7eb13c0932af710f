"""The dashboard's queries, against a real Prometheus that scrapes a real daemon."""

import datetime
import itertools
import math
import re
import smtplib

import pytest
from harness.process import wait_for
from harness.relay import CLOSE, STALL
from shipped import DEPLOY, dashboard

PANELS = {panel["title"]: panel for panel in dashboard()["panels"]}
VARIABLES = {variable["name"]: variable for variable in dashboard()["templating"]["list"]}
STATES = {"scheduled", "queued", "sending", "deferred", "failed", "uncertain", "held"}
VERDICT = "Is mail flowing?"
DROPPED = "Log lines dropped"


def ask(prometheus, title, instance=".+"):
    """For each of a panel's queries, with Grafana's variables filled in, its (labels, value) pairs."""
    expressions = (target["expr"] for target in PANELS[title]["targets"])
    filled = (text.replace("$instance", instance).replace("$__rate_interval", "5m") for text in expressions)
    return [prometheus.query(expression) for expression in filled]


def expect(prometheus, title, words, colour):
    """Wait until a panel that maps its value to words shows these."""
    options = PANELS[title]["fieldConfig"]["defaults"]["mappings"][0]["options"]

    def shown():
        mapped = (options[f"{value:.0f}"] for _, value in ask(prometheus, title)[0])
        return [(option["text"], option["color"]) for option in mapped]

    wait_for(lambda: shown() == [(words, colour)], explain=lambda: f"{shown()}, not {words}")


def cause_every_state_and_event(daemon, relay):
    def to(name):
        return lambda session: session.recipient == f"{name}@example.org"

    relay.fault("rcpt", "550 5.1.1 No such user", when=to("failed"))
    relay.fault("rcpt", "450 4.2.0 Try later", when=to("deferred"))
    relay.fault("dot", CLOSE, times=1)
    for event in "uncertain", "sent", "deferred", "failed":
        daemon.send(to=f"{event}@example.org")
        daemon.wait_for_event(event)

    daemon.sql("update email_queue set last_try_time = datetime('now', '-8 days') where state = 'failed'")
    daemon.wait_for_event("expired")
    daemon.send(to="failed@example.org")
    daemon.wait_for_event("failed", count=2)
    for _ in range(2):
        daemon.send(b"Date: Fri, 1 Jan 2027 10:00:00 +0000\r\nMessage-ID: <twice@example.com>\r\n\r\nHello.\r\n")
    daemon.wait_for_event("sent", count=2)
    with pytest.raises(smtplib.SMTPSenderRefused):
        daemon.send(options=["SIZE=999999999"])

    stall = relay.fault("rcpt", STALL)
    daemon.send(to="sending@example.org")
    daemon.wait_for(lambda: stall.hits)
    daemon.run("pause")
    daemon.wait_for(lambda: any(value for name, value in daemon.metrics().items() if "relay_paused" in name))
    daemon.send(to="queued@example.org")
    tomorrow = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
    daemon.insert(to_address="scheduled@example.org", send_after=f"{tomorrow:%Y-%m-%d %H:%M:%S}")
    daemon.run("hold", daemon.send(to="held@example.org"))
    daemon.wait_for(lambda: {row["state"] for row in daemon.rows()} == STATES)


def test_every_query_has_data(make_daemon, make_prometheus, relay):
    daemon = make_daemon(relay, {"queue": {"poll_interval": "200ms"}})
    prometheus = make_prometheus(daemon.metrics_port)
    prometheus.wait_for(lambda: prometheus.query("mailqueued_sent_total == 0"))
    cause_every_state_and_event(daemon, relay)

    def lacking_data():
        """Zero and NaN do not count: they are what a query of the wrong series would give."""
        answers = ((title, answer) for title in PANELS.keys() - {DROPPED} for answer in ask(prometheus, title))
        return [title for title, answer in answers if not any(0 < value < math.inf for _, value in answer)]

    def states_shown():
        return {labels["state"] for labels, value in ask(prometheus, "Queue by state")[0] if value}

    wait_for(lambda: not lacking_data(), explain=lambda: f"no data in {lacking_data()}")
    wait_for(lambda: states_shown() == STATES, explain=lambda: f"only {states_shown()}")
    assert [value for _, value in ask(prometheus, DROPPED)[0]] == [0]

    for title, panel in PANELS.items():
        for target, answer in zip(panel["targets"], ask(prometheus, title), strict=True):
            legend_labels = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
            assert all(legend_labels <= set(labels) for labels, _ in answer), title
        assert not any(ask(prometheus, title, instance="another:9625")), f"{title} ignores the instance variable"

    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", VARIABLES["instance"]["query"]).groups()
    assert prometheus.api(f"label/{label}/values", **{"match[]": selector}) == [f"127.0.0.1:{daemon.metrics_port}"]


def expect_verdict(prometheus, daemon, words, colour):
    expect(prometheus, VERDICT, words, colour)
    status = ["green", "orange", "red"].index(colour)
    daemon.wait_for(lambda: daemon.run("status", "--check", check=False).returncode == status)


def test_the_first_panel_says_whether_mail_is_flowing_as_status_does(make_daemon, make_prometheus, relay):
    daemon = make_daemon(relay, fixed_ports=True)
    prometheus = make_prometheus(daemon.metrics_port)

    expect_verdict(prometheus, daemon, "Yes", "green")
    expect(prometheus, "Relays", "up", "green")
    relay.fault("rcpt", "450 4.2.0 Try later")
    daemon.insert(created="2020-01-01 00:00:00")
    expect_verdict(prometheus, daemon, "Needs a look", "orange")
    relay.stop()
    daemon.send()
    expect_verdict(prometheus, daemon, "No: relay down", "red")
    expect(prometheus, "Relays", "down", "red")
    daemon.kill()
    expect_verdict(prometheus, daemon, "No: daemon down", "red")


def test_a_relay_that_refuses_everything_turns_the_first_panel_red(daemon, make_prometheus, relay):
    prometheus = make_prometheus(daemon.metrics_port, config={"rule_files": [DEPLOY / "prometheus/alerts.yml"]})
    refusal = relay.fault("mail", "550 5.7.0 Not today")
    for number in range(6):
        daemon.send(sender=f"app{number}@example.com", to=f"user@{number}.example.org")

    expect_verdict(prometheus, daemon, "No: relay refusing", "red")
    expect(prometheus, "Relays", "refusing", "red")
    prometheus.wait_for(lambda: prometheus.query('ALERTS{alertname="MailqueuedRelayRefusing", severity="critical"}'))
    refusal.clear()
    daemon.wait_until_empty(timeout=90)
    expect_verdict(prometheus, daemon, "Yes", "green")


def test_every_panel_uses_the_chosen_data_source():
    assert VARIABLES["datasource"]["type"] == "datasource"
    assert {user["datasource"]["uid"] for user in [*PANELS.values(), VARIABLES["instance"]]} == {"${datasource}"}


def test_the_answer_comes_first_and_the_panels_fill_the_grid_without_overlap():
    cells = []
    for panel in PANELS.values():
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += itertools.product(range(y, y + height), range(x, x + width))
    assert sorted(cells) == list(itertools.product(range(len(cells) // 24), range(24)))
    assert (PANELS[VERDICT]["gridPos"]["x"], PANELS[VERDICT]["gridPos"]["y"]) == (0, 0)
