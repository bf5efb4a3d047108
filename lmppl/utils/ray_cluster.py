"""Connect to a Ray cluster and query its resources. Importing this module imports Ray."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lmppl.errors import InputError, create_missing_package_error, summarize_error

try:
    import ray
except ImportError:
    if sys.version_info >= (3, 15):
        raise InputError(
            "--ray needs Ray, which has no build for this Python. Run `pip install ray` under Python 3.14."
        ) from None
    raise create_missing_package_error("--ray", "ray") from None

NodeResources = dict[str, float]  # the totals of one node, such as {"CPU": 16.0, "GPU": 4.0}


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to `address`, or reuse the caller's connection and leave it open."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({summarize_error(error)}). Check --ray."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def get_node_resources() -> dict[str, NodeResources]:
    """Return the resources of each live node, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def has_gpu_nodes(address: str) -> bool:
    """Return True if the cluster has a node with a GPU, or if its autoscaler can add one."""
    with connect_to_cluster(address):
        if any(resources.get("GPU", 0) >= 1 for resources in get_node_resources().values()):
            return True
        try:  # Ray has no public API for the autoscaler's node types
            from ray._private.state import state

            return bool((state.get_max_resources_from_cluster_config() or {}).get("GPU"))
        except Exception:  # such as under Ray Client. `--device cuda` does not depend on this.
            return False
