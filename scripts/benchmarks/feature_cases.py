"""A benchmark case for each feature. Each creates an input in proportion to `size`, where 1 is small."""

import argparse
import csv
import gzip
import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, cycle, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers

import lmppl
from benchmarks import token_files
from benchmarks.peers import checkpoints, kenlm, libraries
from benchmarks.timing import Job, Run
from lmppl.config.settings import format_flag

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M"
LARGE = 12


@dataclass
class Peer:
    name: str
    load: Callable[[Job, int], Run]
    batches: Sequence[int] = (1,)
    tolerance: float = 3e-5


@dataclass
class FeatureCase:
    description: str
    load: Callable[[], Run]  # for Python
    command: list[Any] | None  # None for a feature that only Python has
    parse_output: Callable[[str], float]  # returns the metric in the command's output
    job: Job
    peer: Peer | None = None
    prepare: Callable[[], object] = lambda: None  # runs before each run of lmppl


def create_scoring_case(
    description: str, job: Job, peer: Peer | None, metric: str = "log_likelihood", warm: bool = True
) -> FeatureCase:
    """Create a case of `lmppl score`. Unless `warm` is set, the time in Python includes loading or fitting."""
    settings = {name: value for name, value in job.items() if name not in ("model", "data")}
    flags = [
        word for name, value in settings.items() for word in (format_flag(name), value) if word is not True
    ]

    def load() -> Run:
        options = dict(settings)
        if "reference" in options:
            options["reference"] = lmppl.load(options["reference"])
        model = lmppl.load(job["model"], tokenizer=options.pop("tokenizer", None)) if warm else job["model"]
        return lambda: getattr(lmppl.evaluate(model, job["data"], **options), metric)

    command = ["score", job["data"], "-m", job["model"], "--json", *flags]
    return FeatureCase(
        description, load, command, lambda output: json.loads(output)["results"][-1][metric], job, peer
    )


