"""Taking an engine through some versions, by a real publisher and node, and judging its answers."""

import queue
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch

from pulsecast.cli.check.altering import write_altered
from pulsecast.cli.check.reference import Reference, prompts_for
from pulsecast.cli.render.tables import table
from pulsecast.codec.text import printable
from pulsecast.integrations.engines.driver import Driver
from pulsecast.integrations.engines.servers import Server
from pulsecast.node import BlockingPublisher, HostNode, Update
from pulsecast.node.tensors.write.engine_map import UNUSED
from pulsecast.node.tensors.write.probing import kind_of

LOOPBACK = "/ip4/127.0.0.1/tcp/0"
SHARES = (0.03, 0.5, 0.03, 0.03)  # of the weights; those at either side of the second go whole
MOST_GAP = 0.5  # of how far a version moves the answers


class _Node(HostNode):
    """It passes on what its driver says of the engine."""

    reports: "queue.SimpleQueue[tuple[str, Update | None, dict[str, Any]]]"

    def report_engine(self, name: str, state: Any, serving: Any = None, **facts: Any) -> None:
        super().report_engine(name, state, serving, **facts)
        self.reports.put((state, serving, facts))


class _EngineFailedError(click.ClickException):
    pass


def check(model: Path, engine: Server, root: Path, say: Callable[[str], None]) -> None:
    """Raises `ClickException` unless updates reach its answers. `root` is an empty folder."""
    prompts = prompts_for(model)
    reference = Reference(model, prompts)
    with BlockingPublisher(root / "origin", listen=LOOPBACK) as publisher:
        node = _Node(publisher.invite, root / "node", listen=LOOPBACK, name="check")
        node.reports = queue.SimpleQueue()
        with node, Driver() as driver:
            driver.add(node, engine)

            def serve(folder: Path) -> tuple[Update, dict[str, Any]]:
                driver.arrived(update := node.wait(hash=publisher.publish(folder).hash))
                while True:
                    state, serving, facts = node.reports.get()
                    if error := facts.get("error"):
                        cause = error.removesuffix("; trying again")
                        raise _EngineFailedError(f"{engine.name}: {cause}")
                    if state == "serving" and serving and serving.order == update.order:
                        return update, facts

            first, facts = serve(model)
            say(_routes(engine.routes(), facts["unverified"]))
            files, base, expected = [*first.files], reference.weights(), reference.expected

            def compare(title: str, pause_s: float, expected: Any) -> tuple[Any, float]:
                answers = torch.tensor(engine.log_probabilities(prompts))
                gap = (answers - expected).abs().mean().item()
                say(
                    f"{title:<24}paused {pause_s:6.2f} s   {gap:.4f} nats a token from transformers"
                )
                return answers, gap

            own_gap, verdict = compare("the model", facts["pause_s"], expected)[1], None
            try:
                for number, share in enumerate(SHARES, 1):
                    write_altered(model, files, folder := root / "version", share, number)
                    pause_s, reference = serve(folder)[1]["pause_s"], Reference(folder, prompts)
                    answers, gap = compare(
                        f"{share:.0%} of it changed", pause_s, reference.expected
                    )
                    most = MOST_GAP * (reference.expected - expected).abs().mean().item()
                    if not (is_close := gap < most) or number == len(SHARES):
                        say("looking for a stale tensor")
                        verdict = reference.judge(answers, base)
                        break
            except (Exception, KeyboardInterrupt) as error:
                if not isinstance(error, _EngineFailedError):
                    serve(model)
                raise
            last_gap = compare("the model again", serve(model)[1]["pause_s"], expected)[1]
    assert verdict
    if verdict.stale:
        names = ", ".join(map(repr, verdict.stale))
        raise click.ClickException(f"updates do not reach the engine's {names}; restart it")
    if not own_gap < most:
        raise click.ClickException(
            "the engine does not answer as transformers does on MODEL itself"
        )
    if not (is_close and last_gap < most):
        raise click.ClickException("the engine's answers do not follow the versions; restart it")
    say(f"Updates reach the answers of {engine.name}, which now serves {model}.")
    if verdict.faint:
        counts = f"{verdict.faint:,} of {verdict.tensors:,} tensors"
        say(f"{counts} move the answers too little to have been judged one by one.")


def _routes(ranks: list[dict[str, str]], unverified: str | None) -> str:
    """How each kind of tensor is updated, on the ranks that use it."""
    kinds = defaultdict[str, set[str]](set)
    for routes in ranks:
        for name, route in routes.items():
            kinds[kind_of(name)].add(route)
    shown = ((kind, own - {UNUSED} or own) for kind, own in sorted(kinds.items()))
    rows = [(printable(kind), "; ".join(sorted(own))) for kind, own in shown]
    state = f"It is not verified: {unverified}." if unverified else "Each version is verified."
    return "\n".join([*[table([("tensors", "updated"), *rows])] * bool(rows), printable(state), ""])
