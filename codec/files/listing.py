"""A version's files apart from its weights: safetensors headers and side files, by hash."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from pulsecast.codec.caching import cached
from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import header
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.codec.model.table import digest

WEIGHTS_SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SINGLE_FILE = "model.safetensors"
SINGLE_INDEX = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
MAX_FILES = 16_384
MAX_BLOB_BYTES = 256 << 20
MAX_LISTING_BYTES = 1 << 30
PARSED_GROWTH = 9  # from the size of a header to that of all that Python makes of it


class FileEntry(msgspec.Struct, array_like=True, frozen=True):
    """For a safetensors file the blob is its header; for any other, the whole file."""

    name: str
    blob: bytes
    blob_bytes: int


class TensorPlace(NamedTuple):
    """Where a tensor lies in a checkpoint's files."""

    file: str
    offset: int


class WeightFiles:
    """What the headers of some safetensors files say together."""

    def __init__(self, files: tuple[tuple[str, bytes], ...]) -> None:
        self._files = files
        self._divided: dict[tuple[str, ...], tuple[frozenset[str], Mapping[str, TensorSpec]]] = {}

    @staticmethod
    @cached(lambda made: PARSED_GROWTH * sum(len(data) for _, data in made._files))
    def of(files: tuple[tuple[str, bytes], ...]) -> "WeightFiles":
        """Headers seldom change between versions, so their tensors are gone through once."""
        return WeightFiles(files)

    @cached_property
    def headers(self) -> dict[str, header.Header]:
        headers = {}
        for name, data in self._files:
            try:
                headers[name] = header.parse(data)
            except CheckpointError as error:
                raise CheckpointError(f"{name}: {error}") from None
        return headers

    @cached_property
    def places(self) -> dict[str, TensorPlace]:
        places: dict[str, TensorPlace] = {}
        for file, found in self.headers.items():
            for spec, offset in found.tensors:
                name = _prefix(file) + spec.name
                if name in places:
                    raise CheckpointError(
                        f"tensor {name!r} is in both {places[name].file} and {file}; "
                        "remove the file that does not belong"
                    )
                places[name] = TensorPlace(file, offset)
        return places

    @cached_property
    def layout(self) -> Layout:
        tensors = [
            spec._replace(name=_prefix(file) + spec.name) if "/" in file else spec
            for file, found in self.headers.items()
            for spec, _ in found.tensors
        ]
        if len(tensors) != len(self.places):
            raise CheckpointError("two tensors have the same name")
        return Layout(tensors)

    def divided(self, main: tuple[str, ...]) -> tuple[frozenset[str], Mapping[str, TensorSpec]]:
        """The names that are outside these files, and the tensors in them. With none, all are."""
        if main not in self._divided:
            files = set(main or self.headers)
            side = frozenset(n for n, place in self.places.items() if place.file not in files)
            tensors = {n: spec for n, spec in self.layout.tensors.items() if n not in side}
            self._divided[main] = side, MappingProxyType(tensors)
        return self._divided[main]


class Listing:
    """File names, each with its blob. With the weights, this is a whole checkpoint folder."""

    def __init__(self, contents: Mapping[str, bytes]) -> None:
        self.contents = dict(sorted(contents.items()))
        self.entries = [FileEntry(n, digest(data), len(data)) for n, data in self.contents.items()]
        check_entries(self.entries)

    @classmethod
    def for_layout(
        cls, layout: Layout, side_files: Mapping[str, bytes], name: str = SINGLE_FILE
    ) -> "Listing":
        """Put weights that never were in files into one."""
        kept = {n: data for n, data in side_files.items() if not describes_shards(n)}
        return cls({**kept, name: header.build(layout)})

    @cached_property
    def blobs(self) -> dict[bytes, bytes]:
        return {entry.blob: self.contents[entry.name] for entry in self.entries}

    @cached_property
    def weight_files(self) -> WeightFiles:
        return WeightFiles.of(
            tuple(f for f in self.contents.items() if f[0].endswith(WEIGHTS_SUFFIX))
        )

    @property
    def headers(self) -> dict[str, header.Header]:
        return self.weight_files.headers

    @property
    def places(self) -> dict[str, TensorPlace]:
        return self.weight_files.places

    @property
    def layout(self) -> Layout:
        return self.weight_files.layout

    @property
    def side_tensors(self) -> frozenset[str]:
        """Those in files that `from_pretrained` does not read, such as TRL's `ref/` adapter."""
        return self._divided[0]

    @property
    def main_tensors(self) -> Mapping[str, TensorSpec]:
        return self._divided[1]

    @cached_property
    def _divided(self) -> tuple[frozenset[str], Mapping[str, TensorSpec]]:
        main = top = [file for file in self.headers if "/" not in file]
        if not any(file.endswith(INDEX_SUFFIX) and "/" not in file for file in self.contents):
            main = [file for file in (SINGLE_FILE, ADAPTER_FILE) if file in top][:1] or top
        return self.weight_files.divided(tuple(main))


def describes_shards(name: str) -> bool:
    return name.endswith((WEIGHTS_SUFFIX, INDEX_SUFFIX))


def check_entries(entries: Iterable[FileEntry]) -> None:
    """Refuse names that could leave the folder or collide, and sizes past the limits."""
    names: set[str] = set()
    folders: set[str] = set()
    total = 0
    for name, _, size in map(msgspec.structs.astuple, entries):
        parts = name.split("/")
        unsafe = any(not part or part[0] == "." or len(part.encode()) > 255 for part in parts)
        if unsafe or len(parts) > 8 or "\\" in name or not name.isprintable() or name in names:
            raise CheckpointError(f"{name!r} is not a safe file name")
        if not 0 <= size <= MAX_BLOB_BYTES:
            raise CheckpointError(f"{name} is over the {MAX_BLOB_BYTES >> 20} MiB for a side file")
        names.add(name)
        folders.update("/".join(parts[:depth]) for depth in range(1, len(parts)))
        total += size
    if names & folders:
        raise CheckpointError(f"{min(names & folders)!r} is both a file and a folder")
    if len(names) > MAX_FILES or total > MAX_LISTING_BYTES:
        raise CheckpointError(f"a checkpoint may have {MAX_FILES:,} files and 1 GiB of side files")


def _prefix(file: str) -> str:
    """Parts of a model in subfolders may reuse tensor names, so the folder joins the name."""
    return file[: file.rfind("/") + 1]
