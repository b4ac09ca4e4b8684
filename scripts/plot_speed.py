#!/usr/bin/env python3
"""Draw docs/performance.svg from the table above it. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

PAGE = Path(__file__).parent.parent / "docs/performance.md"
ROW = re.compile(r"^\| (\S+ \S+) \| (`.*?) \| ([\d,]+).*? \| ([\d,]+).*? \| ([\d.]+) \|", re.MULTILINE)

rows = ROW.findall(PAGE.read_text(encoding="utf-8").partition("performance.svg")[0])
plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "htserve"}
figure, axes = plt.subplots(figsize=(8.6, 3.6), layout="constrained")
bars = axes.barh([f"{model} {case.replace('`', '')}" for model, case, *_ in rows], [float(row[-1]) for row in rows])
axes.bar_label(bars, [f"{ours} against {theirs} tok/s" for *_, theirs, ours, _ in rows], padding=4)
axes.axvline(1, color="black", linewidth=1)
axes.set(xlabel="htserve's speed over llama.cpp's: H100, synthetic weights", xlim=(0, 8.2))
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
