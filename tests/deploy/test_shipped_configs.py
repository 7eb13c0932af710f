"""The example config, the image's and the StatefulSet's."""

import re
import tomllib

import pytest
from harness.ports import HOST
from shipped import DEPLOY, kubernetes_objects

EXAMPLE = (DEPLOY / "mailqueued.toml").read_text()
CONFIGS = {
    "example": EXAMPLE,
    "example with every option on": re.sub(r"^#(?=\S)", "", EXAMPLE, flags=re.MULTILINE),
    "image": (DEPLOY / "docker/mailqueued.toml").read_text(),
    "kubernetes": kubernetes_objects()["ConfigMap", "mailqueued"]["data"]["mailqueued.toml"],
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_daemon_delivers_with_it(name, make_daemon, make_relay, make_token_endpoint, tmp_path):
    """Only the places are overridden: paths, listeners, the webhook and the relay's address."""
    relay = make_relay(users={"server@example.com": "secret"}, tls="starttls")
    (tmp_path / "password").write_text("secret\n")
    daemon = make_daemon(start=False)
    daemon.config_path.write_text(CONFIGS[name])
    daemon.env = {
        "MAILQUEUED_QUEUE_PATH": str(daemon.database),
        "MAILQUEUED_QUEUE_ALIASES_FILE": str(tmp_path / "aliases"),
        "MAILQUEUED_NOTIFY_URL": make_token_endpoint().url,
        "MAILQUEUED_INGRESS_LISTEN": f"{HOST}:0",
        "MAILQUEUED_METRICS_LISTEN": f"{HOST}:0",
        "MAILQUEUED_RELAY_HOST": HOST,
        "MAILQUEUED_RELAY_PORT": str(relay.port),
        "MAILQUEUED_RELAY_TLS": "starttls",
        "MAILQUEUED_RELAY_CA_FILE": str(relay.certificate.ca_file),
        "MAILQUEUED_RELAY_USERNAME": "server@example.com",
        "MAILQUEUED_RELAY_PASSWORD_FILE": str(tmp_path / "password"),
    }
    daemon.start().send()
    daemon.wait_for_event("sent")
    assert relay.recipients == ["user@example.org"]


@pytest.mark.parametrize("name", CONFIGS)
def test_it_leaves_the_times_unset_because_setting_one_turns_its_safety_net_off(name):
    assert not {"retry_delay", "max_tries", "keep_failed"} & set(tomllib.loads(CONFIGS[name])["queue"])


def test_the_example_shows_repeat_limit():
    assert "repeat_limit" in tomllib.loads(CONFIGS["example with every option on"])["queue"]
