"""Run tasks on torchrun's processes. Rank 0 publishes tasks in torchrun's store, and every rank claims some.

The store survives a restart. Each round of tasks has a unique name, so keys of a failed attempt can't collide.
"""

import os
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from lmppl.distributed.base import Launcher, TaskFunction, TaskMapper, task_function_cache
from lmppl.errors import InputError
from lmppl.models.base import Scorer
from lmppl.utils.host import CPU_COUNT, set_thread_count

SLICE_BYTES = 1 << 22  # the store rejects values over 8 MB
POLL_SECONDS = 0.05
IDLE, FINISHED = "idle", "finished"  # special round names


class TorchrunLauncher(Launcher):
    def __init__(self, store: Any, world_size: int) -> None:
        self.store, self.world_size = store, world_size

    def count_workers(self, scorer: Scorer | None) -> int:
        return self.world_size

    @contextmanager
    def start_workers(self, function: TaskFunction, scorer: Scorer | None) -> Iterator[TaskMapper]:
        name = self._put_object(function)

        def map_tasks(tasks: Sequence[Any]) -> Iterator[Any]:
            self.store.set("round", round_name := self._put_object((name, tasks)))
            for index in range(len(tasks)):
                key = f"{round_name}/outcome/{index}"
                while not self.store.check([key]):
                    if not self._run_next_task(round_name, tasks, lambda: function):
                        break
                has_failed, outcome = pickle.loads(self.store.get(key))
                if has_failed:
                    raise outcome
                yield outcome

        try:
            yield map_tasks
        finally:
            self.store.set("round", IDLE)

    def serve_tasks(self) -> None:
        """Claim and run tasks until rank 0 has finished."""
        exhausted_round, name, tasks = IDLE, "", []
        loaded_round = None
        while (round_name := self.store.get("round").decode()) != FINISHED:
            if round_name in (IDLE, exhausted_round):
                time.sleep(POLL_SECONDS)
                continue
            if round_name != loaded_round:
                loaded_round, (name, tasks) = round_name, self._get_object(round_name)
            get_function = partial(task_function_cache.get_or_load, name, partial(self._get_object, name))
            if not self._run_next_task(round_name, tasks, get_function):
                exhausted_round = round_name

    def _run_next_task(
        self, round_name: str, tasks: Sequence[Any], get_function: Callable[[], TaskFunction]
    ) -> bool:
        """Run the next unclaimed task. Return False if there is none."""
        if (index := self.store.add(f"{round_name}/claimed", 1) - 1) >= len(tasks):
            return False
        try:
            outcome = False, get_function()(tasks[index])
        except Exception as error:
            outcome = True, error
        self.store.set(f"{round_name}/outcome/{index}", pickle.dumps(outcome))
        return True

    def _put_object(self, value: Any) -> str:
        import cloudpickle

        name, data = uuid.uuid4().hex, cloudpickle.dumps(value)
        for start in range(0, len(data), SLICE_BYTES):
            self.store.set(f"{name}/{start}", data[start : start + SLICE_BYTES])
        self.store.set(name, str(len(data)))
        return name

    def _get_object(self, name: str) -> Any:
        starts = range(0, int(self.store.get(name)), SLICE_BYTES)
        return pickle.loads(b"".join(self.store.get(f"{name}/{start}") for start in starts))


active_launcher: ContextVar[TorchrunLauncher] = ContextVar("active_launcher")


def run_driver_or_worker(command: Callable[[], None]) -> None:
    """Run `command` on rank 0, and serve its tasks on the other ranks."""
    if os.environ.get("OMP_NUM_THREADS") == "1":  # torchrun's default would leave most cores idle
        set_thread_count(CPU_COUNT // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    from lmppl.models.neural.rendezvous import StoreClosed, open_store

    store, rank, world_size = open_store()
    launcher = TorchrunLauncher(store, world_size)
    if rank:
        with suppress(StoreClosed):  # the node that hosts the store has exited
            launcher.serve_tasks()
        return
    store.set("round", IDLE)
    active_launcher.set(launcher)
    try:
        command()
    except (SystemExit, InputError):  # after any other error, the workers wait for a restart
        store.set("round", FINISHED)
        raise
