"""`sidecar tap`."""

import contextlib
import json
import urllib.parse
from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options
from sidecar.cli.options import DURATION
from sidecar.errors import SidecarError
from sidecar.options.values import Duration


@click.command("tap")
@click.argument("tenant", required=False)
@click.option("--for", "duration", type=DURATION, default="10s", show_default=True, help="How long, up to 10m.")
@click.option("--count", default=10_000, show_default=True, help="Stop after this many records, up to 100,000.")
@admin_options
def command(tenant: str | None, duration: Duration, count: int, **admin: Any) -> None:
    """Print a sample of a running server's input as JSON lines, for one tenant or for all.

    It shows records before any rule has changed them. `run` and `suggest` read its output.
    """
    from sidecar.offline.output import write_out

    asked = {"seconds": f"{duration.seconds:.3f}", "count": count} | ({"tenant": tenant} if tenant else {})
    path, records = f"/tap?{urllib.parse.urlencode(asked, errors='surrogateescape')}", 0
    with contextlib.suppress(BrokenPipeError, KeyboardInterrupt):
        for line in Admin(**admin).lines(path, duration.seconds + 15):
            if line.startswith(b'{"skipped":'):
                skipped = json.loads(line)["skipped"]
                rest = f", and skipped {skipped:,} that came too fast, were too large or were not logs"
                click.echo(f"Printed {records:,} records{rest if skipped else ''}.", err=True)
                return
            if line.endswith(b"\n"):
                write_out(line)
                records += 1
        raise SidecarError(f"the server ended the sample early, after {records:,} records")
