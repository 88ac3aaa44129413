"""What a node says of itself. It holds no secret."""

from pathlib import Path

import msgspec

from pulsecast.codec.errors import MALFORMED
from pulsecast.node.options import PathLike
from pulsecast.node.runtime.state import is_running, require_facts

STATUS_FILE = "status.json"


class NeighbourStatus(msgspec.Struct, kw_only=True):
    name: str
    peer_id: str
    lane: str  # "tls", "libp2p" or "relay"
    connections: int
    rtt_ms: float | None
    step: int | None
    send_rate: float  # bytes per second
    receive_rate: float


class WorkerStatus(msgspec.Struct, kw_only=True):
    name: str
    step: int | None  # that it serves
    lag: int | None


class Progress(msgspec.Struct, kw_only=True):
    kind: str  # "patch" or "snapshot"
    step: int
    done_bytes: int
    total_bytes: int


class Status(msgspec.Struct, kw_only=True):
    role: str
    running: bool = False
    name: str = ""
    peer_id: str = ""
    publisher: str | None = None
    addresses: list[str] = []
    step: int | None = None
    hash: str | None = None
    served_step: int | None = None  # what the engine runs, which may be behind `step`
    served_hash: str | None = None
    newest_step: int | None = None
    lag: int = 0  # versions between the applied one and the newest known
    stale: bool = False
    heartbeat_age_s: float | None = None
    download: Progress | None = None
    peers: int = 0
    neighbours: list[NeighbourStatus] = []
    fleet: list[WorkerStatus] = []  # on the publisher, stragglers first
    bytes_sent: int = 0  # this and the following count since the node started
    bytes_received: int = 0
    bytes_saved: int = 0  # against downloading the model for each version applied
    patches_applied: int = 0
    snapshots_applied: int = 0
    model_bytes: int = 0
    patch_bytes: int = 0  # of the applied version
    owed_weights: int = 0
    last_error: str | None = None
    alarm: str | None = None


def read_status(folder: PathLike) -> Status:
    """The status of the node whose state is in `folder`, or its last if it has stopped."""
    path = Path(folder).expanduser()
    facts = require_facts(path)
    try:
        status = msgspec.json.decode((path / STATUS_FILE).read_bytes(), type=Status)
    except (FileNotFoundError, *MALFORMED):
        status = Status(role=facts.role, publisher=facts.publisher)
    status.running = is_running(path)
    if not status.running:
        status.peers, status.neighbours, status.fleet, status.download = 0, [], [], None
    return status
