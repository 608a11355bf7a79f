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
from emacli.recognise.filenames import count
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.settings.parse import Settings

K = TypeVar("K", bound=Hashable)
Family = list[Member]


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
    families = list(grouped(plain, lambda member: member.name.family).values())
    several = [family for family in families if len(family) > 1]
    if not several:
        numbered = [family for family in families if is_numbered(family[0].place)]
        return numbered if len(numbered) == 1 and members[0].found.run else []
    # A `*` over a few models that merely have numbers may well be a soup.
    if not all(family[0].found.run or family[0].name.is_labelled for family in several):
        return several if len(several) == 1 and len(several[0]) > 2 else []
    named = [family for family in several if not family[0].name.family or family[0].name.has("deployed")]
    named = named or [family for family in several if not family[0].name.has("auxiliary")]
    if len(named) == 1:  # its name is that of the model, so the families of other networks are no rivals
        several = [family for family in several if family is named[0] or share_tensors(family[-1], named[0][-1])]
    return several if len(several) > 1 else _split_by_a_setting(several[0])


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
    return [family]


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
