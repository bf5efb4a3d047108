"""The launcher interface. A launcher maps a function over tasks, which are opaque to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from lmppl.models.base import Scorer
from lmppl.utils.host import prefetch_items

TaskFunction = Callable[[Any], Any]
# Like `map(function, tasks)`: yields results in order, and raises the function's exceptions.
TaskMapper = Callable[[Sequence[Any]], Iterator[Any]]

MAX_ATTEMPTS = 4  # per task whose worker dies
QUEUED_TASKS_PER_WORKER = 64  # enough to keep all workers busy while the driver waits for the oldest task


class Launcher(ABC):
    is_multiprocess = True

    def should_dispatch(self, task_count: int) -> bool:
        """Return True if `task_count` tasks should run on the workers instead of in the driver."""
        return task_count > 1

    @abstractmethod
    def count_workers(self, scorer: Scorer | None) -> int:
        """Return the number of concurrent tasks if each needs `scorer`."""

    @abstractmethod
    def start_workers(
        self, function: TaskFunction, scorer: Scorer | None
    ) -> AbstractContextManager[TaskMapper]:
        """Start workers for `function`. Each caches it, and so its model, between tasks."""


def prefetch_tasks[T](submitted: Iterator[T], worker_count: int) -> Iterator[T]:
    """Yield each task's handle while keeping `QUEUED_TASKS_PER_WORKER` tasks per worker submitted."""
    return prefetch_items(submitted, QUEUED_TASKS_PER_WORKER * worker_count)


class TaskFunctionCache:
    """A worker's current function. The previous one is freed first, so two models are never in memory."""

    def __init__(self) -> None:
        self._key: str | None = None
        self._function: TaskFunction | None = None

    def get_or_load(self, key: str, load: Callable[[], TaskFunction]) -> TaskFunction:
        if key != self._key or self._function is None:
            self._function = None
            self._key, self._function = key, load()
        return self._function


task_function_cache = TaskFunctionCache()
