"""Describes each save of a series, and keeps only what the series needs of it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from emacli.base.errors import EmacliError, UndecidedError
from emacli.base.spelling import option
from emacli.base.text import listing, natural_key
from emacli.base.threads import map_ahead
from emacli.formats.containers import interpreting
from emacli.inputs.adapters import adapter_settings
from emacli.manifest import WeightSet
from emacli.outputs.companions import other_networks, prefix_of
from emacli.outputs.side_files import config_folder
from emacli.posthoc.batch_norm import with_live_statistics
from emacli.recognise import words
from emacli.recognise.catalogue import catalogue
from emacli.recognise.counters import Stamp
from emacli.recognise.description import Description, depends_on, describe, is_named_as_average, without
from emacli.recognise.discover import Found
from emacli.recognise.ema_files import Roles
from emacli.recognise.explanation import STATED, STRUCTURE
from emacli.recognise.folders import Folders
from emacli.recognise.members import Member, Pair, Purpose, Term
from emacli.recognise.trainer_paths import PathCheck
from emacli.recognise.weight_sets import NOT_STARTED
from emacli.settings.parse import Settings
from emacli.storage.locate import check_unchanged
from emacli.tensors.names import may_hold_adapter
from emacli.tensors.records import entries, lookup
from emacli.tensors.table import Layout, Table

if TYPE_CHECKING:
    from emacli.outputs.copies import Copies


class Reader:
    """Reads saves, and holds the full description of the latest one only."""

    def __init__(self, settings: Settings, purpose: Purpose, default_source: str | None = None) -> None:
        self.settings, self.purpose = settings, purpose
        self.source = settings.reading.source or default_source
        self.folders = Folders(catalogue(settings.reading.trainer))
        self.logged_scores: dict[Member, float] = {}  # what `--best` took from `--metrics`
        self._layouts: list[Layout] = []
        self._held: tuple[Found, Description] | None = None

    def description(self, member: Member) -> Description:
        if self._held is None or self._held[0] is not member.found:
            description = self._described(member.found)
            if description is not member.found.description:
                check_unchanged(member.files)
            self._held = (member.found, description)
        return self._held[1]

    def history(self, member: Member) -> list[object]:
        """The entries of its trainer's log."""
        return _history(self.description(member))

    def _described(self, item: Found) -> Description:
        reading = self.settings.reading
        if item.description and item.description.read_as == depends_on(reading, item.lags):
            return item.description
        return describe(item.place, reading, self.folders, item.lags)

    def keeping_descriptions(self, found: list[Found]) -> list[Found]:
        pairs = zip(found, self._describe(found), strict=True)
        return [item if isinstance(own, EmacliError) else replace(item, description=own) for item, own in pairs]

    def _table(self, description: Description, weights: WeightSet) -> Table:
        """A loaded run is used again and again, so it keeps the tables of its whole sets."""
        position = next((at for at, own in enumerate(description.sets) if own.tensors is weights.tensors), None)
        if position is None or not description.copies:
            return Table(description.in_memory(weights), self._layouts)
        if position not in description.tables:
            description.tables[position] = Table(description.in_memory(weights), self._layouts)
        return description.tables[position]

    def chosen(self, description: Description, source: str | None) -> WeightSet:
        reading = self.settings.reading
        whole = description.choose(source, reading.module)
        weights = without(whole, reading.exclude)
        if not weights.tensors:
            raise EmacliError(
                f"{description.place}: {option('exclude')} leaves none of its tensors: {listing(whole.tensors, 3)}"
            )
        return with_live_statistics(description, weights, reading.module)

    def read(self, found: list[Found]) -> list[Member]:
        """In the order given. A save that cannot be used carries its refusal, which may turn out not to matter."""
        # The newest is most likely last in natural order, and then it need not be described twice.
        order = sorted(enumerate(found), key=lambda pair: natural_key(pair[1].place.path))
        members, paths = [], PathCheck()
        for (position, item), described in zip(order, self._describe([item for _, item in order]), strict=True):
            if isinstance(described, EmacliError):
                stamp = Stamp(item.place, is_typed=item.named)
                members.append(Member(item, (position,), stamp, refusal=described, is_unreadable=True))
            else:
                with interpreting(item.place):
                    members.append(self._member(item, position, described))
                self._held = (item, described)
                paths.add(described.traits.lookups, len(described.sets))
        paths.check(needs_ema=(self.source or "").startswith("ema"))
        return sorted(members, key=lambda member: member.positions)

    def with_roles(self, members: list[Member], roles: Roles) -> list[Member]:
        """Read again those saves in which the values show another EMA than the names do."""
        if self.purpose == "bundle" and self.source in (None, "raw") and not self.settings.method.stored:
            return members  # both copies are averaged, since the one that lags may only be a target network
        changed = {}
        for member in members:
            is_contradicted = any(roles.lags.get(pair.locations) is False for pair in [member.pair] if pair)
            has_news = any(roles.lags.values()) or is_contradicted
            if member.mirrors and has_news and member.found.lags != roles.lags:
                changed[member] = replace(member.found, lags=roles.lags)
            elif member.place.path in roles.files and member.refusal and self.source == "ema":
                changed[member] = replace(member.found, is_ema_file=True)
        again = zip(changed, self.read(list(changed.values())), strict=True)
        renewed = {old: replace(new, positions=old.positions) for old, new in again}
        return [renewed.get(member, member) for member in members]

    def _describe(self, found: list[Found]) -> Iterator[Description | EmacliError]:
        def attempt(item: Found) -> Description | EmacliError:
            try:
                return self._described(item)
            except EmacliError as error:
                return error

        is_remote = any(item.place.remote for item in found)
        return map_ahead(attempt, found, 8) if is_remote else map(attempt, found)

    def _member(self, item: Found, position: int, description: Description) -> Member:
        checkpoint, reading = description.checkpoint, self.settings.reading
        sets, has_lead, refusal = self._sets_or_refusal(description, item)
        others: dict[str, WeightSet] = {}
        for_bundle: dict[str, Any] = {"files": checkpoint.files}
        if self.purpose != "file" and not refusal:
            source = None if item.is_ema_file else self.source
            others = other_networks(description, sets[-1] if sets else None, source, reading, self.purpose)
            for_bundle |= self._for_bundle(description, sets, others) if self.purpose == "bundle" else {}
            sets = sets or [*others.values()][:1]
        terms = [Term(_bare(weights), self._table(description, weights)) for weights in sets]
        beside = self._beside(description, terms) if reading.check or self.settings.method.stored else []
        keys = description.save.parts if item.place.is_folder else entries(checkpoint.tree)
        return Member(
            found=item,
            positions=(position,),
            stamp=_stamp(item, description, reading.step_from),
            format=checkpoint.format,
            traits=replace(description.traits, scores={}),
            metric=description.facts.metric(reading.metric, description.metric_sections) if reading.metric else None,
            recipe=checkpoint.recipe,
            adapter=adapter_settings(description) if any(may_hold_adapter(s.tensors) for s in sets) else {},
            contents=frozenset(map(str, keys)) if len(keys) < 100 else frozenset(),
            config_folder=config_folder(description, sets[-1] if sets else None, reading.module),
            last_logged=next((entry for entry in _history(description)[::-1] if lookup(entry, "loss")), None),
            refusal=refusal,
            terms=terms,
            others={location: self._table(description, network) for location, network in others.items()},
            has_lead=has_lead,
            beside=beside,
            pair=self._pair(description, [*terms, *beside]) if reading.check else None,
            mirrors=tuple(self._mirrors(description)) if reading.check else (),
            **for_bundle,
        )

    def _sets_or_refusal(
        self, description: Description, item: Found
    ) -> tuple[list[WeightSet], bool, EmacliError | None]:
        """The sets that the job reads, whether one network leads the others, and why the save cannot be used."""
        try:
            return self._sets(description, item), True, None
        except UndecidedError as refusal:
            takes_all = self.purpose != "file" and self.source is None and description.traits.swapped != "unknown"
            return [], False, None if takes_all else refusal
        except EmacliError as refusal:
            return [raw] if (raw := description.named("raw")) and raw.tensors else [], True, refusal

    def _mirrors(self, description: Description) -> Iterator[Pair]:
        for mirror in description.mirrors:
            sides = (mirror.first_tensors, mirror.second_tensors)
            first, second = (Table(description.in_memory(WeightSet("", "", side)), self._layouts) for side in sides)
            yield Pair(first, second, (mirror.first, mirror.second))

    def copies(self, description: Description, weights: WeightSet | None) -> "Copies":
        from emacli.outputs.copies import Copies  # only a bundle needs it

        replaces_raw = weights is None or (weights.name == "raw" and not description.named("ema"))
        return Copies(description, self.settings.reading, self.folders, replaces_raw)

    def _for_bundle(
        self, description: Description, sets: list[WeightSet], others: dict[str, WeightSet]
    ) -> dict[str, Any]:
        """A member's fields for the other copies of its weights, such as float32 masters."""
        try:
            copies = self.copies(description, sets[-1] if sets else None)
        except EmacliError:  # old saves are often stripped of their optimizers; the newest is refused when copied
            return {}
        tensors = {prefix_of(at) + name: t for at, network in others.items() for name, t in network.tensors.items()}
        exact = copies.most_exact((sets[0].tensors if len(sets) == 1 else {}) | tensors | copies.extras)
        if not copies.extras and not exact:
            return {}
        return {
            "exact": Table(copies.extras | exact, self._layouts),
            "extras": frozenset(copies.extras),
            "buckets": frozenset(copies.buckets),
            "files": [*description.checkpoint.files, *copies.files],
        }

    def _sets(self, description: Description, item: Found) -> list[WeightSet]:
        method, source = self.settings.method, self.source
        is_vouched = self.settings.reading.source == "ema" and len(description.sets) == 1
        is_in_ema_folder = item.run is not None and words.is_average_name(item.place.parent.name)
        if item.is_ema_file or (is_vouched and (is_in_ema_folder or is_named_as_average(description.checkpoint))):
            source = None
        is_stated = bool(description.traits.sigma_rels) and method.is_timed
        if source is None and description.averages and (is_stated or method.stored):
            # The raw weights come last, so that counters and statistics are copied from them.
            names = [weights.name for weights in description.averages if weights.problem != NOT_STARTED]
            names += ["raw"] if description.named("raw") or not names else []
            return [self.chosen(description, name) for name in names]
        return [self.chosen(description, source)]

    def _beside(self, description: Description, terms: list[Term]) -> list[Term]:
        """The save's other sets, as evidence. There are none if the user chose a set by its path."""
        sets = [*description.averages, *filter(None, [description.named("raw")])]
        if self.source not in (None, "ema", *(weights.name for weights in sets)):
            return []
        beside, used = [], {term.weights.name for term in terms}
        for name in [weights.name for weights in sets if weights.name not in used and weights.tensors]:
            with suppress(EmacliError):  # it is unusable, or lacks the module
                weights = description.choose(name, self.settings.reading.module)
                beside.append(Term(_bare(weights), self._table(description, weights)))
        return beside

    def _pair(self, description: Description, terms: list[Term]) -> Pair | None:
        """The two sets whose names the values can check."""
        named = {term.weights.name: term for term in terms}
        raw, ema = named.get("raw"), named.get("ema")
        if not raw or not ema or self.source not in (None, "raw", "ema"):
            return None
        if description.traits.strength == STATED and description.traits.trainer:
            return None
        return Pair(raw.table, ema.table, (raw.weights.location, ema.weights.location))


def _history(description: Description) -> list[object]:
    history = description.facts.get(description.traits.history) if description.traits.history else None
    return history if type(history) is list else []


def _bare(weights: WeightSet) -> WeightSet:
    stored: dict[str, str] | None = {} if weights.is_average else None
    return replace(weights, tensors={}, wrapped={}, extras={}, buffers=frozenset(), versions=None, stored=stored)


def _stamp(found: Found, description: Description, rule: str | None) -> Stamp:
    traits, recipe = description.traits, description.checkpoint.recipe
    steps, strength = description.steps, STRUCTURE if traits.step is None else traits.strength
    inputs = lookup(recipe, "inputs")
    if not steps and type(inputs) is list and len(inputs) == 1 and lookup(recipe, "clock") in ("steps", "images"):
        step = lookup(inputs, 0, "step")  # an extraction or conversion keeps the step of its one input
        steps = {"the recipe": step} if type(step) is int else {}
    ruled = description.facts.number(rule.removeprefix("key:")) if rule else None
    return Stamp(found.place, steps, description.epoch, traits.unit, strength, found.named, ruled)
