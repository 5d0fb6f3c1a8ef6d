"""The memory of `sidecar archive` on JSON lines that are all in one window: `python -m bench.archive_window`."""

import json
import os
import tempfile
from pathlib import Path

import click

from bench.archive import measure, require_rows

TARGET_MIB = 512


def write_lines(path: Path, lines: int) -> int:
    """Lines of about 330 bytes, out of order. Every tenth is a copy. Returns the number of different ones."""
    with path.open("w") as file:
        for position in range(lines):
            number = position - 1 if position % 10 == 9 else position
            time_ms, text = 1_704_067_200_000 + number * 7919 % 300_000, f"{number:05x} " * 47
            file.write(json.dumps({"time": time_ms, "id": number, "log": text}) + "\n")
    return lines - lines // 10


@click.command(help=__doc__)
@click.option("--lines", default=1_000_000, show_default=True)
@click.option("--keep-layout", is_flag=True, help="Pass this flag to the command.")
def main(lines: int, keep_layout: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="bench-archive-") as root:
        (folder := Path(root, "logs")).mkdir()
        different = write_lines(folder / "a.jsonl", lines)
        os.utime(folder / "a.jsonl", (0, 0))
        flags = ["--glob", "**/*.jsonl", "--time-field", "time", "--json", *["--keep-layout"] * keep_layout]
        cost, output = measure("-m", "sidecar", "archive", root, *flags)
    require_rows("sidecar", json.loads(output)["totals"]["rows_after"], different)
    click.echo(f"{lines:,} lines in one window: {cost} (at most {TARGET_MIB})")
    if cost.peak_mib > TARGET_MIB:
        raise click.ClickException("the target was missed")


if __name__ == "__main__":
    main()
