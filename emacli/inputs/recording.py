"""A recorder's folder as a series. Its files state everything, so nothing is guessed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from emacli.base.answers import Change
from emacli.base.errors import DamagedError, EmacliError, NoCheckpointsError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.formats.containers import interpreting
from emacli.formats.recorded_run import RecordedRun, Save
from emacli.formats.recording import WEIGHTS, label_of
from emacli.inputs.reader import Reader
from emacli.inputs.select import select
from emacli.inputs.series import Series, check_exclusions
from emacli.manifest import Clock, Manifest, Model, Recorded, Snapshot, WeightSet
from emacli.profiles.samples import Samples
from emacli.recognise.counters import Stamp
from emacli.recognise.description import submodule, without
from emacli.recognise.discover import Found
from emacli.recognise.explanation import STATED, Exclusion, Explanation
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member, Purpose, Term
from emacli.settings.options import STORED_OPTIONS
from emacli.settings.parse import Settings
from emacli.settings.records import Selection
from emacli.tensors.records import Checkpoint, Weight
from emacli.tensors.table import Table
from emacli.tensors.views import zeros

FORMAT, CLOCK = "recording", Clock("recorded", "steps")
CONFIGS = ("config.json", "generation_config.json")


@dataclass(eq=False, kw_only=True)
class Recording(Series):
    """Each member is an interval."""

    run: RecordedRun
    saves: dict[Member, Save]

    def select(self, selection: Selection, hints: Notes | None = None) -> list[Member]:
        if selection.every or selection.best:
            name = "every" if selection.every else "best"
            raise UsageError(
                f"{option(name)} would leave holes in a recording. Drop it",
                Change("with every interval", dict.fromkeys(("every", "best", "metric"))),
            )
        begin = max(selection.start_step or 0, selection.from_step or 0)
        later = replace(selection, from_step=begin + 1)  # the interval that ends there lies before it
        return select(self.members, self.clock, later, self.reader, self.explanation.notes)

    def manifest(self, members: list[Member]) -> Manifest:
        saves, base = [self.saves[member] for member in members], self.run.base
        tail = self._tail(saves[-1].step)
        newest = self._newest(saves[-1], tail)
        model = self._model(newest, tail or saves[-1])
        table = Table(model.weights.tensors, self.run.layouts)

        def snapshot(save: Save, name: str, step: int, table: Table, recorded: Recorded) -> Snapshot:
            files = tuple(save.files)
            return Snapshot(save.place.path, FORMAT, name, ".", table, step, step, model, files, recorded=recorded)

        # After a cut, the base is too old to stand in for what went before.
        is_whole = members[0] is self.members[0]
        origin = snapshot(base, "base", base.step, self._chosen(base.tables[WEIGHTS]), Recorded(has_weight=is_whole))
        snapshots = [origin]
        with interpreting(self.run.folder):
            terms = [(own, term) for save in saves for own in (save, tail) if own for term in _terms(own, save.step)]
            intervals = {save.step: save.record for save in saves}
            tables = self._alike([own.tables.get(term) for own, term in terms], table)
            for (own, term), differences in zip(terms, tables, strict=False):
                curve, name = own.record["terms"][term], term.partition("-")[0]
                interval = intervals[curve["interval"]]
                if name == "mean":
                    mean = len(snapshots)
                if "completes" in curve:
                    recorded = Recorded(has_weight=False, completes=mean)
                else:
                    less = {"base": 0, "mean": mean}[curve["less"]]
                    recorded = Recorded(_samples(own, interval, curve), less, float(curve["scale"]), interval["first"])
                snapshots.append(snapshot(own, name, curve["interval"], differences, recorded))
        last = snapshot(tail or saves[-1], "newest", saves[-1].step, table, Recorded(has_weight=tail is not None))
        if len(snapshots) == 1:  # nothing that can be averaged has moved
            snapshots, last = [], replace(last, recorded=None)
        explanation = self.explanation
        return Manifest(
            (*snapshots, last), CLOCK, self.protected, None, tuple(explanation.decisions), tuple(explanation.left_out)
        )

    def _tail(self, step: int) -> Save | None:
        tails = self.run.read([label for label in self.run.labels("tail") if label.step == step])
        return next((tail for tail in tails if not tail.problem), None)

    def _newest(self, interval: Save, tail: Save | None) -> dict[str, Weight]:
        """Without a tail, the trained weights among these are the base's."""
        tensors: dict[str, Weight] = {}
        for save in (self.run.base, interval, tail):
            tensors |= save.tables[WEIGHTS].tensors() if save and WEIGHTS in save.tables else {}
        return tensors

    def _weights(self, tensors: dict[str, Weight]) -> WeightSet:
        reading, run = self.reader.settings.reading, self.run
        weights = WeightSet("raw", ".", tensors, extras=dict.fromkeys(run.extras, NotImplemented), buffers=run.buffers)
        weights = submodule(run.folder, weights, reading.module) if reading.module else weights
        check_exclusions(reading.exclude, list(weights.tensors))
        return without(weights, reading.exclude)

    def _chosen(self, table: Table) -> Table:
        reading = self.reader.settings.reading
        is_cut = reading.module or reading.exclude
        return Table(self._weights(table.tensors()).tensors, self.run.layouts) if is_cut else table

    def _model(self, tensors: dict[str, Weight], save: Save) -> Model:
        weights, folder = self._weights(tensors), self.run.folder
        if not weights.tensors:
            raise EmacliError(f"{folder}: {option('exclude')} leaves none of its tensors: {listing(tensors, 3)}")
        is_whole = not self.reader.settings.reading.module
        configs = {name: folder.children[name] for name in CONFIGS if name in folder.children and is_whole}
        checkpoint = Checkpoint(folder, FORMAT, tensors, save.files)
        return Model(checkpoint, weights, (weights,), weights, "emacli.Recorder", side_files=configs)

    def _alike(self, tables: list[Table | None], newest: Table) -> list[Table]:
        """Each with every tensor that moved in any of them. None at all if no tensor did."""
        reading = self.reader.settings.reading
        prefix = f"{reading.module.rstrip('.')}." if reading.module else ""
        layouts = dict.fromkeys(table.layout for table in tables if table)
        kinds = {name: kind for own in layouts for name, *kind in zip(own.names, own.dtypes, own.shapes, strict=True)}
        wanted = [name for name in newest.layout.names if prefix + name in kinds]

        def filled(table: Table | None) -> Table:
            if table and not prefix and len(table.layout.names) == len(kinds) == len(wanted):
                return table
            own = table.tensors() if table else {}
            tensors = {name: own.get(prefix + name) or zeros(*kinds[prefix + name]) for name in wanted}  # type: ignore[arg-type]
            return Table(tensors, self.run.layouts)

        return list(map(filled, tables)) if wanted else []


