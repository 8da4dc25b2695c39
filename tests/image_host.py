"""A web server on loopback that holds images, and remembers what it was asked."""

import base64
import contextlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


class _Handler(BaseHTTPRequestHandler):
    """Beside its files: `/to?URL` redirects, and `/loop`, `/endless` and `/silent` are as named."""

    def do_GET(self):
        host = self.server
        host.asked.append(self.path)
        route, _, target = self.path.partition("?")
        with contextlib.suppress(ConnectionError):
            if route in ("/to", "/loop"):
                self._begin(302, Location=unquote(target) or "/loop")
            elif route == "/endless":
                self._begin(200)
                while not host.closing.is_set():
                    self.wfile.write(bytes(1 << 16))
            elif route == "/silent":
                self._begin(200)
                host.closing.wait(120)
            elif route in host.files:
                self._begin(200, **{"Content-Length": len(host.files[route])})
                self.wfile.write(host.files[route])
            else:
                self._begin(404)

    def _begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


class ImageHost(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.asked, self.closing = {}, [], threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"


@contextlib.contextmanager
def image_host():
    with ImageHost() as host:
        threading.Thread(target=host.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield host
        finally:
            host.closing.set()
            host.shutdown()
