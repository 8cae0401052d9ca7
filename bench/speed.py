"""Times bitfold in turn with its peers, installing them first, and writes speed.md, speed.json and speed.svg.

    python3 bench/speed.py
    python3 bench/speed.py --models five --peers bitfold onnxruntime --variants int8 --threads 1

Needs build/bitfold. Peers go into $BITFOLD_PEERS and models into $BITFOLD_BENCH_CACHE, by default in ~/.cache/bitfold.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator

from catalog import select_models
from contenders import Contender, add_filters, contender, measure, select_contenders
from environments import script
from results import Results, figure_table, noting_failure, ratio_table

CNN = {
    "bitfold": "fp32 int8 hybrid8 hybrid4",
    "python": "fp32 int8",
    "onnxruntime": "fp32 int8",
    "openvino": "fp32 int8",
    "mnn": "fp32 int8 hybrid8 hybrid4",
    "ncnn": "fp32",
}
ENCODER = {
    "bitfold": "fp32 int8",
    "python": "fp32 int8",
    "onnxruntime": "fp32 hybrid8 hybrid8-fused",
    "openvino": "fp32 int8",
    "mnn": "fp32 hybrid8",
}
DECODER = {"bitfold": "fp32 hybrid4", "onnxruntime": "fp32 hybrid4 hybrid4-block128", "openvino": "fp32 hybrid4"}
LARGE = {"bitfold": "hybrid4", "onnxruntime": "hybrid4"}
LINEUPS = {"cnn": CNN, "vit": ENCODER, "encoder": ENCODER, "decoder": DECODER, "large": LARGE}

TITLES = {
    "run": "Inference: median milliseconds",
    "quantize": "Quantizing: seconds and peak memory of the whole process",
    "load": "Starting, loading and running once: seconds and peak memory",
    "compare": "Comparing int8 with fp32 over the evaluation data: seconds and peak memory",
}
# Long enough for the last contender's idle threads to stop spinning.
PAUSE_SECONDS = 0.05


def time_inference(contenders: list[Contender], threads: int, options: argparse.Namespace, results: Results) -> None:
    """Everyone gets a short turn in each round, so that a slow spell of the machine falls on all alike."""
    rows = {each: results.row("run", threads, each) for each in contenders}
    runs: dict[Contender, int] = {}
    for each, row in rows.items():
        with noting_failure(row):
            each.prepare(max(options.threads))
            runs[each] = max(3, round(1000 * options.seconds / each.median_ms(threads, 1)))
    times: dict[Contender, list[float]] = {each: [] for each in runs}
    for _ in range(options.rounds):
        for each in (each for each in runs if not rows[each].error):
            with noting_failure(rows[each]):
                time.sleep(PAUSE_SECONDS if threads > 1 else 0)
                times[each].append(each.median_ms(threads, runs[each]))
                rows[each].figures = {"ms": statistics.median(times[each])}


def time_processes(name: str, contenders: list[Contender], threads: int, results: Results) -> None:
    for each in contenders:
        if (name == "quantize" and each.variant == "fp32") or (name == "compare" and each.variant != "int8"):
            continue
        row = results.row(name, threads, each)
        with noting_failure(row):
            if name == "quantize":
                cost = each.make(threads)
            elif name == "load":
                each.prepare(threads)
                cost = each.run("once", threads)
            else:
                reference = contender(each.peer, "fp32", each.model)
                reference.prepare(threads)
                each.prepare(threads)
                cost = each.run("compare", threads, reference.folder)
            row.figures = {"seconds": cost.seconds, "mb": cost.peak_mb}


def sections(results: Results) -> Iterator[str]:
    for name, title in TITLES.items():
        for threads in sorted({row.threads for row in results.rows if row.measure == name}):
            rows = [row for row in results.rows if (row.measure, row.threads) == (name, threads)]
            yield f"### {title}, {threads} thread{'s' * (threads > 1)}"
            yield figure_table(rows, "{ms:.2f}" if name == "run" else "{seconds:.2f}, {mb:.0f} MB")
            yield ratio_table(rows, "ms" if name == "run" else "seconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_filters(parser, ["nine", "ocr", "text", "matvec", "unseen"])
    parser.add_argument("--measures", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2], help="all but `run` use the largest")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2, help="the length of one turn")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache, measuring nothing")
    options = parser.parse_args()

    results = Results(options.output / "speed.json", options.append)
    for model in select_models(options.models):
        print(model.name, file=sys.stderr)
        lineup = LINEUPS[model.kind]
        contenders = select_contenders(lineup, model, options)
        if options.prepare:
            for each in contenders:
                with noting_failure(results.row("prepare", 0, each)):
                    each.prepare(max(options.threads))
            continue
        if "quantize" in options.measures:
            fast = select_contenders({"bitfold": "int8-fast"}, model, options) if lineup is CNN else []
            time_processes("quantize", contenders + fast, max(options.threads), results)
        for threads in options.threads if "run" in options.measures else []:
            time_inference(contenders, threads, options, results)
        for name in ("load", "compare"):
            if name in options.measures:
                time_processes(name, contenders, max(options.threads), results)
        results.save()
    if not options.prepare:
        measure(script("onnx", "chart.py", results.path), 1)
        results.publish(sections(results))


if __name__ == "__main__":
    main()
