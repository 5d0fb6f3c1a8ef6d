"""Turns batches into the rows of a Parquet file, and back. docs/contributing/formats.md describes the columns.

Whatever takes much space is stored once. So the text and the trace id move out of the record, which keeps a null in
their place, and the time moves out of the envelope.
"""

import functools
import itertools
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgpack
import msgspec
from xxhash import xxh3_64_intdigest

from sidecar.chunk import UNREADABLE, Origin, array_header, pack, show, to_json, unpack
from sidecar.kernel import conventions
from sidecar.state.envelopes import envelope_for
from sidecar.state.retained.batches import Batch, column
from sidecar.times import SECOND, iso_time, text_ns

Fields = dict[str, Any]

_SEVERITY_WORDS = "trace", "debug", "info", "warn", "error", "fatal"  # each stands for four of OTLP's numbers
_SCALES = (
    (conventions.OTLP_SEVERITY_NUMBER, {str(number): number for number in range(1, 25)}),
    *conventions.SEVERITY_SCALES,
)
_EVENT_TIME, _FIXED64 = struct.Struct(">II"), struct.Struct("<q")


class Row(NamedTuple):
    time: int  # in microseconds
    tag: str
    summary_id: str | None
    source: str | None
    severity: str | None
    trace_id: str | None
    text: str | None
    record: bytes
    hidden: bytes | None  # JSON: the index, key and value of each field that a later one with the same key hides
    nanos: int
    counted: int | None
    continues: bool
    batch: bytes  # its segment's id, a space, and its chunk's key
    position: int | None
    form: bytes
    envelope: bytes
    exact: bytes | None  # the record as msgpack, if JSON cannot hold it


class _Form(NamedTuple):
    """How to put a row together again. Many rows share one."""

    listener: str
    origin: tuple[bytes, bytes, bytes, bytes]
    text_key: str | None
    trace_key: str | None
    time_keys: tuple[str, ...]  # the fields that are typed times, and not text
    time_at: int  # where the time was in the envelope, or -1


class _Names(NamedTuple):
    """The conventional names that a record with certain keys may have."""

    text: list[str]
    trace_id: list[str]
    source: list[str]
    severity: list[tuple[str, dict[str, int]]]


def _as_repr_prints_it(digits: str) -> float | None:
    """A search sees a number as Python prints it, and msgspec has its own way with exponents."""
    return number if repr(number := float(digits)) == digits else None


_encode_json, _decode_json = msgspec.json.encode, msgspec.json.decode
_decode_plain_json = msgspec.json.Decoder(float_hook=_as_repr_prints_it).decode
_split_bodies = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_form = msgspec.msgpack.Decoder(_Form).decode


def rows_of(batch: Batch, segment_id: str) -> Iterator[tuple[Row, int]]:
    """Yields each row with the `digest` of its record."""
    packer, prefix = msgpack.Packer(strict_types=True), segment_id.encode() + b" "
    origins = [(Origin(*each), each[0].decode(errors="replace"), _context(each[1])) for each in batch.origins]
    forms: dict[tuple[object, ...], bytes] = {}
    is_entry = envelope_for(batch.listener) == "entry"
    for index, time_ns, summary_id, place, continues, envelope, body in zip(
        column(batch.origin),
        column(batch.time),
        column(batch.id) or [None] * len(batch),
        batch.places(),
        batch.continues or bytes(len(batch)),
        column(batch.envelope),
        bodies_of(batch),
        strict=True,
    ):
        origin, tag, context = origins[index]
        try:
            fields, hidden, body = _fields_in(body, context, packer)
            described, exact = _described(fields), None
            record, time_keys = _exact_json(fields)
        except (*UNREADABLE, AttributeError):
            fields, hidden, exact = {**context, **_approximate(body)}, None, body
            described = _described(fields)
            record, time_keys = _encode_json(fields), ()
        text_key, trace_key, *values = described
        time_at = envelope.find(_packed_time(time_ns, is_entry)) if envelope else -1
        if (form := forms.get(shape := (index, text_key, trace_key, time_keys, time_at))) is None:
            form = forms[shape] = msgspec.msgpack.encode(
                _Form(batch.listener, origin, text_key, trace_key, time_keys, time_at)
            )
        source, severity, trace_id, text = values
        row = Row(
            time_ns // 1000,
            tag,
            None if summary_id is None else f"{summary_id:012x}",
            source,
            severity,
            trace_id,
            text,
            record,
            hidden,
            time_ns % 1000,
            batch.counted,
            bool(continues),
            prefix + place[0] if place else prefix,
            place[1] if place else None,
            form,
            envelope if time_at < 0 else envelope[:time_at] + envelope[time_at + 8 :],
            exact,
        )
        yield row, digest(batch.listener, origin, time_ns, summary_id, envelope, body)


