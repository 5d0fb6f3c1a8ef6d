"""The `sidecar` command. Each subcommand is the `command` of one file here, imported only when it is used."""

import importlib
import io
import sys
from typing import Any

import click

from sidecar import __version__
from sidecar.errors import SidecarError
from sidecar.text import printable

COMMANDS = (
    "serve",
    "run",
    "check",
    "test",
    "explain",
    "suggest",
    "top",
    "report",
    "tap",
    "pause",
    "resume",
    "drain",
    "recall",
    "compact",
    "web",
    "dead-letters",
    "archive",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"sidecar.cli.{cmd_name.replace('-', '_')}").command
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a user's text may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().main(*args, **kwargs)
        except SidecarError as error:
            sys.exit(f"Error: {printable(str(error))}")


def _print_version(ctx: click.Context, _option: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    from sidecar import kernel

    click.echo(f"sidecar {__version__} ({kernel.NAME} kernel)")
    ctx.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Print the version and the kernel in use.",
)
def main() -> None:
    """Deduplicate, aggregate and fingerprint logs, per tenant and in bounded memory."""
