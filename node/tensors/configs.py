"""Whether two `config.json`s make the same model of the same weights."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

TIED = "tie_word_embeddings"
# These change a model's answers, and no tensor's shape shows them.
ARITHMETIC = re.compile(
    r"rope_(theta|type)|^(partial_rotary_)?factor$|_eps(ilon)?$|^hidden_act|^activation_function"
    r"|softcap|_scal(e|ar|ing_factor)$|_multiplier$|^sliding_window$|_heads$|^head_dim$"
    r"|^num_experts_per_tok$|^norm_topk_prob$|^layer_types$|^original_max_position_embeddings$"
    r"|^(attention|long|short|low_freq|high_freq)_factor$|^beta_(fast|slow)$|^mscale|^mrope_"
)
ARITHMETIC_AND_SIZES = re.compile(
    rf"{ARITHMETIC.pattern}|(hidden|intermediate|vocab)_size$|^num_hidden_layers$|_experts$"
)


def parse(text: bytes | None) -> dict[str, Any]:
    """The fields of a JSON file; none if it is absent, or is no JSON object."""
    try:
        fields = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def as_json(value: object) -> object:
    """What a setting becomes once it has been saved and read again."""
    return json.loads(
        json.dumps(value, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
    )


def is_tied(config: Mapping[str, Any]) -> bool:
    return config.get(TIED) is True


def difference(
    version: Mapping[str, Any], live: Mapping[str, Any], keys: re.Pattern[str]
) -> str | None:
    """The first of these settings that both give, and give differently, in words."""
    theirs = dict(_settings(live, keys))
    for name, value in _settings(version, keys):
        if theirs.get(name, value) != value:
            return f"{name!r} is {value!r} in the version's config, but {theirs[name]!r}"
    return None


def _settings(
    config: Mapping[str, Any], keys: re.Pattern[str], path: str = ""
) -> Iterator[tuple[str, object]]:
    """Releases of transformers nest the rotary settings differently, so those are flattened."""
    for key, value in config.items():
        if isinstance(value, dict) and "quant" not in key:
            is_rotary = key in ("rope_parameters", "rope_scaling")
            yield from _settings(value, keys, path if is_rotary else f"{path}{key}.")
        elif not keys.search(str(key)):
            continue
        elif key == "layer_types" and isinstance(value, list):  # whose other names vary
            yield (
                f"{path}sliding layers",
                [n for n, kind in enumerate(value) if "slid" in str(kind)],
            )
        elif key == "sliding_window":
            yield f"{path}{key}", (config.get("use_sliding_window") is not False and value) or None
        elif value is not None or "softcap" in key:  # or else a class fills it in
            yield f"{path}{key}", as_json(value)
