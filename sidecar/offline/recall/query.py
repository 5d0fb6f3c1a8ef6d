"""What a search asks for, from the words that a user typed."""

import contextlib
import re
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from sidecar import kernel
from sidecar.errors import SidecarError
from sidecar.options.conditions import Condition
from sidecar.options.moments import parse_moment
from sidecar.options.paths import FieldPath
from sidecar.options.patterns import escaped
from sidecar.text import printable
from sidecar.times import LATEST_NS

_COMPARISON = re.compile(r'((?:"(?:\\.|[^"\\])*"|[^"=!<>~])+)(?:(!=|!~|=~|==|<=|>=|[=<>~])(.*))?', re.DOTALL)
_BOUNDS = {">": "gt", ">=": "gte", "<": "lt", "<=": "lte"}


class QueryError(SidecarError):
    def __init__(self, name: str, reason: str) -> None:
        self.name, self.reason = name, printable(reason)
        super().__init__(f"{name}: {self.reason}")


class Query(NamedTuple):
    tenants: tuple[str, ...] = ()  # any of these names or entries; all, if there are none
    since_ns: int = -LATEST_NS
    until_ns: int = LATEST_NS  # inclusive
    ids: tuple[int, ...] = ()  # any of them
    greps: tuple[str, ...] = ()  # all of them
    trace: str = ""  # a request's id
    where: tuple[Condition, ...] = ()  # all of them


def parse_query(
    tenants: Iterable[str] = (),
    since: str | None = None,
    until: str | None = None,
    ids: Iterable[str] = (),
    greps: Iterable[str] = (),
    where: Iterable[str] = (),
    trace: str | None = None,
) -> Query:
    now_ns = time.time_ns()
    since_ns = -LATEST_NS if since is None else _moment("since", since, now_ns)[0]
    until_ns = LATEST_NS if until is None else _moment("until", until, now_ns)[1]
    if since_ns > until_ns:
        raise QueryError("since", "it is later than the end; to look back, go from 2h to 1h, for example")
    return Query(
        tuple(tenants),
        since_ns,
        until_ns,
        tuple(map(_summary_id, ids)),
        tuple(_valid("grep", text) for text in greps if text),
        "" if trace is None else _trace_id(trace),
        tuple(_condition(_valid("where", text)) for text in where),
    )


def _moment(name: str, text: str, now_ns: int) -> tuple[int, int]:
    try:
        return parse_moment(text, now_ns)
    except ValueError as error:
        raise QueryError(name, str(error)) from None


def _valid(name: str, text: str) -> str:
    if text != text.encode(errors="replace").decode():
        raise QueryError(name, "it is not valid UTF-8")
    return text


def _summary_id(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9a-fA-F]{12}\s*", text):
        raise QueryError("id", "a summary's id is 12 hex digits, such as 9f3a1c0e5b7d")
    return int(text, 16)


def _trace_id(text: str) -> str:
    text = text.strip()
    if not (0 < len(text) <= 256 and text.isprintable()):
        raise QueryError("trace", "give a request's id, such as 4bf92f3577b34da6a3ce929d0e0e4736")
    traceparent = re.fullmatch(r"(?i)[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}", text)
    return traceparent[1] if traceparent else text


def _condition(text: str) -> Condition:
    if not (found := _COMPARISON.fullmatch(text)):
        raise QueryError("where", "give a field and a value, such as status=502, ms>=1000 or path~^/api")
    operator, value = found[2], (found[3] or "").strip()
    try:
        field = FieldPath.parse(found[1].strip())
        if not operator:
            return Condition(field=field, exists=True)
        if operator in _BOUNDS:
            return Condition(field=field, **{_BOUNDS[operator]: value})  # type: ignore[arg-type]
        test = Condition(field=field, matches=value) if "~" in operator else Condition(field=field, among=_as(value))
    except ValueError as error:
        raise QueryError("where", str(error)) from None
    return Condition(negated=test) if operator.startswith("!") else test


def _as(text: str) -> tuple[object, ...]:
    """`502` stands for the string and for the number. In quotes it is only the string."""
    with contextlib.suppress(msgspec.DecodeError):
        value = msgspec.json.decode(text, type=str | bool | int | float | None)
        if isinstance(value, str):
            return (value,)
        if not isinstance(value, int) or -(2**63) <= value < 2**64:
            return text, value
    return (text,)


def grep_pattern(text: str) -> str:
    """It finds the text itself, so that `[db]` needs no escaping, and also what the text matches as a pattern."""
    literal = escaped(text)
    try:
        kernel.Pattern(text)
    except ValueError:
        return literal
    return literal if literal == text else f"{literal}|(?:{text})"


def trace_pattern(trace: str) -> str:
    """It finds the id in either case, but not as part of a longer one. Some tracers pad a 64-bit id with zeros."""
    if re.fullmatch("[0-9a-fA-F]{16,}", trace):
        return f"(?i)(?:^|[^0-9a-f])(?:0{{16}})?{trace.removeprefix('0' * 16) or trace}(?:$|[^0-9a-f])"
    return f"(?i)(?:^|[^0-9a-z]){escaped(trace)}(?:$|[^0-9a-z])"


def needed_patterns(query: Query) -> list[str]:
    """Every event that meets the query matches all of these, so a reader may skip those that do not."""
    values = [each.among for each in query.where if each.among and not (each.field and each.field.is_tag)]
    plain = [each[0] for each in values if len(each) == 1 or (type(each[1]) is int and 0 < each[1] < 10**15)]
    return [*map(grep_pattern, query.greps), *(escaped(text) for text in plain if text)]
