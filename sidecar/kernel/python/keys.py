"""From records to the digests of their keys."""

import xxhash

from sidecar.kernel.python.canonical import ABSENT, NULL, canonical, sized
from sidecar.kernel.python.chunk import Chunk
from sidecar.kernel.python.masks import Masks
from sidecar.kernel.python.paths import read
from sidecar.kernel.types import NO_DIGEST, KeySpec, Record


class Keyer:
    def __init__(self, spec: KeySpec, masks: Masks | None = None) -> None:
        self._spec = spec
        self._mask = masks.apply if masks else None

    def digest(self, chunk: Chunk, seed: int) -> tuple[bytes, int]:
        """The 128-bit digests of the chunk's keys, end to end, and how many records have none."""
        keys = [self._key(record) for record in chunk.records()]
        digests = (NO_DIGEST if key is None else xxhash.xxh3_128_digest(key, seed) for key in keys)
        return b"".join(digests), keys.count(None)

    def _key(self, record: Record) -> bytes | None:
        spec, origin = self._spec, record.origin
        if not record.body:
            return None
        key = sized(b"g", origin.tag) + (canonical(origin.context) if origin.context else b"") if spec.origin else b""
        if not spec.fields:
            # The context says who is speaking, so it is never masked.
            context = canonical(origin.context, spec.ignore) if origin.context else b""
            return key + canonical(record.body, spec.ignore, self._mask) + context
        for path in spec.fields:
            value = read(record, path)
            if value is not None:
                key += canonical(value, (), self._mask)
            elif spec.missing == "pass":
                return None
            else:
                key += NULL if spec.missing == "null" else ABSENT
        return key
