"""A mixture's rank, with loaders that do to its experts what the kernels of GPUs want done."""

import ctypes

import numpy as np
import torch

from pulsecast.node import placement_of
from tests.fleet import sent

LAYERS, EXPERTS, HIDDEN, INNER = 2, 4, 256, 256
OWN = range(2, 4)  # of the experts; it also has only the second half of each

_library = torch.library.Library("pulsecast_experts", "DEF")
_library.define("tile(Tensor weight) -> Tensor")
_library.impl("tile", lambda w: tiled(w, 16, 8), "CompositeExplicitAutograd")


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint8)


def checkpoint(form, is_stacked=False):
    torch.manual_seed(0)
    weights = {"embed.weight": torch.randn(64, HIDDEN).bfloat16()}
    for layer in range(LAYERS):
        for name, (rows, columns) in SHAPES.items():
            experts = [FORMS[form](rows, columns) for _ in range(EXPERTS)]
            for key in experts[0]:
                own = [each[key] for each in experts]
                if is_stacked:
                    weights[f"layers.{layer}.experts.{name}.{key}"] = torch.stack(own)
                else:
                    named = f"layers.{layer}.experts.{{}}.{name}.{key}"
                    weights |= {named.format(n): tensor for n, tensor in enumerate(own)}
    return weights


