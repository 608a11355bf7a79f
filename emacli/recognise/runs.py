"""Whether saves come from one run. Several run folders may be a soup, or one run that was resumed."""

import os
import re
import shlex
from itertools import pairwise

from emacli.base.errors import EmacliError
from emacli.base.text import listing
from emacli.formats.files import TENSOR_PARALLEL
from emacli.manifest import two_runs
from emacli.recognise.claims import NAME, STRUCTURE, Claim, Exclusion, Resolver
from emacli.recognise.clock import read_clock
from emacli.recognise.discover import Run
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member, Reader
from emacli.settings.parse import Settings
from emacli.tensors.records import lookup


def as_soup(members: list[Member], reader: Reader, resolver: Resolver) -> list[Member] | None:
    """One model for each input, if the inputs are finished runs and the job does not treat them as a series."""
    runs = _by_run(members)
    if len(runs) + sum(member.found.run is None for member in members) < 2 or not runs:
        return None
    is_chained = len(runs) > 1 and _are_chained(list(runs.values()))
    within = next((run.within for run in runs if run.within), None)
    if within and (not is_chained or all(len(own) == 1 for own in runs.values())):
        raise EmacliError(
            f"{within}: it holds several runs: {listing(run.folder for run in runs)}. Name the one that you mean, "
            "or the files of a run that was resumed"
        )
    is_finished = all(run.final or own[-1].traits.history for run, own in runs.items())
    is_resumed = is_chained and (not all(run.final for run in runs) or _continues(list(runs.values()), reader))
    if is_resumed:
        claim = Claim("1", STRUCTURE, f"the steps in {listing(run.folder for run in runs)} follow each other")
        resolver.record("the series", "number of runs", claim, "the files, one by one")
        resolver.notes.note(f"taken as one run that was resumed: {claim.evidence}")
    if is_resumed or not is_finished or reader.settings.is_about_time:
        return None
    kept = [member for member in members if member.found.run is None]
    for run, own in runs.items():
        (model,) = reader.read([own[-1].found.as_final()]) if run.final else own[-1:]
        model.positions = own[0].positions
        kept.append(model)
        reason = f"of several runs, a soup takes each one's final model, here {model}"
        resolver.leave_out([m for m in own if m is not model], Exclusion(reason, STRUCTURE, is_weights=False))
    return sorted(kept, key=lambda member: member.positions)


def _by_run(members: list[Member]) -> dict[Run, list[Member]]:
    """Each run's saves, oldest first by its own clock."""
    runs: dict[Run, list[Member]] = {}
    for member in members:
        if member.found.run:
            runs.setdefault(member.found.run, []).append(member)
    for own in runs.values():
        for member, step in zip(own, read_clock([m.stamp for m in own], None).chosen.answer.steps, strict=True):
            member.step = step
        own.sort(key=lambda member: -1 if member.step is None else member.step)
    return runs


def _are_chained(runs: list[list[Member]]) -> bool:
    spans = [[member.step for member in own if member.step is not None] for own in runs]
    return all(spans) and all(a[-1] < b[0] for a, b in pairwise(sorted(spans)))


def _continues(runs: list[list[Member]], reader: Reader) -> bool:
    *_, earlier, later = sorted((own[-1] for own in runs), key=lambda member: member.step or 0)
    return earlier.last_logged is not None and earlier.last_logged in _history(later, reader)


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


def without_strangers(members: list[Member], resolver: Resolver) -> list[Member]:
    """One folder holds one family of names. A lone other file that records no step is a stranger."""
    for run, own in _grouped(members).items():
        families: dict[str, list[Member]] = {}
        for member in own:
            families.setdefault(member.name.family, []).append(member)
        several = [family for family in families.values() if len(family) > 1]
        if len(several) > 1:
            raise EmacliError(
                f"{run.folder}: it mixes two runs: {listing(several[0], 3)}; and {listing(several[1], 3)}. "
                f"Name one family of files: {' or '.join(_glob(family) for family in several[:4])}"
            )
        lone = [family[0] for family in families.values() if several and len(family) == 1]
        reason = f"not named like the series, {_glob(several[0])}" if several else ""
        strangers = [member for member in lone if not member.stamp.steps and member.stamp.epoch is None]
        members = resolver.sift(members, [(member, Exclusion(reason, NAME, tell="warning")) for member in strangers])
    return members


def _grouped(members: list[Member]) -> dict[Run, list[Member]]:
    runs: dict[Run, list[Member]] = {}
    for member in members:
        if member.found.run and is_numbered(member.place) and not member.name.is_alias and not member.is_side_file:
            runs.setdefault(member.found.run, []).append(member)
    return runs


def _glob(family: list[Member]) -> str:
    pattern = re.sub(r"\[0-9\]\*$", "*[0-9]", family[0].name.pattern)  # or `step_5` would bring `step_5_hf`
    return shlex.quote(os.path.join(os.path.dirname(family[0].place.path), pattern))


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
