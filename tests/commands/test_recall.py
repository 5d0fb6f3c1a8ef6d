"""`sidecar recall`, and `sidecar run` with `retain`."""

import json
import os
import pty
import subprocess
import sys
import time

import pytest

from sidecar.offline import progress
from sidecar.offline.recall.query import Query
from sidecar.offline.recall.run import Recall
from tests.support.recall import NOON, finish_all, recall, retainer_in, store
from tests.support.server import SIDECAR, sidecar

LOGS = ["user=8841 paid", "user=88410 [db] timeout", "user=7 paid \x1b[31m", "café ready"]


@pytest.fixture
def folder(tmp_path):
    """`shop` has a finished segment from noon, and an open one from one o'clock."""
    retainer = retainer_in(tmp_path / "retained")
    store(retainer, [{"log": log} for log in LOGS])
    store(retainer, [{"log": "user=8841 searched"}], "search")
    finish_all(retainer)
    store(retainer, [{"log": "later", "nested": {"status": 503}}], seconds=NOON + 3600)
    return tmp_path / "retained"


def logs(folder, *arguments):
    return [line["record"]["log"] for line in recall("--dir", folder, *arguments, env={"TZ": "UTC"})]


def test_each_line_has_the_record_with_its_time_tenant_and_tag(folder):
    line = {
        "time": "2026-03-02T12:00:00.000Z",
        "tenant": "search",
        "tag": "app",
        "record": {"log": "user=8841 searched"},
    }
    assert recall("--dir", folder, "--tenant", "search") == [line]
    assert b"\x1b" not in sidecar("recall", "--dir", folder).stdout
    assert sidecar("recall", "--dir", folder, "--count").stdout == b"6\n"


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        (["--grep", "user=8841"], LOGS[:2]),
        (["--grep", r"user=8841\b"], LOGS[:1]),
        (["--grep", "[db] timeout"], LOGS[1:2]),
        (["--grep", "[31m"], LOGS[2:3]),
        (["--grep", "(?i)CAFÉ"], LOGS[3:]),
        (["--grep", "503"], ["later"]),
        (["--grep", "8841", "--grep", "paid"], LOGS[:1]),
        (["--since", "2026-03-02 12:30"], ["later"]),
        (["--since", "2026-03-02T13:00:01+01:00", "--until", "2026-03-02T12:00:02Z"], LOGS[1:3]),
        (["--until", "2026-03-02"], [*LOGS, "later"]),
        (["--where", "nested.status=503"], ["later"]),
        (["--where", "nested.status >= 500", "--where", "log~^lat"], ["later"]),
        (["--where", "nested.status!=503"], LOGS),
        (["--where", 'nested.status="503"'], []),
        (["--where", "nested"], ["later"]),
        (["--where", "log=user=8841 paid"], LOGS[:1]),
    ],
)
def test_queries(folder, arguments, wanted):
    assert logs(folder, "--tenant", "shop", *arguments) == wanted


# Each line has the id of its event's pattern, and says whether it continues an event.
WOVEN = [
    *((1, 0, "Error: locked"), (2, 0, "panic: nil"), (1, 1, "  at take"), (3, 0, "served"), (2, 1, "main.go:12")),
    *((1, 1, "  at checkout"), (1, 0, "Error: locked"), (1, 1, "  at take"), (3, 0, "served"), (1, 1, "  at refund")),
]
CHECKOUT, REFUND = (["Error: locked", "  at take", f"  at {name}"] for name in ("checkout", "refund"))


@pytest.mark.parametrize("size", [1, 3, 10])
def test_an_event_is_returned_whole_however_its_lines_were_stored(tmp_path, size):
    retainer = retainer_in(tmp_path)
    for start in range(0, len(WOVEN), size):
        ids, continues, texts = zip(*WOVEN[start : start + size], strict=True)
        for tenant in ("shop", "other"):
            records = [{"log": text if tenant == "shop" else "not ours"} for text in texts]
            store(retainer, records, tenant, NOON + start, ids=ids, continues=bytes(continues))
        finish_all(retainer)
    assert logs(tmp_path, "--tenant", "shop") == [*CHECKOUT, "panic: nil", "main.go:12", "served", *REFUND, "served"]
    assert logs(tmp_path, "--grep", "refund") == REFUND
    assert logs(tmp_path, "--grep", "panic") == ["panic: nil", "main.go:12"]
    assert logs(tmp_path, "--grep", "locked", "--grep", "checkout", "--id", "000000000001") == CHECKOUT
    assert logs(tmp_path, "--grep", "refund", "--grep", "checkout") == []
    assert logs(tmp_path, "--tenant", "shop", "--since", str(NOON + 7), "--until", str(NOON + 7)) == REFUND


TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.mark.parametrize("typed", [TRACE, f" {TRACE.upper()} ", f"00-{TRACE}-00f067aa0ba902b7-01"])
def test_trace_finds_the_records_of_a_request(tmp_path, typed):
    ours = [
        {"trace_id": TRACE},
        {"trace": {"id": TRACE.upper()}},
        {"headers": {"traceparent": f"00-{TRACE}-b7ad6b7169203331-00"}},
        {"TraceId": bytes.fromhex(TRACE)},
        {"message": f"INFO [shop,{TRACE},b7ad6b7169203331] paid"},
    ]
    others = [{"trace_id": TRACE[:-1] + "7"}, {"sha256": TRACE * 2}, {}]
    store(retainer_in(tmp_path), [record | {"log": n} for n, record in enumerate(ours + others)])
    assert logs(tmp_path, "--trace", typed) == list(range(len(ours)))


def test_trace_takes_other_kinds_of_id(tmp_path):
    short = TRACE[16:]
    texts = ["id=req.12 paid", "id=req.123", "id=req-12", f"b3={short}", f"trace={short:0>32}", TRACE]
    store(retainer_in(tmp_path), [{"log": text} for text in texts])
    assert logs(tmp_path, "--trace", "req.12") == texts[:1]
    assert logs(tmp_path, "--trace", short) == logs(tmp_path, "--trace", f"{short:0>32}") == texts[3:5]


def test_a_tenant_stands_for_every_name_that_its_entry_matches(tmp_path):
    retainer = retainer_in(tmp_path / "retained")
    for name in ("shop", "shop-eu", "shop-US.1", "shop-own", "other", "Other"):
        store(retainer, [{"log": name}], name)
    tenants = {"shop": {"match": ["shop-*"]}, "shop-own": {}, "default": {}}
    (tmp_path / "c.yaml").write_text(json.dumps({"retain": {"dir": "retained"}, "tenants": tenants}))

    def names(*arguments):
        return {line["tenant"] for line in recall("-c", "c.yaml", *arguments, cwd=tmp_path)}

    assert names("--tenant", "shop") == {"shop", "shop-eu", "shop-US.1"}
    assert names("--tenant", "default", "--dir", "retained") == {"other", "Other"}
    assert names("--tenant", "shop-eu", "--tenant", "Other") == {"shop-eu", "Other"}


def test_results_are_in_order_of_time_across_servers_and_tenants(tmp_path):
    for tenant, start in (("b", 2), ("a", 1), ("b", -7200)):
        store(retainer := retainer_in(tmp_path), [{"log": start + n} for n in range(3)], tenant, NOON + start)
        finish_all(retainer)
    assert logs(tmp_path) == [-7200, -7199, -7198, 1, 2, 2, 3, 3, 4]


def test_since_and_until_take_a_time_ago(tmp_path):
    for hours in (3, 1.5, 0.5):
        store(retainer_in(tmp_path), [{"log": hours}], seconds=int(time.time() - hours * 3600))
    assert logs(tmp_path, "--since", "2h", "--until", "1h") == [1.5]


def test_no_match_says_so_and_says_what_is_held(folder):
    done = sidecar("recall", "--dir", folder, "--tenant", "shop", "--since", "2026-03-03T00:00Z")
    assert (done.returncode, done.stdout) == (0, b"")
    assert b"No record matches" in done.stderr and b"from 2026-03-02T12:00:00Z to 2026-03-02T13:00:00Z" in done.stderr
    assert b'none is held for the tenant "shpo"' in sidecar("recall", "--dir", folder, "--tenant", "shpo").stderr


def test_a_damaged_segment_is_named_and_the_rest_is_returned(folder):
    (path,) = folder.rglob("*.zst")
    path.write_bytes(path.read_bytes()[:70] + b"rot" + path.read_bytes()[73:])
    done = sidecar("recall", "--dir", folder)
    assert done.returncode == 1 and str(path).encode() in done.stderr
    assert [json.loads(line)["record"]["log"] for line in done.stdout.splitlines()] == ["user=8841 searched", "later"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give -c or --dir"),
        (["--dir", "missing"], "missing is not a folder"),
        (["--dir", "x" * 300], "File name too long"),
        (["--dir", ".", "--send"], "--send needs -c"),
        (["--dir", ".", "--id", "xyz"], "12 hex digits"),
        (["--dir", ".", "--trace", " "], "give a request's id"),
        (["--dir", ".", "--where", "=502"], "give a field and a value"),
        (["--dir", ".", "--where", "ms>slow"], "takes a number"),
        (["--dir", ".", "--since", "soon"], "--since"),
        (["--dir", ".", "--since", "1h", "--until", "2h"], "it is later than the end"),
        (["-c", "plain.yaml"], "has no `retain`"),
        (["-c", "retain.yaml", "--send"], "--send needs a next hop"),
    ],
)
def test_mistakes_get_a_message(tmp_path, arguments, message):
    (tmp_path / "plain.yaml").write_text("tenants: {}")
    (tmp_path / "retain.yaml").write_text("retain: {dir: .}")
    done = sidecar("recall", *arguments, cwd=tmp_path)
    assert done.returncode and message in done.stderr.decode()


