"""What this release can read that the first could not, so that releases can share a swarm.

Each node lists its features in `Hello` and in its reports, and each manifest those that its patch
needs. A node never offers a neighbour what that neighbour cannot read.
"""

RELEASE = "0.2.0"
FIRST_RELEASE = "0.1.0"  # which does not say what it is

GAPS = "gaps"  # the fast frame method
SEGMENTS = "segments"  # pieces that travel before their manifest is signed
SITES = "sites"  # it says who shares its site, and shares the fetching with them
PARTS = "parts"  # pieces that are spread over several connections
PARTNERS = "partners"  # it passes pieces on to other sites, as the publisher directs
FEATURES = frozenset({GAPS, SEGMENTS, SITES, PARTS, PARTNERS})
