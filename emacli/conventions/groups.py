"""Finds the collections of tensors in a saved object."""

import re
from dataclasses import dataclass, field
from typing import Any

from emacli import limits
from emacli.conventions.names import is_average_name
from emacli.errors import EmacliError
from emacli.formats.files import stem
from emacli.formats.pieces import is_dtensor
from emacli.records import WEIGHT_TYPES, Checkpoint, Inert, Mapping, Unreadable, Weight, entries, lookup

Path = tuple[Any, ...]

# Below these, only an entry that is named as an average can be weights.
NOT_WEIGHTS = re.compile(
    r"(.*_)?(opt|optim|optimi[sz]ers?|schedulers?|scaler|rng|random|callbacks|loops|dataloader|sampler|metrics)"
    r"(_.*|[A-Z\d]\w*)?|message_hub|train_state|hyper_parameters|hparams|cfg|config|args|criterion|.*_extra_state"
)
_CONTAINERS = frozenset({dict, Mapping, Inert, list, tuple})


@dataclass(eq=False)
class Group:
    path: Path
    tensors: dict[str, Weight] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # entries that are not dense tensors
    buffers: set[str] = field(default_factory=set)  # known only for a pickled module
    nameless: bool = False  # a list; the keys are positions
    versions: Any = None  # the state dict's `_metadata`

    @property
    def location(self) -> str:
        return ".".join(map(str, self.path)) or "."

    @property
    def is_average(self) -> bool:
        return any(is_average_name(str(key)) for key in self.path)


def find_groups(where: str, tree: Any) -> list[Group]:
    """Every dict, module or list that directly holds tensors, less optimizer and other training state."""
    groups, seen = [], set()
    pending: list[tuple[Any, Path, bool]] = [(tree, (), False)]
    while pending:
        node, path, quiet = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        _check_depth(where, len(path))
        children = _children(node)
        if "param_groups" in children:
            continue
        group = group_at(where, node, path)
        if (group.tensors or any(map(is_unreadable, group.others.values()))) and (not quiet or group.is_average):
            groups.append(group)
        if group.others and not _is_module(node):
            pending += [
                (child, (*path, key), quiet or bool(NOT_WEIGHTS.fullmatch(str(key))))
                for key, child in reversed(children.items())
                if type(child) in _CONTAINERS and not is_dtensor(child)
            ]
    return groups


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


def is_named_as_average(checkpoint: Checkpoint) -> bool:
    """Whether the file's name says EMA, and no entry inside says so too, which would outrank the name."""
    named = is_average_name(stem(checkpoint.place.name))
    return named and not any(is_average_name(str(key)) for key in entries(checkpoint.tree))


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
    return isinstance(node, dict | Inert) and not NOT_WEIGHTS.fullmatch(str(key))


def _check_depth(where: str, depth: int) -> None:
    if depth > limits.NESTING:
        raise EmacliError(f"{where}: its contents are nested deeper than the limit of {limits.NESTING} levels")
