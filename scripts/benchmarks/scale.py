"""Time and peak memory as the corpus grows, with `uniform` as the model; and of fitting a large n-gram model."""

import argparse
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

from benchmarks.timing import measure_seconds, print_row, run_lmppl_command

HEADER = ("work", "MB", "seconds", "MB/s", "peak memory, MB")
TOKENIZER = "openai-community/gpt2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--texts", type=Path, nargs="+", required=True, help="each is repeated to every size")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--words", type=Path, help="training text for a 5-gram")
    parser.add_argument("--only", nargs="+", choices=["growth", "ngram"])


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        for name, work in {"growth": run_growth, "ngram": run_ngram}.items():
            if name in (args.only or [name]):
                work(args, Path(directory_name))


def _measure_command(work: str, size: int, *arguments: object) -> None:
    outputs = []
    seconds = measure_seconds(lambda: outputs.extend(run_lmppl_command(*arguments)))
    print_row(
        work, f"{size / 1e6:,.1f}", f"{seconds:.1f}", f"{size / 1e6 / seconds:.1f}", f"{outputs[1]:,.0f}"
    )


def _measure_scoring(work: str, size: int, *arguments: object) -> None:
    _measure_command(work, size, "score", "-m", "uniform", "--tokenizer", TOKENIZER, "--json", *arguments)


def _repeat_lines(text: Path, megabytes: int) -> Iterator[str]:
    lines = [line for line in text.read_text("utf-8").split("\n") if line.strip()]
    return islice(cycle(lines), len(lines) * megabytes * 10**6 // text.stat().st_size)


def run_growth(args: argparse.Namespace, directory_name: Path) -> None:
    path = directory_name / "grown.txt"
    for text in args.texts:
        for megabytes in args.megabytes:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in _repeat_lines(text, megabytes))
            _measure_scoring(f"{text.name}, one document", path.stat().st_size, path)
            _measure_scoring(f"{text.name}, lines", path.stat().st_size, path, "--lines")


def run_ngram(args: argparse.Namespace, directory_name: Path) -> None:
    if args.words:
        arguments = "score", "--text", "a", "-m", "ngram:5", "--train", args.words, "--json"
        _measure_command(f"a 5-gram on {args.words.name}", args.words.stat().st_size, *arguments)
