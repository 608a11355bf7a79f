"""Finds the state dicts in a saved object, and sorts them into networks, averages and training state."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from heapq import nlargest
from typing import Any, NamedTuple

from emacli.base import limits
from emacli.base.errors import EmacliError
from emacli.formats.pieces import is_dtensor
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.explanation import NAME, STRUCTURE, Basis, Exclusion, Explanation
from emacli.recognise.words import WORDS
from emacli.tensors.names import mentions, unwrapped
from emacli.tensors.records import WEIGHT_TYPES, Inert, Mapping, Unreadable, Weight, byte_count, entries, lookup

Path = tuple[Any, ...]
Tensors = dict[str, Weight]

MOST_STATE_DICTS = 1000  # the rules compare every pair, so of a long log of tensors only the largest are weighed
_CONTAINERS = frozenset({dict, Mapping, Inert, list, tuple})


@dataclass(frozen=True, eq=False)
class StateDict:
    """A dict, pickled module or list that directly holds tensors."""

    path: Path
    tensors: Tensors
    others: dict[str, Any] = field(default_factory=dict)  # entries that are not dense tensors
    buffers: frozenset[str] = frozenset()  # known only for a pickled module
    is_list: bool = False  # the keys are positions
    versions: Any = None  # its `_metadata`
    is_training_state: bool = False  # it lies under a name such as `optimizer` or `callbacks`

    @property
    def location(self) -> str:
        return ".".join(map(str, self.path)) or "."

    @property
    def has_average_name(self) -> bool:
        return any(words.is_average_name(str(key)) for key in self.path)

    @property
    def has_model_name(self) -> bool:
        return bool(self.path) and words.is_model_name(self.path[-1])

    @property
    def has_modules(self) -> bool:
        return any("." in name for name in self.tensors)

    @property
    def problem(self) -> str | None:
        """Why it cannot be read."""
        for name, value in self.others.items():
            if _is_unreadable(value):
                kind = value.kind if isinstance(value, Unreadable) else "quantized or per-rank tensor"
                return f"'{name}' is not one dense array ({kind}). Save the model's full, dense state dict"
        return None

    def as_network(self, file: str) -> WeightSet:
        """Its tensors as they are, less wrapper prefixes."""
        tensors, wrapped, names = self.tensors, {}, unwrapped(self.tensors)
        if names != list(tensors):
            wrapped = dict(zip(names, tensors, strict=True))
            tensors = dict(zip(names, tensors.values(), strict=True))
            if len(tensors) < len(names):
                raise EmacliError(f"{file}: two tensors have the same name once wrapper prefixes are dropped")
        extras = {name: value for name, value in self.others.items() if name.endswith("_extra_state")}
        network = WeightSet(self.location, self.location, tensors, self.path, wrapped, extras)
        return replace(network, buffers=self.buffers, versions=self.versions, problem=self.problem)


# Finding them


def find_state_dicts(file: str, tree: Any, explanation: Explanation) -> list[StateDict]:
    """All but those of optimizers, in the order of the file."""
    found, optimizers, seen = [], [], set()
    pending: list[tuple[Any, Path, bool]] = [(tree, (), False)]
    while pending:
        node, path, is_state = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        _check_depth(file, len(path))
        children = _children(node)
        if "param_groups" in children or not WORDS["moment"].keys().isdisjoint(children):
            optimizers.append(".".join(map(str, path)) or ".")
            continue
        state = replace(_state_dict_at(file, node, path), is_training_state=is_state)
        if prefixes := _optimizer_prefixes(state.tensors):
            optimizers += [f"{state.location}.{prefix}*".lstrip(".") for prefix in prefixes]
            state = replace(state, tensors={n: t for n, t in state.tensors.items() if not f"{n}.".startswith(prefixes)})
        if state.tensors or state.problem:
            found.append(state)
        if state.others and not _is_module(node):
            is_model = state.has_model_name or state.has_average_name  # whose parts may be called anything
            pending += [
                (child, (*path, key), is_state or (_is_state_key(key) and not (is_model and _has_layers(child))))
                for key, child in reversed(children.items())
                if type(child) in _CONTAINERS and not is_dtensor(child)
            ]
    explanation.leave_out((f"{file}: {location}" for location in optimizers[:5]), _because("an optimizer's state"))
    if len(found) <= MOST_STATE_DICTS:
        return found
    largest = set(nlargest(MOST_STATE_DICTS, found, key=lambda state: sum(map(byte_count, state.tensors.values()))))
    return [state for state in found if state in largest]


def network_at(file: str, tree: Any, path: str) -> WeightSet | None:
    """The tensors at a dotted path, as they are stored. The path may end inside the tensors' names."""
    node, keys, rest = tree, [], path
    while rest:
        children = dict(enumerate(node)) if type(node) in (list, tuple) else entries(node)
        found = [key for key in children if f"{rest}.".startswith(f"{key}.") and key != ""]
        if not found or "_modules" in children:
            break
        keys.append(key := max(found, key=lambda key: len(str(key))))
        node, rest = children[key], rest[len(str(key)) + 1 :]
    state = _state_dict_at(file, node, tuple(keys), nested=True)
    if rest:
        state = StateDict((*keys, rest), below(state.tensors, rest + "."))
    return state.as_network(file) if state.tensors and not state.is_list else None


