"""The part of a model that one rank records."""

from dataclasses import dataclass, field
from typing import Any

import torch

from emacli.base.errors import EmacliError
from emacli.formats.live import is_dtensor, oddity_of, state_of
from emacli.tensors.names import unwrapped
from emacli.tensors.windows import Box

Tensors = dict[str, torch.Tensor]


class ReshapedError(EmacliError):
    """The model's tensors are no longer those that the share describes."""


@dataclass
class Share:
    """Names are free of the wrappers' prefixes, and a tied tensor goes by its first."""

    model: torch.nn.Module
    keys: dict[str, str] = field(default_factory=dict)  # in the state dict, of the tensors that this rank writes
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of every whole tensor
    boxes: dict[str, Box] = field(default_factory=dict)  # each own shard's corner and sizes
    ties: dict[str, str] = field(default_factory=dict)
    buffers: set[str] = field(default_factory=set)
    extras: list[str] = field(default_factory=list)  # entries that are not weights
    is_sharded: bool = False
    _entries: int = 0
    _tied_keys: list[tuple[str, str]] = field(default_factory=list)

    @staticmethod
    def of(model: torch.nn.Module) -> "Share":
        state = state_of(model, "Recorder", keep_vars=True)
        mesh = next((value.device_mesh for value in state.values() if is_dtensor(value)), None)
        share = Share(model, is_sharded=mesh is not None, _entries=len(state))
        writes_unsharded = mesh is None or not any(mesh.get_coordinate())
        firsts: dict[object, tuple[str, str]] = {}
        for name, (key, value) in zip(unwrapped(state), state.items(), strict=True):
            if not isinstance(value, torch.Tensor) or key.endswith("_extra_state"):
                share.extras.append(name)
                continue
            if oddity := oddity_of(local_part(value)):
                raise EmacliError(f"Recorder: '{name}' is {oddity}. Only dense tensors can be recorded")
            share.shapes[name] = list(value.shape)
            if not isinstance(value, torch.nn.Parameter) and not value.requires_grad:
                share.buffers.add(name)
            first, first_key = firsts.setdefault(_identity(value), (name, key))
            if first != name:
                share.ties[name] = first
                share._tied_keys.append((key, first_key))
            elif is_dtensor(value):
                share._add_shard(name, key, value)
            elif writes_unsharded:
                share.keys[name] = key
        if not share.shapes:
            raise EmacliError("Recorder: the model has no tensors")
        return share

    def _add_shard(self, name: str, key: str, value: Any) -> None:
        """Of replicas, the first writes."""
        if any(placement.is_partial() for placement in value.placements):
            raise EmacliError(f"Recorder: '{name}' is placed as {value.placements}, which cannot be recorded")
        places = zip(value.placements, value.device_mesh.get_coordinate(), strict=True)
        if not any(index for placement, index in places if placement.is_replicate()):
            (chunk,) = value.__create_chunk_list__()
            self.keys[name], self.boxes[name] = key, (tuple(chunk.offsets), tuple(local_part(value).shape))

    def sizes(self, name: str) -> list[int]:
        return list(self.boxes[name][1]) if name in self.boxes else self.shapes[name]

    def now(self) -> tuple[Tensors, set[str]]:
        """The tensors, and the names of the trainable ones. A module may have replaced any since the last look."""
        state = self.model.state_dict(keep_vars=True)
        if len(state) != self._entries or not all(key in state for key in self.keys.values()):
            raise ReshapedError("the model has gained, lost or renamed tensors")
        for key, twin in self._tied_keys:
            if key not in state or _identity(state[key]) != _identity(state[twin]):
                raise ReshapedError(f"'{key}' is no longer tied to '{twin}'")
        tensors = {name: local_part(state[key]) for name, key in self.keys.items()}
        for name, tensor in tensors.items():
            if list(tensor.shape) != self.sizes(name):
                raise ReshapedError(f"'{name}' has changed its shape")
        return tensors, {name for name, key in self.keys.items() if state[key].requires_grad}

    def with_nan(self) -> list[str]:
        tensors, trainable = self.now()
        return [name for name, tensor in tensors.items() if name in trainable and tensor.isnan().any()]

    @property
    def record(self) -> dict[str, Any]:
        """What every file says about its tensors."""
        return {"boxes": self.boxes, "ties": self.ties}


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's shard, or the weights inside a wrapper such as torchao's for float8 training."""
    while hasattr(tensor, "__tensor_flatten__"):
        inner = getattr(tensor, tensor.__tensor_flatten__()[0][0])
        if not is_dtensor(tensor) and (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
            break
        tensor = inner
    return tensor


def _identity(tensor: torch.Tensor) -> object:
    local = local_part(tensor)
    if is_dtensor(tensor) or not local.numel():
        return id(tensor)
    return local.device, local.data_ptr(), local.dtype, local.shape, local.stride()
