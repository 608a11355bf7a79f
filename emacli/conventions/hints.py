"""What a trainer's own rule may add to the general rules."""

from dataclasses import dataclass
from typing import Literal

from emacli.conventions.groups import Path


@dataclass(frozen=True)
class Hints:
    trainer: str | None = None
    step: float | None = None
    epoch: float | None = None
    unit: str = "steps"
    # Entries that hold an average, whatever they are called. All others are then ignored.
    averages: tuple[Path, ...] | None = None
    merged: bool = False  # those entries are parts of one average
    submodules: tuple[str, ...] = ()  # prefixes that the average's names are known to be relative to
    mirrors: tuple[Path, ...] = ()  # lower-precision copies of the average, which a bundle must update too
    only_average: bool = False  # what looks like the raw weights is an average, and there is nothing else
    swapped: bool | Literal["unknown"] = False  # the raw-looking entry holds the average, and the reverse
    started: bool = True
    average_step: float | None = None  # when the average was last updated
    decay: float | None = None
    debiased: bool = False  # the stored EMA divides by its own total weight
    sigma_rels: tuple[float, ...] = ()  # stated profiles, one per average
    running_mean: bool = False  # the average is the uniform mean of every step so far
    profile_index: int | None = None  # which of the run's profiles this file holds
    group_sizes: tuple[int, ...] = ()  # a nameless list follows the optimizer's parameter groups
