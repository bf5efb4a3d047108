"""The ways in which people score neural models today, each as a function that returns a log-likelihood."""

import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.timing import Run, find_fastest, measure_seconds


def select_batch_size(
    create_run: Callable[[int, bool], Run], sizes: Sequence[int], name: str
) -> Mapping[str, Run]:
    """Return the peer at its fastest batch size. `create_run(size, trial)` uses part of the data in a trial."""
    size = find_fastest(lambda size: create_run(size, True), sizes)
    return {f"{name}, batch {size}": create_run(size, False)}


def create_harness_run(
    model: Any,
    tokenizer: Any,
    size: int,
    window: int,
    rolling: bool,
    requests: Sequence[Any],
    choice_count: int = 1,
) -> Run:
    """Create a run of lm-eval on whole texts, or on pairs of context and continuation.

    It scores every pair, and sums the first of each `choice_count`.
    """
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    sys.modules[HFLM.__module__].tqdm = lambda *arguments, **options: tqdm(
        *arguments, **options | {"disable": True}
    )
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    peer = HFLM(model, tokenizer=tokenizer, batch_size=size, max_length=window, softmax_dtype=torch.float32)
    instances = [Instance("loglikelihood", {}, (r,) if rolling else r, i) for i, r in enumerate(requests)]
    if rolling:
        return lambda: sum(peer.loglikelihood_rolling(instances, disable_tqdm=True))
    return lambda: sum(score for score, _ in peer.loglikelihood(instances, disable_tqdm=True)[::choice_count])


@torch.no_grad()
def run_docs_loop(model: Any, tokenizer: Any, text: str, window: int, stride: int) -> float:
    """Score as the transformers docs do: one window at a time, through the model's own loss."""
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    nats, scored_count = torch.zeros((), dtype=torch.float64, device=model.device), 0
    while scored_count < ids.shape[1]:
        begin = max(0, scored_count - window + stride) if scored_count else 0
        inputs = ids[:, begin : begin + window].to(model.device)
        labels = inputs.clone()
        labels[:, : scored_count - begin] = -100
        nats += model(inputs, labels=labels).loss * (inputs.shape[1] - max(1, scored_count - begin))
        scored_count = begin + window
    return -nats.item()


@torch.no_grad()
def compute_from_full_logits(
    model: Any, tokenizer: Any, text: str, window: int, batch_size: int, output: str, reference: Any = None
) -> float:
    """Return the mean "kl" from `reference` or "entropy" over disjoint windows, from batches of all their logits.

    For "accuracy" it finds each argmax, and returns the mean log-probability, which rounding moves less.
    """
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = ids[: len(ids) // window * window].view(-1, window).to(model.device)
    total, correct_count = torch.zeros(2, dtype=torch.float64, device=model.device)
    for batch in windows.split(batch_size):
        log_probs = model(batch[:, :-1], use_cache=False).logits.log_softmax(-1, dtype=torch.float32)
        if output == "kl":
            logits = reference(batch[:, :-1], use_cache=False).logits
            total += torch.kl_div(log_probs, logits.log_softmax(-1, dtype=torch.float32), 2, log_target=True)
        elif output == "entropy":
            total -= (log_probs.exp() * log_probs).sum()
        else:
            total += log_probs.gather(2, batch[:, 1:, None]).sum()
            correct_count += (log_probs.argmax(-1) == batch[:, 1:]).sum()
    return total.item() / windows[:, 1:].numel()


def create_minicons_run(
    model: Any, tokenizer: Any, size: int, texts: Sequence[str], masked: bool = False, **options: Any
) -> Run:
    from minicons import scorer

    tokenizer.batch_encode_plus = tokenizer.__call__  # which transformers 5 dropped
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    scorer_class = scorer.MaskedLMScorer if masked else scorer.IncrementalLMScorer
    peer = scorer_class(model, device=str(model.device), tokenizer=tokenizer)
    options |= {"PLL_metric": "within_word_l2r"} if masked else {"bos_token": True}
    ordered = sorted(texts, key=len)  # which spares it padding
    batches = [ordered[offset : offset + size] for offset in range(0, len(ordered), size)]
    return lambda: sum(sum(peer.sequence_score(b, lambda s: s.sum().item(), **options)) for b in batches)


@torch.no_grad()
def compute_model_loss(model: Any, batches: Callable[[], Any]) -> float:
    """Score padded batches with labels through the model's own loss."""
    total = 0.0
    for batch in batches():
        labels = batch["labels"] if model.config.is_encoder_decoder else batch["labels"][:, 1:]
        total -= model(**batch).loss.item() * (labels != -100).sum().item()
    return total


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matmul in the fastest of torch's backends."""
    from lmppl.models.neural.engine.devices import (
        has_bfloat16,  # here, so that no peer's command imports lmppl
    )

    size = (8192, 8192, 8192) if device.type == "cuda" else (1024, 768, 1536)
    x, weight = (torch.randn(rows, size[1], device=device).to(dtype) for rows in (size[0], size[2]))
    matmuls = [lambda: torch.nn.functional.linear(x, weight)]
    if (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and (dtype == torch.float32 or has_bfloat16(device))
    ):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, size[0])
        matmuls.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))

    def repeat_matmul(matmul: Callable[[], Any]) -> None:
        for _ in range(19):
            matmul()  # dropped at once: fresh memory for each would slow it, and flatter lmppl
        matmul()[0, 0].item()

    seconds = min(measure_seconds(partial(repeat_matmul, matmul)) for _ in range(5) for matmul in matmuls)
    return 20 * 2 * size[0] * size[1] * size[2] / seconds


def count_flops(model: Any, positions: int, attended: float, scored: int) -> float:
    """Count the matmul FLOPs of a pass: the layers at each position, attention for each `attended` pair, and the
    head at each scored position."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    layers = sum(
        m.weight.numel() for m in model.base_model.modules() if type(m).__name__ in ("Linear", "Conv1D")
    )
    heads = config.num_attention_heads
    attention_size = heads * getattr(config, "head_dim", config.hidden_size // heads)
    return 2 * (positions * layers + 2 * attended * config.num_hidden_layers * attention_size + scored * head)


def count_needed_flops(model: Any, examples: Sequence[tuple[list[int], list[int]]], causal: bool) -> float:
    """Count the minimum FLOPs for these examples: no padding, a shared prefix once, and no unused position."""
    if causal:
        nodes: dict[tuple[int, int], int] = {}  # by parent and token
        attended, scored = 0, set()
        for inputs, targets in examples:
            node = -1
            for depth, (token, target) in enumerate(zip(inputs, targets, strict=True), 1):
                attended += depth * ((node, token) not in nodes)
                node = nodes.setdefault((node, token), len(nodes))
                scored |= {node} if target >= 0 else set()
        positions, used = len(nodes), len(scored)
    else:
        positions, used = sum(len(inputs) for inputs, _ in examples), len(examples)
        attended = sum(len(inputs) ** 2 for inputs, _ in examples)
    # About three quarters of the last layer follow its attention, and are needed only where it is scored.
    skipped_count = 0.75 * (positions - used) / model.config.num_hidden_layers
    return count_flops(model, round(positions - skipped_count), attended, used)
