"""Reading a scenario from a file or by name, with errors that say what to change."""

import codecs
import difflib
import errno
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, get_args

import msgspec

from pulsecast.codec.files.reading import read_whole
from pulsecast.sim import scenario as schema
from pulsecast.sim.regions import REGIONS
from pulsecast.sim.scenario import Scenario, ScenarioError

MAX_REAL_BYTES = 2e9  # across all nodes
MAX_SCENARIO_BYTES = 4_000_000  # room for a list of 250,000 edges
MAX_ANALYSIS_BYTES = 64_000_000
_BUILT_IN = resources.files("pulsecast.sim") / "scenarios"
_TABLES: dict[str, type[msgspec.Struct]] = {
    "": Scenario,
    "origin": schema.Origin,
    "workers": schema.Workers,
    "network": schema.NetworkSpec,
    "machine": schema.Machine,
    "faults": schema.FaultSpec,
}
_CHOICES = {
    "codec": get_args(schema.Codec),
    "topology": get_args(schema.Topology),
    "kind": get_args(schema.FaultKind),
}


def built_in_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _BUILT_IN.iterdir())


def load_scenario(
    source: str | os.PathLike[str], changes: Mapping[str, Any] | None = None
) -> Scenario:
    """A TOML file or a built-in name. `changes` sets keys by path, such as `network.loss`."""
    try:
        fields = _fields_of(str(source), Path(), depth=0)
        for path, value in (changes or {}).items():
            _set(fields, path.split("."), value)
        return _checked(msgspec.convert(fields, Scenario))
    except msgspec.ValidationError as error:
        raise ScenarioError(f"{source}: {_explain(str(error))}") from None
    except ScenarioError as error:
        raise ScenarioError(f"{source}: {error}") from None


