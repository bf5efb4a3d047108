"""Every dialect, encoding and compression yields the same documents, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
from unittest import mock

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.config.settings import Settings
from lmppl.data import sharding
from lmppl.data.corpus import Corpus
from lmppl.data.reader import CorpusReader
from lmppl.utils import file_io

TEXTS = ["The café, it's; open.", 'She said "no"\nand left.', "NA", "007", "a\u2028b\x0cc\td", "猫 " * 20_000]
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def read_texts(data, **settings):
    return [
        "".join(document.iter_blocks())
        for document in CorpusReader(Corpus(data, Settings.parse(settings))).iter_documents()
    ]


def format_table(rows, header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows([header, *rows])
    return out.getvalue()


def compress_zstd(data):
    import pyarrow

    return pyarrow.compress(data, "zstd", asbytes=True)


ROWS = [list(record.values()) for record in RECORDS]
FILE_CONTENTS = {
    "a.jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "blank.jsonl": "\n" + "\n \n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS),
    "pretty.jsonl": json.dumps(RECORDS, indent=2) + "\n",
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "a.csv": format_table(ROWS),
    "upper.CSV": format_table(ROWS, (" ID", "Text ")),
    "only-text.csv": format_table(ROWS, ("", "sentence")),
    "semicolons.csv": format_table(ROWS, delimiter=";"),
    "spaced.csv": "id, text\n"
    + "".join(f"1, {format_table([], [text], quoting=csv.QUOTE_ALL)}" for text in TEXTS),
    "hinted.csv": "sep=;\n" + format_table(ROWS, delimiter=";"),
    "tabs.csv": format_table(ROWS, delimiter="\t"),
    "gaps.csv": "\n" + format_table([row for data_row in ROWS for row in (data_row, [], ["", ""])]),
    "a.tsv": format_table(ROWS, delimiter="\t"),
    "quoted.tsv": format_table(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
}
ENCODERS = {
    "": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    ".GZ": lambda text: gzip.compress(text.encode("utf-16")),
    ".bz2": lambda text: bz2.compress(("\ufeff" + text).encode("utf-16-be")),
    ".xz": lambda text: lzma.compress(text.encode(), preset=0),
    ".zst": lambda text: compress_zstd(text.encode()),
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_records_are_independent_of_encoding_and_compression(saved, name):
    assert read_texts(saved(name, FILE_CONTENTS[name])) == TEXTS
    for suffix, encode in ENCODERS.items():
        assert read_texts(saved(name + suffix, encode(FILE_CONTENTS[name]))) == TEXTS


@pytest.mark.parametrize("suffix", ENCODERS)
def test_a_text_score_is_independent_of_encoding_and_compression(saved, suffix):
    text = tiny.TRAIN * 6 + TEXTS[4]
    expected, actual = (
        lmppl.evaluate(tiny.Spy(), d) for d in ([text], saved(f"a.txt{suffix}", ENCODERS[suffix](text)))
    )
    assert (actual.log_likelihood, actual.bytes, actual.signature) == (
        expected.log_likelihood,
        expected.bytes,
        expected.signature,
    )


cells = st.text("ab \"',;\t\n\\é\u2028", min_size=1, max_size=8).filter(str.strip)


@given(st.lists(cells, min_size=1, max_size=5), st.sampled_from(",;"), st.integers(1, 9))
def test_csv_and_json_round_trip_at_any_block_size(tmp_path_factory, texts, delimiter, block):
    (directory := tmp_path_factory.getbasetemp() / "round_trip").mkdir(exist_ok=True)
    (directory / "a.csv").write_bytes(
        format_table(enumerate(texts), delimiter=delimiter).replace("\n", "\r\n").encode("utf-16")
    )
    (directory / "b.json").write_text(
        json.dumps([{"text": text} for text in texts], ensure_ascii=False), "utf-8"
    )
    with mock.patch.object(file_io, "BLOCK_BYTES", block):
        assert read_texts(directory) == texts * 2


def test_stray_quotes_in_a_tsv_are_text(saved):
    texts = ['"Hello," he said', '"unclosed', 'closed"', '"whole"', '5" nail', '"a" and "b"']
    assert read_texts(saved("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))) == texts
    assert read_texts(saved("b.tsv", "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts))) == texts


def test_lines_are_ended_by_newlines_alone(saved):
    assert read_texts(saved("a.txt", f" a \n\n \t\n{TEXTS[4]}\rlast"), lines=True) == [
        " a ",
        TEXTS[4],
        "last",
    ]


def test_null_and_empty_documents_keep_their_rows(saved):
    path = saved("a.jsonl", '{"text": null, "id": 1}\n{"text": "", "id": 2}\n{"text": "Rain", "id": 3}\n')
    rows = lmppl.evaluate(tiny.Spy(), path, per="document", keep="ID").rows
    assert [(row["ID"], row["tokens"] > 0, row["perplexity"] is None) for row in rows] == [
        (1, False, True),
        (2, False, True),
        (3, True, False),
    ]


def test_directories_and_globs_have_a_stable_order(saved, tmp_path):
    for name in ("b.txt", "sub/c.txt", "a.txt", ".DS_Store", ".git/d.txt"):
        saved(name, name)
    assert read_texts(tmp_path) == read_texts(f"{tmp_path}/**/*.txt") == ["a.txt", "b.txt", "sub/c.txt"]
    assert read_texts(saved("odd[1].txt", "brackets")) == ["brackets"]


def test_datasets_frames_and_parquet(tmp_path, monkeypatch):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(train=dataset.select([0]), test=dataset)
    splits.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    sources = [
        dataset,
        splits,
        dataset.to_iterable_dataset(),
        dataset.to_pandas(),
        dataset.to_pandas()["text"],
    ]
    for data in (*sources, dataset["text"], iter(RECORDS), tmp_path / "saved", tmp_path / "a.parquet"):
        assert read_texts(data) == TEXTS
    monkeypatch.setenv("HOME", str(tmp_path))
    assert read_texts("~/saved", split="train") == TEXTS[:1]
    with pytest.raises(lmppl.InputError, match="--split: train, test"):
        read_texts(splits, split="dev")


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hub_dataset_is_chosen_by_subset_and_split(saved, tmp_path, streaming):
    """The `datasets` library loads a local repository as it does one on the Hub."""
    from lmppl.data.sources.hf_datasets import open_dataset

    configs = "".join(
        f"- config_name: {name}\n  data_files:\n"
        + "".join(f"  - split: {split}\n    path: {name}-{split}.jsonl\n" for split in splits)
        for name, splits in {"en": ["train", "test"], "fr": ["train", "dev"], "de": ["train"]}.items()
    )
    saved("README.md", f"---\nconfigs:\n{configs}---\n")
    for name in ("en-train", "en-test", "fr-train", "fr-dev", "de-train"):
        saved(f"{name}.jsonl", json.dumps({"text": name}))

    def read_hub_dataset(**settings):
        with mock.patch("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache"):
            return read_texts(
                open_dataset(str(tmp_path), Settings.parse(settings | {"streaming": streaming}))
            )

    assert read_hub_dataset(subset="en") + read_hub_dataset(subset="de") + read_hub_dataset(
        subset="fr", split="dev"
    ) == [
        "en-test",
        "de-train",
        "fr-dev",
    ]
    for settings, message in [
        ({}, "--subset.*'en', 'fr'"),
        ({"subset": "x"}, "--subset"),
        ({"subset": "fr"}, "train, dev"),
    ]:
        with pytest.raises(lmppl.InputError, match=message):
            read_hub_dataset(**settings)
    with pytest.raises(lmppl.InputError, match="train, test"):
        read_hub_dataset(subset="en", split="valid")


INVALID_FILES = {
    "latin.txt": (b"ok\n" * 30_000 + b"caf\xe9 au lait", r"line 30001: the byte 0xe9.*--encoding"),
    "image.txt": (b"\x89PNG\r\n\x1a\n\0\0\0\r", "binary"),
    "bare16.txt": ("text".encode("utf-16-le"), "--encoding utf-16-le"),
    "truncated.txt.gz": (gzip.compress(tiny.TRAIN.encode())[:900], "corrupt or truncated"),
    "truncated.txt.zst": (compress_zstd(tiny.TRAIN.encode())[:900], "corrupt or truncated"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b}\n', "broken.jsonl, line 3: invalid JSON"),
    "truncated.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: invalid JSON"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "nested too deeply"),
    "absent.jsonl": ('{"text": "a"}\n{"txt": "b"}\n', "line 2: the record has no field 'text'"),
    "object.jsonl": ('{"text": "a"}\n{"text": {"a": 7}}\n', "line 2: expected text"),
    "half.jsonl": ('{"text": "\\ud83d"}\n', "line 1: character 0 is half of a surrogate"),
    "two.csv": ("question,answer\nWhy?,Because.\n", "--column. Its fields are 'question', 'answer'"),
    "title.csv": ("Survey of 2026\nid,text\n1,a\n", "'Survey of 2026'.*title"),
    "padded.csv": ("Survey,,\nid,text,label\n1,a,b\n", "'Survey'.*title"),
    "narrow.csv": ("Survey\ntext\nIt was fine\n", "'Survey'.*title"),
    "headless.csv": ("It was a fine day.\nIt was not.\n", "header"),
    "unclosed.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: invalid CSV"),
    "commas.csv": ("id,text\n1,a, b\n", "line 2: 3 fields"),
    "fake.parquet": ("text", "not a valid Parquet file"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_an_invalid_file_reports_the_cause(saved, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(lmppl.InputError, match=message):
        read_texts(saved(name, content))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Rain\nSn\0ow\nHail\n"),
        ("a.csv", "id,text\n1,Rain\n2,Sn\0ow\n3,Hail\n"),
        ("a.tsv", "id\ttext\n1\tRain\n2\tSn\0ow\n3\tHail\n"),
        ("a.jsonl", '"Rain"\n"Sn\0ow"\n"Hail"\n'),
    ],
)
def test_skip_bad_skips_a_record_with_a_nul_byte(saved, name, content):
    assert read_texts(saved(name, content), lines=True, skip_bad=True) == ["Rain", "Hail"]


def test_skip_bad_does_not_read_utf_16_as_utf_8(saved):
    assert read_texts(saved("a.txt", "Rain\nSnow\n".encode("utf-16-le")), lines=True, skip_bad=True) == []


def test_a_large_file_of_multiline_objects_with_carriage_returns_is_one_shard(saved):
    path = saved("a.json", '{\r "text": "Rain"\r}\r' * 20)
    with mock.patch.object(sharding, "MIN_SHARD_BYTES", 50):
        result = lmppl.evaluate("uniform", path, tokenizer="byte", output=path.parent / "out")
    assert (result.documents, result.tokens) == (20, 80)


def test_another_encoding_can_be_named(saved):
    assert read_texts(saved("a.txt", "café".encode("cp1252")), encoding="cp1252") == ["café"]


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.csv"])
def test_an_oversized_record_is_rejected(saved, name):
    with (
        mock.patch.object(file_io, "MAX_RECORD_CHARS", 10_000),
        mock.patch("lmppl.data.formats.json_records.MAX_RECORD_CHARS", 10_000),
        pytest.raises(lmppl.InputError, match="longer than 10,000"),
    ):
        read_texts(saved(name, FILE_CONTENTS[name]))


def read_texts_or_error(path):
    try:
        return read_texts(path)
    except lmppl.InputError as error:
        return str(error)


@given(
    st.lists(st.sampled_from([*'{}[]",:;\t\n 1', '"text"', "text", "null", "\ufeff"]), max_size=14),
    st.sampled_from(["any.json", "any.csv", "any.tsv"]),
)
def test_arbitrary_content_gives_the_same_texts_or_input_error_in_utf_16(tmp_path_factory, pieces, name):
    path, content = tmp_path_factory.getbasetemp() / name, "".join(pieces)
    path.write_bytes(content.encode("utf-8-sig"))
    expected = read_texts_or_error(path)
    path.write_bytes(content.replace("\n", "\r\n").encode("utf-16"))
    assert read_texts_or_error(path) == expected
    if isinstance(expected, str):
        assert str(path) in expected
    else:  # a reader may remove quotes and delimiters, but never adds or reorders characters
        characters = iter(content)
        assert all(character in characters for character in "".join(expected))


@given(st.lists(cells, min_size=1, max_size=4), st.sampled_from(["utf-8", "utf-16"]), st.data())
def test_a_json_array_is_read_only_if_it_is_complete(tmp_path_factory, texts, encoding, data):
    path = tmp_path_factory.getbasetemp() / "array.json"
    content = json.dumps([{"text": text} for text in texts], ensure_ascii=False)
    path.write_text(content, encoding)
    assert read_texts(path) == texts
    path.write_text(content[: data.draw(st.integers(1, len(content) - 1))], encoding)
    with pytest.raises(lmppl.InputError, match=r"array\.json.*invalid JSON"):
        read_texts(path)


def test_progress_excludes_prefetched_text(saved):
    class ProgressSpy(tiny.Spy):
        def score(self, chunk):
            target_counts.append(len(chunk.target_indices))
            fractions.append(chunk.progress_range[1])
            return super().score(chunk)

    target_counts, fractions = [], []
    result = lmppl.evaluate(ProgressSpy(), saved("a.txt", tiny.TRAIN * 40))
    assert fractions == pytest.approx(
        [sum(target_counts[: n + 1]) / result.tokens for n in range(3)], abs=0.01
    )


def test_a_list_of_file_names_is_not_scored_as_text(cli, saved):
    paths = [saved("a.txt", "Rain"), saved("b.txt", "Snow")]
    names = list(map(str, paths))
    with pytest.raises(lmppl.InputError, match=r"name files.*pathlib\.Path"):
        lmppl.evaluate("uniform", names, tokenizer="byte")
    assert lmppl.evaluate("uniform", paths, tokenizer="byte").tokens == 8
    assert lmppl.evaluate("uniform", [names[0], "Snow"], tokenizer="byte").tokens == len(names[0]) + 4
    (result,) = cli("score", "--text", names[0], "-m", "uniform", "--tokenizer", "byte", "--json").results
    assert result["tokens"] == len(names[0])
