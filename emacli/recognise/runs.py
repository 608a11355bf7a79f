"""Whether saves come from one run. Several run folders may be a soup, or one run that was resumed."""

import os
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from emacli.base.answers import Change
from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.formats.files import TENSOR_PARALLEL
from emacli.manifest import two_runs
from emacli.recognise.counters import read_counters
from emacli.recognise.discover import Found, Run, several_runs
from emacli.recognise.explanation import STRUCTURE, Exclusion, Explanation
from emacli.recognise.families import grouped, only_those_like, suffice
from emacli.recognise.filenames import read_name
from emacli.recognise.members import Member
from emacli.recognise.repeats import drop_repeats
from emacli.recognise.steps import with_steps
from emacli.recognise.verify import NO_CHECK
from emacli.settings.parse import Settings
from emacli.tensors.records import lookup


class Reader(Protocol):
    settings: Settings

    def read(self, found: list[Found]) -> list[Member]: ...

    def history(self, member: Member) -> list[object]:
        """The entries of its trainer's log."""


def as_soup(members: list[Member], reader: Reader, explanation: Explanation) -> list[Member] | None:
    """One model for each input, if the inputs are finished runs and the job does not treat them as a series."""
    runs = _by_run(members)
    if len(runs) + sum(member.found.run is None for member in members) < 2 or not runs:
        return None
    spans = _spans(list(runs.values()))
    is_chained = len(runs) > 1 and all(spans) and _are_chained(spans)
    logs_agree = _logs_agree(list(runs.values()), reader) if is_chained else None
    within = next((run.within for run in runs if run.within), None)
    if within and (not is_chained or logs_agree is False or all(len(own) == 1 for own in runs.values())):
        raise several_runs(within, [run.folder for run in runs])
    is_finished = all(run.final or own[-1].traits.history for run, own in runs.items())
    is_resumed = is_chained and (not all(run.final for run in runs) if logs_agree is None else logs_agree)
    if not is_resumed and len(runs) > 1:
        _check_not_spliced(runs, is_chained, reader.settings)
    if is_resumed:
        evidence = f"the steps in {listing(run.folder for run in runs)} follow each other"
        explanation.decided("the series", "number of runs", 1, STRUCTURE, evidence, "the files, one by one")
        explanation.notes.note(f"taken as one run that was resumed: {evidence}")
    if is_resumed or not is_finished or reader.settings.is_about_time:
        return None
    kept = [member for member in members if member.found.run is None]
    for run, own in runs.items():
        (model,) = reader.read([own[-1].found.as_final()]) if run.final else own[-1:]
        kept.append(replace(model, positions=own[0].positions))
        _recall(model, run, explanation)
        reason = f"of several runs, a soup takes each one's final model, here {model}"
        explanation.leave_out([m for m in own if m is not model], Exclusion(reason, STRUCTURE, is_weights=False))
    return sorted(kept, key=lambda member: member.positions)


def _by_run(members: list[Member]) -> dict[Run, list[Member]]:
    """Each run's saves, oldest first by its own clock."""
    runs = grouped(members, lambda member: member.found.run)
    return {run: sorted(_stepped(saves), key=_time) for run, saves in runs.items() if run}


def _stepped(members: list[Member]) -> list[Member]:
    return with_steps(members, read_counters([member.stamp for member in members], None)[0].steps)


def _time(member: Member) -> tuple[bool, int]:
    return member.is_final, -1 if member.step is None else member.step


def _spans(runs: list[list[Member]]) -> list[list[int]]:
    """Each run's steps, less the saves that repeat an earlier run's, as the one that it resumed from may."""
    runs = [[member for member in saves if member.step is not None] for saves in runs]
    runs.sort(key=lambda saves: max((member.step or 0 for member in saves), default=0))
    counts = Counter(step for saves in runs for step in {member.step for member in saves})
    shared = [member for saves in runs for member in saves if counts[member.step] > 1]
    repeats = {m.found.place for m in shared} - {m.found.place for m in drop_repeats(shared, Explanation())}
    return [sorted(member.step or 0 for member in saves if member.place not in repeats) for saves in runs]


def _are_chained(spans: list[list[int]]) -> bool:
    return all(a[-1] < b[0] for a, b in pairwise(sorted(filter(None, spans))))


