"""Finds the collections of tensors in a saved object, and sets the training state apart."""

import re
from dataclasses import dataclass, field
from typing import Any

from emacli.base import limits
from emacli.base.errors import EmacliError
from emacli.formats.pieces import is_dtensor
from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.facts import Path
from emacli.recognise.words import WORDS
from emacli.tensors.names import mentions, unwrapped
from emacli.tensors.records import WEIGHT_TYPES, Inert, Mapping, Unreadable, Weight, entries, lookup

_CONTAINERS = frozenset({dict, Mapping, Inert, list, tuple})


@dataclass(eq=False)
class Group:
    path: Path
    tensors: dict[str, Weight] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # entries that are not dense tensors
    buffers: set[str] = field(default_factory=set)  # known only for a pickled module
    nameless: bool = False  # a list; the keys are positions
    versions: Any = None  # the state dict's `_metadata`
    is_state: bool = False  # it lies under a name such as `optimizer` or `callbacks`

    @property
    def location(self) -> str:
        return ".".join(map(str, self.path)) or "."

    @property
    def is_average(self) -> bool:
        return any(words.is_average_name(str(key)) for key in self.path)

    @property
    def is_dotted(self) -> bool:
        return any("." in name for name in self.tensors)

    @property
    def has_model_name(self) -> bool:
        return bool(self.path) and words.is_model_name(self.path[-1])


def find_groups(where: str, tree: Any) -> tuple[list[Group], list[str]]:
    """Every dict, module or list that directly holds tensors, and where the optimizers are."""
    groups, optimizers, seen = [], [], set()
    pending: list[tuple[Any, Path, bool]] = [(tree, (), False)]
    while pending:
        node, path, is_state = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        _check_depth(where, len(path))
        children = _children(node)
        if "param_groups" in children or not WORDS["moment"].keys().isdisjoint(children):
            optimizers.append(".".join(map(str, path)) or ".")
            continue
        group = group_at(where, node, path)
        group.is_state = is_state
        optimizers += _take_flat_optimizers(group)
        if group.tensors or any(map(is_unreadable, group.others.values())):
            groups.append(group)
        if group.others and not _is_module(node):
            is_model = group.has_model_name or group.is_average  # whose parts may be called anything
            pending += [
                (child, (*path, key), is_state or (is_state_key(key) and not (is_model and _has_layers(child))))
                for key, child in reversed(children.items())
                if type(child) in _CONTAINERS and not is_dtensor(child)
            ]
    return groups, optimizers


def is_state_key(key: object) -> bool:
    is_state = words.has(key, "optimizer", "training_state", "bookkeeping") or str(key).endswith("_extra_state")
    return is_state and not words.is_model_name(key) and not (words.split(str(key))[0] == "model" and "and" in str(key))


def _has_layers(node: Any) -> bool:
    return _is_module(node) or any(str(name).endswith(("weight", "bias")) for name in entries(node))


def _take_flat_optimizers(group: Group) -> list[str]:
    """Megatron keeps `optimizer.state.exp_avg.<name>` among the weights."""
    if not mentions(group.tensors, *(f".{moment}." for moment in WORDS["moment"])):
        return []
    prefixes = set()
    for name in group.tensors:
        pieces = name.split(".")
        if not WORDS["moment"].keys().isdisjoint(pieces):
            depth = next((i for i, piece in enumerate(pieces) if words.has(piece, "optimizer")), len(pieces))
            prefixes.add(".".join(pieces[: depth + 1]) + ".")
    starts = tuple(prefixes)
    group.tensors = {name: tensor for name, tensor in group.tensors.items() if not f"{name}.".startswith(starts)}
    return [re.sub(r"^\.+", "", f"{group.location}.{prefix}*") for prefix in sorted(prefixes)]


def group_at(where: str, node: Any, path: Path, deep: bool = False) -> Group:
    """The tensors that a node holds: directly, or with `deep` also in nested dicts, under dotted names."""
    group = Group(path, nameless=type(node) in (list, tuple))
    if isinstance(node, Mapping) and isinstance(node.state, dict):
        group.versions = node.state.get("_metadata")
    _collect(where, group, node, "", 0, deep, visits=0)
    # Flattened formats store a list as a dict of positions.
    group.nameless |= bool(group.tensors) and group.is_average and all(map(str.isdigit, group.tensors))
    return group


