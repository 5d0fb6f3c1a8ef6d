"""The commands of docs/getting-started.md, typed as they stand."""

import collections
import json
import re

from tests.manual.pages import blocks
from tests.support.programs import require

STEPS = blocks("docs/getting-started.md", "sh")


def test_the_first_step_condenses_a_file_with_no_configuration(shell):
    shown = shell.type("".join(STEPS[:2]))
    records = [json.loads(line) for line in shown.splitlines() if line.startswith("{")]
    assert len(records) < 15 and sum(record.get("dedup", {"count": 1})["count"] for record in records) == 120
    assert "tenants: 3, rules: 3" in shown


def test_three_teams_a_dry_run_a_reload_and_a_crash(shell):
    require("fluent-bit")
    shown = shell.type("".join(STEPS))
    assert set(re.findall(r"(\w+) \(dry run\)", shown)) == {"condense", "deduplicate", "aggregate"}
    assert sum(map(int, re.findall(r'"requests":(\d+)', shown))) == 80
    written = list(map(json.loads, (shell.folder / "build/examples/teams/out.jsonl").read_text().splitlines()))
    live = [record for record in written[212:] if not record.keys() & {"dedup", "requests"}][:24]
    assert collections.Counter(next(iter(record)) for record in live) == {"time": 16, "event_id": 8}
    assert sum(record.get("level") == "audit" for record in live) == 11
    assert sum(record.get("level") == "error" for record in live) == 3
    assert "GET /cart 200 in 8412 ms" in [record.get("log") for record in live]
