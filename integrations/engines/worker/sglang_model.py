"""One SGLang rank's model: loading it as its start did, and making it compute.

It needs only torch and SGLang.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.layers.layer_boundary.residual.stream import ResidualStream
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.model_loader.loader import DefaultModelLoader, loaded_checkpoint_files
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import safetensors_weights_iterator

from pulsecast.integrations.engines.worker.outputs import Outputs
from pulsecast.integrations.engines.worker.trial import (
    Tensors,
    UnfitError,
    are_as_at_start,
    together,
)

TRIAL_TOKENS = 16


class SglangModel:
    """A `LiveModel`. Call it from the scheduler's own thread."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._is_as_started = runner, True
        self.is_touched = False
        self.flaw: str | None = None
        settings = runner.model_config
        found = loaded_checkpoint_files(settings.model_path, settings.revision)
        self._folder = found[0] if found else settings.model_path
        self._files: list[str] = list(found[1]) if found else []
        self._captured = self._addresses()

    @property
    def model(self) -> Any:
        return self._runner.model

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """As its file has it, without overrides; but a head that is the embeddings is tied."""
        fields, weights = {}, dict(self.model.named_parameters(remove_duplicate=False))
        with contextlib.suppress(OSError, ValueError):
            fields = json.loads(Path(self._folder, "config.json").read_bytes())
        head = weights.pop("lm_head.weight", None)
        is_tied = any(weight is head and "embed" in name for name, weight in weights.items())
        return fields | {"tie_word_embeddings": True} if is_tied else fields

    def touch(self) -> None:
        self.is_touched, self._is_as_started = True, False

    def load(self, tensors: Tensors) -> None:
        """SGLang finishes every layer after each load, so it may repack one that got no tensor.

        The placement sees that by its checksums, and then gives the loader all or nothing.
        """
        runner, self._is_as_started = self._runner, False
        with runner.weight_update_scope(), set_default_torch_dtype(runner.model_config.dtype):
            runner.weight_updater.begin_weight_update()
            DefaultModelLoader.load_weights_only(
                self.model, _in_turn(tensors), torch.device(runner.device), validate_complete=False
            )
            if error := runner.weight_updater.end_weight_update(run_post_load=False):
                raise RuntimeError(error)
        if moved := self._captured and self._captured - self._addresses():  # no dummy pass shows it
            self.flaw = (
                f"a load moves {min(moved)[0]!r}, and its graphs would read the old memory; "
                "restart it with --disable-cuda-graph"
            )
            raise UnfitError(self.flaw)

    def start_up_loader(self) -> Callable[[], None] | None:
        files, folder = self._files, Path(self._folder).absolute()
        if not (self._is_as_started and files and files[0].endswith(".safetensors")):
            return None
        is_same = are_as_at_start(folder, files)
        return (lambda: self.load(safetensors_weights_iterator(files))) if is_same else None

    def run(self) -> None:
        """As SGLang does when it tunes its kernels. It spoils the cache, which a load clears."""
        runner = self._runner
        tokens = min(TRIAL_TOKENS, runner.max_running_requests)
        with torch.inference_mode(), runner.model_context(), _open_to_a_trial(runner):
            buffers = runner.eager_runner._alloc_dummy_decode_buffers(tokens)
            for numbers in (buffers.input_ids, buffers.out_cache_loc):  # one slot would be a race
                numbers.copy_(torch.arange(len(numbers)))
            runner.eager_runner._dummy_run(tokens, buffers=buffers)

    def share(self, value: Any) -> list[Any]:
        return list(control_request_all_gather_object(value))

    def why_untestable(self) -> str | None:
        """Why nothing can be proven by its outputs, or None. Call it on every rank."""
        try:
            with together(self):
                if Outputs(self.model, self.run).differing(Outputs(self.model, self.run)):
                    raise RuntimeError("the same pass gives different outputs")
        except torch.OutOfMemoryError:  # which may pass
            raise
        except Exception as error:
            return f"it cannot be tested by its outputs: {error!r}"
        return None

    def _addresses(self) -> set[tuple[str, int]]:
        """Of the parameters, if captured graphs read them there."""
        runner = self._runner
        graphs = runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner
        if all(each is None or each is runner.eager_runner for each in graphs):
            return set()
        return {(name, weight.data_ptr()) for name, weight in self.model.named_parameters()}


def _in_turn(tensors: Tensors) -> Tensors:
    """Some models load on a pool of threads, where nothing is recorded, unless they see this."""
    for name, tensor in tensors:
        tensor._sglang_runai_streamer_tensor = True
        yield name, tensor


@contextlib.contextmanager
def _open_to_a_trial(runner: Any) -> Iterator[None]:
    """Around a dummy pass, in which `Outputs` sees and replaces what passes between modules."""
    with contextlib.ExitStack() as undo:
        # It would object that a layer's input is not the very tensor that the last one gave.
        undo.enter_context(mock.patch.object(ResidualStream, "check", lambda *_: None))
        for module in runner.model.modules():
            if isinstance(module, LogitsProcessor):  # whose record would hide the head's output
                undo.enter_context(module.register_forward_hook(_logits, prepend=True))
        try:  # a dummy request is as long as a graph's padding
            runner.attn_backend.get_cuda_graph_seq_len_fill_value()
        except NotImplementedError:
            padding = runner.attn_backend, "get_cuda_graph_seq_len_fill_value"
            undo.enter_context(mock.patch.object(*padding, lambda: 1))
        yield


def _logits(_: Any, __: Any, output: Any) -> Any:
    return output.next_token_logits
