"""Each of lmppl's parsers either accepts a corrupted copy of a valid file or raises `InputError`."""

import gzip
import io
import json
import random

import numpy as np
import pandas
import pytest
import tiny

import lmppl

TRIALS = 120
RECORDS = [{"id": n, "text": f'{text} "é", x\ty'} for n, text in enumerate(tiny.SENTENCES[:4])]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
CHAT = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, CALL], "tools": "[]"}
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls }}<|endoftext|>{% endfor %}"
CHAT_SCORER = tiny.Spy(tiny.create_tokenizer(chat_template=TEMPLATE))
CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: test\n    path: [a.jsonl]\n---\n"
JOB = "models: [uniform, {model: uniform, name: b}]\ndata: [a.jsonl]\ntokenizer: byte\nlimit: [1, 2]\n"
INVALID_BYTES = b"---\nconfigs: [\n---\n\xff"  # in every format
SPECIAL_BYTES = [
    b"\0",
    b"\xff",
    b'"',
    b"\n",
    b"\r",
    b",",
    b"\t",
    b"[",
    b"{",
    b"}",
    b"\\",
    b"-",
    b":",
    b" ",
    b"9" * 25,
]
SPECIAL_BYTES += [b"null", b"1e999", b"[]", b"{}", b"\\ud800", b"[" * 2000, b"\xef\xbb\xbf", b"true"]


def mutate_bytes(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        offset, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 3, 30])
        middle = rng.choice(
            [b"", rng.choice(SPECIAL_BYTES), rng.randbytes(1), data[offset : offset + size] * 2]
        )
        data = (
            data[:offset]
            if rng.random() < 0.1
            else data[:offset] + middle + data[offset + rng.choice([0, size]) :]
        )
    return data


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def create_npy_bytes():
    np.save(written := io.BytesIO(), np.arange(24, dtype=np.uint16).reshape(4, 6))
    return written.getvalue()


def evaluate_as_data(path):
    return lmppl.evaluate("uniform", path, tokenizer="byte", per="document")


def evaluate_as_model(path):
    return lmppl.evaluate(path, tiny.SENTENCES[:2])


def evaluate_as_counts(path):
    return lmppl.evaluate(lmppl.TopicMatrix([[0.5, 0.3, 0.2]], prior=1), path)


def evaluate_as_chat(path):
    return lmppl.evaluate(CHAT_SCORER, path)


def create_model_writer(model):
    return lambda path: lmppl.train(model, tiny.SENTENCES[:3], path) and path.read_bytes()


FILES = {
    "b.jsonl": (lambda _: to_json_lines(RECORDS), evaluate_as_data),
    "b.jsonl.gz": (lambda _: gzip.compress(to_json_lines(RECORDS)), evaluate_as_data),
    "b.json": (lambda _: json.dumps(RECORDS, indent=1).encode(), evaluate_as_data),
    "b.csv": (lambda _: pandas.DataFrame(RECORDS).to_csv().encode(), evaluate_as_data),
    "b.tsv": (lambda _: pandas.DataFrame(RECORDS).to_csv(sep="\t").encode(), evaluate_as_data),
    "b.parquet": (lambda _: pandas.DataFrame(RECORDS).to_parquet(), evaluate_as_data),
    "b.npy": (lambda _: create_npy_bytes(), evaluate_as_data),
    "b.bin": (
        lambda _: np.array([20240520, 1, 8, *[0] * 253, 1, 2, 3, 4], "<i4").tobytes(),
        evaluate_as_data,
    ),
    "ids.jsonl": (
        lambda _: to_json_lines([{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}] * 2),
        evaluate_as_data,
    ),
    "chat.jsonl": (lambda _: to_json_lines([CHAT]), evaluate_as_chat),
    "b.ldac": (lambda _: b"2 0:3 2:1\n1 1:4\n", evaluate_as_counts),
    "README.md": (lambda _: CARD.encode(), lambda path: evaluate_as_data(path.parent)),
    "job.yaml": (lambda _: JOB.encode(), lmppl.run),
    "b.arpa": (create_model_writer("ngram:3"), evaluate_as_model),
    "ngram.lmppl": (create_model_writer("ngram:2"), evaluate_as_model),
    "topics.lmppl": (create_model_writer("lda:2"), evaluate_as_model),
}


def assert_only_input_errors(path, valid_bytes, read_file):
    """Assert that no mutation raises another exception. One that changes only a value leaves a valid file."""
    path.write_bytes(valid_bytes)
    read_file(path)
    path.write_bytes(INVALID_BYTES)
    with pytest.raises(lmppl.InputError):
        read_file(path)
    rng = random.Random(0)
    for _ in range(TRIALS):
        path.write_bytes(mutate_bytes(valid_bytes, rng))
        try:
            read_file(path)
        except lmppl.InputError as error:
            assert len(str(error)) < 700


@pytest.mark.parametrize("name", FILES)
def test_a_corrupt_input_raises_input_error(tmp_path, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a corrupted name is not looked up
    (tmp_path / "a.jsonl").write_bytes(to_json_lines(RECORDS))
    create_content, read_file = FILES[name]
    assert_only_input_errors(tmp_path / name, create_content(tmp_path / name), read_file)


@pytest.mark.parametrize("pattern", ["results.json", "details/*"])
def test_a_corrupt_output_directory_raises_input_error(tmp_path, pattern):
    lmppl.evaluate("uniform", tiny.SENTENCES[:2], tokenizer="byte", output=tmp_path / "out")
    (path,) = (tmp_path / "out").glob(pattern)
    assert_only_input_errors(
        path, path.read_bytes(), lambda _: lmppl.write_report(tmp_path / "out", tmp_path / "a.md")
    )
