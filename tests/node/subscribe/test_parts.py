"""Workers that hold only a part of the model."""

import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from pulsecast.codec import CheckpointError
from pulsecast.codec.errors import OutsidePartError
from pulsecast.node import (
    BlockingPublisher,
    BlockingSubscriber,
    HostNode,
    NodeError,
    WrongWeightsError,
    attach,
    placement_of,
)
from tests.fleet import LOOPBACK, error_line, run, until
from tests.models import BF16, bits
from tests.node.mirror.conftest import s3, s3_server  # noqa: F401
from tests.node.mirror.servers import web_server
from tests.node.tensors import experts

LAYERS, ROWS = 8, 16


class Run:
    """Eight layers of 2 MB, and a stack of 16 experts of 1 MB."""

    def __init__(self, root, stack):
        self.root, self._stack, self.rng = root, stack, np.random.default_rng(0)
        shapes = {f"layers.{n}.weight": (1024, 1024) for n in range(LAYERS)}
        shapes |= {f"layers.{n}.norm": (64,) for n in range(LAYERS)} | {"stack": (ROWS, 512, 1024)}
        self.weights = {
            name: (self.rng.standard_normal(shape, np.float32) / 50).astype(BF16)
            for name, shape in shapes.items()
        }

    def start(self, **options):
        self.publisher = BlockingPublisher(self.root / "origin", listen=LOOPBACK, **options)
        self._stack.enter_context(self.publisher).publish(self.weights, 0).result()
        self.invite, self.number = self.publisher.invite, 0
        return self

    def step(self, share=0.05, masks=(1,)):
        for array in self.weights.values():
            flat = array.view(np.uint16).ravel()
            places = self.rng.integers(0, flat.size, int(share * flat.size))
            flat[places] ^= self.rng.choice(np.array(masks, np.uint16), len(places))
        self.number += 1
        return self.publisher.publish(self.weights, self.number).result()

    def large_step(self):
        """Its patch has 2 MB, as a real one of 300 MB of weights does, and so dwarfs a piece."""
        return self.step(0.08, range(1, 128))

    def worker(self, only, invite=None, kind=BlockingSubscriber, **options):
        worker = kind(invite or self.invite, listen=LOOPBACK, only=only, **options)
        return self._stack.enter_context(worker)

    def latest(self, reader):
        return reader.wait(self.number, timeout=60)

    def layer(self, number):
        return {n: a for n, a in self.weights.items() if n.startswith(f"layers.{number}.")}


@pytest.fixture
def case(tmp_path):
    with ExitStack() as stack:
        yield Run(tmp_path, stack)


def received(worker):
    return worker.status().bytes_received


@pytest.mark.parametrize("codec", ["small", "fast"])
def test_an_eighth_costs_an_eighth(case, codec):
    """Each worker has the publisher to itself, so no piece is asked for twice, however late it is.

    Besides its own frames, a part then takes under four pieces: the patch's first and last, and
    the rest of those in which its frames begin and end.
    """
    with BlockingSubscriber(case.start(codec=codec).invite, listen=LOOPBACK) as whole:
        case.latest(whole)
        whole_bytes = received(whole)
    case.latest(part := case.worker("stack[4:8]"))
    assert received(part) < 0.16 * whole_bytes
    assert part.status().part_bytes * 8 == pytest.approx(part.status().model_bytes, rel=0.01)
    until(lambda: 4 << 20 in {worker.part_bytes for worker in case.publisher.status().fleet})
    for _ in range(3):
        before, version = received(part), case.large_step()
        assert bits(case.latest(part).weights()) == bits({"stack[4:8]": case.weights["stack"][4:8]})
        assert received(part) - before < 0.2 * version.patch_bytes
        assert case.latest(part).hash == version.hash
    assert (part.status().snapshots_applied, part.status().patches_applied) == (1, 3)


def test_a_part_keeps_no_block_besides_its_weights(case):
    """Weights lie in pages of their own, which tracemalloc does not see."""
    case.start()
    tracemalloc.start()
    case._stack.callback(tracemalloc.stop)
    case.latest(case.worker("stack[4:8]"))
    arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]

    def largest_bytes():
        return max(each.size for each in tracemalloc.take_snapshot().filter_traces(arrays).traces)

    until(lambda: largest_bytes() < 2 << 20)


def test_parts_give_a_joiner_the_whole_model_with_the_publisher_gone(case):
    case.start()
    parts = [
        case.worker([f"layers.{n}.*", f"layers.{n + 4}.*", f"stack[{4 * n}:{4 * n + 4}]"])
        for n in range(4)
    ]
    for _ in range(2):
        [*map(case.latest, parts)]
        case.step()
    case.publisher.close()
    assert bits(case.latest(case.worker(None, parts[0].invite)).weights()) == bits(case.weights)


