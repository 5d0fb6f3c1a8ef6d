"""`sidecar top`."""

import contextlib
import time
from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options
from sidecar.cli.options import DURATION
from sidecar.errors import SidecarError
from sidecar.options.values import Duration


@click.command("top")
@admin_options
@click.option(
    "--interval",
    type=DURATION,
    default="1s",
    show_default=True,
    help="The time between readings, over which rates are taken.",
)
@click.option("--once", is_flag=True, help="Print one table after one interval, as it does when not on a terminal.")
@click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Only this tenant. May be repeated.")
@click.option("--samples/--no-samples", default=True, help="Show the records that repeat most. On by default.")
def command(interval: Duration, once: bool, tenants: tuple[str, ...], samples: bool, **options: Any) -> None:
    """Watch the tenants and rules of the servers at an address: rates, savings and memory. Ctrl-C leaves."""
    from rich.console import Console
    from rich.live import Live

    from sidecar.cli.fleet_status import read_fleet
    from sidecar.cli.top_view import View

    admin = Admin(**options)
    console = Console()
    view = View(tenants, samples)
    view.update(*read_fleet(admin))
    if once or not console.is_terminal or console.is_dumb_terminal:
        time.sleep(interval.seconds)
        view.update(*read_fleet(admin))
        if not console.is_terminal:
            console.width = max(console.width, 160)  # A pipe has no width, so leave room for names and samples.
        console.print(view)
        return
    with contextlib.suppress(KeyboardInterrupt), Live(view, console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(interval.seconds)
            try:
                view.update(*read_fleet(admin))
            except SidecarError as error:  # it may be restarting
                view.fault = str(error)
