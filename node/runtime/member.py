"""A node as a member of its swarm: the links, grants and secret that all its models share."""

import asyncio
import logging
import threading
import time
from typing import Any, Protocol

from pulsecast.node import tasks
from pulsecast.node.errors import JoinError, NodeError
from pulsecast.node.net.link import Emit, Link
from pulsecast.node.net.switchboard import Switchboard
from pulsecast.node.net.transport import Transport
from pulsecast.node.options import Options
from pulsecast.node.runtime.endpoint import Endpoint
from pulsecast.node.runtime.joining import Joining
from pulsecast.node.runtime.reporter import StatusReporter
from pulsecast.protocol.errors import PeerError
from pulsecast.protocol.wire.grants import (
    DEFAULT,
    SHORT_ID,
    Grant,
    Rotation,
    Whereabouts,
    fingerprint,
)
from pulsecast.protocol.wire.identity import PeerId
from pulsecast.protocol.wire.messages import MAX_LISTINGS, Listing, Listings, Message, NewSecret

RETRY_S = 1.0  # between dials while it has no link
CALL_S = 120.0  # between dials of the bootstrap peers, which hold the models' swarms together

log = logging.getLogger("pulsecast")


class Tenant(Protocol):
    """A model's service, as the member sees it."""

    joining: Joining
    reporter: StatusReporter

    def heed_grants(self) -> None: ...

    def end(self, error: BaseException | None = None) -> None: ...


