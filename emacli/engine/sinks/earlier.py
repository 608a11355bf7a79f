"""Decides which files of an earlier output folder go, which stay, and which must step aside."""

import filecmp
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from emacli.base.notes import Notes
from emacli.base.threads import map_ahead
from emacli.formats.files import WEIGHT_SUFFIX
from emacli.formats.marker import MARKER, Listed, Marker
from emacli.formats.sidecars import read_mapping
from emacli.storage.replacing import Handover, free_name, is_folder, kept_names

if TYPE_CHECKING:
    from emacli.storage.remote import RemotePlace

INDEX = ".index.json"


def hand_over(folder: Path, staged: Path, notes: Notes) -> Handover:
    """Also takes out of `staged` the files whose edited version stays."""
    if not folder.is_dir():
        return Handover()
    old, new = Marker(folder), Marker(staged)
    discard = {name for name in old.unchanged() if (folder / name).exists()}
    blocking = {parent.as_posix() for name in new.names for parent in Path(name).parents[:-1]}
    blocking = {name for name in blocking if os.path.lexists(folder / name) and not is_folder(folder / name)}
    aside = sorted(blocking - discard)
    for name in sorted(_contested(old, new) - discard - blocking):
        path, is_written = folder / name, name in new.names
        if not old.is_inside(name) or not os.path.lexists(path):
            continue
        fate = _fate(name, old, new, path.is_file())
        if is_written and path.is_file() and not path.is_symlink() and filecmp.cmp(path, staged / name, shallow=False):
            discard.add(name)
        elif fate == "aside":
            aside.append(name)
        elif fate == "wins":
            (staged / name).unlink()
            _tell_that_it_stays(path, notes)
    moves = {name: free_name(folder / name).relative_to(folder).as_posix() for name in aside}
    for name, new_name in moves.items():
        _tell_of_a_move(folder / name, folder / new_name, notes)
    return Handover(sorted(discard), moves)


def hand_over_objects(
    folder: "RemotePlace", new: Listed, unfinished: list[str], notes: Notes
) -> tuple[Handover, list[str]]:
    """The same in a bucket, and the files whose edited version stays. A killed run left the `unfinished` ones."""
    files = folder.files()
    old = Listed(read_mapping(files[MARKER]) if MARKER in files else {})
    written = files[MARKER].open().written_ns if MARKER in files else 0

    def is_ours(name: str) -> bool:
        file = files[name].open()
        if name == MARKER or (name in unfinished and not old.names):
            return True
        if name in old.names and old.vouches_for(name, file, file.written_ns <= written):
            return True
        return name in new.checks and new.vouches_for(name, file, False)

    names = sorted((_contested(old, new) | {MARKER, *unfinished}) & files.keys())
    discard = [name for name, ours in zip(names, map_ahead(is_ours, names, 16), strict=True) if ours]
    moves, spared = {}, []
    for name in sorted(set(names) - set(discard)):
        fate = _fate(name, old, new, True)
        if fate == "aside":
            moves[name] = next(kept for kept in kept_names(name) if kept not in files)
            _tell_of_a_move(files[name], folder.child(moves[name]), notes)
        elif fate == "wins":
            spared.append(name)
            _tell_that_it_stays(files[name], notes)
    return Handover(discard, moves), spared


def _contested(old: Listed, new: Listed) -> set[str]:
    # A loader that finds both one file and an index of shards takes either.
    rivals = {name.removesuffix(INDEX) if name.endswith(INDEX) else name + INDEX for name in new.names}
    return old.names | new.names | rivals


def _fate(name: str, old: Listed, new: Listed, is_file: bool) -> Literal["aside", "wins", "untouched"]:
    """Of the user's own version of a contested file."""
    if WEIGHT_SUFFIX.search(name) or name.endswith((INDEX, ".distcp", ".metadata")):
        return "aside"
    if name not in new.names:
        return "untouched"
    is_current = name.lower().endswith(".md") or old.checks.get(name) == new.checks.get(name)
    return "wins" if is_current and is_file else "aside"


def _tell_that_it_stays(file: object, notes: Notes) -> None:
    notes.note(f"{file} is your own version, and stays")


def _tell_of_a_move(file: object, kept: object, notes: Notes) -> None:
    notes.warn(f"{file} is your own version, and was in the way. It is now {kept}")
