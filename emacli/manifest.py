"""The only way into planning: which tensors go in, at which steps, and why. Whoever has tensors makes one."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from emacli.base.spelling import option
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.names import unwrapped
from emacli.tensors.records import Checkpoint, Weight

if TYPE_CHECKING:  # they load NumPy, which describing one checkpoint does without
    from emacli.profiles.samples import Samples
    from emacli.profiles.schedules import Schedule
    from emacli.tensors.table import Table


@dataclass(frozen=True)
class Decision:
    subject: str
    question: str
    answer: str
    strength: str  # stated, signature, structure or name
    evidence: str
    flag: str  # that overrides it


@dataclass(frozen=True)
class LeftOut:
    subject: str
    reason: str
    strength: str
    is_weights: bool  # and not training state, or a repeat of what went in


@dataclass(frozen=True)
class Ramp:
    """How an average's decay changes with time, as far as its save or its trainer tells."""

    warmup: str = "none"  # as `--warmup` takes it
    is_recorded: bool = False  # the save states all of this; otherwise it is the trainer's default
    every: int | None = None
    min_decay: float = 0.0
    decay: float | None = None  # where the trainer's code fixes it


@dataclass(frozen=True, eq=False)
class WeightSet:
    """The tensors that one network loads."""

    name: str  # `raw`, `ema`, `ema2`, or else its location
    location: str
    tensors: dict[str, Weight]  # by the network's names
    path: tuple[Any, ...] = ()  # of the state dict that those names come from
    wrapped: dict[str, str] = field(default_factory=dict)  # those names with their wrapper prefixes
    extras: dict[str, Any] = field(default_factory=dict)  # its entries that are not tensors
    buffers: frozenset[str] = frozenset()  # known only for a pickled module
    versions: Any = None  # its `_metadata`
    twins: frozenset[str] = frozenset()  # top-level modules that have an `X_ema` beside them
    swapped: bool = False
    problem: str | None = None  # why it cannot be used
    # Of an average:
    stored: dict[str, str] | None = None  # the tensors that it holds itself, and their stored names
    shadows: str | None = None  # the location of its raw weights
    index: int = 0  # 0 for `ema`, 1 for `ema2`, and so on
    step: int | None = None  # of its last update
    decay: float | None = None
    sigma_rel: float | None = None
    ramp: Ramp = Ramp()

    @property
    def own_tensors(self) -> dict[str, Weight]:
        """Less those that an average takes from the raw weights."""
        return {name: self.tensors[name] for name in self.stored or self.tensors}

    @property
    def is_average(self) -> bool:
        return self.stored is not None

    def without_wrappers(self, by_path: dict[Any, Any]) -> dict[str, Any]:
        """Drop from module paths the wrapper prefixes that the tensors' names lost."""
        if not self.wrapped:
            return by_path
        name, stored = next(iter(self.wrapped.items()))
        leading = unwrapped([stored], ())[0].removesuffix(name)
        paths = (path.removeprefix(leading).rstrip(".") for path in unwrapped([f"{own}." for own in by_path], ()))
        return dict(zip(paths, by_path.values(), strict=True))


@dataclass(frozen=True)
class Companion:
    """Another network of the same save. Its tensors are in the snapshots' tables, after `prefix`."""

    prefix: str
    slot: WeightSet  # where a copy of its file takes the average
    folder: str  # its place in a model folder; empty, or ending in a slash
    model_file: Place | None  # if it is written under a standard name
    files: dict[str, Source]  # if its files are copied instead, by their names in the model folder


@dataclass(frozen=True, eq=False)
class Model:
    """What an output takes from the newest snapshot besides values: names, metadata and side files."""

    checkpoint: Checkpoint
    weights: WeightSet
    sets: tuple[WeightSet, ...] = ()
    raw: WeightSet | None = None
    trainer: str | None = None
    needs_bundle: bool = False  # the trainer's loader opens only its own layout
    slots: tuple[WeightSet, ...] = ()  # where a bundle takes the average
    copies: tuple[tuple[str, Weight], ...] = ()  # and where else, such as master weights, by the average's name
    part: str | None = None  # of a save with several, the one that the weights' path begins with
    companions: tuple[Companion, ...] = ()
    model_file: Place | None = None  # the standard weight file or index
    components: dict[str, Place] = field(default_factory=dict)  # those of a pipeline, whose names prefix the keys
    side_files: dict[str, Place] = field(default_factory=dict)  # by their names in a model folder
    earlier_outputs: tuple[Place, ...] = ()  # folders inside the save, which a bundle does not copy
    left_out: tuple[LeftOut, ...] = ()
    decisions: tuple[Decision, ...] = ()

    @property
    def all_slots(self) -> list[tuple[str, WeightSet]]:
        """Those of every network, each with the prefix of its names."""
        return [("", slot) for slot in self.slots] + [(own.prefix, own.slot) for own in self.companions]

    @property
    def buffers(self) -> frozenset[str]:
        return self.weights.buffers.union(own.prefix + name for own in self.companions for name in own.slot.buffers)


