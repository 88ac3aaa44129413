"""Telling the user why a worker cannot join, and giving up when waiting cannot help."""

import asyncio
import logging
from typing import TYPE_CHECKING

from pulsecast.node.errors import JoinError
from pulsecast.protocol.identity import PeerId

if TYPE_CHECKING:
    from pulsecast.node.service import Service

BARE_ADDRESS_TIMEOUT_S = 10.0
STILL_TRYING = "; still trying"
RETRY_S = 1.0
OTHER_PEERS_S = 4.0  # for a remembered peer to let us in, when the bootstrap peers will not

log = logging.getLogger("pulsecast")


class Joining:
    """An invite may be older than its node, so by default a worker with one waits for ever."""

    def __init__(self, service: "Service", timeout_s: float | None) -> None:
        self._service = service
        unknown = service.enrolment.credentials.publisher is None
        self._timeout_s = BARE_ADDRESS_TIMEOUT_S if timeout_s is None and unknown else timeout_s
        self._has_joined = False
        self._errors: dict[PeerId, JoinError] = {}
        self._bootstrap = {contact.peer for contact in service.enrolment.bootstrap}

    def failed(self, peer: PeerId, error: JoinError) -> None:
        log.debug("cannot reach %s: %s", peer, error)
        service = self._service
        if peer not in self._bootstrap:
            return
        is_news = str(error) != str(self._errors.get(peer))
        self._errors[peer] = error
        if is_news and self._has_joined and error.stage in ("secret", "version") and error.lasting:
            service.reporter.error(str(error))
        elif is_news and not (service.transport.links or self._timeout_s or error.lasting):
            service.reporter.error(f"{error}{STILL_TRYING}")

    async def run(self) -> None:
        service, loop = self._service, asyncio.get_running_loop()
        started_at, next_dial_at = loop.time(), 0.0
        patience_s = OTHER_PEERS_S if service.enrolment.state.contacts() else 0.0
        while service.enrolment.state.facts.role == "worker" and not service.transport.links:
            waited_s, errors = loop.time() - started_at, list(self._errors.values())
            refused = len(errors) == len(self._bootstrap) and all(e.lasting for e in errors)
            late = self._timeout_s and waited_s > self._timeout_s
            if late or (errors and refused and waited_s >= patience_s):
                service.end(errors[0] if errors else JoinError("connect", "no peer has answered"))
                return
            if service.core is None and loop.time() >= next_dial_at:  # there is no core to do it
                next_dial_at = loop.time() + RETRY_S
                for contact in service.enrolment.bootstrap:
                    service.transport.dial(contact)
            await asyncio.sleep(0.1)
        self._timeout_s, self._has_joined = None, True
        if (service.reporter.last_error or "").endswith(STILL_TRYING):
            service.reporter.last_error = None
        if service.transport.links:
            log.info("joined the swarm; listening on %s", service.reporter.status().addresses[0])
