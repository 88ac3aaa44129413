"""A small training run with three workers on this machine."""
