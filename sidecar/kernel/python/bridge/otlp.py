"""OTLP's logs, to and from flat records. The flat names are those that Vector's `opentelemetry` source gives."""

import re
import struct
from collections.abc import Callable
from functools import partial

import msgpack

from sidecar.kernel import conventions
from sidecar.kernel.python.bridge import values
from sidecar.kernel.python.bridge.values import Members, T, add, field, members, take, take_map, varint, within
from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.values import walk
from sidecar.kernel.types import Origin, Record
from sidecar.peers import otlp_pb2

# The fields under `kubernetes`, as Fluent Bit, Fluentd and Vector name them. A map's members follow a closing dot.
KUBERNETES = {
    **dict.fromkeys([b"namespace_name", b"pod_namespace"], b"k8s.namespace.name"),
    b"pod_name": b"k8s.pod.name",
    **dict.fromkeys([b"pod_id", b"pod_uid"], b"k8s.pod.uid"),
    b"pod_ip": b"k8s.pod.ip",
    b"container_name": b"k8s.container.name",
    **dict.fromkeys([b"host", b"pod_node_name"], b"k8s.node.name"),
    **dict.fromkeys([b"docker_id", b"container_id"], b"container.id"),
    b"container_image": b"container.image.name",
    **dict.fromkeys([b"labels", b"pod_labels"], b"k8s.pod.label."),
    **dict.fromkeys([b"annotations", b"pod_annotations"], b"k8s.pod.annotation."),
    b"namespace_labels": b"k8s.namespace.label.",
    b"node_labels": b"k8s.node.label.",
}


class _Values(values.Values):
    def text(self, text: bytes) -> bytes:
        """Most receivers refuse a whole request for one string that is not UTF-8."""
        return field(1 if values.is_utf8(text) else self.binary, text)

    def time(self, time_ns: int) -> bytes:
        return field(1, values.time_text(time_ns))


_VALUES = _Values(flag=2, whole=3, real=4, array=5, map=6, binary=7, null=b"")


def _shared_fields(origin: Origin) -> Members:
    context = members(origin.context)
    resource, scope = take_map(context, b"resource"), members(take_map(context, b"scope"))
    if url := otlp_pb2.ScopeLogs.FromString(origin.subgroup).schema_url:
        scope.append((b"schema_url", walk.pack_text(url)))
    found = [(b"resources", resource)] if members(resource) else []
    if scope:
        found.append((b"scope", walk.pack_members(scope)))
    if url := otlp_pb2.ResourceLogs.FromString(origin.group).schema_url:
        found.append((b"resource_schema_url", walk.pack_text(url)))
    return found


def flatten_otlp(chunk: Chunk, body_name: bytes, max_bytes: int) -> Chunk:
    """The body gets the name that the next hop's own OTLP input would give it."""
    records, size_bytes = [], 0
    for record in chunk.records():
        found = [(body_name if name == b"body" else name, value) for name, value in members(record.body)]
        log = otlp_pb2.Log.FromString(otlp_pb2.ScopeLogs.FromString(record.source).log_records[0])
        counts = (b"flags", log.flags), (b"dropped_attributes_count", log.dropped_attributes_count)
        found += [(name, msgpack.packb(count)) for name, count in counts if count]
        if 0 < log.observed_time_unix_nano < 2**63:
            found.append((b"observed_timestamp", values.pack_instant(log.observed_time_unix_nano)))
        body = walk.pack_members(found + _shared_fields(record.origin))
        size_bytes = within(size_bytes + len(body), max_bytes)
        records.append(Record(body, record.time_ns, b"", Origin(record.origin.tag)))
    return Chunk(records)


def _text(value: bytes) -> bytes | None:
    return text if (text := values.content(value)) and values.is_utf8(text) else None


def _between(least: int, most: int, value: bytes) -> int | None:
    return whole if (whole := values.integer(value)) is not None and least <= whole <= most else None


def _id(digits: int, value: bytes) -> bytes | None:
    text = values.content(value) or b""
    return bytes.fromhex(text.decode()) if re.fullmatch(b"[0-9a-fA-F]{%d}" % digits, text) else None


def _since_1970(value: bytes) -> int | None:
    return time_ns if (time_ns := values.instant(value)) and time_ns > 0 else None


def _find(found: Members, names: tuple[str, ...], read: Callable[[bytes], T | None]) -> tuple[int | None, T] | None:
    """What `read` makes of the first of these fields that it accepts, after the member's index unless it is nested."""
    for name in names:
        key, (outer, _, inner) = name.encode(), name.encode().partition(b".")
        for index, (each, value) in enumerate(found):
            if each == key and (result := read(value)) is not None:
                return index, result
            if inner and each == outer and (nested := _find(members(value), (inner.decode(),), read)):
                return None, nested[1]
    return None


