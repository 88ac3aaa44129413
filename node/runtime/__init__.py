"""One running node: its service, thread, state folder, status and joining."""
