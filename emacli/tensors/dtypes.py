"""Element types, under torch's and safetensors' names."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["float", "complex", "integer", "packed"]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    size: int
    kind: Kind
    safetensors: str | None = None
    storage: str | None = None  # torch's typed storage class; newer types are stored untyped
    numpy: str | None = None
    per_element: int = 1  # values that safetensors counts in one of torch's elements

    def __repr__(self) -> str:
        return self.name

    @property
    def averages(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def real(self) -> "DType":
        """The type of each part of a complex number, or the type itself."""
        return BY_NAME[f"float{self.size * 4}"] if self.kind == "complex" else self


ALL = (
    FLOAT64 := DType("float64", 8, "float", "F64", "DoubleStorage", "f8"),
    FLOAT32 := DType("float32", 4, "float", "F32", "FloatStorage", "f4"),
    FLOAT16 := DType("float16", 2, "float", "F16", "HalfStorage", "f2"),
    BFLOAT16 := DType("bfloat16", 2, "float", "BF16", "BFloat16Storage"),
    DType("float8_e4m3fn", 1, "float", "F8_E4M3"),
    DType("float8_e5m2", 1, "float", "F8_E5M2"),
    DType("float8_e4m3fnuz", 1, "float", "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, "float", "F8_E5M2FNUZ"),
    DType("complex128", 16, "complex", None, "ComplexDoubleStorage", "c16"),
    DType("complex64", 8, "complex", "C64", "ComplexFloatStorage", "c8"),
    DType("complex32", 4, "complex"),
    DType("int64", 8, "integer", "I64", "LongStorage", "i8"),
    DType("int32", 4, "integer", "I32", "IntStorage", "i4"),
    DType("int16", 2, "integer", "I16", "ShortStorage", "i2"),
    DType("int8", 1, "integer", "I8", "CharStorage", "i1"),
    DType("uint64", 8, "integer", "U64", None, "u8"),
    DType("uint32", 4, "integer", "U32", None, "u4"),
    DType("uint16", 2, "integer", "U16", None, "u2"),
    UINT8 := DType("uint8", 1, "integer", "U8", "ByteStorage", "u1"),
    DType("bool", 1, "integer", "BOOL", "BoolStorage", "b1"),
    # Parts of block-quantized weights, which have no meaning value by value.
    DType("float8_e8m0fnu", 1, "packed", "F8_E8M0"),
    DType("float4_e2m1fn_x2", 1, "packed", "F4", per_element=2),
    *(DType(f"bits{layout}", 1, "packed") for layout in ("8", "1x8", "2x4", "4x2")),
    DType("bits16", 2, "packed"),
    # torch has no six-bit floats. Three bytes hold four values.
    DType("float6_e2m3", 3, "packed", "F6_E2M3", per_element=4),
    DType("float6_e3m2", 3, "packed", "F6_E3M2", per_element=4),
)

BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}
BY_NUMPY = {dtype.numpy: dtype for dtype in ALL if dtype.numpy}
