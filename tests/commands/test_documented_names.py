"""The settings, commands and options in the docs are those of the program, and the examples work."""

import argparse
import functools
import re
import shlex
import tomllib

import pytest
from harness.daemon import ROOT, to_toml

import mailqueued

DOCS = ROOT / "docs"
PAGES = {path.name: path.read_text() for path in [*ROOT.glob("README.md"), *sorted(DOCS.glob("*.md"))]}
KEYS = {".".join(keys) for keys in mailqueued.setting_keys()}
PROVIDERS = ["Microsoft 365", "Gmail", "Amazon SES", "SendGrid", "Mailgun", "Postmark"]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def code_in(text):
    """Each line of a code block, and each span in backticks."""
    fenced = "".join(blocks(text, r"\w*")).splitlines()
    return fenced + re.findall(r"^    (.+)", text, re.MULTILINE) + re.findall(r"`([^`\n]+)`", text)


def command_parsers():
    (commands,) = (a for a in mailqueued.argument_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return commands.choices


def options_of(parser):
    return set(re.findall(r"--[a-z-]+", parser.format_help()))


def setting_rows():
    """The default column of the reference, by key."""
    return dict(re.findall(r"^\| `(\w+(?:\.\w+)+)` \| (.*?) \|", PAGES["settings.md"], re.MULTILINE))


@pytest.fixture
def load(tmp_path):
    """Read a config, which connects to nothing."""

    def load(text):
        (tmp_path / "example.toml").write_text(text)
        return mailqueued.load_settings(tmp_path / "example.toml", {})

    return load


def test_the_reference_lists_exactly_the_programs_settings():
    assert set(setting_rows()) == KEYS


def test_the_documented_defaults_are_the_programs(load):
    def in_force(config):
        settings = load(to_toml(config))
        queue, relay = settings.queue, settings.relay[0]
        return queue, settings.ingress, settings.metrics, vars(relay) | {"tls": relay.security}

    bare = {"queue": {}, "ingress": {}, "metrics": {}, "relay": {"host": "smtp.example.com"}}
    defaults = load(to_toml(bare))
    sections = vars(defaults) | {"relay": defaults.relay[0]}
    for key, cell in setting_rows().items():
        section, *names = key.split(".")
        if literal := re.fullmatch(r"`([^`]+)`", cell):
            stated = tomllib.loads(f"{names[0]} = {literal[1]}")
            assert in_force(bare | {section: bare[section] | stated}) == in_force(bare), key
        elif cell != "required":
            assert not functools.reduce(lambda table, name: getattr(table, name, None), names, sections[section]), key


def test_the_example_variables_and_values_are_understood():
    page = PAGES["settings.md"]
    variables = dict(re.findall(r"`(MAILQUEUED_\w+)=(.+?)`", page)) | {
        "MAILQUEUED_RELAY_USERNAME": "app",
        "MAILQUEUED_RELAY_OAUTH_TOKEN_URL": "https://login.example.com/token",
        "MAILQUEUED_RELAY_OAUTH_CLIENT_SECRET": "secret",
        "MAILQUEUED_INGRESS_USER_PASSWORD": "secret",
    }
    settings = mailqueued.load_settings(None, variables)
    assert (settings.queue.tries, settings.queue.retry_delay) == (5, (60, 600, 3600))
    assert (settings.relay[0].oauth.client_id, settings.ingress.user[0].name) == ("abc", "app")
    assert settings.aliases == {"root": ("ops@example.com",)}
    for kind, parse in {"time": mailqueued.as_duration, "size": mailqueued.as_size, "rate": mailqueued.as_rate}.items():
        values = re.findall(r'`"(.+?)"`', re.search(rf"^\| {kind} \|.*", page, re.MULTILINE)[0])
        assert len(set(map(parse, values))) == len(values) > 0


def test_the_reference_lists_exactly_the_programs_commands_and_options():
    rows = re.findall(r"^\| `mailqueued ([a-z-]+)(.*?)` \|", PAGES["commands.md"], re.MULTILINE)
    filters = set(re.findall(r"^\| `(--[a-z-]+)", PAGES["commands.md"], re.MULTILINE))
    documented = {
        command: {"--help", "--config", *re.findall(r"--[a-z-]+", usage), *(filters if "FILTER" in usage else ())}
        for command, usage in rows
    }
    assert documented == {command: options_of(parser) for command, parser in command_parsers().items()}
    assert options_of(mailqueued.argument_parser()) <= set(code_in(PAGES["commands.md"]))


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_option_on_a_page_exists(page):
    parsers = command_parsers()
    call = r"(?:^|\$ |sudo |\| |/bin/|uv run )mailqueued(?:\.py)?(?: --config \S+)? ([a-z][a-z-]+)\b([^|#;&]*)"
    for command, rest in (match for code in code_in(PAGES[page]) for match in re.findall(call, code)):
        assert command in parsers
        assert set(re.findall(r"(?<!\S)--[a-z-]+", rest)) <= options_of(parsers[command]), command


@pytest.mark.parametrize("page", PAGES)
def test_every_setting_and_variable_on_a_page_exists(page):
    named = set(re.findall(r"`((?:queue|ingress|metrics|relay|notify|web|dkim)(?:\.\w+)+)[` ]", PAGES[page]))
    assert named - KEYS - {"queue.db", "relay.env", "ingress.user", "relay.oauth"} == set()
    variables = set(re.findall(r"MAILQUEUED_(?!ALIASES_|CONFIG\b)([A-Z_]++)(?!\*)", PAGES[page]))
    assert variables - {key.upper().replace(".", "_") for key in KEYS} == set()


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if blocks(text, "toml")])
def test_every_config_on_a_page_loads(load, page):
    for block in blocks(PAGES[page], "toml"):
        assert load(block) != load(""), block


@pytest.mark.parametrize("provider", PROVIDERS)
def test_each_provider_has_a_complete_config_with_no_secret_in_it(load, provider):
    section = PAGES["providers.md"].partition(f"\n## {provider}\n")[2].partition("\n## ")[0]
    settings = load(blocks(section, "toml")[0])
    (relay,) = settings.relay
    assert settings.queue.default_from
    assert relay.username
    assert relay.security == "starttls"
    assert relay.oauth.client_secret_file if relay.oauth else relay.password_file


def test_the_example_commands_work_in_order(mixed):
    examples = [
        line for page in ("commands.md", "relays.md") for line in "".join(blocks(PAGES[page], "sh")).splitlines()
    ]
    assert examples
    for example in examples:
        program, *arguments = shlex.split(example, comments=True)
        assert program == "mailqueued"
        assert not {"serve", "demo", "--config"} & set(arguments), "an example must keep to the test's own daemon"
        assert not mixed.run(*arguments).stdout.startswith(("0 rows", "No mail")), example
