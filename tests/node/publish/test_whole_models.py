"""A version is the trainer's whole model at one moment, or it is refused and the last one stays."""

import asyncio
import json
import threading

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, Publisher
from tests.fleet import LOOPBACK, error_line, published, run, sent
from tests.integrations.tiny import SIZES, model_of, nudge
from tests.models import save

TOKENS = torch.arange(9)[None]


def llama(**config):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **config)).eval()


def assert_loads_as(folder, model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("less", "cause"),
    [
        ({"kept": torch.zeros(4)}, "lacks tensors that the last one had: 'other'"),
        ({"kept": torch.zeros(2), "other": torch.ones(3)}, r"'kept' was \[4\] and is now \[2\]"),
    ],
)
def test_less_than_the_last_version_is_refused_unless_it_is_meant(tmp_path, less, cause):
    whole = {"kept": torch.ones(4), "other": torch.ones(3)}
    for _ in ("in one run", "after a restart"):
        with BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher:
            if publisher.status().hash is None:
                publisher.publish(whole).result()
            with pytest.raises(CheckpointError, match=cause):
                publisher.publish(less)
        assert hash_checkpoint(tmp_path / "current") == version_hash(whole)
    with BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher:
        assert publisher.publish(less, new_layout=True).hash == version_hash(less)
        assert publisher.publish(whole).hash == version_hash(whole)


def test_the_command_refuses_such_a_checkpoint_and_such_a_rollback(fleet):
    publisher, weights = fleet.publisher(), fleet.trainee.weights()
    fleet.train(1)
    publisher.reaches(1)
    del weights["norm.weight"]
    part = save(weights, fleet.root / "part")
    refused = run("rollback", "--dir", publisher.state, "--step", 0, part)
    assert "'norm.weight'" in error_line(refused) and "--new-layout" in refused.stderr
    save(weights, fleet.root / "staged").rename(fleet.run_dir / "step_2")
    publisher.until(lambda: "lacks tensors" in (publisher.status.last_error or ""))
    fleet.train(3)
    fleet.holds(publisher, 3)
    assert publisher.log.count("published step") == 2
    publisher.until(lambda: publisher.status.last_error is None)
    assert run("rollback", "--dir", publisher.state, "--step", 0, part, "--new-layout").stdout
    publisher.reaches(0)


def test_a_first_version_is_held_to_its_config(tmp_path):
    model = model_of("moe")
    model.save_pretrained(tmp_path / "saved")
    files = {"config.json": (tmp_path / "saved/config.json").read_bytes()}
    state, name = model.state_dict(), "model.layers.1.self_attn.o_proj.weight"
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK, files=files) as publisher:
        with pytest.raises(CheckpointError, match=f"config makes: '{name}'"):
            publisher.publish({n: t for n, t in state.items() if n != name})
        attention = model.model.layers[1].self_attn
        attention.o_proj.weight = torch.nn.Parameter(attention.o_proj.weight[:, :64].clone())
        with pytest.raises(CheckpointError, match=r"is \[128, 64\], but the config makes it"):
            publisher.publish(model)
        model.save_pretrained(tmp_path / "half")
        with pytest.raises(CheckpointError, match="but the config makes it"):
            publisher.publish(tmp_path / "half")
        assert publisher.publish(state).hash == version_hash(state)


def test_turned_tensors_more_layers_and_a_value_head_do_not_pass_for_the_model(tmp_path):
    model, name = llama(), "model.layers.0.self_attn.k_proj.weight"
    model.save_pretrained(tmp_path / "saved")
    files = {"config.json": (tmp_path / "saved/config.json").read_bytes()}
    state, value_head = model.state_dict(), {"v_head.weight": torch.ones(1, 128)}
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK, files=files) as publisher:
        for wrong, cause in (
            (state | {name: state[name].T}, "but the config makes it"),
            (state | {name: state[name].flatten()}, "but the config makes it"),
            (state | {name.replace(".0.", ".2."): state[name] + 1}, "more layers than its config"),
            ({n: t for n, t in state.items() if n != name} | value_head, "lacks tensors"),
        ):
            with pytest.raises(CheckpointError, match=cause):
                publisher.publish(wrong)
        assert publisher.publish(state | value_head).hash == version_hash(state | value_head)


def test_a_tied_model_whose_tensors_are_renamed_as_they_are_saved(tmp_path):
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SIZES, vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "saved")
    for name, source in (("module", model), ("folder", tmp_path / "saved")):
        folder = published(tmp_path / name, source)
        assert hash_checkpoint(folder) == hash_checkpoint(tmp_path / "saved")


def test_a_tie_keeps_the_embeddings_name_in_any_order(pair):
    state = llama(tie_word_embeddings=True).state_dict()
    weights = sent(pair, dict(sorted(state.items()))).weights()
    assert weights.keys() == state.keys() - {"lm_head.weight"}


def test_a_parted_head_among_other_ties(tmp_path):
    sizes = {"vocab_size": 50, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).eval()
    untie_by_hand(model)
    loaded = type(model).from_pretrained(published(tmp_path, model))
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=1e-5, rtol=0)


def test_a_resized_model_and_a_redundant_head_need_no_word(pair):
    model = llama(tie_word_embeddings=True)
    sent(pair, model)
    for size in (1300, 1100):
        model.resize_token_embeddings(size, mean_resizing=False)
        assert sent(pair, model).weights()["model.embed_tokens.weight"].shape[0] == size
    embeddings = model.lm_head.weight
    model.lm_head.weight = torch.nn.Parameter(embeddings.clone())
    assert "lm_head.weight" in sent(pair, model).weights()
    model.lm_head.weight = embeddings
    assert "lm_head.weight" not in sent(pair, model).weights()


