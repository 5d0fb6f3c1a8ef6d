"""`sidecar drain`."""

from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options
from sidecar.cli.options import DURATION
from sidecar.errors import SidecarError
from sidecar.options.values import Duration


@click.command("drain")
@admin_options
@click.option(
    "--wait", type=DURATION, default="10s", show_default=True, help="How long to wait for the output to be safe."
)
@click.option("--resume", is_flag=True, help="Let rules hold records again.")
def command(wait: Duration, resume: bool, **admin: Any) -> None:
    """Make a running server release what it holds, and hold nothing more. It goes on relaying."""
    if resume:
        Admin(**admin).call("DELETE", "/drain")
        click.echo("rules hold records again")
        return
    seconds = min(wait.seconds, 86400)
    result = Admin(**admin).call("POST", f"/drain?wait={seconds:.3f}", seconds + 10)
    released = f"released {result['released']:,} held records"
    if not result["safe"]:
        raise SidecarError(f"{released}, but after {wait} some output is still neither delivered nor stored")
    click.echo(f"{released}; all output is safe")
