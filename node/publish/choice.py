"""Choosing, for each version, how its patch is coded and whether it leaves while it is made."""

from typing import Literal, NamedTuple, TypeAlias

from pulsecast.node.options import Options
from pulsecast.protocol.fleet.reports import FleetReports

Codec: TypeAlias = Literal["auto", "small", "fast"]

FAST_SIZE = 1.5  # times the small method's bytes
PROBE_EVERY = 32  # versions


class Choice(NamedTuple):
    """How one patch is made."""

    is_fast: bool = False
    is_streamed: bool = False


def choose(codec: Codec, fleet: FleetReports, options: Options, sequence: int) -> Choice:
    """The fast method wins where even its larger patch leaves sooner than the small one is made.

    A link that keeps up with the encoder shows nothing of its speed. So now and then, and while a
    worker's speed is unknown, a small patch is sent only once it is whole.
    """
    rates: list[float] = [report.link_rate for report in fleet.live(fleet.context.now)]
    slowest = min(*rates, options.upload_limit or rates[0]) if rates else 0
    coding_rate = FAST_SIZE * options.tuning.small_rate_per_thread * options.threads
    pays = slowest > max(options.tuning.fast_link_rate, coding_rate)
    is_fast = codec == "fast" or (codec == "auto" and pays)
    is_unknown = not all(rates)
    is_probe = codec == "auto" and not is_fast and (is_unknown or sequence % PROBE_EVERY == 0)
    return Choice(is_fast, bool(fleet.context.neighbours) and not is_probe)
