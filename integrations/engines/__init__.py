"""Inference servers that a node keeps on its newest version."""
