"""What is done with the swarm's own key: granting models, and changing the secret."""

import asyncio
import contextlib
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

from pulsecast.codec.files import durable
from pulsecast.codec.patch.on_disk import require_unused
from pulsecast.node.errors import NodeError
from pulsecast.node.options import Options, Strings
from pulsecast.node.publish import commands
from pulsecast.node.runtime import grant_book
from pulsecast.node.runtime.endpoint import merged, open_publisher_endpoint, stored_invite
from pulsecast.node.runtime.member import Member
from pulsecast.node.runtime.role import Role
from pulsecast.node.runtime.service import Service
from pulsecast.node.runtime.state import PRIVATE, StateFolder, is_running, require_publisher
from pulsecast.node.runtime.thread import NodeThread
from pulsecast.protocol.wire.identity import SEED_BYTES, Key
from pulsecast.protocol.wire.invite import Invite
from pulsecast.protocol.wire.messages import Contact, Listing

FIND_S = 6.0  # for a member to answer, or to dial this folder's address again
TALK_S = 0.5  # for grants to come from it, and to reach it


class Told(NamedTuple):
    """What a command has done."""

    neighbours: int  # that have been told
    grant: bytes = b""


async def carry_out(member: Member, command: commands.Command) -> str:
    listing = None
    if command.kind == "grant":
        listing = await member.grant(command.model, command.key)
    else:
        await member.rotate(command.kept)
    told = Told(len(member.transport.links), listing.grant if listing else b"")
    return msgspec.json.encode(told).decode()


def rotate(state_dir: Path, kept: list[str], bootstrap: Strings, key_file: Path | None) -> Told:
    """`kept` are the ids of the workers that get the new secret over their links."""
    require_publisher(state_dir)
    if kept or is_running(state_dir):
        return _ask(state_dir, commands.Command("rotate", kept=kept), bootstrap, key_file)
    opened = open_publisher_endpoint(state_dir, Options(), None, (), key_file)
    with contextlib.closing(opened) as endpoint:
        endpoint.take_secret(endpoint.next_secret())
        endpoint.save()
    return Told(0)


def withdraw(state_dir: Path, model: str, bootstrap: Strings, key_file: Path | None) -> Told:
    return _ask(state_dir, commands.Command("grant", model=model), bootstrap, key_file)


def grant(
    state_dir: Path, model: str, output: Path, bootstrap: Strings, key_file: Path | None
) -> Told:
    """Make `output` a new trainer's state folder. It appears whole or not at all."""
    require_publisher(state_dir)
    require_unused(output := output.expanduser().absolute())
    key, given = Key(secrets.token_bytes(SEED_BYTES)), merged(bootstrap).bootstrap
    draft = output.with_name(f".{output.name[:100]}.{secrets.token_hex(4)}")
    try:  # the folder comes first, since the last key is finished once the grant is out
        with contextlib.closing(StateFolder(draft, "publisher", key=key)) as state:
            state.write("key", key.seed.hex().encode() + b"\n", PRIVATE)
            command = commands.Command("grant", model=model, key=key.peer_id)
            told = _ask(state_dir, command, bootstrap, key_file)
            _fill(state, model, told.grant, state_dir, given)
        durable.rename(draft, output)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return told


def _fill(
    state: StateFolder, model: str, signed: bytes, swarms: Path, given: tuple[Contact, ...]
) -> None:
    invite = Invite.decode(stored_invite(swarms))
    contacts = {contact.peer: contact for contact in (*invite.bootstrap, *given)}
    invite = Invite(tuple(contacts.values()), invite.publisher, invite.secret)
    state.write("bootstrap", f"{invite.encode()}\n".encode(), PRIVATE)
    state.write(grant_book.FILE, grant_book.encoded([Listing(signed)]))
    with contextlib.suppress(OSError):
        state.write("peers.json", (swarms / "peers.json").read_bytes())
    facts = state.facts
    facts.model, facts.signer = model, state.key.peer_id
    facts.publisher, facts.public = invite.publisher, invite.secret is None
    state.save_facts()


def _ask(
    state_dir: Path, command: commands.Command, bootstrap: Strings, key_file: Path | None
) -> Told:
    """If no publisher runs on the folder, a node joins the swarm for as long as this takes."""

    async def visit(service: Service) -> str:
        member, endpoint = service.member, service.endpoint
        endpoint.require_swarms_key()
        is_known = endpoint.bootstrap or endpoint.book.grants or endpoint.state.contacts()
        for _ in range(int(FIND_S / 0.1) * bool(is_known)):
            if member.transport.links:
                await asyncio.sleep(TALK_S)
                break
            await asyncio.sleep(0.1)
        text = await carry_out(member, command)
        await asyncio.sleep(TALK_S * bool(member.transport.links))
        return text

    require_publisher(state_dir)
    if is_running(state_dir):
        return msgspec.json.decode(commands.ask(state_dir, command), type=Told)
    endpoint = open_publisher_endpoint(state_dir, Options(), None, bootstrap, key_file)
    node = NodeThread(endpoint, Options(store="memory", has_model=False), lambda _: Role())
    try:
        node.started.result()
        return msgspec.json.decode(node.call(visit).result(), type=Told)
    except OSError as error:
        raise NodeError(f"cannot write to {state_dir}: {error.strerror}") from None
    finally:
        node.stop().result()
