"""Draws the gain of each row: small models, large models and tokens."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench import gains

PANELS = {  # each with its kinds of gain, by their names in the legend
    "Small models: run, against onnxruntime's": {f"batch {n}": x for n, x in gains.PLAIN.items()},
    "Small models on the GPU, against the best peer": {
        f"batch {n}": x for n, x in gains.ON_GPU.items()
    },
    "Large models, against the best peer": {"no warmup": gains.LARGE},
    "Language models, against onnxruntime": {"a token": gains.TOKENS, "a prompt": gains.PROMPTS},
}


def draw(results: dict, path: Path) -> Figure:
    figure, by_kind = Figure((11, 9.5), layout="constrained"), gains.by_kind(results)
    for axes, (title, kinds) in zip(figure.subplots(2, 2).flat, PANELS.items(), strict=True):
        height = 0.8 / len(kinds)
        for n, (label, kind) in enumerate(kinds.items()):
            found, rows = by_kind[kind], np.arange(len(by_kind[kind]))
            widths = [gain or np.nan for gain in found.values()]
            bars = axes.barh(rows - 0.4 + (n + 0.5) * height, widths, height, label=label)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel=f"times as fast, on one {results['gpu']}", xmargin=0.3)
        axes.set_title(title, fontsize=10)
        axes.set_yticks(rows, [*found], fontsize=9)
        axes.invert_yaxis()
        axes.legend(loc="center right", fontsize=8)
    figure.savefig(path, dpi=90)
    return figure
