"""Names of fields in a log record."""

import re
from dataclasses import dataclass

from sidecar.errors import ConfigError

_STEP = re.compile(r"""\$?\["([^"]*)"\]|\$?\['([^']*)'\]|\."([^"]*)"|(?:^\$?|\.) *([^.,\[\]"']*[^.,\[\]"' ]) *""")


@dataclass(frozen=True)
class Field:
    text: str
    steps: tuple[str, ...]

    def __str__(self) -> str:
        return self.text

    def of(self, record: object) -> object:
        """The field's value in a decoded JSON record, or None."""
        for step in self.steps:
            if not isinstance(record, dict):
                return None
            record = record.get(step)
        return record


def parse_fields(text: str) -> tuple[Field, ...]:
    """Read a comma-separated list of paths such as `a.b`, `a["x.y"]`, `$a['b']` or `.a."x.y"`."""
    rest, at = text.strip(), 0
    steps: list[str] = []
    while step := _STEP.match(rest, at):
        steps.append("".join(step.groups("")))
        at = step.end()
    if not steps or rest[at : at + 1] not in ("", ","):
        raise ConfigError(f"""cannot read "{text}" as a field; write it like a.b or a["x.y"]""")
    more = parse_fields(rest[at + 1 :]) if rest[at:] else ()
    return (Field(rest[:at].strip(), tuple(steps)), *more)
