"""`sidecar suggest` on folders and on the output of `tap`, its `metadata` candidate, and `--by-tenant`."""

import gzip
import json
import re
import subprocess

import msgpack
import pytest
import yaml

from sidecar.config.convert import convert
from sidecar.config.documents import read_document
from sidecar.config.options import Config
from tests.commands.test_inputs import START, tapped
from tests.support.process import request, stub_for
from tests.support.programs import eventually
from tests.support.rules import sidecar
from tests.support.server import SIDECAR

BULK = {"labels": {"app.kubernetes.io/name": "cart", "team": "web"}, "annotations": {"key": "hunter2" * 9}}
REMOVE = {"type": "remove", "fields": ["kubernetes.annotations", "kubernetes.labels"]}


def logs(count=120, **more):
    return [{"log": f"cart {n + 1000} saved" if n % 9 else f"charge {n + 1000} failed", **more} for n in range(count)]


def pod(namespace="shop"):
    return {"namespace_name": namespace, "pod_name": "cart-1", **BULK}


def jsonl(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records).encode()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def by_tenant(tmp_path, *arguments, pooled=0, **options):
    status, out, err = sidecar("suggest", "--by-tenant", *arguments, cwd=tmp_path, **options)
    assert status == 0 and (f'{pooled} sampled records belong to "default"' in err if pooled else err == "")
    teams = {file.stem: read_document(file) for file in (tmp_path / "teams").iterdir()}
    for team in teams.values():
        assert list(team) == ["rules"] and convert({"tenants": {"team": team}}, Config)
    return out, teams


def counts_in(out):
    return {name: int(count) for name, count in re.findall(r"(?m)^(\S+) .* (\d+) +\S+% +\S+%$", out)}


def test_a_teams_file_has_its_rules_and_warns_of_removal(tmp_path):
    save(tmp_path, {"all": jsonl(logs(kubernetes=pod()))})
    out, teams = by_tenant(tmp_path, "all")
    team, text = teams["shop"], (tmp_path / "teams/shop.yaml").read_text()
    assert team["rules"] == [{"type": "condense"}, REMOVE]
    assert sidecar("check", "--team", tmp_path / "teams/shop.yaml")[0] == 0
    assert "cannot be recalled" in out and "CANNOT BE RECALLED" in text and "hunter2" not in text


def test_no_value_from_the_sample_reaches_a_file(tmp_path):
    lines = (f"login with hunter2 token=hunter2{n} answered 200 after {n} ms" for n in range(330))
    sample = jsonl({"log": line, "password": "hunter2", "kubernetes": pod()} for line in lines)
    assert len(by_tenant(tmp_path, "-", stdin=sample)[1]["shop"]["rules"]) == 2
    assert "hunter2" not in (tmp_path / "teams/shop.yaml").read_text()
    _, out, err = sidecar("suggest", "-", stdin=sample)
    assert "type: condense" in out and "hunter2" not in out and "hunter2" in err


def test_the_savings_are_those_of_the_output_of_run(tmp_path):
    content = jsonl(logs(kubernetes=pod()), separators=(",", ":"))
    save(tmp_path, {"compact": content, "spaced": jsonl(logs(kubernetes=pod()))})

    def saved(rules):
        (tmp_path / "c.yaml").write_text(json.dumps({"tenants": {"t": {"rules": rules}}}))
        return f"{1 - len(sidecar('run', '-c', 'c.yaml', 'compact', cwd=tmp_path)[1].encode()) / len(content):.1%}"

    out, teams = by_tenant(tmp_path, "spaced")
    both = saved(teams["shop"]["rules"])
    assert out.splitlines()[1].split()[-2:] == [both, saved([{"type": "condense"}])]
    out = sidecar("suggest", "spaced", cwd=tmp_path)[1]
    assert f"It is {saved([REMOVE])} of the bytes" in out and f"the two rules save {both}." in out
    assert yaml.safe_load(out)["tenants"]["metadata"] == {"rules": [REMOVE]}


@pytest.mark.parametrize(
    ("pick", "kinds"),
    [("condense", ["condense"]), ("metadata", ["remove"]), ("metadata,exact", ["deduplicate", "remove"])],
)
def test_metadata_is_removed_only_if_it_is_picked(tmp_path, pick, kinds):
    save(tmp_path, {"all": jsonl(logs(20, kubernetes=pod()) * 9)})
    alone = yaml.safe_load(sidecar("suggest", "--pick", pick, "all", cwd=tmp_path)[1])["tenants"]["default"]["rules"]
    assert [rule["type"] for rule in alone] == kinds
    assert by_tenant(tmp_path, "--pick", pick, "all")[1]["shop"]["rules"] == alone


