"""Workers are never forked from a process that has several threads."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

import lmppl
from lmppl.distributed.process_pool import ProcessPoolLauncher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


@pytest.fixture(autouse=True)
def reject_fork(second_thread):
    with mock.patch("os.fork", side_effect=AssertionError("forked with several threads")):
        yield


def test_filter_runs_on_several_threads_at_once(saved, tmp_path):
    saved("data/a.jsonl", '{"text": "the cat"}')
    data = saved("data/b.jsonl", '{"text": "cat the"}').parent
    scorer = lmppl.load("ngram:2", train=["the cat"])
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(
            lambda name: lmppl.filter(scorer, data, tmp_path / name, lowest=0.5, workers=2), "xy"
        )
    assert [result.kept for result in results] == [1, 1]


def test_the_fork_server_relays_results_and_errors_and_then_exits():
    def run_task(task):
        if task == "fail":
            raise lmppl.InputError("bad task")
        return task, os.getppid()

    with ProcessPoolLauncher(2).start_workers(run_task, None) as map_tasks:
        assert list(map_tasks([])) == []
        tasks, parent_pids = zip(*map_tasks([1, 2, 3]), strict=True)
        (server_pid,) = set(parent_pids)
        assert (tasks, psutil.Process(server_pid).ppid()) == ((1, 2, 3), os.getpid())
        with pytest.raises(lmppl.InputError, match="bad task"):
            list(map_tasks([4, "fail"]))
    assert not psutil.pid_exists(server_pid)


def test_a_model_that_no_other_process_can_load_runs_in_this_one(saved, caplog):
    saved("data/a.txt", "the cat")
    data = saved("data/b.txt", "cat the").parent
    scorer = lmppl.load("ngram:2", train=(text for text in ["the cat"]))
    assert lmppl.evaluate(scorer, data, workers=2).perplexity == lmppl.evaluate(scorer, data).perplexity
    assert "Running without workers" in caplog.text
