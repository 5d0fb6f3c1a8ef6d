"""`sidecar suggest`."""

import sys
from collections.abc import Callable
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

_CANDIDATES = ("condense", "exact", "metadata")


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

    It prints a configuration with up to three candidates: condense, exact repeats, and the removal of bulky metadata.
    Each was run over the sample, and comes with its saving. Examples of what each drops go to standard error. FILE is
    any input that run reads, or - for standard input.

    With --by-tenant, it writes NAME.yaml for each tenant, with --pick's rules or condense,metadata. It never replaces a
    file, and exits with 1 if it had to skip one.
    """
    from sidecar import kernel
    from sidecar.offline.source import find_sources
    from sidecar.offline.suggest.advice import configuration
    from sidecar.offline.suggest.sample import read_sample
    from sidecar.offline.suggest.study import Study
    from sidecar.offline.suggest.tenants import read_tenants

    if not (tenant and tenant.isprintable()) or "${" in tenant:
        raise click.UsageError("--tenant must be printable text, with no ${")
    if tenant != "default" and (pick is None or by_tenant):
        raise click.UsageError("--tenant does not go with --by-tenant" if by_tenant else "--tenant needs --pick")
    if (tenant_from or out) and not by_tenant:
        raise click.UsageError("--tenant-from and --out need --by-tenant")
    names = _picked(pick, by_tenant)
    most = most or (10_000 if by_tenant else 100_000) // (1 if kernel.NAME == "native" else 20)
    clock = clock_for(time_field, time_format)

    def measured(sample: "Sample", place: str = "") -> Study:
        study = Study(sample, clock)
        study.try_candidates(names, window, summary, tenant_from)
        if study.clock:
            for guess in study.clock.guesses():
                click.echo(printable(f"Warning: {place}{guess}"), err=True)
        return study

    if by_tenant:
        samples = read_tenants(find_sources(files), file_format, tenant_from, most)
        _write_teams(samples, measured, out or Path("teams"), dry_run)
        return
    study = measured(read_sample(find_sources(files), file_format, most))
    if time_field and not study.clock:
        form = "that fits --time-format" if time_format else "in a form that is known; see --time-format"
        raise SidecarError(f'--time-field: no record has a time at "{time_field}" {form}')
    if pick and (missing := set(names) - study.candidates.keys()):
        raise SidecarError(f'--pick: this sample gives no candidate "{min(missing)}", as it would save too little')
    click.echo("\n".join(configuration(study, tenant if pick else None, dry_run)).encode())
    for name, candidate in study.candidates.items():
        for kept, dropped in candidate.examples:
            click.echo(f'"{name}" would merge:\n    {printable(kept)}\n    {printable(dropped)}', err=True)


def _picked(pick: str | None, by_tenant: bool) -> set[str]:
    if pick is None:
        return {"condense", "metadata"} if by_tenant else set(_CANDIDATES)
    names = {name.strip() for name in pick.split(",")}
    if names.difference(_CANDIDATES):
        raise click.UsageError(f"--pick: choose from {', '.join(_CANDIDATES)}")
    if names >= {"condense", "exact"}:
        raise click.UsageError("--pick takes one candidate, or one and metadata")
    return names


def _write_teams(
    samples: "dict[str, Sample]", measured: "Callable[[Sample, str], Study]", folder: Path, dry_run: bool
) -> None:
    from sidecar.offline.suggest.teams import TeamFiles, why_not

    if pooled := samples.pop("default", None):  # The server takes no team file of this name.
        count = sum(map(len, pooled.logs()))
        problem = f'{count:,} sampled records belong to "default", which no team file can name; see --tenant-from'
        if not samples:
            raise SidecarError(problem)
        click.echo(f"Warning: {problem}", err=True)
    files, skipped = TeamFiles(folder, dry_run), False
    for name, sample in samples.items():
        if reason := why_not(folder, name):
            click.echo(printable(f'Warning: tenant "{name[:300]}" gets no file: {reason}'), err=True)
            skipped = True
        else:
            files.write(name, measured(sample, f'tenant "{name}": '))
    for line in files.overview():
        click.echo(printable(line))
    if skipped:
        sys.exit(1)
