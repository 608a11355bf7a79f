"""A caller's tensors, described where they lie: state dicts and modules as inputs."""

import ctypes
from bisect import bisect_right
from collections import abc
from functools import cached_property, lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch

from emacli.base.errors import EmacliError
from emacli.storage.places import Held
from emacli.storage.sources import Resident
from emacli.tensors import dtypes
from emacli.tensors.dtypes import DType
from emacli.tensors.records import (
    CONJUGATED,
    NEGATED,
    Checkpoint,
    Mapping,
    Shape,
    Storage,
    Tensor,
    Unreadable,
    many_tensors,
    unusual_strides,
)

DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL if hasattr(torch, dtype.name)}
SAMPLE_BYTES, MOST_SAMPLES = 4096, 256


class _Memory(Resident):
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, str(device)
        self._whole = Storage(self, 0, self.size)
        self._tensors: list[torch.Tensor] = []  # kept alive for as long as their addresses are used

    def hold(self, *tensors: torch.Tensor) -> Storage:
        self._tensors += tensors
        return self._whole

    @cached_property
    def _storages(self) -> tuple[list[int], list[torch.Tensor]]:
        """Where each begins, in order, and a tensor that views it."""
        if self.device != "cpu":  # before the first download: other threads' streams do not wait for the caller's
            torch.cuda.synchronize(self.device)
        starts = [t.data_ptr() - int(t.storage_offset()) * t.element_size() for t in self._tensors]
        viewers = dict(zip(starts, self._tensors, strict=True))
        return sorted(viewers), [viewers[start] for start in sorted(viewers)]

    def read_into(self, offset: int, view: memoryview) -> None:
        if view and self.device == "cpu":
            ctypes.memmove(ctypes.byref(ctypes.c_char.from_buffer(view)), offset, len(view))
        elif view:
            self._download(offset, view)

    def _download(self, address: int, view: memoryview) -> None:
        starts, viewers = self._storages
        while view:  # a range may run on into a neighbouring storage
            index = bisect_right(starts, address) - 1
            storage, offset = viewers[index].untyped_storage(), address - starts[index]
            size = min(len(view), storage.nbytes() - offset)
            data = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage, offset, (size,), (1,))
            torch.frombuffer(view[:size], dtype=torch.uint8).copy_(data)
            view, address = view[size:], address + size


class _Upload(_Memory):
    """Nobody changes it, so the samples that each call's checks take are fetched only once."""

    @cached_property
    def _samples(self) -> dict[tuple[int, int], bytes]:
        return {}

    def _download(self, address: int, view: memoryview) -> None:
        if (address, len(view)) in self._samples:
            view[:] = self._samples[address, len(view)]
            return
        super()._download(address, view)
        if len(view) <= SAMPLE_BYTES and len(self._samples) < MOST_SAMPLES:
            self._samples[address, len(view)] = bytes(view)


def uploaded(name: str, data: Any, device: str) -> tuple[Storage, int]:
    """The memory that now holds an array's bytes, and their address."""
    tensor = torch.from_numpy(data).to(device)
    return _Upload(name, tensor.device).hold(tensor), tensor.data_ptr()


def oddity_of(tensor: torch.Tensor) -> str | None:
    """What keeps a tensor from being one dense array."""
    kind = type(tensor)
    if kind is not torch.Tensor and (
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or kind.__name__.startswith(("Sharded", "Uninit"))
    ):
        return f"a {kind.__name__}"
    if tensor.is_meta:
        return "not materialised"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.dtype not in DTYPES:
        return f"{tensor.layout}, {tensor.dtype}"
    return "a view of freed memory" if not tensor.untyped_storage().nbytes() and tensor.numel() else None


