"""Prints, as JSON, what programs can use of whichever pulsecast it is run with."""

import dataclasses
import importlib
import inspect
import json
import typing

import msgspec

from pulsecast.cli.main import pulsecast

MODULES = ["codec", "node", "sim"]
MODULES += [f"integrations.{name}" for name in ("trainer", "fp8", "vllm")]


def parameters(function):
    """Each one's place, if it has one, and its default; also those that `**options` stands for."""
    found = {}
    for place, (name, given) in enumerate(inspect.signature(function).parameters.items()):
        if given.kind is given.VAR_KEYWORD:
            (options,) = typing.get_args(given.annotation) or [None]
            found |= {key: [None, "optional"] for key in getattr(options, "__annotations__", "*")}
        else:
            is_plain = isinstance(given.default, int | float | str | None)
            default = repr(given.default) if is_plain else "optional"
            place = None if given.kind is given.KEYWORD_ONLY else place
            found[name] = [place, "required" if given.default is given.empty else default]
    return found


def of_class(name, kind):
    found = {
        f"{name} is a {base.__name__}": {} for base in kind.__mro__ if "Error" in base.__name__
    }
    for member, value in inspect.getmembers(kind):
        is_protocol = member.strip("_") in ("init", "enter", "aenter", "iter", "aiter")
        is_ours = str(getattr(value, "__module__", "pulsecast")).startswith("pulsecast")
        if is_ours and (is_protocol or not member.startswith("_")):
            found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else {}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    fields = msgspec.structs.fields(kind) if issubclass(kind, msgspec.Struct) else fields
    return found | {f"{name}.{field.name}": {} for field in fields}


def surface():
    found = {}
    for path in MODULES:
        module = importlib.import_module(f"pulsecast.{path}")
        for name in module.__all__:
            value, name = getattr(module, name), f"{path}.{name}"
            found |= of_class(name, value) if inspect.isclass(value) else {name: parameters(value)}
    for name, command in pulsecast.commands.items():
        places = [given for given in command.params if given.param_type_name == "argument"]
        found[f"pulsecast {name}"] = {
            flag: [
                places.index(given) if given in places else None,
                "required" if given.required else "",
            ]
            for given in command.params
            for flag in given.opts + given.secondary_opts
        }
    return found


if __name__ == "__main__":
    print(json.dumps({"from": inspect.getfile(pulsecast.callback), "names": surface()}))
