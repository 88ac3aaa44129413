"""Settling, before a node starts, which swarm it is in and where it can be reached."""

import errno
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from pulsecast.codec.files.reading import read_whole
from pulsecast.node.errors import NodeError
from pulsecast.node.net import dnsaddr
from pulsecast.node.net.addresses import Address, default_listen, listen_on, parse_all, reachable_at
from pulsecast.node.options import Options, PathLike, Strings, as_list
from pulsecast.node.runtime import grant_book
from pulsecast.node.runtime.grant_book import GrantBook
from pulsecast.node.runtime.state import PRIVATE, PRIVATE_FOLDER, StateFolder, require_facts
from pulsecast.node.runtime.status import retire_status
from pulsecast.protocol.errors import InviteError
from pulsecast.protocol.wire.grants import fingerprint, folder_of
from pulsecast.protocol.wire.handshake import Credentials
from pulsecast.protocol.wire.identity import public_key_of
from pulsecast.protocol.wire.invite import MAX_INVITE_CHARACTERS, Invite
from pulsecast.protocol.wire.messages import MAX_ADDRESSES, Contact

Parsed = TypeVar("Parsed")

RETIRED_SECRETS = 64
MAX_INVITE_FILE_BYTES = 4 * MAX_INVITE_CHARACTERS

log = logging.getLogger("pulsecast")


@dataclass
class Endpoint:
    """A node's state folder, credentials and listening sockets. Its methods block."""

    state: StateFolder
    credentials: Credentials
    bootstrap: tuple[Contact, ...]
    listeners: list[socket.socket]
    addresses: tuple[str, ...]
    book: GrantBook
    parent: "Endpoint | None" = None  # of the node, if this is for a model in a folder of its own
    is_parents_only: bool = False  # so that the node ends with it

    @property
    def root(self) -> "Endpoint":
        return self.parent or self

    @property
    def has_swarms_key(self) -> bool:
        return self.credentials.me == self.credentials.publisher

    def require_swarms_key(self) -> None:
        if not self.has_swarms_key:
            raise NodeError(
                f"{self.state.path} does not have the swarm's key; use the first folder"
            )

    def for_model(self, model: str, options: Options, is_only: bool = False) -> "Endpoint":
        path, key = self.state.path and self.state.path / folder_of(model), self.state.key
        if path:
            with suppress(OSError):  # which `StateFolder` has words for
                path.parent.mkdir(options.dir_mode or PRIVATE_FOLDER, exist_ok=True)
        state = StateFolder(path, "worker", None, options.dir_mode, retire_status, key)
        facts = state.facts
        facts.model, facts.in_memory = model, options.store == "memory"
        facts.publisher = self.credentials.publisher
        try:
            state.save_facts()
        except OSError as error:
            state.close()
            raise NodeError(f"cannot write to {path}: {error.strerror}") from None
        return replace(self, state=state, listeners=[], parent=self, is_parents_only=is_only)

    @property
    def invite(self) -> str:
        """An invite that leads through this node, and for a publisher through its relays too."""
        credentials = self.credentials
        others = self.bootstrap if self.state.facts.role == "publisher" else ()
        contacts = (Contact(credentials.me, self.addresses), *others)
        return Invite(contacts, credentials.publisher, credentials.secret).encode()

    def save(self) -> None:
        state, credentials = self.state, self.credentials
        state.facts.publisher = credentials.publisher
        state.facts.public = credentials.secret is None
        state.save_facts()
        if credentials.publisher:
            state.write("invite", f"{self.invite}\n".encode(), PRIVATE)
            if not self.has_swarms_key:
                joined = Invite(self.bootstrap, credentials.publisher, credentials.secret)
                state.write("bootstrap", f"{joined.encode()}\n".encode(), PRIVATE)

    def next_secret(self) -> bytes:
        self.require_swarms_key()
        if self.credentials.secret is None:
            raise NodeError("a public swarm has no secret; restart the publisher with --private")
        self.state.facts.generation += 1
        self.state.save_facts()
        return self.state.key.secret(self.state.facts.generation)

    def take_secret(self, secret: bytes, stays: frozenset[str] = frozenset()) -> None:
        """It does not block. Call `save` afterwards."""
        facts, old = self.state.facts, fingerprint(self.credentials.secret or b"").hex()
        facts.retired = [*facts.retired, old][-RETIRED_SECRETS:]
        self.credentials.rotate(secret, stays)

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()
        self.state.close()
        if self.parent and self.is_parents_only:
            self.parent.close()


