"""Selection of subsets and splits in downloaded dataset directories."""

import json
import subprocess
import sys

import pytest
import tiny

import lmppl
from lmppl.config.settings import Settings
from lmppl.data.sources.splits import select_files

METADATA_FILES = [
    "README.md",
    "LICENSE",
    "dataset_infos.json",
    "_SUCCESS",
    ".gitattributes",
    "data/_metadata",
]
LAYOUTS = [
    ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl", "data/test-00000-of-00001.jsonl"],
    ["train/a.jsonl", "train/b.jsonl", "test/a.jsonl", "validation/a.jsonl"],
    ["my_train.jsonl", "my-eval.jsonl", "dev1.jsonl", "dev2.jsonl", "notes.jsonl"],
    ["data/train_sft-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl"],
]


@pytest.fixture
def create_dataset(saved, tmp_path):
    def create_files(*names):
        for name in names:
            saved(f"set/{name}", json.dumps({"text": name}) if ".json" in name else name)
        return tmp_path / "set"

    return create_files


def select_paths(path, **settings):
    return [file.relative_path for file in select_files(str(path), Settings.parse(settings)).files]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_has_the_files_that_datasets_gives_it(create_dataset, layout):
    from datasets.data_files import DataFilesDict, get_data_patterns

    path = create_dataset(*layout, *METADATA_FILES)
    expected = DataFilesDict.from_patterns(get_data_patterns(str(path)), str(path))
    assert len(expected) > 1
    for split, files in expected.items():
        assert [str(path / name) for name in select_paths(path, split=str(split))] == list(files)
    with pytest.raises(lmppl.InputError, match=r"several splits\. Choose one with --split"):
        select_paths(path)
    with pytest.raises(lmppl.InputError, match="named for the split 'other'"):
        select_paths(path, split="other")


def test_the_readme_defines_subsets(create_dataset, saved):
    path = create_dataset("en/a.jsonl", "en/b.jsonl", "fr/a.jsonl")
    card = "---\nconfigs:\n- config_name: en\n  data_files:\n"
    card += "  - {split: train, path: en/a*}\n  - {split: test, path: [en/b*]}\n"
    saved("set/README.md", card + "- {config_name: fr, data_dir: fr}\n---\n# A set\n")
    assert (select_paths(path, subset="en", split="test"), select_paths(path, subset="fr")) == (
        ["en/b.jsonl"],
        ["fr/a.jsonl"],
    )
    with pytest.raises(lmppl.InputError, match="--subset: en, fr"):
        select_paths(path)
    saved("set/README.md", "No header.")
    assert select_paths(path, subset="fr") == ["fr/a.jsonl"]


def test_a_directory_of_plain_texts_has_no_splits(create_dataset):
    names = ["a test of wills.txt", "boats.md", "the train.txt"]
    path = create_dataset(*names, "README.md")
    assert select_paths(path) == names
    # Seven words, <unk> and the end.
    assert lmppl.evaluate("uniform", ["boats.md"], train=path).perplexity == pytest.approx(9)


def test_directories_of_text_and_of_ids_have_splits(create_dataset):
    path = create_dataset(
        "ptb/ptb.train.txt",
        "ptb/ptb.test.txt",
        "nano/train.bin",
        "nano/val.bin",
        "nano/input.txt",
        "nano/meta.pkl",
    )
    assert (select_paths(path / "ptb", split="test"), select_paths(path / "nano", split="val")) == (
        ["ptb.test.txt"],
        ["val.bin"],
    )
    for name in ("ptb", "nano"):
        with pytest.raises(lmppl.InputError, match="several splits"):
            select_paths(path / name)


def test_a_script_beside_records_is_not_scored(create_dataset):
    with pytest.raises(lmppl.InputError, match=r"also download\.log, loader\.py\. ") as caught:
        select_paths(create_dataset("a.jsonl", "more/b.jsonl", "loader.py", "download.log"))
    assert select_paths(str(caught.value).split("'")[1]) == ["a.jsonl", "more/b.jsonl"]


def test_the_summary_lists_the_files_and_training_uses_the_train_split(cli, create_dataset):
    path = create_dataset(*LAYOUTS[0], "README.md")
    command = ["score", path, "-m", "uniform", "--train", path, "--split", "test"]
    output = " ".join(cli(*command).out.split())
    assert (
        "Read the field 'text' of data/test-00000-of-00001.jsonl, as JSON. Ignored README.md, data/train"
        in output
    )
    (result,) = cli(*command, "--json").results
    assert (result["perplexity"], result["unknown_tokens"]) == (pytest.approx(4), 1)
    assert (result["read"]["files"], result["read"]["passed_over"], result["resolved"]["split"]) == (
        1,
        3,
        "test",
    )
    assert "split" not in lmppl.evaluate(tiny.Spy(), path / LAYOUTS[0][0], split="test").resolved


def test_symlinks_are_followed_and_output_directories_are_skipped(create_dataset, saved):
    path = create_dataset("a.txt")
    (path / "linked").symlink_to(saved("elsewhere/b.txt", "b").parent)
    (path / "loop").symlink_to(path)
    for output in (path / "out", path / "out", path, path):
        assert lmppl.evaluate(tiny.Spy(), path, output=output).read["first_files"] == [
            "a.txt",
            "linked/b.txt",
        ]


def test_a_directory_is_read_without_importing_datasets(create_dataset):
    code = "import lmppl, sys; lmppl.evaluate('uniform', sys.argv[1], tokenizer='byte', split='test')"
    code += "; print(*sys.modules)"
    completed = subprocess.run(
        [sys.executable, "-c", code, create_dataset(*LAYOUTS[0], *METADATA_FILES)],
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, {"datasets", "torch"} & set(completed.stdout.split())) == (0, set())
