"""A prefix that consecutive contexts share is tokenized once, with the result of tokenizing each record alone."""

import random
from unittest import mock

import pytest
import tiny
from test_tokenizers import NAMES, PIECES, create_spy, load_tokenizer

import lmppl
from lmppl.tokenization import segmentation
from lmppl.windowing import chunk_stream

SETTINGS = {"context_column": "context", "separator": ""}


def create_records(seed):
    """Return records whose contexts share prefixes of random lengths, among records without a context."""
    generator, records, context = random.Random(seed), [], ""

    def draw_text(max_pieces):
        pieces = [*PIECES[:11], *tiny.SENTENCES[:3]] if seed % 2 else PIECES
        return "".join(generator.choices(pieces, k=generator.randint(0, max_pieces)))

    for _ in range(8):
        kept_chars = generator.choice([len(context), generator.randint(0, len(context))])
        context = context[:kept_chars] + draw_text(generator.choice([3, 120]))
        records += [{"context": context, "text": draw_text(4)} for _ in range(generator.randint(1, 3))]
        records += [{"context": "", "text": draw_text(4)}] * (generator.random() < 0.2)
    return [*records, {"context": "The", "text": " end"}]


def create_questions(count, preamble):
    return [
        {"context": f"{preamble}\nQuestion {number // 4}:", "text": f" answer {number}"}
        for number in range(count)
    ]


def evaluate_with_chunks(scorer, records, **settings):
    with mock.patch.object(scorer, "score", wraps=scorer.score) as score:
        result = lmppl.evaluate(scorer, records, **SETTINGS, **settings)
    return result, [call.args[0] for call in score.call_args_list]


def assert_matches_unsplit_records(scorer, records, **settings):
    actual, (chunk,) = evaluate_with_chunks(scorer, records, per="token", **settings)
    with mock.patch.object(segmentation, "MIN_SHARED_CHARS", 1 << 30):
        expected, (expected_chunk,) = evaluate_with_chunks(scorer, records, per="token", **settings)
    assert actual.rows == expected.rows
    for name in ("signature", "bytes", "words", "bits_per_byte", "log_likelihood"):
        assert getattr(actual, name) == getattr(expected, name)
    assert chunk.tokens.id.tolist() == expected_chunk.tokens.id.tolist()
    assert (
        chunk.tokens.start[chunk.target_indices].tolist()
        == expected_chunk.tokens.start[chunk.target_indices].tolist()
    )
    return chunk


@pytest.mark.parametrize("name", [*NAMES, "sentencepiece-bpe"])
@pytest.mark.parametrize("seed", range(8))
def test_shared_prefixes_give_the_tokens_of_unsplit_records(name, seed):
    records = create_records(seed)
    assert_matches_unsplit_records(
        create_spy(name), records, eos=seed % 4 > 1 and name != NAMES[4], special_tokens=True
    )
    chunk = assert_matches_unsplit_records(create_spy(name), records, bos="none")
    texts = [record["context"] + record["text"] for record in records]
    expected = load_tokenizer(name)(
        texts, add_special_tokens=False, split_special_tokens=True, verbose=False
    ).input_ids
    assert [
        chunk.tokens.id[chunk.tokens.document == index].tolist() for index in range(len(texts))
    ] == expected


@pytest.mark.parametrize("text", [" ", " river"])
def test_whitespace_after_a_split_keeps_its_token(text):
    context = "The river " * 60 + "\x04\x04" + " " * 200  # WordPiece drops control characters
    records = [{"context": context, "text": text}] * 2
    assert_matches_unsplit_records(create_spy(NAMES[4]), records)


def test_a_shared_prefix_is_not_tokenized_for_each_record():
    scorer, records = tiny.Spy(), create_questions(100, tiny.TRAIN[:3000])
    with mock.patch.object(scorer.tokenizer, "encode", wraps=scorer.tokenizer.encode) as encode:
        lmppl.evaluate(scorer, records, **SETTINGS)
    encoded_chars = sum(len(segment.text) for call in encode.call_args_list for segment in call.args[0])
    assert encoded_chars < 100 * 3000 / 10


def test_shared_prefixes_enlarge_a_chunk_within_a_bound():
    records = create_questions(200, tiny.TRAIN[:3000].encode("ascii", "ignore").decode())
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=20_000, MAX_CHUNK_BYTES=20_000):
        _, chunks = evaluate_with_chunks(tiny.Spy(), records)
    assert [80_000 < len(chunk.text) < 105_000 for chunk in chunks] == [True] * 6 + [False]
    assert sum(len(chunk.documents) for chunk in chunks) == 200