def open_publisher_endpoint(
    folder: PathLike,
    options: Options,
    public: bool | None = None,
    bootstrap: Strings = (),
    key_file: PathLike | None = None,
) -> Endpoint:
    """`public` stays as it was unless it is given."""
    relays = merged(bootstrap)
    _check_addresses(options)
    state = StateFolder(folder, "publisher", key_file, options.dir_mode, retire_status)
    facts, key = state.facts, state.key
    if relays.publisher not in (None, facts.publisher if facts.signer else key.peer_id):
        state.close()
        raise NodeError("the bootstrap invite is for another publisher's swarm")
    if facts.signer:
        with ExitStack() as failure:
            failure.callback(state.close)
            if public not in (None, facts.public):
                raise NodeError("only the swarm's own key can make it public or private")
            stored = merged(str(Path(folder).expanduser().absolute() / "bootstrap"))
            secret = _unless_retired(relays, state).secret if relays.publisher else stored.secret
            failure.pop_all()
        known = {contact.peer: contact for contact in (*stored.bootstrap, *relays.bootstrap)}
        others = tuple(contact for peer, contact in known.items() if peer != key.peer_id)
        return _finish(state, Credentials(key.peer_id, facts.publisher, secret), others, options)
    if state.only_key_survives and relays.secret:  # an invite shows how often it was rotated
        facts.generation = next((n for n in range(10_000) if key.secret(n) == relays.secret), 0)
    secret = None if (facts.public if public is None else public) else key.secret(facts.generation)
    contacts = tuple(contact for contact in relays.bootstrap if contact.peer != key.peer_id)
    return _finish(state, Credentials(key.peer_id, key.peer_id, secret), contacts, options)


def open_worker_endpoint(
    folder: PathLike | None, options: Options, bootstrap: Strings, publisher: str | None = None
) -> Endpoint:
    """With no `bootstrap`, the one that the folder last used."""
    saved = Path(folder).expanduser() / "bootstrap" if folder else None
    if as_list(bootstrap) or (saved and saved.exists()):
        invite = merged(as_list(bootstrap) or str(saved))
    elif options.mirror is None:
        raise NodeError("give an invite or an address to join by (--bootstrap)")
    elif publisher:  # with a secret of its own, or anyone could take the weights from this node
        invite = Invite((), publisher, secrets.token_bytes(32))
    else:
        raise NodeError("a mirror is not trusted, so give an invite (--bootstrap) or --publisher")
    if publisher:
        _as_node_error(public_key_of, publisher)
        if invite.publisher not in (None, publisher):
            raise NodeError("the invite is for another publisher than the one given")
    _check_addresses(options)
    state = StateFolder(folder, "worker", None, options.dir_mode, retire_status)
    publisher = publisher or invite.publisher or state.facts.publisher
    if state.facts.publisher not in (None, publisher) and _has_followed(state):
        state.close()
        raise NodeError(f"{state.path} follows another publisher; use a new folder for this swarm")
    credentials = Credentials(state.key.peer_id, publisher, _unless_retired(invite, state).secret)
    return _finish(state, credentials, invite.bootstrap, options)


def stored_invite(folder: PathLike) -> str:
    path = Path(folder).expanduser()
    require_facts(path)
    if not (path / "invite").exists():
        raise NodeError(f"{path} has no invite, because its node has not joined a swarm yet")
    return _read(str(path / "invite")).strip()


def _has_followed(state: StateFolder) -> bool:
    traces = "manifests/*", "models/*/manifests/*", grant_book.FILE
    return (path := state.path) is not None and any(any(path.glob(each)) for each in traces)


def _unless_retired(invite: Invite, state: StateFolder) -> Invite:
    """A node that has stayed through a rotation may be started again by the same command."""
    if state.path and fingerprint(invite.secret or b"").hex() in state.facts.retired:
        with suppress(NodeError):
            return merged(str(state.path / "bootstrap"))
    return invite


