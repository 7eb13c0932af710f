"""Who gets the page, on which port, and with which protections."""

import re

import pytest
from harness.daemon import patched
from harness.ports import HOST
from visitor import PASSWORD, basic, request, visit


def test_every_path_needs_the_password_under_any_user_name(daemon, ids):
    port = daemon.port_of("web")
    for path in ("/", "/search?q=example", f"/mail/{ids['failed']}", "/mail/999", "/nowhere"):
        page = request(port, path)
        assert (page.status, page.headers["WWW-Authenticate"].split()[0]) == (401, "Basic")
        assert "example.org" not in page.source
    near_misses = [basic(""), basic(PASSWORD[:-1]), basic(PASSWORD + "x"), basic(PASSWORD.upper()), basic("", PASSWORD)]
    for login in (*near_misses, "Basic", "Basic !!!", "Basic /w==", f"Bearer {basic(PASSWORD)[6:]}"):
        assert request(port, "/", Authorization=login).status == 401, login
    for user in ("", "ann", "Jörg"):
        assert request(port, "/", Authorization=basic(PASSWORD, user)).status == 200
    assert PASSWORD[:-1] not in daemon.log()


def test_a_good_form_without_the_password_changes_nothing(daemon, get):
    assert request(daemon.port_of("web"), *get().form("Pause")).status == 401
    assert "Pause sending" in get().buttons


def test_failed_logins_are_limited_whatever_name_and_address_they_claim(daemon):
    daemon.program = patched("mailqueued.LOGIN_FAILURES = mailqueued.Rate(10, 4)")
    port = daemon.restart().port_of("web")
    assert {request(port, "/").status for _ in range(15)} == {401}  # A browser's first request is no failure.
    guesses = [{"Authorization": basic("guess", f"user{n}"), "X_Forwarded_For": f"192.0.2.{n}"} for n in range(12)]
    assert [request(port, "/", **guess).status for guess in guesses] == [401] * 10 + [429] * 2
    assert visit(port).status == 429
    assert daemon.events("web", action="login refused", client=HOST)
    daemon.wait_for_event("sent", id=daemon.send())
    daemon.wait_for(lambda: visit(port).status == 200)


@pytest.mark.parametrize("secret", ["none", "empty", "empty file", "missing file"])
def test_the_page_does_not_start_without_a_password(make_daemon, relay, tmp_path, secret):
    (tmp_path / "empty file").write_text("\n")
    web = {"none": {}, "empty": {"password": ""}}.get(secret, {"password_file": tmp_path / secret})
    done = make_daemon(relay, {"web": {"listen": f"{HOST}:0", **web}}, start=False).run("serve", check=False)
    assert done.returncode == 78
    assert "password" in done.stderr


def test_a_changed_password_file_counts_at_once_and_a_lost_one_lets_nobody_in(make_daemon, relay, tmp_path):
    file = tmp_path / "password"
    file.write_text("first\n")
    port = make_daemon(relay, {"web": {"listen": f"{HOST}:0", "password_file": file}}).port_of("web")
    assert visit(port, password="first").status == 200
    file.write_text("second\n")
    assert [visit(port, password=each).status for each in ("first", "second")] == [401, 200]
    file.write_text("")
    assert visit(port, password="").status == 401
    file.unlink()
    assert visit(port, password="").status >= 400


def test_a_password_file_that_is_not_utf8_lets_nobody_in_and_gives_nothing_away(make_daemon, relay, tmp_path):
    file = tmp_path / "password"
    file.write_text("first\n")
    daemon = make_daemon(relay, {"web": {"listen": f"{HOST}:0", "password_file": file}})
    file.write_bytes("café au lait\n".encode("latin-1"))
    page = visit(daemon.port_of("web"), password="guess")
    assert not re.search("(?i)0xe9|position|decode", page.source)
    assert page.status == 500
    assert "password_file" in daemon.wait_for_event("error")["doing"]
    assert "0xe9" not in daemon.log()


def test_a_page_whose_table_is_removed_by_a_reload_lets_no_stranger_in(daemon):
    del daemon.config["web"]
    daemon.configure()
    daemon.run("reload")
    assert request(daemon.port_of("web"), "/").status == 401
    for guess in ("", "None", "guess"):
        assert visit(daemon.port_of("web"), password=guess).status >= 400


def test_every_answer_has_a_strict_policy_and_is_not_cached(daemon, ids, get):
    port, mail = daemon.port_of("web"), get(f"/mail/{ids['failed']}")
    refusals = [request(port, "/"), visit(port, "/pause", {}), request(port, "/", method="PUT")]
    for page in (get(), get("/search"), mail, mail.press("Delete"), get("/nowhere"), *refusals):
        policy = dict(
            each.split(None, 1) for each in page.headers.get("Content-Security-Policy", "").split(";") if each
        )
        assert re.fullmatch(r"'sha256-\S+'", policy.pop("style-src", "")), (page.path, page.status)
        assert policy == {"form-action": "'self'"} | dict.fromkeys(
            ["default-src", "base-uri", "frame-ancestors"], "'none'"
        )
        assert (page.headers["Cache-Control"], page.headers["X-Content-Type-Options"]) == ("no-store", "nosniff")
        assert not re.search(r'<script|(?:href|action|src)="(?:/|\w+://)', page.source)


@pytest.mark.parametrize("forgery", ["no token", "wrong token", "old token", "cross-site", "same-site", "GET"])
def test_a_forged_request_changes_nothing(daemon, ids, get, forgery):
    failed = get(f"/mail/{ids['failed']}")
    forms = [get().form("Pause"), failed.form("Hold"), failed.form("Resend")]
    forms.append(get("/search", state="held").press("Delete").form("Delete"))
    if forgery == "old token":
        daemon.restart()
    port, before = daemon.port_of("web"), daemon.states()
    for address, fields in forms:
        if forgery == "GET":
            visit(port, address + "?" + "&".join(f"{name}={value}" for name, value in fields.items()))
            continue
        fields = fields | {"no token": {"token": ""}, "wrong token": {"token": "0" * 32}}.get(forgery, {})
        assert visit(port, address, fields, Sec_Fetch_Site=forgery if "site" in forgery else None).status == 403
    assert daemon.states() == before
    assert "Pause sending" in get().buttons


def test_the_metrics_port_serves_none_of_it(daemon, ids, get):
    for path in ("/", "/search", f"/mail/{ids['failed']}"):
        page = visit(daemon.metrics_port, path)
        assert page.status == 404
        assert "example.org" not in page.source
    assert visit(daemon.metrics_port, *get().form("Pause")).status == 404
    assert "Pause sending" in get().buttons


def test_the_page_is_off_by_default_and_its_library_is_then_not_imported(make_daemon, relay):
    without_bottle = patched("assert 'bottle' not in sys.modules; sys.modules['bottle'] = None")
    daemon = make_daemon(relay, {"web": {"password": PASSWORD}}, program=without_bottle)
    daemon.wait_for_event("sent", id=daemon.send())
    assert daemon.addresses("web") == []


def test_bad_addresses_get_a_plain_refusal(daemon, get):
    paths = ["/mail/0", "/mail/x", "/mail/" + "9" * 30, "/mail/1/", "/search?state=nonsense"]
    paths += [f"/search?page={page}" for page in ("0", "-1", "x", "9" * 30)]
    assert {path: status for path in paths if (status := get(path).status) not in (400, 404)} == {}
    assert daemon.events("error") == []
