"""One output of a watch: folds what is new into its state, and publishes the result."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from emacli.base.errors import BadValuesError, ChangedError, DamagedError, EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import flag, option
from emacli.engine.sinks.publish import publish
from emacli.formats.containers import read_container
from emacli.formats.marker import MARKER
from emacli.formats.sidecars import read_mapping
from emacli.inputs.series import Series
from emacli.manifest import Manifest, Model, Snapshot, WeightSet
from emacli.pipeline.run import Run, make_report
from emacli.plan.coefficients import Weighing, weigh
from emacli.plan.destinations import Destination
from emacli.plan.plan import make_plan
from emacli.plan.recipe import recipes
from emacli.plan.tensors import plan_entries
from emacli.recognise.families import candidates, overlap, which_family
from emacli.recognise.members import Member
from emacli.recognise.repeats import fingerprint
from emacli.report.contents import Contents
from emacli.report.schema import Report
from emacli.settings.parse import Settings
from emacli.storage.urls import is_url
from emacli.watching.history import News, compare, on_its_clock
from emacli.watching.state import Folded, State, fold, read_state, state_path

# Options that may change between looks: those of the output alone, and those that may only be added to.
FREE = (
    *("--dtype", "--keys", "--ema-suffix", "--ema-module", "--keep-prefix", "--bundle", "--format"),
    *("--missing", "--frozen"),
)
GROWING = ("--copy", "--exclude")


class Output:
    def __init__(self, folder: str, destination: Destination, settings: Settings) -> None:
        """`settings` has this output's one value of the method."""
        self._folder, self.destination, self._path = folder, destination, state_path(destination)
        # A gap that is long for the decay is no reason to stop a watch, so --per step is always implied.
        self.settings = replace(settings, method=replace(settings.method, per=settings.method.per or "step"))
        self._recorded = {
            "run": _run_name(folder, destination),
            "method": settings.method.describe(settings.method.settings[0]),
            **{flag(name): value for name, value in settings.recorded.items()},
        }

    def catch_up(self, run: Run, series: Series, digest_of: Callable[[Member], int]) -> Report | None:
        state, published, reading = self._read_state(), self._published(), self.settings.reading
        if published is None or state is None:
            self.destination.check(self.settings.writing.force)
        if not series.members and not state:
            return None
        if flat := next((member for member in series.members if member.buckets), None):
            raise EmacliError(
                f"{flat}: its master weights at {min(flat.buckets)} have no names, and watch cannot compare their "
                f"layout with that of saves that are gone. Use average {option('bundle', True)}, or "
                f"{option('format', 'dcp')} for the weights alone"
            )
        if not state and overlap(rivals := candidates(series.members)):  # later on, the state tells the runs apart
            raise which_family(rivals, self.settings)
        saves, clock = on_its_clock(self._folder, series.members, state.folded if state else [], reading)
        stepped = [member for member in saves if member.step is not None]
        for member in saves:
            if member.step is None and digest_of(member) not in map(digest_of, stepped):
                run.notes.warn(f"left out {member}: it has no step")
        members = [member for member in stepped if (member.step or 0) >= (self.settings.selection.start_step or 0)]
        series = replace(series, members=members, clock=clock)
        news = compare(members, state, digest_of, reading.check, run.notes)
        folding = _Folding(self, run, series, news, digest_of)
        state, changed = folding.fold_all(state)
        if state is None:
            return None
        manifest = folding.whole(state.folded, state)
        weighing = weigh(manifest, self.settings, run.notes)
        recipe = next(recipes(self.settings, weighing, manifest.clock)) | {
            "watch": True,
            "newest": state.folded[-1].digest,
        }
        if not changed and published and _steps_and_options(published) == _steps_and_options(recipe):
            return None
        if state.folded[-1].step not in news.matches and series.reader.purpose != "file":
            run.notes.warn(f"{self.destination} is written at the next save, as the newest that was folded is gone")
            return None
        return self._publish(run, manifest, weighing, state, recipe)

    def fold(
        self, run: Run, state: State | None, new: list[Snapshot], folded: list[Folded], passed: list[int]
    ) -> State:
        fold(self._path, state, new, folded, self._recorded, passed, self.settings.tensors, run.engine)
        updated = self._read_state()
        assert updated
        return updated

    def relative(self, path: str) -> str:
        return os.path.relpath(path, self._folder)

    def path_of(self, folded: Folded) -> str:
        if is_url(self._folder):
            return f"{self._folder}/{folded.name}".removesuffix("/.")
        return os.path.normpath(os.path.join(self._folder, folded.name))

    def _read_state(self) -> State | None:
        again = "delete this state file to start again from the checkpoints that remain"
        try:
            state = read_state(self._path)
        except DamagedError as error:
            raise EmacliError(f"{error}. Restore it, or {again}") from None
        before = state.settings if state else self._recorded
        for name in sorted(before.keys() | self._recorded.keys()):
            was, now = before.get(name, "not set"), self._recorded.get(name, "not set")
            is_grown = name in GROWING and (name not in before or set(was.split(",")) <= set(now.split(",")))
            if was != now and name not in FREE and not is_grown and {was, now} != {"not set", "step"}:
                # The state file keeps each option under its flag.
                shown = option(name[2:].replace("-", "_")) if name.startswith("--") else name
                raise EmacliError(
                    f"{self._path}: the settings changed: {shown} was {was}, and is now {now}. Use the earlier "
                    f"settings or another {option('output')}, or {again}"
                )
        return state

    def _published(self) -> dict[str, Any] | None:
        """The output's recipe, if it is a watch's."""
        place = self.destination.look()
        try:
            recipe = (
                read_mapping(place.child(MARKER)).get("recipe") if place.is_folder else read_container(place).recipe
            )
        except (EmacliError, OSError):
            return None
        return recipe if isinstance(recipe, dict) and recipe.get("watch") else None

    def _publish(
        self, run: Run, manifest: Manifest, weighing: Weighing, state: State, recipe: dict[str, Any]
    ) -> Report:
        """Round the state into the output. Names, ties and side files come from the newest save."""
        newest, result, averaged = weighing.inputs[-1], state.result, state.tensors("average")
        model = newest.model
        entries = plan_entries([newest], model.buffers, self.settings.tensors, run.notes)
        for entry in entries:
            name = entry.source_name
            is_averaged = name in averaged and entry.action != "copy"
            entry.table = result if is_averaged else state.newest
            entry.row, entry.order = entry.table.layout.rows[name], None
            entry.action = "average" if is_averaged else "copy"
        source = Weighing.alone(replace(newest, table=result, files=tuple(state.checkpoint.files)))
        plan = make_plan(entries, source, model, [self.destination], [recipe], self.settings, run.notes)
        _, device = publish(plan, manifest.protected, True, run.engine)
        return make_report(
            run, manifest, weighing, Contents(plan.entries, model), plan, plan.paths_and_sizes, None, device
        )


