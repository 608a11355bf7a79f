"""Places that may hold a checkpoint: local paths here, URLs in `remote`."""

import glob
import os
import stat
from functools import cached_property

from emacli.base.errors import EmacliError
from emacli.storage.sources import File, Source


class Place:
    """A file or folder. Listings are cached, so take a new `Place` for a fresh look."""

    remote = False
    absence = "no such file or folder"  # why `exists` said no

    def __init__(self, path: str) -> None:
        self.path = path  # as the user gave it, less any credentials

    def __str__(self) -> str:
        return self.path

    @cached_property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @cached_property
    def real_name(self) -> str:
        """The name that a link such as `latest.pth` points to."""
        return os.path.basename(os.path.realpath(self.path))

    @cached_property
    def parent(self) -> "Place":
        return Place(os.path.normpath(os.path.join(self.path, os.pardir)))

    @cached_property
    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    @cached_property
    def children(self) -> dict[str, "Place"]:
        return self._adopted({name: self.child(name) for name in sorted(os.listdir(self.path))})

    def _adopted(self, children: dict[str, "Place"]) -> dict[str, "Place"]:
        for child in children.values():
            child.parent = self
        return children

    def child(self, name: str) -> "Place":
        return Place(name if self.path == os.curdir else os.path.join(self.path, name))

    def beside(self, name: str) -> "Place | None":
        """The file or folder of this name in the same folder, if there is one."""
        sibling = self.parent.children.get(name) if "children" in vars(self.parent) else self.parent.child(name)
        return sibling if sibling and sibling.exists() else None

    def inside(self, relative: str) -> "Place":
        """A file that an index names. The index is data, so it may not lead out of the folder."""
        parts = relative.replace("\\", "/").split("/")
        if any(part in ("", os.pardir) or ":" in part or "\0" in part for part in parts):
            raise EmacliError(f"{self}: its index names '{relative}', which is outside the folder")
        place = self
        for part in parts:
            place = place.child(part)
        return place

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def matches(self) -> list["Place"]:
        """What the path names as a glob pattern."""
        for pattern in (self.path, self.path.replace("[", "[[]")):  # brackets may be part of a folder's name
            if paths := glob.glob(pattern, recursive=True):
                return [Place(path) for path in sorted(paths)]
        return []

    def open(self) -> Source:
        if not stat.S_ISREG(os.stat(self.path).st_mode):
            raise EmacliError(f"{self}: not a regular file. Checkpoints are read out of order, so save it to disk")
        return File(self.path)


class Held(Place):
    """A state dict that the caller holds in memory. It has no neighbours, and its name says nothing."""

    def __init__(self, value: object, position: int) -> None:
        super().__init__(f"inputs[{position}]")
        self.value, self.is_folder = value, False
        self.name = self.real_name = "state dict"

    def beside(self, name: str) -> None:
        return None

    def exists(self) -> bool:
        return True
