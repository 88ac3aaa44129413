"""Round trips between eight cloud regions.

Measured in April 2022 by the Skyplane project (profiles/latency.csv, Apache-2.0), with both
directions averaged. It has no figure for within a region; 2 ms is assumed.
"""

from functools import cache

REGIONS = (
    *("us-east-1", "us-west-2", "eu-central-1", "ap-south-1"),
    *("ap-southeast-1", "ap-northeast-1", "ap-southeast-2", "sa-east-1"),
)
LOCAL_RTT_MS = 2.0
_TO_LATER_REGIONS_MS = (
    (68, 90, 188, 237, 168, 197, 116),
    (147, 211, 166, 98, 139, 187),
    (114, 155, 223, 246, 203),
    (59, 130, 141, 299),
    (75, 93, 359),
    (115, 282),
    (308,),
)


@cache
def rtt_ms(one: str, other: str) -> float:
    low, high = sorted((REGIONS.index(one), REGIONS.index(other)))
    return LOCAL_RTT_MS if low == high else _TO_LATER_REGIONS_MS[low][high - low - 1]
