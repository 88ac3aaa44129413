"""Keeping a mirror at the publisher's newest version, in the background."""
