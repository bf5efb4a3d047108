"""Fixed costs: one sentence as a command and from Python, storing and intervals."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import transformers

import lmppl
from benchmarks.timing import compare_times, measure_seconds, print_row, run_command, run_lmppl_command
from lmppl.metrics.confidence_intervals import BootstrapSample
from lmppl.pipeline.evaluation_store import EvaluationStore
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.storage.journal import ScoreJournal
from lmppl.storage.result_writer import ResultWriter

SENTENCE = "The quick brown fox jumps over the lazy dog."
FIVE_LINES = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
ids = tokenizer(tokenizer.eos_token + sys.argv[2], return_tensors="pt").input_ids
with torch.no_grad(): print(-model(ids, labels=ids).loss.item() * (ids.shape[1] - 1))
"""  # noqa: E501


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="a long text")
    parser.add_argument(
        "--models", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
    )
    parser.add_argument("--chars", type=int, default=30_000, help="of the text, to store")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        text = Path(directory_name, "text.txt")
        text.write_text(args.text.read_text("utf-8")[: args.chars], "utf-8")
        for name in args.models:
            label, score = name.rpartition("/")[2], ["score", "-m", name, "--device", "cpu", "--json"]
            _compare_commands(
                f"{label}, one sentence",
                [*score, "--text", SENTENCE],
                "five-line script",
                [FIVE_LINES, name, SENTENCE],
                args.rounds,
            )
            _compare_repeated_calls(name, label, args.rounds)
        _measure_overheads(args.models[0], text, Path(directory_name, "out"))
    print_row(
        "`lmppl --help`",
        "",
        "",
        f"{min(measure_seconds(lambda: run_lmppl_command('--help')) for _ in range(5)):.2f}",
        "",
        "",
    )


def _compare_commands(
    work: str, lmppl_arguments: list[object], peer: str, script: list[object], rounds: int
) -> None:
    peaks = {}

    def run_lmppl() -> float:
        output, peaks["lmppl"] = run_lmppl_command(*lmppl_arguments)
        return json.loads(output)["results"][0]["log_likelihood"]

    def run_peer() -> float:
        output, peaks[peer] = run_command([sys.executable, "-c", *script])
        return float(output)

    compare_times(f"{work}, whole command", run_lmppl, {peer: run_peer}, rounds)
    print_row(
        "its peak memory, MB",
        peer,
        f"{peaks[peer]:,.0f}",
        f"{peaks['lmppl']:,.0f}",
        f"{peaks[peer] / peaks['lmppl']:.2f}x",
        "",
    )


def _compare_repeated_calls(name: str, label: str, rounds: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def forward() -> float:
        ids = tokenizer(tokenizer.eos_token + SENTENCE, return_tensors="pt").input_ids
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    for loading, source in {"by name": name, "the caller's model": model}.items():
        scorer = lmppl.load(source, device="cpu")

        def run_lmppl(scorer: lmppl.Scorer = scorer) -> float:
            return lmppl.evaluate(scorer, [SENTENCE]).log_likelihood

        compare_times(
            f"{label}, one sentence again, {loading}",
            run_lmppl,
            {"forward pass with labels": forward},
            30 * rounds,
        )


def _measure_overheads(name: str, text: Path, output: Path) -> None:
    """Time the functions that store and those that resample, since a difference of two runs is noisier."""
    total_seconds = {"storing": 0.0, "intervals": 0.0}
    parts = {
        "storing": [
            (EvaluationStore, "__init__"),
            (EvaluationStore, "write_summary"),
            (ScoreJournal, "commit"),
            (ResultWriter, "add"),
            (ResultWriter, "finish"),
        ],
        "intervals": [
            (BootstrapSample, "add_documents"),
            (BootstrapSample, "add_blocks"),
            (BootstrapSample, "compute_interval"),
        ],
    }

    def add_timer(category: str, function: Callable[..., object]) -> Callable[..., object]:
        def call_with_timer(*arguments: object) -> object:
            returned = []
            total_seconds[category] += measure_seconds(lambda: returned.append(function(*arguments)))
            return returned[0]

        return call_with_timer

    scorer = lmppl.load(name, device="cpu")
    for category, methods in parts.items():
        for owner, method in methods:
            mock.patch.object(owner, method, add_timer(category, getattr(owner, method))).start()
    result = lmppl.evaluate(scorer, text, lines=True, output=output)
    mock.patch.stopall()
    for category, seconds in total_seconds.items():
        print_row(
            f"{category}, as a share of scoring",
            "",
            "",
            f"{seconds:.3f}",
            f"{seconds / result.seconds:.2%}",
            "",
        )
    with mock.patch.object(ShardRunner, "score_shard", side_effect=AssertionError):
        seconds = measure_seconds(lambda: lmppl.evaluate(scorer, text, lines=True, output=output))
    print_row("the finished job again", "", "", f"{seconds:.3f}", "", "")
    shutil.rmtree(output)
