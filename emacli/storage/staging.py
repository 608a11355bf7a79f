"""Outputs are built in a locked folder beside their target, and renamed into place when whole."""

import hashlib
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from emacli.base.errors import EmacliError

BUSY = {
    "stage": "another emacli process is writing it. Wait for that, or change -o",
    "watch": "another emacli watch already follows a run into it. Stop that watcher, or change -o",
    "tune": "another emacli tune is working towards it. Wait for that, or change -o",
}


class Stage:
    """Holds the right to write `target`. Entering clears whatever a killed run left behind."""

    def __init__(self, target: Path, purpose: str = "stage") -> None:
        self.shown, self._purpose = target, purpose
        self.target = Path(os.path.realpath(target))
        name = self.target.name
        if len(os.fsencode(name)) > 200:
            name = hashlib.sha256(os.fsencode(name)).hexdigest()
        self.folder = self.target.with_name(f".{name}.emacli-{purpose}")
        self.path = self.folder / "new"
        self.scratch = self.folder / "scratch"
        self._old = self.folder / "old"

    def __enter__(self) -> Self:
        self._made = [parent for parent in self.folder.parents if not parent.exists()]
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise EmacliError(f"{self.shown}: cannot write in {self.target.parent}: {error.strerror}") from None
        if not _lock(self._lock, self.folder / "lock"):
            os.close(self._lock)
            raise EmacliError(f"{self.shown}: {BUSY[self._purpose]}")
        self._clear()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            self._clear()
            if sys.platform != "win32":  # unlink while locked, so that nobody can lock a dead file
                (self.folder / "lock").unlink(missing_ok=True)
        finally:
            os.close(self._lock)
        with suppress(OSError):  # each of these fails, rightly, if somebody else now uses it
            if sys.platform == "win32":
                (self.folder / "lock").unlink()
            for folder in (self.folder, *self._made):
                folder.rmdir()

    def publish(self) -> None:
        """Rename the staged file or folder, whose files are already flushed, over the target."""
        if self.path.is_dir():
            for folder, _, _ in os.walk(self.path):
                _sync_folder(Path(folder))
            if self.target.exists():
                self.target.rename(self._old)
        self.path.replace(self.target)
        _sync_folder(self.target.parent)

    def _clear(self) -> None:
        if self._old.exists() and not self.target.exists():  # stopped between the two renames
            self._old.rename(self.target)
        for path in (self.path, self.scratch, self._old):
            remove(path)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_file(target: Path, data: bytes) -> None:
    """Replace a small file atomically."""
    with Stage(target) as stage:
        with stage.path.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        stage.publish()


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
