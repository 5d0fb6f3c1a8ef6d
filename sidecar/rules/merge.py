"""The `merge` strategies of `aggregate`. Values are kept as msgpack where possible, so that their size is known."""

import itertools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgpack

from sidecar import kernel
from sidecar.chunk import Chunk, Record, array_header, instant_ns, map_header, pack, pack_text, raw, unpack
from sidecar.kernel.types import KINDS, ONLY_LAST, Path

Strategy = Literal[
    "discard",
    "retain",
    "sum",
    "max",
    "min",
    "array",
    "concat",
    "concat_newline",
    "concat_raw",
    "shortest_array",
    "longest_array",
    "flat_unique",
]
LISTING = ("array", "flat_unique", "concat")  # the strategies that can put values into an array
_JOINERS = {"concat": b" ", "concat_newline": b"\n", "concat_raw": b""}
GROWING = frozenset([*LISTING, *_JOINERS])  # the strategies whose value grows with each record
_FIELD_BYTES, _UNIQUE_BYTES = 240, 120  # CPython's own overhead
MOST_GROWTH = 256  # bytes of memory for each byte of a record, which may be all new fields of two bytes each
_MAX_LAYOUT_BYTES, _MAX_LAYOUT_DEPTH = 4096, 16  # the records of a larger or deeper tree are merged one by one
_NULL = 1 << KINDS.index("null")
_SAMPLES = dict(enumerate([False, 0, "", b"", msgpack.Timestamp(0), [], {}], KINDS.index("a boolean")))  # by kind


