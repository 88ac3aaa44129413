"""Quantising one weight, or any rectangle of it, a band of rows at a time.

A *cell* is the rectangle of weights that share a scale, and a *word* the run of columns that are
packed into one element. Each belongs to the part of the weight that has its first element. The
*peak* of a cell is its largest magnitude, which is all that a symmetric scale depends on.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, to_torch
from pulsecast.codec.model.dtypes import BY_ARRAY_NAME, DTYPES
from pulsecast.codec.model.layout import TensorSpec

# Weights in a band. The library makes about ten temporaries of that size. A processor wants them in
# its cache, and an accelerator wants few launches.
HOST_BAND, DEVICE_BAND = 1 << 18, 1 << 23
# Engines run these siblings as one matrix, with one global scale. The list is llm-compressor's.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a_with_mqa"),
)


class Box(NamedTuple):
    """A rectangle of weights, or of cells. It ends before `bottom` and `right`."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def at(cls, offsets: Sequence[int], sizes: Sequence[int]) -> "Box":
        return cls(offsets[0], offsets[0] + sizes[0], offsets[1], offsets[1] + sizes[1])

    @property
    def sizes(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    def touched(self, height: int, width: int) -> "Box":
        """The cells of that size of which it has any weight."""
        return self.owned(height, width)._replace(top=self.top // height, left=self.left // width)

    def owned(self, height: int, width: int) -> "Box":
        """Those of which it has the first weight."""
        units = height, height, width, width
        return Box(*(-(-edge // unit) for edge, unit in zip(self, units, strict=True)))

    def scaled(self, height: int, width: int) -> "Box":
        return Box(self.top * height, self.bottom * height, self.left * width, self.right * width)

    def __and__(self, other: "Box") -> "Box":
        top, left = max(self.top, other.top), max(self.left, other.left)
        bottom, right = min(self.bottom, other.bottom), min(self.right, other.right)
        return Box(top, max(bottom, top), left, max(right, left))

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """Its index in a tensor that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)


class Patch(NamedTuple):
    """A rectangle and its values."""

    box: Box
    values: Any


class Output(NamedTuple):
    """A tensor that a weight becomes, with the rows and columns that an element stands for."""

    spec: TensorSpec
    unit: tuple[int, int]


class Method:
    """One of the library's schemes, for weights of one dtype."""

    def __init__(
        self,
        scheme: Any,
        dtype: str,
        scale_dtype: str | None = None,
        scale_name: str = "weight_scale",
        has_whole_exponents: bool = False,
    ) -> None:
        """The last three are for checkpoints that keep their scales otherwise than the library."""
        self.args, self.dtype, self.scale_name = scheme.weights, _torch_dtype(dtype), scale_name
        self._has_whole_exponents = has_whole_exponents
        self.group = (self.args.block_structure or [self.args.group_size])[-1]
        if self.args.strategy in ("channel", "tensor"):
            self.group = None
        # With its scale repeated for each row, a block is a stack of groups, to be cut anywhere.
        by_rows = {"strategy": "group" if self.group else "channel", "group_size": self.group}
        self._scheme = scheme.model_copy(update={"weights": self.args.model_copy(update=by_rows)})
        self._compressor = BaseCompressor.get_value_from_registry(scheme.format)
        self.work_dtype, ones = self.dtype, torch.ones(1, self.group or 32, dtype=self.dtype)
        self.sample = self.compress(ones, ones[:, :1], None)
        self.codes_name = "weight_packed" if "weight_packed" in self.sample else "weight"
        self.word = ones.shape[1] // self.sample[self.codes_name].shape[1]
        self.scale_dtype = self.sample["weight_scale"].dtype
        stored = _torch_dtype(scale_dtype) if scale_dtype else self.scale_dtype
        if stored != self.scale_dtype or scale_name != "weight_scale":
            self.work_dtype, self.scale_dtype = torch.float32, stored

    def scales(self, peaks: Any, global_scale: Any) -> Any:
        scales = calculate_qparams(-peaks, peaks, self.args, global_scale)[0].to(self.work_dtype)
        if self._has_whole_exponents:
            fraction, exponent = torch.frexp(scales)
            scales = torch.ldexp(torch.ones_like(scales), exponent - (fraction == 0.5).int())
        is_float = self.scale_dtype.is_floating_point
        return scales.to(self.scale_dtype).to(self.work_dtype) if is_float else scales

    def stored(self, scales: Any) -> Any:
        if self.scale_dtype.is_floating_point:
            return scales.to(self.scale_dtype)
        return compress_mx_scale(scales, self.scale_dtype)

    def compress(self, weights: Any, scales: Any, global_scale: Any) -> dict[str, Any]:
        state = {"weight": weights, "weight_scale": scales}
        state |= {} if global_scale is None else {"weight_global_scale": global_scale}
        return dict(self._compressor.compress(state, self._scheme))


class Recipe:
    """How one weight is quantised. Raises `CheckpointError` if it cannot be."""

    def __init__(self, spec: TensorSpec, method: Method) -> None:
        self.spec, self._method, (rows, columns) = spec, method, spec.shape
        args, self.box, self.word = method.args, Box(0, rows, 0, columns), method.word
        height = args.block_structure[0] if args.strategy == "block" else 1
        self.cell = height, method.group or columns
        if columns % (need := self.word if args.strategy == "block" else method.group or self.word):
            raise refusal(spec.name, f"its {columns} columns are no multiple of {need}")

        def output(name: str, dtype: Any, unit: tuple[int, int], *shape: int) -> Output:
            kind = BY_ARRAY_NAME[str(dtype).removeprefix("torch.")].name
            whole = spec.name.removesuffix("weight") + name
            return Output(TensorSpec(whole, kind, shape or self.box.owned(*unit).sizes), unit)

        self._is_one_cell, codes = args.strategy == "tensor", method.sample[method.codes_name]
        scales = ((rows, columns), 1) if self._is_one_cell else (self.cell,)
        self.outputs = [
            output(method.codes_name, codes.dtype, (1, self.word)),
            output(method.scale_name, method.scale_dtype, *scales),
        ]
        # The weights whose joint peak it needs, if it needs one. A model may lack some of them.
        self.family: tuple[str, ...] = (spec.name,) * self._is_one_cell
        self._has_global_scale = args.strategy == "tensor_group"
        if self._has_global_scale:
            self.outputs.append(output("weight_global_scale", torch.float32, (rows, columns), 1))
            parent, dot, own = spec.name.removesuffix(".weight").rpartition(".")
            siblings = next((names for names in FUSED if own in names), ())
            self.family = tuple(f"{parent}{dot}{n}.weight" for n in siblings) or (spec.name,)
        if "weight_shape" in method.sample:
            self.outputs.append(output("weight_shape", torch.int64, (rows, columns), 2))

    def peak(self, part: Patch) -> float:
        """Raises `CheckpointError` if it has a weight that is not finite."""
        lowest, highest = torch.stack(torch.aminmax(part.values)).to(self._method.dtype).tolist()
        self._require(math.isfinite(lowest) and math.isfinite(highest))
        return float(max(-lowest, highest))

    def peaks(self, part: Patch) -> Any:
        """Of this part's share of each cell that it touches."""
        return torch.cat([self._peaks(band) for band in self._bands(part, ())])

    def quantize(
        self,
        part: Patch,
        peak: float = 0.0,
        others: Sequence[Patch] = (),
        tails: Sequence[Patch] = (),
        with_codes: bool = True,
    ) -> list[Any]:
        """What this part owns of each of `outputs`, on its device.

        `peak` is its family's. `others` are the peaks of other parts in the cells that it touches,
        and `tails` their weights in the words that it owns.
        """
        method, device = self._method, part.values.device
        owned = [part.box.owned(*output.unit) for output in self.outputs]
        codes, scales = (
            torch.empty(box.sizes, dtype=_torch_dtype(output.spec.dtype), device=device)
            for box, output in zip(owned[:2], self.outputs, strict=False)
        )
        top = torch.tensor([peak], dtype=method.work_dtype, device=device)
        global_scale = generate_gparam(-top, top) if self._has_global_scale else None
        is_finite = torch.ones((), dtype=torch.bool, device=device)
        for band in self._bands(part, tails):
            cells, peaks = band.box.touched(*self.cell), self._peaks(band)
            is_finite &= peaks.amax().isfinite()
            for box, theirs in others:
                if all((both := box & cells).sizes):
                    ours = peaks[both.within(cells)]
                    torch.maximum(ours, theirs[both.within(box)].to(ours), out=ours)
            found = method.scales(
                top.expand_as(peaks) if self._is_one_cell else peaks, global_scale
            )
            if self._is_one_cell:
                scales[:] = method.stored(found[0, 0])
            else:
                _copy(Patch(cells, method.stored(found)), Patch(owned[1], scales))
            if with_codes:
                rows = torch.arange(band.box.top, band.box.bottom, device=device) // self.cell[0]
                made = method.compress(band.values, found[rows - cells.top], global_scale)
                words = band.box.owned(1, self.word)
                _copy(Patch(words, made[method.codes_name]), Patch(owned[0], codes))
        self._require(bool(is_finite))
        found = [codes, scales.flatten() if self._is_one_cell else scales]
        found += [global_scale] * self._has_global_scale
        return found + [torch.tensor(self.spec.shape, device=device)] * (
            len(self.outputs) - len(found)
        )

    def _bands(self, part: Patch, tails: Sequence[Patch]) -> Iterator[Patch]:
        """Each is cast, and filled up with zeros to whole groups and words."""
        method, box, height = self._method, part.box, self.cell[0]
        wide = box.touched(1, unit := method.group or self.word).scaled(1, unit)
        most = HOST_BAND if part.values.is_cpu else DEVICE_BAND
        rows = max(most // wide.sizes[1] // height, 1) * height
        for start in range(box.top - box.top % height, box.bottom, rows):
            band = wide._replace(top=max(start, box.top), bottom=min(start + rows, box.bottom))
            values = part.values[(band & box).within(box)].to(method.dtype)
            if wide != box:
                values = torch.nn.functional.pad(
                    values, (box.left - wide.left, wide.right - box.right)
                )
                for tail in tails:
                    _copy(tail, Patch(band, values))
            yield Patch(band, values.to(method.work_dtype))

    def _peaks(self, band: Patch) -> Any:
        (height, _), (box, values) = self.cell, band
        peaks = values.abs().reshape(len(values), -1, self._method.group or values.shape[1]).amax(2)
        if height == 1:
            return peaks
        peaks = torch.nn.functional.pad(peaks, (0, 0, box.top % height, -box.bottom % height))
        return peaks.unflatten(0, (-1, height)).amax(1)

    def _require(self, is_finite: bool) -> None:
        if not is_finite:
            raise CheckpointError(
                f"tensor {self.spec.name!r} holds a NaN or an infinity, so it cannot be quantised"
            )


def refusal(name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"tensor {name!r} cannot be quantised in this scheme: {reason}. Choose another scheme, or "
        "name it in keep_unquantized"
    )


def values_of(tensor: Tensor) -> Any:
    """As a plain torch tensor, on the device that it is on."""
    if tensor.is_torch and not tensor.is_opaque:
        return tensor.array.detach()
    return to_torch(tensor.spec, tensor.data.copy())


def _copy(source: Patch, target: Patch) -> None:
    if all((both := source.box & target.box).sizes):
        target.values[both.within(target.box)] = source.values[both.within(source.box)]


def _torch_dtype(name: str) -> Any:
    return getattr(torch, DTYPES[name].array_name)
