"""With the cache, lm-eval's index of tasks equals the one that it builds alone."""

from unittest import mock

import pytest
import yaml

pytest.importorskip("lm_eval")

from lm_eval.tasks import TaskManager

from lmppl.integrations.lm_eval import task_cache


@pytest.fixture(autouse=True)
def task_directories(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(task_cache, "TASK_DIRECTORY", tmp_path / "tasks")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    saved("tasks/quiz/_template", "num_fewshot: 5\nprocess_docs: !function utils.process\ntag: quizzes")
    saved("tasks/quiz/easy.yaml", "include: _template\ntask: easy")
    saved("tasks/quiz/hard.yaml", "include: _template\ntask: hard\nnum_fewshot: 0")
    saved("tasks-of-user/custom.yaml", "task: custom")


def build_index(directory):
    paths = [directory / "tasks", directory / "tasks-of-user"]
    return TaskManager(include_path=paths, include_defaults=False).task_index


def build_cached_index(directory):
    """Return the index, and the number of files that were parsed for it."""
    with task_cache.cache_task_configs(), mock.patch("yaml.load", wraps=yaml.load) as load:
        return build_index(directory), load.call_count


def test_a_second_run_parses_only_the_users_tasks(tmp_path):
    expected = build_index(tmp_path)
    assert set(expected) == {"easy", "hard", "quizzes", "custom"}
    assert build_cached_index(tmp_path) == (expected, 5)
    assert build_cached_index(tmp_path) == (expected, 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tasks/quiz/_template", "num_fewshot: 3"),
        ("tasks/quiz/easy.yaml", "task: renamed"),
        ("tasks/added.yaml", "task: added"),
        ("tasks-of-user/custom.yaml", "task: easy"),
    ],
)
def test_a_changed_file_is_parsed_again(saved, tmp_path, name, content):
    previous, _ = build_cached_index(tmp_path)
    saved(name, content)
    assert build_cached_index(tmp_path)[0] == build_index(tmp_path) != previous


def test_a_corrupt_cache_is_replaced(tmp_path):
    expected, _ = build_cached_index(tmp_path)
    (cache_path,) = (tmp_path / "cache/lmppl").iterdir()
    cache_path.write_bytes(cache_path.read_bytes()[:50])
    assert build_cached_index(tmp_path) == (expected, 5)
    assert build_cached_index(tmp_path) == (expected, 1)


def test_an_unwritable_cache_only_causes_misses(saved, tmp_path):
    saved("cache", "a file where the directory would be")
    assert [build_cached_index(tmp_path) for _ in range(2)] == [(build_index(tmp_path), 5)] * 2
