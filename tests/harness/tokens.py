"""A scripted OAuth token endpoint, and a provider that also signs users in.

endpoint = make_token_endpoint()
relay = make_relay(tokens=endpoint.valid)
daemon = make_daemon(relay.settings(username="app@example.com", oauth=endpoint.settings()))
"""

import base64
import contextlib
import dataclasses
import hashlib
import http.server
import json
import re
import threading
import time
import urllib.parse

from harness.ports import HOST, free_port


@dataclasses.dataclass
class Request:
    path: str
    headers: object
    form: dict
    time: float  # time.monotonic()


class TokenEndpoint:
    """Issues a new token to each POST, over HTTPS if it has a certificate. These may be changed while it runs:

    expires_in   the lifetime that it announces; a token stays in `valid` regardless
    extra        more fields for each reply, such as a new refresh_token
    valid        the set of tokens issued, for Relay(tokens=...); valid.clear() revokes them
    answering    an Event; while it is cleared, requests stall

    `requests` and `issued` record what came and went.
    """

    def __init__(self, certificate=None, expires_in=3600):
        self.certificate = certificate
        self.expires_in = expires_in
        self.extra = {}
        self.valid = set()
        self.answering = threading.Event()
        self.requests = []
        self.issued = []
        self.port = free_port()
        self.url = f"{'https' if certificate else 'http'}://{HOST}:{self.port}/token"
        self._lock = threading.Lock()
        self._server = None
        self.recover()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.answering.set()
        self._server = _Server((HOST, self.port), _Handler)
        self._server.endpoint = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        """Refuse connections. start() comes back on the same port."""
        if self._server:
            self.answering.set()
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def settings(self, **overrides):
        """A [relay.oauth] table for the client-credentials grant."""
        return {"token_url": self.url, "client_id": "the-client", "client_secret": "the-client-secret"} | overrides

    def respond(self, status, body, *, headers=None, times=None):
        """Give this reply in place of a token, `times` times or until recover().

        Bytes go as they are, else JSON. `body` may be a function of the request's form.
        """
        self._script, self._times = (status, body, headers or {}), times

    def recover(self):
        self._script, self._times = None, 0

    def reply_to(self, request):
        self.requests.append(request)
        self.answering.wait()
        with self._lock:
            if self._times != 0:
                self._times = self._times and self._times - 1
                status, body, headers = self._script
                return status, body(request.form) if callable(body) else body, headers
            return self._grant(request.form)

    def sign_in(self, query):
        return 405, b"", {}

    def _grant(self, form, **more):
        token = f"access-token-{len(self.issued) + 1}"
        self.issued.append(token)
        self.valid.add(token)
        reply = {"token_type": "Bearer", "access_token": token, "expires_in": self.expires_in}
        return 200, reply | more | self.extra, {}


class Provider(TokenEndpoint):
    """The authorization-code and refresh-token grants, as strict as RFC 6749, 7636 and 8252 allow.

    A GET of `auth_url` stands for a user who signs in. It demands `state`, an S256 challenge and a loopback address to
    return to. A code works once, and only with its verifier and that address. A refresh token comes with it only if
    offline access was asked for, in Google's way or in Microsoft's.

    client_secret  what the client must show; None for a public client, which must show none
    rotates        each refresh gives a new refresh token, and revokes the one that it used
    consents       whether the user agrees
    live           the refresh tokens that work now

    `sign_ins` records each query, `secrets` each code and refresh token, and `refusals` each reason for a 400.
    """

    def __init__(self, *arguments, client_secret="the-client-secret", rotates=True, **options):
        super().__init__(*arguments, **options)
        self.auth_url = self.url.replace("/token", "/authorize")
        self.client_secret = client_secret
        self.rotates = rotates
        self.consents = True
        self.live = set()
        self.sign_ins = []
        self.secrets = []
        self.refusals = []
        self._codes = {}

    def settings(self, **overrides):
        """A [relay.oauth] table for `authorize`."""
        own = {"auth_url": self.auth_url, "client_secret": self.client_secret, "scope": "https://mail.test/ smtp"}
        return super().settings(**own | overrides)

    def new_refresh_token(self):
        token = self._new_secret("1//refresh+token")
        self.live.add(token)
        return token

    def revoke(self):
        """End every token, as a change of the account's password does."""
        self.live.clear()
        self.valid.clear()

    def sign_in(self, query):
        self.sign_ins.append(query)
        demands = {
            "client_id": "the-client",
            "response_type": "code",
            "redirect_uri": r"http://(127\.0\.0\.1|localhost):\d+(/[^?#]*)?",
            "state": ".{16,}",
            "code_challenge": r"[\w-]{43}",
            "code_challenge_method": "S256",
        }
        if wrong := [name for name, pattern in demands.items() if not re.fullmatch(pattern, query.get(name, ""))]:
            return self._refuse("invalid_request", f"Bad {', '.join(wrong)}.")
        if self.consents:
            answer = {"code": self._new_secret("4/auth+code")}
            self._codes[answer["code"]] = query
        else:
            answer = {"error": "access_denied", "error_description": "The user said no."}
        answer = urllib.parse.urlencode({"state": query["state"]} | answer)
        return 302, b"", {"Location": f"{query['redirect_uri']}?{answer}"}

    def _grant(self, form):
        if (form.get("client_id"), form.get("client_secret")) != ("the-client", self.client_secret):
            return self._refuse("invalid_client", "The client or its secret is wrong.")
        if form.get("grant_type") == "authorization_code":
            return self._redeem(form)
        if form.get("grant_type") != "refresh_token":
            return self._refuse("unsupported_grant_type", "A user must sign in.")
        if form.get("refresh_token") not in self.live:
            return self._refuse("invalid_grant", "Token has been expired or revoked.")
        if not self.rotates:
            return super()._grant(form)
        self.live.remove(form["refresh_token"])
        return super()._grant(form, refresh_token=self.new_refresh_token())

    def _redeem(self, form):
        query, verifier = self._codes.pop(form.get("code"), None), form.get("code_verifier", "")
        if not query or form.get("redirect_uri") != query["redirect_uri"]:
            return self._refuse("invalid_grant", "The code is unknown, used, or for another address.")
        challenge = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
        if not re.fullmatch(r"[\w.~-]{43,128}", verifier) or challenge != query["code_challenge"]:
            return self._refuse("invalid_grant", "The verifier does not match.")
        as_google = (query.get("access_type"), query.get("prompt")) == ("offline", "consent")
        if as_google or "offline_access" in query.get("scope", "").split():
            return super()._grant(form, refresh_token=self.new_refresh_token())
        return super()._grant(form)

    def _new_secret(self, kind):
        self.secrets.append(f"{kind}-{self.port}-{len(self.secrets):04}")
        return self.secrets[-1]

    def _refuse(self, error, description):
        self.refusals.append(description)
        return 400, {"error": error, "error_description": description}, {}


class _Server(http.server.ThreadingHTTPServer):
    def finish_request(self, request, address):
        certificate = self.endpoint.certificate
        with contextlib.suppress(OSError):  # the client refused the certificate, or left
            if certificate:
                request = certificate.server_context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, address)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self.server.endpoint.sign_in(dict(urllib.parse.parse_qsl(self.path.partition("?")[2]))))

    def do_POST(self):
        form = dict(urllib.parse.parse_qsl(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()))
        self._send(*self.server.endpoint.reply_to(Request(self.path, self.headers, form, time.monotonic())))

    def _send(self, status, body, headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content-Type": "application/json", "Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
