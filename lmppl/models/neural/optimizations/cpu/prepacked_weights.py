"""On a CPU, prepack the weights in the matmul's dtype and layout, which saves converting them for each batch."""

from dataclasses import dataclass

import torch

from lmppl.models.neural.engine.devices import get_free_bytes
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import MEDIUM_PROBE_LENGTH, Probe, ProbeFactory
from lmppl.models.neural.kernels.cpu_prepacking import PrepackedWeight, select_prepacked_type
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.optimizations import base
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate
from lmppl.models.neural.optimizations.cpu.linear_layers import Linear, SharedWeight
from lmppl.utils.host import trim_heap


@dataclass(frozen=True)
class WeightPrepacking(Optimization):
    fallback_message = "the weights are reordered for each batch instead of being prepacked"

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        dtype = runner.policy.matmul_dtype
        # Selecting the type times both backends, so a short job returns before that.
        if not (super().should_apply(runner, workload) and (prepacked_type := select_prepacked_type(dtype))):
            return False
        if workload.token_count < prepacked_type.setup_cost * base.MIN_TOKEN_COUNT:
            return False
        copied_element_count = sum(
            layer.in_features * layer.out_features
            for layer in _get_linear_layers(runner)
            if not _can_prepack_in_place(layer)
        )
        return copied_element_count * dtype.itemsize < get_free_bytes(runner.device) / 2

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        dtype = runner.policy.matmul_dtype
        prepacked_type = select_prepacked_type(dtype)
        assert prepacked_type
        for layer in _get_linear_layers(runner):
            shared_weight = layer.shared_weight
            if not (
                isinstance(shared_weight.values, PrepackedWeight) and shared_weight.values.dtype == dtype
            ):
                prepacked = prepacked_type(shared_weight.to_dense().detach().to(dtype))
                if _can_prepack_in_place(layer):
                    shared_weight.values = prepacked
                    trim_heap()
                else:
                    layer.shared_weight = SharedWeight(prepacked, shared_weight.transposed)
        # In float32 the gain does not justify the memory.
        if isinstance(runner.lm_head, ChunkedLMHead) and dtype != torch.float32:
            runner.lm_head.prepack()

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        return [Probe([probe_factory.create_sequence(MEDIUM_PROBE_LENGTH)])]


def _get_linear_layers(runner: ModelRunner) -> list[Linear]:
    return [module for module in runner.model.modules() if isinstance(module, Linear) and module.matmul_dtype]


def _can_prepack_in_place(layer: Linear) -> bool:
    """Return False for 16-bit weights, which are copies because rerunning an overflow needs the originals."""
    return (
        layer.shared_weight.is_exclusive
        and layer.matmul_dtype == layer.shared_weight.values.dtype == torch.float32
    )