def bodies_of(batch: Batch) -> Iterator[bytes]:
    return map(bytes, _split_bodies(batch.record))


def digest(
    listener: str, origin: Sequence[bytes], time_ns: int, summary_id: int | None, envelope: bytes, body: bytes
) -> int:
    return xxh3_64_intdigest(msgspec.msgpack.encode((listener, origin, time_ns, summary_id, envelope, body)))


class _Repeating(dict[str, Any]):
    """A map with a repeated key. Fluent Bit makes one whenever it merges a line that has its own `time`."""

    pairs: list[tuple[str, Any]]


def _map_of(pairs: list[tuple[str, Any]]) -> Fields:
    if len(fields := dict(pairs)) < len(pairs):
        fields = _Repeating(fields)
        fields.pairs = pairs
    return fields


def _fields_in(body: bytes, context: Fields, packer: Any) -> tuple[Fields, bytes | None, bytes]:
    """The fields of the context and the body, the column `hidden`, and the body as it will come back.

    The packer is strict, so a key that is repeated further down raises TypeError.
    """
    fields = msgpack.unpackb(body, object_pairs_hook=_map_of)
    if type(fields) is dict and context.keys().isdisjoint(fields):
        return context | fields, None, packer.pack(fields)
    own = fields.pairs if type(fields) is _Repeating else list(fields.items())
    fields, hidden = {}, []
    for index, (key, value) in reversed(list(enumerate([*context.items(), *own]))):
        if key in fields:
            hidden.append([index, key, value])
        else:
            fields[key] = value
    if _decode_plain_json(text := _encode_json(hidden)) != hidden:
        raise ValueError("JSON has no such value")
    return dict(reversed(fields.items())), text, packer.pack_map_pairs(own)


def _exact_json(fields: Fields) -> tuple[bytes, tuple[str, ...]]:
    """Also returns the keys of the typed times. Raises ValueError if the JSON would not give the fields back."""
    try:
        if _decode_plain_json(record := _encode_json(fields)) == fields:
            return record, ()
    except TypeError:
        pass
    time_keys = tuple(key for key, value in fields.items() if type(value) is msgpack.Timestamp)
    record = to_json(fields | {key: iso_time(fields[key].to_unix_nano()) for key in time_keys})
    if _with_times(_decode_json(record), time_keys) != fields:
        raise ValueError("JSON has no such value")
    return record, time_keys


def _with_times(fields: Fields, time_keys: Iterable[str]) -> Fields:
    for key in time_keys:
        fields[key] = msgpack.Timestamp.from_unix_nano(text_ns(fields[key].encode()) or 0)
    return fields


def _approximate(body: bytes) -> Fields:
    """The fields as `recall` prints them."""
    try:
        return dict(_decode_json(to_json(unpack(body)).decode(errors="replace"), type=dict))
    except UNREADABLE:
        return {"unreadable": show(body, len(body))}


@functools.lru_cache(maxsize=256)
def _context(packed: bytes) -> Fields:
    return _approximate(packed) if packed else {}


