"""Signing versions, hearing of them, and deciding how to get to the newest."""
