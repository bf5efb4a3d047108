"""The default protocol, one window at a time with a float64 softmax. It shares no code with lmppl."""

import copy
from contextlib import contextmanager

import pytest
import tiny
import torch

BLOCK_ELEMENTS = 1 << 19  # logits in each softmax call; larger temporaries cost a page fault for each 4 kB


def iter_windows(sequence, window, stride, restart=None):
    """For s = `sequence`: the inputs of each window, and the targets that its last positions predict."""
    count, scored_count = len(sequence) - 1, 0
    while scored_count < count:
        end = min(count, scored_count + (stride if scored_count else window))
        inputs = list(sequence[max(0, end - window) : end])
        if restart is not None:
            inputs[0] = restart
        yield inputs, list(sequence[scored_count + 1 : end + 1])
        scored_count = end


@contextmanager
def use_single_thread():
    """Run torch on one thread. On a tiny model, waking the others costs more than they save."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@torch.no_grad()
@use_single_thread()
def log_probs(model, ids, start, window=10**9, stride=None, bos="every"):
    sequence = ids if bos == "none" else [start, *ids]
    values = []
    for inputs, targets in iter_windows(
        sequence, window, stride or window // 2, start if bos == "every" else None
    ):
        rows = model(input_ids=torch.tensor([inputs], device=model.device)).logits[0, -len(targets) :]
        step = max(1, BLOCK_ELEMENTS // rows.shape[1])
        for offset in range(0, len(targets), step):
            block = rows[offset : offset + step].double().log_softmax(-1)
            values += block[range(len(block)), targets[offset : offset + step]].tolist()
    return values


def score_texts(model, tokenizer, texts, **protocol):
    encoded = (tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts)
    return [value for ids in encoded for value in log_probs(model, ids, tokenizer.eos_token_id, **protocol)]


def approx_reference_total(model, texts, fast_token_count=None, rel=1e-5, **protocol):
    """Return the log-likelihood of `texts` under a float32 copy of a tiny `model`, within `rel`.

    For a result of `fast`, pass its token count instead, to allow a fifth of the drift that `fast` accepts.
    """
    total = sum(score_texts(copy.deepcopy(model).float().eval(), tiny.create_tokenizer(), texts, **protocol))
    return pytest.approx(total, **{"abs": 0.0004 * fast_token_count} if fast_token_count else {"rel": rel})
