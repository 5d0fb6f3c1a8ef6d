import gc
import os
import subprocess
import sys
from pathlib import Path
from random import Random

import msgpack
import psutil
import pytest

from sidecar.kernel import python
from sidecar.kernel.types import KeySpec, Record, TableSpec
from tests.kernel.generate import BOUNDS, SECOND, outcome


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["window", "everything", "summary"])
def test_a_flooded_table_takes_the_memory_that_it_says(kernel, spec):
    command = [sys.executable, str(Path(__file__).with_name("flood.py")), spec, str(8 << 20)]
    environment = os.environ | {"SIDECAR_KERNEL": "python" if kernel is python else "native"}
    grown, size_bytes = map(int, subprocess.check_output(command, env=environment).split())
    assert 7 << 20 < size_bytes <= 8 << 20
    assert 0.5 * size_bytes <= grown <= 1.25 * size_bytes


def test_a_native_key_with_only_a_window_costs_at_most_64_bytes(native):
    table, chunk = native.Table(TableSpec(window_ns=SECOND, retain_ns=SECOND)), native.Chunk([Record(b"\x80")] * 1000)
    table.admit(chunk.slice(0, 1), b"k" * 16, 0, 1 << 30)
    assert table.size_bytes <= 200
    for seed in range(200):
        table.admit(chunk, Random(seed).randbytes(16_000), 0, 1 << 30)
        assert table.size_bytes <= 64 * len(table) or len(table) < 5000


def test_a_held_record_does_not_keep_its_input_alive(native):
    data = b"".join(msgpack.packb([1, {"n": n}]) for n in range(1000))
    references, table = sys.getrefcount(data), native.Table(TableSpec(summary=True))
    chunk, _ = native.read_entries(data, 0, None, b"t", BOUNDS)
    table.admit(chunk, b"k" * 16_000, 0, 1 << 30)
    assert sys.getrefcount(data) == references + 1
    del chunk
    assert (table.held, sys.getrefcount(data)) == (1, references)


def test_the_native_kernel_leaks_nothing(native):
    data = b"".join(msgpack.packb([1, {"t": n % 50, "log": f"{n % 200:0300}"}]) for n in range(600))

    def work():
        chunk, _ = native.read_entries(bytes(bytearray(data)), 0, None, b"t", BOUNDS)
        table = native.Table(TableSpec(summary=True))
        out, _ = table.admit(chunk, native.Keyer(KeySpec()).digest(chunk, 0)[0], 0, 1 << 30)
        merged = native.Chunk.merge([table.drain(10**9), *(part for _, part in out.split((b"t",)))])
        native.pack_entries(native.Chunk(merged.records()).write((b"x",), merged.read((b"log",)))[0], "plain")
        merged.runs()
        outcome(native.read_entries, data[:-1], 0, None, b"t", BOUNDS)

    def usage(rounds):
        for _ in range(rounds):
            work()
        gc.collect()
        return psutil.Process().memory_info().rss, sys.getallocatedblocks()

    (rss, blocks), (later_rss, later_blocks) = usage(20), usage(300)
    assert later_rss - rss < 2 << 20
    assert later_blocks - blocks < 100
