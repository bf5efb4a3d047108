"""On a GPU, reduce the memory traffic between matmuls with torch's fused kernels. These need no compilation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lmppl.models.neural.compat import map_leaves
from lmppl.models.neural.engine.clone import ModuleWrapper, get_submodule, is_unpatched, replace_module
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.engine.weights import is_plain_parameter
from lmppl.models.neural.kernels.norm import NormParameters, compute_norm
from lmppl.models.neural.optimizations.base import Optimization
from lmppl.models.neural.optimizations.cpu.linear_layers import ACTIVATION_MODULES

_RMS_NORM_SUFFIXES = ("RMSNorm", "T5LayerNorm")


@dataclass(frozen=True)
class FusedNorms(Optimization):
    """Use one kernel for each RMSNorm or GELU, and keep RoPE in 16 bits."""

    fallback_message = "norms and activations are not fused"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        policy = runner.policy
        if policy.residual_dtype != torch.float32:
            return
        takes_one_tensor = {call.name: call.input_id is not None for call in probe_factory.trace.calls}
        for name, is_unary in takes_one_tensor.items():
            module = get_submodule(probe_factory.model, name)
            class_name = type(module).__name__
            if class_name.endswith("RotaryEmbedding") and policy.is_mixed:
                replace_module(runner.model, name, partial(HalfRotaryEmbedding, dtype=policy.matmul_dtype))
            elif not (is_unary and is_unpatched(module)):
                continue
            elif ACTIVATION_MODULES.get(class_name) == "tanh-gelu":
                replace_module(runner.model, name, lambda _: nn.GELU("tanh"))
            elif class_name.endswith(_RMS_NORM_SUFFIXES) and _get_epsilon(module) and has_norm_weight(module):
                offset = probe_factory.memo.get_or_create(
                    (FusedNorm, class_name), partial(_find_weight_offset, module)
                )
                replace_module(
                    runner.model, name, partial(FusedNorm, dtype=policy.matmul_dtype, weight_offset=offset)
                )


class FusedNorm(ModuleWrapper):
    """A norm whose output feeds a matmul, and so has that matmul's dtype."""

    wrapped: Any

    def __init__(self, norm: nn.Module, dtype: torch.dtype, weight_offset: float = 0.0) -> None:
        super().__init__(norm)
        self.output_dtype, self.weight_offset, self.epsilon = dtype, weight_offset, _get_epsilon(norm)

    def get_parameters(self) -> NormParameters:
        norm = self.wrapped
        is_centered = type(norm) is nn.LayerNorm
        return NormParameters(
            norm.weight, norm.bias if is_centered else None, self.epsilon, self.weight_offset, is_centered
        )

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return compute_norm(x, self.get_parameters(), self.output_dtype)


class HalfRotaryEmbedding(ModuleWrapper):
    """Return cosines and sines in 16 bits. In float32 they would widen the queries and keys for five passes."""

    def __init__(self, rotary: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(rotary)
        self.output_dtype = dtype

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.wrapped(*args, **kwargs)
        if not isinstance(output, tuple):  # angles or complex numbers, which need their precision
            return output
        return map_leaves(Tensor, lambda values: values.to(self.output_dtype), output)


def has_norm_weight(norm: Any) -> bool:
    weight = getattr(norm, "weight", None)
    return weight is not None and is_plain_parameter(weight) and not weight.is_meta and weight.dim() == 1


def _get_epsilon(norm: nn.Module) -> float:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0.0


@torch.no_grad()
def _find_weight_offset(norm: Any) -> float:
    """Return 1 if the weight is the gain minus one, and else 0. RMSNorm maps a constant input to its gain."""
    return float((norm(torch.ones_like(norm.weight)[None])[0] - norm.weight).float().mean().round())
