import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Unpack

from emacli.api.calls import allocating, call
from emacli.api.pipeline import Run, check_usage, make_report
from emacli.api.watch_series import DELETED, whole_run
from emacli.api.watch_state import Folded, State, fold, read_state, state_path
from emacli.conventions.contents import Contents, describe
from emacli.conventions.groups import Group
from emacli.conventions.hints import Hints
from emacli.conventions.sets import WeightSet
from emacli.engine.sinks.publish import publish
from emacli.errors import ChangedError, DamagedError, EmacliError, UsageError
from emacli.options import AverageOptions, PathLike, Progress, WatchOptions, checked, flag
from emacli.outputs.destinations import Destination
from emacli.plan.coefficients import Weighing, weigh
from emacli.plan.method import Method, parse_method
from emacli.plan.plan import Model, make_plan
from emacli.plan.recipe import recipes, recorded_options
from emacli.plan.tensors import plan_entries
from emacli.report.schema import Report
from emacli.report.sets import command_line
from emacli.series.discover import DEPTH
from emacli.series.load import Series
from emacli.series.repeats import fingerprint
from emacli.series.saves import Input
from emacli.series.table import Table
from emacli.storage.locate import is_url
from emacli.storage.places import Place
from emacli.storage.sources import version
from emacli.storage.staging import Stage


def watch(
    run: PathLike,
    output: PathLike,
    *,
    once: bool = False,
    interval: float = 2.0,
    on_update: Callable[[Report], None] | None = None,
    on_problem: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
    **options: Unpack[WatchOptions],
) -> Report | None:
    """Follow a run folder, and keep `output` equal to the average of every checkpoint that it has held.

    Looks every `interval` seconds until `stop` is set, or only `once`. While following, a checkpoint that is deleted
    mid-read goes to `on_problem` and the watch carries on. Returns the last update, or None if there was none.
    """
    given, folder, stop = checked(options, WatchOptions), os.fspath(run), stop or threading.Event()
    if not 0 < interval < 1e6:
        raise UsageError(f"--interval {interval}: expected a positive number of seconds")
    with call():
        watcher = _Watcher(folder, os.fspath(output), given, progress)
        latest, seen = None, None
        with Stage(watcher.destination.path, "watch"):
            while True:
                listing = _listing(folder, DEPTH + 1)
                if listing != seen or once:
                    seen = listing
                    try:
                        with call():
                            report = watcher.catch_up() if once or os.path.exists(folder) else None
                    except (ChangedError, DamagedError) as problem:
                        if once:
                            raise
                        report, seen = None, None if isinstance(problem, ChangedError) else seen
                        if on_problem:
                            on_problem(f"{problem}. The average is unchanged, and watching goes on")
                    if once and not report and on_problem:
                        for warning in watcher.warnings:
                            on_problem(warning)
                    if report and on_update:
                        on_update(report)
                    latest = report or latest
                if once or stop.wait(interval):
                    return latest


