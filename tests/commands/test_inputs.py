"""Folders, and the lines of `tap` and `recall`, as the input of `sidecar run`."""

import gzip
import json
import os
import subprocess

import pytest

from sidecar.chunk import SECOND, Origin, Record, pack
from sidecar.wire.lines import describe
from tests.support.server import SIDECAR, sidecar

START = 1_800_000_000


def tapped(record, seconds=0, tenant="shop", tag=b"kube.a", summary_id=None):
    return describe(Record(pack(record), (START + seconds) * SECOND, origin=Origin(tag)), tenant, summary_id)


def numbers(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["n"] for line in done.stdout.splitlines()]


@pytest.mark.parametrize("kernel", ["", "python"])
@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data,
        lambda data: b"\xef\xbb\xbf\r\n" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: "\n".join(json.dumps(json.loads(line), sort_keys=True) for line in data.splitlines()).encode(),
        gzip.compress,
    ],
    ids=["as printed", "by an editor", "by jq -S", "gzip"],
)
def test_a_tapped_record_has_its_own_time_and_tenant(saved, kernel):
    lines = [
        tapped({"k": 1, "n": 1}),
        tapped({"k": 1, "n": 2}, 1, summary_id=7),
        tapped({"k": 1, "n": 3}, 2, tenant="search"),
        tapped({"k": 1, "n": 4}, 3),
        tapped({"k": 1, "n": 5}, 61),
    ]
    done = sidecar(
        "run", "--fields", "k", "--window", "60s", stdin=saved(b"".join(lines)), env={"SIDECAR_KERNEL": kernel}
    )
    assert numbers(done) == [1, 3, 5] and b"warning" not in done.stderr


def test_the_lines_tenant_and_tag_choose_the_rules_unless_a_flag_does(tmp_path):
    rule = {"type": "deduplicate", "fields": ["k"], "when": {"field": "$TAG", "equals": "kube.a"}}
    (tmp_path / "c.yaml").write_text(json.dumps({"tenants": {"shop": {"rules": [rule]}}}))
    origins = [("shop", b"kube.a")] * 2 + [("shop", b"kube.b"), ("search", b"kube.a")]
    lines = b"".join(tapped({"k": 1, "n": n}, 0, *origin) for n, origin in enumerate(origins))
    run = ["run", "-c", tmp_path / "c.yaml"]
    assert numbers(sidecar(*run, stdin=lines)) == [0, 2, 3]
    assert numbers(sidecar(*run, "--tenant", "shop", stdin=lines)) == [0, 2]
    assert numbers(sidecar(*run, "--tag", "kube.a", stdin=lines)) == [0, 3]


def test_only_the_record_is_measured():
    done = sidecar("run", "--limit", 1, stdin=tapped({"n": 1}) * 2)
    assert done.stdout == b'{"n":1}\n' and b"2 in (16 B), 1 out (8 B)" in done.stderr


def test_other_lines_among_tapped_ones_pass_as_they_are():
    others = b'{"tenant":"shop","unreadable":"x"}\n', b'{"time":"2027-01-15T08:00:00Z","tenant":"sh\n'
    done = sidecar("run", "--limit", 1, stdin=others[0] + tapped({"n": 1}) + others[1])
    assert done.stdout == others[0] + b'{"n":1}\n' + others[1] and b"stdin line 3" in done.stderr


@pytest.mark.parametrize(
    ("change", "arguments"),
    [({"level": "info"}, []), ({"record": 7}, []), ({"tag": 1}, []), ({}, ["--format", "jsonl"])],
)
def test_a_log_that_only_resembles_a_tapped_line_is_left_whole(change, arguments):
    line = json.dumps(json.loads(tapped({"n": 1})) | change).encode() + b"\n"
    assert sidecar("run", *arguments, stdin=line).stdout == line


def test_a_folder_is_its_files_in_order_without_our_own_output(tmp_path):
    for name, content in {"b/c.gz": gzip.compress(tapped({"n": 2})), "a": b'{"n":1}', "d": b'{"n":3}\n'}.items():
        for path in (tmp_path / name, tmp_path / ".git" / name, tmp_path / f".{name}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone").symlink_to("nowhere")
    with (tmp_path / "out").open("wb") as out:
        subprocess.run([*SIDECAR, "run", "-q", "--limit", "2", tmp_path], stdout=out, check=True, timeout=60)
    assert (tmp_path / "out").read_bytes() == b'{"n":1}\n{"n":2}\n{"n":3}\n'


def test_a_folder_with_only_hidden_files_is_named(tmp_path):
    (tmp_path / ".keep").touch()
    done = sidecar("suggest", tmp_path)
    assert done.returncode == 1 and b"the folder has no files" in done.stderr
