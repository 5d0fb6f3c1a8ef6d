"""`sidecar dead-letters`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sidecar.cli.options import config_option
from sidecar.errors import SidecarError
from sidecar.text import human_size, table

if TYPE_CHECKING:
    from sidecar.state.database import Item


@click.command("dead-letters")
@click.argument("action", type=click.Choice(["list", "show", "resend", "delete"]), default="list")
@click.argument("ids", type=int, nargs=-1)
@config_option()
@click.option("--dir", "folder", type=click.Path(path_type=Path), help="The state folder, in place of -c.")
@click.option("--tenant", help="Only this tenant's.")
@click.option("--all", "everything", is_flag=True, help="Resend or delete all of them.")
def command(
    action: str,
    ids: tuple[int, ...],
    config_path: Path | None,
    folder: Path | None,
    tenant: str | None,
    everything: bool,
) -> None:
    """List, show, resend or delete the output that a next hop refused.

    It works whether or not the server is running. `show` prints the records as JSON lines.
    """
    from sidecar.net.outputs import codec
    from sidecar.state.database import Kind
    from sidecar.state.dead_letters import dead_letters
    from sidecar.wire.lines import describe

    if action in ("resend", "delete") and not (ids or tenant or everything):
        raise click.UsageError(f"say which to {action}: ids, --tenant or --all")
    with dead_letters(folder or _folder(config_path)) as letters:
        items = [item for item in letters.items() if tenant in (None, item.tenant)]
        if unknown := set(ids) - {item.id for item in items}:
            raise SidecarError(f"there is no dead letter {min(unknown)}")
        items = [item for item in items if not ids or item.id in ids]
        if action == "list":
            click.echo("\n".join(table([_HEADINGS, *map(_row, items)], len(_HEADINGS))) if items else "no dead letters")
        elif action == "show":
            for item in (item for item in items if not item.whole):
                for record in codec(item.listener).unpack(letters.payload(item), item.label).records():
                    click.echo(describe(record, item.tenant), nl=False)
        else:
            items = [item for item in items if item.kind == Kind.DEAD]
            letters.resend(items) if action == "resend" else letters.delete(items)
            click.echo(f"{len(items)} {'queued to be sent again' if action == 'resend' else 'deleted'}")


_HEADINGS = ("id", "stored", "listener", "tenant", "tag", "records", "size", "cause")


def _row(item: "Item") -> tuple[str, ...]:
    stored = f"{datetime.fromtimestamp(item.stored_at, UTC):%Y-%m-%dT%H:%M:%SZ}"
    tag, cause = item.label.decode(errors="backslashreplace"), item.note + " (being sent again)" * (item.kind != "dead")
    return str(item.id), stored, item.listener, item.tenant, tag, str(item.records), human_size(item.size), cause


def _folder(config_path: Path | None) -> Path:
    from sidecar.config.load import load
    from sidecar.config.state_folder import state_folder

    if config_path is None:
        raise click.UsageError("give -c or --dir")
    if (folder := state_folder(load(config_path).config)) is None:
        raise SidecarError(f"{config_path} has no state folder, so there are no dead letters")
    return folder
