"""Leaves out what a folder or a shell's `*` brought in by accident."""

import os

from emacli.conventions.filenames import ALIAS, run_name
from emacli.errors import NoCheckpointsError
from emacli.notes import Notes
from emacli.options import AverageOptions, has_stored_profile
from emacli.records import lookup
from emacli.series.saves import Library, Save
from emacli.text import listing, natural_key


def without_bystanders(saves: list[Save], library: Library, options: AverageOptions, notes: Notes) -> list[Save]:
    def drop(reason: str, unwanted: list[Save]) -> list[Save]:
        if unwanted:
            notes.note(f"left out {reason}: {listing(unwanted)}")
        return [save for save in saves if save not in unwanted] if unwanted else saves

    by_hand = "coefficients" in options or "steps" in options
    originals = [save for save in saves if save.recipe is None]
    results = [
        s for s in saves if s.recipe is not None and not (by_hand and s.found.named) and _is_result(s, originals)
    ]
    replaceable = {file for save in results for file in save.files}
    library.files = [file for file in library.files if file not in replaceable]
    saves = drop("earlier emacli outputs", results)
    if not saves:
        raise NoCheckpointsError(
            "there are no checkpoints here, only earlier emacli outputs. Name them to average them"
        )
    sides = [save for save in saves if save.side_file]
    if sides and not by_hand and not has_stored_profile(options):
        if options.get("source") == "ema":
            saves = drop("files whose EMA lies beside them", [s for s in saves if not s.side_file and s.found.run])
        elif raw := [save for save in saves if not save.side_file and not save.inputs[-1].is_average]:
            folders = set(map(_folder, raw))
            saves = drop("EMA side files", [save for save in sides if _folder(save) in folders])
    # The Trainer writes its state last.
    if finished := [natural_key(save.place.name) for save in saves if save.has_trainer_state]:
        folders_only = [
            s for s in saves if not s.found.named and s.place.name.startswith("checkpoint-") and s.place.is_folder
        ]
        newest = max(finished)
        saves = drop(
            "checkpoints that are still being written", [s for s in folders_only if natural_key(s.place.name) > newest]
        )
    return saves


def _folder(save: Save) -> str:
    return os.path.dirname(os.path.abspath(save.place.path))


def _is_result(save: Save, originals: list[Save]) -> bool:
    """Whether an emacli output is an earlier result, and not an input in its own right."""
    inputs = lookup(save.recipe, "inputs")
    names = {str(lookup(input, "name")).rpartition("/")[2] for input in inputs} if type(inputs) is list else set()
    if not save.found.named:
        # A folder of extractions or conversions is a series.
        return bool(originals) or len(names) != 1 or bool(lookup(save.recipe, "watch"))
    # The shell's `*` cannot be told from typing, except by what the result was made of and where it lies.
    present = {other.place.name for other in originals if _folder(other) == _folder(save)}
    if len(names & present) >= min(2, len(names)) > 0:
        return True
    runs = {run_name(name) for name in names | present if not ALIAS.search(name)}
    return len(names) > 1 and len(present) > 1 and len(runs) == 1