@pytest.mark.parametrize(
    ("more", "removed"),
    [
        ({"kubernetes": {"pod_labels": BULK, "pod_uid": "0" * 36}}, ["kubernetes.pod_labels", "kubernetes.pod_uid"]),
        ({"kubernetes_annotations": BULK, "kubernetes_pod_name": "x" * 50}, ["kubernetes_annotations"]),
        ({"resource": {"k8s.pod.label.app": "x" * 50, "k8s.pod.name": "x" * 50}}, ['resource["k8s.pod.label.app"]']),
        ({"labels": BULK, "alert": {"annotations": BULK}}, None),
        ({"kubernetes": {"labels": {}}, "stack": "x" * 2000}, None),
    ],
    ids=["vector", "flattened", "otlp", "a log's own", "too small"],
)
def test_only_a_shippers_bulky_fields_are_offered(more, removed):
    tenants = yaml.safe_load(sidecar("suggest", "-", stdin=jsonl(logs(20, **more)))[1])["tenants"]
    assert tenants.get("metadata") == (removed and {"rules": [{"type": "remove", "fields": removed}]})


@pytest.mark.parametrize("kernel", ["", "python"])
def test_tenants_come_from_lines_namespaces_and_paths(tmp_path, kernel):
    text = "".join(record["log"] + "\n\n" for record in logs(30)).encode()
    files = {
        "in/tap.jsonl": b"".join(tapped(r, n, "ab"[n % 2]) for n, r in enumerate(logs(22))),
        "in/pooled.jsonl": tapped({"kubernetes": {"pod_namespace": "c"}}, 0, "default") + tapped({}, 0, "default"),
        "in/cluster.jsonl": jsonl(logs(13, kubernetes=pod("c"))) + b"not json\n",
        "in/d.prod.log.1.gz": gzip.compress(text),
        "in/e/one.jsonl": jsonl(logs(200)),
        "in/e/deep/two.msgpack": b"".join(msgpack.packb([START, record]) for record in logs(5)),
        "in/f.txt": b"only once",
        "in/empty.log": b"",
    }
    save(tmp_path, files)
    out, teams = by_tenant(tmp_path, "--sample", 100, "in", pooled=1, env={"SIDECAR_KERNEL": kernel})
    assert counts_in(out) == {"a": 11, "b": 11, "c": 14, "d.prod": 30, "e": 55, "f": 1}
    assert teams.keys() == counts_in(out).keys() and teams["f"]["rules"] == []


def test_the_field_that_names_the_tenant_is_not_removed(tmp_path):
    lines = b"".join(tapped(record) for record in [*logs(kubernetes=pod()), {"log": "no team"}])
    out, teams = by_tenant(tmp_path, "--tenant-from", "kubernetes.labels.team", "-", stdin=lines, pooled=1)
    assert counts_in(out) == {"web": 120}
    assert teams["web"]["rules"][1]["fields"] == ["kubernetes.annotations"]


def test_every_rule_of_a_dry_run_is_one(tmp_path):
    (team,) = by_tenant(tmp_path, "--dry-run", "-", stdin=jsonl(logs(kubernetes=pod())))[1].values()
    assert team["rules"] == [{"type": "condense", "dry_run": True}, REMOVE | {"dry_run": True}]


def test_no_name_writes_outside_the_folder_or_over_a_file(tmp_path):
    bad = [
        "../up",
        f"{tmp_path}/abs",
        "..",
        ".hidden",
        "a\\b",
        "a*",
        "a?",
        "(other)",
        "x\x1b[2J\nrules: 1",
        "nul\0",
        "é" * 126,
    ]
    taken = ["mine", "link", "other"]
    save(tmp_path, {"teams/mine.yaml": b"mine", "teams/other.yml": b"mine"})
    (tmp_path / "teams/link.yaml").symlink_to("../target")
    lines = b"".join(tapped({"log": "up"}, 0, name) for name in [*bad, *taken, "it's: #1 ${x}"])
    status, out, err = sidecar("suggest", "--by-tenant", "-", stdin=lines, cwd=tmp_path)
    assert status == 1 and err.count("gets no file") == len(err.splitlines()) == len(bad) + len(taken)
    assert (out + err).replace("\n", "").isprintable() and (tmp_path / "teams/mine.yaml").read_text() == "mine"
    names = {"teams", "link.yaml", "mine.yaml", "other.yml", "it's: #1 ${x}.yaml"}
    assert {path.name for path in tmp_path.rglob("*")} == names


