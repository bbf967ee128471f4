"""A stand-in for the Hugging Face Hub on loopback, which serves the folders under a root."""

import hashlib
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<verb>[^/]+)/[^/]+)?/?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/[^/]+/(?P<file>.+)")


class Hub(ThreadingHTTPServer):
    """Repositories of the owner `gated` list their files, and hand out none. Those of `whole`
    ignore a request for a range. `fault` takes a request's path and the first byte that it asks
    for, and may give a status to answer with."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.bytes_sent = root, 0
        self.fault = lambda path, first: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client may hang up once it has the headers."""
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        folder = self.server.root / found["repo"] if found else None
        first = re.search(r"\d+", self.headers.get("Range", "0"))[0]
        if status := self.server.fault(path, int(first)):
            self._send(status, {}, b"Not now")
        elif not folder or not folder.is_dir():
            self._send(404, {"X-Error-Code": "RepoNotFound"})
        elif found.re is _API:
            self._send(200, {}, json.dumps(_listing(found, folder)).encode())
        elif found["repo"].startswith("gated/"):
            self._send(403, {"X-Error-Code": "GatedRepo"})
        elif not (folder / found["file"]).is_file():
            self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        else:
            self._send_file(folder / found["file"])

    do_HEAD = do_POST = do_GET

    def _send_file(self, file):
        size, wanted = file.stat().st_size, re.findall(r"\d+", self.headers.get("Range", ""))
        if file.parent.parent.name == "whole":
            wanted = []
        first, last = map(int, wanted) if wanted else (0, size - 1)
        headers = {"ETag": f'"{_oid(file)}"', "X-Repo-Commit": COMMIT}
        if wanted:
            headers["Content-Range"] = f"bytes {first}-{min(last, size - 1)}/{size}"
        if self.command == "HEAD":
            self._send(200, headers, length=size)
        elif wanted and first >= size:
            self._send(416, {})
        elif last - first > 8 << 20:
            self.server.bytes_sent += last - first
            self._send(200, headers, length=size)  # A client that waits for the body fails.
        else:
            with file.open("rb") as stream:
                stream.seek(first)
                self._send(206 if wanted else 200, headers, stream.read(last - first + 1))

    def _send(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length or len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
            self.server.bytes_sent += len(body)

    def log_message(self, *_):
        pass


def _listing(found, folder):
    """Without sizes, as some mirrors give it."""
    files = [file.name for file in folder.iterdir()]
    if found["verb"] == "tree":
        return [{"type": "file", "path": name, "size": 0, "oid": COMMIT} for name in files]
    return {"id": found["repo"], "sha": COMMIT, "siblings": [{"rfilename": f} for f in files]}


def _oid(file):
    return hashlib.sha1(bytes(file)).hexdigest()
