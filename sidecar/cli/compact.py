"""`sidecar compact`."""

import gc
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sidecar.cli.options import config_option
from sidecar.errors import SidecarError
from sidecar.extras import NEEDS_PYARROW, has_pyarrow
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.state.retained.places import Place


@click.command("compact")
@config_option()
@click.option("--dir", "where", metavar="PATH|URL", help="The folder or the s3:// bucket to compact, in place of -c.")
@click.option("--all", "with_unfinished", is_flag=True, help="Also compact the hour that has not ended yet.")
def command(config_path: Path | None, where: str | None, with_unfinished: bool) -> None:
    """Turn each finished hour of retained records into Parquet.

    Run it once an hour. It is safe beside running servers, and after a kill it goes on from where it was. The exit
    code is 1 if anything could not be compacted.
    """
    place = _place(where or _configured(config_path))
    if not has_pyarrow():
        raise SidecarError(f"this command {NEEDS_PYARROW}")
    from sidecar.compact.run import compact

    problems = []

    def complain(text: str) -> None:
        problems.append(text)
        click.echo(f"Error: {printable(text)}", err=True)

    gc.set_threshold(200_000)  # it holds many rows at a time, and they have no cycles
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # it then gives up its lease, as it does for Ctrl-C
    compact(place, with_unfinished, lambda text: click.echo(printable(text)), complain)
    sys.exit(1 if problems else 0)


def _configured(config_path: Path | None) -> str:
    from sidecar.config.load import load

    if config_path is None:
        raise click.UsageError("give -c or --dir")
    if not (retain := load(config_path, rules_only=True, with_retain=True).config.retain):
        raise SidecarError("the configuration has no `retain`, so no records are kept")
    return retain.url or str(retain.folder)


def _place(where: str) -> "Place":
    from sidecar.state.bucket import Bucket
    from sidecar.state.retained.places import Folder

    if "://" in where:
        return Bucket(where)
    if not Path(where).is_dir():
        raise SidecarError(f"there is no folder {where}")
    return Folder(Path(where))
