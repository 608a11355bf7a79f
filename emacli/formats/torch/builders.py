"""The allow-list: the pickled globals that mean something to emacli, and the records they become."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from emacli.base import limits
from emacli.formats.torch.unpickle import Symbol
from emacli.storage.sources import Memory
from emacli.tensors import dtypes
from emacli.tensors.dtypes import DType
from emacli.tensors.records import (
    CONJUGATED,
    NEGATED,
    Inert,
    Mapping,
    Shape,
    Storage,
    Tensor,
    Unreadable,
    lookup,
    number,
    span,
    unusual_strides,
)

STORAGE_TYPES = {
    f"{module}.{dtype.storage}": dtype for dtype in dtypes.ALL if dtype.storage for module in ("torch", "torch.cuda")
}
STORAGE_TYPES |= {"torch.QInt32Storage": dtypes.BY_NAME["int32"]}

# torchao's training wrappers, and the attribute that holds the weight. They quantize only on the way to a product.
TRAINING_WRAPPERS = {
    "WeightWithDynamicFloat8CastTensor": "_tensor",
    "WeightWithDelayedFloat8CastTensor": "_tensor",
    "WeightWithStaticFloat8CastTensor": "_tensor",
    "Float8TrainingWeightWrapperTensor": "_data",
    "MXFP8TrainingWeightWrapperTensor": "_data",
    "ScaledGroupedMMTensor": "_data",
}

Typed = tuple[Storage, DType, int]  # what a persistent id resolves to: bytes, element type and flags


def storage_type(symbol: Symbol) -> DType:
    return STORAGE_TYPES.get(symbol.name, dtypes.UINT8)


def torch_dtype(symbol: Symbol) -> DType | None:
    return dtypes.BY_NAME.get(symbol.name.removeprefix("torch."))


def check_shape(shape: Any) -> Shape:
    if len(shape) > limits.DIMENSIONS or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"a shape that is not at most {limits.DIMENSIONS} whole numbers")
    if math.prod(size or 1 for size in shape) > limits.TENSOR_BYTES:
        raise ValueError(f"a tensor over the limit of {limits.TENSOR_BYTES:,} values")
    return tuple(shape)


@lru_cache(maxsize=4096)
def _view(shape: Shape, strides: Shape) -> tuple[Shape, Shape | None, int]:
    """Models repeat a few shapes, so checking is cached and the tuples are shared."""
    if len(shape) != len(strides) or len(shape) > limits.DIMENSIONS or min(strides, default=0) < 0:
        raise ValueError("strides that do not fit the shape")
    if not all(type(stride) is int and stride <= limits.TENSOR_BYTES for stride in strides):
        raise ValueError("strides that are not whole numbers")
    return check_shape(shape), unusual_strides(shape, strides), span(shape, strides)


def _tensor(
    typed: Typed, offset: int, shape: Shape, strides: Shape, _grad: Any = None, _hooks: Any = None, lazy: Any = None
) -> Tensor:
    storage, dtype, flags = typed
    if type(storage) is not Storage or type(offset) is not int or type(dtype) is not DType:
        raise ValueError("a tensor without a storage")
    sum(shape, sum(strides))  # fails on nested tuples, which the cache could not hash safely
    shape, unusual, length = _view(shape, strides)
    if length and not 0 <= offset <= storage.size // dtype.size - length:
        raise ValueError("a tensor that reaches outside its storage")
    if lazy:
        flags |= NEGATED * bool(lazy.get("neg")) | CONJUGATED * bool(lazy.get("conj"))
    return Tensor(dtype, shape, storage, offset * dtype.size if length else 0, unusual, flags)


def _tensor_with_dtype(
    typed: Typed, offset: int, shape: Shape, strides: Shape, _grad: Any, _hooks: Any, symbol: Symbol, lazy: Any = None
) -> Tensor | Unreadable:
    dtype = torch_dtype(symbol)
    if dtype is None:
        return Unreadable(symbol.name)
    return _tensor((typed[0], dtype, typed[2]), offset, shape, strides, lazy=lazy)


def _subclass(rebuild: Symbol, kind: Symbol, args: Any, state: Any) -> Any:
    if rebuild.name in TENSOR_BUILDERS:
        return TENSOR_BUILDERS[rebuild.name](*args)
    if kind.name.endswith(".DTensor"):
        return Inert(kind.name, args, state)
    return _wrapped_weight(kind, args, state) or Unreadable(kind.name)


def _wrapped_weight(kind: Symbol, args: Any, state: Any) -> Tensor | None:
    attribute = TRAINING_WRAPPERS.get(kind.name.rpartition(".")[2])
    if attribute is None or not kind.name.startswith("torchao."):
        return None
    weight, (_, dtype, shape, *_) = lookup(state, attribute), args
    is_whole = isinstance(weight, Tensor) and weight.dtype is torch_dtype(dtype) and weight.shape == shape
    return weight if is_whole else None


def _array_tensor(dtype: Inert, shape: Any, fortran: bool, data: Any) -> Tensor | Unreadable:
    known = dtypes.BY_NUMPY.get(dtype.args[0]) if isinstance(dtype.args[0], str) else None
    if known is None or dtype.state[1] == ">" or fortran:
        return Unreadable("NumPy array")
    storage = Storage(Memory("a NumPy value", data), 0, len(data)) if isinstance(data, bytes) else data
    if not isinstance(storage, Storage) or storage.size != math.prod(check_shape(shape)) * known.size:
        raise ValueError("an array whose data does not fit its shape")
    return Tensor(known, tuple(shape), storage)


def _from_array(array: Inert, symbol: Symbol, *_: Any) -> Tensor | Unreadable:
    _, shape, dtype, fortran, data = array.state
    tensor = _array_tensor(dtype, shape, fortran, data)
    exact = isinstance(tensor, Tensor) and tensor.dtype is torch_dtype(symbol)
    return tensor if exact else Unreadable(f"{symbol.name} saved through NumPy")


def _mapping(pairs: Any = None, *_: Any) -> Mapping:
    # Old pickles pass the items; a defaultdict passes its factory.
    if type(pairs) is list:
        return Mapping((key, value) for key, value in pairs if type(key) in (str, int))
    return Mapping()


def _first(value: Any = (), *_: Any) -> Any:
    return value


def _refuse(kind: str) -> Callable[..., Unreadable]:
    return lambda *_: Unreadable(kind)


TENSOR_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_array,
    "torch._utils._rebuild_qtensor": _refuse("quantized tensor"),
    "torch._utils._rebuild_sparse_tensor": _refuse("sparse tensor"),
    "torch._utils._rebuild_sparse_csr_tensor": _refuse("sparse tensor"),
    "torch._utils._rebuild_nested_tensor": _refuse("nested tensor"),
    "torch._utils._rebuild_meta_tensor_no_storage": _refuse("meta tensor"),
}

BUILDERS: dict[str, Callable[..., Any]] = {
    **TENSOR_BUILDERS,
    "torch._utils._rebuild_wrapper_subclass": _refuse("tensor subclass"),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.Size": _first,
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": _mapping,
    "_codecs.encode": lambda text, _encoding: str.encode(text, "latin-1"),
    **{f"{module}.bytes": lambda: b"" for module in ("builtins", "__builtin__")},
    **{f"{module}.{kind}": _first for module in ("builtins", "__builtin__") for kind in ("set", "frozenset")},
    **{
        f"numpy.{core}.multiarray.scalar": lambda dtype, data=b"": number(_array_tensor(dtype, (), False, data))
        for core in ("core", "_core")
    },
    # EDM2 and StyleGAN embed source code here, which a normal load would run. Only the attributes are kept.
    "torch_utils.persistence._reconstruct_persistent_obj": lambda meta: Inert("persistent class", (), meta["state"]),
}
