"""On a CPU, run linear layers on the fastest matmul backend, and fuse the activation that follows each."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmppl.models.neural.engine.clone import get_submodule, is_unpatched, replace_module
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.engine.weights import get_weight_matrix, is_linear
from lmppl.models.neural.kernels.cpu_matmul import CPU, TORCH, MatmulBackend, select_matmul_backend
from lmppl.models.neural.kernels.cpu_prepacking import PrepackedWeight
from lmppl.models.neural.optimizations.base import Optimization

# Maps the class names of activation modules to the keys of `cpu_matmul.ACTIVATIONS`.
ACTIVATION_MODULES = {
    **dict.fromkeys(["NewGELUActivation", "FastGELUActivation", "GELUTanh"], "tanh-gelu"),
    **dict.fromkeys(["SiLU", "SiLUActivation"], "silu"),
    "GELUActivation": "gelu",
    "ReLU": "relu",
}


@dataclass(frozen=True)
class LinearLayers(Optimization):
    fuse_activations: bool = True
    fallback_message = "linear layers use torch's default matmul"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        model, dtype = runner.model, runner.policy.matmul_dtype
        for name, module in list(probe_factory.model.named_modules()):
            if (
                name != probe_factory.lm_head_name
                and is_unpatched(module)
                and (is_linear(module) or isinstance(module, Linear))
            ):
                replace_module(
                    model, name, lambda original: Linear.from_layer(original).select_backend(dtype)
                )
        producers = {call.output_id: call.name for call in reversed(probe_factory.trace.get_single_calls())}
        for call in probe_factory.trace.get_single_calls() if self.fuse_activations else ():
            module = get_submodule(model, call.name)
            activation = ACTIVATION_MODULES.get(type(module).__name__)
            if (
                activation
                and is_unpatched(module)
                and call.input_id is not None
                and call.input_id in producers
            ):
                layer = get_submodule(model, producers[call.input_id])
                if isinstance(layer, Linear):
                    layer.activation = activation
                    replace_module(model, call.name, lambda _: nn.Identity())

    def get_fallback(self) -> Optimization | None:
        return LinearLayers(fuse_activations=False) if self.fuse_activations else None


@dataclass
class SharedWeight:
    """The weight of a linear layer. All clones share this object, so prepacking it in place frees the original."""

    values: Tensor | PrepackedWeight  # [out_features, in_features]
    transposed: bool = False  # whether the original layer stores it as [in_features, out_features]
    is_exclusive: bool = False  # whether nothing else references `values`

    def to_dense(self) -> Tensor:
        values = self.values  # read once, since another thread may be prepacking it
        return values.to_dense() if isinstance(values, PrepackedWeight) else values


class Linear(nn.Module):
    """Compute `activation(linear(x, weight, bias))`, in `matmul_dtype` if that is set."""

    def __init__(self, shared_weight: SharedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.shared_weight, self.bias = shared_weight, bias
        self.out_features, self.in_features = shared_weight.values.shape
        self.backend: MatmulBackend = TORCH
        self.matmul_dtype: torch.dtype | None = None
        self.activation: str | None = None

    @staticmethod
    def from_layer(layer: Any) -> "Linear":
        if isinstance(layer, Linear):
            return layer
        return Linear(SharedWeight(get_weight_matrix(layer), type(layer) is Conv1D), layer.bias)

    def select_backend(self, dtype: torch.dtype) -> "Linear":
        self.matmul_dtype = dtype
        self.backend = select_matmul_backend(CPU, dtype, self.shared_weight.transposed)
        return self

    @cached_property
    def weight(self) -> Tensor:
        """Return the weight in the original layer's layout, for architectures that read it directly."""
        weight = self.shared_weight.to_dense()
        return weight.T if self.shared_weight.transposed else weight

    def forward(self, x: Tensor) -> Tensor:
        dtype, weight = self.matmul_dtype or x.dtype, self.shared_weight.values
        bias = None if self.bias is None else self.bias.to(dtype)
        if isinstance(weight, PrepackedWeight) and weight.dtype == dtype:
            return weight.apply_linear(x.to(dtype), bias, self.activation)
        return self.backend.apply_linear(
            x.to(dtype), self.shared_weight.to_dense().to(dtype), bias, self.activation
        )


def make_weights_movable(model: Any) -> None:
    """Replace the linear layers of an owned model with ones whose weights can be prepacked in place.

    They use torch's default matmul, so the forward pass is numerically unchanged.
    """
    reference_counts = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    lm_head = model.get_output_embeddings()
    for name, module in list(model.named_modules()):
        if (
            is_linear(module)
            and is_unpatched(module)
            and module is not lm_head
            and reference_counts[id(module.weight)] == 1
        ):
            replace_module(model, name, Linear.from_layer)
            get_submodule(model, name).shared_weight.is_exclusive = True
