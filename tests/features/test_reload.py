"""SIGHUP and `reload` take a changed config, or refuse it whole, and disturb nothing that is under way."""

import json
import signal
import smtplib
import subprocess

import pytest
from harness.ports import HOST, free_port, is_listening
from harness.relay import STALL
from harness.tls import Certificate
from senders.dialogue import Dialogue, Upload, plain

EX_CONFIG = 78
USER = "app@example.com"


def deliver(daemon, **options):
    daemon.wait_for_event("sent", id=daemon.send(**options))


def hang_up(daemon, outcome="reloaded"):
    count = len(daemon.events(outcome))
    daemon.send_signal(signal.SIGHUP)
    return daemon.wait_for_event(outcome, count=count + 1)


def status(daemon):
    return json.loads(daemon.run("status", "--json", check=False).stdout)


def refusal(daemon):
    """What `reload` says of a config that it refuses."""
    done = daemon.run("reload", check=False)
    assert done.returncode == EX_CONFIG, done
    return done.stdout + done.stderr


@pytest.fixture(params=["SIGHUP", "command"])
def reload(request):
    return hang_up if request.param == "SIGHUP" else lambda daemon: daemon.run("reload")


@pytest.fixture
def begin_reload(cleanup):
    """Starts the command, and does not wait for it."""

    def begin(daemon):
        process = cleanup.enter_context(subprocess.Popen([*daemon.program, "reload"], env=daemon.environment()))
        cleanup.callback(process.kill)
        return process

    return begin


# What is taken


def test_a_new_relay_takes_over_in_the_same_process(daemon, relay, make_relay, reload):
    deliver(daemon, to="before@example.org")
    new = make_relay()
    daemon.configure(relay=new)
    reload(daemon)
    deliver(daemon, to="after@example.org")
    assert (relay.recipients, new.recipients) == (["before@example.org"], ["after@example.org"])
    assert daemon.running
    assert len(daemon.events("ready")) == 1
    daemon.wait_for(lambda: relay.open_connections == 0)


def test_metrics_keep_their_counts_and_follow_the_relays(make_daemon, relay):
    daemon = make_daemon(relay.settings(name="old"))
    deliver(daemon)
    daemon.configure(relay=relay.settings(name="new"))
    daemon.run("reload")
    deliver(daemon)
    daemon.wait_for(lambda: daemon.metric("sent_total") == 2)
    assert [name for name in daemon.metrics() if "relay_up" in name] == ['mailqueued_relay_up{relay="new"}']


def test_new_aliases_and_senders_apply(daemon, relay):
    daemon.configure(aliases={"root": "ops@example.org"}, queue={"default_from": "host@example.com"})
    daemon.run("reload")
    deliver(daemon, sender="cron", to="root")
    assert (relay.mails[0].sender, relay.recipients) == ("host@example.com", ["ops@example.org"])


def test_a_new_size_limit_applies(daemon):
    daemon.configure(queue={"max_size": 2000})
    daemon.run("reload")
    with daemon.smtp() as client:
        assert client.esmtp_features["size"] == "2000"
    with pytest.raises(smtplib.SMTPDataError, match="552"):
        daemon.send(body="A line.\n" * 500)


def test_a_changed_password_for_clients_applies(make_daemon, relay):
    daemon = make_daemon(relay, {"ingress": {"user": [{"name": "app", "password": "old"}]}})
    daemon.configure(ingress={"user": [{"name": "app", "password": "new"}]})
    daemon.run("reload")
    with Dialogue(daemon.port) as client:
        client.hello()
        assert client.codes(plain("app", "old"), plain("app", "new")) == ["535", "235"]


def test_a_certificate_for_clients_can_be_added_and_exchanged(daemon, certificate, tmp_path):
    for each in (certificate, Certificate(tmp_path / "other")):
        daemon.configure(ingress={"tls_cert": each.cert_file, "tls_key": each.key_file})
        daemon.run("reload")
        with daemon.smtp() as client:
            assert client.starttls(context=each.client_context)[0] == 220


