"""Chooses the input whose config and tokenizer the output gets."""

import os
from typing import NamedTuple

from emacli.base.answers import MOST_ANSWERS, Change
from emacli.base.errors import EmacliError, UndecidedError, UsageError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.manifest import Clock
from emacli.outputs.differences import config_difference, first_difference, text_settings
from emacli.outputs.side_files import shared_settings
from emacli.recognise.explanation import STATED, STRUCTURE, Basis, Explanation
from emacli.recognise.members import Member, Purpose
from emacli.settings.parse import Settings
from emacli.storage.places import Place
from emacli.storage.urls import public


class SideFiles(NamedTuple):
    folder: Place | None  # with the config and the tokenizer
    settings: dict[str, Place]  # further files, which every save of the run holds alike


def config_for_output(
    series: list[Member],
    members: list[Member],
    clock: Clock,
    settings: Settings,
    purpose: Purpose,
    explanation: Explanation,
) -> SideFiles:
    """`members` are those of the series that go into the average."""
    wanted = settings.reading.config_from
    if wanted is not None and purpose != "folder":
        raise UsageError(
            f"{option('config_from')} applies to a model folder, which is an output without a suffix",
            Change("no config", {"config_from": None}),
        )
    if purpose == "file":
        return SideFiles(members[-1].config_folder, {})
    is_one_run = _is_one_run(members, clock)
    folders = {member: member.config_folder for member in members if member.config_folder}
    folder: Place | None
    basis: Basis
    if wanted is not None:
        folder, basis, evidence = _named(series, public(wanted)), STATED, "--config-from"
    elif is_one_run or len(folders) < 2:
        folder, basis, evidence = next(reversed(folders.values()), None), STRUCTURE, "the newest"
    else:
        folder, basis, evidence = _agreed(folders, purpose), STRUCTURE, "the inputs agree"
    if folder:
        explanation.decided("the output", "config", folder.path, basis, evidence, "--config-from")
    saves = _save_folders(series, clock) if purpose == "folder" else []
    return SideFiles(folder, shared_settings(saves) if len(saves) > 1 else {})


def _is_one_run(members: list[Member], clock: Clock) -> bool:
    """Only then is one of them the newest."""
    return (
        clock.origin != "position"
        and len({member.step for member in members}) == len(members)
        and len({os.path.dirname(member.place.path.rstrip("/")) for member in members}) == 1
        and len({member.name.family for member in members if not member.name.is_alias}) <= 1
        # `expert_1` and `expert_2` are numbered, but not as saves are.
        and any(member.name.is_labelled or member.name.has("save") or not member.name.words for member in members)
    )


def _save_folders(series: list[Member], clock: Clock) -> list[Place]:
    """Of a run's numbered saves. Saves that are files have only neighbours, which may be anything."""
    numbered = [member for member in series if member.place.is_folder and member.name.counters]
    if not numbered or not _is_one_run(numbered, clock):
        return []
    return [member.config_folder or member.place for member in numbered]


def _named(series: list[Member], path: str) -> Place:
    for member in reversed(series):
        places = [member.place, member.config_folder, member.found.run and member.found.run.folder]
        if member.config_folder and any(p and os.path.realpath(p.path) == os.path.realpath(path) for p in places):
            return member.config_folder
    raise EmacliError(
        f"{option('config_from', path)}: not an input with a config. They are {listing(series)}",
        *_answers([member for member in series if member.config_folder]),
    )


def _agreed(folders: dict[Member, Place], purpose: Purpose) -> Place:
    """In a soup, the order of the arguments must not decide how the model is configured or prompted."""
    places = list(folders.values())
    stated = text_settings(places)
    if difference := config_difference(places) or first_difference(places, stated):
        remedy = "Write a model folder, and say" if purpose == "bundle" else "Say"
        raise UndecidedError(
            f"{difference}. {remedy} whose config and tokenizer the output gets with {option('config_from', 'INPUT')}",
            *_answers(list(folders), {"bundle": None} if purpose == "bundle" else {}),
        )
    # An input that was saved without its tokenizer contradicts nothing, but the output should have one.
    fullest = max(reversed(range(len(places))), key=lambda at: len(stated[at]))
    return places[-1 if purpose == "bundle" else fullest]


def _answers(members: list[Member], more: dict[str, object] | None = None) -> list[Change]:
    return [
        Change(f"the config and tokenizer of {member}", {"config_from": member.place.path, **(more or {})})
        for member in members[:MOST_ANSWERS]
    ]
