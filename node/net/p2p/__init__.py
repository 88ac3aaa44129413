"""All that touches py-libp2p. It runs under trio, and `host` is its one door to asyncio."""
