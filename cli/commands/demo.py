"""`demo`: a real training run, a publisher and three worker processes, all on loopback."""

import click


@click.command()
@click.option("--steps", type=click.IntRange(2, 1000), default=10, show_default=True, metavar="N")
def demo(steps: int) -> None:
    """Train a small policy, and sync it to three workers on this machine.

    \b
    Example:
      pulsecast demo
    """
    from pulsecast.cli import logs
    from pulsecast.cli.demo import run as demo_run

    logs.set_up("text", verbose=False)
    demo_run.run(steps)
