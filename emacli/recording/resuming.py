"""Decides what a folder's snapshots are to a run that starts, or starts again, at some step."""

import os
import uuid
from itertools import count
from pathlib import Path

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.containers import interpreting
from emacli.formats.recording import SET_ASIDE, joined_base, read_part, snapshot_files
from emacli.recording.share import Share
from emacli.storage.places import Place
from emacli.storage.sources import reading
from emacli.tensors.records import Weight
from emacli.tensors.windows import windows


def find_base(folder: Path, step: int, share: Share) -> tuple[str, dict[str, Weight]] | None:
    """The run that goes on at `step`, and this rank's share of its base."""
    place = Place(str(folder))
    bases = [
        files
        for label, files in snapshot_files(place).items()
        if label.kind == "base" and label.step < step and len(files) == label.ranks and step > 1
    ]
    if not bases:
        return None
    with reading(), interpreting(place):
        parts = list(map(read_part, bases[-1]))
        run, base = parts[0].record["run"], joined_base(parts)
    unlike = [name for name, shape in share.shapes.items() if name not in base or list(base[name].shape) != shape]
    unlike += [name for name in base if name not in share.shapes and not share.is_sharded]
    if unlike:
        raise EmacliError(
            f"{folder}: it holds a recording of another model: {listing(unlike, 3)} differ. Use a new folder"
        )
    shards = {name: windows(base[name], [box])[0] for name, box in share.boxes.items()}
    return run, {name: shards.get(name, base[name]) for name in share.keys}


def new_run() -> str:
    return uuid.uuid4().hex


def set_aside(folder: Path, from_step: int) -> tuple[int, Path] | None:
    """Move the snapshots of that step and later into a new subfolder. Returns their count, and that folder."""
    files = snapshot_files(Place(str(folder)))
    later = [place for label, places in files.items() if label.step >= from_step for place in places]
    if not later:
        return None
    target = next(path for number in count(1) if not (path := folder / SET_ASIDE / str(number)).exists())
    target.mkdir(parents=True)
    for place in reversed(later):  # if this is interrupted, what stays is still a run's beginning
        os.rename(place.path, target / place.name)
    return len(later), target
