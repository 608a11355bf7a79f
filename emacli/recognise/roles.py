"""Sorts a save's groups of tensors into networks, averages and the rest. Every group gets a role or a reason."""

import math
from collections.abc import Iterator
from heapq import nlargest
from typing import Any, NamedTuple

from emacli.recognise import words
from emacli.recognise.explanation import NAME, STRUCTURE, Exclusion, Explanation
from emacli.recognise.facts import Path
from emacli.recognise.groups import Group, find_groups
from emacli.recognise.holders import is_running_statistic, is_shadow_name
from emacli.recognise.traits import Traits
from emacli.recognise.words import WORDS
from emacli.tensors.names import unwrapped
from emacli.tensors.records import Checkpoint, byte_count

MOST_GROUPS = 1000  # the rules compare every pair, so of a long log of tensors only the largest are weighed
Verdicts = Iterator[tuple[Group, Exclusion]]


def _because(reason: str, strength: Any = STRUCTURE) -> Exclusion:
    return Exclusion(reason, strength, is_weights=False, tell="nobody")


class Roles(NamedTuple):
    networks: list[Group]
    averages: list[Group]
    loose: list[Group]  # float tensors that may be trained, though they are no network


def sort_groups(checkpoint: Checkpoint, traits: Traits, explanation: Explanation) -> Roles:
    where = checkpoint.place.path
    groups, optimizers = find_groups(where, checkpoint.tree)
    explanation.leave_out((f"{where}: {location}" for location in optimizers[:5]), _because("an optimizer's state"))
    if len(groups) > MOST_GROUPS:
        largest = set(nlargest(MOST_GROUPS, groups, key=lambda group: sum(map(byte_count, group.tensors.values()))))
        groups = [group for group in groups if group in largest]

    def without(candidates: list[Group], verdicts: Verdicts) -> list[Group]:
        reasons = dict(verdicts)
        for group, exclusion in reasons.items():
            explanation.leave_out([f"{where}: {group.location}"], exclusion)
        return [group for group in candidates if group not in reasons]

    averages = [group for group in groups if _is_average(group, traits)]
    rest = [group for group in groups if group not in averages]
    rest = without(rest, _not_networks(rest, traits))
    live = _live_models(averages)
    rest, averages = rest or live, [group for group in averages if group not in live]
    if traits.ema is None:
        averages = without(averages, _not_averages(averages, rest))
    elif len(averages) > 1:
        averages = [Group(averages[0].path[:-1], {n: t for group in averages for n, t in group.tensors.items()})]
    networks, averages = _joined_parts(rest, averages)
    networks = without(networks, _repeats(networks))
    strays = [g for g in networks if g.path != traits.raw and (g.is_state or _is_stray(g, networks + averages))]
    loose = [own for group in strays if (own := _trainable_part(group)).tensors]
    without([], ((g, _because("counters or scores")) for g in strays if all(own.path != g.path for own in loose)))
    return Roles([group for group in networks if group not in strays], averages, loose)


def _is_average(group: Group, traits: Traits) -> bool:
    if traits.ema is not None or group.path == traits.raw:
        return group.path in (traits.ema or ())
    return group.is_average or "n_averaged" in group.tensors


def _not_networks(groups: list[Group], traits: Traits) -> Verdicts:
    for group in (group for group in groups if group.path != traits.raw):
        has_layers = any(name.endswith((".weight", ".bias")) for name in group.tensors)
        if group.is_average:
            yield group, _because(f"{traits.trainer} keeps its average elsewhere", traits.strength)
        elif group.nameless:
            yield group, _because("a list of tensors without names")
        elif group.is_state and not (has_layers and not any(words.has(key, "optimizer") for key in group.path)):
            yield group, _because("training state, by its name", NAME)
        elif _is_stale(group) and any(not _is_stale(other) and _mirror(group, other) for other in groups):
            yield group, _because("an earlier copy of a network, by its name", NAME)


def _is_stale(group: Group) -> bool:
    return any(words.has(key, "stale") for key in group.path)


def _mirror(a: Group, b: Group) -> bool:
    return set(unwrapped(a.tensors)) == set(unwrapped(b.tensors))


def _live_models(averages: list[Group]) -> list[Group]:
    """An EMA class often keeps the live model too, as `ema.model` beside `ema.shadow`."""
    shadowing = {group.path[:-1] for group in averages if group.path and is_shadow_name(str(group.path[-1]))}
    return [g for g in averages if g.path and g.path[-1] in WORDS["live"] and g.path[:-1] in shadowing]


