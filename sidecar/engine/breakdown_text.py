"""Puts breakdowns into words, for `run`, `top` and `report`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from sidecar.engine.breakdown import OTHER, UNNAMED, BreakdownReport, SourceBytes
from sidecar.rules.base import Cause
from sidecar.text import printable, table

LABELS = {
    "first": "first lines",
    "error": "errors",
    "outlier": "outliers",
    "rare": "rare values",
    "summary": "summaries",
    "exempt": "exempt",
    "unreadable": "unreadable",
    "request": "failed requests",
    "sampled": "sampled traces",
}

_BY_REASON = {
    "error": "most of what is left is errors. To keep fewer, lower `errors`.",
    "outlier": "most of what is left has an unusual number. To count those too, set `outliers: false`.",
    "summary": "its patterns repeat only a few times in each window. Raise `window` and `max_window`.",
    "exempt": "the rule may not drop most of it. See `exempt`, `when`, `unless` and `fields`, and any pause.",
    "unreadable": "most of what is left is binary, huge or deeply nested. Leave that part out with `ignore`.",
}
_LONGEST_NAME, _MOST_ADVISED = 40, 5


class _Row(NamedTuple):
    cells: tuple[str, ...]
    why: str
    advice: str = ""


def advice(source: SourceBytes) -> str:
    """Why it saves little, and what would mend that. It is empty if it saves enough, or if the cause is unknown."""
    if not source.saves_little:
        return ""
    if source.main_reason == "first" and source.cause:
        return _of_cause(source.cause)
    return _BY_REASON.get(source.main_reason, "")


def _of_cause(cause: Cause) -> str:
    names = ", ".join(cause.fields)
    listed = ", ".join(_quoted(name) if "[" in name or name.startswith(("@", "-")) else name for name in cause.fields)
    match cause.kind:
        case "fields":
            return f"its lines are kept apart by {names}. Add `ignore: [{listed}]` to the rule."
        case "by":
            return f"its lines are kept apart by {names}. Take that out of `by`."
        case "tag":
            return "its lines are kept apart by their tags. Have the shipper give them one tag."
        case "word":
            place = f'what follows "{cause.word}" in {names}' if cause.word else f"a word near the start of {names}"
            mask = f"normalize: [numbers, {{pattern: {_quoted(cause.pattern)}}}]"
            return f"its lines are kept apart by {place}. A `deduplicate` rule can mask that, with `{mask}`."
        case "seldom":
            return "its lines are alike, but come too far apart. Raise `window`, or `max_size` if there are evictions."
        case "edited":
            return "its lines are alike after the later rules' edits. Put those rules first, or else raise `window`."
        case "varied":
            return "its many patterns seldom repeat. Raise `window`, or name the fields that matter in `fields`."


def _quoted(text: str) -> str:
    """For YAML."""
    return "'" + text.replace("'", "''") + "'"


def shares(source: SourceBytes) -> str:
    """Such as `summaries 70%, errors 30%`, of the bytes that are left."""
    ranked = sorted(source.sent_bytes.items(), key=lambda item: -item[1])
    parts = ((LABELS.get(reason, reason), size_bytes / source.left_bytes) for reason, size_bytes in ranked)
    return ", ".join(f"{label} {share:.0%}" if share >= 0.01 else f"{label} <1%" for label, share in parts)


def titled(reports: Iterable[tuple[str, BreakdownReport]]) -> dict[str, BreakdownReport]:
    """Takes tenant names with their reports. Only the names past the cap can have those of several entries."""
    found = {}
    for name, report in reports:
        tenant = f"{name} under {report.entry}" if name == OTHER else name
        found[f"{tenant} / {report.rule}" + (" (dry run)" if report.dry_run else "")] = report
    return found


def lines(reports: Mapping[str, BreakdownReport], most_sources: int, size: Callable[[float], str]) -> Iterator[str]:
    """A table with a row for each report, by its title, and for its largest sources and some that need advice."""
    rows = [_Row(("what is left", "in", "left", "kept"), "why")]
    for title, report in sorted(reports.items(), key=lambda item: (-item[1].total.left_bytes, item[0])):
        if list(report.sources) == [UNNAMED]:  # as in a text file
            rows.append(_row(title, report.sources[UNNAMED], size))
        elif report.total.received_bytes:
            rows.append(_row(title, report.total, size)._replace(advice=""))
            sources = sorted(report.sources.items(), key=lambda item: (-item[1].left_bytes, item[0]))
            advised = [item for item in sources[most_sources:] if advice(item[1])]
            for name, source in sources[:most_sources] + advised[:_MOST_ADVISED]:
                rows.append(_row(f"  {_shortened(name)}", source, size))
    if len(rows) > 1:
        for cells, row in zip(table([row.cells for row in rows], 1), rows, strict=True):
            yield printable(f"{cells}  {row.why}".rstrip())
            if row.advice:
                yield printable(f"    It saves little: {row.advice}")


def _row(name: str, source: SourceBytes, size: Callable[[float], str]) -> _Row:
    share = f"{source.left_bytes / source.received_bytes:.1%}" if source.received_bytes else "-"
    return _Row((name, size(source.received_bytes), size(source.left_bytes), share), shares(source), advice(source))


def _shortened(name: str) -> str:
    """The end of a path or a tag tells most."""
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]
