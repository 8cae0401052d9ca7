"""Measured figures: kept as JSON, and shown as Markdown tables."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

from catalog import GROUPS, MODELS
from contenders import Contender, JobFailed, version


@dataclass
class Row:
    measure: str
    threads: int
    model: str
    peer: str
    variant: str
    figures: dict[str, float] = field(default_factory=dict)  # empty after a failure
    error: str = ""

    @property
    def label(self) -> str:
        return f"{self.peer} {self.variant}"

    @property
    def is_ours(self) -> bool:
        return self.peer in ("bitfold", "python")

    @property
    def precision(self) -> str:
        """Rows of one precision compete. Static and on-the-fly int8 are two ways to the same end for a transformer."""
        name = self.variant.split("-")[0]
        return "int8" if name == "hybrid8" and MODELS[self.model].kind != "cnn" else name


class Results:
    def __init__(self, path: Path, append: bool) -> None:
        self.path = path
        earlier = json.loads(path.read_text()) if append and path.exists() else {}
        self.rows = [Row(**row) for row in earlier.get("rows", [])]
        self.versions: dict[str, str] = earlier.get("versions", {})

    def row(self, measure: str, threads: int, contender: Contender) -> Row:
        """A new row, in place of any earlier one for the same case."""
        row = Row(measure, threads, contender.model.name, contender.peer, contender.variant)
        self.rows = [old for old in self.rows if Row(old.measure, old.threads, old.model, old.peer, old.variant) != row]
        self.rows.append(row)
        return row

    def save(self) -> None:
        for peer in {row.peer for row in self.rows} - self.versions.keys():
            self.versions[peer] = version(peer)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps({"versions": self.versions, "rows": [asdict(row) for row in self.rows]}))

    def publish(self, sections: Iterable[str]) -> None:
        """Prints the sections and writes them beside the JSON. Exits with 1 if one of our own jobs failed."""
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        tools = ", ".join(f"{peer} {number}" for peer, number in sorted(self.versions.items()))
        machine = f"{cpu[1] if cpu else platform.machine()}, {os.cpu_count()} cores. {tools}."
        text = "\n\n".join([machine, *sections]) + "\n"
        self.path.with_suffix(".md").write_text(text)
        print(text)
        if any(row.error and row.is_ours for row in self.rows):
            sys.exit(1)


@contextmanager
def noting_failure(row: Row) -> Iterator[None]:
    try:
        yield
    except JobFailed as failure:
        row.figures, row.error = {}, str(failure)
        print(f"{row.model}, {row.label}: {failure}", file=sys.stderr)


def markdown(lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [lines[0], ["---"] * len(lines[0]), *lines[1:]])


def figure_table(rows: list[Row], layout: str) -> str:
    """A line per tool and variant, and a column per model. `layout` formats a row's figures."""
    models = list(dict.fromkeys(row.model for row in rows))
    cells = {(row.label, row.model): layout.format(**row.figures) if row.figures else "failed" for row in rows}
    labels = dict.fromkeys(
        row.label for row in sorted(rows, key=lambda row: (row.precision, not row.is_ours, row.label))
    )
    return markdown([["", *models], *([label, *(cells.get((label, m), "") for m in models)] for label in labels)])


def ratios(rows: list[Row], figure: str) -> dict[str, dict[str, float]]:
    """For each of our variants against each peer's best of that precision, and the best of all: theirs over ours."""
    table: dict[str, dict[str, float]] = {}
    measured = [row for row in rows if row.figures.get(figure, 0) > 0]
    for ours in (row for row in measured if row.is_ours):
        rivals = [r for r in measured if not r.is_ours and (r.model, r.precision) == (ours.model, ours.precision)]
        for name in [*dict.fromkeys(rival.peer for rival in rivals), *["best peer"] * bool(rivals)]:
            best = min(rival.figures[figure] for rival in rivals if name in (rival.peer, "best peer"))
            table.setdefault(f"{ours.label} against {name}", {})[ours.model] = best / ours.figures[figure]
    return dict(sorted(table.items()))


def ratio_table(rows: list[Row], figure: str) -> str:
    """Losses are in bold. Each group of models that was measured whole gets its geometric mean."""
    table = ratios(rows, figure)
    if not table:
        return ""
    columns = {row.model: [row.model] for row in rows}
    for name, group in GROUPS.items():
        if len(group) > 1 and all(model.name in columns for model in group):
            columns[f"mean: {name}"] = [model.name for model in group]

    def cell(by_model: dict[str, float], models: list[str]) -> str:
        if not by_model.keys() >= set(models):
            return ""
        ratio = geometric_mean(by_model[model] for model in models)
        return f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"

    lines = [[label, *(cell(by_model, models) for models in columns.values())] for label, by_model in table.items()]
    return "The peer's figure over ours; losses are in bold.\n\n" + markdown([["", *columns], *lines])
