"""Chooses the input whose config and tokenizer the output gets."""

import os

from emacli.base.errors import EmacliError, UsageError
from emacli.base.text import listing
from emacli.manifest import Clock
from emacli.outputs.side_files import check_configs_agree
from emacli.recognise import claims as claims_
from emacli.recognise.claims import Claim
from emacli.recognise.explanation import STATED, STRUCTURE, Explanation
from emacli.recognise.members import Member, Purpose
from emacli.settings.parse import Settings
from emacli.storage.places import Place
from emacli.storage.urls import public


def config_for_output(
    series: list[Member],
    members: list[Member],
    clock: Clock,
    settings: Settings,
    purpose: Purpose,
    explanation: Explanation,
) -> Place | None:
    wanted, folder = settings.reading.config_from, members[-1].config_folder
    if wanted is not None:
        if purpose != "folder":
            raise UsageError("--config-from applies to a model folder, which is an -o without a suffix")
        wanted = public(wanted)
        folder = next((m.config_folder for m in reversed(series) if _is_named(m, wanted)), None)
        if folder is None:
            raise EmacliError(f"--config-from {wanted}: not an input with a config. They are {listing(series)}")
        claims_.record(
            explanation, "the output", "config", Claim(folder.path, STATED, "--config-from"), "--config-from"
        )
    elif purpose != "file":
        folders = [member.config_folder for member in members if member.config_folder]
        is_one_run = clock.origin != "position" and len({m.step for m in members}) == len(members)
        if (
            not is_one_run
            or len({os.path.dirname(m.place.path.rstrip("/")) for m in members}) > 1
            or len({m.name.family for m in members if not m.name.is_alias}) > 1
            # `expert_1` and `expert_2` are numbered, but not as saves are.
            or not any(m.name.is_labelled or m.name.has("save") or not m.name.words for m in members)
        ):
            check_configs_agree(folders)
        folder = folders[-1] if folders else None
        if folder:
            claims_.record(
                explanation, "the output", "config", Claim(folder.path, STRUCTURE, "the newest"), "--config-from"
            )
    return folder


def _is_named(member: Member, path: str) -> bool:
    places = [member.place, member.config_folder, member.found.run and member.found.run.folder]
    return any(place and os.path.realpath(place.path) == os.path.realpath(path) for place in places)
