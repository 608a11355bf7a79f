"""From paths to a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.inputs.model import model_of
from emacli.inputs.reader import Reader
from emacli.inputs.select import select
from emacli.manifest import Clock, Manifest, Model, Snapshot
from emacli.outputs.buckets import check_buckets
from emacli.outputs.companions import prefix_of
from emacli.outputs.configs import SideFiles, config_for_output
from emacli.posthoc.advice import suggest_stored
from emacli.posthoc.stored import Averages
from emacli.recognise import runs, verify
from emacli.recognise.counters import read_counters
from emacli.recognise.discover import warn_of_helpers
from emacli.recognise.explanation import STATED, Exclusion, Explanation
from emacli.recognise.members import Member, Purpose, Term
from emacli.recognise.series import recognise, scan, without_strays
from emacli.recognise.steps import Rival, check_rival, with_steps
from emacli.settings.parse import Settings
from emacli.settings.records import Selection
from emacli.storage.places import Place
from emacli.storage.sources import Source
from emacli.tensors.table import Layout, Table


@dataclass(eq=False)
class Series:
    members: list[Member]  # oldest first
    clock: Clock
    reader: Reader
    explanation: Explanation
    protected: tuple[Source, ...] = ()
    typed: int | None = None
    rival: Rival | None = None
    broken: Sequence[Member] = ()  # saves that could not be read, and may or may not matter
    _averages: dict[tuple[Member, ...], Averages] = field(default_factory=dict, init=False)

    def select(self, selection: Selection, hints: Notes | None = None) -> list[Member]:
        """The saves that go in. Doubt about the series is a refusal only here, where the result depends on it.

        `hints` takes the notes that hold only for the method's present values.
        """
        settings, members = self.reader.settings, self.members
        chosen = select(members, self.clock, selection, self.reader, self.explanation.notes)
        is_bounded = selection.last or selection.from_step or selection.start_step
        for member in self.broken:
            if member.refusal and not (is_bounded and () < member.name.counters < chosen[0].name.counters):
                raise member.refusal
        if refusal := next((member.refusal for member in chosen if member.refusal), None):
            raise refusal
        self._check(chosen, settings.is_about_time)
        method, reading = settings.method, settings.reading
        is_plain = method.is_timed and not (method.stored or method.paper or method.per == "checkpoint")
        if is_plain and reading.check and not reading.source and self.clock.counts_steps:
            suggest_stored(self.averages(chosen), chosen, method, hints or self.explanation.notes)
        return chosen

    def averages(self, chosen: list[Member]) -> Averages:
        """Kept, since `tune` asks again for each candidate."""
        if tuple(chosen) not in self._averages:
            self._averages[tuple(chosen)] = Averages(self.members, chosen, self.clock, self.reader.settings)
        return self._averages[tuple(chosen)]

    def check_order(self) -> None:
        self._check(self.members, is_about_time=True)

    def _check(self, chosen: list[Member], is_about_time: bool) -> None:
        settings, members = self.reader.settings, self.members
        if is_about_time and self.rival:
            check_rival(self.rival, chosen, settings, self.explanation)
        first, last = chosen[0].step or 0, chosen[-1].step or 0
        runs.check_steps_differ([member for member in members if first <= (member.step or 0) <= last], settings)
        is_series = len({member.step for member in chosen}) == len(chosen)
        is_series &= self.clock.origin != "position" or (is_about_time and all(m.found.is_swept for m in members))
        if settings.reading.check and is_series:
            if is_about_time or chosen[-1].found.run:
                runs.check_lineage([member for member in members if (member.step or 0) <= last], self.reader)
                verify.check_one_run(members, chosen, self.clock.origin == "given", self.explanation)
            verify.check_not_swapped(members, chosen, self.explanation)

    def manifest(self, members: list[Member]) -> Manifest:
        explanation = replace(
            self.explanation, left_out=list(self.explanation.left_out), decisions=list(self.explanation.decisions)
        )
        chosen = set(members)
        passed = [member for member in (*self.members, *self.broken) if member not in chosen]
        explanation.leave_out(passed, Exclusion("not selected", STATED, is_weights=False, tell="nobody"))
        self._check_exclusions(members[-1])
        companions, reader = self._companions(members), self.reader
        side_files = config_for_output(self.members, members, self.clock, reader.settings, reader.purpose, explanation)
        if self.reader.purpose != "file":
            warn_of_helpers(explanation)
        layouts: list[Layout] = []
        extras = _extras(members)
        models = self._models(members, companions, side_files)
        newest = models[id(members[-1].terms[-1])]
        snapshots = [
            self._snapshot(
                member, term, _joined(member, term, companions, extras, layouts), models.get(id(term), newest)
            )
            for member in members
            for term in member.terms
        ]
        if members[-1].buckets:
            check_buckets(snapshots, self.reader.settings)
        if self.reader.settings.method.is_timed:
            snapshots = self._with_profiles(snapshots, members, explanation)
        decisions, left_out = tuple(explanation.decisions), tuple(explanation.left_out)
        return Manifest(tuple(snapshots), self.clock, self.protected, self.typed, decisions, left_out)

    def _with_profiles(
        self, snapshots: list[Snapshot], members: list[Member], explanation: Explanation
    ) -> list[Snapshot]:
        averages, known = self.averages(members), []
        if averages.are_unmarked:
            explanation.notes.note(
                "the files do not mark their weights as averages; they are taken as the stored averages described"
            )
        for snapshot, term in zip(snapshots, (term for member in members for term in member.terms), strict=True):
            if (track := averages.track(term)) and (profile := averages.profile(track, explanation)):
                snapshot = replace(snapshot, profile=profile.schedule, statistics=track.statistics, noise=profile.noise)
            known.append(snapshot)
        return known

    def _models(self, members: list[Member], companions: list[str], side_files: SideFiles) -> dict[int, Model]:
        """By the id of each term that may come last in the sum. A fit sorts the terms of the newest step."""
        last = [(members[-1], members[-1].terms[-1])]
        if self.reader.settings.method.is_timed:
            last = [(member, term) for member in members if member.step == members[-1].step for term in member.terms]
        return {
            id(term): model_of(member, term.weights.name, companions, side_files, self.reader, self.explanation)
            for member, term in last
        }

    def _snapshot(self, member: Member, term: Term, table: Table, model: Model) -> Snapshot:
        weights = term.weights
        return Snapshot(
            path=member.place.path,
            format=member.format,
            name=weights.name if member.has_lead else "all",
            location=weights.location if member.has_lead else ".",
            table=table,
            step=member.step_of(term, self.clock),
            saved_at=member.step,
            model=model,
            files=tuple(member.files),
            is_average=weights.is_average,
            is_alone=len(member.terms) == 1,
            metric=self.reader.logged_scores.get(member, member.metric),
            adapter=member.adapter,
            positions=member.positions,
            buckets=member.buckets,
        )

    def _check_exclusions(self, newest: Member) -> None:
        reading = self.reader.settings.reading
        if reading.exclude:
            description = self.reader.description(newest)
            module = f"{reading.module.rstrip('.')}." if reading.module else ""
            names = [name.removeprefix(module) for own in description.sets for name in own.tensors]
            names += [prefix_of(own.location) + name for own in description.sets for name in own.tensors]
            check_exclusions(reading.exclude, names)

    def _companions(self, members: list[Member]) -> list[str]:
        """Those that every save has alike. Stored averages say nothing about the other networks' history."""
        newest = members[-1]
        if not newest.has_lead:
            return list(newest.others)
        if self.reader.settings.method.stored or any(len(member.terms) > 1 for member in members):
            return []

        def shapes(table: Table | None) -> object:
            return table and dict(zip(table.layout.names, table.layout.shapes, strict=True))

        return [
            own
            for own, table in newest.others.items()
            if all(shapes(m.others.get(own)) == shapes(table) for m in members)
        ]


