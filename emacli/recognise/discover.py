"""Finds the saves that paths, patterns, URLs and run folders stand for."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from emacli.base.answers import Change
from emacli.base.errors import EmacliError, NoCheckpointsError, UsageError
from emacli.base.memo import Memo
from emacli.base.text import listing, natural_key
from emacli.formats import huggingface
from emacli.formats.other_frameworks import other_framework
from emacli.formats.recording import snapshot_files
from emacli.recognise import words
from emacli.recognise.description import Description
from emacli.recognise.explanation import NAME, SIGNATURE, STRUCTURE, Exclusion, Explanation
from emacli.recognise.filenames import is_state_name, read_name, varying_digits
from emacli.recognise.folders import DEPTH, Folders, is_named_as_a_save, is_numbered
from emacli.recognise.parts import TRAINING_STATE
from emacli.settings.records import Given
from emacli.storage.locate import locate
from emacli.storage.places import Held, Place

if TYPE_CHECKING:
    from emacli.formats.recorded_run import RecordedRun

Verdicts = Iterator[tuple[Place, Exclusion]]
# Words that set a file apart from a numbered series whose own names lack them. Its values may say otherwise.
_HINTS = {
    "untrained": Exclusion("untrained weights, by the name", NAME),
    "result": Exclusion("already an average, by the name", NAME),
}
_HELPER = Exclusion("a network that only helps the training, by the name", NAME)
_TEMPORARY = Exclusion("a temporary save", NAME, is_weights=False)
_RECORDING = Exclusion("a recording, which is averaged on its own", SIGNATURE)
_ONLY_STATE = Exclusion("training state, by the name, though nothing else is numbered", NAME, tell="warning")


@dataclass(frozen=True, eq=False)
class Run:
    folder: Place
    saves: list[Place]
    final: Place | None = None  # the folder itself, if it holds a finished model beside its saves
    left_out: list[tuple[Place, Exclusion]] = field(default_factory=list)
    within: Place | None = None  # the folder that was given, if this is one of several runs in it
    neighbours: dict[Place, list[Place]] = field(default_factory=dict)  # folders with saves of the same numbers
    is_contested: bool = False  # unless its neighbour holds its EMAs or it the neighbour's, they are two runs


@dataclass(frozen=True)
class Found:
    place: Place
    run: Run | None = None
    named: bool = True  # typed as it is, or expanded by the shell
    expanded: bool = False  # as far as can be told
    description: Description | None = None  # if the run was loaded
    is_counted: bool = False  # by --steps or --coefficients, so nothing may drop it
    hint: Exclusion | None = None  # why its name says that it is no save of the series
    is_beside: bool = False  # it lies in a neighbour of its run's folder
    # What the series has measured, if it was read again for that:
    lags: Mapping[tuple[str, str], bool] = field(default_factory=dict)  # as `describe` takes them
    is_ema_file: bool = False

    @property
    def is_swept(self) -> bool:
        """Whether a folder or a `*` brought it in, and not the user by name."""
        return not self.named or (self.expanded and not self.is_counted)

    def __str__(self) -> str:
        return self.place.path

    def as_final(self) -> "Found":
        """The finished model of this save's run."""
        assert self.run and self.run.final
        return Found(self.run.final)


class Discovered(Held):
    """Inputs whose saves were found earlier, and need no second look."""

    def __init__(
        self, given: Sequence[str | Place], found: list[Found], explanation: Explanation, options: Given
    ) -> None:
        super().__init__(None, 0)
        self.path, self.given, self.found, self.explanation, self.options = (
            listing(given),
            given,
            found,
            explanation,
            options,
        )
        self.recording: RecordedRun | None = None  # in the place of saves
        self.memo = Memo()  # what calls on these inputs have prepared


def with_load_options(sources: Sequence[str | Place], given: Given, but: str = "") -> dict[str, Any]:
    """A call's options, over those that its loaded inputs were read with."""
    loaded = [source.options for source in sources if isinstance(source, Discovered)]
    if any(options != loaded[0] for options in loaded):
        raise UsageError("the inputs were loaded with different options. Load them in one call")
    return {name: value for name, value in (loaded[0] if loaded else {}).items() if name != but} | dict(given)


