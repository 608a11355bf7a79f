"""Accounts for the files of a run folder that are not named like its series, such as `best.pt` or `init.pt`.

Their values decide. A name only proposes, and stands where the values cannot tell.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from emacli.base.errors import UndecidedError
from emacli.manifest import Clock
from emacli.recognise import values, witnesses
from emacli.recognise.counters import read_counters
from emacli.recognise.explanation import NAME, STRUCTURE, Exclusion, Explanation
from emacli.recognise.families import Family, glob_for, grouped, only_those_like, share_tensors, suffice
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.recognise.order import in_order, judge, may_be_copies
from emacli.recognise.repeats import drop_repeats
from emacli.recognise.steps import counts_steps, in_this_order, is_named_as_final, with_steps
from emacli.recognise.witnesses import Position
from emacli.settings.parse import Settings

MOST_SAVES, MOST_LEFTOVERS = 32, 64  # that are sampled
_BY_VALUES = {
    "copy": Exclusion("by its values, a copy of weights in the series", STRUCTURE, is_weights=False),
    "combination": Exclusion("by its values, already an average of the saves", STRUCTURE),
    "off the path": Exclusion("by its values, it is not from this run", STRUCTURE),
    "older": Exclusion("it has no step, and by its values it is older than the newest save", STRUCTURE),
    "before": Exclusion("it has no step, and by its values it is older than every save", STRUCTURE),
    "lagging": Exclusion("by its values, it is an average, or older than the newest save", STRUCTURE, tell="warning"),
}
_NO_STEP = Exclusion("it has no step", NAME, tell="warning")


def other_networks(folder: Family, series: Family) -> list[tuple[Member, Exclusion]]:
    newest = next((member for member in reversed(series) if member.probe), None)
    if newest is None or len(folder) < 3:
        return []
    exclusion, inside = Exclusion(f"another network than that of {newest}", STRUCTURE), set(series)
    others = (member for member in folder if member not in inside and not member.is_unreadable)
    return [(member, member.found.hint or exclusion) for member in others if not share_tensors(member, newest)]


def account_for(folder: Family, series: Family, settings: Settings, explanation: Explanation) -> Family:
    """The saves of a folder that go in: the series, and those of the rest that belong on its path."""
    if len(folder) == len(series):
        return folder
    folder = explanation.sift(folder, other_networks(folder, series))
    timing, rival = judge(series, settings.reading.steps_per_epoch, settings.reading.check)
    is_ordered = None not in timing.steps
    paths = {member.place.path for member in series}
    ordered = with_steps(in_order(series, timing), sorted(step or 0 for step in timing.steps))
    rest = _with_their_steps([member for member in folder if member.place.path not in paths], series, settings)
    # Repeats go first, as they pass their scores on to the saves that they repeat.
    kept = drop_repeats(ordered + rest, explanation) if is_ordered else ordered + rest
    ordered = [member for member in kept if member.place.path in paths]
    rest = [member for member in kept if member.place.path not in paths]

    positions = _positions(ordered, rest) if settings.reading.check else {}
    if not is_ordered or (rival and None not in rival.steps and in_order(series, rival) != in_order(series, timing)):
        positions = {member: where for member, where in positions.items() if where in ("copy", "combination")}
    elif timing.clock.origin in ("name", "epoch") and not settings.reading.steps_per_epoch:
        numbered = {member: _by_its_number(member, ordered, timing.clock) for member in positions}
        positions = {numbered[member]: where for member, where in positions.items()}
        rest = [numbered.get(member, member) for member in rest]
    verdicts: dict[Member, Exclusion | str | None] = {}
    for member in (member for member in rest if not member.is_side_file or ordered[-1].is_side_file):
        counts_otherwise = positions.get(member) == "later" and (member.step or 0) <= (ordered[-1].step or 0)
        if member.step is None or counts_otherwise:
            verdicts[member] = _without_a_step(member, positions.get(member), ordered, rest, settings)
        else:
            verdicts[member] = _with_a_step(member, positions.get(member), ordered)
    rest = explanation.sift(rest, [(member, why) for member, why in verdicts.items() if isinstance(why, Exclusion)])
    rest = [replace(member, is_final=True) if verdicts.get(member) == "final" else member for member in rest]
    return sorted((replace(member, step=None) for member in ordered + rest), key=lambda member: member.positions)


def _positions(series: Family, rest: Family) -> dict[Member, Position]:
    saves = values.thinned([member for member in series if member.probe], MOST_SAVES)
    if len(saves) < 2:
        return {}
    probes = [member.probe for member in saves]
    sets = [term.table for member in saves for term in (*member.terms, *member.beside) if term.table not in probes]
    sets = [table for table in sets if values.are_alike(table, probes[-1])]
    judged = [member for member in rest if values.are_alike(member.probe, probes[-1])][:MOST_LEFTOVERS]
    rows = values.path(probes, [*sets, *(member.probe for member in judged)]) if judged else None
    if rows is None:
        return {}
    path, others, samples = rows[: len(saves)], rows[len(saves) : -len(judged)], rows[-len(judged) :]
    positions = {member: witnesses.position(path, others, row) for member, row in zip(judged, samples, strict=True)}
    exports = (m for m in judged if m.dtypes != saves[-1].dtypes and values.are_rounded_alike(m.probe, probes[-2:]))
    return positions | dict.fromkeys(exports, "copy")


def _with_their_steps(rest: Family, series: Family, settings: Settings) -> Family:
    """On the series' clock. The number in another kind of name is no step, unless the save records one."""
    reading = settings.reading
    if reading.step_from:
        return with_steps(rest, [None if m.stamp.ruled is None else int(m.stamp.ruled) for m in rest])

    def steps_of(others: Family) -> dict[Member, int | None]:
        steps = read_counters([save.stamp for save in (*series, *others)], reading.steps_per_epoch)[0].steps
        return {} if None in steps else dict(zip(others, steps[len(series) :], strict=True))

    dated = [m for m in rest if m.stamp.steps or m.stamp.epoch is not None or _is_named_alike(m, series)]
    steps: dict[Member, int | None] = {}
    for alike in grouped(dated, lambda member: member.name.pattern).values():
        steps |= steps_of(alike)
    return with_steps(rest, [steps.get(member) for member in rest])


