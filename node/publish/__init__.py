"""The trainer's side: `Publisher`, its pipeline, signing, the folder watcher and the fleet view."""
