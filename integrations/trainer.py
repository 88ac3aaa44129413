"""A callback for the trainers of transformers and TRL."""

from pulsecast.integrations.trainers.callback import PulsecastCallback

__all__ = ["PulsecastCallback"]
