"""The key-value store that torchrun provides to its worker processes."""

from datetime import timedelta
from typing import Any

import torch.distributed as distributed

STORE_TIMEOUT = timedelta(days=30)  # a task may run long, and torchrun itself detects a dead process
StoreClosed = distributed.DistNetworkError


def open_store() -> tuple[Any, int, int]:
    """Return the store, this process's rank and the world size."""
    store, rank, world_size = next(distributed.rendezvous("env://", timeout=STORE_TIMEOUT))
    store.set_timeout(STORE_TIMEOUT)
    return distributed.PrefixStore("lmppl", store), rank, world_size
