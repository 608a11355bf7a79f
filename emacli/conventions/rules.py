"""The general rules, which turn a checkpoint's groups of tensors into named weight sets."""

import math
import re
from collections.abc import Sequence
from heapq import nlargest
from typing import Any

from emacli.conventions.groups import Group, Path, find_groups
from emacli.conventions.hints import Hints
from emacli.conventions.holders import LIVE_NAMES, Holder, is_shadow_name, split_twins
from emacli.conventions.names import (
    is_average_name,
    is_statistic_name,
    twin_name,
    unwrapped,
)
from emacli.conventions.pairing import pair
from emacli.conventions.sets import NOT_STARTED, STEP_COUNTERS, WeightSet, plain_set
from emacli.records import Checkpoint, byte_count

MODEL_NAMES = re.compile(r"(model|net|network|module)(_?state(_?dict)?|_weights)?|state_dict|params|weights")
MOST_GROUPS = 1000  # the rules compare every pair, so of a long log of tensors only the largest are weighed
STASHES = {"collected_params", "temp_stored_params", "backup"}


def name_sets(checkpoint: Checkpoint, hints: Hints, frozen: Sequence[str] = ()) -> list[WeightSet]:
    where, tree = checkpoint.place.path, checkpoint.tree
    plain, averages = _sorted_groups(find_groups(where, tree), hints)
    models: list[WeightSet] = []
    orphans: set[str] = set()  # an `X_ema` without an `X` is listed among the raw weights too
    pairs: list[tuple[Holder, WeightSet | None]] = []
    for group in _likely_models(plain, averages):
        model = plain_set(where, group)
        model.tensors, holders = split_twins(group, model.tensors)
        if holders:
            orphans |= {name for holder in holders for name in holder.stored.values()} & model.tensors.keys()
            _drop_online_prefix(model, holders)
        models.append(model)
        pairs += [(holder, model) for holder in holders]
    main = _main_model(models, checkpoint.main)
    if hints.only_average and main and not pairs:
        main.name, main.stored = "ema", {name: main.wrapped.get(name, name) for name in main.tensors}
        main.problem = main.problem or _not_started(main, hints)
        return [main]
    for group in averages:
        holder, partner = pair(checkpoint, group, models, main, hints, frozen)
        if holder.tensors:
            pairs.append((holder, partner))
    partners = {partner for _, partner in pairs}
    if main is None and len(partners) == 1:
        main = partners.pop()  # of a generator and a discriminator, the one that has an average

    pairs.sort(key=lambda pair: pair[0].rank)
    sets = [_average_set(holder, partner, orphans, hints) for holder, partner in pairs]
    taken = 0
    for average, (holder, partner) in zip(sets, pairs, strict=True):
        if partner is main:
            taken = max(int(holder.rank), taken + 1)
            average.name = "ema" if taken == 1 else f"ema{taken}"
    if main is not None:
        main.name = "raw"
        main.twins = {twin for holder, partner in pairs if partner is main for twin in holder.twins}
        if hints.swapped and (average_set := next((s for s in sets if s.name == "ema"), None)):
            _swap(main, average_set, known=hints.swapped is True)
    return [model for model in models if model.tensors or model.problem] + sets


def _sorted_groups(groups: list[Group], hints: Hints) -> tuple[list[Group], list[Group]]:
    """Those that may be raw weights, and those that are averages."""
    groups = [group for group in groups if not STASHES.intersection(group.path[-1:])]
    if len(groups) > MOST_GROUPS:
        largest = set(nlargest(MOST_GROUPS, groups, key=lambda group: sum(map(byte_count, group.tensors.values()))))
        groups = [group for group in groups if group in largest]
    if hints.averages is not None:
        averages = [group for group in groups if group.path in hints.averages]
        plain = [group for group in groups if not (group.is_average or group.nameless or group in averages)]
        if hints.merged and averages:
            tensors = {name: tensor for group in averages for name, tensor in group.tensors.items()}
            averages = [Group(averages[0].path[:-1], tensors)]
        return plain, averages
    averages = [group for group in groups if group.is_average or "n_averaged" in group.tensors]
    plain = [group for group in groups if not group.nameless and group not in averages]
    averages = [group for group in averages if not _is_statistic(group, plain)]
    if not averages:
        return plain, []
    # An EMA class often keeps the live model too, as `ema.model` beside `ema.shadow`.
    shadowing = {group.path[:-1] for group in averages if group.path and is_shadow_name(str(group.path[-1]))}
    live = [g for g in averages if g.path and g.path[-1] in LIVE_NAMES and g.path[:-1] in shadowing]
    plain = plain or live
    raw = {tensor.identity for group in plain for tensor in group.tensors.values()}
    averages = [
        g for g in averages if g not in live and not (g.tensors and all(t.identity in raw for t in g.tensors.values()))
    ]
    return _joined_parts(plain, averages)


def _is_statistic(group: Group, plain: list[Group]) -> bool:
    marked = [(depth, str(key)) for depth, key in enumerate(group.path) if is_average_name(str(key))]
    twins = [(*group.path[:depth], twin_name(key)) for depth, key in marked if is_statistic_name(key)]
    return any(all(other.path[: len(twin)] != twin for other in plain) for twin in twins)


