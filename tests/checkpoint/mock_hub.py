"""As much of the hub's API as its client needs for a download, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO, COMMIT = "org/model", "c0" * 20


@contextlib.contextmanager
def mock_hub(files):
    """Gives its URL, and the list of the files that it has sent."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self._answer()

        def do_GET(self):
            self.wfile.write(self._answer())

        def _answer(self):
            path = unquote(urlsplit(self.path).path)
            name = path.removeprefix(f"/{REPO}/resolve/{COMMIT}/")
            body = files.get(name)
            if path.startswith(f"/api/models/{REPO}/tree/"):
                entries = [
                    {"type": "file", "path": n, "size": len(files[n]), "oid": _digest(files[n])}
                    for n in files
                ]
                body = json.dumps(entries).encode()
            elif path.startswith(f"/api/models/{REPO}"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": REPO, "sha": COMMIT, "siblings": siblings}).encode()
            elif body is not None and self.command == "GET":
                sent.append(name)
            self.send_response(404 if body is None else 200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{_digest(body or b"")}"')
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return body or b""

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def _digest(content):
    return hashlib.sha1(content).hexdigest()
