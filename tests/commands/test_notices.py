"""notify.url hears when trouble begins and ends, and notify.heartbeat_url is called while there is none."""

import textwrap
import time

import pytest
from harness.daemon import patched
from harness.relay import CLOSE
from views import deliver
from webhook import SECRET, Webhook

QUICK = "mailqueued.NOTICE_INTERVAL = mailqueued.HEARTBEAT_INTERVAL = 0.1\n"
SEVERAL_LOOKS = 0.8


@pytest.fixture
def hook(cleanup):
    return cleanup.enter_context(Webhook())


@pytest.fixture
def heart(cleanup):
    return cleanup.enter_context(Webhook())


@pytest.fixture
def daemon(make_daemon, relay, hook, heart):
    config = {"notify": {"url": hook.url, "heartbeat_url": heart.url}, "queue": {"hostname": "box.example.com"}}
    return make_daemon(relay.settings(name="main"), config, program=patched(QUICK))


def wait_for_story(daemon, hook, *story):
    daemon.wait_for(lambda: len(hook.notices) >= len(story))
    time.sleep(SEVERAL_LOOKS)
    assert hook.story() == list(story)


def test_an_outage_is_told_when_it_begins_and_when_it_ends(daemon, relay, hook):
    relay.stop()
    daemon.send()
    daemon.wait_for(lambda: hook.notices)
    relay.start()
    wait_for_story(daemon, hook, ("relay_down", "begins"), ("relay_down", "ends"))
    method, path, headers, _ = hook.requests[0]
    assert (method, headers.get_content_type()) == ("POST", "application/json")
    assert hook.url.endswith(path)
    begins, ends = hook.notices
    assert begins.keys() == ends.keys() == {"text", "condition", "state", "severity", "host"}
    assert begins["host"] == "box.example.com"
    assert "box.example.com" in begins["text"]
    assert "main" in begins["text"]
    assert ends["text"] != begins["text"]


def test_with_the_real_intervals_a_wrong_password_is_told_within_the_promised_time(make_daemon, make_relay, hook):
    relay = make_relay(tls="starttls", users={"app@example.com": "right"})
    relay.fault("auth", "535 5.7.8 No login for app@example.com")
    daemon = make_daemon(relay.settings(password="hunter2"), {"notify": {"url": hook.url}})
    daemon.wait_for(lambda: hook.notices, timeout=30)
    assert hook.story() == [("relay_down", "begins")]
    assert [secret for secret in ("hunter2", "app@") if secret in str(hook.notices)] == []


def test_a_thousand_failures_make_one_notice(daemon, relay, hook):
    relay.fault("rcpt", "550 5.1.1 No such user")
    for batch in range(4):
        daemon.send(to=[f"user{batch}.{number}@example.org" for number in range(250)])
        daemon.wait_for_event("failed", count=250 * (batch + 1))
        time.sleep(0.2)
    wait_for_story(daemon, hook, ("failed", "begins"))


def test_no_notice_carries_an_address_or_a_subject_even_if_the_relay_repeats_them(daemon, relay, hook):
    def send(name):
        return daemon.send(sender="private@private.example", to=f"{name}@private.example", subject=f"Private {name}")

    relay.fault("rcpt", "550 5.1.1 <gone@private.example> is unknown", times=1)
    daemon.wait_for_event("failed", id=send("gone"))
    relay.fault("dot", CLOSE, times=1)
    daemon.wait_for_event("uncertain", id=send("doubt"))
    daemon.insert(state="held", subject="Private", error="held for private@private.example")
    relay.fault("dot", '554 5.7.1 private@private.example may not send "Private"')
    for name in "abcde":
        send(name)
    daemon.wait_for(lambda: {"failed", "uncertain", "held", "relay_refusing"} <= dict(hook.story()).keys())
    assert "private" not in str(hook.notices).lower()


def test_a_restart_neither_repeats_a_notice_nor_forgets_its_end(daemon, hook):
    daemon.insert(state="held")
    wait_for_story(daemon, hook, ("held", "begins"))
    wait_for_story(daemon.restart(), hook, ("held", "begins"))
    daemon.stop()
    daemon.run("delete", "--all")
    wait_for_story(daemon.start(), hook, ("held", "begins"), ("held", "ends"))


def test_trouble_that_began_before_the_url_was_set_is_told(make_daemon, relay, hook, heart):
    daemon = make_daemon(relay, {"notify": {"heartbeat_url": heart.url}}, program=patched(QUICK))
    daemon.insert(state="held")
    time.sleep(SEVERAL_LOOKS)
    daemon.configure(notify={"url": hook.url})
    daemon.run("reload")
    wait_for_story(daemon, hook, ("held", "begins"))


def test_a_condition_that_becomes_critical_is_told_again(daemon, make_relay, relay, hook):
    spare = make_relay()
    relay.stop()
    daemon.configure(relay=[relay, spare])
    daemon.restart().wait_for(lambda: hook.notices)
    spare.stop()
    daemon.send()
    wait_for_story(daemon, hook, ("relay_down", "begins"), ("relay_down", "begins"))
    assert hook.notices[0]["severity"] != hook.notices[1]["severity"]


