"""Computes the digest of each record's key."""

import itertools
from collections.abc import Sequence

from xxhash import xxh3_128_digest

from sidecar.kernel.python.records.chunk import Chunk
from sidecar.kernel.python.text.canonical import ABSENT, NULL, canonical, masks_of_field, sized
from sidecar.kernel.python.text.masks import Masks
from sidecar.kernel.python.values.paths import decode_texts, find, read
from sidecar.kernel.types import NO_DIGEST, KeySpec, Path, Record


def _joined(columns: list[list[bytes]]) -> list[bytes]:
    """Each row's parts end to end, or nothing if one of them is empty."""
    return columns[0] if len(columns) == 1 else [b"".join(p) if all(p) else b"" for p in zip(*columns, strict=True)]


class Keyer:
    def __init__(self, spec: KeySpec, masks: Masks | None = None) -> None:
        self._spec = spec
        self._masks = masks
        pairs = (pair for path in spec.ignore for pair in itertools.pairwise(path))
        self._joints = {a + b"." + b for a, b in pairs if isinstance(a, bytes) and isinstance(b, bytes)}

    def digest(self, chunk: Chunk, seed: int) -> tuple[bytes, int]:
        """Return the 128-bit digests of the chunk's keys, concatenated, and the number of records with no key."""
        spec, records = self._spec, chunk.records()
        columns = [self._field(records, path) for path in spec.fields] or [list(map(self._whole, records))]
        if width := spec.endpoint_fields:
            ends = zip(_joined(columns[-2 * width : -width]), _joined(columns[-width:]), strict=True)
            columns[-2 * width :] = [[a and b and min(a, b) + max(a, b) for a, b in ends]]
        if spec.origin:
            origins = (record.origin for record in records)
            columns.insert(0, [sized(b"g", o.tag) + (o.context and canonical(o.context)) for o in origins])
        keys = _joined(columns)
        return b"".join([xxh3_128_digest(key, seed) if key else NO_DIGEST for key in keys]), keys.count(b"")

    def _whole(self, record: Record) -> bytes:
        """The context identifies the record's source, so it is never masked."""
        body, context = record.body, record.origin.context
        if not body:
            return b""
        key = canonical(body, self._ignored(body), self._masks)
        return key + canonical(context, self._ignored(context)) if context else key

    def _ignored(self, value: bytes) -> Sequence[Path]:
        """The paths to leave out, as this map spells them. Any flat key that they find has one of the joints in it."""
        if not self._joints or not any(joint in value for joint in self._joints):
            return self._spec.ignore
        return [found[0] for path in self._spec.ignore if (found := find([value], path))]

    def _field(self, records: list[Record], path: Path) -> list[bytes]:
        """Return the canonical form of each record's field. It is empty if the record has no key."""
        masks, missing = self._masks, {"pass": b"", "null": NULL, "distinct": ABSENT}[self._spec.missing]
        name = path[-1] if path else None

        def slowly(record: Record) -> bytes:
            if not record.body or not (value := read(record, path)):
                return record.body and missing
            return canonical(value, (), masks_of_field(masks, name, value))

        texts = zip(records, decode_texts(records, path), strict=True)
        if masks:  # only digits can be a severity
            return [sized(b"s", masks.apply(t)) if t and not t.isdigit() else slowly(record) for record, t in texts]
        return [sized(b"s", text) if text else slowly(record) for record, text in texts]
