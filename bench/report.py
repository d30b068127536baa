"""Formats figures as the cells of Markdown tables."""

from __future__ import annotations

_TROUBLES = ("missing", "failed", "wrong")


def figure(figures: dict, *path: object) -> float | str:
    """Returns one of a job's figures, or the word for why there is none."""
    value = {str(key): inner for key, inner in figures.items()}
    for key in path:
        if trouble := next((word for word in _TROUBLES if word in value), None):
            return trouble
        value = value.get(str(key), {"missing": ""})
    return "missing" if isinstance(value, dict) else value


def gain(theirs: float | str, ours: float | str) -> float | None:
    """Divides two times, unless one is the word for why there is none."""
    return None if isinstance(theirs, str) or isinstance(ours, str) else theirs / ours


def bold(factor: float | None) -> str:
    return "" if factor is None else f"**{factor:.2f}x**"


def ratio(theirs: float | str, ours: float | str) -> str:
    return bold(gain(theirs, ours))


def table(header: str, rows: list[list]) -> str:
    titles = header.split("|")
    cells = [
        [
            f"{cell:.{2 if cell >= 0.1 else 3}f}" if isinstance(cell, float) else str(cell)
            for cell in row
        ]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *cells))