def _logs_agree(runs: list[list[Member]], reader: Reader) -> bool | None:
    """Whether each run's log goes through the end of the one before. None if there are no logs to tell."""
    ends = sorted((own[-1] for own in runs), key=lambda member: member.step or 0)
    verdicts = [
        # As text, since a loss may be nan.
        str(earlier.last_logged) in map(str, reader.history(later))
        for earlier, later in pairwise(ends)
        if earlier.last_logged and later.last_logged
    ]
    return all(verdicts) if verdicts else None


def _check_not_spliced(runs: dict[Run, list[Member]], is_chained: bool, settings: Settings) -> None:
    """A job that goes by order needs one run. Stored averages may have a folder for each profile."""
    members = [member for own in runs.values() for member in own]
    has_profiles = settings.method.stored or any(m.traits.sigma_rels or m.traits.profile for m in members)
    if not settings.needs_order or not settings.reading.check or has_profiles:
        return
    if settings.reading.steps or settings.reading.step_from:  # the clock that counts here is another
        return
    on_one_clock = grouped(_stepped(members), lambda member: member.found.run)
    if is_chained or not _are_chained(_spans(list(on_one_clock.values()))):
        why = "nothing shows that one continues the other" if is_chained else "their steps overlap"
        raise EmacliError(
            f"{listing(run.folder for run in runs)} are two runs or more: {why}. Name one run's folder. "
            f"If it is one run, add {option('no_check', True)}",
            *(
                Change(f"the run in {run.folder}", inputs=[run.folder.path])
                for run in runs
                if suffice(runs[run], settings)
            ),
        )


def _recall(model: Member, run: Run, explanation: Explanation) -> None:
    """The search of the run folder left its final model out, but a soup takes it."""
    used = [Path(file.name) for file in model.files]
    taken = {place.path for place, _ in run.left_out if any(file.is_relative_to(place.path) for file in used)}
    explanation.left_out[:] = [own for own in explanation.left_out if own.subject not in taken]
    told = tuple(f"left out {path}{end}" for path in taken for end in ":,")
    explanation.notes.notes[:] = [note for note in explanation.notes.notes if not note.startswith(told)]


def check_lineage(members: list[Member], reader: Reader) -> None:
    """A trainer's log runs through every save that led to the newest, and through no leftover of another attempt."""
    logged = [member for member in members if member.last_logged and member.found.run is members[-1].found.run]
    if len(logged) < 2 or not logged[-1].found.run:
        return
    losses = {str(lookup(e, "step")): lookup(e, "loss") for e in reader.history(logged[-1]) if lookup(e, "loss")}
    for member in reversed(logged[:-1]):
        step, loss = lookup(member.last_logged, "step"), lookup(member.last_logged, "loss")
        if str(losses.get(str(step), loss)) != str(loss):
            raise EmacliError(
                f"{member} and {logged[-1]} are from two runs: their logs differ at step {step}. One of them is left "
                f"over from an earlier attempt. Name one run's folders, or add {option('no_check', True)}",
                Change(f"the attempt that ends at {member}", {"to_step": member.step}),
                NO_CHECK,
            )


def check_ranks(members: list[Member]) -> None:
    """Equal replicas have been merged by now, so files that differ only in a rank are slices of one model."""
    seen: dict[str, Member] = {}
    for member in members:
        folder = os.path.dirname(member.place.path)
        rankless = os.path.join(
            os.path.dirname(folder), read_name(os.path.basename(folder)).rankless, member.name.rankless
        )
        has_rank = member.name.rank or read_name(os.path.basename(folder)).rank
        if has_rank and (other := seen.setdefault(rankless, member)).place.path != member.place.path:
            raise EmacliError(f"{other} and {member} are {TENSOR_PARALLEL}")


def check_steps_differ(members: list[Member], settings: Settings) -> None:
    """Different weights at one step are a soup, which only files named one by one may be."""
    timed = settings.method.is_timed
    for a, b in pairwise(members):
        # Several profiles of one run share each step; the plan checks that they really differ in profile.
        profiles = timed and (settings.method.stored or a.traits.sigma_rels or a.traits.profile != b.traits.profile)
        is_swept = settings.needs_order and a.found.is_swept
        if a.step == b.step and (timed or a.found.run or b.found.run or is_swept) and not profiles:
            are_averages = all(member.terms and member.terms[0].weights.is_average for member in (a, b))
            families = grouped(members, lambda member: (member.folder, member.name.pattern)).values()
            offered = [family for family in families if 1 < len(family) < len(members) and suffice(family, settings)]
            changes = (only_those_like(family[0], family) for family in offered)
            raise EmacliError(two_runs(a, b, a.step, are_averages), *changes)
