"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration

Command = TypeVar("Command", bound=Callable[..., Any])


def config_option(required: bool = False) -> Callable[[Command], Command]:
    return click.option(
        "-c",
        "--config",
        "config_path",
        type=click.Path(path_type=Path),
        required=required,
        envvar="SIDECAR_CONFIG",
        show_envvar=True,
        help="A YAML file, or a folder of them.",
    )


team_option = click.option(
    "--team",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="One team's file for tenants_dir. Add -c to apply the platform's cap and exemptions too.",
)


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A flag whose value is written as it is in the configuration."""

    def __init__(self, name: str, parse: Callable[[object], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


DURATION, FIELD_PATH = Parsed("duration", Duration.parse), Parsed("path", FieldPath.parse)
FORMAT = click.Choice(["jsonl", "text", "msgpack"])
