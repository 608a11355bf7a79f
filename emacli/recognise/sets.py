"""Names a save's weight sets: which network is `raw`, and which averages are `ema`, `ema2` and so on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from emacli.base import limits
from emacli.base.errors import UndecidedError
from emacli.formats import huggingface
from emacli.manifest import Ramp, WeightSet
from emacli.recognise import claims as claims_
from emacli.recognise import words
from emacli.recognise.claims import Claim
from emacli.recognise.explanation import NAME, SIGNATURE, STRUCTURE, Explanation
from emacli.recognise.groups import as_network
from emacli.recognise.holders import Holder, split_twins
from emacli.recognise.mirrors import Lags, Mirror, find_mirrors, with_average_second
from emacli.recognise.pairing import pair
from emacli.recognise.parts import Save
from emacli.recognise.ramps import of_class
from emacli.recognise.roles import sort_groups
from emacli.recognise.traits import Traits
from emacli.recognise.words import WORDS

NOT_STARTED = "the EMA has not started: the trainer had made no update when it saved"
_COUNTERS = tuple(WORDS["average_counter"])
_STEP_COUNTERS = _COUNTERS[: _COUNTERS.index("initted")]
Pair = tuple[Holder, WeightSet | None]


class Naming(NamedTuple):
    sets: list[WeightSet]
    loose: list[WeightSet]
    updates: float | None = None  # of a lone average, which is all the step that it has
    mirrors: Sequence[Mirror] = ()


def name_sets(
    save: Save, traits: Traits, step: int | None, frozen: Sequence[str], lags: Lags, explanation: Explanation
) -> Naming:
    where = save.checkpoint.place.path
    roles = sort_groups(save.checkpoint, traits, explanation)
    loose = [as_network(where, group) for group in roles.loose]
    networks: list[WeightSet] = []
    pairs: list[Pair] = []
    for group in roles.networks:
        network, holders = split_twins(as_network(where, group))
        networks.append(network)
        pairs += [(holder, network) for holder in holders]

    main = _main(save, networks, traits, (), Explanation())
    if traits.only_average and main and not pairs:
        claims_.record(
            explanation,
            where,
            "ema set",
            Claim(main.location, traits.strength, "the save holds only an EMA"),
            "--source",
        )
        holder = Holder(main.location, main.tensors, {name: main.wrapped.get(name, name) for name in main.tensors})
        return Naming([replace(_average_set("ema", holder, main, traits, step), shadows=None)], loose)
    pairs += [own for g in roles.averages if (own := pair(save, g, networks, main, traits, frozen))[0].tensors]
    pairs.sort(key=lambda own: (own[0].rank, not words.only(own[0].location, "average")))
    shadowed = [partner for _, partner in pairs]
    mirrors = [] if pairs or traits.ema is not None else find_mirrors(networks, main)
    basis = None
    if found := next(filter(None, (with_average_second(mirror, lags) for mirror in mirrors)), None):
        mirror, basis = found
        (partner, copy), (prefix, copy_prefix) = mirror.networks, mirror.prefixes
        tensors = mirror.second_tensors if prefix else copy.tensors
        stored = {prefix + n: copy.wrapped.get(copy_prefix + n, copy_prefix + n) for n in tensors}
        pairs = [(Holder(mirror.second, {prefix + n: t for n, t in tensors.items()}, stored), partner)]
        networks = [n for n in networks if n is not copy or n is partner]
        shadowed = [partner] if main else []
    if found and main:
        main = partner
        explanation.decided(where, "raw set", main.location, STRUCTURE, "it has an average", "--source")
    else:
        main = _main(save, networks, traits, shadowed, explanation)

    averages, taken = [], 0
    for holder, partner in pairs:
        taken = max(int(holder.rank), taken + 1) if partner is main else taken
        name = holder.location if partner is not main else "ema" if taken == 1 else f"ema{taken}"
        averages.append(_average_set(name, holder, partner, traits, step))
        claim = (
            Claim(holder.location, basis, "it mirrors the raw weights") if basis else _evidence(holder, partner, traits)
        )
        claims_.record(explanation, where, f"{name} set", claim, "--source")
    if main:
        twins = frozenset(twin for holder, partner in pairs if partner is main for twin in holder.twins)
        raw = replace(main, name="raw", twins=twins)
        if traits.swapped and averages and averages[0].name == "ema":
            raw, averages[0] = _exchanged(raw, averages[0], traits, where, explanation)
        networks[networks.index(main)] = raw
    sets = [network for network in networks if network.tensors or network.problem] + averages
    return Naming(sets, loose, pairs[0][0].fact("n_averaged") if len(sets) == len(pairs) == 1 else None, mirrors)


def _main(
    save: Save,
    networks: list[WeightSet],
    traits: Traits,
    shadowed: Sequence[WeightSet | None],
    explanation: Explanation,
) -> WeightSet | None:
    """None if the claims tie, which matters only to a job that needs one network."""
    claims = (replace(c, shown=c.answer.location) for c in _main_claims(save, networks, traits, shadowed))
    try:
        return claims_.decide(explanation, save.checkpoint.place, "raw set", claims, "--source")
    except UndecidedError:
        return None


def _main_claims(
    save: Save, networks: list[WeightSet], traits: Traits, shadowed: Sequence[WeightSet | None]
) -> Iterator[Claim[WeightSet]]:
    if len(networks) == 1:
        yield Claim(networks[0], STRUCTURE, "it is the only network")
    for network in networks:
        if network.path == traits.raw:
            yield Claim(network, traits.strength, f"as {traits.trainer} saves it")
        elif not network.path and save.components:
            yield Claim(network, SIGNATURE, "the components of a pipeline")
    standard = [n for n in networks if save.is_nested and (part := save.part_at(n.path)) and part.is_standard]
    if traits.raw is None and not save.components:
        for network in _best(standard, lambda n: _standard_rank(save, n)):
            yield Claim(network, SIGNATURE, "from_pretrained opens it")
    named = [network for network in networks if any(map(words.is_model_name, network.path))]
    for network in _best(named, lambda n: (not words.is_model_name(n.path[-1]), len(n.path), n.path[0] != "model")):
        yield Claim(network, NAME, "a usual name for a model")
    if not named:
        yield from (Claim(network, STRUCTURE, "it has an average") for network in networks if network in shadowed)
        trained = [n for n in networks if not any(words.has(key, "auxiliary") for key in n.path)]
        for network in _best(trained, lambda n: not any(words.has(key, "deployed") for key in n.path)):
            yield Claim(network, NAME, "by their names, the others only help the training")


def _standard_rank(save: Save, network: WeightSet) -> tuple[int, bool, bool]:
    part = save.part_at(network.path)
    assert part
    is_adapter = part.place.name.startswith(huggingface.ADAPTER_STEMS)
    return part.relative.count("/"), words.has(part.relative, "auxiliary"), is_adapter


def _best(networks: list[WeightSet], rank: Callable[[WeightSet], Any]) -> list[WeightSet]:
    least = min(map(rank, networks), default=None)
    return [network for network in networks if rank(network) == least]


def _evidence(holder: Holder, partner: WeightSet | None, traits: Traits) -> Claim[str]:
    if traits.ema is not None:
        return Claim(holder.location, traits.strength, f"as {traits.trainer} saves it")
    if partner and not holder.problem and not holder.tensors.keys().isdisjoint(partner.tensors):
        return Claim(holder.location, STRUCTURE, f"it is named as an average, and mirrors {partner.location}")
    return Claim(holder.location, NAME, "it is named as an average")


def _average_set(name: str, holder: Holder, network: WeightSet | None, traits: Traits, step: int | None) -> WeightSet:
    """What the average does not track comes from the raw weights."""
    raw = network.tensors if network and not holder.problem else {}
    raw = {own: tensor for own, tensor in raw.items() if own not in holder.displaces} if holder.displaces else raw
    tensors, stored = raw | holder.tensors, dict(holder.stored)
    if len(holder.tensors) < len(tensors):
        # An average lists a tied weight once, but the model loads it under each name.
        tracked = {raw[own].identity: own for own in holder.tensors if own in raw}
        for own in raw.keys() - holder.tensors.keys():
            if math.prod(raw[own].shape) and (twin := tracked.get(raw[own].identity)):
                tensors[own], stored[own] = tensors[twin], stored[twin]
    is_idle = traits.updates == 0 or holder.fact(*_COUNTERS[len(_STEP_COUNTERS) :], *_STEP_COUNTERS) == 0
    index = int(name[3:]) - 1 if name[:3] == "ema" and name[3:].isdigit() else 0
    decay = holder.fact("decay") or traits.decay
    return replace(
        network or WeightSet(name, holder.location, {}),
        name=name,
        location=holder.location,
        tensors=tensors,
        twins=frozenset(holder.twins),
        problem=holder.problem or (network.problem if network else None) or (NOT_STARTED if is_idle else None),
        stored=stored,
        shadows=network.location if network else None,
        index=index,
        step=_last_update(holder, traits, step),
        decay=decay and float(f"{decay:.7g}"),  # it may have been stored as float32
        ramp=traits.ramp or of_class(holder.fact) or Ramp(),
        sigma_rel=traits.sigma_rels[index] if 0 <= index < len(traits.sigma_rels) else None,
    )


def _last_update(holder: Holder, traits: Traits, step: int | None) -> int | None:
    """A count far below the run's step is of updates, not steps."""
    own = traits.average_step or holder.fact(*_STEP_COUNTERS)
    if not own or not 0 < own <= limits.STEP:
        return None
    return int(own) if traits.average_step or step is None or step / 2 < own <= step else None


def _exchanged(
    raw: WeightSet, ema: WeightSet, traits: Traits, where: str, explanation: Explanation
) -> tuple[WeightSet, WeightSet]:
    """Only a trainer's signature can say that the raw-looking entry holds the average."""
    if traits.swapped == "unknown":
        return replace(raw, name=raw.location), replace(ema, name=ema.location, stored=None)
    evidence = f"{traits.trainer} exchanges the raw weights and the EMA when it saves"
    explanation.decisions[:] = [own for own in explanation.decisions if own.question not in ("raw set", "ema set")]
    claims_.record(explanation, where, "raw set", Claim(ema.location, traits.strength, evidence), "--source")
    claims_.record(explanation, where, "ema set", Claim(raw.location, traits.strength, evidence), "--source")
    stored = {name: ema.wrapped.get(name, name) for name in ema.stored or () if name in raw.tensors}
    problem = raw.problem if ema.problem == NOT_STARTED else ema.problem
    return (
        replace(raw, location=ema.location, tensors=ema.tensors, swapped=True, problem=problem),
        replace(ema, location=raw.location, tensors=raw.tensors, swapped=True, stored=stored, shadows=ema.location),
    )
