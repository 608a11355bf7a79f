from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Unpack

from emacli.base import limits
from emacli.base.answers import Change
from emacli.base.errors import EmacliError, UndecidedError, UsageError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import counted
from emacli.inputs.opening import open_series
from emacli.inputs.series import Series
from emacli.pipeline.calls import call, is_in_memory, path_text, paths
from emacli.pipeline.run import Run
from emacli.plan.coefficients import weigh
from emacli.plan.destinations import Destination
from emacli.recognise.discover import with_load_options
from emacli.recognise.members import Member
from emacli.recognise.words import direction
from emacli.report.files import check_report, write_report
from emacli.report.schema import Candidate, Tuning
from emacli.report.sets import command_line
from emacli.settings.method import parse_method
from emacli.settings.options import PathLike, Paths, Progress, StateDict, TuneOptions, checked, one_number
from emacli.settings.records import Given, Selection, whole_number
from emacli.settings.sweeps import variants
from emacli.storage.staging import Stage
from emacli.tuning import strategies
from emacli.tuning.evaluate import Command, Evaluate, Function, imported
from emacli.tuning.notebook import Notebook
from emacli.tuning.search import SEARCHED
from emacli.tuning.trials import Bench, Trial

TRIALS = 7


def tune(
    inputs: Paths,
    output: PathLike,
    evaluate: Evaluate | None = None,
    *,
    model: StateDict | None = None,
    on_score: Callable[[Candidate], None] | None = None,
    progress: Progress | None = None,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """Build an average for each setting, score it, and keep the best in `output`.

    `evaluate` returns the score of a candidate's path, or is a command with `{}` that prints it. With `model`, each
    candidate is filled into that and `evaluate` gets the model, which ends as the best. Give `minimize` or `maximize`.
    The newest checkpoint and the trainer's own EMA compete too.

        emacli.tune("run", "best.safetensors", validation_loss, model=model, sigma_rel="auto", minimize=True)
    """
    with call() as current:
        sources, target = paths(inputs), path_text(output)
        asked = with_load_options(sources, checked(options, TuneOptions))
        current.remember(
            "tune", sources, output, asked, evaluate=evaluate, model=model, on_score=on_score, progress=progress
        )
        searched = [name for name in SEARCHED if isinstance(asked.get(name), str) and asked[name].lower() == "auto"]
        given = asked | dict.fromkeys(searched, 0.1)  # any valid value, until the inputs give the range
        sweep, count = variants(given), _trial_count(given, bool(searched))
        shown = {**asked, "eval": evaluate if isinstance(evaluate, str) else None}
        run = Run("tune", command_line("tune", sources, shown, target), sweep[0].settings, progress)
        settings, destination = run.settings, Destination.parse(target)
        check_report(settings.writing.report)
        _check_usage(given, evaluate, model, len(sweep))

        # Whatever can be refused is refused now, not after an hour of evaluations.
        series = open_series(sources, settings, run.purpose(target), run.notes)
        chosen = [_selected(series, variant.settings.selection) for variant in sweep]
        for variant, members in zip(sweep, chosen, strict=True):
            method = variant.settings.method
            if searched:
                method = parse_method({**given, method.name: strategies.search_range(series, members, method).value(0)})
            weigh(series.manifest(members), replace(variant.settings, method=method), Notes())
        destination.check(settings.writing.force, series.protected)
        destination.try_writing()
        rivals = [strategies.newest(series, chosen[0][-1]), *strategies.stored(series, chosen[0][-1], sources)]

        with Stage(destination.path, "tune") as stage:
            notebook = Notebook(destination.path, "resume" in given)
            with _evaluator(given, evaluate) as evaluator:
                fill = (lambda: model) if model is not None else dict if "eval_function" in given else None
                bench, trials = Bench(run, destination, stage.path, evaluator, fill, notebook, on_score), []
                for rival in rivals:
                    bench.score([rival])
                for variant, members in zip(sweep, chosen, strict=True):
                    if "greedy" in given:
                        trials += strategies.greedy(bench, series, members)
                    elif searched:
                        trials += strategies.search(bench, series, members, variant, given, count)
                    else:
                        trials += strategies.grid(bench, series, members, variant)
            best = _winner(bench, rivals, trials, len(series.members))
            report = bench.write([best], [destination], run)
            if model is not None:
                bench.fill(best, model)

        result = Tuning(
            **run.header,
            minimize=bool(settings.selection.minimize),
            baseline=rivals[0].candidate,
            stored=[rival.candidate for rival in rivals[1:]],
            candidates=[trial.candidate for trial in trials],
            best=best.candidate,
            report=report,
        )
        write_report(result, settings.writing.report)
    return result


def _selected(series: Series, selection: Selection) -> list[Member]:
    """The direction flags are the score's here, so `--best` uses them only if its metric does not tell."""
    if direction(series.reader.settings.reading.metric or "") is not None:
        with suppress(UndecidedError):
            return series.select(replace(selection, minimize=None))
    return series.select(selection)


def _trial_count(given: Given, is_search: bool) -> int:
    count = whole_number(given, "trials", 1)
    if count and not is_search:
        raise UsageError(f"{option('trials')} needs {' or '.join(option(name, 'auto') for name in SEARCHED)}")
    if count and count > limits.OUTPUTS:
        raise UsageError(f"{option('trials', count)}: over the limit of {limits.OUTPUTS}")
    return count or TRIALS


def _check_usage(given: Given, evaluate: Evaluate | None, model: Any, variant_count: int) -> None:
    if "minimize" not in given and "maximize" not in given:
        raise UsageError(
            f"say which way the score is better, with {option('minimize', True)} or {option('maximize', True)}",
            Change("lower is better", {"minimize": True}),
            Change("higher is better", {"maximize": True}),
        )
    if (evaluate is None) != ("eval_function" in given):
        raise UsageError(f"give one evaluation: {option('evaluate')} or {option('eval_function', 'FILE.py:NAME')}")
    if "timeout" in given and (one_number("timeout", given["timeout"]) <= 0 or not isinstance(evaluate, str)):
        raise UsageError(f"{option('timeout')} takes a positive number of seconds, and applies only to a command")
    if "greedy" in given and (parse_method(given).name != "mean" or variant_count > 1):
        raise UsageError(
            f"{option('greedy', True)} makes a plain mean, so it takes no other method and no list for {option('last')}"
        )
    if model is not None:
        from emacli.formats.live_output import LiveOutput

        if isinstance(evaluate, str) or not is_in_memory(model) or model == {}:
            raise UsageError("model must be a module or its state dict, and the evaluation a function")
        if LiveOutput(model).group:
            raise UsageError("tune runs in one process. For a sharded model, call average for each setting")


@contextmanager
def _evaluator(given: Given, evaluate: Evaluate | None) -> Iterator[Command | Function]:
    key = given.get("score")
    if isinstance(evaluate, str):
        yield Command(evaluate, key, one_number("timeout", given["timeout"]) if "timeout" in given else None)
    elif evaluate is not None:
        yield Function(evaluate, key)
    else:
        with imported(given["eval_function"]) as function:
            yield Function(function, key, given["eval_function"])


def _winner(bench: Bench, rivals: list[Trial], trials: list[Trial], saves: int) -> Trial:
    """In a tie an average wins, and the earlier of two."""
    notes, everyone = bench.run.notes, [*trials, *rivals]
    best, baseline = min(everyone, key=bench.loss), rivals[0]
    scored = [trial for trial in everyone if trial.candidate.score is not None]
    if not scored:
        raise EmacliError(
            f"every evaluation failed, so nothing was written. {best.candidate.name}: {best.candidate.error}"
        )
    if len(scored) > 1 and len(set(map(bench.loss, scored))) == 1:
        raise EmacliError(
            f"every candidate scored {best.candidate.score:.6g}, so nothing was written. Check that the evaluation "
            "loads the candidate, and that this number is its score, with enough digits"
        )
    best.candidate.kept = True
    for trial in scored if baseline in scored else ():
        trial.candidate.gain = None if trial is baseline else bench.loss(baseline) - bench.loss(trial) + 0.0
    if failed := [trial.candidate for trial in everyone if trial.candidate.error]:
        notes.warn(f"{counted(len(failed), 'evaluation')} failed, such as {failed[0].name}: {failed[0].error}")
    if best in rivals:
        notes.warn(f"no average beat the {best.candidate.name}, so the output holds those weights")
    _tell_of_an_edge(min(trials, key=bench.loss).candidate, [trial.candidate for trial in trials], saves, notes)
    return best


def _tell_of_an_edge(best: Candidate, tried: list[Candidate], saves: int, notes: Notes) -> None:
    for name in ("value", "last"):
        values, own = sorted({getattr(candidate, name) or 0 for candidate in tried}), getattr(best, name)
        has_room = name == "value" or 2 < (own or 0) < saves
        if len(values) > 1 and own in (values[0], values[-1]) and has_room and best.score is not None:
            notes.warn(f"{best.name} is at the edge of what was tried, so a better setting may lie beyond it")
            return