def test_a_slow_receiver_holds_up_neither_mail_nor_a_stop(daemon, hook, heart):
    heart.answering.clear()
    hook.answering.clear()
    calls = len(heart.requests)
    daemon.wait_for(lambda: len(heart.requests) > calls)
    daemon.insert(state="held")
    daemon.wait_for(lambda: hook.requests)
    for _ in range(20):
        deliver(daemon)
    assert daemon.get("/healthz")[0] == 200
    assert daemon.stop() == 0
    assert daemon.events("notice_failed") == []  # So no call had yet timed out.


def test_a_receiver_that_never_answers_is_given_up_on_and_tried_again(daemon, hook):
    daemon.program = patched(QUICK + "mailqueued.HTTP_TIMEOUT = 1")
    daemon.restart()
    hook.reply = b""
    hook.answering.clear()
    daemon.insert(state="held")
    daemon.wait_for(lambda: hook.requests)
    hook.reply = 200
    daemon.wait_for_event("notice_failed")
    hook.answering.set()
    wait_for_story(daemon, hook, ("held", "begins"))


def test_a_receiver_that_was_down_gets_the_notice_when_it_is_back(daemon, hook):
    hook.stop()
    daemon.insert(state="held")
    daemon.wait_for_event("notice_failed")
    deliver(daemon)
    hook.start()
    wait_for_story(daemon, hook, ("held", "begins"))
    assert SECRET not in daemon.log()


@pytest.mark.parametrize("reply", [500, 404, 302, f"\x00 no HTTP at {SECRET}\r\n".encode()], ids=lambda r: str(r)[:3])
def test_a_wrong_answer_is_tried_again_and_its_url_is_not_logged(daemon, hook, reply):
    hook.reply = reply
    daemon.insert(state="held")
    daemon.wait_for_event("notice_failed")
    hook.reply = 204
    wait_for_story(daemon, hook, ("held", "begins"))
    assert all(hook.url.endswith(path) for _, path, _, _ in hook.requests)
    assert SECRET not in daemon.log()


def test_the_heartbeat_stops_during_trouble_and_starts_again(daemon, hook, heart):
    daemon.wait_for(lambda: len(heart.requests) >= 3)
    assert hook.requests == []
    daemon.run("pause")
    daemon.wait_for(lambda: hook.notices)
    calls = len(heart.requests)
    time.sleep(SEVERAL_LOOKS)
    assert len(heart.requests) == calls
    daemon.run("resume")
    daemon.wait_for(lambda: len(heart.requests) > calls)


@pytest.mark.parametrize("error", ["CorruptError", "IOError"])
def test_the_heartbeat_stops_while_the_queue_cannot_be_surveyed(daemon, heart, tmp_path, error):
    """SQLite fails only where rows are counted, as for a bad page that nothing else reads."""
    fault = tmp_path / "fault"
    failing = f"""
        import apsw, os, threading

        def trace(cursor, statement, values):
            is_aside = threading.current_thread() is not threading.main_thread()
            if is_aside and "count(" in statement.lower() and os.path.exists({str(fault)!r}):
                os.write(1, b"a count has failed\\n")
                raise apsw.{error}("a bad page")
            return True

        apsw.connection_hooks.append(lambda connection: connection.set_exec_trace(trace))
    """
    daemon.stop()
    daemon.program, calls = patched(QUICK + textwrap.dedent(failing)), len(heart.requests)
    daemon.start().wait_for(lambda: len(heart.requests) >= calls + 2)
    fault.touch()
    daemon.wait_for(lambda: daemon.log().count("a count has failed") >= 2)
    calls = len(heart.requests) + 1  # One may be on its way.
    time.sleep(SEVERAL_LOOKS)
    assert len(heart.requests) <= calls
    fault.unlink()
    daemon.wait_for(lambda: len(heart.requests) > calls)


def test_the_heartbeat_outlasts_a_receiver_that_is_down_and_then_wrong(daemon, heart):
    heart.stop()
    daemon.wait_for_event("notice_failed")
    heart.reply, calls = 500, len(heart.requests)
    heart.start()
    daemon.wait_for(lambda: len(heart.requests) >= calls + 2)
    assert SECRET not in daemon.log()


def test_urls_can_come_from_files_and_are_shown_nowhere(make_daemon, relay, hook, heart, tmp_path):
    files = {"url_file": tmp_path / "url", "heartbeat_url_file": tmp_path / "heartbeat"}
    for file, receiver in zip(files.values(), (hook, heart), strict=True):
        file.write_text(receiver.url + "\n")
    daemon = make_daemon(relay, {"notify": files}, program=patched(QUICK))
    daemon.wait_for(lambda: heart.requests)
    daemon.insert(state="held")
    daemon.wait_for(lambda: hook.notices)
    shown = [daemon.run(*command).stdout for command in (["status"], ["status", "--json"], ["check"])]
    assert SECRET not in "".join([*shown, daemon.get("/metrics")[1], daemon.log()])


@pytest.mark.parametrize("key", ["url", "heartbeat_url"])
def test_a_bad_url_is_refused_without_being_shown(make_daemon, relay, key):
    done = make_daemon(relay, {"notify": {key: f"htps://127.0.0.1/{SECRET}"}}, start=False).run("serve", check=False)
    assert done.returncode == 78
    assert f"notify.{key}" in done.stderr
    assert SECRET not in done.stderr
