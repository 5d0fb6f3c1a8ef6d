"""Writes the suggested rules as a configuration file, with the findings as comments."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from sidecar.chunk import Chunk, Record, show
from sidecar.offline.suggest.candidates import CONDENSE, meaning
from sidecar.offline.suggest.measure import Example
from sidecar.offline.suggest.outcomes import contrast
from sidecar.offline.suggest.profile import Field, Role
from sidecar.offline.suggest.study import Study, Suggestion
from sidecar.text import human_size, printable, table

_MOST_FIELDS, _MOST_EXAMPLES, _MOST_DIFFERENCES = 25, 3, 4
_MESSAGE_WIDTH, _VALUE_WIDTH = 260, 44
_SEVERE = {"error", "err", "fatal", "critical", "crit", "panic", "alert", "emerg", "severe"}


def advice(study: Study, picked: Suggestion | None, tenant: str, dry_run: bool) -> Iterator[str]:
    """Each candidate becomes a tenant named after it. If one is `picked`, it alone is written, as `tenant`."""
    shown = [picked] if picked else study.suggestions
    yield from _comments(_about(study))
    yield from _comments(["", *_fields(study)])
    if study.unprofitable and not picked:
        yield from _comments(["", *_left_out(study)])
    for suggestion in () if picked else study.unsafe:
        yield from _comments(["", *why_unsafe(study, suggestion)])
    if not shown:
        if not study.unprofitable and not study.unsafe:
            yield from _comments(["", "No rule would drop even 1% of these records. Try a longer --window or sample."])
        yield "tenants: {}"
        return
    yield from _comments(["", *_overview(shown), "", *_next_steps(study, picked, dry_run)])
    yield "tenants:"
    for suggestion in shown:
        yield ""
        yield from _comments(_findings(study, suggestion), "  ")
        yield f"  {_scalar(tenant) if picked else suggestion.name}:"
        yield "    rules:"
        for index, line in enumerate(_options(suggestion.rule | ({"dry_run": True} if dry_run else {}))):
            yield f"      {' ' if index else '-'} {line}"


def _comments(lines: Iterator[str] | list[str], indent: str = "") -> Iterator[str]:
    return (f"{indent}# {printable(line)}".rstrip() for line in lines)


def _scalar(value: object) -> str:
    """Writes a YAML scalar. Text is quoted unless every YAML reader would take it for text."""
    if not isinstance(value, str):
        return json.dumps(value)
    plain = re.fullmatch(r"[A-Za-z_][\w./-]*|[0-9]+[a-z]{1,2}", value, re.ASCII)
    reserved = value.lower() in ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
    return value if plain and not reserved else "'" + value.replace("'", "''") + "'"


def _options(rule: dict[str, Any]) -> Iterator[str]:
    for name, value in rule.items():
        if not isinstance(value, list):
            yield f"{name}: {_scalar(value)}"
        elif all(isinstance(item, str) for item in value):
            yield f"{name}: [{', '.join(map(_scalar, value))}]"
        else:
            yield f"{name}:"
            for item in value:
                own = (
                    [f"{kind}: {_scalar(pattern)}" for kind, pattern in item.items()] if isinstance(item, dict) else []
                )
                yield f"  - {own[0] if own else item}"


def _about(study: Study) -> Iterator[str]:
    sample = study.sample
    part = "all" if sample.whole else "the first"
    size = human_size(sum(chunk.size() for chunk in sample.chunks))
    name, form = sample.source.name, sample.decoder.format
    yield f"Measured on {part} {study.records:,} records ({size}) of {name}, read as {form}."
    if sample.decoder.not_json:
        yield f"{sample.decoder.not_json:,} more lines are not JSON objects; they pass, and count as kept."
    if study.untimed == study.records:
        yield "No time was found in the records (see --time-field), so the whole sample counts as one window."
        yield "These savings are therefore UPPER BOUNDS, unless it really arrived within one window."
        return
    where = f'"{study.time_field}"' if study.time_field else "the entries"
    yield f"Their times are in {where} and span {timedelta(seconds=study.span_ns // 10**9)}."
    if study.untimed:
        yield f"{study.untimed:,} records have no time, and count as one window, which flatters the saving."


def _fields(study: Study) -> Iterator[str]:
    varying = sorted((field for field in study.fields if field.role != Role.CONSTANT), key=lambda f: -f.distinct)
    rows: list[tuple[str, ...]] = [("field that varies", "looks like", "in the key", "values seen")]
    for field in varying[:_MOST_FIELDS]:
        first = next((suggestion.name for suggestion in study.suggestions if field in suggestion.ignored), None)
        in_key = f'not from "{first}" on' if first else "always"
        rows.append(
            (_cut(str(field.path), _VALUE_WIDTH), field.role, in_key, f"{field.distinct:,} in {field.present:,}")
        )
    yield from table(rows, 3) if varying else ["No field varies."]
    if len(varying) > _MOST_FIELDS:
        yield f"and {len(varying) - _MOST_FIELDS} more"
    if varying and any(suggestion.name == CONDENSE for suggestion in study.suggestions):
        yield f'"{CONDENSE}" has no fixed key. It learns which parts of each field vary.'
    worded = any(field.role == Role.TEXT or any(" " in text for text in field.strings) for field in study.fields)
    if study.suggestions and not worded:
        yield "No field is a message. If these are events (orders, readings), their ids and numbers ARE the data."


def _saved(before: int, after: int) -> str:
    return f"{(before - after) / before:.1%}"


def _left_out(study: Study) -> Iterator[str]:
    names = ", ".join(suggestion.name for suggestion in study.unprofitable)
    most = max(suggestion.result.suppressed for suggestion in study.unprofitable)
    yield f"Left out, as their summaries cost about all that they save: {names}."
    yield f"With --no-summary they drop up to {most / study.records:.1%} of the records."


def why_unsafe(study: Study, suggestion: Suggestion) -> Iterator[str]:
    assert suggestion.result.hidden
    count, kept, merged = suggestion.result.hidden
    ours, theirs = (_cut(words, _VALUE_WIDTH) for words in contrast(kept, merged))
    yield (
        f'"{suggestion.name}" is left out, as it merges {count:,} {"record" if count == 1 else "records"} '
        f"into one of another severity or status, such as {theirs} into {ours}:"
    )
    yield f"  kept     {_cut(_message(kept, study.fields), _MESSAGE_WIDTH)}"
    yield f"  dropped  {_cut(_message(merged, study.fields), _MESSAGE_WIDTH)}"


def _overview(shown: list[Suggestion]) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [
        ("candidate", "records out", "of them summaries", "records saved", "bytes saved", "memory")
    ]
    for name, _, _, result in shown:
        t = result.traffic
        saved = _saved(t.received, t.emitted), _saved(t.received_bytes, t.emitted_bytes)
        rows.append((name, f"{t.emitted:,}", f"{result.summaries:,}", *saved, human_size(result.memory_bytes)))
    yield from table(rows, 1)
    yield "Memory is the rule's peak over this sample, for one tenant name."


def _next_steps(study: Study, picked: Suggestion | None, dry_run: bool) -> Iterator[str]:
    sample, path = study.sample, study.sample.source.path
    run = ["sidecar", "run", "-c", "rules.yaml", "--format", str(sample.decoder.format)]
    run += [] if picked else ["--tenant", study.suggestions[0].name]
    run += ["--time-field", str(study.time_field)] if study.time_field else []
    file = "FILE" if path == "-" else shlex.quote(f"./{path}" if path.startswith("-") else path)
    if sample.whole or sample.decoder.format == "msgpack":
        scope = "repeat a measurement" if sample.whole else "measure the whole file"
        command = f"{shlex.join(run)} {file}"
    else:
        scope, command = "repeat a measurement", f"gzip -dcf {file} | head -n {sample.lines} | {shlex.join(run)}"
    yield f"Save this as rules.yaml. To {scope}:"
    yield f"  {command} > /dev/null"
    if not picked:
        yield "To use a candidate, print it alone with --pick NAME --tenant YOURS."
    if not dry_run:
        yield "To watch a rule on live traffic before it drops anything, add --dry-run."
    for field in study.fields:
        if field.role == Role.OUTCOME and (severe := sorted(s for s in field.strings if s.lower() in _SEVERE)):
            yield f"To exempt errors, add `unless: {{field: {_scalar(str(field.path))}, in: [{', '.join(severe)}]}}`."
            break


def _findings(study: Study, suggestion: Suggestion) -> Iterator[str]:
    result = suggestion.result
    yield meaning(suggestion.name)
    yield f"It drops {result.suppressed:,} of {study.records:,} records" + (
        f", and reports them in {result.summaries:,} summaries." if result.summaries else "."
    )
    if any(isinstance(mask, dict) and "keep" in mask for mask in suggestion.rule.get("normalize", ())):
        yield "The `keep` patterns hold status codes and names apart."
    if result.evicted:
        yield "It filled the default max_size and forgot keys; more memory would save more."
    yield "For example (kept | dropped):"
    varied: dict[str, Example] = {}
    for example in result.examples:
        varied.setdefault(re.sub(r"\S*[0-9]\S*", "", _message(example.kept, study.fields)), example)
    for example in itertools.islice(varied.values(), _MOST_EXAMPLES):
        yield f"  {example.dropped:,} like {_cut(_message(example.kept, study.fields), _MESSAGE_WIDTH)}"
        yield from (f"      {line}" for line in _differences(example, study, suggestion))


def _message(record: Record, fields: list[Field]) -> str:
    """Returns the record's longest message, or the whole record if it has none."""
    texts = (_shown(record, field) for field in fields if field.role in (Role.TEXT, Role.CONSTANT, Role.OUTCOME))
    return max((text for text in texts if " " in text), key=len, default=show(record.body, _MESSAGE_WIDTH))


