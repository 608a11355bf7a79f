"""Pairs an average that is stored apart with the model that it shadows."""

from collections.abc import Sequence

from emacli.manifest import WeightSet
from emacli.recognise.groups import Group, unreadable_in
from emacli.recognise.holders import Holder, hold, names_are_flattened
from emacli.recognise.matching import Undecided, match_names, match_positions
from emacli.recognise.parts import Save
from emacli.recognise.traits import Traits
from emacli.recognise.words import average_rank, is_average_name, twin_name
from emacli.tensors.records import entries, lookup


def pair(
    save: Save, group: Group, networks: list[WeightSet], main: WeightSet | None, traits: Traits, frozen: Sequence[str]
) -> tuple[Holder, WeightSet | None]:
    """Find the network that a separately stored average shadows, and give its tensors that network's names."""
    depth = next((i for i, key in enumerate(group.path) if is_average_name(str(key))), len(group.path))
    mark = str(group.path[depth]) if depth < len(group.path) else ""
    twin_path = (*group.path[:depth], twin_name(mark), *group.path[depth + 1 :])
    twin = next((network for network in networks if network.path == twin_path), None)
    usual = twin or main
    holder = hold(group.location, group.tensors, "", average_rank(mark), usual.tensors if usual else ())
    for end in range(len(group.path), depth, -1):  # settings lie in the dicts around the tensors
        holder.facts = entries(lookup(save.checkpoint.tree, *group.path[:end])) | holder.facts
    holder.facts = {name: value for name, value in holder.facts.items() if name not in holder.tensors}
    holder.facts.setdefault("step", lookup(save.checkpoint.tree, "ema_step"))
    holder.problem = unreadable_in(group)
    try:
        if holder.tensors and group.nameless:
            _name_by_position(holder, usual, save, traits, frozen)
        elif holder.tensors:
            usual = _name_by_mirror(holder, usual, [] if twin else [n for n in networks if n is not usual], traits)
    except Undecided as reason:
        holder.problem = str(reason)
    return holder, usual


def _name_by_position(
    holder: Holder, network: WeightSet | None, save: Save, traits: Traits, frozen: Sequence[str]
) -> None:
    part = network and save.part_at(network.path)
    if not network or not part or part.checkpoint.format.endswith("safetensors"):  # which sorts its names
        raise Undecided(
            f"it lists {len(holder.tensors):,} tensors without names, and no state dict in parameter order "
            "lies beside it. Load it into the model with the trainer's own code, and save that state dict"
        )
    sizes = traits.group_sizes if len(traits.group_sizes) > 1 else ()
    names = match_positions(list(holder.tensors.values()), network.tensors, frozen, sizes)
    holder.rename(dict(zip(names, holder.tensors, strict=True)))


def _name_by_mirror(
    holder: Holder, usual: WeightSet | None, others: list[WeightSet], traits: Traits
) -> WeightSet | None:
    for candidates in ([usual] if usual else [], others):
        fits = [(network, mapping) for network in candidates if (mapping := _fit(holder, network, traits))]
        if len(fits) == 1:
            holder.rename(fits[0][1])
            return fits[0][0]
    shared = [name for name in holder.tensors if usual and name in usual.tensors]
    if usual and any(usual.tensors[name].shape != holder.tensors[name].shape for name in shared):
        raise Undecided(f"its shapes differ from those in {usual.location}")
    if (usual and not shared) or (
        not usual and not others and holder.facts.get("decay") and names_are_flattened(holder)
    ):
        raise Undecided(f"its names match no raw weights. --source .{holder.location} takes it as it is stored")
    return usual


def _fit(holder: Holder, model: WeightSet, traits: Traits) -> dict[str, str] | None:
    if mapping := match_names(holder.tensors, model.tensors, ["", *traits.submodules], search=True):
        return mapping
    # An EMA class may hold its copy of the model under any attribute.
    attributes = {name.partition(".")[0] for name in holder.tensors}
    inner = {name.partition(".")[2]: name for name in holder.tensors}
    if len(attributes) == 1 and inner.keys() <= model.tensors.keys():
        return inner
    return None
