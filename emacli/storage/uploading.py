"""Outputs in a bucket are sent unseen, and made to appear when whole.

A bucket has no locks and no renames. So a hidden claim says which run is writing, and which objects are its own. The
next run takes over by replacing the claim, and clears what a killed one left.
"""

import json
import os
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import groupby
from types import TracebackType
from typing import NamedTuple, Self, TypeVar

from emacli.base.errors import EmacliError, RequestError, WritingError
from emacli.base.threads import in_background, map_ahead
from emacli.storage.multipart import Multipart, abort_uploads, multipart
from emacli.storage.remote import LOOKUPS, RemotePlace
from emacli.storage.replacing import Handover, arrival
from emacli.storage.staging import MARK

T = TypeVar("T")
PATIENCE_SECONDS = 15.0  # for clearing up after a fault or Ctrl-C


class Claim(NamedTuple):
    token: str
    sending: list[str]  # the names that may have unfinished uploads
    exchanging: list[str]  # those of an old and a new folder, while neither is whole


def _work_folder(target: RemotePlace, is_folder: bool) -> RemotePlace:
    """Inside a folder, since the permission to write may end at its border."""
    return (target if is_folder else target.parent).afresh().child(f".{target.name}{MARK}upload")


def read_claim(target: RemotePlace, is_folder: bool) -> Claim | None:
    place = _work_folder(target, is_folder).child("claim")
    if not place.exists():
        return None
    source = place.open()
    try:
        return Claim(**json.loads(source.read(0, source.size)))
    except (ValueError, TypeError):
        raise EmacliError(f"{place}: it is damaged. Delete it, and any unfinished output") from None


def try_uploading(target: RemotePlace, is_folder: bool) -> None:
    """Refuse before the work if a permission that publishing needs is missing."""
    probe = _work_folder(target, is_folder).child(f"probe-{os.urandom(8).hex()}")
    parts = multipart(probe, probe)
    try:
        try:
            parts.send(0, b"probe")
            parts.complete()
        finally:
            parts.discard()
        probe.delete()
    except FileNotFoundError:
        raise WritingError(f"{target}: there is no such bucket. Create it first") from None
    except PermissionError as error:
        raise WritingError(f"{target}: cannot write and delete there: {error.strerror}") from None


class Upload:
    """Holds the right to write `target`. Entering clears whatever a killed run left behind."""

    def __init__(self, target: RemotePlace, names: list[str]) -> None:
        """`names` are a folder's files, or only the empty name for a single file."""
        self.target, self.is_folder, self._token = target.afresh(), names != [""], os.urandom(8).hex()
        self._work = _work_folder(target, self.is_folder)
        self.objects = {
            name: multipart(self.place(name), self._work.child(f"{self._token}-{number}"))
            for number, name in enumerate(names)
        }
        self.exchanging: list[str] = []  # what this run or a killed one put in the claim

    def place(self, name: str) -> RemotePlace:
        return self.target.child(name) if name else self.target

    def __enter__(self) -> Self:
        try_uploading(self.target, self.is_folder)
        earlier = read_claim(self.target, self.is_folder)
        self.exchanging = earlier.exchanging if earlier else []
        self._write_claim()
        if earlier:
            with suppress(PermissionError, FileNotFoundError):  # they are unseen, and a bucket's rules may end them
                abort_uploads(self.target, {self.place(name).address for name in earlier.sending})
            _each(RemotePlace.delete, [own for name, own in self._work.files().items() if name != "claim"])
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        """What cannot be cleared now stays under the claim, for the next run."""
        wait([in_background(self._clear)], PATIENCE_SECONDS if error else None)

    def prepare(self) -> None:
        """After the last part has been sent."""
        _each(lambda own: own.prepare(), self.objects.values())

    def check_claim(self) -> None:
        if not self._is_ours():
            raise EmacliError(f"{self.target}: another emacli process began to write it, so this one wrote nothing")

    def publish(self, handover: Handover | None = None, spared: Collection[str] = (), last: str = "") -> None:
        """Every old file of a folder leaves before a new one arrives, and indexes are the first out and the last in.

        `spared` files are not written after all. The file `last` says that the folder is whole.
        """
        if not self.is_folder:
            self.objects[""].complete()
            return
        handover, names = handover or Handover(), [name for name in self.objects if name not in spared]

        def rank(name: str) -> tuple[bool, int]:
            return name == last, arrival(name)[0]

        def in_tiers(unsorted: Iterable[str]) -> list[list[str]]:
            return [list(tier) for _, tier in groupby(sorted(unsorted, key=rank), rank)]

        def delete(unwanted: Iterable[str]) -> None:
            for tier in reversed(in_tiers(unwanted)):
                _each(RemotePlace.delete, map(self.place, tier))

        for name, new_name in handover.aside.items():
            with self.place(name).asking():
                self.target.driver.cp_file(self.place(name).address, self.place(new_name).address)
        leaving = [*handover.discard, *handover.aside]
        self.exchanging = sorted({*leaving, *names})
        self._write_claim()
        delete(leaving)
        try:
            for tier in in_tiers(names):
                self.check_claim()
                _each(lambda name: self.objects[name].complete(), tier)
        except BaseException:
            with suppress(OSError, RequestError):  # some of a folder's files may load without the others
                if self._is_ours():
                    delete(names)
                    self.exchanging = []
            raise
        self.exchanging = []

    def _write_claim(self) -> None:
        claim = Claim(self._token, list(self.objects), self.exchanging)
        self._work.child("claim").put(json.dumps(claim._asdict()).encode())

    def _is_ours(self) -> bool:
        claim = read_claim(self.target, self.is_folder)
        return claim is not None and claim.token == self._token

    def _clear(self) -> None:
        def discard(parts: Multipart) -> None:
            with suppress(FileNotFoundError):  # the run that took over has done it
                parts.discard()

        list(map_ahead(discard, self.objects.values(), LOOKUPS))
        if not self.exchanging and self._is_ours():
            self._work.child("claim").delete()


def _each(function: Callable[[T], object], items: Iterable[T]) -> None:
    """Many at once. After a failure, no call is still under way."""
    with ThreadPoolExecutor(LOOKUPS, "emacli") as pool:
        list(pool.map(function, items))
