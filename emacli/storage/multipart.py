"""Objects that are sent in parts, in any order, and appear whole or not at all."""

import threading
from collections.abc import Collection
from itertools import count
from typing import Protocol

from emacli.base.threads import map_ahead
from emacli.storage.remote import LOOKUPS, RemotePlace

MOST_PARTS = 10_000
SMALLEST_PART = 8 << 20  # S3 needs 5 MiB in all but the last
MOST_COMPOSED = 32  # by one request to Google's storage


class Multipart(Protocol):
    def send(self, number: int, data: bytes) -> None:
        """Parts count from 0. Several threads call this at once."""

    def prepare(self) -> None:
        """After the last part, do all that can be done unseen."""

    def complete(self) -> None:
        """Make the object appear, in the place of any earlier one."""

    def discard(self) -> None:
        """Delete the parts that are still stored."""


def part_size(size: int) -> int:
    return max(SMALLEST_PART, -(-size // MOST_PARTS))


def multipart(target: RemotePlace, scratch: RemotePlace) -> Multipart:
    """`scratch` is an unused name in the same bucket."""
    return _S3(target) if _is_s3(target) else _Composed(target, scratch)


def abort_uploads(place: RemotePlace, addresses: Collection[str]) -> None:
    """S3 keeps, and charges for, the parts that a killed run sent to these objects at or below `place`."""
    if not _is_s3(place):
        return
    bucket, _, prefix = place.address.partition("/")
    page = {"Bucket": bucket, "Prefix": prefix}
    with place.asking():
        while True:
            reply = place.driver.call_s3("list_multipart_uploads", **page)
            for own in reply.get("Uploads", ()):
                if f"{bucket}/{own['Key']}" in addresses:
                    place.driver.call_s3(
                        "abort_multipart_upload", Bucket=bucket, Key=own["Key"], UploadId=own["UploadId"]
                    )
            if not reply.get("IsTruncated"):
                return
            page |= {"KeyMarker": reply["NextKeyMarker"], "UploadIdMarker": reply["NextUploadIdMarker"]}


def _is_s3(place: RemotePlace) -> bool:
    return place.path.startswith("s3:")


class _S3:
    """A multipart upload. fsspec's file objects send only in order, and one part at a time."""

    def __init__(self, target: RemotePlace) -> None:
        self._target, self._lock = target, threading.Lock()
        self._upload: dict[str, str] = {}
        self._tags: dict[int, str] = {}

    def _call(self, method: str, **arguments: object) -> dict[str, str]:
        bucket, _, key = self._target.address.partition("/")
        with self._target.asking():
            return self._target.driver.call_s3(method, Bucket=bucket, Key=key, **self._upload, **arguments)

    def send(self, number: int, data: bytes) -> None:
        with self._lock:
            self._upload = self._upload or {"UploadId": self._call("create_multipart_upload")["UploadId"]}
        self._tags[number] = self._call("upload_part", PartNumber=number + 1, Body=data)["ETag"]

    def prepare(self) -> None:
        pass

    def complete(self) -> None:
        parts = [{"PartNumber": number + 1, "ETag": tag} for number, tag in sorted(self._tags.items())]
        self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})
        self._upload = {}

    def discard(self) -> None:
        if self._upload:
            self._call("abort_multipart_upload")


class _Composed:
    """Google's storage takes an upload only in order, but joins objects without moving their bytes."""

    def __init__(self, target: RemotePlace, scratch: RemotePlace) -> None:
        self._target, self._scratch, self._names = target, scratch, count()
        self._parts: dict[int, RemotePlace] = {}
        self._stored: list[RemotePlace] = []

    def _new(self) -> RemotePlace:
        self._stored.append(place := self._scratch.child(str(next(self._names))))
        return place

    def _join(self, parts: list[RemotePlace], whole: RemotePlace) -> RemotePlace:
        with self._target.asking():
            whole.driver.merge(whole.address, [part.address for part in parts])
        return whole

    def _in_order(self) -> list[RemotePlace]:
        return [part for _, part in sorted(self._parts.items())]

    def send(self, number: int, data: bytes) -> None:
        part = self._parts[number] = self._new()
        with self._target.asking():
            part.driver.pipe_file(part.address, data)

    def prepare(self) -> None:
        while len(parts := self._in_order()) > MOST_COMPOSED:
            groups = [parts[at : at + MOST_COMPOSED] for at in range(0, len(parts), MOST_COMPOSED)]
            self._parts = dict(enumerate(map_ahead(lambda group: self._join(group, self._new()), groups, LOOKUPS)))

    def complete(self) -> None:
        self._join(self._in_order(), self._target)

    def discard(self) -> None:
        list(map_ahead(RemotePlace.delete, self._stored, LOOKUPS))
