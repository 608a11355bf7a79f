"""Puts a staged output in the place of an earlier one, and keeps what the user added or set."""

import json
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from operator import and_
from pathlib import Path


@dataclass(frozen=True)
class Handover:
    """What becomes of an earlier folder's files, by relative name. Those that it does not name stay."""

    discard: list[str] = field(default_factory=list)
    aside: dict[str, str] = field(default_factory=dict)


class Swap:
    """Renames the whole folder, then moves the user's entries back. `finish` completes or undoes a killed swap."""

    def __init__(self, work: Path, target: Path) -> None:
        self._target, self._old, self._journal = target, work / "old", work / "handover.json"

    def start(self, staged: Path, handover: Handover) -> None:
        _link_kept_files(self._target, staged, {*handover.discard, *handover.aside})
        write_flushed(self._journal, json.dumps(vars(handover)).encode())
        self._target.rename(self._old)
        staged.rename(self._target)

    def finish(self) -> None:
        if self._old.exists() and not self._target.exists():
            self._old.rename(self._target)
        elif self._old.exists() and self._journal.exists():
            handover = Handover(**json.loads(self._journal.read_bytes()))
            _merge(self._old, self._target, set(handover.discard), handover.aside)
        remove(self._old)
        remove(self._journal)


class Refill:
    """For a folder that cannot be renamed. Every old file leaves before a new one arrives, so none are ever mixed."""

    def __init__(self, work: Path, target: Path) -> None:
        self._target, self._leaving, self._arriving = target, work / "leaving", work / "arriving"

    def start(self, staged: Path, handover: Handover) -> None:
        for name, new_name in handover.aside.items():
            (self._target / name).rename(self._target / new_name)
        for name in sorted(handover.discard, key=arrival, reverse=True):
            os.renames(self._target / name, self._leaving / name)
        staged.rename(self._arriving)

    def finish(self) -> None:
        if self._arriving.exists():
            remove(self._leaving)
        for folder in filter(Path.exists, (self._leaving, self._arriving)):
            _merge(folder, self._target, set(), {})
            remove(folder)


def arrival(name: str) -> tuple[int, str]:
    """Weights come after their config, an index after its shards, and last what names the indexes."""
    last = name.rpartition("/")[2]
    if last in ("model_index.json", "latest"):
        return 3, name
    if last.endswith((".index.json", ".metadata")):
        return 2, name
    return int(last.endswith((".safetensors", ".bin"))), name


def _merge(source: Path, target: Path, discard: set[str], aside: dict[str, str], prefix: str = "") -> None:
    """Move all but `discard` into `target`, and overwrite nothing."""
    for entry in sorted(source.iterdir(), key=lambda entry: arrival(entry.name)):
        name, place = prefix + entry.name, target / entry.name
        if name in discard:
            continue
        if name in aside:
            place = target / Path(aside[name]).name
        elif is_folder(entry) and is_folder(place):
            _merge(entry, place, discard, aside, name + "/")
            continue
        elif is_folder(entry) and (stale := [own for own in discard if own.startswith(name + "/")]):
            for own in stale:
                (source / own.removeprefix(prefix)).unlink(missing_ok=True)
            if all(map(is_folder, entry.rglob("*"))):
                continue
        if not os.path.lexists(place):
            entry.rename(place)
        elif not os.path.samestat(entry.lstat(), place.lstat()):
            entry.rename(free_name(place))


def _link_kept_files(old: Path, staged: Path, leaving: Collection[str], prefix: str = "") -> None:
    """So that a reader never misses a file that the user put beside the weights."""
    for entry in old.iterdir():
        if is_folder(entry) and is_folder(staged / entry.name):
            _link_kept_files(entry, staged / entry.name, leaving, f"{prefix}{entry.name}/")
        elif not is_folder(entry) and prefix + entry.name not in leaving:
            with suppress(OSError, NotImplementedError):  # without links, it is moved back just after the swap
                os.link(entry, staged / entry.name, follow_symlinks=False)


def keep_permissions(old: Path, staged: Path, replaced: Collection[str]) -> None:
    """Each new entry gets those of its namesake. A file without one is as private as any that it replaces."""
    strictest = reduce(and_, (stat.S_IMODE((old / name).stat().st_mode) for name in replaced), 0o777)
    for path in [staged, *staged.rglob("*")] if staged.is_dir() else [staged]:
        namesake, status = old / path.relative_to(staged), path.stat()
        if namesake.exists() and namesake.is_dir() == path.is_dir():
            with suppress(OSError, AttributeError):  # only a member may hand a file to a group
                os.chown(path, -1, namesake.stat().st_gid)
            with suppress(OSError):  # some mounts have no modes
                shutil.copystat(namesake, path)  # access lists too
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif not path.is_dir():
            with suppress(OSError):
                path.chmod(status.st_mode & strictest)


def kept_names(name: str) -> Iterator[str]:
    return (f"{name}.kept{f'-{number}' if number > 1 else ''}" for number in count(1))


def free_name(path: Path) -> Path:
    return next(name for name in map(path.with_name, kept_names(path.name)) if not os.path.lexists(name))


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_flushed(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
