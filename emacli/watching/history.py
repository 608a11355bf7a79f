"""Compares the saves that a run holds now with those that `watch` has folded in."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Clock
from emacli.recognise import values, verify, witnesses
from emacli.recognise.counters import IMPLIED, Stamp, read_counters
from emacli.recognise.filenames import read_name
from emacli.recognise.members import Member
from emacli.recognise.repeats import MOST_DIGESTED, fingerprint
from emacli.recognise.steps import with_steps
from emacli.settings.records import Reading
from emacli.storage.places import Place
from emacli.watching.state import Folded, State

JUMP = 4  # times the run's own pace


def on_its_clock(
    folder: str, members: list[Member], known: list[Folded], reading: Reading
) -> tuple[list[Member], Clock]:
    """The clock sees every name so far, since one name alone may not show which of its numbers counts."""
    if reading.step_from:
        ruled = [None if member.stamp.ruled is None else int(member.stamp.ruled) for member in members]
        return with_steps(members, ruled), Clock("rule", "steps")
    if known and not known[0].counts_updates:
        members = list(map(_as_the_state_counts, members))
    present = {
        (os.path.normpath(m.place.path), next(iter(m.stamp.steps.values()), None), m.stamp.epoch): m for m in members
    }
    earlier = [
        present.get((os.path.normpath(os.path.join(folder, own.name)), own.recorded_step, own.epoch)) for own in known
    ]
    like = members[-1].stamp if members else Stamp(Place(folder))
    gone = [_stamp_of(folder, own, like) for own, member in zip(known, earlier, strict=True) if member is None]
    # `last` and `best` may have a coarser clock than the rest, and must not change the series' own.
    numbered = [member for member in members if not member.name.is_alias]
    timings = [
        read_counters([*gone, *(m.stamp for m in own)], reading.steps_per_epoch)[0]
        for own in (numbered, members)
        if own or gone
    ]
    is_alike = timings[0].clock == timings[-1].clock
    clock, steps, *_ = timings[-1 if is_alike else 0]
    if clock.origin == "position" and any(steps):
        raise EmacliError(
            f"{folder}: watch needs a step or a whole epoch for each checkpoint. Give {option('step_from')}"
        )
    step_of = dict(zip(members if is_alike else numbered, steps[len(gone) :], strict=True))
    if len(known) == 1 and (step := step_of.get(earlier[0]) if earlier[0] else steps[0]) is not None:
        known[0].step = step
    return with_steps(members, [step_of.get(member) for member in members]), clock


def _as_the_state_counts(member: Member) -> Member:
    """An average that emacli 0.2 began stays on the clock that it began on."""
    steps = {key: step for key, step in member.stamp.steps.items() if not key.startswith(IMPLIED)}
    if member.traits.global_step:
        steps = dict.fromkeys(steps, member.traits.global_step)
    return replace(member, stamp=replace(member.stamp, steps=steps))


def _stamp_of(folder: str, folded: Folded, like: Stamp) -> Stamp:
    steps = {} if folded.recorded_step is None else {next(iter(like.steps), "step"): float(folded.recorded_step)}
    return replace(
        like, place=Place(os.path.join(folder, folded.name)), steps=steps, epoch=folded.epoch, is_typed=False
    )


@dataclass
class News:
    """What a look at the folder adds to a state."""

    matches: dict[int, Member] = field(default_factory=dict)  # folded saves that are still there, by step
    new: list[Member] = field(default_factory=list)  # oldest first; the first may redo the newest folded
    passed: list[Member] = field(default_factory=list)  # different or unseen, but older than the newest folded


def compare(
    members: list[Member], state: State | None, digest_of: Callable[[Member], int], check: bool, notes: Notes
) -> News:
    """A preempted job goes back a little and carries on. One that starts afresh is refused."""
    latest = {member.step: member for member in sorted(members, key=_written)}  # a redone save may get a new name
    members = sorted(latest.values(), key=lambda member: member.step or 0)
    if state is None:
        return News(new=members)
    news, folded, newest = News(), {own.step: own for own in state.folded}, state.folded[-1].step
    for member in _of_this_run(members, state, notes):
        own, step = folded.get(member.step or 0), member.step or 0
        if own and (
            own.digest == digest_of(member) if own.digest else own.fingerprint == fingerprint(member.terms[-1].table)
        ):
            news.matches[step] = member
        elif step >= newest:
            news.new.append(member)
        elif digest_of(member) not in state.passed:
            news.passed.append(member)
    _refuse_a_restart(news, state, check)
    if news.passed:
        notes.warn(
            f"the run went back to step {news.passed[0].step:,}, but the average reaches {newest:,}. It keeps what it "
            f"has, passes over {listing(news.passed)}, and carries on from step {newest:,}"
        )
    return news


def _written(member: Member) -> tuple[bool, int]:
    return not member.name.is_alias, max((file.written_ns for file in member.files), default=0)


def _of_this_run(members: list[Member], state: State, notes: Notes) -> list[Member]:
    names = [read_name(os.path.basename(own.name)) for own in state.folded]
    families = [name.lasting_family for name in names if name.counters and not name.is_alias]
    others = [
        m
        for m in members
        if families and m.name.counters and not m.name.is_alias and m.name.lasting_family not in families
    ]
    if others and len(others) == len(members):
        raise _restarted(others[0], state, "is not named like the checkpoints before it")
    if others:
        notes.warn(f"left out {listing(others)}: not named like the checkpoints in the average")
    return [member for member in members if member not in others]


def _refuse_a_restart(news: News, state: State, check: bool) -> None:
    first, newest = state.folded[0].step, state.folded[-1].step
    redone = [member for member in (*news.passed, *news.new) if (member.step or 0) <= newest]
    if len(state.folded) == 1 and not news.passed:
        return  # replacing the only save is right for a restart too
    for member in redone:
        if member.step == first or ((member.step or 0) < first and not news.matches):
            raise _restarted(member, state, f"is new at step {member.step:,}, where the average starts at {first:,}")
    has_ancestor = any(step < (redone[0].step or 0) for step in news.matches) if redone else bool(news.matches)
    unknown = [*news.passed, *news.new]
    if check and unknown and not has_ancestor and _is_a_jump(unknown, state, is_redone=bool(redone)):
        raise _restarted(unknown[0], state, "has weights far from those before it (--no-check accepts that)")


def _is_a_jump(members: list[Member], state: State, is_redone: bool) -> bool:
    """With no folded save left to resume from, only the values tell a rollback from a restart."""
    newest, steps = state.newest, [own.step for own in state.folded]
    tables = [state.result, newest, *(member.terms[-1].table for member in members[:2])]
    names = values.moving_names(newest, tables[2], probed=MOST_DIGESTED)
    gaps = abs((members[0].step or 0) - steps[-1]) / max(1, steps[-1] - steps[-2]) if len(steps) > 1 else math.inf
    if not is_redone:
        rows = values.trained(tables[:3], names)
        before, after = witnesses.correlations(rows[:-1], rows[1:]) if rows is not None else (0, 1)
        return bool(before > verify.RELATED and after < verify.UNRELATED and gaps <= JUMP and len(steps) > 2)
    found = values.samples(tables, names)
    if found is None or (gaps == 0 and len(members) == 1):
        return False
    average, folded, first, *later = (np.concatenate(row) for row in found)
    pace = max(np.linalg.norm(folded - average), *(np.linalg.norm(own - first) for own in (first, *later)))
    return bool(np.linalg.norm(first - folded) > JUMP * max(1, gaps) * pace)


def _restarted(member: Member, state: State, reason: str) -> EmacliError:
    return EmacliError(
        f"{member}: the run has restarted: this checkpoint {reason}. "
        f"Use another {option('output')}, or delete {state.checkpoint.place} to start again from the checkpoints that "
        "remain"
    )
