"""Prints what pulsecast needs besides libp2p itself, and without libp2p's pins.

pip cannot override a dependency's pins, so both are installed bare, and then this list:

    pip install --no-deps PULSECAST libp2p==0.8.1
    pip install --no-warn-conflicts $(python -m pulsecast.cli.needs)

Extras may be named as arguments. It runs before anything else is there, so it imports nothing.
"""

import re
import sys
from collections.abc import Collection, Iterator
from importlib import metadata

# Of libp2p's: compiled, and stood in for by node/net/unused.py; or never imported by a node.
LEFT_OUT = {"coincurve", "fastecdsa", "miniupnpc"}
LEFT_OUT |= {"grpcio", "mypy-protobuf", "rpcudp", "types-requests", "libp2p"}
INSTEAD = {"protobuf": "protobuf>=6.32.1"}  # without libp2p's cap


def needs(extras: Collection[str] = ()) -> list[str]:
    """If libp2p is not installed, only what attaching and the codec need."""
    own = metadata.distribution("pulsecast")
    if unknown := set(extras) - set(own.metadata.get_all("Provides-Extra") or ()):
        raise SystemExit(f"error: pulsecast has no extra {min(unknown)!r}")
    found = [*_requirements(own, extras)]
    for libp2p in metadata.distributions(name="libp2p"):
        found += _requirements(libp2p, ())
    return sorted(set(found))


def _requirements(package: metadata.Distribution, extras: Collection[str]) -> Iterator[str]:
    for line in package.requires or ():
        requirement, _, marker = re.sub(r"[\s'\"]", "", line).partition(";")
        name = re.split(r"[^\w.-]", requirement)[0].lower()
        if name not in LEFT_OUT and marker in ("", *(f"extra=={extra}" for extra in extras)):
            yield INSTEAD.get(name, requirement)


if __name__ == "__main__":
    print(*needs(sys.argv[1:]), sep="\n")
