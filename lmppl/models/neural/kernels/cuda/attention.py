"""FlashAttention over a packed row, with a sliding window, a soft-cap and sinks."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lmppl.models.neural.kernels.cuda.autotune import run_operation
from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.models.neural.kernels.cuda.tiles import LOG2_E, compute_tanh, create_descriptor
from lmppl.models.neural.kernels.packed_attention import (
    AttentionOptions,
    compute_packed_attention,
    get_device_layout,
)
from lmppl.models.neural.kernels.packed_layout import PackedLayout

NO_WINDOW = 1 << 30
MIN_DEEP_POSITION = 256  # the mean position from which a row counts as deep
SHALLOW_LENGTH, LONG_LENGTH = 90, 2048  # of the sequences that represent each kind of layout in tuning
TUNING_TOKENS = 32768

LayoutKind = Literal["shallow", "deep", "rectangle"]  # the last has only long plain sequences of one length


@dataclass(frozen=True)
class BlockMask:
    """The key blocks that each block of queries visits: one range that needs no mask, and a list of the others."""

    positions: Tensor  # padded to whole blocks, as `subtree_ends` is
    subtree_ends: Tensor
    bounds: Tensor  # [query_blocks, 3]: the start and stop of the range, and the length of the list
    masked_blocks: Tensor  # [query_blocks, key_blocks]


def build_block_mask(
    layout: PackedLayout, device: torch.device, block_m: int, block_n: int, window: int
) -> BlockMask:
    """Build the mask on the device, without synchronizing."""
    table = get_device_layout(layout, device)[:, :-1]
    padding = -len(layout) % max(block_m, block_n)
    # Padding tokens are roots that see nothing, not even themselves. Their outputs are never stored.
    _, positions, subtree_ends = (functional.pad(row, (0, padding)) for row in table)
    query_starts = torch.arange(0, len(positions), block_m, device=device)[:, None]
    key_starts = torch.arange(0, len(positions), block_n, device=device)
    min_ends, max_ends = subtree_ends.view(-1, block_n).aminmax(dim=1)
    is_visible = (key_starts < query_starts + block_m) & (max_ends > query_starts)
    is_full = (key_starts + block_n <= query_starts + 1) & (min_ends >= query_starts + block_m)
    if window != NO_WINDOW:
        min_queries, max_queries = positions.view(-1, block_m).aminmax(dim=1, keepdim=True)
        min_keys, max_keys = positions.view(-1, block_n).aminmax(dim=1)
        is_visible &= min_queries - max_keys < window
        is_full &= max_queries - min_keys < window
    range_starts = is_full.to(torch.uint8).argmax(1, keepdim=True)
    is_in_range = is_full & ((~is_full).cumsum(1) == range_starts)
    is_masked = is_visible & ~is_in_range
    range_stops = range_starts + is_in_range.sum(1, keepdim=True)
    bounds = torch.cat([range_starts, range_stops, is_masked.sum(1, keepdim=True)], 1)
    masked_blocks = is_masked.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return BlockMask(positions, subtree_ends, bounds.int(), masked_blocks.int())


@triton.jit
def compute_scores(query, key_descriptor, key_start, kv_head, scale, softcap, HAS_SOFTCAP: tl.constexpr):
    """Return scores [BLOCK_M, BLOCK_N] that are yet to be multiplied by `scale`."""
    key = key_descriptor.load([key_start, kv_head, 0])
    scores = tl.dot(query, key.reshape(key.shape[0], key.shape[2]).T)
    if HAS_SOFTCAP:
        scores = compute_tanh(scores * (scale / softcap)) * (softcap / scale)
    return scores


@triton.jit
def accumulate_values(output, row_max, row_sum, scores, value_descriptor, key_start, kv_head, scale):
    """Add one block of keys to the online softmax, whose logits are in base 2."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * (scale * LOG2_E))
    weights = tl.exp2(scores * (scale * LOG2_E) - new_max[:, None])
    correction = tl.exp2(row_max - new_max)
    row_sum = row_sum * correction + tl.sum(weights, 1)
    output *= correction[:, None]
    value = value_descriptor.load([key_start, kv_head, 0])
    output = tl.dot(weights.to(value.dtype), value.reshape(value.shape[0], value.shape[2]), output)
    return output, new_max, row_sum


