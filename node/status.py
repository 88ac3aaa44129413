"""What a node says of itself. It holds no secret."""

from pathlib import Path

import msgspec

from pulsecast.node.errors import NodeError
from pulsecast.node.options import PathLike
from pulsecast.node.state import is_running, read_facts

STATUS_FILE = "status.json"


class NeighbourStatus(msgspec.Struct, kw_only=True):
    name: str
    peer_id: str
    lane: str  # "tls" or "libp2p"
    connections: int
    rtt_ms: float | None
    step: int | None
    send_rate: float  # bytes per second
    receive_rate: float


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
    newest_step: int | None = None
    lag: int = 0  # versions between the applied one and the newest known
    stale: bool = False
    heartbeat_age_s: float | None = None
    download: Progress | None = None
    peers: int = 0
    neighbours: list[NeighbourStatus] = []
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
    facts = read_facts(path)
    if facts is None:
        raise NodeError(f"{path} is not a pulsecast state folder; give the node's --dir")
    try:
        status = msgspec.json.decode((path / STATUS_FILE).read_bytes(), type=Status)
    except (FileNotFoundError, msgspec.DecodeError):
        status = Status(role=facts.role, publisher=facts.publisher)
    status.running = is_running(path)
    if not status.running:
        status.peers, status.neighbours, status.download = 0, [], None
    return status