def _packed_time(time_ns: int, is_entry: bool) -> bytes:
    return _EVENT_TIME.pack(time_ns // SECOND % 2**32, time_ns % SECOND) if is_entry else _FIXED64.pack(time_ns)


def _described(fields: Fields) -> tuple[str | None, ...]:
    """The keys of the text and the trace id, whose fields become None. Then the source, severity, trace id and text."""
    names = _names_among(tuple(fields))
    text_key = trace_key = source = severity = trace_id = text = None
    for name in names.source:
        if type(value := _value_at(fields, name)) is str and value:
            source = value
            break
    for name, scale in names.severity:
        if type(value := _value_at(fields, name)) in (str, int) and (number := scale.get(str(value).lower())):
            severity = _SEVERITY_WORDS[(number - 1) // 4]
            break
    for name in names.trace_id:
        if type(value := _value_at(fields, name)) is str and value:
            trace_id = value
            if name in fields:
                trace_key, fields[name] = name, None
            break
    for name in names.text:
        if type(value := fields.get(name)) is str and value:
            text_key, text, fields[name] = name, value, None
            break
    return text_key, trace_key, source, severity, trace_id, text


@functools.lru_cache(maxsize=256)
def _names_among(keys: tuple[str, ...]) -> _Names:
    starts = {key.partition(".")[0] for key in keys}

    def possible(names: Iterable[str]) -> list[str]:
        return [name for name in names if name.partition(".")[0] in starts]

    severity = [(name, scale) for names, scale in _SCALES for name in possible(names)]
    return _Names(
        possible(conventions.TEXT), possible(conventions.TRACE_ID), possible(conventions.SOURCE_NAME), severity
    )


def _value_at(fields: Fields, name: str) -> Any:
    """A dot stands for a nested field, or is part of a key."""
    if name in fields:
        return fields[name]
    dot = 0
    while (dot := name.find(".", dot + 1)) > 0:
        if type(inner := fields.get(name[:dot])) is dict and (value := _value_at(inner, name[dot + 1 :])) is not None:
            return value
    return None


def batches_of(rows: Iterable[Row], tenant: str, skip_segments: Collection[str] = ()) -> Iterator[Batch]:
    """The records keep their order, so a batch ends wherever something that all of its records must share changes."""
    if skip_segments:
        rows = (row for row in rows if row.batch.partition(b" ")[0].decode() not in skip_segments)
    runs = itertools.groupby(rows, lambda row: (_form(row.form).listener, row.counted, row.summary_id is None))
    for (listener, counted, _), run in runs:
        yield _batch(list(run), tenant, listener, counted)


@functools.lru_cache(maxsize=1024)
def _form(packed: bytes) -> _Form:
    return _decode_form(packed)


def _batch(rows: list[Row], tenant: str, listener: str, counted: int | None) -> Batch:
    packer, is_entry = msgpack.Packer(), envelope_for(listener) == "entry"
    origins: dict[tuple[bytes, bytes, bytes, bytes], int] = {}
    indexes, times, envelopes, bodies = [], [], [], []
    for row in rows:
        form, time_ns, envelope = _form(row.form), row.time * 1000 + row.nanos, row.envelope
        if form.time_at >= 0:
            envelope = envelope[: form.time_at] + _packed_time(time_ns, is_entry) + envelope[form.time_at :]
        indexes.append(origins.setdefault(form.origin, len(origins)))
        times.append(time_ns)
        envelopes.append(envelope)
        bodies.append(row.exact or _body(row, form, packer))
    continues = bytes(row.continues for row in rows)
    return Batch(
        tenant=tenant,
        listener=listener,
        chunk=b"",
        counted=counted,
        origins=list(origins),
        origin=msgspec.Raw(pack(indexes)),
        time=msgspec.Raw(pack(times)),
        id=msgspec.Raw(pack([int(row.summary_id, 16) for row in rows if row.summary_id])),
        position=msgspec.Raw(pack([None] * len(rows))),
        envelope=msgspec.Raw(pack(envelopes)),
        record=msgspec.Raw(b"".join([array_header(len(rows)), *bodies])),
        continues=continues if 1 in continues else b"",
        joined=[None if row.position is None else (row.batch.partition(b" ")[2], row.position) for row in rows],
    )


def _body(row: Row, form: _Form, packer: Any) -> bytes:
    fields: Fields = _decode_json(row.record)
    if form.text_key:
        fields[form.text_key] = row.text
    if form.trace_key:
        fields[form.trace_key] = row.trace_id
    pairs = list(_with_times(fields, form.time_keys).items())
    if row.hidden:
        for index, key, value in reversed(_decode_json(row.hidden)):
            pairs.insert(index, (key, value))
    body: bytes = packer.pack_map_pairs(pairs[len(_context(form.origin[1])) :])
    return body
