"""Random streams through `deduplicate`, here and in the real Tenzir."""

import json
import random
import subprocess

import pytest

from tests.support.programs import require
from tests.support.rules import fed

# Tenzir gives a column one type, so each field keeps to one, with nulls.
VALUES = {"a": ["x", "y", "X", "", None], "b": [0, 1, 2, None], "c": [[1, 2], [2, 1], [1]], "d": [True, False]}


def tenzir(pipeline, records, folder):
    """With no configuration and no environment, it runs the pipeline in its own process and connects to nothing."""
    command = [
        require("tenzir"),
        "--bare-mode",
        f"from_stdin {{ read_ndjson }} | {pipeline} | to_stdout {{ write_ndjson }}",
    ]
    lines = "".join(json.dumps(record) + "\n" for record in records)
    env = {"HOME": str(folder), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(command, input=lines, capture_output=True, text=True, env=env, cwd=folder, timeout=120)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("seed", range(12))
def test_the_same_records_are_kept(seed, tmp_path):
    rng = random.Random(seed)
    fields = rng.sample(sorted(VALUES), rng.randint(1, 3))
    options = {"limit": 1 + seed % 3} | ({"distance": rng.choice([1, 2, 5, 30])} if seed % 4 else {})
    drawn = [{name: rng.choice(values) for name, values in VALUES.items()} for _ in range(750)]
    bursts = [record for record in drawn for _ in range(rng.choice([1, 1, 1, 5]))]  # so that every rule drops some
    records = [{"i": i, **record} for i, record in enumerate(bursts)]
    for record in rng.sample(records, 100):
        del record[fields[0]]
    arguments = ", ".join([*fields, *(f"{name}={value}" for name, value in options.items())])

    theirs = tenzir(f"deduplicate {arguments}", records, tmp_path)
    ours, _ = fed([{"type": "deduplicate", "fields": fields, "missing": "null", **options}], records)

    assert [record["i"] for record in ours] == [record["i"] for record in theirs]
    assert 0 < len(ours) < len(records)


@pytest.mark.parametrize("distance", [2, 6])
def test_count_field_agrees_until_tenzir_lets_a_count_lapse(distance, tmp_path):
    rng = random.Random(distance)
    records = [{"i": i, "a": rng.choice("wxyz")} for i in range(1500)]
    last_seen, gaps = {}, []
    for record in records:
        gaps.append(record["i"] - last_seen.get(record["a"], record["i"]))
        last_seen[record["a"]] = record["i"]

    theirs = tenzir(f"deduplicate a, distance={distance}, count_field=n", records, tmp_path)
    ours, _ = fed([{"type": "deduplicate", "fields": ["a"], "distance": distance, "count_field": "n"}], records)

    assert [{**record, "n": record["n"] * (gaps[record["i"]] <= 2 * distance)} for record in ours] == theirs
    assert any(record["n"] for record in theirs)
