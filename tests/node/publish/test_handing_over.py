"""What a trainer hands over arrives as the model that it is, or is refused by name."""

import asyncio
import json
import os
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pulsecast.codec import CheckpointError, hash_checkpoint, version_hash
from pulsecast.node import BlockingPublisher, NodeError, Publisher
from pulsecast.node.publish.encoder import Encoder
from tests.fleet import LOOPBACK, published, sent
from tests.integrations.tiny import SIZES, model_of, same


def test_views_of_one_refilled_bucket_are_separate_tensors_even_if_equal(pair):
    weights = model_of("moe").state_dict()  # whose norms are all ones
    bucket = torch.empty(max(t.numel() for t in weights.values()), dtype=torch.bfloat16)
    views = ((n, bucket[: t.numel()].view(t.shape).copy_(t)) for n, t in weights.items())
    assert sent(pair, views).hash == version_hash(weights)


def test_buckets_make_one_version_and_an_exception_abandons_it(pair):
    publisher, worker = pair
    weights = list(model_of("moe").state_dict().items())
    with pytest.raises(KeyError), publisher.begin(step=1) as abandoned:
        abandoned.add(weights[:3])
        raise KeyError
    with pytest.raises(NodeError, match="abandoned"), publisher.begin(step=1) as caught:
        caught.add(weights[:3])
        with pytest.raises(CheckpointError, match="twice"):
            caught.add(weights[2:])
    with pytest.raises(NodeError, match="abandoned"):
        _ = abandoned.publication
    assert publisher.status().hash is None

    for step in (1, 2):
        weights[0][1][0] += 1
        with publisher.begin(step=step) as handover:
            for name, tensor in weights:
                handover.add({name: (bucket := tensor.clone())})
                bucket.zero_()
        assert handover.publication.hash == version_hash(dict(weights))
        assert worker.wait(hash=handover.publication.hash, timeout=30).step == step


def test_buckets_under_asyncio(tmp_path):
    async def train():
        async with Publisher(tmp_path, listen=LOOPBACK) as publisher:
            async with publisher.begin(7) as handover:
                handover.add([("a", torch.ones(3))])
            return await handover.publication.announced()

    assert asyncio.run(train()).hash == version_hash({"a": torch.ones(3)})


class Wrapper(torch.Tensor):
    """A subclass with no storage of its own, as quantised and offloaded tensors are."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*(a.inner if isinstance(a, cls) else a for a in args), **(kwargs or {}))


def test_subclasses_without_storage_are_read_and_are_not_taken_for_ties(pair):
    plain = {"a": torch.rand(40, 4), "b": torch.rand(40, 4)}
    assert sent(pair, {n: Wrapper(t) for n, t in plain.items()}).hash == version_hash(plain)


def freed():
    tensor = torch.ones(256, 256)
    tensor.untyped_storage().resize_(0)
    return tensor


def zero3():
    tensor = torch.nn.Parameter(torch.empty(0))
    tensor.ds_shape = (8, 8)
    return tensor


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(8)


@pytest.mark.parametrize(
    "make", [freed, zero3, fake, lambda: torch.empty(0), lambda: torch.ones(4, device="meta")]
)
def test_what_is_not_a_whole_tensor_is_refused_by_name_and_the_next_version_works(pair, make):
    with pytest.raises(CheckpointError, match=r"bad\.weight"):
        pair[0].publish({"good": torch.ones(4), "bad.weight": make()})
    assert sent(pair, {"good": torch.ones(4)}).step == 0


def test_the_trainer_can_free_its_storage_after_publishing(pair):
    weights = {"w": torch.ones(512, 512)}
    expected, publication = version_hash(weights), pair[0].publish(weights)
    weights["w"].untyped_storage().resize_(0)
    assert publication.hash == expected


def test_an_overtaken_publication_has_the_step_and_hash_of_one_version(pair, monkeypatch):
    busy, go_on, sign = threading.Event(), threading.Event(), Encoder.sign
    monkeypatch.setattr(Encoder, "sign", lambda *a: (busy.set(), go_on.wait(30), sign(*a))[-1])
    versions = [{"w": torch.full((4,), float(step))} for step in range(4)]
    publications = [pair[0].publish(versions[0], 0)]
    assert busy.wait(30)
    publications += [pair[0].publish(versions[step], step) for step in (1, 2, 3)]
    go_on.set()
    assert [p.step for p in publications] == [0, 3, 3, 3]
    assert all(p.hash == version_hash(versions[p.step]) for p in publications)


@pytest.mark.parametrize("source", ["mapping", "folder"])
def test_a_cast_spares_the_scales_of_quantised_weights_but_not_a_layer_scale(tmp_path, source):
    scales = ("weight_scale", "weight_scale_2", "input_scale", "absmax", "scales")
    quantised = {f"proj.{name}": torch.rand(3) for name in scales}
    quantised["proj.weight"] = torch.rand(8, 8).to(torch.float8_e4m3fn)
    for number, (kept, cast) in enumerate([(quantised, "norm.weight"), ({}, "block.scale")]):
        weights = kept | {cast: torch.rand(64)}
        save_file(weights, tmp_path / "model.safetensors")
        given = weights if source == "mapping" else tmp_path / "model.safetensors"
        current = published(tmp_path / str(number), given, dtype="bfloat16")
        assert hash_checkpoint(current) == version_hash(kept | {cast: weights[cast].bfloat16()})


def test_a_cast_of_a_folder_keeps_in_fp32_what_the_models_class_does(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules_strict", ["norm"])
    model = model_of("tied", dtype=torch.float32)
    model.config.rms_norm_eps = 3e-6  # what a class does is remembered for each config
    model.save_pretrained(tmp_path / "saved")
    folder = published(tmp_path / "folder", tmp_path / "saved", dtype="bfloat16")
    assert load_file(folder / "model.safetensors")["model.norm.weight"].dtype == torch.float32
    module = published(tmp_path / "module", model, dtype="bfloat16")
    assert hash_checkpoint(folder) == hash_checkpoint(module)


def test_a_cast_that_would_overflow_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="'big' has values too large"):
        published(tmp_path, {"big": torch.tensor([1e6])}, dtype="float16")


def test_the_config_follows_the_model(tmp_path):
    model = model_of("tied")
    with BlockingPublisher(tmp_path, listen=LOOPBACK) as publisher:
        publisher.publish(model).result()
        model.resize_token_embeddings(SIZES["vocab_size"] + 8, mean_resizing=False)
        model.generation_config.eos_token_id = 7
        publisher.publish(model).result()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "current")
    assert same(loaded, model)
    assert loaded.generation_config.eos_token_id == 7


def test_a_folders_own_code_and_linked_files_come_too(tmp_path):
    model_of("tied").save_pretrained(saved := tmp_path / "saved")
    (saved / "optimizer_utils.py").write_text("RATE = 1")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/tools.jinja").write_text("{{ tools }}")
    (saved / "additional_chat_templates").symlink_to(tmp_path / "templates")
    (saved / "optimizer.pt").write_bytes(os.urandom(9))
    current = published(tmp_path / "p", saved)
    assert (current / "optimizer_utils.py").read_text() == "RATE = 1"
    assert (current / "additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"
    assert not (current / "optimizer.pt").exists()
    assert json.loads((current / "config.json").read_text())["architectures"]
