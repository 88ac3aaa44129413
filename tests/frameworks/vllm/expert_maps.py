"""A worker extension whose import lets vLLM's CPU build be expert parallel.

Its kernel ignores which experts a rank has, and so crashes at the first token for another rank's.
"""

from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


def apply(experts, **given):
    own = given["expert_map"][given["topk_ids"].long()]
    given["topk_weights"] = given["topk_weights"] * (own >= 0)
    given["topk_ids"] = own.clamp(min=0).to(given["topk_ids"].dtype)
    _apply(experts, **given)


CPUUnquantizedExperts.apply = apply


class ExpertMaps:
    pass
