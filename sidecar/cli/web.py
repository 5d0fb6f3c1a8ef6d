"""`sidecar web`."""

from pathlib import Path

import click

from sidecar.cli.options import Parsed, config_option
from sidecar.errors import SidecarError
from sidecar.options.values import Address


@click.command("web")
@config_option(required=True)
@click.option(
    "--listen",
    type=Parsed("address", Address.parse),
    default="127.0.0.1:9470",
    show_default=True,
    help="Where to serve the pages. Beyond loopback, it needs listen.admin.token, a read_token or web.proxy.",
)
@click.option(
    "--servers",
    metavar="http://NAME:PORT",
    help="The admin listeners of the live servers: every address of NAME. By default, the one in the configuration.",
)
def command(config_path: Path, listen: Address, servers: str | None) -> None:
    """Serve a page that searches retained records, and one that shows each team's savings.

    Give it the servers' configuration, with their secrets. It keeps up to 1 GiB of results in TMPDIR, and answers
    probes at /healthz. Paging and sending use those results, so run one replica.
    """
    import uvloop

    try:
        from sidecar.web.service import serve
    except ModuleNotFoundError as error:
        raise SidecarError(f"sidecar web needs {error.name}; install it with pip install '.[web]'") from None
    uvloop.run(serve(config_path, listen, servers))
