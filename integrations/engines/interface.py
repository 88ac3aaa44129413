"""What a node can keep on its newest version: the interface, and the shell command."""

import os
import signal
import subprocess
from typing import Protocol

from pulsecast.node import Update

KEY_VARIABLE = "PULSECAST_ENGINE_KEY"
_SECRETS = ("PULSECAST_BOOTSTRAP", "PULSECAST_KEY", "PULSECAST_MIRROR", KEY_VARIABLE)


class EngineError(Exception):
    """An engine did not do what it was asked."""


class SilentError(EngineError):
    """It has not answered. It may be restarting, and must be caught as soon as it is back."""


class AsleepError(EngineError):
    """It has released its memory, and must be left alone."""


class Engine(Protocol):
    """Something that loads versions. One thread drives it; another may call `release`."""

    name: str
    model: str | None  # whose versions it takes; of other models, it takes only adapters
    pauses: bool  # whether it answers no request while it loads
    reads_folders: bool  # and so cannot tell if one is damaged

    def start_up_model(self) -> str | None:
        """The path or id that it was started on. Raises `EngineError` if it is down."""

    def objection(self, update: Update, loaded: Update | None) -> str | None:
        """Why `update` must not be given to this engine, which now runs `loaded`."""

    def prepare(self, update: Update) -> None:
        """Do what can be done of `load` while the engine still answers requests."""

    def load(self, update: Update) -> str | None:
        """Raises `EngineError` unless it now serves `update`. Returns why that is not verified."""

    def still_serves(self, update: Update, has_looked: bool = False) -> bool:
        """If not, it has been paused. Raises `EngineError`, within seconds, if it cannot say.

        With `has_looked` it has just been asked about another model, and need not look again.
        """

    def release(self) -> None:
        """The node is stopping. Undo what is safe to undo of an unfinished `load`."""


class ShellCommand:
    """A shell command that is run for each version."""

    name, pauses, reads_folders = "--on-update", False, True

    def __init__(self, command: str, model: str) -> None:
        self._command = command
        self.model: str | None = model
        self._running: subprocess.Popen[bytes] | None = None

    def start_up_model(self) -> None:
        """Nothing shows it."""

    def objection(self, update: Update, loaded: Update | None) -> None:
        """The command decides what it can take."""

    def prepare(self, update: Update) -> None:
        """It is run once, for all of the work."""

    def load(self, update: Update) -> str | None:
        key = os.environ.get(KEY_VARIABLE) or None  # which VLLM_API_KEY, say, may hold too
        inherited = {k: v for k, v in os.environ.items() if k not in _SECRETS and v != key}
        given = {"STEP": update.step, "HASH": update.hash, "FOLDER": update.folder or ""}
        given["MODEL"] = update.model
        environment = inherited | {f"PULSECAST_{name}": str(value) for name, value in given.items()}
        self._running = subprocess.Popen(
            self._command, shell=True, env=environment, stdin=subprocess.DEVNULL, process_group=0
        )
        if status := self._running.wait():
            raise EngineError(f"it exited with status {status}")
        return "nothing shows what the command has loaded"

    def still_serves(self, update: Update, has_looked: bool = False) -> bool:
        return True

    def release(self) -> None:
        if self._running and self._running.poll() is None:
            os.killpg(self._running.pid, signal.SIGTERM)
