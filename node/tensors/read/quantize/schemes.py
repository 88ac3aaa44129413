"""Which weights are quantised, in which scheme, and the config that tells an engine so."""

import fnmatch
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import QuantizationConfig, is_preset_scheme
from compressed_tensors.utils.match import match_name

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.node.errors import NodeError
from pulsecast.node.tensors import blueprint, configs
from pulsecast.node.tensors.read.quantize import misreading
from pulsecast.node.tensors.read.quantize.recipe import Method, Recipe, refusal

KEY, CONFIG = "quantization_config", "config.json"
# Modules that stay as they are, in the library's notation. Patterns, unlike names, still match once
# an engine has renamed its modules. The first two kinds are seldom linear layers at all.
EMBEDDINGS_AND_NORMS = r"re:(.*\.)?(\w*embed\w*|wte|wpe|shared|\w*norm)$"
ROUTERS = r"re:(.*\.)?(gate|shared_expert_gate|router)(\.\w+)?$"
HEADS = r"re:(.*\.)?(\w*_head|head|score|classifier)(\..*)?$"
TOWERS = r"re:(.*\.)?(visual|vision_\w+|audio_\w+|\w+_projector)\..*"
KEPT = (HEADS, ROUTERS, EMBEDDINGS_AND_NORMS, TOWERS)


class QuantizedListing(Listing):
    """The files of a version, with those that it would have had unquantised, for vetting."""

    unquantized: Listing


class Quantization:
    """A publisher's `quantize` and `keep_unquantized`. Raises `NodeError` for what it cannot do."""

    def __init__(self, wanted: object, keep: Sequence[str] = ()) -> None:
        self.keep = [keep] if isinstance(keep, str) else list(keep)
        self.example: dict[str, dict[str, TensorSpec]] = {}  # a given checkpoint, by module
        self.example_config: dict[str, Any] = {}
        is_named = isinstance(wanted, str) and is_preset_scheme(wanted)
        if is_named:
            self.fields: dict[str, Any] = {"config_groups": {wanted: ["Linear"]}}
        elif isinstance(wanted, Mapping):
            self.fields = dict(wanted)
        else:
            self.fields = self._read(wanted)
        self.is_ours = "quant_method" not in self.fields  # or else it is published as it was given
        self.is_deepseek = self.fields.get("quant_method") == "fp8"
        try:
            config = QuantizationConfig.model_validate(self._in_the_librarys_terms())
        except (KeyError, TypeError, ValueError) as error:
            raise NodeError(f"cannot read this {KEY}: {error}") from None
        self.schemes, self.ignore = [*config.config_groups.values()], [*(config.ignore or ())]
        for scheme in self.schemes:
            if lack := _lack_of(scheme, config, self.fields):
                raise NodeError(f"cannot quantise to {wanted if is_named else 'this'}: {lack}")
            found = scheme.format or infer_module_format(torch.nn.Linear, scheme)
            is_stated = config.format not in ("fakequant", "mixed-precision") and not scheme.format
            scheme.format = config.format if is_stated else getattr(found, "value", found)
        if self.is_ours:
            formats = {scheme.format for scheme in self.schemes}
            groups = [each.model_dump(mode="json", exclude_none=True) for each in self.schemes]
            self.fields = {
                "quant_method": config.quant_method,
                "quantization_status": "compressed",
                "format": formats.pop() if len(formats) == 1 else "mixed-precision",
                "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
                "ignore": self.ignore,
            }

    def _read(self, wanted: object) -> dict[str, Any]:
        path = Path(wanted).expanduser() if isinstance(wanted, str | os.PathLike) else None
        if path is None or not (file := path / CONFIG if path.is_dir() else path).is_file():
            raise NodeError(
                f"quantize must be a scheme of compressed-tensors, such as FP8_BLOCK, FP8_DYNAMIC, "
                f"W4A16 or NVFP4A16, or the folder of a quantised checkpoint; {wanted!r} is neither"
            )
        self.example_config = config = configs.parse(file.read_bytes())
        if not isinstance(
            fields := config.get(KEY) or config.get("text_config", {}).get(KEY), dict
        ):
            raise NodeError(f"{file} has no {KEY}, so there is no scheme to match")
        if any(path.glob("*.safetensors")):
            with Checkpoint(path) as checkpoint:
                for name, spec in checkpoint.layout.tensors.items():
                    module, _, own = name.rpartition(".")
                    self.example.setdefault(module, {})[own] = spec
        return fields

    def _in_the_librarys_terms(self) -> dict[str, Any]:
        fields = self.fields
        if not self.is_deepseek:
            if (method := fields.get("quant_method", "compressed-tensors")) != "compressed-tensors":
                raise NodeError(f"cannot quantise for {method!r}, only compressed-tensors and fp8")
            return {"ignore": KEPT} | fields if self.is_ours else fields
        if not fields.get("weight_block_size") or fields.get("activation_scheme") == "static":
            raise NodeError(
                "of fp8's forms, only that with blocks and dynamic activations is known"
            )
        block = {"strategy": "block", "block_structure": fields["weight_block_size"]}
        weights = {"num_bits": 8, "type": "float", **block}
        left = fields.get("modules_to_not_convert") or fields.get("ignored_layers") or ()
        return {
            "config_groups": {"fp8": {"targets": ["Linear"], "weights": weights}},
            "format": "float-quantized",
            "ignore": [HEADS, *(rf"re:(.*\.)?{name}(\..*)?$" for name in left)],
        }


