"""Turning whatever a trainer hands over into weights and files to publish."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import SINGLE_FILE, Listing
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.table import Bytes, Weights
from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import capture, modules
from pulsecast.node.tensors.casting import Cast, CastCheckpoint, bytes_in

Transform: TypeAlias = Callable[[str, Any], Iterable[tuple[str, Any]]]

log = logging.getLogger("pulsecast")


class SourceReader:
    def __init__(
        self,
        dtype: object,
        keep_fp32: Sequence[str],
        transform: Transform | None,
        merge_adapter: bool,
        tokenizer: Any,
        files: Mapping[str, bytes],
    ) -> None:
        self._cast = None if dtype is None else Cast(dtype, keep_fp32)
        self._transform, self._merge_adapter = transform, merge_adapter
        self._files = Listing(
            (modules.saved_files(tokenizer) if tokenizer else {}) | dict(files)
        ).contents
        self._model_files: tuple[int, dict[str, bytes]] = (0, {})
        self._has_advised = self._has_pointed = False

    def of_checkpoint(self, checkpoint: Checkpoint) -> tuple[Weights, Listing]:
        if self._transform:
            raise NodeError("a transform works on tensors; load the checkpoint and publish those")
        weights = CastCheckpoint(checkpoint, self._cast) if self._cast else checkpoint
        self._advise(weights)
        if all("/" in name for name in weights.listing.headers) and not self._has_pointed:
            self._has_pointed = True
            folders = sorted({name.rpartition("/")[0] for name in weights.listing.headers})
            log.warning("the weights are in %s, so workers load current/%s", folders, folders[0])
        return weights, weights.listing

    def of_tensors(
        self, source: Any, spare: Callable[[], dict[str, Bytes]]
    ) -> tuple[Weights, Listing]:
        """`spare` is called only once the source has been checked as far as it can be."""
        files, cast, file_name = self._files, self._cast, SINGLE_FILE
        if modules.is_module(source):
            model = modules.unwrap(source)
            if self._model_files[0] != id(model):
                self._model_files = id(model), modules.side_files(model, self._merge_adapter)
            files = self._model_files[1] | files
            cast = cast and Cast(
                cast.target, [*cast.keep_fp32, *modules.fp32_patterns(model, cast.target)]
            )
            if modules.is_peft(model) and not self._merge_adapter:
                file_name = modules.ADAPTER_FILE
            source = modules.checkpoint_tensors(model, self._merge_adapter)
        elif isinstance(source, Mapping):
            arrays = ArrayWeights(source)
            source = [(n, t.array) for n, t in arrays.tensors.items() if n not in arrays.ties]
        pairs = capture.as_pairs(source)
        if transform := self._transform:
            pairs = (pair for name, tensor in pairs for pair in transform(name, tensor))
        captured = capture.capture(pairs, cast, spare)
        if not captured.layout.tensors:
            raise NodeError("there are no tensors to publish")
        if cast and "config.json" in files:
            files = files | {"config.json": cast.config(files["config.json"])}
        self._advise(captured)
        return captured, Listing.for_layout(captured.layout, files, file_name)

    def _advise(self, weights: Weights) -> None:
        layout = weights.layout
        is_wide = 2 * bytes_in(layout, "F32") > layout.size_bytes > 1 << 20
        if is_wide and not self._cast and not self._has_advised:
            self._has_advised = True
            log.warning(
                "these weights are fp32, most of which change at each step. If workers serve "
                "bf16, --dtype bfloat16 halves snapshots and makes patches about 100x smaller"
            )
