"""What can stop a node."""

from pulsecast.codec.errors import PortableError


class NodeError(PortableError):
    """A node cannot start or go on. The message says why, and what to try."""


class ClosedError(NodeError):
    """The node has been closed, perhaps while something waited on it."""

    def __init__(self) -> None:
        super().__init__("the node has been closed")


class JoinError(NodeError):
    """A peer could not be joined. `stage` says how far the attempt got."""

    STAGES = ("name lookup", "connect", "identity", "version", "secret")

    def __init__(self, stage: str, message: str, lasting: bool = False) -> None:
        super().__init__(f"{stage} failed: {message}")
        self.stage = stage
        self.lasting = lasting  # trying again will not help


class DuplicateError(JoinError):
    """A peer has refused us because another running node has our key."""

    def __init__(self, message: str) -> None:
        super().__init__("identity", message, lasting=True)
