"""Turning whatever a trainer hands over into weights and files to publish."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from pulsecast.codec.collector import collector_paused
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
from pulsecast.node.tensors.read.cast_checkpoint import CastCheckpoint, CastPlan, described
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.node.tensors.read.freezing import Frozen, can_freeze

if TYPE_CHECKING:
    from pulsecast.node.tensors.read.quantize.schemes import Quantization, Recipes
    from pulsecast.node.tensors.read.quantize.stream import QuantizedStream

Transform: TypeAlias = Callable[[str, Any], Iterable[tuple[str, Any]]]

_Pairs: TypeAlias = Iterable[tuple[str, Any]]
# The cast, the tensors, all that they are read from if that exists at once, and their module.
_Opened: TypeAlias = tuple[Cast | None, _Pairs, Mapping[str, Any], saving.SavedModule | None]

log = logging.getLogger("pulsecast")


class SourceReader:
    """A publisher's settings for reading its sources: the cast, the quantisation and extra files.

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
        quantize: object = None,
        keep_unquantized: Sequence[str] = (),
    ) -> None:
        self.quantization = _quantization(quantize, keep_unquantized)
        self.cast = None if dtype is None else Cast(dtype, keep_fp32)
        self.transform, self.merge_adapter = transform, merge_adapter
        self._tokenizer, self.plain_files = tokenizer, dict(files)
        self._remembered: dict[str, tuple[object, Any]] = {}
        self._has_advised = False
        self._last_files: dict[str, bytes] | None = None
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
        if (known := self._remembered.get(what)) is None or known[0] != key:
            self._remembered[what] = known = key, work_out()
        return known[1]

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

    def note_files(self, files: dict[str, bytes]) -> bool:
        """Returns whether they are as before.

        A new config has a model built from it, which must not happen beside a training step.
        """
        before, self._last_files = self._last_files, files
        return before == files

    def recipes_for(self, files: dict[str, bytes]) -> "Recipes | None":
        if (quantization := self.quantization) is None:
            return None
        from pulsecast.node.tensors.read.quantize.schemes import Recipes

        config = self.corrected(files).get("config.json")
        recipes: Recipes = self.recall("recipes", config, lambda: Recipes(quantization, config))
        return recipes

    def listing_for(self, layout: Layout, files: dict[str, bytes], file_name: str) -> Listing:
        """The folder that these tensors are published as. Raises if they are no whole model."""
        if not layout.tensors:
            raise NodeError("there are no tensors to publish")

        def work_out() -> Listing:
            trainers.check_placeholders(layout)
            self.advise(layout)
            listing = Listing.for_layout(layout, self.corrected(files), file_name)
            return recipes.listing(listing) if (recipes := self.recipes_for(files)) else listing

        listing: Listing = self.recall("listing", (layout.hash, dict(files), file_name), work_out)
        return listing

    def of_checkpoint(self, checkpoint: Checkpoint) -> tuple[Weights, Listing]:
        if self.transform:
            raise NodeError("a transform works on tensors; load the checkpoint and publish those")
        given = {n: data for n, data in self.given_files().items() if not describes_shards(n)}
        weights: Checkpoint | CastCheckpoint = checkpoint
        if cast := self.cast:
            key = described(checkpoint.listing), given.get("config.json")
            plan = self.recall(
                "cast", key, lambda: self._plan_cast(cast, checkpoint.listing, given)
            )
            weights = CastCheckpoint(checkpoint, plan)
        self.advise(weights.layout)
        listing = weights.listing
        if trainers.lacks_index(listing):
            given[SINGLE_INDEX] = trainers.index_for(listing)
        if given := {n: data for n, data in given.items() if n not in listing.contents}:
            listing = Listing(listing.contents | self.corrected(given))
        recipes = self.recipes_for(listing.contents)
        if recipes is None or recipes.is_done(listing):  # as one that is rolled back to may be
            return weights, listing
        from pulsecast.node.tensors.read.quantize.checkpoint import QuantizedCheckpoint

        quantized = QuantizedCheckpoint(weights, listing, recipes)
        return quantized, quantized.listing

    def _plan_cast(self, cast: Cast, listing: Listing, given: dict[str, bytes]) -> CastPlan:
        if cast.changes(listing.layout) and listing.layout.bytes_by_dtype["F32"]:
            cast = self.cast_for(given | listing.contents) or cast
        return CastPlan(listing, cast)

    def corrected(self, files: dict[str, bytes]) -> dict[str, bytes]:
        """These files, with the config naming the dtype of the cast."""
        if self.cast and "config.json" in files:
            return files | {"config.json": self.cast.config(files["config.json"])}
        return files

    def advise(self, layout: Layout) -> None:
        is_wide = 2 * layout.bytes_by_dtype["F32"] > layout.size_bytes > 1 << 20
        if is_wide and not (self.cast or self.quantization or self._has_advised):
            self._has_advised = True
            log.warning(
                "these weights are fp32, most of which change at each step. If workers serve "
                "bf16, --dtype bfloat16 halves snapshots and makes patches about 100x smaller"
            )


