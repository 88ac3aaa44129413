"""What transformers makes of a version, and which of its tensors an engine has missed.

One stale tensor among hundreds moves the answers less than an engine's rounding does. But it moves
them in a direction that is known, and rounding has no liking for that. A backward pass measures the
engine's error along every tensor's direction at once, and the likeliest are then tried exactly.

Importing this imports torch and transformers.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

PROMPTS, TOKENS, BATCH = 32, 64, 8
DRAWS = 6  # of the errors with random signs, which show how large chance makes each measure
TRIED, SUSPECT = 5, 3.0
CERTAIN = 6.0  # standard deviations, which chance passes once in tens of millions
LEAST_PART = 0.25  # of a tensor's effect; transformers fuses some that a checkpoint keeps apart


class Verdict(NamedTuple):
    """Each expert counts as a tensor of its own."""

    stale: list[str]
    faint: int  # tensors that move the answers too little for this to show
    tensors: int


def prompts_for(folder: Path) -> list[list[int]]:
    """Random tokens reach more experts than text. Special ones are at the vocabulary's ends."""
    size = AutoConfig.from_pretrained(folder).get_text_config().vocab_size
    shape, generator = (PROMPTS, TOKENS), torch.Generator().manual_seed(0)
    return torch.randint(size // 20, size * 9 // 10, shape, generator=generator).tolist()  # type: ignore[no-any-return]


class Reference:
    """One version in fp32, or its own rounding would show in both the error and the direction."""

    def __init__(self, folder: Path, prompts: list[list[int]]) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._batches = torch.tensor(prompts).split(BATCH)
        self.expected = self._all()

    def weights(self) -> dict[str, Any]:
        return {n: w for n, w in self._model.named_parameters() if w.is_floating_point()}

    def judge(self, answers: Any, base: dict[str, Any]) -> Verdict:
        """`answers` are the engine's. `base` has the weights that this version was made from."""
        errors = answers - self.expected
        errors, weights = errors - errors.mean(), self.weights()
        places = [(n, at) for n, weight in weights.items() for at in _slabs(weight)]
        measures = self._measures(errors, weights, base)
        spreads = measures[1:].square().mean(0).sqrt()
        scores, stale = (measures[0] / spreads).nan_to_num(0.0), []
        for number in scores.argsort(descending=True)[:TRIED].tolist():
            name, at = places[number]
            if scores[number] > SUSPECT and self._explains(
                errors, weights[name][at], base[name][at]
            ):
                stale.append(name if at is ... else f"{name}[{at}]")
        faint = int((spreads <= CERTAIN * errors.square().mean()).sum())
        return Verdict(stale, faint, len(places))

    def _measures(self, errors: Any, weights: dict[str, Any], base: dict[str, Any]) -> Any:
        """A column for each tensor. The first row is of the errors, and the others of the draws."""
        generator, total = torch.Generator().manual_seed(0), 0
        wanted = [weight.requires_grad_() for weight in weights.values()]
        for tokens, own in zip(self._batches, errors.split(BATCH), strict=True):
            found, rows = self._log_probabilities(tokens), []
            signs = torch.randint(2, (DRAWS, *own.shape), generator=generator) * 2 - 1
            for along in (own, *(own * signs)):
                slopes = torch.autograd.grad(found, wanted, along, True, materialize_grads=True)
                with torch.no_grad():
                    pairs = zip(weights.items(), slopes, strict=True)
                    terms = (slope.mul(base[name] - weight) for (name, weight), slope in pairs)
                    rows.append(torch.stack([t[at].sum() for t in terms for at in _slabs(t)]))
            total += torch.stack(rows)
        return total

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _explains(self, errors: Any, live: Any, old: Any) -> bool:
        kept = live.clone()
        live.copy_(old)
        effect = self._all() - self.expected
        live.copy_(kept)
        terms = effect * errors
        is_certain = terms.sum() > CERTAIN * terms.norm()  # which a few tipped routers cannot be
        return bool(is_certain and terms.sum() > LEAST_PART * effect.square().sum())

    def _all(self) -> Any:
        with torch.no_grad():
            return torch.cat([*map(self._log_probabilities, self._batches)])

    def _log_probabilities(self, tokens: Any) -> Any:
        logits = self._model(tokens, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]


def _slabs(tensor: Any) -> Iterator[Any]:
    return iter(range(len(tensor)) if tensor.ndim == 3 and tensor.shape[1] > 1 else [...])
