"""A small policy for the demo, trained for real by policy gradients in numpy.

It is a contextual bandit: shown a noisy version of one of 32 cues, it is rewarded for picking that
cue's action. As in large runs, Adam updates fp32 master weights, and rollouts use bf16 copies.
"""

from itertools import pairwise
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]

WIDTHS = (256, 1024, 1024, 1024, 32)
BATCH = 256
LEARNING_RATE = 1e-6
BETAS = (0.9, 0.99)


class Policy:
    """The demo's network, with its fp32 master weights and Adam's state."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self._cues = rng.standard_normal((WIDTHS[-1], WIDTHS[0]), np.float32)
        self._master: Arrays = {
            f"layers.{layer}.weight": rng.standard_normal((inputs, outputs), np.float32)
            * np.float32((2 / inputs) ** 0.5)
            for layer, (inputs, outputs) in enumerate(pairwise(WIDTHS))
        }
        self._moments = [
            {name: np.zeros_like(w) for name, w in self._master.items()} for _ in BETAS
        ]
        self._steps = 0

    def weights(self) -> Arrays:
        return {name: array.astype(ml_dtypes.bfloat16) for name, array in self._master.items()}

    def train(self) -> float:
        """One step of REINFORCE with a mean baseline. Returns the rollouts' expected reward."""
        served = {name: array.astype(np.float32) for name, array in self.weights().items()}
        answers = np.arange(BATCH) % WIDTHS[-1]
        inputs = [
            self._cues[answers] + 0.1 * self._rng.standard_normal((BATCH, WIDTHS[0]), np.float32)
        ]
        for weight in served.values():
            logits = inputs[-1] @ weight
            inputs.append(np.maximum(logits, 0))
        chances = np.exp(logits - logits.max(1, keepdims=True))
        chances /= chances.sum(1, keepdims=True)
        actions = (logits + self._rng.gumbel(size=logits.shape)).argmax(1)
        rewards = (actions == answers).astype(np.float32)

        slope = np.eye(WIDTHS[-1], dtype=np.float32)[actions] - chances
        slope *= (rewards - rewards.mean())[:, None] / BATCH
        self._steps += 1
        for name, below in reversed(list(zip(served, inputs, strict=False))):
            self._ascend(name, below.T @ slope)
            slope = slope @ served[name].T * (below > 0)
        return float(chances[np.arange(BATCH), answers].mean())

    def _ascend(self, name: str, gradient: NDArray[Any]) -> None:
        averages = []
        for moments, beta, value in zip(self._moments, BETAS, (gradient, gradient**2), strict=True):
            moments[name] = beta * moments[name] + (1 - beta) * value
            averages.append(moments[name] / (1 - beta**self._steps))
        self._master[name] += LEARNING_RATE * averages[0] / (np.sqrt(averages[1]) + 1e-8)
