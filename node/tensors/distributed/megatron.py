"""A megatron-core model as slices of Hugging Face's tensors, by Megatron-Bridge's own converters.

Bridge's export runs once, on stand-ins (`tracing.py`), which shows where each of this rank's
parameters lands. A parameter whose converter computes, as merging an adapter does, goes through
that converter at every version, and is gathered within its pipeline stage.
"""

import copy
import dataclasses
import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import configs
from pulsecast.node.tensors.distributed.chunks import Slice
from pulsecast.node.tensors.distributed.tracing import Traced
from pulsecast.node.tensors.read.saving import saved_files

log = logging.getLogger("pulsecast")


class MegatronExport:
    """One model's export. Making it and `tensors` are collectives on Megatron's own groups."""

    def __init__(self, chunks: Sequence[Any], bridge: Any, files: Mapping[str, bytes]) -> None:
        from megatron.core.utils import unwrap_model

        self._chunks = unwrap_model(list(chunks))
        named = getattr(self._chunks[0].config, "hf_model_id", None)
        bridge = _bridge_for(bridge, files.get("config.json"), named)
        # One converter serves for good, since a new one asks the other stages for their names.
        self._converter, self._pretrained = bridge._model_bridge, bridge.hf_pretrained
        if not hasattr(self._converter, "_should_emit_hf_passthrough"):
            raise NodeError(
                "this Megatron-Bridge cannot export a stage alone; install 0.8 or later"
            )
        tasks = self._converter.build_conversion_tasks(self._pretrained, self._chunks)
        own = (task for task in tasks if task.param_weight is not None)
        self._tasks = {task.global_param_name: task for task in own}
        self._traced_for: object = None
        self._moved, self._constants = dict[str, Traced](), dict[str, Any]()
        self._computed: list[str] = []
        self.files = saved_files(self._save_config)

    def tensors(self) -> dict[str, Any]:
        """This rank's part of the checkpoint."""
        from megatron.bridge.models.conversion.utils import get_module_and_param_from_name

        live = {
            name: get_module_and_param_from_name(self._chunks, task.param_name, task.vp_stage)[1]
            for name, task in self._tasks.items()
        }
        forms = [(type(each), each.dtype, each.shape, each.stride()) for each in live.values()]
        if forms != self._traced_for:
            self._trace(live)
            self._traced_for = forms
        # Other ranks are about to gather, so an error has to wait until they have.
        freed = [name for name, tensor in live.items() if _is_freed(tensor)]
        given = {n: torch.empty_like(live[n]) if n in freed else live[n] for n in self._computed}
        computed = dict(_shared_out(self._export(given))) if given else {}
        if freed:
            raise NodeError(f"{freed[0]!r} has been offloaded; load the model back first")
        found = {name: traced.slices(live) for name, traced in self._moved.items()}
        return self._constants | found | computed

    def _trace(self, live: Mapping[str, Any]) -> None:
        stand_ins = {}
        for name, tensor in live.items():
            made = Traced.of(name, Slice(tensor, (0,) * tensor.ndim, tensor.shape))
            stand_ins[name] = made
            made.pieces = made.pieces if _is_plain(tensor) else None
            made.__dict__.update(vars(tensor) | vars(made))  # Megatron notes its sharding there
        try:
            with torch.inference_mode(False):
                found = dict(self._export(stand_ins))
            traced = {name: each for name, each in found.items() if isinstance(each, Traced)}
            computed = {s for each in traced.values() if each.pieces is None for s in each.sources}
        except Exception as error:  # a converter may do anything with its tensors
            log.warning("cannot follow Megatron-Bridge's converters: %r", error)
            found, traced, computed = {}, {}, set(live)
        self._computed = [name for name in live if name in computed]
        self._moved = {n: t for n, t in traced.items() if t.pieces and not t.sources & computed}
        self._constants = {name: each for name, each in found.items() if name not in traced}
        if large := [name for name in self._computed if live[name].ndim > 1]:
            log.warning("%d weights are gathered to be converted, such as %r", len(large), large[0])

    def _export(self, weights: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        tasks = [dataclasses.replace(self._tasks[n], param_weight=w) for n, w in weights.items()]
        how = {"cpu": False, "show_progress": False, "current_pp_stage_only": True}
        yield from self._converter.stream_weights_megatron_to_hf(
            self._chunks, self._pretrained, conversion_tasks=tasks, **how
        )

    def _save_config(self, folder: str) -> None:
        config = copy.deepcopy(getattr(self._pretrained, "config", self._pretrained))
        vars(config).pop("quantization_config", None)  # of the checkpoint that training began from
        config.dtype = self._chunks[0].config.params_dtype
        config.save_pretrained(folder)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _is_freed(tensor: Any) -> bool:
    return bool(_is_plain(tensor) and tensor.numel() and not tensor.untyped_storage().nbytes())


def _shared_out(pairs: Any) -> Iterator[tuple[str, Any]]:
    """Every rank of a stage is shown each whole tensor in turn, and one keeps it."""
    from megatron.core import parallel_state

    for name, tensor in pairs:
        stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        if zlib.crc32(name.encode()) % stage.size() == stage.rank():
            yield name, tensor


def _bridge_for(given: Any, config: bytes | None, named: str | None) -> Any:
    try:
        from megatron.bridge import AutoBridge
        from transformers import AutoConfig
    except ImportError as error:
        raise NodeError(f"a Megatron model needs megatron-bridge for its names: {error}") from error
    if given is None and config:
        return AutoBridge.from_hf_config(AutoConfig.for_model(**configs.parse(config)))
    if (given := named if given is None else given) is None:
        raise NodeError(
            "a Megatron model does not say which Hugging Face model it is; give the publisher "
            "bridge=, with your AutoBridge or that model's folder"
        )
    if isinstance(given, str | os.PathLike):
        return AutoBridge.from_hf_pretrained(os.fspath(given))
    return given