def _by_its_number(member: Member, series: Family, clock: Clock) -> Member:
    """With the number in its name as its step, if its weights lie at that point of the path, as `best_700.pt` may."""
    numbers = member.name.counters
    if member.step is not None or len(numbers) != 1 or any(save.step == numbers[0] for save in series):
        return member
    dated = replace(member, step=int(numbers[0]))
    near = sorted(series, key=lambda save: abs((save.step or 0) - numbers[0]))[:6]
    path = sorted([*near, dated], key=lambda save: save.step or 0)
    rows = values.path([save.probe for save in path])
    if rows is None or not _lies_among(dated, series):
        return member
    between, at = witnesses.distances(rows), path.index(dated)
    if witnesses.detour(between, range(len(path))) > witnesses.FITS or sorted(between[at])[1] > np.median(between):
        return member
    if clock.unit == "epochs":
        return replace(dated, stamp=replace(member.stamp, epoch=numbers[0]))
    return replace(dated, stamp=replace(member.stamp, steps={"its name": numbers[0]}))


def _is_named_alike(member: Member, series: Family) -> bool:
    return set(member.name.own_words) <= set(series[0].name.words)


def _named_otherwise(series: Family) -> Exclusion:
    return Exclusion(f"not named like the series, {glob_for(series[0])}", NAME, tell="warning")


def _with_a_step(member: Member, position: Position | None, series: Family) -> Exclusion | None:
    if position in ("copy", "combination"):
        return _BY_VALUES[position]
    is_taken = any(save.step == member.step for save in series)
    if is_taken and position in ("before", "older", "lagging"):
        return Exclusion(f"the series has another save at step {member.step:,}", STRUCTURE, tell="warning")
    if position == "off the path" and not _is_named_alike(member, series):
        return _BY_VALUES[position]
    if member.found.hint and position != "later":
        return member.found.hint
    if member.name.is_alias or _is_named_alike(member, series) or position == "later" or _lies_among(member, series):
        return None
    return _named_otherwise(series)


