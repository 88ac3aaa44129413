"""A module as `save_pretrained` would write it: its tensors, and the files beside them."""

import copy
import functools
import math
import re
import tempfile
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pulsecast.codec.files.listing import ADAPTER_FILE, MAX_BLOB_BYTES, SINGLE_FILE
from pulsecast.codec.files.reading import read_whole
from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import adapters, modules
from pulsecast.node.tensors.read import replicas
from pulsecast.node.tensors.read.freezing import Frozen

_HEAD = re.compile(r"head|predictions\.decoder|embed_out|output_projection|proj_out")

Result = TypeVar("Result")

_remembered = WeakKeyDictionary[Any, dict[str, tuple[object, Any]]]()


class SavedModule:
    """What a module's checkpoint would hold. Making one checks its tensors, and copies none."""

    def __init__(self, module: Any, merge_adapter: bool) -> None:
        module = modules.unwrap(module)
        self.model = modules.innermost(module)  # whose class and config count
        self.is_adapter = adapters.saves_as_adapter(self.model) and not merge_adapter
        self.file_name = ADAPTER_FILE if self.is_adapter else SINGLE_FILE
        self._merger = adapters.Merger(module) if merge_adapter else None
        self._adapted: Container[str] = self._merger.adapted if self._merger else ()
        if self._merger:
            self.model, state = adapters.base_model(module), self._merger.tensors
        else:
            state = modules.live_tensors(module)
        self._ties = modules.tied_names(self.model)
        if self.is_adapter:
            self.state = adapters.adapter_tensors(self.model, state)
        else:
            _check_quantiser(self.model)
            self.state = self._untied(state)
        self.sources = self._merger.live if self._merger else self.state  # all that is read
        self.frozen: Frozen[str] | None = None  # if it is read as it was
        self._is_converted = modules.is_pretrained(self.model) and not self.is_adapter

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Each saved tensor. Sharded ones are gathered, so every rank must go through them."""
        replicas.require_alike(self.sources)
        return self.converted(())

    def split(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The live tensors that are saved as they are, and meta tensors for all the others."""
        if not (self._is_converted or any(map(self._is_odd, self.state))):
            return dict(self.state), {}
        shapes, renamed = self._saved_shapes
        direct = {
            saved: self.state[name] for saved, name in renamed.items() if not self._is_odd(name)
        }
        return direct, {name: shape for name, shape in shapes.items() if name not in direct}

    def fused(self) -> list[list[str]]:
        """By layer, the live tensors that are saved in another form, and can be read in shards."""
        return [names for names in self._layers() if not any(map(self._is_odd, names))]

    def converted(
        self, besides: Container[str], done: Container[int] = ()
    ) -> Iterator[tuple[str, Any]]:
        """`tensors`, without some that are only renamed, and layers whose tensors are `done`."""
        renamed = self._saved_shapes[1] if self._is_converted else {n: n for n in self.state}
        for saved, name in renamed.items():
            if saved not in besides:
                yield saved, self._read(name)
        # The rest are converted a layer at a time, so that no more than that is gathered at once.
        for names in self._layers():
            if id(self.state[names[0]]) not in done:
                yield from modules.as_saved(self.model, {n: self._read(n) for n in names}).items()

    def recall(self, what: str, key: object, work_out: Callable[[], Result]) -> Result:
        """The answer of an earlier version of this model, unless its `key` has changed since."""
        known = _remembered.setdefault(self.model, {})
        if what not in known or known[what][0] != key:
            known[what] = key, work_out()
        return known[what][1]  # type: ignore[no-any-return]

    @functools.cached_property
    def _saved_shapes(self) -> tuple[dict[str, Any], dict[str, str]]:
        model = self.model if self._is_converted else None
        forms = [(name, each.dtype, modules.whole_shape(each)) for name, each in self.state.items()]
        return self.recall(
            "", (forms, self._is_converted), lambda: modules.saved_shapes(model, self.state)
        )

    def _layers(self) -> list[list[str]]:
        groups: dict[str, list[str]] = {}
        for name in sorted(
            self.state.keys() - self._saved_shapes[1].values() if self._is_converted else ()
        ):
            layer = re.match(r".*?\.\d+\.", name)
            groups.setdefault(layer[0] if layer else "", []).append(name)
        return [*groups.values()]

    def _is_odd(self, name: str) -> bool:
        """ZeRO-3 has some parameters whole at one step and not at another."""
        return name in self._adapted or hasattr(self.state[name], "ds_id")

    def settings(self) -> object:
        """Something that compares equal for as long as `side_files` would give the same."""
        configs = [config.to_dict() for config in self._configs()]
        dtype, names = getattr(self.model, "dtype", None), adapters.active_names(self.model)
        return type(self.model), dtype, self._has_own_head(), names, configs

    def side_files(self) -> dict[str, bytes]:
        """The configs, and the model's own code if it has any."""

        def save(folder: str) -> None:
            model, configs = self.model, copy.deepcopy(self._configs())
            if self.is_adapter:
                configs[0].inference_mode = True
                # PEFT writes a set in the order of its hashes, which differs between processes.
                fields = vars(configs[0])
                fields.update({k: sorted(v) for k, v in fields.items() if isinstance(v, set)})
            elif configs:
                configs[0].architectures = [type(model).__name__.removeprefix("FSDP")]
                configs[0].dtype = str(model.dtype).removeprefix("torch.")
                if self._has_own_head():
                    for config in (configs[0], configs[0].get_text_config(decoder=True)):
                        config.tie_word_embeddings = False
                if model._auto_class is not None:
                    _save_code(model, folder, configs[0])
            for config in configs:
                config.save_pretrained(folder)

        name = adapters.active_config(self.model)[0] if self.is_adapter else adapters.UNNAMED
        named = {} if name == adapters.UNNAMED else {adapters.NAME_FILE: f"{name}\n".encode()}
        return saved_files(save) | named

    def _configs(self) -> list[Any]:
        model = self.model
        if self.is_adapter:
            return [adapters.active_config(model)[1]]
        if not modules.is_pretrained(model):
            return []
        return [model.config, model.generation_config] if model.can_generate() else [model.config]

    def _has_own_head(self) -> bool:
        """Whether a merge or `to_empty` has parted a tie, which an engine would make again."""
        return self._is_head_parted(self.state)

    def _is_head_parted(self, kept: Container[str]) -> bool:
        return any(a in kept and b in kept and _HEAD.search(a) for a, b in self._ties.items())

    def _read(self, name: str) -> Any:
        """The whole value of one of `state`."""
        if self.frozen:
            return self.frozen.read(name)
        return self._merger.read(name) if self._merger else modules.gathered(self.state[name])

    def _untied(self, state: dict[str, Any]) -> dict[str, Any]:
        """Ties are found before casting or gathering, both of which would hide them.

        Whoever loads a transformers model makes only the ties that it declares.
        """
        first, kept = dict[object, str](), set[str]()
        for name in sorted(state, key=lambda name: name in self._ties):
            tensor = state[name]
            place = id(tensor) if modules.is_sharded(tensor) else Tensor(name, tensor).place
            key = place, self._merger and self._merger.adapter_of(name)
            owner = first.setdefault(key if math.prod(modules.whole_shape(tensor)) else name, name)
            if owner == name or (modules.is_pretrained(self.model) and name not in self._ties):
                kept.add(name)
        if modules.is_pretrained(self.model) and self._is_head_parted(kept):
            return state  # its config will declare no tie at all
        return {name: tensor for name, tensor in state.items() if name in kept}


