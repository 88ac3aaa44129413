"""A worker extension whose import keeps vLLM's CPU build from packing its linear weights."""

from vllm import _custom_ops
from vllm.model_executor.layers import utils

_custom_ops._supports_onednn = False
utils.check_cpu_sgl_kernel = lambda *_: False


class Plain:
    pass
