"""The main job, with separate processes over libp2p."""

import shutil
import signal

import torch
import transformers

from pulsecast.codec import diff, hash_checkpoint
from tests.fleet import run
from tests.models import Trainee, files_of, save


def test_four_workers_hold_every_step_and_transformers_generates_from_current(fleet):
    config = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    publisher = fleet.publisher()
    workers = [fleet.worker(f"w{n}", publisher.invite) for n in range(4)]
    for step in range(1, 5):
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 2e-7
        model.save_pretrained(fleet.root / "staging", max_shard_size="500KB")
        (fleet.root / "staging").rename(fleet.run_dir / f"step_{step:04d}")
        for worker in workers:
            fleet.holds(worker, step)

    served = transformers.AutoModelForCausalLM.from_pretrained(workers[0].state / "current")
    prompt = torch.tensor([[5, 6, 7]])
    saved = transformers.AutoModelForCausalLM.from_pretrained(fleet.run_dir / "step_0004")
    expected = saved.generate(prompt, max_new_tokens=8, do_sample=False)
    assert torch.equal(served.generate(prompt, max_new_tokens=8, do_sample=False), expected)

    workers[0].until(lambda: workers[0].status.peers == 4)
    status = workers[0].status_json()
    assert (status["step"], status["peers"]) == (4, 4)
    assert status["hash"] == hash_checkpoint(fleet.run_dir / "step_0004")
    assert (status["snapshots_applied"], status["patches_applied"]) == (1, 3)
    assert 0 < status["bytes_received"] < 1.2 * status["model_bytes"]
    assert "pulsecast1_" not in str(status) + publisher.log + workers[0].log


def test_a_stopped_worker_catches_up_by_patches_or_else_by_a_snapshot(fleet):
    publisher = fleet.publisher("--keep-patches", 3)
    worker = fleet.worker("worker", publisher.invite)
    fleet.train(1)
    fleet.holds(worker, 1)

    for steps, patches, snapshots in (((2, 3, 4), 3, 0), ((5, 6, 7, 8), 0, 1)):
        assert worker.stop() == 0
        for step in steps:
            fleet.train(step)
            publisher.reaches(step)
        # An older patch goes a few seconds after its version's folder.
        publisher.until(lambda: len(list((publisher.state / "patches").iterdir())) == 3)
        fleet.holds(worker.start(), steps[-1])
        status = worker.status
        assert (status.patches_applied, status.snapshots_applied) == (patches, snapshots)
        assert (status.bytes_received < status.model_bytes / 10) == (snapshots == 0)


def test_workers_need_neither_the_publisher_nor_their_bootstrap_node(fleet):
    publisher = fleet.publisher()
    first, second = (fleet.worker(name, publisher.invite) for name in ("first", "second"))
    for step in (1, 2):
        fleet.train(step)
        fleet.holds(first, step)
        fleet.holds(second, step)
    publisher.stop()

    late = fleet.worker("late", run("invite", "--dir", first.state).stdout)
    fleet.holds(late, 2)
    late.until(lambda: late.status.peers == 2)

    first.popen.kill()
    fleet.train(3)
    publisher.start()
    fleet.holds(late, 3)
    assert (late.status.snapshots_applied, late.status.patches_applied) == (1, 1)

    for node in (publisher, second, late):  # and then all of them restart at once
        node.stop(signal.SIGKILL)
    fleet.train(4)
    for node in (late, second, publisher):
        node.start()
    fleet.holds(late, 4)
    fleet.holds(second, 4)


def test_a_slow_joiner_converges_while_versions_outrun_its_snapshot(fleet):
    fleet.trainee = Trainee(rows=1024, layers=14)
    publisher = fleet.publisher()
    peer = fleet.worker("peer", publisher.invite)
    fleet.train(0)
    fleet.holds(peer, 0)
    slow = fleet.worker("slow", publisher.invite, "--download-limit", "8Mbit")
    slow.until(lambda: slow.status.peers)

    step = patch_bytes = 0
    while slow.step is None:
        step += 1
        assert step < 60
        fleet.train(step)
        publisher.reaches(step)
        patch_bytes += publisher.status.patch_bytes
    fleet.holds(slow, step)

    assert step > 4
    assert slow.status.snapshots_applied == 1
    snapshot_bytes = len(diff({}, fleet.trainee.weights()))
    assert slow.status.bytes_received < 1.2 * snapshot_bytes + patch_bytes


def test_the_publisher_waits_out_a_half_written_checkpoint(fleet):
    publisher = fleet.publisher()
    worker = fleet.worker("worker", publisher.invite)
    fleet.train(1)
    fleet.holds(worker, 1)

    whole = save(fleet.trainee.step(), fleet.root / "whole")
    half = shutil.copytree(whole, fleet.root / "half")
    weights = (whole / "model.safetensors").read_bytes()
    (half / "model.safetensors").write_bytes(weights[: len(weights) // 2])
    half = half.rename(fleet.run_dir / "checkpoint-2")
    publisher.until(lambda: "waiting for checkpoint-2" in publisher.log)
    assert publisher.status.step == 1

    (half / "model.safetensors").write_bytes(weights)
    worker.reaches(2)
    assert files_of(worker.state / "current") == files_of(whole)


def test_workers_can_start_first_and_a_resumed_run_is_followed_backwards(fleet):
    made = run("init", "--dir", fleet.root / "publisher", "--listen", "/ip4/127.0.0.1/tcp/0")
    worker = fleet.worker("worker", made.stdout)
    worker.until(lambda: "connect failed" in worker.log)
    fleet.train(8)
    fleet.train(5)  # completed last, so it is the one to start from
    publisher = fleet.publisher()
    fleet.holds(worker, 5)
    assert "step 8" not in publisher.log
    assert worker.status.last_error is None

    fleet.train(3, config={"model_type": "changed"}, shards=2)
    fleet.holds(worker, 3)
    assert worker.status.patches_applied == 1


def test_a_public_swarm_is_joined_by_a_bare_address_and_its_publisher_is_pinned(fleet):
    publisher = fleet.publisher("--public", "--no-bulk-lane")
    fleet.train(1)
    publisher.reaches(1)
    worker = fleet.worker("worker", publisher.status.addresses[0])
    fleet.holds(worker, 1)
    assert worker.status.publisher == publisher.status.peer_id
    assert publisher.status.peer_id in worker.log
    assert [peer.lane for peer in worker.status.neighbours] == ["libp2p"]


def test_the_demo_runs_without_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('the demo must not need torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = run("demo", "--steps", 3)
    assert result.returncode == 0, result.stderr
    last = next(line for line in result.stdout.splitlines() if line.startswith("   3 "))
    assert last.count(last.split()[-1]) == 4  # the trainer's hash, and each worker's
