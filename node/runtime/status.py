"""What a node says of itself. It holds no secret."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.codec.files import durable
from pulsecast.codec.files.reading import read_whole
from pulsecast.node.options import PathLike
from pulsecast.node.runtime.state import is_running, model_folder, require_facts
from pulsecast.protocol.wire.grants import DEFAULT

STATUS_FILE = "status.json"
MAX_STATUS_BYTES = 64 << 20  # the fleet view of 100,000 workers takes a third of that
SPARE_BYTES = 8192  # of padding, so that the file can be rewritten in place on a full disk
OUTDATED_S = 10.0  # a running node writes it at least twice as often
NAMED_SLACK = 6  # times as long, for a model that may be one of hundreds


class NeighbourStatus(msgspec.Struct, kw_only=True):
    """One link, as its node sees it."""

    name: str
    peer_id: str
    lane: str  # "tls", "libp2p" or "relay"
    connections: int
    rtt_ms: float | None
    step: int | None
    send_rate: float  # bytes per second
    receive_rate: float
    same_site: bool = False


class WorkerStatus(msgspec.Struct, kw_only=True):
    """One worker, as it last reported to the publisher."""

    name: str
    id: str = ""  # the end of its peer id
    step: int | None  # that it serves
    lag: int | None
    verified: bool = False
    site: str | None = None
    held: bool = False  # it takes only some steps, so its lag is 0
    part_bytes: int | None = None  # that it holds, if that is only a part of the model
    idle: bool = False  # it is healthy, and has no engine
    reason: str | None = None  # for which it serves nothing, or may fall behind
    silent_s: float | None = None  # if it is lost

    @property
    def is_behind(self) -> bool:
        return self.lag != 0 and not self.idle


class MirrorStatus(msgspec.Struct, kw_only=True):
    """The mirror that a publisher writes, or that a worker reads."""

    url: str
    step: int | None  # of its head
    lag: int  # versions between that and the newest known
    error: str | None = None


class SiteStatus(msgspec.Struct, kw_only=True):
    """One site, as its live members last reported. Each counts bytes from its own start."""

    name: str  # as given, or else that of its first gateway
    workers: int
    behind: int  # that do not serve the newest version
    bytes_in: int  # from other sites
    bytes_out: int


class EngineStatus(msgspec.Struct, kw_only=True):
    """One engine that a node drives, or one process that is attached to it."""

    name: str
    state: str  # "starting", "loading", "serving", "asleep" or "failed"
    since: float  # when it came into that state, in seconds of Unix time
    step: int | None = None  # that it serves, or served before this load
    hash: str | None = None
    verified: bool = False
    unverified: str | None = None  # why not, if it serves and says
    error: str | None = None


class Progress(msgspec.Struct, kw_only=True):
    """How far a download has got."""

    kind: str  # "patch" or "snapshot"
    step: int
    done_bytes: int
    total_bytes: int


class Status(msgspec.Struct, kw_only=True):
    """A node at one moment; these are the fields of `pulsecast status --json`."""

    role: str
    running: bool = False
    release: str = ""
    name: str = ""
    model: str = DEFAULT  # empty if the node follows none in this folder
    peer_id: str = ""
    publisher: str | None = None
    addresses: list[str] = []
    step: int | None = None
    hash: str | None = None
    served_step: int | None = None  # what the engine runs, which may be behind `step`
    served_hash: str | None = None
    verified_step: int | None = None  # `served_step`, once the live weights have been checked
    engines: list[EngineStatus] = []
    damaged: bool = False  # the stored copy of `step` is, and is being repaired
    abandoned: bool = False  # the run has since gone back, or has made this step again
    rollback_held: bool = False  # on the publisher: newer versions wait
    newest_step: int | None = None
    lag: int = 0  # versions between the applied one and the newest known
    pin: int | None = None  # with this or `every`, `lag` is up to the newest such step
    every: int | None = None
    mirror: MirrorStatus | None = None
    stale: bool = False
    heartbeat_age_s: float | None = None
    download: Progress | None = None
    peers: int = 0
    neighbours: list[NeighbourStatus] = []
    fleet: list[WorkerStatus] = []  # on the publisher, stragglers first
    lost: list[WorkerStatus] = []  # those that went silent with no goodbye, for an hour
    site: str | None = None
    gateway: bool = False  # it fetches for other members of its site
    sites: list[SiteStatus] = []  # on the publisher
    star: str | None = None  # if workers cannot reach each other, what to do about it
    bytes_sent: int = 0  # this and the following count since the node started
    bytes_received: int = 0
    site_bytes_in: int = 0  # of those, from and to other sites
    site_bytes_out: int = 0
    bytes_saved: int = 0  # against downloading the model for each version applied
    patches_applied: int = 0
    snapshots_applied: int = 0
    model_bytes: int = 0
    only: list[str] = []  # the patterns of its part, if it holds only one
    part_bytes: int | None = None
    patch_bytes: int = 0  # of the applied version
    owed_weights: int = 0
    last_error: str | None = None
    alarm: str | None = None
    outdated_s: float | None = None  # the age of all this, if the node has stopped updating it


def read_status(folder: PathLike, model: str | None = None) -> Status:
    """The status of the node whose state is in `folder`, or its last if it has stopped."""
    path = model_folder(folder, model)
    facts, running = require_facts(path), is_running(path)  # first, or the file could be older
    status, age_s = _read(path / STATUS_FILE) or (Status(role=facts.role, model=facts.model), 0.0)
    status.publisher = status.publisher or facts.publisher
    status.running, was_running = running, status.running
    slack = NAMED_SLACK if facts.role == "worker" and facts.model != DEFAULT else 1
    if status.running and was_running and age_s > OUTDATED_S * slack:
        status.outdated_s, status.stale = round(age_s, 1), True
    return status if status.running else _without_links(status)


def retire_status(folder: Path) -> None:
    """For a node that is about to run: what a dead process left must not pass for its own."""
    with contextlib.suppress(OSError):
        if found := _read(folder / STATUS_FILE):
            status = _without_links(found[0])
            status.running, status.last_error, status.alarm = False, None, None
            status.served_step = status.served_hash = status.verified_step = None
            write_status(folder, status)


def _without_links(status: Status) -> Status:
    status.peers, status.neighbours, status.fleet, status.download = 0, [], [], None
    status.engines, status.sites, status.lost, status.star = [], [], [], None
    return status


def write_status(folder: Path, status: Status) -> None:
    """On a full disk, as much of it as fits in the old file. Raises `OSError` if that fails too."""
    path, text = folder / STATUS_FILE, msgspec.json.encode(status)
    try:
        durable.replace_file(path, text + b" " * SPARE_BYTES, sync=False)
    except OSError:
        with path.open("r+b", buffering=0) as file:
            room = os.fstat(file.fileno()).st_size
            if len(text) > room:
                text = msgspec.json.encode(
                    msgspec.structs.replace(status, neighbours=[], fleet=[], lost=[], sites=[])
                )
            file.write(text.ljust(room))


def _read(path: Path) -> tuple[Status, float] | None:
    """The status and its age. One that is being rewritten in place may take a second try."""
    for _ in range(3):
        try:
            status = msgspec.json.decode(read_whole(path, MAX_STATUS_BYTES), type=Status)
            return status, time.time() - path.stat().st_mtime
        except FileNotFoundError:
            break
        except MALFORMED:
            time.sleep(0.01)
    return None
