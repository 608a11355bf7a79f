"""Leaves out what a folder or a shell's `*` brought in that cannot be a save of the series."""

import os
from collections.abc import Iterator

from emacli.base.errors import DamagedError, NoWeightsError, UnfinishedError
from emacli.base.text import natural_key
from emacli.recognise.explanation import NAME, SIGNATURE, STATED, STRUCTURE, Exclusion, Explanation
from emacli.recognise.filenames import read_name
from emacli.recognise.folders import is_numbered
from emacli.recognise.members import Member
from emacli.tensors.records import lookup

Verdicts = Iterator[tuple[Member, Exclusion]]


def without_unusable(members: list[Member], keeps_named_results: bool, explanation: Explanation) -> list[Member]:
    members = explanation.sift(members, earlier_outputs(members, keeps_named_results))
    members = explanation.sift(members, without_weights(members))
    return explanation.sift(members, unfinished(members))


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
        if member.found.hint and member.is_unreadable:
            yield member, member.found.hint
        elif isinstance(member.refusal, NoWeightsError) and member.name.pattern not in usable and not member.probe:
            yield member, Exclusion("it holds no model weights", STRUCTURE, is_weights=False)
        elif (
            member.is_unreadable and readable and (member.name.family not in readable or not is_numbered(member.place))
        ):
            yield (
                member,
                Exclusion(f"it cannot be read, and is not of the series ({member.refusal})", NAME, tell="warning"),
            )


def unfinished(members: list[Member]) -> Verdicts:
    """The newest saves in a folder may still be on their way."""
    found = sorted(
        (m for m in members if m.found.run and is_numbered(m.place) and not m.found.hint and not m.found.is_beside),
        key=lambda m: natural_key(m.place.path),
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
