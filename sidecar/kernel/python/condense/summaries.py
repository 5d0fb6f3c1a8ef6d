"""The `dedup` field of a summary."""

from dataclasses import dataclass, field

import msgpack

from sidecar.times import rfc3339

SUMMARY_BYTES = 110  # about what the field adds to a record, without its values
MOST_VALUE_BYTES = 600


@dataclass(slots=True)
class Variable:
    """A part of a line that may vary."""

    label: bytes  # the word before it
    examples: list[bytes] = field(default_factory=list)
    more: bool = False


@dataclass(slots=True)
class Summary:
    count: int
    first_ns: int
    last_ns: int
    id: int
    saved_bytes: int
    variables: list[Variable]

    def packed(self) -> bytes:
        first, last = (rfc3339(time_ns, "milliseconds") for time_ns in (self.first_ns, self.last_ns))
        fields = {"count": self.count, "first": first, "last": last, "id": f"{self.id >> 16:012x}"}
        return bytes(msgpack.packb(fields | {"values": self._values()}))

    def _values(self) -> list[str]:
        """Such as `user: 8841 1207 …`. Spaces part the examples, so that a full-text search finds each of them.

        They take no more bytes than the summary has saved.
        """
        room, listed = min(self.saved_bytes - SUMMARY_BYTES, MOST_VALUE_BYTES), []
        for each in (each for each in self.variables if len(each.examples) + each.more > 1):
            text = b" ".join([each.label + b":"] * bool(each.label) + each.examples + ["…".encode()] * each.more)
            if len(text) + 3 <= room and (decoded := text.decode(errors="replace")) not in listed:
                room -= len(text) + 3
                listed.append(decoded)
        return listed
