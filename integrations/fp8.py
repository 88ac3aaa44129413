"""A `transform` that publishes fp8 weights with their scales."""

from pulsecast.integrations.trainers.fp8 import scaled_fp8

__all__ = ["scaled_fp8"]
