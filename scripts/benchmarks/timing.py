"""Timing lmppl beside its peers: interleaved, with a check that their results agree."""

import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HEADER = ("work", "peer", "peer, s", "lmppl, s", "ratio", "results differ by")
Job = dict[str, Any]  # a model, data and settings, by their names in lmppl
Run = Callable[[], float]  # does the work, and returns the metric on which all must agree

# A child's peak memory starts at its parent's, so a command is started from a small process of its own.
_MEASURE = """
import os, sys
_, status, usage = os.wait4(os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(end=f"\\n{usage.ru_maxrss}")
sys.exit(status != 0)
"""


def compare_times(
    work: str, run_lmppl: Run, peers: Mapping[str, Run], rounds: int, tolerance: float = 3e-5
) -> float:
    """Print a row for each peer. Returns lmppl's seconds."""
    seconds, values = time_interleaved({"lmppl": run_lmppl, **peers}, rounds)
    for name in peers:
        relative_error = check_agreement(f"{work}, {name}", values["lmppl"], values[name], tolerance)
        ratio = seconds[name] / seconds["lmppl"]
        print_row(
            work,
            name,
            f"{seconds[name]:.3g}",
            f"{seconds['lmppl']:.3g}",
            f"{ratio:.2f}x",
            f"{relative_error:.0e}",
        )
    return seconds["lmppl"]


def time_interleaved(
    runs: Mapping[str, Run], rounds: int, max_slowdown: float = math.inf
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the median seconds of each run, and its metric.

    A peer that takes `max_slowdown` times as long as the fastest peer in the first round is not run again.
    """
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    values, limit = {}, math.inf
    for _ in range(rounds):
        for name, run in runs.items():
            if name == "lmppl" or not seconds[name] or seconds[name][0] <= limit:
                seconds[name].append(measure_seconds(lambda name=name, run=run: values.update({name: run()})))
        peer_seconds = [times[0] for name, times in seconds.items() if name != "lmppl"]
        limit = max_slowdown * min(peer_seconds, default=math.inf)
    return {name: statistics.median(times) for name, times in seconds.items()}, values


def check_agreement(work: str, lmppl_result: float, peer_result: float, tolerance: float) -> float:
    relative_error = abs(peer_result - lmppl_result) / abs(peer_result)
    if not relative_error <= tolerance:
        sys.exit(f"{work}: lmppl gives {lmppl_result}, against {peer_result}.")
    return relative_error


def find_fastest[T](create_run: Callable[[T], Run], batches: Sequence[T]) -> T:
    """Return the setting at which a peer is fastest in the better of two runs, among those that fit in memory."""
    seconds: dict[T, float] = {}
    for batch in [*batches, *batches] if len(batches) > 1 else ():
        try:
            seconds[batch] = min(measure_seconds(create_run(batch)), seconds.get(batch, math.inf))
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
    return min(seconds, key=lambda batch: seconds[batch], default=batches[0])


def print_header(*names: str) -> None:
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def run_command(arguments: Sequence[object]) -> tuple[str, float]:
    """Run a whole command. Returns its output and its peak memory in MB."""
    argument_strings = list(map(str, arguments))
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    measured = [sys.executable, "-S", "-c", _MEASURE, *argument_strings]
    process = subprocess.run(measured, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
    if process.returncode:
        sys.exit(f"{process.stderr}{' '.join(argument_strings)} failed.")
    output, _, kilobytes = process.stdout.rpartition("\n")
    return output, int(kilobytes) / 1024


def run_lmppl_command(*arguments: object) -> tuple[str, float]:
    return run_command([sys.executable, "-m", "lmppl", *arguments])


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    """Restrict this process, and those that it starts, to `count` cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
