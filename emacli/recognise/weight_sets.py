"""Says which weight sets a save holds: which network is `raw`, and which averages are `ema`, `ema2` and so on.

A trainer file decides, where one applies. Otherwise an EMA is what is named as one and mirrors a network, or else
what mirrors a network and lags it over a series.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from emacli.base import limits
from emacli.formats import huggingface
from emacli.manifest import Ramp, WeightSet
from emacli.recognise import words
from emacli.recognise.ema_keys import NoMatchError, StoredEma, merged, paired, ramp_of_class, read_ema, split_off_emas
from emacli.recognise.explanation import NAME, SIGNATURE, STRUCTURE, Basis, Exclusion, Explanation
from emacli.recognise.mirrors import Lags, Mirror, emas_among, find_mirrors
from emacli.recognise.parts import Save
from emacli.recognise.state_dicts import Path, StateDict, Tensors, find_state_dicts, network_at, sort_state_dicts
from emacli.recognise.traits import Traits
from emacli.recognise.words import WORDS
from emacli.tensors.records import entries, lookup

NOT_STARTED = "the EMA has not started: the trainer had made no update when it saved"
SWAP_PROBES = 16  # tensors
_ALIAS = Exclusion("another name for the raw weights", STRUCTURE, is_weights=False, tell="nobody")
_COUNTERS = tuple(WORDS["average_counter"])
_STEP_COUNTERS = _COUNTERS[: _COUNTERS.index("initted")]


class Contents(NamedTuple):
    sets: list[WeightSet]
    loose: list[WeightSet]  # what is averaged along, but never chosen by default
    mirrors: list[Mirror]
    updates: float | None = None  # of a lone average, which is all the step that it has
    ema_copies: tuple[Path, ...] = ()  # where a trainer has loaded the EMA into its model


class _Choice(NamedTuple):
    """The main network, and how that is known."""

    network: WeightSet | None = None
    basis: Basis = STRUCTURE
    evidence: str = ""


@dataclass(frozen=True)
class SetFinder:
    """Finds the weight sets of one save, and puts its reasons in the explanation."""

    save: Save
    traits: Traits
    step: int | None
    frozen: Sequence[str]
    explanation: Explanation

    @property
    def _file(self) -> str:
        return self.save.checkpoint.place.path

    def find(self, lags: Lags) -> Contents:
        states = find_state_dicts(self._file, self.save.checkpoint.tree, self.explanation)
        roles = sort_state_dicts(states, self.traits.raw, self.traits.ema)
        split = [split_off_emas(state.as_network(self._file)) for state in roles.networks]
        networks, emas = [network for network, _ in split], [ema for _, inside in split for ema in inside]
        loose = [state.as_network(self._file) for state in roles.loose]
        main = self._main_network(networks).network
        if self.traits.only_average and not emas and (main or (networks and not roles.averages)):
            self._leave_out(roles.left_out)
            return self._only_average(main, networks + loose)

        # By name, or by the decay beside a list
        lists = [state for state in roles.left_out if main and self._may_be_an_ema(state)]
        apart = roles.averages or [state for state in lists if "decay" in self._around(state.path[:-1])]
        read = {state: ema for state in apart if (ema := self._read(state, networks, main)).tensors}
        further = _further_networks(read)
        loose += [state.as_network(self._file) for state in further]
        emas = sorted([*emas, *(ema for state, ema in read.items() if state not in further)], key=_ema_rank)

        # By values
        stash = self._stash(emas[0], states) if emas and not self.traits.swapped else None
        if stash:
            emas = [ema for ema in emas if ema.location != stash.location]
        elif self.traits.ema is None:
            aliases = {state: _ALIAS for state, ema in read.items() if _is_alias(ema)}
            emas = [ema for ema in emas if ema not in map(read.get, aliases)]
            self._leave_out(aliases)
        is_settled = emas or self.traits.ema is not None
        mirrors = [] if is_settled else find_mirrors(networks + self._as_networks(lists, main), main)
        lagging = emas_among(mirrors, lags)

        # What turned out to be an EMA, or the raw weights, is neither another network nor left out.
        taken = {ema.location for ema in [*emas, *lagging, *filter(None, [stash])]}
        self._leave_out({state: why for state, why in roles.left_out.items() if state.location not in taken})
        networks = [network for network in networks if network.location not in taken]
        # A lag makes no network the main one, since a critic has a lagging copy too.
        choice = self._main_network(networks, [ema.network for ema in emas])
        if lagging and main and main not in networks:
            choice = _Choice(next(iter(lagging)).network, STRUCTURE, f"{main.location} is its average")
        emas += merged(list(lagging))
        sets = self._named_sets(networks, choice, emas, stash, next(iter(lagging.values()), None))
        updates = emas[0].setting("n_averaged") if len(sets) == len(emas) == 1 else None
        return Contents(sets, loose, mirrors, updates, _copies_of_ema(stash, emas))

    # The main network

    def _main_network(self, networks: list[WeightSet], averaged: Sequence[WeightSet | None] = ()) -> _Choice:
        """By the first rule that applies. If that leaves several there is none, which matters only to some jobs."""
        save, traits = self.save, self.traits
        stated = [network for network in networks if network.path == traits.raw]
        pipeline = [network for network in networks if not network.path and save.components]
        standard = [n for n in networks if save.is_nested and (part := save.part_at(n.path)) and part.is_standard]
        if traits.raw is not None or save.components:
            standard = []
        named = [network for network in networks if any(map(words.is_model_name, network.path))]
        trained = [network for network in networks if not words.has(network.location, "auxiliary")]
        rules: list[tuple[list[WeightSet], Basis, str]] = [
            (stated, traits.strength, f"as {traits.trainer} saves it"),
            (pipeline, SIGNATURE, "the components of a pipeline"),
            (_least(standard, self._standard_rank), SIGNATURE, "from_pretrained opens it"),
            (networks if len(networks) == 1 else [], STRUCTURE, "it is the only network"),
            (_least(named, _name_rank), NAME, "a usual name for a model"),
            ([network for network in networks if network in averaged], STRUCTURE, "it has an average"),
            (_least(trained, _is_not_deployed), NAME, "by their names, the others only help the training"),
        ]
        for candidates, basis, evidence in rules:
            if candidates:
                return _Choice(candidates[0], basis, evidence) if len(candidates) == 1 else _Choice()
        return _Choice()

    def _standard_rank(self, network: WeightSet) -> tuple[int, bool, bool]:
        part = self.save.part_at(network.path)
        assert part
        is_adapter = part.place.name.startswith(huggingface.ADAPTER_STEMS)
        return part.relative.count("/"), words.has(part.relative, "auxiliary"), is_adapter

    # Averages that are stored apart from their networks

    def _read(self, state: StateDict, networks: list[WeightSet], main: WeightSet | None) -> StoredEma:
        """With its settings, with the network that it is the average of, and under that network's names."""
        path = state.path
        depth = next((i for i, key in enumerate(path) if words.is_average_name(str(key))), len(path) - 2)
        mark = str(path[depth]) if state.has_average_name else ""
        twin_path = (*path[:depth], *filter(None, [words.twin_name(mark)]), *path[depth + 1 :])
        twin = next((network for network in networks if mark and network.path == twin_path != ()), None)
        network = twin or main
        ema = read_ema(state.location, state.tensors, "", words.average_rank(mark), network.tensors if network else ())
        settings = {"step": lookup(self.save.checkpoint.tree, "ema_step")}
        if mark or state.is_list:  # they lie in the dicts around the tensors
            for end in range(depth + 1, len(path) + 1):
                settings |= self._around(path[:end])
        settings = {name: value for name, value in (settings | ema.settings).items() if name not in ema.tensors}
        ema = replace(ema, settings=settings, network=network, problem=state.problem)
        try:
            if ema.tensors and state.is_list:
                return ema.renamed(dict(zip(self._names_of_list(ema.tensors, network), ema.tensors, strict=True)))
            others = [] if twin else [other for other in networks if other is not main]
            return paired(ema, network, others, self.traits.submodules) if ema.tensors else ema
        except NoMatchError as reason:
            return replace(ema, problem=str(reason))

    def _around(self, path: Path) -> dict[Any, Any]:
        return entries(lookup(self.save.checkpoint.tree, *path))

    def _names_of_list(self, listed: Tensors, network: WeightSet | None) -> list[str]:
        if not network:
            raise NoMatchError(
                f"it lists {len(listed):,} tensors without names, and no state dict lies beside it. "
                "Load it into the model with the trainer's code, and save that state dict"
            )
        from emacli.recognise.ema_lists import names_of_list  # which loads NumPy

        part = self.save.part_at(network.path)
        is_in_order = part and not part.checkpoint.format.endswith("safetensors")
        sizes = self.traits.group_sizes if is_in_order else None
        return names_of_list([*listed.values()], network.tensors, self.frozen, sizes, self.save.checkpoint.place.remote)

    def _may_be_an_ema(self, state: StateDict) -> bool:
        """Whether it is a list that nothing speaks for or against."""
        is_known = state.has_average_name or words.has(state.location, "optimizer", "master_fragment", "stale")
        has_matrices = any(len(tensor.shape) > 1 for tensor in state.tensors.values())
        return state.is_list and has_matrices and not is_known and self.traits.ema is None

    def _as_networks(self, lists: list[StateDict], main: WeightSet | None) -> list[WeightSet]:
        """Those of the first few that take the main network's names, so that a series can measure their lag."""
        emas = [self._read(state, [], main) for state in lists[:2]]
        return [WeightSet(e.location, e.location, e.tensors, wrapped=e.keys) for e in emas if not e.problem]

    def _stash(self, ema: StoredEma, states: list[StateDict]) -> StoredEma | None:
        """Where the raw weights are, if the trainer saved while it had the EMA loaded into its model."""
        network = ema.network
        if not network or ema.problem or not ema.tensors.keys() <= network.tensors.keys():
            return None
        found = []
        for state in states:
            if state.location not in (ema.location, network.location) and _may_be_a_stash(state, ema):
                from emacli.recognise.values import is_far  # which loads NumPy

                if not _are_equal(ema.tensors, network.tensors):
                    return None
                stash = self._read(state, [], network)
                is_whole = not stash.problem and stash.tensors.keys() >= ema.tensors.keys()
                if is_whole and not _are_equal(ema.tensors, stash.tensors) and not is_far(stash.tensors, ema.tensors):
                    found.append(stash)
        return found[0] if len(found) == 1 else None

    # The sets

    def _only_average(self, main: WeightSet | None, networks: list[WeightSet]) -> Contents:
        """Of a save that holds nothing else. If none of its networks is the main one, the EMA is all of them."""
        whole = main or network_at(self._file, self.save.checkpoint.tree, "") or networks[0]
        self._decided("ema", whole.location, self.traits.strength, "the save holds only an EMA")
        keys = {name: whole.wrapped.get(name, name) for name in whole.tensors}
        average = self._average_set("ema", StoredEma(whole.location, whole.tensors, keys, network=whole))
        others = [network for network in networks if whole in networks and network is not whole]
        return Contents([replace(average, shadows=None)], others, [])

    def _named_sets(
        self,
        networks: list[WeightSet],
        choice: _Choice,
        emas: list[StoredEma],
        stash: StoredEma | None,
        mirror_basis: Basis | None,
    ) -> list[WeightSet]:
        main, averages, number = choice.network, [], 0
        reasons = {"raw": (choice.basis, choice.evidence)}
        for ema in emas:
            name = ema.location
            if ema.network is main:
                number = max(int(ema.rank), number + 1)
                name = "ema" if number == 1 else f"ema{number}"
            averages.append(self._average_set(name, ema))
            reasons[name] = self._why_an_average(ema, mirror_basis)
        if main:
            twins = frozenset(twin for ema in emas if ema.network is main for twin in ema.twins)
            raw = replace(main, name="raw", twins=twins)
            if self.traits.swapped and averages and averages[0].name == "ema":
                raw, averages[0] = _swapped_back(raw, averages[0], is_known=self.traits.swapped != "unknown")
                evidence = f"{self.traits.trainer} exchanges the raw weights and the EMA when it saves"
                reasons |= dict.fromkeys(("raw", "ema"), (self.traits.strength, evidence))
            networks = [raw if network is main else network for network in networks]
        sets = [network for network in networks if network.tensors or network.problem] + averages
        if stash and stash.network:
            sets = [_with_stash_restored(weights, stash.network.location, stash) for weights in sets]
            if stash.network is main:
                reasons["raw"] = (STRUCTURE, f"{stash.network.location} equals the EMA, so the trainer swapped them")
        for weights in sets:
            if weights.name in reasons:
                self._decided(weights.name, weights.location, *reasons[weights.name])
        return sets

    def _why_an_average(self, ema: StoredEma, mirror_basis: Basis | None) -> tuple[Basis, str]:
        if self.traits.ema is not None:
            return self.traits.strength, f"as {self.traits.trainer} saves it"
        if not ema.network or ema.problem or ema.tensors.keys().isdisjoint(ema.network.tensors):
            return NAME, "it is named as an average"
        if mirror_basis == STRUCTURE:
            return STRUCTURE, "it mirrors the raw weights, and lags them"
        return mirror_basis or STRUCTURE, f"it is named as an average, and mirrors {ema.network.location}"

    def _average_set(self, name: str, ema: StoredEma) -> WeightSet:
        """What the average does not track comes from the raw weights."""
        network, traits = ema.network, self.traits
        raw = network.tensors if network and not ema.problem else {}
        raw = {key: tensor for key, tensor in raw.items() if key not in ema.displaces} if ema.displaces else raw
        ties = _ties(raw, ema.tensors)
        is_idle = traits.updates == 0 or ema.setting(*_COUNTERS[len(_STEP_COUNTERS) :], *_STEP_COUNTERS) == 0
        index = int(name[3:]) - 1 if name[:3] == "ema" and name[3:].isdigit() else 0
        decay = ema.setting("decay") or traits.decay
        return replace(
            network or WeightSet(name, ema.location, {}),
            name=name,
            location=ema.location,
            tensors=raw | ema.tensors | {key: ema.tensors[tied] for key, tied in ties.items()},
            twins=ema.twins,
            problem=ema.problem or (network.problem if network else None) or (NOT_STARTED if is_idle else None),
            stored=ema.keys | {key: ema.keys[tied] for key, tied in ties.items()},
            shadows=network.location if network else None,
            index=index,
            step=self._last_update(ema),
            decay=decay and float(f"{decay:.7g}"),  # it may have been stored as float32
            ramp=traits.ramp or ramp_of_class(ema.setting) or Ramp(),
            sigma_rel=traits.sigma_rels[index] if 0 <= index < len(traits.sigma_rels) else None,
        )

    def _last_update(self, ema: StoredEma) -> int | None:
        """A count far below the run's step is of updates, not steps."""
        count = self.traits.average_step or ema.setting(*_STEP_COUNTERS)
        if not count or not 0 < count <= limits.STEP:
            return None
        is_step = self.traits.average_step or self.step is None or self.step / 2 < count <= self.step
        return int(count) if is_step else None

    def _decided(self, name: str, location: str, basis: Basis, evidence: str) -> None:
        self.explanation.decided(self._file, f"{name} set", location, basis, evidence, "--source")

    def _leave_out(self, reasons: dict[StateDict, Exclusion]) -> None:
        for state, exclusion in reasons.items():
            self.explanation.leave_out([f"{self._file}: {state.location}"], exclusion)


