"""A plain HTTP client for the web page, which reads its links and forms as a browser would."""

import base64
import contextlib
import html.parser
import http.client
import urllib.parse

from harness.ports import HOST
from harness.process import TIMEOUT

PASSWORD = "open:sésame"


def basic(password, user="ann"):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def request(port, path, form=None, *, method=None, **headers):
    """One request, with no login unless `Authorization` is given. An underscore in a header's name is a hyphen."""
    headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
    body = None if form is None else urllib.parse.urlencode(form)
    headers |= {} if form is None else {"Content-Type": "application/x-www-form-urlencoded"}
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=TIMEOUT)) as connection:
        connection.request(method or ("GET" if form is None else "POST"), path, body, headers)
        return Page(port, path, connection.getresponse())


def visit(port, path="/", form=None, password=PASSWORD, **headers):
    """With a login, and following a redirect."""
    page = request(port, path, form, **{"Authorization": basic(password)} | headers)
    if page.status == 303:
        return visit(port, urllib.parse.urljoin(path, page.headers["Location"]), password=password)
    return page


class Page(html.parser.HTMLParser):
    """Besides `status`, `headers` and `source`:

    text     what a reader sees, with single spaces, less the style and the choices of a menu
    links    each link's (text, address)
    buttons  {label: (address, fields)}, for the forms that POST
    """

    def __init__(self, port, path, response):
        super().__init__()
        self.port, self.path, self.status, self.headers = port, path, response.status, response.headers
        self.source = response.read().decode()
        self.links, self.buttons = [], {}
        self._words, self._opened, self._form, self._tag = [], {}, None, None
        self.feed(self.source)
        self.close()
        self.text = " ".join(self._words)

    def handle_starttag(self, tag, attributes):
        attributes, self._tag = dict(attributes), tag
        self._opened[tag] = attributes, len(self._words)
        if tag == "form":
            self._form = (attributes["action"], {}) if attributes.get("method") == "post" else None
        elif tag == "input" and self._form:
            self._form[1][attributes["name"]] = attributes.get("value", "")

    def handle_data(self, data):
        self._words += [] if self._tag in ("style", "option") else data.split()

    def handle_endtag(self, tag):
        attributes, start = self._opened.get(tag, ({}, 0))
        label, self._tag = " ".join(self._words[start:]), None
        if tag == "a":
            self.links.append((label, urllib.parse.urljoin(self.path, attributes["href"])))
        elif tag == "button" and self._form:
            own = {attributes["name"]: attributes["value"]} if "name" in attributes else {}
            self.buttons[label] = urllib.parse.urljoin(self.path, self._form[0]), self._form[1] | own

    @property
    def mail_ids(self):
        return [int(address.rpartition("/")[2]) for _, address in self.links if "/mail/" in address]

    def follow(self, words):
        (address,) = {address for label, address in self.links if words in label}
        return visit(self.port, address)

    def form(self, start):
        """The address and fields that the button whose label starts so would send."""
        found = [form for label, form in self.buttons.items() if label.startswith(start)]
        assert len(found) == 1, f"no one button {start!r} in: {self.text}"
        return found[0]

    def press(self, start, **typed):
        address, fields = self.form(start)
        return visit(self.port, address, fields | typed)
