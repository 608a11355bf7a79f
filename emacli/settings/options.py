"""Every option, declared once. The API takes them as keywords, and the CLI makes its flags from them."""

import os
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypedDict, Union, get_args, get_origin

from emacli.base.answers import Change
from emacli.base.errors import UsageError
from emacli.base.spelling import option
from emacli.storage.places import Place

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
StateDict = Union[Mapping[str, Any], "torch.nn.Module"]
Paths = PathLike | StateDict | Place | Sequence[PathLike | StateDict | Place]  # a loaded run is a place
Output = Union[PathLike, MutableMapping[str, Any], "torch.nn.Module"]
Numbers = float | str | Sequence[float]  # as text: `0.99,0.999`, or `first:last:step`
Coefficients = Numbers | Sequence[Numbers]  # several lists are a sweep
Globs = str | Sequence[str]
Progress = Callable[[int, int], None]  # bytes read so far, and in all


class Flag(NamedTuple):
    panel: str
    metavar: str
    help: str


METHOD, CLOCK, STORED = "Method (default: the plain mean)", "Clock", "Inputs that are already averages"
SELECT, WEIGHTS, OUTPUT, RUN = "Which checkpoints", "Which weights", "Output", "Running"


class ReadOptions(TypedDict, total=False):
    trainer: Annotated[
        PathLike | None, Flag(WEIGHTS, "NAME", "Read as this trainer saves: a name, a TOML file or none.")
    ]
    exclude: Annotated[Globs | None, Flag(WEIGHTS, "GLOB", "Leave matching tensors out of the output.")]
    source: Annotated[str | None, Flag(WEIGHTS, "SET", "Weight set to read: raw, ema, ema2, or a path in the file.")]
    module: Annotated[str | None, Flag(WEIGHTS, "NAME", "Keep one submodule, without its prefix.")]
    frozen: Annotated[Globs | None, Flag(WEIGHTS, "GLOB", "Tensors that a nameless EMA list leaves out.")]


class WriteOptions(TypedDict, total=False):
    dtype: Annotated[str | None, Flag(OUTPUT, "DTYPE", "Convert floats: float32, bfloat16, float16 or float64.")]
    format: Annotated[
        Literal["dcp"] | None, Flag(OUTPUT, "NAME", "dcp: a torch distributed checkpoint, with the inputs' keys.")
    ]
    keep_prefix: Annotated[bool, Flag(OUTPUT, "", "Keep wrapper prefixes such as module. and _orig_mod.")]
    max_shard_size: Annotated[int | str | None, Flag(OUTPUT, "SIZE", "Largest file in a model folder. Default 5GB.")]
    force: Annotated[bool, Flag(OUTPUT, "", "Replace an existing output.")]
    device: Annotated[str | None, Flag(RUN, "DEVICE", "auto (default), cpu, cuda or cuda:N.")]
    threads: Annotated[int | None, Flag(RUN, "N", "Threads that read and sum. Default: one per core.")]


class ReportOptions(TypedDict, total=False):
    report: Annotated[PathLike | None, Flag(OUTPUT, "FILE", "Also write a report, as .html or .json.")]


class ExtractOptions(ReadOptions, WriteOptions, ReportOptions, total=False):
    dry_run: Annotated[bool, Flag(RUN, "", "Show the plan and write no output.")]


class ProfileOptions(TypedDict, total=False):
    decay: Annotated[Numbers | None, Flag(METHOD, "D", "EMA decay per training step, such as 0.999.")]
    half_life: Annotated[Numbers | None, Flag(METHOD, "H", "EMA half-life, in training steps.")]
    sigma_rel: Annotated[Numbers | None, Flag(METHOD, "S", "Karras average by relative width, below 0.2887.")]
    gamma: Annotated[Numbers | None, Flag(METHOD, "G", "Karras average by exponent.")]
    profile: Annotated[Globs | None, Flag(METHOD, "NAME", "Weigh by position: linear, wsm-sqrt or wsm-cosine.")]
    warmup: Annotated[str | None, Flag(METHOD, "NAME", "Ramp the decay like diffusers, timm, mmengine and others.")]
    rampup: Annotated[Numbers | None, Flag(METHOD, "RATIO", "Keep --half-life below this share of the steps so far.")]
    max_decay: Annotated[Numbers | None, Flag(METHOD, "M", "Cap the decay of every step.")]
    no_debias: Annotated[bool, Flag(METHOD, "", "Seed the EMA with a copy of the first checkpoint.")]
    per: Annotated[
        Literal["step", "checkpoint"] | None, Flag(CLOCK, "UNIT", "One unit of time: step (default) or checkpoint.")
    ]
    start_step: Annotated[int | None, Flag(CLOCK, "N", "Count time from this step, and leave out earlier inputs.")]
    steps_per_epoch: Annotated[int | None, Flag(CLOCK, "N", "Turn epochs into steps.")]
    step_from: Annotated[str | None, Flag(CLOCK, "RULE", "Where the step is: key:PATH or name:REGEX.")]
    no_check: Annotated[bool, Flag(RUN, "", "Do not test the guesses against a sample of the values.")]


