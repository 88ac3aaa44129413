"""`pulsecast check`: showing that updates reach an engine's answers."""
