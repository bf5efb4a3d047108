"""Random models of well-known shapes on a GPU, under default settings, beside peers in bfloat16."""

import argparse
import json
import math
import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import lmppl
from benchmarks import timing
from benchmarks.peers import fused_loss
from benchmarks.peers import neural as peers
from benchmarks.shapes import SHAPES, create_model, train_tokenizer
from benchmarks.timing import Run, print_row
from benchmarks.workloads import Workloads, generate_text
from lmppl.errors import summarize_error
from lmppl.models.neural.engine.devices import estimate_gpu_flops
from lmppl.models.neural.optimizations.cuda.triton_kernels import MIN_TUNING_SECONDS

HEADER = ("work", "lmppl", "peers, s", "ratio to the fastest", "differ by", "notes")
WINDOW, LONG_WINDOW, PREAMBLE_TOKENS = 2048, 32768, 1500
TOLERANCE = 2e-3  # what `fast` allows
# The tokens of a job: one or two seconds of work on an H100.
TOKEN_COUNTS = {"135m": 48 << 15, "1b": 10 << 15, "8b": 2 << 15, "gpt-oss-20b": 2 << 15, "tiny": 1 << 12}
DEFAULT_TOKEN_COUNT = 6 << 15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    rows_help = f"SHAPE:WORK,WORK; the shapes are {', '.join(SHAPES)}; the work `profile` saves a profile"
    parser.add_argument("rows", nargs="+", help=rows_help)
    parser.add_argument("--text", type=Path, nargs="*", help="paragraphs, one a line; default: random words")
    parser.add_argument("--device", default="cuda", help="cpu tries the benchmark itself out")
    parser.add_argument(
        "--output", type=Path, default=Path("results/gpu"), help="a directory for the profiles"
    )


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no CUDA device.")
    texts = [path.read_text("utf-8") for path in args.text] if args.text else [generate_text()]
    workloads, ratios, has_failed = Workloads("".join(texts), train_tokenizer("".join(texts))), [], False
    for specification in args.rows:
        shape, _, works = specification.partition(":")
        benchmark = _Benchmark(shape, workloads, texts[0], args)
        for work in works.split(","):
            try:
                getattr(benchmark, f"run_{work}")()
            except (Exception, SystemExit) as error:  # the other rows are still worth having
                traceback.print_exc()
                print_row(f"{shape}, {work}", f"failed: {summarize_error(error)}", "", "", "", "")
                has_failed = True
        ratios += benchmark.ratios
        del benchmark
        torch.cuda.empty_cache()
    if ratios:
        print_row("geometric mean", "", "", f"{math.prod(ratios) ** (1 / len(ratios)):.2f}x", "", "")
    raise SystemExit(has_failed)


@cache
def _measure_matmul_rate(device: torch.device) -> float:
    return peers.measure_matmul_rate(device, torch.bfloat16 if device.type == "cuda" else torch.float32)


