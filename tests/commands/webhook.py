"""A local receiver for notices and heartbeats."""

import contextlib
import http.server
import json
import threading

from harness.ports import HOST, free_port

SECRET = "T0KEN-in-the-path"


class Webhook:
    """These may be changed while it runs:

    reply      a status, or bytes to send in place of HTTP
    answering  an Event; while it is cleared, requests stall

    `requests` has each (method, path, headers, body), and `notices` each JSON body that got a 2xx.
    """

    def __init__(self):
        self.reply = 200
        self.answering = threading.Event()
        self.answering.set()
        self.requests = []
        self.notices = []
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}/hook/{SECRET}?key={SECRET}"
        self._server = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.answering.set()
        self.stop()

    def start(self):
        self._server = http.server.ThreadingHTTPServer((HOST, self.port), _Handler)
        self._server.webhook = self
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def story(self):
        return [(notice["condition"], notice["state"]) for notice in self.notices]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        webhook = self.server.webhook
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        reply = webhook.reply
        webhook.requests.append((self.command, self.path, self.headers, body))
        webhook.answering.wait()
        with contextlib.suppress(OSError):
            if isinstance(reply, bytes):
                self.wfile.write(reply)
                return
            if body and reply < 300:
                webhook.notices.append(json.loads(body))
            self.send_response(reply)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass
