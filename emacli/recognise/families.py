"""Saves that are named alike form a family. One family is the series; another may be its EMA, or another network."""

import glob
import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from emacli.base.answers import Change
from emacli.base.errors import UndecidedError
from emacli.base.text import listing
from emacli.formats.huggingface import STANDARD_NAME
from emacli.recognise import values, witnesses
from emacli.recognise.counters import read_counters
from emacli.recognise.filenames import count
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.settings.parse import Settings

K = TypeVar("K", bound=Hashable)
Family = list[Member]
SAMPLED = 6  # saves on each side of a seam


def grouped(members: Iterable[Member], key: Callable[[Member], K]) -> dict[K, Family]:
    groups: dict[K, Family] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def by_folder(members: list[Member]) -> list[Family]:
    """What each folder or `*` brought in. Files that were named one by one are meant, and are in none of these."""
    swept = (member for member in members if member.found.is_swept)
    return list(grouped(swept, lambda member: member.found.run or member.folder).values())


def may_have_siblings(member: Member) -> bool:
    return member.name.varies and not STANDARD_NAME.fullmatch(member.place.name)


def share_tensors(a: Member, b: Member) -> bool:
    return bool(a.probe and b.probe and not a.probe.layout.rows.keys().isdisjoint(b.probe.layout.names))


def candidates(members: Family) -> list[Family]:
    """The families of one folder that could be its series. More than one is a question, and none a soup."""
    varying = [member for member in members if may_have_siblings(member) and not member.found.hint]
    varying = [member for member in varying if not member.is_side_file] or varying
    plain = [member for member in varying if not member.name.is_alias] or varying
    families = [_without_exports(family) for family in grouped(plain, lambda member: member.name.family).values()]
    several = [family for family in families if len(family) > 1]
    if not several:
        numbered = [family for family in families if is_numbered(family[0].place)]
        return numbered if len(numbered) == 1 and members[0].found.run else []
    named = [family for family in several if not family[0].name.family or family[0].name.has("deployed")]
    named = named or [family for family in several if not family[0].name.has("auxiliary")]
    if len(named) == 1:  # its name is that of the model, so the families of other networks are no rivals
        several = [family for family in several if family is named[0] or share_tensors(family[-1], named[0][-1])]
    # A `*` over a few models that merely have numbers may well be a soup.
    if not all(family[0].found.run or family[0].name.is_labelled for family in several):
        return several if len(several) == 1 and len(several[0]) > 2 else []
    if len(several) == 1:
        return _split_by_a_setting(several[0]) or _split_by_values(several[0]) or several
    return [[member for family in several for member in family]] if _are_stages(several) else several


def _without_exports(family: Family) -> Family:
    """Less `model_fp16.pt` or `step_800_fp16.pt`, whose only number, or whose dtype, is not like the others'."""
    usual = max(grouped(family, lambda member: (bool(member.name.counters), member.dtypes)).values(), key=len)
    counters = {member.name.counters for member in usual}
    if len(usual) == len(family) or counters == {()}:
        return family
    return [m for m in family if m.name.counters and (m.dtypes == usual[0].dtypes or m.name.counters not in counters)]


def overlap(families: list[Family]) -> bool:
    """Whether they are several, and their steps do not follow each other."""
    return len(families) > 1 and not _in_stages(families)


def _in_stages(families: list[Family]) -> list[Family]:
    """Each in order, after the one whose steps it continues. Empty if they do not continue each other."""
    members = [member for family in families for member in family]
    steps = read_counters([member.stamp for member in members], None)[0].steps
    step_of = {member: step or 0 for member, step in zip(members, steps, strict=True)}
    stages = sorted((sorted(family, key=step_of.__getitem__) for family in families), key=lambda f: step_of[f[0]])
    return stages if None not in steps and all(step_of[a[-1]] < step_of[b[0]] for a, b in pairwise(stages)) else []


def _are_stages(families: list[Family]) -> bool:
    """Whether their weights continue each other as well as their steps, as after a restart under another name."""
    stages = _in_stages(families)
    return bool(stages) and all(_are_apart(a[-SAMPLED:], b[:SAMPLED]) is False for a, b in pairwise(stages))


def _are_apart(first: Family, second: Family) -> bool | None:
    rows = values.path([member.probe for member in first], [member.probe for member in second])
    return None if rows is None else witnesses.are_apart(rows[: len(first)], rows[len(first) :])


def _split_by_values(family: Family) -> list[Family]:
    """`agent0_ep5` and `agent1_ep5` are two networks if that number sorts the saves into groups far apart."""
    numbers = {member: re.findall(r"\d+", member.name.text) for member in family}
    if len(set(map(len, numbers.values()))) > 1 or family[0].traits.sigma_rels or family[0].traits.profile is not None:
        return []
    for column in range(len(numbers[family[0]])):
        groups = list(grouped(family, lambda member: numbers[member][column]).values())  # noqa: B023
        if len(groups) > 1 and all(2 < len(group) >= len(groups) for group in groups):
            first, second = (values.thinned(group, 2 * SAMPLED) for group in groups[:2])
            if _are_apart(first, second):
                return groups
    return []


def _split_by_a_setting(family: Family) -> list[Family]:
    """`r18` and `r50` are two runs if each has several saves and they overlap in time. A score rarely repeats."""
    for tag in range(min(len(member.name.tags) for member in family)):
        groups = grouped(family, lambda member: member.name.tags[tag][0])  # noqa: B023
        if len(groups) < 2 or any(len(group) < 2 for group in groups.values()):
            continue
        times = sorted((_time_without(member, text), text) for text, group in groups.items() for member in group)
        # At equal times, the number may be a profile, or count within an epoch.
        is_distinct = len({time for time, _ in times}) == len(times)
        if is_distinct and sum(a[1] != b[1] for a, b in pairwise(times)) >= len(groups):
            return list(groups.values())
    return []


def _time_without(member: Member, tag: str) -> tuple[float, ...]:
    name = member.name
    integers = [] if name.step is not None else [number for number in name.integers if number != count(tag)]
    return (name.stage or 0, name.epoch or 0, *member.stamp.steps.values(), name.step or 0, *integers)


def which_family(families: list[Family], settings: Settings) -> UndecidedError:
    first, second = families[:2]
    return UndecidedError(
        f"{first[0].folder or '.'}: it mixes two runs: {listing(first, 3)}; and {listing(second, 3)}. "
        "Name one family of files",
        *(only_those_like(family[0], family) for family in families if suffice(family, settings)),
    )


def only_those_like(member: Member, family: Sequence[Member]) -> Change:
    """The answer that takes one family, by a pattern if there is one that matches just those."""
    paths = {other.place.path for other in family}
    patterns = (glob_for(member, tag) for tag in (None, *range(len(member.name.tags))))
    exact = (p for p in patterns if not member.place.remote and set(glob.glob(p)) == paths)
    pattern = next(exact, glob_for(member) if member.place.remote else None)
    return Change(f"the saves named like {member.place.name}", inputs=[pattern] if pattern else sorted(paths)[::-1])


def suffice(members: Sequence[Member], settings: Settings) -> bool:
    """Whether the job could run on these alone, so that they are worth offering."""
    selection = settings.selection
    return len(members) >= max(selection.last or 0, selection.best or 0) and not settings.is_by_hand


def glob_for(member: Member, tag: int | None = None) -> str:
    pattern = member.name.pattern if tag is None else member.name.pattern_with(tag)
    pattern = re.sub(r"\[0-9\]\*$", "*[0-9]", pattern)  # or `step_5` would bring `step_5_hf`
    return os.path.join(member.folder if member.place.remote else glob.escape(member.folder), pattern)
