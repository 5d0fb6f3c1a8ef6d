"""A compacted bucket gives the same rows to `recall`, DuckDB and Spark, through the manual's own queries."""

import json
import os
import random
import struct
import sys
from datetime import datetime

import duckdb
import pytest

from sidecar.chunk import Origin, Record, pack
from sidecar.state.bucket import Bucket
from sidecar.times import SECOND
from tests.manual.pages import blocks
from tests.support.compact import NOON_NS, batch_of, upload
from tests.support.programs import require
from tests.support.recall import recall
from tests.support.s3 import S3
from tests.support.server import sidecar

PAGE, FORMATS = "docs/guides/recall.md", "docs/contributing/formats.md"
TENANTS = ["shop", "007", "a/b=c %41+", "équipe 日本", "NULL", "__HIVE_DEFAULT_PARTITION__", "..", "it's:*?[x]#\\"]
COLUMNS = "tenant", "micros", "tag", "summary_id", "source", "severity", "trace_id", "text", "record"


def entries(rng, count):
    for number in range(count):
        fields = {
            "log": f'{rng.choice(["refund issued", "sold"])} "é😀"\n{number}',
            "level": rng.choice(["info", "warn"]),
        }
        fields |= {"kubernetes": {"container_name": "cart"}, "n": [number, number / 3, None, True]}
        fields |= {"trace_id": rng.randbytes(16).hex()} if number % 2 else {}
        time_ns = NOON_NS + rng.randrange(-1800 * SECOND, 1800 * SECOND)
        head = b"\x92\xd7\0" + struct.pack(">II", *divmod(time_ns, SECOND))
        yield Record(pack(fields), time_ns, head + pack(fields), Origin(b"kube.cart"), number)


def as_row(line):
    fields, time = line["record"], datetime.fromisoformat(line["time"])
    micros = int(time.replace(microsecond=0).timestamp()) * 10**6 + time.microsecond
    moved = fields.get("trace_id"), fields["log"]
    record = {name: None if name in ("log", "trace_id") else value for name, value in fields.items()}
    return line["tenant"], micros, line["tag"], line.get("id"), "cart", fields["level"], *moved, record


def decoded(rows):
    return [(*row[:-1], json.loads(row[-1])) for row in rows]


def in_order(rows):
    return sorted(rows, key=lambda row: row[:2])


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    """The bucket's folder, all its rows, and those that the manual's `recall` finds."""
    server, rng = S3(tmp_path_factory.mktemp("bucket")).start(), random.Random(0)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.env.items():
                patch.setenv(name, value)
            url = f"{server.url}/retained"
            for ids in (range(20), ()):
                batches = (batch_of(entries(rng, 20), each, ids=ids, listener="forward") for each in TENANTS)
                upload(Bucket(url), *batches, is_last=not ids)
            before = recall("--dir", url)
            done = sidecar("compact", "--dir", url)
            assert done.returncode == 0 and not list(server.files.rglob("*.zst")), done.stderr
            after = recall("--dir", url)
            found = recall("--dir", url, "--tenant", "shop", "--grep", "refund issued")
    finally:
        server.stop()
    assert len(after) == 40 * len(TENANTS) and 0 < len(found) < 40
    assert sorted(after, key=repr) == sorted(before, key=repr)
    return server.files, in_order(map(as_row, after)), list(map(as_row, found))


def test_duckdb(bucket, monkeypatch):
    folder, rows, found = bucket
    monkeypatch.chdir(folder)
    query, columns = blocks(PAGE, "sql")[0], ", ".join(COLUMNS).replace("micros", "epoch_us(time)")
    assert decoded(duckdb.sql(f"SELECT {columns} FROM ({query})").fetchall()) == found
    assert in_order(decoded(duckdb.sql(f"SELECT {columns} FROM ({query.partition('WHERE')[0]})").fetchall())) == rows


@pytest.mark.slow
def test_spark(bucket, monkeypatch, tmp_path):
    sql = pytest.importorskip("pyspark.sql")
    require("java")
    folder, rows, found = bucket
    monkeypatch.chdir(folder)
    for name, value in {"SPARK_LOCAL_IP": "127.0.0.1", "LC_ALL": "C.UTF-8", "PYSPARK_PYTHON": sys.executable}.items():
        monkeypatch.setenv(name, value)
    options = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "1", "spark.local.dir": os.fspath(tmp_path)}
    options |= dict.fromkeys(["spark.driver.host", "spark.driver.bindAddress"], "127.0.0.1")
    names = {"spark": sql.SparkSession.builder.master("local[1]").config(map=options).getOrCreate()}
    try:
        exec(blocks(FORMATS, "python", "Compacted records")[0], names)
        columns = [name.replace("micros", "unix_micros(time)") for name in COLUMNS]
        assert decoded(names["found"].selectExpr(*columns).collect()) == found
        assert in_order(decoded(names["logs"].selectExpr(*columns).collect())) == rows
    finally:
        names["spark"].stop()
