"""Tensors that are spread over the ranks of a trainer."""
