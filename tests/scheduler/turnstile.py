"""An admission webhook that stops binds inside the API server, so that a fault can strike at an exact moment."""

import base64
import json
import math
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.api import ApiFailure
from tests.support.waiting import wait_until


class Turnstile(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, plane, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(plane.certificate, plane.folder / "server.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self._lock = threading.Lock()
        self._released = threading.Event()
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        webhook = {
            "name": "turnstile.example.test",
            "clientConfig": {
                "url": f"https://127.0.0.1:{self.server_port}",
                "caBundle": base64.b64encode(plane.certificate.read_bytes()).decode(),
            },
            "rules": [
                {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
            ],
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
        api.create({**kind, "metadata": {"name": "turnstile"}, "webhooks": [webhook]})
        wait_until(lambda: self._is_called(api))

    def reset(self):
        """Let every bind through, those that are held included."""
        self.allowance = math.inf
        """How many more pods pass; the rest are held. A pod that has passed may repeat its bind after a conflict."""
        self.passed, self.denied = set(), set()
        self.calls = self.held = self.answered = 0
        self.release()

    def release(self):
        """Answer the binds that are held."""
        self._released.set()
        self._released = threading.Event()

    def judge(self, name):
        with self._lock:
            released = self._released
            self.calls += 1
            if name not in self.passed and self.allowance > 0:
                self.allowance -= 1
                self.passed.add(name)
            holds = name not in self.passed
            self.held += holds
        if holds:
            released.wait()
        with self._lock:
            self.answered += holds
            return name not in self.denied

    def handle_error(self, *_):
        """The API server hangs up when its own client goes."""

    def _is_called(self, api):
        with suppress(ApiFailure):
            api.bind("absent", "absent")
        return self.calls


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        body = json.dumps(
            {**review, "response": {"uid": request["uid"], "allowed": self.server.judge(request["name"])}}
        )
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass
