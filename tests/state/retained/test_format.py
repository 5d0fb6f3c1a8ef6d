"""Format 1 of retained records. A server wrote tests/data/retained-1, which must never be made again."""

import json
import subprocess
import sys

from tests.manual.pages import ROOT, blocks
from tests.support import calls
from tests.support.programs import require
from tests.support.recall import recall
from tests.support.relays import sink_for
from tests.support.server import sidecar

STORED = ROOT / "tests/data/retained-1"
LINES = [f"order {hundreds + number} was shipped" for hundreds in (100, 200, 300, 400) for number in (1, 2, 3)]


def text(record):
    return record.get("log") or record.get("message") or record["body"]


def test_a_finished_and_an_open_segment_of_format_1_are_read_whole():
    lines = recall("--dir", STORED)
    assert [text(line["record"]) for line in lines] == LINES
    assert [(line["time"][17:], line["tenant"], line["tag"], line["id"]) for line in lines[::3]] == [
        ("20.000Z", "default", "kube.shop", "a1d49bee5faa"),
        ("21.000Z", "default", "", "0bcf9c25d352"),
        ("22.000Z", "default", "", "7f81f45536ee"),
        ("23.000Z", "default", "kube.shop", "a1d49bee5faa"),
    ]


def test_they_can_still_be_sent_in_each_protocol(tmp_path):
    sinks = {"forward": sink_for("forward"), "vector": sink_for("vector"), "otlp": sink_for("otlp-grpc")}
    listen = {name: {"address": f"unix:{name}", "to": sink.start().to} for name, sink in sinks.items()}
    (tmp_path / "config.yaml").write_text(json.dumps({"listen": listen}))
    subprocess.run(["cp", "-r", STORED, tmp_path / "retained"], check=True)
    done = sidecar("recall", "-c", "config.yaml", "--dir", "retained", "--send", cwd=tmp_path)
    for sink in sinks.values():
        sink.stop()
    assert done.returncode == 0, done.stderr
    assert sorted(text(record) for sink in sinks.values() for record in sink.records) == LINES
    outer, _, log = calls.otlp_logs(sinks["otlp"].calls[0][1])[0]
    assert (calls.otlp_pairs(outer.resource.attributes), log.time_unix_nano) == (
        {"pod": "web-1"},
        1_700_000_002 * 10**9,
    )


def test_the_manuals_program_reads_them():
    require("zstd")
    (program,) = blocks("docs/contributing/formats.md", "python", "Retained records")
    printed = subprocess.check_output([sys.executable, "-c", program, *sorted(STORED.glob("*/*"))], text=True)
    assert [line in row for line, row in zip(LINES, printed.splitlines(), strict=True)] == [True] * 12
