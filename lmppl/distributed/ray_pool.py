"""A pool of Ray actors that grows with its task queue, and runs a task again if its actor or its node is lost.

A task is assigned only to an actor that has started. So an actor that Ray can't schedule delays no task, and is
the autoscaler's signal to add a node.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import ray

from lmppl.distributed.base import MAX_ATTEMPTS
from lmppl.errors import LmpplError, summarize_error

POLL_SECONDS = 0.05
RESIZE_SECONDS = 1.0  # between queries of the cluster's size
IDLE_TIMEOUT_SECONDS = 30.0  # then an actor releases its resources, and its loaded model with them


@dataclass
class _QueuedTask:
    task: Any
    future: Future[Any] = field(default_factory=Future)
    attempt_count: int = 0


class ActorPool:
    """A dispatcher thread makes all Ray calls, so actors stay busy while the caller processes results."""

    def __init__(self, create_actor: Callable[[], Any], get_max_actor_count: Callable[[], int]) -> None:
        """`create_actor` returns the handle of a new actor with a `run_task` method."""
        self._create_actor, self._get_max_actor_count = create_actor, get_max_actor_count
        self._queue: deque[_QueuedTask] = deque()
        # The keys are the object references that signal that an actor has started, or has finished its task.
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, tuple[Any, _QueuedTask]] = {}
        self._idle: deque[tuple[Any, float]] = deque()  # with the time of each actor's last result
        self._start_failure_count = 0  # since an actor last started
        self._max_actor_count, self._next_resize_time = 0, 0.0
        self._closed = threading.Event()
        self._executor = ThreadPoolExecutor(1, "lmppl-ray-dispatcher")
        self._dispatcher = self._executor.submit(self._dispatch_tasks)

    def map_tasks(self, tasks: Sequence[Any]) -> Iterator[Any]:
        queued_tasks = deque(map(_QueuedTask, tasks))
        self._queue.extend(queued_tasks)
        while queued_tasks:
            future = queued_tasks.popleft().future
            wait([future, self._dispatcher], return_when=FIRST_COMPLETED)
            yield (future if future.done() else self._dispatcher).result()

    def close(self) -> None:
        """Stop dispatching, and kill all actors."""
        self._closed.set()
        self._executor.shutdown()

    def _dispatch_tasks(self) -> None:
        try:
            while not self._closed.is_set():
                while self._queue and self._idle:
                    (actor, _), queued = self._idle.pop(), self._queue.popleft()
                    self._running[actor.run_task.remote(queued.task)] = actor, queued
                self._resize_pool()
                self._collect_events()
        finally:
            actors = [actor for actor, _ in (*self._running.values(), *self._idle)]
            for actor in (*actors, *self._starting.values()):
                ray.kill(actor)

    def _resize_pool(self) -> None:
        if (now := time.monotonic()) >= self._next_resize_time:
            self._max_actor_count, self._next_resize_time = self._get_max_actor_count(), now + RESIZE_SECONDS
        started_count = len(self._running) + len(self._idle)
        while len(self._starting) < min(len(self._queue), self._max_actor_count - started_count):
            actor = self._create_actor()
            self._starting[actor.__ray_ready__.remote()] = actor
        while self._starting and not self._queue:
            ray.kill(self._starting.popitem()[1])
        while self._idle and now - self._idle[0][1] > IDLE_TIMEOUT_SECONDS:
            ray.kill(self._idle.popleft()[0])

    def _collect_events(self) -> None:
        """Wait up to `POLL_SECONDS` for an actor to start or to finish its task."""
        if not (object_refs := [*self._running, *self._starting]):
            self._closed.wait(POLL_SECONDS)
            return
        for object_ref in ray.wait(object_refs, timeout=POLL_SECONDS)[0]:
            if object_ref in self._starting:
                self._finish_start(object_ref, self._starting.pop(object_ref))
            else:
                self._finish_task(object_ref, *self._running.pop(object_ref))

    def _finish_start(self, object_ref: Any, actor: Any) -> None:
        try:
            ray.get(object_ref)
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            self._start_failure_count += 1
            if self._start_failure_count >= MAX_ATTEMPTS * (1 + len(self._starting)):
                raise LmpplError(
                    f"Ray can't start a worker ({summarize_error(error)}). "
                    "Check that every node has this version of lmppl."
                ) from None
        else:
            self._start_failure_count = 0
            self._idle.append((actor, time.monotonic()))

    def _finish_task(self, object_ref: Any, actor: Any, queued: _QueuedTask) -> None:
        try:
            queued.future.set_result(ray.get(object_ref))
        except ray.exceptions.RayTaskError as error:
            queued.future.set_exception(error.cause)
        except ray.exceptions.RayError as error:
            ray.kill(actor)  # it may be only unreachable
            self._retry_task(queued, error)
            return
        self._idle.append((actor, time.monotonic()))

    def _retry_task(self, queued: _QueuedTask, error: Exception) -> None:
        queued.attempt_count += 1
        if queued.attempt_count < MAX_ATTEMPTS:
            self._queue.appendleft(queued)
            return
        queued.future.set_exception(
            LmpplError(
                f"A Ray task lost its worker {MAX_ATTEMPTS} times ({summarize_error(error)}). "
                "Check the nodes' memory, and run it again to resume."
            )
        )
