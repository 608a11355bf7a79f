"""Pairs an average that is stored apart with the model that it shadows."""

from collections.abc import Sequence
from dataclasses import replace

from emacli.conventions.groups import Group
from emacli.conventions.hints import Hints
from emacli.conventions.holders import Holder, hold, names_are_flattened
from emacli.conventions.names import (
    Undecided,
    average_rank,
    is_average_name,
    match_names,
    match_positions,
    twin_name,
)
from emacli.conventions.sets import WeightSet, plain_set
from emacli.records import Checkpoint, entries, lookup


def pair(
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
            fits = [(model, mapping) for model in candidates if (mapping := _fit(holder, model, hints))]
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


def _fit(holder: Holder, model: WeightSet, hints: Hints) -> dict[str, str] | None:
    if mapping := match_names(holder.tensors, model.tensors, ["", *hints.submodules], search=True):
        return mapping
    # An EMA class may hold its copy of the model under any attribute.
    attributes = {name.partition(".")[0] for name in holder.tensors}
    inner = {name.partition(".")[2]: name for name in holder.tensors}
    if len(attributes) == 1 and inner.keys() <= model.tensors.keys():
        return inner
    return None
