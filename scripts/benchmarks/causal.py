"""Neural models on a CPU beside OpenVINO, lm-eval and minicons, from text to totals."""

import argparse
import copy
import json
import math
import os
import random
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import lmppl
from benchmarks.peers import neural as peers
from benchmarks.peers.openvino import Example, OpenVinoModel
from benchmarks.timing import Run, check_agreement, print_row, time_interleaved
from lmppl.models.neural.engine.devices import has_bfloat16

HEADER = ("work", "lmppl, s", "of the matmul rate", "fastest peer", "ratio", "other peers", "differ by")
WINDOW = 1024
DISJOINT = {"window": WINDOW, "protocol": "lm-eval"}
VARIANTS = 4
WORKS = ("disjoint", "stride", "sentences", "pairs", "hypotheses", "endings", "variants", "masked", "fast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="a long text")
    parser.add_argument("--sentences", type=Path, help="short texts, one a line; default: from --text")
    parser.add_argument("--pairs", type=Path, help="minimal pairs, in BLiMP's format")
    parser.add_argument(
        "--models", nargs="*", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
    )
    parser.add_argument("--masked-model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--tokens", type=int, default=4096, help="about how many each row reads")
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)


def run(args: argparse.Namespace) -> None:
    """The last row has the geometric mean of the ratios, and the range of the machine's matrix rate."""
    ratios, rates = [], []
    for name in [*args.models, args.masked_model]:
        masked = name == args.masked_model
        if works := [work for work in args.only if (work == "masked") == masked]:
            benchmark = _CausalBenchmark(name, args, masked)
            for work in works:
                getattr(benchmark, f"run_{work}")()
            ratios, rates = ratios + benchmark.ratios, rates + benchmark.rates
            del benchmark  # so that one model is in memory at a time
    if ratios:
        mean = math.prod(ratios) ** (1 / len(ratios))
        print_row(
            "geometric mean",
            "",
            f"{min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f} GFLOP/s",
            "",
            f"{mean:.2f}x",
            "",
            "",
        )


