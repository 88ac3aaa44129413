"""Trainers and inference engines. Import each module by name; it needs only its own library."""

__all__: list[str] = []
