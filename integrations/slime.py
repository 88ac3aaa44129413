"""A hook for slime's `--custom-update-weight-post-write-path`."""

from pulsecast.integrations.trainers.slime import publish

__all__ = ["publish"]
