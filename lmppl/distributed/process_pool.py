"""Run tasks in a pool of processes on this machine."""

import gc
import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import loky
from loky.backend.utils import kill_process_tree

from lmppl.config.settings import Settings
from lmppl.distributed.base import (
    MAX_ATTEMPTS,
    Launcher,
    TaskFunction,
    TaskMapper,
    prefetch_tasks,
    task_function_cache,
)
from lmppl.errors import LmpplError, summarize_error
from lmppl.models.base import Scorer
from lmppl.utils.host import CPU_COUNT, set_thread_count

THREAD_EXIT_TIMEOUT = 0.05  # seconds
PARENT_POLL_SECONDS = 0.1

_load_function: Callable[[], TaskFunction]  # set in each worker


class ProcessPoolLauncher(Launcher):
    """A baseline is loaded once, and forked. Any other model loads in each worker, which is a new process.

    A process with several threads is never forked: the child would inherit the locks that the other threads hold.
    Such a process starts a fork server, which loads the baseline and forks the workers.
    """

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count

    def count_workers(self, scorer: Scorer | None) -> int:
        return self.worker_count

    def start_workers(
        self, function: TaskFunction, scorer: Scorer | None
    ) -> AbstractContextManager[TaskMapper]:
        if _supports_fork(scorer) and not _is_single_threaded():
            return _open_fork_server(function, scorer, self.worker_count)
        return _open_pool(function, scorer, self.worker_count)


def _supports_fork(scorer: Scorer | None) -> bool:
    return sys.platform == "linux" and (scorer is None or scorer.is_fork_safe)


def _is_single_threaded() -> bool:
    """Return True if no other Python thread runs. Wait briefly for those of a pool that has just shut down."""
    deadline = time.monotonic() + THREAD_EXIT_TIMEOUT
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    return threading.active_count() == 1


@contextmanager
def _open_pool(function: TaskFunction, scorer: Scorer | None, worker_count: int) -> Iterator[TaskMapper]:
    if scorer and _supports_fork(scorer):
        with scorer.open_session(scorer.settings or Settings(), None):  # load it, for the workers to share
            pass
    executors: list[Any] = []

    def map_tasks(tasks: Sequence[Any]) -> Iterator[Any]:
        finished_count = attempt_count = 0
        while finished_count < len(tasks):
            if not executors:  # the first `submit` starts the workers
                should_fork = _supports_fork(scorer) and _is_single_threaded()
                executors.append(_create_executor(function, worker_count, should_fork))
            try:
                futures = map(partial(executors[0].submit, _run_task), tasks[finished_count:])
                for future in prefetch_tasks(futures, worker_count):
                    yield future.result()
                    finished_count, attempt_count = finished_count + 1, 0
            except BrokenExecutor:
                if (attempt_count := attempt_count + 1) == MAX_ATTEMPTS:
                    raise LmpplError(
                        f"A worker died {attempt_count} times, possibly out of memory. Use fewer --workers."
                    ) from None
                executors.pop().shutdown(kill_workers=True)

    try:
        yield map_tasks
    finally:  # the workers have no unsaved state, and a clean exit takes a second to unload torch
        for executor in executors:
            executor.shutdown(kill_workers=True)


def _create_executor(function: TaskFunction, worker_count: int, should_fork: bool) -> Any:
    context: Any
    if should_fork:
        context, load_function = multiprocessing.get_context("fork"), lambda: function
    else:  # unlike `spawn`, loky does not run the caller's script again
        context = loky.backend.get_context("loky")
        load_function = partial(pickle.loads, cloudpickle.dumps(function))
    rank_queue = context.SimpleQueue()
    rank_queue.put(0)
    return loky.ProcessPoolExecutor(
        worker_count,
        context=context,
        initializer=_initialize_worker,
        initargs=(load_function, rank_queue, worker_count, os.getpid()),
    )


@contextmanager
def _open_fork_server(
    function: TaskFunction, scorer: Scorer | None, worker_count: int
) -> Iterator[TaskMapper]:
    """Run `_open_pool` in a new process, and relay its tasks and results.

    If that process can't recreate `scorer`, as when it was fitted on an iterator, the tasks run in this one.
    """
    context = loky.backend.get_context("loky")
    connection, server_connection = context.Pipe()
    server = context.Process(target=_serve_tasks, args=(server_connection, worker_count, os.getpid()))

    def receive_result() -> Any:
        try:
            error, result = connection.recv()
        except (EOFError, ConnectionError):
            raise LmpplError(
                "The fork server of the workers died, possibly out of memory. Run without --workers."
            ) from None
        if error:
            raise error
        return result

    def map_tasks(tasks: Sequence[Any]) -> Iterator[Any]:
        with suppress(ConnectionError):  # `receive_result` reports it
            connection.send(tasks)
        for _ in tasks:
            yield receive_result()

    with connection, ExitStack() as stack:
        with server_connection:
            server.start()
        stack.callback(kill_process_tree, server)
        task_mapper: TaskMapper = map_tasks
        try:
            # In one pickle, so that `function` refers to this `scorer`.
            connection.send_bytes(cloudpickle.dumps((function, scorer)))
            receive_result()
        except Exception as error:  # if the model is invalid, the first task raises that again
            logging.getLogger("lmppl").warning(
                "Running without workers: this process has several threads, so it can't fork, and a new process "
                "could not load the model (%s).",
                summarize_error(error),
            )
            task_mapper = partial(map, function)
        yield task_mapper


def _serve_tasks(connection: Connection, worker_count: int, parent_pid: int) -> None:
    """Serve tasks over `connection`. Send `(error, result)` once the model is loaded, and then for each task."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills it
    # A timer instead of a thread, which would prevent the fork. The workers do not inherit it.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent_pid or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, PARENT_POLL_SECONDS, PARENT_POLL_SECONDS)
    try:
        function, scorer = connection.recv()
        with _open_pool(function, scorer, worker_count) as map_tasks:
            connection.send((None, None))
            while True:
                for result in map_tasks(connection.recv()):
                    connection.send_bytes(cloudpickle.dumps((None, result)))
    except Exception as error:
        with suppress(OSError):  # the parent has exited
            connection.send_bytes(cloudpickle.dumps((error, None)))


def _initialize_worker(
    load_function: Callable[[], TaskFunction], rank_queue: Any, worker_count: int, parent_pid: int
) -> None:
    global _load_function
    _load_function, rank = load_function, rank_queue.get()
    rank_queue.put(rank + 1)
    # These select its GPU.
    os.environ |= {"LOCAL_RANK": str(rank % worker_count), "LOCAL_WORLD_SIZE": str(worker_count)}
    set_thread_count(CPU_COUNT // worker_count)
    # loky replaces a worker whose memory has grown, as a memory-mapped model's does, and forks on a thread to do so.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    gc.set_threshold(200_000)  # as in the CLI process
    if "tokenizers" in sys.modules:  # a fork does not copy that library's threads
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent kills it
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()


def _exit_with_parent(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _run_task(task: Any) -> Any:
    return task_function_cache.get_or_load(str(os.getpid()), _load_function)(task)