class Member:
    """Make it, and use it, on the node's loop."""

    def __init__(self, endpoint: Endpoint, options: Options) -> None:
        self.endpoint, self.book = endpoint, endpoint.book
        self.tenants: dict[str, Tenant] = {}  # by model; the first has made the node
        self.news = asyncio.Event()  # of grants; whoever waits for it clears it

        def make_transport(emit: Emit, tags: Any) -> Transport:
            known = endpoint.state.key, endpoint.credentials, endpoint.listeners, endpoint.addresses
            told = (lambda text: self._first.reporter.error(text), self._alarm)
            return Transport(*known, options, emit, tags, self._dial_failed, *told)

        self.board = Switchboard(make_transport, self._linked, self._heard)
        self.transport = self.board.transport
        self._is_unsaved, self._saving = False, asyncio.Lock()
        self._rotation: NewSecret | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def _first(self) -> Tenant:
        return next(iter(self.tenants.values()))

    async def start(self) -> None:
        asyncio.get_running_loop().set_exception_handler(self._crashed)
        await self.transport.start()
        self._tasks += map(tasks.spawn, (self._stay_in(), self.board.run(self._is_vital)))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.transport.stop()
        await self.save()

    def learn(self, listing: Listing, source: Link | None = None) -> None:
        """Keep it and pass it on, if it is news. Raises `PeerError` if it is forged."""
        if self.book.add(listing):
            for link in self.transport.links.values():
                if link is not source:
                    link.send(Listings([listing]))
            self._is_unsaved = True
            self.news.set()
            tasks.spawn(self.save())
            for tenant in [*self.tenants.values()]:
                tenant.heed_grants()
        elif grant := self.book.contested_by(listing):
            self.tenants.get(grant.model, self._first).reporter.error(
                f"two grants for {grant.model!r} have the same number, so each member keeps the "
                "key that it heard of first. One was made from an old copy of the swarm's folder; "
                "run `pulsecast grant` again, with a running member's invite as --bootstrap",
                lambda: self.book.of(grant.model) != grant,
            )

    async def save(self) -> None:
        """Returns once all that has been learned is on the disk."""
        async with self._saving:
            if self._is_unsaved:
                self._is_unsaved = False
                await asyncio.to_thread(self.book.save, self.book.listings)

    async def grant(self, model: str, key: PeerId) -> Listing:
        """Replace the model's trainer, or with no key withdraw it."""
        self.endpoint.require_swarms_key()
        last = self.book.of(model)
        if not key and not (last and last.key):
            raise NodeError(f"no key may publish {model!r}, so there is nothing to withdraw")
        serial, former = (last.serial + 1, last.key or last.former) if last else (1, "")
        listing = Listing(Grant(model, serial, key, former).sign(self.endpoint.state.key))
        self.learn(listing)
        if (kept := self.book.of(model)) is None or kept.serial != serial:
            raise NodeError("this swarm has as many models as it may; use one of their names again")
        await self.save()
        return listing

    def locate_trainer(self, grant: Grant) -> None:
        """On the trainer: tell every member where it is."""
        where = Whereabouts(time.time_ns(), self.endpoint.addresses)
        if self.book.of(grant.model) == grant:
            signed = self.book.listing(grant.model).grant
            self.learn(Listing(signed, where.sign(self.endpoint.state.key)))

    async def rotate(self, kept: list[str]) -> None:
        """Change the secret. Those kept get it over their links, and the trainers with them."""
        old, key = self.endpoint.credentials.secret, self.endpoint.state.key
        secret = await asyncio.to_thread(self.endpoint.next_secret)
        assert old
        ids = [*kept, key.peer_id, *(grant.key for grant in self.book.grants)] if kept else []
        stays = frozenset(peer[-SHORT_ID:] for peer in ids if peer)
        rotation = Rotation(fingerprint(old), fingerprint(secret), stays)
        await self._take_secret(rotation, NewSecret(rotation.sign(key), secret))
        log.info("the secret was rotated; %s need the new invite", "others" if kept else "workers")

    def _take_secret(self, rotation: Rotation, message: NewSecret) -> "asyncio.Future[None]":
        self._rotation = message
        self.endpoint.take_secret(message.secret, rotation.stays)
        for link in [*self.transport.links.values()]:
            self._hand_on_secret(link)
        return asyncio.get_running_loop().run_in_executor(None, self.endpoint.save)

    def _hand_on_secret(self, link: Link) -> None:
        credentials = self.endpoint.credentials
        if self._rotation is None or link.secret == credentials.secret:
            return
        if link.secret == credentials.former and link.peer[-SHORT_ID:] in credentials.stays:
            link.secret = credentials.secret
            link.send(self._rotation)
        else:
            link.close("the secret has changed")

    def _linked(self, link: Link) -> None:
        self._hand_on_secret(link)
        if self.book.swarm is None:
            self.book.swarm = self.endpoint.credentials.publisher
            tasks.spawn(self._pin_swarm())
        listings = self.book.listings
        for start in range(0, len(listings), MAX_LISTINGS):
            link.send(Listings(listings[start : start + MAX_LISTINGS]))

    async def _pin_swarm(self) -> None:
        text = "following publisher %s, as the bootstrap peer says; it is now pinned"
        log.info(text, self.book.swarm)
        await asyncio.to_thread(self.endpoint.save)
        for tenant in [*self.tenants.values()]:
            tenant.heed_grants()

    def _heard(self, link: Link, message: Message) -> None:
        try:
            if isinstance(message, Listings):
                for listing in message.listings:
                    self.learn(listing, link)
            elif isinstance(message, NewSecret):
                self._heard_secret(message)
        except PeerError as error:
            self._first.reporter.error(f"dropped {link.name}, which {error}")
            link.close(str(error))

    def _heard_secret(self, message: NewSecret) -> None:
        secret = self.endpoint.credentials.secret
        if secret is None or secret == message.secret or self.endpoint.has_swarms_key:
            return
        rotation = Rotation.verify(message.rotation, self.book.swarm or "")
        if (rotation.old, rotation.new) == (fingerprint(secret), fingerprint(message.secret)):
            log.info("the swarm's secret was rotated, and this node stays")
            self._take_secret(rotation, message).add_done_callback(self._stored_secret)

    def _stored_secret(self, done: "asyncio.Future[None]") -> None:
        if not done.cancelled() and (error := done.exception()):
            self._alarm(f"cannot store the new secret ({error}); give the new invite at a restart")

    def _is_vital(self, peer: PeerId) -> bool:
        trainers = (grant.key for grant in self.book.grants)
        return peer in (
            self.book.swarm,
            *trainers,
            *(each.peer for each in self.endpoint.bootstrap),
        )

    async def _stay_in(self) -> None:
        """The default model's core dials the bootstrap peers itself. No other core knows them."""
        known, called_at = await asyncio.to_thread(self.endpoint.state.contacts), -CALL_S
        bootstrap, links = self.endpoint.bootstrap, self.transport.links
        while True:
            default, now = self.book.of(DEFAULT), time.monotonic()
            port = self.board.ports.get(default.tag) if default else None
            is_apart = not any(contact.peer in links for contact in bootstrap)
            if (port is None or port.is_riding) and is_apart:
                if not links or now > called_at + CALL_S:
                    called_at = now
                    for contact in (*bootstrap, *(() if links else known[:8])):
                        self.board.dial(contact)
            elif not is_apart:
                called_at = now - CALL_S + 5 * RETRY_S  # one that restarts is soon called again
            await asyncio.sleep(5 * RETRY_S if links else RETRY_S)

    def _dial_failed(self, peer: PeerId, error: JoinError) -> None:
        self._first.joining.failed(peer, error)

    def _alarm(self, text: str) -> None:
        self._first.reporter.alarm(text)

    def _crashed(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault of our own. Stopping loudly is better than limping on half dead."""
        error = context.get("exception")
        if isinstance(error, OSError) and not context.get(tasks.FATAL):
            log.debug("%s: %r", context["message"], error)  # one connection's, which has ended
        elif error and self.tenants and self._first.reporter.is_running:
            # Python takes the thread pools away from a node that is still open as it exits.
            if not isinstance(error, NodeError) and threading.main_thread().is_alive():
                log.error("internal error", exc_info=error)
            for tenant in [*self.tenants.values()]:
                tenant.end(error)
