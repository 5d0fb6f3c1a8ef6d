"""Reading, writing and removing the value at a path. Of repeated keys the last counts, as in Fluent Bit."""

from sidecar.kernel.python.walk import ARRAY, MAP, header, items, kind_of, pack_text, pairs, text
from sidecar.kernel.types import EDITED, REGROUPED, Path, Record


def _child(value: bytes, step: bytes | int | None) -> bytes | None:
    if isinstance(step, bytes) and kind_of(value) == MAP:
        return next((item for key, item in reversed(pairs(value)) if text(key) == step), None)
    if isinstance(step, int) and kind_of(value) == ARRAY:
        return next((item for index, item in enumerate(items(value)) if index == step), None)
    return None


def _in_context(record: Record, path: Path) -> bool:
    context = record.origin.context
    return bool(context and path) and _child(record.body, path[0]) is None and _child(context, path[0]) is not None


def read(record: Record, path: Path) -> bytes | None:
    if path and path[0] is None:
        if len(path) == 1:
            return pack_text(record.origin.tag)
        parts = record.origin.tag.split(b".")
        return pack_text(parts[path[1]]) if isinstance(path[1], int) and path[1] < len(parts) else None
    if not record.body:
        return None
    value: bytes | None = record.origin.context if _in_context(record, path) else record.body
    for step in path:
        value = _child(value, step) if value else None
    return value


def _splice(value: bytes, path: Path, new: bytes | None) -> bytes | None:
    """`value` with `new` at `path`, or without the path if `new` is None. None if the path cannot be followed."""
    step, rest = path[0], path[1:]
    if isinstance(step, bytes) and kind_of(value) == MAP:
        kind, members = MAP, pairs(value)
        found = [index for index, (key, _) in enumerate(members) if text(key) == step]
        if not found and new is not None:
            found = [len(members)]
            members.append((pack_text(step), header(MAP, 0)))
    elif isinstance(step, int) and kind_of(value) == ARRAY:
        kind, members = ARRAY, [(b"", item) for item in items(value)]
        found = [step] if step < len(members) else []
    else:
        return None
    if not found:
        return None
    if new is None and not rest:
        gone = set(found)
        members = [member for index, member in enumerate(members) if index not in gone]
    else:
        key, old = members[found[-1]]
        inner = _splice(old, rest, new) if rest else new
        if inner is None:
            return None
        members[found[-1]] = key, inner
    return header(kind, len(members)) + b"".join(key + item for key, item in members)


def edit(record: Record, path: Path, new: bytes | None) -> Record | None:
    """Set a path, making the maps that lead to it, or remove it. None if that is impossible or there is nothing to."""
    if not path or not record.body:
        return None
    if _in_context(record, path):
        context = _splice(record.origin.context, path, new)
        if context is None:
            return None
        return record._replace(origin=record.origin._replace(context=context), flags=record.flags | REGROUPED)
    body = _splice(record.body, path, new)
    return None if body is None else record._replace(body=body, flags=record.flags | EDITED)