def _lack_of(scheme: Any, config: Any, fields: Mapping[str, Any]) -> str | None:
    weights = scheme.weights
    activations = filter(None, (scheme.input_activations, scheme.output_activations))
    if config.kv_cache_scheme or any(each.dynamic is not True for each in activations):
        return "the scales of its activations need calibration; choose a dynamic or an A16 scheme"
    if fields.get("transform_config") or fields.get("sparsity_config"):
        return "it also rotates or prunes the weights"
    if (
        "dense" in (config.format, scheme.format)
        or weights is None
        or weights.type not in ("int", "float")
        or weights.num_bits not in (4, 8)
    ):
        return "its weights are not numbers of 4 or 8 bits"
    if not weights.symmetric or weights.actorder in ("group", "dynamic"):
        return "its weights have zero points, or groups in an order of their own"
    return None


class Recipes:
    """A quantisation, for the model of one `config.json`, which may be absent."""

    def __init__(self, quantization: Quantization, config: bytes | None) -> None:
        self._how = how = quantization
        fields = configs.parse(config) or how.example_config
        self._config = {k: value for k, value in fields.items() if k not in (KEY, misreading.KEY)}
        self._blueprint = blueprint.of(_as_json(self._config))
        self._recipes: dict[TensorSpec, Recipe | None] = {}
        self._methods: dict[tuple[int, str, str | None], Method] = {}

    def of(self, spec: TensorSpec) -> Recipe | None:
        """For a tensor as it has been cast. Raises `CheckpointError` if it does not suit."""
        if spec not in self._recipes:
            scheme = None if self._is_kept(spec.name) else self._scheme_of(spec)
            self._recipes[spec] = scheme and self._recipe(spec, scheme)
        return self._recipes[spec]

    def may_come(self, name: str) -> bool:
        """Whether the model may have this tensor."""
        return name in self._blueprint.shapes or not self._blueprint.shapes

    def listing(self, unquantized: Listing) -> QuantizedListing:
        """The files that these become. Raises `CheckpointError` if none would be quantised."""
        if "adapter_config.json" in unquantized.contents:
            raise CheckpointError("an adapter cannot be quantised; pass merge_adapter=True")
        how, specs, left = self._how, list[TensorSpec](), list[str]()
        for spec in unquantized.main_tensors.values():
            recipe = self.of(spec)
            specs += [output.spec for output in recipe.outputs] if recipe else [spec]
            is_untold = not recipe and (how.is_ours or self._is_kept(spec.name))
            if is_untold and (module := _module_of(spec)) and not _matches(module, how.ignore):
                experts = module.partition(".experts")[0] + ".experts"  # engines name these apart
                pattern = experts if how.is_deepseek else f"re:{re.escape(experts)}.*"
                left.append(module if len(spec.shape) == 2 else pattern)
        if len(specs) == len(unquantized.main_tensors):
            raise CheckpointError(
                "there is nothing to quantise: no tensor is a linear layer's weight"
            )
        keys = ["modules_to_not_convert", "ignored_layers"] if how.is_deepseek else ["ignore"]
        fields = how.fields | {
            k: [*(how.fields.get(k) or ()), *sorted({*left})] for k in keys if left
        }
        weights = {s: self.of(s) and self._scheme_of(s) for s in unquantized.main_tensors.values()}
        guard = misreading.guard(weights, how.schemes, how.is_deepseek)
        files = unquantized.contents | {CONFIG: _as_json(self._config | {KEY: fields} | guard)}
        listing = QuantizedListing.for_layout(Layout(specs), files)
        assert isinstance(listing, QuantizedListing)
        listing.unquantized = Listing(unquantized.contents | {CONFIG: _as_json(self._config)})
        return listing

    def is_done(self, listing: Listing) -> bool:
        """Whether a checkpoint is quantised already. Raises `CheckpointError` if in another way."""
        theirs = configs.parse(listing.contents.get(CONFIG)).get(KEY)
        if not theirs or not any("weight_scale" in name for name in listing.layout.tensors):
            return False
        keys = "quant_method", "format", "weight_block_size"
        if [*map(theirs.get, keys), _weights_in(theirs)] != [
            *map(self._how.fields.get, keys),
            _weights_in(self._how.fields),
        ]:
            raise CheckpointError("this checkpoint is already quantised, in another scheme")
        return True

    def _is_kept(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._how.keep)

    def _scheme_of(self, spec: TensorSpec) -> Any:
        if not (module := _module_of(spec)):
            return None
        how = self._how
        named = (each for each in how.schemes if _matches(module, each.targets))
        classed = (each for each in how.schemes if "Linear" in each.targets)
        if theirs := how.example.get(module):
            if not any(name.startswith("weight_") for name in theirs):
                return None
            return next(named, None) or next(classed, how.schemes[0])
        if _matches(module, how.ignore):
            return None
        is_other = spec.name in self._blueprint.not_linear or _matches(module, [ROUTERS])
        if spec.name not in self._blueprint.shapes:
            is_other |= _matches(module, [EMBEDDINGS_AND_NORMS])
        return next(named, None) or (None if is_other else next(classed, None))

    def _recipe(self, spec: TensorSpec, scheme: Any) -> Recipe:
        if len(spec.shape) != 2:
            raise refusal(spec.name, "its checkpoint keeps all the experts in one tensor")
        if spec.dtype not in ("BF16", "F16", "F32"):
            raise refusal(spec.name, f"it is {spec.dtype}, and no float of 16 or 32 bits")
        how = self._how
        theirs = how.example.get(spec.name.rpartition(".")[0], {})
        name = "weight_scale_inv" if how.is_deepseek else "weight_scale"
        dtype = theirs[name].dtype if name in theirs else "F32" if how.is_deepseek else None
        if (key := (id(scheme), spec.dtype, dtype)) not in self._methods:
            has_whole_exponents = how.fields.get("scale_fmt") == "ue8m0"
            self._methods[key] = Method(scheme, spec.dtype, dtype, name, has_whole_exponents)
        recipe = Recipe(spec, self._methods[key])
        ours = {(each.spec.name, each.spec.shape) for each in recipe.outputs}
        wanted = {(each.name, each.shape) for own, each in theirs.items() if own != "bias"}
        if theirs and wanted != ours:
            raise refusal(
                spec.name, f"it gives {sorted(ours)}, and the example has {sorted(wanted)}"
            )
        return recipe


def _module_of(spec: TensorSpec) -> str | None:
    """The layer that it is the matrix of, if it is one, or a stack of the experts' matrices."""
    module, _, own = spec.name.rpartition(".")
    if len(spec.shape) == 3 and "experts" in module.split("."):
        return spec.name.removesuffix(".weight")
    return module if own == "weight" and len(spec.shape) == 2 and all(spec.shape) else None


def _weights_in(fields: Mapping[str, Any]) -> list[object]:
    keys = "num_bits", "type", "strategy", "group_size", "block_structure"
    groups = fields.get("config_groups", {}).values()
    return [(group.get("weights") or {}).get(key) for group in groups for key in keys]


def _matches(module: str, patterns: Sequence[str]) -> bool:
    return module in patterns or any(match_name(module, p) for p in patterns if p[:3] == "re:")


def _as_json(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
