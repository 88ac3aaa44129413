"""A node's status, for people."""

from collections import defaultdict

from pulsecast.cli.render.tables import table
from pulsecast.codec.units import human_bytes
from pulsecast.node import Status
from pulsecast.node.runtime.status import WorkerStatus
from pulsecast.protocol.wire.grants import DEFAULT

MAX_SITES = 20  # the largest; --json has all
MAX_GROUPS = 40  # of workers


def describe(status: Status) -> str:
    rows = [(status.role, f"{status.name} ({'running' if status.running else 'stopped'})")]
    version = f"step {status.step}, {status.hash}" if status.hash else "none yet"
    rows += [("model", status.model)] * (status.model not in ("", DEFAULT))
    rows += [("version", version)] * bool(status.model)
    if status.outdated_s:
        text = f"by {status.outdated_s:.0f} s; the node is frozen, or cannot write to its disk"
        rows.append(("OUTDATED", text))
    elif status.running and status.role == "worker" and status.model:
        rows.append(("lag", _lag(status)))
    if status.running and status.role == "worker" and status.served_hash != status.hash:
        rows.append(
            ("serving", "nothing" if status.served_hash is None else f"step {status.served_step}")
        )
    if status.running and status.verified_step is not None:
        rows.append(("verified", f"the live weights are step {status.verified_step}"))
    if status.pin is not None or status.every:
        steps = f"multiples of {status.every}" if status.every else f"step {status.pin}"
        if status.every and status.pin is not None:
            steps += f", {'now' if status.pin == status.step else 'next'} step {status.pin}"
        rows.append(("pinned", f"to {steps}"))
    if status.only:
        size = f"{human_bytes(status.part_bytes or 0)} of {human_bytes(status.model_bytes)}"
        rows.append(
            ("part", f"{size}: {' '.join(status.only)}" if status.hash else " ".join(status.only))
        )
    if status.rollback_held:
        rows.append(("ROLLBACK", "held until `pulsecast rollback --release`"))
    if mirror := status.mirror:
        state = "no version yet" if mirror.step is None else f"step {mirror.step}"
        state += f", {mirror.lag} behind" * bool(mirror.lag) + f"; it {mirror.error}" * bool(
            mirror.error
        )
        rows.append(("mirror", f"{mirror.url}: {state}"))
    if status.damaged:
        rows.append(("DAMAGED", "the stored copy must be repaired from a peer before it is used"))
    if status.abandoned:
        rows.append(("ABANDONED", "the run has since gone back, or has made this step again"))
    if status.owed_weights:
        rows.append(("budget", f"lags the trainer by {status.owed_weights:,} weights, still owed"))
    if download := status.download:
        done, total = human_bytes(download.done_bytes), human_bytes(download.total_bytes)
        rows.append(("fetching", f"{download.kind} of step {download.step}: {done} of {total}"))
    traffic = f"{human_bytes(status.bytes_received)} in, {human_bytes(status.bytes_sent)} out"
    if status.role == "worker":
        traffic += f", {human_bytes(status.bytes_saved)} saved against full sync"
    rows.append(("traffic", traffic))
    if status.running and status.site:
        crossed = (
            f"{human_bytes(status.site_bytes_in)} in, {human_bytes(status.site_bytes_out)} out"
        )
        rows.append(("site", f"{status.site}{', as a gateway' * status.gateway}; {crossed}"))
    rows += [("address", address) for address in status.addresses[:1]]
    rows += [
        (label, text)
        for label, text in (
            ("ALARM", status.alarm),
            ("STAR", status.star),
            ("last error", status.last_error),
        )
        if text
    ]
    rows.append(("peers", str(status.peers)))
    parts = [table(rows)]
    if status.engines:
        engines = [
            (
                str(n),
                e.name,
                e.state + ", verified" * e.verified,
                "-" if e.step is None else str(e.step),
                e.error or (f"not verified: {e.unverified}" if e.unverified else ""),
            )
            for n, e in enumerate(status.engines)
        ]
        parts.append(table([("", "engine", "state", "step", "note"), *engines]))
    if status.fleet or status.lost:
        parts.append(_fleet(status))
    if len(status.sites) > 1:
        parts.append(_sites(status))
    if status.neighbours:
        peers = [
            (
                n.name,
                "-" if n.step is None else str(n.step),
                n.lane + (f" x{n.connections}" if n.connections > 1 else ""),
                "-" if n.rtt_ms is None else f"{n.rtt_ms:g} ms",
                f"{human_bytes(n.receive_rate)}/s",
                f"{human_bytes(n.send_rate)}/s",
            )
            for n in status.neighbours
        ]
        parts.append(table([("peer", "step", "lane", "round trip", "in", "out"), *peers]))
    return "\n\n".join(parts)


def describe_models(statuses: list[Status]) -> str:
    rows = [
        (
            each.model,
            "-" if each.step is None else str(each.step),
            "-" if each.served_step is None else str(each.served_step),
            (each.last_error or _lag(each)) if each.running else "stopped",
        )
        for each in statuses
    ]
    return table([("model", "step", "serving", "note"), *rows])


def _fleet(status: Status) -> str:
    def kind(worker: WorkerStatus) -> tuple[str, str]:
        served = "nothing" if worker.step is None else f"step {worker.step}"
        if worker.silent_s is not None:
            return f"LOST at {served}", f"its last word: {worker.reason}" * bool(worker.reason)
        return "idle" if worker.idle else served + " (pinned)" * worker.held, worker.reason or ""

    groups = defaultdict[tuple[str, str], list[WorkerStatus]](list)
    live = sorted(status.fleet, key=lambda w: (w.held, w.held and -(w.step or 0)))
    for worker in (*status.lost, *live):
        groups[kind(worker)].append(worker)
    rows = [
        (
            served,
            _some([_named(worker, status) for worker in group]),
            str(sum(worker.verified and worker.silent_s is None for worker in group)),
            reason,
        )
        for (served, reason), group in groups.items()
    ]
    more = f"\nand {len(rows) - MAX_GROUPS} more rows" * (len(rows) > MAX_GROUPS)
    heading = "serving", "workers", "verified", "why" * any(reason for _, reason in groups)
    return table([heading, *rows[:MAX_GROUPS]]) + more


def _sites(status: Status) -> str:
    rows = [
        (s.name, str(s.workers), str(s.behind), human_bytes(s.bytes_in), human_bytes(s.bytes_out))
        for s in status.sites[:MAX_SITES]
    ]
    more = len(status.sites) - MAX_SITES
    return table([("site", "workers", "behind", "in", "out"), *rows]) + (
        f"\nand {more} more" if more > 0 else ""
    )


def _named(worker: WorkerStatus, status: Status) -> str:
    if worker.silent_s is not None:
        return f"{worker.name} (silent for {worker.silent_s:.0f} s)"
    if worker.part_bytes is None:
        return worker.name
    return f"{worker.name} ({worker.part_bytes / max(status.model_bytes, 1):.0%} of it)"


def _some(names: list[str]) -> str:
    return f"{len(names)}: {', '.join(names[:8])}" + (", ..." if len(names) > 8 else "")


def _lag(status: Status) -> str:
    is_pinned = status.pin is not None or status.every
    text = f"{status.lag} behind" + f" step {status.newest_step}" * (not is_pinned)
    text = text if status.lag else "none known"
    if status.stale:
        age = "" if status.heartbeat_age_s is None else f" for {status.heartbeat_age_s:.0f} s"
        return f"{text}; STALE, no word from the publisher{age}"
    if not (status.peers or status.mirror):
        return f"{text}; it has no peers to hear from"
    return text if status.lag or status.hash is None else "up to date"
