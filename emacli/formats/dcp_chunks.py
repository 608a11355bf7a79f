"""Finds the values of a distributed checkpoint's chunks: each in a torch zip, or in its rank's safetensors."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from emacli.base.errors import DamagedError
from emacli.base.threads import in_background, map_ahead, process_lock
from emacli.formats.archive import TAIL
from emacli.formats.huggingface import PIECES_KEY
from emacli.formats.safetensors import read_safetensors
from emacli.formats.sidecars import parse_mapping
from emacli.formats.torch.read import read_zip
from emacli.storage.checksums import CorruptError, Ledger
from emacli.storage.compressed import Decoded, zstd
from emacli.storage.ranges import GAP
from emacli.storage.sources import Excerpt, Source, reading
from emacli.tensors.dtypes import DType
from emacli.tensors.gather import Gatherer
from emacli.tensors.grid import Grid
from emacli.tensors.records import Piece, Storage, Tensor, byte_count

Array = TypeVar("Array", bound=NDArray[Any])
DESCRIPTOR = b"PK\7\x08"  # follows a member's data in torch's zips, and is followed by its CRC
LONGEST_HEAD, MOST_FORMS = 1 << 13, 1024
LOOKUPS = 16  # in flight, where they are remote

_arrays: WeakValueDictionary[tuple[str, bytes], NDArray[Any]] = WeakValueDictionary()
_arrays_lock = process_lock()


def shared(numbers: Array) -> Array:
    """An equal array that is in use already, if there is one. The saves of a run are laid out much alike."""
    with _arrays_lock:
        return _arrays.setdefault((numbers.dtype.char, hashlib.sha256(numbers).digest()), numbers)  # type: ignore[return-value, arg-type]


class _Form(NamedTuple):
    """Zips of one length that begin with the same bytes hold the same pickle, and their data at the same place."""

    head: bytes
    size: int  # of the data
    tensor: Tensor


class RankFiles:
    """The `.distcp` files of one save, and what has been learned of them."""

    def __init__(self, sources: list[Source]) -> None:
        self.sources = sources
        self.forms: dict[tuple[DType, int, bytes], _Form] = {}
        self._headers: dict[tuple[int, int], tuple[int, NDArray[np.int64], NDArray[np.int64]]] = {}

    def read_headers(self, headers: Iterable[tuple[int, int]]) -> None:
        """Of safetensors, each given by its file's number and its offset."""

        def read(header: tuple[int, int]) -> None:
            with reading():
                self._read_header(*header)

        if new := {header for header in headers if header not in self._headers}:
            list(map_ahead(read, new, LOOKUPS if self.sources[0].remote else 1))

    def start_of(self, file: int, header: int, piece: tuple[object, ...]) -> int | None:
        """Where a piece begins, by its name, dtype, corner and size."""
        if (file, header) not in self._headers:
            self._read_header(file, header)
        base, keys, offsets = self._headers[file, header]
        at = keys.searchsorted(key := hash(piece))
        return base + int(offsets[at]) if at < len(keys) and keys[at] == key else None

    def _read_header(self, file: int, header: int) -> None:
        """Only a hash of each entry is kept, since there is one for every chunk."""
        source = self.sources[file]
        tensors, metadata = read_safetensors(source, header)
        corners = parse_mapping(metadata.get(PIECES_KEY, "{}"), source.name)
        try:
            keys = [
                hash((name, tensor.dtype, tuple(map(int, corners[name]["saved_offsets"])), tensor.shape))
                for name, tensor in tensors.items()
            ]
        except (KeyError, TypeError, ValueError, OverflowError):
            raise DamagedError(f"{source.name}: its header does not say where each of its pieces belongs") from None
        order, offsets = np.argsort(keys), np.array([tensor.offset for tensor in tensors.values()], np.int64)
        base = next((tensor.storage.start for tensor in tensors.values()), 0)
        self._headers[file, header] = base, shared(np.array(keys, np.int64)[order]), shared(offsets[order])


def load_item(data: Storage, is_compressed: bool) -> Any:
    """What `torch.save` wrote there."""
    source = data.source
    if source.remote and data.size <= GAP:  # one request, where parsing would make several
        source = Excerpt(source, data.start, data.read())
    elif source.remote and not is_compressed:  # the pickle and the directory, at once
        tail_at = data.start + data.size - TAIL
        head, tail = in_background(source.read, data.start, 2 * TAIL), source.read(tail_at, TAIL)
        source = Excerpt(Excerpt(source, data.start, head.result()), tail_at, tail)
    if is_compressed:
        decoded = Decoded(source, data.start, data.size, zstd)
        return read_zip(Storage(decoded, 0, decoded.size), set())[0]
    return read_zip(Storage(source, data.start, data.size), set())[0]


