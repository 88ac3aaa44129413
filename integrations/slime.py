"""Hooks for slime's `--custom-update-weight-post-write-path`."""

from pulsecast.integrations.trainers.slime import publish, publish_shards

__all__ = ["publish", "publish_shards"]
