"""Writes the digests of the `fingerprint` rule, for records whose values are those that JSON has."""

import base64
import hashlib
import hmac
import math
from typing import Any

import mmh3
import msgpack

from sidecar.kernel.python import walk
from sidecar.kernel.python.chunk import Chunk
from sidecar.kernel.python.masks import Masks
from sidecar.kernel.python.paths import read_nested
from sidecar.kernel.types import FingerprintSpec, Record

_MAX_DEPTH = 32


class _Unusual(Exception):
    """The record is left to the rule."""


def _members(*maps: bytes) -> dict[bytes, bytes]:
    """A repeated key's last use wins."""
    members: dict[Any, bytes] = {walk.text(key): item for each in maps if each for key, item in walk.pairs(each)}
    if None in members:
        raise _Unusual
    return members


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
            values = [read_nested(record, path) for path in self._spec.fields]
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
        if not values:
            pairs = sorted(_members(record.origin.context, record.body).items())
            return b"|" + b"".join(b"%b|%b|" % (name, self._text(value)) for name, value in pairs)
        if names := self._spec.names:
            texts = (self._text(value) if value else b"" for value in values)
            return b"|" + b"".join(b"%b|%b|" % pair for pair in zip(names, texts, strict=True))
        if (last := next(filter(None, reversed(values)), None)) is None:
            return None
        kind = walk.kind_of(last)
        if kind == walk.ARRAY or (kind == walk.INT and self._spec.method.startswith("murmur3")):
            raise _Unusual  # Logstash digests each element, or the integer's bytes
        return self._text(last)

    def _text(self, value: bytes, room: int = _MAX_DEPTH) -> bytes:
        match walk.kind_of(value):
            case walk.STR:
                return self._masks.apply(walk.payload(value)) if self._masks else walk.payload(value)
            case walk.NIL:
                return b""
            case walk.BOOL:
                return b"true" if value == b"\xc3" else b"false"
            case walk.INT | walk.FLOAT if math.isfinite(amount := walk.number(value)):
                return repr(amount).encode()
            case walk.ARRAY if room:
                return b"|".join(self._text(item, room - 1) for item in walk.items(value))
            case walk.MAP if room:
                pairs = sorted(_members(value).items())
                return b"|".join(b"%b|%b" % (name, self._text(item, room - 1)) for name, item in pairs)
        raise _Unusual
