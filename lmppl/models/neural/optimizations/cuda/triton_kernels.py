"""On a GPU, run attention, norms, RoPE, the gated MLP and the LM head as autotuned Triton kernels."""

from dataclasses import dataclass
from importlib.util import find_spec

from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import MEDIUM_PROBE_LENGTH, Probe, ProbeFactory
from lmppl.models.neural.optimizations.base import Optimization, WorkloadEstimate

MIN_TUNING_SECONDS = 3.0  # of GPU work, to amortize compiling and timing the kernels of a new model shape
MIN_LOADING_SECONDS = 0.3  # to amortize loading them from the disk cache


@dataclass(frozen=True)
class TritonKernels(Optimization):
    fuses_residuals: bool = True
    fallback_message = "Triton's kernels are off"

    def should_apply(self, runner: ModelRunner, workload: WorkloadEstimate) -> bool:
        if not (
            runner.policy.is_mixed and workload.gpu_seconds >= MIN_LOADING_SECONDS and find_spec("triton")
        ):
            return False
        from lmppl.models.neural.kernels.cuda.tuning_cache import is_model_tuned

        return workload.gpu_seconds >= MIN_TUNING_SECONDS or is_model_tuned(
            runner.device, _describe_shape(runner)
        )

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        from lmppl.models.neural.kernels.cuda.autotune import defer_tuning
        from lmppl.models.neural.kernels.cuda.tuning_cache import mark_model_tuned
        from lmppl.models.neural.optimizations.cuda.triton_modules import install_kernels

        install_kernels(runner, probe_factory, self.fuses_residuals)

        def tune_kernels() -> None:
            with runner.forward_context(), defer_tuning():
                self.create_probes(probe_factory)[0].run(runner)
            mark_model_tuned(runner.device, _describe_shape(runner))

        probe_factory.memo.get_or_create((self, runner.policy), tune_kernels)

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        return [Probe([probe_factory.create_sequence(MEDIUM_PROBE_LENGTH)])]

    def get_fallback(self) -> Optimization | None:
        return TritonKernels(fuses_residuals=False) if self.fuses_residuals else None


def _describe_shape(runner: ModelRunner) -> list[object]:
    """Return the cache key of the model's shape, which is independent of its weights."""
    embeddings = runner.model.get_input_embeddings().weight
    return [runner.model.config.model_type, list(embeddings.shape), runner.policy.name]
