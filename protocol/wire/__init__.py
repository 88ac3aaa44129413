"""What goes between nodes and into mirrors: messages, signed records, keys and invites."""
