"""The saves in a run folder that are whole, and can be folded."""

from emacli.base.errors import ChangedError, DamagedError, NoCheckpointsError
from emacli.base.notes import Notes
from emacli.inputs.reader import Reader
from emacli.inputs.series import Series
from emacli.manifest import POSITION
from emacli.recognise import words
from emacli.recognise.explanation import Explanation
from emacli.recognise.members import Member, Purpose
from emacli.recognise.runs import check_ranks
from emacli.recognise.series import scan, without_strays
from emacli.recognise.weight_sets import NOT_STARTED
from emacli.settings.parse import Settings
from emacli.storage.places import Place


def present(folder: Place, settings: Settings, purpose: Purpose, notes: Notes) -> Series:
    """In no order, and without steps. May be empty."""
    reader, explanation = Reader(settings, purpose), Explanation(notes)
    try:
        members, protected, _ = scan([folder], reader, explanation)
        members = without_strays(members, explanation)
    except NoCheckpointsError:
        return Series([], POSITION, reader, explanation)
    except FileNotFoundError as error:
        raise ChangedError(f"{error.filename}: deleted while it was being read") from None
    whole = [
        member for member in members if not member.refusal and not _is_half_written(member, members, reader.source)
    ]
    for member in members:
        refusal = member.refusal
        may_pass = member.is_unreadable and isinstance(refusal, DamagedError | ChangedError)
        if refusal and not whole and not may_pass and NOT_STARTED not in str(refusal):
            raise refusal  # waiting will not help
        if member not in whole:
            notes.warn(f"left out {member}: {refusal or 'it lacks a part that the other saves have'}")
    check_ranks([member for member in whole if member.name.rank and member.name.counters == whole[-1].name.counters])
    return Series(whole, POSITION, reader, explanation, protected)


def _is_half_written(member: Member, members: list[Member], source: str | None) -> bool:
    if not member.place.is_folder or not member.contents:
        return False
    if source is None and all(map(words.is_average_name, member.contents)):
        return True  # diffusers writes `unet_ema/` before `unet/`
    others = [other for other in members if other.place.is_folder and not other.is_unreadable and other.name.counters]
    markers = {other.traits.written_last for other in others if other.traits.written_last in other.place.children}
    lacks_part = any(member.contents < other.contents and member.holds_less_than(other) for other in others)
    return lacks_part or not markers <= member.place.children.keys()
