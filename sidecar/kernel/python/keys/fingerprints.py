"""Writes the digests of the `fingerprint` rule, which equal those of Logstash's filter."""

import base64
import hashlib
import hmac

import mmh3
import msgpack

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.text.canonical import masks_of_field
from sidecar.kernel.python.text.masks import Masks
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.paths import read
from sidecar.kernel.python.values.times import moment
from sidecar.kernel.types import FingerprintSpec, Record
from sidecar.times import iso_time

_MAX_DEPTH = 200


class _Unreadable(Exception):
    """The record has no body, nests too deeply, or has a key that is an ext or a container."""


def _name(key: bytes) -> bytes:
    """A key that is no string is spelled as Python prints it."""
    if walk.kind_of(key) in (walk.EXT, walk.ARRAY, walk.MAP):
        raise _Unreadable
    return walk.payload(key) if walk.kind_of(key) == walk.STR else str(msgpack.unpackb(key)).encode()


def _members(value: bytes) -> dict[bytes, bytes]:
    """A repeated key's last use wins."""
    return {_name(key): item for key, item in walk.pairs(value)} if value else {}


def _text(value: bytes, masks: Masks | None, name: object, room: int = _MAX_DEPTH) -> bytes:
    """`name` is that of the field that holds the value."""
    match walk.kind_of(value):
        case walk.STR:
            masks = masks_of_field(masks, name, value)
            return masks.apply(walk.payload(value)) if masks else walk.payload(value)
        case walk.NIL:
            return b""
        case walk.BOOL:
            return b"true" if value == b"\xc3" else b"false"
        case walk.INT | walk.FLOAT:
            return repr(walk.number(value)).encode()
        case walk.BIN:
            return walk.payload(value)
        case walk.EXT:
            time_ns = moment(value)
            return walk.payload(value)[1:] if time_ns is None else iso_time(time_ns).encode()
        case walk.ARRAY if room:
            return b"|".join(_text(item, masks, None, room - 1) for item in walk.items(value))
        case walk.MAP if room:
            pairs = sorted(_members(value).items())
            return b"|".join(b"%b|%b" % (key, _text(item, masks, key, room - 1)) for key, item in pairs)
    raise _Unreadable


class Fingerprinter:
    def __init__(self, spec: FingerprintSpec, masks: Masks | None = None) -> None:
        self._spec, self._masks = spec, masks

    def _hash(self, text: bytes) -> bytes:
        """Return the digest as msgpack."""
        spec = self._spec
        if spec.method == "murmur3":
            return bytes(msgpack.packb(mmh3.hash(text, 0, signed=False)))
        if spec.method == "murmur3_128":
            digest = mmh3.mmh3_x64_128_digest(text, 2)
        elif spec.key is not None:
            digest = hmac.digest(spec.key, text, spec.method)
        else:
            digest = hashlib.new(spec.method, text, usedforsecurity=False).digest()
        return walk.pack_text(base64.b64encode(digest) if spec.base64 else digest.hex().encode())

    def write(self, chunk: Chunk, view: Chunk) -> tuple[Chunk, int, int]:
        """Write the digest of each record in `view` into the same record in `chunk`.

        Also return the number of records that have none of the fields, and the number of errors. If a record is
        unreadable, a target that it already has becomes null, because the digest was meant to hide that value.
        """
        digests: list[bytes | None] = []
        missing = errors = 0
        for record, seen in zip(chunk.records(), view.records(), strict=True):
            try:
                digests.append(self._of_record(seen))
            except _Unreadable:
                digests.append(b"\xc0" if read(record, self._spec.target) else None)
                errors += 1
            else:
                missing += digests[-1] is None
        edited, unwritten = chunk.write(self._spec.target, digests)
        return edited, missing, errors + unwritten

    def _of_record(self, record: Record) -> bytes | None:
        if not record.body:
            raise _Unreadable
        if not self._spec.fields:  # The context identifies the record's source, so it is never masked.
            members = {name: (value, None) for name, value in _members(record.origin.context).items()}
            own = {name: (value, self._masks) for name, value in _members(record.body).items()}
            pairs = sorted((members | own).items())
            return self._of_pairs([(name, _text(value, masks, name)) for name, (value, masks) in pairs])
        named = [(read(record, path), path[-1] if path else None) for path in self._spec.fields]
        present = [(value, name) for value, name in named if value]
        if not present:
            return None
        if self._spec.names:
            texts = (_text(value, self._masks, name) if value else b"" for value, name in named)
            return self._of_pairs(list(zip(self._spec.names, texts, strict=True)))
        last, name = present[-1]
        if walk.kind_of(last) != walk.ARRAY:
            return self._of_one(last, name)
        digests = [self._of_one(item, None) for item in walk.items(last)]
        return walk.header(walk.ARRAY, len(digests)) + b"".join(digests)

    def _of_pairs(self, pairs: list[tuple[bytes, bytes]]) -> bytes:
        return self._hash(b"|" + b"".join(b"%b|%b|" % pair for pair in pairs))

    def _of_one(self, value: bytes, name: object) -> bytes:
        """Logstash gives murmur an integer's bytes, and not its digits."""
        if walk.kind_of(value) == walk.INT and self._spec.method.startswith("murmur3"):
            whole = int(walk.number(value))
            width = 4 if self._spec.method == "murmur3_128" and -(2**31) <= whole < 2**31 else 8
            return self._hash((whole % 256**width).to_bytes(width, "little"))
        return self._hash(_text(value, self._masks, name))
