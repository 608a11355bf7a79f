"""One module's new factors, as a source that computes its bytes when the engine reads them."""

import math
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from emacli.base.answers import Change
from emacli.base.errors import BadValuesError
from emacli.base.spelling import option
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
        whole = sum(term.adapter.rank(self._key) for term in self._terms)
        is_cut = self.rank < whole
        with np.errstate(over="ignore", invalid="ignore"):
            values, down, up, bias = self._stacked(whole, np.float64 if is_cut or self.dtype is FLOAT64 else np.float32)
            if is_cut:
                self._check_finite(values)
                up, down, self._workspace.losses[self._key] = truncated(up, down, self.rank)
                values = np.concatenate([down.ravel(), up.ravel(), bias])
        data = floats.encode(values, self.dtype)
        self._check_finite(floats.decode(data, self.dtype))
        return data

    def _stacked(self, rank: int, kind: type) -> tuple[NDArray[Any], ...]:
        """One array in the order of this source's bytes, and its three parts."""
        columns, rows = math.prod(self.shapes["down"][1:]), self.shapes["up"][0]
        values: NDArray[Any] = np.empty(rank * (columns + rows) + rows * ("bias" in self.shapes), kind)
        down, up, bias = np.split(values, [rank * columns, rank * (columns + rows)])
        down, up, bias[:] = down.reshape(rank, columns), up.reshape(rows, rank), 0
        ledger, at = Ledger(), 0
        for adapter, weight in self._terms:
            own = {role: values_of(adapter.part(self._key, role), ledger=ledger) for role in self.shapes}
            share = slice(at, at := at + adapter.rank(self._key))
            down[share] = own["down"].reshape(-1, columns)
            up[:, share] = np.multiply(own["up"], weight, dtype=kind).reshape(rows, -1)
            if "bias" in own:
                bias += np.multiply(own["bias"], weight, dtype=kind)
        ledger.settle()
        return values, down, up, bias

    def _check_finite(self, values: NDArray[Any]) -> None:
        if np.isfinite(values).all():
            return
        for adapter, _ in self._terms:
            for name in adapter.modules[self._key].parts.values():
                if not np.isfinite(values_of(adapter.tensor(name))).all():
                    raise BadValuesError(
                        f"{adapter}: '{name}' holds NaN or an infinity, where a finite weight was expected. "
                        "Leave that adapter out"
                    )
        raise BadValuesError(
            f"{self.name}: the weighted factors of '{self._key}' overflow {self.dtype}. Use a wider type, such as "
            f"{option('dtype', 'float32')}",
            *[Change("write float32", {"dtype": "float32"})] * (self.dtype.name == "float16"),
        )