def _terms(save: Save, step: int) -> list[str]:
    return [term for term, curve in save.record["terms"].items() if curve["interval"] == step]


def _samples(save: Save, interval: dict[str, Any], curve: dict[str, Any]) -> Samples:
    steps, weights = np.array(interval["steps"], np.float64), np.array(curve["weights"], np.float64)
    is_inside = len(steps) and interval["first"] <= steps[0] and steps[-1] <= curve["interval"]
    if not (
        is_inside and steps.shape == weights.shape and (np.diff(steps) > 0).all() and abs(weights.sum() - 1) < 1e-9
    ):
        raise DamagedError(f"{save.place}: its record of steps and weights does not describe a mean")
    return Samples(steps, weights)


def _check_options(settings: Settings) -> None:
    reading, method = settings.reading, settings.method
    meaningless = {
        "source": reading.source not in (None, "raw"),
        "steps": reading.steps,
        "steps_per_epoch": reading.steps_per_epoch,
        "step_from": reading.step_from,
        "config_from": reading.config_from,
        "per": method.per == "checkpoint",
        "solver": method.paper,
        "bundle": settings.writing.bundle,
        "lora": settings.tensors.lora == "product",
        "lora_rank": settings.tensors.lora_rank,
        **{name: method.stored_name == name for name in STORED_OPTIONS},
    }
    if given := [name for name, is_given in meaningless.items() if is_given]:
        values = {"per": "checkpoint", "solver": "paper", "lora": "product", "bundle": True}
        shown = listing(option(name, values.get(name, ...)) for name in given)
        raise UsageError(
            f"{shown}: not for a recording, which holds means of the raw weights at known steps",
            Change(f"without {shown}", dict.fromkeys(given)),
        )


def recorded_series(run: RecordedRun, settings: Settings, purpose: Purpose, notes: Notes) -> Recording:
    _check_options(settings)
    explanation, last = Explanation(notes), settings.selection.to_step
    labels = run.labels("interval")
    if labels and last is not None and last < labels[0].step:
        raise EmacliError(
            f"{option('to_step', last)}: the first interval of {run.folder} ends at step {labels[0].step:,}"
        )
    saves = run.read([label for label in labels if last is None or label.step <= last])
    for save in (save for save in saves if save.problem):
        explanation.leave_out([save.place], Exclusion(save.problem or "", STATED, tell="warning"))
    saves = [save for save in saves if not save.problem]
    if not saves:
        raise NoCheckpointsError(f"{run.folder}: no interval has been saved yet. The recorder's save() ends one early")
    with interpreting(run.folder):
        _check_apart(saves)
    if last is None and (tails := [own.step for own in run.labels("tail") if own.step > labels[-1].step]):
        notes.warn(f"the interval that ends at step {tails[-1]:,} is missing, or still being written")
    others = [place for name, place in run.folder.children.items() if not label_of(name) and is_numbered(place)]
    explanation.leave_out(others, Exclusion("not part of the recording in this folder", STATED))
    explanation.decided(run.folder, "clock", CLOCK, STATED, "the recorder's own record", "nothing")
    members = {_member(save, position): save for position, save in enumerate(saves)}
    protected = tuple(file for save in (run.base, *saves) for file in save.files)
    protected += tuple(place.open() for label in labels if label.step > saves[-1].step for place in run.files[label])
    return Recording(list(members), CLOCK, Reader(settings, purpose), explanation, protected, run=run, saves=members)


def _check_apart(saves: Sequence[Save]) -> None:
    for earlier, later in pairwise(saves):
        if later.record["first"] <= earlier.step:
            raise EmacliError(
                f"{earlier.place} and {later.place} cover the same steps, so they are from two attempts at them. "
                "Move one attempt's snapshots out of the folder"
            )


def _member(save: Save, position: int) -> Member:
    terms = [Term(WeightSet(name, ".", {}), table) for name, table in save.tables.items() if name != WEIGHTS]
    return Member(Found(save.place), (position,), Stamp(save.place), FORMAT, save.files, terms=terms, step=save.step)
