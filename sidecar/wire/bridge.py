"""Converts a listener's output for a next hop of another protocol.

Queues, the state folder and dead letters keep the listener's own protocol, so what they hold suits any later `to.type`.
"""

from collections.abc import Callable
from typing import NamedTuple

from sidecar import kernel
from sidecar.chunk import Chunk, Codec, Packed
from sidecar.errors import PeerError
from sidecar.kernel.types import OPAQUE


class FlatForm(NamedTuple):
    """How a protocol's records become flat records, which are the form that all protocols share, and the reverse."""

    flatten: Callable[[Chunk, bytes, int], Chunk]  # it takes the next hop's `body_name`, and the most bytes to make
    write: Callable[[Chunk, int, int], bytes]  # it takes the time for records that have none, and the most bytes
    body_name: bytes  # what its shipper calls the body of an OTLP log
    has_tags: bool = False  # its frames need a tag


_FORMS = {
    "forward": FlatForm(lambda chunk, _, most: kernel.flatten_entries(chunk, most), kernel.write_entries, b"log", True),
    "vector": FlatForm(lambda chunk, _, most: kernel.flatten_vector(chunk, most), kernel.write_vector, b"message"),
    "otlp": FlatForm(kernel.flatten_otlp, kernel.write_otlp, b"message"),
}


class Bridge:
    def __init__(self, codec: Codec, source: str, target: str) -> None:
        """`codec` is the source's. `source` and `target` are the names of protocols."""
        self._codec, self._source, self._target = codec, source, target
        self._flatten, self._form = _FORMS[source].flatten, _FORMS[target]

    def tag(self, tag: bytes) -> bytes:
        """The tag of the frame that these records leave in. Where frames have none, each record carries its own."""
        return (tag or self._source.encode()) if self._form.has_tags else b""

    def convert(self, packed: Packed, tag: bytes, now_ns: int, max_bytes: int) -> Packed:
        """Raises PeerError if the result would be too large, or if the records are not logs."""
        if packed.whole or 1 in (chunk := self._codec.unpack(packed.payload, tag)).flagged(OPAQUE):
            raise PeerError(f"metrics and traces cannot go from {self._source} to {self._target}; only logs can")
        flat = self._flatten(chunk, self._form.body_name, max_bytes)
        return Packed(self._form.write(flat, now_ns, max_bytes), len(flat))
