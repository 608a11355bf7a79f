"""Chooses the checkpoints of a series that go into the average."""

from dataclasses import replace

from emacli.conventions.progress import HIGHER_IS_BETTER, LOWER_IS_BETTER, likely_metrics
from emacli.errors import EmacliError, UsageError
from emacli.notes import Notes
from emacli.options import (
    AverageOptions,
    flag,
    has_stored_profile,
    whole_numbers,
)
from emacli.series.load import Series
from emacli.series.saves import Save
from emacli.text import listing


def lower_is_better(options: AverageOptions, metric: str | None) -> bool:
    if "minimize" in options and "maximize" in options:
        raise UsageError("--minimize and --maximize contradict each other")
    if "minimize" in options or "maximize" in options:
        return "minimize" in options
    lower, higher = (bool(pattern.search(metric or "")) for pattern in (LOWER_IS_BETTER, HIGHER_IS_BETTER))
    if lower == higher or "neg" in (metric or ""):
        raise UsageError(f"say which way {metric or 'the score'} is better, with --minimize or --maximize")
    return lower


def select(series: Series, options: AverageOptions, notes: Notes) -> Series:
    saves = series.saves
    by_step = [name for name in ("start_step", "from_step", "to_step", "every") if name in options]
    if by_step and series.clock.origin == "position":
        raise EmacliError(f"{flag(by_step[0])} needs steps, but the checkpoints give none. Add --steps")
    low, high = max(options.get("start_step") or 0, options.get("from_step") or 0), options.get("to_step")
    saves = [save for save in saves if low <= _step(save) and (high is None or _step(save) <= high)]
    if not saves:
        span = f"{series.saves[0].step:,} to {series.saves[-1].step:,}"
        raise EmacliError(f"no checkpoint lies in the steps asked for; the series runs from {span}")
    if high is not None and _step(saves[-1]) != high:
        notes.note(f"there is no checkpoint at step {high:,}, so the average ends at {saves[-1].step:,}")
    if every := options.get("every"):
        kept = [_step(saves[-1])]
        for save in reversed(saves):
            if _step(save) <= kept[-1] - every:
                kept.append(_step(save))
        saves = _at(saves, kept)
    if "last" in options:
        count, *more = whole_numbers("last", options["last"], 1)
        if more:
            raise UsageError("--last takes one number here; `emacli tune` takes a list")
        # The profiles stored at one step make one checkpoint, even when each has its own file.
        profiles = saves[0].hints.sigma_rels or has_stored_profile(options)
        steps = sorted({_step(save) for save in saves})
        _check_enough("last", count, len(steps) if profiles else len(saves), "")
        saves = _at(saves, steps[-count:]) if profiles else saves[-count:]
    if "best" in options:
        saves = _best(series, saves, options, notes)
    return replace(series, saves=saves)


def _step(save: Save) -> int:
    return save.step or 0


def _at(saves: list[Save], steps: list[int]) -> list[Save]:
    wanted = set(steps)
    return [save for save in saves if save.step in wanted]


def _check_enough(option: str, count: int, present: int, which: str) -> None:
    if count > present:
        raise EmacliError(
            f"{flag(option)} {count}: only {present} of {count} checkpoints are there{which}. Ask for fewer"
        )


def _best(series: Series, saves: list[Save], options: AverageOptions, notes: Notes) -> list[Save]:
    count, metric = options["best"] or 0, options.get("metric")
    lower = lower_is_better(options, metric)
    scored = [save for save in saves if save.metric is not None]
    if not scored:
        known = listing(likely_metrics(series.library.contents(saves[-1]).checkpoint), 12) or "none"
        raise EmacliError(f"no checkpoint records or names the metric '{metric}'. Metrics in {saves[-1]}: {known}")
    _check_enough("best", count, len(scored), f" with {metric}")
    if len(scored) < len(saves):
        notes.note(f"left out checkpoints without {metric}: {listing(s for s in saves if s.metric is None)}")
    best = set(sorted(scored, key=lambda save: (save.metric or 0) * (-1 if lower else 1))[-count:])  # ties: the newer
    notes.note(f"chose the {count} with the {'lowest' if lower else 'highest'} {metric} of {len(scored)}")
    return [save for save in saves if save in best]
