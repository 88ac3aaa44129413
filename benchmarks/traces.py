"""Real RL traces for the codec benchmark: GRPO with AdamW on SmolLM2-135M, adding numbers."""

import random
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REGIMES = {
    "early": "fp32 master weights that start on the bf16 grid",
    "late": "fp32 master weights anywhere in their rounding intervals, as after a long run",
    "bf16": "no master weights: every update is rounded to bf16",
}
SAVED_STEPS = (24, 25)
ROLLOUTS = 8


def recorded(root: Path, regime: str) -> list[Path]:
    """The regime's two checkpoints, trained now (about three minutes) unless they are there."""
    files = [root / regime / f"step_{step:04d}" / "model.safetensors" for step in SAVED_STEPS]
    if not all(file.exists() for file in files):
        print(f"recording {regime}: {REGIMES[regime]}", flush=True)
        _train(regime, dict(zip(SAVED_STEPS, files, strict=True)))
    return files


def _train(regime: str, files: dict[int, Path]) -> None:
    problems = random.Random(0)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    adam = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.99), weight_decay=0)
    if regime == "late":  # bf16 is the top half of fp32, so draw the bottom half at random
        for weight in model.parameters():
            offsets = torch.randint(-0x7FFF, 0x8000, weight.shape, dtype=torch.int32)
            weight.data.view(torch.int32).add_(offsets * (weight != 0))
    for step in range(1, max(files) + 1):
        _loss(model, tokenizer, problems.randint(101, 999), problems.randint(101, 999)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        served = {name: weight.data.bfloat16() for name, weight in model.named_parameters()}
        if regime == "bf16":
            model.load_state_dict(served, strict=False)
        if step in files:
            files[step].parent.mkdir(parents=True, exist_ok=True)
            save_file(served, files[step])


def _loss(model: Any, tokenizer: Any, left: int, right: int) -> Any:
    question = tokenizer(f"Question: What is {left} + {right}?\nAnswer:", return_tensors="pt")
    stop, asked = tokenizer.eos_token_id, question.input_ids.shape[1]
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": 16}
    tokens = model.generate(
        **question, **sampling, num_return_sequences=ROLLOUTS, pad_token_id=stop
    )
    answers = tokens[:, asked:]
    said = [re.findall("[0-9]+", text) for text in tokenizer.batch_decode(answers)]
    scores = torch.tensor([1 / (1 + abs(int(s[-1]) - left - right)) if s else 0.0 for s in said])
    advantage = (scores - scores.mean()) / (scores.std() + 1e-6)
    counted = torch.nn.functional.pad(answers[:, :-1] != stop, (1, 0), value=True).cumprod(1)
    logits = model(tokens).logits[:, asked - 1 : -1].transpose(1, 2)
    surprise = torch.nn.functional.cross_entropy(logits, answers, reduction="none")
    return (surprise * counted * advantage[:, None]).sum() / counted.sum()
