"""Run Python scripts in processes that a server forks after it has imported torch and transformers.

Those imports take several seconds, which a test would otherwise spend for each process that it starts.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

CLI_SCRIPT = "from lmppl.cli import main\nmain()"

gc.set_threshold(200_000)  # as in the command; the server imports this module first

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        __name__,
        "lmppl.cli.output",
        "lmppl.models.neural.loading.checkpoint_scorer",
        "torch.distributed.run",
        "transformers.models.llama.modeling_llama",
        "transformers.trainer",
    ]
)


def _run_script(directory, arguments, environment, worker_count):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv = [str(directory / "script.py"), *arguments]
    if worker_count is None:
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        # A forked worker would inherit torchrun's handler, which a new process does not.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        options = ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
        sys.modules["torch.distributed.run"].main([*options, f"--nproc-per-node={worker_count}", *sys.argv])


@contextmanager
def start_script(script, *arguments, worker_count=None):
    """Yield the process of `script`, or with `worker_count` that of torchrun, which runs it.

    On exit, wait for the process, and set its `stdout` and `stderr` to what it wrote.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / "script.py").write_text(script)
        process = _context.Process(
            target=_run_script, args=(directory, list(map(str, arguments)), dict(os.environ), worker_count)
        )
        process.start()
        try:
            yield process
            process.join()
        finally:
            process.kill()
        process.stdout, process.stderr = ((directory / name).read_text() for name in ("stdout", "stderr"))


def run_script(script, *arguments, worker_count=None):
    with start_script(script, *arguments, worker_count=worker_count) as process:
        return process
