"""Random forests of sequences, and attention over them by its definition. This shares no code with lmppl."""

import numpy as np
import torch
from hypothesis import strategies as st


@st.composite
def draw_forest(draw, max_length=150, max_count=8):
    """Draw the length of each sequence, and of the prefix that it shares with the one before."""
    lengths = draw(st.lists(st.integers(1, max_length), min_size=1, max_size=max_count))
    if draw(st.booleans()):
        lengths += lengths[-1:] * 2
    shared_lengths = [0]
    for previous, length in zip(lengths, lengths[1:], strict=False):  # noqa: RUF007
        shared_lengths.append(draw(st.just(0) | st.integers(0, min(previous, length))))
    return np.array(lengths), np.array(shared_lengths)


def find_paths(lengths, shared_lengths):
    """Return the indices in the packed row of each sequence's tokens."""
    paths, token_count = [[]], 0
    for length, shared_length in zip(lengths, shared_lengths, strict=True):
        paths.append([*paths[-1][:shared_length], *range(token_count, token_count + length - shared_length)])
        token_count += length - shared_length
    return paths[1:]


def attend_each_path(query, key, value, paths, scale, window=None, softcap=None, sinks=None):
    """Run plain causal attention in float64 on each sequence alone. The states are [tokens, heads, head_dim]."""
    query, key, value = (states.cpu().double() for states in (query, key, value))
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    output = torch.full((*query.shape[:2], value.shape[2]), torch.nan, dtype=torch.float64)
    for path in paths:
        scores = torch.einsum("qhd,khd->hqk", query[path], key[path]) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        distances = torch.arange(len(path))[:, None] - torch.arange(len(path))
        weights = scores.exp() * ((distances >= 0) & (distances < (window or len(path))))
        sums = weights.sum(2, keepdim=True) + (
            0 if sinks is None else sinks.cpu().double().exp()[:, None, None]
        )
        output[path] = torch.einsum("hqk,khd->qhd", weights / sums, value[path])
    return output
