"""What `-o` means, and whether it may be written."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from emacli.base.errors import EmacliError, UsageError
from emacli.formats.marker import MARKER, Marker
from emacli.storage.locate import is_url
from emacli.storage.sources import Source
from emacli.storage.staging import MARK

Kind = Literal["safetensors", "torch", "zip", "nemo", "folder"]
_TORCH_SUFFIX = re.compile(r".*\.(pth?(\.tar)?|bin|ckpt|th|pkl)", re.I | re.S)


@dataclass(frozen=True)
class Destination:
    path: Path
    kind: Kind

    @staticmethod
    def parse(text: str) -> "Destination":
        if is_url(text):
            raise UsageError("-o must be a local path; only inputs can be URLs")
        path = Path(os.path.expanduser(text))
        if not text or "\0" in text:
            raise UsageError("-o needs a path")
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
            f"-o {text}: emacli does not write {path.suffix}. Use .safetensors, .pt, .pth, .bin or .ckpt, "
            "or end the path with / for a model folder"
        )

    def check(self, force: bool, inputs: Iterable[Source] = ()) -> None:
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
            raise EmacliError(f"{path}: a folder that emacli did not write, so even --force will not replace it")
        if not force:
            raise EmacliError(f"{path}: it already exists. Add --force to replace it")
        Marker(path)  # a damaged one must not come to light only after the work


def refuse_input(path: Path, inputs: Iterable[Source]) -> None:
    """An input is never replaced, under any name or link."""
    status, inside = path.stat(), os.path.realpath(path) + os.sep
    for source in inputs:
        if not source.remote and os.path.exists(source.name):
            holds = any(where(source.name).startswith(inside) for where in (os.path.realpath, os.path.abspath))
            if holds or os.path.samestat(status, os.stat(source.name)):
                verb = "holds" if holds else "is"
                raise EmacliError(f"{path}: it {verb} the input {source.name}, which is never replaced. Choose another")


def expand(template: str, labels: list[str], what: str) -> list[Destination]:
    """One destination per label, which takes the place of `{}`."""
    if len(labels) > 1 and "{}" not in template:
        raise UsageError(f"{what} makes {len(labels)} outputs, so -o needs {{}} to stand for each, as in ema-{{}}.pt")
    destinations = [Destination.parse(template.replace("{}", label)) for label in labels]
    if len({destination.path for destination in destinations}) < len(labels):
        raise UsageError(f"{what} gives two outputs the same name")
    return destinations
