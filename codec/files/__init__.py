"""Checkpoints on disk: safetensors headers, which files belong, and writes that survive a crash."""
