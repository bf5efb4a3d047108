"""Records are written back unchanged, with the scores that `evaluate` gives, and the right ones are kept."""

import csv
import datetime
import gzip
import http.server
import json
import threading
from functools import partial
from unittest import mock

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny

import lmppl
from lmppl.data import sharding

TEXTS = [*tiny.SENTENCES[:40], "", *tiny.SENTENCES[:40], 'A "quote",\tand\na line']
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
ADDED_FIELDS = ("perplexity", "log_likelihood", "tokens")


@pytest.fixture(autouse=True)
def small_shards():
    with mock.patch.object(sharding, "MIN_SHARD_BYTES", 1000):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("models") / "model.lmppl" for _ in range(2)]
    for path, text in zip(paths, (tiny.TEST, tiny.TRAIN), strict=True):
        lmppl.train("ngram:3", [text], path, tokenizer="byte")
    return paths


@pytest.fixture
def data(saved):
    saved("data/sub/b.jsonl.gz", gzip.compress(to_json_lines(RECORDS[50:]).encode()))
    return saved("data/a.jsonl", to_json_lines(RECORDS[:50])).parent


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read_records(directory):
    text = (directory / "a.jsonl").read_text() + gzip.decompress(
        (directory / "sub/b.jsonl.gz").read_bytes()
    ).decode()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def compute_expected_scores(model):
    rows = lmppl.evaluate(model, TEXTS, per="document").rows
    return [
        {name: row[name] if row["tokens"] or name == "tokens" else None for name in ADDED_FIELDS}
        for row in rows
    ]


@pytest.mark.parametrize("workers", [1, 3])
def test_with_no_selection_each_record_gets_its_scores(models, data, tmp_path, workers):
    result = lmppl.filter(models[0], data, tmp_path / "out", workers=workers)
    expected = [
        record | scores for record, scores in zip(RECORDS, compute_expected_scores(models[0]), strict=True)
    ]
    assert read_records(tmp_path / "out") == [pytest.approx(record) for record in expected]
    assert (result.kept, result.dropped, result.unscored, result.files) == (len(TEXTS), 0, 1, 2)


def test_thresholds_and_fractions_reuse_the_scores(cli, models, data, tmp_path):
    ranked = sorted(
        (round(scores["perplexity"], 9), index)
        for index, scores in enumerate(compute_expected_scores(models[0]))
        if scores["tokens"]
    )
    low, high = ranked[10][0] - 1e-6, ranked[61][0] + 1e-6
    choices = {
        ("--lowest", 0.5): ranked[:40],
        ("--lowest", 0.31): ranked[:25],
        ("--lowest", 1): ranked,
        ("--lowest", 0.001): [],
        ("--min-perplexity", low, "--max-perplexity", high): [r for r in ranked if low <= r[0] <= high],
    }
    for flags, expected in choices.items():
        workers = 2 if "--min-perplexity" in flags else 1
        outcome = cli("filter", data, "-m", models[0], "-o", tmp_path / "out", "--workers", workers, *flags)
        assert [record["id"] for record in read_records(tmp_path / "out")] == sorted(
            index for _, index in expected
        )
        assert outcome.out.startswith(f"Kept {len(expected)} of {len(TEXTS)} records")
    with mock.patch("lmppl.pipeline.shard_runner.ShardRunner.score_shard") as score_shard:
        lmppl.filter(models[0], data, tmp_path / "out", lowest=0.2)
    score_shard.assert_not_called()


def test_two_models_rank_by_their_difference(cli, models, data, tmp_path):
    first, second = (lmppl.evaluate(model, TEXTS, per="document").rows for model in models)
    differences = {
        index: a["bits_per_byte"] - b["bits_per_byte"]
        for index, (a, b) in enumerate(zip(first, second, strict=True))
        if TEXTS[index]
    }
    lmppl.filter(models, data, tmp_path / "out", lowest=0.25)
    expected = sorted(sorted(differences, key=lambda index: (round(differences[index], 9), index))[:20])
    actual = {record["id"]: record["bits_per_byte_difference"] for record in read_records(tmp_path / "out")}
    assert actual == pytest.approx({index: differences[index] for index in expected})
    outcome = cli(
        "filter", data, "-m", models[0], "-m", models[1], "-o", tmp_path / "out", "--max-perplexity", 9
    )
    assert (outcome.status, "--lowest" in outcome.err) == (2, True)


