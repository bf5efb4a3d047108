"""A real Ray cluster of several nodes on this machine, and a real S3 server.

Both probe outside hosts as they start, so `python3 scripts/start.py test-cluster` runs these tests in a network
namespace that has only loopback. Other runs do not collect them.
"""

# ruff: noqa: E402
import os
import socket

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Run `python3 scripts/start.py test-cluster`."
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:8333",
    "HF_HUB_OFFLINE": "1",
}

import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import ray
import s3fs
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray.cluster_utils import Cluster
from test_shards import RECORDS, assert_same

import lmppl
from lmppl.data import sharding
from lmppl.distributed.ray import choose_worker_size
from lmppl.utils.ray_cluster import has_gpu_nodes

TIMEOUT_SECONDS = 120  # so that a failure is not a hang
HEAD_CPU_COUNT = 2
# Linux kills a node when the thread that added it exits, so this thread outlives the tests.
SCENARIO_EXECUTOR = ThreadPoolExecutor(1)
SETTINGS = {"per": "document", "keep": "id"}


@pytest.fixture(autouse=True)
def small_shards():
    with mock.patch.object(sharding, "MIN_SHARD_BYTES", 2000):
        yield


@pytest.fixture
def data(saved):
    return saved("a.jsonl", "".join(json.dumps(record) + "\n" for record in RECORDS))


@pytest.fixture
def trigram(tmp_path):
    lmppl.train("ngram:3", [tiny.TRAIN], tmp_path / "3.lmppl", tokenizer="byte")
    return tmp_path / "3.lmppl"


@pytest.fixture(scope="module")
def head():
    arguments = {"num_cpus": HEAD_CPU_COUNT, "num_gpus": 0, "include_dashboard": False}
    arguments["_system_config"] = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(initialize_head=True, head_node_args=arguments)
    yield cluster
    cluster.shutdown()


@pytest.fixture
def cluster(head):
    """Yield a cluster that has only its head, which has no GPU."""
    yield head
    ray.shutdown()
    for node in list(head.worker_nodes):
        head.remove_node(node)


def wait_until(is_done):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := is_done()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def interrupt_main_thread():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def create_gated_scorer(directory, uses_gpu=False):
    """Return a scorer whose workers each write a file with their placement, and then wait for the file `open`."""
    directory.mkdir()

    def get_placement():
        context = ray.get_runtime_context()
        return {
            "pid": os.getpid(),
            "node_id": context.get_node_id(),
            "gpu_ids": context.get_accelerator_ids()["GPU"],
            "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "thread_count": os.environ["OMP_NUM_THREADS"],
        }

    class GatedScorer(lmppl.Scorer):  # a local class, so that cloudpickle serializes it by value
        tokenizer = lmppl.load("uniform", tokenizer="byte").tokenizer
        placement = None

        def identity(self):
            return {}

        def log_probs(self, inputs, targets):
            if os.getpid() != driver_pid:
                if self.placement is None:  # where a real model would be loaded
                    self.placement = get_placement()
                    (path := directory / str(os.getpid())).write_text(json.dumps(self.placement))
                    path.rename(path.with_suffix(".json"))
                assert get_placement() == self.placement
                while not (directory / "open").exists():
                    time.sleep(0.05)
            return -1 - (inputs[-len(targets) :] * 31 + targets) % 17 / 4

    scorer, driver_pid = GatedScorer(), os.getpid()
    scorer.uses_gpu = uses_gpu
    return scorer


def wait_for_placements(directory, count):
    wait_until(lambda: len(list(directory.glob("*.json"))) >= count)
    return [json.loads(path.read_text()) for path in directory.glob("*.json")]


def evaluate_while_running(scenario, scorer, directory, data, **settings):
    """Evaluate `scorer` while another thread runs `scenario` and then unblocks the workers."""

    def run_scenario():
        try:
            return scenario()
        except BaseException:
            interrupt_main_thread()  # which might otherwise wait forever for a node
            raise
        finally:
            (directory / "open").touch()

    result = None
    with suppress(KeyboardInterrupt):
        scenario_future = SCENARIO_EXECUTOR.submit(run_scenario)
        result = lmppl.evaluate(scorer, data, **settings)
    return result, scenario_future.result()


NODES = st.lists(st.fixed_dictionaries({"CPU": st.integers(0, 64), "GPU": st.integers(0, 8)}), max_size=4)


