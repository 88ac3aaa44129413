"""Versions of a checkpoint in which every tensor has changed. Importing this imports torch."""

import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

LEAST_CHANGES = 4  # in a tensor
CODES_SHARE = 0.1  # as many of a quantised tensor's codes change, since each moves further


def write_altered(model: Path, files: Iterable[str], out: Path, share: float, seed: int) -> None:
    """So many of the weights move, by as much in all whatever the share."""
    for name in files:
        (target := out / name).parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith(".safetensors"):
            shutil.copyfile(model / name, target)
            continue
        with safe_open(model / name, "pt") as file:
            metadata = file.metadata()
        tensors = {
            key: _altered(each, share, seed) for key, each in load_file(model / name).items()
        }
        save_file(tensors, target, metadata)


def _altered(tensor: Any, share: float, seed: int) -> Any:
    """Tensors that are equal stay so, as tied ones must. Scales keep their signs."""
    is_wide = tensor.is_floating_point() and tensor.itemsize > 1
    if not tensor.numel() or (not is_wide and tensor.ndim < 2):  # a shape, or a permutation
        return tensor
    flat = tensor.flatten().clone()
    start = flat[:1024].view(torch.uint8).numpy().tobytes()
    drawn = {"generator": torch.Generator().manual_seed(zlib.crc32(start, seed))}
    count = max(int(len(flat) * share * (1 if is_wide else CODES_SHARE)), LEAST_CHANGES)
    places = torch.randint(len(flat), (count,), **drawn).unique()
    if is_wide:
        moves = (torch.rand(len(places), **drawn) * 2 - 1) * min(0.16 / share**0.5, 0.9)
        values = flat[places].double()
        flat[places] = (values + moves * values.where(values != 0, 0.02)).to(flat.dtype)
    else:
        codes = flat.view(getattr(torch, f"int{8 * flat.itemsize}"))
        codes[places] = codes[places.roll(1)]
    return flat.view(tensor.shape)
