"""Draws speed.svg beside speed.json: each peer's int8 time over ours, on the fewest threads measured.

usage: chart.py SPEED_JSON
"""

import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from results import Results, ratios

PREFIX = "bitfold int8 against "


def main() -> None:
    results = Results(Path(sys.argv[1]), append=True)
    rows = [row for row in results.rows if row.measure == "run"]
    threads = min((row.threads for row in rows), default=0)
    table = ratios([row for row in rows if row.threads == threads], "ms")
    peers = {label.removeprefix(PREFIX): by_model for label, by_model in table.items() if label.startswith(PREFIX)}
    models = list(peers.pop("best peer", {}))
    if not models:
        return
    matplotlib.rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(7, 1.2 + 0.15 * len(models) * (len(peers) + 0.5)), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(peers)
    for index, (peer, by_model) in enumerate(peers.items()):
        places = [models.index(model) + (index + 0.5) * height - 0.4 for model in by_model]
        axes.bar_label(axes.barh(places, list(by_model.values()), height, label=peer), fmt="%.2f", padding=2, size=7)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(models)), models)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"The peer's int8 time over bitfold's, {threads} thread{'s' * (threads > 1)}. Above 1, bitfold is faster."
    )
    figure.legend(loc="outside upper center", ncols=len(peers), frameon=False)
    figure.savefig(results.path.with_suffix(".svg"), metadata={"Date": None})


if __name__ == "__main__":
    main()
