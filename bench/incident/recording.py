"""A recording's file: zstd around msgpack, with the incident's times and each Forward frame as it arrived."""

from pathlib import Path
from typing import NamedTuple

import cramjam
import msgpack

COMMITTED = Path(__file__).with_name("incident.zst")


class Recording(NamedTuple):
    incident_ns: tuple[int, int]
    frames: list[tuple[int, bytes]]  # the time of arrival, and the frame


def write(recording: Recording, path: Path) -> None:
    path.write_bytes(bytes(cramjam.zstd.compress(msgpack.packb(recording), level=15)))


def read(path: Path = COMMITTED) -> Recording:
    return Recording(*msgpack.unpackb(bytes(cramjam.zstd.decompress(path.read_bytes()))))
