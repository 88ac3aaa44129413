"""Turning what a rank hands over into shards and files."""

from typing import TYPE_CHECKING, Any, NamedTuple

from pulsecast.codec.files.listing import SINGLE_FILE
from pulsecast.node.publish.sources import SourceReader
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.distributed.shards import Shards
from pulsecast.node.tensors.read.saving import SavedModule

if TYPE_CHECKING:
    from pulsecast.node.tensors.distributed.megatron import MegatronExport


class RankSource(NamedTuple):
    """One rank's share of a version. Only the signer is sure to have all the files."""

    shards: Shards
    files: dict[str, bytes]
    file_name: str = SINGLE_FILE


def open_source(weights: Any, reader: SourceReader, bridge: Any, is_signer: bool) -> RankSource:
    """Call it on the trainer's thread, on every rank."""
    files = reader.given_files() if is_signer else reader.plain_files
    chunks = list(weights) if isinstance(weights, list | tuple) else [weights]
    if chunks and all(map(modules.is_megatron, chunks)):
        from pulsecast.node.tensors.distributed import megatron

        export: MegatronExport = reader.recall(
            "megatron", chunks, lambda: megatron.MegatronExport(chunks, bridge, reader.plain_files)
        )
        weights, files = export.tensors(), export.files | files
    elif modules.is_module(weights):
        saved = SavedModule(weights, reader.merge_adapter)
        files = (reader.files_of(saved) if is_signer or reader.quantization else {}) | files
        return RankSource(Shards(saved, reader.cast_of(saved)), files, saved.file_name)
    return RankSource(Shards(weights, reader.cast_for(files)), files)
