"""What runs on a test host. Each takes JSON lines on stdin and answers on stdout.

Times are `time.monotonic()`, which all hosts on one machine share.
"""

import json
import os
import sys
import threading
import time
import urllib.request
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

PORT = 4100


def say(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def orders() -> Any:
    say(ready=True)
    return map(json.loads, sys.stdin)


def publisher(ip: str, state: str) -> None:
    from pulsecast.node import BlockingPublisher

    with BlockingPublisher(state, listen=f"/ip4/{ip}/tcp/{PORT}") as node:
        for order in orders():
            started = time.monotonic()
            version = node.publish(order["path"]).result()
            say(started=started, signed=time.monotonic(), patch_bytes=version.patch_bytes)


def worker(ip: str, state: str) -> None:
    """Told to join only once it has imported everything, as the torrent client is."""
    import pulsecast.node.net.p2p.host  # noqa: F401
    from pulsecast.codec.patch.frames import warm_up
    from pulsecast.node import BlockingSubscriber

    warm_up(["BF16"])
    order = next(orders())
    with BlockingSubscriber(
        order["invite"], state, store="disk", seed=order.get("seed"), listen=f"/ip4/{ip}/tcp/{PORT}"
    ) as node:
        for _ in node:
            say(done=time.monotonic())


def torrent(ip: str, folder: str) -> None:
    import libtorrent

    off = dict.fromkeys(("enable_dht", "enable_lsd", "enable_upnp", "enable_natpmp"), False)
    tcp_only = dict.fromkeys(("enable_outgoing_utp", "enable_incoming_utp"), False)
    session = libtorrent.session({"listen_interfaces": f"{ip}:{PORT}", **off, **tcp_only})
    for order in orders():
        params = libtorrent.load_torrent_file(order["torrent"])
        params.save_path = order.get("source", folder)
        params.flags &= ~(libtorrent.torrent_flags.auto_managed | libtorrent.torrent_flags.paused)
        if "source" in order:
            params.flags |= libtorrent.torrent_flags.seed_mode
        handle = session.add_torrent(params)
        while handle.status().state.name not in ("downloading", "seeding"):
            time.sleep(0.002)
        say(added=True)
        for peer in json.loads(sys.stdin.readline())["peers"]:
            handle.connect_peer((peer, PORT))
        while not handle.status().is_seeding:
            time.sleep(0.005)
        say(done=time.monotonic())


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
