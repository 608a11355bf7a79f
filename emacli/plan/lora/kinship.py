"""Whether adapters of one form are saves of one run, whose factors can be averaged one by one."""

import math
import os
import re
from collections.abc import Sequence

import numpy as np

from emacli.manifest import Manifest
from emacli.plan.lora.adapter import Adapter
from emacli.plan.lora.arithmetic import values_of
from emacli.profiles.schedules import Floats
from emacli.tensors.gather import same_values

MODULES, VALUES = 4, 1024  # a sample takes so many values of each factor of so many modules
MOST_SAVES = 32  # of a series, the newest
FEWEST_VALUES = 64  # with fewer, the values cannot overrule a series
# Cosines. Factors from another seed have 0, give or take one over the root of the sample's size.
SAME_START, SAME_PATH, DEVIATIONS, HIGHEST_BAR = 0.1, 0.3, 3, 0.9


def is_series(adapters: Sequence[Adapter], manifest: Manifest) -> bool:
    """Whether their steps and names present them as one run's."""
    inputs, clock = [adapter.input for adapter in adapters], manifest.clock
    sessions = {input.adapter.get("session") for input in inputs}
    if len(sessions) > 1 or clock.origin == "position" or len({input.step for input in inputs}) < len(inputs):
        return False
    if None not in sessions:
        return True
    paths = [os.path.abspath(input.path).split(os.sep) for input in inputs]
    varying = [names for names in zip(*paths, strict=False) if len(set(names)) > 1]
    if len(varying) > 1 or clock.unit == "numbers":  # `task1` and `task2` count nothing
        return False
    is_found = manifest.typed is None  # in a run folder, whose final model may have any name
    return is_found or all(len({re.sub(r"\d+", "", name) for name in names}) == 1 for names in varying)


def are_related(adapters: Sequence[Adapter], in_series: bool) -> bool:
    """A series need only show a common start, in any one factor, however far it has moved since.

    Other adapters must be alike in every factor: runs with one seed share their A, and learn different Bs.
    """
    if not in_series:
        return all(_are_linked(rows, SAME_PATH) for rows in _samples(adapters))
    samples = [rows for rows in _samples(adapters[-MOST_SAVES:]) if rows.shape[1] >= FEWEST_VALUES]
    return not samples or any(_are_linked(rows, SAME_START) for rows in samples)


def share_their_down_factors(adapters: Sequence[Adapter]) -> bool:
    """Where A was frozen, the update is linear in B, so the average of the factors is exact."""
    *others, newest = adapters
    return all(
        "down" in module.parts
        and not module.variant
        and all(same_values(other.part(key, "down"), newest.part(key, "down")) for other in others)
        for key, module in newest.modules.items()
    )


def _samples(adapters: Sequence[Adapter]) -> list[Floats]:
    """For each kind of factor, a row of length 1 per adapter. One that is still zero says nothing, and is left out."""
    by_role: dict[str, list[str]] = {}
    for module in adapters[-1].modules.values():
        for role, name in module.parts.items():
            tensor = adapters[-1].tensor(name)
            if len(tensor.shape) > 1 and tensor.dtype.kind == "float" and role != "dora_scale":  # norms are all alike
                by_role.setdefault(role, []).append(name)
    samples = []
    for names in by_role.values():
        spread = names[:: math.ceil(len(names) / MODULES)]
        rows = np.array([np.concatenate([_head(adapter, name) for name in spread]) for adapter in adapters])
        lengths = np.linalg.norm(rows, axis=1)
        samples.append(rows[lengths > 0] / lengths[lengths > 0, None])
    return [rows for rows in samples if len(rows) > 1]


def _head(adapter: Adapter, name: str) -> Floats:
    with np.errstate(invalid="ignore"):
        values = values_of(adapter.tensor(name), VALUES).astype(np.float64)
    return np.nan_to_num(values, posinf=0, neginf=0)  # the average itself will name those


def _are_linked(rows: Floats, bar: float) -> bool:
    """Whether a chain of similar rows joins them all, as it joins the first save of a long run to the last."""
    alike = rows @ rows.T > min(HIGHEST_BAR, max(bar, DEVIATIONS / math.sqrt(rows.shape[1])))
    reached = alike[-1]
    while (further := alike[reached].any(axis=0)).sum() > reached.sum():
        reached = further
    return bool(reached.all())