def _least(networks: list[WeightSet], rank: Callable[[WeightSet], Any]) -> list[WeightSet]:
    least = min(map(rank, networks), default=None)
    return [network for network in networks if rank(network) == least]


def _name_rank(network: WeightSet) -> tuple[bool, int, bool]:
    return not words.is_model_name(network.path[-1]), len(network.path), network.path[0] != "model"


def _is_not_deployed(network: WeightSet | StateDict) -> bool:
    return not words.has(network.location, "deployed")


def _ema_rank(ema: StoredEma) -> tuple[float, bool, bool]:
    """The more plainly it is named as the EMA, the lower."""
    return ema.rank, not words.only(ema.location, "average"), not words.is_shadow_name(ema.location.rpartition(".")[2])


def _further_networks(emas: dict[StateDict, StoredEma]) -> list[StateDict]:
    """Those of an EMA that have no raw weights in the save, as in `ema: {generator, mapper}`. They are no `ema2`."""
    named = [state for state in emas if state.has_modules and not state.problem]
    usable = [state for state in named if not emas[state].problem]
    if not usable:
        return []
    lead = min(usable, key=lambda state: (emas[state].rank, _is_not_deployed(state)))
    if emas[lead].network:
        return [state for state in named if state not in usable and state.path[:-1] == lead.path[:-1] != ()]
    layout = {(name, tensor.shape) for name, tensor in emas[lead].tensors.items()}
    return [
        state
        for state in usable
        if not emas[state].network and not layout.issuperset((n, t.shape) for n, t in emas[state].tensors.items())
    ]


