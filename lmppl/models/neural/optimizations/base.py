"""The interface of an optimization: apply it to a `ModelRunner`, and create probes that exercise it."""

from dataclasses import dataclass
from typing import ClassVar

from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import Probe, ProbeFactory

MIN_TOKEN_COUNT = 4096  # fewer tokens amortize neither a validation nor a copy of the weights


@dataclass(frozen=True)
class WorkloadEstimate:
    """The estimated size of a job, for optimizations that have a setup cost."""

    token_count: float  # input tokens in total
    unscored_token_count: float  # input tokens that are only context
    gpu_seconds: float  # estimated run time, with that of the engine's earlier jobs; 0 on a CPU
    seq_len: int  # of the longest sequence


class Optimization:
    """Subclasses are frozen dataclasses, because validation results are cached by value."""

    # The note in the result if validation fails. None if failure is normal for some architectures.
    fallback_message: ClassVar[str | None] = None
    # An optimization that changes the computation, and not only the kernel, is validated in float32, where the
    # smallest error is detectable. Any other is validated under the policy in which it will run.
    validate_in_float32: ClassVar[bool] = False

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        """Return True if `workload` amortizes the setup cost. Not called for the default optimizations."""
        return workload.token_count >= MIN_TOKEN_COUNT

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        """Modify `runner` in place, or leave it unchanged if the model has no matching modules."""
        raise NotImplementedError

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        """Return batches that exercise the modified code."""
        return [Probe([probe_factory.create_sequence()])]

    def get_fallback(self) -> "Optimization | None":
        """Return a less aggressive optimization to try if this one fails validation."""
        return None
