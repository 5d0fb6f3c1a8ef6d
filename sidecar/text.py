"""Formats untrusted text, sizes and tables for a terminal."""

from collections.abc import Iterator


def printable(text: str) -> str:
    """Escapes control characters and invalid bytes, so that `text` cannot control a terminal or forge a log line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def human_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def table(rows: list[tuple[str, ...]], text_columns: int) -> Iterator[str]:
    """Aligns the first `text_columns` columns to the left, and the rest to the right."""
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "  ".join(c.ljust(w) if i < text_columns else c.rjust(w) for i, (c, w) in enumerate(cells)).rstrip()