def test_a_network_that_is_no_longer_allowed_is_refused(daemon):
    daemon.configure(ingress={"allow_networks": ["127.0.0.2/32"]})
    daemon.run("reload")
    with Dialogue(daemon.port) as client:
        assert not (client.greeting.startswith("220") and client.hello() and client.transact().startswith("250"))
    with Dialogue(daemon.port, source="127.0.0.2") as client:
        client.hello()
        assert client.transact().startswith("250")


def test_mail_that_waits_for_a_dead_relay_goes_to_its_replacement(daemon, relay, make_relay):
    relay.stop()
    row_id = daemon.send()
    daemon.wait_for_event("deferred", id=row_id)
    daemon.configure(relay=make_relay())
    daemon.run("reload")
    daemon.wait_for_event("sent", id=row_id)


def test_waiting_mail_follows_new_routes(make_daemon, relay, make_relay):
    daemon = make_daemon(relay.settings(rate="1/h"))
    deliver(daemon)
    row_id = daemon.send(sender="shop@example.net")
    shop = make_relay()
    daemon.configure(relay=[relay.settings(rate="1/h"), shop.settings(senders=["@example.net"])])
    daemon.run("reload")
    daemon.wait_for_event("sent", id=row_id)
    assert [mail.sender for mail in shop.mails] == ["shop@example.net"]


def test_a_new_login_is_used_in_place_of_a_pooled_connection(make_daemon, make_relay):
    relay = make_relay(tls="starttls", users={"first": "one", "second": "two"})
    daemon = make_daemon(relay)
    deliver(daemon)
    daemon.configure(relay=relay.settings(username="second", password="two"))
    daemon.run("reload")
    deliver(daemon)
    assert [mail.user for mail in relay.mails] == ["first", "second"]


# What is refused


@pytest.mark.parametrize(
    ("addition", "named"),
    [("[oops\n", "line"), ("[notify]\nurll = 1", "urll"), ('[[relay]]\nhost = "localhost"\nrate = "fast"', "rate")],
    ids=["syntax", "unknown key", "bad value"],
)
def test_a_wrong_config_is_refused_with_its_message_and_the_old_one_stays(daemon, relay, make_relay, addition, named):
    daemon.configure(relay=make_relay())
    daemon.config_path.write_text(daemon.config_path.read_text() + addition)
    event = hang_up(daemon, "reload_refused")
    assert named in event["error"]
    assert named in refusal(daemon)
    deliver(daemon)
    assert len(relay.mails) == 1
    assert daemon.events("reloaded") == []


def test_a_config_file_that_has_gone_is_refused_and_may_come_back(daemon, relay):
    daemon.config_path.unlink()
    assert str(daemon.config_path) in hang_up(daemon, "reload_refused")["error"]
    deliver(daemon)
    daemon.configure()
    daemon.run("reload")


def test_a_certificate_that_cannot_be_loaded_is_refused_with_the_rest(daemon, relay, make_relay, tmp_path):
    daemon.configure(relay=make_relay(), ingress={"tls_cert": tmp_path / "missing.pem"})
    assert "missing.pem" in refusal(daemon)
    deliver(daemon)
    assert len(relay.mails) == 1


def test_the_command_says_so_when_no_daemon_runs(daemon):
    daemon.kill()
    done = daemon.run("reload", check=False)
    assert done.returncode != 0
    assert "no daemon" in done.stderr


def test_a_refusal_does_not_answer_the_next_reload(daemon, tmp_path):
    daemon.configure(ingress={"tls_cert": tmp_path / "missing.pem"})
    refusal(daemon)
    daemon.configure(ingress={"tls_cert": None})
    daemon.run("reload")


# What needs a restart


