"""Finds the bulky metadata that shippers add to every record, and measures what removing it would save."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from sidecar.chunk import UNREADABLE, Chunk, json_line, raw
from sidecar.config.convert import convert
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.offline.replay import Replay
from sidecar.offline.suggest.profile import can_be_written
from sidecar.options.paths import FieldPath, TargetPath

METADATA = "metadata"  # the candidate's name

# These are matched against a path's names, joined by dots. A map called `labels` elsewhere may be a log's own data, and
# the names of the pod, container, namespace and node are what people search by, so none of those match.
_BULKY = re.compile(
    r"(?:.*\.)?(?:kubernetes|k8s)[._]"
    r"(?:(?:(?:pod|namespace|node)[._])?(?:labels?|annotations?)(?:\..+)?"
    r"|(?:pod|namespace)[._]u?id|docker_id|container_(?:id|hash|image_id)|master_url)"
    r"|docker\.container_id"
)
_DEEPEST, _MOST_PATHS = 4, 200
_WORTHWHILE = 0.01  # the share of all bytes that a field must take


class Removal(NamedTuple):
    shares: dict[TargetPath, float]  # of all bytes, for each field, with the largest first
    saved: float

    @property
    def rule(self) -> dict[str, Any]:
        return {"type": "remove", "fields": list(map(str, self.shares))}


def find_removal(chunks: list[Chunk], decoded: list[dict[Any, Any]], needed: FieldPath | None) -> Removal | None:
    """`decoded` is some of the records, to find the fields in. `needed` is a field that must stay."""
    found = list(dict.fromkeys(path for record in decoded for path in _bulky(record, ())))[:_MOST_PATHS]
    paths = [TargetPath(tuple(map(raw, names))) for names in found]
    paths = [path for path in paths if can_be_written(path) and not (needed and path.overlaps(needed))]
    if not paths:
        return None
    total = json_bytes(chunks)
    shares = {path: _field_bytes(chunks, path) / total for path in paths}
    shares = {path: shares[path] for path in sorted(paths, key=lambda p: -shares[p]) if shares[path] >= _WORTHWHILE}
    if not shares:
        return None
    return Removal(shares, saved_share([Removal(shares, 0).rule], chunks))


def saved_share(rules: list[dict[str, Any]], chunks: list[Chunk]) -> float:
    """Runs the rules, and compares the records in and out as compact JSON, so that spacing is no saving."""
    replay = Replay(convert({"tenants": {DEFAULT_TENANT: {"rules": rules}}}, Config))
    out_bytes = sum(json_bytes(replay.feed(chunk)) for chunk in chunks) + json_bytes(replay.finish())
    return 1 - out_bytes / json_bytes(chunks)


def json_bytes(chunks: Iterable[Chunk]) -> int:
    total = 0
    for chunk in chunks:
        for record in chunk.records():
            size = _json_size(record.body) if record.body else len(record.source) - 1
            total += len(json_line(record)) if size is None else size + 1
    return total


def _json_size(value: bytes) -> int | None:
    """Returns None for what this quick way cannot read, such as invalid UTF-8."""
    try:
        return len(msgspec.json.encode(msgspec.msgpack.decode(value)))
    except UNREADABLE:
        return None


def _field_bytes(chunks: list[Chunk], path: TargetPath) -> int:
    name = path.steps[-1]
    assert isinstance(name, bytes)
    values = (value for chunk in chunks for value in chunk.read(path.steps) if value)
    return sum(len(b'"":,' + name) + (_json_size(value) or len(value)) for value in values)


def _bulky(members: dict[Any, Any], names: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for name, value in members.items():
        if not isinstance(name, str):
            continue
        if len(dotted := ".".join((*names, name))) < 400 and _BULKY.fullmatch(dotted):
            yield (*names, name)
        elif isinstance(value, dict) and len(names) < _DEEPEST:
            yield from _bulky(value, (*names, name))
