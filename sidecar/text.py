"""Turns users' bytes into text, and formats untrusted text, sizes and tables for a terminal."""

import codecs
import itertools
from collections.abc import Iterator
from typing import AnyStr


def without_bom(text: AnyStr) -> AnyStr:
    """Editors put a byte order mark at the start of a file, and `cat` then puts it at the start of a line."""
    if isinstance(text, bytes):
        return text.removeprefix(codecs.BOM_UTF8)
    return text.removeprefix("\ufeff")


def decode(data: bytes, errors: str = "replace") -> str:
    return without_bom(data).decode(errors=errors)


def as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields a file's text with no byte order mark. The first block must hold the whole mark, if there is one.

    UTF-8 keeps its bytes, valid or not. Raises UnicodeDecodeError if UTF-16 ends inside a character.
    """
    first = next(blocks, b"")
    if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        for text in codecs.iterdecode(itertools.chain([first], blocks), "utf-16", "surrogatepass"):
            yield text.encode(errors="surrogatepass")
    else:
        yield without_bom(first)
        yield from blocks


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
