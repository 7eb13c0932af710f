"""Config files as editors and people write them: they work, or the message names the cause."""

import pytest
from senders.dialogue import plain
from senders.ways import delivered

from mailqueued import setting_keys

CONFIG = """\
# Büro
[queue]
path = "{daemon.database}"
retry_delay = "5m"
max_size = "1MB"

[ingress]
listen = ["127.0.0.1:0"]

[metrics]
listen = ""

[[relay]]
host = "127.0.0.1"
port = {relay.port}
tls = "none"
"""


@pytest.fixture
def save(make_daemon, relay):
    """Gives a daemon, not yet started, whose config is CONFIG with `old` replaced by `new`."""

    def save_config(old="", new="", encoding="utf-8"):
        assert old in CONFIG
        daemon = make_daemon(relay, start=False)
        daemon.config_path.write_bytes(CONFIG.replace(old, new).format(daemon=daemon, relay=relay).encode(encoding))
        return daemon

    return save_config


def complaint(daemon):
    done = daemon.run("check", check=False)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    return (done.stdout + done.stderr).replace(str(daemon.folder), "")


@pytest.mark.parametrize(
    "change",
    [
        ("\n", "\r\n"),
        ("", "", "utf-8-sig"),
        ("\n", " \t\n  "),
        ("{relay.port}", '"{relay.port}"'),
        ("[[relay]]", "[relay]"),
        ('["127.0.0.1:0"]', '"127.0.0.1:0"'),
        ('"5m"', '"5 min"'),
        ('"5m"', "300"),
        ('"1MB"', '"1 mb"'),
        ('"none"', '"None"'),
    ],
    ids=repr,
)
def test_a_config_in_another_spelling_works(save, relay, change):
    daemon = save(*change).start()
    daemon.send()
    assert delivered(daemon, relay)[0].recipients == ["user@example.org"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("", "", "utf-16"), ["UTF-8"]),
        (("", "", "latin-1"), ["UTF-8"]),
        (('"5m"', "5m"), ["line 4"]),
        (('"5m"', "“5m”"), ["line 4"]),
        (('"5m"', '"soon"'), ["retry_delay", "soon"]),
        (('"5m"', '\N{NO-BREAK SPACE}"5m"'), ["line 4", "NO-BREAK SPACE"]),
        (('"5m"', "-5"), ["retry_delay"]),
        (('"5m"', "true"), ["retry_delay"]),
        (('"5m"', "inf"), ["retry_delay"]),
        (('"5m"', "nan"), ["retry_delay"]),
        (('"1MB"', '"1,5MB"'), ["max_size"]),
        (("retry_delay", "retry-delay"), ["retry-delay", "retry_delay"]),
        (("[[relay]]", "[[relays]]"), ["relays", "relay"]),
        (("[queue]", "[[queue]]"), ["queue"]),
        (("{relay.port}", "70000"), ["port"]),
        (("{relay.port}", "true"), ["port"]),
        (('"none"', "false"), ["tls", "starttls"]),
        (('"127.0.0.1:0"', '"127.0.0.1"'), ["listen"]),
        (('"127.0.0.1:0"', '"tls:127.0.0.1:0"'), ["tls_cert"]),
        (("[ingress]", '[ingress]\nallow_networks = ["office"]'), ["allow_networks", "office"]),
        (("[ingress]", '[aliases]\nroot = "ops@"\n[ingress]'), ["root", "ops@"]),
        (("[ingress]", "[aliases]\nroot = []\n[ingress]"), ["root", "address"]),
        (("[ingress]", "[aliases]\nroot = 5\n[ingress]"), ["root"]),
        (("[ingress]", '[aliases]\nfirst.last = "a@example.org"\n[ingress]'), ["first", "quotes"]),
    ],
    ids=repr,
)
def test_a_config_that_cannot_be_read_gets_a_message_that_names_the_cause(save, change, words):
    message = complaint(save(*change))
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("content", [b"two words", b"two words\n", b"two words\r\n", b"\xef\xbb\xbftwo words\r\n"])
def test_a_password_file_works_as_an_editor_saves_it(make_relay, make_daemon, connect, tmp_path, content):
    path = tmp_path / "password"
    path.write_bytes(content)
    relay = make_relay(tls="starttls", users={"app": "two words"})
    ingress = {"allow_networks": [], "user": [{"name": "printer", "password_file": path}]}
    daemon = make_daemon(relay.settings(password=None, password_file=path), {"ingress": ingress})
    client = connect(daemon.port)
    client.hello()
    assert client.say(plain("printer", "two words")).startswith("235 ")
    client.transact()
    assert delivered(daemon, relay)[0].user == "app"


@pytest.mark.parametrize(
    ("config", "relay_keys", "words"),
    [
        ({"aliases": {"*@*": "a@example.org"}}, {}, ["*@*", '"*"', "@domain"]),
        ({"aliases": {"*@example.com": "a@example.org"}}, {}, ["*@example.com", "@domain"]),
        ({"aliases": {"@*.lan": "a@example.org"}}, {}, ["@*.lan", "@domain"]),
        ({"aliases": {"root@": "a@example.org"}}, {}, ["root@", "local name"]),
        ({"aliases": {"root, admin": "a@example.org"}}, {}, ["root, admin", "local name"]),
        ({"aliases": {"": "a@example.org"}}, {}, ["local name"]),
        ({"aliases": {"root": "a@example.org", "Root": "b@example.org"}}, {}, ["root", "twice"]),
        ({"queue": {"redirect_to": "inbox"}}, {}, ["redirect_to", "address"]),
        ({"queue": {"redirect_to": "a@example.org", "redirect_except": ["example.com"]}}, {}, ['"@example.com"']),
        ({"queue": {"redirect_to": "a@example.org", "redirect_except": ["*@example.com"]}}, {}, ['"@example.com"']),
        ({}, {"senders": ["*@example.com"]}, ["senders", '"@example.com"']),
        ({}, {"tls_name": "relay.example.com"}, ["tls_name", "starttls"]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_key_that_can_never_take_effect_is_refused_with_what_to_use(make_daemon, relay, config, relay_keys, words):
    daemon = make_daemon(relay.settings(**relay_keys), config, start=False)
    message = complaint(daemon)
    assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize("empty", ["", " "])
def test_empty_variables_count_as_unset(make_relay, make_daemon, tmp_path, empty):
    """Compose passes each variable that is not filled in as empty."""
    names = {"MAILQUEUED_" + "_".join(keys).upper() for keys in setting_keys()} | {"MAILQUEUED_ALIASES_ROOT"}
    env = dict.fromkeys(names - {"MAILQUEUED_INGRESS_LISTEN", "MAILQUEUED_METRICS_LISTEN"}, empty)
    path = tmp_path / "password"
    path.write_text("secret")
    relay = make_relay(tls="starttls", users={"app": "secret"})
    config = {"aliases": {"root": "ops@example.org"}}
    daemon = make_daemon(relay.settings(password=None, password_file=path), config, env=env)
    daemon.sendmail("root", input="From: app@example.com\n\nHi\n")
    (mail,) = delivered(daemon, relay)
    assert (mail.user, mail.recipients) == ("app", ["ops@example.org"])


def test_an_empty_variable_turns_a_listener_off(make_daemon, relay):
    daemon = make_daemon(relay, env={"MAILQUEUED_INGRESS_LISTEN": "", "MAILQUEUED_METRICS_LISTEN": ""})
    assert daemon.events("listening") == []
