"""`--split-at-eos` gives the result of the same documents in separate records."""

from unittest import mock

import numpy as np
import pytest
import tiny
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import lmppl
from lmppl.tokenization import pretokenized

SPY, EOS_ID = tiny.Spy(), 0
DOCUMENTS = [[*tiny.create_tokenizer().encode(sentence), EOS_ID] for sentence in tiny.SENTENCES[:4]]
IDS = [token for document in DOCUMENTS for token in document]


def get_rows(data, scorer=SPY, **options):
    rows = lmppl.evaluate(scorer, data, per="token", **options).rows
    return [row | {"data": None} for row in rows]


@settings(max_examples=40)
@given(
    documents=st.lists(st.lists(st.integers(3, 699), min_size=2, max_size=9), min_size=1, max_size=6),
    has_final_eos=st.booleans(),
    block_length=st.integers(1, 30),
    bos=st.sampled_from(["every", "none"]),
)
def test_each_eos_ends_a_document_at_any_block_length(documents, has_final_eos, block_length, bos):
    documents = [[*ids, EOS_ID] for ids in documents[:-1]] + [documents[-1] + [EOS_ID] * has_final_eos]
    with mock.patch("lmppl.data.token_splitting.BLOCK_IDS", block_length):
        actual = get_rows(np.concatenate(documents), split_at_eos=True, bos=bos)
    assert actual == get_rows(documents, bos=bos)


def test_a_leading_eos_is_bos_and_a_repeated_eos_is_scored():
    rows = get_rows([EOS_ID, 5, EOS_ID, EOS_ID, 6], split_at_eos=True)
    assert [(row["document"], row["token_id"]) for row in rows] == [(0, 5), (0, EOS_ID), (1, EOS_ID), (2, 6)]


def test_labels_and_limit_apply_to_the_split_documents():
    record = {"input_ids": [5, 6, EOS_ID, 7, 8, EOS_ID, 9], "labels": [-100, 6, EOS_ID, -100, 8, -100, 9]}
    rows = get_rows([record], split_at_eos=True, limit=2)
    assert [(row["document"], row["token_id"]) for row in rows] == [(0, 6), (0, EOS_ID), (1, 8)]


def test_a_chat_tokenizer_also_splits_at_end_of_text():
    scorer = tiny.Spy(tiny.create_tokenizer(eos_token="<mask>"))
    assert lmppl.evaluate(scorer, [5, EOS_ID, 6, 2, 7], split_at_eos=True).documents == 3


def test_a_flat_file_is_split_for_scoring_and_fitting(cli, saved, checkpoint):
    path = saved("val.bin", np.array(IDS, "<u2").tobytes())
    options = ("-m", "ngram:2", "--tokenizer", checkpoint, "--id-dtype", "uint16", "--json")
    (actual,) = cli("score", path, "--train", path, "--split-at-eos", *options).results
    expected = lmppl.evaluate("ngram:2", DOCUMENTS, train=DOCUMENTS, tokenizer=checkpoint)
    assert (actual["log_likelihood"], actual["documents"]) == (pytest.approx(expected.log_likelihood), 4)


def test_text_is_rejected():
    with pytest.raises(lmppl.InputError, match="--split-at-eos applies to token ids"):
        lmppl.evaluate(SPY, ["a<|endoftext|>b"], split_at_eos=True)


PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
SENTENCEPIECE_SPY = tiny.Spy(
    transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(PIECES)}, merges=[("▁", "a")]
    )
)


@pytest.mark.parametrize(
    ("scorer", "alphabet"),
    [
        (SPY, [1, *tiny.create_tokenizer().encode("é猫 a the")]),
        (SENTENCEPIECE_SPY, [2, 3 + 0xC3, 3 + 0xA9, 259, 260, 262]),
    ],
    ids=["byte level", "sentencepiece"],
)
@settings(max_examples=40)
@given(data=st.data())
def test_decoding_in_batches_equals_decoding_each_document(scorer, alphabet, data):
    documents = data.draw(st.lists(st.lists(st.sampled_from(alphabet), min_size=1, max_size=4), max_size=4))
    documents.append(alphabet[-1:])
    with mock.patch.object(pretokenized, "_decode_concatenated_ids", return_value=None):
        expected = get_rows(documents, scorer)
    assert get_rows(documents, scorer) == expected
