"""RMSNorm and LayerNorm from a float32 residual to 16 bits, optionally with the residual sum before them."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lmppl.models.neural.kernels.cuda.autotune import run_operation
from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.models.neural.kernels.norm import NormParameters, compute_norm

BLOCK_ELEMENTS = 2048
TUNING_ELEMENTS = 1 << 25


@triton.jit(do_not_specialize=["row_count", "head_count"])
def norm_kernel(
    inputs, addend, weight, bias, sums, outputs, row_count, head_count, token_stride, head_stride,
    epsilon, weight_offset,
    SIZE: tl.constexpr, IS_CENTERED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Normalize `inputs` [tokens, heads, SIZE] plus `addend`. All tensors but `inputs` are contiguous."""
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    in_bounds = (rows < row_count) & (columns < SIZE)
    starts = (rows // head_count).to(tl.int64) * token_stride + (rows % head_count).to(tl.int64) * head_stride
    offsets = rows.to(tl.int64) * SIZE + columns
    values = tl.load(inputs + starts + columns, in_bounds, 0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + offsets, in_bounds, 0.0).to(tl.float32)
        tl.store(sums + offsets, values, in_bounds)
    if IS_CENTERED:
        values = tl.where(in_bounds, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    values *= tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32) + weight_offset
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE, 0.0).to(tl.float32)
    tl.store(outputs + offsets, values, in_bounds)


@dataclass(frozen=True)
class Norm(Operation):
    """Maps states [tokens, heads, size], and an optional addend of that shape, to their sum and its norm."""

    size: int
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    is_centered: bool
    has_bias: bool
    has_addend: bool

    @property
    def tuning_tokens(self) -> int:
        return TUNING_ELEMENTS // self.size

    def get_configs(self) -> list[Config]:
        """Return the rows of a block, and the number of warps."""
        block_n = triton.next_power_of_2(self.size)
        return [(max(1, BLOCK_ELEMENTS // block_n), 4 if block_n <= BLOCK_ELEMENTS else 8)]

    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        shape = token_count, 1, self.size
        (states,) = self.create_random(shape, dtype=self.input_dtype)
        weight, bias = self.create_random((self.size,), (self.size,), dtype=self.weight_dtype)
        norm = NormParameters(weight, bias if self.has_bias else None, 0.1, 1.0, self.is_centered)
        return states + 1, self.create_random(shape)[0].flip(0) if self.has_addend else None, norm

    def run_torch(self, states: Tensor, addend: Tensor | None, norm: NormParameters) -> tuple[Tensor, Tensor]:
        sums = states if addend is None else states + addend
        return sums, compute_norm(sums, norm, self.dtype)

    def run_triton(
        self, config: Config, states: Tensor, addend: Tensor | None, norm: NormParameters
    ) -> tuple[Tensor, Tensor]:
        (block_m, num_warps), (token_count, head_count, _) = config, states.shape
        states = states if states.stride(2) == 1 else states.contiguous()
        outputs = states.new_empty(states.shape, dtype=self.dtype)
        sums = states if addend is None else states.new_empty(states.shape)
        norm_kernel[(triton.cdiv(token_count * head_count, block_m),)](
            states, None if addend is None else addend.contiguous(), norm.weight, norm.bias, sums, outputs,
            token_count * head_count, head_count, *states.stride()[:2], norm.epsilon, norm.weight_offset,
            self.size, self.is_centered, block_m, triton.next_power_of_2(self.size), num_warps=num_warps,
        )  # fmt: skip
        return sums, outputs


def run_norm(
    states: Tensor, addend: Tensor | None, norm: NormParameters, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return `states + addend` and its norm over the last dimension, in the fastest implementation."""
    if states.dim() == 4 and states.stride(1) < states.stride(2) and addend is None:
        # A norm of heads [batch_size, heads, seq_len, head_dim] whose memory layout is token-major.
        return states, run_norm(states.transpose(1, 2), None, norm, dtype)[1].transpose(1, 2)
    size = states.shape[-1]
    shape = -1, states.shape[2] if states.dim() == 4 else 1, size
    operation = Norm(
        states.device, dtype, size, states.dtype, norm.weight.dtype, norm.is_centered, norm.bias is not None,
        addend is not None,
    )  # fmt: skip
    sums, outputs = run_operation(
        operation, states.reshape(shape), None if addend is None else addend.reshape(shape), norm
    )
    return states if addend is None else sums.view(states.shape), outputs.view(states.shape)
