"""As much of S3 as reading needs, served from a folder on 127.0.0.1. It delays each request, and keeps a log."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

MODIFIED = "<LastModified>2020-01-01T00:00:00.000Z</LastModified>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        key = unquote(url.path).strip("/").partition("/")[2]
        with server.lock:
            server.requests.append((self.command, key))
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        if not key:
            body = _listing(server.root, dict(parse_qsl(url.query)))
            self._begin(200, len(body))
            self.wfile.write(body * (self.command == "GET"))
        elif (server.root / key).is_file():
            self._send_object(server.root / key)
        else:
            self._begin(404, 0)

    do_HEAD = do_GET

    def _send_object(self, path):
        size, wanted = path.stat().st_size, self.headers.get("Range")
        first, _, last = (wanted or "0-").removeprefix("bytes=").partition("-")
        first, end = int(first), min(size, int(last or size) + 1)
        headers = {"ETag": _tag(path)} | ({"Content-Range": f"bytes {first}-{end - 1}/{size}"} if wanted else {})
        self._begin(206 if wanted else 200, end - first, headers)
        if self.command == "GET" and end > first:
            with self.server.lock:
                self.server.bytes_sent += end - first
            with path.open("rb") as file:
                self.connection.sendfile(file, first, end - first)

    def _begin(self, status, length, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _tag(path):
    return f'"{path.stat().st_mtime_ns}"'


def _listing(root, query):
    prefix, parts = query.get("prefix", ""), []
    folder = root / prefix.rpartition("/")[0]
    for path in sorted(folder.glob("*") if query.get("delimiter") else folder.rglob("*")):
        key = path.relative_to(root).as_posix()
        if key.startswith(prefix) and path.is_file():
            facts = f"<Size>{path.stat().st_size}</Size><ETag>{_tag(path)}</ETag>{MODIFIED}"
            parts.append(f"<Contents><Key>{key}</Key>{facts}</Contents>")
        elif key.startswith(prefix) and query.get("delimiter"):
            parts.append(f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
    return f"<ListBucketResult><KeyCount>{len(parts)}</KeyCount>{''.join(parts)}</ListBucketResult>".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size, block_on_close = 256, False

    def __init__(self, root, delay):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay, self.lock = Path(root).resolve(), delay, threading.Lock()
        self.requests, self.bytes_sent, self.in_flight, self.most_in_flight = [], 0, 0, 0
        endpoint = f"http://127.0.0.1:{self.server_port}"
        self.settings = {"endpoint_url": endpoint, "key": "testing", "secret": "testing"}  # for s3fs
        self.environment = {
            "FSSPEC_S3": json.dumps(self.settings),  # for child processes
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_DEFAULT_REGION": "eu-west-1",
        }

    def handle_error(self, *_):
        """A client may hang up."""


@contextmanager
def serving(root, delay=0.0):
    """Any bucket's name leads to `root`."""
    with _Server(root, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
