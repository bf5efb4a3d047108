"""Seconds from Ctrl-C until a command and all its workers have exited. The target is two."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.timing import print_row

HEADER = ("work", "exit status", "longest seconds after Ctrl-C")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=Path, required=True, help="a megabyte or more, for the neural model")
    parser.add_argument("--words", type=Path, required=True, help="several hundred megabytes, for a 5-gram")
    parser.add_argument("--model", default="openai-community/gpt2")


def run(args: argparse.Namespace) -> None:
    neural = ["score", args.text, "-m", args.model, "--batch-tokens", 16384]
    ngram = ["score", args.words, "-m", "ngram:5", "--train"]
    # The CPU seconds after which each command is in its main phase, and its arguments.
    cases = {
        "a neural model, in a batch of 16,384 tokens": (14, neural),
        "the same, with two workers": (28, [*neural, "--workers", 2]),
        "fitting a 5-gram": (4, [*ngram, args.words]),
        "scoring with a 5-gram and two workers": (4, [*ngram, args.text, "--workers", 2]),
    }
    for work, (cpu_seconds, arguments) in cases.items():
        outcomes = [interrupt_command(arguments, cpu_seconds + 2 * index) for index in range(args.rounds)]
        statuses = ", ".join(sorted({str(status) for status, _ in outcomes}))
        print_row(work, statuses, f"{max(seconds for _, seconds in outcomes):.2f}")


def interrupt_command(arguments: list[object], cpu_seconds: float) -> tuple[int, float]:
    """Send SIGINT to the process group once it has used `cpu_seconds`. Return the status and the seconds to exit."""
    with tempfile.TemporaryDirectory() as output_directory:
        process = subprocess.Popen(
            [sys.executable, "-m", "lmppl", *map(str, arguments), "-o", output_directory],
            stdout=subprocess.PIPE,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        while process.poll() is None and _get_cpu_seconds(process.pid) < cpu_seconds:
            time.sleep(0.05)
        start_time = time.perf_counter()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGINT)
        process.communicate()  # the workers hold the pipe too
        return process.returncode, time.perf_counter() - start_time


def _get_cpu_seconds(pid: int) -> float:
    try:
        driver = psutil.Process(pid)
        return sum(sum(process.cpu_times()[:2]) for process in (driver, *driver.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0.0