@dataclass(slots=True, eq=False)
class StoredChunks:
    """One tensor's chunks, in the order of its grid."""

    name: str
    dtype: DType
    grid: Grid
    ranks: RankFiles
    files: NDArray[Any]
    offsets: NDArray[Any]
    lengths: NDArray[Any]
    is_compressed: bool
    is_bare: bool  # in safetensors, so the offsets are those of headers

    @property
    def remote(self) -> bool:
        return self.ranks.sources[0].remote

    def pieces(self, indices: Iterable[int] | None = None) -> list[Piece]:
        indices = range(len(self.grid)) if indices is None else indices
        return list(map_ahead(self._piece, indices, LOOKUPS) if self.remote else map(self._piece, indices))

    def _piece(self, index: int) -> Piece:
        source, start, end = self.places(range(index, index + 1))[0]
        tensor = self._tensor(index, Storage(source, start, end - start))
        if isinstance(tensor.storage.source, Excerpt):  # a caller may keep many, and must not keep their bytes
            tensor = tensor._replace(storage=replace(tensor.storage, source=source))
        return self.grid.box(index)[0], tensor

    def places(self, indices: range) -> list[tuple[Source, int, int]]:
        files, starts, lengths = (
            column[indices.start : indices.stop].tolist() for column in (self.files, self.offsets, self.lengths)
        )
        if self.is_bare:
            if len(indices) > 1:
                self.ranks.read_headers(zip(files, starts, strict=True))
            starts = list(map(self._start_in_safetensors, indices, files, starts))
        sources = self.ranks.sources
        return [(sources[file], at, at + length) for file, at, length in zip(files, starts, lengths, strict=True)]

    def _start_in_safetensors(self, index: int, file: int, header: int) -> int:
        start = self.ranks.start_of(file, header, (self.name, self.dtype, *self.grid.box(index)))
        if start is None:
            raise self._mismatch(self.ranks.sources[file], index)
        return start

    def values(self, index: int, source: Source, start: int, data: memoryview) -> memoryview:
        if self.is_bare:
            return data
        form = self.ranks.forms.get(self._form_key(index, len(data)))
        if form and not (form.tensor.strides or form.tensor.flags) and form.size == byte_count(form.tensor):
            at, end = len(form.head), len(form.head) + form.size
            if data[:at].tobytes() == form.head and data[end : end + 4] == DESCRIPTOR:
                values, crc = data[at:end], int.from_bytes(data[end + 4 : end + 8], "little")
                if crc and crc32(values) != crc:
                    raise CorruptError(source, start, self.name)
                return values
        tensor = self._tensor(index, Storage(Excerpt(source, start, data), start, len(data)))
        out, ledger = np.empty(byte_count(tensor), np.uint8), Ledger()
        try:
            Gatherer(tensor, ledger).read(0, int(self.grid.counts[index]), out)
            ledger.settle()
        except CorruptError:
            raise CorruptError(source, start, self.name) from None
        return out.data

    def _tensor(self, index: int, data: Storage) -> Tensor:
        """From a form if one fits, since parsing a zip costs as much as summing 300 kB."""
        source, key = data.source, self._form_key(index, data.size)
        if self.is_bare:
            return Tensor(self.dtype, self.grid.box(index)[1], data)
        has_forms = not (self.is_compressed or source.remote)  # a remote form would save no request
        form = self.ranks.forms.get(key) if has_forms else None
        if form and source.read(data.start, len(form.head)) == form.head:
            start = data.start + len(form.head)
            if (crc := _described_crc(source, start + form.size)) is not None:
                return form.tensor._replace(storage=Storage(source, start, form.size, crc))
        tensor = load_item(data, self.is_compressed)
        if not isinstance(tensor, Tensor) or tensor.shape != self.grid.box(index)[1] or tensor.dtype is not self.dtype:
            raise self._mismatch(source, index)
        if has_forms:
            self._learn(key, data, tensor)
        return tensor

    def _form_key(self, index: int, length: int) -> tuple[DType, int, bytes]:
        return self.dtype, length, self.grid.sizes[index].tobytes()

    def _learn(self, key: tuple[DType, int, bytes], data: Storage, tensor: Tensor) -> None:
        own, forms = tensor.storage, self.ranks.forms
        if own.source is not data.source or own.start - data.start > LONGEST_HEAD:
            return
        head = own.source.read(data.start, own.start - data.start)
        if b"data.pkl" in head[:128] and _described_crc(own.source, own.start + own.size) == own.crc:
            if len(forms) >= MOST_FORMS:
                forms.clear()
            forms[key] = _Form(head, own.size, tensor._replace(storage=Storage(Source(), 0, 0)))

    def _mismatch(self, source: Source, index: int) -> DamagedError:
        corner, sizes = self.grid.box(index)
        return DamagedError(
            f"{source.name}: it lacks the {self.dtype} chunk of '{self.name}' at {corner} with the shape {sizes}, "
            "which the metadata places there. The files may be from different saves"
        )


def _described_crc(source: Source, at: int) -> int | None:
    descriptor = source.read(at, 8)
    return int.from_bytes(descriptor[4:], "little") if descriptor.startswith(DESCRIPTOR) else None
