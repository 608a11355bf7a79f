"""Finds an EMA by its lag, under any name: beside the raw weights in each save, or in files of its own."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

from emacli.base.errors import UndecidedError
from emacli.recognise import values, witnesses, words
from emacli.recognise.discover import several_runs
from emacli.recognise.explanation import NAME, STRUCTURE, Exclusion, Explanation
from emacli.recognise.families import Family, grouped, may_have_siblings, only_those_like, share_tensors
from emacli.recognise.filenames import varying_digits
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.recognise.order import in_order, judge
from emacli.tensors.table import Table

MOST_SAVES, MOST_FAMILIES = 8, 6
SIDE_FILE = "an EMA side file; --source ema reads those"


@dataclass(frozen=True)
class Roles:
    """What the values say about which weights are an EMA. Where they cannot tell, the names decide."""

    lags: dict[tuple[str, str], bool] = field(default_factory=dict)  # whether the second location lags the first
    files: frozenset[str] = frozenset()  # the paths of saves that are a neighbour's EMA


def measure_roles(members: list[Member]) -> Roles:
    families, lags, files = _families(members), dict[tuple[str, str], bool](), set[str]()
    if mirrored := next((family for family in families if family[-1].mirrors), None):
        saves = _newest(mirrored)
        for locations in [pair.locations for pair in mirrored[-1].mirrors]:
            pairs = [pair for member in saves for pair in member.mirrors if pair.locations == locations]
            tables = [(pair.first, pair.second) for pair in pairs]
            verdicts = {locations: _lags(tables), locations[::-1]: _lags([pair[::-1] for pair in tables])}
            if not all(verdicts.values()):
                lags |= {key: verdict for key, verdict in verdicts.items() if verdict is not None}
    for raw, average in permutations(families, 2):
        if _may_be_its_ema(raw, average) and _follows(raw, average) and not _follows(average, raw):
            if _is_named_as_ema(raw[0]) and not _is_named_as_ema(average[0]):
                raise UndecidedError(
                    f"{raw[-1]} is named as the EMA, but by their values it runs ahead of {average[-1]}. Name the "
                    "files that you mean",
                    *(only_those_like(family[0], family) for family in (raw, average)),
                )
            files.update(member.place.path for member in average)
    return Roles(lags, frozenset(files))


def _families(members: list[Member]) -> list[Family]:
    """Those with several saves, the largest first."""
    numbered = (m for m in members if m.probe and may_have_siblings(m) and not m.name.is_alias)
    families = grouped(numbered, lambda m: (m.folder, m.name.family, m.name.is_average, m.name.words.count("ema")))
    return sorted((family for family in families.values() if len(family) > 1), key=len, reverse=True)[:MOST_FAMILIES]


def _newest(family: Family) -> Family:
    """In order. Empty if the order is in doubt, since an EMA runs ahead when time runs backwards."""
    timing, rival = judge(family)
    is_sure = None not in timing.steps and (rival is None or in_order(family, rival) == in_order(family, timing))
    return in_order(family, timing)[-MOST_SAVES:] if is_sure else []


def _lags(pairs: Sequence[tuple[Table | None, Table | None]]) -> bool | None:
    rows = values.path([raw for raw, _ in pairs], [average for _, average in pairs]) if len(pairs) > 1 else None
    return None if rows is None else witnesses.is_average_of(rows[: len(pairs)], rows[len(pairs) :])


def _may_be_its_ema(raw: Family, average: Family) -> bool:
    """Two runs differ in a setting, lie in two folders that were each given, or each have an optimizer."""
    a, b = raw[-1], average[-1]
    are_together = a.folder == b.folder or (a.found.run is not None and a.found.run is b.found.run)
    return are_together and a.name.settings == b.name.settings and share_tensors(a, b) and not _can_resume(b)


def _can_resume(member: Member) -> bool:
    return any(words.has(key, "optimizer") for key in member.contents)


def _follows(raw: Family, average: Family) -> bool | None:
    twins = _twins(raw, average)
    return _lags([(member.probe, twins[member].probe) for member in _newest(raw) if member in twins])


def _twins(raw: Family, average: Family) -> dict[Member, Member]:
    """Each raw save's partner: the one with the same numbers in its name."""
    partners = dict(zip(varying_digits([member.place.name for member in average]), average, strict=True))
    numbers = varying_digits([member.place.name for member in raw])
    return {member: partners[key] for member, key in zip(raw, numbers, strict=True) if key in partners}


