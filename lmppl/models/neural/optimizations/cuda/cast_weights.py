"""On a GPU, cast the weights to the matmul dtype once, instead of once per batch under autocast."""

from dataclasses import dataclass

from torch import Tensor, nn

from lmppl.models.neural.engine.devices import get_free_bytes
from lmppl.models.neural.engine.model_runner import LMHeadInterceptor, ModelRunner
from lmppl.models.neural.engine.probes import MEDIUM_PROBE_LENGTH, Probe, ProbeFactory
from lmppl.models.neural.engine.weights import get_compute_devices, has_expert_weights, is_linear
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate


class HalfPrecisionOptimization(Optimization):
    """An optimization that keeps 16-bit weight copies. The originals are kept to rerun batches that overflow."""

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        return (
            super().should_apply(runner, workload) and runner.policy.is_mixed and _has_memory_for_copy(runner)
        )

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        return [Probe([probe_factory.create_sequence(MEDIUM_PROBE_LENGTH)])]


@dataclass(frozen=True)
class CastWeights(HalfPrecisionOptimization):
    fallback_message = "the weights are cast for each batch"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        dtype = runner.policy.matmul_dtype
        lm_heads = [
            module.wrapped for module in runner.model.modules() if isinstance(module, LMHeadInterceptor)
        ]
        for module in (runner.lm_head, *runner.model.modules()):
            if (is_linear(module) and module not in lm_heads) or has_expert_weights(module):
                names = [name for name, _ in module.named_parameters(recurse=False)]
            else:
                names = ["weight"] if isinstance(module, ChunkedLMHead) and module.weight.is_cuda else []
            for name in names:
                setattr(module, name, create_frozen_parameter(getattr(module, name).to(dtype)))


def create_frozen_parameter(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight.detach(), requires_grad=False)


def _has_memory_for_copy(runner: ModelRunner) -> bool:
    """Return True if a 16-bit copy of the weights leaves each GPU half of its free memory for batches."""
    weights = list(runner.model.parameters())
    return all(
        2 * sum(weight.numel() for weight in weights if weight.device == device) < get_free_bytes(device) / 2
        for device in get_compute_devices(runner.model)
    )
