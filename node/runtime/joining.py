"""Telling the user why a worker cannot join, and giving up when waiting cannot help."""

import asyncio
import logging
import time
from collections.abc import Set

from pulsecast.node.errors import DuplicateError, JoinError
from pulsecast.node.net.dialling import CONNECT_S
from pulsecast.node.net.transport import HANDSHAKE_S, Transport
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.reporter import StatusReporter
from pulsecast.protocol.wire.identity import PeerId

BARE_ADDRESS_TIMEOUT_S = 10.0  # an address that was typed is more likely wrong than early
STILL_TRYING = "; still trying"
OTHER_PEERS_S = 4.0  # for a remembered peer to let us in, when the bootstrap peers will not

log = logging.getLogger("pulsecast")


class Joining:
    """A worker's first contact with its swarm, and why it fails. Use it on the node's loop.

    An invite may be older than its node, so by default a worker with one waits for ever.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        transport: Transport,
        reporter: StatusReporter,
        timeout_s: float | None,
        has_mirror: bool,
    ) -> None:
        self._has_mirror = has_mirror and endpoint.credentials.publisher is not None
        self._endpoint, self._transport, self._reporter = endpoint, transport, reporter
        unknown = endpoint.credentials.publisher is None
        self._timeout_s = BARE_ADDRESS_TIMEOUT_S if timeout_s is None and unknown else timeout_s
        self._has_joined, self._started_at = False, time.monotonic()
        self._errors: dict[PeerId, JoinError] = {}
        self._bootstrap = {contact.peer for contact in endpoint.bootstrap}

    @property
    def has_tried(self) -> bool:
        """Whether a peer has let this node in, or all that it was given have failed once."""
        return bool(self._transport.links) or len(self._errors) == len(self._bootstrap)

    def has_tried_all(self, greeted: Set[PeerId]) -> bool:
        """Whether each peer that it was given has either failed, or is among these."""
        is_late = time.monotonic() - self._started_at > CONNECT_S + HANDSHAKE_S
        return is_late or self._bootstrap <= self._errors.keys() | greeted

    @property
    def _is_in(self) -> bool:
        mirror = self._reporter.mirror
        return bool(self._transport.links or (mirror and mirror.entries))

    def failed(self, peer: PeerId, error: JoinError) -> None:
        log.debug("cannot reach %s: %s", peer, error)
        if isinstance(error, DuplicateError):
            # Any member could say so, and only those that we were told to trust may stop us.
            if peer in self._bootstrap or peer == self._endpoint.credentials.publisher:
                raise error
            self._reporter.error(str(error))
        if peer not in self._bootstrap:
            return
        is_news = str(error) != str(self._errors.get(peer))
        self._errors[peer] = error
        stays = self._has_joined or self._has_mirror
        if is_news and stays and error.stage in ("secret", "version") and error.lasting:
            self._reporter.error(str(error), lambda: peer in self._transport.links)
        elif is_news and not (self._is_in or self._timeout_s or error.lasting):
            self._reporter.error(f"{error}{STILL_TRYING}", lambda: self._is_in)

    async def run(self) -> None:
        """Returns once the node has a neighbour or a mirror. Raises `JoinError` on giving up."""
        loop = asyncio.get_running_loop()
        started_at = loop.time()
        knows_others = await asyncio.to_thread(self._endpoint.state.contacts)
        patience_s = OTHER_PEERS_S if knows_others else 0.0
        while self._endpoint.state.facts.role == "worker" and not self._is_in:
            waited_s, errors = loop.time() - started_at, list(self._errors.values())
            refused = len(errors) == len(self._bootstrap) and all(e.lasting for e in errors)
            refused &= not self._has_mirror
            late = self._timeout_s and waited_s > self._timeout_s
            if late or (errors and refused and waited_s >= patience_s):
                raise errors[0] if errors else JoinError("connect", "no peer has answered")
            await asyncio.sleep(0.1)
        self._timeout_s, self._has_joined = None, True
        if self._transport.links:
            log.info("joined the swarm; listening on %s", self._reporter.status().addresses[0])
