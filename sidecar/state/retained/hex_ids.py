"""A Bloom filter of the ids in a row group, so that a search for a trace reads little else.

An id is the last 16 digits of any run of 16 or more hex digits, wherever in a record it is, or the last 8 bytes of a
16-byte binary value. Stored files depend on the constants here.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

_DIGITS, _BITS_PER_ID = 16, 12  # about one row group in 200 is then read for nothing
_MULTIPLIERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F
_IS_HEX = bytes(chr(code) in "0123456789abcdefABCDEF" for code in range(256))
_BINARY_ID = re.compile(rb"\xc4(?=\x10.{8}(.{8}))", re.DOTALL)
_WHOLE_ID = re.compile(r"(?:[0-9a-fA-F]{16}){1,2}")


def in_texts(data: bytes, offsets: Any) -> bytes:
    """The ids in the texts that lie between these offsets, as 8 bytes each."""
    is_hex = np.frombuffer(b"\0" * _DIGITS + data.translate(_IS_HEX) + b"\0", np.bool_)
    ends_a_run = ~is_hex[_DIGITS:]  # by the offset that follows the run
    ends_a_run[offsets] = True
    is_long = is_hex[:-1]
    for width in (1, 2, 4, 8):
        is_long = is_long[width:] & is_long[:-width]
    ends = np.flatnonzero(ends_a_run & is_long).tolist()
    return bytes.fromhex(b"".join({data[end - _DIGITS : end] for end in ends}).decode())


def in_msgpack(data: bytes) -> bytes:
    return b"".join(set(_BINARY_ID.findall(data)))


def filter_of(ids: Iterable[bytes]) -> bytes:
    numbers = np.frombuffer(b"".join(ids), ">u8")
    bits = np.zeros(8 * (len(numbers) * _BITS_PER_ID // 8 + 1), np.bool_)
    bits[_places(numbers, len(bits))] = True
    return np.packbits(bits).tobytes()


def id_of(trace_id: str) -> bytes | None:
    """None for one that a filter does not know, such as `req-7`."""
    return bytes.fromhex(trace_id[-_DIGITS:]) if _WHOLE_ID.fullmatch(trace_id) else None


def may_have(bloom_filter: bytes, wanted: bytes) -> bool:
    places = _places(np.frombuffer(wanted, ">u8"), 8 * len(bloom_filter)).tolist()
    return all(bloom_filter[place // 8] & 0x80 >> place % 8 for place in places)


def _places(numbers: Any, bits: int) -> Any:
    mixed = numbers ^ (numbers >> np.uint64(32))
    return np.concatenate([(mixed * np.uint64(each) >> np.uint64(32)) % np.uint64(bits) for each in _MULTIPLIERS])
