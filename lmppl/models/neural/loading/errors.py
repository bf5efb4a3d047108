"""Run a library's loader quietly, and report its failure in one line."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from lmppl.errors import InputError, create_missing_package_error, summarize_error

_LOADING_LOCK = threading.RLock()  # transformers changes process-wide settings while it loads


@contextmanager
def translate_load_errors(name: str, error_type: type[InputError]) -> Iterator[None]:
    """Suppress the libraries' logs and progress bars, and convert their exceptions to a one-line `error_type`."""
    logging = transformers.utils.logging
    _LOADING_LOCK.acquire()
    verbosity = logging.get_verbosity()
    previous_tqdm_hook = logging.set_tqdm_hook(_create_disabled_progress_bar)
    logging.set_verbosity_error()
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except ImportError as error:
        if error.name == "peft":
            raise error_type(str(create_missing_package_error(f"Loading {name}", "peft"))) from error
        raise error_type(
            f"Loading {name} needs a package that is not installed: {summarize_error(error)}"
        ) from error
    except Exception as error:  # each architecture and file format raises different types
        if "trust_remote_code" in str(error) and "custom code" in str(error):
            raise error_type(f"{name} has custom code. If you trust it, add --trust-remote-code.") from None
        raise error_type(f"Can't load {name}: {summarize_error(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(previous_tqdm_hook)
        _LOADING_LOCK.release()


def _create_disabled_progress_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Avoid tqdm, which even when disabled creates a semaphore. Python warns of that after a killed run."""
    return transformers.utils.logging.EmptyTqdm(*args, **kwargs)
