"""Reads, writes and removes the value at a path. If a map repeats a key, the last one counts, as in Fluent Bit.

A path that finds nothing nested may find a flat key: `a.b.c` is also `a["b.c"]`, `["a.b"].c` and `["a.b.c"]`, in that
order. An edit reaches every one of those that a record has, and every repeat of a key, so no old value is left.
"""

import contextlib
import io
from collections.abc import Sequence

import msgpack

from sidecar.kernel.python.values.walk import ARRAY, MAP, header, items, kind_of, pack_text, pairs, text
from sidecar.kernel.types import EDITED, REGROUPED, Path, Record


def _child(value: bytes | None, step: bytes | int | None) -> bytes | None:
    # Most of the keys that we try are absent, and a search for their bytes is much faster than a walk.
    if value and isinstance(step, bytes) and step in value and kind_of(value) == MAP:
        return next((item for key, item in reversed(pairs(value)) if text(key) == step), None)
    if value and isinstance(step, int) and kind_of(value) == ARRAY:
        return next((item for index, item in enumerate(items(value)) if index == step), None)
    return None


def member(map: bytes, name: bytes) -> bytes | None:
    """Return the value of a map's member, as msgpack."""
    return _child(map, name)


def _read_nested(record: Record, path: Path) -> bytes | None:
    if path and path[0] is None:
        if len(path) == 1:
            return pack_text(record.origin.tag)
        parts = record.origin.tag.split(b".")
        return pack_text(parts[path[1]]) if isinstance(path[1], int) and path[1] < len(parts) else None
    if not record.body or not path:
        return record.body or None
    value = _child(record.body, path[0]) or _child(record.origin.context, path[0])
    for step in path[1:]:
        value = _child(value, step)
    return value


def find(values: Sequence[bytes], path: Path) -> tuple[Path, bytes] | None:
    """Return the path as the record spells it, and the value there. A key in one of `values` hides it in later ones."""
    step = path[0]
    for taken in range(1, len(path) + 1):
        child = None
        for value in values:
            child = child or _child(value, step)
        if child:
            if taken == len(path):
                return (step,), child
            if below := find([child], path[taken:]):
                return (step, *below[0]), below[1]
        if taken == len(path) or not isinstance(step, bytes) or not isinstance(following := path[taken], bytes):
            break
        step += b"." + following
    return None


def _find_in(record: Record, path: Path) -> tuple[Path, bytes] | None:
    return find([record.body, record.origin.context], path) if record.body else None


def read(record: Record, path: Path) -> bytes | None:
    if len(path) < 2 or path[0] is None:
        return _read_nested(record, path)
    found = _find_in(record, path)
    return found[1] if found else None


def locate(record: Record, path: Path) -> Path:
    """Return the path with the flat keys that it finds. If it finds none, it stays as it is."""
    found = _find_in(record, path) if len(path) > 1 else None
    return found[0] if found else path


def decode_texts(records: Sequence[Record], path: Path) -> list[bytes]:
    """Find the strings at `path` by decoding the bodies, which is fast. Where the result is empty, use `read`."""
    texts = []
    bodies = b"".join([r.body if 0 < len(r.body) < 65536 else b"\x80" for r in records])  # decoding multiplies size
    with contextlib.suppress(ValueError):  # A body has a key that is not a string, a bin, or an invalid timestamp.
        for value in msgpack.Unpacker(io.BytesIO(bodies if all(path) else b""), raw=True, max_bin_len=0):
            for step in path:
                value = value.get(step) if type(value) is dict else None
            texts.append(value if type(value) is bytes else b"")
    return texts + [b""] * (len(records) - len(texts))


def _steps_spelled(key: bytes | None, path: Path) -> int:
    """How many steps from the start of `path` this key spells, with dots between them. Zero if it spells none."""
    names = []
    for step in path:
        if not isinstance(step, bytes):
            break
        names.append(step)
        if b".".join(names) == key:
            return len(names)
    return 0


def _splice(value: bytes, path: Path, new: bytes | None, may_add: bool) -> bytes | None:
    """Put `new` wherever `path` leads, or remove what is there if `new` is None. Return None if nothing changed."""
    step = path[0]
    if isinstance(step, bytes) and kind_of(value) == MAP:
        kind, members = MAP, pairs(value)
        spelled = [_steps_spelled(text(key), path) for key, _ in members]
        if may_add and 1 not in spelled:
            members.append((pack_text(step), header(MAP, 0)))
            spelled.append(1)
    elif isinstance(step, int) and kind_of(value) == ARRAY:
        kind, members = ARRAY, [(b"", item) for item in items(value)]
        spelled = [int(index == step) for index in range(len(members))]
    else:
        return None
    out, has_changed = [], False
    for (key, old), taken in zip(members, spelled, strict=True):
        if taken == len(path):
            has_changed = True
            if new is not None:
                out.append(key + new)
        elif taken and (inner := _splice(old, path[taken:], new, may_add and taken == 1)):
            has_changed = True
            may_add |= taken == 1 and new is not None  # a later repeat of the key is the one that is read
            out.append(key + inner)
        else:
            out.append(key + old)
    return header(kind, len(out)) + b"".join(out) if has_changed else None


def edit(record: Record, path: Path, new: bytes | None) -> Record | None:
    """Set `path`, creating any missing maps, or remove it if `new` is None. Return None if nothing was edited."""
    if not path or not record.body:
        return None
    origin = record.origin
    body = _splice(record.body, path, new, may_add=False)
    context = _splice(origin.context, path, new, may_add=False) if origin.context else None
    if new is not None and not (body or context):
        if _child(origin.context, path[0]) and not _child(record.body, path[0]):
            context = _splice(origin.context, path, new, may_add=True)
        else:
            body = _splice(record.body, path, new, may_add=True)
    if body:
        record = record._replace(body=body, flags=record.flags | EDITED)
    if context:
        record = record._replace(origin=origin._replace(context=context), flags=record.flags | REGROUPED)
    return record if body or context else None