def _lies_among(member: Member, series: Family) -> bool:
    """`interrupted.pt` lies among the saves or less than a gap after them, and `pretrained.pt` anywhere."""

    def times(save: Member) -> dict[str, float | None]:
        step = next(iter(save.stamp.steps.values()), save.name.counters[-1] if save.name.counters else None)
        return {**save.stamp.steps, "": step, "epoch": save.stamp.epoch}

    for key, time in times(member).items():
        known = sorted({value for save in series if (value := times(save).get(key)) is not None})
        gap = max((b - a for a, b in pairwise(known)), default=0)
        if time and gap and known[0] - gap < time <= known[-1] + gap:
            return True
    return len(series) == 1


def _without_a_step(
    member: Member, position: Position | None, series: Family, rest: Family, settings: Settings
) -> Exclusion | str | None:
    """A reason to leave it out, `final` if it ends the run, or None if it goes in without a step."""
    hint, is_open_ended = member.found.hint, settings.selection.to_step is None
    if position == "before" and all(save.place.name.startswith(member.name.text) for save in series):
        _ask_which_end(member, series, settings)
        return None
    if position in ("copy", "combination", "before", "older"):
        return _BY_VALUES[position]
    if settings.reading.steps and not hint:
        return None
    times = [save.written for save in series]
    are_times_true = len(series) > 2 and all(a < b for a, b in pairwise(times)) and not may_be_copies(series)
    if position in ("unclear", "lagging", "off the path") and are_times_true and member.written < times[-1]:
        return hint or _BY_VALUES["off the path" if position == "off the path" else "older"]
    if not hint and is_named_as_final(member, series) and not _ends_a_stage(member, series, rest):
        if is_open_ended and position == "off the path":
            raise _is_it_the_newest(f"{member} is named as the last save, but lies far from", member, series, settings)
        return "final" if is_open_ended else _NO_STEP
    if position in ("off the path", "lagging"):
        return _BY_VALUES[position]
    if position is None or not is_open_ended or counts_steps(settings) or settings.selection.best:
        if is_numbered(member.place) and not member.name.is_alias and not hint:
            return _named_otherwise(series)
        return hint or (_NO_STEP if member.found.run or position else None)
    is_like_a_save = not hint and (member.contents, member.dtypes) == (series[-1].contents, series[-1].dtypes)
    if is_like_a_save and (position == "later" or are_times_true):
        return "final"
    if position == "unclear" and (hint or member.name.has("best")):
        return hint or _NO_STEP
    raise _is_it_the_newest(f"{member} has no step, but by its values it may come after", member, series, settings)


def _is_it_the_newest(doubt: str, member: Member, series: Family, settings: Settings) -> UndecidedError:
    as_newest = in_this_order([*series, member], f"{member} as the newest", settings)
    return UndecidedError(
        f"{doubt} {series[-1]}. Say whether it goes in",
        *[only_those_like(series[-1], series)] * suffice(series, settings),
        *(replace(change, options={**change.options, "no_check": True}) for change in as_newest),
    )


def _ask_which_end(member: Member, series: Family, settings: Settings) -> None:
    """`model.pt` is the first of `model (1).pt` and so on, but the last of `model.pt.1`, where numbers count back."""
    if settings.needs_order:
        raise UndecidedError(
            f"{member} has no step, and lies next to {series[0]}. Say whether it is the oldest save or the newest",
            *in_this_order([member, *series], f"{member} as the oldest", settings),
            *in_this_order([*series[::-1], member], f"{member} as the newest, with numbers that count back", settings),
        )


def _ends_a_stage(member: Member, series: Family, rest: Family) -> bool:
    """Beside a plain `latest`, a name with a word of its own, such as `last_warmup`, marks the end of a stage only."""
    plain = [other for other in rest if other.name.has("newest") and _is_named_alike(other, series)]
    return bool(plain) and member.name.has("newest") and member not in plain
