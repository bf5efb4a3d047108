"""Run tasks on a Ray cluster.

Each worker is an actor, which holds its GPU for its lifetime. Plain Ray tasks are unsuitable: a process that keeps a
model on one GPU can be assigned another GPU for its next task.
"""

import logging
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cloudpickle
import ray

from lmppl.distributed.base import Launcher, TaskFunction, TaskMapper
from lmppl.distributed.ray_pool import ActorPool
from lmppl.models.base import Scorer
from lmppl.utils.host import set_thread_count
from lmppl.utils.ray_cluster import NodeResources, get_node_resources

# The number of workers to divide a job for while the autoscaler has yet to add a node that can run one.
DEFAULT_WORKER_COUNT = 8
UPSCALING_FACTOR = 2  # actors requested per actor that fits the current nodes


@dataclass(frozen=True)
class WorkerSize:
    """The resources that each worker reserves, and how many such workers fit the current nodes."""

    cpu_count: int
    gpu_count: int
    capacity: int


def choose_worker_size(
    nodes: Sequence[NodeResources], uses_gpu: bool, worker_count: int | None
) -> WorkerSize:
    """Size the workers so that they can use every GPU, or else the most cores that `worker_count` allows."""
    if uses_gpu:
        gpu_nodes = [node for node in nodes if node.get("GPU", 0) >= 1]
        # Reserving more cores could leave GPUs idle on a node that the autoscaler adds later.
        has_core_per_gpu = all(node.get("CPU", 0) >= node["GPU"] for node in gpu_nodes)
        return WorkerSize(int(has_core_per_gpu), 1, sum(int(node["GPU"]) for node in gpu_nodes))
    node_cpu_counts = [int(node.get("CPU", 0)) for node in nodes]

    def count_slots(cpu_count: int) -> int:
        return sum(node_cpu_count // cpu_count for node_cpu_count in node_cpu_counts)

    cpu_count = 1
    while worker_count and count_slots(cpu_count + 1) >= worker_count:
        cpu_count += 1
    return WorkerSize(cpu_count, 0, count_slots(cpu_count))


class RayLauncher(Launcher):
    def __init__(self, worker_count: int | None) -> None:
        self.worker_count = worker_count

    def count_workers(self, scorer: Scorer | None) -> int:
        return self.worker_count or self._get_worker_size(scorer).capacity or DEFAULT_WORKER_COUNT

    def should_dispatch(self, task_count: int) -> bool:
        return task_count > 0  # the driver's machine may be unable to run the model

    @contextmanager
    def start_workers(self, function: TaskFunction, scorer: Scorer | None) -> Iterator[TaskMapper]:
        if not (initial_size := self._get_worker_size(scorer)).capacity:
            logging.getLogger("lmppl").warning(
                "No node of the Ray cluster has a %s. Waiting for one to be added.",
                "GPU" if initial_size.gpu_count else "CPU",
            )
        actor_class, working_directory = ray.remote(RayWorker), os.getcwd()
        function_ref = ray.put(cloudpickle.dumps(function))
        size = initial_size

        def get_max_actor_count() -> int:
            nonlocal size
            size = self._get_worker_size(scorer)
            return self.worker_count or max(1, UPSCALING_FACTOR * size.capacity)

        def create_actor() -> Any:
            actor_options = actor_class.options(num_cpus=size.cpu_count, num_gpus=size.gpu_count)
            return actor_options.remote(function_ref, working_directory, size)

        with closing(ActorPool(create_actor, get_max_actor_count)) as pool:
            yield pool.map_tasks

    def _get_worker_size(self, scorer: Scorer | None) -> WorkerSize:
        uses_gpu = bool(scorer and scorer.uses_gpu)
        return choose_worker_size(list(get_node_resources().values()), uses_gpu, self.worker_count)


class RayWorker:
    """The actor. It loads the function in its first task, so that the driver gets any error from loading."""

    def __init__(self, pickled_function: bytes, working_directory: str, size: WorkerSize) -> None:
        self._pickled_function = pickled_function
        with suppress(OSError):
            os.chdir(working_directory)  # a model may be named by a relative path
        if size.gpu_count:  # divide this node's cores among its GPUs
            node = get_node_resources()[ray.get_runtime_context().get_node_id()]
            set_thread_count(int(node.get("CPU", 0) // node["GPU"]))
        else:
            set_thread_count(size.cpu_count)

    @cached_property
    def _function(self) -> TaskFunction:
        return pickle.loads(self._pickled_function)

    def run_task(self, task: Any) -> Any:
        return self._function(task)
