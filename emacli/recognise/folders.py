"""Tells a folder that is one save from a run of them, by names and first bytes alone."""

from collections import Counter

from emacli.base.errors import EmacliError
from emacli.formats import huggingface
from emacli.formats.containers import folder_reader
from emacli.formats.files import WEIGHT_SUFFIX, is_container
from emacli.formats.marker import MARKER
from emacli.recognise import words
from emacli.recognise.catalogue import Catalogue
from emacli.recognise.filenames import is_state_name, read_name
from emacli.recognise.words import WORDS
from emacli.storage.places import Place

DEPTH = 3  # lightning_logs/version_0/checkpoints
SNIFFED = 3  # of the files named alike that have no known suffix; a folder of samples may hold millions


def is_named_as_a_save(place: Place) -> bool:
    """`checkpoint-500`, `epoch_3` or `010000`."""
    name = read_name(place.name)
    return not name.family and (bool(name.counters) or (name.date is not None and name.has("save")))


def is_numbered(place: Place) -> bool:
    name = read_name(place.name)
    is_standard = huggingface.STANDARD_NAME.fullmatch(place.name)
    return (
        bool(name.counters) or (name.date is not None and (name.has("save") or not place.is_folder))
    ) and not is_standard


class Folders:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._holders: dict[Place, list[Place]] = {}

    def holders(self, folder: Place, depth: int = DEPTH) -> list[Place]:
        """The files in a folder that hold tensors, and its subfolders that hold such files."""
        if folder not in self._holders:
            misses: Counter[str] = Counter()
            self._holders[folder] = [p for p in folder.children.values() if self._holds_tensors(p, depth, misses)]
        return self._holders[folder]

    def _holds_tensors(self, place: Place, depth: int, misses: Counter[str]) -> bool:
        name = place.name
        if name.startswith(".") or huggingface.SHARD_NAME.fullmatch(name):
            return False
        if name.rpartition(".")[2].lower() in WORDS["not_tensors"] and "." in name:
            return huggingface.INDEX_NAME.fullmatch(name) is not None
        try:
            if place.is_folder:
                return depth >= 0 and (folder_reader(place) is not None or bool(self.holders(place, depth - 1)))
            if WEIGHT_SUFFIX.search(name):
                return True
            pattern = read_name(name).pattern
            if misses[pattern] < SNIFFED and has_container_bytes(place):
                return True
        except (OSError, EmacliError):  # a folder that may not be listed, a dead link or a socket
            return False
        misses[pattern] += 1
        return False

    def weights_in(self, folder: Place) -> list[Place]:
        return [p for p in self.holders(folder) if not is_state_name(p.name) and not self.catalogue.rule_for(p)]

    def is_save(self, folder: Place) -> bool:
        if folder_reader(folder) or MARKER in folder.children:
            return True
        inside = self.weights_in(folder)
        if not self.holders(folder):
            return False
        if any(sub.is_folder and is_named_as_a_save(sub) and self.is_save(sub) for sub in inside):
            return False
        if self.catalogue.mark_in(folder):
            return True
        own = read_name(folder.name)
        is_one_step = is_named_as_a_save(folder) and (own.is_labelled or own.has("save"))
        if self._holds_a_series(folder, only_labelled=is_one_step):
            return False
        has_model = huggingface.model_file(folder) is not None
        if is_named_as_a_save(folder) or (has_model and any("config" in name for name in folder.children)):
            return True
        if self._holds_saves(folder):
            return False
        return has_model or bool(own.counters) or own.is_alias or any(_is_averaged_component(sub) for sub in inside)

    def _holds_a_series(self, folder: Place, only_labelled: bool) -> bool:
        """Whether two things somewhere below are named alike but for a counter."""
        inside = self.weights_in(folder)
        numbered = (place for place in inside if is_numbered(place) or _is_dotted(place))
        names = [read_name(place.name) for place in numbered if not _is_layer(place)]
        counted = Counter(name.pattern for name in names if not only_labelled or name.is_labelled or name.has("save"))
        below = (sub for sub in inside if sub.is_folder and not folder_reader(sub))
        return any(n > 1 for n in counted.values()) or any(self._holds_a_series(s, only_labelled) for s in below)

    def _holds_saves(self, folder: Place) -> bool:
        inside = self.weights_in(folder)
        if any(is_numbered(place) or read_name(place.name).is_alias for place in inside):
            return True
        return any(sub.is_folder and words.has(sub.name, "save") for sub in inside)


def has_container_bytes(place: Place) -> bool:
    source = place.open()
    return is_container(source.read(0, min(source.size, 9)))


def _is_dotted(place: Place) -> bool:
    """`1.2000.pt` has a profile and a step, but reads as a decimal."""
    return read_name(place.name).text.replace(".", "", 1).isdigit()


def _is_layer(place: Place) -> bool:
    """`2_Dense` counts layers."""
    return place.is_folder and place.name[:1].isdigit() and place.name[1:2] == "_"


def _is_averaged_component(place: Place) -> bool:
    return place.is_folder and words.is_average_name(place.name) and huggingface.model_file(place) is not None
