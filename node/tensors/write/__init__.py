"""Writing a version into an engine's tensors, and checking them."""
