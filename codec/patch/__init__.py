"""Patches: frames and their methods, the patch file, diff, apply, chains and budgets."""
