"""What `pulsecast node` does: it follows its models, and gives each to the engines that take it."""

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pulsecast.cli.render.progress import follow
from pulsecast.codec.collector import spare_what_is_loaded
from pulsecast.integrations.engines.driver import Driver
from pulsecast.integrations.engines.interface import KEY_VARIABLE, ShellCommand
from pulsecast.integrations.engines.servers import Server
from pulsecast.integrations.engines.sglang_server import Sglang
from pulsecast.integrations.engines.vllm_server import Vllm
from pulsecast.node import HostNode, NodeError
from pulsecast.node.subscribe.models import Models
from pulsecast.protocol.wire.grants import NAME


def host(
    bootstrap: tuple[str, ...],
    state_dir: Path,
    given: dict[str, Any],
    last_calls: list[Callable[[], None]],
    with_bar: bool,
) -> None:
    """It returns only by an error or a signal. `given` has the command's options."""
    how = given.pop("pause_mode"), os.environ.get(KEY_VARIABLE), given.pop("adapter_name")
    urls = [(Vllm, url) for url in given.pop("vllm")], [(Sglang, u) for u in given.pop("sglang")]
    command, patterns = given.pop("on_update", None), given.pop("patterns")
    is_in_turn = bool(command and given.get("every"))
    models = Models(bootstrap, state_dir, patterns, is_in_turn=is_in_turn, **given)
    servers: list[Server] = []
    for kind, text in (*urls[0], *urls[1]):
        named = re.fullmatch(rf"\s*({NAME})=(.*)", text)
        if named and named[1] not in models.named:
            raise NodeError(f"an engine is to serve {named[1]!r}; name that with --model too")
        servers.append(kind(named[2] if named else text, *how, state_dir))
        servers[-1].model = named[1] if named else models.first

    def on_open(node: HostNode) -> None:
        for server in servers:
            if server.model in (node.model, models.first):
                driver.add(node, server)
        if command:
            driver.add(node, ShellCommand(command, node.model))
        if node.model != models.first:
            threading.Thread(target=pass_on, args=[node], daemon=True).start()

    def pass_on(node: HostNode) -> None:
        try:
            for update in node:
                driver.arrived(update)
        except NodeError as error:
            models.root.fail(error)

    with models, Driver() as driver:
        last_calls.append(driver.release)
        models.start(on_open)
        spare_what_is_loaded()
        if models.first:
            follow(models.nodes[models.first], driver.arrived, with_bar)
        models.root.wait_until_ended()
