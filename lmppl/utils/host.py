"""CPU counts, thread pools, and tuning of the allocator and the garbage collector."""

import ctypes
import gc
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any

import numpy as np

from lmppl.utils.interrupts import InterruptibleThreadPool

CGROUP = Path("/sys/fs/cgroup")
GC_THRESHOLD = 100_000  # net allocations of container objects between collections; more than one chunk makes


def count_cores() -> int:
    """Return the number of cores in the process's affinity mask, limited by its cgroup quota.

    `loky.cpu_count` does the same, but importing loky takes 23 ms, about 6% of a small baseline's command.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            if quota > 0:
                return min(cores, math.ceil(quota / period))
    return cores


CPU_COUNT = count_cores()
THREAD_COUNT = min(CPU_COUNT, 8)  # more threads contend for memory bandwidth and the GIL


def set_thread_count(count: int) -> None:
    """Limit this process's thread pools to `count` threads. Call it before torch is imported."""
    global THREAD_COUNT
    THREAD_COUNT = max(1, min(THREAD_COUNT, count))
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(max(1, count))


def prefetch_items[T](items: Iterator[T], count: int) -> Iterator[T]:
    """Yield `items` through a buffer of `count`. If advancing `items` submits a task, that many are in flight."""
    pending = deque(islice(items, count))
    while pending:
        yield pending.popleft()
        pending.extend(islice(items, 1))


def map_in_threads[T](
    function: Callable[..., T], *iterables: Iterable[Any], prefetch_count: int = 0
) -> Iterator[T]:
    """Map in order on a thread pool, at most `prefetch_count` items ahead. NumPy and Arrow release the GIL."""
    calls = zip(*iterables, strict=False)
    first = list(islice(calls, 2))
    if len(first) < 2:
        yield from starmap(function, first)
        return
    with InterruptibleThreadPool(THREAD_COUNT) as pool:
        futures = (pool.submit(function, *arguments) for arguments in chain(first, calls))
        yield from map(Future.result, prefetch_items(futures, 1 + (prefetch_count or 4 * THREAD_COUNT)))


def run_in_background[T](function: Callable[..., T], *arguments: Any) -> Callable[[], T]:
    """Start a call on a new thread, or defer it if there is one core. Return a function that gets its result."""
    if THREAD_COUNT == 1:
        return partial(function, *arguments)
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future.result


def has_unlimited_address_space() -> bool:
    """Return True if untouched mappings cost nothing: there is no `ulimit -v` and no strict overcommit."""
    try:
        import resource

        strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
        limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        return not strict and all(limit == resource.RLIM_INFINITY for limit in limits)
    except (ImportError, OSError):  # not Linux
        return False


def raise_malloc_trim_threshold() -> None:
    """Allocate and free a 31 MB block, so that glibc retains freed memory.

    glibc's trim threshold is twice the largest freed block under 32 MB. Retained memory saves temporary arrays
    their page faults, which take 8% of the time of GPT-2.
    """
    np.empty(31 << 20, np.uint8)


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Run the cyclic garbage collector less often in this context, by raising its threshold to `GC_THRESHOLD`.

    The records of a chunk are freed by reference counting. At the default threshold they first reach the oldest
    generation and trigger full collections, each of which holds the GIL for 0.2 s once torch is imported.
    """
    threshold = gc.get_threshold()[0]
    if not 0 < threshold < GC_THRESHOLD:  # collection is disabled, or another thread has raised the threshold
        yield
        return
    gc.set_threshold(GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(threshold)


def trim_heap() -> None:
    """Return glibc's free memory to the OS. The next model is memory-mapped, so it cannot reuse the heap."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