class TensorOptions(TypedDict, total=False):
    copy: Annotated[Globs | None, Flag(WEIGHTS, "GLOB", "Take matching tensors from the newest input.")]
    average: Annotated[Globs | None, Flag(WEIGHTS, "GLOB", "Average matching tensors that a rule would copy.")]
    buffers: Annotated[
        Literal["average", "copy"] | None, Flag(WEIGHTS, "HOW", "BatchNorm statistics: average (default) or copy.")
    ]
    missing: Annotated[
        Literal["error", "copy"] | None, Flag(WEIGHTS, "HOW", "Keys that an input lacks: error (default) or copy.")
    ]
    keys: Annotated[
        Literal["plain", "ema", "both"] | None, Flag(OUTPUT, "STYLE", "Tensor names: plain (default), ema or both.")
    ]
    ema_suffix: Annotated[str | None, Flag(OUTPUT, "TEXT", "Suffix for --keys ema and both. Default _ema.")]
    ema_module: Annotated[Globs | None, Flag(OUTPUT, "NAME", "Top-level modules that get the suffix.")]


class WatchOptions(ProfileOptions, ReadOptions, TensorOptions, WriteOptions, total=False):
    bundle: Annotated[bool, Flag(OUTPUT, "", "Copy the newest checkpoint whole, with the average in its EMA slot.")]


class SeriesOptions(WatchOptions, ReportOptions, total=False):
    coefficients: Annotated[
        Coefficients | None, Flag(METHOD, "C,C,...", "Your own weight for each input. Repeat it to sweep.")
    ]
    solver: Annotated[
        Literal["fit", "paper"] | None, Flag(METHOD, "NAME", "fit (default), or paper for the published recipes.")
    ]
    steps: Annotated[Numbers | None, Flag(CLOCK, "N,N,...", "The step of each input, if the files do not say.")]
    last: Annotated[Numbers | None, Flag(SELECT, "N", "The newest N.")]
    from_step: Annotated[int | None, Flag(SELECT, "N", "From this step on.")]
    to_step: Annotated[int | None, Flag(SELECT, "N", "Up to this step: the average as it was then.")]
    every: Annotated[int | None, Flag(SELECT, "STEPS", "At least this far apart, counting back from the newest.")]
    best: Annotated[int | None, Flag(SELECT, "N", "The best N by --metric.")]
    metric: Annotated[str | None, Flag(SELECT, "NAME", "Metric for --best, such as eval_loss.")]
    metrics: Annotated[
        PathLike | None, Flag(SELECT, "FILE", "Log with the scores for --best: CSV, JSON or JSON lines.")
    ]
    minimize: Annotated[bool, Flag(SELECT, "", "Lower scores are better.")]
    maximize: Annotated[bool, Flag(SELECT, "", "Higher scores are better.")]
    stored_decay: Annotated[Numbers | None, Flag(STORED, "D,...", "Decay of the stored ema, ema2, ..., or auto.")]
    stored_sigma_rel: Annotated[Numbers | None, Flag(STORED, "S,...", "Width of the stored ema, ema2, ...")]
    stored_gamma: Annotated[Numbers | None, Flag(STORED, "G,...", "Exponent of the stored ema, ema2, ...")]
    stored_every: Annotated[int | None, Flag(STORED, "N", "They were updated once in N steps.")]
    stored_warmup: Annotated[str | None, Flag(STORED, "NAME", "Their warm-up, or none. Default: the trainer's.")]
    lora: Annotated[
        Literal["factors", "product"] | None, Flag(WEIGHTS, "HOW", "Average LoRAs by their factors or their product.")
    ]
    lora_rank: Annotated[int | None, Flag(WEIGHTS, "R", "Truncate the averaged LoRA to this rank, by SVD.")]
    config_from: Annotated[PathLike | None, Flag(OUTPUT, "INPUT", "The input whose config a model folder gets.")]


