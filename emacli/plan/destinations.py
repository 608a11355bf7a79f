"""What `-o` means, and whether it may be written."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UsageError
from emacli.base.spelling import option
from emacli.formats.marker import MARKER, Marker
from emacli.formats.sidecars import read_mapping
from emacli.storage.locate import locate_output
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.storage.staging import MARK, try_writing
from emacli.storage.urls import is_url

if TYPE_CHECKING:
    from emacli.storage.remote import RemotePlace

Kind = Literal["safetensors", "torch", "zip", "nemo", "folder"]
_TORCH_SUFFIX = re.compile(r".*\.(pth?(\.tar)?|bin|ckpt|th|pkl)", re.I | re.S)


@dataclass(frozen=True)
class Destination:
    path: Path  # for an output in a bucket, only its name
    kind: Kind
    bucket: "RemotePlace | None" = None

    def __str__(self) -> str:
        return str(self.bucket or self.path)

    @staticmethod
    def parse(text: str) -> "Destination":
        if is_url(text):
            bucket = locate_output(text, "output")
            return replace(Destination.parse(f"./{bucket.name}{'/' if text.endswith('/') else ''}"), bucket=bucket)
        path = Path(os.path.expanduser(text))
        if not text or "\0" in text:
            raise UsageError(f"{option('output')} needs a path")
        if text.endswith(("/", os.sep)) or not re.fullmatch(r"\.[A-Za-z]+\d?", path.suffix):
            return Destination(path, "folder")  # `ema-0.999` and `Llama-3.1-8B` have no suffix
        if path.suffix.lower() == ".safetensors":
            return Destination(path, "safetensors")
        if path.suffix.lower() == ".zip":
            return Destination(path, "zip")
        if path.suffix.lower() == ".nemo":
            return Destination(path, "nemo")
        if _TORCH_SUFFIX.fullmatch(path.name):
            return Destination(path, "torch")
        raise UsageError(
            f"{option('output', text)}: emacli does not write {path.suffix}. Use .safetensors, .pt, .pth, .bin or "
            ".ckpt, or end the path with / for a model folder"
        )

    def beside(self, suffix: str, kind: Kind) -> "Destination":
        """The neighbour whose name is this one's with a suffix."""
        name = self.path.name + suffix
        return Destination(self.path.with_name(name), kind, self.bucket and self.bucket.parent.child(name))

    def look(self) -> Place:
        """What is there now."""
        return self.bucket.afresh() if self.bucket else Place(str(self.path))

    def try_writing(self) -> None:
        """For a command that has much to do before it writes."""
        if self.bucket:
            from emacli.storage.uploading import try_uploading

            try_uploading(self.bucket, self.kind == "folder")
        else:
            try_writing(self.path)

    def check(self, force: bool, inputs: Iterable[Source] = ()) -> None:
        if self.bucket:
            _check_bucket(self.bucket.afresh(), self.kind == "folder", force, inputs)
            return
        path = self.path
        if not path.exists():
            return
        refuse_input(path, inputs)
        if path.is_dir() != (self.kind == "folder") or not (path.is_dir() or path.is_file()):
            raise EmacliError(
                f"{path}: it exists, and is not a {'folder' if self.kind == 'folder' else 'regular file'}"
            )
        if path.is_dir() and os.path.realpath(path) == os.getcwd():
            raise EmacliError(f"{path}: the working folder cannot be replaced. Name a new folder for the model")
        if path.is_dir() and all(MARK in entry.name or entry.name == "lost+found" for entry in path.iterdir()):
            return
        if path.is_dir() and not (path / MARKER).is_file():
            raise _foreign(path)
        if not force:
            raise _exists(path)
        Marker(path)  # a damaged one must not come to light only after the work


def _check_bucket(place: "RemotePlace", is_folder: bool, force: bool, inputs: Iterable[Source]) -> None:
    from emacli.storage.uploading import read_claim

    if not place.exists():
        return
    for source in inputs:
        if source.remote and (below := place.relative_name(source.name)) is not None:
            raise _an_input(place, source, holds=bool(below))
    if place.is_folder != is_folder:
        raise EmacliError(f"{place}: it exists, and is not a {'folder' if is_folder else 'file'}")
    if is_folder and MARKER not in (names := {name for name in place.files() if MARK not in name}):
        claim = read_claim(place, True)
        if names and not (claim and claim.exchanging):
            raise _foreign(place)
        return  # empty, or what a killed run left of an exchange
    if not force:
        raise _exists(place)
    if is_folder:
        read_mapping(place.child(MARKER))  # a damaged one must not come to light only after the work


def refuse_input(path: Path, inputs: Iterable[Source]) -> None:
    """An input is never replaced, under any name or link."""
    status, inside = path.stat(), os.path.realpath(path) + os.sep
    for source in inputs:
        if not source.remote and os.path.exists(source.name):
            holds = any(where(source.name).startswith(inside) for where in (os.path.realpath, os.path.abspath))
            if holds or os.path.samestat(status, os.stat(source.name)):
                raise _an_input(path, source, holds)


def _foreign(output: object) -> EmacliError:
    return EmacliError(
        f"{output}: a folder that emacli did not write, so even {option('force', True)} will not replace it"
    )


def _exists(output: object) -> EmacliError:
    return EmacliError(
        f"{output}: it already exists. Add {option('force', True)} to replace it", Change("replace it", {"force": True})
    )


def _an_input(output: object, source: Source, holds: bool) -> EmacliError:
    verb = "holds" if holds else "is"
    return EmacliError(f"{output}: it {verb} the input {source.name}, which is never replaced. Choose another")


def expand(template: str, labels: list[str], what: str) -> list[Destination]:
    """One destination per label, which takes the place of `{}`."""
    if len(labels) > 1 and "{}" not in template:
        suffix = "" if Destination.parse(template).kind == "folder" else Path(template).suffix
        name = template.rstrip("/").removesuffix(suffix)
        each = f"{name}/{{}}/" if not suffix else f"{name}-{{}}{suffix}"
        raise UsageError(
            f"{what} makes {len(labels)} outputs, so {option('output')} needs {{}} to stand for each, as in "
            "ema-{}.pt",
            Change("one output for each", output=each),
        )
    destinations = [Destination.parse(template.replace("{}", label)) for label in labels]
    if len(set(map(str, destinations))) < len(labels):
        raise UsageError(f"{what} gives two outputs the same name")
    return destinations
