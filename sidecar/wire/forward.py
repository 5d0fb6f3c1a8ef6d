"""Reads and writes the frames of Fluent's Forward protocol."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from sidecar import kernel
from sidecar.chunk import EMPTY, OURS, Chunk, Origin, Packed, Record, array_header, pack, pack_text
from sidecar.errors import LimitError, PeerError
from sidecar.kernel.types import GROUP_END, GROUP_START, OPAQUE, Bounds, Shape
from sidecar.wire.compression import deflate, inflate, too_large
from sidecar.wire.shapes import array_at, check_tag, is_map

READS_METADATA, LACKS_METADATA = b"reads metadata", b"lacks metadata"  # the answers to `write_probe`
_TWO_IDS = b"\x82\xa5chunk" + pack_text(READS_METADATA) + b"\xa5chunk" + pack_text(LACKS_METADATA)
_NO_OPTIONS = b"\x80"
_LATEST_TIME = b"\xd7\0\xff\xff\xff\xfd\0\0\0\0"
_MAX_ACK_BYTES = 1024
_STR_HEADS = {0xD9: 2, 0xDA: 3, 0xDB: 5} | dict.fromkeys(range(0xA0, 0xC0), 1)
_BIN_HEADS = {0xC4: 2, 0xC5: 3, 0xC6: 5}
_SENDER_OPTIONS = {"limits.chunk_size": "chunk_limit_size", "limits.chunk_records": "chunk_limit_records"}  # Fluentd's
_SAFE_DEPTH = Bounds(2**40, 2**31, 60)  # Fluent Bit acknowledges, and then loses, a packed record that is much deeper


class Frame(NamedTuple):
    """One decoded frame. A frame of metrics or traces becomes one opaque record with its payload and options."""

    chunk: Chunk
    ack: bytes | None  # the acknowledgement to send, if the sender asked for one
    size_bytes: int = 0  # what it inflated to, if it was compressed


def string(value: bytes | None) -> bytes | None:
    """Returns the content of a msgpack str or bin, or None for any other value."""
    head = (_STR_HEADS.get(value[0]) or _BIN_HEADS.get(value[0])) if value else None
    return value[head:] if value and head else None


def _with_advice(error: LimitError) -> LimitError:
    """Adds which limit to change, because a sender retries a refused chunk unchanged."""
    for ours, theirs in _SENDER_OPTIONS.items():
        if ours in str(error):
            return LimitError(
                f"{error}; raise {ours}, or make the sender's chunks smaller "
                f"(in Fluentd, set {theirs} in the output's <buffer> section)"
            )
    return error


class Values:
    """Cuts a stream into runs of whole msgpack values, in time linear in its length."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.buffered = 0
        self._splitter = kernel.Splitter()
        self._pieces: list[bytes | memoryview] = []

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields the values that `data` completes, if any, before it raises for what follows them."""
        if end := self._splitter.feed(data):
            whole = b"".join([*self._pieces, data if end == len(data) else memoryview(data)[:end]])
            self._pieces, self.buffered, data = [], 0, data[end:]
            yield whole
        if self._splitter.broken:
            raise PeerError("byte 0xc1 is not msgpack")
        # Join small pieces, or a slow sender would cost an object for each byte.
        if self._pieces and len(self._pieces[-1]) < 1024:
            self._pieces[-1] = b"".join([self._pieces[-1], data])
        elif data:
            self._pieces.append(data)
        self.buffered += len(data)
        if self.buffered + self._splitter.missing_bytes > self.max_bytes:
            raise _with_advice(too_large(self.max_bytes))


def frames(data: bytes, bounds: Bounds, at: int = 0) -> Iterator[Frame]:
    """Decodes the frames in `data` one at a time. `data` must hold whole msgpack values.

    It is not a generator, because that would keep each frame in memory until the next was asked for.
    """

    def read() -> Frame | None:
        nonlocal at
        frame, at = read_frame(data, at, bounds)
        return frame

    return iter(read, None)


def read_frame(data: bytes, start: int, bounds: Bounds) -> tuple[Frame | None, int]:
    """The next frame, or run of Message frames, and where it ends."""
    while start < len(data) and data[start] == 0xC0:  # a heartbeat
        start += 1
    if start == len(data):
        return None, start
    messages, end = kernel.read_messages(data, start, bounds)
    if messages:
        return Frame(messages, None), end
    try:
        frame, end = _frame(data, start, bounds)
        if end - start > bounds.size_bytes:
            raise too_large(bounds.size_bytes)
    except LimitError as error:
        raise _with_advice(error) from None
    return frame, end


def _frame(data: bytes, start: int, bounds: Bounds) -> tuple[Frame, int]:
    if data[start] in b"[{":
        raise PeerError("it sent JSON, but this listener reads only msgpack; turn off the sender's JSON mode")
    length, at = array_at(data, start) or (0, start)
    if not 2 <= length <= 4:
        raise PeerError(f"offset {start}: not a Forward frame")
    body = kernel.skip(data, at)
    if (tag := string(data[at:body])) is None:
        raise PeerError(f"offset {at}: the tag is not a string")
    check_tag(tag, bounds)
    entries, packed = array_at(data, body), _STR_HEADS.get(data[body]) or _BIN_HEADS.get(data[body])
    parts = 2 if entries or packed else 3
    if length not in (parts, parts + 1):
        raise PeerError(f"offset {start}: a frame of this mode has {parts} or {parts + 1} elements, not {length}")

    # Only the options, which come last, say whether the payload is logs. Reading it as logs finds them in one pass.
    chunk = EMPTY
    fault = None
    inflated = 0
    try:
        chunk, end = kernel.read_entries(data, entries[1], entries[0], tag, bounds) if entries else (chunk, 0)
    except PeerError as error:
        fault, end = error, 0
    end = end or kernel.skip(data, body)
    record, end = end, kernel.skip(data, end) if parts == 3 else end
    options, stop = _options(data, end) if length > parts else (_NO_OPTIONS, end)

    if parts == 2 and not _is_logs(options):
        rest = Chunk([Record(options)]).remove((b"chunk",)).record(0).body
        chunk = Chunk([Record(b"", None, data[body:end] + rest, Origin(tag), 0, OPAQUE)])
    elif fault:
        raise fault
    elif not entries:
        payload = (
            _unpacked(data[body + packed : end], options, bounds)
            if packed
            else _entry(data[body:record], data[record:end], options)
        )
        chunk, inflated = kernel.read_entries(payload, 0, None, tag, bounds)[0], len(payload)
    return Frame(chunk, _ack(options), inflated), stop


def _options(data: bytes, at: int) -> tuple[bytes, int]:
    end = kernel.skip(data, at)
    if data[at] != 0xC0 and not is_map(data, at):
        raise PeerError(f"offset {at}: the options are not a map")
    return _NO_OPTIONS if data[at] == 0xC0 else data[at:end], end


def _is_logs(options: bytes) -> bool:
    """`fluent_signal` is absent, nil, or zero in any width."""
    signal = kernel.member(options, b"fluent_signal")
    return signal is None or signal in (b"\0", b"\xc0") or (0xCC <= signal[0] <= 0xD3 and not any(signal[1:]))


def _ack(options: bytes) -> bytes | None:
    value = pack_text(READS_METADATA) if options == _TWO_IDS else kernel.member(options, b"chunk")
    if value in (None, b"\xc0"):
        return None
    if (chunk_id := string(value)) is None or len(chunk_id) > _MAX_ACK_BYTES:
        raise PeerError(f"the chunk option is not a string of at most {_MAX_ACK_BYTES} bytes")
    return b"\x81\xa3ack" + pack_text(chunk_id)


def _entry(time: bytes, record: bytes, options: bytes) -> bytes:
    if time.endswith((GROUP_START, GROUP_END)):  # as an entry, this message would mark a group and be lost
        time = _LATEST_TIME
    metadata = kernel.member(options, b"metadata")
    return b"\x92" + (b"\x92" + time + metadata if metadata and is_map(metadata, 0) else time) + record


def _unpacked(payload: bytes, options: bytes, bounds: Bounds) -> bytes:
    method = string(kernel.member(options, b"compressed")) or b"text"
    if method not in (b"text", b"gzip", b"zstd"):
        raise PeerError("the compressed option is not gzip, zstd or text")
    return payload if method == b"text" else inflate(payload, method.decode(), bounds.size_bytes)


class ForwardCodec:
    def __init__(self, entries: Literal["auto", "keep", "plain"] = "keep") -> None:
        self._shape: Shape = "entries" if entries == "keep" else entries

    def pack(self, chunk: Chunk) -> Packed:
        if len(chunk) == 1 and chunk.flagged(OPAQUE) == b"\1":
            return Packed(chunk.record(0).source, 1, whole=True)
        payload, values = kernel.pack_entries(chunk, self._shape)
        return Packed(payload, values, has_metadata=self._shape == "auto" and kernel.has_metadata(chunk))

    def unpack(self, payload: bytes, tag: bytes) -> Chunk:
        return kernel.read_entries(payload, 0, None, tag, OURS)[0]


def write_probe(tag: bytes) -> list[bytes]:
    """Two frames with no records, whose acknowledgements show whether the next hop reads Fluent Bit's metadata.

    Forward has no way to ask, and Fluentd acknowledges such entries and discards them. So the first frame has two ids.
    Fluent Bit answers with the first, a receiver that decodes the options into a map with the second, and Vector not
    at all. Every receiver answers the second frame, which thus ends the wait.
    """
    return [b"\x93", pack_text(tag), b"\x90", _TWO_IDS, *write_frame(tag, Packed(b"", 0), LACKS_METADATA)]


def with_metadata_as_fields(packed: Packed, max_bytes: int) -> Packed:
    """Raises PeerError if the result would be too large."""
    flat = kernel.flatten_entries(kernel.read_entries(packed.payload, 0, None, b"", OURS)[0], max_bytes)
    return Packed(kernel.write_entries(flat, 0, max_bytes), len(flat))


def write_frame(tag: bytes, packed: Packed, chunk_id: bytes, compression: str = "none") -> list[bytes]:
    """Encodes a frame that asks for an acknowledgement. It returns pieces, so that the payload is not copied."""
    head, payload = b"\x93" + pack_text(tag), packed.payload
    if packed.whole:
        end = kernel.skip(payload, 0)
        options, _ = Chunk([Record(payload[end:])]).write((b"chunk",), [pack_text(chunk_id)])
        return [head, payload[:end], options.record(0).body]
    asked = {"chunk": chunk_id.decode(), "size": packed.records}
    if compression != "none" and _shallow(payload):
        return [head, pack(deflate(payload, compression)), pack({**asked, "compressed": compression})]
    return [head + array_header(packed.records), payload, pack(asked)]


def _shallow(payload: bytes) -> bool:
    try:
        kernel.read_entries(payload, 0, None, b"", _SAFE_DEPTH)
    except LimitError:
        return False
    return True
