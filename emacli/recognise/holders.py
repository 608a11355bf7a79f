"""Separates stored averages from the raw weights and bookkeeping around them."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from emacli.manifest import WeightSet
from emacli.recognise import words
from emacli.recognise.matching import Undecided, match_names
from emacli.recognise.words import WORDS, average_rank, is_average_name, twin_name
from emacli.tensors.names import BATCH_NORM, mentions, unwrapped
from emacli.tensors.records import Weight, number

BOOKKEEPING = frozenset({"decay", *WORDS["average_counter"]})
_SUFFIXED = re.compile(r"(.+)_ema\d*")
Tensors = dict[str, Weight]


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
    displaces: set[str] = field(default_factory=set)  # tensors of its network that are averages without a twin

    def fact(self, *names: str) -> float | None:
        return next((value for name in names if (value := number(self.facts.get(name))) is not None), None)

    def rename(self, mapping: dict[str, str]) -> None:
        """Take new names, given as new to old."""
        self.tensors = {new: self.tensors[old] for new, old in mapping.items()}
        self.stored = {new: self.stored[old] for new, old in mapping.items()}


def is_shadow_name(name: str) -> bool:
    return name == "shadow" or is_average_name(name)


def is_running_statistic(name: str, tensors: Tensors, raw: Tensors) -> bool:
    """Of an `X_ema` with no `X`: whether its name, or its values beside the raw weights, say that it is no average."""
    if words.is_familiar_average(name):
        return False
    if words.has(name, "statistic"):
        return True
    from emacli.recognise.values import is_far  # which loads NumPy

    return is_far(tensors, raw)


def hold(location: str, tensors: dict[str, Weight], prefix: str, rank: float, keep: Any = ()) -> Holder:
    """An average's tensors, less bookkeeping (unless in `keep`), inner wrappers and any copy of the raw model."""
    facts = {name: tensors[name] for name in BOOKKEEPING & tensors.keys() if name not in keep}
    names = [name for name in tensors if name not in facts]
    shadows = [name for name in names if name.partition(".")[0] not in WORDS["live"]]
    if shadows and all(is_shadow_name(name.partition(".")[0]) for name in shadows):
        names = shadows
    holder = Holder(location, tensors, {name: prefix + name for name in names}, facts, rank)
    holder.rename(dict(zip(unwrapped(names, [f"{own}." for own in WORDS["inner_wrapper"]]), names, strict=True)))
    return holder


def split_twins(network: WeightSet) -> tuple[WeightSet, list[Holder]]:
    """Take the averages out of a state dict that holds them beside the raw weights.

    Real layers are called `ema` too, so a name counts only where its tensors mirror raw ones, or where it is a
    top-level `X_ema` with no `X` at all. That last kind stays among the raw weights too, unless there are no others.
    """
    tensors = network.tensors
    if not mentions(tensors, *WORDS["average"], *WORDS["other_average"], any_case=True):
        return network, []
    base = network.location + "." if network.path else ""
    raw, buckets = _bucketed(tensors)
    holders: list[Holder] = []
    orphans: list[Holder] = []
    # A real `ema` comes before its twin `ema_ema`, and what may be a statistic after what shows this to be an export.
    for prefix in sorted(buckets, key=lambda prefix: (words.has(prefix, "statistic"), prefix.count("ema"))):
        holder = _Candidate(base, prefix, buckets[prefix], raw).as_average(is_export=bool(orphans) or not raw)
        if holder is None:
            raw |= {prefix + name: tensor for name, tensor in buckets[prefix].items()}
            continue
        if prefix == "ema_model." and "initted" in raw:  # ema-pytorch keeps its counters one level up
            holder.facts |= {name: raw.pop(name) for name in ("initted", "step") if name in raw}
        if holder.tensors:
            holders.append(holder)
            orphans += [holder] if not holder.problem and holder.tensors.keys().isdisjoint(raw) else []
    leaves = _leaf_holders(base, raw, bool(orphans))
    kept = raw.keys() - {name for holder in leaves for name in holder.stored.values()}
    orphans += [holder for holder in leaves if holder.tensors.keys().isdisjoint(raw)]
    displaced = {name for holder in orphans for name in holder.stored.values()} if kept else set()
    holders = _merged(holders + leaves)
    for holder in holders:
        holder.displaces = displaced
    network = replace(network, tensors={n: tensor for n, tensor in tensors.items() if n in kept or n in displaced})
    return _without_online_prefix(network, holders), holders


