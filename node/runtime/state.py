"""A node's state folder: its lock, key, invite and the few facts that must survive a restart."""

import contextlib
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.codec.files import durable
from pulsecast.codec.files.reading import read_whole
from pulsecast.node import forks
from pulsecast.node.errors import NodeError
from pulsecast.node.options import PathLike, checked_model
from pulsecast.protocol.wire.grants import DEFAULT, folder_of
from pulsecast.protocol.wire.identity import SEED_BYTES, Key
from pulsecast.protocol.wire.messages import Contact

Role: TypeAlias = Literal["publisher", "worker"]

FORMAT_VERSION = 1
PRIVATE, PRIVATE_FOLDER = 0o600, 0o700
_WITH_WEIGHTS = ("adapters", "blobs", "drafts", "models", "patches", "versions")
MAX_FILE_BYTES = 1 << 20  # state.json and peers.json, which has at most 64 peers
MAX_KEY_BYTES = 4096
KEY_VARIABLE = "PULSECAST_KEY"


class Facts(msgspec.Struct):
    """What a node keeps of itself in `state.json`."""

    format_version: int
    role: Role
    publisher: str | None = None  # the id of the swarm's key
    model: str = DEFAULT
    signer: str | None = None  # the id of this trainer's key, if that was granted
    retired: list[str] = []  # the fingerprints of secrets that rotations have replaced
    public: bool = False
    generation: int = 0  # of the secret
    port: int = 0
    listen: list[str] = []
    announce: list[str] = []
    has_published: bool = False
    watched: str = ""  # the mark of the last checkpoint that was found in the trainer's folder
    withdrawn: str = ""  # the mark of the checkpoint that a rollback replaced
    is_held: bool = False  # no version may replace the last rollback
    in_memory: bool = False
    is_mode_set: bool = False  # from then on, who may enter the folder is the user's to say


class StateFolder:
    """With no path, a state that lasts as long as the process."""

    def __init__(
        self,
        path: PathLike | None,
        role: Role,
        key_file: PathLike | None = None,
        mode: int | None = None,
        before_running: Callable[[Path], None] = lambda _: None,
        key: Key | None = None,
    ) -> None:
        """`before_running` is called once no other node has the folder, before this one does.

        A further model's folder is given its node's `key`, and keeps none.
        """
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.facts = Facts(FORMAT_VERSION, role)
        self.only_key_survives = False
        self._lock: int | None = None
        given = _given_key(key_file) if role == "publisher" else key
        if self.path is None:
            self.key = given or Key(secrets.token_bytes(SEED_BYTES))
            return
        try:
            self.path.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            self._take_lock(self.path, before_running)
            self._load(self.path, role, given)
            self._set_mode(self.path, mode)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise NodeError(f"cannot use {self.path} for state: {error.strerror}") from None
            raise

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def save_facts(self) -> None:
        self.write("state.json", msgspec.json.format(msgspec.json.encode(self.facts)) + b"\n")

    def contacts(self) -> list[Contact]:
        try:
            return msgspec.json.decode(self.read("peers.json") or b"[]", type=list[Contact])
        except MALFORMED:
            return []

    def check(self) -> None:
        """Raises `NodeError` if the folder, or the lock that keeps others out, has been deleted."""
        if self.path is None or self._lock is None:
            return
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if os.path.samestat((self.path / "lock").stat(), os.fstat(self._lock)):
                return
        raise NodeError(f"{self.path} was deleted or moved while the node ran; start it again")

    def read(self, name: str) -> bytes | None:
        """A small file that can be done without, or None."""
        with contextlib.suppress(OSError):
            return read_whole(self.path / name, MAX_FILE_BYTES) if self.path else None
        return None

    def write(self, name: str, data: bytes, mode: int = 0o666, sync: bool = True) -> None:
        if self.path and self.read(name) != data:
            durable.replace_file(self.path / name, data, mode, sync)

    def _take_lock(self, path: Path, before_running: Callable[[Path], None]) -> None:
        self._lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        forks.withhold(self._lock)
        for _ in range(5):  # `is_running` holds it for an instant
            try:
                fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                before_running(path)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.02)
            except OSError as error:
                cause = f"cannot lock {path} ({error.strerror})"
                raise NodeError(f"{cause}; put it on a file system that has flock") from None
        raise NodeError(f"{path} is in use by another pulsecast process; give each its own folder")

    def _set_mode(self, path: Path, mode: int | None) -> None:
        """Shut others out, once. A folder that shuts them out already stays as it was made."""
        found = path.stat()
        if mode is not None:
            path.chmod(mode)
        elif not self.facts.is_mode_set and found.st_mode & stat.S_IRWXO:
            names = {each.name for each in path.iterdir()} - {"key", "lock", "lost+found"}
            is_ours = found.st_uid == os.geteuid() and not found.st_mode & stat.S_ISVTX
            is_ours &= not names or "state.json" in names
            # One that has other files, or is another user's volume, is not ours to close.
            for folder in [path] if is_ours else [path / name for name in _WITH_WEIGHTS]:
                folder.mkdir(exist_ok=True)
                with contextlib.suppress(OSError):  # a file system without modes
                    folder.chmod(PRIVATE_FOLDER)
        self.facts.is_mode_set = True

    def _load(self, path: Path, role: Role, given: Key | None) -> None:
        facts = read_facts(path)
        if facts and facts.role != role:
            raise NodeError(f"{path} is a {facts.role}'s state folder; give this {role} its own")
        if (path / "current").exists() and not (path / "current").is_symlink():
            raise NodeError(f"{path / 'current'} is in the way; give pulsecast an empty folder")
        stored = _read_key(path / "key") if (path / "key").exists() else None
        owner = (facts.signer or facts.publisher) if facts and role == "publisher" else None
        if given and owner not in (None, given.peer_id):
            raise NodeError(f"{path} belongs to another key than the one given")
        if facts and facts.publisher and role == "publisher" and not (given or stored):
            raise NodeError(f"{path / 'key'} is missing; restore it, or start in a new folder")
        self.key = given or stored or Key(secrets.token_bytes(SEED_BYTES))
        self.facts = facts or self.facts
        self.only_key_survives = facts is None and role == "publisher" and bool(given or stored)
        for leftover in path.glob(".*.????????.tmp"):
            leftover.unlink()
        if not (given or stored):
            self.write("key", self.key.seed.hex().encode() + b"\n", PRIVATE)