class FeatureCases:
    def __init__(self, args: argparse.Namespace, directory: Path) -> None:
        self.args, self.directory = args, directory
        self.lines = [line.strip() for line in args.sentences.read_text("utf-8").split("\n") if line.strip()]

    def iter_features(self) -> Iterator[tuple[str, Callable[[int], FeatureCase]]]:
        yield "causal, long text", self.create_long_text_case
        yield "causal, sentences", self.create_sentences_case
        yield "conditional", self.create_conditional_case
        yield "multiple choice", self.create_choices_case
        yield "packed records", self.create_packed_case
        yield "Megatron shard", self.create_token_shard_case
        yield "truncated documents", self.create_truncation_case
        yield from [("GGUF", self.create_gguf_case)] if self.args.gguf else []
        yield "custom module", self.create_custom_module_case
        yield from [("chat", self.create_chat_case)] if self.args.chats else []
        yield "masked", self.create_masked_case
        yield "encoder-decoder", self.create_seq2seq_case
        yield "KL", self.create_kl_case
        yield "word surprisal, corrected", self.create_word_surprisal_case
        if self.args.words and shutil.which("lmplz"):
            yield "5-gram, fit and score", self.create_fit_case
            yield "5-gram, write ARPA", self.create_arpa_writing_case
            yield "ARPA, load and score", self.create_arpa_loading_case
        yield "filter, lowest 30%", self.create_filter_case
        yield from [("50 topics, bound", self.create_topics_case)] if self.args.counts else []
        for suffix in (".txt", ".jsonl", ".jsonl.gz", ".json", ".csv", ".tsv", ".parquet"):
            yield f"reading {suffix}", partial(self.create_reading_case, suffix)
        yield "stored job", self.create_job_case
        yield "report", self.create_report_case

    def _write_text(self, size: int) -> tuple[str, str]:
        path, text = self.directory / f"text{size}.jsonl", self.args.text.read_text("utf-8")[: 1500 * size]
        path.write_text(json.dumps({"text": text}))
        return f"{len(text.encode()) / 1e3:.3g} kB", str(path)

    def _write_jsonl(self, records: list[Any]) -> tuple[str, str]:
        path = self.directory / f"records{len(records)}.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return f"{len(records):,} record{'s' * (len(records) > 1)}", str(path)

    def _write_pairs(self, count: int, sentences: int) -> tuple[str, str]:
        runs = (self.lines[offset : offset + sentences + 1] for offset in range(0, 2 * count, 2))
        return self._write_jsonl([{"prompt": " ".join(run[:-1]), "text": f" {run[-1]}"} for run in runs])

    def create_long_text_case(self, size: int) -> FeatureCase:
        description, data = self._write_text(size)
        job = {"model": GPT2, "data": data, "protocol": "lm-eval", "window": 1024}
        return create_scoring_case(description, job, Peer("lm-eval", checkpoints.create_rolling_run, (1, 2)))

    def create_sentences_case(self, size: int) -> FeatureCase:
        description, data = self._write_jsonl([{"text": line} for line in self.lines[: 16 * size]])
        return create_scoring_case(
            description, {"model": SMOL, "data": data}, Peer("lm-eval", checkpoints.create_pairs_run, (4, 16))
        )

    def create_conditional_case(self, size: int) -> FeatureCase:
        description, data = self._write_pairs(4 * size, 3)
        job = {"model": GPT2, "data": data, "context_column": "prompt", "bos": "none"}
        return create_scoring_case(description, job, Peer("lm-eval", checkpoints.create_pairs_run, (2, 8)))

    def create_choices_case(self, size: int) -> FeatureCase:
        records = [
            {
                "prompt": " ".join(self.lines[offset : offset + 2]),
                "endings": [" " + " ".join(line.split()[:8]) for line in self.lines[offset + 2 : offset + 6]],
            }
            for offset in range(0, 6 * size, 6)
        ]
        description, data = self._write_jsonl(records)
        job = {
            "model": GPT2,
            "data": data,
            "context_column": "prompt",
            "choices": "endings",
            "protocol": "lm-eval",
        }
        return create_scoring_case(description, job, Peer("lm-eval", checkpoints.create_choices_run, (2, 8)))

    def create_packed_case(self, size: int) -> FeatureCase:
        sentences = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)(self.lines[: 12 * size]).input_ids
        records = [
            {
                "input_ids": list(chain(*row)),
                "position_ids": [index for ids in row for index in range(len(ids))],
            }
            for row in batched(sentences, 12)
        ]
        description, data = self._write_jsonl(records)
        job = {"model": DISTILGPT2, "data": data, "bos": "none"}
        return create_scoring_case(description, job, Peer("own loss", checkpoints.create_packed_run))

    def create_token_shard_case(self, size: int) -> FeatureCase:
        directory, token_count = self.directory / f"shard{size}", 400 * size
        token_files.write_files(directory, self.args.text, token_count, mean_length=60)
        job = {"model": DISTILGPT2, "data": str(directory / "indexed.bin"), "bos": "none"}
        peer = Peer("own loss", checkpoints.create_token_shard_run, (1, 4))
        return create_scoring_case(f"{token_count:,} tokens", job, peer)

    def create_truncation_case(self, size: int) -> FeatureCase:
        """Score the first 256 tokens of documents of 100,000 characters."""
        text = self.args.text.read_text("utf-8")
        description, data = self._write_jsonl(
            [{"text": text[5000 * index :][:100_000]} for index in range(size)]
        )
        job = {"model": DISTILGPT2, "data": data, "bos": "none", "max_document_tokens": 256}
        return create_scoring_case(
            description, job, Peer("own loss", checkpoints.create_truncation_run, (1, 4))
        )

    def create_gguf_case(self, size: int) -> FeatureCase:
        description, data = self._write_text(size // 2 + 1)
        job = {"model": str(self.args.gguf), "data": data, "protocol": "hf", "window": 512, "stride": 512}
        return create_scoring_case(description, job, Peer("docs loop", checkpoints.create_docs_loop_run))

    def create_custom_module_case(self, size: int) -> FeatureCase:
        description, data = self._write_text(size)
        settings = {"protocol": "hf", "window": 512, "stride": 512}

        def load() -> Run:
            module = torch.nn.Sequential(transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2))
            scorer = lmppl.load(module, tokenizer=DISTILGPT2, **settings)
            return lambda: lmppl.evaluate(scorer, data).log_likelihood

        job = {"model": DISTILGPT2, "data": data, **settings}
        return FeatureCase(
            description, load, None, float, job, Peer("docs loop", checkpoints.create_docs_loop_run)
        )

    def create_chat_case(self, size: int) -> FeatureCase:
        chats = self.args.chats.read_text("utf-8").splitlines()[: 2 * size]
        description, data = self._write_jsonl(list(map(json.loads, chats)))
        return create_scoring_case(
            description,
            {"model": f"{SMOL}-Instruct", "data": data},
            Peer("own loss", checkpoints.create_chat_run, (1, 4)),
        )

    def create_masked_case(self, size: int) -> FeatureCase:
        description, data = self._write_jsonl([{"text": line} for line in self.lines[:size]])
        job = {"model": "distilbert/distilbert-base-uncased", "data": data}
        return create_scoring_case(description, job, Peer("minicons", checkpoints.create_masked_run, (1, 4)))

    def create_seq2seq_case(self, size: int) -> FeatureCase:
        description, data = self._write_pairs(16 * size, 1)
        job = {"model": "google-t5/t5-small", "data": data, "context_column": "prompt", "eos": True}
        return create_scoring_case(
            description, job, Peer("own loss", checkpoints.create_seq2seq_run, (4, 16))
        )

    def create_kl_case(self, size: int) -> FeatureCase:
        description, data = self._write_text(size // 2 + 1)
        job = {"model": DISTILGPT2, "data": data, "reference": GPT2, "protocol": "gptq", "window": 256}
        return create_scoring_case(
            description, job, Peer("full logits", checkpoints.create_kl_run, (1, 2)), "kl_divergence"
        )

    def create_word_surprisal_case(self, size: int) -> FeatureCase:
        description, data = self._write_jsonl([{"text": line} for line in self.lines[: 16 * size]])
        settings = {"per": "word", "word_boundary": "trailing"}

        def load() -> Run:
            scorer = lmppl.load(GPT2)
            return lambda: sum(row["log_likelihood"] for row in lmppl.evaluate(scorer, data, **settings).rows)

        return FeatureCase(
            description,
            load,
            ["score", data, "-m", GPT2, "--json", "--per", "word", "--word-boundary", "trailing"],
            lambda output: sum(json.loads(line)["log_likelihood"] for line in output.splitlines()),
            {"model": GPT2, "data": data},
            Peer("minicons", checkpoints.create_word_surprisal_run, (4, 16)),
        )

    def _split_words(self, size: int) -> tuple[str, Job, int]:
        """Write the first lines of the text, with every twelfth held out. Also return the MB that `lmplz` needs."""
        # lmplz refuses some words, such as the `<unk>` of the Penn Treebank.
        lines = re.sub(rb"<(unk|s|/s)>", rb"[\1]", self.args.words.read_bytes()).splitlines(keepends=True)
        lines = lines[: len(lines) * size // LARGE]
        train, test = self.directory / f"train{size}.txt", self.directory / f"test{size}.txt"
        test.write_bytes(b"".join(lines[::12]))
        del lines[::12]
        train.write_bytes(b"".join(lines))
        job = {"model": "ngram:5", "data": str(test), "train": str(train)}
        return (
            f"{len(train.read_bytes().split()) / 1e6:.2g}M words",
            job,
            100 + train.stat().st_size // 50_000,
        )

    def create_fit_case(self, size: int) -> FeatureCase:
        description, job, memory = self._split_words(size)
        return create_scoring_case(
            description, job, Peer("KenLM", kenlm.create_fit_run, [memory]), "perplexity", warm=False
        )

    def create_arpa_writing_case(self, size: int) -> FeatureCase:
        (description, job, memory), arpa = self._split_words(size), self.directory / "own.arpa"

        def run() -> float:
            lmppl.train(job["model"], job["train"], arpa)
            return kenlm.count_ngrams(arpa)

        command, peer = (
            ["train", job["model"], job["train"], "-o", arpa],
            Peer("KenLM", kenlm.create_write_run, [memory]),
        )
        return FeatureCase(description, lambda: run, command, lambda _: kenlm.count_ngrams(arpa), job, peer)

    def create_arpa_loading_case(self, size: int) -> FeatureCase:
        _, job, memory = self._split_words(size)
        description = f"{kenlm.create_write_run(job, memory)() / 1e6:.2g}M n-grams"
        job = {"model": str(Path(job["train"]).with_suffix(".arpa")), "data": job["data"]}
        return create_scoring_case(
            description, job, Peer("KenLM", kenlm.create_query_run), "perplexity", warm=False
        )

    def create_filter_case(self, size: int) -> FeatureCase:
        model, output = self.directory / "filter.arpa", self.directory / "filtered"
        if not model.exists():
            lmppl.train("ngram:3", self.args.text, model)
        description, data = self._write_jsonl(
            [{"text": text} for text in self._repeat_sentences(1000 * size**2)]
        )
        return FeatureCase(
            description,
            lambda: lambda: lmppl.filter(model, data, output, lowest=0.3).kept,
            ["filter", data, "-m", model, "-o", output, "--lowest", 0.3, "--json"],
            lambda summary: json.loads(summary)["kept"],
            {"model": str(model), "data": data, "lowest": 0.3},
            Peer("KenLM", kenlm.create_selection_run),
            partial(shutil.rmtree, output, ignore_errors=True),
        )

    def create_topics_case(self, size: int) -> FeatureCase:
        model, data = self.directory / "topics.lmppl", self.directory / f"counts{size}.ldac"
        if not model.exists():
            lmppl.train("lda:50", self.args.counts, model, format="ldac", passes=3)
        lines = self.args.counts.read_text().splitlines(keepends=True)
        data.write_text("".join(lines := lines[: len(lines) * size // LARGE]))
        job = {"model": str(model), "data": str(data), "estimator": "bound"}
        return create_scoring_case(
            f"{len(lines):,} documents", job, Peer("gensim", libraries.create_bound_run, tolerance=3e-3)
        )

    def _repeat_sentences(self, count: int) -> list[str]:
        """Repeat the sentences of the long text. Repeating a few would favor lmppl's cache of words."""
        sentences = re.findall(r"\S[^.\n]{20,300}\.", self.args.text.read_text("utf-8"))
        return list(islice(cycle(sentences), count))

    def create_reading_case(self, suffix: str, size: int) -> FeatureCase:
        texts, path = self._repeat_sentences(600 * size**2), self.directory / f"read{size}{suffix}"
        _write_records(path, [{"id": number, "text": text} for number, text in enumerate(texts)])
        job = {"model": "uniform", "data": str(path), "tokenizer": GPT2, "lines": True}
        return create_scoring_case(
            f"{len(texts):,} records", job, Peer("datasets", libraries.create_read_run, [1000])
        )

    def create_job_case(self, size: int) -> FeatureCase:
        """Run two models at two strides."""
        (description, data), file, output = (
            self._write_text(size // 3 + 1),
            self.directory / "job.yaml",
            self.directory / "job",
        )
        job = {
            "models": [GPT2, DISTILGPT2],
            "data": data,
            "protocol": "hf",
            "window": 256,
            "stride": [128, 256],
        }
        file.write_text(json.dumps(job | {"output": str(output)}))
        return FeatureCase(
            description,
            lambda: lambda: sum(result.log_likelihood for result in lmppl.run(file)),
            ["run", file, "--json"],
            lambda output: sum(result["log_likelihood"] for result in json.loads(output)["results"]),
            job,
            Peer("docs loop", checkpoints.create_sweep_run),
            partial(shutil.rmtree, output, ignore_errors=True),
        )

    def create_report_case(self, size: int) -> FeatureCase:
        """Report on two n-gram models."""
        texts = [line[:40] for line in islice(cycle(self.lines), 1736 * size**2)]
        output, page = self.directory / f"report{size}", self.directory / "report.html"
        lmppl.compare(["ngram:1,2"], texts, train=self.lines, output=output)

        def run() -> float:
            lmppl.write_report(output, page)
            return page.stat().st_size

        return FeatureCase(
            f"{len(texts):,} documents",
            lambda: run,
            ["report", output, "-o", page],
            lambda _: page.stat().st_size,
            {},
        )


def _write_records(path: Path, records: list[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
        return
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding="utf-8", newline="") as file:
        if path.suffix in (".csv", ".tsv"):
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([records[0], *(record.values() for record in records)])
        elif path.suffix == ".json":
            json.dump(records, file)
        else:
            file.writelines(f"{r['text'] if path.suffix == '.txt' else json.dumps(r)}\n" for r in records)
