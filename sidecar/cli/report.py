"""`sidecar report`."""

import re
import time
from decimal import Decimal
from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options, fail_if_missing
from sidecar.cli.options import Parsed
from sidecar.errors import SidecarError
from sidecar.text import printable

_MILLISECOND = 10**6


def _price(text: object) -> Decimal:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?|\.[0-9]{1,9}", str(text).strip()):
        raise ValueError("give a number such as 0.50, with no currency")
    return Decimal(str(text).strip())


@click.command("report")
@admin_options
@click.option(
    "--prometheus",
    "url",
    metavar="URL",
    help="Read every replica's history here, in place of the servers. A token goes in PROMETHEUS_TOKEN.",
)
@click.option("--since", metavar="TIME", help="The start of the period, such as 2026-03-01. By default, 30d ago.")
@click.option("--until", metavar="TIME", help="The end of the period. A date includes that day. By default, now.")
@click.option("--selector", metavar="LABELS", help="""Only Prometheus's series that match, as in 'cluster="eu"'.""")
@click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Only this tenant. May be repeated.")
@click.option("--price", type=Parsed("amount", _price), help="What a GB (a billion bytes) of logs costs you.")
@click.option(
    "--top", type=click.IntRange(0, 5), default=3, metavar="N", help="Show N patterns and sources for each tenant: 3."
)
@click.option("--format", "form", type=click.Choice(["table", "csv", "json"]), default="table", show_default=True)
def command(
    url: str | None,
    since: str | None,
    until: str | None,
    selector: str | None,
    tenants: tuple[str, ...],
    price: Decimal | None,
    top: int,
    form: str,
    **options: Any,
) -> None:
    """Report each tenant's records and bytes in and out, and what it saved.

    Each server at the address reports on the time since it started, with the patterns that repeat most. Prometheus
    reports on any period, summed over replicas and across restarts, and has no patterns.
    """
    from sidecar.cli.fleet_status import read_fleet
    from sidecar.cli.prometheus import Prometheus
    from sidecar.cli.report_history import history
    from sidecar.server.savings import Savings
    from sidecar.server.status_sum import total

    missing: list[str] = []
    answered = 0
    if url is not None:
        since_ns, until_ns = _period(since or "30d", until or "now")
        prometheus = Prometheus(url, options["ca"], options["cert"], options["key"])
        matchers = (selector or "").strip().removeprefix("{").removesuffix("}")
        names = history(prometheus, matchers, since_ns // _MILLISECOND, until_ns // _MILLISECOND)
        source, top = prometheus.url, 0
        for warning in sorted(prometheus.warnings):
            click.echo(printable(f"Warning: Prometheus: {warning}"), err=True)
    elif since or until or selector:
        raise click.UsageError("--since, --until and --selector need --prometheus, as a server keeps no history")
    else:
        admin = Admin(**options)
        reports, missing = read_fleet(admin)
        status, answered = total(reports), len(reports)
        names, source = status.names, f"the server at {admin.address}"
        if answered + len(missing) > 1:
            source = f"{answered} of the {answered + len(missing)} servers at {admin.address}, each since its own start"
        since_ns, until_ns = status.started_ns, status.started_ns + round(status.uptime_seconds * 10**9)
    if unknown := next((name for name in tenants if name not in names), None):
        raise SidecarError(f'{source} counted no records of "{unknown}" in that period')
    savings = Savings(source, since_ns, until_ns, {name: names[name] for name in tenants or names}, price, top)
    write = {"table": savings.as_table, "csv": savings.as_csv, "json": savings.as_json}[form]
    click.echo(write().encode(), nl=False)
    fail_if_missing(missing, answered)


def _period(since: str, until: str) -> tuple[int, int]:
    from sidecar.options.moments import parse_moment

    now_ns, flag = time.time_ns(), "--since"
    try:
        since_ns, flag = parse_moment(since, now_ns)[0], "--until"
        # The period ends where the next one would start, so that no scrape is in both or in neither.
        first_ns, last_ns = parse_moment(until, now_ns)
        until_ns = min(last_ns + (last_ns > first_ns), now_ns)
    except ValueError as error:
        raise click.BadParameter(printable(str(error)), param_hint=flag) from None
    if until_ns - since_ns < _MILLISECOND:
        raise click.UsageError("--since must be in the past, and earlier than --until")
    return since_ns, until_ns
