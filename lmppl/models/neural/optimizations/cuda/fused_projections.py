"""On a GPU, fuse linear layers that read the same tensor, such as the Q, K and V projections, into one matmul."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lmppl.models.neural.engine.clone import ModuleWrapper, get_submodule, is_unpatched, replace_module
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.engine.weights import is_linear
from lmppl.models.neural.optimizations.cuda.cast_weights import (
    HalfPrecisionOptimization,
    create_frozen_parameter,
)


@dataclass(frozen=True)
class FusedProjections(HalfPrecisionOptimization):
    """Separate key and value projections are too small to saturate a large GPU."""

    fallback_message = "the query, key and value projections run as separate matmuls"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        consumers: defaultdict[Any, list[str]] = defaultdict(list)
        for call in probe_factory.trace.get_single_calls():
            layer = get_submodule(runner.model, call.name)
            if call.is_per_token and type(layer) is nn.Linear and is_linear(layer) and is_unpatched(layer):
                consumers[call.input_id, call.name.rpartition(".")[0], layer.bias is None].append(call.name)
        for names in consumers.values():
            if len(names) > 1:
                layers = [get_submodule(runner.model, name) for name in names]
                fused = FusedLinear(layers, runner.policy.matmul_dtype)
                for index, name in enumerate(names):
                    replace_module(runner.model, name, partial(FusedLinearSlice, fused=fused, index=index))


class FusedLinear(nn.Module):
    """The weights of several layers, concatenated along `out_features`. The layers keep views of them."""

    def __init__(self, layers: list[Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.split_sizes = [layer.out_features for layer in layers]
        self.weight = create_frozen_parameter(torch.cat([layer.weight.to(dtype) for layer in layers]))
        biases = [layer.bias.to(dtype) for layer in layers if layer.bias is not None]
        self.bias = create_frozen_parameter(torch.cat(biases)) if biases else None
        for layer, weight_slice in zip(layers, self.weight.split(self.split_sizes), strict=True):
            layer.weight = create_frozen_parameter(weight_slice)
        # The input and each layer's output, kept until the last layer has read its slice.
        self.cached_tensors: list[Tensor] = []


class FusedLinearSlice(ModuleWrapper):
    """The first layer computes the fused matmul, and each layer returns its slice of the output."""

    def __init__(self, layer: nn.Module, fused: FusedLinear, index: int) -> None:
        super().__init__(layer)
        self.fused, self.index = fused, index

    def forward(self, x: Tensor) -> Tensor:
        fused = self.fused
        if self.index == 0:
            fused.cached_tensors = [
                x,
                *functional.linear(x, fused.weight, fused.bias).split(fused.split_sizes, -1),
            ]
        cached_tensors = fused.cached_tensors
        if self.index == len(fused.split_sizes) - 1:
            fused.cached_tensors = []
        return (
            cached_tensors[1 + self.index] if cached_tensors and cached_tensors[0] is x else self.wrapped(x)
        )
