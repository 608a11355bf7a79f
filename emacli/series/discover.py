"""Finds the checkpoints that paths, patterns, URLs and run folders stand for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from emacli.conventions.filenames import ALIAS
from emacli.errors import EmacliError, NoCheckpointsError
from emacli.formats import huggingface
from emacli.formats.checkpoints import (
    MANIFEST,
    SAVE_FOLDER,
    TRAINING_STATE,
    has_number,
    is_checkpoint_folder,
    is_weight_file,
    subfolders,
)
from emacli.notes import Notes
from emacli.storage.locate import locate
from emacli.storage.places import Place
from emacli.text import listing, natural_key

DEPTH = 3  # lightning_logs/version_0/checkpoints
_TEMPORARY = re.compile(r"(tmp|temp|recovery)[-_].*|.*[-_.](tmp|temp|partial|incomplete)(\.\w+)?", re.I)


@dataclass(frozen=True)
class Found:
    place: Place
    run: Place | None = None  # the folder that it was discovered in
    named: bool = True  # typed as it is, or expanded by the shell


def discover(paths: Sequence[str | Place], notes: Notes) -> list[Found]:
    found: list[Found] = []
    for path in paths:
        place = locate(path)
        exists = place.exists()
        matches = [place] if exists else place.matches() if re.search(r"[*?\[]", place.path) else []
        if not matches:
            raise EmacliError(
                f"{place}: {'no file matches this pattern' if '*' in str(path) else 'no such file or folder'}"
            )
        for match in sorted(matches, key=lambda match: natural_key(match.path)):
            if match.is_folder and not is_checkpoint_folder(match):
                run, members = _run_members(match, notes, DEPTH)
                if not members:
                    raise NoCheckpointsError(f"{match}: no checkpoints in this folder")
                found += [Found(member, run, named=False) for member in members]
            elif exists or not TRAINING_STATE.fullmatch(match.name):
                found.append(Found(match, named=exists))
    if not found:
        raise EmacliError(f"{listing(paths)}: only optimizer and other training state matches")
    return found


def _run_members(folder: Place, notes: Notes, depth: int) -> tuple[Place, list[Place]]:
    """A run's checkpoints, which may lie in one subfolder of it."""
    files = [place for place in folder.children.values() if is_weight_file(place)]
    saves, others = [], []
    for sub in subfolders(folder):
        if is_checkpoint_folder(sub):
            saves.append(sub)
        elif SAVE_FOLDER.fullmatch(sub.name):
            notes.warn(f"left out {sub}: it holds no whole checkpoint yet")
        elif not TRAINING_STATE.fullmatch(sub.name + ".x"):
            others.append(sub)
    numbered = [sub for sub in saves if has_number(sub.name) and MANIFEST not in sub.children]
    if any(not has_number(sub.name) and ALIAS.search(sub.name) is None for sub in saves) and (numbered or files):
        notes.note(f"left out folders without a number: {listing(s for s in saves if not has_number(s.name))}")
        saves = [sub for sub in saves if has_number(sub.name) or ALIAS.search(sub.name)]
    if any(place.name.endswith(".safetensors") for place in files):
        saves = [sub for sub in saves if not sub.name.endswith("-state")]  # kohya's resume folders
    final = [
        p for p in files if huggingface.STANDARD_NAME.fullmatch(p.name) or huggingface.SHARD_NAME.fullmatch(p.name)
    ]
    if final and numbered:
        notes.note(f"left out the final model in {folder}: the run's numbered checkpoints are the series")
        files = [place for place in files if place not in final]
    members = sorted(files + saves, key=lambda place: natural_key(place.name))
    temporary = [place for place in members if _TEMPORARY.fullmatch(place.name)]
    if temporary and len(temporary) < len(members):
        notes.note(f"left out temporary saves: {listing(temporary)}")
        members = [place for place in members if place not in temporary]
    if any(has_number(place.name) for place in members) or not depth:
        return folder, members
    runs = [run for sub in others if (run := _run_members(sub, notes, depth - 1))[1]]
    if members:  # a final model or an earlier result beside `checkpoints/` is not the run
        runs = [run for run in runs if any(has_number(place.name) for place in run[1])]
    if len(runs) > 1:
        raise EmacliError(f"{folder}: it holds several runs: {listing(run for run, _ in runs)}. Name one of them")
    if runs and members:
        notes.note(f"left out {listing(members)}: the checkpoints in {runs[0][0]} are the series")
    return runs[0] if runs else (folder, members)
