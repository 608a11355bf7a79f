"""A caller's model or dict as the output: the tensors that a result is written into."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from emacli.base.errors import EmacliError
from emacli.formats.live import DTYPES, is_dtensor, oddity_of, state_of
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape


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
