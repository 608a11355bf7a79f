"""Whether saves come from one run. Several run folders may be a soup, or one run that was resumed."""

import os
import re
import shlex
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.files import TENSOR_PARALLEL
from emacli.inputs.reader import Reader
from emacli.manifest import two_runs
from emacli.recognise import claims as claims_
from emacli.recognise.claims import Claim
from emacli.recognise.clock import read_clock
from emacli.recognise.discover import Run
from emacli.recognise.explanation import NAME, STRUCTURE, Exclusion, Explanation
from emacli.recognise.filenames import count, read_name
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.recognise.repeats import drop_repeats
from emacli.settings.parse import Settings
from emacli.tensors.records import lookup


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
        raise EmacliError(
            f"{within}: it holds several runs: {listing(run.folder for run in runs)}. Name the one that you mean, "
            "or the files of a run that was resumed"
        )
    is_finished = all(run.final or own[-1].traits.history for run, own in runs.items())
    is_resumed = is_chained and (not all(run.final for run in runs) if logs_agree is None else logs_agree)
    if not is_resumed and len(runs) > 1:
        _check_not_spliced(runs, is_chained, reader.settings)
    if is_resumed:
        claim = Claim("1", STRUCTURE, f"the steps in {listing(run.folder for run in runs)} follow each other")
        claims_.record(explanation, "the series", "number of runs", claim, "the files, one by one")
        explanation.notes.note(f"taken as one run that was resumed: {claim.evidence}")
    if is_resumed or not is_finished or reader.settings.is_about_time:
        return None
    kept = [member for member in members if member.found.run is None]
    for run, own in runs.items():
        (model,) = reader.read([own[-1].found.as_final()]) if run.final else own[-1:]
        model.positions = own[0].positions
        kept.append(model)
        _recall(model, run, explanation)
        reason = f"of several runs, a soup takes each one's final model, here {model}"
        explanation.leave_out([m for m in own if m is not model], Exclusion(reason, STRUCTURE, is_weights=False))
    return sorted(kept, key=lambda member: member.positions)


def _by_run(members: list[Member]) -> dict[Run, list[Member]]:
    """Each run's saves, oldest first by its own clock."""
    runs: dict[Run, list[Member]] = {}
    for member in members:
        if member.found.run:
            runs.setdefault(member.found.run, []).append(member)
    for own in runs.values():
        _set_steps(own)
        own.sort(key=lambda member: -1 if member.step is None else member.step)
    return runs


def _set_steps(members: list[Member]) -> None:
    for member, step in zip(members, read_clock([m.stamp for m in members], None).chosen.answer.steps, strict=True):
        member.step = step


def _spans(runs: list[list[Member]]) -> list[list[int]]:
    """Each run's steps, less the saves that repeat an earlier run's, as the one that it resumed from may."""
    runs = sorted(runs, key=lambda own: own[-1].step or 0)
    counts = Counter(step for own in runs for step in {member.step for member in own})
    # Copies, since dropping a repeat changes its twin.
    copies = [[replace(member, positions=[]) for member in own if member.step is not None] for own in runs]
    shared = [member for own in copies for member in own if counts[member.step] > 1]
    repeats = set(shared) - set(drop_repeats(shared, Explanation()))
    return [sorted(member.step or 0 for member in own if member not in repeats) for own in copies]


def _are_chained(spans: list[list[int]]) -> bool:
    return all(a[-1] < b[0] for a, b in pairwise(sorted(filter(None, spans))))


