"""A whole file under the default protocol: lmppl's command from a cold start, beside OpenVINO once it is warm."""

import argparse
import json
from pathlib import Path

import torch
import transformers

from benchmarks.peers.openvino import Example, OpenVinoModel
from benchmarks.timing import compare_times, print_row, run_command

WINDOW = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="a long text")
    parser.add_argument("--model", default="openai-community/gpt2", help="one that reads 1,024 tokens")
    parser.add_argument(
        "--lmppl", default="lmppl", help="the command, which may be that of another environment"
    )


def run(args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    engine = OpenVinoModel(transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
    start, result = tokenizer.eos_token_id, {}

    def create_examples() -> list[Example]:
        ids = [start, *tokenizer.encode(args.text.read_text("utf-8"), verbose=False)]
        ends = [*range(WINDOW, len(ids) - 1, WINDOW // 2), len(ids) - 1]
        return [
            (
                [start, *ids[end - WINDOW + 1 : end]],
                [-1] * (WINDOW - end + scored_count) + ids[scored_count + 1 : end + 1],
            )
            for scored_count, end in zip([0, *ends], ends, strict=False)
        ]

    def run_lmppl() -> float:
        output, peak = run_command([args.lmppl, "score", args.text, "-m", args.model, "--json"])
        result.update(json.loads(output)["results"][0], peak=peak)
        return result["log_likelihood"]

    compare_times(
        f"{args.text.name}, {args.model}",
        run_lmppl,
        engine.select_settings(create_examples, [1]),
        args.rounds,
    )
    print_row(
        f"perplexity {result['perplexity']:.2f} on {result['tokens']:,} tokens",
        f"lmppl's peak: {result['peak']:,.0f} MB",
        "",
        "",
        "",
        "",
    )
