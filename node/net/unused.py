"""Importing py-libp2p without the compiled packages that it asks for and pulsecast never uses.

They are for ECDSA and secp256k1 keys and for UPnP, and lack wheels for some Pythons.
"""

import importlib
import importlib.util
import sys
import threading
from types import ModuleType
from typing import Any

from pulsecast.node.errors import NodeError

UNUSED = {
    "coincurve": (),
    "fastecdsa": ("encoding", "encoding.sec1"),
    "miniupnpc": (),
}
_lock = threading.Lock()


class _Absent(ModuleType):
    """Any name can be imported from it, and none can be called."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *_: object, **__: object) -> None:
        raise NotImplementedError(f"{self.__name__} is not installed")


def import_libp2p() -> None:
    """The stand-ins are gone again when this returns, so other libraries never see them."""
    with _lock:
        absent = [name for name in UNUSED if not importlib.util.find_spec(name)]
        names = [f"{name}.{part}".strip(".") for name in absent for part in ("", *UNUSED[name])]
        sys.modules.update({name: _Absent(name) for name in names})
        try:
            importlib.import_module("pulsecast.node.net.p2p.host")
        except ModuleNotFoundError as error:
            advice = "run `pip install $(python -m pulsecast.cli.needs)`"
            if error.name == "libp2p":
                advice = f"run `pip install --no-deps libp2p==0.8.1`, and then {advice}"
            raise NodeError(f"a node needs {error.name}; {advice}") from None
        except Exception as error:
            if not type(error).__module__.startswith("google.protobuf") and "protobuf" not in str(
                error
            ):
                raise
            advice = "run `pip install --no-warn-conflicts $(python -m pulsecast.cli.needs)`"
            raise NodeError(f"libp2p needs protobuf 6.32.1 or later; {advice}") from None
        finally:
            for name in names:
                del sys.modules[name]
