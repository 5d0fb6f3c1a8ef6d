"""`sidecar recall`."""

import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sidecar.cli.options import config_option
from sidecar.errors import SidecarError
from sidecar.text import printable

if TYPE_CHECKING:
    from sidecar.config.options import Config
    from sidecar.offline.recall.search import Query


@click.command("recall")
@config_option()
@click.option("--dir", "place", metavar="PATH|URL", help="The folder or the s3:// bucket to read, in place of -c.")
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
@click.option("--trace", metavar="ID", help="Only the records of the request with this trace id or traceparent.")
@click.option("--count", is_flag=True, help="Print only how many records there are.")
@click.option("--send", is_flag=True, help="Send the records to their listener's next hop, past the rules.")
def command(config_path: Path | None, place: str | None, count: bool, send: bool, **typed: Any) -> None:
    """Bring back the records that rules dropped, as JSON lines.

    It works whether or not the server is running. The exit code is 1 if anything could not be read or sent.
    """
    from sidecar.config.load import load
    from sidecar.offline.recall.run import Recall

    if count and send:
        raise click.UsageError("give --count or --send, not both")
    if config_path is None and (send or not place):
        raise click.UsageError("--send needs -c, which names the next hop" if send else "give -c or --dir")
    query, config = _query(**typed), None
    if config_path and (send or query.tenants or not place):
        config = load(config_path, rules_only=not send, with_retain=True).config
    recall = Recall(*_places(place, config), config, lambda text: click.echo(printable(text), err=True))
    if send and config:
        recall.send(query, config, typed)
    elif count:
        recall.count(query)
    else:
        recall.write(query)
    sys.exit(1 if recall.problems else 0)


def _places(place: str | None, config: "Config | None") -> tuple[Path | None, str | None]:
    if place:
        return (None, place) if place.startswith("s3://") else (Path(place), None)
    if not (config and config.retain):
        raise SidecarError("the configuration has no `retain`, so no records are kept")
    return config.retain.folder, config.retain.url


def _query(
    tenants: tuple[str, ...],
    since: str | None,
    until: str | None,
    ids: tuple[str, ...],
    greps: tuple[str, ...],
    trace: str | None,
) -> "Query":
    from sidecar.offline.recall.search import Query

    now_ns = time.time_ns()
    query = Query(tuple(os.fsencode(name).decode(errors="backslashreplace") for name in tenants), greps=greps)
    if since is not None:
        query = query._replace(since_ns=_moment("--since", since, now_ns)[0])
    if until is not None:
        query = query._replace(until_ns=_moment("--until", until, now_ns)[1])
    if query.since_ns > query.until_ns:
        raise click.UsageError("--since is later than --until; for example, give --since 2h --until 1h")
    if any(text != text.encode(errors="replace").decode() for text in greps):
        raise click.BadParameter("it is not valid UTF-8", param_hint="--grep")
    if not all(re.fullmatch(r"\s*[0-9a-fA-F]{12}\s*", text) for text in ids):
        raise click.BadParameter("a summary's id is 12 hex digits, such as 9f3a1c0e5b7d", param_hint="--id")
    return query._replace(ids=tuple(int(text, 16) for text in ids), trace="" if trace is None else _trace_id(trace))


def _trace_id(text: str) -> str:
    text = text.strip()
    if not (0 < len(text) <= 256 and text.isprintable()):
        raise click.BadParameter("give a request's id, such as 4bf92f3577b34da6a3ce929d0e0e4736", param_hint="--trace")
    traceparent = re.fullmatch(r"(?i)[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}", text)
    return traceparent[1] if traceparent else text


def _moment(flag: str, text: str, now_ns: int) -> tuple[int, int]:
    from sidecar.options.moments import parse_moment

    try:
        return parse_moment(text, now_ns)
    except ValueError as error:
        raise click.BadParameter(printable(str(error)), param_hint=flag) from None
