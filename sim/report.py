"""A run as a table, and as one self-contained HTML page. Plots are plain SVG, with no library."""

import math
from collections.abc import Callable
from html import escape

from pulsecast.codec.units import human_bytes, human_rate
from pulsecast.sim.regions import REGIONS
from pulsecast.sim.results import Result

LABELS = {
    "bound": "the bound",
    "pulsecast": "pulsecast",
    "relay_tree": "relay tree, our patches",
    "pulse_from_origin": "PULSE from one origin",
    "full_from_origin": "full sync from one origin",
}
COLOURS = dict(zip(LABELS, ("#777", "#0072b2", "#009e73", "#e69f00", "#d55e00"), strict=True))
REMEDIES = {
    "hand-over": "give the trainer more ranks or cores",
    "encoding": "give the trainer more ranks or cores",
    "delivery": "widen the links, or make patches smaller",
    "applying": "give workers more or faster cores, and a memory store",
}
FRAMES = 5
_STYLE = """
body{font:15px/1.5 system-ui,sans-serif;max-width:860px;margin:2em auto;padding:0 1em;color:#222}
table{border-collapse:collapse;margin:1em 0}td,th{padding:.2em 1.2em .2em 0;text-align:left}
tr{border-bottom:1px solid #ddd}svg{width:100%;font-size:12px}h2{margin:1.5em 0 .2em}
"""


def headline(result: Result) -> str:
    return (
        f"{result.scenario}: {result.workers:,} workers, {result.versions} x "
        f"{human_bytes(result.patch_bytes)}, every {result.step_s:g} s, seed {result.seed}"
    )


def verdict(result: Result) -> list[tuple[str, ...]]:
    usable = map(seconds, (result.usable_last_s, result.usable_p50_s, result.usable_p99_s))
    rows: list[tuple[str, ...]] = [
        ("publish to usable", "{} for the last worker; p50 {}, p99 {}".format(*usable)),
        ("GPU use", f"{result.usable_gpu_use:.1%}, if each step waits for all of that"),
    ]
    if result.bottleneck:
        rows.insert(1, ("bottleneck", f"{result.bottleneck}; {REMEDIES[result.bottleneck]}"))
    if usd := result.usd_per_version:
        daily = usd * 86_400 / (result.step_s + result.usable_last_s)
        rows.append(("traffic costs", f"${usd:,.3g} a version, ${daily:,.0f} a day"))
    if result.projection:
        rows.append(("A PROJECTION", result.projection))
    return rows


def stages(result: Result) -> list[tuple[str, ...]]:
    whole_s = result.usable_last_s or 1.0
    rows = [
        (s.name, seconds(s.adds_s), f"{s.adds_s / whole_s:.0%}", seconds(s.alone_s))
        for s in result.stages
    ]
    return [("stage", "adds", "share", "by itself"), *rows]


def sites(result: Result) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        ("site", "workers", "delivery", "x its bound", "copies in", "out", "snapshots in")
    ]
    for site in result.sites:
        times = (
            (seconds(site.last_s), f"{site.last_s / site.bound_s:.2f}")
            if site.last_s
            else ("-", "-")
        )
        traffic = f"{site.copies_in:.2f}", human_bytes(site.bytes_out), f"{site.snapshots_in:.2f}"
        rows.append((site.name, str(site.workers), *times, *traffic))
    return rows if result.sites else []


def notes(result: Result) -> str:
    apart = " Stages ran in turn here; real nodes overlap them, as `overlap = true` does."
    return "* As the PULSE paper defines it, from delivery alone." + apart * (not result.overlap)


def comparison(result: Result) -> list[tuple[str, ...]]:
    header = ("delivery", "p50", "p99", "last", "origin sends", "paper's GPU use*", "for 90% of it")
    return [header] + [
        (
            LABELS[name],
            *map(seconds, (method.p50_s, method.p99_s, method.last_s)),
            human_bytes(method.origin_bytes),
            f"{method.gpu_use:.1%}",
            human_rate(method.origin_mbit_for_90 * 1e6),
        )
        for name, method in result.methods.items()
    ]


def details(result: Result) -> list[tuple[str, ...]]:
    payload = max(result.payload_bytes, 1)
    rows: list[tuple[str, ...]] = [
        (
            "last delivery",
            f"{result.last_s / result.bound_s:.2f}x the bound" if result.bound_s else "-",
        ),
        ("origin upload", f"{result.origin_copies:.2f} copies of each patch"),
        ("between sites", f"{human_bytes(result.cross_site_bytes)} a version"),
        ("duplicate bytes", f"{result.duplicate_bytes / payload:.1%} of payload"),
        ("control bytes", f"{result.control_bytes / payload:.1%} of payload"),
        ("staleness", f"{result.staleness_versions:.2f} versions behind the trainer, on average"),
    ]
    if result.part_copies:
        rows.append(("a part takes", f"{result.part_copies:.2f} of each patch"))
    if joiners := result.joiners:
        text = f"{joiners.count}, the last in {seconds(joiners.last_s)}"
        text += f" (at worst {joiners.worst_over_bound:.2f}x its own bound)"
        rows.append(
            ("cold joiners", f"{text}; origin sent {joiners.origin_snapshots:.2f} snapshots")
        )
    return rows