class _Benchmark:
    def __init__(self, shape: str, workloads: Workloads, text: str, args: argparse.Namespace) -> None:
        self.shape, self.workloads, self.text, self.args = shape, workloads, text, args
        self.device, self.tokenizer = torch.device(args.device), workloads.tokenizer
        self.token_count = TOKEN_COUNTS.get(shape, DEFAULT_TOKEN_COUNT)
        self.model = create_model(shape, self.device)
        self.scorer = lmppl.load(self.model, tokenizer=self.tokenizer, window=WINDOW)
        self.documents = workloads.create_documents(self.token_count, min(LONG_WINDOW, self.token_count))
        self.ratios: list[float] = []
        self._untuned_token_count = self._count_tuning_tokens()
        if autotune := sys.modules.get("lmppl.models.neural.kernels.cuda.autotune"):
            autotune.RESULTS.clear()  # so that `run_kernels` finds this model's alone

    def run_long_text(self, window: int = WINDOW) -> None:
        peer_runs = self._create_peers(self.documents, window, is_rolling=True)
        evaluate = partial(lmppl.evaluate, self.scorer, self.documents, protocol="lm-eval", window=window)
        self._compare_runs(
            f"windows of {window:,}", evaluate, peer_runs, shows_rate=self.model.config.model_type == "llama"
        )

    def run_long_window(self) -> None:
        self.run_long_text(LONG_WINDOW)

    def run_sentences(self) -> None:
        self._compare_records("sentences", self.workloads.sentences)

    def run_paragraphs(self) -> None:
        self._compare_records("paragraphs", self.workloads.paragraphs)

    def run_few_shot(self) -> None:
        pairs = self.workloads.create_few_shot_pairs(max(2, self.token_count // 2500), PREAMBLE_TOKENS)
        records = [{"context": context, "text": ending} for context, ending in pairs]
        evaluate = partial(lmppl.evaluate, self.scorer, records, context_column="context", bos="none")
        self._compare_runs(
            f"few-shot, {len(pairs)} endings", evaluate, self._create_peers(pairs, WINDOW, is_rolling=False)
        )

    def run_outputs(self) -> None:
        """Time KL against a base, entropy and accuracy beside loops over full logits."""
        documents, settings = self.documents[: max(1, len(self.documents) // 2)], {"protocol": "gptq"}
        base = create_model(self.shape, self.device, seed=1)
        reference = lmppl.load(base, tokenizer=self.tokenizer)
        works: dict[str, tuple[dict[str, Any], Callable[[Any], float]]] = {
            "kl": ({"reference": reference}, lambda result: result.kl_divergence),
            "entropy": ({"entropy": True, "per": "token"}, lambda result: _compute_mean_entropy(result.rows)),
            "accuracy": ({"accuracy": True}, lambda result: result.log_likelihood / result.tokens),
        }
        text = "".join(documents)
        for output, (options, get_value) in works.items():
            loop = partial(
                peers.compute_from_full_logits, self.model, self.tokenizer, text, WINDOW, 4, output, base
            )
            evaluate = partial(lmppl.evaluate, self.scorer, [text], **settings, **options)
            self._compare_runs(output, evaluate, {"a loop over full logits": loop}, get_value, tolerance=0.01)

    def run_command(self) -> None:
        """Time whole commands on the first text, with every fixed cost, and an empty cache of kernels each time."""
        with tempfile.TemporaryDirectory() as directory:
            self.model.save_pretrained(directory)
            self.tokenizer.save_pretrained(directory)
            (path := Path(directory, "text.txt")).write_text(self.text, "utf-8")

            def run_lmppl() -> float:
                options = "--device", self.device, "--window", WINDOW, "--protocol", "lm-eval", "--json"
                with mock.patch.dict(os.environ, TRITON_CACHE_DIR=tempfile.mkdtemp(dir=directory)):
                    output, _ = timing.run_lmppl_command("score", path, "-m", directory, *options)
                return json.loads(output)["results"][0]["log_likelihood"]

            command = [
                sys.executable,
                "-m",
                "benchmarks.peers.harness_command",
                directory,
                path,
                WINDOW,
                self.device,
            ]
            runs = {"lmppl": run_lmppl, "lm-eval": lambda: float(timing.run_command(command)[0])}
            self._print_row(
                "whole command, cold", *timing.time_interleaved(runs, self.args.rounds), "", "", TOLERANCE
            )

    def run_kernels(self) -> None:
        from benchmarks.gpu_kernels import print_kernel_rates

        print_kernel_rates(self.shape)

    def run_profile(self) -> None:
        self.args.output.mkdir(parents=True, exist_ok=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            lmppl.evaluate(self.scorer, self.documents[:4], protocol="lm-eval")
        path = self.args.output / f"{self.shape}.txt"
        table = profile.key_averages().table(
            "self_device_time_total", row_limit=30, max_name_column_width=110
        )
        path.write_text(table)
        print_row(f"{self.shape}, profile", str(path), "", "", "", "")

    def _count_tuning_tokens(self) -> float:
        """Return the tokens after which a scorer tunes its kernels. The warm-up reaches that unforced."""
        if self.device.type != "cuda":
            return 0
        flop_count = MIN_TUNING_SECONDS * estimate_gpu_flops(self.device, torch.bfloat16)
        return flop_count / (2 * self.model.num_parameters())

    def _compare_records(self, work: str, texts: list[str]) -> None:
        texts = self.workloads.select_records(texts, self.token_count)
        peer_runs = self._create_peers([("", text) for text in texts], WINDOW, is_rolling=False)
        self._compare_runs(work, partial(lmppl.evaluate, self.scorer, texts), peer_runs)

    def _create_peers(self, requests: Sequence[Any], window: int, is_rolling: bool) -> Mapping[str, Run]:
        """Return each installed peer at the faster of two batch sizes, which part of the requests decides."""
        model, tokenizer, peer_runs = self.model, self.tokenizer, dict[str, Run]()
        sample = requests[:: 8 if len(requests) >= 16 else len(requests)]
        texts = [item if is_rolling else "".join(item) for item in sample]
        mean_length = min(window, sum(map(len, tokenizer(texts, verbose=False).input_ids)) // len(texts))

        def create_harness(batch_size: int, is_trial: bool) -> Run:
            return peers.create_harness_run(
                model, tokenizer, batch_size, window, is_rolling, sample if is_trial else requests
            )

        def create_fused_loss(batch_tokens: int, is_trial: bool) -> Run:
            selected = sample if is_trial else requests
            if is_rolling or not selected[0][0]:
                texts = selected if is_rolling else [text for _, text in selected]
                return partial(fused_loss.score_documents, model, tokenizer, batch_tokens, window, texts)
            return partial(fused_loss.score_pairs, model, tokenizer, batch_tokens, selected)

        if find_spec("lm_eval"):
            batch_sizes = sorted({max(1, token_count // mean_length) for token_count in (4096, 16384)})
            peer_runs |= peers.select_batch_size(create_harness, batch_sizes, "lm-eval")
        if find_spec("cut_cross_entropy") and self.device.type == "cuda":
            peer_runs |= peers.select_batch_size(
                create_fused_loss, sorted({max(window, size) for size in (16384, 32768)}), "cut-cross-entropy"
            )
        return peer_runs

    def _compare_runs(
        self,
        work: str,
        evaluate: Callable[[], lmppl.Result],
        peer_runs: Mapping[str, Run],
        get_value: Callable[[Any], float] = lambda result: result.log_likelihood,
        shows_rate: bool = False,
        tolerance: float = TOLERANCE,
    ) -> None:
        results: list[lmppl.Result] = []

        def run_lmppl() -> float:
            results[:] = [evaluate()]
            return get_value(results[0])

        warm_up_seconds: list[float] = []
        while not warm_up_seconds or self._untuned_token_count > 0:
            warm_up_seconds.append(timing.measure_seconds(run_lmppl))
            self._untuned_token_count -= results[0].tokens
        seconds, values = timing.time_interleaved(
            {"lmppl": run_lmppl, **peer_runs}, self.args.rounds, max_slowdown=1.2
        )
        (result,) = results
        speed = f", {result.tokens / seconds['lmppl']:,.0f} tokens/s"
        if shows_rate:
            flop_count = peers.count_flops(
                self.model, result.tokens, result.tokens * WINDOW / 2, result.tokens
            )
            rate = _measure_matmul_rate(self.device)
            speed += f", {flop_count / seconds['lmppl'] / rate:.0%} of {rate / 1e12:.3g} TFLOP/s"
        warm_up = f"warm-up {', '.join(f'{value:.2g}' for value in warm_up_seconds)} s"
        self._print_row(
            work, seconds, values, speed, "; ".join([result.precision, warm_up, *result.notes]), tolerance
        )

    def _print_row(
        self,
        work: str,
        seconds: dict[str, float],
        values: dict[str, float],
        speed: str,
        notes: str,
        tolerance: float,
    ) -> None:
        lmppl_seconds = seconds.pop("lmppl")
        errors = [timing.check_agreement(work, values["lmppl"], values[name], tolerance) for name in seconds]
        ratios = [min(seconds.values()) / lmppl_seconds] if seconds else []
        self.ratios += ratios
        print_row(
            f"{self.shape}, {work}",
            f"{lmppl_seconds:.3g} s{speed}",
            "; ".join(f"{name}: {value:.3g}" for name, value in seconds.items()),
            "".join(f"{ratio:.2f}x" for ratio in ratios),
            f"{max(errors, default=0):.0e}",
            notes,
        )


def _compute_mean_entropy(rows: Sequence[Mapping[str, Any]]) -> float:
    entropies = [item["entropy"] for item in rows if item["entropy"] is not None]
    return sum(entropies) / len(entropies)
