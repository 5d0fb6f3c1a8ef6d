"""`sidecar archive` beside DuckDB, on samples that are stored twice: `python -m bench.archive`.

Each contestant is a process of its own, timed from start to exit. The command reads back and checks all that it
writes, and syncs it to disk; DuckDB does none of that.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import click

TIME_TARGET, MEMORY_TARGET = 2.0, 1.5
START_NS, PERIOD_NS = 1_704_067_200 * 10**9, 10**6  # 1 kHz from the start of 2024
CALIBRATION = '{"id":"s1","type":"linear","a":1.5,"b":0.1}'

DUCKDB = """
import sys, duckdb
threads, scratch, *folders = sys.argv[1:]
db = duckdb.connect(config={"threads": int(threads), "temp_directory": scratch})
db.execute("SET enable_progress_bar = false")
rows = 0
for folder in folders:
    rows += db.execute(f'''
        COPY (SELECT DISTINCT * FROM read_parquet('{folder}/*.parquet') ORDER BY timestamp_unix_ns, value)
        TO '{scratch}/duckdb.parquet' (FORMAT parquet, COMPRESSION zstd)''').fetchone()[0]
print(rows)
"""


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{self.wall_s:6.1f} s {self.cpu_s:6.1f} CPU s {self.peak_mib:7.0f} MiB"


def write_folder(folder: Path, rows: int, shuffled: bool) -> None:
    """A noisy 16-bit signal: once in files of a window each, and again in longer, old-style files off the edges."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir(parents=True)
    random = np.random.default_rng(rows)
    ticks = np.arange(rows)
    volts = np.round(8000 * np.sin(ticks / 5000) + random.normal(0, 40, rows)) * (10 / 32768)
    volts[random.integers(0, rows, rows // 10_000)] = np.nan
    schema = pa.schema([pa.field("timestamp_unix_ns", pa.int64(), False), pa.field("value", pa.float64(), False)])
    live = {
        "compression": "zstd",
        "use_dictionary": ["value"],
        "column_encoding": {"timestamp_unix_ns": "DELTA_BINARY_PACKED"},
    }
    copies = (
        (ticks, 300_000, 1_048_576, live),
        (random.permutation(rows) if shuffled else ticks, 470_000, 1000, {"compression": "none"}),
    )
    number = 0
    for order, file_rows, group_rows, options in copies:
        for start in range(0, rows, file_rows):
            chosen, number = order[start : start + file_rows], number + 1
            with pq.ParquetWriter(folder / f"part-{number:04}.parquet", schema, store_schema=False, **options) as out:
                out.write_table(pa.table([START_NS + chosen * PERIOD_NS, volts[chosen]], schema=schema), group_rows)
                out.add_key_value_metadata({"calibration": CALIBRATION})


def write_archive(root: Path, rows: int, folders: int, shuffled: bool) -> list[Path]:
    paths = [root / "asset001" / "2024-01-01" / f"ch{number:02}" for number in range(folders)]
    # In another process, since a child's peak memory starts from that of its parent.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        for path in paths:
            pool.submit(write_folder, path, rows // folders, shuffled).result()
    os.sync()
    return paths


def measure(*arguments: str) -> tuple[Cost, str]:
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise click.ClickException(f"a contestant failed:\n{output}")
    peak_mib = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_mib), output


def run_sidecar(source: Path, jobs: int, rows: int) -> Cost:
    root = source.with_name("copy")
    shutil.copytree(source, root, copy_function=os.link)
    cost, output = measure("-m", "sidecar", "archive", str(root), "--jobs", str(jobs), "--json")
    shutil.rmtree(root)
    require_rows("sidecar", json.loads(output)["totals"]["rows_after"], rows)
    return cost


def require_rows(who: str, kept: int, expected: int) -> None:
    if kept != expected:
        raise click.ClickException(f"{who} kept {kept:,} rows, not {expected:,}")


@click.command(help=__doc__)
@click.option("--rows", default=50_000_000, show_default=True, help="Distinct rows.")
@click.option("--threads", default=2, show_default=True, help="DuckDB's threads, and --jobs.")
@click.option("--folders", default=1, show_default=True, help="Folders that share the rows. A job takes a whole one.")
@click.option("--repeats", default=3, show_default=True, help="Rounds; ratios are medians over them.")
@click.option("--shuffled", is_flag=True, help="Store the second copy in random order.")
def main(rows: int, threads: int, folders: int, repeats: int, shuffled: bool) -> None:
    tenth = rows // 10 // folders * folders
    rows = 10 * tenth
    rounds = []
    with tempfile.TemporaryDirectory(prefix="bench-archive-") as scratch:
        large, small = Path(scratch, "large"), Path(scratch, "small")
        paths = write_archive(large, rows, folders, shuffled)
        write_archive(small, tenth, folders, shuffled)
        click.echo(f"{rows:,} rows stored twice; folders: {folders}; threads: {threads}")
        for _ in range(repeats):
            peer, output = measure("-c", DUCKDB, str(threads), scratch, *map(str, paths))
            require_rows("DuckDB", int(output), rows)
            ours, ours_small = run_sidecar(large, threads, rows), run_sidecar(small, threads, tenth)
            click.echo(f"DuckDB           {peer}\nsidecar          {ours}\nsidecar, a tenth {ours_small}")
            rounds.append((ours.wall_s / peer.wall_s, ours.cpu_s / peer.cpu_s, ours.peak_mib / ours_small.peak_mib))
    wall, cpu, memory = map(statistics.median, zip(*rounds, strict=True))
    click.echo(f"time against DuckDB: {wall:.2f} (at most {TIME_TARGET}); CPU time: {cpu:.2f}")
    click.echo(f"peak memory at ten times the rows: {memory:.2f} (at most {MEMORY_TARGET})")
    if wall > TIME_TARGET or memory > MEMORY_TARGET:
        raise click.ClickException("a target was missed")


if __name__ == "__main__":
    main()
