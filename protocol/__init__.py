"""What a node decides, with no I/O. Private: use `pulsecast.node` or `pulsecast.sim`."""

__all__: list[str] = []

RELEASE = "0.3.0"
