"""Says whether a condition holds for one record, part by part."""

from collections.abc import Iterator

import msgspec

from sidecar.chunk import Chunk, show, to_json
from sidecar.options.conditions import Condition
from sidecar.options.fields import FieldUse, fields_inside
from sidecar.options.paths import FieldPath

_LONGEST_VALUE = 120
_TESTS = {"equals": "equals", "among": "in", "exists": "exists", "matches": "matches"}
_TESTS |= {name: name for name in ("gt", "gte", "lt", "lte")}


def found(path: FieldPath, chunk: Chunk) -> str:
    """What the chunk's one record has at the path."""
    (value,) = chunk.read(path.steps)
    flat = next((FieldPath(steps) for steps, _ in chunk.flat_paths(path.steps)), None)
    if value is None:
        return "absent"
    return show(value, _LONGEST_VALUE) + (f", found at {flat}" if flat else "")


def _tests(condition: Condition) -> Iterator[str]:
    for attribute, name in _TESTS.items():
        value = getattr(condition, attribute)
        if value is not msgspec.UNSET and (value is not None or name == "equals"):
            text = f"/{value}/" if name == "matches" else to_json(value).decode(errors="replace")
            yield f"{name} {text}"


def _reason(use: FieldUse, chunk: Chunk) -> str:
    mismatch = f', but "{use.test}" needs {use.needs}' if use.unusable(chunk) else ""
    return f"it is {found(use.path, use.view(chunk))}{mismatch}"


def explained(condition: Condition, chunk: Chunk) -> Iterator[str]:
    """The first line is about the whole condition, and indented lines are about its parts."""
    result = "true" if 1 in condition.test(chunk) else "false"
    inside = f" inside {condition.inside}" if condition.inside else ""
    if condition.field:
        (use,) = condition.uses("")
        yield f"{result}: {use} {' and '.join(_tests(condition))} ({_reason(use, chunk)})"
        return
    yield f"{result}: {'not' if condition.negated else 'all of these' if condition.all else 'any of these'}{inside}"
    view = fields_inside(chunk, condition.inside) if condition.inside else chunk
    for part in condition.parts:
        yield from (f"  {line}" for line in explained(part, view))


def labelled(option: str, condition: Condition | None, chunk: Chunk) -> Iterator[str]:
    if condition:
        whole, *parts = explained(condition, chunk)
        yield from (f"{option} is {whole}", *parts)
