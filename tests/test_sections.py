"""The one source file keeps its order: sections use only earlier ones, and each part is handed what it needs."""

import ast
import re
from pathlib import Path

import pytest

import mailqueued

SOURCE = Path(mailqueued.__file__).read_text()
BANNERS = [
    (SOURCE.count("\n", 0, match.start()) + 1, match[1].lower())
    for match in re.finditer(r"^# =+\n# ([A-Z ]+): ", SOURCE, re.MULTILINE)
]
ORDER = [name for _, name in BANNERS]
LAYERS = {layer: names.split(", ") for layer, names in re.findall(r"^    (\w+): +(.+)$", mailqueued.__doc__, re.M)}
MODULE = ast.parse(SOURCE)

IO_NAMES = {
    "open",
    "print",
    "asyncio",
    "os",
    "posix",
    "socket",
    "ssl",
    "select",
    "threading",
    "tempfile",
    "Path",
    "sys",
}
IO_NAMES |= {"apsw", "log", "log_error", "LOG", "Writer", "Disk"}
CLOCK_NAMES = {"time", "datetime"}
FEATURE_WORDS = {
    "views",
    "admin",
    "metrics",
    "prometheus",
    "notifier",
    "notify",
    "dkim",
    "oauth",
    "web",
    "bottle",
    "waitress",
}


def section_of(node):
    return next((name for line, name in reversed(BANNERS) if line < node.lineno), None)


def statements(*sections):
    assert set(sections) <= set(ORDER)
    return [node for node in MODULE.body if section_of(node) in sections]


def globals_read(node):
    """The names that a statement reads, other than those that its functions and comprehensions bind."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    found = set().union(*map(globals_read, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) or hasattr(node, "generators"):
        found -= bound(node) | {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
    return found


def bound(node):
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def defined(node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return set().union(*map(bound, getattr(node, "targets", None) or [node.target]))
    if isinstance(node, ast.TypeAlias):
        return {node.name.id}
    return {node.name} if hasattr(node, "name") else set()


HOME = {name: section_of(node) for node in statements(*ORDER) for name in defined(node)}


def used_by(*sections):
    return set().union(*map(globals_read, statements(*sections)))


def test_the_docstring_lists_the_sections_in_order():
    assert list(LAYERS) == ["basics", "mail", "engine", "features", "program"]
    assert [name for names in LAYERS.values() for name in names] == ORDER


def test_no_name_is_defined_in_two_sections():
    assert {name for node in statements(*ORDER) for name in defined(node) if HOME[name] != section_of(node)} == set()


@pytest.mark.parametrize("section", ORDER)
def test_no_section_uses_a_later_one(section):
    later = ORDER[ORDER.index(section) + 1 :]
    assert {name for name in used_by(section) if HOME.get(name) in later} == set()


def test_the_engine_names_no_feature():
    """Not even as an attribute, a parameter or a setting, which the order of the sections would allow."""
    nodes = [node for statement in statements(*LAYERS["engine"]) for node in ast.walk(statement)]
    names = {getattr(node, field, None) or "" for node in nodes for field in ("id", "attr", "arg", "name")}
    names = {name for name in names if isinstance(name, str)}  # A type alias's name is a node of its own.
    assert "Scheduler" in names
    assert {name for name in names if FEATURE_WORDS & set(re.findall("[a-z]+", snake_case(name)))} == set()


def snake_case(name):
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def test_only_schema_store_and_administration_speak_to_sqlite():
    def has_sql(section):
        nodes = (node for statement in statements(section) for node in ast.walk(statement))
        return any(re.match(r"\s*(SELECT|INSERT|UPDATE|DELETE) ", str(getattr(node, "value", ""))) for node in nodes)

    libraries = {"peewee", "fn", "SQL", "APSWDatabase", "Row"}
    assert [section for section in ORDER if used_by(section) & libraries] == ["schema", "administration"]
    assert list(filter(has_sql, ORDER)) == ["schema", "store", "administration"]


def test_the_store_prepares_no_mail():
    assert used_by("schema", "store") & {"prepare", "compose", "read_message", "make_field"} == set()


@pytest.mark.parametrize("section", ["policy", "scheduler"])
def test_decisions_need_no_io_and_read_no_clock_of_their_own(section):
    assert used_by(section) & (IO_NAMES | CLOCK_NAMES) == set()
    nodes = [node for statement in statements(section) for node in ast.walk(statement)]
    assert [node.lineno for node in nodes if isinstance(node, ast.AsyncFunctionDef | ast.Import | ast.ImportFrom)] == []


def test_the_relay_client_never_sees_the_store():
    used = {HOME.get(name) for name in used_by("relay client")}
    assert "policy" in used
    assert used & {"schema", "store", "writer"} == set()


# Reaching through. The daemon is not among the parts: it makes them, and hands them out.

PARTS = {"Store", "Views", "Disk", "Writer", "Scheduler", "Dispatcher", "Intake", "Cycle", "Worker", "Renderer"}
PARTS |= {"LargeMail", "Connection", "Account", "Wire", "Ingress", "Metrics", "Notifier", "WebPage", "Admin"}


def last_name(node):
    return (getattr(node, "attr", None) or getattr(node, "id", "")).lstrip("_")


def names_for_parts(tree):
    """What the code calls the parts: the class's own name, and whatever is annotated with one or made by one."""
    names = set(map(snake_case, PARTS))
    for node in ast.walk(tree):
        if (annotation := getattr(node, "annotation", None)) and ast.unparse(annotation).split(" | ")[0] in PARTS:
            names.add(node.arg if isinstance(node, ast.arg) else last_name(node.target))
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and last_name(node.value.func) in PARTS:
            names.update(map(last_name, node.targets))
    return names - {""}


def reaches(tree):
    """Each place where code takes one part out of another."""
    parts = names_for_parts(tree)
    methods = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node not in methods]
    return {
        f"{node.lineno}: {ast.unparse(node)}" for node in found if {last_name(node), last_name(node.value)} <= parts
    }


def test_no_part_reaches_through_another():
    assert set(HOME) >= PARTS
    assert reaches(MODULE) == set()


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("dispatcher.writer.store.accept(mail)", 2),
        ("store = self._writer._store", 1),
        ("def f(boss: Dispatcher | None, pen: Writer): boss.pen.must(f)", 1),
        ("self._writer.must(self._store.accept)", 0),
        ("ingress.store(mail)", 0),
    ],
)
def test_reaching_through_is_noticed(code, count):
    assert len(reaches(ast.parse(code))) == count
