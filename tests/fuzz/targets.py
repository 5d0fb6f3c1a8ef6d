"""The Python parsers. Each must take any bytes, and either accept them or raise an error meant for a person.

A target is a group of parsers, each with its seeds. The first byte of an input picks the parser.
"""

import contextlib
import functools
import gzip
import importlib.util
import json
import tempfile
from pathlib import Path
from typing import get_args
from unittest import mock

import yaml

from sidecar import kernel
from sidecar.archive.options import parse_fields
from sidecar.chunk import OURS, inverted, pack, pack_text
from sidecar.config.load import load
from sidecar.errors import SidecarError
from sidecar.kernel.types import OPAQUE, Bounds, CondenseSpec, KeySpec
from sidecar.offline.formats import Decoder
from sidecar.options.paths import FieldPath
from sidecar.options.patterns import compile_pattern
from sidecar.options.values import Address, Duration, File, Size
from sidecar.rules import events
from sidecar.rules.condense import vocabulary
from sidecar.rules.normalize import MaskName, masks_for
from sidecar.times import LATEST_NS, BadTime, TimeReader
from sidecar.wire.compression import inflate, method_of
from sidecar.wire.forward import ForwardCodec, Values, frames, string
from sidecar.wire.handshake import ClientHandshake, ServerHandshake
from sidecar.wire.lines import describe
from sidecar.wire.otlp import OtlpCodec
from sidecar.wire.otlp_json import json_to_protobuf
from sidecar.wire.shapes import is_map, read_chunk
from sidecar.wire.vector import VectorCodec
from tests.support import captures
from tests.support.calls import otlp_export, vector_batch
from tests.support.forward import event_time, packb

BOUNDS = Bounds(size_bytes=8192, records=200, depth=64, tag_bytes=40)  # low enough for a fuzzer to reach
_MASKS = masks_for(get_args(MaskName))
_OTHER_DIGITS = bytes.maketrans(b"0123456789", b"1055037042")
_KEYER = kernel.Keyer(KeySpec(ignore=((b"a", b"b"),)))


def _exercise(chunk, codec=None):
    """What a reader accepted can be keyed, shown, edited and written, and none of it goes missing."""
    logs = chunk.take(inverted(chunk.flagged(OPAQUE)))
    try:
        assert len(_KEYER.digest(logs, 0)[0]) == 16 * len(logs)
        assert sum(len(part) for _, part in logs.split((b"a",))) == len(logs)
        for record in logs.timed((b"time",))[0].records():
            json.loads(describe(record, "tenant"))
        edited, _ = logs.write((b"attributes", b"new"), [pack(7)] * len(logs))
        for each in (logs, edited) if codec else ():
            assert len(codec.unpack(codec.pack(each).payload, b"")) == len(logs)
    except SidecarError as error:
        raise AssertionError("it was accepted, and refused later") from error
    return edited


def _in_pieces(data):
    step = 1 + len(data) // 3
    return (data[at : at + step] for at in range(0, len(data), step))


def forward_stream(data):
    values = Values(BOUNDS.size_bytes)
    for piece in _in_pieces(data):
        for whole in values.feed(piece):
            for frame in frames(whole, BOUNDS):
                _exercise(frame.chunk, ForwardCodec())


def ping(data):
    ServerHandshake("key", wants_user=True).check(data, [("user", b"password")])
    raise AssertionError("a PING made without the nonce was accepted")


def helo(data):
    assert b"PING" in ClientHandshake(data, "key", "user", "password").ping


def pong(data):
    ClientHandshake(_HELO, "key", "", "").check(data)
    raise AssertionError("a PONG made without the salt was accepted")


def acknowledgements(data):
    """What a Forward next hop answers, read as `ForwardSender` reads it."""
    for values in Values(BOUNDS.size_bytes).feed(data):
        at = 0
        while at < len(values):
            start, at = at, kernel.skip(values, at)
            if is_map(values, start):
                assert (string(kernel.member(values[start:at], b"ack")) or b"") in data


def process_chunk(data):
    chunk, form = read_chunk(data, b"tag", BOUNDS)
    answer = form.wrap(*kernel.pack_entries(_exercise(chunk), form.shape))
    assert len(read_chunk(answer, b"tag", BOUNDS._replace(size_bytes=2**20, records=10**4))[0]) == len(chunk)


def compressed(data):
    assert len(inflate(data, method_of(data) or "gzip", BOUNDS.size_bytes)) <= BOUNDS.size_bytes


def vector(data):
    _exercise(kernel.read_vector(data, BOUNDS), VectorCodec())


