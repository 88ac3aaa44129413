"""The error for a model whose live tensors are not exactly a version."""

from pulsecast.codec.errors import CheckpointError

MAX_NAMED = 20  # tensors in an error's text


class WrongWeightsError(CheckpointError):
    """A model is not the version that it should be. `tensors` names all that differ."""

    def __init__(self, message: str, tensors: list[str]) -> None:
        super().__init__(message)
        self.tensors = tensors

    @classmethod
    def of(cls, step: int, tensors: list[str]) -> "WrongWeightsError":
        more = f" and {len(tensors) - MAX_NAMED} more" * (len(tensors) > MAX_NAMED)
        named = ", ".join(map(repr, tensors[:MAX_NAMED]))
        return cls(f"the model is not step {step}: it differs in {named}{more}", tensors)
