"""Fields of a log record, named as in the rules."""

from sidecar.options.paths import TargetPath, listed


class Field:
    def __init__(self, text: str) -> None:
        """Raises ValueError."""
        self._path = TargetPath.parse(text)
        self.steps = [step.decode() if isinstance(step, bytes) else step for step in self._path.steps]

    def __str__(self) -> str:
        return str(self._path)

    def of(self, record: object) -> object:
        """The field's value in a decoded JSON record, or None."""
        for step in self.steps:
            if isinstance(record, dict):
                record = record.get(step)
            elif isinstance(record, list) and isinstance(step, int) and step < len(record):
                record = record[step]
            else:
                return None
        return record


def parse_fields(text: str) -> tuple[Field, ...]:
    return tuple(map(Field, listed(text) or [text]))
