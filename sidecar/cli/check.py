"""`sidecar check`."""

import contextlib
import itertools
import sys
from pathlib import Path

import click

from sidecar.cli.options import config_option, team_option
from sidecar.errors import ConfigError
from sidecar.text import printable

_MOST_OVERLAPS = 20


@click.command("check")
@config_option()
@click.option("--rules-only", is_flag=True, help="Skip listeners, state and tokens, whose secrets may be absent.")
@team_option
def command(config_path: Path | None, rules_only: bool, team: Path | None) -> None:
    """Validate a configuration, or one team's file, without starting anything."""
    from sidecar.config.load import load, load_team
    from sidecar.config.names import overlaps
    from sidecar.config.risks import risks
    from sidecar.config.state_folder import state_folder

    if team:
        (tenant,) = load_team(team, config_path).tenants.values()
        click.echo(printable(f"{team}: ok; tenant: {team.stem}, rules: {len(tenant.rules)}"))
        return
    if not config_path:
        raise click.UsageError("give -c or --team")
    config, _, teams = load(config_path, rules_only=rules_only, refuse_empty=True)
    rules = [rule for tenant in config.tenants.values() for rule in tenant.rules]
    if not teams.problems:
        click.echo(printable(f"{config_path}: ok; tenants: {len(config.tenants)}, rules: {len(rules)}"))
    if not (rules_only or teams.problems) and config.state_options.dir is None:
        with contextlib.suppress(ConfigError):  # the server may run as a user who has a home
            click.echo(printable(f"state folder: {state_folder(config)}"))
    if not rules_only:
        for risk, place in risks(config):
            click.echo(": ".join(["warning", *place.values(), risk]), err=True)
    for overlap in itertools.islice(overlaps(config), _MOST_OVERLAPS):
        click.echo(printable(f"warning: {overlap}"), err=True)
    for problem in teams.problems.values():
        click.echo(f"Error: {problem}", err=True)
    sys.exit(1 if teams.problems else 0)