def _listing(folder: str, depth: int) -> list[Any]:
    """Changes whenever a file of the run does."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, _listing(entry.path, depth - 1) if entry.is_dir() else version(entry.stat()))
                for entry in entries
                if depth and ".emacli-" not in entry.name
            )
    except OSError:
        return [object()]  # something vanished just now, so look again


class _Watcher:
    def __init__(self, folder: str, output: str, options: AverageOptions, progress: Progress | None) -> None:
        self._folder, self._options, self._progress = folder, options, progress
        self._command_line = command_line("watch", [folder], options, output)
        self._method: Method = parse_method(options)
        if len(self._method.settings) > 1 or self._method.name.startswith("wsm"):
            raise UsageError("watch keeps one average, with a profile that does not depend on the run's final length")
        if is_url(folder) or os.path.isfile(folder):
            raise UsageError("watch follows a local run folder")
        check_usage(options)
        self.warnings: list[str] = []  # from the latest look at the folder
        self.destination = Destination.parse(output)
        self._state_path = state_path(self.destination.path)
        self._settings = {
            "run": os.path.relpath(os.path.realpath(folder), os.path.realpath(self._state_path.parent)),
            "method": self._method.describe(self._method.settings[0]),
            **{flag(name): value for name, value in recorded_options(options).items()},
        }

    def catch_up(self) -> Report | None:
        run = Run("watch", self._command_line, self._options, self._progress)
        state = self._read_state()
        published = self._published_steps()
        if published is None or state is None:
            self.destination.check("force" in self._options)
        with allocating():
            series = whole_run(self._folder, state, self._options, run.notes)
        self.warnings = list(run.notes.warnings)
        if not series.saves:
            return None
        weighing = weigh(series, self._method, self._options, run.notes)
        if any(weighing.stored or ()):
            raise EmacliError(f"{self._folder}: watch folds raw weights, and these are stored averages. Use average")
        newest = series.saves[-1]
        model = (
            Model(series.library.contents(newest), series.library.weights(newest.inputs[0]))
            if newest.format != DELETED
            else None
        )
        known = state.folded if state else []
        new = weighing.inputs[len(known) :]
        if new:
            assert model
            marks = [item.fingerprint for item in known] + [fingerprint(input.save) for input in new]
            folded = list(map(self._folded, weighing.inputs, marks, weighing.coefficients[0].tolist()))
            buffers = model.weights.group.buffers
            fold(self._state_path, state, new, folded, self._settings, buffers, self._options, run.engine)
            state = self._read_state()
        elif published == [input.step for input in weighing.inputs]:
            return None
        assert state
        return self._publish(run, series, weighing, state, model)

    def _folded(self, input: Input, mark: int, coefficient: float) -> Folded:
        save = input.save
        name = os.path.relpath(str(save), self._folder)
        return Folded(name, save.step or 0, save.recorded_step, save.epoch, mark, coefficient, input.own_step)

    def _read_state(self) -> State | None:
        try:
            state = read_state(self._state_path)
        except DamagedError as error:
            raise EmacliError(
                f"{error}. Delete this state file to start again from the checkpoints that remain"
            ) from None
        before = state.settings if state else self._settings
        for name in before.keys() | self._settings.keys():
            if before.get(name) != self._settings.get(name):
                raise EmacliError(
                    f"{self._state_path}: the settings changed: {name} was {before.get(name, 'not set')}, and is now "
                    f"{self._settings.get(name, 'not set')}. Use the earlier settings or another -o, or delete this "
                    "state file to start again from the checkpoints that remain"
                )
        return state

    def _published_steps(self) -> list[int] | None:
        """The steps in the output, if it is a watch's."""
        try:
            recipe = describe(Place(str(self.destination.path))).checkpoint.recipe or {}
        except (EmacliError, OSError):
            return None
        return [input["step"] for input in recipe["inputs"]] if recipe.get("watch") else None

    def _publish(self, run: Run, series: Series, weighing: Weighing, state: State, model: Model | None) -> Report:
        """Round the state into the output. Names, ties and side files come from the newest checkpoint."""
        result, averaged = state.result, state.tensors("average")
        if model is None:  # stopped before publishing, and the checkpoint is gone
            weights = WeightSet("raw", ".", state.tensors("newest"), Group(()))
            model = Model(Contents(replace(state.checkpoint, metadata={}), Hints(), [weights], None, None), weights)
        newest = replace(weighing.inputs[-1], table=Table(model.weights.tensors))
        entries = plan_entries([newest], model.weights.group.buffers, self._options, run.notes)
        for entry in entries:
            name = entry.source_name
            entry.table, entry.row, entry.order = result, result.layout.rows[name], None
            entry.action = "average" if name in averaged else "copy"
        source = Weighing.alone(replace(newest, table=result, save=replace(newest.save, files=[])))
        (recipe,) = recipes(self._method, weighing, series.clock, self._options)
        plan = make_plan(
            entries, source, model, [self.destination], [recipe | {"watch": True}], self._options, run.notes
        )
        _, device = publish(plan, series.library.files, True, run.engine)
        return replace(
            make_report(run, series, self._method, weighing, model, plan, plan.paths_and_sizes, None, device),
            dry_run=False,
        )