def _ties(raw: Tensors, tracked: Tensors) -> dict[str, str]:
    """An average lists a tied weight once, but the model loads it under each name. Maps the others to that one."""
    untracked = [name for name in raw if name not in tracked and 0 not in raw[name].shape]
    listed = {raw[name].identity: name for name in tracked if name in raw} if untracked else {}
    return {name: listed[raw[name].identity] for name in untracked if raw[name].identity in listed}


def _is_alias(ema: StoredEma) -> bool:
    raw = ema.network.tensors if ema.network else {}
    return all(name in raw and raw[name].identity == tensor.identity for name, tensor in ema.tensors.items())


def _may_be_a_stash(state: StateDict, ema: StoredEma) -> bool:
    """Whether it has the EMA's shapes and no other role. An EMA equals its model early on too, beside a `best`."""
    if words.has(state.location, "stale", "auxiliary", "teacher", "optimizer", "master_fragment"):
        return False
    if state.has_average_name and not words.has(state.location, "stash"):
        # It is a second average, unless it lies beside a shadow in one EMA class.
        parent, _, key = state.location.rpartition(".")
        ema_parent, _, ema_key = ema.location.rpartition(".")
        if parent != ema_parent or words.is_shadow_name(key) or not words.is_shadow_name(ema_key):
            return False
    return {tensor.shape for tensor in ema.tensors.values()} <= {tensor.shape for tensor in state.tensors.values()}


