"""Small models and checkpoint folders for tests, written by the real safetensors library."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

BF16 = ml_dtypes.bfloat16


class Trainee:
    """fp32 master weights that drift, so that about 1% of the bf16 weights change each step."""

    def __init__(self, seed=0, rows=512, layers=3):
        self.rng = np.random.default_rng(seed)
        shapes = {"embed.weight": (rows, 384), "norm.weight": (384,)}
        for layer in range(layers):
            shapes[f"layers.{layer}.weight"] = (rows, 320)
            shapes[f"layers.{layer}.bias"] = (320,)
        self.master = {
            name: self.rng.standard_normal(shape, np.float32) * 0.1
            for name, shape in shapes.items()
        }

    def weights(self):
        return {name: array.astype(BF16) for name, array in self.master.items()}

    def step(self, rate=1e-6):
        for array in self.master.values():
            array += self.rng.standard_normal(array.shape, np.float32) * rate
        return self.weights()


def copy_of(weights):
    return {name: array.copy() for name, array in weights.items()}


def bits(weights):
    """Something that compares equal only if names, dtypes, shapes and bit patterns all do."""
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in weights.items()}


def save(weights, folder, shards=1, config=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "test"}))
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder
    names = {
        name: f"model-{index % shards + 1:05d}-of-{shards:05d}.safetensors"
        for index, name in enumerate(weights)
    }
    for shard in set(names.values()):
        save_file({n: weights[n] for n in weights if names[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def files_of(folder):
    folder = folder.resolve()
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
