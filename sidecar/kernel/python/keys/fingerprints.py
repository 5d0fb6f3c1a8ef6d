"""Writes the digests of the `fingerprint` rule, for records whose values are those that JSON has."""

import base64
import hashlib
import hmac
import math
from typing import Any

import mmh3
import msgpack

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.text.canonical import masks_of_field
from sidecar.kernel.python.text.masks import Masks
from sidecar.kernel.python.values import walk
from sidecar.kernel.python.values.paths import read
from sidecar.kernel.types import FingerprintSpec, Record

_MAX_DEPTH = 32


class _Unusual(Exception):
    """The record is left to the rule."""


def _members(value: bytes) -> dict[bytes, bytes]:
    """A repeated key's last use wins."""
    members: dict[Any, bytes] = {walk.text(key): item for key, item in walk.pairs(value)} if value else {}
    if None in members:
        raise _Unusual
    return members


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
        case walk.INT | walk.FLOAT if math.isfinite(amount := walk.number(value)):
            return repr(amount).encode()
        case walk.ARRAY if room:
            return b"|".join(_text(item, masks, None, room - 1) for item in walk.items(value))
        case walk.MAP if room:
            pairs = sorted(_members(value).items())
            return b"|".join(b"%b|%b" % (key, _text(item, masks, key, room - 1)) for key, item in pairs)
    raise _Unusual


class Fingerprinter:
    def __init__(self, spec: FingerprintSpec, masks: Masks | None = None) -> None:
        self._spec, self._masks = spec, masks

    def digest(self, text: bytes) -> bytes:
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

    def write(self, chunk: Chunk, view: Chunk) -> tuple[Chunk, bytes, int, int]:
        """Write the digest of each record in `view` into the same record in `chunk`.

        Also return the mask of the records that it left alone for their unusual values, the number of records that
        have none of the fields, and the number in which the target could not be set.
        """
        digests, unusual, missing = list[bytes | None](), bytearray(len(view)), 0
        for index, record in enumerate(view.records()):
            values = [read(record, path) for path in self._spec.fields]
            try:
                text = self._text_of_record(record, values)
                missing += bool(values) and not any(values)
            except _Unusual:
                text, unusual[index] = None, True
            digests.append(None if text is None else self.digest(text))
        edited, unwritten = chunk.write(self._spec.target, digests)
        return edited, bytes(unusual), missing, unwritten

    def _text_of_record(self, record: Record, values: list[bytes | None]) -> bytes | None:
        if not record.body:
            raise _Unusual
        if not values:  # The context identifies the record's source, so it is never masked.
            members = {name: (value, None) for name, value in _members(record.origin.context).items()}
            own = {name: (value, self._masks) for name, value in _members(record.body).items()}
            pairs = sorted((members | own).items())
            return b"|" + b"".join(b"%b|%b|" % (name, _text(value, masks, name)) for name, (value, masks) in pairs)
        if not any(values):
            return None
        named = [(value, path[-1] if path else None) for value, path in zip(values, self._spec.fields, strict=True)]
        if names := self._spec.names:
            texts = (_text(value, self._masks, name) if value else b"" for value, name in named)
            return b"|" + b"".join(b"%b|%b|" % pair for pair in zip(names, texts, strict=True))
        last, name = next((value, name) for value, name in reversed(named) if value)
        kind = walk.kind_of(last)
        if kind == walk.ARRAY or (kind == walk.INT and self._spec.method.startswith("murmur3")):
            raise _Unusual  # Logstash digests each element, or the integer's bytes
        return _text(last, self._masks, name)
