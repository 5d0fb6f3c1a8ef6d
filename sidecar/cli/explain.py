"""`sidecar explain`."""

import os
from pathlib import Path

import click

from sidecar.cli.options import FIELD_PATH, clock_for, config_option, load_rules, team_option, time_format_option
from sidecar.options.paths import FieldPath
from sidecar.text import printable


@click.command("explain")
@config_option()
@team_option
@click.option("--tenant", help="The tenant that the sender names. By default, `tenant_from` or the only tenant.")
@click.option("--tag", default="", help="The records' tag.")
@click.option("--text", "as_text", is_flag=True, help="Read a line of JSON as text too, as a container's log has it.")
@click.option("--time-field", type=FIELD_PATH, help="Where a record has its time. By default, all come at once.")
@time_format_option
@click.argument("records", nargs=-1, metavar="[RECORD]...")
def command(
    config_path: Path | None,
    team: Path | None,
    tenant: str | None,
    tag: str,
    as_text: bool,
    time_field: FieldPath | None,
    time_format: str | None,
    records: tuple[str, ...],
) -> None:
    """Say what the rules do with a record, and why.

    A record is a JSON object, a line from tap or recall, or a line of text, which is the record {log: LINE}. With no
    arguments, it reads standard input as run does. The rules start empty, so give a record twice to see what
    happens to a repeat.
    """
    from sidecar.offline.explain.records import read_records
    from sidecar.offline.explain.run import Explainer

    config = load_rules(config_path, team, tenant)
    explainer = Explainer(config, clock_for(time_field, time_format))
    name = tenant and os.fsencode(tenant).decode(errors="backslashreplace")
    arguments = list(map(os.fsencode, records))
    for record, named, warning in read_records(arguments, as_text, os.fsencode(tag), config.limits.bounds):
        click.echo("\n".join(map(printable, explainer.explain(record, name or named, warning))))
    for line in explainer.finish():
        click.echo(printable(line))
