"""The files of a `Recorder`. docs/recording.md describes the format."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import Any, Literal, NamedTuple

from emacli.base.errors import DamagedError, EmacliError
from emacli.formats.pieces import join
from emacli.formats.safetensors import RECORD_KEY, read_safetensors
from emacli.storage.places import Place
from emacli.storage.sources import HeldFile, Source
from emacli.tensors.records import Tensor, Weight

FORMAT = 1
WEIGHTS = "weights"  # the term that holds values as they are; the others hold differences
SET_ASIDE = "set-aside"  # the subfolder for snapshots of steps that were trained again
MOST_HELD = 64  # open files
_NAME = re.compile(r"step-(\d+)\.(base|interval|tail)(?:\.(\d+)-of-(\d+))?\.safetensors")

Kind = Literal["base", "interval", "tail"]
Terms = dict[str, dict[str, Weight]]


class Label(NamedTuple):
    """What the names of a snapshot's files say. Each rank writes one of them."""

    step: int
    kind: Kind
    ranks: int

    def file_name(self, rank: int) -> str:
        part = f".{rank + 1}-of-{self.ranks}" if self.ranks > 1 else ""
        return f"step-{self.step:09d}.{self.kind}{part}.safetensors"


@dataclass(frozen=True, eq=False)
class Part:
    """One rank's file."""

    source: Source
    record: dict[str, Any]
    terms: dict[str, dict[str, Tensor]]


def label_of(name: str) -> Label | None:
    found = _NAME.fullmatch(name)
    return Label(int(found[1]), found[2], int(found[4] or 1)) if found else None  # type: ignore[arg-type]


def snapshot_files(folder: Place) -> dict[Label, list[Place]]:
    """Oldest first. Empty for a folder that is no recording."""
    files: dict[Label, list[Place]] = {}
    for name, place in folder.children.items() if folder.is_folder else ():
        if label := label_of(name):
            files.setdefault(label, []).append(place)
    return dict(sorted(files.items()))


def metadata_of(label: Label, rank: int, record: dict[str, Any]) -> dict[str, str]:
    whole = {"format": FORMAT, **label._asdict(), "rank": rank, **record}
    return {"format": "pt", RECORD_KEY: json.dumps(whole, separators=(",", ":"))}


def read_part(place: Place) -> Part:
    """A tail is held open, since the training deletes it at its next save."""
    label = label_of(place.name)
    can_hold = not place.remote and hasattr(os, "preadv") and label and label.ranks <= MOST_HELD
    source = HeldFile(place.path) if can_hold and label and label.kind == "tail" else place.open()
    tensors, metadata = read_safetensors(source)
    if RECORD_KEY not in metadata:
        raise DamagedError(f"{place}: named as a recorder's snapshot, but it has no record of being one")
    record = json.loads(metadata[RECORD_KEY])
    if record["format"] != FORMAT:
        raise EmacliError(f"{place}: recorded in format {record['format']}, so it needs a newer emacli")
    name = Label(record["step"], record["kind"], record["ranks"]).file_name(record["rank"])
    if name != place.name:
        raise DamagedError(f"{place}: it was recorded as {name}. Give it that name again")
    terms: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        term, _, name = key.partition("/")
        terms.setdefault(term, {})[name] = tensor
    return Part(source, record, terms)


def joined_base(parts: Sequence[Part]) -> dict[str, Weight]:
    """Every tensor of the model, in its own order."""
    where, tensors = parts[0].source.name, dict[str, Weight]()
    for name, shape in {name: shape for part in parts for name, shape in part.record["shapes"].items()}.items():
        owners = [part for part in parts if name in part.terms.get(WEIGHTS, ())]
        if owners and name in owners[0].record["boxes"]:
            pieces = [(tuple(part.record["boxes"][name][0]), part.terms[WEIGHTS][name]) for part in owners]
            tensors[name] = join(where, name, pieces, tuple(shape))
        elif owners:
            tensors[name] = owners[0].terms[WEIGHTS][name]
        else:
            tensors[name] = tensors[ties_of(parts)[name]]
    return tensors


def joined_terms(parts: Sequence[Part], base: dict[str, Weight]) -> Terms:
    """Ranks leave out what has not changed. Where only some did, the base or zeros stand in for their pieces."""
    terms: Terms = {}
    for part in parts:
        for term, tensors in part.terms.items():
            whole = terms.setdefault(term, {})
            for name in (name for name in tensors if name not in whole):
                whole[name] = _joined(parts, term, name, base[name]) if name in part.record["boxes"] else tensors[name]
                if whole[name].shape != base[name].shape:
                    raise DamagedError(f"{part.source.name}: '{name}' does not have the shape that the base gives it")
    ties = ties_of(parts)
    for whole in terms.values():
        whole |= {name: whole[twin] for name, twin in ties.items() if twin in whole}
    return terms


def ties_of(parts: Sequence[Part]) -> dict[str, str]:
    return {name: twin for part in parts for name, twin in part.record["ties"].items()}


def _joined(parts: Sequence[Part], term: str, name: str, base: Weight) -> Weight:
    from emacli.tensors.views import converted, zeros
    from emacli.tensors.windows import pieces_of, windows

    owners = [
        (part.record["boxes"][name], part.terms.get(term, {}).get(name))
        for part in parts
        if name in part.record["boxes"]
    ]
    dtype = max((tensor.dtype for _, tensor in owners if tensor), key=lambda own: own.size)
    pieces = []
    for (corner, sizes), tensor in owners:
        own = tensor or (windows(base, [(tuple(corner), tuple(sizes))])[0] if term == WEIGHTS else zeros(dtype, sizes))
        pieces += [(tuple(map(add, corner, within)), converted(piece, dtype)) for within, piece in pieces_of(own)]
    return join(parts[0].source.name, name, pieces, base.shape)