def otlp(data):
    _exercise(kernel.read_otlp(data, b"", BOUNDS), OtlpCodec())


def otlp_json(data):
    otlp(json_to_protobuf(data))


def document(data):
    """Options that name a file are given the document itself, so that no input can reach another path."""
    path = Path(_scratch().name, "config.yaml")
    path.write_bytes(data)
    with mock.patch.object(File, "parse", lambda _: File(path, data)):
        assert load(path).config.listen.enabled()


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory()


def value(data):
    """What is parsed is spelled so that it parses to the same."""
    for kind in (FieldPath, Duration, Size, Address):
        try:
            parsed = kind.parse(data.decode(errors="replace"))
        except ValueError:
            continue
        assert kind.parse(str(parsed)) == parsed


def pattern(data):
    with contextlib.suppress(ValueError):
        compile_pattern(data[:100].decode(errors="replace")).found_in(data)


def masked(data):
    assert len(_MASKS.apply(data)) <= 3 * len(data)


def condensed(data):
    """Each line comes often enough for the Rust kernel to remember its shape, and then with other digits."""
    lines = [each for line in data[:400].split(b"\xff") for each in [line] * 4 + [line.translate(_OTHER_DIGITS)]]
    entries = b"".join(b"\x92\x01\x81\xa3log" + pack_text(line) for line in lines)

    def outcome(own, tokenizer, recognizer):
        condenser = own.Condenser(CondenseSpec(errors=1000, within_ns=10**9), tokenizer, recognizer)
        chunk = own.read_entries(entries, 0, None, b"tag", OURS)[0]
        judged = condenser.admit(chunk, chunk, b"", b"\1" * len(chunk), 0, 1 << 30)[1:]
        return judged, condenser.dump(), condenser.drain(1 << 30, 1 << 30).read((b"dedup",))

    first, *others = (outcome(*each) for each in _kernels())
    assert all(other == first for other in others)


@functools.cache
def _kernels():
    names = [name for name in ("sidecar.kernel.python", "sidecar.kernel._native") if importlib.util.find_spec(name)]
    words = vocabulary.WORDS, vocabulary.STEMS, vocabulary.UNITS
    kernels = map(importlib.import_module, names)
    return [(own, own.Tokenizer(*words), own.Recognizer(*events.condense_table())) for own in kernels]


def file_of(kind, data):
    decoder = Decoder(kind, b"tag", BOUNDS)
    for _, chunk in decoder.chunks("file", _in_pieces(data)):
        edited = _exercise(chunk)
        decoder.encode(chunk)
        decoder.encode(edited)


def archive_time(data):
    for reader in (TimeReader(), TimeReader(unit="ms"), TimeReader(pattern="%d/%b/%Y:%H:%M:%S %z")):
        with contextlib.suppress(BadTime):
            assert abs(reader.read(data.decode(errors="replace"))) <= LATEST_NS


def archive_fields(data):
    """A command line's worth."""
    try:
        fields = parse_fields(data[:500].decode(errors="replace"))
    except ValueError as error:  # the command shows it as a usage error
        raise SidecarError(str(error)) from None
    assert all(field.steps for field in fields)


def _captured(prefix):
    return [captures.capture(name)[:4096] for name in captures.NAMES if name.startswith(prefix)]


def _nested(depth):
    return functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)


