"""Replace a model's modules and functions with ones that call the Triton kernels."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lmppl.models.neural.engine.clone import (
    ModuleWrapper,
    get_submodule,
    is_unpatched,
    replace_module,
    unwrap_module,
)
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.engine.trace import Trace
from lmppl.models.neural.kernels.cuda.attention import run_packed_attention
from lmppl.models.neural.kernels.cuda.gated_mlp import run_gated_matmul
from lmppl.models.neural.kernels.cuda.norm import run_norm
from lmppl.models.neural.kernels.cuda.rope import run_rope
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.triton_head import TritonLMHead
from lmppl.models.neural.optimizations.cpu.linear_layers import ACTIVATION_MODULES
from lmppl.models.neural.optimizations.cuda.fused_norms import FusedNorm, has_norm_weight
from lmppl.models.neural.optimizations.cuda.fused_projections import FusedLinearSlice

ROPE_FUNCTION = "apply_rotary_pos_emb"


def install_kernels(runner: ModelRunner, probe_factory: ProbeFactory, fuses_residuals: bool) -> None:
    """Replace each module of `runner` that has a kernel, unless it has a hook or a patched `forward`."""
    model, trace, dtype = runner.model, probe_factory.operator_trace, runner.policy.matmul_dtype
    runner.packed_kernel = run_packed_attention
    if type(head := runner.lm_head) is ChunkedLMHead and head.weight.is_cuda:
        runner.lm_head = TritonLMHead(head.weight, head.bias, head.transform, head.policy, head.device)

    norm_names = []
    for call in trace.get_single_calls():
        original, module = get_submodule(probe_factory.model, call.name), get_submodule(model, call.name)
        if not is_unpatched(original):
            continue
        if isinstance(module, FusedNorm) or _is_layer_norm_before_matmul(module, trace, call.output_id):
            replace_module(model, call.name, partial(TritonNorm.replace_norm, dtype=dtype))
            norm_names.append(call.name)
        elif forward := _rebind_rope(type(original).forward) or _find_gated_forward(
            model, probe_factory, call.name
        ):
            unwrap_module(module).forward = MethodType(forward, unwrap_module(module))

    # A hook on an enclosing module would receive a `PendingResidual` in place of a tensor.
    if fuses_residuals and all(map(is_unpatched, probe_factory.model.modules())):
        for name in norm_names:
            if branch := trace.find_residual_branch(name):
                replace_module(model, branch, partial(ResidualBranch, norm=get_submodule(model, name)))


def _is_layer_norm_before_matmul(module: nn.Module, trace: Trace, output_id: int | None) -> bool:
    """Return False for a LayerNorm whose output is the residual stream, as in BERT: that must stay in float32."""
    is_layer_norm = type(module) is nn.LayerNorm and has_norm_weight(module)
    return is_layer_norm and all(operator.name != "add" for operator in trace.get_consumers(output_id))


class TritonNorm(FusedNorm):
    # The residual sum that this norm is about to receive, and its output for it.
    precomputed: tuple[Tensor, Tensor] | None = None

    @staticmethod
    def replace_norm(norm: nn.Module, dtype: torch.dtype) -> "TritonNorm":
        return TritonNorm(unwrap_module(norm), dtype, getattr(norm, "weight_offset", 0.0))

    def add_residual(self, residual: Tensor, branch_output: Tensor) -> Tensor:
        """Return `residual + branch_output`, and normalize it in the same pass over memory."""
        if residual.shape != branch_output.shape or residual.dtype != torch.float32:
            return residual + branch_output
        self.precomputed = run_norm(residual, branch_output, self.get_parameters(), self.output_dtype)
        return self.precomputed[0]

    def forward(self, x: Tensor) -> Tensor:
        precomputed, self.precomputed = self.precomputed, None
        if precomputed and precomputed[0] is x:
            return precomputed[1]
        return run_norm(x, None, self.get_parameters(), self.output_dtype)[1]


class ResidualBranch(ModuleWrapper):
    """A module whose output is only added to the residual stream, which `norm` reads next."""

    def __init__(self, module: nn.Module, norm: TritonNorm) -> None:
        super().__init__(module)
        self.next_norm = norm

    def forward(self, *args: Any, **kwargs: Any) -> "PendingResidual":
        return PendingResidual(self.wrapped(*args, **kwargs), self.next_norm)


class PendingResidual:
    """Routes the layer's own `+` to the norm's kernel. Any other use raises an error, and so fails validation."""

    def __init__(self, output: Tensor, norm: TritonNorm) -> None:
        self.output, self.norm = output, norm

    def __add__(self, residual: Tensor) -> Tensor:
        return self.norm.add_residual(residual, self.output)

    __radd__ = __add__


@cache
def _rebind_rope(class_forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return a class's own `forward` code with its RoPE function rebound, or None if it calls none."""
    forward = inspect.unwrap(class_forward)
    if not isinstance(forward, FunctionType) or ROPE_FUNCTION not in forward.__code__.co_names:
        return None
    if (function := forward.__globals__.get(ROPE_FUNCTION)) is None:
        return None
    namespace = forward.__globals__ | {ROPE_FUNCTION: partial(run_rope, function)}
    rebound = FunctionType(forward.__code__, namespace, None, forward.__defaults__, forward.__closure__)
    rebound.__kwdefaults__ = forward.__kwdefaults__
    return rebound


def _find_gated_forward(
    model: nn.Module, probe_factory: ProbeFactory, name: str
) -> Callable[..., Any] | None:
    """Return a fused `forward` if the module computes `down_proj(activation(gate) * up)`, and nothing else."""
    children = dict(get_submodule(probe_factory.model, name).named_children())
    if "down_proj" not in children or not all(map(is_unpatched, children.values())):
        return None
    # A clamp or a threshold might not change the probe's output, so the trace must show that there is none.
    operators = [operator.name for operator in probe_factory.operator_trace.get_direct_operators(name)]
    projections = {"gate_proj", "up_proj"} if operators == ["mul"] else {"gate_up_proj"}
    others = [
        ACTIVATION_MODULES.get(type(children[child]).__name__) for child in children.keys() - projections
    ]
    has_one_activation = len(others) == 2 and set(others) in ({None, "silu"}, {None, "tanh-gelu"})
    if not has_one_activation or operators not in (["mul"], ["chunk", "mul"]):
        return None
    if _get_gate_up_weight(get_submodule(model, name)) is None:
        return None
    return partial(_run_gated_mlp, is_gelu="tanh-gelu" in others)


def _get_gate_up_weight(mlp: Any) -> Tensor | None:
    """Return the weight [2 * intermediate_size, hidden_size], if both projections are one matmul without a bias."""
    layer = getattr(mlp, "gate_up_proj", None) or getattr(mlp, "gate_proj", None)
    if isinstance(layer, FusedLinearSlice) and layer.index == 0:
        layer = layer.fused
    elif type(layer) is not nn.Linear or not hasattr(mlp, "gate_up_proj"):
        return None
    return layer.weight if layer.bias is None else None


def _run_gated_mlp(mlp: Any, x: Tensor, is_gelu: bool) -> Tensor:
    weight, dtype = _get_gate_up_weight(mlp), torch.get_autocast_dtype("cuda")
    assert weight is not None
    return mlp.down_proj(run_gated_matmul(x.to(dtype), weight.to(dtype), is_gelu))
