"""Spares a run's saves from interpreting the same state dict again and again.

A pickle fills a dict in batches of up to 1,000 items. Two saves of a run differ in their step and their scores, but a
batch of tensors is the same bytes in both. So it gives the same tensors, each in the new file's storage of that key.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from emacli.base.errors import DamagedError
from emacli.formats.torch.unpickle import Memo, Symbol
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Inert, Shape, Storage, Tensor, many_tensors

HEAD = 64  # bytes, by which a batch is looked up
_TEXTS = frozenset({str, Symbol})


class Batch(NamedTuple):
    opcodes: bytes
    reads: dict[int, str | Symbol]  # the memo's slots from before it, which its opcodes refer to
    writes: dict[int, str | Symbol]
    names: list[str]
    storage_keys: list[str]
    storage_sizes: list[int]
    dtypes: tuple[DType, ...]
    shapes: tuple[Shape, ...]
    offsets: tuple[int, ...]
    strides: tuple[Shape | None, ...]
    flags: tuple[int, ...]


_latest: dict[bytes, Batch] = {}  # of the last file that had any


def load_reusing_batches(
    load: Callable[[Memo | None], Any], pickled: bytes, members: dict[str, Storage], prefix: str
) -> Any:
    """`load` interprets the pickle with a memo. A storage is the zip's member that is named `prefix` and its key."""
    global _latest
    memo = _BatchMemo(pickled, members, prefix, _latest)
    try:
        tree = load(memo)
    except DamagedError:  # or it refers to a tensor of a skipped batch, whose slots hold only the texts
        return load(None)
    _latest = memo.batches or _latest
    return tree


class _BatchMemo(Memo):
    """Skips the `known` batches, and collects this pickle's. The dict holds only the current batch's slots."""

    def __init__(self, pickled: bytes, members: dict[str, Storage], prefix: str, known: dict[bytes, Batch]) -> None:
        self._pickled, self._members, self._prefix, self._known = pickled, members, prefix, known
        self._earlier: dict[int, Any] = {}
        self._reads: dict[int, Any] = {}
        self._target: object = None  # the dict that the current batch fills
        self._start = 0
        self.batches: dict[bytes, Batch] = {}

    def __missing__(self, slot: int) -> Any:
        self[slot] = self._reads[slot] = self._earlier[slot]
        return self[slot]

    def before_batch(self, target: dict[Any, Any], start: int) -> int:
        self._earlier.update(self)
        self.clear()
        self._target, self._start, self._reads = target, start, {}

        batch = self._known.get(self._pickled[start : start + HEAD])
        if batch is None or (storages := self._storages_for(batch, start)) is None:
            return 0
        tensors = many_tensors(batch.dtypes, batch.shapes, storages, batch.offsets, batch.strides, batch.flags)
        target.update(zip(batch.names, tensors, strict=True))
        self._earlier.update(batch.writes)
        self.batches[batch.opcodes[:HEAD]] = batch
        return len(batch.opcodes)

    def _storages_for(self, batch: Batch, start: int) -> list[Storage] | None:
        """None unless the batch would come out the same here. Its tensors were checked against these sizes."""
        if not self._pickled.startswith(batch.opcodes, start) or not batch.reads.items() <= self._earlier.items():
            return None
        storages = [storage for key in batch.storage_keys if (storage := self._members.get(self._prefix + key))]
        return storages if [storage.size for storage in storages] == batch.storage_sizes else None

    def after_batch(self, target: object, keys: list[Any], values: list[Any], end: int) -> None:
        if target is not self._target or set(map(type, keys)) != {str} or set(map(type, values)) != {Tensor}:
            return
        dtypes, shapes, storages, offsets, strides, flags = zip(*values, strict=True)
        is_self_contained = (
            _TEXTS.issuperset(map(type, self._reads.values()))
            and Inert not in set(map(type, self.values()))  # whose classes each save must report
            and all(storage in self._keys for storage in storages)
        )
        if is_self_contained:
            opcodes = self._pickled[self._start : end]
            writes = {slot: value for slot, value in self.items() if type(value) in _TEXTS}
            storage_keys, sizes = [self._keys[storage] for storage in storages], [storage.size for storage in storages]
            self.batches[opcodes[:HEAD]] = Batch(
                opcodes, dict(self._reads), writes, keys, storage_keys, sizes, dtypes, shapes, offsets, strides, flags
            )

    @cached_property
    def _keys(self) -> dict[Storage, str]:
        return {storage: name.removeprefix(self._prefix) for name, storage in self._members.items()}
