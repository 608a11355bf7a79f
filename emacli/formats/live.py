"""A caller's tensors, described where they lie: state dicts as inputs, and a model or dict as the output."""

import ctypes
import math
from bisect import bisect_right
from collections import abc
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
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
    unusual_strides,
)

DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL if hasattr(torch, dtype.name)}
SAMPLE_BYTES, MOST_SAMPLES = 4096, 256


class _Memory(Resident):
    def __init__(self, name: str, device: torch.device) -> None:
        self.name, self.device = name, str(device)
        self._whole = Storage(self, 0, self.size)
        self._tensors: list[torch.Tensor] = []  # kept alive for as long as their addresses are used
        if device.type == "cuda":  # other streams will read what the caller's may still be computing
            torch.cuda.synchronize(device)

    def hold(self, tensor: torch.Tensor) -> Storage:
        self._tensors.append(tensor)
        return self._whole

    @cached_property
    def _storages(self) -> tuple[list[int], list[torch.Tensor]]:
        """Where each begins, in order, and a tensor that views it."""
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


def read_held(place: Held) -> Checkpoint:
    """A state dict, a module, or a dict like those that a trainer saves."""
    memories: dict[torch.device, _Memory] = {}

    def record(tensor: torch.Tensor) -> Tensor | Unreadable:
        if oddity := oddity_of(tensor):
            if is_dtensor(tensor):
                raise EmacliError(f"{place}: it holds DTensors. Use each one's to_local(), in inputs and output")
            return Unreadable(oddity)
        tensor = tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu()
        device, dtype, shape = tensor.device, DTYPES[tensor.dtype], tuple(tensor.shape)
        memory = memories.get(device) or memories.setdefault(device, _Memory(place.path, device))
        flags = (NEGATED if tensor.is_neg() else 0) | (CONJUGATED if tensor.is_conj() else 0)
        strides = None if tensor.is_contiguous() else unusual_strides(shape, tensor.stride())
        return Tensor(dtype, shape, memory.hold(tensor), tensor.data_ptr(), strides, flags)

    def described(node: Any) -> Any:
        if isinstance(node, torch.Tensor):
            return record(node)
        if isinstance(node, torch.nn.Module):
            node = state_of(node, place.path)
        if isinstance(node, abc.Mapping):
            mapping = Mapping({key: described(value) for key, value in node.items()})
            mapping.state = {"_metadata": getattr(node, "_metadata", None)}
            return mapping
        return list(map(described, node)) if type(node) in (list, tuple) else node

    tree = described(place.value)
    return Checkpoint(place, "state dict", tree, list(memories.values()))


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def state_of(model: torch.nn.Module, where: str, keep_vars: bool = False) -> dict[str, Any]:
    """These two gather their weights for `state_dict()`, so it would show copies."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise EmacliError(f"{where}: it is wrapped in FSDP 1 (FullyShardedDataParallel). Use FSDP2's fully_shard")
    if any(hasattr(parameter, "ds_tensor") for parameter in model.parameters()):
        raise EmacliError(f"{where}: it is partitioned by DeepSpeed ZeRO 3. Average its checkpoints into a file")
    return model.state_dict(keep_vars=True) if keep_vars else model.state_dict()


@dataclass(frozen=True)
class LiveTensor:
    """A tensor to fill. Under FSDP2, `local` holds some of its rows."""

    local: torch.Tensor
    dtype: DType
    shape: Shape
    first: int = 0  # of the elements in `local`

    @property
    def identity(self) -> object:
        """Equal for two names of one tensor."""
        local = self.local
        return (local.device, local.data_ptr(), self.dtype, self.shape, local.stride()) if local.numel() else id(self)


class LiveOutput:
    """A module or dict that takes the result. An empty dict has no tensors until the work is done."""

    def __init__(self, output: Any) -> None:
        is_module = isinstance(output, torch.nn.Module)
        self.name = f"<{type(output).__name__}>"
        self.empty = None if is_module or output else output
        self.group: Any = None  # the ranks that hold the other rows
        state = state_of(output, self.name) if is_module else output
        self.extras = [name for name in state if str(name).endswith("_extra_state")]
        self.tensors: dict[str, LiveTensor] = {}
        known: dict[object, LiveTensor] = {}
        for name in (name for name in state if name not in self.extras):
            tensor = self._describe(name, state[name])
            self.tensors[name] = known.setdefault(tensor.identity, tensor)
        if is_module:
            self._check_own(output)

    def _describe(self, name: str, value: Any) -> LiveTensor:
        if not isinstance(value, torch.Tensor) or not isinstance(name, str):
            raise EmacliError(f"{self.name}: '{name}' is a {type(value).__name__}, not a tensor. Give a state dict")
        local, first = self._own_rows(name, value) if is_dtensor(value) else (value, 0)
        oddity, dtype = oddity_of(local), DTYPES.get(local.dtype)
        if not oddity and not local.is_contiguous() and local.numel():
            strides = zip(local.stride(), local.shape, strict=True)
            oddity = "expanded" if any(stride == 0 and size > 1 for stride, size in strides) else None
        if oddity or not dtype:
            raise EmacliError(f"{self.name}: '{name}' is {oddity}, so it cannot be filled. It must be a dense tensor")
        return LiveTensor(local.detach(), dtype, tuple(value.shape), first)

    def _own_rows(self, name: str, tensor: Any) -> tuple[torch.Tensor, int]:
        cuts = [(axis, place) for axis, place in enumerate(tensor.placements) if not place.is_replicate()]
        local = tensor.detach().to_local()
        if not cuts:
            return local, 0
        (axis, place), mesh = cuts[0], tensor.device_mesh
        if len(cuts) == 1 and type(place).__name__ == "Shard" and place.dim == 0:
            rows = -(-len(tensor) // mesh.size(axis))
            first = min(len(tensor), rows * mesh.get_local_rank(axis))
            if local.numel() == min(rows, len(tensor) - first) * math.prod(tensor.shape[1:]):
                self.group = self.group or mesh.get_group(axis)
                return local, first * math.prod(tensor.shape[1:])
        raise EmacliError(
            f"{self.name}: '{name}' is placed as {tensor.placements}, and only FSDP2's even Shard(dim=0) can be "
            "filled. Average into a file, and load that"
        )

    def _check_own(self, model: torch.nn.Module) -> None:
        """A hook may put copies in the state dict, and filling those would leave the model as it was."""
        own = (t.detach().to_local() if is_dtensor(t) else t for t in chain(model.parameters(), model.buffers()))  # type: ignore[attr-defined]
        storages = {tensor.untyped_storage().data_ptr() for tensor in own if not oddity_of(tensor)}
        for name, tensor in self.tensors.items():
            if tensor.local.numel() and tensor.local.untyped_storage().data_ptr() not in storages:
                raise EmacliError(
                    f"{self.name}: its state_dict() gives a copy of '{name}', not the model's own tensor. "
                    "Average into an empty dict, and pass that to load_state_dict"
                )