def _collect(where: str, group: Group, node: Any, prefix: str, depth: int, deep: bool, visits: int) -> int:
    """Returns the entries visited so far. A module may appear under many names, so that count needs a limit."""
    children, is_module = _children(node), _is_module(node)
    if is_module:
        skipped = lookup(node, "_non_persistent_buffers_set")
        skipped = skipped if isinstance(skipped, list) else []
        buffers = {name: value for name, value in entries(children.get("_buffers")).items() if name not in skipped}
        group.buffers.update(prefix + str(name) for name in buffers)
        children = entries(children["_parameters"]) | buffers | entries(children["_modules"])
    visits += len(children)
    _check_depth(where, depth)
    if visits > limits.TENSORS and (depth or WEIGHT_TYPES.intersection(map(type, children.values()))):
        raise EmacliError(f"{where}: its weights have more entries than the limit of {limits.TENSORS:,} tensors")
    if not depth and WEIGHT_TYPES.issuperset(map(type, children.values())) and set(map(type, children)) == {str}:
        group.tensors = children
        return visits
    for key, child in children.items():
        if type(child) in WEIGHT_TYPES:
            group.tensors[f"{prefix}{key}"] = child
        elif (is_module and _is_module(child)) or (deep and _may_hold_weights(key, child)):
            visits = _collect(where, group, child, f"{prefix}{key}.", depth + 1, deep, visits)
        else:
            group.others[f"{prefix}{key}"] = child
    return visits


def as_network(where: str, group: Group) -> WeightSet:
    """A group's tensors as they are, less wrapper prefixes."""
    tensors, wrapped, names = group.tensors, {}, unwrapped(group.tensors)
    if names != list(tensors):
        tensors, wrapped = dict(zip(names, tensors.values(), strict=True)), dict(zip(names, tensors, strict=True))
        if len(tensors) < len(names):
            raise EmacliError(f"{where}: two tensors have the same name once wrapper prefixes are dropped")
    extras = {name: value for name, value in group.others.items() if name.endswith("_extra_state")}
    return WeightSet(
        *(group.location, group.location, tensors, group.path, wrapped, extras),
        *(frozenset(group.buffers), group.versions),
        problem=unreadable_in(group),
    )


def unreadable_in(group: Group) -> str | None:
    for name, value in group.others.items():
        if is_unreadable(value):
            kind = value.kind if isinstance(value, Unreadable) else "quantized or per-rank tensor"
            return f"'{name}' is not one dense array ({kind}). Save the model's full, dense state dict"
    return None


def network_at(where: str, tree: Any, path: str) -> WeightSet | None:
    """The tensors at a dotted path, as they are stored. The path may end inside the tensors' own names."""
    node, keys, rest = tree, [], path
    while rest:
        children = dict(enumerate(node)) if type(node) in (list, tuple) else entries(node)
        found = [key for key in children if f"{rest}.".startswith(f"{key}.") and key != ""]
        if not found or "_modules" in children:
            break
        keys.append(key := max(found, key=lambda key: len(str(key))))
        node, rest = children[key], rest[len(str(key)) + 1 :]
    group = group_at(where, node, tuple(keys), deep=True)
    if rest:
        below = {n[len(rest) + 1 :]: t for n, t in group.tensors.items() if n.startswith(rest + ".")}
        group = Group((*keys, rest), below)
    return as_network(where, group) if group.tensors and not group.nameless else None


def is_unreadable(value: Any) -> bool:
    packed = type(value) is tuple and any(isinstance(item, Unreadable) for item in value)
    return isinstance(value, Unreadable) or is_dtensor(value) or packed


def _children(node: Any) -> dict[Any, Any]:
    if type(node) in (list, tuple):
        interesting = (_CONTAINERS | WEIGHT_TYPES).intersection(map(type, node))
        return dict(enumerate(node)) if interesting else {}
    return entries(node)


def _is_module(node: Any) -> bool:
    return isinstance(node, Inert) and "_modules" in entries(node) and "_parameters" in entries(node)


def _may_hold_weights(key: Any, node: Any) -> bool:
    return isinstance(node, dict | Inert) and (not is_state_key(key) or _has_layers(node))


def _check_depth(where: str, depth: int) -> None:
    if depth > limits.NESTING:
        raise EmacliError(f"{where}: its contents are nested deeper than the limit of {limits.NESTING} levels")
