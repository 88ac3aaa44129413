"""Runs inside vLLM: its sparse loader, for `engine.py` to time against our dense route."""

import torch
from vllm.model_executor.model_loader import checkpoint_weight_patch as loader

from pulsecast.integrations import vllm


class WorkerExtension(vllm.WorkerExtension):
    def load_sparse(self, path: str) -> None:
        patches = [
            loader.CheckpointWeightPatch(name, shape, values.dtype, values, indices)
            for name, (shape, indices, values) in torch.load(path).items()
        ]
        model = self.model_runner.get_model()
        loader.load_checkpoint_weight_patches(model, patches, validate_unique_indices=False)