def below(tensors: Tensors, prefix: str) -> Tensors:
    """Those under a prefix, by the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _state_dict_at(file: str, root: Any, path: Path, nested: bool = False) -> StateDict:
    """The tensors that a node holds directly or in its submodules. With `nested`, also those in nested dicts."""
    tensors: Tensors = {}
    others: dict[str, Any] = {}
    buffers: set[str] = set()
    visits = 0  # a module may appear under many names, so the walk needs a limit

    def collect(node: Any, prefix: str, depth: int) -> None:
        nonlocal visits
        children, is_module = _children(node), _is_module(node)
        if is_module:
            saved = _persistent_buffers(node)
            buffers.update(f"{prefix}{name}" for name in saved)
            children = entries(children["_parameters"]) | saved | entries(children["_modules"])
        visits += len(children)
        kinds = set(map(type, children.values()))
        _check_depth(file, depth)
        if visits > limits.TENSORS and (depth or kinds & WEIGHT_TYPES):
            raise EmacliError(f"{file}: its weights have more entries than the limit of {limits.TENSORS:,} tensors")
        if not depth and kinds <= WEIGHT_TYPES and set(map(type, children)) == {str}:  # the usual case, in bulk
            tensors.update(children)
            return
        for key, child in children.items():
            if type(child) in WEIGHT_TYPES:
                tensors[f"{prefix}{key}"] = child
            elif (is_module and _is_module(child)) or (nested and _may_hold_weights(key, child)):
                collect(child, f"{prefix}{key}.", depth + 1)
            else:
                others[f"{prefix}{key}"] = child

    collect(root, "", 0)
    versions = root.state.get("_metadata") if isinstance(root, Mapping) and isinstance(root.state, dict) else None
    state = StateDict(path, tensors, others, frozenset(buffers), type(root) in (list, tuple), versions)
    is_flattened_list = tensors and all(map(str.isdigit, tensors)) and state.has_average_name
    return replace(state, is_list=True) if is_flattened_list else state


def _optimizer_prefixes(tensors: Tensors) -> tuple[str, ...]:
    """Megatron keeps `optimizer.state.exp_avg.<name>` among the weights."""
    if not mentions(tensors, *(f".{moment}." for moment in WORDS["moment"])):
        return ()
    prefixes = set()
    for pieces in (name.split(".") for name in tensors):
        if not WORDS["moment"].keys().isdisjoint(pieces):
            depth = next((i for i, piece in enumerate(pieces) if words.has(piece, "optimizer")), len(pieces))
            prefixes.add(".".join(pieces[: depth + 1]) + ".")
    return tuple(sorted(prefixes))


def _children(node: Any) -> dict[Any, Any]:
    if type(node) in (list, tuple):
        return dict(enumerate(node)) if (_CONTAINERS | WEIGHT_TYPES).intersection(map(type, node)) else {}
    return entries(node)


def _is_module(node: Any) -> bool:
    return isinstance(node, Inert) and "_modules" in entries(node) and "_parameters" in entries(node)


def _persistent_buffers(module: Any) -> dict[Any, Any]:
    skipped = lookup(module, "_non_persistent_buffers_set")
    skipped = skipped if isinstance(skipped, list) else []
    return {name: value for name, value in entries(entries(module).get("_buffers")).items() if name not in skipped}


def _is_state_key(key: object) -> bool:
    is_state = words.has(key, "optimizer", "training_state", "bookkeeping") or str(key).endswith("_extra_state")
    return is_state and not words.is_model_name(key) and not re.match(r"model.*and", str(key), re.I)


def _has_layers(node: Any) -> bool:
    return _is_module(node) or any(str(name).endswith(("weight", "bias")) for name in entries(node))


def _may_hold_weights(key: Any, node: Any) -> bool:
    return isinstance(node, dict | Inert) and (not _is_state_key(key) or _has_layers(node))


def _is_unreadable(value: Any) -> bool:
    is_packed = type(value) is tuple and any(isinstance(item, Unreadable) for item in value)
    return isinstance(value, Unreadable) or is_dtensor(value) or is_packed


def _check_depth(file: str, depth: int) -> None:
    if depth > limits.NESTING:
        raise EmacliError(f"{file}: its contents are nested deeper than the limit of {limits.NESTING} levels")


# Sorting them


class Roles(NamedTuple):
    networks: list[StateDict]
    averages: list[StateDict]
    loose: list[StateDict]  # float tensors that may be trained, though they are no network
    left_out: dict[StateDict, Exclusion]


def sort_state_dicts(found: list[StateDict], raw_at: Path | None, ema_at: tuple[Path, ...] | None) -> Roles:
    """Give each a role, or a reason to leave it out. `raw_at` and `ema_at` are what a trainer file states."""
    left_out: dict[StateDict, Exclusion] = {}

    def sift(states: list[StateDict], judge: Callable[[StateDict], Exclusion | None]) -> list[StateDict]:
        left_out.update({state: why for state in states if state.path != raw_at and (why := judge(state))})
        return [state for state in states if state not in left_out]

    if ema_at is None:
        averages = [s for s in found if s.path != raw_at and (s.has_average_name or "n_averaged" in s.tensors)]
    else:
        averages = [state for state in found if state.path in ema_at]
    rest = [state for state in found if state not in averages]
    live = _live_models(averages)
    networks = sift(rest, lambda state: _why_no_network(state, rest)) or live
    averages = [state for state in averages if state not in live]
    if ema_at is None:
        averages = sift(averages, lambda state: _why_no_average(state, networks))
    elif len(averages) > 1:  # parameters and buffers, say
        averages = [StateDict(averages[0].path[:-1], {n: t for s in averages for n, t in s.tensors.items()})]
    networks, averages = _with_parts_joined(networks, averages)
    networks = sift(networks, _aliases(networks).get)
    strays = [s for s in networks if s.path != raw_at and (s.is_training_state or _is_stray(s, networks + averages))]
    loose = {state: trained for state in strays if (trained := _trained_tensors(state))}
    left_out |= {state: _because("counters or scores") for state in strays if state not in loose}
    networks = [state for state in networks if state not in strays]
    return Roles(networks, averages, [StateDict(state.path, loose[state]) for state in loose], left_out)


def is_running_statistic(name: str, tensors: Tensors, raw: Tensors) -> bool:
    """Of an `X_ema` with no `X`: whether its name, or its values beside the raw weights, say that it is no average."""
    if words.is_familiar_average(name):
        return False
    if words.has(name, "statistic"):
        return True
    from emacli.recognise.values import is_far  # which loads NumPy

    return is_far(tensors, raw)


def _because(reason: str, basis: Basis = STRUCTURE) -> Exclusion:
    return Exclusion(reason, basis, is_weights=False, tell="nobody")


def _live_models(averages: list[StateDict]) -> list[StateDict]:
    """An EMA class often keeps the live model too, as `ema.model` beside `ema.shadow`."""
    classes = {state.path[:-1] for state in averages if state.path and words.is_shadow_name(str(state.path[-1]))}
    return [
        state for state in averages if state.path and state.path[-1] in WORDS["live"] and state.path[:-1] in classes
    ]


def _why_no_network(state: StateDict, others: list[StateDict]) -> Exclusion | None:
    def is_stale(candidate: StateDict) -> bool:
        return words.has(candidate.location, "stale", "stash")

    if state.has_average_name:
        return _because("the trainer keeps its average elsewhere")
    if state.is_list:
        return _because("a list of tensors without names")
    if state.is_training_state:
        has_layers = any(name.endswith((".weight", ".bias")) for name in state.tensors)
        if not has_layers or words.has(state.location, "optimizer"):
            return _because("training state, by its name", NAME)
    if is_stale(state):
        names = set(unwrapped(state.tensors))
        if any(not is_stale(other) and set(unwrapped(other.tensors)) == names for other in others):
            return _because("an earlier copy of a network, by its name", NAME)
    return None


def _why_no_average(state: StateDict, networks: list[StateDict]) -> Exclusion | None:
    marks = {depth: str(key) for depth, key in enumerate(state.path) if words.is_average_name(str(key))}
    if not marks:
        return None
    if len(state.path) - 1 not in marks and words.has(state.path[-1], "stale", "stash"):
        return _because("an EMA class's stash of the raw weights", NAME)
    twins = [(*state.path[:depth], words.twin_name(key)) for depth, key in marks.items()]
    if any(network.path[: len(twin)] == twin for twin in twins for network in networks):
        return None
    raw = next((network.tensors for network in networks if network.tensors.keys() & state.tensors.keys()), {})
    if all(is_running_statistic(key, state.tensors, raw) for key in marks.values()):
        return _because("a running statistic, and not an average of the weights")
    return None


def _with_parts_joined(networks: list[StateDict], averages: list[StateDict]) -> tuple[list[StateDict], list[StateDict]]:
    """`model: {enc, dec}` is one network in two parts, and `ema: {enc, dec}` beside it is its average."""
    averages_in_parts = _siblings(averages)
    for parent, parts in _siblings(networks).items():
        shadows = {path: shadow for path, shadow in averages_in_parts.items() if shadow.keys() <= parts.keys()}
        is_model = words.is_model_name(parent[-1]) and not any(map(words.is_model_name, parts))
        if shadows or (is_model and any(part.has_modules for part in parts.values())):
            networks = _joined(networks, parent, parts)
            for path, shadow in shadows.items():
                averages = _joined(averages, path, shadow)
    return networks, averages


def _siblings(states: list[StateDict]) -> dict[Path, dict[str, StateDict]]:
    found: dict[Path, dict[str, StateDict]] = {}
    for state in states:
        if len(state.path) > 1 and isinstance(key := state.path[-1], str) and not words.is_average_name(key):
            found.setdefault(state.path[:-1], {})[key] = state
    return {parent: parts for parent, parts in found.items() if len(parts) > 1}


def _joined(states: list[StateDict], parent: Path, parts: dict[str, StateDict]) -> list[StateDict]:
    tensors = next((dict(state.tensors) for state in states if state.path == parent), {})
    for key, part in parts.items():
        tensors.update(zip((f"{key}.{name}" for name in unwrapped(part.tensors)), part.tensors.values(), strict=True))
    others = {f"{key}.{name}": value for key, part in parts.items() for name, value in part.others.items()}
    rest = [state for state in states if state not in parts.values() and state.path != parent]
    return [StateDict(parent, tensors, others), *rest]


def _aliases(networks: list[StateDict]) -> dict[StateDict, Exclusion]:
    seen: dict[object, StateDict] = {}
    aliases = {}
    for state in sorted(networks, key=lambda state: not state.has_model_name) if len(networks) > 1 else ():
        first = seen.setdefault(tuple((name, tensor.identity) for name, tensor in state.tensors.items()), state)
        if first is not state and state.tensors:
            aliases[state] = _because(f"another name for {first.location}")
    return aliases


def _is_stray(state: StateDict, states: list[StateDict]) -> bool:
    """Whether it is a few tensors beside the model, such as a loss."""
    others = [s for s in states if s is not state and (not s.is_training_state or s.has_average_name)]
    if not others or state.has_modules or state.has_model_name or not state.tensors:
        return False
    if any(other.has_average_name and state.tensors.keys() & other.tensors.keys() for other in others):
        return False
    inner = [other for other in others if other.path[: len(state.path)] == state.path]
    if all(math.prod(tensor.shape) == 1 or not tensor.dtype.averages for tensor in state.tensors.values()):
        return bool(inner) or any(other.has_modules or other.has_model_name for other in others)
    return any(other.has_modules or other.has_model_name for other in inner)


def _trained_tensors(state: StateDict) -> Tensors:
    """Less integers, and what is named as a log or as training state. A scalar may be trained, as `logit_scale` is."""
    logs = ("statistic", "lower_is_better", "higher_is_better", "score", "training_state")
    counters = (*logs, "step", "epoch", "amount", "setting", "best", "average_counter", "average", "tally")

    def is_trained(name: str, size: int) -> bool:
        if size > 1:
            return "." in name or not words.has(name, *logs)
        return size == 1 and not state.is_training_state and not words.has(f"{state.location}.{name}", *counters)

    return {n: t for n, t in state.tensors.items() if t.dtype.averages and is_trained(n, math.prod(t.shape))}
