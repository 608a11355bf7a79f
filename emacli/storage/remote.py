"""URLs, through fsspec. Only `_address` holds credentials; every name and message is free of them."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import unquote

import fsspec

from emacli.base.errors import EmacliError
from emacli.storage.places import Place
from emacli.storage.sources import Source

T = TypeVar("T")
EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hf"}
VERSION_FIELDS = ("size", "ETag", "etag", "generation", "blob_id", "LastModified", "Last-Modified")


def open_url(url: str) -> Place:
    scheme, rest = url.split("://", 1)
    scheme = scheme.lower()
    # In hf://owner/repo@revision the @ is not a login, and a secret key may hold a slash.
    public = re.sub(r"^[^/@]*@|^[^/@:]*:(?!\d+/)[^@?]*@", "", rest)
    shown = f"{scheme}://{re.split('[?#]', public)[0].rstrip('/')}"
    if scheme not in EXTRAS:
        raise EmacliError(f"{shown}: emacli reads s3://, gs://, http(s):// and hf:// URLs")
    web = EXTRAS[scheme] == "http"
    if not web and public != rest:
        raise EmacliError(f"{shown}: give credentials in the driver's own environment variables, not in the URL")
    # A signature covers the URL as written, so it must not be quoted again.
    settings = {"encoded": "?" in rest} if web else {}
    try:
        system = fsspec.filesystem(scheme, use_listings_cache=False, **settings)
    except ImportError:
        raise EmacliError(f"{shown}: its driver is missing. Install emacli's '{EXTRAS[scheme]}' extra") from None
    return RemotePlace(shown, f"{scheme}://{rest}" if web else rest.rstrip("/"), system)


class RemotePlace(Place):
    remote = True

    def __init__(self, path: str, address: str, system: Any, info: dict[str, Any] | None = None) -> None:
        super().__init__(path)
        self._address, self._system, self._known = address, system, info
        self._web = path.startswith("http")

    @cached_property
    def name(self) -> str:
        last = self.path.rpartition("/")[2]
        return unquote(last) if self._web else last

    @property
    def real_name(self) -> str:
        return self.name

    @cached_property
    def parent(self) -> Place:
        address = self._address.partition("?")[0].rpartition("/")[0]
        return RemotePlace(self.path.rpartition("/")[0], address, self._system)

    @cached_property
    def is_folder(self) -> bool:
        return self.exists() and self.info()["type"] == "directory"

    @cached_property
    def children(self) -> dict[str, Place]:
        if self._web:
            return {}
        entries = self.ask(lambda: self._system.ls(self._address, detail=True))
        named = {e["name"].rpartition("/")[2]: e for e in entries if e["name"].rstrip("/") != self._address}
        return self._adopted({name: self.child(name, info) for name, info in sorted(named.items()) if name})

    def child(self, name: str, info: dict[str, Any] | None = None) -> Place:
        return RemotePlace(f"{self.path}/{name}", f"{self._address}/{name}", self._system, info)

    def beside(self, name: str) -> Place | None:
        if self._web:
            return None  # a signed link grants one file, and a web server has no listing
        try:
            return super().beside(name)
        except EmacliError:
            return None  # a bucket that may not be listed answers "forbidden" for what is absent

    def exists(self) -> bool:
        try:
            self._known = self._known or self.ask(lambda: self._system.info(self._address), FileNotFoundError)
        except FileNotFoundError:
            return False
        return True

    def matches(self) -> list[Place]:
        scheme = self.path.partition("://")[0]
        found = [] if self._web else self.ask(lambda: self._system.glob(self._address))
        return [RemotePlace(f"{scheme}://{address}", address, self._system) for address in sorted(found)]

    def info(self) -> dict[str, Any]:
        return self._known or self.fresh_info()

    def fresh_info(self) -> dict[str, Any]:
        return self.ask(lambda: self._system.info(self._address))

    def fetch(self, start: int, end: int) -> bytes:
        return self.ask(lambda: self._system.cat_file(self._address, start=start, end=end))

    def open(self) -> Source:
        return RemoteFile(self)

    def ask(self, request: Callable[[], T], passing: type[Exception] | tuple[()] = ()) -> T:
        """Run a driver call. Drivers quote the full URL in errors, so only the kind and status are passed on."""
        try:
            return request()
        except passing:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            status = getattr(cause, "status", None)
            kind = type(error).__name__ + (f", HTTP {status}" if isinstance(status, int) else "")
            raise EmacliError(f"{self}: the request failed ({kind}). Check the URL and your access") from None


class RemoteFile(Source):
    remote = True

    def __init__(self, place: RemotePlace) -> None:
        self.name, self._place, self._info = place.path, place, place.info()
        if self._info.get("size") is None:
            raise EmacliError(f"{place}: the server does not give the file's size, so ranges cannot be read")
        self.size = self._info["size"]

    def read_into(self, offset: int, view: memoryview) -> None:
        if not view:
            return
        data = self._place.fetch(offset, offset + len(view))
        if len(data) != len(view):
            raise EmacliError(
                f"{self.name}: asked for {len(view):,} bytes and got {len(data):,}. "
                "The object changed, or the server does not serve byte ranges"
            )
        view[:] = data

    def check_unchanged(self) -> None:
        now = self._place.fresh_info()
        # Listings and lookups give times to different precision, so a tag outranks a time.
        fields = [field for field in VERSION_FIELDS if field in now and field in self._info][:2]
        if any(now[field] != self._info[field] for field in fields):
            raise self.changed()
