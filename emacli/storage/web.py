"""Range reads from web servers.

fsspec's own driver never retries, ignores the proxy variables, calls every failure "not found", and downloads the
whole file from a server that ignores ranges. obstore ignores Retry-After, and hangs in a forked child.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from fsspec import AbstractFileSystem
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import HTTPError as BrokenBody
from urllib3.exceptions import InvalidHeader

from emacli.base.errors import RequestError
from emacli.storage.sources import CONNECTIONS

LONGEST_WAIT_SECONDS = 120


class _Retry(Retry):
    def get_retry_after(self, response: Any) -> float | None:
        """A server may ask for hours, which would look like a hang."""
        try:
            seconds = super().get_retry_after(response)
        except InvalidHeader:  # such as 0.5, and then the usual back-off applies
            return None
        return seconds and min(seconds, LONGEST_WAIT_SECONDS)


RETRY = _Retry(
    total=6,
    connect=2,
    other=0,  # such as a bad certificate
    backoff_factor=0.5,
    backoff_jitter=0.5,
    status_forcelist={429, *range(500, 600)} - {501, 505},
    raise_on_status=False,
)
TIMEOUT_SECONDS = (15, 60)  # to connect, and of silence
BODY_ATTEMPTS = 3  # urllib3's retries end once the headers have come


class Web(AbstractFileSystem):  # type: ignore[misc]
    protocol: tuple[str, ...] = ("http", "https")
    cachable = False

    def __init__(self, **settings: Any) -> None:
        """fsspec passes on what its configuration has for the protocol."""
        super().__init__()
        self._headers = settings.get("client_kwargs", {}).get("headers", {})
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=CONNECTIONS, max_retries=RETRY))
        self._tags: dict[str, str] = {}  # of the version that was last described

    def info(self, url: str) -> dict[str, Any]:
        """By a GET, since a signed link does not allow a HEAD."""
        with self._get(url, {"Range": "bytes=0-0"}, also=416) as response:
            status, headers = response.status_code, response.headers
            if headers.get("Content-Length") == "1":
                response.raw.drain_conn()  # so that the connection is kept
        total = headers.get("Content-Range", "").rpartition("/")[2]
        if status != 200 and not total.isdecimal():
            with self._get(url, {}) as response:
                status, headers = response.status_code, response.headers
        total = headers.get("Content-Length", "") if status == 200 else total
        self._tags[url] = _tag(headers)
        versions = {name: headers[name] for name in ("ETag", "Last-Modified") if name in headers}
        return {"name": url, "type": "file", "size": int(total) if total.isdecimal() else None} | versions

    def cat_file(self, url: str, start: int, end: int) -> bytes:
        for _ in range(BODY_ATTEMPTS):
            with self._get(url, {"Range": f"bytes={start}-{end - 1}"}) as response:
                _check_range(response, start, end)
                if (known := self._tags.get(url)) and _tag(response.headers) not in ("", known):
                    raise FileNotFoundError  # that version: a mirror or a cache may answer with another
                try:
                    # The second read finds a body that is too long, or was cut off.
                    return response.raw.read(end - start) + response.raw.read(1)
                except BrokenBody:
                    continue
        raise RequestError(f"the connection broke {BODY_ATTEMPTS} times in the middle of a read. Try again later")

    def _get(self, url: str, headers: Mapping[str, str], also: int = 0) -> requests.Response:
        """A response with its body unread. A status of failure raises, unless it is `also`.

        Redirects are followed anew each time, since their target may be signed for one range.
        """
        headers = {"Accept-Encoding": "identity", **self._headers, **headers}
        parts = urlsplit(url)
        login: Any = (
            (unquote(parts.username).encode(), unquote(parts.password or "").encode()) if parts.username else None
        )
        if not login and "authorization" in map(str.lower, headers):
            login = _as_it_is  # or requests would prefer ~/.netrc
        request = self._session.prepare_request(requests.Request("GET", url, headers, auth=login))
        if parts.query:  # a signature covers the URL as written, so it must not be quoted again
            request.url = url
        settings = self._session.merge_environment_settings(request.url, {}, True, None, None)
        response = self._session.send(request, timeout=TIMEOUT_SECONDS, **settings)
        if not response.ok and response.status_code != also:
            response.close()
            response.raise_for_status()
        return response


def _as_it_is(request: requests.PreparedRequest) -> requests.PreparedRequest:
    return request


def _tag(headers: Mapping[str, str]) -> str:
    return headers.get("ETag", "").removeprefix("W/")


def _check_range(response: requests.Response, start: int, end: int) -> None:
    """By the headers alone, so that a whole file is never downloaded for a part of it."""
    headers, wanted = response.headers, end - start
    is_whole_file = start == 0 and headers.get("Content-Length") == str(wanted)
    given = re.match(r"bytes (\d+)-", headers.get("Content-Range", ""))
    if response.status_code != 206 and not is_whole_file:
        answer = f"the whole file (HTTP {response.status_code})"
    elif given and int(given[1]) != start:
        answer = f"those at {int(given[1]):,}"
    elif headers.get("Content-Encoding", "identity") != "identity":
        answer = "compressed ones"
    else:
        return
    raise RequestError(
        f"the server does not serve byte ranges: asked for {wanted:,} bytes at {start:,}, it offers {answer}. "
        "Download the file first"
    )
