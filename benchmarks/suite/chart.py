"""The speed ratios as a bar chart in SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

LEFT, WIDTH, TOP, ROW = 270, 420, 62, 24
COLOURS = {True: "#2f6fbd", False: "#d9822b"}


@dataclass(frozen=True)
class Bar:
    file: str
    test: str
    ratio: float
    low: float
    high: float
    target: float


def draw(bars: Sequence[Bar], subtitle: str) -> str:
    largest = int(max(max(bar.high, bar.target) for bar in bars)) + 1
    bottom, right = TOP + ROW * len(bars), LEFT + WIDTH + 60

    def x(ratio: float) -> int:
        return round(LEFT + WIDTH * ratio / largest)

    parts = [
        f'<rect width="{right}" height="{bottom + 48}" fill="white"/>',
        '<text x="12" y="24" font-size="16" font-weight="bold">Speed relative to llama.cpp</text>',
        _text(12, 44, subtitle),
        _text(12, bottom + 38, "Bars are medians, lines span the rounds, diamonds mark targets."),
    ]
    for tick in range(largest + 1):
        parts += [
            _line(x(tick), TOP - 4, x(tick), bottom, "#555" if tick == 1 else "#ddd"),
            _text(x(tick), bottom + 16, f"{tick}x", "middle"),
        ]
    for row, bar in enumerate(bars):
        y = TOP + ROW * row + ROW // 2
        if row == 0 or bars[row - 1].file != bar.file:
            parts.append(_text(12, y + 4, bar.file))
        colour = COLOURS[bar.test.startswith("pp")]
        parts += [
            _text(LEFT - 8, y + 4, bar.test, "end"),
            _line(LEFT, y, x(bar.ratio), y, colour, width=16),
            _line(x(bar.low), y, x(bar.high), y, "#222"),
            f'<path d="M{x(bar.target)} {y - 5}l5 5l-5 5l-5 -5z" fill="white" stroke="#222"/>',
            _text(max(x(bar.high), x(bar.target)) + 10, y + 4, f"{bar.ratio:.2f}x"),
        ]
    size = f'viewBox="0 0 {right} {bottom + 48}" width="{right}"'
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"]
    )


def _text(x: int, y: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(x1: int, y1: int, x2: int, y2: int, colour: str, width: int = 1) -> str:
    return f'<path d="M{x1} {y1}L{x2} {y2}" stroke="{colour}" stroke-width="{width}"/>'
