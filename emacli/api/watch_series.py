"""Joins the checkpoints that a run holds now with those that `watch` has already folded in."""

import os
from dataclasses import replace

from emacli import limits
from emacli.api.watch_state import Folded, State
from emacli.conventions.filenames import ALIAS, run_name
from emacli.conventions.hints import Hints
from emacli.errors import ChangedError, EmacliError, NoCheckpointsError
from emacli.notes import Notes
from emacli.options import AverageOptions
from emacli.series.clock import Clock, set_steps
from emacli.series.discover import Found
from emacli.series.load import Series, load_series
from emacli.series.repeats import fingerprint
from emacli.series.saves import Input, Library, Save
from emacli.series.table import Table
from emacli.storage.places import Place

DELETED = "deleted"  # the format of a stand-in


def whole_run(folder: str, state: State | None, options: AverageOptions, notes: Notes) -> Series:
    """The folded checkpoints, with stand-ins for the deleted ones, and then the new ones. May be empty."""
    present = _present(folder, options, notes)
    live, known = present.saves, state.folded if state else []
    table = state.result if state else None
    saves = [_stand_in(folder, item, table, live) for item in known if table]
    if not saves and not live:
        return present

    # The clock sees every name so far, since one name alone may not show which of its numbers counts.
    marks = {_mark(save): save for save in live}
    together = [marks.get(_mark(save), save) for save in saves]
    clock = set_steps(list(dict.fromkeys(together + live)), options.get("steps_per_epoch"))
    if len(known) == 1 and together[0].step is not None:
        known[0].step = together[0].step
    for save, item in zip(saves, known, strict=True):
        save.step = item.step

    start, positions = options.get("start_step") or 0, {item.step: index for index, item in enumerate(known)}
    runs = {run_name(os.path.basename(item.name)) for item in known if not ALIAS.search(item.name)}
    for save in live:
        if save.step is None or (runs and not ALIAS.search(save.place.name) and run_name(save.place.name) not in runs):
            raise _restarted(save, state, "is not named or counted like the checkpoints before it")
        if save.step in positions and known[positions[save.step]].fingerprint == fingerprint(save):
            saves[positions[save.step]] = save
        elif known and start <= save.step <= known[-1].step:
            raise _restarted(save, state, f"is new at step {save.step:,}, but the average reaches {known[-1].step:,}")
        elif save.step >= start:
            saves.append(save)
    return Series(saves, replace(clock, shift=int(bool(saves) and saves[0].step == 0)), present.library)


def _present(folder: str, options: AverageOptions, notes: Notes) -> Series:
    try:
        # With a last step given, a `final.pt` that has no step is left out.
        present = load_series([folder], {**options, "to_step": limits.STEP}, notes)
    except NoCheckpointsError:
        return Series([], Clock("recorded", "steps"), Library(options, notes))
    except FileNotFoundError as error:
        raise ChangedError(f"{error.filename}: deleted while it was being read") from None
    if present.clock.origin == "position":
        raise EmacliError(f"{folder}: watch needs a step or a whole epoch for each checkpoint, in it or in its name")
    return present


def _mark(save: Save) -> object:
    """Tells a file from a later one under the same name."""
    return os.path.normpath(str(save)), save.recorded_step, save.epoch


def _restarted(save: Save, state: State | None, reason: str) -> EmacliError:
    where = state.checkpoint.place if state else "the state file"
    return EmacliError(
        f"{save}: the run has restarted: this checkpoint {reason}. "
        f"Use another -o, or delete {where} to start again from the checkpoints that remain"
    )


def _stand_in(folder: str, item: Folded, table: Table, live: list[Save]) -> Save:
    found = Found(Place(os.path.join(folder, item.name)), named=False)
    hints = live[-1].hints if live else Hints()
    save = Save(found, DELETED, [], hints, item.recorded_step, item.epoch, None, None, {}, False, [])
    like = live[-1].inputs[0] if live else Input(save, "raw", ".", table)
    save.inputs = [replace(like, save=save, own_step=item.own_step)]
    return save
