"""Handing a version from the node's memory to an engine on the same machine, with no file.

Each connection to a Unix socket gets every tensor: a line of JSON, then its bytes. An empty line
ends the stream, so one that is cut short cannot pass for a whole model.
"""

import json
import socketserver
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.node import Update


@contextmanager
def feeding(update: Update) -> Iterator[str]:
    """The socket's path, in a folder that only this user can enter."""
    local = update._local

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            for spec, data in local.tensors(
                local.layout.tensors.keys() - local.listing.side_tensors
            ):
                line = [spec.name, DTYPES[spec.dtype].array_name, spec.shape, len(data)]
                self.wfile.write(json.dumps(line).encode() + b"\n")
                self.wfile.write(data.data)
            self.wfile.write(b"\n")

    with (
        tempfile.TemporaryDirectory(prefix="pulsecast-") as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/feed", Handler) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"{folder}/feed"
        finally:
            server.shutdown()
