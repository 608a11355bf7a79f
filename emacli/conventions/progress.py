"""The step, epoch and metrics that a checkpoint records, in it or beside it."""

import re
from collections.abc import Iterator
from typing import Any

from emacli import limits
from emacli.conventions.filenames import named_metric
from emacli.records import Checkpoint, entries, lookup, number

STEP_NAMES = (
    *("global_step", "global_steps", "step", "iter", "iteration", "iter_num", "num_updates", "update"),
    *("updates", "optimizer_step", "train_step", "train_steps", "current_step", "current_iter", "n_iter", "cur_nimg"),
    "steps",  # last, since it may be the run's planned length
)
EPOCH_NAMES = ("epoch", "cur_epoch", "current_epoch", "last_epoch")
SECTIONS = (
    "meta",
    "metadata",
    "state",
    "train_state",
    "trainer_state",
    "training_state",
    "trainer",
    "extra_state",
    "app",
)
METRIC_SECTIONS = ("metrics", "train_metrics", "val_metrics", "eval_metrics", "stats")
LOWER_IS_BETTER = re.compile(r"(?<![a-z])(loss|error|err|perplexity|ppl|wer|cer|fid|mse|mae|rmse|nll)(?![a-z])", re.I)
HIGHER_IS_BETTER = re.compile(r"(?<![a-z])(acc|accuracy|f1|bleu|auc|auroc|map|m?iou|psnr|ssim|top[15])(?![a-z])", re.I)


def _sections(checkpoint: Checkpoint, names: tuple[str, ...] = SECTIONS) -> Iterator[dict[Any, Any]]:
    roots = [checkpoint.tree, lookup(checkpoint.tree, checkpoint.main)] if checkpoint.main else [checkpoint.tree]
    yield checkpoint.beside.get("trainer_state", {})
    for root in roots:
        yield entries(root)
        yield from (entries(lookup(root, name)) for name in names)
    yield checkpoint.metadata
    yield checkpoint.beside.get("metrics", {})
    yield entries(lookup(checkpoint.beside, "metrics", "metrics"))


def recorded(checkpoint: Checkpoint, names: tuple[str, ...]) -> float | None:
    sections = [section for section in _sections(checkpoint) if section]
    values = (number(section[name]) for name in names for section in sections if name in section)
    return next((value for value in values if value is not None and 0 <= value <= limits.STEP), None)


def _metric_sections(checkpoint: Checkpoint) -> Iterator[dict[Any, Any]]:
    state = checkpoint.beside.get("trainer_state", {})
    history = state.get("log_history")
    for entry in history[::-1] if isinstance(history, list) else ():
        if lookup(entry, "step") == state.get("global_step"):
            yield entries(entry)
    for callback in entries(lookup(checkpoint.tree, "callbacks")).values():  # Lightning
        if isinstance(monitor := lookup(callback, "monitor"), str):
            yield {monitor: lookup(callback, "current_score")}
    yield from _sections(checkpoint, SECTIONS + METRIC_SECTIONS)


def metric(checkpoint: Checkpoint, name: str) -> float | None:
    values = (number(section[name]) for section in _metric_sections(checkpoint) if name in section)
    return next((value for value in values if value is not None), named_metric(checkpoint.place.name, name))


def likely_metrics(checkpoint: Checkpoint) -> dict[str, float]:
    """The recorded numbers whose names say that they are metrics."""
    found = {
        name: number(value)
        for section in reversed(list(_metric_sections(checkpoint)))
        for name, value in section.items()
        if isinstance(name, str)
        and "." not in name
        and (name in ("metric", "fitness", "score") or LOWER_IS_BETTER.search(name) or HIGHER_IS_BETTER.search(name))
    }
    return {name: value for name, value in found.items() if value is not None}
