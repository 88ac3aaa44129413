"""How long a trainer and a worker are held, beside plain torch: python -m benchmarks.pauses"""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.hosts import LOOPBACK
from benchmarks.measuring import Contestant, machine, race, show
from benchmarks.traces import MODEL
from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.store.weights import current_folder


def main() -> None:
    print(machine())
    torch.set_num_threads(1)
    trainer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    worker, other = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16) for _ in "ab"
    )
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as state,
        BlockingPublisher(state, dtype="bfloat16", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, listen=LOOPBACK) as subscriber,
    ):
        last: dict[str, Any] = {}

        def train() -> None:
            for weight in trainer.parameters():  # one bf16 step, in 0.25% of the weights
                flat = weight.data.view(-1).view(torch.int32)
                flat[torch.randint(len(flat), (len(flat) // 400,))] ^= 1 << 16

        def settle() -> None:
            update = last["update"] = subscriber.wait(last["version"].step)
            # The publisher still has its folder to write, which is not a worker's machine's job.
            while not (stored := current_folder(Path(state))) or stored.step != update.step:
                time.sleep(0.01)

        def cast() -> None:
            last["cast"] = {n: p.detach().bfloat16() for n, p in trainer.named_parameters()}

        times_s = race(
            {
                "publish": Contestant(
                    lambda: last.update(version=publisher.publish(trainer)), train
                ),
                "apply_to, 0.25% changed": Contestant(
                    lambda: last["update"].apply_to(worker), settle
                ),
                "plain cast and copy": Contestant(cast),
                "load_state_dict": Contestant(lambda: other.load_state_dict(last["cast"], False)),
            }
        )
        assert all(torch.equal(p, last["cast"][n]) for n, p in worker.named_parameters())
    show("SmolLM2-135M, one thread", [(n, f"{s * 1000:.1f} ms") for n, s in times_s.items()])


if __name__ == "__main__":
    main()
