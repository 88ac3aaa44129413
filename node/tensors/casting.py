"""Publishing in the dtype that workers serve in. fp32 weights change densely; bf16 ones do not."""

import fnmatch
import json
from collections.abc import Sequence

import numpy as np

from pulsecast.codec.files import header
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import INDEX_SUFFIX, Listing
from pulsecast.codec.model.arrays import to_numpy
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, Segment, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.errors import NodeError

WIDE_FLOATS = ("F64", "F32", "F16", "BF16")
# A folder does not say which tensors a model keeps in fp32. These are the routers of DeepSeek-V3
# and GLM4-MoE, and the scales of quantised weights.
KNOWN_FP32 = ("*e_score_correction_bias", "*_scale", "*_scale_inv")
_TARGETS = {
    **dict.fromkeys(("bfloat16", "bf16"), "BF16"),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), "F16"),
    **dict.fromkeys(("float32", "fp32", "f32"), "F32"),
}


class Cast:
    def __init__(self, dtype: object, keep_fp32: Sequence[str] = ()) -> None:
        name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
        if "8" in name:
            raise NodeError(
                f"a bare cast to {name} would ruin the model, since 8-bit weights need scales; "
                "quantise them with a `transform`, or before saving"
            )
        if name not in _TARGETS:
            raise NodeError(f"cannot cast to {name!r}; use bfloat16, float16 or float32")
        self.target = _TARGETS[name]
        self.keep_fp32 = (*KNOWN_FP32, *([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32))

    def spec(self, spec: TensorSpec) -> TensorSpec:
        if spec.dtype not in WIDE_FLOATS or spec.dtype == self.target:
            return spec
        kept = any(fnmatch.fnmatchcase(spec.name, pattern) for pattern in self.keep_fp32)
        return spec if kept and spec.dtype == "F32" else spec._replace(dtype=self.target)

    def config(self, text: bytes) -> bytes:
        """A config that still said float32 would make these files load as fp32."""

        def correct(fields: dict[str, object]) -> dict[str, object]:
            stale = [key for key in ("dtype", "torch_dtype") if key in fields]
            return fields | dict.fromkeys(stale, DTYPES[self.target].array_name)

        try:
            corrected = json.loads(text, object_hook=correct)
        except (ValueError, RecursionError):
            return text
        return text if corrected == json.loads(text) else _as_json(corrected)


class CastCheckpoint:
    """A checkpoint as if it had been saved in another dtype, cast block by block as it is read."""

    def __init__(self, source: Checkpoint, cast: Cast) -> None:
        self._source = source
        contents = dict(source.listing.contents)
        # Mixed precision in a checkpoint that is mostly in the serving dtype is deliberate.
        if 2 * bytes_in(source.layout, cast.target) <= source.layout.size_bytes:
            for name, found in source.listing.headers.items():
                contents[name] = header.build(Layout(cast.spec(spec) for spec, _ in found.tensors))
        size_bytes = Listing(contents).layout.size_bytes
        for name, text in contents.items():
            if name == "config.json":
                contents[name] = cast.config(text)
            elif name.endswith(INDEX_SUFFIX) and size_bytes != source.layout.size_bytes:
                index = json.loads(text)
                known = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
                index["metadata"] = known | {"total_size": size_bytes}
                contents[name] = _as_json(index)
        self.listing = Listing(contents)
        self.layout = self.listing.layout

    def read(self, block: Block) -> Bytes:
        parts = []
        for name, start, size in block.segments:
            dtype = self._source.layout.tensors[name].dtype
            wide, narrow = DTYPES[dtype].bits, DTYPES[block.dtype].bits
            segment = Segment(name, start * wide // narrow, size * wide // narrow)
            data = self._source.read(Block(dtype, segment.size_bytes, (segment,)))
            if dtype != block.dtype:
                result = np.empty(size, np.uint8)
                with np.errstate(over="ignore", invalid="ignore"):
                    values = to_numpy(TensorSpec(name, dtype, (-1,)), data)
                    to_numpy(TensorSpec(name, block.dtype, (-1,)), result)[:] = values
                data = result
            parts.append(data)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def bytes_in(layout: Layout, dtype: str) -> int:
    return sum(size for name, size in layout.sizes.items() if layout.tensors[name].dtype == dtype)


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