class _CausalBenchmark:
    def __init__(self, name: str, args: argparse.Namespace, masked: bool) -> None:
        self.name, self.args, self.label = name, args, name.rpartition("/")[2]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        loader = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(name, dtype=torch.float32)
        self.causal = not masked
        # OpenVINO's products ignore a limit on the instruction set, so under one it would be no fair peer.
        self.openvino = None if "ONEDNN_MAX_CPU_ISA" in os.environ else OpenVinoModel(self.model, self.causal)
        self.scorer = lmppl.load(name, device="cpu")
        text = args.text.read_text("utf-8")
        self.text = self.tokenizer.decode(self._encode_text(text[: 20 * args.tokens])[: args.tokens])
        lines = args.sentences.read_text("utf-8") if args.sentences else text.replace(". ", ".\n")
        self.lines = [line.strip() for line in lines.splitlines() if 10 < len(line.strip()) < 400]
        # So it is tuned.
        lmppl.evaluate(self.scorer, self.lines[:80] if masked else [text], max_tokens=5 * 4096)
        self.ratios: list[float] = []  # over the fastest peer, in float32
        self.rates: list[float] = []

    def run_disjoint(self) -> None:
        self._compare_runs(
            "disjoint windows",
            [self.text],
            self._create_windows,
            [1],
            self._create_harness_runs([self.text], [1]),
            **DISJOINT,
        )

    def run_fast(self) -> None:
        """Beside the peers in float32, and lm-eval in bfloat16 if the CPU has that. It is not part of the mean."""
        scorer = lmppl.load(self.name, device="cpu", precision="fast", **DISJOINT)
        ran = lmppl.evaluate(scorer, self.args.text, max_tokens=9 * 4096).precision  # so it is tuned
        if ran != "float32":
            runs = {
                "lmppl": partial(self._run_lmppl, scorer, [self.text]),
                **self._create_harness_runs([self.text], [1]),
            }
            runs |= self.openvino.select_settings(self._create_windows, [1]) if self.openvino else {}
            if has_bfloat16(torch.device("cpu")):
                half = copy.deepcopy(self.model).to(torch.bfloat16)
                runs |= self._create_harness_runs([self.text], [1, 2], half, "lm-eval in bfloat16")
            self._print_result(
                f"`fast`, as {ran}", *time_interleaved(runs, self.args.rounds, max_slowdown=1.2), "", 0.01
            )

    def _create_windows(self) -> list[Example]:
        ids = [self.tokenizer.eos_token_id, *self._encode_text(self.text)]
        return [
            (ids[offset : offset + WINDOW], ids[offset + 1 : offset + WINDOW + 1])
            for offset in range(0, len(ids) - 1, WINDOW)
        ]

    def run_stride(self) -> None:
        def create_examples() -> list[Example]:
            ids, half = self._encode_text(self.text), WINDOW // 2
            windows = [
                (ids[offset : offset + WINDOW], half if offset else 1)
                for offset in range(0, len(ids) - half, half)
            ]
            return [(window[:-1], [-1] * (seen - 1) + window[seen:]) for window, seen in windows]

        peer_runs = {
            "the loop of the transformers docs": partial(
                peers.run_docs_loop, self.model, self.tokenizer, self.text, WINDOW, WINDOW // 2
            )
        }
        self._compare_runs(
            "stride 512", [self.text], create_examples, [1], peer_runs, window=WINDOW, protocol="hf"
        )

    def run_sentences(self) -> None:
        texts, tokenizer = self._select_first(self.lines), copy.deepcopy(self.tokenizer)

        def create_minicons_run(size: int, trial: bool) -> Run:
            return peers.create_minicons_run(self.model, tokenizer, size, texts[: 48 if trial else None])

        self._compare_short_texts(
            "sentences", texts, peers.select_batch_size(create_minicons_run, [8], "minicons")
        )

    def run_pairs(self) -> None:
        if self.args.pairs:
            records = map(json.loads, self.args.pairs.read_text("utf-8").splitlines())
            texts = [record[f"sentence_{kind}"] for record in records for kind in ("good", "bad")]
            self._compare_short_texts("minimal pairs", self._select_first(texts), {}, [32, 64])

    def run_hypotheses(self) -> None:
        """Each sentence, and four copies in which one word, anywhere, is another."""
        generator, texts = random.Random(0), []
        for words in map(str.split, self.lines[: self.args.tokens]):
            word_indices = (generator.randrange(len(words)) for _ in range(4))
            copies = (
                [*words[:offset], generator.choice(self.text.split()), *words[offset + 1 :]]
                for offset in word_indices
            )
            texts += map(" ".join, [words, *copies])
        self._compare_short_texts("5-best lists", self._select_first(texts), {})

    def run_endings(self) -> None:
        """Prompts of five sentences, each with eight endings of five words. No peer shares the prompt."""
        prompts = [
            " ".join(self.lines[offset : offset + 5])
            for offset in range(0, 5 * (self.args.tokens // 1024), 5)
        ]
        pairs = [(p, " " + " ".join(line.split()[:5])) for p in prompts for line in self.lines[-8:]]

        def create_examples() -> list[Example]:
            encoded = (
                (self._encode_text(prompt + continuation), len(self._encode_text(prompt)))
                for prompt, continuation in pairs
            )
            return [(ids[:-1], [-1] * (seen - 1) + ids[seen:]) for ids, seen in encoded]

        records = [{"prompt": prompt, "text": continuation} for prompt, continuation in pairs]
        peer_runs = self._create_harness_runs(pairs, [2, 8])
        self._compare_runs(
            "8 endings a prompt",
            records,
            create_examples,
            [2, 4],
            peer_runs,
            context_column="prompt",
            bos="none",
        )

    def run_variants(self) -> None:
        """Four variants against one base, with KL. The same weights serve as each, which costs the same."""
        text = self.tokenizer.decode(self._encode_text(self.text)[: 2 * WINDOW + 8])
        other = copy.deepcopy(self.model)
        for weight in other.base_model.parameters():
            weight.data *= 1.01 if weight.ndim == 1 else 1
        models = {str(number): lmppl.load(other, tokenizer=self.tokenizer) for number in range(VARIANTS)}

        def run_lmppl() -> float:
            results = lmppl.compare(models, [text], reference=self.scorer, protocol="gptq", window=WINDOW)
            return sum(result.kl_divergence for result in results[1:])

        def run_loop() -> float:
            return sum(
                peers.compute_from_full_logits(other, self.tokenizer, text, WINDOW, 1, "kl", self.model)
                for _ in range(VARIANTS)
            )

        seconds, values = time_interleaved(
            {"lmppl": run_lmppl, "a loop over full logits": run_loop}, self.args.rounds
        )
        self.ratios.append(self._print_result("4 variants, with KL", seconds, values, "", 2e-3))

    def run_masked(self) -> None:
        texts, mask = self.lines[: self.args.tokens // 256], self.tokenizer.mask_token_id

        def create_examples() -> list[Example]:
            masked_examples = []
            for encoding in self.tokenizer(texts).encodings:
                ids, words = encoding.ids, encoding.word_ids
                for offset in range(1, len(ids) - 1):
                    hidden = [
                        mask if i >= offset and words[i] == words[offset] else token
                        for i, token in enumerate(ids)
                    ]
                    masked_examples.append(
                        (hidden, [token if i == offset else -1 for i, token in enumerate(ids)])
                    )
            return masked_examples

        peer_runs = {"minicons": peers.create_minicons_run(self.model, self.tokenizer, 1, texts, masked=True)}
        self._compare_runs("masked", texts, create_examples, [8, 32], peer_runs)

    def _compare_short_texts(
        self, work: str, texts: list[str], peer_runs: Mapping[str, Run], sizes: Any = (8, 24)
    ) -> None:
        def create_examples() -> list[Example]:
            return [
                ([self.tokenizer.eos_token_id, *ids[:-1]], ids) for ids in self.tokenizer(texts).input_ids
            ]

        self._compare_runs(
            work,
            texts,
            create_examples,
            sizes,
            self._create_harness_runs([("", text) for text in texts], sizes) | peer_runs,
        )

    def _compare_runs(
        self,
        work: str,
        data: Any,
        create_examples: Callable[[], list[Example]],
        sizes: Any,
        peer_runs: Mapping[str, Run],
        **settings: Any,
    ) -> None:
        run_lmppl = partial(self._run_lmppl, self.scorer, data, **settings)
        run_lmppl()  # every side starts warm: choosing a peer's settings has run it
        runs = {
            "lmppl": run_lmppl,
            **(self.openvino.select_settings(create_examples, sizes) if self.openvino else {}),
            **peer_runs,
        }
        rates = [peers.measure_matmul_rate(torch.device("cpu"), torch.float32)]
        seconds, values = time_interleaved(runs, self.args.rounds, max_slowdown=1.5)
        rates.append(peers.measure_matmul_rate(torch.device("cpu"), torch.float32))
        self.rates.append(rate := sum(rates) / 2)
        share = peers.count_needed_flops(self.model, create_examples(), self.causal) / seconds["lmppl"] / rate
        self.ratios.append(self._print_result(work, seconds, values, f"{share:.0%}", 3e-5))

    def _print_result(
        self, work: str, seconds: dict[str, float], values: dict[str, float], share: str, tolerance: float
    ) -> float:
        lmppl_seconds = seconds.pop("lmppl")
        relative_error = max(
            check_agreement(f"{work}, {name}", values["lmppl"], values[name], tolerance) for name in seconds
        )
        best, *others = sorted(seconds, key=seconds.__getitem__)
        rest = ", ".join(f"{name.partition(',')[0]} {seconds[name] / lmppl_seconds:.1f}x" for name in others)
        print_row(
            f"{self.label}, {work}",
            f"{lmppl_seconds:.2f}",
            share,
            best,
            f"{seconds[best] / lmppl_seconds:.2f}x",
            rest,
            f"{relative_error:.0e}",
        )
        return seconds[best] / lmppl_seconds

    @staticmethod
    def _run_lmppl(scorer: lmppl.Scorer, data: Any, **settings: Any) -> float:
        return lmppl.evaluate(scorer, data, **settings).log_likelihood

    def _create_harness_runs(
        self, requests: list[Any], sizes: Any, model: Any = None, name: str = "lm-eval"
    ) -> dict[str, Run]:
        rolling = isinstance(requests[0], str)

        def create_run(size: int, trial: bool) -> Run:
            part = requests[: max(len(requests) // 8, sizes[-1])] if trial else requests
            part = [part[0][: len(part[0]) // 2]] if rolling and trial else part
            return peers.create_harness_run(model or self.model, self.tokenizer, size, WINDOW, rolling, part)

        return dict(peers.select_batch_size(create_run, sizes, name))

    def _encode_text(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _select_first(self, texts: list[str]) -> list[str]:
        counts = torch.tensor([len(ids) for ids in self.tokenizer(texts[: self.args.tokens]).input_ids])
        return texts[: int((counts.cumsum(0) <= self.args.tokens).sum()) // 2 * 2]
