"""The command-line entry point, which maps exceptions to exit codes."""

import atexit
import gc
import logging
import os
import sys
from functools import partial

from lmppl.cli.commands import app
from lmppl.errors import InputError, LmpplError, RegressionError, summarize_error
from lmppl.reporting.escaping import escape_control_characters
from lmppl.utils.interrupts import INTERRUPT_EXIT_STATUS, start_interrupt_watchdog


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(record.getMessage())


def launch() -> None:
    """Run `main` and exit without interpreter finalization.

    Importing torch creates millions of long-lived objects. Traversing them in the garbage collector and freeing
    them at exit would add a third to a short run.
    """
    status = 1
    gc.set_threshold(200_000)
    start_interrupt_watchdog()
    atexit.register(lambda: os._exit(status))  # registered first, so it runs after all other handlers
    try:
        main()
        status = 0
    except SystemExit as exit_request:
        status = int(exit_request.code or 0)


def main() -> None:
    """Run the command. Exit with 0 on success, 2 for bad usage or input, 3 for a regression, or else 1."""
    _configure_logging()
    try:
        try:
            _run_command()
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # stdout is flushed again at exit
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPT_EXIT_STATUS)
    except Exception as error:
        if os.environ.get("LMPPL_DEBUG"):
            raise
        is_expected = isinstance(error, LmpplError | OSError)
        summary = f"{type(error).__name__}: {summarize_error(error)} (LMPPL_DEBUG=1 shows the traceback)"
        for line in str(error).split("\n") if is_expected else [summary]:
            print(f"lmppl: {escape_control_characters(line)}", file=sys.stderr)
        sys.exit(3 if isinstance(error, RegressionError) else 2 if isinstance(error, InputError) else 1)


def _run_command() -> None:
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        app(prog_name="lmppl")
        return
    from lmppl.distributed.torchrun import run_driver_or_worker

    run_driver_or_worker(partial(app, prog_name="lmppl"))


def _configure_logging() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # transformers imports torchao if it is installed, which logs warnings.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("TQDM_DISABLE", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logging.getLogger("lmppl").handlers = [handler]
    logging.getLogger("lmppl").propagate = False
