"""Separates stored averages from the raw weights and bookkeeping around them."""

import re
from dataclasses import dataclass, field
from typing import Any

from emacli.conventions.groups import Group
from emacli.conventions.names import (
    BATCH_NORM,
    Undecided,
    average_rank,
    is_average_name,
    is_statistic_name,
    match_names,
    twin_name,
    unwrapped,
)
from emacli.records import Weight

BOOKKEEPING = frozenset(
    {"step", "steps", "decay", "n_averaged", "num_updates", "updates", "initted", "count", "optimization_step"}
)
INNER_WRAPPERS = ("module.", "ema_model.", "ema.", "shadow_params.", "shadow.")
LIVE_NAMES = ("online_model", "model", "original", "online", "source", "net")  # an EMA class's raw model
_SUFFIXED = re.compile(r"(.+)_ema\d*")
_ANY_MARK = re.compile("ema|swa|avg|average|shadow")


@dataclass
class Holder:
    """One stored average, or the part of one that shadows one module."""

    location: str
    tensors: dict[str, Weight]  # by the model's names, once they are known
    stored: dict[str, str]  # the same keys, to the names in the file
    facts: dict[str, Any] = field(default_factory=dict)
    rank: float = 1
    twins: set[str] = field(default_factory=set)  # the top-level modules that it shadows by name
    problem: str | None = None

    def rename(self, mapping: dict[str, str]) -> None:
        """Take new names, given as new to old."""
        self.tensors = {new: self.tensors[old] for new, old in mapping.items()}
        self.stored = {new: self.stored[old] for new, old in mapping.items()}


def is_shadow_name(name: str) -> bool:
    return name == "shadow" or is_average_name(name)


def hold(location: str, tensors: dict[str, Weight], prefix: str, rank: float, keep: Any = ()) -> Holder:
    """An average's tensors, less bookkeeping (unless in `keep`), inner wrappers and any copy of the raw model."""
    facts = {name: tensors[name] for name in BOOKKEEPING & tensors.keys() if name not in keep}
    names = [name for name in tensors if name not in facts]
    shadows = [name for name in names if name.partition(".")[0] not in LIVE_NAMES]
    if shadows and all(is_shadow_name(name.partition(".")[0]) for name in shadows):
        names = shadows
    holder = Holder(location, tensors, {name: prefix + name for name in names}, facts, rank)
    holder.rename(dict(zip(unwrapped(names, INNER_WRAPPERS), names, strict=True)))
    return holder


def split_twins(group: Group, tensors: dict[str, Weight]) -> tuple[dict[str, Weight], list[Holder]]:
    """Take the averages out of a state dict that holds them beside the raw weights.

    Real layers are called `ema` too, so a name counts only where its tensors mirror raw ones, or where it is a
    top-level `X_ema` with no `X` at all. That last kind stays among the raw weights too, unless there are no others.
    """
    if not _ANY_MARK.search("".join(tensors).lower()):
        return tensors, []
    base = "" if not group.path else group.location + "."
    buckets: dict[str, dict[str, Weight]] = {}
    raw: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        modules = name.split(".")[:-1]
        depth = next((i for i, module in enumerate(modules) if is_average_name(module)), None)
        if depth is None:
            raw[name] = tensor
        else:
            prefix = ".".join(modules[: depth + 1]) + "."
            buckets.setdefault(prefix, {})[name[len(prefix) :]] = tensor

    holders: list[Holder] = []
    orphans: list[Holder] = []
    # A real `ema` comes before its twin `ema_ema`, and what may be a statistic after what shows this to be an export.
    for prefix in sorted(buckets, key=lambda prefix: (is_statistic_name(prefix), prefix.count("ema"))):
        holder = _module_holder(f"{base}{prefix}*", prefix, buckets[prefix], raw, is_export=bool(orphans) or not raw)
        if holder is None:
            raw |= {prefix + name: tensor for name, tensor in buckets[prefix].items()}
            continue
        if prefix == "ema_model." and "initted" in raw:  # ema-pytorch keeps its counters one level up
            holder.facts |= {name: raw.pop(name) for name in ("initted", "step") if name in raw}
        if holder.tensors:
            holders.append(holder)
            orphans += [holder] if not holder.problem and holder.tensors.keys().isdisjoint(raw) else []
    leaves = _leaf_holders(base, raw, bool(orphans))
    dropped = {name for holder in leaves for name in holder.stored.values()}
    kept = raw.keys() - dropped
    if kept:
        orphans += [holder for holder in leaves if holder.tensors.keys().isdisjoint(raw)]
        kept |= {name for holder in orphans for name in holder.stored.values()}
    return {name: tensor for name, tensor in tensors.items() if name in kept}, _merged(holders + leaves)


