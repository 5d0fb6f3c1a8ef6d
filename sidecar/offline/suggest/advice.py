"""Writes the suggested rules as a configuration file, with the findings as comments.

The file may go into git, and any value in the sample may be a secret. So only `examples` quotes the records.
"""

import itertools
import re
import shlex
from collections.abc import Iterator
from datetime import timedelta

from sidecar.chunk import Chunk, Record, show
from sidecar.offline.suggest.candidates import CONDENSE, meaning
from sidecar.offline.suggest.measure import Example
from sidecar.offline.suggest.metadata import METADATA, Removal, saved_share
from sidecar.offline.suggest.outcomes import contrast
from sidecar.offline.suggest.profile import Field, Role
from sidecar.offline.suggest.study import Study, Suggestion
from sidecar.offline.suggest.yaml_text import comments, rule_item, scalar
from sidecar.text import human_size, table

_MOST_FIELDS, _MOST_EXAMPLES, _MOST_DIFFERENCES = 25, 3, 4
_MESSAGE_WIDTH, _VALUE_WIDTH = 260, 44
_SEVERE = {"error", "err", "fatal", "critical", "crit", "panic", "alert", "emerg", "severe"}


def advice(study: Study, picked: list[str], tenant: str, dry_run: bool) -> Iterator[str]:
    """Each candidate becomes a tenant named after it. If some are `picked`, they alone are written, as `tenant`."""
    shown = [suggestion for suggestion in study.suggestions if suggestion.name in picked or not picked]
    removal = study.removal if METADATA in picked or not picked else None
    yield from comments([*about(study), *_caveats(study), "", *_fields(study)])
    if study.unprofitable and not picked:
        yield from comments(["", *_left_out(study)])
    for suggestion in () if picked else study.unsafe:
        yield from comments(["", why_unsafe(suggestion)])
    if shown:
        yield from comments(["", *_overview(shown)])
    elif not picked and not study.unprofitable and not study.unsafe:
        yield from comments(["", "No rule would drop even 1% of these records. Try a longer --window or sample."])
    if study.removal:
        yield from comments(["", *_with_metadata(study, study.removal, shown)])
    entries = [(each.name, findings(study, each), each.rule) for each in shown]
    entries += [(METADATA, removal_findings(removal), removal.rule)] if removal else []
    if not entries:
        yield "tenants: {}"
        return
    yield from comments(["", *_next_steps(study, tenant if picked else entries[0][0], bool(picked), dry_run)])
    yield "tenants:"
    for index, (name, found, rule) in enumerate(entries):
        if picked and index:
            yield from comments(found, " " * 6)
        else:
            yield from ("", *comments(found, "  "), f"  {scalar(tenant) if picked else name}:", "    rules:")
        yield from rule_item(rule | ({"dry_run": True} if dry_run else {}), " " * 6)


def _caveats(study: Study) -> Iterator[str]:
    yield from (f"Note: {note}." for note in study.sample.decoder.notes())
    if unparsed := study.sample.unparsed():
        yield f"{unparsed:,} more lines are not {study.sample.decoder.expected}; they pass, and count as kept."
    if (tenants := len(study.sample.tenants)) > 1:
        yield f"The records of {tenants:,} tenants are measured as one. To keep them apart, add --by-tenant."


def _with_metadata(study: Study, removal: Removal, shown: list[Suggestion]) -> Iterator[str]:
    yield f'"{METADATA}" removes bulky fields, which cannot be recalled. It saves {removal.saved:.1%} of the bytes.'
    if shown:
        saved = saved_share([shown[0].rule, removal.rule], study.sample.chunks)
        yield f"With --pick {shown[0].name},{METADATA} the two rules save {saved:.1%}. Sizes are of compact JSON."


def removal_findings(removal: Removal) -> Iterator[str]:
    yield f"Metadata that the shipper adds to each record. It is {removal.saved:.1%} of the bytes, as compact JSON:"
    rows: list[tuple[str, ...]] = [(str(path), f"{share:.1%}") for path, share in removal.shares.items()]
    yield from (f"  {line}" for line in table(rows, 1))
    yield "A REMOVED FIELD CANNOT BE RECALLED, even with `retain`. Keep any that a search, an alert or a route uses."


