"""Prepares the blocks of a file for a reader: shows their start, takes out holes, and cuts them at line ends."""

import itertools
import re
from collections.abc import Callable, Iterator

from sidecar.errors import SidecarError

START_BYTES = 1 << 16
_HOLE = re.compile(rb"\0(?:\0{3,}|(?<![^\n]\0)\0*)")  # a few NULs inside a line are part of its text


def peek(blocks: Iterator[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Returns the start of the blocks, and the blocks again. It waits only for one whole line that shows something."""
    start = b""
    for block in blocks:
        start += block
        if len(start) >= START_BYTES or b"\n" in start.lstrip(b"{[ \t\r\n"):
            break
    return start[:START_BYTES], itertools.chain([start] if start else [], blocks)


def without_holes(blocks: Iterator[bytes], on_hole: Callable[[int], None]) -> Iterator[bytes]:
    """Takes out each run of NULs that a crash or logrotate's copytruncate left. A hole ends the line that it is in."""
    last, held = b"\n", b""  # the last byte yielded, and the last few NULs, which may be the start of a hole
    for block in itertools.chain(filter(None, blocks), [b""]):
        if held or b"\0" in block:
            data = last + held + block
            whole = data.rstrip(b"\0") if block else data
            if (trailing := len(data) - len(whole)) > 4:
                on_hole(trailing - 4)
            held, parts = bytes(min(trailing, 4)), _HOLE.split(b"x" + whole)
            if removed := len(whole) + 1 - sum(map(len, parts)):
                on_hole(removed)
            ends = (b"" if a.endswith(b"\n") or b[:1] in b"\r\n" else b"\n" for a, b in itertools.pairwise(parts))
            block = b"".join(itertools.chain(*zip(parts, [*ends, b""], strict=True)))[1 + len(last) :]
        if block:
            last = block[-1:].strip(b"\0") or b"x"
            yield block


def whole_lines(
    name: str, blocks: Iterator[bytes], max_bytes: int, last_seam: Callable[[bytes], int] | None = None
) -> Iterator[bytes]:
    """Yields the same bytes in blocks that end at a line end. `last_seam` says where else a long line may be cut."""
    pieces: list[bytes] = []
    size, first = 0, True
    for block in blocks:
        cut = block.rfind(b"\n") + 1 or (last_seam(block) if last_seam else 0)
        size = size + len(block) if not cut else size + max(block.find(b"\n"), 0)
        if size > max_bytes:
            raise SidecarError(f"{name}: a line is longer than limits.chunk_size ({max_bytes} bytes)")
        if cut:
            yield b"".join([*pieces, memoryview(block)[:cut]])
            pieces.clear()
            size, first = len(block) - cut, False
        pieces.append(block[cut:])
    if rest := b"".join(pieces):
        if first and b"\r" in rest.rstrip():
            raise SidecarError(f"{name}: its lines end in CR alone; convert it with tr '\\r' '\\n'")
        yield rest
