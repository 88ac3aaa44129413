"""The command group, and the one place where errors become a line and an exit status."""

import sys

import click

from pulsecast.cli.commands import (
    analyze,
    check,
    demo,
    fetching,
    grants,
    history,
    nodes,
    patches,
    simulate,
    states,
    timelines,
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="pulsecast")
def pulsecast() -> None:
    """Send new model weights from an RL trainer to inference workers, peer to peer, bit for bit.

    \b
    Examples:
      pulsecast demo
      pulsecast publish runs/grpo --dir state            # on the trainer
      pulsecast node --bootstrap INVITE --dir state      # on each worker; then load state/current
    """


_MODULES = analyze, check, demo, fetching, grants, history, nodes, patches, simulate, states
for module in (*_MODULES, timelines):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            pulsecast.add_command(command)


def main() -> None:
    try:
        sys.exit(pulsecast.main(prog_name="pulsecast", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.UsageError as error:
        hint = f" See `{error.ctx.command_path} --help`." if error.ctx else ""
        _fail(error.format_message() + hint, error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message())
    except click.Abort:
        sys.exit(130)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        from pulsecast.codec import CodecError
        from pulsecast.node import NodeError

        if not isinstance(error, CodecError | NodeError):
            raise
        _fail(str(error))


def _fail(message: str, status: int = 1) -> None:
    from pulsecast.codec.text import printable

    click.echo(f"error: {printable(' '.join(message.split()))}", err=True)
    sys.exit(status)
