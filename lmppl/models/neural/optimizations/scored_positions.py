"""Compute only the scored positions after the last attention layer, where positions no longer interact."""

import dataclasses
from functools import partial

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lmppl.models.neural.engine.clone import ModuleWrapper, get_submodule, is_unpatched, replace_module
from lmppl.models.neural.engine.model_runner import ModelRunner, ScoredPositions
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.kernels.transfer import copy_to_device
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate
from lmppl.models.neural.optimizations.cpu.linear_layers import Linear

MAX_SCORED_FRACTION = 0.8  # of a batch's positions; above it, the gather costs as much as it saves


@dataclasses.dataclass(frozen=True)
class ScoredPositionsOnly(Optimization):
    """A convolution or a recurrence after the last attention layer fails validation."""

    validate_in_float32 = True

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        # On a GPU, validation is cheap, and later optimizations wrap these modules, so this can't wait for them.
        token_count = (
            workload.token_count if runner.device.type == "cuda" else 2 * workload.unscored_token_count
        )
        return super().should_apply(runner, dataclasses.replace(workload, token_count=token_count))

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        for name in _find_modules_after_attention(probe_factory):
            replace_module(
                runner.model, name, partial(AtScoredPositions, scored_positions=runner.scored_positions)
            )

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        return [Probe([probe_factory.create_sequence(min_step=3)])]


class AtScoredPositions(ModuleWrapper):
    """Run the wrapped module at the scored positions, and output zeros at the others."""

    def __init__(self, wrapped: nn.Module, scored_positions: ScoredPositions) -> None:
        super().__init__(wrapped)
        self.scored_positions = scored_positions

    def forward(self, x: Tensor) -> Tensor:
        shape, token_count = self.scored_positions.shape, x.shape[0] * x.shape[1]
        # The shapes differ if prompt tuning has prepended virtual tokens.
        if (
            x.shape[:2] != shape
            or len(self.scored_positions.logit_indices) > MAX_SCORED_FRACTION * token_count
        ):
            return self.wrapped(x)
        logit_indices = copy_to_device(self.scored_positions.logit_indices, x.device)
        output = self.wrapped(x.flatten(0, 1)[logit_indices][None])[0]
        return (
            output.new_zeros(token_count, output.shape[1])
            .index_copy_(0, logit_indices, output)
            .view(*shape, -1)
        )


def _find_modules_after_attention(probe_factory: ProbeFactory) -> list[str]:
    """Return the outermost modules after the last attention layer that run once and contain a matmul.

    Return none unless every weight matrix there belongs to a linear layer over all positions: MoE experts may have
    a capacity limit, so that one token displaces another, which no short probe would detect.
    """
    single_calls = set(probe_factory.trace.get_single_calls())
    names: list[str] = []
    for call in reversed(probe_factory.trace.calls):
        module = get_submodule(probe_factory.model, call.name)
        if _is_attention(module):
            return names
        if _has_weight_matrix(module) and not (
            call.is_per_token and isinstance(module, nn.Linear | Conv1D | Linear)
        ):
            break
        submodules = dict(module.named_modules(prefix=call.name))
        is_replaceable = probe_factory.lm_head_name not in submodules and all(
            is_unpatched(submodule) and not _is_attention(submodule) for submodule in submodules.values()
        )
        is_outermost = not any(call.name.startswith(f"{outer}.") for outer in names)
        if (
            call in single_calls
            and call.is_per_token
            and is_replaceable
            and is_outermost
            and any(map(_has_weight_matrix, submodules.values()))
        ):
            names.append(call.name)
    return []


def _has_weight_matrix(module: nn.Module) -> bool:
    return isinstance(module, Linear) or any(weight.dim() > 1 for weight in module.parameters(recurse=False))


def _is_attention(module: nn.Module) -> bool:
    return "Attention" in type(module).__name__
