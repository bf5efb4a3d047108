"""An LM head moves its inputs to its weight's device. `meta` stands in for a second GPU."""

from unittest import mock

import pytest
import torch

from lmppl.models.neural.engine.precision import MIXED_BFLOAT16
from lmppl.models.neural.lm_head.base import LogitTransform
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.lm_head.softmax import OutputOptions

CPU, META = torch.device("cpu"), torch.device("meta")
HIDDEN_STATES, TARGETS = torch.ones(3, 8), torch.arange(3)


def create_head(head_class, device):
    return head_class(torch.ones(20, 8, device=device), None, LogitTransform(20), MIXED_BFLOAT16, device)


def test_the_triton_kernel_gets_all_inputs_on_the_heads_device():
    """A tensor descriptor is a raw pointer, so Triton would not reject one of another GPU."""
    pytest.importorskip("triton")
    from lmppl.models.neural.lm_head import triton_head

    head, reference = create_head(triton_head.TritonLMHead, META), create_head(ChunkedLMHead, META)
    with mock.patch.object(triton_head, "run_operation") as run_operation:
        head.score_with_reference(HIDDEN_STATES, TARGETS, OutputOptions(), reference, HIDDEN_STATES)
    operation, targets, inputs = run_operation.call_args.args
    assert [operation.device, targets.device, *(states.device for _, states in inputs)] == [META] * 4


def test_a_reference_head_on_the_cpu_accepts_targets_on_a_gpu():
    gpu_targets = mock.Mock(to={CPU: TARGETS}.get)
    (logits,) = create_head(ChunkedLMHead, CPU).iter_logit_tiles(HIDDEN_STATES, gpu_targets)
    torch.testing.assert_close(logits.softmax(1), torch.full((3, 20), 1 / 20))