def discover(
    paths: Sequence[str | Place], folders: Folders, explanation: Explanation, by_hand: bool = False
) -> list[Found]:
    """With `by_hand`, the user counts the paths, so none of them is dropped."""
    places = [locate(path) for path in paths]
    expanded = _looks_expanded(places)
    hints: dict[Place, Exclusion] = {}
    if expanded and not by_hand:
        places = explanation.sift(places, _by_name(places, folders))
        hints = _hints(places)
    found: list[Found] = []
    for place in places:
        if place.recording if isinstance(place, Discovered) else snapshot_files(place):
            raise EmacliError(
                f"{place}: a recording, which only `average`, `tune` and `inspect` take, and with no other input. "
                "They work at any time, also while the training goes on"
            )
        if isinstance(place, Discovered):
            found += place.found
            explanation.adopt(place.explanation)
            continue
        exists = place.exists()
        matches = [place] if exists else place.matches() if re.search(r"[*?\[]", place.path) else []
        if not matches:
            problem = "no file matches this pattern" if "*" in place.path else place.absence
            raise EmacliError(f"{place}: {(not place.remote and other_framework(place)) or problem}")
        matches.sort(key=lambda match: natural_key(match.path))
        if not exists:
            matches = explanation.sift(matches, _by_name(matches, folders))
            hints = _hints(matches)
        for match in matches:
            hint = hints.get(match)
            if not match.is_folder or folders.is_save(match):
                found.append(Found(match, named=exists, expanded=expanded, is_counted=by_hand and exists, hint=hint))
            elif hint:
                explanation.leave_out([match], hint)
            else:
                found += _members(match, folders, explanation)
    return found


def _looks_expanded(places: list[Place]) -> bool:
    """Whether these are all that some `*` matches, in the order in which the shell gives them."""
    if len(places) < 3 or any(isinstance(place, Held) or place.remote for place in places):
        return False
    paths = [place.path for place in places]
    orders = (paths, [path.lower() for path in paths], [re.sub(r"[\W_]", "", path.lower()) for path in paths])
    if not any(order == sorted(order) for order in orders) or not all(map(os.path.lexists, paths)):
        return False
    start = os.path.commonprefix(paths).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1].lstrip("0123456789")  # noqa: RUF071
    return {match.path for match in Place(f"{start}*{end}").matches()} == set(paths)


def _members(folder: Place, folders: Folders, explanation: Explanation) -> list[Found]:
    runs = _runs_in(folder, folders, DEPTH)
    if not runs:
        if recordings := [place for place in folders.holders(folder) if snapshot_files(place)]:
            raise NoCheckpointsError(f"{folder}: no checkpoints in this folder. Name its recording, {recordings[0]}")
        raise NoCheckpointsError(f"{folder}: {other_framework(folder) or 'no checkpoints in this folder'}")
    found = []
    for run in [replace(run, within=folder if len(runs) > 1 else None) for run in runs]:
        explanation.sift(list(dict(run.left_out)), run.left_out)
        hints = _hints(run.saves)
        found += [Found(place, run, named=False, hint=hints.get(place)) for place in run.saves]
        found += [
            Found(place, run, named=False, is_beside=True) for saves in run.neighbours.values() for place in saves
        ]
    return found


def _runs_in(folder: Place, folders: Folders, depth: int) -> list[Run]:
    """A folder's own saves, or else those of its subfolders. Several runs may yet be one that was resumed."""
    holders = sorted(folders.holders(folder), key=lambda place: natural_key(place.name))
    saves = [place for place in holders if not place.is_folder or folders.is_save(place)]
    left_out = [*_by_name(holders, folders), *_beside_numbered_saves(saves), *_unfinished(folder, holders)]
    left_out += [(place, hint) for place, hint in _hints(holders).items() if place not in saves]
    unwanted = {place for place, _ in left_out}
    has_final = huggingface.model_file(folder) in unwanted or "model_index.json" in folder.children
    here = Run(folder, [place for place in saves if place not in unwanted], folder if has_final else None)

    others = [place for place in holders if place not in saves and place not in unwanted] if depth else []
    below = [run for sub in others for run in _runs_in(sub, folders, depth - 1)]
    runs = _likeliest(below)
    is_outdone = any(_numbered(run) > _numbered(here) and words.only(run.folder.name, "save") for run in runs)
    if here.saves and not is_outdone and (_numbered(here) or not any(map(_numbered, runs))):
        runs, reason = [here], f"not among the saves in {folder}"
    elif not runs:
        return []
    else:
        reason = f"the series is in {runs[0].folder}"
    if not _may_be_one_run(runs):
        if len(runs) > 2 or not _neighbours(runs[0], runs):
            raise several_runs(folder, [run.folder for run in runs])
        runs = [replace(runs[0], is_contested=True)]
    first = runs[0]
    neighbours = first.neighbours | (_neighbours(first, below) if len(runs) == 1 else {})
    used = [*(run.folder for run in runs), *neighbours]
    passed = [sub for sub in others if not any(_contains(sub, inner) for inner in used)]
    left_out += [(place, Exclusion(reason, STRUCTURE)) for place in (passed if first is here else here.saves + passed)]
    return [replace(first, left_out=first.left_out + left_out, neighbours=neighbours), *runs[1:]]


