"""Keep a device busy: batch sequences, launch ahead and collect results in order, for any type of model."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from lmppl.errors import LmpplError
from lmppl.models.neural.engine.batches import Batch, BatchPlan, TokenBudget
from lmppl.models.neural.engine.devices import is_out_of_memory
from lmppl.models.neural.engine.thread_pool import (
    MAX_INTER_OP_THREADS,
    BatchThreadPool,
    choose_parallel_batch_count,
    get_usable_thread_count,
)

MIN_WORKER_TOKENS = 192  # with fewer, a worker is bound by reading the weights
MIN_BALANCE_RATIO = 0.85  # minimum ratio of the smallest to the largest concurrent batch
GPU_PREFETCH_COUNT = 3  # enough queued work for the host to read, plan and aggregate a chunk meanwhile

HostOutputs = dict[str, np.ndarray]
WaitFunction = Callable[[], HostOutputs]
LaunchFunction = Callable[[Batch], WaitFunction]  # computes a batch, or on a GPU only enqueues it
LaunchFuture = Future[tuple[Batch, WaitFunction] | None]


@dataclass
class _Request:
    """The batches of one `submit` call."""

    plans: Iterator[BatchPlan]
    launch: LaunchFunction


class BatchScheduler:
    def __init__(
        self, device: torch.device, budget: TokenBudget, get_max_workers: Callable[[int], int]
    ) -> None:
        """`get_max_workers(token_count)` returns how many batches of that size may run concurrently."""
        self.device, self.budget, self._get_max_workers = device, budget, get_max_workers
        self._thread_count = get_usable_thread_count() if device.type == "cpu" else torch.get_num_threads()
        self._thread_pool = BatchThreadPool(1, self._thread_count)
        self._requests: deque[_Request] = deque()
        self._pending: deque[tuple[_Request, BatchPlan]] = deque()
        self._launched: deque[tuple[_Request, BatchPlan, LaunchFuture]] = deque()

    def submit(
        self, plans: Iterable[BatchPlan], launch: LaunchFunction
    ) -> Iterator[tuple[Batch, HostOutputs]]:
        """Return an iterator over the results of `plans`, to be consumed after those of earlier calls.

        These batches are launched while the earlier results are consumed, so the device does not idle in between.
        """
        self._requests.append(request := _Request(iter(plans), launch))
        if self.device.type == "cuda":  # it works while the caller tokenizes the next chunk
            self._launch_ahead()
        return self._collect_results(request)

    def run_immediately(
        self, plan: BatchPlan, launch: LaunchFunction, budget: TokenBudget | None = None
    ) -> Iterator[tuple[Batch, HostOutputs]]:
        """Rerun the sequences of `plan`, bypassing the queue, and yield their results."""
        for part in plan.split_by_budget(budget or self.budget):
            yield from self._wait_for_batch(part, launch, self._thread_pool.submit(_try_launch, launch, part))

    def close(self) -> None:
        self._thread_pool.close(cancel=True)

    def _collect_results(self, request: _Request) -> Iterator[tuple[Batch, HostOutputs]]:
        while True:
            self._launch_ahead()
            if not self._launched or self._launched[0][0] is not request:
                return
            _, plan, future = self._launched.popleft()
            yield from self._wait_for_batch(plan, request.launch, future)

    def _launch_ahead(self) -> None:
        while len(self._launched) <= self._get_prefetch_count():
            if not (token_counts := self._prefetch_token_counts()):
                return
            worker_count = max(1, self._get_max_workers(token_counts[0]))
            # Balance the workers' token counts, so that none finishes long before another.
            concurrent = token_counts[:worker_count]
            has_similar_sizes = min(concurrent) >= MIN_BALANCE_RATIO * max(concurrent)
            is_balanced = len(concurrent) == worker_count and has_similar_sizes
            if not (is_balanced or self._split_next_batch(worker_count)):
                worker_count = choose_parallel_batch_count(concurrent, self._thread_count)
            if worker_count != self._thread_pool.worker_count:
                self._thread_pool.close()
                self._thread_pool = BatchThreadPool(worker_count, self._thread_count)
            for _ in range(worker_count):
                request, plan = self._pending.popleft()
                # The budget may have shrunk since the plan was made.
                for part in plan.split_by_budget(self.budget) if self.budget.is_strict else [plan]:
                    self._launched.append(
                        (request, part, self._thread_pool.submit(_try_launch, request.launch, part))
                    )

    def _get_prefetch_count(self) -> int:
        """Return the batches to keep queued. A CPU needs one for each worker, and none for the calling thread."""
        if self.device.type == "cuda":
            return GPU_PREFETCH_COUNT
        return self._thread_pool.worker_count if self._thread_pool.worker_count > 1 else 0

    def _split_next_batch(self, worker_count: int) -> bool:
        """Split the next batch into `worker_count` balanced parts. Return False if it is too small."""
        request, plan = self._pending[0]
        is_large = plan.token_count >= worker_count * MIN_WORKER_TOKENS
        if not (is_large and (parts := plan.divide_evenly(worker_count))):
            return False
        self._pending.popleft()
        self._pending.extendleft((request, part) for part in parts)
        return True

    def _prefetch_token_counts(self) -> list[int]:
        """Fill `_pending` with one batch per possible worker, and return their token counts."""
        max_pending = min(MAX_INTER_OP_THREADS, self._thread_count) if self.device.type == "cpu" else 1
        while self._requests and len(self._pending) < max_pending:
            request = self._requests[0]
            self._pending.extend(
                (request, plan) for plan in islice(request.plans, max_pending - len(self._pending))
            )
            if len(self._pending) < max_pending:
                self._requests.popleft()
        return [plan.token_count for _, plan in self._pending]

    def _wait_for_batch(
        self, plan: BatchPlan, launch: LaunchFunction, future: LaunchFuture
    ) -> Iterator[tuple[Batch, HostOutputs]]:
        if launched := future.result():
            batch, wait = launched
            yield batch, wait()
            return
        if len(plan) == 1:
            raise LmpplError(
                f"{self.device} has too little memory for one window of {plan.token_count:,} tokens. "
                "Use a smaller --window, or --precision bfloat16."
            )
        self.budget.shrink_to(plan.token_count // 2)
        torch.cuda.empty_cache()
        yield from self.run_immediately(plan, launch)


def _try_launch(launch: LaunchFunction, plan: BatchPlan) -> tuple[Batch, WaitFunction] | None:
    """Return None if out of memory. The exception references the batch's tensors, so drop it before a retry."""
    batch = plan.build_batch()
    try:
        return batch, launch(batch)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None
