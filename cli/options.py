"""Options that several commands take. Each can also be set as PULSECAST_<NAME>."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
SEED_HELP = "The base model's folder or cached id; joins then send only differences from it."
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def option(flag: str, *names: str, **settings: Any) -> Callable[[Command], Command]:
    variable = "PULSECAST_" + flag.partition("/")[0].lstrip("-").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, **settings)


def _cores() -> int:
    from pulsecast.codec.parallel import usable_cores  # which `--help` should not have to import

    return usable_cores()


def several(*decorators: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


class Rate(click.ParamType[float]):
    """Bytes per second, from text that says whether it means bits or bytes."""

    name = "rate"

    def convert(self, value: Any, param: Any, ctx: Any) -> float:
        pattern = r"\s*(\d+\.?\d*)\s*((?i:[kmg]i?)?)((?i:bit)s?|b(?=ps|/s)|B)(?:/s|ps)?\s*"
        match = re.fullmatch(pattern, str(value))
        if not match or not float(match[1]):
            self.fail(f"{value!r} is not a rate such as 200Mbit or 25MB (per second).", param, ctx)
        return float(match[1]) * _PREFIXES[match[2].lower()] / (1 if match[3] == "B" else 8)


class Amount(click.ParamType[dict[str, Any]]):
    """A share such as 0.5%, or a size such as 20MB, as the keywords of a `Budget`."""

    name = "amount"

    def convert(self, value: Any, param: Any, ctx: Any) -> dict[str, Any]:
        match = re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:(%)|([kmg]i?)?b)\s*", str(value).lower())
        if not match:
            self.fail(f"{value!r} is not a share such as 0.5% or a size such as 20MB.", param, ctx)
        if match[2]:
            return {"share": float(match[1]) / 100}
        return {"size_bytes": int(float(match[1]) * _PREFIXES[match[3] or ""])}


class Weighting(click.ParamType[tuple[str, float]]):
    name = "pattern=factor"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[str, float]:
        match = re.fullmatch(r"(.+)=(\d*\.?\d+)", str(value).strip())
        if not match:
            self.fail(f"{value!r} is not a pattern and a factor, like '*.mlp.*=0.5'.", param, ctx)
        return match[1], float(match[2])


class Mode(click.ParamType[int]):
    name = "mode"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        if not re.fullmatch(r"(0o?)?7[0-7]{2}", text := str(value).strip()):
            self.fail(f"{value!r} is not a mode such as 750 or 755.", param, ctx)
        return int(text, 8)


state_dir = option("--dir", "state_dir", type=PATH, required=True, help="The node's state folder.")
model = click.option("--model", metavar="NAME", help="Which model, if not the folder's own.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
threads = option(
    "--threads",
    type=click.IntRange(1, 4096),
    default=_cores,
    metavar="N",
    help="Threads for hashing and coding.  [default: every core]",
)
public = option(
    "--public/--private",
    default=None,
    help="Let anyone who has an address join. Private at first; the choice is remembered.",
)


def _one_torch_thread(context: Any, option: Any, scheme: str | None) -> str | None:
    """Blocks are quantised side by side, and torch's own threads would only spin against them."""
    if scheme:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    return scheme


quantize = several(
    option(
        "--quantize",
        callback=_one_torch_thread,
        metavar="SCHEME",
        help="FP8_BLOCK, FP8_DYNAMIC, W4A16, NVFP4A16, ..., or a quantised checkpoint to match.",
    ),
    option(
        "--keep-unquantized",
        multiple=True,
        metavar="PATTERN",
        help="More tensors that --quantize leaves alone.",
    ),
)
reachability = several(
    option(
        "--listen",
        multiple=True,
        metavar="MULTIADDR",
        help="Where to listen; repeatable.  [default: every interface, on a free port, then kept]",
    ),
    option(
        "--announce",
        multiple=True,
        metavar="MULTIADDR",
        help="The address that others reach this node by, if it is behind a port mapping.",
    ),
)
sources = several(
    option("--mirror", metavar="URL", help="A folder, bucket or web server that has the versions."),
    option("--publisher", metavar="PEER_ID", help="Whom to trust, if no invite says."),
)
running = several(
    reachability,
    option("--name", help="What status calls this node.  [default: the host name]"),
    option(
        "--site",
        metavar="NAME",
        help="The same for all nodes behind one link, which then fetch each patch once between "
        "them.  [default: those within 10 ms]",
    ),
    option(
        "--store",
        type=click.Choice(["disk", "on-demand", "memory"]),
        help="`disk` writes the folder `current` for each version. The others keep the weights in "
        "memory, and write it only when it is needed, or never.  [default: disk; on-demand with "
        "--vllm or --sglang; memory with --only]",
    ),
    option(
        "--dir-mode",
        type=Mode(),
        help="Who may read the state folder, as for chmod: 750 lets its group in.  [default: 700]",
    ),
    option("--seed", type=PATH, help=SEED_HELP),
    option(
        "--keep",
        type=click.IntRange(1),
        default=2,
        show_default=True,
        metavar="N",
        help="Version folders to keep.",
    ),
    option(
        "--keep-patches",
        type=click.IntRange(1, 1024),
        default=64,
        show_default=True,
        metavar="N",
        help="Patches to keep for peers that are behind, up to one model's worth of bytes.",
    ),
    option("--upload-limit", type=Rate(), help="Such as 200Mbit or 25MB, per second."),
    option("--download-limit", type=Rate(), help="Likewise."),
    option("--bulk-lane/--no-bulk-lane", default=True, help="Use TLS beside libp2p, for speed."),
    threads,
    option(
        "--http",
        metavar="[HOST:]PORT",
        help="Serve /metrics, /healthz and /readyz; loopback by default.",
    ),
    option("--log", "log_format", type=click.Choice(["text", "json"]), default="text"),
    option("--verbose", "-v", is_flag=True, help="Also log each connection."),
)
