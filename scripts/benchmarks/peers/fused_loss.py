"""The transformers model with cut-cross-entropy in place of its head, on padded batches sorted by length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Example = tuple[Sequence[int], int]  # token ids, and how many at their end are scored
IGNORED = -100


def score_documents(
    model: Any, tokenizer: Any, batch_tokens: int, window: int, texts: Sequence[str]
) -> float:
    """Score disjoint windows as lm-eval does: the last one of a text reaches back to be of full length."""
    examples = []
    for encoding in tokenizer.backend_tokenizer.encode_batch_fast(list(texts)):
        ids = np.array([tokenizer.eos_token_id, *encoding.ids])
        for start in range(0, len(ids) - 1, window):
            stop = min(start + window + 1, len(ids))
            examples.append((ids[max(0, stop - window - 1) : stop], stop - start - 1))
    return _score_examples(model, batch_tokens, examples)


def score_pairs(model: Any, tokenizer: Any, batch_tokens: int, pairs: Sequence[tuple[str, str]]) -> float:
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    contexts = list(dict.fromkeys(context for context, _ in pairs))
    context_lengths = dict(zip(contexts, map(len, encode(contexts)), strict=True))
    encodings = encode([context + ending for context, ending in pairs])
    examples = [
        (encoding.ids, len(encoding) - context_lengths[context])
        for encoding, (context, _) in zip(encodings, pairs, strict=True)
    ]
    return _score_examples(model, batch_tokens, examples)


@torch.no_grad()
def _score_examples(model: Any, batch_tokens: int, examples: list[Example]) -> float:
    from cut_cross_entropy import linear_cross_entropy

    examples.sort(key=lambda example: len(example[0]), reverse=True)
    total, start = torch.zeros((), dtype=torch.float64, device=model.device), 0
    while start < len(examples):
        batch = examples[start : start + max(1, batch_tokens // (len(examples[start][0]) - 1))]
        table = np.zeros((2, len(batch), len(batch[0][0]) - 1), np.int64)
        table[1] = IGNORED
        for index, (ids, scored_count) in enumerate(batch):
            table[0, index, : len(ids) - 1] = ids[:-1]
            table[1, index, len(ids) - 1 - scored_count : len(ids) - 1] = ids[-scored_count:]
        input_ids, targets = torch.from_numpy(table).pin_memory().to(model.device, non_blocking=True)
        hidden_states = model.base_model(input_ids, use_cache=False).last_hidden_state
        total += linear_cross_entropy(
            hidden_states, model.get_output_embeddings().weight, targets, reduction="sum"
        )
        start += len(batch)
    return -total.item()
