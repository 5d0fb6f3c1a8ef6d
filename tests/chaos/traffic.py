"""The records that a chaos run sends, and the count of what arrives."""

import re
import threading

CHUNK_RECORDS = 1000
_NEW = 800  # keys in a chunk; the rest repeat keys of the chunk before. Most keys thus have one copy, and one chance.
_KEY = re.compile(rb"#([0-9]{9})[hp]")

RULES = [
    {"type": "deduplicate", "fields": ["body"], "window": "1h"},
    {
        "type": "aggregate",
        "when": {"field": "body", "matches": "h$"},
        "value": "body",
        "target": "body",
        "separator": ",",
        "window": "300ms",
        "max_count": 700,
    },
]


def _key(number):
    """The aggregate rule holds the odd ones."""
    return b"#%09d%c" % (number, b"ph"[number % 2])


def keys_of(chunk):
    first = chunk * _NEW
    repeated = max(first - _NEW, 0)
    return [*map(_key, range(first, first + _NEW)), *map(_key, range(repeated, repeated + CHUNK_RECORDS - _NEW))]


class Keys:
    """Every key must reach the next hop."""

    chunk_records, rules = CHUNK_RECORDS, RULES

    def __init__(self):
        self._seen, self._lock = bytearray(), threading.Lock()
        self._copies = 0

    def encoder(self, encode):
        """Encodes a chunk by number. Keys have one length, so `encode` runs once, and they are put in its result."""
        gaps = encode([{"body": _key(0).decode()}] * CHUNK_RECORDS).split(_key(0))
        template = b"%b".join(gap.replace(b"%", b"%%") for gap in gaps)
        return lambda chunk: template % tuple(keys_of(chunk))

    def note(self, payload, _decode):
        numbers = list(map(int, _KEY.findall(payload)))
        with self._lock:
            self._seen += bytes(max(max(numbers, default=0) + 1 - len(self._seen), 0))
            self._copies += len(numbers)
            for number in numbers:
                self._seen[number] = 1

    def figures(self, chunks, _folder):
        arrived, lost = self._seen.count(1), chunks * _NEW - self._seen.count(1, 0, chunks * _NEW)
        return {"keys": arrived + lost, "lost": lost, "duplicates": self._copies - arrived}
