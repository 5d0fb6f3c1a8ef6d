"""`sidecar recall`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sidecar import log
from sidecar.cli.options import config_option
from sidecar.errors import SidecarError
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.config.options import Config
    from sidecar.offline.recall.query import Query


@click.command("recall")
@config_option()
@click.option("--dir", "place", metavar="PATH|URL", help="The folder or the s3:// bucket to read, in place of -c.")
@click.option("--url", metavar="URL", help="Search through sidecar web. Its token goes in SIDECAR_READ_TOKEN.")
@click.option(
    "--tenant", "tenants", multiple=True, help="Only this name, or the names that this entry matches. May be repeated."
)
@click.option("--since", metavar="TIME", help="Only records from this time on, such as 2h or '2026-03-02 09:00'.")
@click.option("--until", metavar="TIME", help="Only records up to and including this time.")
@click.option("--id", "ids", multiple=True, metavar="ID", help="Only the pattern with this dedup.id. May be repeated.")
@click.option(
    "--grep",
    "greps",
    multiple=True,
    metavar="TEXT",
    help="Only events with a value that has this text, or matches it as a regex. If repeated, all must be found.",
)
@click.option(
    "--where",
    multiple=True,
    metavar="FIELD=VALUE",
    help="Only events with this value in a field. It also takes !=, <, <=, >, >= and ~ for a regex. May be repeated.",
)
@click.option("--trace", metavar="ID", help="Only the records of the request with this trace id or traceparent.")
@click.option("--count", is_flag=True, help="Print only how many records there are.")
@click.option("--send", is_flag=True, help="Send the records to their listener's next hop, past the rules.")
def command(
    config_path: Path | None, place: str | None, url: str | None, count: bool, send: bool, **typed: Any
) -> None:
    """Bring back the records that rules dropped, as JSON lines in order of time.

    It works whether or not the server is running. The exit code is 1 if anything could not be read or sent.
    """
    from sidecar.cli.recall_url import RemoteRecall
    from sidecar.config.load import load
    from sidecar.offline.recall.run import Recall

    if count and send:
        raise click.UsageError("give --count or --send, not both")
    if url is not None:
        if place:
            raise click.UsageError("give --dir or --url, not both")
        remote = RemoteRecall(url, _say)
        remote.run(_query(**typed), typed["where"], count, send)
        sys.exit(1 if remote.problems else 0)
    if config_path is None and (send or not place):
        raise click.UsageError("--send needs -c, which names the next hop" if send else "give -c or --dir")
    query, config = _query(**typed), None
    if config_path and (send or query.tenants or not place):
        config = load(config_path, rules_only=not send, with_retain=True).config
    recall = Recall(*_places(place, config), config, _say)
    if send and config:
        log.silent = True
        recall.send(query, config, repr((sorted(typed.items()), place)))
    elif count:
        recall.count(query)
    else:
        recall.write(query)
    sys.exit(1 if recall.problems else 0)


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _places(place: str | None, config: "Config | None") -> tuple[Path | None, str | None]:
    if place:
        return (None, place) if place.startswith("s3://") else (Path(place), None)
    if not (config and config.retain):
        raise SidecarError("the configuration has no `retain`, so no records are kept")
    return config.retain.folder, config.retain.url


def _query(tenants: tuple[str, ...], **typed: Any) -> "Query":
    from sidecar.offline.recall.query import QueryError, parse_query

    try:
        return parse_query([os.fsencode(name).decode(errors="backslashreplace") for name in tenants], **typed)
    except QueryError as error:
        raise click.BadParameter(error.reason, param_hint=f"--{error.name}") from None
