"""Install the int8 LM head of the `int8-head` policy. The precision selection of `fast` validates it."""

from dataclasses import dataclass

from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.padding import PaddedPlan
from lmppl.models.neural.engine.precision import use_precision
from lmppl.models.neural.engine.probes import ProbeFactory
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.int8 import Int8LMHead
from lmppl.models.neural.optimizations.base import Optimization

CALIBRATION_TOKEN_COUNT = 128


@dataclass(frozen=True)
class LMHeadQuantization(Optimization):
    def apply(self, runner: ModelRunner, probe_factory: ProbeFactory) -> None:
        """Calibrate on random tokens, so that no language is favored and the validation text is held out."""
        assert isinstance(runner.lm_head, ChunkedLMHead)
        input_ids = probe_factory.create_sequence(CALIBRATION_TOKEN_COUNT).input_ids
        plan = PaddedPlan([runner.objective.create_probe_sequence(input_ids)])
        calibration_states = runner.compute_hidden_states(plan.build_batch())
        with use_precision(runner.policy, runner.device, cast_weights=False):
            runner.lm_head = Int8LMHead(runner.lm_head, calibration_states)