def _codes(shape, dtype):
    return torch.randint(0, 256, (shape[0], shape[1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


SHAPES = {"w1": (INNER, HIDDEN), "w3": (INNER, HIDDEN), "w2": (HIDDEN, INNER)}
FORMS = {
    "bf16": lambda n, k: {"weight": torch.randn(n, k).bfloat16()},
    "fp8": lambda n, k: {
        "weight": torch.randn(n, k).to(torch.float8_e4m3fn),
        "scale": torch.rand(n // 32, k // 32) + 0.5,
    },
    "int4": lambda n, k: {
        "weight": _codes((n, k // 8), torch.int32),
        "scale": torch.rand(n, k // 32).bfloat16() + 0.5,
        "shape": torch.tensor([n, k]),
    },
    "fp4": lambda n, k: {
        "weight": _codes((n, k // 2), torch.uint8),
        "scale": torch.randint(120, 130, (n, k // 32), dtype=torch.uint8),
    },
}


def step(weights, share):
    """Any bit pattern may come, NaNs too."""
    for name, tensor in weights.items():
        if not name.endswith("shape"):
            data = tensor.view(torch.uint8)
            is_hit = torch.rand(data.shape) < share / tensor.itemsize
            data ^= is_hit * torch.randint(1, 256, data.shape, dtype=torch.uint8)


class Rank(torch.nn.Module):
    """`repack(name, tensor, layer)` gets `w13_weight`, `w2_scale` and so on, experts first."""

    def __init__(self, repack, device="cpu", replaces=False):
        super().__init__()
        self.embed = torch.nn.Embedding(64, HIDDEN, dtype=torch.bfloat16, device=device)
        self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(LAYERS))
        self.repack, self.replaces, self.given = repack, replaces, []

    def load(self, pairs):
        raw, device = {}, self.embed.weight.device
        for name, tensor in pairs:
            self.given.append(name)
            if name == "embed.weight":
                self.embed.weight.data.copy_(tensor)
                continue
            _, layer, _, *expert, matrix, key = name.split(".")
            for number in {*OWN} & {*map(int, expert)} if expert else OWN:
                own = tensor if expert else tensor[number]
                if key != "shape":
                    own = own.chunk(2, (matrix == "w2" and 1) or 0)[1]
                    raw.setdefault(int(layer), {})[matrix, key, number] = own.to(device)
                elif own.tolist() != [*SHAPES[matrix]]:
                    raise ValueError(f"{name} is wrong")
        for layer, own in raw.items():
            for key in sorted({key for _, key, _ in own}):
                w13 = torch.stack([torch.cat([own["w1", key, n], own["w3", key, n]]) for n in OWN])
                w2 = torch.stack([own["w2", key, n] for n in OWN])
                for name, tensor in {f"w13_{key}": w13, f"w2_{key}": w2}.items():
                    self.keep(layer, name, self.repack(name, tensor, layer))

    def keep(self, layer, name, tensor):
        if self.replaces or not hasattr(self.layers[layer], name):
            setattr(self.layers[layer], name, torch.nn.Parameter(tensor.contiguous(), False))
        else:
            getattr(self.layers[layer], name).data.copy_(tensor)


def follow(pair, weights, make, shares=(0.01, 0.01, 0.4, 0.01)):
    """Holds each version to a full load. Returns the routes, and what the loader got later."""
    rank, later = make(), set()
    for number, share in enumerate((0, *shares)):
        step(weights, share)
        if number == 2:  # a version that it skips, and whose changes the next partly undoes
            before = {name: tensor.clone() for name, tensor in weights.items()}
            step(weights, share)
            sent(pair, weights)
            weights |= dict([*before.items()][::2])
        rank.given.clear()
        sent(pair, weights).apply_to(rank, loader=rank.load)
        later |= {*rank.given} if number else set()
        assert not placement_of(rank).strayed
        (fresh := make()).load((name, tensor.clone()) for name, tensor in weights.items())
        ours, theirs = rank.state_dict(), fresh.state_dict()
        assert ours.keys() == theirs.keys()
        for name, tensor in ours.items():
            assert torch.equal(bits(tensor), bits(theirs[name])), (number, name)
    return placement_of(rank).routes, later


def interleaved(tensor, rows=1):
    """The gate's and the up projection's rows take turns."""
    experts, count, columns = tensor.shape
    halves = tensor.view(experts, 2, count // 2 // rows, rows, columns).flip(1)
    return halves.transpose(1, 2).reshape(tensor.shape)


def tiled(tensor, rows, columns):
    experts, n, k = tensor.shape
    tiles = tensor.reshape(experts, n // rows, rows, k // columns, columns)
    return tiles.permute(0, 3, 1, 2, 4).reshape(experts, k // columns, -1)


def shuffled(tensor, seed=0):
    order = torch.randperm(tensor.shape[1], generator=torch.Generator().manual_seed(seed))
    return bits(tensor)[:, order.to(tensor.device)].view(tensor.dtype)


def hopper(name, tensor, _):
    return interleaved(tensor, 32 if name.endswith("weight") else 1) if "13" in name else tensor


def blackwell(name, tensor, layer):
    """Shuffled rows in blocks; and scales that are padded to tiles of 128 by 4."""
    tensor = shuffled(hopper(name, bits(tensor).view(tensor.dtype), layer))
    if name.endswith("weight"):
        return tiled(bits(tensor), tensor.shape[1], 64)
    padded = torch.nn.functional.pad(tensor, (0, -tensor.shape[2] % 4, 0, -tensor.shape[1] % 128))
    experts, n, k = padded.shape
    return padded.view(experts, n // 128, 4, 32, k // 4, 4).permute(0, 1, 4, 3, 2, 5)


def marlin(name, tensor, _):
    """Nibbles from several rows and columns meet in each word."""
    if not name.endswith("weight"):
        return tiled(tensor.transpose(1, 2), 1, 8).flip(2)
    shifts = torch.arange(0, 32, 4, device=tensor.device, dtype=torch.int32)
    codes = (tensor.view(torch.int32)[..., None] >> shifts & 15).flatten(2).transpose(1, 2)
    words = tiled(codes, 16, 16).reshape(len(tensor), -1, 8, 32).transpose(2, 3)
    return (words[..., [0, 2, 4, 6, 1, 3, 5, 7]] << shifts).sum(-1, dtype=torch.int32)


def swizzled(name, tensor, _):
    """Each row's columns are mixed with its number, and the halves of each byte change places."""
    if not name.endswith("weight"):
        return tensor.transpose(1, 2)
    rows, columns = (torch.arange(n, device=tensor.device) for n in tensor.shape[1:])
    mixed = tensor[:, rows[:, None], columns ^ rows[:, None] % 8]
    return mixed << 4 | mixed >> 4


def widened(name, tensor, _):
    return tensor.float()


def by_an_operator(name, tensor, _):
    return torch.ops.pulsecast_experts.tile(tensor)


def by_numpy(name, tensor, _):
    return torch.from_numpy(np.flip(bits(tensor).cpu().numpy(), 1).copy()).to(tensor.device)


def by_address(name, tensor, _):
    """As a Triton kernel does it."""
    given, out = tensor.cpu(), torch.empty(tensor.shape, dtype=tensor.dtype)
    half, to, of = given.nbytes // 2, out.data_ptr(), given.data_ptr()
    ctypes.memmove(to, of + half, half)
    ctypes.memmove(to + half, of, half)
    return out.to(tensor.device)
