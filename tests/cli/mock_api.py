"""A scripted OpenAI-compatible server on loopback."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WAIT_SECONDS = 60
DONE = b"data: [DONE]\n\n"


def event(value):
    return b"data: " + json.dumps(value).encode() + b"\n\n"


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def text(piece, finish_reason=None):
    return event({"choices": [{"text": piece, "finish_reason": finish_reason}]})


def usage(prompt_tokens, completion_tokens, **more):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, **more}
    return event({"choices": [], "usage": counts})


class Call(BaseHTTPRequestHandler):
    """One request. The script reads `body` and `number`, and answers through the methods."""

    protocol_version = "HTTP/1.1"
    timeout = WAIT_SECONDS

    def do_GET(self):
        self.respond(200, json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.number = len(self.server.calls)
            self.server.calls.append(self)
        self.close_connection = True
        with contextlib.suppress(ConnectionError):
            self.server.script(self)

    def respond(self, status, body, **headers):
        self._head(status, {"Content-Length": len(body.encode()), **headers})
        self.wfile.write(body.encode())

    def begin(self, *pieces):
        self._head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        self.write(*pieces)

    def write(self, *pieces):
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))

    def stream(self, *pieces):
        self.begin(*pieces, b"")

    def wait_for_hang_up(self):
        with contextlib.suppress(ConnectionError):
            self.rfile.read(1)
        self.server.hung_up.set()

    def log_message(self, *_):
        pass

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()


class MockApi(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, script, models):
        super().__init__(("127.0.0.1", 0), Call)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = script
        self.models = models
        self.calls = []
        self.lock = threading.Lock()
        self.hung_up = threading.Event()


@contextlib.contextmanager
def mock_api(script, models=("first", "second")):
    with MockApi(script, models) as api:
        threading.Thread(target=api.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield api
        finally:
            api.shutdown()


@contextlib.contextmanager
def refusing_url():
    """A port that is ours, so that nothing else can be listening on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