def check_exclusions(patterns: tuple[str, ...], names: list[str]) -> None:
    for pattern in patterns:
        if pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
            raise EmacliError(f"{option('exclude', pattern)} matches no tensor. They look like {listing(names[:3])}")


def _joined(member: Member, term: Term, companions: list[str], extras: frozenset[str], layouts: list[Layout]) -> Table:
    if not companions and not member.exact:
        return term.table
    tensors = term.table.tensors() if member.has_lead else {}
    for location in companions:
        own = member.others.get(location)
        tensors |= {prefix_of(location) + name: tensor for name, tensor in (own.tensors() if own else {}).items()}
    tensors = tensors or term.table.tensors()
    exact = member.exact.tensors() if member.exact else {}
    return Table(tensors | {name: t for name, t in exact.items() if name in tensors or name in extras}, layouts)


def _extras(members: list[Member]) -> frozenset[str]:
    """A bundle averages what only a copy of the weights holds from the same copy in each save."""
    newest = members[-1]
    for member in members:
        if lacking := sorted(newest.extras - member.extras):
            raise EmacliError(
                f"{member}: it lacks {listing(lacking, 3)}, so {option('bundle')} cannot average that in {newest}. "
                f"Choose saves that all have this copy of the weights, or leave out {option('bundle')}"
            )
    return newest.extras


def as_series(members: list[Member], typed: int | None, reader: Reader, explanation: Explanation) -> Series:
    members, clock, typed, rival = recognise(members, typed, reader, explanation)
    protected = tuple(file for member in members for file in member.files if member.found.run is None)
    return Series(members, clock, reader, explanation, protected, typed, rival)


def load_series(paths: Sequence[str | Place], settings: Settings, purpose: Purpose, notes: Notes) -> Series:
    reader, explanation = Reader(settings, purpose), Explanation(notes)
    members, protected, typed = scan(paths, reader, explanation)
    broken = [member for member in members if member.is_unreadable]
    if refusal := next((m.refusal for m in broken if m.found.named or len(broken) == len(members)), None):
        raise refusal
    series = as_series([member for member in members if not member.is_unreadable], typed, reader, explanation)
    return replace(series, protected=tuple(dict.fromkeys(protected + series.protected)), broken=broken)


def each_alone(paths: Sequence[str | Place], settings: Settings, purpose: Purpose, notes: Notes) -> list[Series]:
    """For extracting: a series of one for each save, whose default set is the EMA."""
    reader, explanation = Reader(settings, purpose, default_source="ema"), Explanation(notes)
    members, protected, _ = scan(paths, reader, explanation, keeps_results=True)
    members = without_strays(members, explanation)
    if refusal := next((member.refusal for member in members if member.refusal), None):
        raise refusal
    timing, _ = read_counters([member.stamp for member in members], None)
    members = with_steps(members, timing.steps)
    if settings.reading.check and None not in timing.steps and len(set(timing.steps)) == len(members) > 1:
        ordered = sorted(members, key=lambda member: member.step or 0)
        verify.check_not_swapped(ordered, ordered, explanation)
    return [Series([member], timing.clock, reader, explanation, protected) for member in members]
