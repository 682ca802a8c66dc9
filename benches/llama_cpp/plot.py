#!/usr/bin/env python3
"""Draws what `compare.py --json` wrote: stock llama.cpp at its best, beside ftgen. It needs matplotlib."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

WORKLOADS = ("decode", "prompt of 512")
ARMS = (("llama.cpp at its best settings", "#999999"), ("with ftgen exec", "#0072b2"))


def stock_and_ours(rates: dict[str, list[float]]) -> tuple[float, float]:
    medians = {label: statistics.median(values) for label, values in rates.items() if not label.startswith("ik, ")}
    ours = medians.pop("ftgen")
    return max(medians.values()), ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    height = 1 + len({row["case"] for row in rows}) * 0.45
    figure, panels = plt.subplots(1, len(WORKLOADS), figsize=(9, height), sharey=True, layout="constrained")
    for panel, workload in zip(panels, WORKLOADS, strict=True):
        cases = {row["case"]: stock_and_ours(row["rates"]) for row in rows if row["workload"] == workload}
        for arm, (label, colour) in enumerate(ARMS):
            places = [place + 0.4 * arm - 0.2 for place in range(len(cases))]
            bars = panel.barh(places, [pair[arm] for pair in cases.values()], 0.4, color=colour, label=label)
            panel.bar_label(bars, fmt="{:,.0f}", padding=2)
        panel.set(title=f"{workload.capitalize()}, tokens per second", xticks=[], ylim=(len(cases) - 0.5, -0.5))
        panel.set_yticks(range(len(cases)), list(cases))
        panel.margins(x=0.12)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
