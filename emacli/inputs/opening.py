"""Tells a recording from checkpoints, and opens either as a series."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from emacli.base.notes import Notes
from emacli.formats.recording import SET_ASIDE, label_of, snapshot_files
from emacli.recognise.discover import Discovered
from emacli.storage.locate import locate
from emacli.storage.places import Place

if TYPE_CHECKING:  # they load NumPy, which describing one checkpoint does without
    from emacli.formats.recorded_run import RecordedRun
    from emacli.inputs.series import Series
    from emacli.recognise.members import Purpose
    from emacli.settings.parse import Settings


def open_series(paths: Sequence[str | Place], settings: "Settings", purpose: "Purpose", notes: Notes) -> "Series":
    places = list(map(locate, paths))
    if run := recording_in(places):
        from emacli.inputs.recording import recorded_series

        return recorded_series(run, settings, purpose, notes)
    from emacli.inputs.series import load_series

    return load_series(places, settings, purpose, notes)


def recording_in(places: list[Place]) -> "RecordedRun | None":
    """If the inputs are a recorder's folder, or all that a `*` finds in one."""
    if len(places) == 1 and isinstance(places[0], Discovered):
        return places[0].recording
    if len(places) == 1 and re.search(r"[*?\[]", places[0].path) and not places[0].exists():
        places = places[0].matches()
    folder = next((place.parent for place in places if label_of(place.name)), None)
    if folder:
        named = {place.name for place in places if place.name != SET_ASIDE and not place.name.endswith(".json")}
        whole = {place.name for files in snapshot_files(folder).values() for place in files}
        if named != whole or len({os.path.dirname(place.path) for place in places}) > 1:
            return None
    elif len(places) == 1 and snapshot_files(places[0]):
        folder = places[0]
    else:
        return None
    from emacli.formats.recorded_run import RecordedRun

    return RecordedRun(folder)
