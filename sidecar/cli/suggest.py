"""`sidecar suggest`."""

import time
from typing import TYPE_CHECKING

import click

from sidecar.cli.options import DURATION, FIELD_PATH, FORMAT
from sidecar.errors import SidecarError
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.offline.formats import Format


@click.command("suggest")
@click.option("--format", "file_format", type=FORMAT, help="By default, the format is detected.")
@click.option("--time-field", type=FIELD_PATH, help="Where a record has its time. By default, it is found.")
@click.option("--window", type=DURATION, default="60s", show_default=True, help="The rules' window.")
@click.option("--summary/--no-summary", default=True, help="Whether the rules send summaries. On by default.")
@click.option(
    "--sample",
    "most",
    type=click.IntRange(1, 10_000_000),
    metavar="N",
    help="Read this many lines or records: 100,000, or 5,000 on the Python kernel.",
)
@click.option("--pick", metavar="NAME", help="Print only this candidate, as the rules of --tenant.")
@click.option("--tenant", default="default", show_default=True, help="The tenant that --pick's rule is for.")
@click.option("--dry-run", is_flag=True, help="Print rules that only count what they would drop.")
@click.argument("file")
def command(
    file_format: "Format | None",
    time_field: FieldPath | None,
    window: Duration,
    summary: bool,
    most: int | None,
    pick: str | None,
    tenant: str,
    dry_run: bool,
    file: str,
) -> None:
    """Propose rules from a sample of your logs.

    It prints a configuration with a few candidates: condense, and deduplicate rules from cautious to aggressive. Each
    was run over the sample, and comes with its saving, its memory and examples of what it merges. One that merges
    severities or statuses is left out. FILE may be gzip, or - for standard input.
    """
    from sidecar import kernel
    from sidecar.offline.source import Source
    from sidecar.offline.suggest.advice import advice, why_unsafe
    from sidecar.offline.suggest.sample import read_sample
    from sidecar.offline.suggest.study import study

    if not (tenant and tenant.isprintable()) or "${" in tenant:
        raise click.UsageError("--tenant must be printable text, with no ${")
    if tenant != "default" and pick is None:
        raise click.UsageError("--tenant needs --pick")
    sample = read_sample(Source(file), file_format, most or (100_000 if kernel.NAME == "native" else 5000))
    found = study(sample, time_field, str(window), summary, time.time_ns())
    by_name = {suggestion.name: suggestion for suggestion in found.suggestions}
    for unsafe in found.unsafe:
        if unsafe.name == pick:
            raise SidecarError("--pick: " + printable(next(why_unsafe(found, unsafe))).removesuffix(":"))
    if pick is not None and pick not in by_name:
        raise SidecarError(f'--pick: this sample gives no candidate "{pick}"; it gives: {", ".join(by_name) or "none"}')
    click.echo("\n".join(advice(found, by_name.get(pick or ""), tenant, dry_run)).encode())
