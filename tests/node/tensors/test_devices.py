"""The way that tensors on an accelerator take, run on the CPU's tensors and streams."""

import pytest
import torch

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.tensors import devices
from pulsecast.node.tensors.write import placement
from tests.fleet import LOOPBACK, sent
from tests.integrations.tiny import model_of


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_weights_are_cast_in_blocks_and_changes_are_sent_before_the_pause(
    tmp_path, monkeypatch, device, kind, caplog
):
    trainer, worker = model_of(kind).float().to(device), model_of(kind, seed=1).to(device)
    uses, real_stream, real_route = [], devices.side_stream, placement._route
    monkeypatch.setattr(devices, "side_stream", lambda *a: uses.append("read") or real_stream(*a))
    monkeypatch.setattr(placement, "_route", lambda *a: uses.append("sent") or real_route(*a))
    with (
        BlockingPublisher(tmp_path, dtype="bfloat16", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber,
    ):
        sent((publisher, subscriber), trainer).apply_to(worker)
        for _ in range(3):
            for weight in trainer.parameters():
                weight.data.view(-1)[::97] *= 1.02
            uses.clear()
            update = sent((publisher, subscriber), trainer)
            assert {"read", "sent"} <= set(uses)
            uses.clear()
            update.apply_to(worker)
            assert "sent" not in uses
            expected = {name: tensor.bfloat16() for name, tensor in trainer.state_dict().items()}
            assert all(torch.equal(t, expected[n]) for n, t in worker.state_dict().items())
    assert "something else has written" not in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_work_that_is_still_queued_on_the_callers_stream_comes_first(pair):
    trainer, worker = model_of("tied").cuda(), model_of("tied", seed=1).cuda()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            before = worker.lm_head.weight.clone()
            torch.cuda._sleep(1 << 30)
            for weight in trainer.parameters():
                weight.data.view(-1)[::97] *= 1.02
            update = sent(pair, trainer)
            torch.cuda._sleep(1 << 30)
            seen = worker.lm_head.weight.clone()  # as a forward pass that has not finished would
            update.apply_to(worker)
            torch.cuda._sleep(1 << 30)
            update.verify(worker)
            assert torch.equal(seen, before)
            assert all(map(torch.equal, worker.parameters(), trainer.parameters()))
