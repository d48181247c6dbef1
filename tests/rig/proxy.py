"""A proxy before the API server, which notes an adapter's requests and can refuse them."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import httpx


class Request(NamedTuple):
    at: float
    method: str
    path: str
    body: str
    # The client's port, which tells its connections apart.
    port: int

    @property
    def is_watch(self):
        return "watch=" in self.path or "fieldSelector=" in self.path


class Proxy(ThreadingHTTPServer):
    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.requests = api, []
        # Given a request: None, or the status and the headers with which to refuse it.
        self.refuse = lambda request: None
        # While this is set, watches stay open and tell of nothing, as behind a dead link.
        self.is_deaf = False
        url = f"http://127.0.0.1:{self.server_port}"
        self.kubeconfig = api.write_kubeconfig("proxied", "token", url)
        threading.Thread(target=self.serve_forever, daemon=True).start()
        api.of_test.callback(self.server_close)
        api.of_test.callback(self.shutdown)

    def made(self, method, part=""):
        return [r for r in self.requests if r.method == method and part in r.path]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        port = self.client_address[1]
        request = Request(time.monotonic(), self.command, self.path, body.decode(), port)
        self.server.requests.append(request)
        with contextlib.suppress(OSError, httpx.HTTPError):
            if refusal := self.server.refuse(request):
                status, headers = refusal
                answer = {"kind": "Status", "code": status, "message": f"refused with {status}"}
                self._answer(status, headers, [json.dumps(answer).encode()])
            else:
                self._pass_on(body)

    do_POST = do_PUT = do_PATCH = do_GET

    def _pass_on(self, body):
        headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
        options = dict(content=body, headers=headers, timeout=120)
        with self.server.api.http.stream(self.command, self.path, **options) as response:
            is_watch = "watch=" in self.path
            heard = (c for c in response.iter_bytes() if not (is_watch and self.server.is_deaf))
            self._answer(response.status_code, {}, heard)

    def _answer(self, status, headers, chunks):
        self.send_response(status)
        fixed = {"Content-Type": "application/json", "Transfer-Encoding": "chunked"}
        for name, value in (fixed | headers).items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in filter(None, chunks):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
