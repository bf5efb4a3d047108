"""Causal attention on a CPU as matmuls over blocks of queries: up to twice as fast as torch's SDPA."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.engine.thread_pool import get_intra_op_thread_count, run_on_batch_thread
from lmppl.models.neural.engine.timing import is_candidate_faster
from lmppl.models.neural.kernels.cpu_matmul import CPU, select_matmul_backend
from lmppl.models.neural.kernels.sdpa import compute_sdpa
from lmppl.models.neural.lm_head.softmax import LOG2_E
from lmppl.models.neural.optimizations.attention import has_attention_override
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate

QUERY_BLOCK_SIZE = 128  # A block's scores stay in cache, and little is computed above the diagonal.
MIN_SEQ_LEN = 384  # below this, attention is too little of the work to amortize validation
AUTOTUNE_SEQ_LEN = 1024


@dataclass(frozen=True)
class BlockedAttention(Optimization):
    fallback_message = "attention uses torch's SDPA kernel"

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        is_float32 = runner.policy.residual_dtype == torch.float32
        if not (is_float32 and super().should_apply(runner, workload) and workload.seq_len >= MIN_SEQ_LEN):
            return False
        config = runner.model.config.get_text_config(decoder=True)
        head_count = getattr(config, "num_attention_heads", None) or 1
        group_size = max(1, head_count // (getattr(config, "num_key_value_heads", None) or head_count))
        is_causal = runner.objective.measure != "pseudo-likelihood"
        return (
            is_causal
            and has_attention_override(runner)
            and _is_kernel_faster(group_size, runner.policy.matmul_dtype, get_intra_op_thread_count())
        )

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        runner.unmasked_kernel = _dispatch_attention

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        return [Probe([probe_factory.create_sequence(QUERY_BLOCK_SIZE + 9)])]


def _dispatch_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, is_causal: bool
) -> Tensor:
    if not is_causal or query.shape[2] <= QUERY_BLOCK_SIZE:
        return compute_sdpa(query, key, value, scale, is_causal)
    with torch.autocast("cpu", enabled=False):
        return run_blocked_attention(query, key, value, scale)


def run_blocked_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Compute `compute_sdpa(query, key, value, scale, is_causal=True)`, always with float32 scores."""
    batch_size, head_count, seq_len, head_dim = query.shape
    kv_head_count = key.shape[1]
    group_size = head_count // kv_head_count
    block_size = (
        2 * QUERY_BLOCK_SIZE if group_size == 1 and seq_len >= 4 * QUERY_BLOCK_SIZE else QUERY_BLOCK_SIZE
    )
    # Make the heads that share a key adjacent, so that one matmul covers them all.
    queries = (
        query.float()
        .unflatten(1, (kv_head_count, group_size))
        .transpose(2, 3)
        .contiguous()
        .view(batch_size * kv_head_count, -1, head_dim)
    )
    keys = key.to(torch.float32, memory_format=torch.contiguous_format, copy=True).flatten(0, 1)
    keys.mul_(LOG2_E * (scale or head_dim**-0.5))
    values = value.contiguous().flatten(0, 1).mT
    causal_mask = torch.full((block_size, block_size), -math.inf).triu_(1).repeat_interleave(group_size, 0)
    qk_matmul, pv_matmul = (
        select_matmul_backend(CPU, dtype).apply_linear for dtype in (torch.float32, value.dtype)
    )
    output = value.new_empty(batch_size, seq_len, kv_head_count, group_size, value.shape[-1])
    for start in range(0, seq_len, block_size):
        end = min(start + block_size, seq_len)
        mask, weighted_values, sum_exp = causal_mask[: (end - start) * group_size, : end - start], [], []
        for q, k, v in zip(
            queries[:, start * group_size : end * group_size], keys[:, :end], values[..., :end], strict=True
        ):
            scores = qk_matmul(q, k)
            scores[:, start:].add_(mask)
            weights = scores.sub_(scores.amax(1, keepdim=True)).exp2_()
            sum_exp.append(weights.sum(1))
            weighted_values.append(pv_matmul(weights if v.dtype == weights.dtype else weights.to(v.dtype), v))
        shape = batch_size, kv_head_count, end - start, group_size, -1
        torch.div(
            torch.stack(weighted_values).view(shape),
            torch.stack(sum_exp).view(shape),
            out=output[:, start:end].transpose(1, 2),
        )
    return output.flatten(2, 3)


@cache
def _is_kernel_faster(group_size: int, dtype: torch.dtype, thread_count: int) -> bool:
    """Time it against SDPA. Its many small operators are slower with many threads, or if SDPA's matmuls are fast."""
    generator = torch.Generator().manual_seed(0)
    query, key = (
        torch.rand(1, count * thread_count, AUTOTUNE_SEQ_LEN, 64, generator=generator, dtype=dtype)
        for count in (group_size, 1)
    )
    return run_on_batch_thread(
        lambda: is_candidate_faster(
            lambda: run_blocked_attention(query, key, key, None),
            lambda: compute_sdpa(query, key, key, None, True),
        )
    )
