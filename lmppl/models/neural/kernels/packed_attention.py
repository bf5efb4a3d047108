"""Attention over a packed row in plain torch, on any device, in memory that is linear in the row's length.

Consecutive plain sequences of one length are a rectangle for a causal kernel. Any other block of queries sees only
itself and the ancestors of its first token, so it gathers those keys and applies a small mask.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from lmppl.models.neural.kernels.packed_layout import PackedLayout
from lmppl.models.neural.kernels.sdpa import UnmaskedKernel, compute_sdpa
from lmppl.models.neural.kernels.transfer import copy_to_device
from lmppl.utils.columns import Ints, mark_run_starts


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    sliding_window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: an extra logit in each softmax, with no value vector

    @property
    def is_plain_softmax(self) -> bool:
        return self.softcap is None and self.sinks is None


# Has the arguments of `compute_packed_attention`.
PackedKernel = Callable[[Tensor, Tensor, Tensor, PackedLayout, AttentionOptions, UnmaskedKernel], Tensor]


@dataclass(frozen=True)
class _Limits:
    min_rectangle_tokens: int  # a smaller rectangle does not amortize a separate call
    min_block_size: int
    max_scores: int  # for each head, in one call
    max_key_padding: float  # padded over real keys, in one call


_CPU_LIMITS = _Limits(192, 32, 1 << 18, 1.25)
_GPU_LIMITS = _Limits(2048, 64, 1 << 22, 3.0)


@dataclass(frozen=True)
class _Rectangle:
    tokens: slice
    sequence_count: int


@dataclass(frozen=True)
class _BlockGroup:
    """Consecutive blocks of queries of one size, and the keys that each block may see."""

    tokens: slice
    block_count: int
    keys: Tensor | slice  # indices [block_count * key_count] padded with -1, or the range of a single block


def compute_packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    options: AttentionOptions,
    unmasked_kernel: UnmaskedKernel = compute_sdpa,
) -> Tensor:
    """Map query [tokens, heads, head_dim], key and value [tokens, kv_heads, *] to [tokens, heads, value_dim]."""
    arguments = query.device, options.sliding_window, options.is_plain_softmax
    plan = layout.memo.get_or_create(
        (_plan_attention, *arguments), lambda: list(_plan_attention(layout, *arguments))
    )
    outputs = []
    for step in plan:
        if isinstance(step, _Rectangle):
            q, k, v = (_split_rows(part[step.tokens], step.sequence_count) for part in (query, key, value))
            output = unmasked_kernel(q, k, v, options.scale, True)
        else:
            output = _attend_blocks(query, key, value, layout, options, step)
        outputs.append(output.flatten(0, 1).to(value.dtype))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def get_device_layout(layout: PackedLayout, device: torch.device) -> Tensor:
    """Return the indices, positions and subtree ends of the tokens as int32 [3, tokens + 1] on `device`.

    The last column represents a padding key, which no query sees.
    """

    def copy_layout() -> Tensor:
        rows = [np.arange(len(layout)), layout.positions, layout.subtree_ends]
        return copy_to_device(np.pad(np.stack(rows, dtype=np.int32), ((0, 0), (0, 1))), device)

    return layout.memo.get_or_create((get_device_layout, device), copy_layout)


def _split_rows(states: Tensor, row_count: int) -> Tensor:
    """View [tokens, heads, head_dim] as [row_count, heads, seq_len, head_dim]."""
    return states.unflatten(0, (row_count, -1)).transpose(1, 2)


def _attend_blocks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    options: AttentionOptions,
    group: _BlockGroup,
) -> Tensor:
    """Return [block_count, block_size, heads, value_dim]."""
    count, table = group.block_count, get_device_layout(layout, query.device)
    query_indices, query_positions, _ = table[:, group.tokens].reshape(3, count, 1, -1, 1)
    key_indices, key_positions, key_ends = table[:, group.keys].reshape(3, count, 1, 1, -1)
    mask = (key_indices <= query_indices) & (query_indices < key_ends)
    if options.sliding_window:
        mask &= query_positions - options.sliding_window < key_positions
    query = _split_rows(query[group.tokens], count)
    key, value = (_split_rows(_select_keys(part, group.keys), count) for part in (key, value))
    if options.is_plain_softmax:
        return compute_sdpa(query, key, value, options.scale, is_causal=False, mask=mask)
    with torch.autocast(query.device.type, enabled=False):
        return _attend_with_scores(query.float(), key.float(), value.float(), mask, options)


def _select_keys(states: Tensor, keys: Tensor | slice) -> Tensor:
    return states[keys] if isinstance(keys, slice) else states.index_select(0, keys.clamp(min=0))


def _attend_with_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """Compute what `compute_sdpa` does, with a soft-cap and sinks, for which torch has no kernel."""
    block_count, head_count, block_size, head_dim = query.shape
    grouped_shape = block_count, key.shape[1], head_count // key.shape[1] * block_size
    scaled_query = query * (options.scale / (options.softcap or 1))
    scores = scaled_query.reshape(*grouped_shape, head_dim) @ key.mT
    scores = scores.view(block_count, head_count, block_size, -1)
    if options.softcap:
        scores.tanh_().mul_(options.softcap)
    max_scores = scores.masked_fill_(~mask, -torch.inf).amax(-1, keepdim=True)
    weights = scores.sub_(max_scores).exp_()
    sums = weights.sum(-1, keepdim=True)
    if options.sinks is not None:
        sums += (options.sinks.float()[:, None, None] - max_scores).exp()
    output = (weights.view(*grouped_shape, -1) @ value).view(block_count, head_count, block_size, -1)
    return output.div_(sums).transpose(1, 2)


def _plan_attention(
    layout: PackedLayout, device: torch.device, window: int | None, allows_rectangles: bool
) -> Iterator[_Rectangle | _BlockGroup]:
    limits = _CPU_LIMITS if device.type == "cpu" else _GPU_LIMITS
    roots = np.flatnonzero(layout.positions == 0)
    sizes = layout.subtree_ends[roots] - roots
    is_plain = (layout.positions[roots + sizes - 1] == sizes - 1) & (sizes <= (window or len(layout)))
    plain_sizes = sizes * (is_plain & allows_rectangles)
    run_heads = np.flatnonzero(mark_run_starts(plain_sizes))
    bounds = np.append(roots[run_heads], len(layout))
    is_large = np.diff(bounds) >= min(limits.min_rectangle_tokens, len(layout))
    lengths = plain_sizes[run_heads] * is_large  # of each run's sequences, or 0 if it is not a rectangle
    for length, group in groupby(range(len(lengths)), lengths.tolist().__getitem__):
        runs = list(group)
        start, stop = int(bounds[runs[0]]), int(bounds[runs[-1] + 1])
        if length:
            yield _Rectangle(slice(start, stop), (stop - start) // length)
        else:
            yield from _group_blocks(_iterate_blocks(layout, start, stop, window, limits), limits, device)


def _iterate_blocks(
    layout: PackedLayout, start: int, stop: int, window: int | None, limits: _Limits
) -> Iterator[tuple[slice, Ints]]:
    """Yield each block of queries of the complete trees in [start, stop), with the indices of its keys."""
    # A block computes scores for all its own tokens, so shallow trees take small blocks.
    depth = min(float(layout.positions[start:stop].mean()), window or np.inf)
    block_size = int(np.clip(1 << int(depth).bit_length() >> 1, limits.min_block_size, 256))
    keys = np.arange(0)
    for first in range(start, stop, block_size):
        queries = slice(first, min(first + block_size, stop))
        keys = np.append(keys[layout.subtree_ends[keys] > first], np.arange(first, queries.stop))
        min_position = layout.positions[queries].min() - window + 1 if window else 0
        yield queries, keys[layout.positions[keys] >= min_position] if window else keys


def _group_blocks(
    blocks: Iterator[tuple[slice, Ints]], limits: _Limits, device: torch.device
) -> Iterator[_BlockGroup]:
    """Join consecutive blocks with similar numbers of keys, so that one call serves them."""
    group: list[tuple[slice, Ints]] = []
    max_keys = total_keys = 0
    for queries, keys in blocks:
        block_size = queries.stop - queries.start
        padded_keys = (len(group) + 1) * max(max_keys, len(keys))
        if group and (
            block_size != group[0][0].stop - group[0][0].start
            or padded_keys * block_size > limits.max_scores
            or padded_keys > limits.max_key_padding * (total_keys + len(keys))
        ):
            yield _build_group(group, device)
            group, max_keys, total_keys = [], 0, 0
        group.append((queries, keys))
        max_keys, total_keys = max(max_keys, len(keys)), total_keys + len(keys)
    yield _build_group(group, device)


def _build_group(blocks: list[tuple[slice, Ints]], device: torch.device) -> _BlockGroup:
    tokens, keys = slice(blocks[0][0].start, blocks[-1][0].stop), blocks[0][1]
    if len(blocks) == 1 and keys[-1] - keys[0] == len(keys) - 1:
        return _BlockGroup(tokens, 1, slice(int(keys[0]), tokens.stop))
    indices = np.empty((len(blocks), max(len(keys) for _, keys in blocks)), np.int64)
    for row, (_, keys) in zip(indices, blocks, strict=True):
        row[: len(keys)], row[len(keys) :] = keys, -1
    return _BlockGroup(tokens, len(blocks), copy_to_device(indices.ravel(), device))
