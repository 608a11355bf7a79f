"""Servers on 127.0.0.1. Every endpoint and credential is explicit, so no driver looks elsewhere."""

import hashlib
import json
import logging
import os
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import fsspec
import pytest


@contextmanager
def serving(handler, kind=ThreadingHTTPServer):
    """Yields the server's URL."""
    with kind(("127.0.0.1", 0), handler) as server:
        server.socket.listen(256)
        server.handle_error = lambda *_: None  # a client that hangs up is no fault here
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def configure(patch, scheme, settings):
    """Give an fsspec driver its settings, in this process and in its children."""
    patch.setitem(fsspec.config.conf, scheme, settings)
    patch.setenv(f"FSSPEC_{scheme.upper()}", json.dumps(settings))


@contextmanager
def local_endpoints(allow_downloads=False):
    """Swap the user's credentials for dummies, and every default endpoint for a local server that answers 403.

    That server is also the proxy for all other hosts. `allow_downloads` leaves the Hub and the proxies as they are.
    """
    with serving(Forbidden) as url, tempfile.TemporaryDirectory() as empty, pytest.MonkeyPatch.context() as patch:
        host = url.removeprefix("http://")
        unset = ("AWS_", "FSSPEC_", "GCE_", "GOOGLE_")
        variables = {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": url,
            "CLOUDSDK_CONFIG": empty,
            "GCE_METADATA_HOST": host,
            "GCE_METADATA_IP": host,
            "NO_GCE_CHECK": "true",  # or gcsfs's telemetry may ask the metadata server, even without a login
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # that would ask Google for the bucket's kind
            "FSSPEC_CONFIG_DIR": empty,
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        if not allow_downloads:
            unset += ("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")
            variables |= {"HF_ENDPOINT": url, "HF_TOKEN": "hf_testing", "HF_HOME": empty}
            proxies = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": "127.0.0.1,localhost"}
            variables |= proxies | {name.upper(): value for name, value in proxies.items()}
        for name in [name for name in os.environ if name.startswith(unset)]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(name, value)
        for scheme in list(fsspec.config.conf):
            patch.delitem(fsspec.config.conf, scheme)
        configure(patch, "s3", {"endpoint_url": url})
        configure(patch, "gs", {"endpoint_url": url, "token": "anon", "project": "testing"})
        yield


@contextmanager
def s3_server():
    """Yields the driver, for a server with a bucket named `bucket`."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"key": "testing", "secret": "testing", "client_kwargs": {"region_name": "eu-west-1"}}
    settings["endpoint_url"] = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as patch:
        configure(patch, "s3", settings)
        patch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)  # so that tiny outputs can have many parts
        driver = fsspec.filesystem("s3", use_listings_cache=False)
        if not driver.exists("bucket"):  # moto's servers share their buckets
            driver.mkdir("bucket")
        yield driver
    server.stop()


@contextmanager
def gcs_server():
    """The same for Google's storage."""
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    storage = emulator.Storage(use_memory_fs=True)
    emulator.buckets.create_bucket("bucket", storage)
    with serving(partial(emulator.RequestHandler, storage), HTTPServer) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", url)
        assert pytest.importorskip("gcsfs").GCSFileSystem.__name__ == "GCSFileSystem"
        configure(patch, "gs", {"endpoint_url": url, "token": "anon", "project": "testing"})
        yield fsspec.filesystem("gs", use_listings_cache=False)


class Ranges(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def answer_range(self, data):
        """Returns the number of bytes sent."""
        if "Range" not in self.headers:
            self.answer(200, data)
            return len(data)
        first, last = map(int, self.headers["Range"][6:].split("-"))
        body = data[first : last + 1]
        extent = f"{first}-{first + len(body) - 1}" if body else "*"
        self.answer(206 if body else 416, body, {"Content-Range": f"bytes {extent}/{len(data)}"})
        return len(body)

    def log_message(self, *_):
        pass


class Forbidden(Ranges):
    def do_GET(self):
        self.answer(403, headers={"Connection": "close"})

    do_CONNECT = do_DELETE = do_HEAD = do_PATCH = do_POST = do_PUT = do_GET


class Hub:
    """The repository `owner/repo` of a Hugging Face Hub. Its files lie on a second host, behind links for one range.

    `faults` has, for "revision", "tree" or "resolve", the replies that the next such requests get.
    """

    PAGE = 3

    def __init__(self):
        self.commits, self.branches, self.faults, self.token = {}, {}, {}, None
        self.requests, self.sent, self.refused_links = [], [], []

    def push(self, folder, branch="main"):
        paths = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        sha = self.branches[branch] = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[sha] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    @contextmanager
    def running(self):
        hub = self

        class Front(Ranges):
            def do_GET(self):
                self.answer(*hub._reply(self.path, self.headers, front, store))

        class Store(Ranges):
            def do_GET(self):
                url = urlsplit(self.path)
                if url.query != _signature(self.headers) or "Authorization" in self.headers:
                    hub.refused_links.append(self.path)
                    return self.answer(403)
                sha, _, name = unquote(url.path[1:]).partition("/")
                hub.sent.append(self.answer_range(hub.commits[sha][name]))

        with serving(Front) as front, serving(Store) as store:
            yield front

    def _reply(self, path, headers, front, store):
        self.requests.append(path)
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return (401,)
        url = urlsplit(path)
        owner, name, *rest = url.path.removeprefix("/api/models").split("/")[1:]
        if (owner, name) != ("owner", "repo"):
            return _not_found("Repo")
        action, revision, *inner = map(unquote, rest)
        if self.faults.get(action):
            return self.faults[action].pop()
        if (sha := self.branches.get(revision, revision)) not in self.commits:
            return _not_found("Revision")
        if action == "revision":
            return 200, json.dumps({"id": "owner/repo", "sha": sha}).encode()
        if action == "resolve":
            return 302, b"", {"Location": f"{store}/{sha}/{'/'.join(rest[2:])}?{_signature(headers)}"}
        query = dict(parse_qsl(url.query))
        entries, start = self._tree(sha, "/".join(inner), query["recursive"] == "true"), int(query.get("cursor", 0))
        more = {"Link": f'<{front}{url.path}?{urlencode(query | {"cursor": start + self.PAGE})}>; rel="next"'}
        page = json.dumps(entries[start : start + self.PAGE]).encode()
        return (200, page, more if start + self.PAGE < len(entries) else {}) if entries else _not_found("Entry")

    def _tree(self, sha, folder, recursive):
        entries = {}
        for path, data in self.commits[sha].items():
            entries |= {str(parent): {"type": "directory", "oid": "0"} for parent in PurePosixPath(path).parents[:-1]}
            entries[path] = {"type": "file", "size": len(data), "oid": f"{hash(data):x}"}
        prefix = f"{folder}/".lstrip("/")
        return [
            entry | {"path": path}
            for path, entry in entries.items()
            if path.startswith(prefix) and (recursive or "/" not in path.removeprefix(prefix))
        ]


def _signature(headers):
    return urlencode({"SECRET": headers["Range"]})


def _not_found(what):
    return 404, b"", {"X-Error-Code": f"{what}NotFound"}