def test_a_part_is_never_given_as_a_whole_model(case):
    case.start()
    update = case.latest(case.worker("layers.3.*", state_dir=case.root / "node"))
    model = {name: np.zeros_like(array) for name, array in case.weights.items()}
    with attach(case.root / "node") as unaware:
        theirs = case.latest(unaware)
        for read in (
            lambda: update.apply_to(model),
            lambda: update.verify(model),
            lambda: update.save(case.root / "saved"),
            lambda: theirs.apply_to(model),
            theirs.weights,
            lambda: next(theirs.changes()),
        ):
            with pytest.raises(OutsidePartError, match=r"'layers\.0\.weight' is outside"):
                read()
        with pytest.raises(OutsidePartError, match="'stack' is outside"):
            next(theirs.tensors(["stack"]))
    assert not any(array.any() for array in model.values())
    assert not (update.folder or (case.root / "saved").exists())
    assert "no folders of weights" in error_line(
        run("export", "--dir", case.root / "node", "-o", "x")
    )


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_stage_and_some_rows_follow_by_every_way_of_reading(case, is_attached):
    only = ["layers.3.*", "stack[3:6]"]
    reader = case.start().worker(only, state_dir=case.root / "node")
    reader = (
        case._stack.enter_context(attach(case.root / "node", only=only)) if is_attached else reader
    )

    def own():
        return case.layer(3) | {"stack": case.weights["stack"][3:6]}

    model, full, by_hand = (
        {n: np.zeros_like(a) for n, a in each.items()}
        for each in (own(), case.weights, case.weights)
    )
    for _ in range(3):
        update = case.latest(reader)
        for name, indices, values in update.changes():
            by_hand[name].ravel()[indices] = values
        update.apply_to(model)
        update.apply_to(full, only=only)
        update.verify(model)
        assert bits(model) == bits(own())
        assert bits(full) == bits(by_hand)
        assert bits({"": full["stack"][3:6]}) == bits({"": model["stack"]})
        assert not (full["stack"][:3].any() or full["stack"][6:].any())
        case.step()
    model["stack"][1, 2, 3] += 1
    with pytest.raises(WrongWeightsError, match="stack"):
        update.verify(model)


def test_a_tensor_that_repeats_another_comes_from_that_ones_frames(case):
    case.weights["layers.7.weight"] = case.weights["layers.0.weight"].copy()
    part = case.start().worker("layers.7.*")
    for step in (1, 2):
        case.latest(part)
        for layer in (0, 7):
            case.weights[f"layers.{layer}.weight"].view(np.uint16)[::3, ::7] ^= step
        case.weights["stack"].view(np.uint16)[:, ::3, ::7] ^= 1
        case.number = case.publisher.publish(case.weights, step).step
        assert bits(case.latest(part).weights()) == bits(case.layer(7))
    assert part.status().snapshots_applied == 1


@pytest.mark.parametrize(
    ("only", "cause"),
    [
        ("layer.3.*", "matches no tensor"),
        ("stack[8:17]", r"takes rows that 'stack', of shape \[16, 512, 1024\], lacks"),
        ("stack[4:4]", "takes rows"),
    ],
)
def test_a_pattern_that_does_not_fit_stops_the_node(case, only, cause):
    with pytest.raises(NodeError, match=cause):
        case.latest(case.start().worker(["layers.0.*", only]))


def test_a_part_has_no_disk_store(tmp_path):
    with pytest.raises(NodeError, match="needs --store memory"):
        BlockingSubscriber("invite", tmp_path, only="x", store="disk")
    with pytest.raises(NodeError, match="empty"):
        BlockingSubscriber("invite", only=[])


def test_a_change_of_layout_is_followed(case):
    part = case.start(new_layout=True).worker("layers.3.*")
    case.latest(part)
    case.weights["a.first"] = case.weights["layers.0.weight"] + 1
    case.weights["layers.3.extra"] = case.weights["layers.1.weight"] + 1
    for _ in range(2):
        case.step()
        assert bits(case.latest(part).weights()) == bits(case.layer(3))
    assert (part.status().snapshots_applied, part.status().patches_applied) == (2, 1)
    case.weights = case.layer(4)
    case.step()
    until(lambda: "matches no tensor" in (part.status().last_error or ""))
    assert part.latest.step == 2


def test_rot_in_a_part_is_repaired(case):
    part = case.start().worker("layers.3.*")
    case.latest(part)
    case.step()
    local = case.latest(part)._local
    local.weights.host.blocks[local.layout.places["layers.3.weight"][0]][5] ^= 1
    with pytest.raises(CheckpointError, match="damaged"):
        part.latest.weights()
    until(lambda: part.status().snapshots_applied == 2 and part.latest)
    assert bits(part.latest.weights()) == bits(case.layer(3))


