"""`sidecar pause`."""

import urllib.parse
from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options
from sidecar.cli.options import DURATION
from sidecar.options.values import Duration
from sidecar.text import printable


def change(method: str, tenant: str | None, everyone: bool, admin: dict[str, Any], **query: object) -> None:
    """Pause or resume, and tell the user which pauses hold now."""
    if bool(tenant) == everyone or tenant == "*":
        raise click.UsageError("name one tenant, or give --all")
    asked = urllib.parse.urlencode({"tenant": tenant or "*", **query}, errors="surrogateescape")
    answer = Admin(**admin).call(method, f"/pause?{asked}")
    lines = [
        f"{'Every tenant' if name == '*' else name} is paused until {end}." for name, end in answer["paused"].items()
    ]
    lines += [f"{name} is paused by its configuration." for name in answer["configured"]]
    click.echo("\n".join(map(printable, lines)) or "No tenant is paused.")
    for warning in answer["warnings"]:
        click.echo(printable(f"warning: {warning}"), err=True)


@click.command("pause")
@click.argument("tenant", required=False)
@click.option("--all", "everyone", is_flag=True, help="Pause every tenant.")
@click.option("--for", "duration", type=DURATION, default="1h", show_default=True, help="How long, up to 7d.")
@admin_options
def command(tenant: str | None, everyone: bool, duration: Duration, **admin: Any) -> None:
    """Switch suppression off for a tenant, so that all its records pass. Rules that only edit still apply."""
    change("POST", tenant, everyone, admin, seconds=f"{duration.seconds:.3f}")