def _run_name(folder: str, destination: Destination) -> str:
    """Relative if both are local, so that they can be moved together."""
    if is_url(folder):
        return folder
    if destination.bucket:
        return os.path.realpath(folder)
    return os.path.relpath(os.path.realpath(folder), os.path.realpath(destination.path.parent))


def _steps_and_options(recipe: dict[str, Any]) -> object:
    return [own.get("step") for own in recipe["inputs"]], recipe.get("options"), recipe.get("newest") or 0


class _Folding:
    """One look's work on one state."""

    def __init__(
        self, output: Output, run: Run, series: Series, news: News, digest_of: Callable[[Member], int]
    ) -> None:
        self._output, self._run, self._series, self._news, self._digest_of = output, run, series, news, digest_of

    def fold_all(self, state: State | None) -> tuple[State | None, bool]:
        """In one pass if possible. Otherwise one by one, so that a bad save holds up none of the others."""
        batches, changed = [self._news.new] if self._news.new else [], False
        while batches:
            batch = batches.pop(0)
            try:
                state, changed = self._fold(state, batch), True
            except (BadValuesError, ChangedError, DamagedError) as problem:
                if len(batch) > 1:
                    batches = [[member] for member in batch]
                else:
                    self._run.notes.warn(f"left out {batch[0]}: {problem}")
        return state, changed

    def _fold(self, state: State | None, members: list[Member]) -> State:
        known = list(state.folded) if state else []
        is_redone = bool(known) and known[-1].step == members[0].step
        new = list(self._series.manifest(members).snapshots)
        folded = known[: -1 if is_redone else None] + list(map(self._record, members, new))
        folded = [replace(save, counts_updates=not known or known[0].counts_updates) for save in folded]
        weighing = weigh(self.whole(folded, state, new), self._output.settings, Notes())
        if any(weighing.stored or ()) or len(new) > len(members):
            raise EmacliError(f"{members[0]}: watch folds raw weights, and these are stored averages. Use average")
        folded = [replace(own, coefficient=c) for own, c in zip(folded, weighing.coefficients[0].tolist(), strict=True)]
        passed = [*(state.passed if state else ()), *map(self._digest_of, self._news.passed)]
        updated = self._output.fold(self._run, state, new, folded, list(dict.fromkeys(passed)))
        self._news.matches |= {member.step or 0: member for member in members}
        if is_redone:
            self._run.notes.warn(
                f"{members[0]} was saved again, and takes the place of the earlier save at step {members[0].step:,}"
            )
        return updated

    def _record(self, member: Member, snapshot: Snapshot) -> Folded:
        recorded = next(map(int, member.stamp.steps.values()), None)
        own_step = snapshot.step if snapshot.step != member.step else None
        name, mark = self._output.relative(member.place.path), fingerprint(member.terms[-1].table)
        return Folded(name, member.step or 0, recorded, member.stamp.epoch, mark, 0, own_step, self._digest_of(member))

    def whole(self, folded: list[Folded], state: State | None, new: list[Snapshot] | None = None) -> Manifest:
        """Every save so far. Of those that are only in the state, weighing needs nothing but the steps."""
        series, newest = self._series, self._news.matches.get(folded[-1].step)
        manifest = (
            series.manifest([newest])
            if newest and not new
            else Manifest(tuple(new or ()), series.clock, series.protected)
        )
        present = manifest.snapshots
        like = present[-1] if present else _from_state(state)
        earlier = [
            replace(like, path=self._output.path_of(own), step=own.own_step or own.step, saved_at=own.step, files=())
            for own in folded[: len(folded) - len(present)]
        ]
        return replace(
            manifest, snapshots=(*earlier, *present), clock=replace(series.clock, shift=int(folded[0].step == 0))
        )


def _from_state(state: State | None) -> Snapshot:
    """For when the newest save was deleted between folding and publishing."""
    assert state
    weights = WeightSet("raw", ".", state.tensors("newest"))
    model = Model(replace(state.checkpoint, metadata={}), weights, (weights,))
    return Snapshot("", "deleted", "raw", ".", state.newest, None, None, model, adapter=state.adapter)
