"""Where the time went for each version, from the trainer to the last engine."""