def _joined_parts(plain: list[Group], averages: list[Group]) -> tuple[list[Group], list[Group]]:
    """`ema: {enc, dec}` beside `model: {enc, dec}` is one average of one model in two parts."""

    def families(groups: list[Group]) -> dict[Path, dict[Any, Group]]:
        found: dict[Path, dict[Any, Group]] = {}
        for group in groups:
            if len(group.path) > 1 and isinstance(group.path[-1], str) and not is_average_name(group.path[-1]):
                found.setdefault(group.path[:-1], {})[group.path[-1]] = group
        return found

    def joined(groups: list[Group], parent: Path, parts: dict[Any, Group]) -> list[Group]:
        tensors = {
            f"{key}.{name}": t
            for key, part in parts.items()
            for name, t in zip(unwrapped(part.tensors), part.tensors.values(), strict=True)
        }
        others = {f"{key}.{name}": value for key, part in parts.items() for name, value in part.others.items()}
        return [Group(parent, tensors, others), *(group for group in groups if group not in parts.values())]

    models = families(plain)
    for parent, parts in families(averages).items():
        twin = next((path for path, own in models.items() if len(own) > 1 and parts.keys() <= own.keys()), None)
        if twin and len(parts) > 1:
            averages, plain = (
                joined(averages, parent, parts),
                joined([g for g in plain if g.path != twin], twin, models[twin]),
            )
    return plain, averages


def _likely_models(groups: list[Group], averages: list[Group]) -> list[Group]:
    """Leave out stray tensors, such as a loss saved beside the state dict, and repeats of one state dict."""

    def is_dotted(group: Group) -> bool:
        return any("." in name for name in group.tensors)

    def is_stray(group: Group) -> bool:
        others = [other for other in groups + averages if other is not group]
        if not others or is_dotted(group) or _has_model_name(group) or not group.tensors:
            return False
        if any(group.tensors.keys() & average.tensors.keys() for average in averages):
            return False
        inner = [other for other in others if other.path[: len(group.path)] == group.path]
        scalars = all(math.prod(tensor.shape) == 1 for tensor in group.tensors.values())
        if scalars and (inner or any(is_dotted(other) or _has_model_name(other) for other in others)):
            return True
        return any(is_dotted(other) or _has_model_name(other) for other in inner)

    likely = [group for group in groups if not is_stray(group)]
    if len(likely) < 2:
        return likely
    contents = {tuple((name, t.identity) for name, t in group.tensors.items()): group for group in reversed(likely)}
    return [group for group in likely if group in contents.values()]


def _has_model_name(group: Group) -> bool:
    return bool(group.path and MODEL_NAMES.fullmatch(str(group.path[-1])))


def _main_model(models: list[WeightSet], entry: str | None) -> WeightSet | None:
    models = [model for model in models if model.group.path[:1] == (entry,)] or models
    named = [model for model in models if _has_model_name(model.group)]
    depth = min((len(model.group.path) for model in named), default=0)
    best = [model for model in named if len(model.group.path) == depth] or models
    return best[0] if len(best) == 1 else None


def _drop_online_prefix(model: WeightSet, holders: list[Holder]) -> None:
    prefix = "online_model."
    if model.tensors and all(name.startswith(prefix) for name in model.tensors):
        model.tensors = {name.removeprefix(prefix): tensor for name, tensor in model.tensors.items()}
        model.location = f"{model.location}.{prefix}*".lstrip(".")
        for holder in holders:
            holder.rename({name.removeprefix(prefix): name for name in holder.tensors})


def _average_set(holder: Holder, model: WeightSet | None, orphans: set[str], hints: Hints) -> WeightSet:
    raw = model.tensors if model and not holder.problem else {}
    if orphans:
        raw = {name: tensor for name, tensor in raw.items() if name not in orphans}
    tensors, stored = raw | holder.tensors, holder.stored
    if len(holder.tensors) < len(tensors):
        # An average lists a tied weight once, but the model loads it under each name.
        tracked = {raw[name].identity: name for name in holder.tensors if name in raw}
        for name in raw.keys() - holder.tensors.keys():
            if math.prod(raw[name].shape) and (twin := tracked.get(raw[name].identity)):
                tensors[name], stored[name] = tensors[twin], stored[twin]
    average = WeightSet(holder.location, holder.location, tensors, model.group if model else Group(()), stored=stored)
    average.wrapped, average.twins, average.facts = model.wrapped if model else {}, holder.twins, holder.facts
    average.shadows = model.location if model else None
    average.problem = holder.problem or (model.problem if model else None) or _not_started(average, hints)
    return average


def _not_started(average: WeightSet, hints: Hints) -> str | None:
    updates = average.fact("initted", "n_averaged", "steps", "count", *STEP_COUNTERS)
    return NOT_STARTED if updates == 0 or not hints.started else None


def _swap(raw: WeightSet, average: WeightSet, known: bool) -> None:
    if not known:
        raw.name, average.name, average.stored = raw.location, average.location, None
        return
    raw.tensors, average.tensors = average.tensors, raw.tensors
    raw.location, average.location = average.location, raw.location
    average.stored = {name: average.wrapped.get(name, name) for name in average.stored or () if name in average.tensors}
    raw.swapped = average.swapped = True
    if average.problem != NOT_STARTED:
        raw.problem = average.problem
