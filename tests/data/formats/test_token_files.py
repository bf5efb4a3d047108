"""Token files with an index: Megatron's and datatrove's, and the flat files of other pre-training stacks."""

import gzip
import shutil
import struct
import threading
import tracemalloc
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import accumulate
from unittest import mock

import fsspec
import numpy as np
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import lmppl
from lmppl.config.settings import DataSettings
from lmppl.data import sharding
from lmppl.data.corpus import Corpus
from lmppl.data.formats import token_files
from lmppl.data.reader import CorpusReader
from lmppl.windowing import chunk_stream

DOCUMENTS = [[*tiny.create_tokenizer().encode(sentence), 0] for sentence in tiny.SENTENCES[:8]]
IDS = [token for document in DOCUMENTS for token in document]
SPY = tiny.Spy()
DTYPE_CODES = {"u1": 1, "<u2": 8, "<i4": 4, "<i8": 5}


def to_bytes(values, dtype):
    return np.array(values, dtype).tobytes()


def write_megatron(prefix, documents, dtype="<u2", sequence_length=10**9, table=None):
    """Write each document as sequences of up to `sequence_length` ids, as `--split-sentences` does."""
    sequences = [
        [d[i : i + sequence_length] for i in range(0, max(len(d), 1), sequence_length)] for d in documents
    ]
    lengths = [len(sequence) for document in sequences for sequence in document]
    table = list(accumulate(map(len, sequences), initial=0)) if table is None else table
    pointers = [offset * np.dtype(dtype).itemsize for offset in accumulate(lengths, initial=0)][:-1]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, DTYPE_CODES[dtype], len(lengths), len(table))
    prefix.parent.mkdir(exist_ok=True)
    prefix.with_suffix(".idx").write_bytes(
        header + to_bytes(lengths, "<i4") + to_bytes(pointers, "<i8") + to_bytes(table, "<i8")
    )
    (path := prefix.with_suffix(".bin")).write_bytes(b"".join(to_bytes(ids, dtype) for ids in documents))
    return path


def write_datatrove(prefix, documents, dtype="<u2"):
    prefix.parent.mkdir(exist_ok=True)
    ends = list(accumulate(map(len, documents)))
    prefix.with_suffix(".ds.index").write_bytes(to_bytes(ends, "<u8"))
    prefix.with_suffix(".ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{ends[-1]}\n1 kT")
    (path := prefix.with_suffix(".ds")).write_bytes(b"".join(to_bytes(ids, dtype) for ids in documents))
    return path


def get_rows(data, **options):
    rows = lmppl.evaluate(SPY, data, per="document", **options).rows
    return [(row["log_likelihood"], row["tokens"], row["bytes"]) for row in rows]


def compress_file(path):
    path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@contextmanager
def serve_directory(directory):
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "write",
    [
        write_megatron,
        partial(write_megatron, dtype="<i4"),
        partial(write_megatron, dtype="<i8", sequence_length=5),
        partial(write_megatron, table=[0]),
        write_datatrove,
        partial(write_datatrove, dtype="<u4"),
    ],
)
def test_the_index_gives_the_dtype_and_the_documents(tmp_path, write):
    path, expected = write(tmp_path / "val_text_document", DOCUMENTS), get_rows(DOCUMENTS)
    assert get_rows(path) == get_rows(path, id_dtype="uint16") == expected
    assert get_rows(tmp_path) == get_rows(f"{tmp_path}/*") == get_rows(f"file://{path}") == expected
    assert get_rows(path, join="") == get_rows(IDS)
    for file in list(tmp_path.iterdir()):
        compress_file(file)
    assert get_rows(tmp_path) == expected


def test_a_file_is_streamed_over_http_with_its_index(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS, "<i4")
    (tmp_path / "flat.bin").write_bytes(to_bytes(IDS, "<u2"))
    with serve_directory(tmp_path) as url, mock.patch.object(token_files, "BLOCK_IDS", 20):
        assert get_rows(f"{url}/a.bin?signature=1") == get_rows(DOCUMENTS)
        assert get_rows(f"{url}/flat.bin", id_dtype="uint16") == get_rows(IDS)


