"""`sidecar suggest`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sidecar.cli.options import DURATION, FIELD_PATH, FORMAT, clock_for, time_format_option
from sidecar.errors import SidecarError
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.offline.formats import Format
    from sidecar.offline.suggest.sample import Sample
    from sidecar.offline.suggest.study import Study


@click.command("suggest")
@click.option("--format", "file_format", type=FORMAT, help="By default, the format is detected.")
@click.option("--time-field", type=FIELD_PATH, help="Where a record has its time. By default, it is found.")
@time_format_option
@click.option("--window", type=DURATION, default="60s", show_default=True, help="The rules' window.")
@click.option("--summary/--no-summary", default=True, help="Whether the rules send summaries. On by default.")
@click.option(
    "--sample",
    "most",
    type=click.IntRange(1, 10_000_000),
    metavar="N",
    help="Read this many records: 100,000, or 10,000 for each tenant. The Python kernel reads 5% of that.",
)
@click.option("--pick", metavar="NAME", help="Use only this candidate, or one and metadata, as in condense,metadata.")
@click.option("--tenant", default="default", show_default=True, help="The tenant that --pick's rule is for.")
@click.option("--dry-run", is_flag=True, help="Write rules that only count what they would drop.")
@click.option("--by-tenant", is_flag=True, help="Write a team file for each tenant in the input.")
@click.option("--tenant-from", type=FIELD_PATH, help="The field that names a record's tenant, for --by-tenant.")
@click.option(
    "-o", "--out", type=click.Path(file_okay=False, path_type=Path), help="The folder for team files: ./teams."
)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
def command(
    file_format: "Format | None",
    time_field: FieldPath | None,
    time_format: str | None,
    window: Duration,
    summary: bool,
    most: int | None,
    pick: str | None,
    tenant: str,
    dry_run: bool,
    by_tenant: bool,
    tenant_from: FieldPath | None,
    out: Path | None,
    files: tuple[str, ...],
) -> None:
    """Propose rules from a sample of your logs.

    It prints a configuration with a few candidates: condense, deduplicate rules from cautious to aggressive, and the
    removal of bulky metadata. Each was run over the sample, and comes with its saving. One that merges severities
    or statuses is left out. Examples of what each drops go to standard error. FILE may be gzip, a folder, the output of
    tap or recall, or - for standard input.

    With --by-tenant, it writes NAME.yaml for each tenant, with --pick's rules or condense,metadata. It never replaces a
    file, and exits with 1 if it had to skip one.
    """
    from sidecar import kernel
    from sidecar.offline.source import find_sources
    from sidecar.offline.suggest.advice import advice, examples
    from sidecar.offline.suggest.candidates import CONDENSE, LEVELS
    from sidecar.offline.suggest.metadata import METADATA
    from sidecar.offline.suggest.sample import read_sample
    from sidecar.offline.suggest.study import study
    from sidecar.offline.suggest.tenants import read_tenants

    if not (tenant and tenant.isprintable()) or "${" in tenant:
        raise click.UsageError("--tenant must be printable text, with no ${")
    if tenant != "default" and (pick is None or by_tenant):
        raise click.UsageError("--tenant does not go with --by-tenant" if by_tenant else "--tenant needs --pick")
    if (tenant_from or out) and not by_tenant:
        raise click.UsageError("--tenant-from and --out need --by-tenant")
    picked = [] if pick is None else [name.strip() for name in pick.split(",")]
    if len(set(picked) - {METADATA}) > 1:
        raise click.UsageError(f"--pick takes one candidate, or one and {METADATA}")
    most = most or (10_000 if by_tenant else 100_000) // (1 if kernel.NAME == "native" else 20)
    clock = clock_for(time_field, time_format)
    measured = partial(study, given=clock, window=str(window), summary=summary, now_ns=time.time_ns())
    if by_tenant:
        picked, known = picked or [CONDENSE, METADATA], [CONDENSE, *LEVELS, METADATA]
        if not set(picked) <= set(known):
            raise click.UsageError(f"--pick: choose from {', '.join(known)}")
        samples = read_tenants(find_sources(files), file_format, tenant_from, most)
        measured = partial(measured, only=picked, tenant_from=tenant_from)
        _write_teams(samples, measured, out or Path("teams"), METADATA in picked, dry_run)
        return
    found = measured(read_sample(find_sources(files), file_format, most))
    if time_field and not found.time_field:
        form = "that fits --time-format" if time_format else "in a form that is known; see --time-format"
        raise SidecarError(f'--time-field: no record has a time at "{time_field}" {form}')
    _warn_of_guesses(found, "")
    _check_offered(found, picked)
    click.echo("\n".join(advice(found, picked, tenant, dry_run)).encode())
    for line in examples(found, picked):
        click.echo(printable(line), err=True)


def _warn_of_guesses(found: "Study", place: str) -> None:
    for guess in found.clock.guesses() if found.clock else ():
        click.echo(printable(f"Warning: {place}{guess}"), err=True)


def _check_offered(found: "Study", picked: list[str]) -> None:
    from sidecar.offline.suggest.advice import why_unsafe
    from sidecar.offline.suggest.metadata import METADATA

    for unsafe in found.unsafe:
        if unsafe.name in picked:
            raise SidecarError("--pick: " + why_unsafe(unsafe))
    offered = [suggestion.name for suggestion in found.suggestions] + [METADATA] * bool(found.removal)
    for name in picked:
        if name not in offered:
            others = ", ".join(offered) or "none"
            raise SidecarError(f'--pick: this sample gives no candidate "{name}"; it gives: {others}')


def _write_teams(
    samples: "dict[str, Sample]", measured: "Callable[[Sample], Study]", folder: Path, metadata: bool, dry_run: bool
) -> None:
    from sidecar.offline.suggest import teams

    if pooled := samples.pop("default", None):  # The server takes no team file of this name.
        count = sum(map(len, pooled.logs()))
        problem = f'{count:,} sampled records belong to "default", which no team file can name; see --tenant-from'
        if not samples:
            raise SidecarError(problem)
        click.echo(f"Warning: {problem}", err=True)
    written = {}
    for name, sample in samples.items():
        if reason := teams.why_not(folder, name):
            click.echo(printable(f'Warning: tenant "{name[:300]}" gets no file: {reason}'), err=True)
            continue
        _warn_of_guesses(found := measured(sample), f'tenant "{name[:300]}": ')
        written[name] = teams.team(found, metadata, dry_run)
        teams.write(folder, name, written[name].text)
    if written:
        click.echo("\n".join(teams.overview(written)))
        click.echo(printable(f"The files are in {folder}."))
    if len(written) < len(samples):
        sys.exit(1)
