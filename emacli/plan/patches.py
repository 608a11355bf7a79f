"""Decides which bytes of a save get which part of the average."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from emacli.base.errors import EmacliError
from emacli.base.notes import Notes
from emacli.base.spelling import option
from emacli.base.text import counted, listing
from emacli.manifest import WeightSet
from emacli.plan.tensors import Entry
from emacli.plan.windows import window
from emacli.storage.places import Place
from emacli.tensors.records import Shape, Storage, Tensor, Weight, byte_count, dense_order, row_major, span
from emacli.tensors.windows import pieces_of

Address = tuple[str, int]  # a storage's file, and where in it the storage begins
Target = tuple[str, Weight]  # the name of an average, and a stored tensor that is to hold it


@dataclass(slots=True)
class Patched:
    storage: Storage
    entries: dict[int, Entry] = field(default_factory=dict)  # by offset

    def covers(self, target: Tensor) -> bool:
        if target.offset not in self.entries and len(self.entries) > 64:  # a file of many tensors has no views
            return False
        end = target.offset + span(target.shape, target.strides or row_major(target.shape)) * target.dtype.size
        return any(offset <= target.offset and end <= offset + entry.size for offset, entry in self.entries.items())


def address(storage: Storage) -> Address:
    return storage.source.name, storage.source.origin + storage.start


def targets_in(slots: Iterable[tuple[str, WeightSet]]) -> list[Target]:
    """Each slot has the prefix of its names among the averages."""
    return [(prefix + name, tensor) for prefix, slot in slots for name, tensor in slot.own_tensors.items()]


def find_patches(
    place: Place, targets: Sequence[Target], averages: list[Entry], raw: WeightSet | None, notes: Notes
) -> dict[Address, Patched]:
    """`raw` has the weights that must stay, since the average goes into their EMA."""
    shared = {tensor.identity for tensor in raw.tensors.values()} if raw else set()
    by_name = {name: entry for entry in averages for name in entry.names}
    patches: dict[Address, Patched] = {}
    untouched: dict[str, None] = {}
    frozen: dict[str, None] = {}
    # The largest first, so that a view of a tensor finds the tensor patched already.
    for name, target in sorted(targets, key=lambda pair: -byte_count(pair[1])):
        if not (entry := by_name.get(name)) or not byte_count(target):
            continue
        is_shared = target.identity in shared
        whole = replace(entry, dtype=target.dtype) if _can_hold(target, entry) and not is_shared else None
        for corner, piece in pieces_of(target):
            where = address(piece.storage)
            if where in patches and patches[where].covers(piece):
                continue
            if whole and (patch := _patch(whole, corner, piece)):
                patches.setdefault(where, Patched(piece.storage)).entries[piece.offset] = patch
            elif entry.action != "copy":
                (frozen if is_shared or 0 in (piece.strides or ()) else untouched)[name] = None
    if untouched:
        raise EmacliError(
            f"{place}: {option('bundle', True)} cannot rewrite views with gaps, or copies in another shape or kind, "
            f"such as {listing(untouched, 3)}"
        )
    if not patches:
        raise EmacliError(f"{place}: its EMA shares its tensors with the raw weights, so it cannot be replaced")
    if frozen:
        notes.warn(f"{counted(len(frozen), 'tensor')} kept as stored, being shared or expanded: {listing(frozen)}")
    return patches


def _can_hold(target: Weight, entry: Entry) -> bool:
    is_alike = target.dtype is entry.dtype or (target.dtype.kind == entry.dtype.kind and entry.dtype.averages)
    return is_alike and target.shape == entry.shape


def _patch(whole: Entry, corner: Shape, piece: Tensor) -> Entry | None:
    order = piece.strides and dense_order(piece.shape, piece.strides)
    if piece.flags or (piece.strides and not order):
        return None
    patch = window(whole, (corner, piece.shape))
    patch.order, patch.keep_order = order or patch.order, bool(order)
    return patch
