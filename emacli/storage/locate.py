"""Turns a path or URL into a place. Only a URL loads fsspec."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.storage.urls import is_url, public

if TYPE_CHECKING:
    from emacli.storage.remote import RemotePlace

_drivers: ContextVar[dict[str, Any]] = ContextVar("drivers")


@contextmanager
def one_look() -> Iterator[None]:
    """The URLs that are located meanwhile share their connections, and see one commit of each hub repository."""
    token = _drivers.set({})
    try:
        yield
    finally:
        _drivers.reset(token)


def locate(path: str | Place) -> Place:
    if isinstance(path, Place):
        return path
    if is_url(path):
        from emacli.storage.remote import open_url

        return open_url(path, _drivers.get({}))
    return Place(path if os.path.lexists(path) else os.path.expanduser(path))


def locate_output(url: str, name: str) -> "RemotePlace":
    """A place in a bucket, which is the only kind of URL that can be written."""
    if not re.match(r"(s3|gs|gcs)://", url, re.I):
        raise UsageError(f"{option(name, public(url))}: emacli writes to local paths, s3:// and gs://")
    from emacli.storage.remote import open_url

    bucket, *key = url.partition("://")[2].rstrip("/").split("/")
    if public(url).partition("://")[2] != url.partition("://")[2]:
        raise UsageError(
            f"{option(name, public(url))}: it may hold no login, ? or #. Give credentials in the environment"
        )
    if not bucket or not key or {"", ".", ".."} & set(key):
        raise UsageError(
            f"{option(name, url)}: expected a bucket and a plain path in it, as in s3://bucket/models/merged"
        )
    return open_url(url, _drivers.get({}))


def check_unchanged(sources: Sequence[Source]) -> None:
    """Refuse if any of them may differ from what was described."""
    if remote := [source for source in sources if source.remote]:
        from emacli.storage.remote import check_objects

        check_objects(remote)
    for source in sources:
        if not source.remote:
            source.check_unchanged()