def _are_equal(tensors: Tensors, others: Tensors) -> bool:
    """By a sample, from all over the model, since frozen layers are equal in any case."""
    from emacli.recognise.values import head  # which loads NumPy

    names = [name for name, tensor in tensors.items() if tensor.dtype.kind == "float" == others[name].dtype.kind]
    sampled = names[:: -(len(names) // SWAP_PROBES + 1)]
    return bool(sampled) and all(head(tensors[name]).tolist() == head(others[name]).tolist() for name in sampled)


def _with_stash_restored(weights: WeightSet, swapped_at: str, stash: StoredEma) -> WeightSet:
    if weights.is_average:
        return replace(weights, shadows=stash.location) if weights.shadows == swapped_at else weights
    if weights.location != swapped_at:
        return weights
    ties = {name: stash.tensors[tied] for name, tied in _ties(weights.tensors, stash.tensors).items()}
    return replace(weights, location=stash.location, tensors=weights.tensors | stash.tensors | ties, swapped=True)


def _copies_of_ema(stash: StoredEma | None, emas: list[StoredEma]) -> tuple[Path, ...]:
    path = stash.network.path if stash and stash.network else ()
    return (path,) if path and not _is_alias(emas[0]) else ()


def _swapped_back(raw: WeightSet, ema: WeightSet, is_known: bool) -> tuple[WeightSet, WeightSet]:
    """For a trainer that saves each in the other's place. Unless that is known, each goes by its location."""
    if not is_known:
        return replace(raw, name=raw.location), replace(ema, name=ema.location, stored=None)
    stored = {name: ema.wrapped.get(name, name) for name in ema.stored or () if name in raw.tensors}
    problem = raw.problem if ema.problem == NOT_STARTED else ema.problem
    return (
        replace(raw, location=ema.location, tensors=ema.tensors, swapped=True, problem=problem),
        replace(ema, location=raw.location, tensors=raw.tensors, swapped=True, stored=stored, shadows=ema.location),
    )
