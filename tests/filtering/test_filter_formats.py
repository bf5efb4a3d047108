"""An output differs from its input only by the dropped records and the added fields."""

import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import re
import sys
import tempfile
from importlib.resources import files
from pathlib import Path
from unittest import mock

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmppl
from lmppl.data import sharding
from lmppl.utils import file_io

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# The model knows every word of `KEPT` and none of `DROPPED`, so `SELECTION` keeps exactly the former.
KEPT, DROPPED = "the rain", "qzx jkv"
SELECTION = {"max_unknown_share": 0}
ADDED_FIELDS = ["perplexity", "log_likelihood", "tokens"]
CODECS = {"": None, ".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
ENCODINGS = [
    ("", "utf-8"),
    ("\ufeff", "utf-8"),
    ("\ufeff", "utf-16-le"),
    ("\ufeff", "utf-16-be"),
    ("", "gb18030"),
]


@pytest.fixture(scope="module")
def scorer():
    return lmppl.load(
        "ngram:2", train=[KEPT, files("lmppl").joinpath("samples/train.txt").read_text("utf-8")]
    )


@pytest.fixture(scope="module")
def assert_round_trip(scorer, tmp_path_factory):
    """Filter `source` in a drawn encoding and compression. In `expected`, "\\0" stands for each added float."""

    def assert_output(data, name, source, expected, **options):
        directory = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
        (bom, encoding), suffix = (
            data.draw(st.sampled_from(ENCODINGS)),
            data.draw(st.sampled_from(list(CODECS))),
        )
        codec, content = CODECS[suffix], (bom + source).encode(encoding)
        (directory / (name + suffix)).write_bytes(codec.compress(content) if codec else content)
        # Format detection needs the first line in the first block.
        block_bytes = data.draw(st.sampled_from([61, 1 << 16]))
        with (
            mock.patch.object(file_io, "BLOCK_BYTES", block_bytes),
            mock.patch.object(sharding, "MIN_SHARD_BYTES", 90),
        ):
            options |= SELECTION | {"encoding": None if bom else encoding}
            lmppl.filter(scorer, directory / (name + suffix), directory / "out", **options)
        output = (directory / "out" / (name + suffix)).read_bytes()
        actual = (codec.decompress(output) if codec else output).decode(encoding)
        assert re.fullmatch(re.escape(bom + expected).replace("\0", r"-?\d+\.\d+"), actual), (
            actual,
            expected,
        )

    return assert_output


texts = st.sampled_from([KEPT, DROPPED])
newlines = st.sampled_from(["\n", "\r\n", "\r"])
spaces = st.sampled_from(["", " ", "\t "])
blank_lines = st.sampled_from(["", "", "\n", " \t\r\n", "\u3000\n \n"])
json_literals = st.sampled_from(
    [
        "1.10",
        "1e400",
        "-0.0",
        "1234567890123456.78",
        "12345678901234567890123",
        "NaN",
        "null",
        '"\\u00e9\\ud800\\/"',
        '{"tokens":[1,2] , "a":{}}',
        '"perplexity"',
        '"}"',
        '"%s"',
    ]
) | st.text(st.characters(codec="utf-8"), max_size=5).map(lambda text: json.dumps(text, ensure_ascii=False))
JSON_FIELDS = ', "perplexity": \0, "log_likelihood": \0, "tokens": 3'


@settings(max_examples=40)
@given(
    st.lists(st.tuples(texts, json_literals, spaces, newlines, blank_lines), min_size=1, max_size=6),
    st.data(),
)
def test_json_lines_keep_their_source_text(assert_round_trip, records, data):
    source = expected = data.draw(blank_lines)
    for text, literal, space, newline, blanks in records:
        start, end = f'{space}{{"a":{literal},{space}"text":"{text}"', f"{space}}}{space}{newline}{blanks}"
        source += start + end
        expected += (start + JSON_FIELDS + end) * (text == KEPT)
    assert_round_trip(data, "a.jsonl", source, expected)


@settings(max_examples=30)
@given(st.lists(st.tuples(texts, json_literals), min_size=1, max_size=6), newlines, st.data())
def test_json_arrays_and_objects_keep_their_source_text(assert_round_trip, records, newline, data):
    prefix, first_indent, separator, suffix = data.draw(
        st.sampled_from(
            [
                ("[", "", ",", "]"),
                (" [", f"{newline} ", f",{newline} ", f"{newline}] {newline}"),
                ("", "", newline, newline),
            ]
        )
    )

    def format_file(items, added_text):
        objects = [
            f'{{{newline} "a": {literal}, "text": "{text}"{added_text}{newline}}}' for text, literal in items
        ]
        return prefix + first_indent * bool(objects) + separator.join(objects) + suffix

    kept = [record for record in records if record[0] == KEPT]
    assert_round_trip(data, "a.json", format_file(records, ""), format_file(kept, JSON_FIELDS))


cells = st.text("a1 \"',;\t\r\n\\=é\u2028", max_size=6)


@settings(max_examples=50)
@given(
    st.lists(st.tuples(cells, texts, st.booleans(), newlines), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.data(),
)
def test_tables_keep_their_source_text(assert_round_trip, rows, delimiter, data):
    hint = data.draw(st.sampled_from(["", f"sep={delimiter}\r\n", "\n"]))
    source = f"{hint}note{delimiter}text\r\n"
    expected = f"{hint}{delimiter.join(['note', 'text', *ADDED_FIELDS])}\r\n"
    for cell, text, is_quoted, newline in rows:
        # In TSV, a quoted cell with both a tab and a newline can also be read as two unquoted rows.
        cell = cell.replace("\t", "") if delimiter == "\t" and re.search("[\r\n]", cell) else cell
        is_quoted = is_quoted or re.search(f'["{delimiter}\r\n]', cell)
        row = '"' + cell.replace('"', '""') + '"' if is_quoted else cell
        source += f"{row}{delimiter}{text}{newline}"
        expected += f"{delimiter.join([row, text, '\0', '\0', '3'])}{newline}" * (text == KEPT)
    assert_round_trip(data, "a.tsv" if delimiter == "\t" else "a.csv", source, expected)


@settings(max_examples=30)
@given(
    st.lists(st.tuples(spaces, texts, newlines, blank_lines), min_size=1, max_size=9),
    st.booleans(),
    st.data(),
)
def test_text_lines_keep_their_source_text(assert_round_trip, lines, has_unended_line, data):
    lines += [("", KEPT, "", "")] * has_unended_line
    source, expected = (
        "".join(map("".join, each)) for each in (lines, [line for line in lines if line[1] == KEPT])
    )
    assert_round_trip(data, "a.txt", source, expected, lines=True, format="text")


ADDED_HEADER = ",".join(ADDED_FIELDS)


@pytest.mark.parametrize(
    ("name", "source", "expected"),
    [
        (
            "a.tsv",
            'id\ttext\n1\t"the rain" said he\n',
            f'id\ttext\t{ADDED_HEADER.replace(",", "\t")}\n1\t"the rain" said he\t#\t#\t5\n',
        ),
        (
            "a.csv",
            'text\nthe, rain\n"the rain"\n"a" b\n',
            f'text,{ADDED_HEADER}\n"the, rain",#,#,3\n"the rain",#,#,3\n"""a"" b",#,#,3\n',
        ),
        ("a.csv", 'id, text\n1, "a, b"', 'id, text, perplexity, log_likelihood, tokens\n1, "a, b", #, #, 3'),
        (
            "a.csv",
            'text,id,\na,1\nb,2,,,""\n,,\n',
            f'text,id,,{ADDED_HEADER}\na,1,,#,#,2\nb,2,,#,#,2,,""\n,,,,,\n',
        ),
        (
            "a.jsonl",
            '"the rain" \r\n',
            '{"text": "the rain", "perplexity": #, "log_likelihood": #, "tokens": 3} \r\n',
        ),
    ],
)
def test_irregular_records_stay_readable(scorer, saved, tmp_path, name, source, expected):
    lmppl.filter(scorer, path := saved(name, source), tmp_path / "out")
    assert re.sub(r"-?\d+\.\d+", "#", (tmp_path / "out" / name).read_bytes().decode()) == expected
    assert (
        lmppl.evaluate(scorer, tmp_path / "out").log_likelihood == lmppl.evaluate(scorer, path).log_likelihood
    )


def test_infinite_and_missing_scores_are_strict_json(saved, tmp_path):
    path = saved("a.jsonl", '{"text": "b a"}\n{"text": ""}\n')
    lmppl.filter("ngram:2", path, tmp_path / "out", train=["a b"], smoothing="mle", prefix="%d_")
    lines = (tmp_path / "out/a.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["%d_perplexity"] for line in lines] == [
        "Infinity",
        None,
    ]


def test_a_text_file_that_is_one_document_is_copied_byte_for_byte(scorer, saved, tmp_path):
    path = saved("data/a.txt.gz", gzip.compress(f"{KEPT}\r\n".encode("utf-16"), mtime=7))
    saved("data/b.txt", DROPPED)
    lmppl.filter(scorer, path.parent, tmp_path / "out", **SELECTION)
    assert {each.name: each.read_bytes() for each in (tmp_path / "out").glob("[!.]*")} == {
        path.name: path.read_bytes()
    }


def test_an_empty_zstd_output_is_a_valid_frame(scorer, saved, tmp_path):
    lmppl.filter(
        scorer,
        saved("a.jsonl.zst", zstd.compress(json.dumps({"text": DROPPED}).encode())),
        tmp_path / "out",
        **SELECTION,
    )
    content = (tmp_path / "out/a.jsonl.zst").read_bytes()
    assert (zstd.decompress(content), zstd.get_frame_size(content)) == (b"", len(content))


@pytest.mark.parametrize(
    ("later_rows", "expected_ids"),
    [
        ("3,a\n4,b\n", "134"),
        ('3,a\n4,"b, c"\n5,"d\ne"\n6,f\n', "13456"),
        ('3,a\n4,",b"\n5,c\n', "1345"),
        ('3,a\n4,"b\n5,c\n', "135"),
    ],
)
def test_an_unclosed_quote_loses_only_its_row(scorer, saved, tmp_path, later_rows, expected_ids):
    result = lmppl.filter(
        scorer, saved("a.csv", f'id,text\n1,a\n2,"open\n{later_rows}'), tmp_path / "out", skip_bad=True
    )
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/a.csv").read_text())))
    assert "".join(row["id"] for row in rows) == expected_ids
    assert result.skipped_records == int(expected_ids[-1]) - len(expected_ids)


def test_an_unclosed_quote_of_unknown_extent_is_rejected(scorer, saved, tmp_path):
    path = saved("a.csv", 'id,text\n1,a\n2,"open\nstill open\n3,a\n4,b\n')
    with pytest.raises(lmppl.InputError, match="line 3: invalid CSV up to line 6"):
        lmppl.filter(scorer, path, tmp_path / "out", skip_bad=True)


ARROW_VALUES = {
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string_view(): st.text(max_size=20),
    pa.large_binary(): st.binary(max_size=4),
    pa.decimal128(30, 2): st.integers(-(10**28), 10**28).map(lambda n: decimal.Decimal(f"{n}e-2")),
    pa.timestamp("ns", "Asia/Tokyo"): st.integers(-(2**62), 2**62),
    pa.date32(): st.dates(),
    pa.duration("s"): st.integers(0, 10**9),
    pa.dictionary(pa.int32(), pa.string()): st.sampled_from("abc"),
    pa.list_(pa.struct({"a": pa.string()})): st.lists(
        st.fixed_dictionaries({"a": st.text(max_size=20)}), max_size=2
    ),
    pa.map_(pa.string(), pa.int16()): st.dictionaries(st.sampled_from("ab"), st.integers(0, 9)),
}


@settings(max_examples=30)
@given(
    st.lists(texts, min_size=1, max_size=8),
    st.sampled_from(["none", "snappy", "zstd", "gzip", "lz4", "arrow"]),
    st.data(),
)
def test_arrow_values_and_schema_are_preserved(scorer, tmp_path_factory, column, codec, data):
    columns = {"text": pa.array(column)}
    for index, data_type in enumerate(
        data.draw(st.lists(st.sampled_from(list(ARROW_VALUES)), min_size=2, max_size=4))
    ):
        values = st.lists(st.none() | ARROW_VALUES[data_type], min_size=len(column), max_size=len(column))
        columns[f"column{index}"] = pa.array(data.draw(values), data_type)
    table, directory = pa.table(columns, metadata={"owner": "me"}), tmp_path_factory.mktemp("arrow")
    if codec == "arrow":
        with pa.ipc.new_stream(path := directory / "a.arrow", table.schema) as writer:
            writer.write_table(table, 3)
    else:
        pq.write_table(table, path := directory / "a.parquet", compression=codec, row_group_size=3)
    lmppl.filter(scorer, path, directory / "out", **SELECTION)
    paths = path, directory / "out" / path.name
    source, actual = (
        pa.ipc.open_stream(each).read_all() if codec == "arrow" else pq.read_table(each) for each in paths
    )
    assert actual.column_names == [*columns, *ADDED_FIELDS]
    assert actual.drop_columns(ADDED_FIELDS).schema.equals(source.schema, check_metadata=True)
    assert actual.drop_columns(ADDED_FIELDS).to_pylist() == [
        row for row in source.to_pylist() if row["text"] == KEPT
    ]
    if codec != "arrow" and len(actual):
        assert len({pq.read_metadata(each).row_group(0).column(0).compression for each in paths}) == 1


@pytest.mark.parametrize(
    "index",
    [
        pandas.RangeIndex(4),
        pandas.RangeIndex(101, 105, name="doc_id"),
        pandas.RangeIndex(9, 1, -2),
        pandas.RangeIndex(4, name="text"),
        pandas.Index(list("wxyz")),
    ],
)
def test_a_pandas_index_is_preserved(scorer, tmp_path, index):
    categories = pandas.Categorical(list("abab"), list("cba"), ordered=True)
    frame = pandas.DataFrame({"text": [KEPT, DROPPED, KEPT, DROPPED], "__index_level_0__": categories}, index)
    frame.to_parquet(tmp_path / "a.parquet")
    lmppl.filter(scorer, tmp_path / "a.parquet", tmp_path / "out", **SELECTION)
    actual = pandas.read_parquet(tmp_path / "out/a.parquet").drop(columns=ADDED_FIELDS)
    pandas.testing.assert_frame_equal(actual, frame.iloc[[0, 2]])


def test_a_struct_of_string_views_is_written(scorer, tmp_path):
    column = pa.array([{"a": "x" * 20}, None, {"a": "y"}], pa.struct({"a": pa.string_view()}))
    with pq.ParquetWriter(
        tmp_path / "a.parquet", pa.schema({"text": pa.string(), "s": column.type})
    ) as writer:
        for _ in range(400):  # pyarrow can write such a column only in small unsliced tables
            writer.write_table(pa.table({"text": [KEPT, DROPPED, KEPT], "s": column}))
    lmppl.filter(scorer, tmp_path / "a.parquet", tmp_path / "out", **SELECTION)
    assert pq.read_table(tmp_path / "out/a.parquet")["s"].to_pylist() == [{"a": "x" * 20}, {"a": "y"}] * 400


def test_a_range_index_becomes_a_column_in_every_file_only_with_a_selection(scorer, tmp_path):
    frame = pandas.DataFrame({"text": [KEPT, KEPT, DROPPED, KEPT]})
    (tmp_path / "data").mkdir()
    frame[:2].to_parquet(tmp_path / "data/a.parquet")
    frame[2:].to_parquet(tmp_path / "data/b.parquet")
    lmppl.filter(scorer, tmp_path / "data", tmp_path / "out")
    assert pq.read_schema(tmp_path / "out/a.parquet").names == ["text", *ADDED_FIELDS]
    lmppl.filter(scorer, tmp_path / "data", tmp_path / "out", **SELECTION)
    assert pandas.read_parquet(tmp_path / "out").index.tolist() == [0, 1, 3]


def test_int96_timestamps_and_sparks_schema_are_preserved(scorer, tmp_path):
    def filter_timestamps(column, unit):
        table = pa.table({"text": [KEPT] * len(column), "t": column})
        with pq.ParquetWriter(
            tmp_path / "a.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
        ) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({spark_key: '{"type": "struct", "fields": [{"name": "text"}]}'})
        lmppl.filter(scorer, tmp_path / "a.parquet", tmp_path / "out")
        assert pq.ParquetFile(tmp_path / "out/a.parquet").schema.column(1).physical_type == "INT96"
        return pq.read_table(tmp_path / "out/a.parquet", coerce_int96_timestamp_unit=unit)["t"]

    spark_key = b"org.apache.spark.sql.parquet.row.metadata"
    distant = [datetime.datetime(9999, 12, 31, 1, 2, 3, 4), None, datetime.datetime(1605, 1, 16, 12, 0, 0, 1)]
    assert filter_timestamps(distant, "us").to_pylist() == distant
    rows = lmppl.evaluate(scorer, tmp_path / "a.parquet", per="document", keep="t").rows
    assert [row["t"] for row in rows] == distant
    nested = [{"a": distant}, None]
    assert filter_timestamps(nested, "us").to_pylist() == nested
    precise = pa.array(np.array([1, -1, 10**18 + 1], "datetime64[ns]"))
    assert filter_timestamps(precise, "ns").combine_chunks() == precise
    spark_schema = json.loads(pq.read_metadata(tmp_path / "out/a.parquet").metadata[spark_key])
    assert [field["name"] for field in spark_schema["fields"]] == ["text", *ADDED_FIELDS]

    table = pa.table({"text": [KEPT] * 3, "distant": distant, "precise": precise})
    pq.write_table(table, tmp_path / "b.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(lmppl.InputError, match="INT96"):
        lmppl.filter(scorer, tmp_path / "b.parquet", tmp_path / "out")


def test_a_saved_dataset_is_written_as_one(scorer, tmp_path):
    import datasets

    rows = {
        "text": [DROPPED, DROPPED, KEPT, DROPPED, KEPT, KEPT],
        "label": [0, 1, 1, 0, 0, 1],
        "grid": [[[1, 2]]] * 6,
    }
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "grid": datasets.Array2D((1, 2), "int8"),
    }
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(features))
    dataset.save_to_disk(tmp_path / "single", num_shards=3)
    datasets.DatasetDict(train=dataset, test=dataset.select([2])).save_to_disk(tmp_path / "splits")
    with pytest.raises(lmppl.InputError, match="--split: train, test"):
        lmppl.filter(scorer, tmp_path / "splits", tmp_path / "out")
    lmppl.filter(scorer, tmp_path / "splits", tmp_path / "out", split="train", buckets=2)
    unfiltered = datasets.load_from_disk(tmp_path / "out")
    assert (list(unfiltered), list(unfiltered["train"]["bucket"])) == (["train"], [None, None, 0, None, 0, 1])

    lmppl.filter(scorer, tmp_path / "single", tmp_path / "out", **SELECTION)
    actual = datasets.load_from_disk(tmp_path / "out")
    assert actual.remove_columns(ADDED_FIELDS).to_list() == dataset.select([2, 4, 5]).to_list()
    assert actual.remove_columns(ADDED_FIELDS).features == dataset.features
    assert list(actual["perplexity"]) == pytest.approx([lmppl.evaluate(scorer, [KEPT]).perplexity] * 3)
    assert len({each._fingerprint for each in (actual, dataset, unfiltered["train"])}) == 3


def test_stored_ids_are_never_rounded_to_floats(scorer, saved, tmp_path):
    ids = [1234567890123456789, 1234567890123456790]
    saved("data/a.jsonl", "".join(json.dumps({"id": each, "text": KEPT}) + "\n" for each in ids))
    saved("data/b.jsonl", json.dumps({"id": 7.0, "text": KEPT}))
    lmppl.evaluate(scorer, tmp_path / "data", output=tmp_path / "out")
    assert list(map(json.loads, pq.read_table(tmp_path / "out/documents")["id"].to_pylist())) == [*ids, 7.0]
