"""`sidecar pause`."""

import urllib.parse
from collections import Counter
from typing import Any

import click

from sidecar.cli.admin import Admin, admin_options, fail_if_missing
from sidecar.cli.options import DURATION
from sidecar.options.values import Duration
from sidecar.text import printable


def change(method: str, tenant: str | None, everyone: bool, admin: dict[str, Any], **query: object) -> None:
    """Pause or resume, and tell the user which pauses hold now."""
    if bool(tenant) == everyone or tenant == "*":
        raise click.UsageError("name one tenant, or give --all")
    asked = urllib.parse.urlencode({"tenant": tenant or "*", **query}, errors="surrogateescape")
    answers, missing = Admin(**admin).ask_all(lambda one: one.call(method, f"/pause?{asked}"))
    servers = len(answers) + len(missing)

    def on(count: int) -> str:
        return f" on {count} of {servers} servers" if servers > 1 else ""

    ends: dict[str, list[str]] = {}
    for answer in answers.values():
        for name, end in answer["paused"].items():
            ends.setdefault(name, []).append(end)
    configured = Counter(name for answer in answers.values() for name in answer["configured"])
    lines = [f"{_who(name)} is paused until {min(each)}{on(len(each))}." for name, each in ends.items()]
    lines += [f"{_who(name)} is paused by its configuration{on(count)}." for name, count in configured.items()]
    click.echo("\n".join(map(printable, lines)) or f"No tenant is paused{on(len(answers))}.")
    for warning, count in Counter(text for answer in answers.values() for text in answer["warnings"]).items():
        # A tenant seldom has records on every node, so only a name that none of them knows is suspect.
        if count == len(answers) or "check the spelling" not in warning:
            click.echo(printable(f"warning{on(count)}: {warning}"), err=True)
    fail_if_missing(missing, len(answers))


def _who(name: str) -> str:
    return "Every tenant" if name == "*" else name


@click.command("pause")
@click.argument("tenant", required=False)
@click.option("--all", "everyone", is_flag=True, help="Pause every tenant.")
@click.option("--for", "duration", type=DURATION, default="1h", show_default=True, help="How long, up to 7d.")
@admin_options
def command(tenant: str | None, everyone: bool, duration: Duration, **admin: Any) -> None:
    """Switch suppression off for a tenant, so that all its records pass. Rules that only edit still apply."""
    change("POST", tenant, everyone, admin, seconds=f"{duration.seconds:.3f}")
