"""Manifests, patches and blobs. Whatever a crash or a bad disk has spoilt counts as absent."""

import contextlib
import threading
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import msgspec
from cachetools import LRUCache

from pulsecast.codec.errors import MALFORMED, CheckpointError, CodecError, PatchError, PortableError
from pulsecast.codec.files.listing import WEIGHTS_SUFFIX, Listing
from pulsecast.codec.model.table import BlockTable, digest
from pulsecast.codec.patch.container import Patch
from pulsecast.node.store.byte_stores import ByteStore, DiskByteStore, MemoryByteStore
from pulsecast.node.store.folders import VersionFolder
from pulsecast.protocol.core import Saved
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.events import Located
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.messages import BLOB_PART_BYTES, WantBlob
from pulsecast.protocol.wire.records import (
    Version,
    piece_hash,
    unverified_head,
    unverified_manifest,
)

TABLES_BYTES, MAX_TABLES = 128 << 20, 64


class LostError(PortableError):
    """A patch or blob that was stored is gone or spoilt, and can be fetched again."""

    def __init__(self, name: bytes) -> None:
        super().__init__(f"the stored copy of {name.hex()[:12]} is damaged")
        self.name = name


class BadVersionError(PortableError):
    """The publisher signed this, but it does not make sense. No peer is to blame."""

    def __init__(self, version: Version, cause: object) -> None:
        super().__init__(f"step {version.manifest.step} cannot be applied: {cause}")
        self.version = version


