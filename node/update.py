"""A version that has arrived, and ways to get it into an engine."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.arrays import Tensor, to_numpy
from pulsecast.codec.errors import CheckpointError
from pulsecast.node import modules
from pulsecast.node.store.held import Held


class Update:
    """One verified version. It stays usable after later ones have arrived."""

    def __init__(self, held: Held) -> None:
        self._held = held
        manifest = held.version.manifest
        self.step: int = manifest.step
        self.hash: str = manifest.result.hex()
        self.sequence: int = manifest.sequence
        self.folder: Path | None = held.folder

    def __repr__(self) -> str:
        return f"Update(step={self.step}, hash={self.hash[:12]!r})"

    def weights(self) -> dict[str, NDArray[Any]]:
        """A copy of every tensor, as numpy arrays."""
        layout = self._held.layout
        buffers = {name: np.empty(size, np.uint8) for name, size in layout.sizes.items()}
        self._fill(buffers)
        return {name: to_numpy(spec, buffers[name]) for name, spec in layout.tensors.items()}

    def apply_to(self, model: Any) -> None:
        """Change a torch module, or a mapping of tensors, in place."""
        arrays = modules.checkpoint_tensors(model) if modules.is_module(model) else model
        tensors = {}
        for name, spec in self._held.layout.tensors.items():
            if name not in arrays:
                raise CheckpointError(f"the model has no tensor {name!r}")
            tensors[name] = tensor = Tensor(name, arrays[name])
            if tensor.spec != spec:
                raise CheckpointError(f"{name!r} is {tensor.spec[1:]} here, but {spec[1:]} there")
            tensor.check_writable()
        self._fill({name: tensor.data for name, tensor in tensors.items()})
        for tensor in tensors.values():
            tensor.flush()

    def _fill(self, buffers: dict[str, Any]) -> None:
        for block in self._held.layout.blocks:
            data, offset = self._held.read(block), 0
            for name, start, size in block.segments:
                buffers[name][start : start + size] = data[offset : offset + size]
                offset += size