@given(NODES, st.none() | st.integers(1, 40))
def test_workers_fit_on_every_gpu_or_in_the_requested_number(nodes, worker_count):
    def count_placed_workers(size):
        placed_count = 0
        for node in map(dict, nodes):
            while node["CPU"] >= size.cpu_count and node["GPU"] >= size.gpu_count:
                node["CPU"], node["GPU"] = node["CPU"] - size.cpu_count, node["GPU"] - size.gpu_count
                placed_count += 1
        return placed_count

    gpu_size, cpu_size = (choose_worker_size(nodes, uses_gpu, worker_count) for uses_gpu in (True, False))
    assert count_placed_workers(gpu_size) == gpu_size.capacity == sum(node["GPU"] for node in nodes)
    core_count = sum(node["CPU"] for node in nodes)
    assert count_placed_workers(cpu_size) == cpu_size.capacity >= min(worker_count or core_count, core_count)


def test_results_and_errors_equal_those_of_one_process(cluster, checkpoint, trigram, data, saved, tmp_path):
    for worker_count in (None, 1):
        actual = lmppl.evaluate(trigram, data, ray=cluster.address, workers=worker_count, **SETTINGS)
        assert_same(actual, lmppl.evaluate(trigram, data, **SETTINGS))
    ray.init(cluster.address)  # from here on, lmppl reuses this connection
    actual = lmppl.evaluate(checkpoint, data, ray=cluster.address, join=" ")
    assert_same(actual, lmppl.evaluate(checkpoint, data, join=" "), rel=1e-6)
    for name, address in (("local", None), ("ray", cluster.address)):
        lmppl.filter(trigram, data, tmp_path / name, lowest=0.5, ray=address)
    assert (tmp_path / "local/a.jsonl").read_text() == (tmp_path / "ray/a.jsonl").read_text()
    invalid_data = saved("b.jsonl", data.read_text() + "{\n")
    with pytest.raises(lmppl.InputError, match=f"line {len(RECORDS) + 1}: invalid JSON"):
        lmppl.evaluate(trigram, invalid_data, ray=cluster.address)
    assert ray.is_initialized()


def test_the_result_is_the_same_after_losing_a_worker_and_a_node(cluster, data, tmp_path):
    node, scorer = cluster.add_node(num_cpus=1), create_gated_scorer(directory := tmp_path / "workers")

    def inject_failures():
        placements = wait_for_placements(directory, HEAD_CPU_COUNT + 1)  # each is in the middle of a task
        os.kill(next(p["pid"] for p in placements if p["node_id"] != node.node_id), signal.SIGKILL)
        wait_for_placements(directory, len(placements) + 1)
        cluster.remove_node(node, allow_graceful=False)

    # The driver would itself score a shard that no worker had finished.
    with mock.patch("lmppl.pipeline.shard_runner.ShardRunner.score_shard") as score_in_driver:
        actual, _ = evaluate_while_running(
            inject_failures, scorer, directory, data, ray=cluster.address, **SETTINGS
        )
    score_in_driver.assert_not_called()
    assert_same(actual, lmppl.evaluate(scorer, data, **SETTINGS))


def test_a_task_that_always_kills_its_worker_stops_the_run(cluster):
    class CrashingScorer(lmppl.Scorer):
        tokenizer = lmppl.load("uniform", tokenizer="byte").tokenizer

        def log_probs(self, inputs, targets):
            os._exit(1)

    with pytest.raises(lmppl.LmpplError, match="lost its worker 4 times"):
        lmppl.evaluate(CrashingScorer(), ["Rain"], ray=cluster.address)


def test_every_gpu_is_used_as_nodes_scale_up_from_zero(cluster, data, tmp_path, caplog):
    ray.init(cluster.address)
    scorer = create_gated_scorer(directory := tmp_path / "workers", uses_gpu=True)

    def has_gpu_demand():
        """Return True if the autoscaler would see a request for a GPU."""
        from ray.autoscaler.v2.sdk import get_cluster_resource_state
        from ray.experimental.internal_kv import internal_kv_get_gcs_client

        requests = get_cluster_resource_state(internal_kv_get_gcs_client()).pending_resource_requests
        return any(entry.request.resources_bundle.get("GPU") for entry in requests)

    def add_nodes_on_demand():
        for cpu_count, gpu_count, expected_count in ((8, 4, 4), (1, 1, 5)):
            wait_until(has_gpu_demand)
            with mock.patch("ray._private.utils.set_sigterm_handler"):  # which needs the main thread
                cluster.add_node(num_cpus=cpu_count, num_gpus=gpu_count)
            placements = wait_for_placements(directory, expected_count)
        return placements

    actual, placements = evaluate_while_running(
        add_nodes_on_demand, scorer, directory, data, ray=cluster.address, **SETTINGS
    )
    assert_same(actual, lmppl.evaluate(scorer, data, **SETTINGS))
    assert sorted((p["thread_count"], p["gpu_ids"], p["visible_devices"]) for p in placements) == [
        ("1", ["0"], "0"),
        *(("2", [gpu_id], gpu_id) for gpu_id in "0123"),
    ]
    assert len(list(directory.glob("*.json"))) == 5  # so each GPU loaded the model once
    assert "No node of the Ray cluster has a GPU" in caplog.text
    wait_until(lambda: ray.available_resources().get("GPU") == 5)


