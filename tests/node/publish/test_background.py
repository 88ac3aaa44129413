"""With an optimizer, weights are read while the trainer goes on, and never torn."""

import asyncio
import threading

import pytest
import torch

from pulsecast.codec import CheckpointError, version_hash
from pulsecast.node import BlockingPublisher, NodeError, Publisher
from tests.fleet import LOOPBACK
from tests.integrations.tiny import model_of
from tests.node.publish.quantizing import by_the_library, model_at, saved_tensors

TOKENS = torch.arange(32).view(2, 16)
NAME = "model.layers.1.mlp.down_proj.weight"


class Gate:
    """A transform that changes nothing, and can hold the reading up before one tensor."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()
        self.opened.set()

    def __call__(self, name, tensor):
        yield name, tensor
        if name == "model.layers.0.mlp.down_proj.weight":
            self.reached.set()
            assert self.opened.wait(60)

    def close(self):
        self.reached.clear()
        self.opened.clear()


def hash_of(model):
    return version_hash(saved_tensors(model))


def learn(model):
    model.zero_grad()
    model(TOKENS, labels=TOKENS).loss.backward()


@pytest.fixture(params=["own memory", "shared memory"])
def trainer(request, tmp_path):
    """Torch cannot clone shared memory lazily, so that is read as an accelerator's memory is."""
    model, gate = model_of("tied", dtype=torch.float32), Gate()
    model = model.share_memory() if request.param == "shared memory" else model
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with BlockingPublisher(tmp_path, listen=LOOPBACK, optimizer=optimizer, transform=gate) as ours:
        ours.publish(model).result()
        learn(model)
        optimizer.step()
        gate.close()
        yield model, optimizer, ours, gate
        gate.opened.set()


@pytest.mark.parametrize("form", [lambda model: model, torch.nn.Module.state_dict])
def test_publish_returns_and_only_the_next_step_waits(trainer, form):
    model, optimizer, publisher, gate = trainer
    gate.opened.set()
    publisher.publish(form(model)).result()
    gate.close()
    expected, order, addresses = hash_of(model), [], [p.data_ptr() for p in model.parameters()]
    publication = publisher.publish(form(model))
    assert gate.reached.wait(60)
    learn(model)
    optimizer.register_step_post_hook(lambda *_: order.append(gate.opened.is_set()))
    threading.Timer(0.1, gate.opened.set).start()
    optimizer.step()
    assert order == [True]
    assert publication.hash == expected != hash_of(model)
    assert [p.data_ptr() for p in model.parameters()] == addresses  # nothing was left to be copied


def one_value_through_data(model):
    model.get_parameter(NAME).data[3, 5] += 1


def one_that_has_been_read(model):
    model.model.embed_tokens.weight.data[3, 5] += 1


def another_optimizer(model):
    torch.optim.SGD(model.parameters(), lr=1.0, fused=True).step()


def moving_away(model):
    model.get_parameter(NAME).data = model.get_parameter(NAME).data.clone()


@pytest.mark.parametrize(
    "write", [one_value_through_data, one_that_has_been_read, another_optimizer, moving_away]
)
def test_any_other_write_fails_that_version_alone(trainer, write):
    model, _, publisher, gate = trainer
    publication = publisher.publish(model)
    write(model)
    gate.opened.set()
    for call in (publication.result, lambda: publisher.publish(model)):
        with pytest.raises(CheckpointError, match="while the model was being read"):
            call()
    assert publisher.status().step == 0
    assert publisher.publish(model).hash == hash_of(model)


def test_freeing_a_storage_waits_for_the_reading_and_fails_the_version(tmp_path):
    model, gate = model_of("tied"), Gate()
    optimizer = torch.optim.AdamW(model.parameters())
    storage = model.get_parameter(NAME).untyped_storage()
    with BlockingPublisher(tmp_path, listen=LOOPBACK, optimizer=optimizer, transform=gate) as ours:
        ours.publish(model)
        gate.close()
        ours.publish(model)
        threading.Timer(0.1, gate.opened.set).start()
        storage.resize_(0)
        assert gate.opened.is_set() and not storage.nbytes()
        with pytest.raises(CheckpointError, match=f"{NAME}' was offloaded"):
            ours.wait_until_read()


def test_a_write_that_is_undone_again_is_never_published(trainer):
    model, _, publisher, gate = trainer
    weight, expected = model.get_parameter(NAME).data, hash_of(model)
    last, before = threading.Event(), weight.clone()

    def until_read(name, tensor):
        yield from gate(name, tensor)
        if name == NAME:
            weight.copy_(before)
            last.set()

    publisher._sources.transform = until_read
    publication = publisher.publish(model)
    weight.zero_()
    gate.opened.set()
    assert last.wait(60)
    if weight.is_shared():
        with pytest.raises(CheckpointError, match=NAME):
            publisher.wait_until_read()
    else:
        assert publication.hash == expected


def test_a_buffer_that_the_forward_pass_updates_goes_out_as_it_was(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8))
    model.register_buffer("nothing", torch.empty(0, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with BlockingPublisher(tmp_path, listen=LOOPBACK, optimizer=[optimizer]) as publisher:
        for _ in range(20):
            expected, publication = version_hash(model.state_dict()), publisher.publish(model)
            model(torch.randn(4, 8)).square().sum().backward()
            optimizer.step()
            assert publication.hash == expected


def test_a_step_that_goes_back_or_a_generator_is_read_before_publish_returns(trainer):
    model, _, publisher, gate = trainer
    gate.opened.set()
    publisher.publish(model, 5)
    for source, step in [(lambda: model, 3), (lambda: (p for p in model.named_parameters()), 4)]:
        expected, publication = hash_of(model), publisher.publish(source(), step)
        one_value_through_data(model)
        assert publication.hash == expected


def test_the_asyncio_publisher_quantises_in_the_background(tmp_path):
    model = model_at(kind="moe")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    async def train():
        options = {"optimizer": optimizer, "quantize": "NVFP4A16", "listen": LOOPBACK}
        async with Publisher(tmp_path, **options) as publisher:
            for step in range(3):
                expected = version_hash(by_the_library(saved_tensors(model), "NVFP4A16"))
                publication = await publisher.publish(model, step)
                learn(model)
                optimizer.step()
                assert (await publication.announced()).hash == expected

    asyncio.run(train())


def test_closing_publishes_what_is_still_being_read(trainer):
    model, optimizer, publisher, gate = trainer
    publication = publisher.publish(model)
    threading.Timer(0.1, gate.opened.set).start()
    publisher.close()
    assert publication.result(0).hash == hash_of(model)
    assert not optimizer._optimizer_step_pre_hooks
    with pytest.raises(NodeError, match="optimizer must be"):
        BlockingPublisher("state", optimizer=model)