def _differences(example: Example, study: Study, suggestion: Suggestion) -> Iterator[str]:
    """Lists the fields in which the two records differ. Those that an earlier candidate ignored come last."""
    place = study.suggestions.index(suggestion)
    earlier = study.suggestions[place - 1].ignored if place else []
    pairs = {field: (_shown(example.kept, field), _shown(example.merged, field)) for field in study.fields}
    differing = [field for field, (kept, merged) in pairs.items() if kept != merged]
    told = [field for field in differing if field not in earlier][:_MOST_DIFFERENCES]
    for field in told:
        yield f"{field.path}: {_contrast(*pairs[field])}"
    if rest := [str(field.path) for field in differing if field not in told]:
        yield f"and in {_cut(', '.join(rest), _MESSAGE_WIDTH)}"


def _shown(record: Record, field: Field) -> str:
    (value,) = Chunk([record]).read(field.path.steps)
    return "(absent)" if value is None else show(value, 4000)


def _contrast(kept: str, merged: str) -> str:
    """Shows the last few words in which two texts differ. The first difference is usually only a time."""
    left, right = ((text.strip('"') if " " in text else text).split(" ") for text in (kept, merged))
    words = zip(left, right, strict=True) if len(left) == len(right) else [(kept, merged)]
    pairs = [pair for pair in words if pair[0] != pair[1]]
    shown = (" | ".join(_cut(word, _VALUE_WIDTH) for word in pair) for pair in pairs[-3:])
    return "…,  " * (len(pairs) > 3) + ",  ".join(shown)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}…{text[1 - width // 2 :]}"