class AverageOptions(SeriesOptions, ExtractOptions, total=False):
    distributed: Annotated[bool, Flag(RUN, "", "Share the work between the ranks of torchrun or srun.")]


class TuneOptions(SeriesOptions, total=False):
    greedy: Annotated[bool, Flag(METHOD, "", "Make a greedy soup: keep each input only if the mean improves.")]
    timeout: Annotated[Numbers | None, Flag(RUN, "SECONDS", "Stop an evaluation command that takes longer.")]
    trials: Annotated[
        int | None, Flag(METHOD, "N", "Evaluations for --sigma-rel, --decay or --half-life auto. Default 7.")
    ]
    score: Annotated[str | None, Flag(RUN, "KEY", "Which number is the score: a JSON field, a label or a regex.")]
    eval_function: Annotated[str | None, Flag(RUN, "FILE:NAME", "Score each state dict with this Python function.")]
    resume: Annotated[bool, Flag(RUN, "", "Reuse the scores that are kept beside the output.")]


PROFILES = ("linear", "wsm-sqrt", "wsm-cosine")
STORED_OPTIONS = ("stored_decay", "stored_sigma_rel", "stored_gamma")
TIME_OPTIONS = ("decay", "half_life", "sigma_rel", "gamma")


def choices(annotation: Any) -> tuple[str, ...]:
    """The allowed values of an option that is a `Literal`, else nothing."""
    return next((get_args(arm) for arm in get_args(get_args(annotation)[0]) if get_origin(arm) is Literal), ())


def checked(options: Mapping[str, Any], declared: type) -> dict[str, Any]:
    """The options that were really given, with their names and choices verified. A switch counts by its truth."""
    given = {}
    for name, value in options.items():
        if name not in declared.__annotations__:
            raise UsageError(f"there is no option '{name}' here")
        annotation = declared.__annotations__[name]
        if get_args(annotation)[0] is bool:
            if isinstance(value, str):
                raise UsageError(f"{option(name, value)}: expected True or False")
            value = True if value else None
        if value is not None and value is not False:
            if (allowed := choices(annotation)) and value not in allowed:
                raise UsageError(f"{option(name, value)}: expected one of {', '.join(allowed)}")
            given[name] = value
    return given


def numbers(name: str, value: Any) -> list[float]:
    """One option's finite numbers, from a number, a sequence, or text with commas and inclusive ranges."""
    if (
        isinstance(value, str)
        and re.fullmatch(r"\s*0,(\d{2,}|[2-9])\s*", value)
        and name not in ("steps", "coefficients")
    ):
        raise UsageError(
            f"{option(name, value)}: commas separate values. For one number, write {value.replace(',', '.')}",
            Change("one number", {name: value.strip().replace(",", ".")}),
        )
    items = value.split(",") if isinstance(value, str) else value if hasattr(value, "__iter__") else [value]
    values: list[float] = []
    try:
        for item in items:
            parts = [Decimal(part) for part in str(item).split(":")]
            if not all(part.is_finite() and abs(part) < Decimal("1e300") for part in parts) or len(parts) not in (1, 3):
                raise InvalidOperation
            first, last, step = parts if len(parts) == 3 else (parts[0], parts[0], Decimal(1))
            if step <= 0 or not 0 <= (last - first) / step < 1_000_000:
                raise InvalidOperation
            values += [float(first + index * step) for index in range(int((last - first) / step) + 1)]
    except ArithmeticError:
        values = []
    if not values:
        raise UsageError(f"{option(name, value)}: expected a number, a list like 1,2,3 or a range like first:last:step")
    return values


def one_number(name: str, value: Any) -> float:
    values = numbers(name, value)
    if len(values) > 1:
        raise UsageError(f"{option(name, value)}: expected one number, with a point for decimals")
    return values[0]


def whole_numbers(name: str, value: Any, least: int) -> list[int]:
    values = numbers(name, value)
    if not all(number.is_integer() and least <= number <= 1e15 for number in values):
        raise UsageError(f"{option(name, value)}: expected whole numbers from {least} to 10^15")
    return [int(number) for number in values]


def coefficient_lists(value: Any) -> list[Any]:
    """One for each output."""
    items = list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 2 else []
    are_lists = items and all("," in as_text(item) or isinstance(item, list | tuple) for item in items)
    return items if are_lists else [value]


def as_text(value: Any) -> str:
    """An option's value as it would be typed."""
    several = hasattr(value, "__iter__") and not isinstance(value, str)
    return ",".join(map(str, value)) if several else str(value)


def globs(value: Globs | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value or ())