@dataclass(frozen=True)
class Recorded:
    """What a term of a recording stands for. Its table holds `scale * (that - the term at index less)`."""

    samples: "Samples | None" = None  # None for raw weights
    less: int | None = None
    scale: float = 1
    first: int = 0  # step of its interval
    has_weight: bool = True  # if not, it only gives an origin, a remainder, or the tensors that are copied
    completes: int | None = None  # the index of the term from which rounding took this


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One weight set of one save: one term of the sum."""

    path: str
    format: str
    name: str
    location: str
    table: "Table"
    step: int | None  # an average may lag its save
    saved_at: int | None
    model: Model  # of the newest save, since a long series cannot keep a description of each
    files: tuple[Source, ...] = ()
    is_average: bool = False
    profile: "Schedule | None" = None  # of a stored average that is to be weighed as one
    statistics: Literal["averaged", "copied", "stale"] = "averaged"  # what that does with BatchNorm's
    noise: float = 0  # its expected squared error, in steps of the weights' drift
    is_alone: bool = True  # its save gives no other snapshot
    metric: float | None = None
    adapter: dict[str, Any] = field(default_factory=dict)  # a LoRA's rank and alpha, where they are stated
    positions: tuple[int, ...] = ()  # on the command line, with those of its repeats
    recorded: Recorded | None = None
    buckets: frozenset[str] = frozenset()  # tensors that repeat its weights in flat buffers, with padding

    @property
    def curve(self) -> "Schedule | Samples | None":
        """How it weighs the steps up to its own. None for raw weights."""
        return self.recorded.samples if self.recorded else self.profile

    @property
    def lacks_trained_weights(self) -> bool:
        """Of a recording's newest term, which has them only at the last save."""
        return self.recorded is not None and not self.recorded.has_weight

    def __str__(self) -> str:
        return self.path if self.is_alone else f"{self.path} ({self.name})"


@dataclass(frozen=True)
class Clock:
    origin: str  # given, rule, recorded, name, epoch or position
    unit: str  # steps, images, epochs, numbers or checkpoints
    shift: int = 0  # 1 for a series that counts from 0

    @property
    def counts_steps(self) -> bool:
        return self.unit in ("steps", "images")

    def __str__(self) -> str:
        words = {
            "given": "steps given by --steps",
            "rule": "steps found by --step-from",
            "recorded": f"{self.unit} recorded in the checkpoints",
            "name": f"{self.unit} in the file names",
            "epoch": "epochs" + (", times --steps-per-epoch" if self.counts_steps else ""),
            "position": "position in the series",
        }
        return words[self.origin] + (", shifted by 1 as they start at 0" if self.shift else "")


POSITION = Clock("position", "checkpoints")


@dataclass(frozen=True, eq=False)
class Manifest:
    snapshots: tuple[Snapshot, ...]  # oldest first
    clock: Clock
    protected: tuple[Source, ...] = ()  # the files of every save seen, used or not; none may be overwritten
    typed: int | None = None  # how many inputs were given, if each names one save
    decisions: tuple[Decision, ...] = ()
    left_out: tuple[LeftOut, ...] = ()


def two_runs(a: object, b: object, step: int | None, are_averages: bool) -> str:
    if are_averages:
        return (
            f"{a} and {b} hold different averages at step {step}. Name one run's files, or give a target such as "
            f"{option('sigma_rel')} and their profiles with {option('stored_sigma_rel')} or {option('stored_decay')}"
        )
    return (
        f"{a} and {b} hold different weights at step {step}, so they are from two runs. Name one run's files. "
        f"For a soup, name the files one by one and use the plain mean or {option('coefficients')}"
    )