def about(study: Study) -> Iterator[str]:
    sample = study.sample
    part = "all" if sample.whole else "the first"
    size = human_size(sum(chunk.size() for chunk in sample.chunks))
    form = "lines from tap or recall" if sample.decoder.unwrapped else sample.decoder.format
    read_as = f", read as {form}" if len(sample.sources) == 1 else ""
    yield f"Measured on {part} {study.records:,} records ({size}) of {sample.name}{read_as}."
    if study.untimed == study.records:
        yield "No time was found in the records (see --time-field), so the whole sample counts as one window."
        yield "These savings are therefore UPPER BOUNDS, unless it really arrived within one window."
        return
    is_msgpack = sample.decoder.format == "msgpack"
    where = f'"{study.time_field}"' if study.time_field else "the entries" if is_msgpack else "the lines"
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


def why_unsafe(suggestion: Suggestion) -> str:
    assert suggestion.result.hidden
    count = suggestion.result.hidden[0]
    return (
        f'"{suggestion.name}" is left out, as it merges {count:,} {"record" if count == 1 else "records"} '
        "into one of another severity or status."
    )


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


def _next_steps(study: Study, tenant: str, picked: bool, dry_run: bool) -> Iterator[str]:
    sample = study.sample
    run = ["sidecar", "run", "-c", "rules.yaml"]
    run += ["--format", sample.decoder.format] if sample.decoder.format and not sample.decoder.unwrapped else []
    run += [] if picked and not sample.decoder.unwrapped else ["--tenant", tenant]
    run += ["--time-field", str(study.time_field)] if study.time_field else []
    run += ["--time-format", study.clock.layout] if study.clock and study.clock.layout else []
    paths = dict.fromkeys(source.folder or source.path for source in sample.sources)
    file = " ".join("FILE" if p == "-" else shlex.quote(f"./{p}" if p.startswith("-") else p) for p in paths)
    if len(sample.sources) > 1:
        scope, command = "try it on the files, one after another", f"{shlex.join(run)} {file}"
    elif sample.whole or not sample.decoder.by_line or sample.sources[0].folder:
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
            yield f"To exempt errors, add `unless: {{field: {scalar(str(field.path))}, in: [{', '.join(severe)}]}}`."
            break


def findings(study: Study, suggestion: Suggestion) -> Iterator[str]:
    result = suggestion.result
    yield meaning(suggestion.name)
    yield f"It drops {result.suppressed:,} of {study.records:,} records" + (
        f", and reports them in {result.summaries:,} summaries." if result.summaries else "."
    )
    if any(isinstance(mask, dict) and "keep" in mask for mask in suggestion.rule.get("normalize", ())):
        yield "The `keep` patterns hold status codes and names apart."
    if result.evicted:
        yield "It filled the default max_size and forgot keys; more memory would save more."


def examples(study: Study, picked: list[str]) -> Iterator[str]:
    """Shows the records that each candidate would merge."""
    for suggestion in study.suggestions:
        if suggestion.name in picked or not picked:
            yield from ("", f'"{suggestion.name}" drops, for example (kept | dropped):', *_merged(study, suggestion))
    for suggestion in () if picked else study.unsafe:
        assert suggestion.result.hidden
        _, kept, merged = suggestion.result.hidden
        ours, theirs = (_cut(words, _VALUE_WIDTH) for words in contrast(kept, merged))
        yield from ("", f'"{suggestion.name}" would merge {theirs} into {ours}:')
        yield f"  kept     {_cut(_message(kept, study.fields), _MESSAGE_WIDTH)}"
        yield f"  dropped  {_cut(_message(merged, study.fields), _MESSAGE_WIDTH)}"


def _merged(study: Study, suggestion: Suggestion) -> Iterator[str]:
    varied: dict[str, Example] = {}
    for example in suggestion.result.examples:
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
