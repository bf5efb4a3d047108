"""Test that user files are never overwritten, and that corrupt stored files are regenerated."""

import csv
import http.server
import io
import os
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pandas
import pytest
import tiny

import lmppl


@pytest.fixture
def output_directory(tmp_path):
    lmppl.evaluate("uniform", tiny.SENTENCES, tokenizer="byte", output=tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("name", ["a.csv", "a.md", "a.html", "a.txt", "a.arpa", "a.arpa.gz", "a.lmppl"])
def test_only_lmppls_own_file_is_replaced(cli, saved, output_directory, name):
    is_report = name.endswith(("csv", "md", "html"))
    command = (
        ["report", output_directory] if is_report else ["train", "ngram:2", saved("train.txt", tiny.TRAIN)]
    )
    path = saved(name, "model,data\nuser data\n")
    outcome = cli(*command, "-o", path)
    assert (outcome.status, "--overwrite" in outcome.err, path.read_text()) == (
        2,
        True,
        "model,data\nuser data\n",
    )
    assert cli(*command, "-o", path, "--overwrite").status == 0
    assert b"user data\n" not in path.read_bytes()[:30]
    assert cli(*command, "-o", path).status == 0


def test_an_input_is_never_replaced(cli, saved, tmp_path):
    train, stop_words = saved("train.txt", tiny.TRAIN), saved("stops.txt", "the\n")
    (tmp_path / "link").symlink_to(train)
    for path in (train, stop_words, tmp_path / "link"):
        outcome = cli("train", "lda:2", train, "--stop-words", stop_words, "-o", path, "--overwrite")
        assert (outcome.status, "is an input" in outcome.err) == (2, True)
    assert (train.read_text("utf-8"), stop_words.read_text()) == (tiny.TRAIN, "the\n")


def test_a_url_is_rejected_as_output_directory(cli, saved, output_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("job.yaml", "{models: uniform, tokenizer: byte, data: a.txt, output: 's3://bucket/out'}")
    for command in (
        ["score", saved("a.txt", "Rain"), "-m", "uniform", "--tokenizer", "byte", "-o", "s3://bucket/out"],
        ["train", "ngram:2", "a.txt", "-o", "s3://bucket/a.arpa"],
        ["report", output_directory, "-o", "s3://bucket/a.md"],
        ["run", "job.yaml"],
    ):
        outcome = cli(*command)
        assert (outcome.status, "local path" in outcome.err, os.path.exists("s3:")) == (2, True, False)


def test_a_kept_number_stays_a_number_in_csv(cli, saved):
    cells = ["-12.5", "+3", "-1e-3", "-2+3", "=1", "-"]
    data = saved("a.csv", "text,acoustic\n" + "".join(f"Rain,{cell}\n" for cell in cells))
    outcome = cli(
        "score",
        data,
        "-m",
        "uniform",
        "--tokenizer",
        "byte",
        "--per",
        "document",
        "--keep",
        "acoustic",
        "--csv",
    )
    actual = [row["acoustic"] for row in csv.DictReader(io.StringIO(outcome.out))]
    assert actual == ["-12.5", "+3", "-1e-3", "'-2+3", "'=1", "'-"]


def test_corpora_whose_ids_differ_in_type_read_as_one_table(tmp_path):
    ids = [[1, 2], ["a", "7"], [None, None], [0.5, 1.5]]
    data = [
        {"name": str(corpus_ids), "data": [{"id": value, "text": "Rain"} for value in corpus_ids]}
        for corpus_ids in ids
    ]
    job = {"models": ["uniform"], "tokenizer": "byte", "data": data, "output": tmp_path}
    for _ in range(2):  # the second reads its rows back
        results = lmppl.run(job, per="document", keep="id")
        assert [[row["id"] for row in result.rows] for result in results] == ids
    assert sorted(pandas.read_parquet(tmp_path / "documents").id.dropna()) == [
        "0.5",
        "1",
        "1.5",
        "2",
        "7",
        "a",
    ]


CORRUPTIONS = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: data[:40] + bytes(20) + data[60:],
}


@pytest.mark.parametrize("pattern", ["documents/*", "tokens/*", "details/*", "results.json"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_stored_file_is_regenerated(cli, saved, tmp_path, pattern, corruption):
    command = ["score", saved("a.txt", tiny.TEST[:300]), "-m", "uniform", "--tokenizer", "byte"]
    command += ["-o", tmp_path / "out", "--per", "token", "--json"]
    expected = cli(*command).rows
    (path,) = (tmp_path / "out").glob(pattern)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    report = cli("report", tmp_path / "out", "-o", tmp_path / "a.html")
    # A report reads neither the rows by token, nor the first column of those by document.
    is_unread = pattern == "tokens/*" or (pattern, corruption) == ("documents/*", "zeroed")
    assert (report.status, path.name in report.err) == ((0, False) if is_unread else (2, True))
    assert cli(*command).rows == expected
    assert cli("report", tmp_path / "out", "-o", tmp_path / "a.html").status == 0


def create_oversized_header(data):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**13,)})
    return header.getvalue()


def create_array_corruption(function):
    def corrupt_array(data):
        np.save(buffer := io.BytesIO(), function(np.load(io.BytesIO(data))))
        return buffer.getvalue()

    return corrupt_array


@pytest.mark.parametrize(
    "corrupt",
    [
        create_oversized_header,
        create_array_corruption(np.abs),
        create_array_corruption(lambda a: a * np.nan),
        create_array_corruption(lambda a: a[:-1]),
        create_array_corruption(np.sum),
    ],
)
def test_a_corrupt_model_error_names_the_file(tmp_path, corrupt):
    lmppl.train("ngram:2", [tiny.TRAIN], tmp_path / "valid.lmppl")
    with (
        zipfile.ZipFile(tmp_path / "valid.lmppl") as valid_archive,
        zipfile.ZipFile(tmp_path / "a.lmppl", "w") as corrupt_archive,
    ):
        for name in valid_archive.namelist():
            corrupt_archive.writestr(
                name,
                corrupt(valid_archive.read(name)) if name == "log_probs2.npy" else valid_archive.read(name),
            )
    with pytest.raises(lmppl.InputError, match=r"a\.lmppl is corrupt, or not a model"):
        lmppl.evaluate(tmp_path / "a.lmppl", [tiny.TEST])


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_gets_one_request_before_the_cache_is_used(status):
    requested_paths = []

    class BusyHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_error(status)

        do_GET = do_HEAD

    expected = lmppl.evaluate("uniform", ["Rain"], tokenizer="t5-small").tokens
    with http.server.HTTPServer(("127.0.0.1", 0), BusyHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = "import lmppl; print(lmppl.evaluate('uniform', ['Rain'], tokenizer='t5-small').tokens)"
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        process = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, timeout=60
        )
        server.shutdown()
    assert (int(process.stdout), len([path for path in requested_paths if "t5-small" in path])) == (
        expected,
        1,
    )
