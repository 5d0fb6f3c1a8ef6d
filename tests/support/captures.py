"""The recorded traffic in tests/data/captures."""

import gzip
import json
import math
from pathlib import Path

import msgpack

from tests.support.forward import zstd

FOLDER = Path(__file__).parent.parent / "data" / "captures"
NAMES = sorted(file.stem for file in FOLDER.glob("*.bin"))
FORWARD = [name for name in NAMES if name.startswith(("fwd", "built", "py_")) and "handshake" not in name]
OTLP = [name for name in NAMES if name.startswith("otlp")]
VECTOR = [name for name in NAMES if name.startswith("vector")]  # expected: what Vector itself printed for the events


def capture(name):
    return (FOLDER / f"{name}.bin").read_bytes()


def otlp_message(name):
    """The request, without its compression or gRPC's prefix."""
    undo = {"grpc": lambda data: data[5:], "gzip": gzip.decompress, "zstd": zstd.decompress}
    return undo.get(name.rpartition("_")[2], bytes)(capture(name))


def expected(name, *kinds):
    lines = map(json.loads, (FOLDER / f"{name}.expected.jsonl").read_text().splitlines())
    return [line for line in lines if line["kind"] in kinds]


class _Pairs(list):
    pass


def _spelled(value):
    if isinstance(value, _Pairs):
        keys = [_spelled(key) for key, _ in value]
        if all(isinstance(key, str) for key in keys) and len(set(keys)) == len(keys):
            return {key: _spelled(item) for key, item in value}
        return {"$pairs": [[_spelled(key), _spelled(item)] for key, item in value]}
    if isinstance(value, msgpack.ExtType):
        return {"$ext": [value.code, value.data.hex()]}
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    if isinstance(value, bytes):
        return {"$bin": value.hex()}
    if isinstance(value, float) and math.isnan(value):
        return {"$float": "nan"}
    if isinstance(value, str) and any("\udc80" <= char <= "\udcff" for char in value):
        return {"$str": value.encode(errors="surrogateescape").hex()}
    return value


def spelled(data):
    """Each msgpack value in `data`, as the expected files spell it."""
    unpacker = msgpack.Unpacker(strict_map_key=False, unicode_errors="surrogateescape", object_pairs_hook=_Pairs)
    unpacker.feed(data)
    return [_spelled(value) for value in unpacker]