@pytest.mark.parametrize("file_format", ["json", "csv", "tsv", "parquet"])
def test_each_format_round_trips(models, tmp_path, file_format):
    path, output_path = tmp_path / f"a.{file_format}", tmp_path / "out" / f"a.{file_format}"
    records = [record | {"code": "007"} for record in RECORDS]
    if file_format == "json":
        path.write_text(json.dumps(records))
    elif file_format == "parquet":
        records = [record | {"day": datetime.date(2020, 1, 2), "vector": [0.5]} for record in records]
        schema = pa.Table.from_pylist(records).schema.set(0, pa.field("id", pa.int16()))
        pq.write_table(pa.Table.from_pylist(records, schema), path, row_group_size=30)
    else:
        records = [record | {"id": str(record["id"])} for record in records]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0], delimiter=";" if file_format == "csv" else "\t")
            writer.writeheader()
            writer.writerows(records)
    lmppl.filter(models[0], path, output_path.parent, min_perplexity=12)
    if file_format in ("csv", "tsv"):
        with output_path.open(newline="") as file:
            actual = list(csv.DictReader(file, delimiter=writer.writer.dialect.delimiter))
    elif file_format == "json":
        actual = json.loads(output_path.read_text())
    else:
        actual = pq.read_table(output_path).to_pylist()
        assert pq.read_schema(output_path).field("id").type == pa.int16()
    expected = [
        (r, s["perplexity"])
        for r, s in zip(records, compute_expected_scores(models[0]), strict=True)
        if (s["perplexity"] or 0) >= 12
    ]
    assert len(expected) == 7
    assert [
        ({index: r[index] for index in records[0]}, pytest.approx(float(r["perplexity"]))) for r in actual
    ] == expected


def test_plain_text_is_kept_by_line_or_by_file(models, saved, tmp_path):
    texts = [tiny.TEST.splitlines()[0], "zqxj kvw"]
    lmppl.filter(
        models[0], saved("a.txt", f"{texts[1]}\n\n{texts[0]}\n"), tmp_path / "out", lines=True, lowest=0.5
    )
    assert (tmp_path / "out/a.txt").read_text() == texts[0] + "\n"
    for name, text in zip("ab", texts, strict=True):
        saved(f"texts/{name}.txt", text)
    for fraction, names in ((1, ["a.txt", "b.txt"]), (0.5, ["a.txt"])):
        lmppl.filter(models[0], tmp_path / "texts", tmp_path / "files", lowest=fraction)
        assert sorted(path.name for path in tmp_path.glob("files/*.txt")) == names


def test_no_field_input_or_other_file_is_overwritten(cli, models, data, saved, tmp_path):
    def get_error_message(*arguments):
        outcome = cli("filter", "-m", models[0], *arguments)
        assert outcome.status == 2
        return outcome.err

    before, user_file = read_records(data), saved("out/a.jsonl", "mine")
    assert "is an input" in get_error_message(data, "-o", data, "--overwrite")
    assert "--overwrite" in get_error_message(data, "-o", user_file.parent)
    assert (read_records(data), user_file.read_text()) == (before, "mine")
    conflicting_file = saved(
        "conflict.jsonl", to_json_lines([*RECORDS, {"text": "Rain", "tokens": ["Rain"]}])
    )
    assert "--prefix" in get_error_message(conflicting_file, "-o", tmp_path / "new")
    lmppl.filter(models[0], conflicting_file, tmp_path / "new", prefix="lm_")
    last = json.loads((tmp_path / "new/conflict.jsonl").read_text().splitlines()[-1])
    assert (last["tokens"], last["lm_tokens"]) == (["Rain"], 4)


def test_it_resumes_with_skip_bad_in_a_directory_inside_its_input(cli, models, data):
    rows = (data / "a.jsonl").read_bytes().splitlines(keepends=True)
    (data / "a.jsonl").write_bytes(b"".join([*rows[:45], b"{broken\n", b'{"text": "\xe9"}\n', *rows[45:]]))
    command = ["filter", data, "-m", models[0], "-o", data / "out", "--json"]
    assert "--skip-bad" in cli(*command).err
    for _ in range(2):
        result = json.loads(cli(*command, "--skip-bad").out)
        assert [record["id"] for record in read_records(data / "out")] == list(range(len(TEXTS)))
    assert result["skipped_records"] == len((data / "out/.lmppl/skipped.jsonl").read_text().splitlines()) == 2


def test_urls_are_read_and_written(models, data, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    filesystem, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    filesystem.put(str(data), f"{root}/in", recursive=True)
    for _ in range(2):
        lmppl.filter(models[0], f"{root}/in", f"{root}/out", lowest=0.5)
    filesystem.get(f"{root}/out", str(tmp_path / "copy"), recursive=True)
    lmppl.filter(models[0], data, tmp_path / "local", lowest=0.5)
    assert read_records(tmp_path / "copy") == read_records(tmp_path / "local")
    with pytest.raises(lmppl.InputError, match="is an input"):
        lmppl.filter(models[0], f"{root}/in", f"{root}/in/")


@pytest.mark.parametrize("name", ["a.jsonl", "sub/b.jsonl.gz", "c.parquet"])
def test_data_is_read_from_a_web_server_without_ranges(models, data, name):
    pq.write_table(pa.Table.from_pylist(RECORDS), data / "c.parquet")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        actual = lmppl.evaluate(models[0], f"http://127.0.0.1:{server.server_port}/{name}?key=secret")
        server.shutdown()
    assert actual.log_likelihood == lmppl.evaluate(models[0], data / name).log_likelihood
    assert "secret" not in str(actual.to_dict())
