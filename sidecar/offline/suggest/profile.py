"""Guesses the role of each field of a sample from its name and its values."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from sidecar.chunk import Chunk, raw
from sidecar.config.documents import expand
from sidecar.kernel.types import Path
from sidecar.options.paths import TargetPath
from sidecar.rules.normalize import MaskName, masks_for
from sidecar.times import SECOND, instant_ns

_MOST_PATHS, _DEEPEST, _LONGEST = 500, 8, 2000
_FEW = 12  # A field with at most this many values may be an enumeration.
_YEARS = range(946_684_800 * SECOND, 4_102_444_800 * SECOND)  # 2000 to 2100

_OUTCOMES = {"status", "code", "level", "severity", "error", "err", "errno", "result", "outcome", "reason", "priority"}
_OUTCOMES |= {"signal", "exception", "event", "type", "kind", "action", "method", "rc", "exit", "state", "lvl"}
_MESSAGES = {"log", "msg", "message", "body", "text", "line"}
_TIMES = {"time", "timestamp", "ts", "t", "date", "datetime", "at", "epoch", "created", "observed", "nano"}
_COUNTERS = {"seq", "sequence", "offset", "cursor", "counter", "n", "no", "index"}
_IDS = {"id", "uid", "uuid", "guid", "trace", "span", "traceparent", "correlation", "nonce", "pid", "tid", "thread"}
_SOURCES = {"pod", "host", "hostname", "node", "instance", "replica", "docker"}


class Role(StrEnum):
    TIME = "a time"
    COUNTER = "a counter"
    ID = "an id"
    MEASURE = "a number"
    SOURCE = "names the sender"
    OUTCOME = "says what happened"
    TEXT = "text"
    LABEL = "a label"
    CONSTANT = "constant"


@dataclass(frozen=True)
class Field:
    path: TargetPath
    role: Role
    present: int
    distinct: int
    strings: frozenset[str]  # its distinct strings, cut to a bounded length


def name_words(name: str) -> list[str]:
    """`traceId`, `trace_id` and `trace-id` are the same two words."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def tells_outcome(name: str) -> bool:
    """True for `status`, `exit_code` and `event_id`, but not for `event_time` or `error_count`."""
    words = name_words(name)
    words = words[:-1] if words[-1:] in (["id"], ["number"], ["text"], ["name"]) else words
    return bool(words) and words[-1] in _OUTCOMES


def profile(records: list[dict[Any, Any]]) -> list[Field]:
    columns: defaultdict[Path, list[Any]] = defaultdict(list)
    for record in records:
        for steps, value in _leaves(record, ()):
            if steps in columns or len(columns) < _MOST_PATHS:
                columns[steps].append(value)
    found = []
    for steps, values in columns.items():
        if can_be_written(path := TargetPath(steps)):
            distinct = len(set(map(repr, values)))
            strings = frozenset(value[:_LONGEST] for value in values if isinstance(value, str))
            found.append(Field(path, _role(steps, values, distinct, strings), len(values), distinct, strings))
    return found


def time_field(fields: list[Field], chunk: Chunk) -> TargetPath | None:
    """Returns the field that gives the most records a time. In a tie, a field that holds only a time wins."""
    best, most = None, len(chunk) // 2
    for field in sorted(fields, key=lambda field: field.role != Role.TIME):
        if field.role in (Role.TIME, Role.TEXT, Role.LABEL, Role.CONSTANT) and (
            field.strings or field.role == Role.TIME
        ):
            if field.role != Role.TIME and any(text.replace(".", "").isdigit() for text in field.strings):
                continue
            timed = sum(t is not None and t in _YEARS for t in chunk.timed(field.path.steps)[0].times())
            best, most = (field.path, timed) if timed > most else (best, most)
    return best


def _leaves(members: dict[Any, Any], path: Path) -> Iterator[tuple[Path, Any]]:
    for key, value in members.items():
        if not isinstance(key, str):
            continue
        if isinstance(value, dict) and len(path) < _DEEPEST:
            yield from _leaves(value, (*path, raw(key)))
        elif value is not None:
            yield (*path, raw(key)), value


def can_be_written(path: TargetPath) -> bool:
    """Whether a configuration can name this field. If it cannot, the field stays in the key."""
    try:
        return str(path).isprintable() and TargetPath.parse(expand(str(path))) == path
    except ValueError:
        return False


def _role(path: Path, values: list[Any], distinct: int, strings: frozenset[str]) -> Role:
    names = [step.decode() for step in path if isinstance(step, bytes)]
    words = name_words(names[-1]) or [""]
    numbers = [value for value in values if type(value) in (int, float)]
    numeric, textual = len(numbers) == len(values), all(isinstance(value, str) for value in values)
    spaced = any(" " in text for text in strings)
    varied = distinct > _FEW or distinct == len(values) > 2
    if distinct == 1:
        return Role.CONSTANT
    if all(instant_ns(value) is not None for value in values):
        return Role.TIME
    if words[-1] in _MESSAGES and textual and not tells_outcome(names[-1]):
        return Role.TEXT
    if textual and _nearly_all(strings, "timestamps"):
        return Role.TIME
    if _TIMES & set(words) and all(map(_is_epoch, values)):
        return Role.TIME
    if tells_outcome(names[-1]) and not (words[-1] == "id" and distinct > len(values) / 2):
        return Role.OUTCOME
    if not spaced and (_SOURCES & set(words) or words == ["container", "id"] or _SOURCES & set(names[-2:-1])):
        return Role.SOURCE
    if numeric and varied and all(type(number) is int for number in numbers):
        rising = sum(left < right for left, right in itertools.pairwise(numbers)) >= 0.95 * (len(numbers) - 1)
        if (rising and len(numbers) > _FEW and words[-1] not in _IDS) or words[-1] in _COUNTERS:
            return Role.COUNTER
    if varied and not spaced and (numeric or textual):
        digits = all(text.isdigit() for text in strings)
        if words[-1] in _IDS or (not digits and _nearly_all(strings, "uuids", "hex")):
            return Role.ID
        if textual and _one_shape(strings):
            return Role.MEASURE
    if numeric and (varied or any(type(number) is float for number in numbers)):
        return Role.MEASURE
    return Role.TEXT if strings and (spaced or varied) else Role.LABEL


def _nearly_all(strings: frozenset[str], *names: MaskName) -> bool:
    """Whether these masks cover the whole of nearly every string."""
    masks = masks_for(names)
    assert masks is not None
    return sum(bool(text) and len(masks.apply(raw(text))) == 1 for text in strings) >= 0.9 * len(strings)


def _one_shape(strings: frozenset[str]) -> bool:
    """Whether the strings differ only in their digits, as `12ms` and `340ms` do."""
    return len({re.sub(r"[0-9]+(\.[0-9]+)?", "0", text) for text in strings}) == 1


def _is_epoch(value: Any) -> bool:
    """Whether the value is a plausible time since 1970, in any unit from seconds to nanoseconds."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,19}(\.[0-9]{1,9})?", value):
        value = float(value)
    return type(value) in (int, float) and any(_YEARS.start <= value * 1000**n < _YEARS.stop for n in range(4))
