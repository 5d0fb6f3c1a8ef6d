"""The commands of docs/getting-started.md, typed as they stand."""

import collections
import json
import re

from tests.manual.pages import blocks
from tests.support.programs import require

STEPS = blocks("docs/getting-started.md", "sh")


def test_suggest_gives_the_third_team_a_valid_file(shell):
    assert "tenants: 3, rules: 3" in shell.type(STEPS[0])


def test_three_teams_a_dry_run_a_reload_and_a_crash(shell):
    require("fluent-bit")
    shown = shell.type("".join(STEPS))
    assert shown.count("(dry run)") == 3
    assert sum(map(int, re.findall(r'"requests":(\d+)', shown))) == 80
    live = list(map(json.loads, (shell.folder / "build/examples/teams/out.jsonl").read_text().splitlines()))[212:233]
    assert collections.Counter(next(iter(record)) for record in live) == {"time": 13, "event_id": 8}
    assert sum(record.get("level") == "audit" for record in live) == 11