def _logs_agree(runs: list[list[Member]], reader: Reader) -> bool | None:
    """Whether each run's log goes through the end of the one before. None if there are no logs to tell."""
    ends = sorted((own[-1] for own in runs), key=lambda member: member.step or 0)
    verdicts = [
        # As text, since a loss may be nan.
        str(earlier.last_logged) in map(str, _history(later, reader))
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
    _set_steps(members)
    if is_chained or not _are_chained(_spans(list(runs.values()))):
        why = "nothing shows that one continues the other" if is_chained else "their steps overlap"
        raise EmacliError(
            f"{listing(run.folder for run in runs)} are two runs or more: {why}. Name one run's folder. "
            "If it is one run, add --no-check"
        )


def _recall(model: Member, run: Run, explanation: Explanation) -> None:
    """The search of the run folder left its final model out, but a soup takes it."""
    used = [Path(file.name) for file in model.files]
    taken = {place.path for place, _ in run.left_out if any(file.is_relative_to(place.path) for file in used)}
    explanation.left_out[:] = [own for own in explanation.left_out if own.subject not in taken]
    told = tuple(f"left out {path}{end}" for path in taken for end in ":,")
    explanation.notes.notes[:] = [note for note in explanation.notes.notes if not note.startswith(told)]


def _history(member: Member, reader: Reader) -> list[object]:
    history = reader.description(member).facts.get(member.traits.history) if member.traits.history else None
    return history if type(history) is list else []


def check_lineage(members: list[Member], reader: Reader) -> None:
    """A trainer's log runs through every save that led to the newest, and through no leftover of another attempt."""
    logged = [member for member in members if member.last_logged and member.found.run is members[-1].found.run]
    if len(logged) < 2 or not logged[-1].found.run:
        return
    losses = {str(lookup(e, "step")): lookup(e, "loss") for e in _history(logged[-1], reader) if lookup(e, "loss")}
    for member in reversed(logged[:-1]):
        step, loss = lookup(member.last_logged, "step"), lookup(member.last_logged, "loss")
        if str(losses.get(str(step), loss)) != str(loss):
            raise EmacliError(
                f"{member} and {logged[-1]} are from two runs: their logs differ at step {step}. One of them is left "
                "over from an earlier attempt. Name one run's folders, or add --no-check"
            )


def without_strangers(members: list[Member], explanation: Explanation) -> list[Member]:
    """One folder holds one family of names. A lone other file is a stranger, unless its record fits the series."""
    for folder, own in _grouped(members).items():
        families: dict[str, list[Member]] = {}
        for member in own:
            if is_numbered(member.place):
                families.setdefault(member.name.family, []).append(member)
        several = [family for family in families.values() if len(family) > 1]
        # A `*` over models that merely have numbers may well be a soup.
        is_run = [bool(family[0].found.run) or family[0].name.is_labelled for family in several]
        if several and all(is_run) and not own[0].found.named:
            _check_one_family(folder, several)
        if len(several) != 1 or not (is_run[0] or len(several[0]) > 2):
            continue
        series = set(several[0])
        strangers = [member for member in own if member not in series and _is_stranger(member, several[0])]
        exclusion = Exclusion(f"not named like the series, {glob_for(several[0][0])}", NAME, tell="warning")
        members = explanation.sift(members, [(member, exclusion) for member in strangers])
    return members


def _grouped(members: list[Member]) -> dict[Run | str, list[Member]]:
    """What a folder or a `*` brought in, by where it lies."""
    folders: dict[Run | str, list[Member]] = {}
    for member in members:
        found = member.found
        is_swept = not found.named or (found.expanded and not found.is_counted)
        if is_swept and not member.name.is_alias and not member.is_side_file:
            folders.setdefault(found.run or os.path.dirname(member.place.path.rstrip("/")), []).append(member)
    return folders


def _check_one_family(folder: Run | str, families: list[list[Member]]) -> None:
    tag = None
    if len(families) == 1:
        tag, families = _split_by_a_setting(families[0])
    if len(families) > 1:
        raise EmacliError(
            f"{folder.folder if isinstance(folder, Run) else folder or '.'}: it mixes two runs: "
            f"{listing(families[0], 3)}; and {listing(families[1], 3)}. "
            f"Name one family of files: {' or '.join(glob_for(family[0], tag) for family in families[:4])}"
        )


def _split_by_a_setting(family: list[Member]) -> tuple[int | None, list[list[Member]]]:
    """`r18` and `r50` are two runs if each has several saves and they overlap in time. A score rarely repeats."""
    for tag in range(min(len(member.name.tags) for member in family)):
        groups: dict[str, list[Member]] = {}
        for member in family:
            groups.setdefault(member.name.tags[tag][0], []).append(member)
        if len(groups) < 2 or any(len(group) < 2 for group in groups.values()):
            continue
        times = sorted((_time_without(member, text), text) for text, group in groups.items() for member in group)
        # At equal times, the number may be a profile or count within an epoch. Later rules see to that.
        is_distinct = len({time for time, _ in times}) == len(times)
        if is_distinct and sum(a[1] != b[1] for a, b in pairwise(times)) >= len(groups):
            return tag, list(groups.values())
    return None, [family]


def _time_without(member: Member, tag: str) -> tuple[float, ...]:
    name = member.name
    integers = [] if name.step is not None else [number for number in name.integers if number != count(tag)]
    return (name.stage or 0, name.epoch or 0, *member.stamp.steps.values(), name.step or 0, *integers)


def _is_stranger(member: Member, series: list[Member]) -> bool:
    if not member.stamp.steps and member.stamp.epoch is None:
        return is_numbered(member.place)  # the clock deals with the others
    if set(member.name.own_words) <= set(series[0].name.words):
        return False

    def times(own: Member) -> dict[str, float | None]:
        step = next(iter(own.stamp.steps.values()), own.name.counters[-1] if own.name.counters else None)
        return {**own.stamp.steps, "": step, "epoch": own.stamp.epoch}

    # `interrupted.pt` lies among the saves or less than a gap after them, and `pretrained.pt` anywhere.
    for key, time in times(member).items():
        known = sorted({value for own in series if (value := times(own).get(key)) is not None})
        gap = max((b - a for a, b in pairwise(known)), default=0)
        if time and gap and known[0] - gap < time <= known[-1] + gap:
            return False
    return True


def glob_for(member: Member, tag: int | None = None) -> str:
    """Matches its family, quoted for the shell."""
    pattern = member.name.pattern if tag is None else member.name.pattern_with(tag)
    pattern = re.sub(r"\[0-9\]\*$", "*[0-9]", pattern)  # or `step_5` would bring `step_5_hf`
    return shlex.quote(os.path.join(os.path.dirname(member.place.path), pattern))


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
        if a.step == b.step and (timed or a.found.run or b.found.run) and not profiles:
            are_averages = all(member.terms and member.terms[0].weights.is_average for member in (a, b))
            raise EmacliError(two_runs(a, b, a.step, are_averages))
