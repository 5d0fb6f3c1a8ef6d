"""`sidecar resume`."""

from typing import Any

import click

from sidecar.cli.admin import admin_options
from sidecar.cli.pause import change


@click.command("resume")
@click.argument("tenant", required=False)
@click.option("--all", "everyone", is_flag=True, help="End every pause.")
@admin_options
def command(tenant: str | None, everyone: bool, **admin: Any) -> None:
    """End a tenant's pause early."""
    change("DELETE", tenant, everyone, admin)
