"""A run replaces or removes only what lmppl wrote, and rejects an input that changes."""

import errno
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmppl
from lmppl.filtering import staging
from lmppl.filtering.writer import FileWriter
from lmppl.pipeline.shard_runner import ShardRunner

GOOD, BAD = '{"text": "the cat sat"}\n', '{"text": "sat the the"}\n'  # of one size


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lmppl.train("ngram:2", ["the cat sat"] * 3, path := tmp_path_factory.mktemp("model") / "model.lmppl")
    return path


class Storage:
    """A local directory or a URL. memory:// reports no version of its files, and file:// does."""

    def __init__(self, root):
        self.root = root
        self.filesystem, self.path = fsspec.url_to_fs(root, auto_mkdir=True)

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def write_file(self, name, text):
        with self.filesystem.open(f"{self.path}/{name}", "wb") as file:
            file.write(text.encode())

    def read_files(self, directory):
        prefix = f"{self.path}/{directory}/"
        paths = (path for path in self.filesystem.find(prefix) if ".lmppl" not in path)
        return {path.removeprefix(prefix): self.filesystem.cat_file(path).decode() for path in paths}


@pytest.fixture(params=["", "file://", "memory://"])
def storage(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Storage(f"{request.param}{tmp_path}")


def test_the_directory_contains_only_the_last_runs_output(model, storage):
    for name in ("first/a.jsonl", "first/sub/b[1].jsonl", "first/edited.jsonl", "second/c.jsonl"):
        storage.write_file(name, GOOD + BAD)
    lmppl.filter(model, storage / "first", storage / "out")
    edited = storage.read_files("out")["edited.jsonl"].replace("cat", "dog")
    storage.write_file("out/edited.jsonl", edited)
    result = lmppl.filter(model, storage / "second", storage / "out", lowest=0.5)
    files = storage.read_files("out")
    assert (files.keys(), files["edited.jsonl"], files["c.jsonl"].count("\n")) == (
        {"c.jsonl", "edited.jsonl"},
        edited,
        1,
    )
    assert (result.removed_files, result.other_files) == (["a.jsonl", "sub/b[1].jsonl"], ["edited.jsonl"])
    assert not storage.filesystem.find(f"{storage.path}/out/.lmppl/staging")


def test_a_local_subdirectory_is_removed_with_its_last_output(model, saved, tmp_path):
    lmppl.filter(model, saved("data/sub/a.jsonl", GOOD).parents[1], tmp_path / "out")
    lmppl.filter(model, saved("b.jsonl", GOOD), tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".lmppl", "b.jsonl"]


def test_a_users_file_is_recognized_by_its_content(model, storage):
    storage.write_file("data/a.txt", "the cat sat")
    storage.write_file("data/notes.txt", "sat the the")
    lmppl.filter(model, storage / "data", storage / "out", lowest=0.5)
    for name in ("notes.txt", "a.txt"):  # the first was dropped, and the second written
        storage.write_file(f"out/{name}", "my own text")
        with pytest.raises(lmppl.InputError, match=rf"{name} exists.*--overwrite"):
            lmppl.filter(model, storage / "data", storage / "out", lowest=0.5)
    lmppl.filter(model, storage / "data", storage / "out", lowest=0.5, overwrite=True)
    assert storage.read_files("out") == {"a.txt": "the cat sat", "notes.txt": "my own text"}


@pytest.mark.parametrize("data_name", ["data/d.txt", "data/other.txt"])
def test_a_training_file_is_neither_replaced_nor_removed(model, storage, data_name):
    for name in ("data/d.txt", "data/other.txt"):
        storage.write_file(name, "the cat sat\nsat the the\n")
    lmppl.filter(model, storage / "data/d.txt", storage / "out", lines=True, lowest=1)
    before = storage.read_files("out")
    with pytest.raises(lmppl.InputError, match=r"d\.txt is an input"):
        lmppl.filter(
            "ngram:2",
            storage / data_name,
            storage / "out",
            train=storage / "out",
            lines=True,
            lowest=0.5,
            overwrite=True,
        )
    assert storage.read_files("out") == before


def test_a_parent_directory_ignores_only_the_output_and_lists_it(model, storage):
    for name in ("data/2023/a.jsonl", "data/2024/b.jsonl", "data/_c.jsonl", "x.jsonl"):
        storage.write_file(name, GOOD)
    lmppl.filter(model, storage / "x.jsonl", storage / "data/2024")
    read = lmppl.evaluate(model, storage / "data").read
    assert (read["first_files"], read["first_passed_over"]) == (
        ["2023/a.jsonl", "2024/b.jsonl"],
        ["_c.jsonl", "2024/x.jsonl"],
    )
    assert "Input files ignored: 2 (_c.jsonl, 2024/x.jsonl)." in str(
        lmppl.filter(model, storage / "data", storage / "out")
    )
    storage.write_file("data/2024/x.jsonl", BAD)
    assert lmppl.evaluate(model, storage / "data").documents == 3


@pytest.mark.parametrize(("owner", "method"), [(ShardRunner, "score_shard"), (FileWriter, "_write_records")])
@pytest.mark.parametrize("storage", ["", "file://"], indirect=True)
def test_an_input_that_changes_is_rejected_and_its_scores_are_not_stored(model, storage, owner, method):
    original = getattr(owner, method)

    def modify_input(*arguments):
        storage.write_file("a.jsonl", BAD + GOOD)
        return original(*arguments)

    storage.write_file("a.jsonl", GOOD + BAD)
    with (
        mock.patch.object(owner, method, modify_input),
        pytest.raises(lmppl.InputError, match=r"a\.jsonl changed"),
    ):
        lmppl.filter(model, storage / "a.jsonl", storage / "out", lowest=0.5)
    assert not storage.read_files("out")
    storage.write_file("a.jsonl", GOOD + BAD)
    lmppl.filter(model, storage / "a.jsonl", storage / "out", lowest=0.5)
    assert json.loads(storage.read_files("out")["a.jsonl"])["text"] == "the cat sat"


@pytest.mark.parametrize("storage", ["memory://"], indirect=True)
def test_an_input_without_a_version_is_rejected_if_it_loses_records(model, storage):
    original = FileWriter._write_records

    def truncate_input(*arguments):
        storage.write_file("a.jsonl", GOOD + " " * len(BAD))
        return original(*arguments)

    storage.write_file("a.jsonl", GOOD + BAD)
    with (
        mock.patch.object(FileWriter, "_write_records", truncate_input),
        pytest.raises(lmppl.InputError, match="changed"),
    ):
        lmppl.filter(model, storage / "a.jsonl", storage / "out")


def test_score_also_rejects_an_input_that_changes_and_changes_back(model, saved, tmp_path):
    path, original = saved("a.jsonl", GOOD), ShardRunner.score_shard

    def score_other_content(*arguments):
        path.write_text(BAD)
        metadata = yield from original(*arguments)
        path.write_text(GOOD)
        return metadata

    with (
        mock.patch.object(ShardRunner, "score_shard", score_other_content),
        pytest.raises(lmppl.InputError, match="changed"),
    ):
        lmppl.evaluate(model, path, output=tmp_path / "out")
    assert (
        lmppl.evaluate(model, path, output=tmp_path / "out").perplexity
        == lmppl.evaluate(model, path).perplexity
    )


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_write_error_names_its_cause_and_leaves_the_previous_output(model, saved, tmp_path, name):
    class FullFile(io.FileIO):
        def write(self, data):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    saved("a.jsonl", GOOD + BAD)
    pq.write_table(pa.table({"text": ["the cat sat", "the cat"]}), tmp_path / "a.parquet")
    lmppl.filter(model, tmp_path / name, tmp_path / "out")
    before = (tmp_path / "out" / name).read_bytes()
    failing_file = type("FailingFile", (staging._OutputFile, FullFile), {})
    with (
        mock.patch.multiple(staging, _OutputFile=failing_file, BUFFER_BYTES=1),
        pytest.raises(lmppl.LmpplError) as error,
    ):
        lmppl.filter(model, tmp_path / name, tmp_path / "out", lowest=0.5)
    assert f"Can't write {tmp_path}/out/{name}: Disk quota exceeded" in str(error.value)
    assert (tmp_path / "out" / name).read_bytes() == before


def test_a_manifest_can_not_remove_a_file_outside_its_directory(model, saved, tmp_path):
    path, outside = saved("a.jsonl", GOOD), saved("outside.txt", "mine")
    for manifest in (
        json.dumps(["../outside.txt", str(outside)]),
        '{"format_version": 2, "files": 7}',
        "\xff",
    ):
        saved("out/.lmppl/outputs.json", manifest)
        assert lmppl.filter(model, path, tmp_path / "out", overwrite=True).kept == 1
        assert outside.read_text() == "mine"


def test_files_that_version_0_2_listed_by_name_are_backed_up(tmp_path):
    released = Path(__file__).parents[1] / "storage/released/0.2.0"
    output = shutil.copytree(released / "filtered", tmp_path / "out")
    (output / "2.jsonl").write_text("mine")
    lmppl.filter(released / "words.lmppl", released / "corpus/0.jsonl", output)
    assert [path.name for path in output.rglob("*.jsonl")] == ["0.jsonl"]
    assert [path.read_text() for path in output.glob(".lmppl/earlier-*/2.jsonl.bak")] == ["mine"]
