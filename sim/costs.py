"""What the two ends spend on a version, from a machine's rates, cores and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from pulsecast.sim.run_log import Propagation
from pulsecast.sim.scenario import RATED_CORES, Scenario

SHARDED_WORK = 1.18  # times one process's, among all ranks; fitted to `benchmarks.sharded`


def time_share(cores: int, serial_share: float) -> float:
    """Of one core's time, by Amdahl's law."""
    return serial_share + (1 - serial_share) / cores


class Costs:
    """Seconds of work in one scenario."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario, self._machine = scenario, scenario.machine
        ranks = scenario.origin.ranks
        self._trainer = self._scale(scenario.origin.cores) * (
            SHARDED_WORK / ranks if ranks > 1 else 1
        )

    def hand_over_s(self) -> float:
        scenario, machine = self._scenario, self._machine
        each_s = (scenario.origin.ranks > 1) * scenario.tensors * machine.shard_tensor_ms / 1000
        return scenario.model_mb / machine.hand_over_mb_s * self._trainer + each_s

    def encode_s(self, patch_bytes: int) -> float:
        hash_s = self._scenario.model_mb / self._machine.encode_mb_s
        sign_s = (self._scenario.origin.ranks > 1) * patch_bytes / 1e6 / self._machine.sign_mb_s
        return max((hash_s + self._coding_s(patch_bytes)) * self._trainer, sign_s)

    def apply_s(self, patch_sizes: Sequence[int], cores: int) -> float:
        """A disk store hashes and writes the model once, however long the chain is."""
        machine, size_mb = self._machine, self._scenario.model_mb
        hash_s = machine.write_mb_s and size_mb / machine.encode_mb_s
        write_s = machine.write_mb_s and size_mb / machine.write_mb_s
        return (hash_s + sum(map(self._coding_s, patch_sizes))) * self._scale(cores) + write_s

    def _coding_s(self, patch_bytes: int) -> float:
        """At either end. Only the small method reads the whole model."""
        scenario = self._scenario
        scan_s = (scenario.codec != "fast") * scenario.model_mb / self._machine.apply_mb_s
        return scan_s + patch_bytes / 1e6 / scenario.code_mb_s

    def _scale(self, cores: int) -> float:
        serial_share = self._machine.serial_share
        return time_share(cores, serial_share) / time_share(RATED_CORES, serial_share)


@dataclass(frozen=True)
class Stage:
    """One part of a version's way to a worker."""

    name: str
    adds_s: float  # to the whole, after the stage before it has ended
    alone_s: float  # which is more, if the two ran side by side


def stages_of(
    costs: Costs, spread: Propagation, worker: int, patch_bytes: int, cores: int, bound_s: float
) -> list[Stage]:
    hand_over_s, encode_s = costs.hand_over_s(), costs.encode_s(patch_bytes)
    delivered_at, usable_at = spread.delivered_at[worker], spread.usable_at[worker]
    encoded_at = min(spread.encoded_at, delivered_at)
    delivery_s, tail_s = delivered_at - spread.signed_at, delivered_at - encoded_at
    if tail_s < delivery_s / 5:  # it kept up with the encoder, so its own time did not show
        delivery_s = max(bound_s, tail_s)
    waited_s = encoded_at - spread.handed_over_at - hand_over_s  # earlier versions' turns too
    return [
        Stage("hand-over", hand_over_s, hand_over_s),
        Stage("encoding", waited_s, encode_s),
        Stage("delivery", tail_s, delivery_s),
        Stage(
            "applying",
            usable_at - delivered_at,
            max(costs.apply_s([patch_bytes], cores), usable_at - delivered_at),
        ),
    ]
