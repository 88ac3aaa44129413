"""Timelines as one HTML page, with no script and nothing to fetch. Names come from workers."""

from collections.abc import Mapping, Sequence
from html import escape

from pulsecast.cli.render import timeline_view as view
from pulsecast.node.publish.timeline.records import TRAINER_STAGES, WORKER_STAGES, Timeline

# Okabe and Ito's palette, which stays distinct to the colour-blind, with grey for the two waits.
_PALETTE = "#0072b2", "#555", "#56b4e9", "#009e73", "#e69f00", "#ccc", "#d55e00", "#cc79a7"
COLOURS = dict(zip((*TRAINER_STAGES, *WORKER_STAGES), _PALETTE, strict=True))
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>pulsecast timeline</title>
<meta name="viewport" content="width=device-width,initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body{font:14px/1.5 system-ui,sans-serif;max-width:1000px;margin:2em auto;padding:0 1em;color:#222}
summary{display:grid;grid-template-columns:6em 4.5em 1fr 5em 17em;gap:.8em;align-items:center;
cursor:pointer;padding:.25em 0;border-top:1px solid #e5e5e5}summary:hover{background:#f6f6f6}
summary>span{overflow:hidden;text-overflow:ellipsis;white-space:nowrap}
.bar{display:flex;height:9px;margin:1px 0}.bar i{display:block}.key{margin-right:1.2em;
white-space:nowrap}.key i{display:inline-block;width:.8em;height:.8em;margin-right:.3em}
details>div{margin:0 0 1.5em 6.8em;overflow-x:auto}table{border-collapse:collapse;margin:.8em 0}
td,th{padding:.15em 1.4em .15em 0;text-align:left;white-space:nowrap}
tr{border-bottom:1px solid #e5e5e5}
</style><h1>pulsecast timeline</h1>"""


def page(timelines: Sequence[Timeline]) -> str:
    if not timelines:
        return f"{_HEAD}<p>{view.NOTHING}</p></html>"
    # The first version has no patch and is far slower, so it would flatten all the others.
    usual = [
        each for each in timelines if each.patch_bytes and not (each.unfinished or each.joining)
    ] or timelines
    slowest = max(usual, key=_last)
    keys = "".join(
        f'<span class="key"><i style="background:{colour}"></i>{stage}</span> '
        for stage, colour in COLOURS.items()
    )
    rows = "".join(_row(each, _last(slowest) or 1.0, each is slowest) for each in timelines[::-1])
    text = (
        "From the start of each hand-over until it is served, newest first. The upper bar has each "
        "stage's median, and the lower is the slowest worker. A full bar is "
        f"{view.seconds(_last(slowest))}. Open a step for its percentiles."
    )
    return f"{_HEAD}<p>{text}</p><p>{keys}</p>{rows}</html>"


def _last(timeline: Timeline) -> float:
    total = timeline.fleet.get("total")
    return total.max if total else sum(timeline.trainer.values())


def _row(timeline: Timeline, width_s: float, is_open: bool) -> str:
    medians = {stage: spread.p50 for stage, spread in timeline.fleet.items()}
    ends = medians, *(worker.stages for worker in timeline.slowest[:1])
    bars = "".join(_bar(timeline.trainer | stages, width_s) for stages in ends)
    cells = (
        f"step {timeline.step}",
        view.clock(timeline),
        bars,
        view.seconds(_last(timeline)),
        escape(view.culprit(timeline)),
    )
    summary = "".join(f"<span>{cell}</span>" for cell in cells)
    tables = [view.stage_rows(timeline), *[view.worker_rows(timeline)] * bool(timeline.slowest)]
    body = f"<p>{escape(view.heading(timeline))}</p>{''.join(map(_table, tables))}"
    return f"<details{' open' * is_open}><summary>{summary}</summary><div>{body}</div></details>"


def _bar(stages: Mapping[str, float], width_s: float) -> str:
    parts = (
        f'<i title="{stage}: {view.seconds(stages[stage])}" style="background:{colour};'
        f'flex:0 0 {min(100 * stages[stage] / width_s, 100):.2f}%"></i>'
        for stage, colour in COLOURS.items()
        if stage in stages
    )
    return f'<span class="bar">{"".join(parts)}</span>'


def _table(rows: view.Rows) -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(rows, ["th", *["td"] * (len(rows) - 1)], strict=True)
    )
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
