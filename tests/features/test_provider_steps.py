"""The steps in docs/providers.md, from config to test mail, with local servers in the providers' places."""

import re
import shlex
import subprocess
import tomllib
from pathlib import Path

import pytest
from features.sign_in import deliver
from harness.daemon import ROOT
from harness.programs import need
from harness.tokens import Provider, TokenEndpoint

import mailqueued

PAGE = (ROOT / "docs/providers.md").read_text()
SECRET = "the-client-secret"


def steps(heading):
    """The config under a heading, and the words of each command."""
    section = re.split(r"\n##+ ", PAGE.partition(f"\n### {heading}\n")[2])[0]
    ((config,), (commands,)) = (re.findall(rf"(?ms)^```{kind}\n(.*?)^```", section) for kind in ("toml", "sh"))
    return tomllib.loads(config), [shlex.split(line.removeprefix("sudo ")) for line in commands.splitlines()]


@pytest.mark.parametrize(
    "heading", ["With an app password", "With OAuth", "As an application", "As the mailbox's user"]
)
def test_the_steps_end_in_delivered_mail(heading, make_daemon, make_relay, authorize, cleanup, tmp_path):
    config, commands = steps(heading)
    (table,) = config["relay"]
    if oauth := table.get("oauth"):
        secret = SECRET if "client_secret_file" in oauth else None
        provider = cleanup.enter_context(Provider(client_secret=secret) if "auth_url" in oauth else TokenEndpoint())
        oauth.update({key: value for key, value in provider.settings().items() if key.endswith(("_url", "_id"))})
        relay = make_relay(tls="starttls", tokens=provider.valid)
    else:
        relay = make_relay(tls="starttls", users={table["username"]: SECRET})
    table.update(host=relay.settings()["host"], port=relay.port, ca_file=relay.certificate.ca_file)
    for part in (table, oauth or {}):
        part.update(
            {key: tmp_path / Path(part[key]).name for key in ("password_file", "client_secret_file") & part.keys()}
        )
    daemon = make_daemon(table, {"queue": config["queue"]}, start=False)

    for words in commands:
        match words:
            case ["sudoedit", path]:
                (tmp_path / Path(path).name).write_text(f"{SECRET}\n")
            case ["mailqueued", "authorize", *options]:
                authorize(daemon, *options).complete("paste")
            case ["mailqueued", *arguments]:
                daemon.run(*arguments)
            case ["systemctl", "reload-or-restart", _]:
                daemon.start()
            case _:
                assert words[0] in ("install", "systemctl")

    deliver(daemon)
    assert relay.recipients == ["you@example.org", "user@example.org"]
    assert {mail.user for mail in relay.mails} == {table["username"]}


def test_the_redirect_address_to_register_with_microsoft_is_the_one_that_is_used(make_daemon, account, authorize):
    (address,) = re.findall(r"the redirect URI `(\S+)`", PAGE)
    command = authorize(make_daemon(account(), start=False))
    assert re.fullmatch(rf"{address}:\d+/", command.sign_in().partition("?")[0])  # Microsoft ignores the port.


def test_the_configs_that_0_1_0_documented_still_load(tmp_path):
    need("git")
    page = subprocess.check_output(["git", "show", "39a10e4:docs/providers.md"], cwd=ROOT, text=True)
    configs = re.findall(r"(?ms)^```toml\n(.*?)^```", page)
    assert len(configs) == 6
    for config in configs:
        (tmp_path / "old.toml").write_text(config)
        (relay,) = mailqueued.load_settings(tmp_path / "old.toml", {}).relay  # Connects to nothing.
        assert relay.host == tomllib.loads(config)["relay"][0]["host"]