@pytest.mark.parametrize("section", ["ingress", "metrics", "web"])
def test_a_new_listener_is_named_as_needing_a_restart_and_the_rest_is_taken(daemon, make_relay, section):
    port, new = free_port(), make_relay()
    password = {"password": "a long enough password"} if section == "web" else {}
    daemon.configure(relay=new, **{section: {"listen": f"{HOST}:{port}"} | password})
    assert f"{section}.listen needs a restart" in daemon.run("reload").stdout
    assert not is_listening(port)
    deliver(daemon)
    assert len(new.mails) == 1
    assert status(daemon)["config_changed"] is True


def test_removing_the_web_table_is_named_as_needing_a_restart_and_the_rest_is_taken(make_daemon, relay, make_relay):
    daemon, new = make_daemon(relay, {"web": {"listen": f"{HOST}:0", "password": "a long password"}}), make_relay()
    del daemon.config["web"]
    daemon.configure(relay=new)
    for _ in range(2):
        assert "web.listen needs a restart" in daemon.run("reload").stdout
    deliver(daemon)
    assert len(new.mails) == 1


def test_a_tls_listener_that_is_removed_with_its_certificate_serves_until_a_restart(make_daemon, relay, certificate):
    tls = {"listen": [f"{HOST}:0", f"tls:{HOST}:0"], "tls_cert": certificate.cert_file, "tls_key": certificate.key_file}
    daemon = make_daemon(relay, {"ingress": tls})
    daemon.configure(ingress={"listen": [f"{HOST}:0"], "tls_cert": None, "tls_key": None})
    assert "ingress.listen needs a restart" in daemon.run("reload").stdout
    deliver(daemon)
    with smtplib.SMTP_SSL(HOST, daemon.port_of("tls"), "client.test", timeout=30) as client:
        assert client.noop()[0] == 250


def test_a_new_database_is_named_as_needing_a_restart(daemon, tmp_path):
    daemon.configure(queue={"path": tmp_path / "other" / "queue.db"})
    assert hang_up(daemon)["needs_restart"] == "queue.path"
    done = daemon.run("reload", check=False)
    assert done.returncode != 0
    assert "queue.path" in done.stderr
    deliver(daemon)
    assert not (tmp_path / "other" / "queue.db").exists()


# What status says


def test_status_says_when_the_file_differs_from_what_is_running(daemon):
    assert status(daemon)["config_changed"] is False
    assert "reload" not in daemon.run("status").stdout
    daemon.configure(queue={"max_tries": 7})
    assert status(daemon)["config_changed"] is True
    assert "mailqueued reload" in daemon.run("status").stdout
    daemon.run("reload")
    assert status(daemon)["config_changed"] is False


def test_status_asks_for_a_restart_where_a_reload_cannot_help(daemon):
    daemon.configure(metrics={"listen": ""})
    daemon.run("reload")
    assert "a restart takes it" in daemon.run("status").stdout


def test_status_goes_on_saying_so_after_a_refusal(daemon, tmp_path):
    daemon.configure(ingress={"tls_cert": tmp_path / "missing.pem"})
    refusal(daemon)
    assert status(daemon)["config_changed"] is True


# What is under way


def test_a_submission_under_way_is_completed(daemon, relay, make_relay):
    new = make_relay()
    with Upload(daemon) as upload, Dialogue(daemon.port) as between:
        upload.write(b"Subject: Halves\r\n\r\nThe first half.\r\n")
        assert between.codes("EHLO client.test", "MAIL FROM:<app@example.com>") == ["250", "250"]
        daemon.configure(relay=new)
        daemon.run("reload")
        assert upload.finish(b"The second half.\r\n.\r\n").startswith("250 ")
        assert between.codes("RCPT TO:<b@example.org>", "DATA", "Subject: B\r\n\r\nB\r\n.") == ["250", "354", "250"]
        assert upload.transact().startswith("250 ")
    daemon.wait_for_event("sent", count=3)
    assert sum(mail.data.endswith(b"The first half.\r\nThe second half.\r\n") for mail in new.mails) == 1


