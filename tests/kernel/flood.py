"""Flood a table with new keys, and print by how much the resident memory grew and what the table says it takes.

It is a program so that no memory which other tests have freed can hide the growth.
"""

import random
import sys

import msgpack
import psutil

from sidecar import kernel
from sidecar.kernel.types import Bounds, TableSpec

SPECS = {
    "window": TableSpec(window_ns=10**12),
    "everything": TableSpec(window_ns=10**12, timeout_ns=10**12, distance=10**9),
    "summary": TableSpec(window_ns=10**12, summary=True),
}


def flood(spec: TableSpec, max_bytes: int) -> tuple[int, int]:
    data = b"".join(msgpack.packb([1_700_000_000, {"log": "x" * (100 + n % 200)}]) for n in range(500))
    table, process, draw = kernel.Table(spec), psutil.Process(), random.Random(0)

    def admit(max_bytes: int) -> None:
        chunk, _ = kernel.read_entries(bytes(bytearray(data)), 0, None, b"tag", Bounds())
        digests = draw.randbytes(16 * 250) * 2 if spec.summary else draw.randbytes(16 * 500)
        table.admit(chunk, digests, 2**60 + table.evictions, max_bytes)

    admit(0)
    before = peak = process.memory_info().rss
    while table.evictions <= 500 + 3 * len(table):
        admit(max_bytes)
        peak = max(peak, process.memory_info().rss)
    return peak - before, table.size_bytes


if __name__ == "__main__":
    print(*flood(SPECS[sys.argv[1]], int(sys.argv[2])))
