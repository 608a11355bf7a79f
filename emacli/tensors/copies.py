"""Copies of tensors in the host's memory, laid end to end so that the engine reads them in long runs."""

import math
from collections.abc import Iterable

import numpy as np

from emacli.base.threads import map_ahead
from emacli.storage.checksums import Ledger
from emacli.storage.sources import Resident, reading
from emacli.tensors.gather import Bytes, Gatherer
from emacli.tensors.preload import Preload, Want, small_chunks
from emacli.tensors.records import Storage, Tensor, Weight, byte_count

ALIGNMENT = 16  # of the widest element
BATCH = 16 << 20  # bytes that one thread reads at a time
PRELOADED = 64  # tensors whose small chunks are read together


class Packing:
    """Where each distinct tensor will lie. Tied ones stay tied."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.weights = {weight.identity: weight for weight in weights}
        self._offsets, self.size = {}, 0
        for identity, weight in self.weights.items():
            self._offsets[identity] = self.size
            self.size += -(-byte_count(weight) // ALIGNMENT) * ALIGNMENT

    def read(self, threads: int) -> Bytes:
        """Recorded CRCs are checked here, once."""
        data, ledger = np.empty(self.size, np.uint8), Ledger()
        small = {identity: small_chunks(weight, self.size) for identity, weight in self.weights.items()}

        def place(identity: object) -> Bytes:
            return data[self._offsets[identity] :][: byte_count(self.weights[identity])]

        def fill(batch: list[object]) -> None:
            with reading(threads):
                for identity in batch:
                    weight = self.weights[identity]
                    if byte_count(weight) and not small[identity]:
                        Gatherer(weight, ledger).read(0, math.prod(weight.shape), place(identity))

        batches: dict[int, list[object]] = {}
        for identity, offset in self._offsets.items():
            batches.setdefault(offset // BATCH, []).append(identity)
        list(map_ahead(fill, batches.values(), threads))
        wants = [Want(own, 0, math.prod(own.grid.shape), place(identity)) for identity, own in small.items() if own]
        for at in range(0, len(wants), PRELOADED):
            Preload(wants[at : at + PRELOADED]).wait()
        ledger.settle()
        return data

    def tensors(self, memory: Storage, address: int) -> dict[object, Tensor]:
        """By the identity of their originals."""
        return {
            identity: Tensor(weight.dtype, weight.shape, memory, address + self._offsets[identity])
            for identity, weight in self.weights.items()
        }


class HostMemory(Resident):
    device = "cpu"

    def __init__(self, name: str, data: Bytes) -> None:
        self.name, self._data, self.address = name, data, data.ctypes.data

    def read_into(self, offset: int, view: memoryview) -> None:
        view[:] = self._data[offset - self.address :][: len(view)].data
