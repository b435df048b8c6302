"""Draws docs/chart.svg from those rows of the README's table of speeds that have a baseline."""

import re
from html import escape

from .setup import ROOT, Setup, expect, say

ROW = re.compile(
    r"^\| (.+) \| (\w+) \| ([\d.]+) \+ ([\d.]+) s \| ([\d.]+) \+ ([\d.]+) s \| ([\d.]+x) \|$", re.MULTILINE
)
WIDTH, LEFT, LONGEST, TOP, PITCH = 760, 104, 540, 48, 76


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def svg(readme: str) -> str:
    rows = ROW.findall(readme)
    expect(bool(rows), "the README has no table of speeds")
    totals = [(float(row[2]) + float(row[3]), float(row[4]) + float(row[5])) for row in rows]
    scale, height = LONGEST / max(driver for driver, _ in totals), TOP + PITCH * len(rows)
    title = "Checkpoint + restore on an H100, in seconds"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" role="img">',
        f"<title>{title}</title>",
        '<g font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(16, 26, title, 'font-size="16" font-weight="bold"'),
    ]
    for number, ((workload, engine, *_, ratio), (driver, ours)) in enumerate(zip(rows, totals, strict=True)):
        top = TOP + PITCH * number
        parts.append(text(16, top + 10, f"{workload} ({engine} engine)", 'font-weight="bold"'))
        bars = [("driver alone", driver, "#8c959f", ""), ("cuwake", ours, "#0969da", f", {ratio} faster")]
        for y, (label, total, colour, remark) in zip((top + 18, top + 38), bars, strict=True):
            parts += [
                text(16, y + 13, label),
                f'<rect x="{LEFT}" y="{y}" width="{total * scale:.1f}" height="16" fill="{colour}"/>',
                text(LEFT + total * scale + 6, y + 13, f"{total:.1f} s{remark}"),
            ]
    return "\n".join([*parts, "</g></svg>\n"])


def draw(setup: Setup) -> None:
    chart, drawn = ROOT / "docs/chart.svg", svg((ROOT / "README.md").read_text())
    if setup.is_rehearsal:
        expect(chart.read_text() == drawn, "docs/chart.svg is out of date; run `scripts/reproduce.py chart`")
    else:
        chart.write_text(drawn)
    say("docs/chart.svg shows the README's table")