_HELO = ServerHandshake("key", wants_user=True).helo
_RECORD = {"a": {"b": [1, -2.5, None, True, "é"]}, "time": "2024-01-02T03:04:05.678+01:00", "log": "x"}
_ENTRIES = [packb(_RECORD), packb([event_time(5), _RECORD]), packb([[[5, {"m": 1}], _RECORD], [6.5, _nested(60)]])]
_LINES = [json.dumps(_RECORD).encode() + b'\n{"n": 1e400, "i": 123456789012345678901234567890}\r\n\nplain\n']
_LOG = {"timeUnixNano": "1", "severityNumber": "SEVERITY_NUMBER_INFO", "traceId": "ab" * 16, "flags": 1}
_ANY = [{"intValue": "1"}, {"doubleValue": 1.5}, {"bytesValue": "AA=="}, {"boolValue": True}, {"stringValue": "x"}]
_PAIRS = [{"key": "a", "value": {"kvlistValue": {"values": [{"key": "b", "value": {"arrayValue": {"values": _ANY}}}]}}}]
_SCOPE = {"scope": {"name": "s"}, "logRecords": [_LOG | {"body": _ANY[0], "attributes": _PAIRS}]}
_EXPORT = {"resourceLogs": [{"resource": {"attributes": _PAIRS}, "scopeLogs": [_SCOPE]}]}
_RULES = [
    {"type": "deduplicate", "fields": ["a[0]"], "window": "1m", "normalize": ["ips", {"pattern": "a+"}]},
    {"type": "aggregate", "merge": {"a": "sum"}, "when": {"any": [{"field": "$TAG", "in": [1, "x"]}]}},
    {"type": "fingerprint", "fields": "a"},
    {"type": "copy", "from": "a", "to": "b"},
]
_DOCUMENTS = [
    *(yaml.safe_dump({"tenants": {"t": {"match": "t-*", "rules": [rule]}}}).encode() for rule in _RULES),
    b"listen:\n  forward: {address: ':1', to: {address: 'h:2', spool_after: 2s}}\nstate: {dir: '${D:-d}'}\n",
    b"limits: &x {depth: !!int 9}\nmax_size: 1Mi\ntenants: {a: {token_file: f}, b: {<<: {max_size: 1.5K}}}\n",
]
_TEXT = b"The 2024-01-02T03:04:05Z 10.0.0.1:80 fe80::1 0xdeadbeef 123e4567-e89b-12d3-a456-426614174000, \xc3\x9f 1.5"
_LOG_LINES = [
    b'10.0.0.7 [02/Jan/2024:03:04:05] "GET /a/7 HTTP/1.1" 200 303 "curl/8.1 (x)" 0.25\xffexit code 0, took 3 ms',
    b'{"level":50,"trace_id":"c7c7c7c7c7c7c7c7","msg":"0 errors"}\xffE0302 09:00 elapsed=0:01:30\xff\tat a(B.java:1)',
]

TARGETS = {
    "forward": [
        (forward_stream, _captured(("fwd", "built", "py_"))),
        (ping, [ClientHandshake(_HELO, "key", "user", "password").ping]),
        (helo, [_HELO]),
        (pong, [packb(["PONG", True, "", "host", "digest"])]),
        (acknowledgements, [packb({"ack": "id"}) + packb({"other": [1], "ack": b"id"})]),
    ],
    "process": [(process_chunk, _ENTRIES), (compressed, [gzip.compress(bytes(9000)), b"\x78\x9c\x03\0\0\0\0\1"])],
    "protobufs": [
        (vector, [*_captured("vector"), vector_batch([_RECORD, "text"]), vector_batch([_nested(30)])]),
        (
            otlp,
            [otlp_export([{"body": _RECORD, "attributes": _RECORD}], _RECORD), otlp_export([{"body": _nested(28)}])],
        ),
        (otlp_json, [json.dumps(_EXPORT).encode()]),
    ],
    "config": [
        (document, _DOCUMENTS),
        (value, [b"$a['b'][0].\"x.y\"", b"$TAG[1]", b"1h30.5m", b"1.5MiB", b"[::1]:80", b"unix:/a"]),
        (pattern, [rb"(?i)a[b-d]+\d{2,3}(x|\pL)$"]),
    ],
    "offline": [
        *((functools.partial(file_of, kind), _LINES) for kind in (None, "jsonl", "text")),
        (functools.partial(file_of, "msgpack"), _ENTRIES),
        (functools.partial(file_of, "cri"), [b"2026-03-02T09:00:00Z stdout P a\n2026-03-02T09:00:01Z stdout F b\n"]),
        (functools.partial(file_of, "docker"), [b'{"log":"a","stream":"s","time":"1"}\n{"log":"b\\n","stream":"s"}']),
        (functools.partial(file_of, "cloudtrail"), [b'{"Records": [\n{"a": NaN}, {"eventTime": 1}]}']),
        (functools.partial(file_of, "otlp"), [json.dumps(_EXPORT).encode()]),
    ],
    "text": [(condensed, [_TEXT, *_LOG_LINES]), (masked, [_TEXT])],
    "archive": [
        (archive_time, [b"2024/01/02 03:04:05,123456789 UTC", b"1700000000.5", b"02/Jan/2024:03:04:05 +0100"]),
        (archive_fields, [b"""a.b, a["x.y"],$a['b'],.a."x.y\""""]),
    ],
}


def seeds(target):
    return [bytes([index]) + seed for index, (_, inputs) in enumerate(TARGETS[target]) for seed in inputs]


def feed(target, data):
    """True if the input was accepted."""
    parsers = TARGETS[target]
    try:
        parsers[sum(data[:1]) % len(parsers)][0](data[1:])
    except SidecarError:
        return False
    return True
