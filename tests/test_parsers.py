"""Whatever is done to a sound input, its parser gives a result or its own kind of error."""

import contextlib
import json
from pathlib import Path
from random import Random

import base58
import msgspec
import numpy as np
import pytest
import safetensors
from blake3 import blake3
from safetensors.numpy import save

from pulsecast.codec import CodecError, hash_checkpoint
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.model.arrays import ArrayWeights
from pulsecast.codec.model.table import BlockTable
from pulsecast.node import NodeError, Status, read_status
from pulsecast.node.net.addresses import Address
from pulsecast.node.runtime.state import StateFolder
from pulsecast.node.store.content import ContentStore
from pulsecast.node.tensors.read.cast_checkpoint import CastPlan
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.protocol.errors import InviteError, PeerError, RefusedError
from pulsecast.protocol.wire import invite, messages, records
from pulsecast.protocol.wire.grants import Grant
from pulsecast.protocol.wire.handshake import Credentials
from pulsecast.protocol.wire.identity import Key
from pulsecast.sim import ScenarioError, load_scenario

GOLDEN = Path(__file__).parent / "golden"
FACTS = json.loads((GOLDEN / "facts.json").read_text())
KEY = Key(bytes(32))
WEIGHTS = {"a": np.ones((2, 3), "f2"), "b": np.ones((), "i8"), "c": np.ones((0, 2), "f4")}
MANIFEST = messages.decode(bytes.fromhex(FACTS["wire"]["Announce"])).manifest
ODD_BYTES = [
    b"-",
    b"9" * 25,
    b"[" * 3000,
    b"\x91" * 3000,
    b"\xff",
    b"\0",
    b"\\ud800",
    b"\xdd\xff",
    b"1e999",
]
ODD_VALUES = [None, True, -1, 0, 2**63 - 1, 1.5, "", "F4", "..", "a\0", [], [[]], [2**40] * 3, {}]


def mutants(sound, codec=None, count=400):
    """With its bytes changed; and, given its codec, with a well-formed but odd value in it."""
    rng = Random(0)
    for _ in range(count):
        data = bytearray(sound)
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(data) + 1)
            new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(ODD_BYTES)])
            data[at : at + rng.choice([0, 1, 1, 1, 8, len(data)])] = new
        yield bytes(data)
        if codec:
            yield codec.encode(with_odd_value(codec.decode(sound), rng))


def with_odd_value(value, rng):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_odd_value(value[key], rng)
    return value


def accepted(parse, error, inputs):
    """The inputs that passed. Some must have been refused, or nothing was tested."""
    inputs, passed = list(inputs), []
    for data in inputs:
        with contextlib.suppress(error):
            parse(data)
            passed.append(data)
    assert len(passed) < len(inputs)
    return passed


def in_file(path, parse):
    def write_and_parse(data):
        path.write_bytes(data)
        return parse()

    return write_and_parse


def test_safetensors_files(tmp_path):
    sound, path = save(WEIGHTS, {"format": "pt"}), tmp_path / "model.safetensors"
    end = 8 + int.from_bytes(sound[:8], "little")
    headers = mutants(sound[8:end], msgspec.json)
    files = [len(text).to_bytes(8, "little") + text + sound[end:] for text in headers]
    parse = in_file(path, lambda: hash_checkpoint(path))
    for data in accepted(parse, CodecError, [*files, *mutants(sound)]):
        assert safetensors.deserialize(data) is not None  # so an engine can load what we pass on


