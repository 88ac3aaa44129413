"""`/dnsaddr/NAME`: addresses kept in the TXT records of `_dnsaddr.NAME`, as libp2p defines it."""

from pulsecast.node.errors import JoinError

LOOKUP_S = 5.0
MAX_LOOKUPS = 16  # records may name further names, and may go round in a circle
_KEY, _PREFIX = "dnsaddr=", "/dnsaddr/"


def look_up(name: str) -> list[tuple[str, str]]:
    """Each (address, peer id) that the name leads to. It blocks, and raises `JoinError`."""
    import dns.exception
    import dns.resolver

    names, found, cause = [name], [], "it has no dnsaddr record that ends in /p2p/ and an id"
    for current in names:
        try:
            answer = dns.resolver.resolve(f"_dnsaddr.{current}", "TXT", lifetime=LOOKUP_S)
        except dns.exception.DNSException as error:
            cause = str(error)
            continue
        for text in (b"".join(record.strings).decode(errors="replace") for record in answer):
            place, _, peer = text.removeprefix(_KEY).partition("/p2p/")
            if text.startswith(_KEY + _PREFIX):
                if len(names) < MAX_LOOKUPS and place.removeprefix(_PREFIX) not in names:
                    names.append(place.removeprefix(_PREFIX))
            elif text.startswith(_KEY) and peer:
                found.append((place, peer))
    if not found:
        raise JoinError("name lookup", f"/dnsaddr/{name}: {cause}")
    return found
