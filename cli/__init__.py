"""The `pulsecast` command. Commands import what they need when run, so `--help` is quick."""

__all__: list[str] = []
