"""Choosing, for each version, how its patch is coded and whether it leaves while it is made."""

from typing import Literal, NamedTuple, TypeAlias

from pulsecast.node.options import Options
from pulsecast.protocol.fleet.reports import FleetReports
from pulsecast.protocol.wire.messages import Report
from pulsecast.protocol.wire.records import Manifest

Codec: TypeAlias = Literal["auto", "small", "fast"]

FAST_SIZE = 1.5  # times the small method's bytes
USUAL_PATCH_SHARE = 0.005  # of the model, until a patch has been made: 1% of it at a byte a change
OUTVOTED_SHARE = 0.1  # of the workers, whose slow links do not decide; one, if there are three
PROBE_EVERY = 32  # versions


class Choice(NamedTuple):
    """How one patch is made."""

    is_fast: bool = False
    is_streamed: bool = False


def choose(
    codec: Codec, fleet: FleetReports, options: Options, sequence: int, last: Manifest | None
) -> Choice:
    """The fast method wins where even its larger patch arrives before the small one is coded.

    A link that keeps up with the encoder shows nothing of its speed. So now and then, and while a
    worker's speed is unknown, a small patch is sent only once it is whole.
    """
    tuning, reports = options.tuning, fleet.live(fleet.context.now)
    model_bytes = last.model_bytes if last else 0
    patch_bytes = (last and last.patch_bytes) or USUAL_PATCH_SHARE * model_bytes
    small_s = patch_bytes / tuning.small_rate_per_thread + model_bytes / tuning.scan_rate_per_thread

    def gains(report: Report) -> bool:
        rate = min(report.link_rate, options.upload_limit or report.link_rate)
        threads = max(min(options.threads, report.cores), 1)  # the slower end sets the pace
        return rate > tuning.fast_link_rate and FAST_SIZE * patch_bytes / rate < small_s / threads

    outvoted = max(int(OUTVOTED_SHARE * len(reports)), len(reports) > 2)
    pays = bool(reports) and sum(map(gains, reports)) >= len(reports) - outvoted
    is_fast = codec == "fast" or (codec == "auto" and pays)
    is_unknown = not all(report.link_rate for report in reports)
    is_probe = codec == "auto" and not is_fast and (is_unknown or sequence % PROBE_EVERY == 0)
    return Choice(is_fast, bool(fleet.context.neighbours) and not is_probe)