def _bucketed(tensors: Tensors) -> tuple[Tensors, dict[str, Tensors]]:
    """The tensors under no module that is named as an average, and those under each such module."""
    buckets: dict[str, Tensors] = {}
    raw: Tensors = {}
    for name, tensor in tensors.items():
        modules = name.split(".")[:-1]
        depth = next((i for i, module in enumerate(modules) if is_average_name(module)), None)
        if depth is None:
            raw[name] = tensor
        else:
            prefix = ".".join(modules[: depth + 1]) + "."
            buckets.setdefault(prefix, {})[name[len(prefix) :]] = tensor
    return raw, buckets


def _without_online_prefix(network: WeightSet, holders: list[Holder]) -> WeightSet:
    prefix = "online_model."
    if not holders or not network.tensors or not all(name.startswith(prefix) for name in network.tensors):
        return network
    for holder in holders:
        holder.rename({name.removeprefix(prefix): name for name in holder.tensors})
    location = f"{network.location}.{prefix}*".lstrip(".")
    return replace(network, location=location, tensors={n.removeprefix(prefix): t for n, t in network.tensors.items()})


class _Candidate:
    """A module that is named as an average, and may be one."""

    def __init__(self, base: str, prefix: str, bucket: Tensors, raw: Tensors) -> None:
        parent, _, self.module = prefix[:-1].rpartition(".")
        self.raw, self.is_top, self.is_bare = raw, not parent, not twin_name(self.module)
        self.twin = ".".join(filter(None, [parent, twin_name(self.module)])) + "."
        self.has_twin = not self.is_bare and any(name.startswith(self.twin) for name in raw)
        own_names = {name for name in BOOKKEEPING if self.twin + name in raw}
        self.holder = hold(f"{base}{prefix}*", bucket, prefix, average_rank(self.module), own_names)

    def as_average(self, is_export: bool) -> Holder | None:
        holder = self.holder
        if not self.has_twin and not is_export and is_running_statistic(self.module, holder.tensors, self.raw):
            return None
        if not holder.tensors:  # only counters: the shadows were pruned away
            return holder if self.is_top and not self.is_bare else None
        try:
            mapping = self._beside_its_twin() or self._of_some_submodule() or self._unmatched()
        except Undecided as reason:
            holder.problem = str(reason)
            return holder if not self.is_bare or holder.facts else None
        if not mapping:
            return None
        holder.rename(mapping)
        holder.twins = {self.twin[:-1]} if self.has_twin and self.is_top else set()
        return holder

    def _beside_its_twin(self) -> dict[str, str] | None:
        """`unet_ema` mirrors `unet`. A top-level average may mirror the whole, or the usual attribute."""
        prefixes = [self.twin] if self.has_twin else []
        prefixes += ["online_model.", ""] if self.is_top else []
        prefixes += ["model.", "net."] if self.is_top and self.is_bare else []
        return match_names(self.holder.tensors, self.raw, prefixes, search=False)

    def _of_some_submodule(self) -> dict[str, str] | None:
        if not self.is_top or (not self.has_twin and _SUFFIXED.fullmatch(self.module)):
            return None
        mapping = match_names(self.holder.tensors, self.raw, [], search=True)
        return mapping if mapping and (self.holder.facts or _covers_its_module(mapping, self.raw)) else None

    def _unmatched(self) -> dict[str, str] | None:
        """It mirrors only part of its twin, or has none, or an EMA class's counters give it away."""
        holder = self.holder
        if self.has_twin and any(self.twin + name in self.raw for name in holder.tensors):
            return {self.twin + name: name for name in holder.tensors}
        is_alone = not self.has_twin and (self.module == "ema_model" or bool(_SUFFIXED.fullmatch(self.module)))
        has_counters = holder.facts.keys() & {
            "num_updates",
            "n_averaged",
            "initted",
            *([] if self.is_bare else ["decay"]),
        }
        if not self.is_top or not (is_alone or has_counters):
            return None
        if not is_alone or names_are_flattened(holder):
            holder.problem = "its names match none of the raw weights, from which they must be recovered"
        return {("" if self.module == "ema_model" and is_alone else self.twin) + name: name for name in holder.tensors}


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
