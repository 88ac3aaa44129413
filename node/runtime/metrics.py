"""A node's status, as Prometheus metrics. Any model but the default has a `model` label."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from pulsecast.node.runtime.histograms import BOUNDS_S, Histogram
from pulsecast.node.runtime.status import Status
from pulsecast.protocol.wire.grants import DEFAULT

_GAUGES = {
    "step": ("step", "The trainer's step of the applied version."),
    "served_step": ("served_step", "The step that the engine serves."),
    "verified_step": ("verified_step", "The same, once its live weights have been checked."),
    "lag_versions": ("lag", "Versions between the applied one and the newest known."),
    "stale": ("stale", "1 if the publisher's heartbeat has stopped arriving."),
    "abandoned": ("abandoned", "1 if the run has gone back from the applied version."),
    "heartbeat_age_seconds": ("heartbeat_age_s", "Since the newest head was signed."),
    "peers": ("peers", "Connected neighbours."),
    "model_bytes": ("model_bytes", "Size of the applied version."),
    "part_bytes": ("part_bytes", "How much of it this node holds, if it holds only a part."),
    "patch_bytes": ("patch_bytes", "Size of the applied version's patch."),
    "owed_weights": ("owed_weights", "Weights that the publisher's budget has held back."),
}
_SITE_GAUGES = {  # not counters, since they fall when a member leaves
    "site_workers": ("workers", "Live workers at each site."),
    "site_workers_behind": ("behind", "Those that do not serve the newest version."),
    "site_in_bytes": ("bytes_in", "What they have received from other sites."),
    "site_out_bytes": ("bytes_out", "What they have sent to other sites."),
}
_COUNTERS = {
    "sent_bytes": ("bytes_sent", "Sent to peers."),
    "received_bytes": ("bytes_received", "Received from peers."),
    "site_received_bytes": ("site_bytes_in", "Received from other sites."),
    "site_sent_bytes": ("site_bytes_out", "Sent to other sites."),
    "patches_applied": ("patches_applied", "Patches applied."),
    "snapshots_applied": ("snapshots_applied", "Snapshots applied."),
}


class Reading(NamedTuple):
    """One model on this node, at one moment."""

    status: Status
    stages: Mapping[str, Histogram]
    pauses: Histogram


class _Sample(NamedTuple):
    name: str
    meaning: str
    value: float | Histogram
    labels: Mapping[str, str] = {}
    kind: str = "gauge"


class Metrics(Collector):
    """A collector for one scrape."""

    def __init__(self, readings: list[Reading]) -> None:
        self._readings = readings

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for reading in self._readings:
            model = {} if reading.status.model == DEFAULT else {"model": reading.status.model}
            for short, meaning, value, own, kind in _samples(reading):
                name, labels = f"pulsecast_{short}", {**model, **own}
                family = families.setdefault(name, Metric(name, meaning, kind))
                if isinstance(value, Histogram):
                    for bound, count in zip(BOUNDS_S, value.counts, strict=True):
                        bucket = labels | {"le": str(float(bound)).replace("inf", "+Inf")}
                        family.add_sample(f"{name}_bucket", bucket, count)
                    family.add_sample(f"{name}_count", labels, value.counts[-1])
                    family.add_sample(f"{name}_sum", labels, value.sum_s)
                else:
                    family.add_sample(name + "_total" * (kind == "counter"), labels, float(value))
        return iter(families.values())


def _samples(reading: Reading) -> Iterator[_Sample]:
    status = reading.status
    for kind, table in (("gauge", _GAUGES), ("counter", _COUNTERS)):
        for name, (field, meaning) in table.items():
            if (value := getattr(status, field)) is not None:
                yield _Sample(name, meaning, value, kind=kind)
    yield _Sample("star", "1 if only the publisher is reached.", bool(status.star))
    if mirror := status.mirror:
        lag = "Versions between the mirror's and the newest known."
        yield _Sample("mirror_lag_versions", lag, mirror.lag)
        yield _Sample("mirror_failing", "1 or 0.", bool(mirror.error))
    if status.site:
        yield _Sample("site", "This node's site.", 1, {"site": status.site})
    for name, (field, meaning) in _SITE_GAUGES.items():
        totals = Counter[str]()
        for each in status.sites:  # two may be named after workers of one name
            totals[each.name] += getattr(each, field)
        yield from (_Sample(name, meaning, total, {"site": site}) for site, total in totals.items())
    for engine in status.engines:
        if engine.step is not None:
            yield _Sample("engine_step", "What each serves.", engine.step, {"engine": engine.name})
    if status.engines:
        failed = sum(engine.state == "failed" for engine in status.engines)
        yield _Sample("engines_failed", "Engines that have failed.", failed)
    if status.role == "publisher":
        yield from _of_the_fleet(status)
        for stage, spent in reading.stages.items():
            meaning = "Each stage of the timeline; a worker's stages count once for each worker."
            yield _Sample("stage_seconds", meaning, spent, {"stage": stage}, "histogram")
    else:
        meaning = "How long the engines stood still for each version."
        yield _Sample("pause_seconds", meaning, reading.pauses, kind="histogram")


def _of_the_fleet(status: Status) -> Iterator[_Sample]:
    fleet = status.fleet
    behind = sum(worker.is_behind for worker in (*fleet, *status.lost))
    verified = sum(w.verified and w.lag == 0 and not w.held for w in fleet)
    yield _Sample("workers", "Live workers.", len(fleet))
    yield _Sample("workers_behind", "Not serving the newest, the lost among them.", behind)
    yield _Sample(
        "workers_lost", "Gone silent with no goodbye, in the last hour.", len(status.lost)
    )
    yield _Sample("workers_idle", "Healthy, with no engine.", sum(w.idle for w in fleet))
    yield _Sample("workers_held", "With --pin or --every.", sum(w.held for w in fleet))
    yield _Sample("workers_verified", "On the newest.", verified)
    yield _Sample("rollback_held", "1 or 0.", status.rollback_held)
