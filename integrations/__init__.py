"""Trainers and inference engines. Import each module by name; it needs only its own library."""

__all__: list[str] = []

PLUG_IN = 4  # the version of the methods that a node calls on the workers of vLLM
