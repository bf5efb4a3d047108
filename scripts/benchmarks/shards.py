"""Two workers against one, and what each shard costs the driver."""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lmppl
from benchmarks.timing import compare_times, limit_cores, print_row, run_command, run_lmppl_command

THRESHOLD = 500
# The command, with shards of about so many bytes.
_SMALL_SHARDS = """
import sys
from lmppl.cli import launch
from lmppl.data import sharding
sharding.MIN_SHARD_BYTES = sharding.MAX_SHARD_BYTES = int(sys.argv.pop(1))
launch()
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--train", type=Path, required=True, help="text to fit a 5-gram on")
    parser.add_argument("--text", type=Path, required=True, help="its paragraphs make up the records")
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--model", default="distilbert/distilgpt2")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        lmppl.train("ngram:5", args.train, arpa := directory / "5.arpa")
        data = _write_records(args.text, directory / "data.jsonl", args.megabytes * 10**6)

        def run_lmppl(workers: int, data: Path) -> float:
            shutil.rmtree(directory / "out", ignore_errors=True)
            flags = "-o", directory / "out", "--max-perplexity", THRESHOLD, "--workers", workers, "--json"
            output, peaks[data] = run_lmppl_command("filter", data, "-m", arpa, *flags)
            return json.loads(output)["kept"]

        peaks: dict[Path, float] = {}
        run_lmppl(2, data)
        large = _write_records(args.text, directory / "large.jsonl", 10 * args.megabytes * 10**6)
        _measure_scaling(f"filtering {10 * args.megabytes} MB", lambda workers: run_lmppl(workers, large))
        print_row(
            "peak memory of a process, MB",
            f"at {args.megabytes} MB",
            f"{peaks[data]:.0f}",
            f"{peaks[large]:.0f}",
            "",
            "",
        )
        small = _write_records(args.text, directory / "small.jsonl", 200_000)
        _measure_scaling(args.model, partial(_score_file, small, args.model))
        _measure_driver(large, arpa, directory / "stored")


def _write_records(text: Path, path: Path, size: int) -> Path:
    paragraphs, generator = (
        [line.strip() for line in text.read_text("utf-8").split("\n") if len(line) > 200],
        random.Random(0),
    )
    with path.open("w", encoding="utf-8") as file:
        while (offset := file.tell()) < size:
            record = {
                "id": offset,
                "text": "\n".join(generator.choices(paragraphs, k=generator.randint(1, 6))),
            }
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
    return path


def _score_file(data: Path, model: str, workers: int) -> float:
    output, _ = run_lmppl_command("score", data, "-m", model, "--workers", workers, "--json")
    return json.loads(output)["results"][0]["log_likelihood"]


def _measure_scaling(work: str, run: Callable[[int], float]) -> None:
    def run_on_one_core() -> float:
        with limit_cores(1):
            return run(1)

    compare_times(f"{work}, two workers", partial(run, 2), {"one worker on one core": run_on_one_core}, 1)


def _measure_driver(data: Path, model: Path, output: Path) -> None:
    """A run that finds every shard finished does only the driver's part."""
    for count in (10, 10_000):
        arguments = [
            sys.executable,
            "-c",
            _SMALL_SHARDS,
            data.stat().st_size // count,
            "score",
            data,
            "-m",
            model,
        ]
        shutil.rmtree(output, ignore_errors=True)
        _, first_peak = run_command([*arguments, "-o", output, "--workers", 2])
        shutil.rmtree(output / "details")
        started = time.perf_counter()
        run_command([*arguments, "-o", output])
        seconds = time.perf_counter() - started
        print_row(
            f"adding up {count:,} shards, in a run that peaked at {first_peak:.0f} MB",
            "",
            "",
            f"{seconds:.3g}",
            "",
            "",
        )
