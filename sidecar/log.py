"""The server's log: one line for each event, as JSON or, on a terminal, as text. Never pass it a secret or a record."""

import contextlib
import json
import sys
import time
import traceback
from functools import partial

from sidecar.text import printable
from sidecar.times import rfc3339

_BURST, _PERIOD_SECONDS = 5, 30.0
_LONGEST_FIELD = 2000  # a cause may quote what a peer sent
_recent: dict[str, tuple[float, int]] = {}  # message -> when its period began, and its events since
silent = False  # commands that end with a report of their own set this


def _plain(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    return text if len(text) <= _LONGEST_FIELD else text[:_LONGEST_FIELD] + "..."


def _emit(level: str, /, message: str, **fields: object) -> None:
    """Writes one line. `message` must be a constant, because it is the key for rate limiting.

    Each message is written at most `_BURST` times in a period, and its next line says how many were skipped.
    """
    now = time.monotonic()
    began, count = _recent.get(message, (now, 0))
    if now - began > _PERIOD_SECONDS:
        if count > _BURST:
            fields["skipped"] = count - _BURST
        began, count = now, 0
    _recent[message] = began, count + 1
    if count < _BURST and not silent:
        _write(level, message, **fields)


def _write(level: str, /, message: str, **fields: object) -> None:
    fields = {key: _plain(value) for key, value in fields.items()}
    stamp = rfc3339(time.time_ns(), "milliseconds")
    if sys.stderr.isatty():
        pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
        line = printable(" ".join([stamp, level.upper(), message, *pairs]))
    else:
        line = json.dumps({"time": stamp, "level": level, "message": message, **fields})
    with contextlib.suppress(OSError):  # a closed log must not stop delivery
        print(line + "\n", end="", file=sys.stderr, flush=True)  # in one write, as threads log too


info, warning, error = (partial(_emit, level) for level in ("info", "warning", "error"))
audit = partial(_write, "info")  # never skipped


def has_room(message: str) -> bool:
    """Whether a line with this message would be written now, and not skipped."""
    began, count = _recent.get(message, (0.0, 0))
    return not silent and (count < _BURST or time.monotonic() - began > _PERIOD_SECONDS)


def bug(message: str, cause: BaseException, **fields: object) -> None:
    """Logs an unexpected exception by its type and location. Its text is left out, because it may quote a record."""
    places = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in traceback.walk_tb(cause.__traceback__)]
    place = places[-1] if places else ""
    _emit("error", message, **fields | {"exception": type(cause).__name__, "at": place})
