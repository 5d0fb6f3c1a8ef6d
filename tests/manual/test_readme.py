"""The README's way from a sample to live traffic, typed as it stands."""

import collections
import json
import urllib.request

from tests.manual.pages import blocks
from tests.support.programs import eventually, listening, require

_, PREPARE, START, GO_LIVE, WRITE, CRASH, STOP, *_ = blocks("README.md", "sh")


def test_suggest_gives_the_third_team_a_valid_file(shell):
    assert "tenants: 3, rules: 3" in shell.type(PREPARE)


def test_three_teams_a_dry_run_a_reload_and_a_crash(shell):
    require("fluent-bit")
    folder = shell.folder / "build/examples/teams"

    def arrived():
        out = folder / "out.jsonl"
        return [json.loads(line) for line in (out.read_text() if out.exists() else "").split("\n")[:-1]]

    def metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{shell.ports[9464]}/metrics") as answer:
            return answer.read().decode()

    shell.type(PREPARE + START)
    eventually(lambda: len(arrived()) == 212, 60)
    assert shell.type(GO_LIVE).count("(dry run)") == 3
    eventually(lambda: 'dry_run="true"' not in metrics())
    shell.type(WRITE)
    eventually(lambda: len(arrived()) >= 212 + 3 + 8)
    assert collections.Counter(next(iter(record)) for record in arrived()[212:]) == {"time": 3, "event_id": 8}
    shell.type(CRASH)
    eventually(lambda: listening(shell.ports[9464]))
    eventually(lambda: sum(record.get("requests", 0) for record in arrived()) >= 80, 60)
    shell.type(STOP)
