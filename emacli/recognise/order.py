"""Judges between the orders that a recorded counter, the names and the files' times propose."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from emacli.base.text import natural_key
from emacli.manifest import POSITION
from emacli.profiles.schedules import Floats
from emacli.recognise import values, witnesses
from emacli.recognise.counters import Timing, read_counters
from emacli.recognise.explanation import STRUCTURE
from emacli.recognise.members import Member
from emacli.recognise.witnesses import FITS

MOST_SAMPLED = 32  # saves
GROSS = 2  # a detour that puts even a stated step in doubt
COPY_SECONDS, COPY_SPEED = 2, 5e6  # files that follow each other this quickly may have been copied; bytes a second


class Verdict(NamedTuple):
    timing: Timing  # the likeliest
    rival: Timing | None = None  # other numbers that nothing rules out


def judge(members: Sequence[Member], steps_per_epoch: int | None = None, uses_values: bool = True) -> Verdict:
    """The clock of a series. Its steps are None for the saves that nothing puts in order."""
    first, second = read_counters([member.stamp for member in members], steps_per_epoch)
    if not uses_values or first.is_confirmed:
        return _without_values(first, second)
    counted = [timing for timing in (first, second) if timing and None not in timing.steps]
    if counted and second and second not in counted:  # `last.pt` records a step, but has no number in its name
        named = [member for member, step in zip(members, second.steps, strict=True) if step is not None]
        among_named = judge(named, steps_per_epoch) if len(named) > 2 else None
        is_settled = among_named and not among_named.rival and among_named.timing.clock == first.clock
        return Verdict(first) if is_settled else _without_values(first, second)
    if len(counted) == 2 and _order(counted[0]) == _order(counted[1]):
        return Verdict(first, second)
    times = _by_time(members)
    sampled = values.thinned(_order(counted[0] if counted else times or first), MOST_SAMPLED)
    rows = values.path([members[index].probe for index in sampled]) if len(sampled) > 2 else None
    if rows is None:
        return _without_values(first, second)
    evidence = _Evidence(witnesses.distances(rows), sampled)
    if not counted:
        return Verdict(times if times and evidence.bears_out(times) else first)
    if len(counted) == 2:
        better, worse = sorted(counted, key=evidence.detour)
        if not evidence.rules_out(worse, better):
            return _without_values(first, second)
        first = better
    return _against_times(first, times, evidence, members)


def _without_values(first: Timing, second: Timing | None) -> Verdict:
    if second and first.is_implied and not second.is_bare:  # an optimizer starts from 0 whenever it is replaced
        return Verdict(first if _order(first) == _order(second) or None in second.steps else second)
    return Verdict(first, second)


class _Evidence(NamedTuple):
    between: Floats  # the distances between the sampled saves
    sampled: list[int]  # their places among the members

    def rows_in(self, timing: Timing) -> list[int]:
        return sorted(range(len(self.sampled)), key=lambda row: timing.steps[self.sampled[row]] or 0)

    def detour(self, timing: Timing) -> float:
        return witnesses.detour(self.between, self.rows_in(timing))

    def bears_out(self, timing: Timing) -> bool:
        return self.detour(timing) <= FITS and witnesses.is_telling(self.between)

    def rules_out(self, timing: Timing, better: Timing) -> bool:
        return self.detour(timing) > max(FITS, 1.15 * self.detour(better)) and self.detour(better) <= GROSS


def _against_times(timing: Timing, times: Timing | None, evidence: _Evidence, members: Sequence[Member]) -> Verdict:
    """A bare number may be a score, a date or a slot in a ring, so it gives way more easily than a step does."""
    if len(set(timing.steps)) < len(members):  # two runs, or a file for each profile: no one path
        return Verdict(timing)
    if times and _order(times) != _order(timing):
        is_ruled_out = evidence.rules_out(timing, times) and evidence.bears_out(times)
        if not timing.is_bare:
            is_gross = is_ruled_out and evidence.detour(timing) > GROSS and not may_be_copies(members)
            return Verdict(timing, times if is_gross else None)
        if is_ruled_out:
            return Verdict(times)
        if not may_be_copies(members) and not evidence.rules_out(times, timing) and _is_suspect(timing, times):
            return Verdict(timing, times)
    if timing.is_bare and (better := _better_order(evidence, evidence.rows_in(timing))):
        return Verdict(timing, _ranked([evidence.sampled[row] for row in better], len(members), "the values"))
    return Verdict(timing)


def _is_suspect(names: Timing, times: Timing) -> bool:
    """Evenly spaced numbers count saves, unless the times show them to wrap around or to fall."""
    numbers = [names.steps[index] or 0 for index in _order(times)]
    gaps = Counter(b - a for a, b in pairwise(sorted(numbers)))
    falls = sum(a > b for a, b in pairwise([*numbers, numbers[0]]))
    return 3 * max(gaps.values()) < 2 * gaps.total() or falls in (1, len(numbers) - 1)


def _better_order(evidence: _Evidence, order: list[int]) -> list[int] | None:
    """One save out of place is no reason to doubt the names, as a trainer may replace its last with an average."""
    between = evidence.between
    if witnesses.detour(between, order) <= 1.2 * FITS:
        return None
    candidates = [order[cut:] + order[:cut] for cut in range(1, len(order))]
    if all(witnesses.detour(between, order[:at] + order[at + 1 :]) > FITS for at in range(len(order))):
        candidates.append(witnesses.chain(between))
    best = min(candidates, key=lambda candidate: witnesses.detour(between, candidate))
    return best if witnesses.detour(between, best) <= FITS and witnesses.is_telling(between) else None


def likely_orders(members: Sequence[Member]) -> list[Timing]:
    """What to offer where nothing settles the order."""
    times = _by_time(members)
    rows = values.path([member.probe for member in members]) if 2 < len(members) <= MOST_SAMPLED else None
    if rows is None:
        return [times] if times else []
    between = witnesses.distances(rows)
    if times and witnesses.detour(between, _order(times)) <= FITS:
        return [times]
    chain = witnesses.chain(between)
    return [_ranked(order, len(members), "the values") for order in (chain, chain[::-1])]


def _by_time(members: Sequence[Member]) -> Timing | None:
    """None if the times could as well be those of a copy, which often goes through the names in order."""
    times = [member.written for member in members]
    if len(times) < 3 or len(set(times)) < len(times) or 0 in times:
        return None
    order = sorted(range(len(members)), key=times.__getitem__)
    paths = [members[index].place.path for index in order]
    if may_be_copies(members) and (is_alphabetical(paths) or len(members) < 5):
        return None
    return _ranked(order, len(members), "the files' times")


def is_alphabetical(paths: list[str]) -> bool:
    return any(sorted(paths, key=key) in (paths, paths[::-1]) for key in (str, natural_key))


def may_be_copies(members: Sequence[Member]) -> bool:
    gaps = [b - a for a, b in pairwise(sorted(member.written for member in members))]
    size = median(sum(file.size for file in member.files) for member in members)
    return median(gaps) < COPY_SECONDS + size / COPY_SPEED


def _ranked(order: list[int], count: int, witness: str) -> Timing:
    ranks = {index: rank for rank, index in enumerate(order, 1)}
    return Timing(POSITION, [ranks.get(index) for index in range(count)], STRUCTURE, f"the order of {witness}")


def _order(timing: Timing) -> list[int]:
    return sorted(range(len(timing.steps)), key=lambda index: timing.steps[index] or 0)


def in_order(members: Sequence[Member], timing: Timing) -> list[Member]:
    return [members[index] for index in _order(timing)]