def _neighbours(run: Run, runs: list[Run]) -> dict[Place, list[Place]]:
    """The folders that have a save for each of the run's newest, as one that holds its EMAs would."""

    def numbers(run: Run) -> set[tuple[int, ...]]:
        names = [place.name for place in run.saves if is_numbered(place)]
        return set(varying_digits(names)) if len(names) > 1 else set()

    others = [other for other in runs if other.folder is not run.folder]
    wanted = numbers(run) if others else set()
    return {other.folder: other.saves for other in others if 2 * len(wanted & numbers(other)) > len(wanted)}


def several_runs(folder: Place, runs: list[Place]) -> EmacliError:
    changes = (Change(f"the run in {run.name}", inputs=[run.path]) for run in runs)
    return EmacliError(f"{folder}: it holds several runs: {listing(runs)}. Name one", *changes)


def _contains(folder: Place, inner: Place) -> bool:
    return f"{inner.path}/".startswith(f"{folder.path}/")


def _numbered(run: Run) -> int:
    return sum(map(is_numbered, run.saves))


def _likeliest(runs: list[Run]) -> list[Run]:
    """`checkpoints/` outranks `cache/`, and numbered saves outrank a lone export."""
    runs = [run for run in runs if _numbered(run)] or runs
    return [
        run for run in runs if words.only(run.folder.name, "save", "model") and words.split(run.folder.name)
    ] or runs


def _may_be_one_run(runs: list[Run]) -> bool:
    """A restarted job gets a folder with the next version or date. Another seed or learning rate is another run."""

    def lasting(run: Run) -> list[object]:
        return [read_name(part).lasting_family for part in re.split(r"[/\\]", run.folder.path)]

    return all(lasting(run) == lasting(runs[0]) for run in runs)


def _by_name(places: list[Place], folders: Folders) -> Verdicts:
    """What is plainly not a save of the series, whether a folder or a `*` brought it in."""
    names = {place: read_name(place.name) for place in places}
    states = [place for place in places if is_state_name(place.name)]
    series = [names[place] for place in places if is_numbered(place) and place not in states]
    if not any(map(is_numbered, places)):  # in a soup, `optimizer_lion.pt` may be a model, so its contents decide
        states = [place for place in states if place.is_folder or not names[place].has("optimizer")]
    for place in states if len(states) < len(places) else ():
        is_series = not series and sum(names[other].pattern == names[place].pattern for other in states) > 1
        yield place, _ONLY_STATE if is_series and is_numbered(place) else TRAINING_STATE
    are_all_temporary = all(name.has("temporary") for name in series)
    for place, name in names.items():
        if snapshot_files(place):
            yield place, _RECORDING
        elif found := folders.catalogue.rule_for(place):
            yield place, Exclusion(found[1].reason, SIGNATURE, is_weights=False)
        elif name.has("temporary") and not are_all_temporary:
            yield place, _TEMPORARY
        elif not place.remote and os.path.islink(place.path) and not place.exists():
            yield place, Exclusion("a link to nothing", STRUCTURE, is_weights=False)


def _hints(places: list[Place]) -> dict[Place, Exclusion]:
    names = {place: read_name(place.name) for place in places}
    series = [names[place] for place in places if is_numbered(place)]
    main_counters = {name.counters for name in series if not name.has("auxiliary")}
    hints = {
        place: _HELPER
        for place, name in names.items()
        if name.has("auxiliary") and (name.counters in main_counters or (main_counters and not name.counters))
    }
    for kind, exclusion in _HINTS.items():
        if not all(name.has(kind) for name in series):
            hints |= {place: exclusion for place, name in names.items() if name.has(kind)}
    return hints


def warn_of_helpers(explanation: Explanation) -> None:
    """A folder or bundle is expected to hold every network, but takes only those that lie in the saves."""
    if helpers := [own.subject for own in explanation.left_out if own.reason == _HELPER.reason]:
        explanation.notes.warn(
            f"the output lacks the network in {listing(helpers, 3)}. Average those files on their own"
        )


def _beside_numbered_saves(saves: list[Place]) -> Verdicts:
    numbered = [place for place in saves if is_numbered(place)]
    for place in saves if numbered or not all(place.is_folder for place in saves) else ():
        if place.is_folder and not is_numbered(place) and not read_name(place.name).is_alias:
            yield place, Exclusion("a folder without a number, beside the run's saves", NAME)
        elif huggingface.STANDARD_NAME.fullmatch(place.name) and any(other.is_folder for other in numbered):
            yield place, Exclusion("the final model; the run's numbered checkpoints are the series", STRUCTURE)


def _unfinished(folder: Place, holders: list[Place]) -> Verdicts:
    patterns, whole = {read_name(place.name).pattern for place in holders}, set(holders)
    for name, place in folder.children.items():
        own = read_name(name)
        is_expected = own.pattern in patterns or (own.has("save") and "." not in name)
        if is_expected and place not in whole and is_named_as_a_save(place) and place.is_folder:
            yield place, Exclusion("it holds no whole checkpoint yet", STRUCTURE, is_weights=False, tell="warning")
