"""Once `apply_to` has passed, the worker's model says what the trainer's says."""

import copy

import peft
import pytest
import torch
import transformers

from pulsecast.codec import CheckpointError
from tests.fleet import sent
from tests.integrations.tiny import SIZES, model_of, nudge, same

TOKENS = torch.arange(9)[None]


def assert_refused(update, model, cause):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for check in (update.apply_to, update.verify):
        with pytest.raises(CheckpointError, match=cause):
            check(model)
    assert all(torch.equal(t, before[name]) for name, t in model.state_dict().items())


def assert_takes(update, model, trainer):
    update.apply_to(model)
    update.verify(model)
    assert torch.equal(model(TOKENS).logits, trainer(TOKENS).logits)


def adapted(*names, seed=0, **options):
    options = {"target_modules": ["q_proj"], "init_lora_weights": False} | options
    base = model_of("tied")
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, peft.LoraConfig(**options), (names or ["default"])[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**options))
    return model.eval()


def test_a_saved_buffer_that_the_version_lacks(pair):
    trainer, worker = torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
    trainer(torch.randn(8, 4))
    update = sent(pair, trainer.named_parameters())
    assert_refused(update, worker, "'running_mean', which this version lacks; publish the module")
    update.apply_to(worker, only=["weight", "bias"])
    sent(pair, trainer).apply_to(worker)
    assert same(worker, trainer)


def test_an_adapter_that_is_merged(pair):
    trainer, worker = adapted(), adapted(seed=1)
    assert_takes(update := sent(pair, trainer), worker, trainer)
    worker.merge_adapter()
    assert_refused(update, worker, "is merged into")


@pytest.mark.parametrize(
    "other", [{"lora_alpha": 32}, {"use_rslora": True}, {"alpha_pattern": {"q_proj": 3}}], ids=str
)
def test_an_adapter_of_another_strength(pair, other):
    update = sent(pair, trainer := adapted(**other))
    assert_refused(update, adapted(seed=1), f"'{next(iter(other))}' is")
    assert_takes(
        update, adapted(seed=1, lora_dropout=0.1, init_lora_weights=True, **other), trainer
    )


def test_an_adapter_that_is_turned_down_or_was_started_on_another_base(pair):
    update, worker = sent(pair, adapted()), adapted(seed=1)
    with worker.disable_adapter():
        assert_refused(update, worker, "disabled or rescaled")
    worker.model.model.layers[0].self_attn.q_proj.set_scale("default", 0.25)
    assert_refused(update, worker, "disabled or rescaled")
    assert_refused(sent(pair, adapted(init_lora_weights="pissa")), adapted(), "'init_lora_weights'")


@pytest.mark.parametrize("kind", ["PromptTuning", "PrefixTuning", "PromptEncoder"])
def test_a_learned_prompt_is_written_or_refused(pair, kind):
    def prompted(seed):
        base = model_of("tied")
        torch.manual_seed(seed)
        config = getattr(peft, f"{kind}Config")(task_type="CAUSAL_LM", num_virtual_tokens=4)
        return peft.get_peft_model(base, config).eval()

    update = sent(pair, trainer := prompted(0))
    if kind == "PromptEncoder":  # which computes it, with weights that are not saved
        with pytest.raises(CheckpointError, match="only a copy of 'prompt_embeddings'"):
            update.apply_to(prompted(1))
    else:
        assert_takes(update, prompted(1), trainer)


@pytest.mark.parametrize(
    "other",
    [
        {"sliding_window": None},
        {"final_logit_softcapping": None},
        {"layer_types": ["full_attention"] * 2},
    ],
    ids=str,
)
def test_a_model_that_leaves_out_a_window_or_a_cap(pair, other):
    trainer, worker = (
        transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SIZES, **config))
        for config in ({}, other)
    )
    assert_refused(sent(pair, trainer), worker, "in the version's config")


def test_an_adapter_of_another_name(pair):
    trainer, worker = adapted("math", "code"), adapted("math", "code", seed=1)
    assert_takes(sent(pair, trainer), worker, trainer)
    trainer.set_adapter("code")
    update = sent(pair, trainer)
    for model in (worker, adapted("math")):
        assert_refused(update, model, "is the adapter 'code', and the model's active one is 'math'")
    worker.set_adapter("code")
    for model in (worker, adapted(seed=2)):
        assert_takes(update, model, trainer)
    for model in (trainer, worker):
        model.set_adapter("math")
    assert torch.equal(worker(TOKENS).logits, trainer(TOKENS).logits)


@pytest.mark.parametrize(
    "other",
    [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}, {"rope_parameters": {"rope_theta": 500.0}}],
    ids=str,
)
def test_a_model_that_computes_otherwise(pair, other):
    def llama(**config):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **config))

    update = sent(pair, trainer := llama(**other))
    assert_refused(update, worker := llama(), "in the version's config")
    update.apply_to(worker.state_dict())
    assert same(worker, trainer)
    assert_takes(update, llama(use_cache=False, max_position_embeddings=99, **other), trainer)


def assert_every_stray_write_is_put_right(pair, trainer, worker, caplog):
    sent(pair, trainer).apply_to(worker)
    for number, weight in enumerate(worker.parameters()):
        assert caplog.text.count("something else has written") == number
        weight.data.view(-1)[weight.numel() // 3] += 1
        nudge(trainer.model.layers[0] if number % 3 else torch.nn.Module())
        sent(pair, trainer).apply_to(worker)
        assert same(trainer, copy.deepcopy(worker).cpu())


@pytest.mark.parametrize("kind", ["tied", "moe"])
def test_one_weight_that_torch_never_saw_written_is_put_right(pair, kind, caplog):
    assert_every_stray_write_is_put_right(pair, model_of(kind), model_of(kind, seed=1), caplog)


def test_the_same_on_a_device(pair, device, caplog):
    worker = model_of("moe", seed=1).to(device)
    assert_every_stray_write_is_put_right(pair, model_of("moe"), worker, caplog)


def test_strided_tensors_in_deterministic_mode(pair):
    weights, worker = {"w": torch.randn(512, 512)}, torch.nn.Module()
    worker.register_buffer("w", torch.zeros(512, 512).t())
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(3):
            weights["w"].view(-1)[::200] += 1
            (update := sent(pair, weights)).apply_to(worker)
            update.verify(worker)
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(worker.w, weights["w"])
