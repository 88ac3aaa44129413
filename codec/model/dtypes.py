"""The safetensors dtypes, and how the codec looks at the bits of each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DType:
    """One element type.

    The codec reads data as little-endian unsigned *lanes* of `lane_bytes`. Where a lane is one
    sign-and-magnitude float, `exponent_bits` is the width of the field just below the sign.
    Otherwise it is 0, and a lane is treated as an integer that wraps around.
    """

    name: str
    bits: int
    array_name: str  # what numpy (with ml_dtypes) and torch call it
    lane_bytes: int
    exponent_bits: int = 0

    @property
    def exponent_field(self) -> tuple[int, int]:
        """The shift and the mask that give a lane's exponent."""
        return 8 * self.lane_bytes - 1 - self.exponent_bits, (1 << self.exponent_bits) - 1


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("BF16", 16, "bfloat16", 2, 8),
        DType("F16", 16, "float16", 2, 5),
        DType("F32", 32, "float32", 4, 8),
        DType("F64", 64, "float64", 4),
        DType("C64", 64, "complex64", 4, 8),
        DType("F8_E4M3", 8, "float8_e4m3fn", 1, 4),
        DType("F8_E5M2", 8, "float8_e5m2", 1, 5),
        DType("F8_E4M3FNUZ", 8, "float8_e4m3fnuz", 1, 4),
        DType("F8_E5M2FNUZ", 8, "float8_e5m2fnuz", 1, 5),
        DType("F8_E8M0", 8, "float8_e8m0fnu", 1),
        DType("F6_E2M3", 6, "", 1),
        DType("F6_E3M2", 6, "", 1),
        DType("F4", 4, "float4_e2m1fn_x2", 1),
        DType("BOOL", 8, "bool", 1),
        DType("U8", 8, "uint8", 1),
        DType("I8", 8, "int8", 1),
        DType("U16", 16, "uint16", 2),
        DType("I16", 16, "int16", 2),
        DType("U32", 32, "uint32", 4),
        DType("I32", 32, "int32", 4),
        DType("U64", 64, "uint64", 4),
        DType("I64", 64, "int64", 4),
    )
}
BY_ARRAY_NAME = {dtype.array_name: dtype for dtype in DTYPES.values() if dtype.array_name}
