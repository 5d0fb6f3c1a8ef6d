"""`sidecar run`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from sidecar import allocator
from sidecar.cli.options import (
    FIELD_PATH,
    FORMAT,
    clock_for,
    config_option,
    load_rules,
    team_option,
    time_format_option,
)
from sidecar.errors import ConfigError, SidecarError
from sidecar.options.paths import FieldPath, listed
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.config.options import Config
    from sidecar.offline.formats import Format

_LISTS = ("fields", "ignore", "normalize")


@click.command("run")
@config_option()
@team_option
@click.option("--tenant", help="The tenant whose rules apply. By default, `tenant_from` or the only tenant.")
@click.option("--tag", default="", help="The records' tag.")
@click.option("--format", "file_format", type=FORMAT, help="By default, what the input looks like.")
@click.option("--time-field", type=FIELD_PATH, help="Where a record has its time, for windows.")
@time_format_option
@click.option("--fields", multiple=True, metavar="PATH,...", help="The key. By default, the whole record.")
@click.option("--ignore", multiple=True, metavar="PATH,...", help="Paths left out of a whole-record key.")
@click.option("--normalize", multiple=True, metavar="MASK,...", help="Masks, such as timestamps,uuids,ips,hex,numbers.")
@click.option("--limit", metavar="N", help="Records kept for each key.")
@click.option("--distance", metavar="N", help="The largest gap, in records, between repeats.")
@click.option("--window", metavar="DURATION", help="A key expires this long after its first record.")
@click.option("--timeout", metavar="DURATION", help="A key expires this long after its latest record.")
@click.option("--missing", metavar="pass|null|distinct|error", help="What to do if a key field is absent.")
@click.option(
    "--summary", is_flag=True, default=None, help="When a key expires, write a record that counts its repeats."
)
@click.option("--no-retain", is_flag=True, help="Ignore the `retain` of the file that -c names, as in a trial.")
@click.option("-q", "--quiet", is_flag=True, help="Leave out the report.")
@click.argument("files", nargs=-1, metavar="[FILE]...")
def command(
    config_path: Path | None,
    team: Path | None,
    tenant: str | None,
    tag: str,
    file_format: "Format | None",
    time_field: FieldPath | None,
    time_format: str | None,
    no_retain: bool,
    quiet: bool,
    files: tuple[str, ...],
    **rule: Any,
) -> None:
    """Filter files, folders or standard input to standard output.

    Files may be gzip or zstd. A line of text is the record {log: LINE}. With no options, the condense rule keeps the
    first line of each pattern and counts the rest. The options from --fields on make one deduplicate rule in its place,
    and -c takes the rules from a configuration.
    """
    from sidecar.config.names import TenantResolver
    from sidecar.offline.formats import Decoder
    from sidecar.offline.formats.hidden import HiddenFields
    from sidecar.offline.run import Run
    from sidecar.offline.source import find_sources

    allocator.tune()
    is_default = not (config_path or team) and all(value in (None, ()) for value in rule.values())
    kind = "condense" if is_default else "deduplicate"
    # SIDECAR_CONFIG is set where a server runs, and a trial there must not write among that server's records.
    is_typed = click.get_current_context().get_parameter_source("config_path") is ParameterSource.COMMANDLINE
    options = {name: value for name, value in rule.items() if value}
    config = _config(config_path, team, tenant, kind, options, with_retain=is_typed and not no_retain)
    clock, sources = clock_for(time_field, time_format), find_sources(files or ["-"])
    tenant = tenant and _text(tenant)
    entries = [TenantResolver(config).look_up(tenant)[1]] if tenant else config.tenants.values()
    hidden = HiddenFields(each for entry in entries for each in entry.rules)
    decoder = Decoder(file_format, os.fsencode(tag), config.limits.bounds, hidden)
    run = Run(config, decoder, tenant, clock, is_default)
    try:
        run.filter(sources)
    except BrokenPipeError:  # `head` has all that it wants
        return
    if not quiet:
        click.echo("\n".join(run.report()), err=True)
    for warning in run.warnings():
        click.echo(f"Warning: {printable(warning)}", err=True)
    if run.signal:
        sys.exit(128 + run.signal)
    if failures := list(decoder.failures()):
        raise SidecarError(". ".join(failures))


def _text(argument: str) -> str:
    return os.fsencode(argument).decode(errors="backslashreplace")


def _config(
    path: Path | None, team: Path | None, tenant: str | None, kind: str, rule: dict[str, Any], with_retain: bool
) -> "Config":
    from sidecar.config.convert import OptionError, convert
    from sidecar.config.options import DEFAULT_TENANT, Config

    if (path or team) and rule:
        flag = "--team" if team else "-c"
        raise click.UsageError(f"--{next(iter(rule))} makes a rule of its own, so it does not go with {flag}")
    if path or team:
        return load_rules(path, team, tenant, with_retain)
    for name in rule.keys() & _LISTS:
        rule[name] = [item for value in rule[name] for item in listed(value)]
    try:
        return convert({"tenants": {DEFAULT_TENANT: {"rules": [{"type": kind, **rule}]}}}, Config)
    except OptionError as error:
        raise ConfigError(f"--{error.place[4]}: {error}" if len(error.place) > 4 else str(error)) from None
