"""A checkpoint whose weights are cached loads with few requests, and with all its files."""

import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest

import lmppl
from lmppl.utils.hub import Repository

NAME = "EleutherAI/pythia-14m"


@pytest.fixture(scope="module")
def cached_snapshot():
    """Return the snapshot directory in the user's cache."""
    lmppl.load(NAME)
    return Repository.from_model_name(NAME).require_file("config.json").parent


@pytest.fixture
def snapshot(cached_snapshot, tmp_path, monkeypatch):
    """Return the snapshot directory in a copy of the cache."""
    cache_copy = shutil.copytree(cached_snapshot.parents[1], tmp_path / cached_snapshot.parents[1].name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return cache_copy / "snapshots" / cached_snapshot.name


def test_an_uncached_small_file_is_downloaded_before_going_offline(snapshot):
    (snapshot / "tokenizer_config.json").unlink()
    repo = Repository.from_model_name(NAME)
    assert repo.download_options["local_files_only"] and (snapshot / "tokenizer_config.json").exists()
    assert repo.find_file("adapter_config.json") is None


@pytest.mark.parametrize(
    "files", [None, {"model-2.safetensors": 9}, {"model.safetensors": 9, "generations.json": 10**9}]
)
def test_a_failed_listing_or_a_large_file_keeps_the_repository_online(snapshot, files):
    listing = files and [SimpleNamespace(path=path, size=size) for path, size in files.items()]
    with (
        mock.patch.object(huggingface_hub.HfApi, "list_repo_tree", side_effect=[listing or OSError]),
        mock.patch.object(
            Repository, "require_file", autospec=True, side_effect=Repository.require_file
        ) as fetch,
    ):
        assert not Repository.from_model_name(NAME).offline
    assert fetch.call_count == 1  # for the config


def test_a_huge_timeout_does_not_make_the_hub_unreachable(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 2_000_000_000)
    assert not Repository.parse(NAME).offline
