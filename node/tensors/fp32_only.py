"""Which tensors a transformers model keeps in fp32 when it is loaded in half precision.

Run as a program, it answers for the config on its standard input, so that a node which only
watches a folder does not itself carry torch and transformers.
"""

import importlib.util
import json
import logging
import re
import subprocess
import sys
from typing import Any

from pulsecast.node.tensors import modules

LOOKUP_S = 300.0  # importing transformers from a network file system can take minutes

log = logging.getLogger("pulsecast")


def pattern_of(model: Any, target: str) -> str:
    """A regular expression that is found in the live names of those tensors, or else ""."""
    names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if target == "F16":
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return "|".join(name.replace("*", ".*") for name in sorted(names)) * (target != "F32")


def names_in(model: Any, state: dict[str, Any], target: str) -> set[str]:
    """Those of `state` that stay fp32 under a cast to `target`, by their live and saved names."""
    pattern = pattern_of(model, target)
    if not pattern:
        return set()
    kept = {name: tensor for name, tensor in state.items() if re.search(pattern, name)}
    others = {name: tensor for name, tensor in state.items() if name not in kept}
    try:
        saved = set(modules.saved_shapes(model, kept)[0])
    except (RuntimeError, ValueError):  # one of them is fused with others when it is saved
        saved = (
            modules.saved_shapes(model, state)[0].keys() - modules.saved_shapes(model, others)[0]
        )
    return saved | kept.keys()


def names_for_config(config: bytes, target: str) -> set[str]:
    """The same for the class that a `config.json` names. It warns if that cannot be looked up."""
    try:
        if not json.loads(config).get("architectures"):
            return set()
        if "transformers" in sys.modules:
            return _look_up(config, target)
        if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
            raise LookupError("transformers and torch are not installed here")
        done = subprocess.run(
            [sys.executable, "-m", __name__, target],
            input=config,
            capture_output=True,
            timeout=LOOKUP_S,
        )
        if done.returncode:
            raise LookupError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return set(json.loads(done.stdout.splitlines()[-1]))
    except Exception as error:  # a model's constructor may raise anything
        log.warning(
            "cannot tell which tensors this model keeps in fp32 (%s); if it has any besides "
            "scales and router biases, name them with --keep-fp32",
            error,
        )
        return set()


def _look_up(config: bytes, target: str) -> set[str]:
    """Only transformers' own classes are built, with no memory, and never a checkpoint's code."""
    import torch
    import transformers

    fields = json.loads(config)
    kind = getattr(transformers, fields["architectures"][0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise LookupError(f"transformers has no class {fields['architectures'][0]}")
    fields = {key: value for key, value in fields.items() if "_implementation" not in key}
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(fields))  # type: ignore[attr-defined]
    return names_in(model, modules.live_tensors(model), target)


if __name__ == "__main__":
    print(json.dumps(sorted(_look_up(sys.stdin.buffer.read(), sys.argv[1]))))
