"""Builds candidates, as files or in memory, and has each scored once."""

import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.formats.files import stem
from emacli.inputs.series import Series
from emacli.pipeline.run import Run, write_average
from emacli.plan.coefficients import Weighing, weigh
from emacli.plan.destinations import Destination
from emacli.recognise.members import Member
from emacli.recognise.repeats import digest
from emacli.report.schema import Candidate, Report
from emacli.settings.parse import Settings
from emacli.settings.records import Writing
from emacli.storage.replacing import remove
from emacli.tuning.evaluate import Command, EvaluationFailed, Function
from emacli.tuning.notebook import Notebook
from emacli.tuning.reading import UnclearScore

if TYPE_CHECKING:
    from emacli.pipeline.run import Destinations

BATCH = 3  # candidates on disk at once; they share one read of the inputs


@dataclass(eq=False)
class Trial:
    candidate: Candidate
    series: Series
    members: list[Member]
    settings: Settings  # with this trial's one value of the method
    newest_only: bool = False


@dataclass
class Bench:
    run: Run
    destination: Destination
    workspace: Path
    evaluator: Command | Function
    target: Callable[[], object] | None  # gives the model or dict to fill, if the evaluation takes no file
    notebook: Notebook
    on_score: Callable[[Candidate], None] | None
    _has_read: bool = False

    def __post_init__(self) -> None:
        self._digests = cache(lambda member: [digest(term.table) for term in member.terms])

    def loss(self, trial: Trial) -> float:
        score = trial.candidate.score
        return math.inf if score is None else score if self.run.settings.selection.minimize else -score

    def score(self, trials: list[Trial]) -> None:
        """The trials differ only in their value of the method."""
        size = 1 if self.target else BATCH
        for batch in (trials[at : at + size] for at in range(0, len(trials), size)):
            keys = {trial: self._key(trial) for trial in batch}
            firsts = {key: trial for trial, key in reversed(keys.items())}  # a value may be given twice
            pending = [trial for trial in batch if trial in firsts.values() and keys[trial] not in self.notebook.known]
            labels = {trial: self._label(trial, keys[trial]) for trial in pending}
            built = dict(zip(pending, self._build(pending, list(labels.values())), strict=True))
            for trial in batch:
                if trial in built:
                    self._evaluate(trial, built.pop(trial), keys[trial], labels[trial])
                elif keys[trial] in self.notebook.known:
                    trial.candidate.score, trial.candidate.reused = self.notebook.known[keys[trial]].score, True
                else:
                    trial.candidate.error = firsts[keys[trial]].candidate.error
                if self.on_score:
                    self.on_score(trial.candidate)
            remove(self.workspace)

    def _key(self, trial: Trial) -> str:
        """Changes with whatever changes the weights or, as far as can be seen, the evaluation."""
        settings, method = trial.settings, trial.settings.method
        saves = [(member.step, self._digests(member)) for member in trial.members]
        recipe = (method.name, method.settings[0].value, method.coefficients, sorted(settings.recorded.items()))
        return hashlib.sha256(ascii((recipe, trial.newest_only, saves, self.evaluator.identity)).encode()).hexdigest()

    def _label(self, trial: Trial, key: str) -> str:
        """Other weights never get the same name, in this run or a later one, so a cache by name is not misled."""
        name = re.sub(r"[^A-Za-z0-9.]+", "-", trial.candidate.name)[-60:].strip(".-")
        return f"{name}-{key[:8]}"

    def _build(self, trials: list[Trial], labels: list[str]) -> list[object]:
        if not trials:
            return []
        if self.target:
            self.fill(trials[0], target := self.target())
            return [target]
        name = self.destination.path.name
        suffix = "" if self.destination.kind == "folder" else name[len(stem(name)) :] or self.destination.path.suffix
        places = [Destination(self.workspace / (label + suffix), self.destination.kind) for label in labels]
        self.write(trials, places, replace(self.run, notes=Notes()))
        return [place.path for place in places]

    def _evaluate(self, trial: Trial, built: object, key: str, label: str) -> None:
        candidate, log = trial.candidate, partial(self.notebook.log, label)
        try:
            reading = self.evaluator.score(built, log)  # type: ignore[arg-type]
        except UnclearScore as doubt:
            if not self._has_read:
                whole = f". All that it printed is in {log()}" if isinstance(self.evaluator, Command) else ""
                raise EmacliError(f"the score of the {candidate.name} is unclear: {doubt}{whole}") from None
            candidate.error = str(doubt)
        except EvaluationFailed as failure:
            candidate.error = str(failure)
        else:
            self._has_read, candidate.line = True, reading.line
            if math.isfinite(reading.score):
                candidate.score = reading.score
                self.notebook.add(key, candidate.name, reading)
            else:
                candidate.error = f"its score is {reading.score}"

    def fill(self, trial: Trial, target: object) -> None:
        """A model takes plain names and keeps its own types, whatever the output file gets."""
        settings = trial.settings
        tensors = replace(settings.tensors, dtype=None) if target != {} else settings.tensors
        writing = settings.writing if target == {} else Writing()
        settings = replace(
            settings, tensors=tensors, writing=replace(writing, bundle=False, format=None, shard_size=None)
        )
        run = replace(self.run, settings=settings, notes=Notes(), progress=None)
        with run.writing(target, [""], "") as live:
            self.write([replace(trial, settings=settings)], live, run)

    def write(self, trials: list[Trial], destinations: "Destinations", run: Run) -> Report:
        first = trials[0]
        method = replace(first.settings.method, settings=[trial.settings.method.settings[0] for trial in trials])
        run = replace(run, settings=replace(first.settings, method=method))
        series, members = first.series, first.members
        key = ("manifest", series, tuple(members))
        manifest = run.memo.get(key, run.notes, lambda _: series.manifest(members))
        weighing = Weighing.of_newest(manifest) if first.newest_only else weigh(manifest, run.settings, run.notes)
        return write_average(run, manifest, weighing, destinations)
