"""Ctrl-C ends a run in the middle of a batch, and keeps the finished batches.

Each batch here is endless, so a test needs no time limit to show that the run did not wait for it.
"""

import signal
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import psutil
import pytest
import tiny
import torch

import lmppl
from lmppl.utils import host

TIMEOUT_SECONDS = 120  # so that a failure is not a hang
# The command, with a bigram whose third batch is a native call that takes hours.
BLOCKING_CLI_SCRIPT = """
import hashlib, os
from lmppl.cli import launch
from lmppl.models.ngram.scorer import NgramScorer
from lmppl.storage import journal

def score_until_blocked(scorer, chunk):
    (scores,) = score(scorer, chunk)
    yield scores[:10]
    yield scores[10:20]
    os.write(1, b"blocked\\n")
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1, 6400)

score, NgramScorer.score, NgramScorer.is_resumable = NgramScorer.score, score_until_blocked, True
journal.COMMIT_SECONDS = float("inf")
launch()
"""


@pytest.fixture
def send_interrupt_and_loop():
    """Return a function that raises one KeyboardInterrupt in the main thread, and then never returns.

    It repeats the signal, because Python defers one that arrives just before the main thread blocks on a lock.
    """
    handled_counts, is_handled = count(), False

    def raise_interrupt_once(*_):
        nonlocal is_handled
        is_handled = True
        if next(handled_counts) == 0:
            raise KeyboardInterrupt

    def run_loop():
        while True:
            if not is_handled:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            torch.ones(8).sum()

    previous_handler = signal.signal(signal.SIGINT, raise_interrupt_once)
    yield run_loop
    signal.signal(signal.SIGINT, previous_handler)


def test_map_in_threads_interrupts_running_calls_and_cancels_queued_ones(
    monkeypatch, send_interrupt_and_loop
):
    monkeypatch.setattr(host, "THREAD_COUNT", 1)
    started_indices, all_submitted = [], threading.Event()

    def iter_indices():
        yield from range(3)
        all_submitted.set()

    def run_call(index):
        started_indices.append(index)
        all_submitted.wait()
        send_interrupt_and_loop()

    with pytest.raises(KeyboardInterrupt):
        list(host.map_in_threads(run_call, iter_indices()))
    assert started_indices == [0]


def test_a_batch_on_a_worker_thread_is_interrupted(checkpoint, monkeypatch, send_interrupt_and_loop):
    from lmppl.models.neural.engine import scheduler
    from lmppl.models.neural.session import TorchSession

    scorer, launch_counts = lmppl.load(checkpoint), count()
    expected = lmppl.evaluate(scorer, tiny.SENTENCES).log_likelihood

    def launch_endless_batch(*arguments):
        assert threading.current_thread() is not threading.main_thread()
        if next(launch_counts) == 0:
            send_interrupt_and_loop()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TorchSession, "_launch_batch", launch_endless_batch)
        # A thread count other than torch's puts even a single worker on a thread of its own.
        patch.setattr(scheduler, "get_usable_thread_count", lambda: torch.get_num_threads() + 1)
        lmppl.evaluate(scorer, tiny.SENTENCES)
    assert lmppl.evaluate(scorer, tiny.SENTENCES).log_likelihood == pytest.approx(expected)


@pytest.mark.select_if(sys.platform == "linux")  # the workers inherit the patch by fork
@pytest.mark.parametrize("worker_count", [1, 2])
def test_the_command_exits_during_a_native_call(saved, tmp_path, worker_count):
    lmppl.train("ngram:2", [tiny.TRAIN], model := tmp_path / "2.lmppl", tokenizer="byte")
    arguments = ["score", saved("a.txt", tiny.TEST), "-m", model, "--workers", str(worker_count)]
    command = [sys.executable, "-c", BLOCKING_CLI_SCRIPT, *arguments, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            for _ in range(worker_count):
                assert process.stdout.readline() == b"blocked\n"
            workers = psutil.Process(process.pid).children()
            for target in (process, *workers):  # as a terminal does
                target.send_signal(signal.SIGINT)
            # The pipes close only when the workers have exited too.
            assert process.communicate(timeout=TIMEOUT_SECONDS) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 130
    assert not list((tmp_path / "out").glob("*/**/.*"))  # temporary files
    if worker_count == 1:
        (journal_path,) = (tmp_path / "out").glob("work/*/*.npz")
        assert len(np.load(journal_path)["log_probs"]) == 20


def test_a_forced_exit_leaves_no_temporary_directory_or_semaphore(tmp_path):
    script = """
import signal, sys, tempfile, threading, loky
from lmppl.utils.interrupts import start_interrupt_watchdog
start_interrupt_watchdog()
directory, lock = tempfile.TemporaryDirectory(dir=sys.argv[1]), loky.backend.get_context("loky").Lock()
signal.signal(signal.SIGINT, lambda *_: None)  # as if a library had swallowed the KeyboardInterrupt
signal.raise_signal(signal.SIGINT)
threading.Event().wait()
"""
    process = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert (process.returncode, process.stderr, list(tmp_path.iterdir())) == (130, b"", [])
