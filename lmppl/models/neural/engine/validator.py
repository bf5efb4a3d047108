"""Apply optimizations, and keep those that match the model's unmodified forward pass."""

from collections.abc import Sequence

import numpy as np

from lmppl.errors import summarize_error
from lmppl.models.neural.engine.abs_errors import compute_abs_errors
from lmppl.models.neural.engine.devices import is_out_of_memory
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.optimizations.base import Optimization
from lmppl.utils.columns import Floats

# A model that amplifies rounding errors, as the small Pythias do, may deviate by this multiple of its noise.
MAX_NOISE_RATIO = 10
MAX_ABS_ERROR = 0.02  # nats, regardless of the noise
MAX_QUANTIZED_ABS_ERROR = 0.25
# In 16 bits, an optimization may multiply the policy's baseline error by at most this factor.
MAX_HALF_ERROR_RATIO = 3


class Validator:
    def __init__(self, probe_factory: ProbeFactory, is_quantized: bool) -> None:
        self.probe_factory = probe_factory
        self.max_abs_error = MAX_QUANTIZED_ABS_ERROR if is_quantized else MAX_ABS_ERROR
        self.notes: list[str] = []  # why an optimization was rejected

    def apply_validated(
        self, runner: ModelRunner, optimizations: Sequence[Optimization]
    ) -> tuple[ModelRunner, list[Optimization]]:
        """Return a runner with each optimization (or its fallback) that passes, and the list of those applied."""
        if len(optimizations) > 1:
            outcome = self._try_apply(runner, optimizations)
            if isinstance(outcome, ModelRunner):  # the common case, which costs one validation
                return outcome, list(optimizations)
        accepted: list[Optimization] = []
        for requested in optimizations:
            optimization: Optimization | None = requested
            while optimization and isinstance(outcome := self._try_apply(runner, [optimization]), str):
                optimization = optimization.get_fallback()
            if optimization and isinstance(outcome, ModelRunner):
                runner = outcome
                accepted.append(optimization)
            elif requested.fallback_message:
                self.notes.append(f"{requested.fallback_message}, because the optimization {outcome}")
        return runner, accepted

    def apply_unvalidated(self, runner: ModelRunner, optimizations: Sequence[Optimization]) -> ModelRunner:
        """Return a clone of `runner` with `optimizations` applied."""
        runner = runner.clone()
        for optimization in optimizations:
            optimization.apply(runner, self.probe_factory)
        return runner

    def is_rounding_error(self, abs_error: float) -> bool:
        """Return True if rounding under the exact policy explains an `abs_error` in a log-probability."""
        return abs_error <= self.probe_factory.tolerance or (
            abs_error <= self.max_abs_error and abs_error <= MAX_NOISE_RATIO * self.probe_factory.noise
        )

    def _create_probes(self, optimizations: Sequence[Optimization]) -> list[Probe]:
        """Drop duplicates: most optimizations create the same short probe, which needs to run only once."""
        probes = (probe for item in optimizations for probe in item.create_probes(self.probe_factory))
        return list({probe.cache_key: probe for probe in probes}.values())

    def _try_apply(self, runner: ModelRunner, optimizations: Sequence[Optimization]) -> ModelRunner | str:
        """Return a clone of `runner` with `optimizations` applied, or the reason why it fails validation."""
        try:
            probes = self._create_probes(optimizations)
            # Computed before any weight is prepacked in place.
            expected = np.concatenate(list(map(self.probe_factory.get_expected_log_probs, probes)))
            candidate = self.apply_unvalidated(runner, optimizations)
            abs_errors = compute_abs_errors(_run_probes(probes, candidate), expected)
            if runner.policy == self.probe_factory.baseline_runner.policy:
                measured_error = float(abs_errors.max())
                passes = self.is_rounding_error(measured_error)
            else:
                baseline_errors = compute_abs_errors(_run_probes(probes, runner), expected)
                is_finite = np.isfinite(baseline_errors)  # the policy itself may overflow on random tokens
                if not is_finite.any():
                    return f"can't be validated: {runner.policy.name} overflows on its probe"
                measured_error = _compute_rms(abs_errors[is_finite])
                baseline_error = _compute_rms(baseline_errors[is_finite])
                passes = (
                    measured_error <= MAX_HALF_ERROR_RATIO * baseline_error + self.probe_factory.tolerance
                )
        except Exception as error:  # an unknown architecture, compiler or driver may raise anything
            return "runs out of memory" if is_out_of_memory(error) else f"fails: {summarize_error(error)}"
        return candidate if passes else f"differs from the model's forward pass by {measured_error:.1e} nats"


def _run_probes(probes: list[Probe], runner: ModelRunner) -> Floats:
    return np.concatenate([probe.run(runner) for probe in probes])


def _compute_rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(values**2)))