def _finish(
    state: StateFolder, credentials: Credentials, bootstrap: tuple[Contact, ...], options: Options
) -> Endpoint:
    facts = state.facts
    with ExitStack() as failure:
        failure.callback(state.close)
        if facts.role == "publisher":  # its invite has gone out, so its addresses should stay
            facts.listen = as_list(options.listen) or facts.listen
            facts.announce = as_list(options.announce) or facts.announce
        else:
            facts.listen, facts.announce = as_list(options.listen), as_list(options.announce)
        facts.in_memory = options.store == "memory"
        book, listeners = GrantBook(state, credentials.publisher), list[socket.socket]()
        for text in facts.listen or default_listen():
            listeners.append(failure.enter_context(listen_on(Address.parse(text), facts.port)))
            facts.port = listeners[0].getsockname()[1]
        announced = [Address.parse(text) for text in facts.announce]
        announced = [address._replace(port=address.port or facts.port) for address in announced]
        addresses = tuple(map(str, announced or reachable_at(listeners)))
        _warn_of_unusable(announced, bootstrap)
        endpoint = Endpoint(state, credentials, bootstrap, listeners, addresses, book)
        try:
            endpoint.save()
        except OSError as error:
            raise NodeError(f"cannot write to {state.path}: {error.strerror}") from None
        failure.pop_all()
    return endpoint


def _check_addresses(options: Options) -> None:
    for text in as_list(options.listen) + as_list(options.announce):
        Address.parse(text)
    if len(as_list(options.announce)) > MAX_ADDRESSES:
        raise NodeError(f"at most {MAX_ADDRESSES} addresses can be announced")


def _warn_of_unusable(announced: list[Address], bootstrap: tuple[Contact, ...]) -> None:
    for address in announced:
        if address.is_wildcard:
            log.warning("nobody can dial %s; announce an address that others can reach", address)
    for text in (text for contact in bootstrap for text in contact.addresses):
        if not parse_all((text,)):
            log.warning("passing over the invite's address %r, which is not a TCP address", text)


def merged(bootstrap: Strings) -> Invite:
    """Several invites, addresses and files of either, as one invite."""
    texts = [part for text in as_list(bootstrap) for part in _read(str(text)).split(",")]
    invites = [_as_node_error(Invite.decode, named) for text in texts for named in _with_ids(text)]
    named = {(invite.publisher, invite.secret) for invite in invites if invite.publisher}
    if len(named) > 1:
        raise NodeError("the invites are for different swarms, or from before and after a rotation")
    addresses: dict[str, tuple[str, ...]] = {}
    for invite in invites:
        for contact in invite.bootstrap:
            if invite.publisher is None:
                Address.parse(contact.addresses[0])
            addresses[contact.peer] = addresses.get(contact.peer, ()) + contact.addresses
    publisher, secret = named.pop() if named else (None, None)
    return Invite(tuple(Contact(*item) for item in addresses.items()), publisher, secret)


def _with_ids(text: str) -> list[str]:
    """A bare `/dnsaddr/NAME` stands for each peer that its records name."""
    if not text.strip().startswith("/dnsaddr/") or "/p2p/" in text:
        return [text]
    text = text.strip().rstrip("/")
    peers = dict.fromkeys(peer for _, peer in dnsaddr.look_up(Address.parse(text).host))
    return [f"{text}/p2p/{peer}" for peer in peers]


def _read(text: str) -> str:
    """The text, or the contents of the file that it names."""
    try:
        data = read_whole(Path(text).expanduser(), MAX_INVITE_FILE_BYTES)
        return data.decode("utf-8-sig", "replace")
    except PermissionError:
        raise NodeError(f"cannot read the invite file {text}: permission denied") from None
    except (OSError, ValueError, RuntimeError) as error:
        if getattr(error, "errno", None) == errno.EFBIG:
            raise NodeError(f"bad address: the file {text} is too large to be an invite") from None
        first = text.strip().lstrip("/").partition("/")[0]
        if (
            "/" in text
            and "pulsecast1_" not in text
            and not first.lstrip("'\"/").startswith(("ip", "dns"))
        ):
            raise NodeError(
                f"bad address {text!r}: it is neither a multiaddr nor a file with an invite"
            ) from None
        return text


def _as_node_error(parse: Callable[[str], Parsed], text: str) -> Parsed:
    try:
        return parse(text)
    except InviteError as error:
        raise NodeError(str(error)) from None
