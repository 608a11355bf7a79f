"""URLs as places and sources. Only `address` holds credentials; every name and message is free of them."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from emacli.base.errors import EmacliError
from emacli.base.threads import map_ahead
from emacli.storage.drivers import EXTRAS, asking, driver_for
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.storage.urls import LOGIN, public

Info = dict[str, Any]
VERSION_FIELDS = ("size", "ETag", "generation", "etag", "blob_id", "LastModified", "Last-Modified")
LOOKUPS = 16  # at once; for more objects of one folder, a listing is cheaper


def open_url(url: str, drivers: dict[str, Any]) -> "RemotePlace":
    """`drivers` has those made so far, by scheme."""
    shown, rest = public(url).rstrip("/"), url.partition("://")[2]
    scheme = url.partition("://")[0].lower()
    if scheme not in EXTRAS:
        raise EmacliError(f"{shown}: emacli reads s3://, gs://, http(s):// and hf:// URLs")
    web = EXTRAS[scheme] == "http"
    if not web and LOGIN.match(rest):
        raise EmacliError(f"{shown}: give credentials in the driver's own environment variables, not in the URL")
    if scheme not in drivers:
        drivers[scheme] = driver_for(scheme, shown)
    return RemotePlace(shown, f"{scheme}://{rest}" if web else rest.rstrip("/"), drivers[scheme])


class RemotePlace(Place):
    remote = True

    def __init__(self, path: str, address: str, driver: Any, info: Info | None = None) -> None:
        super().__init__(path)
        self.address, self.driver, self._known = address, driver, info
        self._web = path.startswith("http")

    def asking(self) -> AbstractContextManager[None]:
        return asking(self.path)

    def afresh(self) -> "RemotePlace":
        """The same place, of which nothing is known yet."""
        return RemotePlace(self.path, self.address, self.driver)

    @cached_property
    def name(self) -> str:
        last = self.path.rpartition("/")[2]
        return unquote(last) if self._web else last

    @property
    def real_name(self) -> str:
        return self.name

    @cached_property
    def parent(self) -> "RemotePlace":
        address = self.address.partition("?")[0].rpartition("/")[0]
        return RemotePlace(self.path.rpartition("/")[0], address, self.driver)

    @cached_property
    def is_folder(self) -> bool:
        return not self._web and self.exists() and self.info()["type"] == "directory"

    @cached_property
    def children(self) -> dict[str, Place]:
        if self._web:
            return {}
        with self.asking():
            entries = self.driver.ls(self.address, detail=True)
        named = {e["name"].rpartition("/")[2]: e for e in entries if e["name"].rstrip("/") != self.address}
        return self._adopted({name: self._below(name, info) for name, info in sorted(named.items()) if name})

    def child(self, name: str) -> "RemotePlace":
        """Once the folder has been listed, opening a child takes no request."""
        listed = vars(self).get("children", {}).get(name)
        return listed or self._below(name, None)

    def _below(self, name: str, info: Info | None) -> "RemotePlace":
        return RemotePlace(f"{self.path}/{name}", f"{self.address}/{name}", self.driver, info)

    def files(self) -> dict[str, "RemotePlace"]:
        """Every object below it now, by relative name. A bucket gives a thousand for each request."""
        found: dict[str, Info] = {}
        with suppress(FileNotFoundError), self.asking():
            found = self.driver.find(self.address, detail=True)
        inside = {name.removeprefix(f"{self.address}/"): info for name, info in found.items() if name != self.address}
        return {name: self._below(name, info) for name, info in sorted(inside.items()) if name.rpartition("/")[2]}

    def relative_name(self, url: str) -> str | None:
        """Of a URL that leads to this place in a bucket or below it. A web link may name the bucket in its host."""
        scheme, _, address = url.partition("://")
        if EXTRAS[scheme] == "http":
            bucket, (host, _, address) = self.address.partition("/")[0], unquote(address).partition("/")
            address = f"{bucket}/{address}" if host.startswith(f"{bucket}.") else address
        elif EXTRAS[scheme] != EXTRAS[self.path.partition("://")[0]]:
            return None
        return address[len(self.address) + 1 :] if f"{address}/".startswith(f"{self.address}/") else None

    def beside(self, name: str) -> Place | None:
        if self._web:
            return None  # a signed link grants one file, and a web server has no listing
        try:
            return super().beside(name)
        except PermissionError:
            return None  # a bucket that may not be listed answers "forbidden" for what is absent

    def exists(self) -> bool:
        try:
            self.info()
        except FileNotFoundError as error:
            self.absence = str(error.strerror)
            return False
        return True

    def matches(self) -> list[Place]:
        scheme = self.path.partition("://")[0]
        found: dict[str, Info] = {}
        with suppress(FileNotFoundError), self.asking():
            found = {} if self._web else self.driver.glob(self.address, detail=True)
        return [RemotePlace(f"{scheme}://{address}", address, self.driver, found[address]) for address in sorted(found)]

    def info(self) -> Info:
        if not self._known:
            with self.asking():
                self._known = self.driver.info(self.address)
        return self._known

    @property
    def version(self) -> tuple[object, ...]:
        """Differs between two listings if the object changed."""
        return tuple(map(self.info().get, VERSION_FIELDS))

    def fetch(self, start: int, end: int) -> bytes:
        with self.asking():
            return self.driver.cat_file(self.address, start=start, end=end)

    def put(self, data: bytes) -> None:
        """Replace a small object, which one request does atomically."""
        with self.asking():
            self.driver.pipe_file(self.address, data)

    def delete(self) -> None:
        with suppress(FileNotFoundError), self.asking():
            self.driver.rm_file(self.address)

    def open(self) -> "RemoteFile":
        return RemoteFile(self)


class RemoteFile(Source):
    remote = True

    def __init__(self, place: RemotePlace) -> None:
        self.name, self.place, info = place.path, place, place.info()
        if info.get("size") is None:
            raise EmacliError(f"{place}: the server does not give the file's size, so ranges cannot be read")
        self.size = info["size"]
        if isinstance(modified := info.get("LastModified") or info.get("mtime"), datetime):
            self.written_ns = int(modified.timestamp() * 1e9)

    def read_into(self, offset: int, view: memoryview) -> None:
        if not view:
            return
        try:
            data = self.place.fetch(offset, offset + len(view))
        except FileNotFoundError:
            raise self.changed() from None
        if len(data) != len(view):
            self.check_unchanged()
            raise EmacliError(
                f"{self.name}: asked for {len(view):,} bytes and got {len(data):,}. "
                "The object changed, or the server does not serve byte ranges"
            )
        view[:] = data

    def check_unchanged(self) -> None:
        self.compare(self.place.afresh())

    def compare(self, now: RemotePlace) -> None:
        # One that is gone may have been replaced first, in the middle of the reads.
        if not now.exists():
            raise self.changed()
        # Listings and lookups give times to different precision, so a tag outranks a time.
        pairs = [pair for pair in zip(self.place.version, now.version, strict=True) if None not in pair]
        if any(before != after for before, after in pairs[:2]):
            raise self.changed()


def check_objects(sources: Sequence[Source]) -> None:
    """Refuse if any changed. The thousands of a distributed checkpoint take a listing, not a request each."""
    files = [source for source in sources if isinstance(source, RemoteFile)]
    counts = Counter(file.place.parent.path for file in files)
    crowded = {file.place.parent.path: file.place.parent for file in files if counts[file.place.parent.path] > LOOKUPS}
    listed = {place.address: place for places in map_ahead(_listed, crowded.values(), LOOKUPS) for place in places}
    unlisted = []
    for source in sources:
        if isinstance(source, RemoteFile) and (now := listed.get(source.place.address)):
            source.compare(now)
        else:
            unlisted.append(source)
    list(map_ahead(lambda source: source.check_unchanged(), unlisted, LOOKUPS))


def _listed(folder: RemotePlace) -> list[RemotePlace]:
    folder = folder.afresh()
    try:
        return list(map(folder.child, folder.children))
    except (FileNotFoundError, PermissionError):
        return []
