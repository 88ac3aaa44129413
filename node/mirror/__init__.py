"""Mirrors: the folders, buckets and web servers that hold versions, and reading from them."""
