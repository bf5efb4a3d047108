"""Inter-op parallelism on a CPU: each worker thread runs whole batches on its partition of the cores.

The small operators between a model's matmuls parallelize poorly, so two concurrent batches are faster than two
consecutive batches on twice the cores.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from lmppl.utils.host import CPU_COUNT
from lmppl.utils.interrupts import InterruptibleThreadPool

MAX_INTER_OP_THREADS = 8  # Each thread holds the GIL between torch operators, so more than 8 contend for it.
SERIAL_FRACTION = 0.08  # of a batch's work, which more intra-op threads do not accelerate
_THREAD_COUNT_LOCK = threading.Lock()  # held while torch's default thread count is that of a worker
_IMPORT_PID = os.getpid()


def get_usable_thread_count() -> int:
    """Return torch's thread count, limited to the cores available to this process."""
    with _THREAD_COUNT_LOCK:
        return min(torch.get_num_threads(), CPU_COUNT)


def get_intra_op_thread_count() -> int:
    """Return the intra-op threads per worker when every worker has a batch."""
    return max(1, get_usable_thread_count() // MAX_INTER_OP_THREADS)


def reset_threads_after_fork() -> None:
    """Use one thread in a forked child, which would otherwise deadlock waiting for its parent's OpenMP threads."""
    if os.getpid() != _IMPORT_PID and torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def choose_parallel_batch_count(token_counts: Sequence[int], thread_count: int) -> int:
    """Return how many leading batches to run concurrently, given that each waits for the largest."""

    def estimate_throughput(worker_count: int) -> float:
        threads_per_batch = thread_count // worker_count
        return (
            sum(token_counts[:worker_count])
            / max(token_counts[:worker_count])
            * threads_per_batch
            / (1 + SERIAL_FRACTION * (threads_per_batch - 1))
        )

    return max(range(1, min(len(token_counts), thread_count) + 1), key=estimate_throughput)


class BatchThreadPool:
    """Run functions on `worker_count` inter-op threads that share `thread_count` intra-op threads.

    A single worker with all of torch's threads runs on the calling thread.
    """

    def __init__(self, worker_count: int, thread_count: int) -> None:
        self.worker_count = worker_count
        self._executor: ThreadPoolExecutor | None = None
        if worker_count > 1 or thread_count != torch.get_num_threads():
            self._executor = _create_executor(
                [
                    thread_count // worker_count + (index < thread_count % worker_count)
                    for index in range(worker_count)
                ]
            )

    def submit[T](self, function: Callable[..., T], *args: Any) -> Future[T]:
        if self._executor:
            return self._executor.submit(function, *args)
        future: Future[T] = Future()
        future.set_result(function(*args))
        return future

    def close(self, cancel: bool = False) -> None:
        """Wait for all submitted calls, or with `cancel` only for those that have started."""
        if self._executor:
            self._executor.shutdown(cancel_futures=cancel)


def run_on_batch_thread[T](function: Callable[[], T]) -> T:
    """Call `function` with the intra-op thread count that a batch will have."""
    pool = BatchThreadPool(1, get_intra_op_thread_count())
    try:
        return pool.submit(function).result()
    finally:
        pool.close()


def _create_executor(intra_op_counts: list[int]) -> ThreadPoolExecutor:
    """Create one worker for each element of `intra_op_counts`, with that many torch threads."""
    executor = InterruptibleThreadPool(len(intra_op_counts), "lmppl-batch")
    barrier = threading.Barrier(len(intra_op_counts))

    def initialize_thread(thread_count: int) -> None:
        barrier.wait()  # so that each call runs on a different worker
        # Otherwise the thread's first torch call would reset its count to the default.
        torch.get_num_threads()
        torch.set_num_threads(thread_count)

    with _THREAD_COUNT_LOCK:
        saved_thread_count = torch.get_num_threads()
        try:
            wait([executor.submit(initialize_thread, thread_count) for thread_count in intra_op_counts])
        finally:
            barrier.abort()
            # Each worker has also overwritten the default for new threads.
            torch.set_num_threads(saved_thread_count)
    return executor