def test_a_server_error_is_not_a_missing_index(tmp_path, monkeypatch):
    monkeypatch.setattr("fsspec.config.conf", {"http": {"retries": 0}})
    write_megatron(tmp_path / "a", DOCUMENTS)
    send_head = SimpleHTTPRequestHandler.send_head

    def reject_index_request(handler):
        return handler.send_error(503) if handler.path.endswith(".idx") else send_head(handler)

    with (
        serve_directory(tmp_path) as url,
        mock.patch.object(SimpleHTTPRequestHandler, "send_head", reject_index_request),
        pytest.raises(lmppl.InputError, match=r"a\.idx \(HTTP status 503"),
    ):
        get_rows(f"{url}/a.bin", id_dtype="uint16")


def test_an_index_is_found_in_an_archive_and_in_an_object_store(tmp_path):
    write_megatron(tmp_path / "data/a", DOCUMENTS)
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    fsspec.filesystem("memory").put(f"{tmp_path}/data", f"/{tmp_path.name}", recursive=True)
    assert get_rows(f"zip://a.bin::{archive}") == get_rows(f"memory://{tmp_path.name}") == get_rows(DOCUMENTS)


def test_a_directory_reads_one_split_and_lists_only_unread_files(cli, tmp_path, checkpoint):
    for name, documents in {"train": DOCUMENTS[:1], "val_0": DOCUMENTS[:3], "val_1": DOCUMENTS[3:]}.items():
        write_megatron(tmp_path / name, documents)
    result = lmppl.evaluate(SPY, tmp_path, split="val")
    assert (result.documents, result.read["formats"]) == (8, ["megatron"])
    assert result.read["first_passed_over"] == ["train.bin", "train.idx"]
    (by_prefix,) = cli(
        "score", tmp_path / "val_0", "-m", "uniform", "--tokenizer", checkpoint, "--json"
    ).results
    assert by_prefix["documents"] == 3


def test_datatrove_needs_only_its_index_or_its_metadata(tmp_path):
    path = write_datatrove(tmp_path / "a", DOCUMENTS, "<u4")
    (tmp_path / "a.ds.metadata").rename(tmp_path / "merged.ds.metadata")
    assert get_rows(tmp_path) == get_rows(DOCUMENTS)
    (tmp_path / "merged.ds.metadata").rename(tmp_path / "a.ds.metadata")
    (tmp_path / "a.ds.index").unlink()
    assert get_rows(path) == get_rows(IDS)


def test_a_loss_mask_file_selects_the_targets(tmp_path, saved):
    records = [{"input_ids": ids, "completion_mask": [i >= 3 for i in range(len(ids))]} for ids in DOCUMENTS]
    mask = bytes(value for record in records for value in record["completion_mask"])
    saved("datatrove/a.ds.loss", mask)
    assert get_rows(write_datatrove(tmp_path / "datatrove/a", DOCUMENTS)) == get_rows(records)
    saved("olmo/token_ids_part_0000.npy", to_bytes(IDS, "<u4"))
    saved("olmo/labels_mask_part_0000.npy", mask)
    saved("olmo/tokenizer/tokenizer.json", "{}")
    assert get_rows(tmp_path / "olmo", id_dtype="uint32", split_at_eos=True) == get_rows(records)
    with pytest.raises(lmppl.InputError, match=r"labels_mask_part_0000\.npy has \d+ values.*--id-dtype"):
        get_rows(tmp_path / "olmo", id_dtype="uint16")


def test_a_headerless_npy_file_is_read_without_its_metadata(tmp_path, saved):
    saved("part-0-00000.npy", to_bytes(IDS, "<u4"))
    saved("part-0-00000.csv.gz", gzip.compress(b"0,20,id,source.jsonl,1\n"))
    assert get_rows(tmp_path, id_dtype="uint32", split_at_eos=True) == get_rows(DOCUMENTS)
    with pytest.raises(lmppl.InputError, match=r"no header or index.*add --id-dtype"):
        get_rows(tmp_path)


