"""The tiled softmax and its KL divergence equal the naive expressions in float64."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lmppl.models.neural.lm_head.softmax import OutputOptions, score_with_reference


@given(
    seed=st.integers(0, 99),
    tile_size=st.integers(1, 40),
    vocab_padding=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    distance=st.sampled_from([0, 1e-3, 3]),
    offset=st.sampled_from([0, -100]),
    masked_count=st.integers(0, 12),
)
def test_tiled_outputs_match_the_naive_expressions(
    seed, tile_size, vocab_padding, distance, offset, masked_count
):
    generator, vocab_size = torch.Generator().manual_seed(seed), 30
    base = 4 * torch.randn(5, vocab_size + 9, generator=generator)
    reference_logits = base[:, : vocab_size + vocab_padding[1]].clone()
    model_logits = (base + distance * torch.randn(base.shape, generator=generator) + offset)[
        :, : vocab_size + vocab_padding[0]
    ]
    model_logits[:, :masked_count] = reference_logits[:, :masked_count] = -torch.inf
    targets = torch.randint(masked_count, vocab_size, (5,), generator=generator)
    q, p = model_logits.double().log_softmax(1), reference_logits.double().log_softmax(1)
    shared = slice(masked_count, vocab_size + min(vocab_padding))
    kl = (p[:, shared].exp() * (p[:, shared] - q[:, shared])).sum(1).clamp(min=0)

    actual = score_with_reference(
        model_logits.clone().split(tile_size, 1),
        reference_logits.clone().split(tile_size, 1),
        targets,
        vocab_size + 9,
        tile_size,
        OutputOptions(True),
    )
    assert actual["log_probs"].tolist() == pytest.approx(q[range(5), targets].tolist(), abs=1e-5)
    assert actual["kl"].tolist() == pytest.approx(kl.tolist(), rel=1e-5, abs=1e-6)
    assert actual["correct"].tolist() == (q.argmax(1) == targets).tolist()
    assert actual["agreed"].tolist() == (q.argmax(1) == p.argmax(1)).tolist()


@pytest.mark.parametrize("tile_size", [1, 3])
def test_kl_is_infinite_if_only_the_model_assigns_zero_probability(tile_size):
    model_logits, reference_logits = torch.tensor([[0, 1, -torch.inf]]), torch.zeros(1, 3)
    actual = score_with_reference(
        model_logits.split(tile_size, 1),
        reference_logits.split(tile_size, 1),
        torch.tensor([2]),
        3,
        tile_size,
        OutputOptions(),
    )
    assert (actual["kl"].item(), actual["log_probs"].item()) == (torch.inf, -torch.inf)


PEAK_GROWTH_SCRIPT = """
import re, torch
from lmppl.utils.host import raise_malloc_trim_threshold
from lmppl.models.neural.engine.precision import FLOAT32
from lmppl.models.neural.engine.thread_pool import BatchThreadPool
from lmppl.models.neural.lm_head.base import LogitTransform
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions

def get_peak_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

raise_malloc_trim_threshold()
head = ChunkedLMHead(torch.ones(100_000, 16), None, LogitTransform(100_000), FLOAT32, torch.device("cpu"))
hidden_states, targets, pool, before = torch.rand(1020, 16), torch.arange(1020), BatchThreadPool(2, 2), get_peak_mb()
pool.submit(head.score, hidden_states, targets, OutputOptions()).result()
pool.submit(head.score_with_reference, hidden_states, targets, OutputOptions(), head, hidden_states).result()
print(get_peak_mb() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_heap_does_not_grow_with_the_tiles():
    """The logits total 400 MB. Freed tiles also count, if the allocator can't reuse them."""
    assert int(subprocess.check_output([sys.executable, "-c", PEAK_GROWTH_SCRIPT])) < 200
