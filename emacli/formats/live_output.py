"""A caller's model or dict as the output: the tensors that a result is written into."""

import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from emacli.base.errors import EmacliError
from emacli.formats.live import DTYPES, is_dtensor, oddity_of, ordinary_dtypes, refuse_gathering, shapes_of
from emacli.tensors.dtypes import DType
from emacli.tensors.records import Shape

_STATE_DICT = torch.nn.Module.state_dict  # an override may lack `keep_vars`, which spares detaching each tensor
_PROPERTIES: tuple[Callable[[torch.Tensor], object], ...] = (
    *(torch.Tensor.data_ptr, torch.Tensor.stride, torch.Tensor.is_conj, torch.Tensor.is_neg),
    *map(attrgetter, ("dtype", "shape")),
)


class LiveTensor(NamedTuple):
    """A tensor to fill. Under FSDP2, `local` holds some of its rows."""

    name: str  # its first, if it has several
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
        self._module = output if isinstance(output, torch.nn.Module) else None
        self.name = f"<{type(output).__name__}>"
        self.empty: Any = None if self._module is not None or output else output
        self.group: Any = None  # the ranks that hold the other rows
        state = output if self._module is None else self._state_of(self._module)
        self.extras: list[str] = []
        if "_extra_state" in "".join(map(str, state)):
            self.extras = [name for name in state if str(name).endswith("_extra_state")]
            state = {name: value for name, value in state.items() if name not in self.extras}
        self._state = state
        self._has_plain_types = set(map(type, state.values())) <= {torch.Tensor, torch.nn.Parameter}
        if not self._has_plain_types:
            _ = self.tensors  # it may be sharded, which sets `group`

    def _state_of(self, model: torch.nn.Module) -> dict[str, Any]:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            refuse_gathering(model, self.name)  # now, since its state_dict() would wait for the other ranks
        return model.state_dict(keep_vars=True) if type(model).state_dict is _STATE_DICT else model.state_dict()

    @cached_property
    def tensors(self) -> dict[str, LiveTensor]:
        """Each is checked. Tied names share one."""
        if self._module is not None:
            refuse_gathering(self._module, self.name)
        tensors: dict[str, LiveTensor] = {}
        known: dict[object, LiveTensor] = {}
        names, values = list(self._state), list(self._state.values())
        if (kinds := ordinary_dtypes(values)) and set(map(type, names)) == {str}:
            described = map(LiveTensor, names, values, kinds, shapes_of(values))
        else:
            described = map(self._describe, names, values)
        for tensor in described:
            tensors[tensor.name] = known.setdefault(tensor.identity, tensor)
        if self._module is not None:
            self._check_own(self._module, tensors)
        return tensors

    @property
    def fingerprint(self) -> object:
        """Equal for outputs that can be filled in the same way. It costs far less than `tensors`, and holds none."""
        if not self._has_plain_types:
            return object()
        values = list(self._state.values())
        try:
            properties = [list(map(look, values)) for look in _PROPERTIES]
        except RuntimeError:  # not dense, which `tensors` will say
            return object()
        return self.empty is None, self._module is None, list(self._state), self.extras, properties

    def local_tensors(self, names: list[str]) -> list[torch.Tensor]:
        if self._has_plain_types:
            return list(map(self._state.__getitem__, names))
        return [self.tensors[name].local for name in names]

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
        return LiveTensor(name, local, dtype, tuple(value.shape), first)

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

    def _check_own(self, model: torch.nn.Module, tensors: dict[str, LiveTensor]) -> None:
        """A hook may put copies in the state dict, and filling those would leave the model as it was."""
        own = (t.detach().to_local() if is_dtensor(t) else t for t in chain(model.parameters(), model.buffers()))  # type: ignore[attr-defined]
        storages = {tensor.untyped_storage().data_ptr() for tensor in own if not oddity_of(tensor)}
        for name, tensor in tensors.items():
            if tensor.local.numel() and tensor.local.untyped_storage().data_ptr() not in storages:
                raise EmacliError(
                    f"{self.name}: its state_dict() gives a copy of '{name}', not the model's own tensor. "
                    "Average into an empty dict, and pass that to load_state_dict"
                )
