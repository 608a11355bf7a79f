"""One module's new factors, as a source that computes its bytes when the engine reads them."""

import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emacli.base.errors import BadValuesError
from emacli.plan.lora.adapter import Adapter
from emacli.plan.lora.arithmetic import Loss, truncated, values_of
from emacli.storage.checksums import Ledger
from emacli.storage.sources import Source
from emacli.tensors import floats
from emacli.tensors.dtypes import FLOAT64, DType
from emacli.tensors.gather import Bytes
from emacli.tensors.records import Shape, Storage, Tensor, Weight

MOST_HELD = 16  # modules; a rank that reads only its own rows never finishes one


class Term(NamedTuple):
    adapter: Adapter
    weight: float  # its coefficient times its scale, over the output's scale


@dataclass
class Workspace:
    """What the modules of one output share."""

    held: dict["Factors", Bytes] = field(default_factory=dict)
    losses: dict[str, Loss] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Factors(Source):
    """The down factors stacked, then the weighted up factors side by side, then any bias."""

    def __init__(self, key: str, terms: list[Term], rank: int, dtype: DType | None, workspace: Workspace) -> None:
        self._key, self._terms, self._workspace, self.rank = key, terms, workspace, rank
        newest = terms[-1].adapter
        down, up = newest.part(key, "down"), newest.part(key, "up")
        self.name, self.module, self.dtype = str(newest), newest.modules[key], dtype or up.dtype
        self.shapes: dict[str, Shape] = {"down": (rank, *down.shape[1:]), "up": (up.shape[0], rank, *up.shape[2:])}
        if "bias" in self.module.parts:
            self.shapes["bias"] = up.shape[:1]
        self.size = self._unread = sum(map(math.prod, self.shapes.values())) * self.dtype.size
        self._computing = threading.Lock()

    def tensors(self) -> dict[str, Weight]:
        storage, offset = Storage(self, 0, self.size), 0
        tensors: dict[str, Weight] = {}
        for role, shape in self.shapes.items():
            tensors[self.module.parts[role]] = Tensor(self.dtype, shape, storage, offset)
            offset += math.prod(shape) * self.dtype.size
        return tensors

    def read_into(self, offset: int, view: memoryview) -> None:
        held = self._workspace.held
        with self._computing:
            data = held.get(self)
            data = self._compute() if data is None else data
            self._unread -= len(view)
            with self._workspace.lock:
                held.pop(self, None)
                if self._unread % self.size:
                    held[self] = data
                if len(held) > MOST_HELD:
                    del held[next(iter(held))]
        view[:] = data.data[offset : offset + len(view)]

    def _compute(self) -> Bytes:
        ranks = [term.adapter.rank(self._key) for term in self._terms]
        is_cut, outputs = self.rank < sum(ranks), self.shapes["up"][0]
        kind = np.float64 if is_cut or self.dtype is FLOAT64 else np.float32
        down: NDArray[Any] = np.empty((sum(ranks), math.prod(self.shapes["down"][1:])), kind)
        up: NDArray[Any] = np.empty((outputs, sum(ranks)), kind)
        bias, ledger, at = np.zeros(outputs if "bias" in self.shapes else 0), Ledger(), 0
        with np.errstate(over="ignore"):
            for (adapter, weight), rank in zip(self._terms, ranks, strict=True):
                down[at : at + rank] = self._read(adapter, "down", ledger).reshape(rank, -1)
                own = self._read(adapter, "up", ledger).reshape(outputs, rank)
                np.multiply(own, weight, out=up[:, at : at + rank], dtype=kind)
                if len(bias):
                    bias += weight * self._read(adapter, "bias", ledger).astype(np.float64)
                at += rank
        ledger.settle()
        if is_cut:
            up, down, self._workspace.losses[self._key] = truncated(up, down, self.rank)
        data = np.concatenate([floats.encode(values.ravel(), self.dtype) for values in (down, up, bias)])
        if not np.isfinite(floats.decode(data, self.dtype)).all():
            raise BadValuesError(
                f"{self.name}: the weighted factors of '{self._key}' overflow {self.dtype}. "
                "Use a wider type, such as --dtype float32"
            )
        return data

    def _read(self, adapter: Adapter, role: str, ledger: Ledger) -> NDArray[Any]:
        values = values_of(adapter.part(self._key, role), ledger=ledger)
        if not np.isfinite(values).all():
            raise BadValuesError(
                f"{adapter}: '{adapter.modules[self._key].parts[role]}' holds NaN or an infinity, where a finite "
                "weight was expected. Leave that adapter out"
            )
        return values
