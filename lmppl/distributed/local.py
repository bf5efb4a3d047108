"""The default launcher, which runs every task in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lmppl.distributed.base import Launcher, TaskFunction, TaskMapper
from lmppl.models.base import Scorer


class LocalLauncher(Launcher):
    is_multiprocess = False

    def count_workers(self, scorer: Scorer | None) -> int:
        return 1

    def should_dispatch(self, task_count: int) -> bool:
        return False  # the driver streams a shard's chunks as it scores them, and need not read them back

    @contextmanager
    def start_workers(self, function: TaskFunction, scorer: Scorer | None) -> Iterator[TaskMapper]:
        yield partial(map, function)
