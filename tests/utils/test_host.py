"""Process-wide settings that an evaluation changes are restored."""

import gc
from contextlib import nullcontext

import pytest
import tiny

import lmppl
from lmppl.utils.host import GC_THRESHOLD


@pytest.fixture(autouse=True)
def restore_gc_thresholds():
    thresholds = gc.get_threshold()
    yield
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("initial", "expected"), [(700, GC_THRESHOLD), (0, 0), (10**6, 10**6)])
def test_the_gc_threshold_is_raised_only_while_scoring(initial, expected, fails):
    observed = []

    class ThresholdSpy(tiny.Spy):
        def log_probs(self, inputs, targets):
            observed.append(gc.get_threshold()[0])
            if fails:
                raise KeyboardInterrupt
            return super().log_probs(inputs, targets)

    scorer = ThresholdSpy()
    gc.set_threshold(initial)
    thresholds = gc.get_threshold()
    with pytest.raises(KeyboardInterrupt) if fails else nullcontext():
        lmppl.evaluate(scorer, ["The river"])
    assert (observed, gc.get_threshold()) == ([expected], thresholds)
