"""One vLLM worker's model: loading it as its start did, and making it compute.

It needs only torch and vLLM.
"""

import contextlib
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from pulsecast.integrations import MOVES_EXPERTS
from pulsecast.integrations.engines.worker.trial import (
    Tensors,
    Trial,
    UnfitError,
    Variants,
    are_as_at_start,
    together,
)

TRIAL_TOKENS = 16
_FINISH = "process_weights_after_loading"

workers: list[Any] = []  # of this process; a weight transfer engine is not told its own


class VllmModel:
    """A `LiveModel`. Call it from the worker's own thread."""

    def __init__(self, worker: Any, is_starting: bool) -> None:
        self._worker, self._is_as_started = worker, is_starting
        self.is_touched = self._is_loader_tested = False
        self.flaw: str | None = None
        self._reload = worker.reload_weights
        for method in ("reload_weights", "update_weights", "sleep"):
            if hasattr(worker, method):
                setattr(worker, method, self._watched(getattr(worker, method)))

    @staticmethod
    def of(worker: Any, is_starting: bool = False) -> "VllmModel":
        if "_pulsecast_model" not in vars(worker):
            worker._pulsecast_model = VllmModel(worker, is_starting)
        return worker._pulsecast_model  # type: ignore[no-any-return]

    @property
    def model(self) -> Any:
        return self._worker.get_model()

    @property
    def reads_folders(self) -> bool:
        """With another --load-format, such as dummy, its loader cannot read a version's folder."""
        return self._worker.load_config.load_format in ("auto", "safetensors")

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """As its file has it, without --hf-overrides; but a head is tied only if it really is.

        Some models have no head but their embeddings, and a pipeline has it on its last rank.
        """
        fields = {}
        with contextlib.suppress(OSError, ValueError):
            if folder := self._start_up_folder():
                fields = json.loads((folder / "config.json").read_bytes())
        is_tied = bool(self._tied_heads())
        if not any(type(layer).__name__.endswith("LMHead") for layer in self.model.modules()):
            is_tied = getattr(self._worker.model_config.hf_config, "tie_word_embeddings", False)
        return fields | {"tie_word_embeddings": is_tied}

    def load(self, tensors: Tensors) -> None:
        self._load(weights_iterator=iter(tensors))

    def load_folder(self, path: str) -> None:
        self._load(weights_path=path)

    def load_whole(self, variants: Variants, load: Callable[[], None]) -> None:
        """`load` gives the engine these tensors. The first time, its loader is put to the test."""
        trial = None if all(self.share(self._is_loader_tested)) else Trial(self)
        self._is_loader_tested = False
        with together(self):
            load()
        if trial:
            trial.test_loader(variants)
            with together(self):
                load()
            trial.require_version()
        self._is_loader_tested, self.is_touched = True, False

    def start_up_loader(self) -> Callable[[], None] | None:
        folder = self._start_up_folder() if self._is_as_started else None
        if folder is None or not self.reads_folders:
            return None
        is_same = are_as_at_start(folder, [*folder.glob("*.safetensors")])
        return functools.partial(self.load_folder, str(folder)) if is_same else None

    def run(self) -> None:
        """As vLLM does when it measures its memory, which touches no request and no cache."""
        runner, model = self._worker.model_runner, self.model
        tokens = min(TRIAL_TOKENS, self._worker.scheduler_config.max_num_batched_tokens)
        compiled = [m for m in model.modules() if getattr(m, "do_not_compile", None) is False]
        known = inspect.signature(runner._dummy_run).parameters  # which differ between its runners
        options = dict.fromkeys(known.keys() & {"is_profile", "skip_attn", "skip_eplb"}, True)
        for module in compiled:
            module.do_not_compile = True
        try:
            with torch.inference_mode():
                hidden = runner._dummy_run(tokens, **options)[1]
                if _groups().get_pp_group().is_last_rank and hasattr(model, "compute_logits"):
                    model.compute_logits(hidden)
        except torch.OutOfMemoryError:  # which may pass
            raise
        except Exception as error:
            raise UnfitError(
                f"the engine cannot be tested by its outputs: {error!r}; to leave the loading to "
                "vLLM alone, start it without the pulsecast plug-in (see VLLM_PLUGINS)"
            ) from error
        finally:
            for module in compiled:
                module.do_not_compile = False

    def share(self, value: Any) -> list[Any]:
        world = _groups().get_world_group()
        found = [value] * world.world_size
        if world.world_size > 1:
            torch.distributed.all_gather_object(found, value, world.cpu_group)
        return found

    def _load(self, **source: Any) -> None:
        if self._worker.parallel_config.enable_eplb:
            raise UnfitError(MOVES_EXPERTS)
        self.config  # noqa: B018, since a load by path makes vLLM forget its start-up folder
        self._is_as_started = False
        with _layer_by_layer(self.model), _repacking_experts(self.model):
            self._reload(**source)
        # A CPU kernel packs its own copy of a tied head, which a reload by layers passes over.
        for head in self._tied_heads():
            if type(head.quant_method).__name__ == "UnquantizedEmbeddingMethod":
                head.quant_method.process_weights_after_loading(head)

    def _tied_heads(self) -> list[Any]:
        owners: dict[int, Any] = {}
        return [
            layer
            for layer in self.model.modules()
            for weight in layer.parameters(recurse=False)
            if hasattr(layer, "num_embeddings") and owners.setdefault(id(weight), layer) != layer
        ]

    def _start_up_folder(self) -> Path | None:
        """A model that was named by its id is looked up in the cache, and never on the hub."""
        from huggingface_hub import try_to_load_from_cache

        settings = self._worker.model_config
        if Path(settings.model).is_dir():
            return Path(settings.model).absolute()
        with contextlib.suppress(ValueError):
            cache = self._worker.load_config.download_dir
            found = try_to_load_from_cache(settings.model, "config.json", cache, settings.revision)
            return Path(found).parent if isinstance(found, str) else None
        return None

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            transfer = getattr(self._worker.vllm_config.weight_transfer_config, "backend", None)
            is_harmless = {
                "sleep": kwargs.get("level", args[0] if args else 1) == 1,  # it keeps a copy
                "update_weights": transfer == "pulsecast",
            }.get(method.__name__)
            if not is_harmless:
                self.is_touched, self._is_as_started = True, False
            return method(*args, **kwargs)

        return call


