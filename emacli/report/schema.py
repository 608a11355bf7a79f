"""The results of every command. `--json`, a `.json` report and `to_dict()` all give these fields."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Generic, TypeVar

from emacli.base.text import counted, listing
from emacli.manifest import Decision, LeftOut

SCHEMA_VERSION = 1
T = TypeVar("T")


class OnDemand(Generic[T]):
    """A dataclass's field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, record: object, owner: type) -> T:
        if record is None:
            raise AttributeError(self._name)  # so the field has no default
        if callable(value := vars(record)[self._name]):
            value = vars(record)[self._name] = value()
        return value

    def __set__(self, record: object, value: T | Callable[[], T]) -> None:
        vars(record)[self._name] = value


def _fields(record: Any) -> dict[str, Any]:
    return {own.name: getattr(record, own.name) for own in fields(record)}


@dataclass(kw_only=True, repr=False)
class Result:
    schema_version: int = SCHEMA_VERSION
    emacli_version: str
    command: str
    command_line: str
    notes: list[str]
    warnings: list[str]

    def _remarks(self) -> str:
        return f"; {counted(len(self.warnings), 'warning')}: {self.warnings[0][:200]}" if self.warnings else ""

    def to_json(self) -> str:
        return json.dumps(self, default=_fields, allow_nan=False)

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())


@dataclass
class SetInfo:
    name: str
    location: str
    is_average: bool
    swapped: bool
    tensors: int
    parameters: int
    bytes: int
    dtypes: list[str]
    filled_from_raw: int
    step: int | None
    decay: float | None
    sigma_rel: float | None
    problem: str | None
    norm: float | None = None
    non_finite: int | None = None
    distance_to_raw: float | None = None

    def remarks(self) -> list[str]:
        said = [
            self.problem and f"unusable: {self.problem}",
            self.swapped and "swapped by the trainer",
            self.decay and f"decay {self.decay:.10g}",
            self.sigma_rel and f"sigma-rel {self.sigma_rel:g}",
            self.step and f"last updated at {self.step:,}",
            self.filled_from_raw and f"{counted(self.filled_from_raw, 'tensor')} from raw",
            self.norm is not None and f"norm {self.norm:.5g}; {self.non_finite:,} non-finite",
            self.distance_to_raw is not None and f"{self.distance_to_raw:.4g} from raw",
        ]
        return [str(remark) for remark in said if remark]


@dataclass
class InputInfo:
    path: str
    format: str
    set: str
    location: str
    step: int | None
    metric: float | None
    stored_profile: str | None
    read: bool
    distance: float | None = None
    outlier: bool = False


@dataclass
class TensorInfo:
    name: str
    stored_name: str
    shape: list[int]
    dtype: str
    action: str
    relative_change: float | None = None


@dataclass
class Statistics:
    newest_norm: float
    norm: float
    distance: float
    rounded_away: float  # of the values that the average moved, the share that rounding put back


@dataclass
class Curves:
    steps: list[float]
    requested: list[float]
    achieved: list[float]


@dataclass
class OutputInfo:
    path: str
    method: str
    value: float | None
    bytes: int
    coefficients: list[float]  # one per input
    fit_error: OnDemand[float | None] = OnDemand()
    statistics: OnDemand[Statistics | None] = OnDemand()
    curves: OnDemand[Curves | None] = OnDemand()
    tensors: OnDemand[list[TensorInfo]] = OnDemand()

    def __getstate__(self) -> dict[str, Any]:
        return _fields(self)

    @property
    def label(self) -> str:
        return self.method.replace("_", "-") + ("" if self.value is None else f" {self.value:.15g}")


@dataclass(kw_only=True, repr=False)
class Report(Result):
    """Of `average`, `extract-ema` and `watch`."""

    dry_run: bool
    trainer: str | None
    clock: str
    clock_unit: str
    sets: list[SetInfo]  # of the newest input
    inputs: list[InputInfo]
    outputs: list[OutputInfo]
    device: str | None
    bytes_read: int
    seconds: float
    left_out: list[LeftOut]

    def __repr__(self) -> str:
        outputs = listing((output.path for output in self.outputs), 3)
        return f"<Report of {self.command}: {counted(len(self.inputs), 'input')} to {outputs}{self._remarks()}>"


@dataclass
class StoredTensor:
    set: str
    name: str
    stored_name: str
    shape: list[int]
    dtype: str
    norm: float | None = None
    non_finite: int | None = None


@dataclass
class CheckpointInfo:
    path: str
    format: str
    trainer: str | None
    bytes: int
    step: int | None
    epoch: float | None
    metrics: dict[str, float]
    sets: list[SetInfo]
    other_bytes: dict[str, int]  # what else takes the space, by top-level entry
    inert_classes: list[str]
    recipe: dict[str, Any] | None
    next_command: str | None
    tensors: list[StoredTensor] = field(default_factory=list)


@dataclass
class Member:
    path: str
    step: int | None
    gap: int | None
    sets: list[str]


@dataclass
class StoredAverage:
    set: str
    profile: str | None  # in words; None if it is neither recorded nor measurable
    origin: str | None  # recorded or measured
    decay: float | None  # the cap, if there is a warm-up


@dataclass
class SeriesInfo:
    clock: str
    members: list[Member]
    problems: list[str]  # what would stop `average`
    next_command: str | None
    averages: list[StoredAverage] = field(default_factory=list)


@dataclass(kw_only=True, repr=False)
class Inspection(Result):
    checkpoint: CheckpointInfo  # the only one, or the newest of a series
    series: SeriesInfo | None
    decisions: list[Decision]
    left_out: list[LeftOut]

    def __repr__(self) -> str:
        series = f", the newest of {len(self.series.members):,}" if self.series else ""
        sets = listing(weights.name for weights in self.checkpoint.sets)
        return f"<Inspection of {self.checkpoint.path}{series}: {sets or 'no weights'}{self._remarks()}>"


@dataclass
class Candidate:
    name: str
    value: float | None
    last: int | None
    score: float | None
    gain: float | None  # over the baseline; positive is better
    error: str | None
    kept: bool = False
    line: str | None = None  # of the command's output, from which the score was read
    reused: bool = False  # from an earlier run, under --resume


@dataclass(kw_only=True, repr=False)
class Tuning(Result):
    minimize: bool
    baseline: Candidate
    stored: list[Candidate]  # the averages that the trainer kept
    candidates: list[Candidate]
    best: Candidate
    report: Report  # of the average that was kept

    def __repr__(self) -> str:
        best = f"{self.best.name} scored {self.best.score:.6g}"
        return f"<Tuning of {counted(len(self.candidates), 'candidate')}: {best}{self._remarks()}>"
