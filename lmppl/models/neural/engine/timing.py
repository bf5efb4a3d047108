"""Time two implementations of a computation on this machine."""

import time
from collections.abc import Callable

ROUND_COUNT = 5


def is_candidate_faster(
    candidate: Callable[[], object], baseline: Callable[[], object], margin: float = 0.0
) -> bool:
    """Return True if the best time of `candidate` beats that of `baseline` by `margin`, a possibly negative fraction.

    The rounds are interleaved. The first is a warm-up that compiles kernels and fills caches, and is discarded.
    """
    times = [(_measure_seconds(candidate), _measure_seconds(baseline)) for _ in range(1 + ROUND_COUNT)]
    candidate_seconds, baseline_seconds = map(min, zip(*times[1:], strict=True))
    return candidate_seconds < (1 - margin) * baseline_seconds


def _measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
