"""A bar chart of the sidecar's speed beside other programs."""

import math
from xml.sax.saxutils import escape

_WIDTH, _TOP, _ROW = 900, 56, 21
_LABELS, _ONE, _TENFOLD = 330, 540, 130  # where the labels end, where a ratio of 1 is, and the length of a ratio of 10


def chart(rows: list[tuple[str, str, float]]) -> str:
    """Each row is one of our paths, its peer, and the ratio of their rates. The scale is logarithmic."""
    shapes, y = [], _TOP
    for ours, theirs, ratio in rows:
        end = max(_ONE + round(_TENFOLD * math.log10(ratio)), _LABELS + 8)
        colour = "#1f6feb" if ratio >= 1 else "#d9822b"
        shapes += [
            f'<text x="{_LABELS}" y="{y + 13}" text-anchor="end">{escape(ours)}</text>',
            f'<rect x="{min(end, _ONE)}" y="{y}" width="{abs(end - _ONE)}" height="16" fill="{colour}"/>',
            f'<text x="{max(end, _ONE) + 6}" y="{y + 13}">{ratio:.2g} x {escape(theirs)}</text>',
        ]
        y += _ROW
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 12}"',
            ' font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{_WIDTH // 2}" y="20" text-anchor="middle" font-weight="bold">',
            "The sidecar's records per CPU second, as a multiple of the other program's (log scale)</text>",
            f'<text x="{_ONE - 8}" y="44" text-anchor="end">The sidecar uses more CPU</text>',
            f'<text x="{_ONE + 8}" y="44">The sidecar uses less CPU</text>',
            *shapes,
            f'<path d="M{_ONE} 32V{y}" stroke="black"/>',
            "</svg>\n",
        ]
    )
