"""Writes the savings of `sidecar report` as a table, CSV or JSON. Names and samples come from users, and stay text."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from sidecar.engine import breakdown_text
from sidecar.engine.breakdown import BreakdownReport
from sidecar.engine.stats import Traffic
from sidecar.server.status_schema import NameReport
from sidecar.text import printable, table
from sidecar.times import rfc3339

COUNTS = [field.name for field in dataclasses.fields(Traffic)]

_GB = 10**9
_SAMPLE_WIDTH = 120
# A spreadsheet that takes semicolons for separators starts a cell after each one.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')


@dataclass(frozen=True)
class Savings:
    source: str
    since_ns: int
    until_ns: int
    names: dict[str, NameReport]
    price: Decimal | None  # of a GB
    top: int  # patterns for each tenant

    def as_table(self) -> str:
        since, until = self._period().values()
        headings = ("tenant", "records in", "records out", "bytes in", "bytes out", "bytes saved", "share")
        rows = [(*headings, *(("cost", "money saved") if self.price is not None else ()))]
        has_dry_run = any(counts.dry_run_emitted_bytes for counts in self.names.values())
        if has_dry_run:
            rows[0] += ("would save", "share", *(("money",) if self.price is not None else ()))
        for name, counts in [*self._ranked(), ("(total)", self._total())]:
            row = self._figures(counts)
            records = (f"{row[key]:,}" for key in ("records_in", "records_out"))
            sizes = (decimal_size(row[key]) for key in ("bytes_in", "bytes_out", "bytes_saved"))
            money = (f"{row[key]:z,.2f}" for key in ("cost", "money_saved") if key in row)
            rows.append((name, *records, *sizes, f"{row['share_saved']:z.1%}", *money))
            if has_dry_run:
                size_bytes, share, *amounts = self._forecast(counts).values()
                rows[-1] += (decimal_size(size_bytes), f"{share:z.1%}", *(f"{each:z,.2f}" for each in amounts))
        lines = [printable(f"From {since} to {until}, according to {self.source}."), "", *table(rows, 1)]
        reports = ((name, each) for name, counts in self.names.items() for each in self._left(counts))
        if left := list(breakdown_text.lines(breakdown_text.titled(reports), self.top, decimal_size)):
            lines += ("", *left)
        return "\n".join([*lines, *self._patterns()]) + "\n"

    def as_csv(self) -> str:
        """Has no row for the total, so that a spreadsheet can add up a column."""
        patterns = [f"{column}_{place + 1}" for place in range(self.top) for column in ("repeats", "pattern")]
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        total = self._total()
        writer.writerow(["tenant", *self._period(), *self._figures(total), *patterns, *self._forecast(total)])
        for name, counts in self._ranked():
            top = [cell for repeat in counts.top[: self.top] for cell in (repeat.count, _cell(repeat.sample))]
            padding = [""] * (len(patterns) - len(top))
            figures, forecast = self._figures(counts).values(), self._forecast(counts).values()
            writer.writerow([_cell(name), *self._period().values(), *figures, *top, *padding, *forecast])
        return text.getvalue()

    def as_json(self) -> str:
        return json.dumps(self.as_dict(), indent=2, default=float) + "\n"

    def as_dict(self) -> dict[str, Any]:
        tenants = [
            {
                "tenant": name,
                **self._figures(counts),
                **self._forecast(counts),
                "top": [{"repeats": repeat.count, "pattern": repeat.sample} for repeat in counts.top[: self.top]],
                "left": msgspec.to_builtins(self._left(counts)),
            }
            for name, counts in self._ranked()
        ]
        total = self._figures(self._total()) | self._forecast(self._total())
        return {**self._period(), "price": self.price, "tenants": tenants, "total": total}

    def _left(self, counts: NameReport) -> list[BreakdownReport]:
        """Sources are named by records, so they are left out along with the patterns."""
        return [each if self.top else msgspec.structs.replace(each, sources={}) for each in counts.left]

    def _period(self) -> dict[str, str]:
        return {"since": rfc3339(self.since_ns, "seconds"), "until": rfc3339(self.until_ns, "seconds")}

    def _ranked(self) -> list[tuple[str, NameReport]]:
        return sorted(self.names.items(), key=lambda item: (-item[1].forecast_saved_bytes, item[0]))

    def _total(self) -> NameReport:
        sums = {count: sum(getattr(each, count) for each in self.names.values()) for count in COUNTS}
        return NameReport(**sums, top=[], left=[])

    def _figures(self, counts: NameReport) -> dict[str, Any]:
        saved = counts.saved_bytes
        figures: dict[str, Any] = {
            "records_in": counts.received,
            "records_out": counts.emitted,
            "bytes_in": counts.received_bytes,
            "bytes_out": counts.emitted_bytes,
            "bytes_saved": saved,
            "share_saved": round(saved / counts.received_bytes, 6) if counts.received_bytes else 0.0,
        }
        if self.price is not None:
            for column, size_bytes in (("cost", counts.emitted_bytes), ("money_saved", saved)):
                figures[column] = Decimal(f"{self.price * size_bytes / _GB:z.6f}")
        return figures

    def _forecast(self, counts: NameReport) -> dict[str, Any]:
        """With no dry run, these are what was really saved."""
        saved = counts.forecast_saved_bytes
        figures: dict[str, Any] = {
            "forecast_bytes_saved": saved,
            "forecast_share_saved": round(saved / counts.received_bytes, 6) if counts.received_bytes else 0.0,
        }
        if self.price is not None:
            figures["forecast_money_saved"] = Decimal(f"{self.price * saved / _GB:z.6f}")
        return figures

    def _patterns(self) -> Iterator[str]:
        for name, counts in self._ranked():
            if top := counts.top[: self.top]:
                yield from ("", f"  repeats  top patterns of {printable(name)}")
            for repeat in top:
                text = printable(repeat.sample)
                yield f"{repeat.count:>9,}  {text if len(text) <= _SAMPLE_WIDTH else text[: _SAMPLE_WIDTH - 1] + '…'}"


def _cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running the text as a formula."""
    return _FORMULA.sub("'", printable(text))


def decimal_size(size_bytes: float) -> str:
    """Uses powers of 1,000, as the price does."""
    for unit in ("B", "kB", "MB", "GB"):
        if abs(size_bytes) < 1000:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1000
    return f"{size_bytes:,.1f} TB"