def _groups() -> Any:
    from vllm.distributed import parallel_state

    return parallel_state


@contextlib.contextmanager
def _layer_by_layer(model: Any) -> Iterator[None]:
    """From 0.35 vLLM reloads a model that has this record directly, and then wants every tensor.

    It would also warn of each layer that is left out.
    """
    record = vars(model).pop("_ckpt_param_names", None)
    reload_log = logging.getLogger("vllm.model_executor.model_loader.reload")
    level = reload_log.level
    reload_log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        reload_log.setLevel(level)
        if record is not None:
            model._ckpt_param_names = record


@contextlib.contextmanager
def _repacking_experts(model: Any) -> Iterator[None]:
    """Around a reload. The CPU kernels of vLLM 0.32 to 0.35 pack experts only when they start.

    After a reload they would read plain weights as packed ones, and answer wrongly.
    """
    with contextlib.ExitStack() as undo:
        for layer in model.modules():
            method = getattr(layer, "quant_method", None)
            experts: Any = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
            if type(experts).__name__.endswith("CPUUnquantizedExperts"):
                finish = functools.partial(_finish_and_pack, method, experts)
                for owner, ours in ((method, finish), (experts, lambda _: None)):
                    setattr(owner, _FINISH, ours)  # the second, in case vLLM packs them itself
                    undo.callback(delattr, owner, _FINISH)
        yield


def _finish_and_pack(method: Any, experts: Any, layer: Any) -> None:
    for owner in (method, experts):
        getattr(type(owner), _FINISH)(owner, layer)
