"""The functions with which vLLM repacks experts for GPUs, as far as they run without one."""

from functools import partial

import pytest
import torch
from vllm.model_executor.layers.quantization.utils import (
    flashinfer_fp4_moe,
    flashinfer_utils,
    marlin_utils,
)
from vllm.model_executor.layers.quantization.utils import marlin_utils_test as marlin

from tests.node.tensors.experts import Rank, checkpoint, follow


def swapped(name, tensor, _):
    return flashinfer_utils.swap_w13_to_w31(tensor) if "13" in name else tensor


def by_marlin(name, tensor, _):
    def one(expert):
        if not name.endswith("weight"):
            size_n, groups = expert.shape
            return marlin_utils.marlin_permute_scales(expert.T, 32 * groups, size_n, 32)
        codes = (expert[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1).T.int()
        return marlin.marlin_weights(codes, *codes.shape, 4, marlin.get_weight_perm(4))

    return torch.stack([*map(one, tensor)])


def for_cutedsl(name, tensor, _):
    if "13" not in name:
        return tensor
    tensor = flashinfer_fp4_moe.reorder_w1w3_to_w3w1(tensor, torch.zeros_like(tensor))[0]
    return flashinfer_fp4_moe.interleave_linear_and_gate(tensor, 64, 1)


@pytest.mark.parametrize(
    ("form", "repack"),
    [("bf16", swapped), ("fp8", swapped), ("fp4", for_cutedsl), ("int4", by_marlin)],
)
def test_they_are_learned(pair, form, repack):
    routes, given_later = follow(pair, checkpoint(form), partial(Rank, repack))
    assert not given_later
    assert routes["layers.1.experts.3.w3.weight"] == "in place, repacked"