def _quantization(wanted: object, keep: Sequence[str]) -> "Quantization | None":
    if wanted is None:
        if keep:
            raise NodeError("keep_unquantized needs a scheme in quantize")
        return None
    try:
        from pulsecast.node.tensors.read.quantize.schemes import Quantization
    except ImportError as error:
        raise NodeError(
            f"quantising needs torch and compressed-tensors 0.17 or later ({error}); install "
            "pulsecast's extra `quantize`"
        ) from error
    return Quantization(wanted, keep)


class TensorSource:
    """One version that is being read from modules and tensors, by one thread at a time."""

    def __init__(self, reader: SourceReader, host: HostCopy | None, threads: int) -> None:
        self._reader, self._capture, self._untier = reader, Capture(host, threads), Untier()
        self._files = reader.given_files()
        self._given_files, self._file_name, self._threads = self._files, SINGLE_FILE, threads
        self._steps: stillness.StepWatch | None = None
        self._stream: QuantizedStream | None = None

    def add(self, source: Any) -> None:
        """Take a module, a mapping or (name, tensor) pairs."""
        self._take(*self._open(source))

    def add_later(self, source: Any) -> tuple[Frozen[str], Callable[[], None]] | None:
        """`add`, as a call for another thread. If that cannot be, it is done now."""
        opened = cast, pairs, live, saved = self._open(source)
        is_plain = live and not self._reader.merge_adapter and can_freeze(live)
        is_plain = is_plain and not (
            isinstance(pairs, list) and len(pairs) > len(live)
        )  # a name twice
        if not (is_plain and self._reader.note_files(self._files)):
            self._take(*opened)
            return None
        frozen = Frozen(live)
        if saved:
            saved.frozen = frozen

        def read() -> None:
            self._convert(pairs if saved else ((n, frozen.read(n)) for n in live), cast, True)
            frozen.check()

        return frozen, read

    def finish(self) -> tuple[Weights, Listing]:
        if self._steps:
            self._steps.finish()
        if self._stream:
            self._capture.add(self._stream.rest(), are_lasting=True)
        weights = self._capture.finish()
        layout = Layout.of(tuple(self._stream.specs.values())) if self._stream else weights.layout
        self._reader.note_files(self._files)
        return weights, self._reader.listing_for(layout, self._files, self._file_name)

    @collector_paused()
    def _open(self, source: Any) -> _Opened:
        reader = self._reader
        if modules.is_megatron(source[0] if isinstance(source, list) and source else source):
            raise NodeError("give a Megatron model to a `ShardedPublisher`, even on one rank")
        if modules.is_module(source):
            saved = saving.SavedModule(source, reader.merge_adapter)
            self._files, self._file_name = (
                reader.files_of(saved) | self._given_files,
                saved.file_name,
            )
            return reader.cast_of(saved), saved.tensors(), saved.sources, saved
        cast, pairs = reader.cast_for(self._given_files), self._untier.pairs(source)
        if not holds_all(source):
            return cast, pairs, {}, None
        return cast, (listed := list(pairs)), dict(listed), None

    def _take(self, cast: Cast | None, pairs: _Pairs, live: Mapping[str, Any], _: object) -> None:
        self._steps = self._steps or stillness.StepWatch()
        with stillness.standing_still(live, self._threads) as sums:
            self._convert(self._steps.through(pairs, live, sums), cast, bool(live))

    def _convert(self, pairs: _Pairs, cast: Cast | None, are_lasting: bool) -> None:
        if transform := self._reader.transform:  # which may refill a buffer of its own
            pairs = (pair for name, array in pairs for pair in transform(name, array))
        tensors = (Tensor(*pair) for pair in pairs)
        converted: Iterable[tuple[Tensor, Cast | None]] = ((tensor, cast) for tensor in tensors)
        if recipes := self._reader.recipes_for(self._files):
            from pulsecast.node.tensors.read.quantize.stream import QuantizedStream

            self._stream = self._stream or QuantizedStream()
            converted = self._stream.through(tensors, cast, recipes)
        self._capture.add(converted, are_lasting and not transform)