def test_a_reply_that_is_due_is_awaited_while_mail_is_still_accepted(daemon, relay, make_relay, begin_reload):
    stall = relay.fault("dot", STALL, take=True, times=1)
    first = daemon.send(to="first@example.org")
    daemon.wait_for(lambda: stall.hits)
    new = make_relay()
    daemon.configure(relay=new)
    daemon.send_signal(signal.SIGHUP)
    command = begin_reload(daemon)
    others = [f"other{number}@example.org" for number in range(5)]
    for recipient in others:
        daemon.send(to=recipient)
    stall.clear()
    assert command.wait(60) == 0
    daemon.wait_for_event("sent", id=first)
    daemon.wait_until_empty()
    assert sorted(relay.recipients + new.recipients) == ["first@example.org", *others]
    assert daemon.events("uncertain") == []


@pytest.mark.parametrize("stage", ["greeting", "rcpt", "data"])
def test_a_mail_that_is_part_way_to_the_old_relay_arrives_once_and_spends_no_try(make_daemon, relay, make_relay, stage):
    stall = relay.fault(stage, STALL)
    daemon = make_daemon(relay)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    new = make_relay()
    daemon.configure(relay=new)
    daemon.send_signal(signal.SIGHUP)
    status(daemon)  # Takes long enough for the signal to arrive first.
    stall.clear()
    daemon.wait_for_event("reloaded")
    daemon.wait_until_empty()
    assert len(relay.mails + new.mails) == 1
    assert daemon.events("deferred") == []


def test_a_stop_during_a_reload_is_clean(daemon, relay):
    stall = relay.fault("dot", STALL, take=True)
    daemon.send()
    daemon.wait_for(lambda: stall.hits)
    daemon.configure(relay=relay.settings(connections=2))
    daemon.send_signal(signal.SIGHUP)
    daemon.send_signal(signal.SIGTERM)
    daemon.wait_for_event("stopping")
    stall.clear()
    assert daemon.wait_exit() == 0
    assert daemon.rows() == []


# What is remembered


@pytest.fixture
def locked_out(make_daemon, make_relay):
    """A daemon with one mail, whose login has been refused once, and its relay."""
    relay = make_relay(tls="starttls", users={USER: "right"})
    daemon = make_daemon(relay.settings(password="wrong"))
    daemon.wait_for_event("relay_down")
    daemon.wait_for_event("deferred", id=daemon.send())
    return daemon, relay


@pytest.mark.parametrize("change", [{}, {"connections": 2}, {"rate": "5/s"}], ids=["none", "connections", "rate"])
def test_a_logins_back_off_is_not_forgotten(locked_out, change):
    daemon, relay = locked_out
    daemon.configure(relay=relay.settings(password="wrong", **change), queue={"max_tries": 7})
    for _ in range(3):
        hang_up(daemon)
    assert status(daemon)["relays"][0]["state"] == "down"
    gaps = [later.time - earlier.time for earlier, later in zip(relay.logins, relay.logins[1:], strict=False)]
    assert [gap for gap in gaps if gap < 10] == []


def test_a_corrected_password_does_not_wait_for_the_back_off(locked_out):
    daemon, relay = locked_out
    daemon.configure(relay=relay)
    daemon.run("reload")
    daemon.wait_for_event("sent", timeout=10)


def test_a_rate_is_not_refilled(make_daemon, relay, make_relay):
    other = make_relay().settings(senders=["@example.net"])
    daemon = make_daemon([relay.settings(rate="1/h"), other])
    deliver(daemon)
    daemon.send()
    daemon.configure(relay=[relay.settings(rate="1/h", connections=2), other])
    daemon.run("reload")
    deliver(daemon, sender="later@example.net")
    assert len(relay.mails) == 1
    assert [row["state"] for row in daemon.rows()] == ["queued"]
