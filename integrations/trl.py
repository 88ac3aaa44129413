"""The weight transfer of TRL's `AsyncGRPOTrainer`."""

from pulsecast.integrations.trainers.trl import use_pulsecast

__all__ = ["use_pulsecast"]
