"""Choose among a Triton kernel's configurations and torch's operation, by validating and timing each."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmppl.errors import summarize_error
from lmppl.models.neural.kernels.cuda.operation import Config, Operation
from lmppl.models.neural.kernels.cuda.tuning_cache import TuningResult, load_result, save_result
from lmppl.utils.host import CPU_COUNT

COMPILER_THREADS = min(CPU_COUNT, 8)  # each keeps a cuBLAS workspace
VALIDATION_TOKENS = 333  # several blocks, and a last one that is not full
TIMING_ROUNDS = 3
TIMED_CALLS = 3  # in each round
MAX_MISMATCH_FRACTION = 0.01  # of boolean outputs: rounding may reorder two nearly equal logits
_MISMATCH = "its output differs from torch's"

RESULTS: dict[Operation, TuningResult] = {}  # of every operation that this process has run
_DEFERRED: ContextVar[dict[Operation, None] | None] = ContextVar("deferred_operations", default=None)


def run_operation(operation: Operation, *inputs: Any) -> Any:
    """Run `operation` in its fastest valid implementation, which its first use finds."""
    result = RESULTS.get(operation) or _resolve_operation(operation)
    with _isolate_call(operation):
        if result is None or result.config is None:
            return operation.run_torch(*inputs)
        return operation.run_triton(result.config, *inputs)


@contextmanager
def defer_tuning() -> Iterator[None]:
    """Run new operations in torch, and tune them all at the end, so that their kernels compile in parallel."""
    operations: dict[Operation, None] = {}
    token = _DEFERRED.set(operations)
    try:
        yield
    finally:
        _DEFERRED.reset(token)
    errors = tune_operations(list(operations))
    if errors and all(error not in (None, _MISMATCH) for error in errors):
        for operation in operations:
            del RESULTS[operation]
        raise RuntimeError(errors[0])


def _resolve_operation(operation: Operation) -> TuningResult | None:
    if result := load_result(operation):
        RESULTS[operation] = result
    elif (deferred := _DEFERRED.get()) is not None:
        deferred[operation] = None
    else:
        tune_operations([operation])
    return RESULTS.get(operation)


def tune_operations(operations: Sequence[Operation]) -> list[str | None]:
    """Validate and time each operation's configurations, and store the choices. Return each configuration's error."""
    candidates = [(operation, config) for operation in operations for config in operation.get_configs()]
    with ThreadPoolExecutor(COMPILER_THREADS) as pool:
        run_all: Callable[..., Iterator[str | None]] = pool.map if COMPILER_THREADS > 1 else map
        errors = dict(zip(candidates, run_all(_find_error, candidates), strict=True))
    if COMPILER_THREADS > 1:  # retry serially, because concurrent candidates may run out of memory
        errors |= {key: _find_error(key) for key, error in errors.items() if error not in (None, _MISMATCH)}
    for operation in operations:
        valid_configs = [config for config in operation.get_configs() if errors[operation, config] is None]
        RESULTS[operation] = _select_fastest(operation, valid_configs)
        # The next run may have a C compiler or more free memory, so a failure to run at all is not cached.
        if valid_configs or all(errors[operation, config] == _MISMATCH for config in operation.get_configs()):
            save_result(operation, RESULTS[operation])
    return list(errors.values())


def _find_error(candidate: tuple[Operation, Config]) -> str | None:
    """Compile and run a configuration. Return why it is unusable, or None if it matches torch."""
    operation, config = candidate
    try:
        with _isolate_call(operation):
            inputs = operation.create_inputs(VALIDATION_TOKENS)
            actual, expected = operation.run_triton(config, *inputs), operation.run_torch(*inputs)
            error = None if matches_output(actual, expected, operation.tolerance) else _MISMATCH
    except Exception as exception:  # too little shared memory, or any failure of the compiler or the driver
        error = summarize_error(exception)
    if error:
        logging.getLogger("lmppl").debug("%s does not use the configuration %s: %s", operation, config, error)
    return error


def matches_output(actual: Any, expected: Any, tolerance: float) -> bool:
    """Return True if each tensor's error is within `tolerance` of its norm. NaN never matches."""
    if isinstance(expected, dict):
        return all(matches_output(actual[name], tensor, tolerance) for name, tensor in expected.items())
    if not isinstance(expected, Tensor):
        return all(matches_output(*pair, tolerance) for pair in zip(actual, expected, strict=True))
    if actual.shape != expected.shape:
        return False
    if expected.dtype == torch.bool:
        return bool((actual != expected).float().mean() <= MAX_MISMATCH_FRACTION)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _select_fastest(operation: Operation, configs: Sequence[Config]) -> TuningResult:
    if not configs:
        return TuningResult(None, {})
    with _isolate_call(operation):
        inputs = operation.create_inputs(operation.tuning_tokens)
        calls: dict[Config | None, Callable[[], Any]] = {None: partial(operation.run_torch, *inputs)}
        calls |= {config: partial(operation.run_triton, config, *inputs) for config in configs}
        seconds = dict(zip(calls, measure_calls(list(calls.values())), strict=True))
    fastest = min(seconds, key=seconds.__getitem__)
    return TuningResult(fastest, {str(config or "torch"): value for config, value in seconds.items()})


def measure_calls(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Return the median GPU seconds of each call. The rounds are interleaved, since the clock rate drifts."""
    events = []
    for call in [*calls] * TIMING_ROUNDS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(TIMED_CALLS):
            call()
        end.record()
        events.append((start, end))
    events[-1][1].synchronize()
    seconds = torch.tensor(
        [start.elapsed_time(end) / 1000 / TIMED_CALLS for start, end in events], device="cpu"
    )
    return seconds.view(TIMING_ROUNDS, -1).median(0).values.tolist()


@contextmanager
def _isolate_call(operation: Operation) -> Iterator[None]:
    with torch.no_grad(), torch.autocast("cuda", enabled=False), torch.cuda.device(operation.device):
        yield
