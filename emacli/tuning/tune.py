from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Unpack

from emacli.base.errors import EmacliError, UsageError
from emacli.base.notes import Notes
from emacli.base.text import counted
from emacli.pipeline.calls import call, path_text, paths
from emacli.pipeline.run import Run, write_average
from emacli.plan.coefficients import Weighing, weigh
from emacli.plan.destinations import Destination
from emacli.recognise.members import Member
from emacli.recognise.repeats import fingerprint
from emacli.recognise.series import Series, load_series
from emacli.recognise.words import direction
from emacli.report.files import write_report
from emacli.report.schema import Candidate, Report, Tuning
from emacli.report.sets import command_line
from emacli.settings.method import Method, Setting
from emacli.settings.options import PathLike, Paths, Progress, TuneOptions, checked, one_number, whole_numbers
from emacli.settings.parse import parse_settings
from emacli.storage.replacing import remove
from emacli.storage.staging import Stage
from emacli.tuning.evaluate import Evaluate, EvaluationFailed, Evaluator, Scores

BATCH = 3  # candidates on disk at once; they share one read of the inputs
MEAN = Method("mean", [Setting()], [])


@dataclass(eq=False)
class _Trial:
    candidate: Candidate
    members: list[Member]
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
    with call():
        given, sources, target = checked(options, TuneOptions), paths(inputs), path_text(output)
        lasts: list[int | None] = [*whole_numbers("last", given["last"], 1)] if "last" in given else [None]
        settings = parse_settings(given | ({"last": lasts[0]} if "last" in given else {}))
        shown = {**given, "eval": evaluate if isinstance(evaluate, str) else None}
        run = Run("tune", command_line("tune", sources, shown, target), settings, progress)
        minimize, method, destination = settings.selection.minimize, settings.method, Destination.parse(target)
        if minimize is None:
            raise UsageError("say which way the score is better, with --minimize or --maximize")
        evaluator = Evaluator(evaluate, one_number("timeout", given["timeout"]) if "timeout" in given else None)
        if "greedy" in given and (method.name != "mean" or len(lasts) > 1):
            raise UsageError("--greedy makes a plain mean, so it takes no other method and no list for --last")
        series = load_series(sources, settings, run.purpose(target), run.notes)
        # The direction flags are the score's here, so `--best` uses them only if its metric's name does not tell.
        by_name = direction(settings.reading.metric or "")
        selection = settings.selection if by_name is None else replace(settings.selection, minimize=by_name)
        selections = {last: series.select(replace(selection, last=last)) for last in lasts}
        for members in selections.values():
            weigh(series.manifest(members), settings, Notes())  # refuse now, not after an hour of evaluations
        destination.check(settings.writing.force, series.protected)

        with Stage(destination.path, "tune") as stage:
            inputs_now = [(str(m), m.step, [fingerprint(t.table) for t in m.terms]) for m in series.members]
            scores = Scores(stage.folder / "scores.json", (evaluator.identity, settings.recorded, inputs_now))
            tuner = _Tuner(run, series, stage, destination, evaluator, scores, minimize, on_score)
            baseline = _trial("newest checkpoint", selections[lasts[0]][-1:], MEAN)
            baseline.newest_only = True
            tuner.score([baseline])
            if "greedy" in given:
                trials, best = tuner.greedy(selections[lasts[0]])
            else:
                trials = [trial for last, members in selections.items() for trial in tuner.sweep(members, method, last)]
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
        write_report(result, settings.writing.report)
    return result


def _trial(name: str, members: list[Member], method: Method, last: int | None = None) -> _Trial:
    key = ascii((method.name, method.settings[0].value, list(map(str, members))))
    return _Trial(Candidate(name, method.settings[0].value, last, None, None, None), members, method, key)


@dataclass
class _Tuner:
    run: Run
    series: Series
    stage: Stage
    destination: Destination
    evaluator: Evaluator
    scores: Scores
    minimize: bool
    on_score: Callable[[Candidate], None] | None

    def sweep(self, members: list[Member], method: Method, last: int | None) -> list[_Trial]:
        suffix = f", last {last}" if last else ""
        trials = [
            _trial(method.describe(s) + suffix, members, replace(method, settings=[s]), last) for s in method.settings
        ]
        for at in range(0, len(trials), BATCH):
            self.score(trials[at : at + BATCH])
        return trials

    def greedy(self, members: list[Member]) -> tuple[list[_Trial], _Trial]:
        """Wortsman et al.'s greedy soup: best input first, then each that improves the mean."""

        def soup(name: str, saves: list[Member]) -> _Trial:
            trial = _trial(name, [member for member in members if member in saves], MEAN)
            self.score([trial])
            return trial

        alone = [soup(str(save), [save]) for save in members]
        best, trials = self.best(alone), list(alone)
        ranked = sorted((t for t in alone if t is not best and t.candidate.score is not None), key=self._loss)
        for addition in ranked:
            saves = best.members + addition.members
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
        """The trials share their saves."""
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
        manifest = self.series.manifest(trials[0].members)
        method = replace(trials[0].method, settings=[trial.method.settings[0] for trial in trials])
        run = replace(run, settings=replace(run.settings, method=method))
        if trials[0].newest_only:
            weighing = Weighing.alone(manifest.snapshots[-1])
        else:
            weighing = weigh(manifest, run.settings, run.notes)
        return write_average(run, manifest, weighing, destinations)