def read_facts(path: Path) -> Facts | None:
    file = path / "state.json"
    if not file.exists():
        return None
    try:
        found = msgspec.json.decode(read_whole(file, MAX_FILE_BYTES), type=dict[str, object])
        if found.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise NodeError(
                f"{path} has format version {found['format_version']}; upgrade pulsecast"
            )
        return msgspec.convert(found, Facts)
    except OSError as error:
        raise NodeError(f"cannot read {file}: {error.strerror}") from None
    except MALFORMED as error:
        raise NodeError(f"{file} is damaged ({error}); restore it or delete it") from None


def require_facts(path: Path) -> Facts:
    facts = read_facts(path)
    if facts is None and path.parent.name == "models" and read_facts(root := path.parent.parent):
        known = ", ".join(each.name for each in further_models(root)) or "none"
        raise NodeError(f"the node on {root} has no model {path.name!r}; those with names: {known}")
    if facts is None:
        raise NodeError(f"{path} is not a pulsecast state folder; give a node's --dir")
    return facts


def model_folder(path: PathLike, model: str | None) -> Path:
    """Where the node on `path` keeps that model: for its own, in that very folder."""
    path = Path(path).expanduser()
    if model is None:
        return path
    model, facts = checked_model(model), read_facts(path)
    if model == (facts.model if facts else DEFAULT):
        return path
    if facts and facts.role == "publisher":
        raise NodeError(f"{path} publishes {facts.model!r}; give the folder that has {model!r}")
    return path / folder_of(model)


def further_models(path: Path) -> list[Path]:
    return sorted(found.parent for found in path.glob(f"{folder_of('*')}/state.json"))


def require_folders(path: Path) -> None:
    if require_facts(path).in_memory:
        text = f"the node on {path} has --store memory or --only, so it has no folders of weights"
        if others := ", ".join(each.name for each in further_models(path)):
            text = f"the node on {path} has no folders of this model; try --model with: {others}"
        raise NodeError(text)


def require_publisher(path: Path) -> None:
    if require_facts(path).role != "publisher":
        raise NodeError(f"{path} is a worker's state folder; run this on the publisher")


def is_running(path: Path) -> bool:
    try:
        with (path / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _given_key(key_file: PathLike | None) -> Key | None:
    if key_file is not None:
        return _read_key(Path(key_file))
    text = os.environ.get(KEY_VARIABLE)
    return _parse_key(text.encode(), KEY_VARIABLE) if text else None


def _read_key(path: Path) -> Key:
    try:
        return _parse_key(read_whole(path, MAX_KEY_BYTES), path)
    except OSError as error:  # the name is left out, since it may be a key given by mistake
        raise NodeError(f"cannot read the key file: {error.strerror}") from None


def _parse_key(text: bytes, source: object) -> Key:
    try:
        return Key(bytes.fromhex(text.decode("utf-8-sig")))
    except ValueError:
        raise NodeError(f"{source} is not a key; a key is 64 hex digits") from None
