"""Options that several commands take."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from sidecar.errors import ConfigError
from sidecar.options.paths import FieldPath
from sidecar.options.values import Duration

if TYPE_CHECKING:
    from sidecar.config.options import Config
    from sidecar.offline.clock import TimeField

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


def load_rules(config_path: Path | None, team: Path | None, tenant: str | None, with_retain: bool = False) -> "Config":
    """The rules that -c and --team name. It warns of each file in `tenants_dir` that it cannot use."""
    from sidecar.config.load import load, load_team
    from sidecar.config.names import TenantResolver

    if team:
        return load_team(team, config_path)
    if not config_path:
        raise click.UsageError("give -c or --team")
    config, _, teams = load(config_path, rules_only=True, with_retain=with_retain)
    label = tenant and TenantResolver(config).look_up(tenant)[0]
    for name, problem in teams.problems.items():
        if name in teams.held_back and (not label or label == name):
            raise ConfigError(f"{problem}; until that is mended, there is no telling which fields to hide")
        click.echo(f"warning: a team's file is wrong, so at most its edits apply here: {problem}", err=True)
    return config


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
FORMAT = click.Choice(["jsonl", "text", "msgpack", "cri", "docker", "cloudtrail", "otlp"])


def _checked_time_format(layout: object) -> object:
    from sidecar.offline.clock.forms import given_form

    given_form(str(layout))
    return layout


time_format_option = click.option(
    "--time-format",
    type=Parsed("layout", _checked_time_format),
    help="How --time-field is written, as in '%d/%m/%y %H:%M:%S'. By default, it is recognised.",
)


def clock_for(time_field: FieldPath | None, time_format: str | None) -> "TimeField | None":
    from sidecar.offline.clock import TimeField

    if time_format and not time_field:
        raise click.UsageError("--time-format needs --time-field, which for lines of text is log")
    return TimeField(time_field, time_format) if time_field else None
