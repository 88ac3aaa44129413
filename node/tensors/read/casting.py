"""Publishing in the dtype that workers serve in. fp32 weights change densely; bf16 ones do not."""

import copy
import fnmatch
import json
import re
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.errors import NodeError

WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
# Kept in fp32 whatever the model: the routers of DeepSeek-V3 and GLM4-MoE, and the usual scales.
KNOWN_FP32 = ("*e_score_correction_bias", "*_scale", "*_scale_inv")
# What quantisers call the numbers that turn their codes into weights. Other models use the same
# words for ordinary parameters, so these count only in a model that has quantised tensors.
_SCALE = re.compile(r"(scale|absmax|amax|zero|offset|quant_map|scb)[^.]*$", re.I)
_PACKED = re.compile(r"(qweight|packed|_blocks)[^.]*$")
_TARGETS = {
    **dict.fromkeys(("bfloat16", "bf16"), "BF16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "F16"),
    **dict.fromkeys(("float32", "fp32", "f32"), "F32"),
}


class Cast:
    """Which dtype each tensor is published in. Raises `NodeError` for a dtype it cannot give."""

    def __init__(self, dtype: object, keep_fp32: Sequence[str] = ()) -> None:
        name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
        if "8" in name:
            raise NodeError(
                f"a bare cast to {name} would ruin the model, since 8-bit weights need scales; "
                "pass quantize='FP8_BLOCK', or --quantize"
            )
        if name not in _TARGETS:
            raise NodeError(f"cannot cast to {name!r}; use bfloat16, float16 or float32")
        self.target = _TARGETS[name]
        self.keep_fp32 = (*KNOWN_FP32, *([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32))
        self._fp32_only: Container[str] = ()
        self._spares_scales = True

    def keeping(self, names: Container[str]) -> "Cast":
        """This cast, for a model that keeps these tensors in fp32."""
        cast = copy.copy(self)
        cast._fp32_only = names
        return cast

    def without_scales(self) -> "Cast":
        """This cast, for tensors that are known not to be a quantiser's, whatever their names."""
        cast = copy.copy(self)
        cast._spares_scales = False
        return cast

    def may_be_scale(self, spec: TensorSpec) -> bool:
        return self._spares_scales and bool(_SCALE.search(spec.name))

    @staticmethod
    def has_quantised(specs: Iterable[TensorSpec]) -> bool:
        return any(
            (DTYPES[dtype].bits <= 8 and dtype != "BOOL") or _PACKED.search(name)
            for name, dtype, _ in specs
        )

    def spec(self, spec: TensorSpec, is_quantised: bool) -> TensorSpec:
        """The tensor as it is published. `is_quantised` is `has_quantised` of its model."""
        if spec.dtype not in WIDE_FLOATS or spec.dtype == self.target:
            return spec
        if is_quantised and self.may_be_scale(spec):
            return spec
        kept = any(fnmatch.fnmatchcase(spec.name, pattern) for pattern in self.keep_fp32)
        kept |= spec.name in self._fp32_only
        return spec if kept and spec.dtype == "F32" else spec._replace(dtype=self.target)

    def config(self, text: bytes) -> bytes:
        """A config that still said float32 would make these files load as fp32."""

        def correct(fields: object) -> object:
            if not isinstance(fields, dict):
                return fields
            stale = [key for key in ("dtype", "torch_dtype") if key in fields]
            parts = {k: v if "quant" in k else correct(v) for k, v in fields.items()}
            return parts | dict.fromkeys(stale, DTYPES[self.target].array_name)

        try:
            fields = json.loads(text)
            return text if correct(fields) == fields else as_json(correct(fields))
        except (ValueError, RecursionError):
            return text

    def changes(self, layout: Layout) -> bool:
        """Mixed precision in a checkpoint that is mostly in the serving dtype is deliberate."""
        return 2 * layout.bytes_by_dtype[self.target] <= layout.size_bytes


def cast_into(result: Bytes, dtype: str, spec: TensorSpec, data: Bytes) -> None:
    """Fill `result` with the values in `data`, which are of `spec`'s dtype, as `dtype`."""
    flat = spec._replace(shape=(-1,))
    with np.errstate(over="ignore", invalid="ignore"):
        to_numpy(flat._replace(dtype=dtype), result)[:] = to_numpy(flat, data)
    check_range(result, dtype, spec, lambda: data)


def check_range(result: Bytes, dtype: str, spec: TensorSpec, read: Callable[[], Bytes]) -> None:
    """Refuse a cast that has turned finite weights into infinities, as float16 can."""
    if dtype != "F16" or spec.dtype == dtype:
        return
    is_infinite = result.view("u2") & 0x7FFF == 0x7C00
    if is_infinite.any():
        given = to_numpy(spec._replace(shape=(-1,)), read())[is_infinite]
        if np.isfinite(given).any():
            raise CheckpointError(
                f"tensor {spec.name!r} has values too large for float16; cast to bfloat16, or "
                "name it in keep_fp32"
            )


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