def sizes_from_analysis(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The changes that give a scenario the sizes in `pulsecast analyze --json` output."""
    raw = _read(Path(path), MAX_ANALYSIS_BYTES)
    try:
        found = json.loads(raw)
        return {
            "model_mb": found["model_bytes"] / 1e6,
            "patch_mb": [step["patch_bytes"] / 1e6 for step in found["steps"]],
            "pulse_patch_mb": found["pulse_bytes"] / 1e6,
            "step_s": found["step_time_s"],
        }
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ScenarioError(f"{path} is not the output of `pulsecast analyze --json`") from None


def rates_from_calibration(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The changes that give a scenario the rates in what `pulsecast calibrate` wrote."""
    if not Path(path).is_file():
        raise ScenarioError(f"{path} is not a file; `pulsecast calibrate -o {path}` makes it")
    try:
        rates = _fields_of(str(path), Path(), depth=0).get("machine")
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from None
    if not isinstance(rates, dict):
        raise ScenarioError(f"{path} has no [machine] table, as `pulsecast calibrate` writes")
    return {f"machine.{key}": value for key, value in rates.items()}


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        return read_whole(path, max_bytes)
    except OSError as error:
        if error.errno != errno.EFBIG:
            raise
        raise ScenarioError(f"{path}: {error.strerror}") from None


def _fields_of(source: str, folder: Path, depth: int) -> dict[str, Any]:
    path = folder / source
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raw = _read(path, MAX_SCENARIO_BYTES)
    elif source in built_in_names():
        raw = (_BUILT_IN / f"{source}.toml").read_bytes()
    else:
        raise ScenarioError(
            f"no such file or built-in scenario; {_suggest(source, built_in_names())}"
        )
    try:
        is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        fields = tomllib.loads(raw.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError:
        raise ScenarioError("it is not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ScenarioError(f"it is not valid TOML: {error}") from None
    fields.setdefault("name", path.name.removesuffix(".toml"))
    for key in ("workers", "faults"):
        if isinstance(fields.get(key), dict):  # [workers] for [[workers]]
            fields[key] = [fields[key]]
    if (base := fields.pop("base", None)) is not None:
        if depth > 8:
            raise ScenarioError("`base` goes round in a circle")
        inherited = _fields_of(str(base), path.parent, depth + 1)
        for key, value in fields.items():
            both = isinstance(value, dict) and isinstance(inherited.get(key), dict)
            inherited[key] = inherited[key] | value if both else value
        fields = inherited
    if isinstance(fields.get("workers"), int):
        fields["workers"] = [{"count": fields["workers"]}]
    return fields


def _set(fields: Any, path: list[str], value: Any) -> None:
    """A key under a list of tables is set in each of them."""
    if isinstance(fields, list) and fields:
        for table in fields:
            _set(table, path, value)
    elif not isinstance(fields, dict):
        raise ScenarioError(f"there is no table to set `{path[0]}` in")
    elif path == ["workers"] and isinstance(value, int):
        _set(fields.setdefault("workers", [{}]), ["count"], value)
    elif len(path) == 1:
        fields[path[0]] = value
    else:
        _set(fields.setdefault(path[0], {}), path[1:], value)


def _explain(message: str) -> str:
    problem, _, place = message.partition(" - at `$.")
    place = place.rstrip("`")
    named = re.search("field `(.*)`", problem)
    key = ".".join(filter(None, (place, named and named[1])))
    if named and "unknown" in problem:
        table = _TABLES[place.partition("[")[0]]
        homes = [
            t or "the top of the file"
            for t, s in _TABLES.items()
            if named[1] in s.__struct_fields__
        ]
        fix = f"it belongs under {' or '.join(homes)}" if homes else None
        return f"unknown key `{key}`; {fix or _suggest(named[1], table.__struct_fields__)}"
    if named:
        return f"`{key}` is missing; add it" + (", as `workers = 100`" if key == "workers" else "")
    if choices := _CHOICES.get(place.rpartition(".")[2]):
        return f"`{key}` must be one of {', '.join(choices)}"
    words = {"float": "a number", "int": "a whole number", "str": "text in quotes"}
    words |= {"bool": "true or false", "array": "a list", "object": "a table", "null": "nothing"}
    problem = re.sub(
        "`(.*?)`", lambda m: " or ".join(words.get(w, w) for w in m[1].split(" | ")), problem
    )
    return f"`{key}`: {problem[0].lower()}{problem[1:]}"


def _suggest(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(known), 1)
    return f"did you mean `{close[0]}`?" if close else f"choose from {', '.join(known)}"


def _checked(scenario: Scenario) -> Scenario:
    named = {"origin.region": [scenario.origin.region]}
    named |= {f"workers[{i}].regions": group.regions for i, group in enumerate(scenario.workers)}
    named |= {f"faults[{i}].regions": fault.regions for i, fault in enumerate(scenario.faults)}
    for key, regions in named.items():
        for region in (region for region in regions if region not in REGIONS):
            raise ScenarioError(
                f"`{key}` has the unknown region {region!r}; {_suggest(region, REGIONS)}"
            )
    for index, fault in enumerate(scenario.faults):
        if not -scenario.settle_s <= fault.at_s <= 1e6:
            raise ScenarioError(f"`faults[{index}].at_s` must be from -settle_s to 1,000,000")
        if fault.kind in ("churn", "joiners") and scenario.topology != "auto":
            raise ScenarioError(f'`faults[{index}]` adds workers, so it needs `topology = "auto"`')
    if scenario.origin.in_site and scenario.origin_group is None:
        raise ScenarioError(
            f"`origin.in_site` needs workers in {scenario.origin.region} that have a `site_mbit`"
        )
    if scenario.topology != "auto" and any(group.dial_out_only for group in scenario.workers):
        raise ScenarioError('`dial_out_only` needs `topology = "auto"`')
    if scenario.real_bytes and scenario.model_bytes * scenario.worker_count > MAX_REAL_BYTES:
        raise ScenarioError(
            "`real_bytes` holds a model for each node; lower `model_mb` or `workers`"
        )
    if bool(scenario.edges) != (scenario.topology == "edges"):
        raise ScenarioError('`edges` and `topology = "edges"` go together; give both or neither')
    if scenario.edges:
        _check_edges(scenario.edges, scenario.worker_count)
    return scenario


def _check_edges(edges: list[tuple[int, int]], workers: int) -> None:
    for edge in edges:
        if edge[0] == edge[1] or not 0 <= min(edge) <= max(edge) <= workers:
            raise ScenarioError(f"`edges` has {list(edge)}; join two nodes from 0 to {workers}")
    reached = {0}
    while (
        added := {node for edge in edges if not reached.isdisjoint(edge) for node in edge} - reached
    ):
        reached |= added
    if len(reached) <= workers:
        cut_off = min(set(range(workers + 1)) - reached)
        raise ScenarioError(f"`edges` has no path from the origin, 0, to worker {cut_off}; add one")
