"""The ratios as bars on a logarithmic scale, each with a tick at its target."""

import math
from html import escape

from tools.cluster import Json

LEFT, PER_DOUBLING, ROW = 560, 60, 22


def x_of(ratio: float) -> float:
    return round(LEFT + PER_DOUBLING * (2 + max(-2, min(4, math.log2(ratio)))), 1)


def draw(rows: list[Json]) -> str:
    bottom = ROW * len(rows) + 8
    parts = []
    for ratio in (0.25, 0.5, 1, 2, 4, 8, 16):
        parts.append(
            f'<path d="M{x_of(ratio)} 4V{bottom}" stroke="#{"555" if ratio == 1 else "ddd"}"/>'
        )
        parts.append(
            f'<text x="{x_of(ratio)}" y="{bottom + 14}" text-anchor="middle">{ratio}</text>'
        )
    for index, row in enumerate(rows):
        y = 8 + ROW * index
        name = f"{row['work']}{', memory' if 'MiB' in row['unit'] else ''}: {row['peer']}"
        colour = "#2f7ed8" if row["ratio"] >= row["target"] else "#e08a1e"
        bar = f"M{x_of(1)} {y + 8}H{x_of(row['ratio'])}"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(name)}</text>',
            f'<path d="{bar}" stroke="{colour}" stroke-width="14"/>',
            f'<path d="M{x_of(row["target"])} {y - 1}v18" stroke="#000" stroke-width="2"/>',
            f'<text x="{x_of(16) + 8}" y="{y + 12}">{row["ratio"]:.2f}</text>',
        ]
    size = f'width="{x_of(16) + 56}" height="{bottom + 22}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
