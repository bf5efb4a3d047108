"""`lmppl lm-eval` beside `lm_eval --model hf`, as whole commands, on tasks that are built from local files.

The table shows the largest relative difference of any request. Different metrics or `is_greedy` flags are an error.
"""

import argparse
import json
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.timing import print_row, run_command, time_interleaved

ENDING_WORD_COUNT = 12
CHOICE_COUNT = 4
TOLERANCE = 1e-3  # relative, for one request; the small Pythias amplify rounding errors

Record = dict[str, Any]
Task = tuple[list[Record], dict[str, Any]]  # the records, and the keys of the task's config


def create_endings_task(data_directory: Path) -> Task:
    """Build a five-shot task like HellaSwag: choose a LAMBADA passage's ending among those of four passages."""
    passages = [
        record["text"].split(" ") for record in read_records(data_directory / "lambada/lambada_test.jsonl")
    ]
    endings = [" ".join(words[-ENDING_WORD_COUNT:]) for words in passages]
    records = [
        {
            "context": " ".join(words[:-ENDING_WORD_COUNT]),
            "endings": endings[index - index % CHOICE_COUNT :][:CHOICE_COUNT],
            "label": index % CHOICE_COUNT,
        }
        for index, words in enumerate(passages[: len(passages) // CHOICE_COUNT * CHOICE_COUNT])
    ]
    fields = {"doc_to_text": "context", "doc_to_choice": "endings", "doc_to_target": "label"}
    return records, fields | {"output_type": "multiple_choice", "num_fewshot": 5}


def create_lambada_task(data_directory: Path) -> Task:
    splits = (
        record["text"].rpartition(" ")
        for record in read_records(data_directory / "lambada/lambada_test.jsonl")
    )
    records = [{"context": context, "word": space + word} for context, space, word in splits]
    return records, {"output_type": "loglikelihood", "doc_to_text": "context", "doc_to_target": "word"}


def create_blimp_task(data_directory: Path) -> Task:
    pairs = read_records(data_directory / "blimp/wh_vs_that_with_gap.jsonl")
    records = [{"sentences": [pair["sentence_good"], pair["sentence_bad"]]} for pair in pairs]
    return records, {
        "output_type": "multiple_choice",
        "doc_to_text": "",
        "doc_to_choice": "sentences",
        "doc_to_target": 0,
    }


def create_rolling_task(data_directory: Path) -> Task:
    records = read_records(data_directory / "lambada/lambada_test.jsonl")
    return records, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}


TASK_FACTORIES: dict[str, Callable[[Path], Task]] = {
    "endings": create_endings_task,
    "lambada": create_lambada_task,
    "blimp": create_blimp_task,
    "rolling": create_rolling_task,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="a directory with lambada/ and blimp/")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tasks", nargs="+", choices=TASK_FACTORIES, default=["endings"])
    parser.add_argument("--limit", type=int, default=100, help="documents of each task")
    parser.add_argument("--batch-size", default="1", help="of the peer")
    parser.add_argument("--device", default="cpu")


def run(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for name in args.tasks:
            write_task(directory, f"local_{name}", TASK_FACTORIES[name](args.data))
        options = ["--include_path", directory, "--tasks", ",".join(f"local_{name}" for name in args.tasks)]
        options += ["--model_args", f"pretrained={args.model},dtype=float32", "--device", args.device]
        options += ["--limit", args.limit, "--batch_size", args.batch_size, "--log_samples"]

        def run_harness(name: str, *command: str) -> float:
            run_command([sys.executable, "-m", *command, *options, "--output_path", directory / name])
            return 0.0

        runs = {
            "lmppl": lambda: run_harness("lmppl", "lmppl", "lm-eval"),
            "hf": lambda: run_harness("hf", "lm_eval", "--model", "hf"),
        }
        seconds, _ = time_interleaved(runs, args.rounds)
        relative_error = max(compare_outputs(directory, f"local_{name}") for name in args.tasks)
    print_row(
        f"{', '.join(args.tasks)}: {args.limit:,} documents, {args.model}",
        "lm-eval",
        f"{seconds['hf']:.3g}",
        f"{seconds['lmppl']:.3g}",
        f"{seconds['hf'] / seconds['lmppl']:.2f}x",
        f"{relative_error:.0e}",
    )


def read_records(path: Path) -> list[Record]:
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def write_task(directory: Path, name: str, task: Task) -> None:
    records, config = task
    data_path = directory / f"{name}.jsonl"
    data_path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    dataset_options = {"data_files": {"test": str(data_path)}, "cache_dir": str(directory / "cache")}
    source = {"task": name, "dataset_path": "json", "dataset_kwargs": dataset_options, "test_split": "test"}
    (directory / f"{name}.yaml").write_text(json.dumps(source | config))


def compare_outputs(directory: Path, task_name: str) -> float:
    """Return the largest relative difference of a request. Exit if it is too large, or if the metrics differ."""
    (actual_metrics, actual_responses), (expected_metrics, expected_responses) = (
        read_output(directory / name, task_name) for name in ("lmppl", "hf")
    )
    for name, expected in expected_metrics.items():
        if isinstance(expected, float) and not math.isclose(
            actual_metrics[name], expected, rel_tol=TOLERANCE
        ):
            sys.exit(f"{task_name}: {name} is {actual_metrics[name]} in lmppl, and {expected} in lm-eval.")
    pairs = list(zip(actual_responses, expected_responses, strict=True))
    relative_error = max(abs(float(actual[0]) / float(expected[0]) - 1) for actual, expected in pairs)
    if relative_error > TOLERANCE or any(actual[1:] != expected[1:] for actual, expected in pairs):
        sys.exit(f"{task_name}: the requests differ, by up to {relative_error:.0e}.")
    print(task_name, actual_metrics, file=sys.stderr)
    return relative_error


def read_output(directory: Path, task_name: str) -> tuple[dict[str, Any], list[list[str]]]:
    """Return the metrics of the latest run, and each request's log-likelihood with any `is_greedy` flag."""
    metrics = json.loads(max(directory.rglob("results_*.json")).read_text("utf-8"))["results"][task_name]
    samples = read_records(max(directory.rglob(f"samples_{task_name}_*.jsonl")))
    responses = (response for sample in samples for response in sample["filtered_resps"])
    return metrics, [response if isinstance(response, list) else [response] for response in responses]