def _module_holder(
    location: str, prefix: str, bucket: dict[str, Weight], raw: dict[str, Weight], is_export: bool
) -> Holder | None:
    parent, _, module = prefix[:-1].rpartition(".")
    twin = f"{parent}.{twin_name(module)}." if parent else f"{twin_name(module)}."
    named = bool(twin_name(module))
    own_names = {name for name in BOOKKEEPING if twin + name in raw}
    holder = hold(location, bucket, prefix, average_rank(module), own_names)
    has_twin = named and any(name.startswith(twin) for name in raw)
    if is_statistic_name(module) and not has_twin and not is_export:
        return None
    if not holder.tensors:  # only counters: the shadows were pruned away
        return holder if not parent and named else None
    prefixes = [twin] if has_twin else []
    if not parent:
        prefixes += ["online_model.", ""] + ["model.", "net."] * (not named)
    search = not parent and (has_twin or not _SUFFIXED.fullmatch(module))
    try:
        mapping = match_names(holder.tensors, raw, prefixes, search=False)
        if mapping is None and search:
            mapping = match_names(holder.tensors, raw, [], search=True)
            if mapping and not (holder.facts or _covers_its_module(mapping, raw)):
                mapping = None
    except Undecided as reason:
        holder.problem = str(reason)
        return holder if named or holder.facts else None
    if mapping is None:
        partly = has_twin and any(twin + name in raw for name in holder.tensors)
        alone = not parent and not has_twin and (module == "ema_model" or _SUFFIXED.fullmatch(module))
        shadows = not parent and holder.facts.keys() & {"num_updates", "n_averaged", "initted", "decay" * named}
        if not (partly or alone or shadows):
            return None
        if not partly and (not alone or names_are_flattened(holder)):
            holder.problem = "its names match none of the raw weights, from which they must be recovered"
        mapping = {("" if module == "ema_model" and alone else twin) + name: name for name in holder.tensors}
    holder.rename(mapping)
    if has_twin and not parent:
        holder.twins = {twin[:-1]}
    return holder


def _covers_its_module(mapping: dict[str, str], raw: dict[str, Weight]) -> bool:
    """A real layer called `ema` may fit some module by chance, but hardly most of a module with several layers."""
    module = next(iter(mapping)).partition(".")[0] + "."
    trainable = [name for name in raw if name.startswith(module) and not name.endswith(BATCH_NORM)]
    return 2 * len(mapping) > len(trainable) and bool(set(mapping.values()) - {"weight", "bias"})


def names_are_flattened(holder: Holder) -> bool:
    """Whether the names look like latent-diffusion's, which have lost their dots."""
    names = holder.tensors
    return not any("." in name for name in names) and any(re.search(r"[^_](weight|bias)$", name) for name in names)


def _leaf_holders(base: str, raw: dict[str, Weight], orphaned: bool) -> list[Holder]:
    """Shadows that are top-level tensors: `w_ema` beside `w`, and mmcv's `ema_a_b` beside `a.b`."""
    leaves = [name for name in raw if "." not in name]
    suffixed = {name: match[1] for name in leaves if (match := _SUFFIXED.fullmatch(name))}
    orphaned = orphaned or len(suffixed) == len(raw)
    holders = [
        Holder(f"{base}*{name[len(twin) :]}", {twin: raw[name]}, {twin: name}, rank=average_rank(name), twins={twin})
        for name, twin in suffixed.items()
        if (raw[twin].shape == raw[name].shape if twin in raw else orphaned)
    ]
    if any(name.startswith("ema_") for name in leaves):
        shadows = {
            name: shadow
            for name, tensor in raw.items()
            if (shadow := "ema_" + name.replace(".", "_")) in raw and raw[shadow].shape == tensor.shape
        }
        # A quantizer's `ema_embedding` beside `embedding` is one buffer among others.
        plausible = any("." in name for name in shadows) or 2 * len(shadows) == len(raw)
        if plausible and len(set(shadows.values()) - suffixed.keys()) == len(shadows):
            holders.append(Holder(f"{base}ema_*", {name: raw[shadow] for name, shadow in shadows.items()}, shadows))
    return holders


def _merged(holders: list[Holder]) -> list[Holder]:
    """`unet_ema` and `text_ema` are one average; `unet_ema2` is another."""
    merged: list[Holder] = []
    for holder in holders:
        whole = next((m for m in merged if m.rank == holder.rank and m.tensors.keys().isdisjoint(holder.tensors)), None)
        if whole is None:
            merged.append(holder)
            continue
        if holder.location not in whole.location.split(", "):
            whole.location += ", " + holder.location
        whole.tensors |= holder.tensors
        whole.stored |= holder.stored
        whole.twins |= holder.twins
        whole.facts = holder.facts | whole.facts
        whole.problem = whole.problem or holder.problem
    return merged
