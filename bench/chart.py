"""The bar chart of docs/reference/performance.md."""

from xml.sax.saxutils import escape

_LEFT, _BAR, _ROW = 250, 420, 22


def chart(groups: list[list[tuple[str, float]]]) -> str:
    """Each group is one of our paths, then its peers."""
    most = max(rate for group in groups for _, rate in group)
    shapes, y = [], 36
    for group in groups:
        for place, (name, rate) in enumerate(group):
            width = round(_BAR * rate / most)
            shapes += [
                f'<text x="{_LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y}" width="{width}" height="17" fill="{"#9aa4b2" if place else "#1f6feb"}"/>',
                f'<text x="{_LEFT + width + 6}" y="{y + 13}">{rate / 1e6:.2f}</text>',
            ]
            y += _ROW
        y += _ROW // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LEFT + _BAR + 50}" height="{y}"',
            ' font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<text x="{_LEFT}" y="20" font-weight="bold">Million records per CPU second (blue: dedup-sidecar)</text>',
            *shapes,
            "</svg>\n",
        ]
    )