def ordinary_dtypes(values: list[Any]) -> list[DType] | None:
    """Their types, if all are plain row-major tensors on one device, with nothing odd about them."""
    if not values or not {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, values)):
        return None
    kinds: list[Any] = list(map(DTYPES.get, map(attrgetter("dtype"), values)))
    is_on_one_gpu = values[0].is_cuda and len(set(map(attrgetter("device"), values))) == 1
    are_ordinary = (
        all(kind and kind.kind != "complex" for kind in set(kinds))  # which may be lazily conjugated
        and (is_on_one_gpu or all(map(attrgetter("is_cpu"), values)))
        and set(map(attrgetter("layout"), values)) == {torch.strided}
        and not any(map(attrgetter("is_nested"), values))
        and not any(map(torch.Tensor.is_neg, values))
        and all(map(torch.Tensor.is_contiguous, values))
        and all(map(torch.UntypedStorage.nbytes, map(torch.Tensor.untyped_storage, values)))
    )
    return kinds if are_ordinary else None


def shapes_of(tensors: list[torch.Tensor]) -> abc.Iterator[Shape]:
    """Equal shapes share one tuple, since it is the number of new objects that sets off garbage collections."""
    return map(_plain_shape, map(attrgetter("shape"), tensors))


_plain_shape = lru_cache(maxsize=4096)(tuple)


def read_held(place: Held) -> Checkpoint:
    """A state dict, a module, or a dict like those that a trainer saves."""
    reader = _HeldReader(place.path)
    tree = reader.described(place.value)
    return Checkpoint(place, "state dict", tree, list(reader.memories.values()))


class _HeldReader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.memories: dict[torch.device, _Memory] = {}

    def described(self, node: Any) -> Any:
        """The same tree, with a record in the place of each tensor."""
        if isinstance(node, torch.Tensor):
            return self._record(node)
        if isinstance(node, torch.nn.Module):
            node = state_of(node, self.name)
        if isinstance(node, abc.Mapping):
            values = list(node.values())
            kinds = ordinary_dtypes(values)
            records = self._ordinary_records(values, kinds) if kinds else map(self.described, values)
            mapping = Mapping(zip(node, records, strict=True))
            mapping.state = {"_metadata": getattr(node, "_metadata", None)}
            return mapping
        return list(map(self.described, node)) if type(node) in (list, tuple) else node

    def _ordinary_records(self, tensors: list[torch.Tensor], kinds: list[DType]) -> abc.Iterator[Tensor]:
        """What `_record` would give for each, several times sooner."""
        storage = self._memory(tensors[0].device).hold(*tensors)
        return many_tensors(kinds, shapes_of(tensors), repeat(storage), map(torch.Tensor.data_ptr, tensors))

    def _record(self, tensor: torch.Tensor) -> Tensor | Unreadable:
        if oddity := oddity_of(tensor):
            if is_dtensor(tensor):
                raise EmacliError(f"{self.name}: it holds DTensors. Use each one's to_local(), in inputs and output")
            return Unreadable(oddity)
        tensor = tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu()
        shape, storage = tuple(tensor.shape), self._memory(tensor.device).hold(tensor)
        flags = (NEGATED if tensor.is_neg() else 0) | (CONJUGATED if tensor.is_conj() else 0)
        strides = None if tensor.is_contiguous() else unusual_strides(shape, tensor.stride())
        return Tensor(DTYPES[tensor.dtype], shape, storage, tensor.data_ptr(), strides, flags)

    def _memory(self, device: torch.device) -> _Memory:
        if device not in self.memories:
            self.memories[device] = _Memory(self.name, device)
        return self.memories[device]


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def state_of(model: torch.nn.Module, where: str, keep_vars: bool = False) -> dict[str, Any]:
    refuse_gathering(model, where)
    return model.state_dict(keep_vars=True) if keep_vars else model.state_dict()


def refuse_gathering(model: torch.nn.Module, where: str) -> None:
    """These two gather their weights for `state_dict()`, so it would show copies."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise EmacliError(f"{where}: it is wrapped in FSDP 1 (FullyShardedDataParallel). Use FSDP2's fully_shard")
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise EmacliError(f"{where}: it is partitioned by DeepSpeed ZeRO 3. Average its checkpoints into a file")
