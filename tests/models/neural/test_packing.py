"""A packed row holds each distinct prefix once, and its attention equals that of each sequence alone."""

from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from forests import attend_each_path, draw_forest, find_paths
from hypothesis import given
from hypothesis import strategies as st

from lmppl.models.base import TokenScores
from lmppl.models.neural.engine import packing
from lmppl.models.neural.engine.batches import InputSequence, TokenBudget
from lmppl.models.neural.engine.packing import PackedPlan, pack_chunk
from lmppl.models.neural.kernels import packed_attention
from lmppl.models.neural.kernels.packed_attention import AttentionOptions, compute_packed_attention
from lmppl.models.neural.kernels.packed_layout import PackedLayout

# Few distinct tokens, so that many sequences share a prefix.
token_lists = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=12), min_size=1, max_size=25)


@given(draw_forest(max_length=20))
def test_a_token_sees_exactly_its_ancestors(forest):
    layout, paths = PackedLayout.from_lengths(*forest), find_paths(*forest)
    for path in paths:
        assert layout.positions[path].tolist() == list(range(len(path)))
        assert layout.find_ancestors(np.full(len(path), path[-1]), np.arange(len(path))).tolist() == path
        for depth, query in enumerate(path):
            assert [key for key in range(query + 1) if query < layout.subtree_ends[key]] == path[: depth + 1]
    maximal_paths = {
        tuple(path)
        for path in paths
        if not any(len(other) > len(path) and path[-1] in other for other in paths)
    }
    is_rectangle = len(set(map(len, maximal_paths))) == 1 and sum(map(len, maximal_paths)) == len(layout)
    assert layout.is_rectangular == is_rectangle


@given(
    forest=draw_forest(max_length=400),
    heads=st.sampled_from([(1, 1), (2, 1), (4, 2)]),
    window=st.none() | st.integers(1, 300),
    softcap=st.sampled_from([None, None, 2.0]),
    has_sinks=st.sampled_from([False, False, True]),
    limits=st.sampled_from([packed_attention._CPU_LIMITS, packed_attention._GPU_LIMITS]),
)
def test_attention_equals_each_branch_alone(forest, heads, window, softcap, has_sinks, limits):
    layout, generator = PackedLayout.from_lengths(*forest), torch.Generator().manual_seed(0)
    shapes = (len(layout), heads[0], 6), (len(layout), heads[1], 6), (len(layout), heads[1], 5), (heads[0],)
    query, key, value, sinks = (2 * torch.randn(shape, generator=generator) for shape in shapes)
    options = AttentionOptions(0.4, window, softcap, sinks if has_sinks else None)
    with mock.patch.object(packed_attention, "_CPU_LIMITS", limits):
        actual = compute_packed_attention(query, key, value, layout, options)
    expected = attend_each_path(query, key, value, find_paths(*forest), *vars(options).values())
    torch.testing.assert_close(actual.double(), expected, atol=2e-5, rtol=0)


def read_contexts(batch):
    """Return the tokens that each target follows, by walking the batch's layout."""
    ids, ends = batch.input_ids[0], batch.layout.subtree_ends
    indices = batch.logit_indices[batch.inverse_indices]
    return [ids[: index + 1][ends[: index + 1] > index].tolist() for index in indices]


def create_plan(id_lists):
    sequences = []
    for ids in sorted(id_lists):
        first_index, positions = sum(map(len, sequences)), np.arange(len(ids))
        sequences.append(InputSequence(np.array(ids), positions, np.array(ids) + 1, first_index + positions))
    return PackedPlan.from_sequences(sequences)


@given(token_lists, st.integers(1, 40), st.booleans(), st.integers(1, 3))
def test_batches_score_each_target_once_after_its_own_prefix(id_lists, max_tokens, is_strict, worker_count):
    full_plan = create_plan(id_lists)
    expected = [ids[:length] for ids in sorted(id_lists) for length in range(1, len(ids) + 1)]
    assert full_plan.token_count == len(set(map(tuple, expected)))
    actual = []
    for plan in full_plan.split_by_budget(TokenBudget(max_tokens, is_strict)):
        limit = max_tokens if is_strict else max(max_tokens, packing.PREFIX_MULTIPLE * 12)
        assert plan.token_count <= limit or len(plan) == 1
        for part in plan.divide_evenly(worker_count) or [plan]:
            batch = part.build_batch()
            assert batch.input_ids.shape == (1, part.token_count)
            actual += zip(batch.token_indices.tolist(), read_contexts(batch), strict=True)
    assert sorted(actual) == list(enumerate(expected))


class PackingSpy(tiny.Spy):
    """Scores a token by its full context, which it reads from packed batches or from plain windows."""

    def __init__(self, packs_rows):
        super().__init__()
        self.packs_rows = packs_rows

    def score(self, chunk):
        if not self.packs_rows:
            for ids, positions, token_indices in chunk.iter_causal_windows():
                contexts = [ids[: position + 1].tolist() for position in positions]
                yield self.score_contexts(token_indices, contexts, chunk.tokens.id[token_indices])
            return
        for plan in pack_chunk(chunk) if len(chunk.windows) else ():
            for batch in (part.build_batch() for part in plan.split_by_budget(TokenBudget(30))):
                yield self.score_contexts(
                    batch.token_indices, read_contexts(batch), batch.targets[batch.inverse_indices]
                )

    def score_contexts(self, token_indices, contexts, targets):
        hashes = [hash((*context, int(target))) for context, target in zip(contexts, targets, strict=True)]
        return TokenScores(token_indices, -1.0 - np.array(hashes) % 1000)


@given(
    texts=st.lists(
        st.lists(st.sampled_from([" the", " a", " river"]), min_size=1, max_size=30).map("".join),
        min_size=1,
        max_size=12,
    ),
    window=st.integers(2, 20),
    stride=st.integers(1, 20),
    bos=st.sampled_from(["every", "first"]),
    max_sorted_tokens=st.sampled_from([40, 1 << 22]),
)
def test_a_chunks_packed_rows_equal_its_windows(texts, window, stride, bos, max_sorted_tokens):
    settings = {"window": window, "stride": min(stride, window), "bos": bos}
    limits = {
        "MAX_SORTED_TOKENS": max_sorted_tokens,
        "MIN_PLAIN_LENGTH": 8,
        "MAX_PLAIN_SHARED_FRACTION": 0.25,
    }
    with mock.patch.multiple(packing, **limits):
        actual, expected = (
            tiny.compute_token_scores(PackingSpy(packs), texts, **settings) for packs in (True, False)
        )
    assert actual == expected


@pytest.mark.parametrize("max_tokens", [1024, 16384])
def test_a_long_prefix_is_computed_few_times_whatever_the_budget(max_tokens):
    generator = np.random.default_rng(0)
    prefix = generator.integers(700, size=1500).tolist()
    full_plan = create_plan([prefix + generator.integers(700, size=20).tolist() for _ in range(1200)])
    assert (
        sum(plan.token_count for plan in full_plan.split_by_budget(TokenBudget(max_tokens)))
        < 1.4 * full_plan.token_count
    )
