"""Float conversions in NumPy, for the types that a kernel lacks, for LoRA factors, and to explain a bad value."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emacli.tensors.dtypes import BFLOAT16, DType
from emacli.tensors.gather import Bytes

# Mantissa bits, exponent bias, and the first code that is not a finite positive number.
FLOAT8 = {
    "float8_e4m3fn": (3, 7, 0x7F),
    "float8_e5m2": (2, 15, 0x7C),
    "float8_e4m3fnuz": (3, 8, 0x80),
    "float8_e5m2fnuz": (2, 16, 0x80),
}


@cache
def _magnitudes(dtype: DType) -> NDArray[np.float32]:
    """The finite values by code, and then the one that would come next."""
    bits, bias, end = FLOAT8[dtype.name]
    exponent, mantissa = np.divmod(np.arange(end + 1), 1 << bits)
    values = np.ldexp(mantissa + (exponent > 0) * float(1 << bits), np.maximum(exponent, 1) - bias - bits)
    return values.astype(np.float32)


@cache
def _values(dtype: DType) -> NDArray[np.float32]:
    finite = _magnitudes(dtype)[:-1]
    table = np.full(256, np.nan, np.float32)
    table[: len(finite)], table[128 : 128 + len(finite)] = finite, -finite
    if dtype.name == "float8_e5m2":
        table[[0x7C, 0xFC]] = np.inf, -np.inf
    elif dtype.name.endswith("fnuz"):
        table[0x80] = np.nan
    return table


def decode(data: Bytes, dtype: DType) -> NDArray[Any]:
    if dtype.name in FLOAT8:
        return _values(dtype)[data]
    if dtype is BFLOAT16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.dtype(dtype.numpy))


def encode(values: NDArray[Any], dtype: DType) -> Bytes:
    """Round to nearest even. What is too large becomes infinite or NaN."""
    if dtype is BFLOAT16:
        with np.errstate(over="ignore"):
            bits = values.astype(np.float32, copy=False).view(np.uint32)
        rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
        rounded[np.isnan(values)] = 0x7FC0
        return rounded.view(np.uint8)
    if dtype.name not in FLOAT8:
        with np.errstate(over="ignore"):
            return values.astype(dtype.numpy, copy=False).view(np.uint8)
    magnitudes, size = _magnitudes(dtype), np.abs(values)
    halfway = (magnitudes[:-1] + magnitudes[1:]) / 2
    down, up = np.searchsorted(halfway, size, "left"), np.searchsorted(halfway, size, "right")
    codes = np.where(down % 2 == 0, down, up).astype(np.uint8)
    negative = np.signbit(values) & ((codes > 0) | (not dtype.name.endswith("fnuz")))
    return np.where(np.isnan(values), 0x7F if len(halfway) < 0x80 else 0x80, codes | negative * np.uint8(0x80)).astype(
        np.uint8
    )