def seconds(value: float) -> str:
    for limit, unit, size in ((1, "ms", 1e-3), (600, "s", 1), (36_000, "min", 60)):
        if value < limit * 0.9995:
            return f"{value / size:.3g} {unit}"
    return f"{value / 3600:,.0f} h"


def html_report(result: Result) -> str:
    """A page that needs no network, and runs no script."""
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">
<title>pulsecast sim: {escape(result.scenario)}</title><style>{_STYLE}</style>
<h1>pulsecast simulation</h1><p>{escape(headline(result))}</p>
{_table(verdict(result), "td")}{_table(stages(result), "th")}
<h2>Delivery</h2>{_table(sites(result), "th")}{_table(comparison(result), "th")}
<p>{escape(notes(result))}
Delivery runs from the signing of a head to the last piece verified. pulsecast is simulated;
the other rows are calculated on the same links with no faults or TCP ramp-up.</p>
{_table(details(result), "td")}
<h2>The first version spreading</h2><p>Each dot is a worker, filled once it has the whole patch.</p>
{_spreading(result)}
<h2>Workers that have it</h2>{_arrivals(result)}
<h2>The paper's GPU use against bandwidth</h2>
<p>With every link scaled along with the origin's uplink.</p>
{_gpu_use(result)}</html>
"""


def _table(rows: list[tuple[str, ...]], first_tag: str) -> str:
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else first_tag
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row))
    return f"<table>{''.join(lines)}</table>"


def _spreading(result: Result) -> str:
    arrivals = result.first_version
    times = sorted(arrival.delivery_s for arrival in arrivals) or [0.0]
    moments = [times[0] + (times[-1] - times[0]) * (n + 1) / FRAMES for n in range(FRAMES - 1)]
    moments.append(times[-1])
    parts = [
        f'<text x="{175 + 148 * n}" y="14" text-anchor="middle">{seconds(t)}</text>'
        for n, t in enumerate(moments)
    ]
    top = 26.0
    for region in REGIONS:
        local = [arrival.delivery_s for arrival in arrivals if arrival.region == region]
        local = local[:: math.ceil(len(local) / 250) or 1]
        if local:
            parts.append(f'<text x="0" y="{top + 8}">{region}</text>')
            for frame, moment in enumerate(moments):
                for number, time in enumerate(local):
                    x, y = 110 + 148 * frame + number % 20 * 6.8, top + 3 + number // 20 * 6.8
                    fill = COLOURS["pulsecast"] if time <= moment else "#ddd"
                    parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.7" fill="{fill}"/>')
            top += math.ceil(len(local) / 20) * 6.8 + 12
    return f'<svg role="img" viewBox="0 0 860 {top}">{"".join(parts)}</svg>'


def _arrivals(result: Result) -> str:
    times = sorted(arrival.delivery_s for arrival in result.first_version) or [0.0]
    end = 1.1 * max(times[-1], result.bound_s) or 1.0
    curve = [(0.0, 0.0)]
    for number, time in enumerate(times):
        curve += [(time / end, number / len(times)), (time / end, (number + 1) / len(times))]
    lines = {"bound": [(result.bound_s / end, 0.0), (result.bound_s / end, 1.0)]}
    return _chart(lines | {"pulsecast": [*curve, (1.0, 1.0)]}, lambda x: seconds(x * end))


def _gpu_use(result: Result) -> str:
    needs = {name: m.origin_mbit_for_90 for name, m in result.methods.items() if m.last_s}
    low = math.floor(math.log10(min(needs.values()))) - 1
    decades = 4 * math.ceil((math.log10(max(needs.values())) - low) / 4)

    def mbit(x: float) -> float:
        return float(10 ** (low + decades * x))

    lines = {
        name: [(n / 100, 1 / (1 + need / 9 / mbit(n / 100))) for n in range(101)]
        for name, need in needs.items()
    }
    return _chart(lines, lambda x: human_rate(mbit(x) * 1e6))


def _chart(lines: dict[str, list[tuple[float, float]]], label: Callable[[float], str]) -> str:
    """Points run from 0 to 1 on both axes, and the vertical axis is a percentage."""
    parts = []
    for tick in (0, 0.25, 0.5, 0.75, 1):
        x, y = 50 + 600 * tick, 230 - 220 * tick
        parts.append(f'<path d="M50 {y}h600M{x} 10v220" stroke="#e5e5e5"/>')
        parts.append(f'<text x="42" y="{y + 4}" text-anchor="end">{tick:.0%}</text>')
        parts.append(f'<text x="{x}" y="248" text-anchor="middle">{label(tick)}</text>')
    for row, (name, points) in enumerate(lines.items()):
        path = " ".join(f"{50 + 600 * x:.1f},{230 - 220 * y:.1f}" for x, y in points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{COLOURS[name]}" stroke-width="2"/>'
        )
        parts.append(
            f'<text x="670" y="{22 + 20 * row}" fill="{COLOURS[name]}">{LABELS[name]}</text>'
        )
    return f'<svg role="img" viewBox="0 0 860 260">{"".join(parts)}</svg>'
