"""The intended field is scored, or an error explains how to select it."""

import json
import tracemalloc
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import lmppl
from lmppl.config.settings import Settings
from lmppl.data import fields
from lmppl.data.corpus import Corpus
from lmppl.data.reader import CorpusReader
from lmppl.reporting.summary_notes import describe_input
from lmppl.windowing import chunk_stream

PYTHIA = "EleutherAI/pythia-14m"


def iter_documents(data, **settings):
    parsed = Settings.parse(settings)
    return CorpusReader(Corpus(data, parsed).as_evaluation_corpus(parsed)).iter_documents()


def read_texts(data, **settings):
    return ["".join(document.iter_blocks()) for document in iter_documents(data, **settings)]


@pytest.mark.parametrize("name", ["text", "Sentence", "content", "body", "raw_content"])
def test_a_default_field_is_selected_and_reported(name):
    result = lmppl.evaluate(tiny.Spy(), [{"id": "a_1", name: "Rain fell.", "label": "wet"}])
    assert (result.bytes, result.read["fields"]) == (10, [name])


def test_each_field_of_the_choices_is_reported():
    result = lmppl.evaluate("uniform", [{"good": "a", "bad": "b"}], tokenizer="byte", choices=["good", "bad"])
    assert result.read["fields"] == ["good", "bad"]
    assert describe_input(result.read) == "Read the fields 'good' and 'bad' of each record."


@pytest.mark.parametrize(
    "record", [{"id": "chat_1", "turns": [1.5]}, {"domain": "news", "n": 3}, {"review": "Fine."}]
)
def test_no_other_field_is_selected_implicitly(record):
    with pytest.raises(
        lmppl.InputError, match=f"--column. Its fields are {next(iter(record))!r}"
    ) as error_info:
        read_texts([record])
    assert "header" not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "content", "settings", "expected"),
    [
        (
            "one.csv",
            'text\nHello there, friend.\n"Quoted, too"\n"So," he said\n',
            {},
            ["Hello there, friend.", "Quoted, too", '"So," he said'],
        ),
        ("commas.tsv", "text\tlabel (0,1,2)\nHello there\t1\n", {}, ["Hello there"]),
        ("nested.jsonl", '{"id": 1, "doc": {"text": "Hello"}}', {"column": "Doc.text"}, ["Hello"]),
        ("dotted.jsonl", '{"a.b": "flat", "a": {"c": ["x", "y"]}}', {"column": "a.b"}, ["flat"]),
        ("indexed.jsonl", '{"a.b": "flat", "a": {"c": ["x", "y"]}}', {"column": "a.c.1"}, ["y"]),
        ("year.jsonl", '{"text": 1984}', {}, ["1984"]),
        ("array.jsonl", '[{"text": "a"}, {"text": "b"}]', {}, ["a", "b"]),
        ("part-00000", '{"text": "a"}\n', {"format": "json"}, ["a"]),
        ("prose.txt", "Well,then\nit rained.", {}, ["Well,then\nit rained."]),
    ],
)
def test_ordinary_files_are_read(saved, name, content, settings, expected):
    assert read_texts(saved(name, content), **settings) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("headless.tsv", "Great movie\t1\nIt was dull\t0\n", "must be its header"),
        ("titled.csv", "Survey export\n\nid,text\n1,Hello there\n", "no title above it"),
        ("nested.jsonl", '{"id": 1, "doc": {"text": "Hello"}}', "Its fields are 'id', 'doc.text'"),
        ("pairs.jsonl", '{"prompt": "a", "completion": "b"}', "--column completion --context-column prompt"),
        ("part-00000", '{"text": "a"}\n', "looks like JSON. Add --format json"),
        ("export", "id,text\n1,Hello\n", "looks like a table. Add --format csv"),
        ("excel.txt", "id\ttext\n1\tHello\n", "looks like a table. Add --format tsv"),
        ("a.xlsx", b"PK\3\4\x14\0\0", "Excel"),
        ("part-00001", b"PAR1\x15\0\0", "--format parquet"),
    ],
)
def test_ambiguous_files_are_rejected(saved, name, content, message):
    with pytest.raises(lmppl.InputError, match=message):
        read_texts(saved(name, content))


def test_csv_on_stdin_requires_a_format(cli):
    command = ["score", "-", "-m", "uniform", "--tokenizer", "byte", "--json"]
    assert "--format csv" in cli(*command, process=True, stdin="id,text\n1,Hello\n").err
    assert (
        cli(*command, "--format", "csv", process=True, stdin="id,text\n1,Hello\n").results[0]["tokens"] == 5
    )


def test_a_line_that_is_an_array_is_one_record(saved):
    (bag,) = iter_documents(saved("a.jsonl", '["the", "small", "boat"]\n'))
    assert bag.text.terms == ["the", "small", "boat"]


def test_a_dataset_without_its_owner_gets_the_remedy():
    with pytest.raises(lmppl.InputError, match="Salesforce/wikitext"):
        read_texts("wikitext")


