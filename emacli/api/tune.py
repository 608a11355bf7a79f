from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack

from emacli.api.calls import allocating, call, path_text, paths
from emacli.api.evaluate import Evaluate, EvaluationFailed, Evaluator, Scores
from emacli.api.pipeline import Run, write_series
from emacli.errors import EmacliError, UsageError
from emacli.notes import Notes
from emacli.options import PathLike, Paths, Progress, TuneOptions, checked, one_number, whole_numbers
from emacli.outputs.destinations import Destination
from emacli.plan.coefficients import Weighing, weigh
from emacli.plan.method import Method, Setting, parse_method
from emacli.plan.recipe import recorded_options
from emacli.report.files import write_report
from emacli.report.schema import Candidate, Report, Tuning
from emacli.report.sets import command_line
from emacli.series.load import Series, load_series
from emacli.series.repeats import fingerprint
from emacli.series.saves import Save
from emacli.series.select import lower_is_better, select
from emacli.storage.staging import Stage, remove
from emacli.text import counted

BATCH = 3  # candidates on disk at once; they share one read of the inputs
MEAN = Method("mean", [Setting()], [])


@dataclass(eq=False)
class _Trial:
    candidate: Candidate
    series: Series
    method: Method  # with this trial's one setting
    key: str
    newest_only: bool = False


