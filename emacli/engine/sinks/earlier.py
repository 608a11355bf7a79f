"""Decides which files of an earlier output folder go, which stay, and which must step aside."""

import filecmp
import os
from pathlib import Path

from emacli.base.notes import Notes
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.formats.marker import Marker
from emacli.storage.replacing import Handover, free_name, is_folder

INDEX = ".index.json"


def hand_over(folder: Path, staged: Path, notes: Notes) -> Handover:
    """Also takes out of `staged` the files whose edited version stays."""
    if not folder.is_dir():
        return Handover()
    old, new = Marker(folder), Marker(staged)
    discard = {name for name in old.unchanged() if (folder / name).exists()}
    # A loader that finds both one file and an index of shards takes either.
    rivals = {name.removesuffix(INDEX) if name.endswith(INDEX) else name + INDEX for name in new.names}
    blocking = {parent.as_posix() for name in new.names for parent in Path(name).parents[:-1]}
    blocking = {name for name in blocking if os.path.lexists(folder / name) and not is_folder(folder / name)}
    aside = sorted(blocking - discard)
    for name in sorted((old.names | new.names | rivals) - discard - blocking):
        path, is_written = folder / name, name in new.names
        if not old.is_inside(name) or not os.path.lexists(path):
            continue
        is_weights = bool(WEIGHT_SUFFIX.search(name)) or name.endswith(INDEX)
        is_current = name.lower().endswith(".md") or old.checks.get(name) == new.checks.get(name)
        if is_written and path.is_file() and not path.is_symlink() and filecmp.cmp(path, staged / name, shallow=False):
            discard.add(name)
        elif is_weights or (is_written and not (is_current and path.is_file())):
            aside.append(name)
        elif is_written:
            (staged / name).unlink()
            notes.note(f"{path} is your own version, and stays")
    moves = {name: free_name(folder / name).relative_to(folder).as_posix() for name in aside}
    for name, new_name in moves.items():
        notes.warn(f"{folder / name} is your own version, and was in the way. It is now {folder / new_name}")
    return Handover(sorted(discard), moves)
