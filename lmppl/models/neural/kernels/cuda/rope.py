"""Rotary position embeddings, in one pass over the queries and one over the keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmppl.models.neural.kernels.cuda.autotune import run_operation
from lmppl.models.neural.kernels.cuda.operation import Config, Operation

BLOCK_ELEMENTS = 2048
TUNING_ELEMENTS = 1 << 25


@triton.jit(do_not_specialize=["row_count", "head_count"])
def rope_kernel(
    inputs, cos, sin, outputs, row_count, head_count, token_stride, head_stride,
    HEAD_DIM: tl.constexpr, ANGLE_COUNT: tl.constexpr, PAIR_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_HEAD: tl.constexpr,
):  # fmt: skip
    """Rotate dimension i of `inputs` [tokens, heads, HEAD_DIM] with i + PAIR_COUNT, and copy any that remain."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens = (rows // head_count).to(tl.int64)
    inputs += tokens * token_stride + (rows % head_count).to(tl.int64) * head_stride
    outputs += rows.to(tl.int64) * HEAD_DIM
    pairs = tl.arange(0, BLOCK_PAIRS)[None, :]
    in_bounds = (rows < row_count) & (pairs < PAIR_COUNT)
    first = tl.load(inputs + pairs, in_bounds).to(tl.float32)
    second = tl.load(inputs + PAIR_COUNT + pairs, in_bounds).to(tl.float32)
    angles = tokens * ANGLE_COUNT + pairs
    rotated = first * tl.load(cos + angles, in_bounds) - second * tl.load(sin + angles, in_bounds)
    tl.store(outputs + pairs, rotated, in_bounds)
    angles += ANGLE_COUNT - PAIR_COUNT
    rotated = second * tl.load(cos + angles, in_bounds) + first * tl.load(sin + angles, in_bounds)
    tl.store(outputs + PAIR_COUNT + pairs, rotated, in_bounds)
    if 2 * PAIR_COUNT < HEAD_DIM:
        columns = tl.arange(0, BLOCK_HEAD)[None, :]
        is_copied = (rows < row_count) & (columns >= 2 * PAIR_COUNT) & (columns < HEAD_DIM)
        tl.store(outputs + columns, tl.load(inputs + columns, is_copied), is_copied)


@dataclass(frozen=True)
class Rope(Operation):
    """Rotates query and key [batch_size, heads, seq_len, head_dim] by cos and sin [*, seq_len, angle_count].

    The torch operation is the architecture's own function, which stays in use if it pairs other dimensions.
    """

    function: Callable[..., Any] = field(repr=False)
    function_name: str  # identifies `function` in the key of the cached choice
    head_count: int
    kv_head_count: int
    head_dim: int
    angle_count: int
    angle_dtype: torch.dtype

    @property
    def tuning_tokens(self) -> int:
        return TUNING_ELEMENTS // (self.head_count * self.head_dim)

    def get_configs(self) -> list[Config]:
        """Return the number of rotated pairs. Llama gives an angle for each dimension, and gpt-oss for each pair."""
        return [
            (count,) for count in (self.angle_count // 2, self.angle_count) if 0 < 2 * count <= self.head_dim
        ]

    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        shapes = ((1, token_count, count, self.head_dim) for count in (self.head_count, self.kv_head_count))
        query, key = (states.transpose(1, 2) for states in self.create_random(*shapes))
        (angles,) = self.create_random((1, token_count, self.angle_count), dtype=self.angle_dtype)
        return query, key, angles.cos(), angles.sin()

    def run_torch(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return self.function(query, key, cos, sin)

    def run_triton(self, config: Config, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        cos, sin = (angles.expand(len(query), -1, -1).contiguous() for angles in (cos, sin))
        return tuple(self._rotate_states(states, cos, sin, *config) for states in (query, key))

    def _rotate_states(self, states: Tensor, cos: Tensor, sin: Tensor, pair_count: int) -> Tensor:
        outputs = states.new_empty(states.transpose(1, 2).shape)
        states = states.transpose(1, 2).flatten(0, 1)
        states = states if states.stride(2) == 1 else states.contiguous()
        token_count, head_count, _ = states.shape
        block_head = triton.next_power_of_2(self.head_dim)
        block_m = max(1, BLOCK_ELEMENTS // block_head)
        rope_kernel[(triton.cdiv(token_count * head_count, block_m),)](
            states, cos, sin, outputs, token_count * head_count, head_count, *states.stride()[:2],
            self.head_dim, self.angle_count, pair_count, block_m, triton.next_power_of_2(pair_count), block_head,
        )  # fmt: skip
        return outputs.transpose(1, 2)


def run_rope(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return `function(query, key, cos, sin)` in the fastest implementation. Any other call goes to `function`."""
    if kwargs or [getattr(argument, "ndim", None) for argument in args] != [4, 4, 3, 3]:
        return function(*args, **kwargs)
    query, key, cos, _ = args
    _, head_count, seq_len, head_dim = query.shape
    if (
        query.itemsize != 2
        or key.dtype != query.dtype
        or cos.shape[1] != seq_len
        or key.shape[2:] != query.shape[2:]
    ):
        return function(*args)
    name = f"{function.__module__}.{getattr(function, '__qualname__', '')}"
    operation = Rope(
        query.device, query.dtype, function, name, head_count, key.shape[1], head_dim, cos.shape[2], cos.dtype
    )
    return run_operation(operation, *args)
