"""verl's checkpoint engine `pulsecast`. verl imports this by its entry point."""

from pulsecast.integrations.trainers.verl import PulsecastCheckpointEngine

__all__ = ["PulsecastCheckpointEngine"]
