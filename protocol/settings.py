"""The core's limits and timings. Real nodes and the simulator use the same defaults."""

from dataclasses import dataclass

from pulsecast.protocol.wire.records import Manifest


@dataclass(frozen=True)
class Settings:
    """What a core may be tuned by. Unless a reason is given, a value did best in `sim/`."""

    keep_patches: int = 64  # a worker further behind than this takes a snapshot
    patch_share: float = 1.0  # of the model's size, that those may take; past 1 a snapshot is less
    has_mirror: bool = False
    cores: int = 1  # which a worker reports, for the choice of method
    pin: int | None = None  # the one step to apply
    pin_hash: str | None = None  # or the one version, by the start of its hash in hex
    every: int | None = None  # apply only steps that are multiples of this

    is_part: bool = False  # it holds only some of the model's blocks
    site: str = ""  # its name; without one, a site is found from round trips
    long_link_s: float = 0.02  # a round trip over which slow start outlasts a few pieces
    site_rtt_s: float = 0.01  # zones of a cloud region are 1 to 2 ms apart, and regions over 10

    # Links that a node dials; it accepts about as many again. Random ones keep the swarm
    # connected and its diameter small, and near ones carry most of the bytes.
    random_links: int = 3
    near_links: int = 2
    least_links: int = 12  # in all; more near ones are dialled to make it up
    crowded_links: int = 24  # past this, neighbours that have others are asked to leave
    max_links: int = 256  # a quarter of the usual limit on open files
    max_contacts: int = 512  # enough to find near members among thousands
    explore: bool = True  # False dials the bootstrap peers only, to force a topology
    is_riding: bool = False  # on links that another model's core makes; it dials only if cut off
    rotate_s: float = 120.0  # one random link is replaced this often
    ban_s: float = 600.0  # identities are free, so a longer ban would stop nobody
    relayed_links: int = 3  # dialled only by a node that is behind, once nothing has arrived
    starved_s: float = 10.0  # for this long

    heartbeat_s: float = 3.0  # each is one small message on every link
    stale_s: float = 15.0  # five missed heartbeats
    ping_s: float = 4.0  # above `heartbeat_s`, so that a healthy link needs no pings
    silence_s: float = 12.0  # with the 1 s check, a frozen peer is gone within 15 s

    report_s: float = 5.0  # 1,000 workers then send the publisher about 15 kB a second
    lost_s: float = 3600.0  # that a worker which went silent is shown; longer than an alert takes
    doubt_s: float = 6.0  # of what a mirror failed to give: time to look for a way round

    lean_s: float = 600.0  # that a part goes on carrying pieces for a neighbour which lacked them
    many_patches: int = 8  # from which one difference may be worth a source's time,
    long_chain_bytes: int = 4 << 20  # unless they are so small that they come in a moment

    have_s: float = 0.04  # how long haves are collected before they are sent
    queue_s: float = 0.015  # the wait at a peer, beyond the round trip, that a window aims for
    max_window: int = 64  # 8 MiB of pieces, which fills 200 Mbit/s at a round trip of 300 ms
    max_queued: int = 256  # requests from one peer; honest ones stay under `max_window` a kind
    request_timeout_s: float = 10.0  # without a byte of any answer
    origin_wait_s: float = 1.0  # with nothing arriving, before the publisher itself is asked
    chain_wait_s: float = 3.0  # for a missing patch to turn up, before a snapshot is taken
    retry_s: float = 2.0  # after the store has failed; it doubles until a version is applied
    last_retry_s: float = 30.0  # so that freed space is noticed within an RL step

    @property
    def is_pinned(self) -> bool:
        return self.pin is not None or self.pin_hash is not None

    @property
    def is_selective(self) -> bool:
        return self.is_pinned or self.every is not None

    @property
    def reads_mirror_for_site(self) -> bool:
        """Whether it would fetch from the mirror all that its mates need."""
        return self.has_mirror and not (self.is_selective or self.is_part)

    @property
    def skips_steps(self) -> bool:
        """Whether a later version cannot stand in for the one that is being fetched."""
        return self.is_pinned or (self.every or 1) > 1

    def wants(self, manifest: Manifest) -> bool:
        has_hash = self.pin_hash is None or manifest.result.hex().startswith(self.pin_hash)
        return has_hash and self.wants_step(manifest.step)

    def wants_step(self, step: int) -> bool:
        return self.pin in (None, step) and step % (self.every or 1) == 0
