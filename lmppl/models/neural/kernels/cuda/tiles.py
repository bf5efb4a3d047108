"""Helpers for the matmul kernels: tensor descriptors, the tile order, and tanh."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)
GROUP_ROW_TILES = tl.constexpr(16)


def create_descriptor(tensor: Tensor, *block_shape: int) -> TensorDescriptor:
    """Describe blocks of `tensor`, whose rows must be multiples of 16 bytes. Reads out of bounds give 0."""
    *strides, last_stride = tensor.stride()
    if last_stride != 1 or any(
        offset * tensor.itemsize % 16 for offset in (tensor.storage_offset(), *strides)
    ):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return TensorDescriptor.from_tensor(tensor, list(block_shape))


@triton.jit
def locate_tile(index, row_tile_count, column_tile_count):
    """Return a tile's row and column. Concurrent programs share a few row tiles, so both operands stay in L2."""
    group_tiles = GROUP_ROW_TILES * column_tile_count
    first_row = index // group_tiles * GROUP_ROW_TILES
    row_count = tl.minimum(row_tile_count - first_row, GROUP_ROW_TILES)
    return first_row + index % group_tiles % row_count, index % group_tiles // row_count


@triton.jit
def compute_tanh(values):
    return 2 * tl.sigmoid(2 * values) - 1
