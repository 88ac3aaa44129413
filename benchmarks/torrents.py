"""libtorrent at its best: the settings that it always gets, and the tunings that are tried."""

from typing import Any, NamedTuple


class Tuning(NamedTuple):
    """One way to run it. The benchmark reports whichever did best."""

    name: str
    piece_bytes: int  # 0 leaves that to libtorrent
    is_super: bool
    settings: dict[str, Any]


_SHALLOW = {
    "request_queue_time": 1,
    "max_out_request_queue": 4,
    "send_not_sent_low_watermark": 16384,
}
_DEEP = {"request_queue_time": 3, "max_out_request_queue": 1500, "send_not_sent_low_watermark": 0}
FOR_PATCHES = (
    Tuning("deep queues", 16384, False, _DEEP),
    Tuning("short queues", 16384, False, _SHALLOW),
    Tuning("shortest queues", 16384, False, _SHALLOW | {"max_out_request_queue": 2}),
    Tuning("super-seeding", 16384, True, _SHALLOW),
)
FOR_MODELS = (Tuning("its own pieces", 0, False, _DEEP), Tuning("4 MiB", 4 << 20, False, _DEEP))


def settings(listen: str) -> dict[str, Any]:
    import libtorrent

    off = "enable_dht", "enable_lsd", "enable_upnp", "enable_natpmp"
    off += "enable_outgoing_utp", "enable_incoming_utp", "close_redundant_connections"
    return {
        **libtorrent.high_performance_seed(),
        **dict.fromkeys(off, False),
        "listen_interfaces": listen,
        "unchoke_slots_limit": -1,
        "initial_picker_threshold": 0,  # rarest first from the start
        "send_redundant_have": True,
        "tick_interval": 20,
        "min_reconnect_time": 1,
        "inactivity_timeout": 600,
    }