def test_the_header_of_a_litgpt_chunk_is_not_scored(saved):
    for ids in (IDS[:5], IDS * 5):
        chunk = b"LITPKDS" + struct.pack("<QBQ", 1, 4, len(ids)) + to_bytes(ids, "<i4")
        assert get_rows(saved("train_0000000000.bin", chunk), id_dtype="uint16") == get_rows(ids)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.idx", b"MMIDIDX\0\0" + bytes(25), "is an index or a metadata file"),
        ("a.ds.index", to_bytes([4], "<u8"), "is an index or a metadata file"),
        ("a.ds.metadata", b"gpt2|2", "is an index or a metadata file"),
        ("chunk-0-0.bin", to_bytes([1, 12, 16, 5], "<u4"), "is a LitData chunk"),
    ],
)
def test_an_index_or_a_header_is_never_data(saved, name, content, message):
    with pytest.raises(lmppl.InputError, match=message):
        get_rows(saved(name, content), id_dtype="uint16")


def test_naming_the_index_of_a_file_is_an_error(tmp_path):
    with pytest.raises(lmppl.InputError, match="Name its file of token ids"):
        get_rows(write_megatron(tmp_path / "a", DOCUMENTS).with_suffix(".idx"))


def replace_bytes(offset, replacement):
    return lambda data: data[:offset] + replacement + data[offset + len(replacement) :]


LENGTHS_OFFSET, POINTERS_OFFSET, TABLE_OFFSET = 34, 34 + 4 * 8, 34 + 12 * 8


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("a.idx", lambda data: b"", "does not begin with Megatron's MMIDIDX header"),
        ("a.idx", replace_bytes(0, b"TNTIDX"), "does not begin with Megatron's MMIDIDX header"),
        ("a.idx", replace_bytes(9, b"\2"), "version 2"),
        ("a.idx", replace_bytes(17, b"\7"), "dtype code 7"),
        ("a.idx", replace_bytes(18, b"\xff" * 8), "its header implies"),
        ("a.idx", lambda data: data[:-3], "its header implies"),
        ("a.idx", lambda data: data + bytes(8), "multimodal"),
        ("a.idx", replace_bytes(LENGTHS_OFFSET + 8, b"\1"), "sequence 3 is invalid"),
        ("a.idx", replace_bytes(POINTERS_OFFSET + 16, b"\1"), "sequence 2 is invalid"),
        ("a.idx", replace_bytes(TABLE_OFFSET + 16, b"\7"), "not sorted"),
        ("a.idx", replace_bytes(TABLE_OFFSET + 64, b"\7"), "do not cover its 8 sequences"),
        ("a.bin", lambda data: data[:-2], r"a\.idx does not match .*a\.bin"),
        ("a.bin", lambda data: data * 2, r"a\.idx does not match .*a\.bin"),
        ("b.ds", lambda data: data[: len(data) // 2], r"b\.ds\.index does not match .*b\.ds"),
        ("b.ds.index", lambda data: data[:-1], "not a multiple of 8"),
        ("b.ds.index", lambda data: b"", "does not match"),
        ("b.ds.index", replace_bytes(16, b"\1"), "document 3 has an invalid offset"),
        ("b.ds.metadata", replace_bytes(5, b"3"), "token size '3'"),
    ],
)
def test_a_corrupt_or_mismatched_index_is_an_error(tmp_path, name, corrupt, message):
    write_megatron(tmp_path / "a", DOCUMENTS)
    write_datatrove(tmp_path / "b", DOCUMENTS, "<u4")
    (tmp_path / name).write_bytes(corrupt((tmp_path / name).read_bytes()))
    with pytest.raises(lmppl.InputError, match=message):
        get_rows(tmp_path, skip_bad=True)


