"""Sizes as people read them."""


def human_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def human_rate(bits_per_s: float) -> str:
    return human_bytes(bits_per_s).replace("B", "bit/s")
