"""Time and peak memory of `lmppl filter` as the corpus grows: a first run, and selections from its stored scores."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.timing import print_row, run_lmppl_command

HEADER = ("work", "records", "seconds", "peak memory, MB")
LANGUAGE_COUNT = 100
RUNS = {
    "score, and keep all": (),
    "--lowest 0.3": ("--lowest", 0.3),
    "--quantiles 0.1,0.9 --buckets 10 --group-by": (
        "--quantiles",
        "0.1,0.9",
        "--buckets",
        10,
        "--group-by",
        "language",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", type=Path, required=True, help="its words make up the records, and train a 3-gram"
    )
    parser.add_argument("--records", type=int, nargs="+", default=[500_000, 2_000_000])


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        run_lmppl_command("train", "ngram:3", args.text, "-o", model := directory / "model.lmppl")
        run_lmppl_command("score", "--text", "a", "-m", model)  # compiles the kernels
        for record_count in args.records:
            _write_records(args.text, data := directory / "data.jsonl", record_count)
            for work, flags in RUNS.items():
                start_time = perf_counter()
                _, megabytes = run_lmppl_command("filter", data, "-m", model, "-o", directory / "out", *flags)
                print_row(
                    work, f"{record_count:,}", f"{perf_counter() - start_time:.1f}", f"{megabytes:,.0f}"
                )


def _write_records(text: Path, path: Path, record_count: int) -> None:
    words, rng = text.read_text("utf-8").split(), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(record_count):
            start = rng.randrange(len(words))
            record = {"language": rng.randrange(LANGUAGE_COUNT), "text": " ".join(words[start : start + 8])}
            file.write(json.dumps(record) + "\n")
