"""What packed rows save on any machine: memory on long windows, repeated prefixes, padding, and the host's time."""

import argparse
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import transformers

import lmppl
from benchmarks.shapes import train_tokenizer
from benchmarks.timing import measure_seconds, print_row
from benchmarks.workloads import Workloads
from lmppl.models.neural.engine.batches import Batch
from lmppl.models.neural.session import TorchSession

HEADER = ("work", "result")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
LONG_WINDOW = 16384
WORKS = ("long_window", "shared_prefix", "padding", "host")
TINY_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
TINY_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 131072}
TINY_OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 512},
    "gemma3_text": {"sliding_window": 512},
    "gemma2": {"sliding_window": 512},
    "gpt_oss": {"sliding_window": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="paragraphs, one a line")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)


def run(args: argparse.Namespace) -> None:
    text = "".join(path.read_text("utf-8") for path in args.text)
    workloads = Workloads(text, transformers.AutoTokenizer.from_pretrained(TOKENIZER))
    if "long_window" in args.only:
        for model_type in list(TINY_OPTIONS)[1:]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                seconds, megabytes = pool.submit(
                    _measure_long_window, model_type, text[: 2 * LONG_WINDOW]
                ).result()
            print_row(f"one window of {LONG_WINDOW:,}, {model_type}", f"{seconds:.2f} s, {megabytes:.0f} MB")
    if "shared_prefix" in args.only:
        _print_prefix_ratios(workloads)
    if "padding" in args.only:
        with _stub_forward_pass() as batches:
            result = lmppl.evaluate(
                _load_scorer("llama", workloads.tokenizer), workloads.paragraphs, batch_tokens=65536
            )
        padding_count = sum(batch.input_ids.size - len(np.unique(batch.logit_indices)) for batch in batches)
        print_row("padding on paragraphs, in batches of 65,536", f"{padding_count / result.tokens:.1%}")
    if "host" in args.only:
        for name, texts in {"long text": [text], "sentences": workloads.sentences}.items():
            rate = statistics.median(_measure_host_rate(texts, workloads) for _ in range(args.rounds))
            print_row(f"the host alone, {name}", f"{rate / 1e6:.2f}M tokens/s")


def _load_scorer(model_type: str, tokenizer: Any) -> lmppl.Scorer:
    options = TINY_SIZES | TINY_OPTIONS[model_type] | {"vocab_size": len(tokenizer), "pad_token_id": None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **options)
    )
    return lmppl.load(model.eval(), tokenizer=tokenizer, device="cpu", window=2048)


def _measure_long_window(model_type: str, text: str) -> tuple[float, float]:
    """Return the seconds on one thread, and by how much loading and scoring raise this process's peak memory."""
    import resource

    torch.set_num_threads(1)
    tokenizer, initial_bytes = train_tokenizer(text, 257), psutil.Process().memory_info().rss
    scorer = _load_scorer(model_type, tokenizer)
    seconds = measure_seconds(
        lambda: lmppl.evaluate(scorer, [text], window=LONG_WINDOW, max_tokens=LONG_WINDOW)
    )
    return seconds, (1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_bytes) / 1e6


def _print_prefix_ratios(workloads: Workloads) -> None:
    preamble = workloads.create_documents(0, 1508)[0].rstrip()
    records = [{"context": preamble, "text": f" {text}"} for text in workloads.sentences[:1200]]
    trie: dict[tuple[int, int], int] = {}  # each distinct position, by its parent and its token
    for ids in workloads.tokenizer([preamble + record["text"] for record in records]).input_ids:
        node = -1
        for token in [0, *ids[:-1]]:
            node = trie.setdefault((node, token), len(trie))
    for model_type in ("llama", "gemma3_text"):
        scorer = _load_scorer(model_type, workloads.tokenizer)
        with _stub_forward_pass() as batches:
            lmppl.evaluate(scorer, records, context_column="context", batch_tokens=16384)
        ratio = sum(batch.input_ids.size for batch in batches) / len(trie)
        print_row(f"positions computed over distinct ones, 1,200 endings, {model_type}", f"{ratio:.2f}")


def _measure_host_rate(texts: list[str], workloads: Workloads) -> float:
    """Time a scorer that is tuned, but has read only three words, so that its cache of words starts empty."""
    scorer = _load_scorer("llama", workloads.tokenizer)
    with _stub_forward_pass():
        lmppl.evaluate(scorer, [" one two three" * 20_000])
        results: list[lmppl.Result] = []
        seconds = measure_seconds(
            lambda: results.append(lmppl.evaluate(scorer, texts, batch_tokens=65536, stride=2048))
        )
    return results[0].tokens / seconds


@contextmanager
def _stub_forward_pass() -> Iterator[list[Batch]]:
    """Give every target the same score, and yield the batches that were built."""
    batches: list[Batch] = []

    def launch_batch(session: TorchSession, runners: object, batch: Batch, *_: object) -> Any:
        batches.append(batch)
        return lambda: {"log_probs": np.full(len(batch.targets), -1, np.float32)}

    with mock.patch.object(TorchSession, "_launch_batch", launch_batch):
        yield batches
