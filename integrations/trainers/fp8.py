"""An example `transform`: fp8 weights with one scale for each row."""

from collections.abc import Iterator
from typing import Any

import torch

LARGEST = 448.0  # in float8_e4m3fn


def scaled_fp8(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """Quantise the projections, so that each is about `weight * weight_scale`.

    Scales are powers of two. One that tracked a row's maximum exactly would move with it, and
    change weights that had not moved at all.
    """
    if tensor.ndim != 2 or not name.endswith("proj.weight"):
        yield name, tensor
        return
    wide = tensor.detach().float()
    scale = torch.exp2(
        torch.log2(wide.abs().amax(1, keepdim=True).clamp(min=1e-12) / LARGEST).ceil()
    )
    yield name, (wide / scale).to(torch.float8_e4m3fn)
    yield f"{name}_scale", scale