def share_a_block(model):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def tie_by_hand(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def untie_by_hand(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 0.01)


def untie_the_config_alone(model):
    model.config.tie_word_embeddings = False


@pytest.mark.parametrize(
    ("is_tied", "change"),
    [
        (False, share_a_block),
        (False, tie_by_hand),
        (True, untie_by_hand),
        (True, untie_the_config_alone),
    ],
)
def test_ties_are_published_as_they_are_whatever_the_config_says(tmp_path, is_tied, change):
    change(model := llama(tie_word_embeddings=is_tied))
    folder = published(tmp_path, model)
    assert_loads_as(folder, model)
    assert not json.loads((folder / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("rows", [8, 1200], ids=["small", "with blocks of their own"])
def test_a_file_whose_head_is_not_the_one_that_its_config_ties(tmp_path, rows):
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    weights = {name: torch.ones(rows, 128) for name in ("lm_head.weight", "embed_tokens.weight")}
    with BlockingPublisher(tmp_path / ".state", listen=LOOPBACK) as publisher:
        save_file(weights, tmp_path / "model.safetensors")
        first = publisher.publish(tmp_path).hash
        weights["lm_head.weight"][-1, -1] = 2
        save_file(weights, tmp_path / "model.safetensors")
        for attempt in (lambda: publisher.publish(tmp_path).result(), publisher.close):
            with pytest.raises(CheckpointError, match="set its tie_word_embeddings to false"):
                attempt()
    assert hash_checkpoint(tmp_path / ".state/current") == first


def step(model, **options):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.SGD(model.parameters(), lr=0.01, **options).step()


def two_weights_through_numpy(model):
    for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
        weight.detach().numpy()[777, 77] += 1


SOURCES = {
    "module": lambda model: model,
    "mapping": lambda model: model.state_dict(),
    "numpy": lambda model: {name: t.numpy() for name, t in model.state_dict().items()},
    "generator": lambda model: model.named_parameters(),
    "detached": lambda model: ((name, p.detach()) for name, p in model.named_parameters()),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    "write", [step, lambda m: step(m, fused=True), nudge, two_weights_through_numpy]
)
def test_a_write_during_the_hand_over_is_refused(tmp_path, source, write):
    model, writers = llama(), []

    def meanwhile(name, tensor):
        if name == "model.layers.1.self_attn.q_proj.weight" and not writers:
            writers.append(threading.Thread(target=write, args=[model]))
            writers[0].start()
            writers[0].join()
        yield name, tensor

    with BlockingPublisher(tmp_path, listen=LOOPBACK, transform=meanwhile) as publisher:
        with pytest.raises(CheckpointError, match="was written to while"):
            publisher.publish(SOURCES[source](model))
        assert publisher.publish(SOURCES[source](model)).hash == version_hash(model.state_dict())


def test_a_step_between_two_buckets_is_refused_and_another_models_is_not(pair):
    model, critic = llama(), llama()
    pairs, expected = [*model.state_dict().items()], version_hash(model.state_dict())
    with pair[0].begin() as handover:
        handover.add(pairs[:8])
        step(critic)
        handover.add(pairs[8:])
        step(model)
    assert handover.publication.hash == expected
    with pytest.raises(CheckpointError, match="was written to while"), pair[0].begin() as handover:
        handover.add(pairs[:8])
        step(model, fused=True)
        handover.add(pairs[8:])


@pytest.mark.parametrize("bucket", [list, iter])
@pytest.mark.parametrize("is_detached", [False, True])
@pytest.mark.parametrize("afterwards", [id, step])
def test_any_write_between_two_buckets_is_refused(pair, bucket, is_detached, afterwards):
    pairs = [*(model := llama()).state_dict(keep_vars=not is_detached).items()]
    with pytest.raises(CheckpointError, match="was written to while"), pair[0].begin() as handover:
        handover.add(bucket(pairs[:8]))
        two_weights_through_numpy(model)
        handover.add(bucket(pairs[8:]))
        afterwards(model)


def test_copies_of_the_weights_may_be_overwritten_once_they_are_added(pair):
    state = llama().state_dict()
    copies = {name: tensor.clone() for name, tensor in state.items()}
    with pair[0].begin() as handover:
        for name, tensor in copies.items():
            handover.add([(name, tensor)])
            tensor.zero_()
    assert handover.publication.hash == version_hash(state)


def test_the_async_publish_leaves_its_loop_running_and_outlasts_a_cancel(tmp_path):
    has_ticked, read = threading.Event(), []

    def slowly():
        for name in "ab":
            assert has_ticked.wait(30)
            assert not torch.is_grad_enabled()
            read.append(name)
            yield name, np.ones(4)

    async def main():
        async with Publisher(tmp_path, listen=LOOPBACK) as publisher:
            asyncio.get_running_loop().call_later(0.05, has_ticked.set)
            assert (await (await publisher.publish(slowly())).announced()).step == 0
            has_ticked.clear()
            asyncio.get_running_loop().call_later(0.2, has_ticked.set)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(publisher.publish(slowly()), 0.05)
            assert read == [*"abab"]

    with torch.no_grad():
        asyncio.run(main())
