"""Users on a core and turns a second, as an SVG bar chart.

An image cannot see the theme of the page that shows it, so it has no background, and mid-tones that read on both.
"""

from collections.abc import Iterator
from html import escape

from benchmarks.results import TITLES, Results, number

WIDTH, BARS_LEFT, LONGEST_BAR = 720, 160, 490
LINE, BAR, PANEL_GAP = 28, 18, 20
OURS, THEIRS, INK = "#2f81f7", "#8c959f", "#768390"


def draw(results: Results) -> str:
    shapes, summaries, top = [], [], 0
    panels = [("capacity", "users", "Streamed conversations at once, on one core")]
    panels += [(row, "rate", f"Turns a second: {results.shape(row)}") for row in ("single", "many")]
    for row, figure, title in panels:
        rates = {TITLES[name]: results.median(row, name, figure) for name in results.subjects(row) if name != "floor"}
        shapes += _panel(title, rates, top)
        summaries.append(f"{title}. {', '.join(f'{name} {number(rate)}' for name, rate in rates.items())}.")
        top += (len(rates) + 1) * LINE + PANEL_GAP
    height = top - PANEL_GAP
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="system-ui, sans-serif" font-size="14" fill="{INK}">'
    )
    return "\n".join([head, f"<title>{escape(' '.join(summaries))}</title>", *shapes, "</svg>\n"])


def _panel(title: str, rates: dict[str, float], top: int) -> Iterator[str]:
    yield f'<text x="0" y="{top + 16}" font-size="15" font-weight="600">{escape(title)}</text>'
    for place, name in enumerate(sorted(rates, key=rates.__getitem__, reverse=True), 1):
        y, length = top + place * LINE, LONGEST_BAR * rates[name] / max(rates.values())
        colour, style = (OURS, f' fill="{OURS}" font-weight="600"') if name.startswith("Tercet") else (THEIRS, "")
        yield f'<text x="{BARS_LEFT - 10}" y="{y + 14}" text-anchor="end"{style}>{escape(name)}</text>'
        yield f'<rect x="{BARS_LEFT}" y="{y}" width="{length:.1f}" height="{BAR}" rx="2" fill="{colour}"/>'
        yield f'<text x="{BARS_LEFT + length + 8:.1f}" y="{y + 14}"{style}>{number(rates[name])}</text>'
