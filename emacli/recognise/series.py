"""The one pass from the saves that were read to a series: which of them belong, and at which steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from emacli.base.errors import NoCheckpointsError
from emacli.base.text import listing
from emacli.manifest import POSITION
from emacli.recognise import families, leftovers, runs
from emacli.recognise.discover import Found, discover
from emacli.recognise.ema_files import Roles, measure_roles, with_one_kind
from emacli.recognise.explanation import Explanation
from emacli.recognise.folders import Folders
from emacli.recognise.members import Member
from emacli.recognise.steps import Timeline, timeline
from emacli.recognise.unusable import without_unusable
from emacli.storage.places import Place
from emacli.storage.sources import Source


class Reader(runs.Reader, Protocol):
    """Makes the records. What it keeps of each save depends on the job."""

    folders: Folders
    source: str | None

    def with_roles(self, members: list[Member], roles: Roles) -> list[Member]: ...


class Scan(NamedTuple):
    members: list[Member]  # in the order given, without steps
    protected: tuple[Source, ...]  # the files of every save seen; none may be overwritten
    typed: int | None  # the number of inputs, if each names one save


def scan(paths: Sequence[str | Place], reader: Reader, explanation: Explanation, keeps_results: bool = False) -> Scan:
    """The saves among the inputs that hold the weights asked for. With `keeps_results`, so may an earlier output."""
    settings = reader.settings
    found: list[Found] = discover(paths, reader.folders, explanation, settings.is_by_hand)
    everyone = reader.read(found)
    members = without_unusable(everyone, settings.is_by_hand or keeps_results, explanation)
    kept = set(members)
    protected = tuple(file for member in everyone if member.recipe is None or member in kept for file in member.files)
    roles = measure_roles(members) if settings.reading.check else Roles()
    keeps_both = settings.is_by_hand or bool(settings.method.stored)
    members = with_one_kind(reader.with_roles(members, roles), roles, reader.source, keeps_both, explanation)
    if not members:
        reasons = listing(dict.fromkeys(left.reason for left in explanation.left_out), 2)
        raise NoCheckpointsError(
            f"{listing(paths)}: no finished checkpoint here, only {reasons}. Name the files to use"
        )
    return Scan(members, protected, len(found) if all(item.named for item in found) else None)


def without_strays(members: list[Member], explanation: Explanation) -> list[Member]:
    """For a job that takes each save as it comes: less other networks, and what a name sets apart."""
    verdicts = [(member, member.found.hint) for member in members if member.found.hint]
    for folder in families.by_folder(members):
        if len(candidates := families.candidates(folder)) == 1:
            verdicts += leftovers.other_networks(folder, candidates[0])
    return explanation.sift(members, verdicts)


def recognise(members: list[Member], typed: int | None, reader: Reader, explanation: Explanation) -> Timeline:
    """Of saves that could be read. Several finished runs give a soup, with one model for each."""
    settings = reader.settings
    for folder in families.by_folder(members):
        inside, candidates = set(folder), families.candidates(folder)
        is_mixed = not folder[0].found.named or (settings.is_about_time and families.overlap(candidates))
        if len(candidates) > 1 and is_mixed:
            raise families.which_family(candidates, settings)
        if len(candidates) == 1:
            folder = leftovers.account_for(folder, candidates[0], settings, explanation)
        else:
            folder = explanation.sift(folder, [(m, m.found.hint) for m in folder if m.found.hint])
        members = [member for member in members if member not in inside] + folder
    members.sort(key=lambda member: member.positions)
    if soup := runs.as_soup(members, reader, explanation):
        return Timeline([replace(m, step=at + 1, positions=(at,)) for at, m in enumerate(soup)], POSITION, len(soup))
    series = timeline(members, settings, typed, explanation)
    runs.check_ranks(series.members)
    return series