def test_one_hours_folder_is_not_taken_for_an_empty_one(folder):
    done = sidecar("recall", "--dir", next(folder.rglob("*.zst")).parent)
    assert done.returncode == 1 and b"give the folder above it" in done.stderr


def test_it_does_not_say_that_nothing_is_held_where_it_could_not_read(folder):
    next(folder.glob("*.journal")).write_bytes(b"rot" * 100)
    done = sidecar("recall", "--dir", folder, "--tenant", "other")
    assert done.returncode == 1 and done.stderr.endswith(b"No record matches in what could be read.\n")


@pytest.mark.parametrize("arguments", [[], ["--count"]])
def test_an_output_that_is_full_gets_a_message(folder, arguments):
    with open("/dev/full", "wb") as full:
        done = subprocess.run([*SIDECAR, "recall", "--dir", folder, *arguments], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"Error: cannot write the output: No space left on device\n")


def test_a_send_that_got_nothing_through_keeps_its_times_for_the_next_try(tmp_path, sink):
    store(retainer_in(tmp_path), [{"log": "about to leave the range"}], seconds=int(time.time()) - 3600 + 6)
    config = {"retain": {"dir": "."}, "listen": {"forward": {"address": "127.0.0.1:24224", "to": sink.to}}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    arguments = "recall", "-c", "config.yaml", "--send", "--since", "1h"
    sink.policy = lambda *_: "close"
    assert b"keeps failing" in sidecar(*arguments, cwd=tmp_path).stderr  # it tries for more than 7 seconds
    sink.release()
    assert sidecar(*arguments, cwd=tmp_path).returncode == 0 and len(sink.records) == 1


def test_a_reader_that_stops_early_is_no_error(tmp_path):
    store(retainer_in(tmp_path), [{"log": "x" * 100}] * 5000)
    command = f"{' '.join(SIDECAR)} recall --dir {tmp_path} | head -1"
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], capture_output=True)
    assert (done.returncode, done.stderr, done.stdout.count(b"\n")) == (0, b"", 1)


def test_a_slow_search_shows_its_progress_on_a_terminal(tmp_path, monkeypatch):
    store(retainer_in(tmp_path), [{"log": "x"}])
    monkeypatch.setattr(progress, "_AFTER_SECONDS", 0)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    with open(theirs, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        Recall(tmp_path, None, None, print).count(Query())
        assert "━".encode() in os.read(ours, 1 << 16)
    os.close(ours)


def run(tmp_path, *arguments, folder="retained", **rule):
    config = {"retain": {"dir": folder}, "tenants": {"default": {"rules": [{"type": "condense", **rule}]}}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    lines = [f"order {1000 + number} was shipped" for number in range(9)]
    done = sidecar("run", "-q", "-c", "config.yaml", *arguments, stdin="\n".join(lines).encode(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return lines, done


def test_run_retains_what_it_drops(tmp_path):
    lines, done = run(tmp_path)
    assert len(done.stdout.splitlines()) == 2
    assert [line["record"]["log"] for line in recall("-c", "config.yaml", cwd=tmp_path)] == lines[1:]
    assert [path.suffix for path in tmp_path.glob("retained/**/*.*")] == [".zst"]


def test_run_retains_nothing_in_a_dry_run_or_when_told_not_to(tmp_path):
    run(tmp_path, dry_run=True)
    run(tmp_path, "--no-retain")
    assert not list(tmp_path.glob("retained/*"))


def test_run_leaves_the_folder_alone_if_only_the_environment_names_the_configuration(tmp_path):
    lines, with_flag = run(tmp_path, "--no-retain")
    done = sidecar("run", stdin="\n".join(lines).encode(), cwd=tmp_path, env={"SIDECAR_CONFIG": "config.yaml"})
    assert done.returncode == 0 and done.stdout.count(b"\n") == with_flag.stdout.count(b"\n") == 2
    assert not (tmp_path / "retained").exists()


def test_run_drops_nothing_that_it_cannot_retain(tmp_path):
    lines, done = run(tmp_path, folder="/proc/retained")
    assert done.stdout.decode().splitlines() == lines and b"could not be retained: /proc/retained" in done.stderr
    assert b"--no-retain" in done.stderr


def test_the_report_of_run_says_where_it_has_put_records(tmp_path):
    lines, _ = run(tmp_path)
    done = sidecar("run", "-c", "config.yaml", stdin="\n".join(lines).encode(), cwd=tmp_path)
    assert b"8 retained in retained; add --no-retain" in done.stderr