class ContentStore:
    """All that a node stores besides weights. Its methods block, and any thread may call them."""

    def __init__(self, folder: Path | None) -> None:
        def byte_store(name: str) -> ByteStore:
            return DiskByteStore(folder / name) if folder else MemoryByteStore()

        self.manifests, self.patches, self.blobs = map(
            byte_store, ("manifests", "patches", "blobs")
        )
        self.spare_blobs: Mapping[bytes, bytes] = {}  # in memory anyway, to replace lost ones
        # Only a folder's table is stored. Those of other recent versions are given out from here.
        self._tables = LRUCache[bytes, BlockTable](TABLES_BYTES, _weight)
        self._tables_lock = threading.Lock()

    def load(self, grant: Grant) -> Saved:
        """What earlier keys have signed is taken on trust, and is for the caller to sort out."""
        saved = Saved()
        for name in self.manifests.names():
            try:
                pair = msgspec.msgpack.decode(self.manifests.read(name), type=tuple[bytes, bytes])
                is_inherited = grant.serial and unverified_head(pair[0]).epoch < grant.epochs.start
                version = (
                    Version.unverified(*pair) if is_inherited else Version.verify(*pair, grant.key)
                )
                saved.versions.append(version)
            except (PeerError, *MALFORMED):
                self.manifests.delete(name)
        versions = {version.patch_name: version for version in saved.versions}
        for name in self.patches.names():
            if name in versions:
                saved.pieces[versions[name].id] = self._sound_pieces(versions[name])
            else:
                self.patches.delete(name)
        for name in self.blobs.names():
            if digest(self.blobs.read(name)) == name:
                saved.blobs.add(name)
            else:
                self.blobs.delete(name)
        return saved

    def put_version(self, version: Version) -> None:
        record = msgspec.msgpack.encode((version.signed_head, version.encoded))
        if not self.manifests.read(version.id).endswith(version.encoded):
            self.manifests.delete(version.id)
            self.manifests.write(version.id, 0, record)

    def put_piece(self, version: Version, index: int, data: bytes) -> None:
        self.patches.write(version.patch_name, index * version.manifest.piece_bytes, data)

    def put_blob(self, name: bytes, data: bytes) -> None:
        if self.blobs.read(name) != data:
            self.blobs.delete(name)
            self.blobs.write(name, 0, data)

    def remember(self, table: BlockTable) -> None:
        with self._tables_lock:
            if table.held is None:
                self._tables[table.version] = table

    def piece(self, version: Version, index: int) -> bytes:
        manifest = version.manifest
        data = self.patches.read(
            version.patch_name, index * manifest.piece_bytes, manifest.piece_size(index)
        )
        if not manifest.has_piece(index, piece_hash(data)):
            raise LostError(version.id)
        return data

    def blob(self, name: bytes) -> bytes:
        if digest(data := self.blobs.read(name)) == name:
            return data
        if table := self._remembered(name):
            return table.encoded
        if (spare := self.spare_blobs.get(name)) is None:
            raise LostError(name)
        self.put_blob(name, spare)
        return spare

    def blob_part(self, request: WantBlob) -> bytes:
        """A fetch begins with part 0, so only that one pays for checking the whole blob."""
        if request.part == 0:
            return self.blob(request.blob)[:BLOB_PART_BYTES]
        start, table = request.part * BLOB_PART_BYTES, self._remembered(request.blob)
        if table and start < table.size_bytes:
            return table.encoded[start : start + BLOB_PART_BYTES]
        if part := self.blobs.read(request.blob, start, BLOB_PART_BYTES):
            return part
        raise LostError(request.blob)

    def patch(self, version: Version) -> Patch:
        """Its pieces were checked as they came. If anything fails, ask `blame`."""
        manifest, read_at = version.manifest, partial(self.patches.read, version.patch_name)
        patch = Patch(read_at, manifest.patch_bytes, is_checked=True)
        if (patch.index.base, patch.index.result) != (manifest.base, manifest.result):
            raise PatchError("its patch is for other versions")
        return patch

    def locate(self, version: Version) -> Located:
        """It reads only the patch's two ends."""
        with contextlib.suppress(CodecError, OSError):
            bounds, repeats = self.patch(version).bounds()
            if len(bounds) == version.manifest.blocks + 1:
                return Located(version.id, bounds, repeats)
        return Located(version.id, [])

    def blame(self, version: Version, cause: object, is_part: bool) -> LostError | BadVersionError:
        """For a patch that has failed: whether it is only our copy that is at fault."""
        size, count = version.manifest.piece_bytes, version.manifest.pieces
        if is_part:
            count = sum(
                bool(self.patches.read(version.patch_name, n * size, 1)) for n in range(count)
            )
        is_sound = self._sound_pieces(version).bit_count() == count
        return BadVersionError(version, cause) if is_sound else LostError(version.id)

    def table(self, version: Version) -> BlockTable:
        name = version.manifest.result
        try:
            return self._remembered(name) or BlockTable.decode(self.blob(name))
        except CheckpointError as error:
            raise BadVersionError(version, error) from None

    def listing(self, version: Version, table: BlockTable) -> Listing:
        try:
            listing = Listing({file.name: self.blob(file.blob) for file in version.manifest.files})
            if not listing.layout.hash == table.layout.hash == version.manifest.layout:
                raise CheckpointError("its files do not hold its tensors")
        except CheckpointError as error:
            raise BadVersionError(version, error) from None
        return listing

    def sync(self, version: Version, table: BlockTable | None = None) -> None:
        """Make sure that a restart finds what describes it. A patch gives a table, a folder not."""
        self.put_version(version)
        self.manifests.sync(version.id)
        if table:
            self.put_blob(table.version, table.encoded)
            self.blobs.sync(table.version)
        for file in version.manifest.files:
            self.blobs.sync(file.blob)

    def forget(self, versions: list[bytes], blobs: list[bytes]) -> None:
        for name in versions:
            self.patches.delete(name)
            self.manifests.delete(name)
        for name in blobs:
            self.blobs.delete(name)

    def _remembered(self, name: bytes) -> BlockTable | None:
        with self._tables_lock:
            return self._tables.get(name)

    def _sound_pieces(self, version: Version) -> int:
        mask = 0
        for index in range(version.manifest.pieces):
            try:
                self.piece(version, index)
            except LostError:
                continue
            mask |= 1 << index
        return mask


def _weight(table: BlockTable) -> int:
    return min(max(table.hashes.words.nbytes, TABLES_BYTES // MAX_TABLES), TABLES_BYTES)


def has_signed_files(state_dir: Path, folder: VersionFolder) -> bool:
    """Whether a folder's side files and headers are those of its manifest, if that is stored."""
    for path in (state_dir / "manifests").glob("*"):
        try:
            manifest = unverified_manifest(path.read_bytes())
        except (OSError, *MALFORMED):
            continue
        for file in manifest.files if (manifest.epoch, manifest.sequence) == folder.order else ():
            with (folder.path / file.name).open("rb") as stored:
                is_header = file.name.endswith(WEIGHTS_SUFFIX)
                if digest(stored.read(file.blob_bytes + (not is_header))) != file.blob:
                    return False
    return True
