"""Draw the measured ratios as an SVG that reads on light and dark pages."""

from html import escape
from pathlib import Path

_ROW, _LABELS, _BARS = 22, 380, 400


def draw(ratios: dict[str, float], path: Path) -> None:
    scale, height = _BARS / max(*ratios.values(), 1), _ROW * (len(ratios) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 60}" '
        f'height="{height}" font-family="sans-serif" font-size="13" fill="#768390">',
        "<title>dunnock's speed as a multiple of the best peer's</title>",
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, width = _ROW * (row + 1), round(ratio * scale)
        parts += [
            f'<text x="{_LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{y - 13}" width="{width}" height="16" '
            f'fill="{"#3f8f6b" if ratio >= 1 else "#c2663a"}"/>',
            f'<text x="{_LABELS + width + 6}" y="{y}">{ratio:.2f}</text>',
        ]
    level = _LABELS + round(scale)
    parts += [
        f'<path d="M{level} 4V{height - _ROW - 10}" stroke="#adbac7" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 14}" text-anchor="middle">best peer</text>',
    ]
    path.write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")
