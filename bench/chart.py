"""Draws docs/load.svg from the results of load.py: python bench/chart.py RESULTS.json... --title TEXT"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

PANELS = {f"cached, {cores}": f"{cores} CPU cores" for cores in (2, 4, 16)}
LOADERS = {
    "tensorlift, .tlpack": "Tensorlift, compressed",
    "tensorlift": "Tensorlift",
    "instanttensor": "InstantTensor",
    "runai-model-streamer": "Run:ai Model Streamer",
    "safetensors": "safetensors",
    "fastsafetensors": "fastsafetensors",
}


def draw(axes: plt.Axes, rows: list[dict]) -> None:
    pcie = rows[0]["median"] / rows[0]["share"]
    bars = sorted((row for row in rows if row["subject"] in LOADERS), key=lambda row: row["median"])
    for place, row in enumerate(bars):
        colour = "#1f6feb" if row["subject"].startswith("tensorlift") else "#9aa4af"
        axes.barh(place, row["median"], color=colour, height=0.7)
        axes.plot([min(row["values"]), max(row["values"])], [place, place], color="black", linewidth=1)
        axes.text(max(row["values"]) + pcie / 50, place, f"{row['median']:.3g}", va="center")
    axes.axvline(pcie, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(bars)), [LOADERS[row["subject"]] for row in bars])
    axes.set_xlim(0, pcie * 1.2)
    axes.set_xlabel(f"GB/s; dotted: PCIe, {pcie:.3g}")
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("--title", required=True)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent.parent / "docs" / "load.svg")
    options = parser.parse_args()
    cases: dict[str, list[dict]] = {}
    for path in options.results:  # a later file's case replaces an earlier one's
        rows = json.loads(path.read_text())
        cases |= {case: [row for row in rows if row["case"] == case] for case in {row["case"] for row in rows}}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "load", "font.size": 9})
    figure, panels = plt.subplots(1, len(PANELS), figsize=(12, 2.9), layout="constrained")
    for axes, (case, title) in zip(panels, PANELS.items(), strict=True):
        draw(axes, cases[case])
        axes.set_title(title, loc="left")
    figure.suptitle(options.title, x=0.005, ha="left", fontweight="bold")
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
