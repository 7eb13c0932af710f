"""The page in headless Chromium, with JavaScript off unless a test needs it on."""

import functools
import http.server
import threading

import pytest
from browser import Browser
from harness.ports import HOST, free_port, is_listening
from harness.process import Process
from harness.programs import need
from selenium.webdriver import Keys

MARKUP = "</title></pre>'><img src=x id=planted><script>document.title='ran'</script>"
PROXY = """
defaults
    mode http
    timeout connect 30s
    timeout client 30s
    timeout server 30s
listen front
    bind {front}
    http-request deny unless {{ path_beg /tools/mail/ }}
    http-request replace-path /tools/mail/(.*) /\\1
    http-request set-header Host {back}
    server page {back}
"""


@pytest.fixture(scope="module")
def chromium():
    need("chromium", "chromedriver")
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium, daemon):
    """At the front page."""
    chromium.set_up()
    chromium.log_in(daemon.port_of("web"))
    chromium.get_log("browser")
    return chromium


@pytest.fixture
def other_site(tmp_path, cleanup):
    """The port of a server for the files in tmp_path."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = cleanup.enter_context(http.server.ThreadingHTTPServer((HOST, 0), handler))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    cleanup.callback(server.shutdown)
    return server.server_port


def search(browser, words):
    browser.field("Search").clear()
    browser.leave_by(lambda: browser.field("Search").send_keys(words, Keys.ENTER))


def test_a_sent_mail_is_found(ids, browser):
    search(browser, "sent@example.org")
    assert "About failed" not in browser.text
    browser.click("About sent")
    assert "250 2.0.0 Ok: taken" in browser.text
    assert "Subject: About sent" in browser.text
    assert browser.get_log("browser") == []  # Such as a style that the policy blocks.


def test_a_failed_mail_is_mended(daemon, relay, ids, browser):
    browser.click("1 failed")
    browser.click("About failed")
    assert "550 5.1.1 No such user" in browser.text
    browser.field("Corrected address").send_keys("right@example.org")
    browser.click("Resend")
    assert "right@example.org" in browser.text
    daemon.wait_for_event("sent", to="right@example.org")
    assert (relay.mails[-1].message["To"], relay.mails[-1].message["Subject"]) == ("right@example.org", "About failed")
    browser.refresh()
    browser.click("mailqueued")
    browser.click("0 failed")
    assert relay.recipients == ["sent@example.org", "right@example.org"]


def test_an_uncertain_mail_is_released_after_a_question(daemon, relay, ids, browser):
    browser.click("1 uncertain")
    browser.click("About uncertain")
    browser.click("Release")
    assert "second copy" in browser.text
    browser.click("Cancel")
    browser.click("Release")
    assert daemon.states()["uncertain@example.org"] == "uncertain"
    browser.click("Release")
    daemon.wait_for_event("sent", id=ids["uncertain"])
    assert relay.recipients == ["sent@example.org", "uncertain@example.org"]


def test_the_keyboard_is_enough(daemon, ids, browser):
    def tab_to(words):
        for _ in range(30):
            browser.switch_to.active_element.send_keys(Keys.TAB)
            if words in (focused := browser.switch_to.active_element).accessible_name:
                assert focused.value_of_css_property("outline-style") != "none"
                return browser.leave_by(lambda: focused.send_keys(Keys.ENTER))
        pytest.fail(f"Tab never reaches {words!r}")

    for words in ("held", "About held", "Release"):
        tab_to(words)
    daemon.wait_for_event("sent", id=ids["held"])


def test_markup_in_a_subject_an_address_a_reply_or_a_text_stays_text(daemon, relay, browser):
    def assert_shown(times):
        assert browser.all("#planted, script, img") == []
        assert browser.text.count(MARKUP) >= times
        assert browser.title.endswith("mailqueued")

    browser.set_up(scripts=True)
    relay.fault("rcpt", f"550 5.1.1 {MARKUP}")
    message = f"Subject: {MARKUP}\r\nContent-Type: text/html\r\n\r\n{MARKUP}\r\n".encode()
    daemon.wait_for_event("failed", id=daemon.send(message))
    daemon.wait_for_event("failed", id=daemon.insert(from_address=f'"{MARKUP}', to_address=f'"{MARKUP}'))
    relay.fault("greeting", f"554 {MARKUP}")
    daemon.restart().wait_for_event("relay_down")
    browser.log_in(daemon.port_of("web"))
    daemon.wait_for(lambda: browser.refresh() or "554" in browser.text)
    assert_shown(1)
    search(browser, f'"{MARKUP}')
    assert_shown(2)
    assert browser.field("Search").get_property("value") == f'"{MARKUP}'
    browser.click("Hello")
    assert_shown(2)
    search(browser, "user@example.org")
    assert_shown(2)
    browser.click("planted")
    assert_shown(4)
    browser.click("Delete")
    assert_shown(1)
    browser.click("Cancel")
    browser.field("Corrected address").send_keys(MARKUP)
    browser.click("Resend")
    assert_shown(0)
    assert "planted" in browser.text


@pytest.mark.parametrize("host", ["localhost", HOST], ids=["another host", "another port"])
def test_another_site_can_neither_post_to_the_page_nor_frame_it(daemon, ids, browser, other_site, tmp_path, host):
    page, before = browser.current_url, daemon.states()
    (tmp_path / "index.html").write_text(
        f'<iframe src="{page}"></iframe>'
        f'<form method="post" action="{page}pause"><button>Win a prize</button></form>'
        f'<form method="post" action="{page}resend"><input type="hidden" name="id" value="{ids["failed"]}">'
        '<input type="hidden" name="address" value="thief@example.org"><button>Win another</button></form>'
    )
    for button in ("Win a prize", "Win another"):
        browser.get(f"http://{host}:{other_site}/")
        browser.switch_to.frame(0)
        assert "Pause sending" not in browser.page_source
        browser.switch_to.default_content()
        browser.click(button)
        assert "Nothing was changed" in browser.text  # So the browser did send the password.
    assert daemon.states() == before
    browser.get(page)
    assert "Pause sending" in browser.text


def test_it_works_under_a_proxys_sub_path(daemon, ids, browser, tmp_path, cleanup):
    need("haproxy")
    port, proxy = free_port(), Process(tmp_path / "proxy.log")
    (tmp_path / "proxy.cfg").write_text(PROXY.format(front=f"{HOST}:{port}", back=daemon.addresses("web")[0]))
    cleanup.callback(proxy.close)
    proxy.spawn(["haproxy", "-db", "-f", tmp_path / "proxy.cfg"])
    proxy.wait_until_started(lambda: is_listening(port))
    browser.log_in(port, "/tools/mail/")
    clicks = ["Pause", "Resume", "1 held", "Delete", "Cancel", "About held", "Delete", "Cancel", "Release", "Search"]
    for words in (*clicks, "About failed", "Delete", "Delete", "mailqueued", "0 failed"):
        browser.click(words)
        assert browser.current_url.startswith(f"http://{HOST}:{port}/tools/mail/")
    daemon.wait_for_event("sent", id=ids["held"])


def test_no_page_is_wider_than_a_phone_and_dark_is_dark(daemon, ids, browser):
    def brightness():
        colour = browser.all("body")[0].value_of_css_property("background-color")
        return int(colour.partition("(")[2].partition(",")[0])

    assert brightness() > 200
    browser.set_up(width=320, scheme="dark", scripts=True)
    assert brightness() < 50
    word = "x" * 60
    row_id = daemon.send(to=f"failed{word}@{word}.example", subject=word * 4, body=word * 10)
    daemon.wait_for_event("failed", id=row_id)
    front = browser.current_url
    for path in ("", "search", f"search?q={word}", f"mail/{row_id}", f"mail/{ids['sent']}"):
        browser.get(front + path)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 320, path
