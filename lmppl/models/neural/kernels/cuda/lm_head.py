"""The LM head and the statistics of its softmax, with float32 logits that are never stored."""

import triton
import triton.language as tl

from lmppl.models.neural.kernels.cuda.tiles import LOG2_E, compute_tanh, locate_tile

MIN_LOGIT = tl.constexpr(-3e38)


@triton.jit
def compute_logits(
    hidden_descriptor, weight_descriptor, hidden_size, bias, scale, softcap, row_start, column_start, vocab_size,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Return a tile of `softcap * tanh(scale * (hidden_states @ weight.T + bias) / softcap)`."""
    logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, hidden_size, BLOCK_K):
        hidden_states = hidden_descriptor.load([row_start, start])
        logits = tl.dot(hidden_states, weight_descriptor.load([column_start, start]).T, logits)
    columns = column_start + tl.arange(0, BLOCK_N)[None, :]
    if bias is not None:
        logits += tl.load(bias + columns, columns < vocab_size, 0.0).to(tl.float32)
    if scale is not None:
        logits *= scale
    if softcap is not None:
        logits = softcap * compute_tanh(logits * (1 / softcap))
    if column_start + BLOCK_N > vocab_size:
        logits = tl.where(columns < vocab_size, logits, -float("inf"))
    return logits


@triton.jit
def store_statistics(
    logits,
    target_columns,
    target_logits,
    max_logits,
    sum_exp,
    argmax_ids,
    entropy_sums,
    rows,
    offsets,
    in_bounds,
):
    """Store a tile's statistics. Return its exponentials and their logarithms to base 2."""
    columns = tl.arange(0, logits.shape[1])[None, :]
    # The target's logit comes from the same matmul as the sum, so that their rounding errors cancel.
    target_logit = tl.sum(tl.where(columns == target_columns[:, None], logits, 0.0), 1)
    tl.store(
        target_logits + rows,
        target_logit,
        in_bounds & (target_columns >= 0) & (target_columns < logits.shape[1]),
    )
    max_logit = tl.maximum(tl.max(logits, 1), MIN_LOGIT)
    tl.store(max_logits + offsets, max_logit, in_bounds)
    if argmax_ids is not None:
        argmax_id = tl.min(tl.where(logits == max_logit[:, None], columns, logits.shape[1]), 1)
        tl.store(argmax_ids + offsets, argmax_id, in_bounds)
    exponents = (logits - max_logit[:, None]) * LOG2_E
    exponentials = tl.exp2(exponents)
    tl.store(sum_exp + offsets, tl.sum(exponentials, 1), in_bounds)
    if entropy_sums is not None:
        tl.store(
            entropy_sums + offsets, tl.sum(exponentials * tl.maximum(exponents, MIN_LOGIT), 1), in_bounds
        )
    return exponentials, exponents


@triton.jit(do_not_specialize=["row_count"])
def lm_head_kernel(
    hidden_descriptor, weight_descriptor, hidden_size, bias, scale, softcap,
    target_logits, max_logits, sum_exp, argmax_ids, entropy_sums,
    reference_hidden_descriptor, reference_weight_descriptor, reference_hidden_size,
    reference_bias, reference_scale, reference_softcap,
    reference_target_logits, reference_max_logits, reference_sum_exp, reference_argmax_ids, reference_entropy_sums,
    log_ratio_sums, targets, row_count, vocab_size,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute one tile of logits, and of a reference's logits if there is one. The tables are [tiles, rows]."""
    row_tile, column_tile = locate_tile(
        tl.program_id(0), tl.cdiv(row_count, BLOCK_M), tl.cdiv(vocab_size, BLOCK_N)
    )
    row_start, column_start = row_tile * BLOCK_M, column_tile * BLOCK_N
    rows = row_start + tl.arange(0, BLOCK_M)
    in_bounds, offsets = rows < row_count, column_tile.to(tl.int64) * row_count + rows
    logits = compute_logits(
        hidden_descriptor, weight_descriptor, hidden_size, bias, scale, softcap,
        row_start, column_start, vocab_size, BLOCK_M, BLOCK_N, BLOCK_K,
    )  # fmt: skip
    target_columns = tl.load(targets + rows, in_bounds, 0).to(tl.int32) - column_start
    _, exponents = store_statistics(
        logits,
        target_columns,
        target_logits,
        max_logits,
        sum_exp,
        argmax_ids,
        entropy_sums,
        rows,
        offsets,
        in_bounds,
    )
    if log_ratio_sums is not None:
        reference_logits = compute_logits(
            reference_hidden_descriptor, reference_weight_descriptor, reference_hidden_size, reference_bias,
            reference_scale, reference_softcap, row_start, column_start, vocab_size, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        weights, reference_exponents = store_statistics(
            reference_logits, target_columns, reference_target_logits, reference_max_logits, reference_sum_exp,
            reference_argmax_ids, reference_entropy_sums, rows, offsets, in_bounds,
        )  # fmt: skip
        terms = tl.where(weights > 0, weights * (reference_exponents - exponents), 0.0)
        tl.store(log_ratio_sums + offsets, tl.sum(terms, 1), in_bounds)
