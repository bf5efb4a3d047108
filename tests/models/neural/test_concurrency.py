"""Concurrent threads and processes give the same results as a serial run."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, pairwise
from unittest import mock

import pytest
import reference
import tiny
import torch
from architectures import ARCHITECTURES, TEXTS
from hypothesis import given
from hypothesis import strategies as st
from preloaded import start_script

import lmppl
from lmppl.models.neural.engine import thread_pool
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.padding import partition_sequences
from lmppl.utils import host

pytestmark = pytest.mark.usefixtures("tuned")
PICKLING_TEXTS = ["A river <|endoftext|> is text.", *tiny.SENTENCES[:3]]


# The last two keep state in their modules.
@pytest.mark.parametrize("model_type", ["gpt2", "phi3", "recurrent_gemma"])
@pytest.mark.parametrize("shared", ["scorer", "model", "checkpoint"])
def test_four_threads_give_the_serial_results(tmp_path, model_type, shared):
    model = tiny.create_model(model_type, **ARCHITECTURES[model_type][0])
    expected = [
        sum(reference.score_texts(model, tiny.create_tokenizer(), [text], window=48)) for text in TEXTS[:8]
    ]
    source = tiny.save_checkpoint(tmp_path, model) if shared == "checkpoint" else model
    tokenizer, flags = tiny.create_tokenizer(), torch.backends.mkldnn.matmul.fp32_precision
    source = model if shared == "model" else lmppl.load(source, tokenizer=tokenizer)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(
            lambda text: lmppl.evaluate(source, [text], tokenizer=tokenizer, window=48), TEXTS[:8] * 2
        )
        assert [result.log_likelihood for result in results] == pytest.approx(expected * 2, rel=1e-5)
    assert sum(reference.score_texts(model, tokenizer, TEXTS[:1], window=48)) == pytest.approx(expected[0])
    assert torch.backends.mkldnn.matmul.fp32_precision == flags


@pytest.fixture
def set_cpu_limits():
    """Yield a function that sets torch's thread count and the number of cores available to the process."""
    before = torch.get_num_threads()
    with mock.patch.object(thread_pool, "CPU_COUNT", 1):

        def set_limits(threads, cores):
            torch.set_num_threads(threads)
            thread_pool.CPU_COUNT = cores

        yield set_limits
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("threads", "cores", "max_workers", "threads_per_worker"),
    [(1, 4, 1, 1), (3, 3, 3, 1), (4, 2, 2, 1), (16, 16, 8, 2)],
)
def test_workers_share_the_usable_cores_and_preserve_torchs_thread_count(
    set_cpu_limits, threads, cores, max_workers, threads_per_worker
):
    model, texts, calls = tiny.create_model(), [tiny.TRAIN[:3500]], []
    expected = reference.score_texts(model, tiny.create_tokenizer(), texts, window=32)
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer(), window=32, batch_tokens=64)
    score = ModelRunner.run_lm_head
    lmppl.evaluate(scorer, ["The checks run on the calling thread."])

    def record_thread(*args):
        calls.append((threading.current_thread(), torch.get_num_threads()))
        return score(*args)

    set_cpu_limits(threads, cores)
    with mock.patch.object(ModelRunner, "run_lm_head", record_thread):
        assert tiny.compute_token_scores(scorer, texts) == pytest.approx(expected, abs=2e-4)
    first = calls[: 2 * max_workers]
    assert {count for _, count in first} == {threads_per_worker}
    assert min(2, max_workers) <= len({thread for thread, _ in first}) <= max_workers
    assert max(count for _, count in calls) <= min(threads, cores)
    with ThreadPoolExecutor(1) as new_thread:
        assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == threads
    assert not any(thread.name.startswith("lmppl-batch") for thread in threading.enumerate())


@pytest.mark.parametrize(
    ("sizes", "threads", "count"),
    [
        ([1024], 64, 1),
        ([1024, 1024], 2, 2),
        ([1024, 100], 2, 1),
        ([1024] * 8, 64, 8),
        ([1024, 1024, 1024, 40], 12, 3),
    ],
)
def test_the_last_batches_run_concurrently_only_if_their_sizes_are_similar(sizes, threads, count):
    assert thread_pool.choose_parallel_batch_count(sizes, threads) == count


@given(st.lists(st.integers(1, 60), min_size=4, max_size=12), st.integers(1, 4))
def test_the_partition_minimizes_the_largest_padded_batch(lengths, count):
    sequences = [range(length) for length in sorted(lengths, reverse=True)]
    parts = partition_sequences(sequences, count)
    assert (len(parts), [sequence for part in parts for sequence in part]) == (count, sequences)
    assert max(len(part) * len(part[0]) for part in parts) == min(
        max(
            (end - start) * len(sequences[start])
            for start, end in pairwise([0, *split_indices, len(sequences)])
        )
        for split_indices in combinations(range(1, len(sequences)), count - 1)
    )


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert host.count_cores() == cores


@pytest.mark.parametrize("by_name", [True, False])
def test_a_used_scorer_can_be_pickled(checkpoint, by_name):
    options = {"window": 8} | ({} if by_name else {"tokenizer": tiny.create_tokenizer()})
    scorer = lmppl.load(checkpoint if by_name else tiny.create_model(), **options)
    result = lmppl.evaluate(scorer, PICKLING_TEXTS)
    pickled = pickle.dumps(scorer)
    restored_result = lmppl.evaluate(pickle.loads(pickled), PICKLING_TEXTS)
    assert (restored_result.log_likelihood, restored_result.signature) == (
        pytest.approx(result.log_likelihood),
        result.signature,
    )
    assert (len(pickled) < 2000) == by_name  # a checkpoint is pickled without its weights


FORKED_MAP_SCRIPT = """
import os, sys, datasets, lmppl
from lmppl.models.neural.engine import thread_pool
thread_pool._IMPORT_PID = os.getpid()  # as in a new interpreter, so that this process starts OpenMP's threads
scorer, texts = lmppl.load(sys.argv[1]), [f"River {n} is deep. " * 40 for n in range(6)]
rows = lmppl.evaluate(scorer, texts, per="document").rows
score = lambda record: {"score": lmppl.evaluate(scorer, [record["text"]]).log_likelihood}
mapped = datasets.Dataset.from_dict({"text": texts}).map(score, num_proc=2)
print(max(abs(row["log_likelihood"] / score - 1) for row, score in zip(rows, mapped["score"], strict=True)))
"""


def test_a_used_scorer_works_in_forked_workers(checkpoint):
    with start_script(FORKED_MAP_SCRIPT, checkpoint) as process:
        process.join(timeout=200)
        process.kill()
    assert process.exitcode == 0, process.stderr
    assert float(process.stdout) < 1e-5
