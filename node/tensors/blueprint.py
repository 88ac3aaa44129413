"""The tensors of the model that a `config.json` makes, and which of them it keeps in fp32.

Run as a program, it answers for the config on its standard input, so that a node which only
watches a folder does not itself carry torch and transformers.
"""

import functools
import importlib.util
import logging
import re
import subprocess
import sys
from collections.abc import Set
from typing import Any

import msgspec

from pulsecast.node.tensors import configs, modules

LOOKUP_S = 300.0  # importing transformers from a network file system can take minutes
_LAYER = re.compile(r"(.*?\.)\d+\.")

log = logging.getLogger("pulsecast")


class Blueprint(msgspec.Struct):
    """Empty as far as it is not known."""

    shapes: dict[str, list[list[int]]] = {}  # by saved names, and by live ones, which may be both
    namings: list[set[str]] = []  # each of those two sets
    ties: list[tuple[str, str]] = []  # an alias and its owner, of which a checkpoint needs one
    optional: str = "(?!)"  # a pattern for names that may be there or not
    fp32: dict[str, set[str]] = {}  # for each dtype that it may be cast to
    not_linear: set[str] = set()  # the saved names of other layers' weights
    problem: str | None = None

    def lacking(self, given: Set[str]) -> set[str]:
        """Nothing, if these names follow some other scheme."""
        given = {name for name in given if not re.search(self.optional, name)}
        tops = {name.partition(".")[0] for name in self.shapes}
        inside = {name for name in given if name.partition(".")[0] in tops}
        given = inside if 2 * len(inside) > len(given) else given  # a value head is no scheme
        present = given | {owner for alias, owner in self.ties if alias in given}
        present |= {alias for alias, owner in self.ties if owner in present}
        found = (names - present for names in self.namings if given and given <= names)
        return {
            name for name in min(found, key=len, default=()) if not re.search(self.optional, name)
        }

    def surplus(self, given: Set[str]) -> set[str]:
        """Those in layers past its last."""
        layers = {found[0] for name in self.shapes if (found := _LAYER.match(name))}
        return {
            name
            for name in given
            if (found := _LAYER.match(name)) and not re.search(self.optional, name)
            if found[0] not in layers and f"{found[1]}0." in layers
        }


def fp32_pattern(model: Any, target: str) -> str:
    """A regular expression that is found in the live names of those tensors, or else ""."""
    names = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if target == "F16":
        names += getattr(model, "_keep_in_fp32_modules", None) or ()
    return "|".join(name.replace("*", ".*") for name in sorted(names)) * (target != "F32")


def fp32_names(model: Any, state: dict[str, Any], target: str) -> set[str]:
    """Those of `state` that stay fp32 under a cast to `target`, by their live and saved names."""
    pattern = fp32_pattern(model, target)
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


def fp32_names_for(config: bytes, target: str) -> set[str]:
    """The same for the class that a `config.json` names. It warns if that cannot be looked up."""
    if problem := (found := of(config)).problem:
        log.warning(
            "cannot tell which tensors this model keeps in fp32 (%s); if it has any besides "
            "scales and router biases, name them with --keep-fp32",
            problem,
        )
    return found.fp32.get(target, set())


@functools.lru_cache(maxsize=4)
def of(config: bytes) -> Blueprint:
    if not configs.parse(config).get("architectures"):
        return Blueprint()
    try:
        if "transformers" in sys.modules:
            return _look_up(config)
        if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
            raise LookupError("transformers and torch are not installed here")
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, input=config, capture_output=True, timeout=LOOKUP_S)
        if done.returncode:
            raise LookupError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        return msgspec.json.decode(done.stdout.splitlines()[-1], type=Blueprint)
    except Exception as error:  # a model's constructor may raise anything
        log.info("the tensors cannot be checked against their config: %s", error)
        return Blueprint(problem=str(error))


def _look_up(config: bytes) -> Blueprint:
    """Only transformers' own classes are built, with no memory, and never a checkpoint's code."""
    import torch
    import transformers

    fields = configs.parse(config)
    kind = getattr(transformers, fields["architectures"][0], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise LookupError(f"transformers has no class {fields['architectures'][0]}")
    fields = {key: value for key, value in fields.items() if "_implementation" not in key}
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = kind(kind.config_class.from_dict(fields))  # type: ignore[attr-defined]
    state = modules.live_tensors(model)
    fp32 = {target: fp32_names(model, state, target) for target in ("BF16", "F16")}
    if fields.get("auto_map") or fields.get("quantization_config"):  # its tensors are its own
        return Blueprint(fp32=fp32)
    saved, renamed = modules.saved_shapes(model, state)
    ties, saved_as = modules.tied_names(model), {live: name for name, live in renamed.items()}
    attributes = "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"
    optional = [pattern for name in attributes for pattern in getattr(model, name, None) or ()]
    others = (n for n, layer in model.named_modules() if not isinstance(layer, torch.nn.Linear))
    return Blueprint(
        shapes={n: [list(t[n].shape) for t in (saved, state) if n in t] for n in state | saved},
        namings=[set(saved), set(state)],
        ties=[*ties.items(), *((saved_as.get(a, a), saved_as.get(b, b)) for a, b in ties.items())],
        optional="|".join([*optional, *modules.OBSOLETE, r"\bpooler\."]),
        fp32=fp32,
        not_linear={saved_as[f"{name}.weight"] for name in others if f"{name}.weight" in saved_as},
    )


if __name__ == "__main__":
    print(msgspec.json.encode(_look_up(sys.stdin.buffer.read())).decode())
