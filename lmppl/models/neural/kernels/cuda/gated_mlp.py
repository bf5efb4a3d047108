"""The first half of a gated MLP, `activation(x @ gate.T) * (x @ up.T)`."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from lmppl.models.neural.kernels.cuda.autotune import run_operation
from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.models.neural.kernels.cuda.tiles import create_descriptor, locate_tile

TUNING_FLOPS = 1e12


@triton.jit
def apply_activation(values, IS_GELU: tl.constexpr):
    """Return SiLU, or the tanh form of GELU."""
    if IS_GELU:
        return values * tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        return values * tl.sigmoid(values)


@triton.jit(do_not_specialize=["row_tile_count", "column_tile_count"])
def gated_matmul_kernel(
    input_descriptor, gate_descriptor, up_descriptor, output_descriptor, row_tile_count, column_tile_count,
    hidden_size,
    IS_GELU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Compute both matmuls and the gate, so that only the gated result reaches memory."""
    row_tile, column_tile = locate_tile(tl.program_id(0), row_tile_count, column_tile_count)
    gate = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    up = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, hidden_size, BLOCK_K):
        inputs = input_descriptor.load([row_tile * BLOCK_M, start])
        gate = tl.dot(inputs, gate_descriptor.load([column_tile * BLOCK_N, start]).T, gate)
        up = tl.dot(inputs, up_descriptor.load([column_tile * BLOCK_N, start]).T, up)
    output = (apply_activation(gate, IS_GELU) * up).to(output_descriptor.dtype)
    output_descriptor.store([row_tile * BLOCK_M, column_tile * BLOCK_N], output)


@triton.jit(do_not_specialize=["row_count"])
def gate_kernel(
    gate_up, outputs, row_count, size, IS_GELU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Apply the gate to `gate_up` [row_count, 2 * size], the result of cuBLAS."""
    column_tile_count = tl.cdiv(size, BLOCK_N)
    rows = (tl.program_id(0) // column_tile_count * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    columns = tl.program_id(0) % column_tile_count * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_bounds = (rows < row_count) & (columns < size)
    gate = tl.load(gate_up + rows * 2 * size + columns, in_bounds).to(tl.float32)
    up = tl.load(gate_up + rows * 2 * size + size + columns, in_bounds).to(tl.float32)
    tl.store(outputs + rows * size + columns, apply_activation(gate, IS_GELU) * up, in_bounds)


@dataclass(frozen=True)
class GatedMatmul(Operation):
    """Maps states [tokens, hidden_size] and a weight [2 * intermediate_size, hidden_size], the gate first."""

    hidden_size: int
    intermediate_size: int
    is_gelu: bool

    @property
    def tuning_tokens(self) -> int:
        return min(
            1 << 16, int(TUNING_FLOPS / (4 * self.hidden_size * self.intermediate_size)) // 1024 * 1024 + 1024
        )

    def get_configs(self) -> list[Config]:
        """Return the block sizes of `gate_kernel`; or the block sizes, warps and stages of the fused matmul."""
        return [(8, 256), (128, 64, 64, 4, 3), (128, 128, 64, 8, 4)]

    def create_inputs(self, token_count: int) -> tuple[Any, ...]:
        shapes = (token_count, self.hidden_size), (2 * self.intermediate_size, self.hidden_size)
        states, weight = self.create_random(*shapes)
        return states, weight.mul_(self.hidden_size**-0.5)

    def run_torch(self, states: Tensor, weight: Tensor) -> Tensor:
        gate, up = functional.linear(states, weight).chunk(2, 1)
        return (functional.gelu(gate, approximate="tanh") if self.is_gelu else functional.silu(gate)).mul_(up)

    def run_triton(self, config: Config, states: Tensor, weight: Tensor) -> Tensor:
        size = self.intermediate_size
        outputs = states.new_empty(len(states), size)
        row_tile_count, column_tile_count = triton.cdiv(len(states), config[0]), triton.cdiv(size, config[1])
        grid = (row_tile_count * column_tile_count,)
        if len(config) == 2:
            gate_up = functional.linear(states, weight)
            gate_kernel[grid](gate_up, outputs, len(states), size, self.is_gelu, *config)
            return outputs
        block_m, block_n, block_k, num_warps, num_stages = config
        gated_matmul_kernel[grid](
            create_descriptor(states.contiguous(), block_m, block_k),
            *(create_descriptor(half, block_n, block_k) for half in weight.chunk(2)),
            create_descriptor(outputs, block_m, block_n), row_tile_count, column_tile_count, self.hidden_size,
            self.is_gelu, block_m, block_n, block_k, num_warps=num_warps, num_stages=num_stages,
        )  # fmt: skip
        return outputs


def run_gated_matmul(states: Tensor, weight: Tensor, is_gelu: bool) -> Tensor:
    """Map `states` [..., hidden_size] to [..., intermediate_size], in the fastest implementation."""
    operation = GatedMatmul(states.device, states.dtype, weight.shape[1], len(weight) // 2, is_gelu)
    return run_operation(operation, states.reshape(-1, states.shape[-1]), weight).view(*states.shape[:-1], -1)
