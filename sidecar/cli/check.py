"""`sidecar check`."""

from pathlib import Path

import click

from sidecar.cli.options import config_option
from sidecar.text import printable


@click.command("check")
@config_option(required=True)
@click.option("--rules-only", is_flag=True, help="Skip listeners, state and tokens, whose secrets may be absent.")
def command(config_path: Path, rules_only: bool) -> None:
    """Validate a configuration, without starting anything."""
    from sidecar.config.load import load
    from sidecar.config.risks import risks

    config = load(config_path, rules_only=rules_only).config
    rules = [rule for tenant in config.tenants.values() for rule in tenant.rules]
    click.echo(printable(f"{config_path}: ok; tenants: {len(config.tenants)}, rules: {len(rules)}"))
    for risk, place in () if rules_only else risks(config):
        click.echo(": ".join(["warning", *place.values(), risk]), err=True)