def _elements(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [value]


class _Field:
    __slots__ = ("count", "data", "is_text", "other", "strategy")

    def __init__(self, strategy: str) -> None:
        self.strategy = strategy
        self.data = bytearray()  # a packed value, packed elements or joined text
        self.count = 0  # values taken, or elements in `data`
        self.is_text = False
        self.other: Any = None  # a running number, a length, a set, or a timestamp's last value

    @property
    def memory_bytes(self) -> int:
        size = len(self.data)
        spare = size >> 3  # A bytearray allocates up to an eighth more than it holds.
        unique = size + self.count * _UNIQUE_BYTES if self.strategy == "flat_unique" else 0
        return size + spare + unique

    def takes(self, value: object) -> bool:
        """Whether the value is of a type that the strategy can combine with those before it."""
        match self.strategy:
            case "timestamp":
                return instant_ns(value) is not None
            case "sum" | "max" | "min":
                return type(value) in (int, float)
            case "shortest_array" | "longest_array":
                return isinstance(value, list)
            case "concat" if not self.is_text:
                return self.other is not None or isinstance(value, list | str)
            case "concat" | "concat_newline" | "concat_raw":
                return isinstance(value, str)
        return True

    def add(self, value: Any) -> None:
        first = self.other is None
        match self.strategy:
            case "discard" | "retain":
                if not self.data or (self.strategy == "retain" and value is not None):
                    self.data = bytearray(pack(value))
            case "timestamp":
                self.data = self.data or bytearray(pack(value))
                self.other = None if not self.count else value
                self.count += 1
            case "sum" | "max" | "min":
                combine: Any = {"sum": sum, "max": max, "min": min}[self.strategy]
                total = value if first else combine((self.other, value))
                self.other = total if -(2**63) <= total < 2**64 else float(total)
            case "shortest_array" | "longest_array":
                if first or (len(value) < self.other if self.strategy == "shortest_array" else len(value) > self.other):
                    self.data, self.other = bytearray(pack(value)), len(value)
            case "array":
                self._extend([value])
            case "flat_unique":
                self.other = self.other or set()
                for item in _elements(value):
                    if (packed := pack(item)) not in self.other:
                        self.other.add(packed)
                        self._extend([item])
            case "concat" if not self.is_text and (isinstance(value, list) or not first):
                self.other = True
                self._extend(value if isinstance(value, list) else [value])
            case "concat" | "concat_newline" | "concat_raw":
                self.data += raw(value) if first else _JOINERS[self.strategy] + raw(value)
                self.other = self.is_text = True

    def add_all(self, values: list[Any]) -> None:
        """As `add` for each value, once the field has its first. Each must be null, or of a type that it takes."""
        if None in values and (self.strategy == "retain" or not self.takes(None)):
            values = [value for value in values if value is not None]
        if not values:
            return
        match self.strategy:
            case "retain" | "timestamp":
                values = values[-1:]
            case "max" | "min":
                values = [(max if self.strategy == "max" else min)(self.other, *values)]
            case "sum":
                totals = list(itertools.accumulate([0, self.other, *values]))
                if min(totals) >= -(2**63) and max(totals) < 2**64:
                    self.other, values = totals[-1], []
            case "array":
                self._extend(values)
                values = []
            case "flat_unique" if set(map(type, values)) == {str}:
                values = list(dict.fromkeys(values))
            case _ if self.is_text:
                values = [_JOINERS[self.strategy].decode().join(values)]
        for value in values:
            self.add(value)

    def _extend(self, items: list[Any]) -> None:
        self.data += pack(items[0]) if len(items) == 1 else pack(items).removeprefix(array_header(len(items)))
        self.count += len(items)

    def packed(self) -> bytes:
        if self.strategy in ("sum", "max", "min"):
            return pack(self.other)
        if self.is_text:
            return pack_text(bytes(self.data))
        return (array_header(self.count) if self.strategy in LISTING else b"") + self.data

    def packed_end(self) -> bytes:
        return pack(self.other)


_Tree = dict[Any, "_Field | _Tree"]
_Part = bytes | Callable[[], bytes]  # of a packed record: what never changes, or what gives a field's present value

_UNDECIDED = _Field("discard")  # a field that has only been null, so that it is not yet known if the default suits it
_UNDECIDED.add(None)


def _dotted(path: Path) -> bytes:
    return b".".join(step for step in path if isinstance(step, bytes))


class Merged:
    """Merges records field by field. By default, a field keeps its first value."""

    __slots__ = ("_default", "_layout", "_parts", "_strategies", "_tree", "data_bytes", "memory_bytes")

    def __init__(self, strategies: Mapping[Path, str], default: str | None = None) -> None:
        self._strategies, self._default = strategies, default
        self._tree: _Tree = {}
        self._layout: tuple[bytes, list[_Field]] | None = None  # for `kernel.gather`, with the fields that it wants
        self._parts: list[_Part] | None = None  # only a small record with a layout keeps them
        self.data_bytes = 0  # of names and values, as they would leave
        self.memory_bytes = 0

    def takes(self, record: dict[Any, Any]) -> bool:
        """Whether every value has a type that its strategy can combine. Nulls never count as the wrong type."""
        return self._fits(self._tree, record, (), record)

    def add(self, record: dict[Any, Any]) -> bool:
        """Merges the record in. Returns False if a value of the wrong type was left out."""
        return self._merge(self._tree, record, (), record)

    def add_fitting(self, chunk: Chunk, indexes: list[int], max_bytes: int) -> int:
        """Merges the first of these records field by field, without decoding the rest, and returns how many.

        It stops at one that has a new field or a value of the wrong type, or that might add more than `max_bytes`.
        """
        if self._layout is None:
            wanted: list[_Field] = []
            layout = pack(_layout(self._tree, wanted, _MAX_LAYOUT_DEPTH))
            if len(layout) > _MAX_LAYOUT_BYTES:
                layout, wanted = b"", []
            self._layout = layout, wanted
        layout, wanted = self._layout
        if not layout:
            return 0
        count, columns = kernel.gather(chunk, indexes, layout, max_bytes // 2)  # a float may double when it is repacked
        for field, values in zip(wanted, unpack(columns), strict=True):
            data_bytes, memory_bytes = len(field.data), field.memory_bytes
            field.add_all(values)
            self.data_bytes += len(field.data) - data_bytes
            self.memory_bytes += field.memory_bytes - memory_bytes
        return count

    def _fits(self, tree: _Tree, record: dict[Any, Any], path: Path, root: dict[Any, Any]) -> bool:
        for key, value in record.items():
            here = (*path, raw(str(key)))
            node = tree.get(key, _UNDECIDED)
            node = self._node(here, value, root) if node is _UNDECIDED else node
            if isinstance(node, dict):
                fits = isinstance(value, dict) and self._fits(node, value, here, root)
            else:
                fits = node.takes(value)
            if not fits and value is not None:
                return False
        return True

    def _merge(self, tree: _Tree, record: dict[Any, Any], path: Path, root: dict[Any, Any]) -> bool:
        whole = True
        for key, value in record.items():
            name = raw(str(key))
            here = (*path, name)
            node = tree.get(key, _UNDECIDED)
            if is_new := node is _UNDECIDED:
                node = self._node(here, value, root)
            if not (isinstance(value, dict) if isinstance(node, dict) else node.takes(value)):
                whole &= value is None
                continue
            if isinstance(node, dict):
                whole &= self._merge(node, value, here, root)
            elif node is not _UNDECIDED:
                data_bytes, memory_bytes = len(node.data), node.memory_bytes
                node.add(value)
                self.data_bytes += len(node.data) - data_bytes
                self.memory_bytes += node.memory_bytes - memory_bytes
            if is_new:
                if key not in tree:
                    self.data_bytes += len(name)
                    self.memory_bytes += _FIELD_BYTES + sys.getsizeof(key)
                tree[key] = node
                if self._layout and self._layout[0]:  # one that was too large stays so
                    self._layout = self._parts = None
        return whole

    def _flat_strategy(self, path: Path, root: dict[Any, Any]) -> str | None:
        """The strategy for `a.b` is also for a flat key "a.b", if the record has nothing nested there."""
        if not any(isinstance(step, bytes) and b"." in step for step in path):
            return None
        for wanted, strategy in self._strategies.items():
            if _dotted(wanted) == _dotted(path) and any(
                flat == path for flat, _ in Chunk([Record(pack(root))]).flat_paths(wanted)
            ):
                return strategy
        return None

    def _node(self, path: Path, value: object, root: dict[Any, Any]) -> _Field | _Tree:
        if strategy := self._strategies.get(path) or self._flat_strategy(path, root):
            return _Field(strategy)
        if isinstance(value, dict):
            return {}
        if self._default in (None, "sum") and instant_ns(value) is not None:
            return _Field("timestamp")
        if (field := _Field(self._default or "discard")).takes(value):
            return field
        return _UNDECIDED if value is None else _Field("discard")

    def packed(self) -> bytes:
        """The state folder asks for this after each chunk."""
        if (parts := self._parts) is None:
            parts = _parts(self._tree)
            if self._layout and self._layout[0] and self.data_bytes <= _MAX_LAYOUT_BYTES and _has_ends(self._tree):
                parts = self._parts = _compacted(parts)
        return b"".join([part if isinstance(part, bytes) else part() for part in parts])


def _layout(tree: _Tree, wanted: list[_Field], room: int) -> dict[str, Any]:
    """The layout of the records that add no field to the tree. The fields that they can change go to `wanted`."""
    layout: dict[str, Any] = {}
    for key, node in tree.items():
        if not isinstance(key, str) or not room:
            continue
        if isinstance(node, dict):
            layout[key] = _layout(node, wanted, room - 1)
        elif node is _UNDECIDED:
            layout[key] = _NULL
            wanted.append(node)
        elif node.strategy == "discard":
            layout[key] = 0
        else:
            kinds = _NULL + sum(1 << kind for kind, sample in _SAMPLES.items() if node.takes(sample))
            layout[key] = kinds + (ONLY_LAST if node.strategy in ("retain", "timestamp") else 0)
            wanted.append(node)
    return layout


def _parts(tree: _Tree) -> list[_Part]:
    members: list[_Part] = []
    count = len(tree)
    for key, node in tree.items():
        members.append(pack_text(key.encode()) if type(key) is str and key.isascii() and len(key) < 32 else pack(key))
        if isinstance(node, dict):
            members += _parts(node)
            continue
        members.append(bytes(node.data) if node.strategy == "discard" else node.packed)
        if node.strategy == "timestamp" and node.other and f"{key}_end" not in tree:
            members += pack(f"{key}_end"), node.packed_end
            count += 1
    return [map_header(count), *members]


def _has_ends(tree: _Tree) -> bool:
    """Whether each timestamp has had a second value, which adds a field."""
    return all(
        _has_ends(node) if isinstance(node, dict) else node.strategy != "timestamp" or node.other
        for node in tree.values()
    )


def _compacted(parts: list[_Part]) -> list[_Part]:
    compacted: list[_Part] = []
    for part in parts:
        if isinstance(part, bytes) and compacted and isinstance(compacted[-1], bytes):
            compacted[-1] += part
        else:
            compacted.append(part)
    return compacted
