"""Frameworks that want environments of their own, which `make test-frameworks` makes."""