def test_an_interrupt_releases_the_cluster(cluster, data, tmp_path):
    ray.init(cluster.address)
    scorer = create_gated_scorer(directory := tmp_path / "workers")

    def interrupt_driver():
        wait_for_placements(directory, HEAD_CPU_COUNT)
        interrupt_main_thread()

    threading.Thread(target=interrupt_driver).start()
    with pytest.raises(KeyboardInterrupt):
        lmppl.evaluate(scorer, data, ray=cluster.address)
    wait_until(lambda: ray.available_resources().get("CPU") == HEAD_CPU_COUNT)


@pytest.mark.select_if(not torch.cuda.is_available())
def test_a_driver_without_a_gpu_chooses_those_of_the_cluster(cluster, checkpoint):
    from ray import _raylet
    from ray.core.generated.autoscaler_pb2 import ClusterConfig
    from ray.experimental import internal_kv

    ray.init(cluster.address)
    assert not lmppl.load(checkpoint, ray=cluster.address).uses_gpu
    assert lmppl.load(checkpoint, ray=cluster.address, device="cuda").uses_gpu

    # An autoscaler publishes its node types under this key.
    key, namespace = _raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, _raylet.GCS_AUTOSCALER_STATE_NAMESPACE
    config = ClusterConfig(node_group_configs=[{"resources": {"GPU": 4}, "max_count": 2}])
    internal_kv._internal_kv_put(key, config.SerializeToString(), namespace=namespace)
    assert has_gpu_nodes(cluster.address)
    internal_kv._internal_kv_del(key, namespace=namespace)

    cluster.add_node(num_cpus=1, num_gpus=1)
    assert not lmppl.load(checkpoint, ray=cluster.address, device="cpu").uses_gpu
    # The GPU is only logical, so the worker that holds it must not fall back to its CPU silently.
    with pytest.raises(lmppl.InputError, match=r"finds 0 CUDA devices\. Use --device cpu"):
        lmppl.evaluate(checkpoint, ["Rain"], ray=cluster.address)


@pytest.fixture
def s3(tmp_path):
    options = [
        "-s3",
        "-ip=127.0.0.1",
        f"-dir={tmp_path}",
        "-master.volumeSizeLimitMB=16",
        "-master.telemetry=false",
    ]
    with subprocess.Popen(["weed", "server", *options], stderr=subprocess.DEVNULL, cwd=tmp_path) as server:

        def is_listening():
            assert server.poll() is None
            with socket.socket() as connection:
                return connection.connect_ex(("127.0.0.1", 8333)) == 0

        try:
            wait_until(is_listening)
            yield s3fs.S3FileSystem()
        finally:
            server.kill()


def test_s3_is_read_in_shards_and_written(s3, trigram, data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    s3.mkdir("bucket")
    for name in ("a.jsonl", "more/b.jsonl"):
        s3.put_file(str(data), f"bucket/in/{name}")

    expected = lmppl.evaluate(trigram, RECORDS * 2)
    for workers in (1, 2):
        actual = lmppl.evaluate(trigram, "s3://bucket/in", workers=workers, output=tmp_path / str(workers))
        assert actual.signature == expected.signature
        assert actual.log_likelihood == pytest.approx(expected.log_likelihood)
        lmppl.filter(trigram, "s3://bucket/in", "s3://bucket/out", max_perplexity=6, workers=workers)
    lmppl.filter(trigram, data, tmp_path / "local", max_perplexity=6)
    s3.invalidate_cache()
    assert s3.cat_file("bucket/out/more/b.jsonl") == (tmp_path / "local/a.jsonl").read_bytes() != b""

    s3.pipe_file("bucket/in/more/b.jsonl", b'{"text": "Rain"}')
    assert lmppl.evaluate(trigram, "s3://bucket/in", output=tmp_path / "1").documents == len(RECORDS) + 1
    with pytest.raises(lmppl.InputError, match="is an input"):
        lmppl.filter(trigram, "s3://bucket/in/*.jsonl", "s3://bucket/in")
    with pytest.raises(lmppl.InputError, match=r"Can't reach .* \(not found\)"):
        lmppl.evaluate(trigram, "s3://bucket/absent.jsonl")