@pytest.mark.parametrize(("ids", "message"), [(IDS[:-1], "is truncated"), ([*IDS, 5], "has more than")])
def test_a_compressed_file_of_another_length_is_an_error(tmp_path, ids, message):
    (path := write_megatron(tmp_path / "a", DOCUMENTS)).write_bytes(to_bytes(ids, "<u2"))
    compress_file(path)
    with pytest.raises(lmppl.InputError, match=message):
        get_rows(tmp_path)


@given(
    documents=st.lists(st.lists(st.integers(0, 699), max_size=12), min_size=1, max_size=12),
    write=st.sampled_from([write_megatron, partial(write_megatron, sequence_length=3), write_datatrove]),
    shard_bytes=st.integers(1, 40),
    block_length=st.integers(1, 20),
    block_documents=st.integers(1, 5),
)
@settings(max_examples=100)
def test_shards_cover_each_document_once(
    tmp_path_factory, documents, write, shard_bytes, block_length, block_documents
):
    corpus = Corpus(write(tmp_path_factory.getbasetemp() / "token_shards/a", documents), DataSettings())
    with (
        mock.patch.multiple(sharding, MIN_SHARD_BYTES=shard_bytes, MAX_SHARD_BYTES=shard_bytes),
        mock.patch.multiple(token_files, BLOCK_IDS=block_length, BLOCK_DOCUMENTS=block_documents),
    ):
        shards = sharding.split_into_shards(corpus, by_line=False)
        actual = [
            (document.number, [token for ids, _ in document.text.blocks for token in ids.tolist()])
            for shard in shards
            for document in CorpusReader(corpus, shard).iter_documents()
        ]
    assert actual == list(enumerate(documents, 1))
    assert len(shards) == max(1, corpus.files[0].size // shard_bytes)


@pytest.fixture
def small_shards():
    with mock.patch.multiple(sharding, MIN_SHARD_BYTES=64, MAX_SHARD_BYTES=64):
        yield


def test_workers_give_the_result_of_one_process(tmp_path, checkpoint, small_shards):
    path = write_megatron(tmp_path / "a", DOCUMENTS)
    single, parallel = (
        lmppl.evaluate("uniform", path, tokenizer=checkpoint, per="document", workers=count)
        for count in (1, 2)
    )
    assert (parallel.rows, parallel.signature) == (single.rows, single.signature)


def test_a_run_resumes_and_a_new_index_is_read_again(tmp_path, small_shards):
    class InterruptedSpy(tiny.Spy):
        window_limit = 5

        def log_probs(self, inputs, targets):
            if len(self.seen) == self.window_limit:
                self.window_limit = None
                raise KeyboardInterrupt
            return super().log_probs(inputs, targets)

    path, scorer = write_megatron(tmp_path / "a", DOCUMENTS), InterruptedSpy()
    evaluate = partial(lmppl.evaluate, scorer, path, output=tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        evaluate()
    scorer.seen.clear()
    scorer.window_limit = None
    assert evaluate().log_likelihood == lmppl.evaluate(SPY, DOCUMENTS).log_likelihood
    assert len(scorer.seen) == 4  # the other four documents are in finished shards
    write_megatron(tmp_path / "a", [IDS[:7], IDS[7:]])
    assert evaluate().documents == 2


def test_memory_does_not_grow_with_the_documents(tmp_path):
    def measure_peak_memory(count):
        path = write_megatron(tmp_path / "a", np.full((count, 200), ord("a")))
        tracemalloc.start()
        assert lmppl.evaluate("uniform", path, tokenizer="byte").documents == count
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    with (
        mock.patch.object(chunk_stream, "MAX_CHUNK_BYTES", 1 << 15),
        mock.patch.multiple(token_files, BLOCK_IDS=1 << 15, BLOCK_DOCUMENTS=512),
    ):
        baseline = measure_peak_memory(1_200)
        assert measure_peak_memory(3_200) < 1.2 * baseline
