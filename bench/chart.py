"""A bar chart of speeds as shares of their limits, in SVG."""

from dataclasses import dataclass
from html import escape

LABEL_WIDTH, PLOT_WIDTH, MARGIN = 270, 480, 70  # pixels, from left to right
TOP, ROW_HEIGHT, BAR_HEIGHT = 76, 34, 12
OUR_COLOUR, PEER_COLOUR = "#1764ab", "#b4b4b4"


@dataclass(frozen=True)
class Bar:
    label: str
    rate: float
    peer_rate: float | None
    limit: float


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def labelled_bar(x: float, y: float, width: float, colour: str, label: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR_HEIGHT}" fill="{colour}"/>'
    return shape + text(x + width + 4, y + BAR_HEIGHT - 2, label)


def draw_chart(title: str, bars: list[Bar]) -> str:
    width, bottom = LABEL_WIDTH + PLOT_WIDTH + MARGIN, TOP + ROW_HEIGHT * len(bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 40}" '
        f'width="{width}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<g font-size="15" font-weight="bold">{text(10, 24, title)}</g>',
        labelled_bar(LABEL_WIDTH, 42, BAR_HEIGHT, OUR_COLOUR, "Penstock"),
        text(LABEL_WIDTH + PLOT_WIDTH + 6, TOP - 10, "Limit"),
        text(LABEL_WIDTH + PLOT_WIDTH / 2, bottom + 32, "Share of the hardware's limit", "middle"),
    ]
    if any(bar.peer_rate for bar in bars):
        parts.append(labelled_bar(LABEL_WIDTH + 100, 42, BAR_HEIGHT, PEER_COLOUR, "llama.cpp"))
    for percent in range(0, 101, 25):
        x = LABEL_WIDTH + PLOT_WIDTH * percent / 100
        parts.append(f'<path d="M{x:.0f} {TOP - 6}V{bottom}" stroke="#ddd"/>')
        parts.append(text(x, bottom + 14, f"{percent}%", "middle"))
    for index, bar in enumerate(bars):
        y = TOP + ROW_HEIGHT * index
        parts.append(text(LABEL_WIDTH - 8, y + BAR_HEIGHT + 4, bar.label, "end"))
        parts.append(text(LABEL_WIDTH + PLOT_WIDTH + 6, y + BAR_HEIGHT + 4, f"{bar.limit:,.0f}"))
        for rate, colour in [(bar.rate, OUR_COLOUR), (bar.peer_rate, PEER_COLOUR)]:
            if rate:
                length = PLOT_WIDTH * rate / bar.limit
                parts.append(labelled_bar(LABEL_WIDTH, y, length, colour, f"{rate:,.0f}"))
            y += BAR_HEIGHT + 1
    return "\n".join([*parts, "</svg>\n"])
