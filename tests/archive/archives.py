"""Building archives, running the command on them, and reading them back without the code under test."""

import gzip
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from click.testing import CliRunner

from sidecar.archive.folder import process
from sidecar.cli import main

REPOSITORY = Path(__file__).parents[2]
SECOND = 10**9
WINDOW = 300 * SECOND
CHANNEL = "asset001/2024-01-02/ch01"
SCHEMA = pa.schema([pa.field("timestamp_unix_ns", pa.int64(), False), pa.field("value", pa.float64(), False)])

NO_FOOTER = ()
IDENTITY = (("calibration", '{"id":null,"type":"identity"}'),)
LINEAR = (("calibration", '{"id":"s1","type":"linear","a":1.5,"b":0.1}'),)
POLYNOMIAL = (("site", "north"), ("calibration", '{"id":"s2","type":"polynomial","coeffs":[0,1,2]}'), ("a", "z"))

LOGS = ("--glob", "*", "--time-field", "ts")
COMPRESS = {".gz": gzip.compress, ".zst": cramjam.zstd.compress}
DECOMPRESS = {".gz": gzip.decompress, ".zst": cramjam.zstd.decompress}


def bits(value):
    return struct.unpack("<Q", struct.pack("<d", value))[0]


def write_samples(folder, number, rows, footer=LINEAR, group_rows=1000):
    """An old-style file. Each row is a timestamp and a value's bits."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"part-{number:04}.parquet"
    times = np.array([time for time, _ in rows], dtype=np.int64)
    values = np.array([value for _, value in rows], dtype=np.uint64).view(np.float64)
    with pq.ParquetWriter(path, SCHEMA, store_schema=False, compression="none", use_dictionary=False) as writer:
        writer.write_table(pa.table([times, values], schema=SCHEMA), group_rows)
        writer.add_key_value_metadata(dict(footer))
    return path


def write_replayed(folder):
    """Two windows of rows, stored twice."""
    rows = [(second * SECOND, bits(second / 8)) for second in range(0, 600, 20)]
    write_samples(folder, 1, rows)
    write_samples(folder, 2, rows)
    return rows


def read_samples(path):
    file = pq.ParquetFile(path)
    footer = tuple((key.decode(), value.decode()) for key, value in (file.schema_arrow.metadata or {}).items())
    times, values = (column.to_numpy() for column in file.read().columns)
    return footer, list(zip(times.tolist(), values.view(np.uint64).tolist(), strict=True))


def samples_in(folder):
    return [read_samples(path) for path in sorted(folder.iterdir())]


def rows_in(folder):
    return [row for _, rows in samples_in(folder) for row in rows]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()
    path.write_bytes(COMPRESS.get(path.suffix, bytes)(data))


def read_lines(path):
    data = path.read_bytes()
    return bytes(DECOMPRESS.get(path.suffix, bytes)(data)).decode().split("\n")[:-1]


def lines_in(folder):
    return [line for path in sorted(folder.iterdir()) for line in read_lines(path)]


def names_in(folder):
    return sorted(os.listdir(folder))


def fingerprint(root):
    """Differs if any file under `root` is added, removed, replaced or written to."""
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes()) if path.is_file() else None
        for path in root.rglob("*")
    }


def process_all_here(folders, options, _jobs, on_progress):
    """Stands in for the workers, so that a test can reach into a rewrite."""
    return (process(folder, options, on_progress) for folder in folders)


def invoke(root, *flags):
    return CliRunner().invoke(main, ["archive", str(root), *flags], catch_exceptions=False)


def run(root, *flags):
    """The report of each folder, by name."""
    result = invoke(root, "--json", *flags)
    folders = {folder["folder"]: folder for folder in json.loads(result.stdout)["folders"]}
    assert result.exit_code == any(folder["status"] == "failed" for folder in folders.values())
    for folder in folders.values():
        assert folder["rows_before"] == folder["rows_after"] + folder["duplicates"] + folder["identity_copies"]
    return folders


def run_one(root, *flags, expect="rewritten"):
    (folder,) = run(root, *flags).values()
    assert folder["status"] == expect, folder["reason"]
    return folder


def refusal(root, *flags, expect="failed"):
    """Why the one folder was not rewritten, having checked that nothing was touched."""
    before = fingerprint(root)
    reason = run_one(root, *flags, expect=expect)["reason"]
    assert fingerprint(root) == before
    return reason


def start(*arguments, **options):
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": REPOSITORY}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **piped | options)


def after(monkeypatch, owner, name, action):
    """Call `action` with the same arguments each time that `owner.name` has run."""
    original = getattr(owner, name)

    def wrapper(*arguments):
        result = original(*arguments)
        action(*arguments)
        return result

    monkeypatch.setattr(owner, name, wrapper)
