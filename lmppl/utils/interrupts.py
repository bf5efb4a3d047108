"""End a run promptly on Ctrl-C.

Python raises KeyboardInterrupt only in the main thread, and only between two calls into native code. The thread pool
here passes it on to worker threads. The watchdog ends a command whose native call does not return in time.
"""

import _thread
import ctypes
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

INTERRUPT_EXIT_STATUS = 128 + signal.SIGINT
GRACE_SECONDS = 1.0  # for the main thread to exit by itself
CLEANUP_TIMEOUT_SECONDS = 0.5
_SHOW_CURSOR = b"\x1b[?25h\n"
_exit_callbacks: dict[object, Callable[[], object]] = {}


def iter_error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and then each exception that caused it or that it replaced."""
    seen_ids = set()
    while error is not None and id(error) not in seen_ids:
        yield error
        seen_ids.add(id(error))
        error = error.__cause__ or error.__context__


class InterruptibleThreadPool(ThreadPoolExecutor):
    """If it is shut down during a KeyboardInterrupt, queued calls are canceled and running ones are interrupted."""

    def __init__(self, max_workers: int, thread_name_prefix: str = "") -> None:
        super().__init__(max_workers, thread_name_prefix)
        self._busy_thread_ids: set[int] = set()
        self._busy_lock = threading.Lock()

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(self._run_call, function, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if any(isinstance(error, KeyboardInterrupt) for error in iter_error_chain(sys.exception())):
            self._interrupt_calls()
        try:
            super().shutdown(wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self._interrupt_calls()
            raise

    def _interrupt_calls(self) -> None:
        super().shutdown(wait=False, cancel_futures=True)
        with self._busy_lock:
            while self._busy_thread_ids:
                _set_async_exception(self._busy_thread_ids.pop(), ctypes.py_object(KeyboardInterrupt))

    def _run_call[T](self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        thread_id = threading.get_ident()
        try:
            self._busy_thread_ids.add(thread_id)
            return function(*args, **kwargs)
        finally:
            with self._busy_lock:
                self._busy_thread_ids.discard(thread_id)
                _set_async_exception(thread_id, None)  # a late one would be raised in the executor's own code


def _set_async_exception(thread_id: int, exception_type: Any) -> None:
    """Raise an exception in a thread when its current native call returns. None clears a pending one."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), exception_type)


@contextmanager
def call_on_forced_exit(callback: Callable[[], object]) -> Iterator[None]:
    """Have the watchdog call `callback`, on another thread, if it ends the process within this context."""
    _exit_callbacks[key := object()] = callback
    try:
        yield
    finally:
        del _exit_callbacks[key]


def start_interrupt_watchdog() -> None:
    """End this process `GRACE_SECONDS` after a SIGINT, unless it has exited by then. Call it on the main thread."""
    if os.name != "posix":
        return
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    # Python's C-level handler writes each signal's number here, even while the main thread is in native code.
    signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    # This thread holds no lock while it waits, so it is safe to fork. `threading` does not count it.
    _thread.start_new_thread(_exit_after_interrupt, (read_descriptor,))


def _exit_after_interrupt(read_descriptor: int) -> None:
    while signal.SIGINT not in os.read(read_descriptor, 64):
        pass
    time.sleep(GRACE_SECONDS)
    try:
        cleanup_thread = threading.Thread(target=_run_exit_callbacks, daemon=True)
        cleanup_thread.start()
        cleanup_thread.join(CLEANUP_TIMEOUT_SECONDS)
    finally:
        os._exit(INTERRUPT_EXIT_STATUS)


def _run_exit_callbacks() -> None:
    if os.isatty(2):  # a progress bar hides the cursor
        os.write(2, _SHOW_CURSOR)
    for callback in [*_exit_callbacks.copy().values(), _run_finalizers, sys.stdout.flush]:
        with suppress(Exception):
            callback()


def _run_finalizers() -> None:
    """Remove temporary directories and the semaphores of a process pool, as a normal exit does."""
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
    if multiprocessing_util := sys.modules.get("multiprocessing.util"):
        multiprocessing_util._run_finalizers(0)  # those with a lower priority would wait for threads
