"""Writes the tests of a team file, from records of the team's own sample.

A test's output is what the rules really gave. It is kept only if that output shows what the test's name says.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from sidecar.chunk import UNREADABLE, Chunk, Record, fields, jsonable, pack, show, unpack
from sidecar.config.convert import convert
from sidecar.config.documents import parse_document
from sidecar.config.options import DEFAULT_TENANT, Config
from sidecar.errors import ConfigError
from sidecar.offline.cases import run_case
from sidecar.offline.replay import Replay
from sidecar.offline.suggest.measure import Example
from sidecar.offline.suggest.metadata import Removal
from sidecar.offline.suggest.study import Study
from sidecar.offline.suggest.yaml_text import one_line

Records = list[dict[str, Any]]

_TRIED, _LARGEST_BYTES, _REPEATS = 10, 2000, 4
_FAILURE = re.compile(rb"(?i)error|fail|fatal|panic|exception")
_PLACEHOLDER = {"log": "a line from this team"}  # for a sample whose records are too large, or that YAML cannot hold


def team_tests(
    study: Study, rules: list[dict[str, Any]], examples: list[Example], removal: Removal | None
) -> list[str]:
    """Returns the items of `tests:`. There is always at least one, since `sidecar test` fails with none."""
    paths = [path.steps for path in removal.shares] if removal else []

    def small(record: Record, with_metadata: bool = False) -> dict[str, Any] | None:
        """Copies no value of the metadata, as annotations are large and can hold secrets."""
        chunk = Chunk([record])
        for path in paths:
            example = pack("example") if with_metadata and chunk.present(path)[0] else None
            chunk = chunk.write(path, [example])[0] if example else chunk.remove(path)
        try:
            members: dict[str, Any] = jsonable(fields(chunk.record(0)))
            return members if len(pack(members)) <= _LARGEST_BYTES else None
        except UNREADABLE:
            return None

    def first(name: str, inputs: Iterable[list[Any]], shows: Callable[[Records, Records], bool]) -> list[str]:
        usable = itertools.islice((records for records in inputs if None not in records), _TRIED)
        return next(filter(None, (_test(name, rules, records, shows) for records in usable)), [])

    spread = study.sample.spread()[0].records()
    pairs = [(small(example.kept), small(example.merged)) for example in examples]
    repeats: list[list[Any]] = [[kept, *[merged] * _REPEATS] for kept, merged in pairs[: _TRIED // 2]]
    repeats += [[kept] * (_REPEATS + 1) for kept, _ in pairs[: _TRIED // 2 - 1]] + [[_PLACEHOLDER] * (_REPEATS + 1)]
    if any(rule.get("dry_run") for rule in rules):
        return first("a dry run changes nothing", repeats, lambda sent, got: got == sent)
    tests = []
    if examples:
        tests += first("the first record passes, and its repeats are dropped", repeats, _drops_repeats)
        # Records that differ in more than their numbers and ids, with failures first.
        varied = {re.sub(r"[0-9a-f.]+", "", show(record.body, _LARGEST_BYTES)): record for record in spread}.values()
        others = map(small, sorted(varied, key=lambda record: not _FAILURE.search(record.body)))
        usual = next((kept for kept, _ in pairs if kept), None)
        different = ([*[usual] * (_REPEATS + 1), other] for other in others if other != usual)
        tests += first("a different record passes among repeats", different, _passes_the_last)
    if removal:
        bulky = ([small(record, True)] for record in spread if small(record, True) != small(record))
        tests += first("the metadata is removed", bulky, lambda sent, got: len(got) == 1 and got != sent)
    singles: list[list[Any]] = [*([small(record)] for record in spread[: _TRIED - 1]), [_PLACEHOLDER]]
    return tests or first("a record passes unchanged", singles, lambda sent, got: got == sent)


def _drops_repeats(sent: Records, got: Records) -> bool:
    return got[0] == sent[0] and len(got) <= 2


def _passes_the_last(sent: Records, got: Records) -> bool:
    return sent[-1] in got and not any(got.count(record) > 1 for record in got) and len(got) < len(sent)


def _test(
    name: str, rules: list[dict[str, Any]], sent: Records, shows: Callable[[Records, Records], bool]
) -> list[str]:
    """Returns no lines if the output does not show what it should, or if the test would not pass as it is written."""
    replay = Replay(convert({"tenants": {DEFAULT_TENANT: {"rules": rules}}}, Config))
    chunks = [out for body in map(pack, sent) for out in replay.feed(Chunk([Record(body, 0, body)]))] + replay.finish()
    got = [jsonable(unpack(record.body)) for chunk in chunks for record in chunk.records()]
    lines = [f"  - name: {name}", "    input:", *_inputs(sent), "    output:", *(f"      - {one_line(r)}" for r in got)]
    return lines if shows(sent, got) and _passes(rules, lines) else []


def _inputs(records: Records) -> Iterator[str]:
    return (f"      - record: {one_line(record)}" for record in records)


def _passes(rules: list[dict[str, Any]], lines: list[str]) -> bool:
    """Reads the test back as `sidecar test` would, because YAML reads a few JSON values differently, such as 1e-07."""
    try:
        tests = parse_document(Path("team.yaml"), "\n".join(["tests:", *lines]).encode())
        config = convert({"tenants": {DEFAULT_TENANT: {"rules": rules, **tests}}}, Config)
        return run_case(config, DEFAULT_TENANT, config.tenants[DEFAULT_TENANT].tests[0]).passed
    except (ConfigError, ValueError):
        return False
