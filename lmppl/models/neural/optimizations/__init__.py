"""Optimizations of a `ModelRunner`. The `Validator` compares each with the unmodified model before it is used."""

from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.optimizations.attention import AttentionOverride
from lmppl.models.neural.optimizations.base import Optimization
from lmppl.models.neural.optimizations.batching import Batching
from lmppl.models.neural.optimizations.cpu.blocked_attention import BlockedAttention
from lmppl.models.neural.optimizations.cpu.linear_layers import LinearLayers
from lmppl.models.neural.optimizations.cpu.prepacked_weights import WeightPrepacking
from lmppl.models.neural.optimizations.cuda.cast_weights import CastWeights
from lmppl.models.neural.optimizations.cuda.fused_norms import FusedNorms
from lmppl.models.neural.optimizations.cuda.fused_projections import FusedProjections
from lmppl.models.neural.optimizations.cuda.triton_kernels import TritonKernels
from lmppl.models.neural.optimizations.packed_rows import PackedRows
from lmppl.models.neural.optimizations.scored_positions import ScoredPositionsOnly
from lmppl.models.neural.optimizations.separate_lm_head import SeparateLMHead

# These leave each layer's numerics unchanged. A quantized model gets no others: it rounds its activations so
# coarsely that any other kernel would change its loss.
LAYOUT_OPTIMIZATIONS: list[Optimization] = [SeparateLMHead(), Batching(), AttentionOverride()]


def get_default_optimizations(device_type: str, probe_factory: ProbeFactory) -> list[Optimization]:
    """Return the optimizations that are applied when the model loads."""
    packing = [PackedRows()] if PackedRows.is_candidate(probe_factory) else []
    by_device: dict[str, list[Optimization]] = {"cpu": [LinearLayers()], "cuda": [FusedNorms()]}
    return [*LAYOUT_OPTIMIZATIONS, *packing, *by_device.get(device_type, [])]


def get_long_job_optimizations(device_type: str) -> list[Optimization]:
    """Return the optimizations that a workload must amortize, in dependency order."""
    by_device: dict[str, list[Optimization]] = {
        "cpu": [BlockedAttention(), WeightPrepacking()],
        "cuda": [FusedProjections(), CastWeights(), TritonKernels()],
    }
    return [ScoredPositionsOnly(), *by_device.get(device_type, [])]