def contribute(model: Any, merge_adapter: bool = False) -> None:
    """Under FSDP or ZeRO-3, call this on every other rank whenever one rank publishes `model`.

    Give `merge_adapter` as the publisher has it. Raises what `publish` would for that model.
    """
    for _ in SavedModule(model, merge_adapter).tensors():
        pass


def tokenizer_settings(tokenizer: Any) -> object:
    """What trainers change in a tokenizer, or in a processor's, as they go."""
    parts = (tokenizer, getattr(tokenizer, "tokenizer", None))
    names = ("added_tokens_decoder", "special_tokens_map", "chat_template", "model_max_length")
    return [copy.copy(getattr(part, name, None)) for part in parts for name in names]


def saved_files(save: Callable[[str], object]) -> dict[str, bytes]:
    """What `save` writes into an empty folder."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            save(folder)
            paths = [path for path in Path(folder).rglob("*") if path.is_file()]
            return {p.relative_to(folder).as_posix(): read_whole(p, MAX_BLOB_BYTES) for p in paths}
    except (OSError, ValueError) as error:
        raise NodeError(f"cannot save the model's config or tokenizer: {error}") from error


def _save_code(model: Any, folder: str, config: Any) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    # FSDP2 gives the model a class of its own making, which lies in torch's files.
    kind = next(k for k in type(model).__mro__ if not k.__module__.startswith("torch."))
    custom_object_save(object.__new__(kind), folder, config=config)


def _check_quantiser(model: Any) -> None:
    quantiser = getattr(model, "hf_quantizer", None)
    if quantiser is not None and any(quantiser.get_state_dict_and_metadata(model)):
        raise NodeError(
            f"{type(quantiser).__name__} saves other tensors than the model holds; call "
            "save_pretrained, and publish that folder"
        )
