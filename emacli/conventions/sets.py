"""The general rules, which turn a checkpoint's groups of tensors into named weight sets."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from emacli.conventions.groups import Group, find_groups, group_at, is_unreadable
from emacli.conventions.hints import Hints
from emacli.conventions.holders import Holder, hold, names_are_flattened, split_twins
from emacli.conventions.names import (
    Undecided,
    average_rank,
    is_average_name,
    match_names,
    match_positions,
    twin_name,
    unwrapped,
)
from emacli.errors import EmacliError
from emacli.records import Checkpoint, Unreadable, Weight, entries, lookup, number

MODEL_NAMES = re.compile(r"(model|net|network|module)(_?state(_?dict)?|_weights)?|state_dict|params|weights")
STASHES = {"collected_params", "temp_stored_params", "backup", "online_model"}
STEP_COUNTERS = ("optimization_step", "num_updates", "updates", "current_step", "step")


@dataclass(eq=False)
class WeightSet:
    name: str  # `raw`, `ema`, `ema2`, or else its location
    location: str
    tensors: dict[str, Weight]  # everything that the model loads, by the model's names
    group: Group  # the state dict that those names come from
    wrapped: dict[str, str] = field(default_factory=dict)  # those names with their wrapper prefixes
    stored: dict[str, str] | None = None  # of an average: the tensors that it holds itself, and their stored names
    twins: set[str] = field(default_factory=set)
    swapped: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it cannot be used

    @property
    def is_average(self) -> bool:
        return self.stored is not None

    @property
    def index(self) -> int:
        """0 for `ema`, 1 for `ema2`, and so on."""
        return average_rank(self.name) - 1

    def fact(self, *names: str) -> float | None:
        return next((value for name in names if (value := number(self.facts.get(name))) is not None), None)


def name_sets(checkpoint: Checkpoint, hints: Hints, frozen: Sequence[str] = ()) -> list[WeightSet]:
    where, tree = checkpoint.place.path, checkpoint.tree
    groups = [group for group in find_groups(where, tree) if not STASHES.intersection(group.path[-1:])]
    if hints.averages is None:
        averages = [group for group in groups if group.is_average or "n_averaged" in group.tensors]
    else:
        averages = [group for group in groups if group.path in hints.averages]
    if hints.merged and averages:
        tensors = {name: tensor for group in averages for name, tensor in group.tensors.items()}
        averages = [Group(averages[0].path[:-1], tensors)]
    plain = [g for g in groups if not (g.is_average or g.nameless or g in averages or g.path in (hints.averages or ()))]

    models: list[WeightSet] = []
    pairs: list[tuple[Holder, WeightSet | None]] = []
    for group in _likely_models(plain, averages):
        model = plain_set(where, group)
        model.tensors, holders = split_twins(group, model.tensors)
        if holders:
            _drop_online_prefix(model, holders)
        models.append(model)
        pairs += [(holder, model) for holder in holders]
    main = _main_model(models, checkpoint.main)
    if hints.only_average and main and not pairs:
        main.name, main.stored = "ema", {name: main.wrapped.get(name, name) for name in main.tensors}
        main.problem = main.problem or _not_started(main, hints)
        return [main]
    for group in averages:
        holder, partner = _pair(checkpoint, group, models, main, hints, frozen)
        if holder.tensors:
            pairs.append((holder, partner))
    partners = {partner for _, partner in pairs}
    if main is None and len(partners) == 1:
        main = partners.pop()  # of a generator and a discriminator, the one that has an average

    sets = [_average_set(holder, partner, hints) for holder, partner in sorted(pairs, key=lambda pair: pair[0].rank)]
    taken = 0
    for average, (holder, partner) in zip(sets, sorted(pairs, key=lambda pair: pair[0].rank), strict=True):
        if partner is main:
            taken = max(holder.rank, taken + 1)
            average.name = "ema" if taken == 1 else f"ema{taken}"
    if main is not None:
        main.name = "raw"
        main.twins = {twin for holder, partner in pairs if partner is main for twin in holder.twins}
        if hints.swapped and (average_set := next((s for s in sets if s.name == "ema"), None)):
            _swap(main, average_set, known=hints.swapped is True)
    return [model for model in models if model.tensors or model.problem] + sets


def plain_set(where: str, group: Group) -> WeightSet:
    """A group's tensors as they are, less wrapper prefixes."""
    weights = WeightSet(group.location, group.location, group.tensors, group)
    names = unwrapped(group.tensors)
    if names != list(group.tensors):
        weights.tensors = dict(zip(names, group.tensors.values(), strict=True))
        weights.wrapped = dict(zip(names, group.tensors, strict=True))
        if len(weights.tensors) < len(names):
            raise EmacliError(f"{where}: two tensors have the same name once wrapper prefixes are dropped")
    for name, value in group.others.items():
        if is_unreadable(value):
            kind = value.kind if isinstance(value, Unreadable) else "quantized or per-rank tensor"
            weights.problem = f"'{name}' is not one dense array ({kind}). Save the model's full, dense state dict"
    return weights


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

    if len(groups) > 1000:  # not a checkpoint's layout, and the comparisons above are quadratic
        return groups[:1000]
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


