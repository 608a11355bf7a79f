"""Reads the step from an optimizer's state, for saves that record only an epoch, or nothing."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from emacli.base import limits
from emacli.base.errors import EmacliError
from emacli.formats.containers import read_container
from emacli.recognise import words
from emacli.recognise.filenames import read_name
from emacli.recognise.parts import Save
from emacli.tensors.records import Deferred, Inert, Mapping, Sharded, Tensor, entries, number

VISITED = 2000  # containers, the shallowest first; a save may hold a log of millions
SAMPLED = 8  # counters of one optimizer, as each that is a tensor costs a read
_CONTAINERS = frozenset({dict, Mapping, Inert, list, tuple})


def optimizer_step(save: Save) -> float | None:
    """The highest count: a GAN's generator may step less often than its critic, and a layer may be unfrozen late."""
    place = save.checkpoint.place
    sampled = 2 if place.remote else SAMPLED
    counts = list(_counts(save.checkpoint.tree, sampled))
    if not counts and read_name(place.name).step is None:  # a step in the name is not worth opening another file
        files = [file for file in save.states if words.has(file.name, "optimizer") and not file.is_folder]
        for file in files[:2]:  # more than that are one optimizer's ranks
            with suppress(EmacliError, OSError):  # the weights do not depend on it
                counts += _counts(read_container(file).tree, sampled)
    return max(counts, default=None)


def _counts(tree: Any, sampled: int) -> Iterator[float]:
    for optimizer in _optimizers(tree):
        # torch lists parameters in the order of their first step, so the first is among the oldest.
        states = _values(optimizer["state"])
        last = len(states) - 1
        positions = sorted({round(last * at / (sampled - 1)) for at in range(sampled)}) if states else []
        # Apex and Transformer Engine count by group.
        for state in [*(states[at] for at in positions), *_values(optimizer.get("param_groups"))[:sampled]]:
            counter = entries(state).get("step")
            if isinstance(counter, Tensor | Sharded) and counter.dtype.size < 4:
                continue  # bfloat16 stops counting at 256
            if (count := number(counter)) and 0 < count <= limits.STEP and count.is_integer():
                yield count


def _optimizers(tree: Any) -> Iterator[dict[Any, Any]]:
    pending, seen = deque([tree]), {id(tree)}
    while pending:
        node = pending.popleft()
        if "state" in entries(node) and ("param_groups" in entries(node) or _counts_by_parameter(node)):
            yield entries(node)
            continue
        inner = (child for child in _values(node) if type(child) in _CONTAINERS and id(child) not in seen)
        for child in islice(inner, min(VISITED // 10, VISITED - len(seen))):
            seen.add(id(child))
            pending.append(child)


def _counts_by_parameter(node: Any) -> bool:
    """Whether its `state` is a step and moments for each parameter, as in an optimizer that is not torch's."""
    first = entries(next(iter(_values(entries(node)["state"])), None))
    return "step" in first and any(isinstance(value, Tensor) and value.shape for value in first.values())


def _values(node: Any) -> list[Any]:
    node = node.load() if isinstance(node, Deferred) else node
    return list(node if type(node) in (list, tuple) else entries(node).values())
