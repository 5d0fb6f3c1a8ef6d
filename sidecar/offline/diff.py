"""Describes how two lists of records differ. Types matter, but the order of an object's keys does not."""

import difflib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from sidecar.chunk import raw
from sidecar.kernel.types import Path
from sidecar.options.paths import FieldPath

_ABSENT: Any = object()
_KINDS = {bool: "true or false", int: "a whole number", float: "a decimal", str: "text", list: "a list", dict: "a map"}


def differences(wanted: list[Any], got: list[Any]) -> Iterator[str]:
    """Yields `-` lines for missing records and `+` lines for unexpected ones, or nothing if the lists are equal."""
    left, right = list(map(_spelled, wanted)), list(map(_spelled, got))
    if left == right:
        return
    for change, start, stop, got_start, got_stop in difflib.SequenceMatcher(None, left, right, False).get_opcodes():
        if change == "equal":
            same = [f"  {line}" for line in left[start:stop]]
            if len(same) > 3:
                same[1:-1] = [f"  ... {len(same) - 2} more as expected"]
            yield from same
            continue
        for old, new in itertools.zip_longest(range(start, stop), range(got_start, got_stop)):
            if old is not None:
                yield f"- {left[old]}"
            if new is not None:
                yield f"+ {right[new]}"
            if old is not None and new is not None:
                yield from (f"    {line}" for line in _fields(wanted[old], got[new], ()))
    if sorted(left) == sorted(right):
        yield "these are the expected records, in another order"


def _spelled(value: Any) -> str:
    return "nothing" if value is _ABSENT else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _fields(wanted: Any, got: Any, path: Path) -> Iterator[str]:
    if isinstance(wanted, dict) and isinstance(got, dict):
        for key in {**wanted, **got}:
            yield from _fields(wanted.get(key, _ABSENT), got.get(key, _ABSENT), (*path, raw(key)))
    elif isinstance(wanted, list) and isinstance(got, list):
        for index, pair in enumerate(itertools.zip_longest(wanted, got, fillvalue=_ABSENT)):
            yield from _fields(*pair, (*path, index))
    elif _spelled(wanted) != _spelled(got):
        retyped = type(wanted) is not type(got)
        expected, found = (
            _spelled(value)
            + (f" ({_KINDS[type(value)]})" if retyped and {type(wanted), type(got)} <= {*_KINDS} else "")
            for value in (wanted, got)
        )
        yield f"{FieldPath(path)}: expected {expected}, got {found}"
