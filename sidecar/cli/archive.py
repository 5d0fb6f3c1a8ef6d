"""`sidecar archive`: remove duplicates from stored files."""

import os
import re
import signal
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import click

from sidecar.archive.find import find_folders
from sidecar.archive.options import LogOptions, Options, Shard, parse_fields
from sidecar.archive.outcome import Outcome, Status
from sidecar.errors import SidecarError
from sidecar.extras import NEEDS_PYARROW, has_pyarrow
from sidecar.text import printable
from sidecar.times import LATEST_NS, SECOND, UNIT_NS, TimeReader


def _parse_shard(_ctx: click.Context, _option: click.Parameter, text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise click.BadParameter(f'"{printable(text)}" is not I/N with I from 0 to N-1, such as 0/4')
    return Shard(int(match[1]), int(match[2]))


@click.command(short_help="Remove duplicates from stored Parquet or JSON Lines files.")
@click.argument("root", type=click.Path(file_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="Rewrite and check in a temporary folder, and change nothing in ROOT.")
@click.option(
    "--keep-layout",
    is_flag=True,
    help="Keep each file's name, order and compression, and do not make one file for each window.",
)
@click.option(
    "--rotate-secs",
    type=click.IntRange(0, LATEST_NS // SECOND),
    default=300,
    metavar="N",
    help="Seconds that one file covers, 300 by default. Use the archiver's value.",
)
@click.option("--glob", metavar="PATTERN", help="Treat ROOT as logs: the folders or files that match, as '**/*.jsonl'.")
@click.option("--time-field", metavar="PATH", help="Logs: the field with a record's time.")
@click.option(
    "--fields",
    "--key",
    multiple=True,
    metavar="PATH,...",
    help="Logs: the fields that, with the time, identify a record. By default, all of them.",
)
@click.option(
    "--time-unit",
    type=click.Choice(list(UNIT_NS)),
    help="Logs: the unit of numeric times. By default their size tells.",
)
@click.option("--time-format", metavar="PATTERN", help="Logs: a strptime pattern, for times that are not ISO 8601.")
@click.option(
    "--assume-closed",
    is_flag=True,
    help="Logs: where the system cannot tell, as on NFS, take files to be closed.",
)
@click.option(
    "--jobs", "-j", type=click.IntRange(1), default=1, metavar="N", help="Folders to work on at once, 1 by default."
)
@click.option(
    "--shard",
    default="0/1",
    callback=_parse_shard,
    metavar="I/N",
    help="Take share I of N of the folders. I counts from 0, as an indexed Kubernetes Job does.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(
    root: Path,
    dry_run: bool,
    keep_layout: bool,
    assume_closed: bool,
    rotate_secs: int,
    glob: str | None,
    jobs: int,
    shard: Shard,
    as_json: bool,
    **flags: Any,
) -> None:
    """Remove duplicate rows from the archive in ROOT, one folder at a time.

    A folder is replaced only once every one of its rows has been found in the new files. Today and yesterday (UTC)
    are left alone. The exit status is 1 if any folder failed.

    \b
    Samples, in ROOT/asset<NNN>/<YYYY-MM-DD>/ch<NN>/part-<NNNN>.parquet:
      sidecar archive ROOT --dry-run
    Logs, in Parquet or JSON Lines:
      sidecar archive ROOT --glob '**/*.jsonl.gz' --time-field time --fields id
    """
    root = Path(os.path.realpath(root))
    logs = None if glob is None else _log_options(root, glob, **flags)
    if logs is None and any(flags.values()):
        raise click.UsageError("--fields and the --time options are for logs, and need --glob")
    if not has_pyarrow():
        raise SidecarError(f"this command {NEEDS_PYARROW}")
    options = Options(root, logs, rotate_secs, dry_run, shard, keep_layout, assume_closed)
    raise click.exceptions.Exit(_run(options, jobs, as_json))


def _log_options(
    root: Path,
    glob: str,
    time_field: str | None,
    fields: tuple[str, ...],
    time_unit: str | None,
    time_format: str | None,
) -> LogOptions:
    try:
        time_fields = () if time_field is None else parse_fields(time_field)
        key = tuple(field for text in fields for field in parse_fields(text))
    except ValueError as error:
        raise click.UsageError(printable(str(error))) from None
    if len(time_fields) != 1:
        raise click.UsageError("--glob needs one --time-field")
    pattern = PurePosixPath(glob)
    if not glob or pattern.is_absolute() or ".." in pattern.parts:
        raise click.UsageError(f"--glob must be a pattern relative to {printable(str(root))}, and stay inside it")
    return LogOptions(pattern.parts, time_fields[0], key, TimeReader(time_unit, time_format))


def _run(options: Options, jobs: int, as_json: bool) -> int:
    from sidecar.archive.report import ProgressBar, Report
    from sidecar.archive.workers import process_all

    unmatched: dict[str, str] = {}
    folders = find_folders(options, unmatched)
    bar = ProgressBar(len(folders))
    outcomes: list[Outcome] = []
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # A pod's deletion is as orderly as Ctrl-C.
    try:
        with suppress(KeyboardInterrupt), bar.display, closing(process_all(folders, options, jobs, bar.advance)) as run:
            for outcome in run:
                outcomes.append(outcome)
                bar.finish(outcome.folder)
    finally:
        signal.signal(signal.SIGTERM, handler)
    outcomes.sort(key=lambda outcome: outcome.folder.split("/"))
    report = Report(outcomes, options.dry_run, len(folders) - len(outcomes), unmatched, options.keep_layout)
    if as_json:
        click.echo(report.as_json())
    else:
        report.show()
    return 130 if report.unfinished else int(any(outcome.status is Status.FAILED for outcome in outcomes))
