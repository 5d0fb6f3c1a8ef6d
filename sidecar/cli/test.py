"""`sidecar test`."""

import sys
from pathlib import Path

import click

from sidecar.cli.options import config_option, team_option
from sidecar.errors import ConfigError
from sidecar.text import printable

_COLOURS = {"- ": "red", "+ ": "green"}


@click.command("test")
@config_option()
@team_option
@click.option("--tenant", help="Run only this tenant's cases.")
@click.option("-k", "--name", "part", default="", metavar="TEXT", help="Run only cases with this in their name.")
def command(config_path: Path | None, team: Path | None, tenant: str | None, part: str) -> None:
    """Run the `tests:` that tenants wrote beside their rules.

    In a diff, - is a record that was expected and did not come, and + is one that came and was not expected. The exit
    status is 1 if a case fails, or if there is none to run.
    """
    from sidecar.config.load import load, load_team
    from sidecar.engine.field_watch import FieldWatches
    from sidecar.offline.cases import run_case

    if team:
        config, config_path = load_team(team, config_path), team
    elif config_path:
        config, _, teams = load(config_path, rules_only=True)
        if problem := next((text for name, text in teams.problems.items() if tenant in (None, name)), None):
            raise ConfigError(problem)
    else:
        raise click.UsageError("give -c or --team")
    if tenant is not None and tenant not in config.tenants:
        raise ConfigError(f'{config_path}: no tenant "{tenant}"; it has: {", ".join(config.tenants) or "none"}')
    cases = [
        (name, case)
        for name, options in config.tenants.items()
        for case in options.tests
        if tenant in (None, name) and part.casefold() in case.name.casefold()
    ]
    if not cases:
        why = f'none has "{part}" in its name' if part else 'write some under "tests:", beside a tenant\'s "rules:"'
        raise ConfigError(f"{config_path}: no case to run; {why}")
    failed, watches = 0, FieldWatches()
    for name, case in cases:
        verdict = run_case(config, name, case, watches)
        failed += not verdict.passed
        mark = click.style("ok  ", fg="green") if verdict.passed else click.style("FAIL", fg="red", bold=True)
        click.echo(f"{mark}  {printable(f'{name}: {case.name}')}")
        for line in verdict.explanation:
            click.secho(f"      {printable(line)}", fg=_COLOURS.get(line[:2]))
    for warning in watches.warnings():
        click.echo(f"warning: {printable(warning)}", err=True)
    click.echo(f"{len(cases) - failed} passed, {failed} failed")
    if failed:
        sys.exit(1)