def test_a_field_may_first_appear_late():
    records = [{"text": "a"}] * 70 + [{"text": "b", "meta": {"source": "web"}}]
    groups = lmppl.evaluate(tiny.Spy(), iter(records), group_by="meta.source").groups
    assert [(group["group"], group["documents"]) for group in groups] == [(None, 70), ("web", 1)]
    with pytest.raises(lmppl.InputError, match=r"no field 'txet'\. Did you mean 'text'"):
        lmppl.evaluate(tiny.Spy(), records, group_by="txet")
    with (
        mock.patch.object(fields, "MAX_SAMPLE_RECORDS", 64),
        pytest.raises(lmppl.InputError, match="first 64"),
    ):
        lmppl.evaluate(tiny.Spy(), records, group_by="meta.source")


def test_merging_words_requires_a_separator(real):
    model = lmppl.load(real(PYTHIA)[0], tokenizer=real(PYTHIA)[1])
    records = [
        {"prompt": "The answer is", "answer": "land"},
        {"prompt": "The capital of France is", "answer": "Paris"},
    ]
    settings = {"column": "answer", "context_column": "prompt"}
    with pytest.raises(lmppl.InputError, match=r"'The answer island'\. Add --separator"):
        lmppl.evaluate(model, records, **settings)
    actual = [
        lmppl.evaluate(model, records, **settings, separator=separator).log_likelihood
        for separator in (" ", "")
    ]
    assert actual == pytest.approx([-22.007, -30.29], abs=0.02)
    assert lmppl.evaluate(model, [{"prompt": "今天", "answer": "下雨"}], **settings).bytes == 6


def test_a_context_is_made_of_several_fields(cli, saved, checkpoint):
    record = {"instruction": "Name the colour.", "input": "a ripe lemon", "output": "Yellow."}
    command = [
        "score",
        saved("a.json", json.dumps([record])),
        "-m",
        checkpoint,
        "--column",
        "output",
        "--json",
    ]
    repeated = cli(*command, "--context-column", "instruction", "--context-column", "input")
    assert (repeated.status, "--context-template" in repeated.err) == (2, True)
    (actual,) = cli(*command, "--context-template", r"{instruction}\n{input} {{}}\n").results
    expanded = [{"q": "Name the colour.\na ripe lemon {}\n", "text": "Yellow."}]
    assert actual["log_likelihood"] == pytest.approx(
        lmppl.evaluate(checkpoint, expanded, context_column="q").log_likelihood
    )
    for template in ("{", "{}", "{input!r}", "{input.__class__}"):
        assert cli(*command, "--context-template", template).status == 2


@pytest.mark.parametrize("chunk_bytes", [10, 10_000])
def test_each_word_keeps_the_fields_of_its_own_record(saved, chunk_bytes):
    words = [
        ("The", 1, 1),
        ("boat", 2, 1),
        ("left.", 3, 1),
        ("Rain", 1, 2),
        ("猫", 2, 2),
        ("--", 3, 2),
        ("hard.", 4, 2),
    ]
    path = saved("a.tsv", "word\tzone\titem\n" + "".join("{}\t{}\t{}\n".format(*word) for word in words))
    settings = {"column": "word", "join": " ", "keep": ["zone", "item"]}
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=chunk_bytes, MAX_CHUNK_BYTES=chunk_bytes):
        for by in (None, "item"):
            rows = lmppl.evaluate(tiny.Spy(), path, per="word", join_by=by, **settings).rows
            assert [(row["text"], int(row["zone"]), int(row["item"])) for row in rows] == words
        items = lmppl.evaluate(tiny.Spy(), path, per="document", join_by="item", **settings).rows
    expected_rows = lmppl.evaluate(tiny.Spy(), ["The boat left.", "Rain 猫 -- hard."], per="document").rows
    assert [row["log_likelihood"] for row in items] == [row["log_likelihood"] for row in expected_rows]
    assert [(row["item"], row["zone"]) for row in items] == [("1", None), ("2", None)]


def test_plain_text_can_be_kept(saved):
    for data, settings in [(saved("a.txt", "Rain\nSnow\n"), {"lines": True}), (["Rain", "Snow"], {})]:
        rows = lmppl.evaluate(tiny.Spy(), data, per="document", keep="text", **settings).rows
        assert [row["text"] for row in rows] == ["Rain", "Snow"]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_an_unused_field_takes_no_memory(tmp_path, suffix):
    records, path = [{"text": "Rain", "html": "x" * 16_000}] * 1000, tmp_path / f"a{suffix}"
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("\n".join(map(json.dumps, records)))
    tracemalloc.start()
    documents = list(iter_documents(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(documents), peak < 5e6) == (1000, True)  # `html` would take 16 MB


def test_a_very_wide_table_is_read(saved):
    header = ",".join(f"c{n}" for n in range(20_000))
    assert read_texts(saved("a.csv", f"{header},text\n{header},Rain\n")) == ["Rain"]


def test_a_glob_names_each_checkpoint(cli, tmp_path):
    for step in (1000, 500):
        tiny.save_checkpoint(tmp_path / f"checkpoint-{step}", seed=step)
    results = cli("score", "--text", "Rain", "-m", tmp_path / "checkpoint-*", "--json").results
    assert [result["model"].rpartition("-")[2] for result in results] == ["500", "1000"]
