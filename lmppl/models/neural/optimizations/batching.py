"""Run several right-padded sequences in one batch."""

from dataclasses import dataclass

from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.probes import Probe, ProbeFactory
from lmppl.models.neural.optimizations.base import Optimization


@dataclass(frozen=True)
class Batching(Optimization):
    fallback_message = "windows run one at a time"

    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        if probe_factory.shares_quantization_scales:
            raise ValueError("the quantization shares a scale among the tokens of a batch")
        # Doge keeps the top k keys, where equal tokens tie. No probe is as long as k.
        if getattr(runner.model.config, "keep_window_size", None):
            raise ValueError("padding would change how its top-k attention breaks ties")
        runner.supports_batching = True

    def create_probes(self, probe_factory: ProbeFactory) -> list[Probe]:
        long, short = probe_factory.create_sequence(), probe_factory.create_branch()
        # A masked model's sequences share a batch only if their lengths are equal.
        return [Probe([long, short if short.group == long.group else probe_factory.create_sequence(seed=1)])]
