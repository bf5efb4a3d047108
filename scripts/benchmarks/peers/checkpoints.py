"""Each function loads what a job names, and returns a run that reads its data and returns its metric."""

import json
from collections.abc import Callable, Iterator
from functools import lru_cache
from importlib import import_module
from itertools import batched, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.peers import neural
from benchmarks.timing import Job, Run

# SmolLM2's template, with the assistant's turns marked for transformers.
_TURN = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
_MARKED_TURN = (
    "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}{% generation %}"
    "{{message['content']}}<|im_end|>{% endgeneration %}"
    "{% else %}{{message['content']}}<|im_end|>{% endif %}{{'\n'}}"
)


@lru_cache(maxsize=2)
def _load_model(name: str, auto: str = "AutoModelForCausalLM") -> tuple[Any, Any]:
    path = Path(name)
    location, options = (path.parent, {"gguf_file": path.name}) if path.suffix == ".gguf" else (name, {})
    tokenizer = transformers.AutoTokenizer.from_pretrained(location, **options)
    return getattr(transformers, auto).from_pretrained(location, dtype=torch.float32, **options), tokenizer


def _create_harness_run(
    job: Job, batch: int, rolling: bool, requests: list[Any], choice_count: int = 1
) -> Run:
    import_module("lm_eval.models.huggingface")  # before the weights load, as in lm-eval's own command
    return neural.create_harness_run(*_load_model(job["model"]), batch, 1024, rolling, requests, choice_count)


def _read_text(job: Job) -> str:
    return _read_records(job)[0]["text"]


def _read_records(job: Job) -> list[Any]:
    return [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]


def create_rolling_run(job: Job, batch: int) -> Run:
    return _create_harness_run(job, batch, True, [_read_text(job)])


def create_pairs_run(job: Job, batch: int) -> Run:
    pairs = [(record.get("prompt", ""), record["text"]) for record in _read_records(job)]
    return _create_harness_run(job, batch, False, pairs)


def create_choices_run(job: Job, batch: int) -> Run:
    records = _read_records(job)
    pairs = [(record["prompt"], ending) for record in records for ending in record["endings"]]
    return _create_harness_run(job, batch, False, pairs, len(records[0]["endings"]))


def create_docs_loop_run(job: Job, batch: int) -> Run:
    model, tokenizer = _load_model(job["model"])
    return lambda: neural.run_docs_loop(model, tokenizer, _read_text(job), job["window"], job["stride"])


def create_packed_run(job: Job, batch: int) -> Run:
    """Score each record as one row, in which the model masks attention by `position_ids`."""
    model, _ = _load_model(job["model"])

    def iter_batches() -> Iterator[Any]:
        for record in _read_records(job):
            ids, positions = (torch.tensor([record[name]]) for name in ("input_ids", "position_ids"))
            labels = ids.masked_fill(positions == 0, -100)
            yield {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}

    return lambda: neural.compute_model_loss(model, iter_batches)


def create_token_shard_run(job: Job, batch: int) -> Run:
    """Read a Megatron shard of uint16 ids that has one sequence per document."""
    path = Path(job["data"])

    def read_documents() -> list[list[int]]:
        index = path.with_suffix(".idx").read_bytes()
        lengths = np.frombuffer(index, "<i4", int.from_bytes(index[18:26], "little"), offset=34)
        ids = np.memmap(path, "<u2", "r")
        return [ids[start:end].tolist() for start, end in pairwise([0, *lengths.cumsum()])]

    return _create_token_ids_run(_load_model(job["model"])[0], batch, read_documents)


def create_truncation_run(job: Job, batch: int) -> Run:
    model, tokenizer = _load_model(job["model"])

    def read_documents() -> list[list[int]]:
        texts = [record["text"] for record in _read_records(job)]
        return tokenizer(texts, truncation=True, max_length=job["max_document_tokens"]).input_ids

    return _create_token_ids_run(model, batch, read_documents)


def _create_token_ids_run(model: Any, batch: int, read_documents: Callable[[], list[list[int]]]) -> Run:
    def iter_batches() -> Iterator[Any]:
        for documents in batched(sorted(read_documents(), key=len), batch):
            labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, documents)), True, -100)
            yield {"input_ids": labels.clamp(min=0), "labels": labels, "use_cache": False}

    return lambda: neural.compute_model_loss(model, iter_batches)


def create_masked_run(job: Job, batch: int) -> Run:
    texts = [record["text"] for record in _read_records(job)]
    return neural.create_minicons_run(
        *_load_model(job["model"], "AutoModelForMaskedLM"), batch, texts, masked=True
    )


def create_word_surprisal_run(job: Job, batch: int) -> Run:
    texts = [record["text"] for record in _read_records(job)]
    return neural.create_minicons_run(*_load_model(job["model"]), batch, texts, bow_correction=True)


def create_kl_run(job: Job, batch: int) -> Run:
    (model, tokenizer), (reference, _) = _load_model(job["model"]), _load_model(job["reference"])
    return lambda: neural.compute_from_full_logits(
        model, tokenizer, _read_text(job), job["window"], batch, "kl", reference
    )


def create_sweep_run(job: Job, batch: int) -> Run:
    """Loading counts here, as it does for a job."""

    def run() -> float:
        loaded = map(_load_model.__wrapped__, job["models"])
        return sum(
            neural.run_docs_loop(*m, _read_text(job), job["window"], s) for m in loaded for s in job["stride"]
        )

    return run


def create_seq2seq_run(job: Job, batch: int) -> Run:
    model, tokenizer = _load_model(job["model"], "AutoModelForSeq2SeqLM")

    def encode(records: list[Any]) -> Any:
        sources, targets = ([record[side] for record in records] for side in ("prompt", "text"))
        encoded = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
        encoded["labels"][encoded["labels"] == tokenizer.pad_token_id] = -100
        return encoded

    return _create_loss_run(model, job, batch, encode)


def create_chat_run(job: Job, batch: int) -> Run:
    model, tokenizer = _load_model(job["model"])
    options = {"chat_template": tokenizer.chat_template.replace(_TURN, _MARKED_TURN), "return_tensors": "pt"}

    def encode(records: list[Any]) -> Any:
        chats = [record["messages"] for record in records]
        encoded = tokenizer.apply_chat_template(
            chats, padding=True, return_assistant_tokens_mask=True, **options
        )
        labels = encoded["input_ids"].masked_fill(encoded.pop("assistant_masks") == 0, -100)
        return {**encoded, "labels": labels}

    return _create_loss_run(model, job, batch, encode)


def _create_loss_run(model: Any, job: Job, batch: int, encode: Callable[[list[Any]], Any]) -> Run:
    def iter_batches() -> Iterator[Any]:
        records = sorted(_read_records(job), key=lambda record: len(str(record)))  # which spares it padding
        return (encode(records[offset : offset + batch]) for offset in range(0, len(records), batch))

    return lambda: neural.compute_model_loss(model, iter_batches)
