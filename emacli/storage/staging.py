"""Outputs are built in a locked folder beside their target, and renamed into place when whole."""

import errno
import hashlib
import os
import stat
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.storage import writing
from emacli.storage.replacing import Handover, Refill, Swap, keep_permissions, remove, write_flushed

MARK = ".emacli-"  # in the name of every folder of work in progress
BUSY = {
    "stage": "another emacli process is writing it. Wait for that",
    "watch": "another emacli watch already follows a run into it. Stop that watcher",
    "tune": "another emacli tune is working towards it. Wait for that",
}


class Stage:
    """Holds the right to write `target`. Entering clears whatever a killed run left behind."""

    def __init__(self, target: Path, purpose: str = "stage") -> None:
        self.shown: object = target  # in messages
        self._purpose, self._is_bucket = purpose, False
        self.target = Path(os.path.realpath(target))
        name = self.target.name
        if len(os.fsencode(name)) > 200:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        is_fixed = _is_fixed(self.target)
        self.folder = (self.target if is_fixed else self.target.parent) / f".{name}{MARK}{purpose}"
        self.path = self.folder / "new"
        self.scratch = self.folder / "scratch"
        self._replacement = (Refill if is_fixed else Swap)(self.folder, self.target)

    def __enter__(self) -> Self:
        self._made = [parent for parent in self.folder.parents if not parent.exists()]
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the output may have to stay private
            self._lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise EmacliError(f"{self.shown}: cannot write in {self.folder.parent}: {error.strerror}") from None
        if not _lock(self._lock, self.folder / "lock"):
            os.close(self._lock)
            raise EmacliError(f"{self.shown}: {BUSY[self._purpose]}, or change {option('output')}")
        self._clear()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._clear()
            if sys.platform != "win32":  # unlink while locked, so that nobody can lock a dead file
                (self.folder / "lock").unlink(missing_ok=True)
        except OSError:
            if error is None:  # a mounted bucket may forbid deleting too, which must not hide the reason
                raise
        finally:
            os.close(self._lock)
        with suppress(OSError):  # each of these fails, rightly, if somebody else now uses it
            if sys.platform == "win32" or self._is_bucket:  # neither deletes an open file
                (self.folder / "lock").unlink(missing_ok=True)
            for folder in (self.folder, *self._made):
                folder.rmdir()

    def try_scattered_writes(self) -> None:
        """Refuse before the work if a file can only be written once, from front to back."""
        try:
            writing.create(self.scratch, 2)
            with closing(writing.OpenFiles()) as files:
                for offset in (1, 0):
                    files.write(self.scratch, offset, b"\0")
            self.scratch.unlink()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise self._like_a_bucket("write a file out of order", error) from None

    def _like_a_bucket(self, action: str, error: OSError) -> EmacliError:
        self._is_bucket = True
        return EmacliError(
            f"{self.shown}: this file system cannot {action}, as a mounted bucket cannot ({error.strerror}). "
            "Give the bucket's s3:// or gs:// URL instead, or write to a disk"
        )

    def rehearse(self) -> None:
        """Refuse before the work if the rename after it would fail."""
        try:
            self.path.rename(self.scratch)
            self.scratch.rename(self.path)
        except OSError as error:
            raise self._like_a_bucket("rename", error) from None
        if self.target.is_file() and os.path.ismount(self.target):
            raise EmacliError(f"{self.shown}: a mounted file cannot be replaced. Mount its folder instead")
        shared = [self.target / Path(folder).relative_to(self.path) for folder, _, _ in os.walk(self.path)]
        is_read_only = any(folder.is_dir() and not os.access(folder, os.W_OK) for folder in shared)
        if is_read_only or (isinstance(self._replacement, Swap) and _is_anothers(self.target)):
            raise EmacliError(f"{self.shown}: you have no permission to replace it")

    def publish(self, handover: Handover | None = None) -> None:
        """Put the staged file or folder, whose files are already flushed, in the target's place."""
        handover = handover or Handover()
        if self.target.exists():
            keep_permissions(self.target, self.path, handover.discard)
        for folder, _, _ in os.walk(self.path):
            _sync_folder(Path(folder))
        if self.path.is_dir() and self.target.exists():
            self._replacement.start(self.path, handover)
            self._replacement.finish()
            _sync_folder(self.target)
        else:
            self.path.replace(self.target)
        _sync_folder(self.target.parent)

    def _clear(self) -> None:
        self._replacement.finish()
        remove(self.path)
        remove(self.scratch)


def write_file(target: Path, data: bytes) -> None:
    """Replace a small file atomically."""
    with Stage(target) as stage:
        write_flushed(stage.path, data)
        stage.publish()


def try_writing(target: Path) -> None:
    """Under a name of its own, since several ranks may try at once."""
    existing = next(folder for folder in target.absolute().parents if os.path.lexists(folder))
    stage = Stage(existing / os.urandom(8).hex())
    stage.shown = target
    with stage:
        stage.try_scattered_writes()
        stage.path.touch()
        stage.rehearse()


def _is_fixed(folder: Path) -> bool:
    """Whether it is a folder that cannot be renamed: a mount point, or in a place where we may not write."""
    if not folder.is_dir():
        return False
    if not os.access(folder.parent, os.W_OK) or any(map(os.path.ismount, (folder, *folder.iterdir()))):
        return True
    try:  # Linux reports a bind mount's border before it looks for the file
        (folder / f"{MARK}absent").rename(folder.parent / f"{MARK}absent")
    except OSError as error:
        return error.errno == errno.EXDEV
    return False


def _is_anothers(path: Path) -> bool:
    """In a sticky folder, such as /tmp, only its owner may replace an entry."""
    parent = path.parent.stat()
    if not path.exists() or not parent.st_mode & stat.S_ISVTX:
        return False
    return os.geteuid() not in (0, parent.st_uid, path.stat().st_uid)


def _lock(descriptor: int, path: Path) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (BlockingIOError, PermissionError, FileNotFoundError):
        return False
    except OSError:
        return True  # some cluster file systems have no locks at all


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
