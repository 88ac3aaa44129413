"""Sizes as people read them."""

import humanize


def human_bytes(size: float) -> str:
    return humanize.metric(round(size), "B") if size >= 1000 else f"{size:.0f} B"


def human_rate(bits_per_s: float) -> str:
    return human_bytes(bits_per_s).replace("B", "bit/s")
