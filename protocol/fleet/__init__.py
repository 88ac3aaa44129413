"""What workers tell the publisher: the version that each serves, and how long it took."""