def test_any_record_gives_a_file_that_loads(tmp_path):
    odd = {
        "text": {"log": "a \"b\" 'c' ${HOME} \x1b[2J\x7f\x85\u2028\ufeff 😀 #: \\", "<<": {"no": None}, "token": None},
        "float": {"log": "it is up", "n": 1e-07},
        "integer": {"log": "it is up", "n": 2**70},
        "huge": {"log": "word " * 1000},
        "long-key": {"log": "it is up", "k" * 1100: 1},
    }
    files = {f"in/{name}": jsonl([record] * 30) for name, record in odd.items()}
    save(tmp_path, files | {"in/binary": b"caf\xe9 is open\n" * 30})
    _, teams = by_tenant(tmp_path, "in")
    (tmp_path / "c.yaml").write_text("tenants_dir: teams")
    assert len(teams) == 6 and sidecar("check", "-c", "c.yaml", cwd=tmp_path)[0] == 0
    assert all(file.read_text().replace("\n", "").isprintable() for file in (tmp_path / "teams").iterdir())


def test_the_files_of_a_folder_are_sampled_alike_and_replayed_in_time(tmp_path):
    def minutes(first):
        return b"".join(tapped({"log": "up"}, 120 * n, "ab"[first > 0]) for n in range(first, first + 40) for _ in "12")

    save(tmp_path, {"in/app.log": minutes(100), "in/app.log.1": minutes(0)})
    out = sidecar("suggest", "--sample", 40, "--no-summary", "in", cwd=tmp_path)[1]
    assert "the first 40 records" in out and "of 2 files" in out and "2 tenants are measured as one" in out
    assert re.search(r"equal in every field.\n +# 20 records go out", out) and "span 3:38:00" in out


def test_the_printed_command_repeats_the_measurement_of_tapped_lines(tmp_path):
    save(tmp_path, {"tap": b"".join(tapped(record, n, "ab"[n % 2]) for n, record in enumerate(logs()))})
    out = sidecar("suggest", "--pick", "condense", "--tenant", "a", "tap", cwd=tmp_path)[1]
    (tmp_path / "rules.yaml").write_text(out)
    emitted, saved = re.search(r"(\d+) records go out.* (\S+%) of the bytes", out).groups()
    report = sidecar(*re.search(r"sidecar (run .*) FILE >", out)[1].split(), "tap", cwd=tmp_path)[2]
    assert f", {emitted} out" in report and f"{saved} of the bytes" in report and "UPPER BOUNDS" not in out


@pytest.mark.parametrize(
    ("arguments", "lines", "words"),
    [
        (["--by-tenant"], b"\n", "no records"),
        (["--by-tenant"], b"a\n", "see --tenant-from"),
        (["--by-tenant", "--pick", "brave"], b"a\n", "choose from condense"),
        (["--by-tenant", "--tenant", "a"], b"a\n", "does not go with"),
        (["--by-tenant", "--out", "/dev/null/x"], tapped({}), "cannot write /dev/null/x"),
        (["--by-tenant", "--tenant-from", "n"], jsonl({"n": n} for n in range(1001)), "more than 1,000 tenants"),
        (["--out", "x"], b"a\n", "need --by-tenant"),
        (["--pick", "condense,exact"], b"a\n", "one candidate"),
        (["--pick", "metadata"], b"a\n", 'no candidate "metadata"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, arguments, lines, words):
    status, out, err = sidecar("suggest", *arguments, "-", stdin=lines, cwd=tmp_path)
    assert status != 0 and out == "" and words in err and not any(tmp_path.iterdir())


def test_what_tap_prints_of_a_real_server_becomes_a_team_file(serve, tmp_path):
    server = serve({"tenant_from": "kubernetes.namespace_name", "tenants": {"default": {}}})
    stub = stub_for(server)
    command = [*SIDECAR, "tap", "--address", server.address("admin"), "--count", "120", "--for", "60s"]
    with (tmp_path / "sample").open("wb") as sample, subprocess.Popen(command, stdout=sample) as tap:
        eventually(lambda: stub.Process(request(logs(kubernetes=pod()))) and tap.poll() is not None)
    out, teams = by_tenant(tmp_path, "sample")
    assert counts_in(out) == {"shop": 120} and teams["shop"]["rules"] == [{"type": "condense"}, REMOVE]