@triton.jit(do_not_specialize=["key_block_count", "window", "group_size"])
def attention_kernel(
    query_descriptor, key_descriptor, value_descriptor, output_descriptor, sinks,
    positions, subtree_ends, bounds, masked_blocks, key_block_count, head_count, group_size, scale, softcap, window,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    HAS_SOFTCAP: tl.constexpr, HAS_WINDOW: tl.constexpr,
):  # fmt: skip
    # Late blocks have the most keys, so they start first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    block, head = index // head_count, index % head_count
    kv_head = head // group_size
    query = query_descriptor.load([block * BLOCK_M, head, 0]).reshape(BLOCK_M, KEY_DIM)
    output = tl.zeros([BLOCK_M, VALUE_DIM], tl.float32)
    row_max = tl.full([BLOCK_M], -1e30, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        row_max = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E
        row_sum += 1

    for key_block in range(tl.load(bounds + 3 * block), tl.load(bounds + 3 * block + 1)):
        key_start = key_block * BLOCK_N
        scores = compute_scores(query, key_descriptor, key_start, kv_head, scale, softcap, HAS_SOFTCAP)
        output, row_max, row_sum = accumulate_values(
            output, row_max, row_sum, scores, value_descriptor, key_start, kv_head, scale
        )

    rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
    for item in range(0, tl.load(bounds + 3 * block + 2)):
        key_start = tl.load(masked_blocks + block.to(tl.int64) * key_block_count + item) * BLOCK_N
        scores = compute_scores(query, key_descriptor, key_start, kv_head, scale, softcap, HAS_SOFTCAP)
        columns = key_start + tl.arange(0, BLOCK_N)
        is_visible = (columns[None, :] <= rows[:, None]) & (
            rows[:, None] < tl.load(subtree_ends + columns)[None, :]
        )
        if HAS_WINDOW:
            window_starts = tl.load(positions + rows) - window
            is_visible &= window_starts[:, None] < tl.load(positions + columns)[None, :]
        scores = tl.where(is_visible, scores, -float("inf"))
        output, row_max, row_sum = accumulate_values(
            output, row_max, row_sum, scores, value_descriptor, key_start, kv_head, scale
        )

    output = (output / tl.maximum(row_sum, 1e-30)[:, None]).to(query.dtype)
    output_descriptor.store([block * BLOCK_M, head, 0], output.reshape(BLOCK_M, 1, VALUE_DIM))


@dataclass(frozen=True)
class Attention(Operation):
    """Has the arguments of `compute_packed_attention`. The fastest block size depends on the depth of the trees."""

    head_count: int
    kv_head_count: int
    key_dim: int
    value_dim: int
    has_window: bool
    has_softcap: bool
    has_sinks: bool
    layout_kind: LayoutKind

    @property
    def tuning_tokens(self) -> int:
        return TUNING_TOKENS

    def get_configs(self) -> list[Config]:
        """Return the queries and keys of a block, and the numbers of warps and stages."""
        if max(self.key_dim, self.value_dim) <= 128:
            return [(64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 2)]
        return [(128, 64, 8, 2), (64, 32, 4, 2)]

    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        layout = _create_layout(self.layout_kind, token_count)
        query, key, value, sinks = self.create_random(
            (len(layout), self.head_count, self.key_dim),
            (len(layout), self.kv_head_count, self.key_dim),
            (len(layout), self.kv_head_count, self.value_dim),
            (self.head_count,),
        )
        options = AttentionOptions(
            self.key_dim**-0.5,
            layout.max_length * 3 // 4 if self.has_window else None,
            2.0 if self.has_softcap else None,
            sinks.float() if self.has_sinks else None,
        )
        return query, key, value, layout, options

    def run_torch(self, *inputs: Any) -> Tensor:
        return compute_packed_attention(*inputs)

    def run_triton(
        self,
        config: Config,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: PackedLayout,
        options: AttentionOptions,
    ) -> Tensor:
        block_m, block_n, num_warps, num_stages = config
        window = options.sliding_window or NO_WINDOW
        arguments = query.device, block_m, block_n, window
        mask = layout.memo.get_or_create(
            (BlockMask, *arguments), lambda: build_block_mask(layout, *arguments)
        )
        key_dim, value_dim = (
            max(16, triton.next_power_of_2(size)) for size in (self.key_dim, self.value_dim)
        )
        output = value.new_empty(len(query), self.head_count, self.value_dim)
        attention_kernel[(triton.cdiv(len(query), block_m) * self.head_count,)](
            create_descriptor(query, block_m, 1, key_dim), create_descriptor(key, block_n, 1, key_dim),
            create_descriptor(value, block_n, 1, value_dim), create_descriptor(output, block_m, 1, value_dim),
            None if options.sinks is None else options.sinks.float(),
            mask.positions, mask.subtree_ends, mask.bounds, mask.masked_blocks, mask.masked_blocks.shape[1],
            self.head_count, self.head_count // self.kv_head_count, options.scale, options.softcap or 1.0, window,
            block_m, block_n, key_dim, value_dim, self.has_softcap, self.has_window,
            num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        return output


def _create_layout(kind: LayoutKind, token_count: int) -> PackedLayout:
    """Return a typical layout of this kind, with about `token_count` tokens."""
    length = min(LONG_LENGTH, token_count * 2 // 3) if kind != "shallow" else SHALLOW_LENGTH
    count = -(-token_count // length)
    shared_lengths = np.arange(count) % 4 * (0 if kind == "rectangle" else length // 5)
    return PackedLayout.from_lengths(np.full(count, length), shared_lengths)


def run_packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: PackedLayout,
    options: AttentionOptions,
    _: object = None,
) -> Tensor:
    """Compute what `compute_packed_attention` does, in the fastest implementation."""
    if value.itemsize != 2:
        return compute_packed_attention(query, key, value, layout, options)
    kind: LayoutKind = "rectangle" if layout.is_rectangular else "deep"
    operation = Attention(
        query.device, value.dtype, query.shape[1], key.shape[1], key.shape[2], value.shape[2],
        options.sliding_window is not None, options.softcap is not None, options.sinks is not None,
        "shallow" if layout.mean_position < MIN_DEEP_POSITION else kind,
    )  # fmt: skip
    return run_operation(operation, query, key, value, layout, options)
