"""`--mix` rejects a copy of the training text or the scored text, however it is stored."""

import gzip
import json
from importlib.resources import files

import pytest

import lmppl

LINES = [
    line for line in files("lmppl").joinpath("samples/train.txt").read_text("utf-8").splitlines() if line
]
TEXT = "\n".join(LINES[:10])
COPIES = {
    "dev.txt": TEXT,
    "dev.txt.gz": gzip.compress(TEXT.encode()),
    "windows.txt": f"{TEXT}\n".replace("\n", "\r\n").encode("utf-16"),
    "dev.jsonl": "\n".join(json.dumps({"text": line}) for line in LINES[:10]),
}


@pytest.mark.parametrize("role", ["training", "scored"])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_one_file_is_not_held_out_text(saved, name, role):
    saved("corpus/a.txt", LINES[10])
    corpus, other = saved("corpus/b.txt", TEXT).parent, saved("other.txt", LINES[11])
    train, scored = (corpus, other) if role == "training" else (other, corpus)
    with pytest.raises(lmppl.InputError, match=f"also the {role} text"):
        lmppl.compare(["ngram:1,2"], scored, train=train, mix=saved(name, COPIES[name]))


def test_a_text_with_the_same_beginning_is_held_out_text(saved):
    assert len(TEXT) > 2000
    results = lmppl.compare(["ngram:1,2"], LINES[11:], train=saved("a.txt", TEXT), mix=[TEXT, LINES[10]])
    assert results[-1].model == "mixture"


def test_a_context_does_not_hide_a_copy_and_bad_records_are_skipped(saved):
    records = [json.dumps({"prompt": "Say: ", "text": line}) for line in LINES]
    train, scored = saved("train.jsonl", "\n".join(records[:5])), saved("test.jsonl", records[5])
    options = {"train": train, "context_column": "prompt", "skip_bad": True}
    with pytest.raises(lmppl.InputError, match="also the training text"):
        lmppl.compare(
            ["ngram:1,2"], scored, mix=saved("a.jsonl.gz", gzip.compress(train.read_bytes())), **options
        )
    held_out = saved("b.jsonl", f"{records[6]}\ninvalid")
    assert lmppl.compare(["ngram:1,2"], scored, mix=held_out, **options)[-1].model == "mixture"
