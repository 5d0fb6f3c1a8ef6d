"""Draws the screen of `sidecar top`. Names and samples come from users, so they are never read as markup."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import timedelta

import msgspec
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from sidecar.engine import breakdown_text
from sidecar.errors import SidecarError
from sidecar.server.status_schema import NameReport, PauseReport, RuleReport, ServerReport, TenantReport
from sidecar.server.status_sum import total
from sidecar.text import human_size, printable
from sidecar.times import rfc3339

# Each column is shown only in a terminal that is at least this wide.
_COLUMNS = {
    "in/s": 0,
    "out/s": 0,
    "saved/s": 104,
    "saved": 0,
    "share": 0,
    "keys": 84,
    "held": 92,
    "memory": 0,
    "budget": 0,
}
_MOST_SAMPLES, _MOST_SOURCES = 8, 3
_MOST_OF_A_KIND = 3  # A screen lists this many pauses, wrong files and stalled tenants.
_STALLED_SECONDS = 5

_Counted = TenantReport | RuleReport | NameReport


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style, no_wrap=True, overflow="ellipsis")


def _count(number: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= scale:
            return f"{number / scale:.1f}{suffix}"
    return f"{number:.0f}" if number >= 10 or number == int(number) else f"{number:.1f}"


class View:
    """The latest report, with rates since the one before it."""

    def __init__(self, tenants: Collection[str] = (), samples: bool = True) -> None:
        self._wanted, self._samples = tenants, samples
        self._reports: list[ServerReport] = []
        self._servers: Sequence[ServerReport] = ()  # those that make up the latest report
        self._missing: Sequence[str] = ()  # why each other server is not in it
        self.fault = ""  # why the latest report is stale

    def update(self, servers: Sequence[ServerReport], missing: Sequence[str] = ()) -> None:
        report = total(servers)
        known = report.tenants | report.names
        if not self._reports and (unknown := next((name for name in self._wanted if name not in known), None)):
            raise SidecarError(f'the server has no tenant "{unknown}"; it has {", ".join(known) or "none"}')
        is_same_run = {each.started_ns for each in servers} == {each.started_ns for each in self._servers}
        self._reports = [self._reports[-1], report] if is_same_run else [report]
        self._servers, self._missing, self.fault = servers, missing, ""

    def _on(self, applies: Iterable[bool]) -> str:
        """Says on how many servers something holds, if there are several."""
        servers = len(self._servers) + len(self._missing)
        return f" on {sum(applies)} of {servers} servers" if servers > 1 else ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        report = self._reports[-1]
        tenants = {name: t for name, t in report.tenants.items() if not self._wanted or name in self._wanted}
        tenants = dict(sorted(tenants.items(), key=lambda item: (-item[1].saved_bytes, item[0])))
        names = {name: each for name, each in report.names.items() if name in self._wanted and name not in tenants}
        head = [_line(_summary(report, self._on(True for _ in self._servers)), "bold")]
        head += (_line(text, "bold red") for text in self._alarms(report))
        for kind, lines in self._troubled(report).items():
            if options.height and len(lines) > _MOST_OF_A_KIND + 1:
                lines[_MOST_OF_A_KIND:] = [f"{len(lines) - _MOST_OF_A_KIND} more {kind}; --once lists them all"]
            # The end of a line may say what is wrong with a file, so only a screen cuts it off.
            head += (_line(text, "bold red") if options.height else Text(printable(text), "bold red") for text in lines)
        notes = [_line(text, "yellow") for text in _notes(tenants)]
        samples = list(_samples(tenants, names)) if self._samples else []
        left = self._left(report, _MOST_SOURCES)
        rows = list(self._rows(tenants, names))
        if options.height:  # A screen does not scroll, so the table gets at least half of it.
            spare = max(options.height - len(head) - len(rows) - 4, options.height // 2 - 4, 0)
            notes = notes[: spare // 2 if samples or left else spare]
            spare -= len(notes)
            left_room = max(spare - len(samples), spare * 2 // 3)
            if len(left) > left_room:
                left = self._left(report, 0)[:left_room]
            samples = samples[: spare - len(left)]
            room = max(options.height - len(head) - len(notes) - len(left) - len(samples) - 4, 1)
            if len(rows) > room:
                notes.insert(0, _line(f"{len(rows) - room + 1} more rows; choose some with --tenant", "dim"))
                rows = rows[: room - 1]
        yield from head
        yield _table(rows, options.max_width) if rows else _line("No tenant has rules or records yet.")
        yield from notes
        # The end of a line may name an option, so only a screen cuts it off.
        for index, text in enumerate(left):
            yield _line(text, "" if index else "bold") if options.height else Text(text, "" if index else "bold")
        yield from samples

    def _left(self, report: ServerReport, most_sources: int) -> list[str]:
        wanted = (
            (name, each if self._samples else msgspec.structs.replace(each, sources={}))
            for name, counts in report.names.items()
            for each in counts.left
            if not self._wanted or name in self._wanted or each.entry in self._wanted
        )
        return list(breakdown_text.lines(breakdown_text.titled(wanted), most_sources, human_size))

    def _alarms(self, report: ServerReport) -> Iterator[str]:
        if self.fault:
            yield f"{self.fault}; trying again"
        if not report.config_ok:
            where = self._on(not each.config_ok for each in self._servers)
            yield f"The configuration files are wrong{where}, so other rules are running; see the log"
        if report.draining:
            where = self._on(each.draining for each in self._servers)
            yield f"Draining{where}: rules hold nothing until `sidecar drain --resume`"
        for name, hop in report.next_hops.items():
            if not hop.up:
                where = self._on(not each.next_hops[name].up for each in self._servers if name in each.next_hops)
                yield f"The next hop of {name} is down{where} ({hop.retries:,} retries)"
        if report.dead_letters:
            yield f"Dead letters: {report.dead_letters:,}; see `sidecar dead-letters`"

    def _troubled(self, report: ServerReport) -> dict[str, list[str]]:
        """`--tenant` hides none of these, since a pause can be for every tenant or for one name under an entry."""
        return {
            "servers that did not answer": [f"Not counted: {why}" for why in self._missing],
            "pauses": [self._pause(name, pause) for name, pause in sorted(report.paused.items())],
            "wrong files": [f"The file of {name} is wrong: {why}" for name, why in sorted(report.bad_files.items())],
            "stalled tenants": [
                f"The next hop has taken no output of {name} for {timedelta(seconds=int(tenant.stalled_seconds))}, "
                f"and {human_size(tenant.queued_bytes)} is waiting"
                for name, tenant in sorted(report.tenants.items())
                if tenant.stalled_seconds >= _STALLED_SECONDS
            ],
        }

    def _pause(self, name: str, pause: PauseReport) -> str:
        end = f"until {rfc3339(pause.until_ns, 'seconds')}" if pause.until_ns else "by its configuration"
        where = self._on(name in each.paused for each in self._servers)
        return f"{'Every tenant' if name == '*' else name} is paused {end}{where}"

    def _rows(
        self, tenants: dict[str, TenantReport], names: dict[str, NameReport]
    ) -> Iterator[tuple[Text, dict[str, str]]]:
        """`names` have no entry of their own, so only their traffic is counted apart."""
        first = self._reports[0]
        seconds = self._reports[-1].uptime_seconds - first.uptime_seconds
        for name, counts in names.items():
            yield _line(name, "bold cyan"), _figures(counts, first.names.get(name), seconds)
            if counts.dry_run_emitted_bytes:
                saved_bytes = counts.forecast_saved_bytes
                share = f"{saved_bytes / max(counts.received_bytes, 1):.0%}"
                yield _line("  forecast (dry run)"), {"saved": human_size(saved_bytes), "share": share}
        for name, tenant in tenants.items():
            earlier = first.tenants.get(name)
            cells = _figures(tenant, earlier, seconds) | {"memory": human_size(tenant.size_bytes)}
            if tenant.budget_bytes:
                cells["budget"] = f"{tenant.largest_bytes / tenant.budget_bytes:.0%}"
            yield _line(f"{name} ({tenant.names} names)" if tenant.names > 1 else name, "bold cyan"), cells
            for rule_name, rule in tenant.rules.items():
                cells = _figures(rule, earlier.rules.get(rule_name) if earlier else None, seconds)
                cells |= {"keys": _count(rule.keys), "held": _count(rule.held), "memory": human_size(rule.size_bytes)}
                yield _line(f"  {rule_name} (dry run)" if rule.dry_run else f"  {rule_name}"), cells


def _figures(now: _Counted, earlier: _Counted | None, seconds: float) -> dict[str, str]:
    cells = {
        "saved": human_size(now.saved_bytes),
        "share": f"{now.saved_bytes / now.received_bytes:.0%}" if now.received_bytes else "-",
    }
    if earlier is None or seconds <= 0 or now.received < earlier.received:  # a reload can start a rule's counts anew
        return cells | dict.fromkeys(("in/s", "out/s", "saved/s"), "-")
    return cells | {
        "in/s": _count((now.received - earlier.received) / seconds),
        "out/s": _count((now.emitted - earlier.emitted) / seconds),
        "saved/s": human_size((now.saved_bytes - earlier.saved_bytes) / seconds),
    }


def _table(rows: list[tuple[Text, dict[str, str]]], width: int) -> Table:
    """In a narrow terminal, names are shortened so that the figures stay whole."""
    columns = [name for name, needed in _COLUMNS.items() if width >= needed]
    taken = sum(max([len(name), *(len(cells.get(name, "")) for _, cells in rows)]) + 3 for name in columns)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("tenant / rule", no_wrap=True, max_width=max(width - taken - 2, 8))
    for name in columns:
        table.add_column(name, justify="right", no_wrap=True, style="green" if name in ("saved", "share") else "")
    for label, cells in rows:
        table.add_row(label, *(Text(cells.get(name, "")) for name in columns))
    return table


def _summary(report: ServerReport, where: str) -> str:
    return (
        f"sidecar {report.version} ({report.kernel}){where}  up {timedelta(seconds=int(report.uptime_seconds))}  "
        f"rules {human_size(report.size_bytes)} of {human_size(report.max_size_bytes)}  "
        f"in flight {human_size(report.in_flight_bytes)} of {human_size(report.max_in_flight_bytes)}"
    )


def _notes(tenants: dict[str, TenantReport]) -> Iterator[str]:
    for name, tenant in tenants.items():
        for rule_name, rule in tenant.rules.items():
            counts = {"records lack a field": rule.missing, "errors": rule.errors, "evictions": rule.evictions}
            if troubles := [f"{count:,} {what}" for what, count in counts.items() if count]:
                yield f"{name} / {rule_name}: {', '.join(troubles)}"


def _samples(tenants: dict[str, TenantReport], names: dict[str, NameReport]) -> Iterator[Text]:
    rules = [(f"{name} / {rule_name}", r) for name, t in tenants.items() for rule_name, r in t.rules.items()]
    tops = [*((place, rule.top) for place, rule in rules), *((name, each.top) for name, each in names.items())]
    repeats = sorted(((each.count, place, each.sample) for place, top in tops for each in top), reverse=True)
    if repeats := repeats[:_MOST_SAMPLES]:
        yield _line("Most repeated now", "bold")
    for count, place, sample in repeats:
        line = _line(f"{_count(count):>7}  ")
        yield line.append(printable(place), "cyan").append(f"  {printable(sample)}")
    for place, rule in rules:
        for pair in rule.would_merge[:1]:
            yield _line(f"{place} would merge", "bold")
            yield from (_line(f"         {record}") for record in pair)