def _pair(
    checkpoint: Checkpoint,
    group: Group,
    models: list[WeightSet],
    main: WeightSet | None,
    hints: Hints,
    frozen: Sequence[str],
) -> tuple[Holder, WeightSet | None]:
    """Find the model that a separately stored average shadows, and give its tensors that model's names."""
    marked = [depth for depth, key in enumerate(group.path) if is_average_name(str(key))]
    depth = marked[0] if marked else len(group.path)
    mark = str(group.path[depth]) if marked else ""
    twin_path = (*group.path[:depth], twin_name(mark), *group.path[depth + 1 :])
    twin = next((model for model in models if model.group.path == twin_path), None)
    usual = twin or main
    holder = hold(group.location, group.tensors, "", average_rank(mark), usual.tensors if usual else ())
    for end in range(len(group.path), depth, -1):  # settings lie in the dicts around the tensors
        holder.facts = entries(lookup(checkpoint.tree, *group.path[:end])) | holder.facts
    holder.facts = {name: value for name, value in holder.facts.items() if name not in holder.tensors}
    holder.facts.setdefault("step", lookup(checkpoint.tree, "ema_step"))
    holder.problem = plain_set(checkpoint.place.path, replace(group, tensors={})).problem
    if not holder.tensors:
        return holder, usual
    try:
        if group.nameless:
            if usual is None or checkpoint.format.endswith("safetensors") or checkpoint.model_file:
                raise Undecided(
                    f"it lists {len(holder.tensors):,} tensors without names, and no state dict in parameter order "
                    "lies beside it. Load it into the model with the trainer's own code, and save that state dict"
                )
            sizes = hints.group_sizes if len(hints.group_sizes) > 1 else ()
            names = match_positions(list(holder.tensors.values()), usual.tensors, frozen, sizes)
            holder.rename(dict(zip(names, holder.tensors, strict=True)))
            return holder, usual
        for candidates in ([usual] if usual else [], [] if twin else [m for m in models if m is not usual]):
            fits = [(model, mapping) for model in candidates if (mapping := _fit(holder, model))]
            if len(fits) == 1:
                holder.rename(fits[0][1])
                return holder, fits[0][0]
        shared = [name for name in holder.tensors if usual and name in usual.tensors]
        if usual and any(usual.tensors[name].shape != holder.tensors[name].shape for name in shared):
            raise Undecided(f"its shapes differ from those in {usual.location}")
        if (usual and not shared) or (not models and holder.facts.get("decay") and names_are_flattened(holder)):
            raise Undecided(f"its names match no raw weights. --source .{group.location} takes it as it is stored")
    except Undecided as reason:
        holder.problem = str(reason)
    return holder, usual


def _fit(holder: Holder, model: WeightSet) -> dict[str, str] | None:
    if mapping := match_names(holder.tensors, model.tensors, [""], search=True):
        return mapping
    # An EMA class may hold its copy of the model under any attribute.
    attributes = {name.partition(".")[0] for name in holder.tensors}
    inner = {name.partition(".")[2]: name for name in holder.tensors}
    if len(attributes) == 1 and inner.keys() <= model.tensors.keys():
        return inner
    return None


def _average_set(holder: Holder, model: WeightSet | None, hints: Hints) -> WeightSet:
    raw = model.tensors if model and not holder.problem else {}
    tensors, stored = raw | holder.tensors, holder.stored
    if len(holder.tensors) < len(tensors):
        # An average lists a tied weight once, but the model loads it under each name.
        tracked = {raw[name].identity: name for name in holder.tensors if name in raw}
        for name in raw.keys() - holder.tensors.keys():
            if math.prod(raw[name].shape) and (twin := tracked.get(raw[name].identity)):
                tensors[name], stored[name] = tensors[twin], stored[twin]
    average = WeightSet(holder.location, holder.location, tensors, model.group if model else Group(()), stored=stored)
    average.wrapped, average.twins, average.facts = model.wrapped if model else {}, holder.twins, holder.facts
    average.problem = holder.problem or (model.problem if model else None) or _not_started(average, hints)
    return average


NOT_STARTED = "the EMA has not started: the trainer had made no update when it saved"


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


def set_at(checkpoint: Checkpoint, path: str) -> WeightSet | None:
    """The tensors at a dotted path, as they are stored. The path may end inside the tensors' own names."""
    where, node, keys, rest = checkpoint.place.path, checkpoint.tree, [], path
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
    return plain_set(where, group) if group.tensors and not group.nameless else None