@pytest.mark.parametrize("kind", ["folder", "web", "s3"])
def test_a_part_reads_only_its_own_from_a_mirror(case, kind, request):
    place = f"s3://weights/{case.root.name}" if kind == "s3" else case.root / "mirror"
    request.getfixturevalue("s3") if kind == "s3" else None
    case.start(mirror=place)
    until(lambda: case.publisher.status().mirror.step == 0)
    patch_bytes = sum(case.large_step().patch_bytes for _ in range(3))
    case.publisher.close()
    if kind == "web":  # which sends no ranges
        place = case._stack.enter_context(web_server(place)).url
    part = case.worker("stack[4:8]", mirror=place)
    assert bits(case.latest(part).weights()) == bits({"stack[4:8]": case.weights["stack"][4:8]})
    share = 2 if kind == "web" else 0.2
    assert received(part) < 0.7 * (4 << 20) + share * patch_bytes


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_part_grows_to_what_its_readers_ask_for(case, is_attached):
    node = reader = case.start().worker("auto", kind=HostNode, state_dir=case.root / "node")
    reader = case._stack.enter_context(attach(case.root / "node")) if is_attached else reader
    models = [{name: np.zeros_like(a) for name, a in case.layer(n).items()} for n in (2, 5)]
    assert (case.latest(reader).step, node.status().part_bytes) == (0, 0)
    for count in (1, 1, 2, 2):
        update = case.latest(reader)
        for number, model in zip((2, 5)[:count], models, strict=False):
            update.apply_to(model, only=f"layers.{number}.*")
            assert bits(model) == bits(case.layer(number))
        assert node.status().part_bytes // (2 << 20) == count
        case.step()
    assert node.status().snapshots_applied == 3


def test_a_reader_that_is_behind_is_told_to_take_the_version_that_has_grown(case):
    node = case.start().worker("auto")
    old = case.latest(node)
    case.step()
    until(lambda: node.latest.step == 1)
    with pytest.raises(OutsidePartError, match="has gone on to step 1"):
        next(old.tensors(["layers.1.weight"]))
    assert bits(dict(node.latest.tensors(case.layer(1)))) == bits(case.layer(1))


@pytest.mark.parametrize(("form", "is_stacked"), [("bf16", True), ("int4", False)])
def test_a_part_is_learned_from_an_engines_loader(case, form, is_stacked, monkeypatch):
    """The rank has two of 16 experts."""
    monkeypatch.setattr(experts, "EXPERTS", 16)
    monkeypatch.setattr(experts, "LAYERS", 1)
    size = 1024 if form == "int4" else 512
    monkeypatch.setattr(
        experts, "SHAPES", dict.fromkeys(experts.SHAPES, (size, size * (1 + is_stacked)))
    )
    case.weights = weights = experts.checkpoint(form, is_stacked)
    pair = case.start().publisher, case.worker("auto")
    repack = experts.marlin if form == "int4" else experts.hopper
    routes, _ = experts.follow(pair, weights, lambda: experts.Rank(repack), [0.001])
    assert not any("loader" in route for route in routes.values())
    assert pair[1].status().part_bytes < 0.45 * pair[1].status().model_bytes


def test_an_engine_is_refused_a_part_that_lacks_what_it_uses(case, monkeypatch):
    monkeypatch.setattr(experts, "SHAPES", dict.fromkeys(experts.SHAPES, (512, 512)))
    case.weights, rank = experts.checkpoint("bf16"), experts.Rank(experts.hopper)
    update = case.latest(case.start().worker(["embed.*", "*.experts.2.*"]))
    with pytest.raises(OutsidePartError, match=r"'layers\.0\.experts\.3\.w.\.weight' is outside"):
        update.apply_to(rank, loader=rank.load)
    assert placement_of(rank) is None
    case.latest(case.worker(["embed.*", "*.experts.[23].*"])).apply_to(rank, loader=rank.load)
    (fresh := experts.Rank(experts.hopper)).load(case.weights.items())
    assert all(map(torch.equal, rank.parameters(), fresh.parameters()))


def test_the_command_shows_its_part(fleet):
    publisher = fleet.publisher()
    node = fleet.worker("node", publisher.invite, "--only", "layers.1.weight", "--only", "auto")
    fleet.train(1)
    with attach(node.state, only="layers.1.weight") as host:
        host.wait(1, 60).mark_served()
        assert (
            "328 kB of 1.38 MB: layers.1.weight auto" in run("status", "--dir", node.state).stdout
        )
        publisher.until(
            lambda: "node (24% of it)" in run("status", "--dir", publisher.state).stdout
        )
    wrong = run(
        "node",
        "--bootstrap",
        publisher.invite,
        "--dir",
        fleet.root / "b",
        "--only",
        "x*",
        "--listen",
        LOOPBACK,
    )
    assert wrong.returncode and "'x*' matches no tensor" in wrong.stderr.splitlines()[-1]