def _is_named_as_ema(member: Member) -> bool:
    in_ema_folder = member.found.is_beside and words.is_average_name(os.path.basename(member.folder))
    return member.recipe is None and (member.name.is_average or in_ema_folder)


def with_one_kind(
    members: list[Member], roles: Roles, source: str | None, keeps_both: bool, explanation: Explanation
) -> list[Member]:
    """Where raw weights and their EMAs lie in separate files, keep those that the job asks for."""
    sides = {member for member in members if member.place.path in roles.files} | set(_named_as_side_files(members))
    members = _without_neighbours(members, sides, explanation)
    if not sides:
        return members
    plain = [member for member in members if member not in sides]
    marked = _marked_as_side_files(plain, [member for member in members if member in sides])
    basis = STRUCTURE if roles.files else NAME
    if roles.files:
        example, evidence = min(roles.files), "their values lag those of the saves beside them"
        explanation.decided("the series", "ema files", f"those named like {example}", basis, evidence, "--source")
    if keeps_both:
        return [marked.get(member, member) for member in members]
    holds_averages = [member.terms[-1].weights.is_average for member in plain if member.terms]
    # A lone side file does not outrank the EMA in each save.
    if source == "ema" and (_families(list(marked)) or not any(holds_averages)):
        exclusion = Exclusion("its EMA lies beside it", basis, is_weights=False)
        unwanted = [member for member in plain if member.found.is_swept]
    else:
        exclusion, folders = Exclusion(SIDE_FILE, basis), {member.folder for member in plain}
        unwanted = [member for member in marked if member.found.run or member.folder in folders]
        unwanted = unwanted if source == "ema" or not all(holds_averages) else []
    members = explanation.sift(members, [(member, exclusion) for member in unwanted])
    return [marked.get(member, member) for member in members]


def _named_as_side_files(members: list[Member]) -> list[Member]:
    """Files named as an EMA, beside a series that is not. Otherwise the word is part of the run's name."""
    marked = list(filter(_is_named_as_ema, members))
    if not marked:
        return []
    plain = [m for m in members if not _is_named_as_ema(m) and may_have_siblings(m) and not m.name.is_alias]
    counters = {member.name.counters for member in plain if member.name.counters}
    if not any(member.name.counters in counters for member in marked):
        # MACE marks the saves of its last stage with `swa`, but they are the run itself, optimizer and all.
        is_last_stage = all(_can_resume(m) and m.name.counters for m in marked)
        if len(plain) < 2 or (is_last_stage and all(member.contents == plain[-1].contents for member in marked)):
            return []
    return [member for member in marked if member.pair is None and len(member.terms) == 1]


def _marked_as_side_files(plain: list[Member], sides: list[Member]) -> dict[Member, Member]:
    """An EMA's file often lacks the step that its raw save records."""
    marked = {member: replace(member, is_side_file=True) for member in sides}
    for raw in _families(plain)[:1]:
        for family in _families(sides):
            for member, twin in _twins(raw, family).items():
                if not twin.stamp.steps:
                    stamp = replace(twin.stamp, steps=member.stamp.steps, epoch=member.stamp.epoch)
                    marked[twin] = replace(marked[twin], stamp=stamp)
    return marked


def _without_neighbours(members: list[Member], sides: set[Member], explanation: Explanation) -> list[Member]:
    """A folder beside the run's was read only in case that one of the two holds the other's EMAs."""
    for run, saves in grouped(members, lambda member: member.found.run).items():
        if run is None or not run.neighbours:
            continue
        is_upside_down = all(m in sides for m in saves if is_numbered(m.place) and not m.found.is_beside)
        for folder in run.neighbours:
            inside = [member for member in saves if member.found.is_beside and member.folder == folder.path]
            if is_upside_down or any(member in sides for member in inside):
                continue
            if run.is_contested:
                raise several_runs(folder.parent, [run.folder, folder])
            explanation.leave_out([folder], Exclusion(f"not among the saves in {run.folder}", STRUCTURE))
            members = [member for member in members if member not in inside]
    return members
