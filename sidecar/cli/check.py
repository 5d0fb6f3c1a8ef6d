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

    config = load(config_path, rules_only=rules_only).config
    rules = [rule for tenant in config.tenants.values() for rule in tenant.rules]
    click.echo(printable(f"{config_path}: ok; tenants: {len(config.tenants)}, rules: {len(rules)}"))
    if not rules_only and not config.state.dir and any(rule.holds and not rule.dry_run for rule in rules):
        click.echo("warning: rules hold records in memory only, so a crash would lose them; set state.dir", err=True)
