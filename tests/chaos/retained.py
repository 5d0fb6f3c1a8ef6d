"""The traffic of a run with `retain`. Every record is different, and must be at the next hop or come back by recall."""

import collections
import json
import subprocess

from tests.support.server import SIDECAR

_BY_ARRIVAL = {"window": "300ms", "clock": "arrival"}
_TEXTS = ("payment accepted for user {}", "cache warmed in {} ms", "served order {} to the café")
_RULES = ("deduplicate", "condense", "aggregate")


def record(number):
    """All records meet `deduplicate`, and a third of them repeat a key. The others go on to the rule that they name."""
    rule = _RULES[number % 3]
    key = f"repeat {number // 30}" if rule == "deduplicate" else f"only {number}"
    extra = {"ratio": number / 4, "tags": ["a", {"b": True}]}
    return {
        "body": _TEXTS[number // 3 % 3].format(number),
        "attributes": {"n": number, "rule": rule, "key": key} | extra,
    }


def _number(found):
    """None unless it equals a record that was sent, field for field. A summary has more fields."""
    number = found.get("attributes", {}).get("n")
    return number if isinstance(number, int) and repr(_sorted(found)) == repr(_sorted(record(number))) else None


def _sorted(found):
    return sorted((found | {"attributes": sorted(found["attributes"].items())}).items())


class Records:
    chunk_records = 150
    rules = (
        {"type": "deduplicate", "fields": ["attributes.key"], "summary": True, **_BY_ARRIVAL},
        {"type": "condense", "when": {"field": "attributes.rule", "equals": "condense"}, "fields": ["body"]}
        | _BY_ARRIVAL,
        {
            "type": "aggregate",
            "when": {"field": "attributes.rule", "equals": "aggregate"},
            "count_field": "count",
            "window": "300ms",
        },
    )

    def __init__(self):
        self._arrived = set()

    def encoder(self, encode):
        size = self.chunk_records
        return lambda chunk: encode([record(number) for number in range(chunk * size, (chunk + 1) * size)])

    def note(self, payload, decode):
        self._arrived.update([_number(each) for each in decode(payload)])

    def figures(self, chunks, folder):
        recalled, sent = collections.Counter(map(_number, _recall(folder / "retained"))), chunks * self.chunk_records
        altered, missing = recalled.pop(None, 0), set(range(sent)) - self._arrived
        only_recalled = collections.Counter(_RULES[number % 3] for number in missing & recalled.keys())
        assert len(only_recalled) == len(_RULES), f"a rule has retained nothing: {only_recalled}"
        return {
            "only_recalled": only_recalled.total(),
            "lost": len(missing - recalled.keys()),
            "altered": altered,
            "recalled_twice": recalled.total() - len(recalled),
        }


def _recall(folder):
    with subprocess.Popen([*SIDECAR, "recall", "--dir", folder], stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            found = json.loads(line)["record"]
            yield {name: value for name, value in found.items() if value or name not in ("resource", "scope")}
    assert process.returncode == 0, "recall failed"