def tune(
    inputs: Paths,
    output: PathLike,
    evaluate: Evaluate,
    *,
    on_score: Callable[[Candidate], None] | None = None,
    progress: Progress | None = None,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """Build an average for each setting, score it, and keep the best in `output`.

    `evaluate` takes a candidate's path and returns its score, or is a command with `{}` that prints it last. Give
    `minimize` or `maximize`. `last` may be a list. The newest checkpoint alone is the baseline, and can win.
    """
    given, sources, target = checked(options, TuneOptions), paths(inputs), path_text(output)
    with call():
        shown = {**given, "eval": evaluate if isinstance(evaluate, str) else None}
        run = Run("tune", command_line("tune", sources, shown, target), given, progress)
        minimize, method, destination = lower_is_better(given, None), parse_method(given), Destination.parse(target)
        evaluator = Evaluator(evaluate, one_number("timeout", options["timeout"]) if "timeout" in given else None)
        lasts: list[int | None] = [*whole_numbers("last", given["last"], 1)] if "last" in given else [None]
        if options.get("greedy") and (method.name != "mean" or len(lasts) > 1):
            raise UsageError("--greedy makes a plain mean, so it takes no other method and no list for --last")
        with allocating():
            whole = load_series(sources, given, run.notes)
            selections = {last: select(whole, _selecting(given, last), run.notes) for last in lasts}
        for series in selections.values():
            weigh(series, method, given, Notes())  # refuse now, not after an hour of evaluations
        destination.check("force" in given, whole.library.files)

        with Stage(destination.path, "tune") as stage:
            inputs_now = [(str(save), save.step, fingerprint(save)) for save in whole.saves]
            scores = Scores(stage.folder / "scores.json", (evaluator.identity, recorded_options(given), inputs_now))
            tuner = _Tuner(run, stage, destination, evaluator, scores, minimize, on_score)
            series = selections[lasts[0]]
            baseline = _trial("newest checkpoint", replace(series, saves=series.saves[-1:]), MEAN)
            baseline.newest_only = True
            tuner.score([baseline])
            if options.get("greedy"):
                trials, best = tuner.greedy(series)
            else:
                trials = [trial for last, series in selections.items() for trial in tuner.sweep(series, method, last)]
                best = tuner.best(trials)
            if not tuner.improves(best, baseline) and baseline.candidate.score != best.candidate.score:
                run.notes.warn("no average beat the newest checkpoint, so the output holds that checkpoint's weights")
                best = baseline
            report = tuner.build([best], [destination], run)
            scores.discard()

        candidates = [trial.candidate for trial in trials]
        best.candidate.kept = True
        for candidate in candidates:
            if candidate.score is not None and baseline.candidate.score is not None:
                candidate.gain = (candidate.score - baseline.candidate.score) * (-1 if minimize else 1) + 0.0
        if failed := [c for c in (baseline.candidate, *candidates) if c.error]:
            run.notes.warn(f"{counted(len(failed), 'evaluation')} failed, such as {failed[0].name}: {failed[0].error}")
        result = Tuning(
            **run.header,
            minimize=minimize,
            baseline=baseline.candidate,
            candidates=candidates,
            best=best.candidate,
            report=report,
        )
        write_report(result, given.get("report"))
    return result


def _selecting(options: Any, last: int | None) -> Any:
    """The direction flags are the score's here, so `--best` uses them only if its metric's name does not tell."""
    chosen = {**options, "last": last} if last else dict(options)
    try:
        lower = lower_is_better({}, options.get("metric"))
    except UsageError:
        return chosen
    return {k: v for k, v in chosen.items() if k not in ("minimize", "maximize")} | {
        "minimize" if lower else "maximize": True
    }


def _trial(name: str, series: Series, method: Method, last: int | None = None) -> _Trial:
    key = ascii((method.name, method.settings[0].value, [str(save) for save in series.saves]))
    return _Trial(Candidate(name, method.settings[0].value, last, None, None, None), series, method, key)


@dataclass
class _Tuner:
    run: Run
    stage: Stage
    destination: Destination
    evaluator: Evaluator
    scores: Scores
    minimize: bool
    on_score: Callable[[Candidate], None] | None

    def sweep(self, series: Series, method: Method, last: int | None) -> list[_Trial]:
        suffix = f", last {last}" if last else ""
        trials = [
            _trial(method.describe(s) + suffix, series, replace(method, settings=[s]), last) for s in method.settings
        ]
        for at in range(0, len(trials), BATCH):
            self.score(trials[at : at + BATCH])
        return trials

    def greedy(self, series: Series) -> tuple[list[_Trial], _Trial]:
        """Wortsman et al.'s greedy soup: best input first, then each that improves the mean."""

        def soup(name: str, saves: list[Save]) -> _Trial:
            trial = _trial(name, replace(series, saves=[save for save in series.saves if save in saves]), MEAN)
            self.score([trial])
            return trial

        alone = [soup(str(save), [save]) for save in series.saves]
        best, trials = self.best(alone), list(alone)
        ranked = sorted((t for t in alone if t is not best and t.candidate.score is not None), key=self._loss)
        for addition in ranked:
            saves = best.series.saves + addition.series.saves
            trials.append(soup(f"soup of {len(saves)}, adding {addition.candidate.name}", saves))
            if self.improves(trials[-1], best):
                best = trials[-1]
        return trials, best

    def _loss(self, trial: _Trial) -> float:
        score = trial.candidate.score
        return float("inf") if score is None else score if self.minimize else -score

    def improves(self, trial: _Trial, other: _Trial) -> bool:
        return self._loss(trial) < self._loss(other)

    def best(self, trials: list[_Trial]) -> _Trial:
        best = min(trials, key=self._loss)
        if best.candidate.score is None:
            raise EmacliError(
                f"every evaluation failed, so nothing was written. {best.candidate.name}: {best.candidate.error}"
            )
        return best

    def score(self, trials: list[_Trial]) -> None:
        """The trials share a series."""
        pending = [trial for trial in trials if trial.key not in self.scores.known]
        name = self.destination.path.name
        places = [Destination(self.stage.path / str(i) / name, self.destination.kind) for i in range(len(pending))]
        if pending:
            self.build(pending, places, replace(self.run, notes=Notes()))
        for trial in trials:
            try:
                if trial in pending:
                    self.scores.add(trial.key, self.evaluator.score(places[pending.index(trial)].path))
                trial.candidate.score = self.scores.known[trial.key]
            except EvaluationFailed as failure:
                trial.candidate.error = str(failure)
            if self.on_score:
                self.on_score(trial.candidate)
        remove(self.stage.path)

    def build(self, trials: list[_Trial], destinations: list[Destination], run: Run) -> Report:
        series = trials[0].series
        method = replace(trials[0].method, settings=[trial.method.settings[0] for trial in trials])
        if trials[0].newest_only:
            weighing = Weighing.alone(series.inputs[-1])
        else:
            weighing = weigh(series, method, run.options, run.notes)
        return write_series(run, series, method, weighing, destinations)
