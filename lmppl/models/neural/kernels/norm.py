"""RMSNorm and LayerNorm with a 16-bit output, each as one of torch's fused kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class NormParameters:
    weight: Tensor  # [size]
    bias: Tensor | None
    epsilon: float
    weight_offset: float = 0.0  # Gemma stores the gain minus one
    is_centered: bool = False  # True for LayerNorm


def compute_norm(states: Tensor, norm: NormParameters, dtype: torch.dtype) -> Tensor:
    """Normalize the last dimension of `states`, and return `dtype`. The kernels accumulate in float32."""
    gain = norm.weight.float() + norm.weight_offset if norm.weight_offset else norm.weight
    if not norm.is_centered:
        return functional.rms_norm(states.to(dtype), gain.shape, gain.to(dtype), norm.epsilon)
    bias = None if norm.bias is None else norm.bias.float()
    return functional.layer_norm(states.float(), gain.shape, gain.float(), bias, norm.epsilon).to(dtype)
