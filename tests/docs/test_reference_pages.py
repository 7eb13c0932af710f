"""The pages' links lead somewhere, and their tables name what the program really has."""

import ast
import json
import re

import pytest
from harness.daemon import ROOT
from manual import blocks, sections

import mailqueued

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def section(page, title):
    return sections((ROOT / "docs" / page).read_text())[title]


def first_column(text):
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE) for name in re.findall(r"`(\w+)`", cell)}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(\w+\.md)\)", sections(PAGES[0].read_text())["Documentation"])
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_the_readmes_test_command_is_the_one_that_ci_runs():
    assert f"\n{blocks(PAGES[0].read_text(), 'sh')[1].strip()} " in (ROOT / ".ci/run").read_text()


def test_the_changelog_begins_with_this_version():
    assert next(iter(sections((ROOT / "docs/changelog.md").read_text()))) == mailqueued.__version__


def test_the_states_conditions_and_columns_are_the_programs(daemon):
    daemon.wait_for_event("sent", id=daemon.send())
    daemon.run("pause")
    daemon.send()
    status, listed, finished = (json.loads(daemon.run(each, "--json").stdout) for each in ("status", "list", "history"))
    assert first_column(section("sql.md", "States")) == {"state", *status["counts"]}
    assert first_column(section("sql.md", "Columns")) == set(listed) - {"delivered_to", "message_id", "next_try"}
    assert first_column(section("sql.md", "The history")) == set(finished)
    conditions = re.findall(r'condition="(\w+)"', daemon.get("/metrics")[1])
    assert first_column(section("monitoring.md", "Trouble")) == {"daemon_down", *conditions}
    keys = {*status, *listed.keys() - daemon.rows()[0].keys(), *status["relays"][0], *status["trouble"][0]}
    assert keys <= set(re.findall(r"`(\w+)`", section("commands.md", "Output")))


def test_every_event_that_the_source_names_is_documented():
    calls = [node for node in ast.walk(ast.parse((ROOT / "mailqueued.py").read_text())) if isinstance(node, ast.Call)]
    named = {
        call.args[0].value
        for call in calls
        if re.fullmatch(r"(.*\.)?(log|_record|Event)", ast.unparse(call.func))
        and call.args
        and isinstance(call.args[0], ast.Constant)
    }
    assert len(named) > 20
    assert named <= first_column(section("monitoring.md", "The log"))


def test_the_sql_examples_send_a_mail_and_find_it_in_the_history(daemon):
    insert, *others = blocks((ROOT / "docs/sql.md").read_text(), "sql")
    daemon.sql(insert)
    daemon.wait_until_empty()
    found = [row for statement in others for row in daemon.sql(statement) if "outcome" in row]
    assert [(row["outcome"], row["subject"]) for row in found] == [("sent", "Your invoice")]
