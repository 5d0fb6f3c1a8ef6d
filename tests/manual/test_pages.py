"""What the manual says to type is typed. tests/deploy does that for the Kubernetes page, as far as it can be done."""

import json
import re

import pytest
import yaml

from bench.loghub import CONDENSE
from tests.archive.archives import CHANNEL, write_replayed
from tests.manual.pages import PAGES, ROOT, blocks
from tests.support.programs import eventually, listening, require
from tests.support.server import sidecar

SHIPPERS = "docs/guides/shippers.md"
PROGRAMS = {"Fluent Bit": "fluent-bit", "Fluentd": "fluentd", "OpenTelemetry": "otelcol", "Vector": "vector"}
API, FILES = "docs/reference/protocols.md", "docs/guides/files.md"
KUBERNETES = "docs/guides/kubernetes.md"
WITH_OWN_TESTS = {"docs/getting-started.md", "docs/guides/operating.md", API, FILES, KUBERNETES, SHIPPERS}
NOT_TYPED = ("make ", "docker ", "python -m bench", "pip ", "sidecar top  ")  # long runs, an install, a live screen


def commands(page, section=None):
    lines = [line for block in blocks(page, "sh", section) for line in block.splitlines(keepends=True)]
    return "".join(line for line in lines if not line.startswith(NOT_TYPED))


def start_server(shell):
    listen = {"grpc": {"address": "127.0.0.1:50051"}, "admin": {"address": "127.0.0.1:9464"}}
    tenants = {"shop": {"rules": [{"type": "deduplicate"}]}}
    config = json.dumps({"listen": listen, "state": {"dir": "state"}, "tenants": tenants})
    shell.type(f"echo '{config}' > config.yaml; export SIDECAR_CONFIG=$PWD/config.yaml")
    shell.type("sidecar serve 2> server.log & server=$!; unset SIDECAR_CONFIG")
    eventually(lambda: listening(shell.ports[50051]) and listening(shell.ports[9464]))


@pytest.mark.parametrize("page", [page for page in PAGES if page not in WITH_OWN_TESTS and commands(page)])
def test_commands_succeed(shell, page):
    start_server(shell)
    assert shell.type(commands(page))


@pytest.mark.parametrize("section", ["See what is saved", "Reload"])
def test_everyday_commands_succeed(shell, section):
    start_server(shell)
    assert shell.type(commands("docs/guides/operating.md", section))


def texts(written):
    """Each log line in a line of a receiver's output, and whether it is a summary. The Collector writes requests."""
    if "resourceLogs" not in written:
        return [(written.get("log") or written["message"], "dedup" in written)]
    scopes = (scope for resource in written["resourceLogs"] for scope in resource["scopeLogs"])
    logs = (log for scope in scopes for log in scope["logRecords"])
    return [(log["body"]["stringValue"], '"dedup"' in json.dumps(log)) for log in logs]


@pytest.mark.parametrize(("section", "program"), PROGRAMS.items())
def test_a_shippers_first_trial(shell, section, program):
    require(program)
    shell.type("".join(blocks(SHIPPERS, "sh", section)))

    def arrived():
        lines = (line for out in shell.folder.rglob("out.jsonl") for line in out.read_text().split("\n")[:-1])
        return [text for line in lines for text in texts(json.loads(line))]

    eventually(lambda: ("done", False) in arrived(), 60)
    shell.type("sidecar drain")  # in place of the minute's wait
    eventually(lambda: len(arrived()) > 2, 60)
    retry = "the database is busy, retry"
    *passed, summary = arrived()
    assert passed == [(f"{retry} 1", False), ("done", False)]
    assert summary in [(f"{retry} {number}", True) for number in range(2, 10)]  # it is drawn from the repeats


def test_the_client_example(shell):
    start_server(shell)
    (program,) = blocks(API, "python")
    assert "[{'log': 'disk full'}, {'log': 'retrying'}]" in shell.type(f"python - <<'END'\n{program}END")


def test_the_grpcurl_example(shell):
    require("grpcurl")
    start_server(shell)
    assert [json.loads(shell.type(commands(API)))] == list(map(json.loads, blocks(API, "json")))


def test_the_run_commands(shell):
    assert shell.type(commands(FILES, "Filter a file"))


def test_the_archive_commands(shell):
    write_replayed(shell.folder / "data" / CHANNEL)
    (shell.folder / "logs/web").mkdir(parents=True)
    shell.type("""echo '{"time": "2024-01-02T00:00:00Z", "id": 1}' | sed p | gzip > logs/web/a.jsonl.gz""")
    shell.type("touch -d 2024-01-02 logs/web/a.jsonl.gz")
    output = shell.type(commands(FILES, "Deduplicate an archive").replace(" /", " ./"))
    assert "rewritten" in output
    assert shell.type("zcat logs/web/*.gz").count("\n") == 1


@pytest.mark.parametrize("page", [page for page in PAGES if page != KUBERNETES and blocks(page, "yaml")])
def test_configurations_are_valid(page, tmp_path):
    for block in blocks(page, "yaml"):
        config = yaml.safe_load(block)
        config = {"tenants": {"default": {"rules": config}}} if isinstance(config, list) else config
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        secrets = dict.fromkeys(re.findall(r"\$\{(\w+)\}", block), "secret")
        done = sidecar("check", "--rules-only", "-c", tmp_path / "config.yaml", env=secrets)
        assert done.returncode == 0, block + done.stderr.decode()


def test_the_readmes_first_example_leaves_what_it_says(shell):
    shown = shell.type(commands("README.md")).splitlines()
    counts = [json.loads(line).get("dedup", {"count": 1})["count"] for line in shown if line.startswith("{")]
    assert f"the {len(counts)} records that are left of these {sum(counts)}," in (ROOT / "README.md").read_text()
    assert f"One summary counts {max(counts)} ordinary requests" in (ROOT / "README.md").read_text()
    sample = (ROOT / "examples/demo/shop.jsonl").read_text().splitlines()
    odd = [line for line in sample if '"error"' in line or "8412 ms" in line]
    assert len(odd) == 4 and set(odd) <= set(shown)


def test_the_demo_shows_an_outlier_passing(shell):
    after = shell.type("python examples/demo/demo.py").partition("shop, after")[2]
    assert '"log":"GET /cart 200 in 8412 ms"}' in after and '"dedup":{"count":104,' in after


def test_the_readmes_rule_is_the_one_that_is_measured():
    assert yaml.safe_load(blocks("README.md", "yaml")[0])["tenants"]["default"]["rules"] == [CONDENSE]


def test_the_index_lists_every_guide_and_reference_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = [page.removeprefix("docs/") for page in PAGES if page.count("/") == 2]
    assert pages and [page for page in pages if f"({page})" not in index] == []


def test_links_lead_somewhere():
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "x", (ROOT / page).read_text())
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = (ROOT / page).parent / file if file else ROOT / page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page, file, anchor))
    assert broken == []


def test_the_recall_guides_summary_is_real_and_gives_its_records(shell):
    page = "docs/guides/recall.md"
    drop, bring_back, *_ = blocks(page, "sh")
    summary, first = map(json.loads, blocks(page, "json"))
    assert json.dumps(summary["dedup"], separators=",:")[:-1] in shell.type(drop)
    lines = [json.loads(line) for line in shell.type(bring_back).splitlines()]
    assert len(lines) == summary["dedup"]["count"] and lines[0]["record"].items() >= first["record"].items()
