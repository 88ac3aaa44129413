"""A node's waits and thresholds. Users need not change them; tests do, to save time."""

from dataclasses import dataclass, field

from pulsecast.protocol.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Each value has its reason beside it. Those of the protocol core are in its `Settings`."""

    protocol: Settings = field(default_factory=Settings)

    # Links.
    opening_s: float = 5.0  # for a socket to say what it is, so that idle ones cannot pile up
    long_path_s: float = 0.02  # on shorter paths, one connection's window carries 800 Mbit/s
    full_pipe_bytes: int = 1 << 20  # TCP stalls at Linux's 4 MiB buffer, of which half is window

    # Watching a trainer's folder.
    settle_s: float = 0.5  # a trainer writes its files one by one, with no sign that it is done
    doubt_s: float = 10.0  # the quiet after which a checkpoint that may lack something is taken
    reopen_s: float = 2.0  # at most, between looks at a checkpoint that is not whole

    # Publishing. The rates are in bytes a second.
    fast_link_rate: float = 37.5e6  # half as much again as 200 Mbit/s, so no burst passes for it
    small_rate_per_thread: float = 6e6  # of the small method's patch, as measured at 1% changed
    scan_rate_per_thread: float = 8e9  # of the model, all of which the small method reads
    piece_bytes: int | None = None  # by default it follows from the patch's size
    step_range_s: tuple[float, float] = (0.2, 600.0)  # so no burst or pause sets a budget's pace
    linger_s: float = 10.0  # without progress, before a publisher that is closing gives up

    # Writing a mirror.
    mirror_heartbeat_s: float = 5.0  # so that its readers are never stale
    mirror_check_s: float = 60.0  # between checks that all which a new reader needs is there
    mirror_stall_s: float = 20.0  # with no file taken, before a publisher closes without it

    # Writing into a model.
    chunk_flips: int = 1 << 22  # changes that go to a device at a time, which take 34 MB
    order_bytes: int = 32 << 20  # for all learned orders; a placement holds them twice
    tile_pages: int = (
        8191  # of 4 KiB, after which made-up weights repeat; no tensor's rows divide it
    )

    # Workers.
    scrub_rate: float = 8e6  # bytes a second of a host copy that are hashed: 0.2% of a core
    scrub_s: float = 3600.0  # or more, so that a large model's rot is found within this time
    lent_s: float = 30.0  # that an old version stays at hand after a request for one of its blocks
    missed_s: float = 10.0  # before a wait for a replaced hash fails: a resumed run may repeat it
