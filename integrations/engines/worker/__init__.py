"""What runs inside an engine's own worker processes."""
