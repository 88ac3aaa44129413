"""Models with the shapes of large ones, and one rank's way to load them."""

from collections.abc import Iterable
from typing import Any

import torch

HIDDEN, INNER, KEYS = 4096, 14336, 1024  # Llama 3.1 8B's
EXPERTS, EXPERT_INNER = 64, 768  # half as many as Qwen3-30B-A3B has
SHARE = 0.012
DENSE = {"q": (HIDDEN, HIDDEN), "k": (KEYS, HIDDEN), "v": (KEYS, HIDDEN), "o": (HIDDEN, HIDDEN)}
DENSE |= {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
EXPERT = {"gate": (EXPERT_INNER, 2048), "up": (EXPERT_INNER, 2048), "down": (2048, EXPERT_INNER)}


class Trainer:
    """Its tensors lie end to end, and each step flips the lowest bit of the same weights."""

    def __init__(self, layers: int, has_experts: bool, device: str = "cpu") -> None:
        shapes = {
            f"layers.{layer}.{expert}{name}.weight": shape
            for layer in range(layers)
            for expert in ([f"{n}." for n in range(EXPERTS)] if has_experts else [""])
            for name, shape in (EXPERT if has_experts else DENSE).items()
        }
        sizes = [rows * columns for rows, columns in shapes.values()]
        self._flat = torch.randint(0x3000, 0x3D00, (sum(sizes),), dtype=torch.int16, device=device)
        gaps = torch.empty(int(sum(sizes) * SHARE), device=device).geometric_(SHARE)
        places = gaps.long().cumsum(0)
        self.places = places[places < sum(sizes)]
        parts = zip(shapes.items(), self._flat.view(torch.bfloat16).split(sizes), strict=True)
        self.weights = {name: part.view(shape) for (name, shape), part in parts}

    def step(self) -> dict[str, Any]:
        self._flat[self.places] ^= 1
        return self.weights


class Rank(torch.nn.Module):
    """The last of so many. It has a slice of each dense matrix, and some experts whole.

    Their gate and up projections are interleaved after loading, as on an H100.
    """

    def __init__(self, layers: int, ranks: int, device: str = "cpu") -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(layers))
        self._ranks, self._device = ranks, device

    def load(self, pairs: Iterable[tuple[str, Any]]) -> None:
        experts, own = (
            dict[tuple[int, str], Any](),
            range(EXPERTS - EXPERTS // self._ranks, EXPERTS),
        )
        for name, tensor in pairs:
            _, layer, *expert, matrix, _ = name.split(".")
            if not expert:
                part = tensor.chunk(self._ranks, int(matrix in ("o", "down")))[-1]
                self._keep(int(layer), matrix, part)
            elif int(expert[0]) in own:
                experts[int(expert[0]), matrix] = tensor.to(self._device)
            if len(experts) == 3 * len(own):
                gate, up, down = (torch.stack([experts[n, m] for n in own]) for m in EXPERT)
                both = torch.stack([each.unflatten(1, (-1, 64)) for each in (up, gate)], 2)
                self._keep(int(layer), "w13", both)
                self._keep(int(layer), "w2", down)
                experts.clear()

    def _keep(self, layer: int, name: str, tensor: Any) -> None:
        if not hasattr(self.layers[layer], name):
            room = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
            self.layers[layer].register_buffer(name, room)
        getattr(self.layers[layer], name).copy_(tensor)
