"""`--format dcp`: the weights alone as a distributed checkpoint, under the keys that the inputs have."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from emacli.base.notes import Notes
from emacli.base.text import listing
from emacli.formats.dcp_write import Item, Path, add_dcp
from emacli.formats.layout import OutputLayout
from emacli.formats.marker import add_marker
from emacli.formats.torch.write import is_plain, saved_value
from emacli.manifest import Model
from emacli.plan.folder import SHARD_SIZE, add_side_files
from emacli.plan.keys import named_entries
from emacli.plan.tensors import Entry, copied_entries
from emacli.plan.windows import window
from emacli.settings.parse import Settings
from emacli.storage.sources import Memory
from emacli.tensors.dtypes import UINT8
from emacli.tensors.records import WEIGHT_TYPES, Deferred, Shape, Storage, Tensor, Weight
from emacli.tensors.table import Table
from emacli.tensors.windows import Box

CHUNK_BYTES = 32 << 20  # a rank that loads part of a chunk reads all of it


class Dcp:
    def __init__(self, model: Model, entries: list[Entry], settings: Settings, notes: Notes) -> None:
        self._model, self._settings = model, settings
        self._file_size = settings.writing.shard_size or SHARD_SIZE
        self.entries: list[Entry] = []
        self._items: list[Item] = []
        for entry in named_entries(
            entries, model, replace(settings, writing=replace(settings.writing, keep_prefix=True))
        ):
            self._add_tensor(entry, map(self._path, entry.names))
        self._add_extra_state(notes)

    def layout(self, recipe: dict[str, Any]) -> OutputLayout:
        layout = OutputLayout()
        add_side_files(layout, self._model, self._settings.tensors.dtype)
        add_dcp(layout, self.entries, self._items, self._file_size)
        add_marker(layout, recipe)
        return layout

    def _add_tensor(self, entry: Entry, paths: Iterable[Path]) -> None:
        boxes = list(_chunks(entry.shape, max(1, min(CHUNK_BYTES, self._file_size) // entry.dtype.size)))
        chunks = [(corner, slot) for slot, (corner, _) in enumerate(boxes, len(self.entries))]
        self.entries += [window(entry, box) for box in boxes]
        self._items += [Item(path, entry, chunks) for path in paths]

    def _add_extra_state(self, notes: Notes) -> None:
        model, lost = self._model, []
        paths: dict[str, Path] = {}
        saved: dict[str, Weight] = {}
        objects: set[str] = set()
        for prefix, network in [("", model.weights), *((own.prefix, own.slot) for own in model.companions)]:
            for name, state in network.extras.items():
                if not prefix and self._settings.writing.keys != "plain":
                    lost.append(name)
                    continue
                for keys, value in _flattened(state, set()):
                    label = ".".join(map(str, (prefix + name, *keys)))
                    paths[label] = (*self._path(prefix + name), *keys)
                    if type(value) in WEIGHT_TYPES:
                        saved[label] = value
                    elif data := _saved(value):
                        saved[label] = Tensor(UINT8, (data.size,), data)
                        objects.add(label)
                    else:
                        lost.append(label)
        if lost:
            notes.warn(f"left out entries that are not tensors, so load without them: {listing(sorted(lost))}")
        for entry in copied_entries(Table(saved), None, {}) if saved else ():
            if entry.names[0] in objects:
                self._items.append(Item(paths[entry.names[0]], None, [((), len(self.entries))]))
                self.entries.append(replace(entry, names=[]))
            else:
                self._add_tensor(entry, [paths[entry.names[0]]])

    def _path(self, name: str) -> Path:
        """The part that holds the main network is the top of the output. A `--module` stands alone."""
        model, network = self._model, self._model.weights
        if self._settings.reading.module:
            return (name,)
        if companion := next((own for own in model.companions if name.startswith(own.prefix)), None):
            network, name = companion.slot, name.removeprefix(companion.prefix)
            name = network.wrapped.get(name, name)
        path = network.path[1:] if model.part is not None and network.path[:1] == (model.part,) else network.path
        return *map(_key, path), name


def _chunks(shape: Shape, most: int) -> Iterator[Box]:
    """Even bands of rows, each of at most that many elements. A row that has more is cut in the same way."""
    if math.prod(shape) <= most:
        yield (0,) * len(shape), shape
        return
    rows, inner = shape[0], list(_chunks(shape[1:], most))
    count = -(-rows // max(1, most // math.prod(shape[1:])))
    step = -(-rows // count)
    for row in range(0, rows, step):
        yield from (((row, *corner), (min(step, rows - row), *sizes)) for corner, sizes in inner)


def _key(key: object) -> str | int:
    return key if type(key) is int else str(key)


def _flattened(value: Any, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """As torch does before it saves or loads: into every dict, and into the lists that hold dicts or tensors."""
    is_opened = isinstance(value, dict) or (
        type(value) is list and any(isinstance(item, dict) or type(item) in WEIGHT_TYPES for item in value)
    )
    if not is_opened or id(value) in seen:
        yield (), value
        return
    seen.add(id(value))
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from (((_key(key), *keys), leaf) for keys, leaf in _flattened(item, seen))


def _saved(value: Any) -> Storage | None:
    """What `torch.save` makes of it, if that is at hand or simple."""
    if isinstance(value, Deferred):
        if value.stored:
            return value.stored
        value = value.load()
    if not is_plain(value):
        return None
    data = saved_value(value)
    return Storage(Memory("extra state", data), 0, len(data))
