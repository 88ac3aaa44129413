"""Connections between nodes: libp2p, the bulk lane, and messages framed over either."""