def _not_averages(averages: list[Group], networks: list[Group]) -> Verdicts:
    raw = {tensor.identity for group in networks for tensor in group.tensors.values()} if averages else set()
    for group in averages:
        marks = {depth: str(key) for depth, key in enumerate(group.path) if words.is_average_name(str(key))}
        twins = [(*group.path[:depth], words.twin_name(key)) for depth, key in marks.items()]
        has_twin = any(other.path[: len(twin)] == twin for twin in twins for other in networks)
        alike = next((other.tensors for other in networks if other.tensors.keys() & group.tensors.keys()), {})
        if group.tensors and all(tensor.identity in raw for tensor in group.tensors.values()):
            yield group, _because("another name for the raw weights")
        elif marks and len(group.path) - 1 not in marks and words.has(group.path[-1], "stale"):
            yield group, _because("an EMA class's stash of the raw weights", NAME)
        elif marks and not has_twin and all(is_running_statistic(key, group.tensors, alike) for key in marks.values()):
            yield group, _because("a running statistic, and not an average of the weights")


def _joined_parts(networks: list[Group], averages: list[Group]) -> tuple[list[Group], list[Group]]:
    """`model: {enc, dec}` is one network in two parts, and `ema: {enc, dec}` beside it is its average."""

    def families(groups: list[Group]) -> dict[Path, dict[Any, Group]]:
        found: dict[Path, dict[Any, Group]] = {}
        for group in groups:
            if len(group.path) > 1 and isinstance(group.path[-1], str) and not words.is_average_name(group.path[-1]):
                found.setdefault(group.path[:-1], {})[group.path[-1]] = group
        return {parent: parts for parent, parts in found.items() if len(parts) > 1}

    def joined(groups: list[Group], parent: Path, parts: dict[Any, Group]) -> list[Group]:
        whole = next((Group(parent, dict(g.tensors)) for g in groups if g.path == parent), Group(parent))
        for key, part in parts.items():
            whole.tensors |= dict(
                zip((f"{key}.{n}" for n in unwrapped(part.tensors)), part.tensors.values(), strict=True)
            )
            whole.others |= {f"{key}.{name}": value for name, value in part.others.items()}
        return [whole, *(group for group in groups if group not in parts.values() and group.path != parent)]

    shadows = families(averages)
    for parent, parts in families(networks).items():
        own = {path: shadow for path, shadow in shadows.items() if shadow.keys() <= parts.keys()}
        has_lead = any(map(words.is_model_name, parts))
        if own or (words.is_model_name(parent[-1]) and not has_lead and any(p.is_dotted for p in parts.values())):
            networks = joined(networks, parent, parts)
            for path, shadow in own.items():
                averages = joined(averages, path, shadow)
    return networks, averages


def _repeats(networks: list[Group]) -> Verdicts:
    seen: dict[object, Group] = {}
    for group in sorted(networks, key=lambda group: not group.has_model_name) if len(networks) > 1 else ():
        first = seen.setdefault(tuple((name, t.identity) for name, t in group.tensors.items()), group)
        if first is not group and group.tensors:
            yield group, _because(f"another name for {first.location}")


def _is_stray(group: Group, groups: list[Group]) -> bool:
    """Whether it is a few tensors beside the state dict, such as a loss."""
    others = [other for other in groups if other is not group and not (other.is_state and not other.is_average)]
    if not others or group.is_dotted or group.has_model_name or not group.tensors:
        return False
    if any(other.is_average and group.tensors.keys() & other.tensors.keys() for other in others):
        return False
    inner = [other for other in others if other.path[: len(group.path)] == group.path]
    if all(math.prod(tensor.shape) == 1 or not tensor.dtype.averages for tensor in group.tensors.values()):
        return bool(inner) or any(other.is_dotted or other.has_model_name for other in others)
    return any(other.is_dotted or other.has_model_name for other in inner)


def _trainable_part(group: Group) -> Group:
    """Less integers, and what is named as a log or as training state. A scalar may be trained, as `logit_scale` is."""
    logs = ("statistic", "lower_is_better", "higher_is_better", "score", "training_state")
    counters = (*logs, "step", "epoch", "amount", "setting", "best", "average_counter", "average", "tally")

    def is_trained(name: str, size: int) -> bool:
        if size > 1:
            return "." in name or not words.has(name, *logs)
        return size == 1 and not group.is_state and not any(words.has(key, *counters) for key in (*group.path, name))

    return Group(
        group.path, {n: t for n, t in group.tensors.items() if t.dtype.averages and is_trained(n, math.prod(t.shape))}
    )
