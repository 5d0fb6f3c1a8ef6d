"""Finds the fields of a sample that hold the time, and the bulky metadata that shippers add to every record."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from sidecar.chunk import UNREADABLE, Chunk, fields, raw
from sidecar.config.documents import expand
from sidecar.offline.clock import TimeField
from sidecar.options.paths import TargetPath

# These are matched against a path's names, joined by dots. A map called `labels` elsewhere may be a log's own data, and
# the names of the pod, container, namespace and node are what people search by, so none of those match.
_BULKY = re.compile(
    r"(?:.*\.)?(?:kubernetes|k8s)[._]"
    r"(?:(?:(?:pod|namespace|node)[._])?(?:labels?|annotations?)(?:\..+)?"
    r"|(?:pod|namespace)[._]u?id|docker_id|container_(?:id|hash|image_id)|master_url)"
    r"|docker\.container_id"
)
_TIME_NAME = re.compile(r"(?i:time|date|epoch|created|\b(?:t|ts|at)\b|_(?:ts|at)\b)|[a-z]At\b")
_NUMBER = re.compile(r"[-+]?[0-9.]+")
_EPOCH = re.compile(r"[12][0-9]{9}(?:[0-9]{3}){0,3}(?:\.[0-9]+)?")  # in any unit from seconds to nanoseconds
_DEEPEST = 8
_LONGEST_PATH = 400
_MOST_PATHS = 200

Names = tuple[str, ...]


def bulky_fields(chunk: Chunk) -> list[TargetPath]:
    return [path for names in _columns(chunk) if _is_bulky(names) and (path := _path(names))][:_MOST_PATHS]


def time_field(chunk: Chunk) -> TargetPath | None:
    """Of the fields that give most records a time, one that is named like a time wins, and then the most varied."""
    ranks = {}
    for names, values in list(_columns(chunk).items())[:_MOST_PATHS]:
        is_named = bool(_TIME_NAME.search(names[-1]))
        numbers = [text for text in map(str, values) if _NUMBER.fullmatch(text)]
        if 2 * len(numbers) > len(values) and not (is_named and all(map(_EPOCH.fullmatch, numbers))):
            continue
        if path := _path(names):
            trial = TimeField(path)
            times = trial.timed(chunk).times()
            if trial.is_convincing:
                ranks[path] = is_named, len(set(times))
    return max(ranks, key=lambda path: ranks[path], default=None)


def _columns(chunk: Chunk) -> dict[Names, list[Any]]:
    columns = defaultdict(list)
    for record in chunk.records():
        with contextlib.suppress(*UNREADABLE):
            for names, value in _leaves(fields(record), ()):
                columns[names].append(value)
    return columns


def _leaves(members: dict[Any, Any], parents: Names) -> Iterator[tuple[Names, Any]]:
    """A map of metadata counts as one value."""
    for name, value in members.items():
        if isinstance(name, str):
            names = (*parents, name)
            if isinstance(value, dict) and len(parents) < _DEEPEST and not _is_bulky(names):
                yield from _leaves(value, names)
            else:
                yield names, value


def _is_bulky(names: Names) -> bool:
    dotted = ".".join(names)
    return len(dotted) < _LONGEST_PATH and bool(_BULKY.fullmatch(dotted))


def _path(names: Names) -> TargetPath | None:
    """Returns None if a configuration cannot name this field."""
    path = TargetPath(tuple(map(raw, names)))
    with contextlib.suppress(ValueError):
        if str(path).isprintable() and TargetPath.parse(expand(str(path))) == path:
            return path
    return None
