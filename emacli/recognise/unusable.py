"""Rules that leave out what a folder or a shell's `*` brought in by accident, once the saves have been read."""

import os
from collections.abc import Callable, Iterator

from emacli.base.errors import DamagedError, NoWeightsError, UnfinishedError
from emacli.base.text import natural_key
from emacli.recognise import words
from emacli.recognise.explanation import NAME, SIGNATURE, STATED, STRUCTURE, Exclusion, Explanation
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.settings.parse import Settings
from emacli.tensors.records import lookup

Verdicts = Iterator[tuple[Member, Exclusion]]


def without_bystanders(
    members: list[Member], settings: Settings, source: str | None, keeps_results: bool, explanation: Explanation
) -> list[Member]:
    """With `keeps_results`, an earlier output that is named on the command line is always an input."""
    by_hand = settings.is_by_hand
    rules: list[Callable[[list[Member]], Verdicts]] = [
        lambda own: earlier_outputs(own, by_hand or keeps_results),
        without_weights,
        lambda own: side_files(own, source, keep_both=by_hand or bool(settings.method.stored)),
        unfinished,
        other_models,
    ]
    for rule in rules:
        members = explanation.sift(members, list(rule(members)))
    return members


def _is_accidental(member: Member) -> bool:
    return not member.found.named or member.found.expanded


def _folder(member: Member) -> str:
    return os.path.dirname(os.path.abspath(member.place.path))


def earlier_outputs(members: list[Member], by_hand: bool) -> Verdicts:
    originals = [member for member in members if member.recipe is None]
    for member in members:
        if member.recipe is not None and not (by_hand and member.found.named) and _is_result(member, originals):
            yield member, Exclusion("an earlier emacli output", STATED, is_weights=False)


def _is_result(member: Member, originals: list[Member]) -> bool:
    """Whether an emacli output is an earlier result, and not an input in its own right."""
    inputs = lookup(member.recipe, "inputs")
    names = {str(lookup(input, "name")).rpartition("/")[2] for input in inputs} if type(inputs) is list else set()
    if not member.found.named:  # a folder of extractions or conversions is a series
        return bool(originals) or len(names) != 1 or bool(lookup(member.recipe, "watch"))
    # The shell's `*` cannot be told from typing, except by what the result was made of and where it lies.
    present = {other.place.name for other in originals if _folder(other) == _folder(member)}
    if len(names & present) >= min(2, len(names)) > 0:
        return True
    families = {own.family for own in map(read_name, names | present) if not own.is_alias}
    return len(names) > 1 and len(present) > 1 and len(families) == 1


def without_weights(members: list[Member]) -> Verdicts:
    """Files that hold no network, unless they are named like those that do."""
    usable = {
        member.name.pattern for member in members if member.terms or not isinstance(member.refusal, NoWeightsError)
    }
    readable = {member.name.family for member in members if not member.is_unreadable and member.terms}
    for member in filter(_is_accidental, members) if usable else ():
        if isinstance(member.refusal, NoWeightsError) and member.name.pattern not in usable:
            yield member, Exclusion("it holds no model weights", STRUCTURE, is_weights=False)
        elif (
            member.is_unreadable and readable and (member.name.family not in readable or not is_numbered(member.place))
        ):
            yield (
                member,
                Exclusion(f"it cannot be read, and is not of the series ({member.refusal})", NAME, tell="warning"),
            )


def side_files(members: list[Member], source: str | None, keep_both: bool) -> Verdicts:
    """Files named as an EMA, beside a series that is not. Otherwise the word is part of the run's name."""
    marked = [member for member in members if member.name.is_average and member.recipe is None]
    plain = [member for member in members if member not in marked and member.name.counters and not member.name.is_alias]
    counters, folders = {member.name.counters for member in plain}, set(map(_folder, plain))
    has_twins = any(member.name.counters in counters for member in marked)
    if not has_twins and (len(plain) < 2 or all(_is_later_stage(member, plain) for member in marked)):
        return
    for member in marked:
        member.is_side_file = member.pair is None and len(member.terms) == 1
    sides = [member for member in marked if member.is_side_file]
    if keep_both or not sides:
        return
    if source == "ema":
        unwanted = [member for member in members if member not in sides and _is_accidental(member)]
        yield from ((member, Exclusion("its EMA lies beside it", NAME, is_weights=False)) for member in unwanted)
    elif any(member.terms and not member.terms[-1].weights.is_average for member in plain):
        exclusion = Exclusion("an EMA side file; --source ema reads those", NAME)
        yield from ((member, exclusion) for member in sides if _folder(member) in folders)


def _is_later_stage(member: Member, plain: list[Member]) -> bool:
    """MACE marks the saves of its last stage with `swa`, but they are the run itself, optimizer and all."""
    is_resumable = any(words.has(key, "optimizer") for key in member.contents)
    return is_resumable and member.contents == plain[-1].contents and bool(member.name.counters)


def unfinished(members: list[Member]) -> Verdicts:
    """The newest saves in a folder may still be on their way."""
    found = sorted(
        (m for m in members if m.found.run and is_numbered(m.place)), key=lambda m: natural_key(m.place.path)
    )
    for member in members:
        is_newest = bool(found) and member.name.counters == found[-1].name.counters
        if member.found.run and isinstance(member.refusal, DamagedError if is_newest else UnfinishedError):
            reason = f"it is still being written, or damaged. {member.refusal}"
            yield member, Exclusion(reason, STRUCTURE, is_weights=False, tell="warning")
    whole = [member for member in found if not member.is_unreadable and member.place.is_folder]
    marker = next((member.traits.written_last for member in whole if _has_marker(member)), None)
    while len(whole) > 1 and whole[-1].found.run is whole[-2].found.run:
        member = whole.pop()
        if marker and marker not in member.place.children:
            yield member, Exclusion(f"it is still being written: it lacks {marker}", SIGNATURE, is_weights=False)
        elif member.contents < whole[-1].contents and member.holds_less_than(whole[-1]):
            yield member, Exclusion("it is still being written: it lacks a part", STRUCTURE, False, "warning")
        else:
            return


def _has_marker(member: Member) -> bool:
    return member.traits.written_last in member.place.children


def other_models(members: list[Member]) -> Verdicts:
    """Files that share no tensor with the series: a lone one, or a second family that is saved along with it."""
    found = [member for member in members if not member.found.named and not member.is_unreadable]
    families: dict[str, list[Member]] = {}
    for member in found:
        families.setdefault(member.name.family, []).append(member)
    lead = _lead_family(families)
    if not lead or not lead[-1].terms:
        return
    numbered = [member for member in lead if member.terms and is_numbered(member.place)] or lead
    names = numbered[-1].terms[-1].table.layout.rows.keys()
    for member in found:
        is_apart = not member.terms or names.isdisjoint(member.terms[-1].table.layout.names)
        if is_apart and (member not in lead or not is_numbered(member.place)) and len(found) > 2:
            yield member, Exclusion(f"another network than that of {numbered[-1]}", STRUCTURE)


def _lead_family(families: dict[str, list[Member]]) -> list[Member] | None:
    """The only one with several saves, or else the only one that is named as the model."""
    several = [own for own in families.values() if sum(is_numbered(member.place) for member in own) > 1]
    named = [own for own in several if not own[0].name.family or own[0].name.has("deployed")]
    return several[0] if len(several) == 1 else named[0] if len(named) == 1 else None
