"""Turning whatever a trainer hands over into weights and files to publish."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pulsecast.codec.files import trainers
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import SINGLE_FILE, SINGLE_INDEX, Listing, describes_shards
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import Layout
from pulsecast.codec.model.table import Weights
from pulsecast.codec.patch.host_copy import HostCopy
from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import blueprint, modules
from pulsecast.node.tensors.read import saving, stillness
from pulsecast.node.tensors.read.capture import Capture, Untier, holds_all
from pulsecast.node.tensors.read.casting import Cast, CastCheckpoint, bytes_in

Transform: TypeAlias = Callable[[str, Any], Iterable[tuple[str, Any]]]

log = logging.getLogger("pulsecast")


class SourceReader:
    """A publisher's settings for reading its sources: the cast, the transform and extra files.

    Its methods block, and may be called from any thread but the node's own.
    """

    def __init__(
        self,
        dtype: object,
        keep_fp32: Sequence[str],
        transform: Transform | None,
        merge_adapter: bool,
        tokenizer: Any,
        files: Mapping[str, bytes],
    ) -> None:
        self.cast = None if dtype is None else Cast(dtype, keep_fp32)
        self.transform, self.merge_adapter = transform, merge_adapter
        self._tokenizer, self.plain_files = tokenizer, dict(files)
        self._remembered: dict[str, tuple[object, Any]] = {}
        self._has_advised = False
        Listing(self.given_files())  # so that a bad name is refused at once

    def given_files(self) -> dict[str, bytes]:
        """The tokenizer as it is now, and the user's own files."""
        if (tokenizer := self._tokenizer) is None:
            return self.plain_files
        settings = saving.tokenizer_settings(tokenizer)
        saved = self.recall(
            "tokenizer", settings, lambda: saving.saved_files(tokenizer.save_pretrained)
        )
        return {**saved, **self.plain_files}

    def recall(self, what: str, key: object, work_out: Callable[[], Any]) -> Any:
        """The last answer for `what`, unless its `key` has changed since."""
        if what not in self._remembered or self._remembered[what][0] != key:
            self._remembered[what] = key, work_out()
        return self._remembered[what][1]

    def cast_for(self, files: Mapping[str, bytes]) -> Cast | None:
        """The cast, sparing what the class named in `config.json` keeps in fp32."""
        cast, config = self.cast, files.get("config.json")
        if cast is None or config is None or cast.target == "F32":
            return cast
        return cast.keeping(
            self.recall("config", config, lambda: blueprint.fp32_names_for(config, cast.target))
        )

    def cast_of(self, saved: saving.SavedModule) -> Cast | None:
        """The cast, sparing what this model keeps in fp32."""
        if (cast := self.cast) is None:
            return None
        model, state, target = saved.model, saved.state, cast.target
        key = type(model), blueprint.fp32_pattern(model, target), [*state]
        return cast.keeping(
            self.recall("fp32", key, lambda: blueprint.fp32_names(model, state, target))
        )

    def files_of(self, saved: saving.SavedModule) -> dict[str, bytes]:
        files: dict[str, bytes] = self.recall("model", saved.settings(), saved.side_files)
        return files

    def listing_for(self, layout: Layout, files: dict[str, bytes], file_name: str) -> Listing:
        """The folder that these tensors are published as. Raises if they are no whole model."""
        if not layout.tensors:
            raise NodeError("there are no tensors to publish")

        def work_out() -> Listing:
            trainers.check_placeholders(layout)
            self.advise(layout)
            return Listing.for_layout(layout, self.corrected(files), file_name)

        listing: Listing = self.recall("listing", (layout.hash, dict(files), file_name), work_out)
        return listing

    def of_checkpoint(self, checkpoint: Checkpoint) -> tuple[Weights, Listing]:
        if self.transform:
            raise NodeError("a transform works on tensors; load the checkpoint and publish those")
        given = {n: data for n, data in self.given_files().items() if not describes_shards(n)}
        weights: Checkpoint | CastCheckpoint = checkpoint
        if cast := self.cast:
            if cast.changes(checkpoint.layout) and bytes_in(checkpoint.layout, "F32"):
                cast = self.cast_for(given | checkpoint.listing.contents) or cast
            weights = CastCheckpoint(checkpoint, cast)
        self.advise(weights.layout)
        listing = weights.listing
        if trainers.lacks_index(listing):
            given[SINGLE_INDEX] = trainers.index_for(listing)
        if given := {n: data for n, data in given.items() if n not in listing.contents}:
            listing = Listing(listing.contents | self.corrected(given))
        return weights, listing

    def corrected(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """These files, with the config naming the dtype of the cast."""
        if self.cast and "config.json" in files:
            return files | {"config.json": self.cast.config(files["config.json"])}
        return files

    def advise(self, layout: Layout) -> None:
        is_wide = 2 * bytes_in(layout, "F32") > layout.size_bytes > 1 << 20
        if is_wide and not self.cast and not self._has_advised:
            self._has_advised = True
            log.warning(
                "these weights are fp32, most of which change at each step. If workers serve "
                "bf16, --dtype bfloat16 halves snapshots and makes patches about 100x smaller"
            )


class TensorSource:
    """One version that is being read from modules and tensors, on the trainer's thread."""

    def __init__(self, reader: SourceReader, host: HostCopy | None, threads: int) -> None:
        self._reader, self._capture, self._untier = reader, Capture(host, threads), Untier()
        self._given_files = reader.given_files()
        self._model_files: dict[str, bytes] = {}
        self._file_name, self._threads = SINGLE_FILE, threads
        self._steps = stillness.StepWatch()

    def add(self, source: Any) -> None:
        """Take a module, a mapping or (name, tensor) pairs."""
        reader, is_whole = self._reader, modules.is_module(source) or holds_all(source)
        pairs: Iterable[tuple[str, Any]]
        live: Mapping[Any, Any] = {}
        if modules.is_module(source):
            saved = saving.SavedModule(source, reader.merge_adapter)
            self._model_files, self._file_name = reader.files_of(saved), saved.file_name
            cast, pairs, live = reader.cast_of(saved), saved.tensors(), saved.sources
        else:
            cast, pairs = reader.cast_for(self._given_files), self._untier.pairs(source)
            if is_whole:
                live = dict(pairs := list(pairs))
        with stillness.standing_still(live, self._threads) as sums:
            pairs = self._steps.through(pairs, live, sums)
            if transform := reader.transform:  # which may refill a buffer of its own
                pairs = (pair for name, array in pairs for pair in transform(name, array))
            tensors = ((Tensor(*pair), cast) for pair in pairs)
            self._capture.add(tensors, are_lasting=is_whole and not transform)

    def finish(self) -> tuple[Weights, Listing]:
        self._steps.finish()
        weights = self._capture.finish()
        files = self._model_files | self._given_files
        return weights, self._reader.listing_for(weights.layout, files, self._file_name)
