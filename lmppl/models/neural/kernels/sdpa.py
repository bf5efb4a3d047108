"""torch's scaled dot-product attention, with inputs that avoid its quadratic-memory kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# Has the first five arguments of `compute_sdpa`.
UnmaskedKernel = Callable[[Tensor, Tensor, Tensor, float | None, bool], Tensor]


def compute_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    is_causal: bool,
    mask: Tensor | None = None,
) -> Tensor:
    """Map states [batch_size, heads, seq_len, head_dim] to [batch_size, seq_len, heads, head_dim].

    `key` and `value` may have fewer heads than `query`.
    """
    group_size = query.shape[1] // key.shape[1]
    if group_size > 1 and query.is_cuda and (mask is not None or not _supports_flash(query, value)):
        key, value = (states.repeat_interleave(group_size, 1) for states in (key, value))
    is_grouped = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
    return output.transpose(1, 2).contiguous()


def _supports_flash(query: Tensor, value: Tensor) -> bool:
    """Return True if FlashAttention runs. It is the only linear-memory CUDA kernel that groups heads."""
    is_ampere = torch.cuda.get_device_capability(value.device) >= (8, 0)
    return is_ampere and value.itemsize == 2 and value.shape[-1] == query.shape[-1] <= 256
