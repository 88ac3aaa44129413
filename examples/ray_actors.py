"""A trainer and two rollout workers as Ray actors: python examples/ray_actors.py

Only the invite and each publication pass through Ray. The weights go by pulsecast.
"""

import sys
import tempfile
from typing import Any

import ray
import torch

from pulsecast.node import BlockingPublisher, BlockingSubscriber, Publication


class Trainer:
    def __init__(self, state_dir: str, **options: Any) -> None:
        self.model = torch.nn.Linear(256, 256)
        self.publisher = BlockingPublisher(state_dir, dtype="bfloat16", **options).open()

    def invite(self) -> str:
        return self.publisher.invite

    def train(self, step: int) -> Publication:
        torch.nn.init.constant_(self.model.bias, step)
        return self.publisher.publish(self.model, step)  # Ray waits for its hash as it pickles it

    def close(self) -> None:
        self.publisher.close()


class Worker:
    def __init__(self, invite: str, name: str, **options: Any) -> None:
        self.model = torch.nn.Linear(256, 256).bfloat16()
        self.subscriber = BlockingSubscriber(invite, name=name, **options).open()

    def roll_out(self, version: Publication) -> float:
        self.subscriber.wait(hash=version.hash, timeout=120).apply_to(self.model)
        return self.model(torch.zeros(256).bfloat16()).mean().item()

    def close(self) -> None:
        self.subscriber.close()


def main(state_dir: str, **options: Any) -> list[list[float]]:
    trainer = ray.remote(Trainer).remote(state_dir, **options)
    invite = trainer.invite.remote()
    workers = [ray.remote(Worker).remote(invite, f"worker-{n}", **options) for n in range(2)]
    results = []
    for step in range(3):
        version = trainer.train.remote(step)
        results.append(ray.get([worker.roll_out.remote(version) for worker in workers]))
    ray.get([actor.close.remote() for actor in (*workers, trainer)])
    return results


if __name__ == "__main__":
    print(main(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp()))
