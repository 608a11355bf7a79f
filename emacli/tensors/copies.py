"""Copies of tensors in the host's memory, laid end to end so that the engine reads them in long runs."""

import math
from collections.abc import Iterable

import numpy as np

from emacli.base.threads import map_ahead
from emacli.storage.checksums import Ledger
from emacli.storage.sources import Resident, reading
from emacli.tensors.gather import Bytes, Gatherer
from emacli.tensors.records import Storage, Tensor, Weight, byte_count

ALIGNMENT = 16  # of the widest element
BATCH = 16 << 20  # bytes that one thread reads at a time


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

        def fill(batch: list[object]) -> None:
            with reading(threads):
                for identity in batch:
                    weight, at = self.weights[identity], self._offsets[identity]
                    if size := byte_count(weight):
                        Gatherer(weight, ledger).read(0, math.prod(weight.shape), data[at : at + size])

        batches: dict[int, list[object]] = {}
        for identity, offset in self._offsets.items():
            batches.setdefault(offset // BATCH, []).append(identity)
        list(map_ahead(fill, batches.values(), threads))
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