def test_shard_indexes(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(save(WEIGHTS))
    sound = json.dumps({"metadata": {}, "weight_map": dict.fromkeys(WEIGHTS, "m.safetensors")})

    def parse():
        CastPlan(Checkpoint(tmp_path).listing, Cast("float32"))

    index = tmp_path / "model.safetensors.index.json"
    assert accepted(in_file(index, parse), CodecError, mutants(sound.encode(), msgspec.json))


def test_block_tables():
    table = BlockTable.of(ArrayWeights(WEIGHTS))
    tables = [
        b"PCTABLE1" + len(layout).to_bytes(8, "little") + layout + b"".join(table.hashes)
        for layout in mutants(table.layout.encoded, msgspec.msgpack)
    ]
    for data in accepted(BlockTable.decode, CodecError, [*tables, *mutants(table.encoded)]):
        assert BlockTable.decode(data).encoded == data


def test_manifests_under_a_true_signature():
    sound = msgspec.msgpack.decode(MANIFEST, type=records.Manifest)

    def parse(data):
        head = records.Head(sound.epoch, sound.sequence, sound.step, 0, blake3(data).digest())
        return records.Version.verify(records.sign_head(head, KEY), data, KEY.peer_id).manifest

    for data in accepted(parse, PeerError, mutants(MANIFEST, msgspec.msgpack)):
        manifest = parse(data)
        assert all(manifest.piece_size(index) > 0 for index in range(manifest.pieces))


@pytest.mark.parametrize("kind", FACTS["wire"])
def test_messages_as_the_first_on_a_link(kind):
    def parse(data):
        Credentials("me", None, None).admit("peer", messages.decode(data), dialling=True)

    sound = bytes.fromhex(FACTS["wire"][kind])
    inputs = (sound[:1] + data for data in mutants(sound[1:], msgspec.msgpack, 100))
    assert not accepted(parse, (PeerError, RefusedError), inputs) or kind == "Hello"


def test_invites_under_a_true_checksum():
    def parse(body):
        text = base58.b58encode(body + blake3(body).digest(4)).decode()
        return invite.Invite.decode(f"pulsecast1_{text}")

    sound = base58.b58decode(FACTS["invite"].partition("_")[2])[:-4]
    for body in accepted(parse, InviteError, mutants(sound, msgspec.msgpack, 200)):
        assert invite.Invite.decode(parse(body).encode()) == parse(body)


@pytest.mark.parametrize(
    "sound", ["/ip4/192.0.2.7/tcp/41", "/ip6/::1/tcp/41", "/dns/a.example/tcp/4"]
)
def test_addresses(sound):
    texts = (data.decode(errors="replace") for data in mutants(sound.encode()))
    for address in map(Address.parse, accepted(Address.parse, NodeError, texts)):
        assert Address.parse(str(address)) == address
        assert address.is_loopback in (True, False)


@pytest.mark.parametrize("name", ["state.json", "peers.json", "status.json", "key"])
def test_state_files(tmp_path, name):
    sound = {
        "state.json": (GOLDEN / "state/state.json").read_bytes(),
        "peers.json": msgspec.json.encode([[KEY.peer_id, ["/ip4/192.0.2.7/tcp/41"]]]),
        "status.json": msgspec.json.encode(Status(role="publisher")),
        "key": KEY.seed.hex().encode(),
    }
    for file, data in sound.items():
        (tmp_path / file).write_bytes(data)

    def parse():
        with contextlib.closing(StateFolder(tmp_path, "publisher")) as state:
            if not state.contacts() or read_status(tmp_path).publisher:
                raise NodeError("the file was taken to be absent")

    inputs = mutants(sound[name], None if name == "key" else msgspec.json, 200)
    accepted(in_file(tmp_path / name, parse), NodeError, inputs)


def test_stored_manifests(tmp_path):
    content, stored = ContentStore(tmp_path), min((GOLDEN / "state/manifests").iterdir())
    sound = stored.read_bytes()
    for data in mutants(sound, msgspec.msgpack, 200):
        (tmp_path / "manifests" / stored.name).write_bytes(data)
        assert len(content.load(Grant.implied(KEY.peer_id)).versions) == (data == sound)


def test_scenarios(tmp_path):
    sound = (Path(__file__).parent.parent / "sim/scenarios/churn.toml").read_bytes()
    path = tmp_path / "scenario.toml"
    assert accepted(in_file(path, lambda: load_scenario(path)), ScenarioError, mutants(sound))
