"""Trainers and inference engines. Import each module by name; it needs only its own library."""

__all__: list[str] = []

PLUG_IN = 4  # the version of the methods that a node calls on an engine's workers

MOVES_EXPERTS = (
    "it moves experts between ranks, and vLLM's loader would put them where they were at the "
    "start; start it without --enable-eplb"
)
