"""The worker's side: `Subscriber` and `Update`."""
