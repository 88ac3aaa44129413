"""What runs on a test host. Each takes JSON lines on stdin and answers on stdout.

Times are `time.monotonic()`, which all hosts on one machine share.
"""

import itertools
import json
import os
import sys
import threading
import time
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from benchmarks import torrents

PORT = 4100


def say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def orders() -> Any:
    say(ready=True)
    return map(json.loads, sys.stdin)


def times_of(owner: Any, method: str) -> list[float]:
    """A list that gets the time of each call from now on."""
    times, original = [], getattr(owner, method)

    def noted(*arguments: Any) -> Any:
        times.append(time.monotonic())
        return original(*arguments)

    setattr(owner, method, noted)
    return times


def publisher(ip: str, state: str) -> None:
    from pulsecast.codec.collector import spare_what_is_loaded
    from pulsecast.node import BlockingPublisher
    from pulsecast.protocol.exchange.seeding import Seeding

    seeded = times_of(Seeding, "add")
    first = next(lines := orders())
    with BlockingPublisher(state, listen=f"/ip4/{ip}/tcp/{PORT}", seed=first.get("seed")) as node:
        spare_what_is_loaded()  # as `pulsecast publish` does
        for order in itertools.chain([first], lines):
            started = time.monotonic()
            seeded.clear()
            version = node.publish(order["path"]).result()
            say(started=started, sending=min(seeded, default=None), patch_bytes=version.patch_bytes)


def worker(ip: str, state: str) -> None:
    """Told to join only once it has imported everything, as the torrent client is."""
    import pulsecast.node.net.p2p.host  # noqa: F401
    from pulsecast.codec.collector import spare_what_is_loaded
    from pulsecast.codec.patch.frames import warm_up
    from pulsecast.node import BlockingSubscriber
    from pulsecast.protocol.exchange.patches import Patches
    from pulsecast.protocol.overlay.membership import Membership

    pieces, links = times_of(Patches, "on_piece"), times_of(Membership, "joined")
    warm_up(["BF16"])
    spare_what_is_loaded()  # as `pulsecast node` does
    order = next(orders())
    options = {"store": order.get("store", "disk"), "seed": order.get("seed")}
    options["only"] = order.get("only")
    listen = f"/ip4/{ip}/tcp/{PORT}"
    with BlockingSubscriber(order["invite"], state, listen=listen, **options) as node:
        for _ in node:
            say(done=time.monotonic(), delivered=max(pieces, default=None), connected=links[0])
            pieces.clear()


def torrent(ip: str, folder: str) -> None:
    """Connects to its peers while it wants no piece, and wants them all when it is told to."""
    import libtorrent

    flags = libtorrent.torrent_flags
    session = libtorrent.session(torrents.settings(f"{ip}:{PORT}"))
    for order in (lines := orders()):
        params = libtorrent.load_torrent_file(order["torrent"])
        params.save_path, count = order.get("source", folder), params.ti.num_pieces()
        params.flags &= ~(flags.auto_managed | flags.paused)
        session.apply_settings(order["settings"])
        if "source" in order:
            params.flags |= flags.seed_mode | (flags.super_seeding if order["is_super"] else 0)
        else:
            params.piece_priorities = [0] * count
        handle = session.add_torrent(params)
        while handle.status().state.name not in ("finished", "seeding"):
            time.sleep(0.002)
        say(added=True)
        peers = next(lines)
        for peer in peers["dial"]:
            handle.connect_peer((peer, PORT))
        while handle.status().num_peers < peers["expect"]:
            time.sleep(0.01)
        say(connected=True)
        next(lines)
        if "source" not in order:
            number, parts = order.get("part", (0, 1))
            own = range(count * number // parts, count * (number + 1) // parts)
            handle.prioritize_pieces([4 * (piece in own) for piece in range(count)])
            while handle.status().num_pieces < len(own):
                time.sleep(0.005)
        say(done=time.monotonic())
        next(lines)
        session.remove_torrent(handle)


def http(ip: str, folder: str) -> None:
    server = ThreadingHTTPServer((ip, PORT), partial(SimpleHTTPRequestHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for order in orders():
        opener.open(order["url"]).read()
        say(done=time.monotonic())


if __name__ == "__main__":
    os.makedirs(sys.argv[3], exist_ok=True)  # noqa: PTH103
    globals()[sys.argv[1]](*sys.argv[2:])