def _pick(found: Members, names: tuple[str, ...], read: Callable[[bytes], T | None]) -> T | None:
    """As `take`, but it also reads a nested field, which stays where it is."""
    index, result = _find(found, names, read) or (None, None)
    if index is not None:
        del found[index]
    return result


def _on_scale(scale: dict[str, int], value: bytes) -> int | None:
    if (whole := values.integer(value)) is not None:
        return scale.get(str(whole))
    return scale.get((_text(value) or b"").lower().decode())


def _severity(found: Members) -> int | None:
    for names, scale in conventions.SEVERITY_SCALES:
        if level := _find(found, names, partial(_on_scale, scale)):
            return level[1]
    return None


def _body(found: Members) -> bytes | None:
    """Text comes before any other value, since `log` may be empty, or a map about the logger, beside a `message`."""
    text = _pick(found, conventions.TEXT, lambda value: value if values.content(value) else None)
    return text or _pick(found, conventions.TEXT, lambda value: value)


def _log(found: Members, time_ns: int, tag: bytes) -> bytes:
    out = struct.pack("<BQ", 1 << 3 | 1, max(time_ns, 0))
    if number := _pick(found, conventions.OTLP_SEVERITY_NUMBER, partial(_between, 1, 24)) or _severity(found):
        out += varint(2, number)
    if text := _pick(found, conventions.LEVEL, _text):
        out += field(3, text)
    if trace_id := _pick(found, conventions.TRACE_ID, partial(_id, 32)):
        out += field(9, trace_id)
        if (flags := take(found, [b"trace_flags", b"flags"], partial(_between, 0, 2**32 - 1))) is not None:
            out += struct.pack("<BI", 8 << 3 | 5, flags)
    if span_id := _pick(found, conventions.SPAN_ID, partial(_id, 16)):
        out += field(10, span_id)
    if observed_ns := take(found, [b"observed_timestamp"], _since_1970):
        out += struct.pack("<BQ", 11 << 3 | 1, observed_ns)
    if dropped := take(found, [b"dropped_attributes_count"], partial(_between, 0, 2**32 - 1)):
        out += varint(7, dropped)

    body, nested = _body(found), take_map(found, b"attributes")
    attributes = members(nested)
    if body is not None:
        out += field(5, _VALUES.value(body))
        is_clash = attributes and not {name for name, _ in attributes}.isdisjoint(name for name, _ in found)
        attributes = [*found, (b"attributes", nested)] if is_clash else attributes + found
    else:
        if summary := take_map(found, b"dedup"):
            attributes.append((b"dedup", summary))
        if found:
            out += field(5, field(_VALUES.map, _VALUES.pairs(1, found)))
    if tag:
        add(attributes, b"fluent.tag", walk.pack_text(tag))
    return out + _VALUES.pairs(6, attributes)


def _resource(resources: bytes, kubernetes: bytes) -> bytes:
    found = members(resources)
    taken = {name for name, _ in found}
    for name, value in members(kubernetes):
        known, other = KUBERNETES.get(name, b"."), b"kubernetes." + name
        if known in taken or known == b"." or known.endswith(b".") != values.is_map(value):
            found.append((other, value))
        elif known.endswith(b"."):
            found += [(known + label, item) for label, item in members(value)]
        else:
            found.append((known, value))
            taken.add(known)
    return _VALUES.pairs(1, found)


def _scope_logs(scope: bytes, logs: bytes) -> bytes:
    found = members(scope)
    name, version, url = (take(found, [name], _text) for name in (b"name", b"version", b"schema_url"))
    head = (field(1, name) if name else b"") + (field(2, version) if version else b"")
    attributes = members(take_map(found, b"attributes"))
    return field(1, head + _VALUES.pairs(3, attributes + found)) + logs + (field(3, url) if url else b"")


def write_otlp(chunk: Chunk, now_ns: int, max_bytes: int) -> bytes:
    """An export, in which the records of one resource and scope are together, in their order."""
    groups: dict[tuple[bytes, bytes, bytes, bytes], bytearray] = {}
    size_bytes, out = 0, bytearray()
    for record in chunk.records():
        found = members(record.body)
        maps = take_map(found, b"resources"), take_map(found, b"kubernetes"), take_map(found, b"scope")
        url = take(found, [b"resource_schema_url"], _text) or b""
        log = field(2, _log(found, now_ns if record.time_ns is None else record.time_ns, record.origin.tag))
        size_bytes = within(size_bytes + len(log), max_bytes)
        groups.setdefault((*maps, url), bytearray()).extend(log)
    for (resources, kubernetes, scope, url), logs in groups.items():
        parts = field(1, _resource(resources, kubernetes)) + field(2, _scope_logs(scope, bytes(logs)))
        out += field(1, parts + (field(3, url) if url else b""))
        within(len(out), max_bytes)
    return bytes(out)
