"""As much of the hub's API as its client needs for a download, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

REPO, COMMIT = "org/model", "c0" * 20


@contextlib.contextmanager
def mock_hub(files, cache):
    """Points the client at it. Like some mirrors, it lists no commit's tree.

    `sent` names the files that were downloaded. `failing` maps patterns of paths to statuses.
    """
    hub = SimpleNamespace(files=files, commit=COMMIT, sent=[], failing={})

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self._answer()

        def do_GET(self):
            with contextlib.suppress(ConnectionError):  # a reader may want only a header
                self.wfile.write(self._answer())

        def _answer(self):
            path = unquote(urlsplit(self.path).path)
            name = re.sub(f"^/{REPO}/resolve/({hub.commit}|main)/", "", path)
            body = files.get(name)
            if re.fullmatch(f"/api/models/{REPO}(/revision/.*)?", path):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": REPO, "sha": hub.commit, "siblings": siblings}).encode()
            failures = (code for pattern, code in hub.failing.items() if re.search(pattern, path))
            status = next(failures, 404 if body is None else 200)
            body = body if status == 200 else b""
            etag = hashlib.sha1(body).hexdigest()
            is_download = self.command == "GET" and "Accept" in self.headers  # urllib sends none
            if status == 200 and name in files and is_download:
                hub.sent.append(name)
            self.send_response(status)
            self.send_header("X-Repo-Commit", hub.commit)
            self.send_header("ETag", f'"{etag}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def log_message(self, *_):
            pass

    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        url = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
